"""A linear factor model: time-series alphas and betas, the GRS test, and cross-sectional risk premia.

References:
    Gibbons, Ross and Shanken (1989), Econometrica 57, 1121-1152.
    Shanken (1992), Review of Financial Studies 5, 1-33.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from betahat import limits
from betahat.covariance.bartlett import compute_hac_meat
from betahat.covariance.classical import Classical
from betahat.covariance.corrections import (
    adjust_for_leverage,
    apply_cluster_correction,
    compute_hc_correction,
    compute_parameter_correction,
    has_unit_leverage,
    requires_leverage,
)
from betahat.covariance.hac import NeweyWest, build_masked_panel_index
from betahat.covariance.robust import Robust
from betahat.design.evaluate import get_group_codes
from betahat.design.groups import to_python_values
from betahat.design.sorting import argsort_keys
from betahat.distributions import compute_f_p_value
from betahat.errors import BetahatError, format_count, format_list
from betahat.estimators.finance.returns import NO_RETURNS_MESSAGE, ReturnSample, build_calendar, check_result_size
from betahat.estimators.finance.time_series import TimeSeriesFits, invert_grams, regress_on_factors
from betahat.formula.nodes import Node
from betahat.kernels.arrays import Bools, Floats, Ints

FACTOR_TOLERANCE = 1e-9
"""The values of a factor in one period may differ by this fraction of its range."""

type SeriesCovariance = Classical | Robust | NeweyWest


class ReturnMatrix(NamedTuple):
    """The excess returns of N assets and the values of K factors in T periods, each of which has some return."""

    assets: Sequence[pl.Series]
    """The key columns that name the assets."""
    periods: Ints
    returns: Floats
    """Shape (N, T); not finite where missing."""
    factors: Floats
    """Shape (K, T)."""
    input_count: int
    """The number of returns in the filtered rows, missing ones included."""


class GrsTest(NamedTuple):
    """The F test that all alphas are zero. NaN represents null."""

    statistic: float = np.nan
    df: float = np.nan
    df2: float = np.nan
    p_value: float = np.nan
    notes: tuple[str, ...] = ()


class CrossSections(NamedTuple):
    """The regression of each period's returns on the betas."""

    premia: Floats
    """Shape (terms, periods); NaN in a period whose assets do not identify them."""
    r_squared: float
    """One minus the variance of the assets' mean pricing errors, divided by that of their mean returns."""


def build_wide_matrix(data: ReturnSample, outcomes: Sequence[Node], risk_free: Node | None) -> ReturnMatrix:
    """Arrange data that have a row for each period, and the returns of one asset in each of `outcomes`."""
    keep = data.filtered.keep
    rows: slice | Ints = slice(None) if keep is None else np.flatnonzero(keep)
    periods = np.arange(data.statistics.used_count)
    if data.spec.panel.time is not None:
        panel_index = build_masked_panel_index(data.spec.panel, data.sample.rows, keep)
        rows = panel_index.order
        periods = panel_index.sorted_periods
    returns = np.empty((len(outcomes), len(periods)))
    for asset_returns, outcome in zip(returns, outcomes, strict=True):
        asset_returns[:] = data.evaluate_returns(outcome, risk_free)[rows]
    factors = np.array([values[rows] for values in data.filtered.values])
    assets = [pl.Series("asset", [outcome.label for outcome in outcomes])]
    return _drop_empty_periods(ReturnMatrix(assets, periods, returns, factors, returns.size))


