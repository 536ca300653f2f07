"""One-way random effects: y = Xβ + u + e, where u is constant within a unit and e has the variance σₑ²/w.

GLS subtracts the fraction θᵢ = 1 − √(σₑ² / (σₑ² + Tᵢσᵤ²)) of unit i's means, where Tᵢ is the sum of its weights. The
variances are the unbiased estimates from the within and the between regression. Three passes find the pooled fit, the
means and the within cross-products, from which those of the quasi-demeaned data follow.

References:
    Swamy and Arora (1972), Econometrica 40, 261-275.
    Baltagi and Chang (1994), Journal of Econometrics 62, 67-89.
"""

from dataclasses import dataclass
from functools import partial
from math import sqrt
from typing import ClassVar, NamedTuple

import numpy as np

from betahat.covariance.base import check_table_size
from betahat.covariance.score_sums import sum_rows_by_group
from betahat.design.evaluate import get_group_codes
from betahat.design.keyed_sums import KeyedSums
from betahat.design.partition import RowRange
from betahat.design.sample import Sample
from betahat.errors import BetahatError, format_count
from betahat.estimate import ErrorVariance, Estimate, LeastSquaresEstimate, iter_score_blocks
from betahat.estimators.gls.solve import (
    accumulate_whitened_gram,
    build_gls_estimate,
    get_score_coordinates,
    solve_pooled_regression,
    solve_whitened_regression,
)
from betahat.fixed_effects.group_index import GroupIndex, build_group_index
from betahat.formula.exogeneity import has_lagged_outcome
from betahat.formula.model import format_key_label
from betahat.kernels.arrays import Floats, Ints
from betahat.kernels.parallel import use_single_blas_thread
from betahat.linalg.block import Block
from betahat.linalg.solution import LeastSquaresSolution

MIN_VARIATION_SHARE = 1e-13
"""A smaller share of a variable's sum of squares, within or between units, is rounding error."""
ZERO_VARIANCE_NOTE = "The estimated variance of the unit effects is negative. It is set to 0, which gives pooled OLS."
LAGGED_OUTCOME_NOTE = (
    "A lagged outcome is correlated with the unit effects, so random effects is inconsistent if there are any. "
    "Difference the model, and instrument the lagged difference with an earlier level."
)


class UnitMeans(NamedTuple):
    """The weighted means of V in each unit. As an `ErrorModel`, it is the within transformation."""

    units: GroupIndex
    weights: Floats
    """The sum of the weights in each unit, of shape (units,)."""
    values: Floats
    """Of shape (units, K + 1)."""

    def expand_to_rows(self, table: Floats, rows: RowRange) -> Floats:
        """Return the row of `table` for the unit of each of `rows`, transposed. It is arbitrary for an unused unit."""
        return table.take(self.units.encode_rows(rows), axis=0, mode="clip").T

    def whiten_columns(self, columns: Floats, _: Block, rows: RowRange) -> Floats:
        columns -= self.expand_to_rows(self.values, rows)
        return columns


class ErrorComponents(NamedTuple):
    """The `ErrorModel` of random effects, with the intermediate results that its specification tests need."""

    means: UnitMeans
    within_gram: Floats
    within_rank: int
    between_rank: int
    idiosyncratic_variance: float
    unit_variance: float
    between_scales: Floats
    """1 − θ for each unit."""

    @property
    def between_gram(self) -> Floats:
        """The Gram matrix of the part of the unit means that quasi-demeaning leaves."""
        return _compute_weighted_gram(self.means.values, self.means.weights * self.between_scales**2)

    def whiten_columns(self, columns: Floats, block: Block, rows: RowRange) -> Floats:
        row_means = self.means.expand_to_rows(self.means.values, rows)
        row_means *= 1 - self.means.expand_to_rows(self.between_scales, rows)
        columns -= row_means
        return columns


class _RankDeficientRegression(NamedTuple):
    basis: Floats
    """The orthonormal combinations of the regressors, of shape (K, rank)."""
    ss_residual: float

    @property
    def rank(self) -> int:
        return int(self.basis.shape[1])


@dataclass(frozen=True)
class RandomEffects:
    """The `Estimator` behind `random_effects`. The units are those of the model's `unit=`."""

    panel_options: ClassVar = ("unit",)

    def fit_sample(self, sample: Sample) -> Estimate:
        spec = sample.design.spec
        if not spec.panel.unit:
            raise BetahatError('random_effects needs unit=, the column that identifies the units, such as unit="firm".')
        spec = spec._replace(keys=tuple(dict.fromkeys((*spec.keys, *spec.panel.unit))))
        pooled = solve_pooled_regression(sample.replace_design(spec=spec), "random_effects")
        with use_single_blas_thread():
            means = _compute_unit_means(pooled)
            components = _estimate_components(pooled, means, accumulate_whitened_gram(pooled, means))
            regression = solve_whitened_regression(components.within_gram + components.between_gram)
        log_scale = np.log(components.idiosyncratic_variance * pooled.df_residual / regression.ss_residual)
        error_variance = ErrorVariance(np.eye(1, len(pooled.moments.gram))[0] * log_scale, components.unit_variance)
        notes: tuple[str, ...] = () if components.unit_variance else (ZERO_VARIANCE_NOTE,)
        if has_lagged_outcome(spec.formula):
            notes = (*notes, LAGGED_OUTCOME_NOTE)
        statistics = _summarize_components(components, pooled.nobs)
        return build_gls_estimate("Random effects", pooled, components, regression, error_variance, statistics, notes)


