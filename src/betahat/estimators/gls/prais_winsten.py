"""Regression with stationary AR(1) errors within each unit: √wₜ uₜ = ρ √wₜ₋₁ uₜ₋₁ + eₜ.

A row whose predecessor is g periods earlier has ρᵍ times that row subtracted, and is scaled by √((1 − ρ²)/(1 − ρ²ᵍ)).
A unit's first row is the limit g → ∞. The whitened cross-products follow from those of each row with its predecessor,
summed by g, so the iterations do not read the rows.

References:
    Prais and Winsten (1954), Cowles Commission Discussion Paper 383.
    Baltagi and Wu (1999), Econometric Theory 15, 814-823.
"""

from dataclasses import dataclass
from functools import partial
from math import log1p
from typing import Any, ClassVar, NamedTuple

import numpy as np

from betahat.covariance.hac import build_masked_panel_index
from betahat.covariance.row_access import load_random_access_rows, take_block_rows
from betahat.design.partition import RowRange
from betahat.design.periods import check_time_step
from betahat.design.sample import Sample
from betahat.errors import BetahatError
from betahat.estimate import ErrorVariance, Estimate, LeastSquaresEstimate
from betahat.estimators.gls.solve import (
    WhitenedRegression,
    build_gls_estimate,
    solve_pooled_regression,
    solve_whitened_regression,
    stack_coordinates,
)
from betahat.formula.exogeneity import has_lagged_outcome
from betahat.kernels.arrays import Floats, Ints
from betahat.kernels.double_double import Matrix
from betahat.kernels.parallel import use_single_blas_thread
from betahat.linalg.block import Block

RHO_TOLERANCE = 1e-11
MAX_ITERATIONS = 10_000
LAGGED_OUTCOME_NOTE = (
    "With a lagged outcome, the estimates are correlated with that of rho, which the standard errors treat as known, "
    "so they are too small. Use ols with enough lags to remove the serial correlation."
)

type GramsByGap = dict[int, Floats]
"""For each gap, the weighted Gram matrix of [Vₜ − Vₛ, Vₛ] over the rows t with the predecessor s.

Differences avoid cancellation when ρ is near 1.
"""


class Predecessors(NamedTuple):
    """For each input row, the previous used row of its unit."""

    all_rows: Block
    coordinates: Matrix
    """Maps Z to V."""
    indices: Ints
    """Any used row where `gaps` is 0."""
    gaps: Ints
    """The number of periods since the predecessor; 0 if there is none."""

    def gather_columns(self, block: Block) -> Floats:
        """Return V′ of the predecessors of the rows of `block`, rescaled to the weights of those rows."""
        lagged = take_block_rows(self.all_rows, self.indices[block.row_slice])
        columns = lagged.multiply_matrix(self.coordinates)
        if lagged.weights is not None and block.weights is not None:
            columns *= block.fill_excluded_rows(np.sqrt(lagged.weights / block.weights))
        return columns


class Autoregression(NamedTuple):
    """The `ErrorModel` of Prais-Winsten."""

    predecessors: Predecessors
    rho: float

    def whiten_columns(self, columns: Floats, block: Block, _: RowRange) -> Floats:
        correlations, precisions = _compute_gap_factors(self.rho, self.predecessors.gaps[block.row_slice])
        columns -= correlations * self.predecessors.gather_columns(block)
        columns *= np.sqrt(precisions)
        return columns


@dataclass(frozen=True)
class PraisWinsten:
    """The `Estimator` behind `prais_winsten`. The order of the rows is that of the model's `unit=` and `time=`."""

    panel_options: ClassVar = ("unit", "time", "period")

    def fit_sample(self, sample: Sample) -> Estimate:
        spec = sample.design.spec
        if spec.panel.time is None:
            raise BetahatError("prais_winsten orders the rows by time. Pass time=, and unit= for a panel.")
        sample.require_in_memory("prais_winsten")
        keys = tuple(dict.fromkeys((*spec.keys, *spec.panel.unit)))
        spec = spec._replace(keys=keys, required=tuple(dict.fromkeys((*spec.required, spec.panel.time))))
        pooled = solve_pooled_regression(sample.replace_design(spec=spec), "prais_winsten")
        if pooled.nobs != pooled.sample_statistics.used_count:
            raise BetahatError(
                "Frequency weights above 1 repeat a row within one period, and prais_winsten needs one row for each "
                "period. Pass weights=."
            )
        predecessors = _find_predecessors(pooled)
        solution = pooled.solution
        with use_single_blas_thread():
            sum_block = partial(_sum_grams_by_gap, predecessors)
            grams, _ = pooled.sample.reduce_blocks(sum_block, _merge_grams, solution.shift, solution.is_double_double)
            rho, regression, iteration_count = _iterate_to_convergence(grams)
        error_variance = ErrorVariance(np.eye(1, len(pooled.moments.gram))[0] * -log1p(-(rho**2)))
        statistics = {"rho": rho, "iterations": iteration_count}
        error_model = Autoregression(predecessors, rho)
        notes = (LAGGED_OUTCOME_NOTE,) if has_lagged_outcome(spec.formula) else ()
        return build_gls_estimate("Prais-Winsten", pooled, error_model, regression, error_variance, statistics, notes)


