"""Newton steps with absorbed effects, on blocks in memory that are filtered and encoded only once."""

from collections.abc import Sequence
from functools import cached_property, partial
from itertools import accumulate
from operator import add
from typing import NamedTuple

import numpy as np

from betahat.design.partition import RowRange
from betahat.design.sample import Sample
from betahat.estimators.glm.absorbed import AbsorbedStepSolver
from betahat.estimators.glm.steps import WorkingRegression, add_pairs
from betahat.estimators.glm.working import (
    Coefficients,
    LikelihoodModel,
    WorkingValues,
    add_term_values,
    compute_working_values,
)
from betahat.fixed_effects.demeaning import FixedEffects
from betahat.fixed_effects.solver.cells import take_optional
from betahat.fixed_effects.within import WithinTransform
from betahat.kernels.arrays import Floats, Ints
from betahat.kernels.parallel import merge_pairwise, split_range
from betahat.kernels.types import EffectTerm
from betahat.linalg.block import Block

MAX_CACHED_ELEMENTS = 1 << 26
"""The limit on rows × columns, since blocks with dropped rows or transformed columns are copies."""
MAX_TASKS = 8
MIN_ROWS_PER_TASK_EFFECT = 32
"""Each task allocates its own table of sums, so many effects call for few tasks."""


class _CachedBlock(NamedTuple):
    """Only the rows used."""

    block: Block
    offset: Floats | None
    terms: Sequence[EffectTerm]


def can_cache_blocks(sample: Sample) -> bool:
    """Slopes rule this out, because their columns of D depend on the working weights."""
    layout = sample.design.layout
    is_dense = sum(group.column_count for group in layout.dense) == layout.column_count - 1
    has_slopes = any(effect.slopes for effect in sample.design.spec.formula.absorbed)
    is_small = sample.partition.row_count * layout.column_count <= MAX_CACHED_ELEMENTS
    return is_dense and is_small and not (has_slopes or sample.source.is_streamed)


class CachedStepSolver(AbsorbedStepSolver):
    """Each step reads no column of the sample, and applies no row filter."""

    _working_blocks: Sequence[Block] = ()

    def move_to_point(self, point: Coefficients | None) -> float:
        blocks = self._blocks
        bounds = [0, *accumulate(item.block.row_count for item in blocks)]
        weights = np.empty(bounds[-1])

        def linearize_block(index: int) -> tuple[float, Block]:
            return self._linearize_cached_block(point, blocks[index], weights[bounds[index] : bounds[index + 1]])

        results = self.structure.kernels.map_items(linearize_block, range(len(blocks)))
        self._point = point
        self._cell_weights = weights
        self._working_blocks = [block for _, block in results]
        return sum(log_likelihood for log_likelihood, _ in results)

    def fit_working_regression(self, point: Coefficients) -> WorkingRegression:
        self._working_blocks = ()
        vars(self).pop("_blocks", None)
        return super().fit_working_regression(point)

    @cached_property
    def _blocks(self) -> list[_CachedBlock]:
        blocks: list[_CachedBlock]
        blocks, _ = self.sample.reduce_blocks(partial(_select_block_rows, self.model), add, self.model.shift)
        return blocks

    def _linearize_cached_block(
        self, point: Coefficients | None, cached: _CachedBlock, weights: Floats
    ) -> tuple[float, Block]:
        """Return the log-likelihood and the block of the step's regression, whose weights are written to `weights`."""
        block, offset, terms = cached
        outcome, *regressors = block.dense
        if point is None:
            eta = self.model.compute_initial_eta(outcome)
        else:
            tables = self._reference.split_by_term(point.effects)
            eta = add_term_values(block.combine_columns(point.columns), terms, tables, block)
            if offset is not None and self.model.offset is not None:
                eta += offset
        values = WorkingValues(np.empty(len(eta)), weights)
        log_likelihood = compute_working_values(self.model, outcome, eta, block, False, values)
        if point is None:
            np.add(values.outcome, eta if offset is None else eta - offset, out=values.outcome)
        if block.weights is not None:
            weights *= block.weights
        return log_likelihood, block._replace(dense=[values.outcome, *regressors], weights=weights)

    def _accumulate_step_sums(self, fixed_effects: FixedEffects) -> tuple[WithinTransform, Floats, Floats]:
        kernels = self.structure.kernels
        pairs = list(zip(self._working_blocks, self._blocks, strict=True))

        def sum_blocks(bounds: tuple[int, int]) -> tuple[Floats, Floats]:
            sums = kernels.allocate_table(self.effect_count, len(self._shift))
            gram = np.zeros((len(self._shift) + 1,) * 2)
            tables = self._reference.split_by_term(sums)
            for block, cached in pairs[slice(*bounds)]:
                gram += block.compute_gram(block.compute_root_weights())
                kernels.accumulate_group_sums(block.dense, block.shift, block.weights, cached.terms, tables)
            return sums, gram

        affordable_count = self.structure.cells.cell_count // (MIN_ROWS_PER_TASK_EFFECT * self.effect_count)
        task_count = min(max(affordable_count, 2), MAX_TASKS)
        task_bounds = split_range(len(pairs), -(-len(pairs) // task_count))
        return self._reference, *merge_pairwise(kernels.map_items(sum_blocks, task_bounds), add_pairs)

    def _solve_step_accurately(self, fixed_effects: FixedEffects, regressors: Ints) -> WorkingRegression:
        self._linearize(self._point, is_final=False)
        return super()._solve_step_accurately(fixed_effects, regressors)


def _select_block_rows(model: LikelihoodModel, block: Block, rows: RowRange) -> list[_CachedBlock]:
    assert model.effects is not None
    indices = None if block.keep is None else np.flatnonzero(block.keep)
    take_rows = partial(take_optional, rows=indices)
    terms = [EffectTerm(take_rows(term.codes)) for term in model.effects.build_terms(rows)]
    offset = take_rows(model.evaluate_offset(block, rows))
    block = block._replace(dense=list(map(take_rows, block.dense)), keep=None, weights=take_rows(block.weights))
    return [_CachedBlock(block, offset, terms)] if block.row_count else []
