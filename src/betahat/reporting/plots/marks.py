"""Drawing primitives that the plots share: points or their density, bands, intervals and histograms."""

from collections.abc import Sequence
from math import ceil
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, LogNorm
from matplotlib.transforms import offset_copy

from betahat.kernels.arrays import Floats
from betahat.reporting.plots.canvas import BLUE, GREY, RED, annotate_point, set_tick_labels, truncate_label
from betahat.reporting.plots.smoothing import sum_over_chunks

MAX_SCATTER_POINTS = 20_000
MAX_VECTOR_POINTS = 3_000
"""More points than this are rasterised, to keep vector files small."""
MAX_TICKS = 30
CURVE_POINT_COUNT = 101
DENSITY_X_BINS = 200
DENSITY_Y_BINS = 130
_DENSITY_COLORMAP = LinearSegmentedColormap.from_list("betahat", ["#B5D5EA", BLUE, "#06283D"])


def draw_points(ax: Axes, x: Floats, y: Floats, weights: Floats | None = None, colors: Any = BLUE) -> None:
    """Draw a scatter plot with marker areas proportional to `weights`; above MAX_SCATTER_POINTS, a density plot."""
    if len(x) > MAX_SCATTER_POINTS:
        _draw_density(ax, x, y, weights)
        return
    area = np.interp(np.log10(len(x) or 1), [1, 2.5, 4.3], [40, 18, 5])
    alpha = np.interp(np.log10(len(x) or 1), [1, 2.5, 4.3], [0.9, 0.5, 0.25])
    areas = area if weights is None else area * (weights / weights.mean()).clip(0.15, 20)
    ax.scatter(x, y, areas, color=colors, alpha=alpha, linewidths=0, rasterized=len(x) > MAX_VECTOR_POINTS)


def add_jitter(x: Floats, force: bool) -> Floats:
    """Add reproducible uniform noise to `x` if it has few distinct values or if `force`; else return `x` itself."""
    subsample = _subsample_points(x)
    values = np.unique(subsample)
    is_discrete = len(values) <= min(len(subsample) / 4, 60)
    if len(values) == 1 or not (force or is_discrete):
        return x
    amplitude = min(0.3 * np.quantile(np.diff(values), 0.5, method="lower"), 0.08 * np.ptp(values))
    return x + np.random.default_rng(0).uniform(-amplitude, amplitude, len(x))


