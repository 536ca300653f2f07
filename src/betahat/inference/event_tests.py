"""Tests of the null hypothesis that events have no cumulative abnormal return (CAR).

References:
    Patell (1976), Journal of Accounting Research 14, 246-276.
    Boehmer, Musumeci and Poulsen (1991), Journal of Financial Economics 30, 253-272.
"""

from math import erfc, sqrt
from typing import NamedTuple

import numpy as np

from betahat.covariance.corrections import apply_cluster_correction
from betahat.inference.coefficients import run_t_tests
from betahat.kernels.arrays import Floats, Ints


class EventMeans(NamedTuple):
    """The means of some variables over the events, with their cross-sectional covariance."""

    estimate: Floats
    vcov: Floats
    df: int


class EventTest(NamedTuple):
    """NaN represents null. `df` is null for a standard normal statistic."""

    statistic: float
    df: float
    p_value: float


def compute_event_means(values: Floats, cluster_codes: Ints | None) -> EventMeans:
    """Average `values` (events × variables). `cluster_codes` are consecutive from 0; None for independent events."""
    shifted = values - values[0]  # equal values then have a variance of exactly 0
    shifted_means = shifted.mean(0)
    scores = shifted - shifted_means
    if cluster_codes is not None:
        scores = np.column_stack([np.bincount(cluster_codes, column) for column in scores.T])
    vcov = scores.T @ scores * apply_cluster_correction(len(values) ** -2, len(scores))
    return EventMeans(values[0] + shifted_means, vcov, len(scores) - 1)


def run_cross_sectional_test(values: Floats, cluster_codes: Ints | None) -> EventTest:
    """Test the mean of `values` with their cross-sectional variance. For standardised CARs, this is the BMP test."""
    means = compute_event_means(values[:, None], cluster_codes)
    df = means.df or np.nan
    inference = run_t_tests(means.estimate, np.sqrt(means.vcov[0]), df, 0.95)
    return EventTest(inference.statistic.item(), df, inference.p_value.item())


def run_patell_test(standardized_cars: Floats, df_residual: Ints) -> EventTest:
    """Each standardised CAR is t with `df_residual` degrees of freedom, so its variance is df/(df − 2)."""
    if df_residual.min() <= 2:
        return EventTest(np.nan, np.nan, np.nan)
    statistic = float(standardized_cars.sum() / np.sqrt((df_residual / (df_residual - 2)).sum()))
    return EventTest(statistic, np.nan, erfc(abs(statistic) / sqrt(2)))
