"""Adjust a family of p-values for multiple testing. Every function takes and returns a vector without NaN.

References:
    Holm (1979), Scandinavian Journal of Statistics 6, 65-70.
    Benjamini and Hochberg (1995), Journal of the Royal Statistical Society B 57, 289-300.
    Romano and Wolf (2005), Econometrica 73, 1237-1282; and (2016), Statistics and Probability Letters 113, 38-40.
"""

import numpy as np
lazy from scipy.special import ndtri

from betahat.inference.simultaneous import compute_correlation_root
from betahat.kernels.arrays import Floats
from betahat.kernels.parallel import split_range

BATCH_ELEMENTS = 1 << 18


def adjust_bonferroni(p_values: Floats) -> Floats:
    return np.minimum(len(p_values) * p_values, 1.0)


def adjust_holm(p_values: Floats) -> Floats:
    order = p_values.argsort(kind="stable")
    remaining_counts = np.arange(len(p_values), 0, -1)
    return np.minimum(np.maximum.accumulate(remaining_counts * p_values[order]), 1.0)[order.argsort()]


def adjust_benjamini_hochberg(p_values: Floats) -> Floats:
    order = (-p_values).argsort(kind="stable")
    ranks = np.arange(len(p_values), 0, -1)
    return np.minimum.accumulate(len(p_values) / ranks * p_values[order])[order.argsort()]


def adjust_romano_wolf(p_values: Floats, correlation: Floats, draws: int, seed: int) -> Floats:
    """Step down from the smallest p-value, comparing each with the bootstrap minimum over those that remain.

    In the Gaussian multiplier bootstrap, each row or cluster gets one normal weight that all fits share. The
    standardised draws are then exactly normal with the estimates' `correlation`, so they are sampled from it directly.
    Comparing p-values instead of t statistics keeps each fit's own degrees of freedom.
    """
    order = p_values.argsort(kind="stable")
    sorted_p_values = p_values[order]
    root = compute_correlation_root(correlation[np.ix_(order, order)])
    critical_values = -ndtri(sorted_p_values / 2)
    generator = np.random.default_rng(seed)
    exceedance_counts = np.zeros(len(order))
    for start, stop in split_range(draws, max(BATCH_ELEMENTS // len(order), 1)):
        statistics = np.abs(generator.standard_normal((stop - start, len(order))) @ root)
        remaining_maxima = np.maximum.accumulate(statistics[:, ::-1], axis=1)[:, ::-1]
        exceedance_counts += (remaining_maxima >= critical_values).sum(0)
    # The exact probability is between the p-value and Bonferroni's bound, so clipping only removes simulation error.
    upper_bounds = np.arange(len(order), 0, -1) * sorted_p_values
    stepwise_p_values = ((exceedance_counts + 1) / (draws + 1)).clip(sorted_p_values, upper_bounds)
    return np.maximum.accumulate(stepwise_p_values)[order.argsort()]
