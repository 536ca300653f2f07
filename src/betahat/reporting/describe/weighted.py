"""Weighted descriptive statistics. With frequency weights they equal those of the repeated rows."""

from collections.abc import Mapping
from math import sqrt
from typing import Any, NamedTuple

import numpy as np

from betahat.kernels.arrays import Floats
from betahat.kernels.sorting import sort_with_indices


class RowWeights(NamedTuple):
    values: Floats
    """Positive."""
    is_frequency: bool


def describe_weighted_numbers(
    values: Any, weights: RowWeights, percentiles: Mapping[str, Any], histogram_edges: Any, needs_shape: bool
) -> dict[str, Any]:
    """Describe finite `values`. Analytic weights are rescaled to mean 1, and then count as frequencies.

    Args:
        values: At least one value, of any numeric type.
        weights: A weight for each value.
        percentiles: The percentages from 0 to 100 to compute, by name.
        histogram_edges: The interior bin edges, or None for no histogram.
        needs_shape: Whether to compute skewness and kurtosis.
    """
    total_weight = float(weights.values.sum())
    count = total_weight if weights.is_frequency else len(values)
    shares = weights.values / total_weight
    statistics = _compute_weighted_moments(values, shares, count, needs_shape)
    statistics["sum"] = statistics["mean"] * total_weight
    if histogram_edges is not None:
        bins = histogram_edges.searchsorted(values, "right")
        statistics["histogram"] = np.bincount(bins, weights.values, len(histogram_edges) + 1).tolist()
    if inner_percentiles := {name: percent for name, percent in percentiles.items() if 0 < percent < 100}:
        sorted_values, order = sort_with_indices(values)
        cumulative_weights = weights.values.take(order).cumsum()
        unit_weight = total_weight / count
        for name, percent in inner_percentiles.items():
            start = (count - 1) * float(percent) / 100 * unit_weight
            statistics[name] = _average_quantiles(sorted_values, cumulative_weights, start, start + unit_weight)
    return statistics


def _average_quantiles(values: Any, cumulative_weights: Floats, start: float, stop: float) -> float:
    """Average the sorted `values` over the range of cumulative weight from `start` to `stop`.

    Over one observation's weight, this is linear interpolation between order statistics if the weights are equal.
    """
    first, last = cumulative_weights[:-1].searchsorted((start, stop)).tolist()
    selected = values[first : last + 1].astype(np.float64)
    shares_above = (stop - cumulative_weights[first:last]) / (stop - start)
    return float(selected[0] + shares_above.dot(selected[1:] - selected[:-1]))


def _compute_weighted_moments(values: Any, shares: Floats, count: float, needs_shape: bool) -> dict[str, Any]:
    """`shares` sum to 1. An undefined statistic is omitted."""
    center = values[shares.argmax()].item()  # a data value, so that a constant has exactly zero deviations
    deviations = subtract_center(values, center if abs(center) >= 2**52 else float(center))
    shift = float(shares.dot(deviations))
    deviations -= shift
    scale = max(float(deviations.max()), -float(deviations.min())) or 1.0  # prevents overflow in the powers
    deviations /= scale
    weighted_deviations = shares * deviations
    variance = float(weighted_deviations.dot(deviations))
    statistics = {"mean": center + shift}
    if count > 1:
        statistics["sd"] = sqrt(variance * count / (count - 1)) * scale
    if needs_shape and variance:
        weighted_cubes = weighted_deviations * deviations * deviations
        statistics["skewness"] = float(weighted_cubes.sum()) / variance / sqrt(variance)
        statistics["kurtosis"] = float(weighted_cubes.dot(deviations)) / variance / variance
    return statistics


def subtract_center(values: Any, center: float) -> Any:
    """An integer `center` is subtracted in 32-bit halves, so the result is rounded only once and cannot overflow."""
    if not isinstance(center, int):
        return np.subtract(values, center, dtype=np.float64)
    high = np.subtract(values >> 32, center >> 32, dtype=np.float64)
    return high * 2**32 + np.subtract(values & 0xFFFFFFFF, center & 0xFFFFFFFF, dtype=np.float64)
