"""Plots of portfolio returns and of cumulative abnormal returns."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from betahat.display.number_format import format_percent
from betahat.reporting.plots.canvas import (
    BLUE,
    GREY,
    MARKERS,
    PALETTE,
    add_legend,
    draw_zero_line,
    resolve_axes,
    set_axis_labels,
)
from betahat.reporting.plots.marks import draw_confidence_band, draw_point_intervals

_INTERVAL_COLUMNS = ["estimate", "conf_low", "conf_high"]


def plot_portfolio_means(
    means: pl.DataFrame, shape: Sequence[int], characteristics: Sequence[str], outcome: str, ax: Any
) -> Axes:
    """Plot `means`, a row of `tidy` for each portfolio, against the last sort, with a series for each first bin."""
    axes = resolve_axes(ax)
    series = means[_INTERVAL_COLUMNS].to_numpy().reshape(-1, shape[-1], len(_INTERVAL_COLUMNS))
    entries = []
    for index, (values, color, marker) in enumerate(zip(series, cycle(PALETTE), cycle(MARKERS))):
        positions = np.arange(1, shape[-1] + 1) + 0.6 * (index - (len(series) - 1) / 2) / len(series)
        estimates, low, high = values.T
        points = draw_point_intervals(axes, positions, estimates, low, high, color, marker=marker)
        entries.append((points, f"{characteristics[0]}: {index + 1}"))
    draw_zero_line(axes)
    axes.xaxis.set_major_locator(MaxNLocator(12, integer=True))
    if len(entries) > 1:
        add_legend(axes, entries)
    return set_axis_labels(axes, f"Portfolio of {characteristics[-1]}, from low to high", f"Mean of {outcome}")


def plot_cumulative_returns(cumulative: pl.DataFrame, level: float, ax: Any) -> Axes:
    """Plot the frame `AbnormalReturns.cumulative`, whose intervals have the confidence `level`."""
    axes = resolve_axes(ax)
    periods = cumulative["relative_period"].to_numpy()
    estimates, low, high = cumulative[_INTERVAL_COLUMNS].to_numpy().T
    (line,) = axes.plot(periods, estimates, color=BLUE, marker="o", markersize=4)
    if len(periods) > 1:
        interval = draw_confidence_band(axes, periods, low, high, BLUE)
    else:
        interval = draw_point_intervals(axes, periods, estimates, low, high, BLUE)
    draw_zero_line(axes)
    if periods[0] < 0 <= periods[-1]:
        axes.axvline(0, color=GREY, linewidth=0.8, linestyle=":")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    add_legend(axes, [(line, "Mean over the events"), (interval, f"{format_percent(level)} interval")])
    return set_axis_labels(axes, "Periods since the event", "Cumulative abnormal return")
