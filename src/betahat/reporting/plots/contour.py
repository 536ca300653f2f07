"""The sensitivity contour plot of Cinelli and Hazlett (2020)."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from betahat.display import format_significant
from betahat.errors import validate_number
from betahat.kernels.arrays import Floats
from betahat.reporting.plots.canvas import (
    BLUE,
    GREY,
    RED,
    add_legend,
    annotate_point,
    resolve_axes,
    set_axis_labels,
    truncate_label,
    use_unicode_minus,
)

AdjustedStatisticFunction = Callable[[Floats, Floats], Floats]
"""Maps the confounder's partial R² with the term and with the outcome to the adjusted estimate or t statistic."""


def plot_sensitivity_contours(
    adjusted: AdjustedStatisticFunction,
    bounds: Mapping[str, tuple[float, float]],
    *,
    term: str,
    outcome: str,
    what: str = "estimate",
    critical: float = 0.0,
    limit: float | None = None,
    ax: Any = None,
) -> Axes:
    """Plot the contours of `adjusted` over the confounder's two partial R².

    Args:
        adjusted: The adjusted statistic.
        bounds: The benchmark points by label, as (partial R² with the term, partial R² with the outcome).
        what: The statistic's name in the legend.
        critical: The contour to highlight.
        limit: The upper limit of both axes. By default they include `bounds` and the `critical` contour.
    """
    if limit is not None:
        validate_number("limit, a partial R²,", limit, 0, 1)
    bounds = {name: pair for name, pair in bounds.items() if np.isfinite(np.array(pair, float)).all()}
    axes = resolve_axes(ax, (5.8, 5.2))
    axis_limit = limit or _choose_axis_limit(adjusted, bounds, critical)
    grid = np.linspace(0, axis_limit, 151)
    values = adjusted(*np.meshgrid(grid, grid))
    level_range = sorted(values.diagonal()[[0, 110]])  # excludes the steep upper right corner
    levels = MaxNLocator(8, steps=[1, 2, 5, 10]).tick_values(*level_range)
    levels = [level for level in levels if abs(level - critical) > 0.3 * (levels[1] - levels[0])]
    lines = axes.contour(grid, grid, values, levels, colors=GREY, linewidths=0.7, linestyles="solid")
    axes.clabel(lines, fmt=lambda level: use_unicode_minus(f"{level:.4g}"), fontsize="x-small")
    axes.contour(grid, grid, values, [critical], colors=RED, linewidths=1.8, linestyles="dashed")
    for name, (x, y) in {"Unadjusted": (0.0, 0.0), **bounds}.items():
        axes.plot(x, y, "D" if x or y else "^", color=BLUE, markersize=6, clip_on=limit is not None)
        value = use_unicode_minus(format_significant(float(adjusted(np.array([x]), np.array([y]))[0]), 3))
        x_offset = 7 if x < 0.7 * axis_limit else -7
        annotate_point(axes, f"{truncate_label(name)} ({value})", (x, y), (x_offset, 0), va="center")
    axes.set(xlim=(-0.03 * axis_limit, axis_limit), ylim=(-0.03 * axis_limit, axis_limit))
    critical_label = f"Adjusted {what} = {use_unicode_minus(f'{critical:.3g}')}"
    entries = [
        (Line2D([], [], color=GREY, linewidth=0.7), f"Adjusted {what}"),
        (Line2D([], [], color=RED, linewidth=1.8, linestyle="--"), critical_label),
    ]
    add_legend(axes, entries)
    return set_axis_labels(axes, *(f"Omitted variable's partial R² with {name}" for name in (term, outcome)))


def _choose_axis_limit(
    adjusted: AdjustedStatisticFunction, bounds: Mapping[str, tuple[float, float]], critical: float
) -> float:
    diagonal = np.linspace(0, 0.95, 400)
    crossing = diagonal[np.nanargmin(np.abs(adjusted(diagonal, diagonal) - critical))]
    return float(np.clip(max([1.8 * crossing, *(1.25 * max(pair) for pair in bounds.values())]), 0.02, 0.95))