def build_long_matrix(data: ReturnSample, risk_free: Node | None) -> ReturnMatrix:
    """Arrange data that have a row for each unit and period. The assets are sorted by their keys."""
    panel = data.spec.panel
    all_rows = data.sample.rows
    panel_index = build_masked_panel_index(panel, all_rows, data.filtered.keep)
    calendar = build_calendar(all_rows, panel_index)
    rows = slice(None) if panel_index.present is None else panel_index.present
    period_indices = calendar.index_by_row[rows]

    units = get_group_codes(panel.unit, all_rows)
    codes = np.flatnonzero(np.bincount(units.codes[rows]))
    keys = units.decode_keys(codes)
    order = argsort_keys(keys)
    index_by_code = np.zeros(units.group_count, np.intp)
    index_by_code[codes[order]] = np.arange(len(codes))
    assets = [key.take_rows(order).to_series(node.label) for node, key in zip(panel.unit, keys, strict=True)]

    period_count = len(calendar.periods)
    check_result_size(len(codes) * period_count * (1 + len(data.regressors)), "assets × periods × terms")
    returns = np.full((len(codes), period_count), np.nan)
    cells = index_by_code.take(units.codes[rows]) * period_count + period_indices
    returns.reshape(-1)[cells] = data.evaluate_returns(data.spec.formula.outcome, risk_free)[rows]
    factors = np.empty((len(data.regressors), period_count))
    for factor, regressor, values in zip(factors, data.regressors, data.filtered.values, strict=True):
        factor[period_indices] = values[rows]
        differences = np.abs(factor.take(period_indices) - values[rows])
        if differences.max() > FACTOR_TOLERANCE * np.ptp(factor):
            (time,) = to_python_values(calendar.times.take_rows(period_indices[[differences.argmax()]]))
            raise BetahatError(
                f"A factor has one value in each period, but {regressor.name} differs between assets in period {time}. "
                "For characteristics of the assets, use fama_macbeth."
            )
    return _drop_empty_periods(ReturnMatrix(assets, calendar.periods, returns, factors, len(cells)))


def _drop_empty_periods(matrix: ReturnMatrix) -> ReturnMatrix:
    has_return = np.isfinite(matrix.returns).any(0)
    if has_return.all():
        return matrix
    if not has_return.any():
        raise BetahatError(NO_RETURNS_MESSAGE)
    return matrix._replace(
        periods=matrix.periods[has_return], returns=matrix.returns[:, has_return], factors=matrix.factors[:, has_return]
    )


def fit_time_series(matrix: ReturnMatrix, factor_names: Sequence[str]) -> TimeSeriesFits:
    """Regress each asset on the factors. Raises BetahatError if no asset has identified betas."""
    fits = regress_on_factors(matrix.returns, matrix.factors[None])
    if fits.is_identified.any():
        return fits
    if fits.nobs.max() <= len(factor_names):
        raise BetahatError(
            f"An alpha and {format_count(len(factor_names), 'beta')} need more than "
            f"{format_count(len(factor_names), 'period')}, but no asset has more than {fits.nobs.max()}."
        )
    raise BetahatError(
        f"The betas are not identified: one of the factors {format_list(factor_names)} is constant, or is collinear "
        "with the others. Remove it."
    )


@np.errstate(all="ignore")
def compute_time_series_std_errors(fits: TimeSeriesFits, covariance: SeriesCovariance, periods: Ints) -> Floats:
    """Return the standard errors of the alphas and betas, of shape (N, 1 + K), with the corrections of `ols`.

    A Newey-West `covariance` must have its number of lags.
    """
    df = fits.df_residual
    inverse_counts = 1 / fits.nobs[: len(fits.inverse_grams), None]
    if isinstance(covariance, Classical):
        mean_distances = np.vecdot(fits.factor_means, np.matvec(fits.inverse_grams, fits.factor_means))
        variances = np.hstack([inverse_counts + mean_distances[:, None], np.einsum("bii->bi", fits.inverse_grams)])
        return np.asarray(np.sqrt(variances * (fits.ss_residual / df)[:, None]))

    # Each coefficient is a weighted sum of the returns.
    beta_weights = fits.inverse_grams @ fits.centered_factors
    alpha_weights = inverse_counts - np.vecmat(fits.factor_means, beta_weights)
    weights = np.concatenate([alpha_weights[:, None], beta_weights], axis=1)
    leverages = inverse_counts + np.einsum("bkt,bkt->bt", beta_weights, fits.centered_factors)
    residuals = fits.residuals
    if isinstance(covariance, NeweyWest):
        all_weights = np.broadcast_to(weights, (len(residuals), *weights.shape[1:]))
        meats = [
            compute_hac_meat((asset_weights * asset_residuals).T, periods, covariance.lags or 0).diagonal()
            for asset_weights, asset_residuals in zip(all_weights, residuals, strict=True)
        ]
        variances = np.array(meats)
        correction = apply_cluster_correction(compute_parameter_correction(fits.nobs, df), fits.nobs)
    else:
        if requires_leverage(covariance.kind):
            residuals = adjust_for_leverage(covariance.kind, residuals, leverages)
        variances = np.matvec(weights**2, residuals**2)
        correction = compute_hc_correction(covariance.kind, fits.nobs, df)
    is_estimable = ~has_unit_leverage(leverages).any(1)
    return np.asarray(np.sqrt(variances * np.where(is_estimable, correction, np.nan)[:, None]))


