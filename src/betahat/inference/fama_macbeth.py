"""The second step of Fama-MacBeth: the mean of each coefficient over the cross-sections, and its standard error."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from betahat.covariance.bartlett import compute_hac_meat
from betahat.design.layout import Regressor
from betahat.inference.batched import BatchStatistics
from betahat.kernels.arrays import Bools, Floats, Ints


class CoefficientMeans(NamedTuple):
    """NaN represents null."""

    estimate: Floats
    vcov: Floats
    periods: Ints
    """The number of cross-sections in each mean."""


def mask_complete_cross_sections(statistics: BatchStatistics, nobs: Ints, regressors: Sequence[Regressor]) -> Bools:
    """Return a mask of the cross-sections that estimate the full model; dropping a control changes the estimand.

    A cross-section may lack a term that none can estimate. If it has residual degrees of freedom, it may also lack
    levels of a factor.
    """
    kept = statistics.kept
    is_solved = statistics.ss_residual >= 0
    is_estimable = kept.any(1)
    is_required = is_estimable & np.array([not regressor.levels for regressor in regressors])
    has_residual_df = nobs > kept.sum(0)
    return np.asarray(is_solved & kept[is_required].all(0) & (has_residual_df | kept[is_estimable].all(0)))


@np.errstate(all="ignore")
def compute_coefficient_means(estimates: Floats, periods: Ints, lags: int) -> CoefficientMeans:
    """Average `estimates` (terms × cross-sections) over the cross-sections in which they are not NaN.

    The covariance is Newey-West with `lags` over `periods`. With no lags, a standard error is the SD divided by √T.
    """
    is_present = ~np.isnan(estimates)
    counts = is_present.sum(1)
    # Shifting by each term's first estimate gives a constant series a standard error of exactly 0.
    shifts = estimates[np.arange(len(estimates)), is_present.argmax(1)]
    shifted = estimates - shifts[:, None]
    shifted_means = np.where(is_present, shifted, 0).sum(1) / counts
    scores = np.where(is_present, shifted - shifted_means[:, None], 0)
    meat = compute_hac_meat(scores.T, periods, lags) if lags else scores @ scores.T
    scales = np.where(counts > 1, 1 / np.sqrt(counts * (counts - 1.0)), np.nan)
    return CoefficientMeans(shifts + shifted_means, meat * scales * scales[:, None], counts)
