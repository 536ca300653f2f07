"""Drop the groups whose absorbed effect is infinite, because their outcomes are all at one bound."""

from collections.abc import Iterator, Sequence
from functools import partial, reduce
from operator import add, and_
from typing import Any

import numpy as np

from betahat.design.partition import RowRange
from betahat.design.row_filter import FilteredBlock, RowPredicate
from betahat.design.sample import Design, Sample
from betahat.errors import BetahatError
from betahat.estimators.glm.absorbed import AbsorbedStepSolver
from betahat.estimators.glm.cached_blocks import CachedStepSolver, can_cache_blocks
from betahat.estimators.glm.families import Binomial, Family
from betahat.estimators.glm.outcome import summarize_outcome
from betahat.estimators.glm.steps import (
    StepSolver,
)
from betahat.fixed_effects.group_index import GroupIndex
from betahat.fixed_effects.structure import index_fixed_effects
from betahat.kernels.arrays import Bools, Floats
from betahat.linalg.moments import NO_SHIFT


def prepare_absorbed_solver(
    sample: Sample, family: Family, drop_singletons: bool, previous: StepSolver | None
) -> AbsorbedStepSolver:
    """Drop singletons and the groups whose effect is infinite, until none remain.

    The groups of the `previous` solver, whose sample had more rows, stay known, so that their predictions are null.
    """
    indexes = previous.structure.indexes if isinstance(previous, AbsorbedStepSolver) else None
    while True:
        sample, structure = index_fixed_effects(sample._replace(statistics=None), drop_singletons)
        if indexes is not None:
            merged_indexes = map(GroupIndex.append_removed_groups, structure.indexes, indexes, strict=True)
            structure = structure._replace(indexes=list(merged_indexes))
        indexes = structure.indexes
        sample, outcome = summarize_outcome(sample, family)
        bounds = [0.0, 1.0] if isinstance(family, Binomial) else [0.0]
        sum_distances = partial(_sum_bound_distances, sample.design, indexes, bounds)
        distances, _ = sample.map_reduce(sum_distances, _add_lists, max_tasks=2)
        group_masks = [table.all(0) for table in distances]
        if all(mask[:-1].all() for mask in group_masks):
            solver_class = CachedStepSolver if can_cache_blocks(sample) else AbsorbedStepSolver
            return solver_class(sample, family, outcome, structure, [table[0] for table in distances])
        sample = _filter_bounded_groups(sample, indexes, group_masks, family)


def _filter_bounded_groups(
    sample: Sample, indexes: Sequence[GroupIndex], group_masks: Sequence[Bools], family: Family
) -> Sample:
    """Return `sample` without the groups that are False in `group_masks`."""
    description = "all 0 or all 1" if isinstance(family, Binomial) else "all 0"
    name = sample.design.layout.outcome.name
    if not all(mask[:-1].any() for mask in group_masks):
        raise BetahatError(
            f"No rows are left to fit: {name} is {description} within every group of a fixed effect, so the effects "
            "predict it perfectly. Absorb coarser groups, or fewer effects."
        )
    reason = f"{name} is {description} in a fixed-effect group"
    return sample.filter_rows(RowPredicate(reason, partial(_mask_group_rows, indexes, group_masks)))


def _sum_bound_distances(
    design: Design, indexes: Sequence[GroupIndex], bounds: Sequence[float], blocks: Iterator[FilteredBlock]
) -> list[Floats]:
    """For each effect, the weighted sum of |outcome − bound| by bound and by group. The last group is unused."""
    tables = [np.zeros((len(bounds), index.size + 1)) for index in indexes]
    for filtered in blocks:
        block = design.build_block(filtered, NO_SHIFT)
        distances = [block.apply_weights(block.fill_excluded_rows(np.abs(block.dense[0] - bound))) for bound in bounds]
        for index, table in zip(indexes, tables, strict=True):
            codes = index.encode_rows(filtered.rows)
            for sums, values in zip(table, distances, strict=True):
                sums += design.kernels.sum_by_group(codes, values, len(sums))
    return tables


def _add_lists(first: list[Any], second: list[Any]) -> list[Any]:
    return list(map(add, first, second, strict=True))


def _mask_group_rows(indexes: Sequence[GroupIndex], group_masks: Sequence[Bools], rows: RowRange) -> Bools:
    pairs = zip(indexes, group_masks, strict=True)
    keep: Bools = reduce(and_, (mask.take(index.encode_rows(rows)) for index, mask in pairs if not mask[:-1].all()))
    return keep
