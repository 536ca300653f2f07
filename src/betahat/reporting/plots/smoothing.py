"""Loess curves and normal quantiles for residual plots."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import ndtri

from betahat.kernels.arrays import Floats
from betahat.kernels.parallel import map_in_parallel, split_range

LOESS_SPAN = 0.75
"""The fraction of the points in each local regression."""
LOESS_GRID_SIZE = 80
MAX_LOESS_POINTS = 2_000
"""More points than this are first aggregated into this number of bins."""
QQ_TAIL_POINTS = 1_000
CHUNK_ROWS = 1 << 17


def compute_loess(x: Floats, y: Floats, weights: Floats | None) -> tuple[Floats, Floats]:
    """Return a grid of x, and the local linear regression of y at each grid point, with tricube weights.

    This is loess of degree 1 (Cleveland, 1979) without robustness iterations, since it estimates the mean of y.
    """
    if len(x) > MAX_LOESS_POINTS:
        x, y, weights = _aggregate_into_bins(x, y, weights)
    if weights is None:
        weights = np.ones(len(x))
    uniform_grid = np.linspace(x.min(), x.max(), LOESS_GRID_SIZE)
    quantile_grid = np.quantile(x, np.linspace(0, 1, LOESS_GRID_SIZE // 2))
    grid = np.unique(np.append(uniform_grid, quantile_grid))
    offsets = x - grid[:, None]
    distances = np.abs(offsets)
    bandwidths = np.quantile(distances, LOESS_SPAN, axis=1, weights=weights, method="inverted_cdf", keepdims=True)
    # The margin gives a positive weight to points that are tied at the bandwidth.
    scaled_distances = (distances / (bandwidths * (1 + 1e-6) + 1e-300)).clip(max=1)
    kernel = weights * (1 - scaled_distances**3) ** 3
    kernel /= kernel.sum(1, keepdims=True)
    mean_offsets = np.vecdot(kernel, offsets)
    offsets -= mean_offsets[:, None]
    variances = np.vecdot(kernel, offsets**2)
    slopes = (kernel * offsets) @ y / np.where(variances > 1e-10 * bandwidths[:, 0] ** 2, variances, np.inf)
    return grid, kernel @ y - slopes * mean_offsets


def compute_normal_quantiles(values: Floats, counts: Floats | None) -> tuple[Floats, Floats]:
    """Return normal quantiles, at the plotting positions of R's qqnorm, and the matching order statistics.

    `counts` are frequency weights. In a large sample, both tails are complete and the other ranks are subsampled.
    """
    sample_size = len(values) if counts is None else int(counts.sum())
    ranks = np.arange(min(sample_size, 4 * QQ_TAIL_POINTS))
    if sample_size > len(ranks):
        central_ranks = np.geomspace(QQ_TAIL_POINTS, sample_size / 2, QQ_TAIL_POINTS).astype(np.int64)
        lower_ranks = np.append(ranks[:QQ_TAIL_POINTS], central_ranks)
        ranks = np.unique(np.append(lower_ranks, sample_size - 1 - lower_ranks))
    if counts is None:
        order_statistics = np.sort(values)[ranks]
    else:
        order = values.argsort()
        order_statistics = values[order[counts[order].cumsum().searchsorted(ranks, "right")]]
    offset = 3 / 8 if sample_size <= 10 else 1 / 2
    positions: Floats = (ranks + 1 - offset) / (sample_size + 1 - 2 * offset)
    return ndtri(positions), order_statistics


def sum_over_chunks(map_function: Callable[[slice], Any], row_count: int) -> Any:
    """Sum `map_function` over cache-sized row slices, in parallel."""
    return sum(map_in_parallel(map_function, [slice(*bounds) for bounds in split_range(row_count, CHUNK_ROWS)]))


def _aggregate_into_bins(x: Floats, y: Floats, weights: Floats | None) -> tuple[Floats, Floats, Floats]:
    """Return the mean x, mean y and total weight of each nonempty bin.

    The bins are uniform in asinh of the scaled distance from the median, so an outlier does not merge the other points.
    """
    first_decile, median, last_decile = np.quantile(x[:: len(x) // MAX_LOESS_POINTS], [0.1, 0.5, 0.9])
    extremes = np.array([x.min(), x.max()]) - median
    scale = last_decile - first_decile or np.ptp(extremes) or 1
    lower, upper = np.arcsinh(extremes / scale)
    bins_per_unit = (MAX_LOESS_POINTS - 1) / (upper - lower or 1)

    def sum_by_bin(rows: slice) -> Floats:
        offsets = x[rows] - median
        row_weights = np.ones_like(offsets) if weights is None else weights[rows]
        bins = ((np.arcsinh(offsets / scale) - lower) * bins_per_unit).astype(np.intp)
        summands = (row_weights, row_weights * offsets, row_weights * y[rows])
        return np.array([np.bincount(bins, values, MAX_LOESS_POINTS) for values in summands])

    sums = sum_over_chunks(sum_by_bin, len(x))
    bin_weights, sum_x, sum_y = sums[:, sums[0] > 0]
    return median + sum_x / bin_weights, sum_y / bin_weights, bin_weights
