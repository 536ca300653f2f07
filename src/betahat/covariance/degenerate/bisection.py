"""Find degenerate directions when absorbed effects cross the clusters.

The within transformation makes such a direction nonzero in all clusters, so the meat does not reveal it. The search
uses the definition instead: remove some clusters, absorb the effects again, and test which directions are no longer
identified. What is identified without a set of clusters is identified without any one of them, so the search bisects.
What is identified in a subsample is identified in the sample, so subsamples are tested first, and decide most fits.
"""

from collections.abc import Iterator, Sequence
from functools import partial, reduce
from math import ceil, inf, sqrt
from operator import add, and_, lt
from typing import NamedTuple, cast

import numpy as np
import polars as pl

from betahat.covariance.base import EIGENVALUE_TOLERANCE
from betahat.covariance.degenerate.differencing import are_halves_identifying, is_identified_by_both_halves
from betahat.covariance.degenerate.multipliers import (
    INVERSE_GOLDEN_RATIO,
    find_degenerate_directions,
    get_cluster_ids,
    sum_multiplier_grams,
)
from betahat.design.blocks import to_dense_block
from betahat.design.evaluate import evaluate_as_float64
from betahat.design.groups import factorize_columns
from betahat.design.partition import RowRange
from betahat.design.row_filter import FilteredBlock
from betahat.design.row_order import compact_codes
from betahat.design.sample import Sample
from betahat.estimate import EstimatedEffects, ScoreModel, get_score_basis
from betahat.fixed_effects.solver.cells import EffectCells, EffectCodes, multiply_optional, take_optional
from betahat.fixed_effects.solver.normal_equations import EffectSolver
from betahat.fixed_effects.within import WithinTransform
from betahat.formula.model import GroupKey
from betahat.io.columns import Column
from betahat.kernels.arrays import Floats, Ints
from betahat.kernels.backend import KernelBackend
from betahat.kernels.parallel import raise_if_cancelled
from betahat.linalg.block import Block
from betahat.linalg.solution import LeastSquaresSolution
lazy from betahat.covariance.row_access import take_block_rows

SUBSAMPLE_ROWS = 1 << 11
SUBSAMPLE_GROWTH = 16
MAX_SUBSAMPLE_FRACTION = 1 / 4
SUBSAMPLE_GROUPS = 128
"""A subsample has rows from at least about this many groups of the largest effect."""
SUBSAMPLE_DEPTH = 2
"""Limits the bisection of a subsample, which would visit every cluster for a direction that it does not identify."""
CORNER_ROWS_PER_GROUP = 6
CORNER_GROWTH = 4
DUPLICATE_TOLERANCE = 1e-9
"""Rows are duplicates if their values differ by less than this fraction of the root mean square."""


class _Subsample(NamedTuple):
    """Selected rows after absorption. The last axis of each array indexes rows."""

    values: Floats
    """The regressors along some orthonormal directions of θ."""
    weights: Floats
    clusters: Ints
    codes: Ints
    """One row for each effect."""
    slopes: Floats
    """One row for each slope variable of each effect."""

    def take_rows(self, indices: Ints) -> _Subsample:
        return _Subsample._make(array.take(indices, -1) for array in self)