def _subsample_points(x: Floats) -> Floats:
    return x[:: len(x) // MAX_SCATTER_POINTS + 1]


def draw_points_against_variable(
    ax: Axes,
    name: str,
    levels: Sequence[str],
    x: Floats,
    y: Floats,
    weights: Floats | None,
    jitter: bool | None,
    colors: Any = BLUE,
) -> str:
    """Draw `y` against the variable `name`, and return the x-axis label. For a factor, `x` indexes `levels`."""
    plotted_x = x if jitter is False else add_jitter(x, force=bool(jitter))
    is_jittered = plotted_x is not x
    draw_points(ax, plotted_x, y, weights, colors)
    if levels:
        positions = range(0, len(levels), ceil(len(levels) / MAX_TICKS))
        labels = [truncate_label(levels[index], 20) for index in positions]
        labels_overlap = len(labels) * (max(map(len, labels)) + 1) > 70
        rotation = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if labels_overlap else {}
        set_tick_labels(ax.xaxis, positions, labels, **rotation)
        ax.set_xlim(-0.6, len(levels) - 0.4)
    elif is_jittered and len(values := np.unique(_subsample_points(x))) == 2:
        ax.set_xticks(values)
    return f"{name} (jittered)" if is_jittered and not levels else name


def draw_vertical_bracket(
    ax: Axes, x: float, y_range: tuple[float, float], text: str, color: str, side: int, gap: float = 0
) -> None:
    """Draw a bracket over `y_range`, labelled on `side` (-1 is left, 1 is right) and shifted `gap` points that way."""
    transform = offset_copy(ax.transData, ax.get_figure(root=True), side * gap, units="points")
    ax.plot([x, x], y_range, color=color, linewidth=2.2, marker="_", markeredgewidth=1.5, transform=transform, zorder=4)
    annotate_point(ax, text, (x, sum(y_range) / 2), (side * (gap + 6), 0), color=color, va="center", zorder=6)


def draw_fitted_line(ax: Axes, x: Floats, y: Floats, linewidth: float = 2) -> Artist:
    (line,) = ax.plot(x, y, color=RED, linewidth=linewidth)
    return line


def draw_confidence_band(ax: Axes, x: Any, low: Floats, high: Floats, color: str) -> Artist:
    return ax.fill_between(x, low, high, color=color, alpha=0.2, linewidth=0)


def draw_point_intervals(
    ax: Axes, positions: Any, estimates: Any, low: Any, high: Any, color: str, *, horizontal: bool = False, **style: Any
) -> Artist:
    """Draw `estimates` at `positions`, with intervals from `low` to `high`. Return the legend handle."""
    (ax.hlines if horizontal else ax.vlines)(
        positions, low, high, color, linewidth=style.pop("linewidth", 1.5), zorder=3
    )
    x = estimates if horizontal else positions
    y = positions if horizontal else estimates
    style = {"marker": "o", "markersize": 5.5, **style}
    (line,) = ax.plot(x, y, **style, color=color, linestyle="", zorder=4)
    return line


def draw_histogram(ax: Axes, values: Floats, counts: Floats | None) -> list[tuple[Artist, str]]:
    """Draw a density histogram, and the normal density of the same mean and variance. Return the legend entries."""
    sample_size = len(values) if counts is None else counts.sum()
    mean = np.average(values, weights=counts)
    standard_deviation = np.sqrt(np.average((values - mean) ** 2, weights=counts))
    has_variation = standard_deviation > 1e-12 * abs(mean)
    bin_count = int(np.clip(2.5 * sample_size ** (1 / 3), 5, 80))
    half_width = 0.5 * (abs(mean) or 1)
    value_range = (values.min(), values.max()) if has_variation else (mean - half_width, mean + half_width)
    densities, edges = np.histogram(values, bin_count, value_range, weights=counts, density=True)
    ax.stairs(densities, edges, fill=True, color=BLUE, alpha=0.35, linewidth=0)
    if not has_variation:
        return []
    z = np.linspace(-3.5, 3.5, 141)
    normal_density = np.exp(-(z**2) / 2) / (standard_deviation * np.sqrt(2 * np.pi))
    (curve,) = ax.plot(mean + standard_deviation * z, normal_density, color=GREY, linewidth=1.2)
    return [(curve, "Normal curve")]


def _draw_density(ax: Axes, x: Floats, y: Floats, weights: Floats | None) -> None:
    """Draw a 2D histogram. The logarithmic colour scale starts at a visible shade, so single outliers show."""
    x_edges = _compute_bin_edges(x, DENSITY_X_BINS)
    y_edges = _compute_bin_edges(y, DENSITY_Y_BINS)

    def count_by_bin(rows: slice) -> Any:
        bin_indices = _compute_bin_indices(y[rows], y_edges) * DENSITY_X_BINS + _compute_bin_indices(x[rows], x_edges)
        return np.bincount(bin_indices, None if weights is None else weights[rows], DENSITY_X_BINS * DENSITY_Y_BINS)

    totals = np.ma.masked_equal(sum_over_chunks(count_by_bin, len(x)).reshape(DENSITY_Y_BINS, DENSITY_X_BINS), 0)
    mesh = ax.pcolormesh(x_edges, y_edges, totals, cmap=_DENSITY_COLORMAP, norm=LogNorm(), rasterized=True)
    mesh.sticky_edges.x.clear()
    mesh.sticky_edges.y.clear()
    ax.autoscale_view()
    annotate_point(ax, f"{len(x):,} points; darker is denser", (1, 0), (-2, 3), xycoords="axes fraction", color=GREY)


def _compute_bin_edges(values: Floats, bin_count: int) -> Floats:
    low = values.min()
    high = values.max()
    padding = (abs(low) or 1) if low == high else 0
    return np.linspace(low - padding, high + padding, bin_count + 1)


def _compute_bin_indices(values: Floats, edges: Floats) -> Any:
    bins_per_unit = (len(edges) - 1) * (1 - 1e-12) / (edges[-1] - edges[0])  # keeps the maximum in the last bin
    return ((values - edges[0]) * bins_per_unit).astype(np.intp)