def _compute_unit_means(pooled: LeastSquaresEstimate) -> UnitMeans:
    key = pooled.spec.panel.unit
    coordinates = get_score_coordinates(pooled)
    element_count = get_group_codes(key, pooled.sample.rows).group_count * len(coordinates)
    check_table_size(element_count, "random_effects", "units × columns", "Use fewer terms.")
    add_rows = partial(_add_weighted_rows, pooled.solution)
    padded_count = (len(coordinates) + 3) // 4 * 4  # the kernel is fastest on a multiple of 4
    totals = sum_rows_by_group(pooled.build_score_model(), key, add_rows, padded_count)
    sums = totals.sums[:, : len(coordinates)]
    if isinstance(totals, KeyedSums):
        units = GroupIndex(key, totals.size, totals.keys)
    else:
        units = build_group_index(key, totals.groups, sums[:, 0], sums[:, 0])
        sums = sums if units.size == len(sums) else sums[totals.is_observed]
    return UnitMeans(units, sums[:, 0].copy(), sums @ coordinates / sums[:, :1])


def _add_weighted_rows(solution: LeastSquaresSolution, block: Block, codes: Ints, table: Floats) -> None:
    for chunk, _ in iter_score_blocks(block, solution):
        chunk.add_by_group(chunk.get_row_weights(), codes[chunk.start - block.start :][: chunk.row_count], table)


def _estimate_components(pooled: LeastSquaresEstimate, means: UnitMeans, within_gram: Floats) -> ErrorComponents:
    """Equate the residual sums of squares of the within and the between regression to their expectations."""
    unit_count = len(means.weights)
    unit_label = format_key_label(means.units.key)
    within = _solve_rank_deficient_regression(within_gram)
    within_df = pooled.nobs - unit_count - within.rank
    if within_df < 1 or within.ss_residual <= MIN_VARIATION_SHARE * pooled.solution.ss_residual:
        raise BetahatError(
            f"The idiosyncratic variance cannot be estimated: no residual variation is left within {unit_label}, "
            f"with {format_count(pooled.nobs, 'row')} in {format_count(unit_count, 'unit')}. Check unit=, or use ols."
        )
    between = _solve_rank_deficient_regression(_compute_weighted_gram(means.values, means.weights))
    between_df = unit_count - between.rank
    if between_df < 1:
        raise BetahatError(
            f"The variance of the unit effects cannot be estimated: the regressors fit the means of {unit_label} "
            f"perfectly, with {format_count(unit_count, 'unit')}. Use fewer terms, or absorb {unit_label} with ols."
        )
    idiosyncratic_variance = within.ss_residual / within_df
    leverages = means.weights * np.square(means.values[:, :-1] @ between.basis).sum(1)
    unit_variance = (between.ss_residual - between_df * idiosyncratic_variance) / (means.weights @ (1 - leverages))
    unit_variance = max(float(unit_variance), 0.0)
    scales = 1 / np.sqrt(1 + means.weights * (unit_variance / idiosyncratic_variance))
    return ErrorComponents(means, within_gram, within.rank, between.rank, idiosyncratic_variance, unit_variance, scales)


def _solve_rank_deficient_regression(gram: Floats) -> _RankDeficientRegression:
    """Regress the last column of V on the directions that vary in `gram`, the within or the between part of V′WV."""
    shares, directions = np.linalg.eigh(gram[:-1, :-1])
    varies = shares > MIN_VARIATION_SHARE
    basis = directions[:, varies] / np.sqrt(shares[varies])
    theta = gram[-1, :-1] @ basis
    return _RankDeficientRegression(basis, float(gram[-1, -1] - theta @ theta))


def _compute_weighted_gram(values: Floats, weights: Floats) -> Floats:
    scaled = values * np.sqrt(weights)[:, None]
    return scaled.T @ scaled


def _summarize_components(components: ErrorComponents, nobs: float) -> dict[str, float]:
    """Return the columns of `glance`. `theta` is the mean over the units, and has a range if they differ."""
    theta = 1 - components.between_scales
    theta_range = {"theta_min": float(theta.min()), "theta_max": float(theta.max())} if np.ptp(theta) else {}
    variance_at_mean_weight = components.idiosyncratic_variance * nobs / float(components.means.weights.sum())
    return {
        "units": len(theta),
        "theta": float(theta.mean()),
        **theta_range,
        "sigma_u": sqrt(components.unit_variance),
        "sigma_e": sqrt(components.idiosyncratic_variance),
        "rho": components.unit_variance / (components.unit_variance + variance_at_mean_weight),
    }