class _RowSampler(NamedTuple):
    """Selects rows from blocks that still contain the effects. It holds no rows, so it can be sent to workers."""

    within: WithinTransform
    solution: LeastSquaresSolution
    key: GroupKey | None
    is_streamed: bool
    has_frequency_weights: bool
    directions: Floats
    fraction: float
    resolution: float

    def sample_block(self, block: Block, rows: RowRange) -> list[_Subsample]:
        largest_effect = self.within.effects[0].groups
        indices = _select_rows(largest_effect.encode_rows(rows), largest_effect.size, self.fraction)
        subsamples = list(map(self.absorb_effects, self.read_rows(block, rows, indices)))
        if self.key is None or self.fraction < 1 or len(indices) <= SUBSAMPLE_ROWS:
            return subsamples
        return [_merge_duplicates(subsample, self.resolution) for subsample in subsamples]

    def read_rows(self, block: Block, rows: RowRange, indices: Ints) -> list[_Subsample]:
        """Return the used rows among `indices`, if any, with the columns of Z after the constant as their values."""
        if block.keep is not None:
            indices = indices[block.keep.take(indices)]
        if self.key is None and self.has_frequency_weights:  # a repeated row does not have a leverage of 1
            indices = indices.repeat(1 + (take_optional(block.weights, indices) > 1))
        if not len(indices):
            return []
        slopes = [
            np.broadcast_to(evaluate_as_float64(node, rows), rows.row_count).take(indices)
            for effect in self.within.effects
            for node in effect.slopes
        ]
        block = to_dense_block(take_block_rows(block, indices))
        if self.key is None:
            clusters = indices
        else:
            clusters = get_cluster_ids(self.key, rows, self.is_streamed)[rows.row_slice].take(indices)
        subsample = _Subsample(
            values=np.array(block.dense),
            weights=np.ones(len(indices)) if block.weights is None else block.weights,
            clusters=clusters,
            codes=np.array([effect.groups.encode_rows(rows).take(indices) for effect in self.within.effects]),
            slopes=np.array(slopes).reshape(-1, len(indices)),
        )
        return [subsample]

    def absorb_effects(self, subsample: _Subsample) -> _Subsample:
        """Replace the columns of Z from `read_rows` by the demeaned regressors along `directions`."""
        within = self.within
        slopes = iter(subsample.slopes)
        terms = [
            term
            for effect, codes in zip(within.effects, subsample.codes, strict=True)
            for term in effect.basis.build_terms(codes, [next(slopes) for _ in effect.slopes], within.kernels)
        ]
        tables = within.split_by_term(within.coefficients)
        columns = within.kernels.subtract_effects(list(subsample.values), within.shift, terms, tables)
        regressors = Block(within.kernels, 0, list(columns), self.solution.shift).multiply_matrix(self.solution.basis)
        return subsample._replace(values=self.directions.T @ regressors)


def find_degenerate_with_effects(model: ScoreModel, key: GroupKey | None) -> Floats:
    """Return orthonormal directions of θ that are not identified without one group of `key`, or one row if None."""
    directions = np.eye(len(model.solution.theta))
    if is_identified_by_few_rows(model, key):
        return directions[:, :0]
    sample = model.sample.replace_design(transform=None)
    sampler = _build_sampler(model, key)
    # Fewer rows than the other effects have groups would rarely identify anything.
    row_count = max(SUBSAMPLE_ROWS, sum(effect.groups.size for effect in sampler.within.effects[1:]))
    while directions.size and (fraction := row_count / model.sample_statistics.used_count) < MAX_SUBSAMPLE_FRACTION:
        directions = _narrow_directions(sample, sampler._replace(directions=directions, fraction=fraction))
        row_count *= SUBSAMPLE_GROWTH
    if not directions.size or (key is not None and _are_degenerate_before_absorption(model, key, directions)):
        return directions
    return _narrow_directions(sample, sampler._replace(directions=directions))


def is_identified_by_few_rows(model: ScoreModel, key: GroupKey | None) -> bool:
    """Return True if a few rows identify all of θ without any one cluster. False is inconclusive.

    The basis of the solution need not be orthonormal.
    """
    if is_identified_by_both_halves(model, key):
        return True
    if model.effects is None or model.sample.source.is_streamed:
        return False
    sampler = _build_sampler(model, key)
    sample = model.sample.replace_design(transform=None)
    indices = _select_corner_rows(sampler.within, sample.rows)
    if not len(indices):
        return False

    def read_corner_rows(filtered_blocks: Iterator[FilteredBlock]) -> list[_Subsample]:
        subsamples = []
        for filtered in filtered_blocks:
            rows = filtered.rows
            start, stop = indices.searchsorted([rows.start, rows.stop])
            if start < stop:
                block = sample.design.build_block(filtered, model.solution.shift)
                subsamples += sampler.read_rows(block, rows, indices[start:stop] - rows.start)
        return subsamples

    subsamples, _ = sample.map_reduce(read_corner_rows, add, max_tasks=1)  # threads would only contend for the GIL
    if not subsamples:
        return False
    subsample = sampler.absorb_effects(_concatenate_subsamples(subsamples))
    values, _, clusters, codes, slopes = subsample
    if not len(slopes) and are_halves_identifying(model, values, codes, clusters):
        return True
    return not _search_subsample(subsample, sampler, SUBSAMPLE_DEPTH).size


