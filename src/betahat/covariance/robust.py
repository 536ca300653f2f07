"""Heteroskedasticity-robust covariances, HC0 to HC3.

The meat is Σ sᵢsᵢ′ over the scores sᵢ = wᵢûᵢxᵢ of the rows. The kinds differ only in their `corrections`. A row of
leverage 1 has a zero residual whatever its error variance, so whatever depends on that row has no standard error.

References:
    White (1980), Econometrica 48, 817-838.
    MacKinnon and White (1985), Journal of Econometrics 29, 305-325.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from operator import add
from typing import NamedTuple

import numpy as np

from betahat.covariance.base import EIGENVALUE_TOLERANCE, CovarianceEstimate, CovarianceEstimator
from betahat.covariance.corrections import (
    adjust_for_leverage,
    compute_hc_correction,
    has_unit_leverage,
    requires_leverage,
)
from betahat.covariance.degenerate.masking import FULL_LEVERAGE_CAUSE, has_residuals, is_singular, mask_directions
from betahat.design.partition import RowRange
from betahat.errors import format_list
from betahat.estimate import LeastSquaresEstimate, ScoreModel, get_score_basis, iter_score_blocks
from betahat.kernels.arrays import Floats
from betahat.linalg.block import Block
from betahat.linalg.solution import LeastSquaresSolution
lazy from betahat.covariance.degenerate.bisection import find_degenerate_with_effects

RESIDUAL_CHECK_ROWS = 1 << 11
"""With absorbed effects and up to this many rows, the residuals are the cheapest way to rule out a leverage of 1."""

type LeverageFunction = Callable[[Block, RowRange], Floats]


@dataclass(frozen=True)
class Robust(CovarianceEstimator):
    kind: str

    @property
    def name(self) -> str:
        return f"robust ({self.kind})"

    def compute_covariance(self, model: ScoreModel) -> CovarianceEstimate:
        sums = _accumulate_sums(model, self.kind)
        basis = get_score_basis(model.solution)
        correction = compute_hc_correction(self.kind, model.nobs, model.df_residual)
        matrix = basis.T @ sums.meat @ basis * correction
        covariance = CovarianceEstimate(matrix, model.df_inference, self.name, correction=correction)
        if requires_leverage(self.kind):
            return _mask_listed_rows(covariance, model, sums)
        return mask_unit_leverage(covariance, model) if _may_have_zero_residual(model, sums) else covariance


class _RobustSums(NamedTuple):
    """Sums over consecutive rows, in the columns Z. Addition appends the rows of the right operand."""

    meat: Floats
    row_count: int
    unit_leverage_gram: Floats | float = 0.0
    """Z′WZ over the `unit_leverage_rows`."""
    unit_leverage_rows: tuple[int, ...] = ()
    smallest_residual: float = 0.0
    """In absolute value; 0 if it was not computed."""

    def __add__(self, other: _RobustSums) -> _RobustSums:  # type: ignore[override]
        return _RobustSums(
            self.meat + other.meat,
            self.row_count + other.row_count,
            self.unit_leverage_gram + other.unit_leverage_gram,
            (*self.unit_leverage_rows, *(self.row_count + row for row in other.unit_leverage_rows)),
            min(self.smallest_residual, other.smallest_residual),
        )


def build_leverage_function(model: ScoreModel | LeastSquaresEstimate) -> LeverageFunction:
    """Return a function that computes the leverages of a block from `iter_score_blocks`, absorbed effects included.

    With frequency weights, a row's leverage is that of one of its repeats.
    """
    basis = get_score_basis(model.solution)
    inverse_gram = basis @ basis.T
    has_frequency_weights = model.spec.has_frequency_weights
    compute_effect_leverages = model.effects.build_leverage_function(model.sample) if model.effects else None

    def compute_leverages(block: Block, rows: RowRange) -> Floats:
        chunks = block.iter_chunks(2 * len(block.dense))
        leverages = np.concatenate([chunk.compute_quadratic_forms(inverse_gram) for chunk in chunks])
        if compute_effect_leverages is not None:
            block_rows = rows._replace(start=block.row_slice.start, stop=block.row_slice.stop)
            leverages += block.fill_excluded_rows(compute_effect_leverages(block_rows))
        weights = block.working_weights if has_frequency_weights else block.weights
        return leverages if weights is None else leverages * weights

    return compute_leverages


def mask_unit_leverage(covariance: CovarianceEstimate, model: ScoreModel) -> CovarianceEstimate:
    """Mark what depends on a row of leverage 1 as inestimable, for a covariance that computes no leverages itself."""
    if not has_residuals(model):
        return covariance
    if model.effects:
        directions = find_degenerate_with_effects(model, None)
        return mask_directions(covariance, model, directions, FULL_LEVERAGE_CAUSE)
    if not is_singular(covariance.matrix, model):
        return covariance
    return _mask_listed_rows(covariance, model, _accumulate_sums(model, "HC2"))


def _may_have_zero_residual(model: ScoreModel, sums: _RobustSums) -> bool:
    """Test a necessary condition for a row of leverage 1, with a tolerance far above the error of absorption."""
    if not (model.effects and sums.smallest_residual):
        return True
    ss_total = model.effects.centered_sums_of_squares[model.sample.design.layout.outcome.column - 1]
    sum_of_squares = max(ss_total, model.solution.ss_residual)
    return bool(sums.smallest_residual**2 < EIGENVALUE_TOLERANCE * sum_of_squares / model.total_weight)


def _mask_listed_rows(covariance: CovarianceEstimate, model: ScoreModel, sums: _RobustSums) -> CovarianceEstimate:
    """Mark what depends on `sums.unit_leverage_rows` as inestimable, with a note that lists them."""
    if not (sums.unit_leverage_rows and model.df_residual):
        return covariance
    basis = get_score_basis(model.solution)
    noun = "row" if len(sums.unit_leverage_rows) == 1 else "rows"
    row_numbers = format_list(f"{row + 1:,}" for row in sums.unit_leverage_rows)
    cause = f"{FULL_LEVERAGE_CAUSE} ({noun} {row_numbers}, counting from 1)"
    return mask_directions(covariance, model, basis.T @ sums.unit_leverage_gram @ basis, cause)


def _accumulate_sums(model: ScoreModel, kind: str) -> _RobustSums:
    solution = model.solution
    sum_block = partial(
        _sum_block,
        solution,
        kind,
        build_leverage_function(model) if requires_leverage(kind) else None,
        model.spec.has_frequency_weights,
        model.effects is not None and model.sample_statistics.row_count <= RESIDUAL_CHECK_ROWS,
    )
    sums: _RobustSums
    sums, _ = model.sample.reduce_blocks(sum_block, add, solution.shift, solution.is_double_double)
    return sums


def _sum_block(
    solution: LeastSquaresSolution,
    kind: str,
    compute_leverages: LeverageFunction | None,
    has_frequency_weights: bool,
    check_residuals: bool,
    block: Block,
    rows: RowRange,
) -> _RobustSums:
    def sum_chunk(chunk: Block, residual_coefficients: Floats) -> _RobustSums:
        # Each repeat of a row has its own score, so a frequency weight enters the meat unsquared.
        row_scales = chunk.compute_root_weights() if has_frequency_weights else chunk.get_row_weights()
        if has_frequency_weights and chunk.working_weights is not None:
            row_scales = np.sqrt(chunk.apply_weights(chunk.working_weights))
        if compute_leverages is None:
            meat = chunk.compute_gram(row_scales, residual_coefficients)
            if not check_residuals:
                return _RobustSums(meat, chunk.row_count)
            residuals = chunk.select_used_rows(chunk.combine_columns(residual_coefficients))
            return _RobustSums(meat, chunk.row_count, smallest_residual=np.abs(residuals).min(initial=np.inf))

        leverages = compute_leverages(chunk, rows)
        row_scales = adjust_for_leverage(kind, 1.0 if row_scales is None else row_scales, leverages)
        is_unit = has_unit_leverage(leverages)
        if not is_unit.any():
            return _RobustSums(chunk.compute_gram(row_scales, residual_coefficients), chunk.row_count)
        meat = chunk.compute_gram(np.where(is_unit, 0.0, row_scales), residual_coefficients)
        unit_leverage_gram = chunk.compute_gram(np.sqrt(chunk.apply_weights(is_unit.astype(np.float64))))
        return _RobustSums(meat, chunk.row_count, unit_leverage_gram, tuple(np.flatnonzero(is_unit).tolist()))

    return reduce(add, (sum_chunk(chunk, coefficients) for chunk, coefficients in iter_score_blocks(block, solution)))
