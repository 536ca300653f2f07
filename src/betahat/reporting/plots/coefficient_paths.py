"""Coefficients over time, with confidence bands."""

from collections.abc import Mapping
from itertools import cycle
from typing import Any

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from betahat import limits
from betahat.errors import BetahatError
from betahat.reporting.plots.canvas import (
    PALETTE,
    add_legend,
    draw_zero_line,
    format_date_axis,
    resolve_axes,
    set_axis_labels,
)
from betahat.reporting.plots.marks import draw_confidence_band


def plot_coefficient_paths(paths: Mapping[str, pl.DataFrame], *, xlabel: str, ylabel: str, ax: Any = None) -> Axes:
    """Plot each frame of `paths`, with columns time, estimate, conf_low and conf_high. A null breaks the line."""
    if not 0 < len(paths) <= limits.PLOTTED_PATHS:
        raise BetahatError(
            f"One plot holds 1 to {limits.PLOTTED_PATHS} paths, not {len(paths):,}. Choose the ones to draw."
        )
    axes = resolve_axes(ax, (7.2, 4.0))
    entries = []
    for index, ((name, frame), color) in enumerate(zip(paths.items(), cycle(PALETTE))):
        columns = frame.sort("time").select("time", pl.col("estimate", "conf_low", "conf_high").cast(pl.Float64))
        time, estimate, low, high = (series.to_numpy() for series in columns)
        draw_confidence_band(axes, time, low, high, color)
        is_finite = np.pad(np.isfinite(estimate), 1)
        is_isolated = is_finite[1:-1] & ~is_finite[:-2] & ~is_finite[2:]  # these points need markers
        marker_style: dict[str, Any] = {"marker": ".", "markevery": is_isolated} if is_isolated.any() else {}
        linestyle = "-" if index < len(PALETTE) else "--"
        (line,) = axes.plot(time, estimate, color=color, linewidth=1.5, linestyle=linestyle, **marker_style)
        entries.append((line, name))
    if time.dtype.kind == "M":
        format_date_axis(axes)
    elif time.dtype.kind in "iu":
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
        axes.ticklabel_format(axis="x", style="plain", useOffset=False)
    draw_zero_line(axes)
    if len(entries) > 1:
        add_legend(axes, entries)
    return set_axis_labels(axes, xlabel, ylabel)