def _build_sampler(model: ScoreModel, key: GroupKey | None) -> _RowSampler:
    """Return the sampler of all rows and all directions."""
    return _RowSampler(
        within=cast(WithinTransform, model.sample.design.transform),
        solution=model.solution,
        key=key,
        is_streamed=model.sample.source.is_streamed,
        has_frequency_weights=model.spec.has_frequency_weights,
        directions=np.eye(len(model.solution.theta)),
        fraction=1,
        resolution=DUPLICATE_TOLERANCE / np.sqrt(model.total_weight),
    )


def _are_degenerate_before_absorption(model: ScoreModel, key: GroupKey, directions: Floats) -> bool:
    """Return whether `directions` are spanned by regressors that are constant outside one cluster, such as its dummy.

    This is the common case, and it takes one pass where the search takes several absorptions.
    """
    basis = get_score_basis(model.solution)
    basis = np.hstack([basis @ directions, np.eye(len(basis), 1)])
    sample = model.sample.replace_design(transform=None)
    means = cast(EstimatedEffects, model.effects).means
    gram, *multiplier_grams = basis.T @ sum_multiplier_grams(sample, model.solution, key, means, range(3)) @ basis
    lengths = np.sqrt(gram.diagonal())
    eigenvalues, eigenvectors = np.linalg.eigh(gram / np.outer(lengths, lengths))
    if eigenvalues[0] < EIGENVALUE_TOLERANCE:
        return False
    orthonormal = eigenvectors / np.sqrt(eigenvalues) / lengths[:, None]
    degenerate = find_degenerate_directions(*orthonormal.T @ multiplier_grams @ orthonormal)
    return bool(_orthonormalize_columns(orthonormal[:-1] @ degenerate).shape[1] == directions.shape[1])


def _orthonormalize_columns(columns: Floats) -> Floats:
    """Return an orthonormal basis of `columns`, whose lengths are at most about 1."""
    left_vectors, singular_values, _ = np.linalg.svd(columns, full_matrices=False)
    return left_vectors[:, singular_values**2 > EIGENVALUE_TOLERANCE]


def _select_rows(codes: Ints, group_count: int, fraction: float) -> Ints:
    """Return the indices of a pseudorandom `fraction` of the rows.

    Small groups are selected entirely or not at all, since a singleton identifies nothing.
    """
    group_fraction = min(max(fraction, SUBSAMPLE_GROUPS / group_count), 1)
    stride = group_fraction / fraction
    indices = None
    if stride >= 2:  # the jitter avoids aliasing with the period of a sorted panel
        steps = np.arange(int(len(codes) / stride))
        indices = np.unique(((steps + steps * INVERSE_GOLDEN_RATIO % 1) * stride).astype(np.intp))
    hashes = take_optional(codes, indices).astype(np.uint32) * np.uint32(INVERSE_GOLDEN_RATIO * 2**32)
    selected = np.flatnonzero(hashes <= np.uint32(group_fraction * (2**32 - 1)))
    return selected if indices is None else indices[selected]


