"""The time-series regressions of many returns on a constant and a few factors, each over its own periods."""

from typing import NamedTuple

import numpy as np

from betahat.kernels.arrays import Bools, Floats, Ints

MIN_CORRELATION_EIGENVALUE = 1e-10
"""Variables are collinear if their correlation matrix has a smaller eigenvalue."""
ROUNDING_VARIANCE = 1e-26
"""A sum of squares below this fraction of the uncentred one is rounding error."""


class TimeSeriesFits(NamedTuple):
    """B regressions with K slopes over T periods. An axis of length 1 in place of B is common to all of them.

    The statistics of a regression are NaN unless it `is_identified`.
    """

    nobs: Ints
    is_identified: Bools
    return_means: Floats
    factor_means: Floats
    """Shape (B, K)."""
    centered_factors: Floats
    """Shape (B, K, T); 0 in unused periods."""
    inverse_grams: Floats
    """Shape (B, K, K): the inverse cross-products of `centered_factors`."""
    betas: Floats
    """Shape (B, K)."""
    residuals: Floats
    """Shape (B, T); 0 in unused periods."""
    ss_residual: Floats
    ss_total: Floats

    @property
    def alphas(self) -> Floats:
        return np.asarray(self.return_means - np.vecdot(self.betas, self.factor_means))

    @property
    def df_residual(self) -> Floats:
        df = self.nobs - self.betas.shape[1] - 1
        return np.where(df > 0, df, np.nan)


@np.errstate(all="ignore")
def regress_on_factors(returns: Floats, factors: Floats) -> TimeSeriesFits:
    """Fit each row of `returns` by least squares, over the periods in which it is finite.

    Args:
        returns: Shape (B, T).
        factors: Shape (B, K, T) or (1, K, T), finite wherever `returns` is.
    """
    is_used = np.isfinite(returns)
    nobs = np.count_nonzero(is_used, axis=1)
    mask = None if is_used.all() else is_used
    centered_returns, return_means = _center_series(returns, mask, nobs)
    centered_factors, factor_means = _center_series(factors, None if mask is None else mask[:, None], nobs[:, None])
    grams = centered_factors @ centered_factors.mT
    inverse_grams, is_regular = invert_grams(grams, factor_means**2 * nobs[: len(grams), None])
    is_identified = is_regular & (nobs > factors.shape[1])

    if len(grams) == 1:  # common factors allow one matrix product in place of B
        betas = centered_returns @ centered_factors[0].T @ inverse_grams[0]
        fitted = betas @ centered_factors[0]
    else:
        betas = np.matvec(inverse_grams, np.matvec(centered_factors, centered_returns))
        fitted = np.vecmat(betas, centered_factors)
    residuals = np.subtract(centered_returns, fitted, out=fitted)
    ss_total = np.vecdot(centered_returns, centered_returns)
    ss_residual = np.vecdot(residuals, residuals)
    is_perfect = ss_residual <= ROUNDING_VARIANCE * (ss_total + nobs * return_means**2)
    residuals[is_perfect] = 0
    ss_residual[is_perfect] = 0
    for statistic in (return_means, betas, ss_residual):
        statistic[~is_identified] = np.nan
    return TimeSeriesFits(
        nobs,
        is_identified,
        return_means,
        factor_means,
        centered_factors,
        inverse_grams,
        betas,
        residuals,
        ss_residual,
        ss_total,
    )


@np.errstate(all="ignore")
def invert_grams(grams: Floats, removed_squares: Floats | float = 0.0) -> tuple[Floats, Bools]:
    """Invert Gram matrices of shape (..., K, K), and return the mask of the regular ones. The others give NaN.

    `removed_squares`, of shape (..., K), is what centring subtracted from the diagonal.
    """
    sums_of_squares = np.einsum("...ii->...i", grams)
    scales = np.where(sums_of_squares > ROUNDING_VARIANCE * removed_squares, sums_of_squares**-0.5, 0.0)
    scale_products = scales[..., None] * scales[..., None, :]
    eigenvalues, eigenvectors = np.linalg.eigh(np.nan_to_num(grams * scale_products))
    is_regular = np.asarray((eigenvalues > MIN_CORRELATION_EIGENVALUE).all(-1))
    inverses = (eigenvectors / eigenvalues[..., None, :]) @ eigenvectors.mT * scale_products
    return np.where(is_regular[..., None, None], inverses, np.nan), is_regular


def _center_series(values: Floats, mask: Bools | None, counts: Ints) -> tuple[Floats, Floats]:
    """Return `values` minus their means over the last axis, with 0 outside `mask`, and those means."""
    if mask is None:
        means = values.mean(-1)
        return values - means[..., None], means
    centered = np.where(mask, values, 0.0)
    means = centered.sum(-1) / counts.clip(1)
    np.subtract(centered, means[..., None], out=centered, where=mask)
    return centered, means