def _find_predecessors(pooled: LeastSquaresEstimate) -> Predecessors:
    panel = pooled.spec.panel
    all_rows = load_random_access_rows(pooled.build_score_model(), "prais_winsten").block
    panel_index = build_masked_panel_index(panel, pooled.sample.rows, all_rows.keep)
    order = panel_index.order
    periods = panel_index.periods[order]
    units = panel_index.units[order]
    indices = np.full(all_rows.row_count, order[0])
    indices[order[1:]] = order[:-1]
    gaps = np.zeros(all_rows.row_count, np.int64)
    gaps[order[1:]] = np.diff(periods) * (units[1:] == units[:-1])
    if not (gaps == 1).any():
        check_time_step(panel, periods, units)
        raise BetahatError("rho cannot be estimated, because every unit has a single row. Check unit= and time=.")
    return Predecessors(all_rows, stack_coordinates(pooled), indices, gaps)


def _sum_grams_by_gap(predecessors: Predecessors, block: Block, _: RowRange) -> GramsByGap:
    grams: GramsByGap = {}
    for chunk in block.iter_chunks(8 * block.column_count):  # small enough for the cache
        lagged = predecessors.gather_columns(chunk)
        columns = np.vstack([chunk.multiply_matrix(predecessors.coordinates) - lagged, lagged])
        if (root_weights := chunk.compute_root_weights()) is not None:
            columns *= root_weights
        gaps = predecessors.gaps[chunk.row_slice]
        other_rows = np.flatnonzero(gaps != 1)
        other_columns = columns[:, other_rows]
        other_gaps = gaps[other_rows]
        columns[:, other_rows] = 0
        parts = {gap: other_columns[:, other_gaps == gap] for gap in np.unique(other_gaps).tolist()} | {1: columns}
        grams = _merge_grams(grams, {gap: part @ part.T for gap, part in parts.items()})
    return grams


def _merge_grams(first: GramsByGap, second: GramsByGap) -> GramsByGap:
    return first | {gap: first.get(gap, 0) + gram for gap, gram in second.items()}


def _iterate_to_convergence(grams: GramsByGap) -> tuple[float, WhitenedRegression, int]:
    """Alternate between ρ and β, starting from OLS. Return ρ, the last regression and the number of iterations."""
    size = len(grams[1]) // 2
    gaps = np.array(list(grams))
    stacked_grams = np.array(list(grams.values())).reshape(-1, 2, size, 2, size)
    adjacent_gram = grams[1].reshape(2, size, 2, size)
    rho = _regress_on_lag(adjacent_gram, np.eye(size)[-1])
    for iteration in range(1, MAX_ITERATIONS + 1):
        if not abs(rho) < 1:
            raise BetahatError(
                f"The estimate of rho is {rho:.4g}, so the errors are not stationary. "
                "Fit the model in first differences, with diff(y) ~ diff(x)."
            )
        correlations, precisions = _compute_gap_factors(rho, gaps)
        factors = np.column_stack([np.ones(len(gaps)), 1 - correlations]) * np.sqrt(precisions)[:, None]
        regression = solve_whitened_regression(np.einsum("ga,gb,gaibj->ij", factors, factors, stacked_grams))
        next_rho = _regress_on_lag(adjacent_gram, regression.residual)
        if abs(next_rho - rho) < RHO_TOLERANCE:
            return rho, regression, iteration
        rho = next_rho
    raise BetahatError(
        f"rho did not converge in {MAX_ITERATIONS:,} iterations; its last value was {rho:.4g}. "
        'Use ols with vcov="NeweyWest".'
    )


@np.errstate(all="ignore")
def _regress_on_lag(adjacent_gram: Floats, residual: Floats) -> float:
    """Return the slope of the residual V @ `residual` on its lag, without a constant."""
    cross_product, lagged_squares = adjacent_gram[:, :, 1] @ residual @ residual
    return float(1 + cross_product / lagged_squares)


def _compute_gap_factors(rho: float, gaps: Ints) -> tuple[Floats, Floats]:
    """Return, for each of `gaps`, the correlation with the predecessor and the relative precision of the innovation."""
    correlations: Any = np.where(gaps == 1, rho, 0.0)
    is_long = gaps > 1
    correlations[is_long] = rho ** gaps[is_long]
    return correlations, (1 - rho**2) / (1 - correlations**2)