def _select_corner_rows(within: WithinTransform, rows: RowRange) -> Ints:
    """Return the indices of a few rows among the first groups of each effect with many groups, except the largest.

    Such rows share few groups, so they identify far more than as many random rows do. Those that are alone in their
    group of the largest effect identify nothing, and are omitted. If too many rows would be needed, none are returned.
    """
    largest_effect, *other_effects = (effect.groups for effect in within.effects)
    large_effects = [groups for groups in other_effects if groups.size > SUBSAMPLE_GROUPS]

    def select_corner(fraction: float, candidates: Ints | None) -> Ints | None:
        """Return None if the corner has too few rows."""
        group_counts = [ceil(groups.size * fraction ** (1 / len(large_effects))) for groups in large_effects]
        effect_codes = (take_optional(groups.encode_rows(rows), candidates) for groups in large_effects)
        indices = np.flatnonzero(reduce(and_, map(lt, effect_codes, group_counts, strict=True)))
        indices = indices if candidates is None else candidates.take(indices)
        codes = largest_effect.encode_rows(rows).take(indices)
        indices = indices[np.bincount(codes).take(codes) > 1]
        return indices if len(indices) >= max(SUBSAMPLE_ROWS // 2, CORNER_ROWS_PER_GROUP * sum(group_counts)) else None

    # If rows fall in the corner independently, about `SUBSAMPLE_ROWS` of these share a group of the largest effect.
    fraction = sqrt(SUBSAMPLE_ROWS * max(largest_effect.size, SUBSAMPLE_ROWS)) / rows.row_count
    while large_effects and fraction < MAX_SUBSAMPLE_FRACTION:
        if (indices := select_corner(fraction, None)) is not None:
            # Entire groups may fall in it, as pairs of countries do, so that a smaller corner suffices.
            while len(indices) > 2 * SUBSAMPLE_ROWS:
                fraction /= CORNER_GROWTH
                if (fewer_indices := select_corner(fraction, indices)) is None:
                    break
                indices = fewer_indices
            return indices
        fraction *= CORNER_GROWTH
    return np.zeros(0, np.intp)


def _merge_duplicates(subsample: _Subsample, resolution: float) -> _Subsample:
    """Merge the rows that differ only in weight. Degenerate regressors are usually constant within groups."""
    projection = np.random.default_rng(0).standard_normal(len(subsample.values)) @ subsample.values
    columns = [np.rint(projection / resolution), subsample.clusters, *subsample.codes, *subsample.slopes]
    keys = {str(index): column for index, column in enumerate(columns)}
    frame = pl.DataFrame({**keys, "weight": subsample.weights}).with_row_index()
    merged = frame.group_by(*keys, maintain_order=True).agg(pl.col("index").first(), pl.col("weight").sum())
    return subsample.take_rows(merged["index"].to_numpy())._replace(weights=merged["weight"].to_numpy(writable=True))


def _narrow_directions(sample: Sample, sampler: _RowSampler) -> Floats:
    """Return the subspace of `sampler.directions` that the selected rows do not identify without some cluster."""
    subsamples, _ = sample.reduce_blocks(sampler.sample_block, add, sampler.solution.shift)
    if not subsamples:
        return sampler.directions
    depth = SUBSAMPLE_DEPTH if sampler.fraction < 1 else inf
    return _search_subsample(_concatenate_subsamples(subsamples), sampler, depth)


def _concatenate_subsamples(subsamples: Sequence[_Subsample]) -> _Subsample:
    return _Subsample._make(np.concatenate(arrays, -1) for arrays in zip(*subsamples, strict=True))


def _search_subsample(subsample: _Subsample, sampler: _RowSampler, depth: float) -> Floats:
    values, weights, clusters, codes, slopes = subsample
    clusters = np.arange(len(weights)) if sampler.key is None else _compact_codes(clusters)
    remaining_slopes = iter(slopes)
    factors = [
        _compact_effect(effect_codes, [next(remaining_slopes) for _ in effect.slopes])
        for effect, effect_codes in zip(sampler.within.effects, codes, strict=True)
    ]
    search = partial(_bisect_clusters, EffectCells(factors, weights), sampler.within.kernels, clusters)
    subspaces = [*search(values, sampler.directions, np.flatnonzero(np.bincount(clusters)), depth)]
    return _orthonormalize_columns(np.hstack(subspaces)) if subspaces else sampler.directions[:, :0]


def _compact_effect(codes: Ints, slopes: Sequence[Floats]) -> EffectCodes:
    codes = _compact_codes(codes)
    return EffectCodes(codes, int(codes.max(initial=0)) + 1, slopes)


def _compact_codes(codes: Ints) -> Ints:
    """Map `codes` to consecutive integers from 0."""
    return compact_codes(factorize_columns([Column(codes)]).codes).astype(np.int32)


def _bisect_clusters(
    cells: EffectCells,
    kernels: KernelBackend,
    clusters: Ints,
    values: Floats,
    directions: Floats,
    candidates: Ints,
    depth: float,
) -> Iterator[Floats]:
    """Yield the subspaces of `directions` that are not identified without one of the clusters in `candidates`.

    `values` holds the regressors along `directions`, which are not identified once all `candidates` are removed. After
    `depth` levels, the remaining directions are yielded untested.
    """
    if len(candidates) == 1 or not depth:
        yield directions
        return
    leverages = np.bincount(clusters, np.einsum("ji,ji->i", values, values) * cells.weights)
    for removed in _split_candidates(candidates, leverages[candidates]):
        raise_if_cancelled()
        is_kept = np.ones(len(leverages), np.bool_)
        is_kept[removed] = False
        gram = _compute_within_gram(cells, kernels, values, np.flatnonzero(is_kept[clusters]))
        eigenvalues, eigenvectors = np.linalg.eigh(gram)
        if (unidentified := eigenvectors[:, eigenvalues < EIGENVALUE_TOLERANCE * max(eigenvalues[-1], 1)]).size:
            yield from _bisect_clusters(
                cells, kernels, clusters, unidentified.T @ values, directions @ unidentified, removed, depth - 1
            )


def _split_candidates(candidates: Ints, leverages: Floats) -> tuple[Ints, Ints]:
    """Split into two sets of similar leverage. A cluster with over half of it is the likely cause: test it alone."""
    ranked = candidates[np.argsort(-leverages)]
    if 2 * leverages.max() > leverages.sum():
        return ranked[:1], ranked[1:]
    return ranked[::2], ranked[1::2]


def _remove_singletons(cells: EffectCells, kernels: KernelBackend, indices: Ints) -> tuple[EffectCells, Ints]:
    """Return the cells at `indices` that are not singletons among them, and their indices.

    Singletons have no residual. They are most of a subsample of sparse effects, and make the solver converge slowly.
    """
    selected = cells.take_cells(indices)
    counts = [kernels.sum_by_group(effect.codes, None, effect.group_count) for effect in selected.effects]
    if not any((group_counts == 1).any() for group_counts in counts):
        return selected, indices
    keep = np.ones(len(indices), np.bool_)
    kernels.remove_singletons([effect.codes for effect in selected.effects], counts, keep)
    remaining = selected.take_cells(np.flatnonzero(keep))
    effects = [_compact_effect(effect.codes, effect.slopes) for effect in remaining.effects]
    return EffectCells(effects, remaining.weights), indices[keep]


def _compute_within_gram(cells: EffectCells, kernels: KernelBackend, values: Floats, indices: Ints) -> Floats:
    """Return the weighted Gram matrix of `values` after absorbing the effects, on the cells at `indices`."""
    cells, indices = _remove_singletons(cells, kernels, indices)
    if not len(indices):
        return np.zeros((len(values), len(values)))
    values = values.take(indices, 1)
    solver = EffectSolver(cells, kernels)
    effects = solver.select_block(solver.order)
    columns = list(values)
    shift = np.zeros(len(values))
    sums = kernels.allocate_table(effects.size, len(values))
    kernels.accumulate_group_sums(columns, shift, cells.weights, effects.terms, effects.split_by_term(sums))
    squared_norms = (multiply_optional(values, cells.weights) * values).sum(1).clip(1)
    table = solver.solve_normal_equations(sums, squared_norms, tolerance=EIGENVALUE_TOLERANCE)
    residuals = kernels.subtract_effects(columns, shift, effects.terms, effects.split_by_term(table))
    gram: Floats = multiply_optional(residuals, cells.weights) @ residuals.T
    return gram