def run_grs_test(matrix: ReturnMatrix, fits: TimeSeriesFits) -> GrsTest:
    """Test the alphas over the periods in which every asset has a return.

    F = (T − N − K)/N × α′(E′E)⁻¹α / (1/T + μ′(F′F)⁻¹μ) for the residuals E, the centred factors F and their means μ.
    """
    asset_count, total_period_count = matrix.returns.shape
    factor_count = len(matrix.factors)
    is_complete = np.isfinite(matrix.returns).all(0)
    period_count = int(np.count_nonzero(is_complete))
    df2 = period_count - asset_count - factor_count
    if df2 < 1:
        return _build_null_test(
            f"it needs more than {asset_count + factor_count:,} periods (assets plus factors) in which every asset has "
            f"a return, and there are {period_count:,}"
        )
    if asset_count > limits.COLUMNS:
        return _build_null_test(f"its limit is {limits.COLUMNS:,} assets")
    notes: tuple[str, ...] = ()
    if period_count < total_period_count:
        fits = regress_on_factors(matrix.returns[:, is_complete], matrix.factors[None, :, is_complete])
        notes = (f"The GRS test uses the {period_count:,} periods in which every asset has a return.",)
    residual_precision, is_regular = invert_grams(fits.residuals @ fits.residuals.T)
    if not is_regular:
        return _build_null_test("a return or a factor is a linear combination of the others")
    alphas = fits.alphas
    (factor_means,) = fits.factor_means
    alpha_variance = 1 / period_count + factor_means @ fits.inverse_grams[0] @ factor_means
    statistic = float(df2 / asset_count * (alphas @ residual_precision @ alphas) / alpha_variance)
    return GrsTest(statistic, asset_count, df2, compute_f_p_value(statistic, asset_count, df2), notes)


def _build_null_test(cause: str) -> GrsTest:
    return GrsTest(notes=(f"There is no GRS test: {cause}.",))


@np.errstate(all="ignore")
def fit_cross_sections(matrix: ReturnMatrix, betas: Floats, is_priced: Bools, has_constant: bool) -> CrossSections:
    """Regress each period's returns on `betas` (N × K), over the assets in `is_priced` that have a return."""
    assets = slice(None) if is_priced.all() else is_priced
    returns = matrix.returns[assets]
    loadings = np.insert(betas[assets], 0, 1.0, axis=1) if has_constant else betas[assets]
    asset_count, term_count = loadings.shape
    if asset_count < term_count or not invert_grams(loadings.T @ loadings)[1]:
        return CrossSections(np.full((term_count, len(matrix.periods)), np.nan), np.nan)

    # Betas are often nearly collinear with the constant, so the normal equations use an orthonormal basis.
    basis, triangular_factor = np.linalg.qr(loadings)
    is_present = np.isfinite(returns)
    if is_present.all():
        premia = np.linalg.solve(triangular_factor, basis.T) @ returns
        mean_returns = returns.mean(1)
        pricing_errors = mean_returns - loadings @ premia.mean(1)
    else:
        returns = np.where(is_present, returns, 0.0)
        outer_products = (basis[:, :, None] * basis[:, None]).reshape(asset_count, -1)
        inverse_grams, is_solved = invert_grams((is_present.T @ outer_products).reshape(-1, term_count, term_count))
        premia = np.linalg.inv(triangular_factor) @ np.matvec(inverse_grams, returns.T @ basis).T
        counts = is_present[:, is_solved].sum(1)
        mean_returns = returns[:, is_solved].sum(1) / counts
        pricing_errors = mean_returns - np.vecdot(loadings, is_present[:, is_solved] @ premia.T[is_solved]) / counts
        mean_returns = mean_returns[counts > 0]
        pricing_errors = pricing_errors[counts > 0]
    has_variation = len(mean_returns) > term_count and np.ptp(mean_returns) > 0
    return CrossSections(premia, float(1 - pricing_errors.var() / mean_returns.var()) if has_variation else np.nan)
