"""Plots of treatment effects: by event time for one estimator or several, or by cohort or period."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from betahat import limits
from betahat.display.number_format import format_percent
from betahat.errors import BetahatError
from betahat.reporting.plots.canvas import (
    BLUE,
    add_legend,
    draw_zero_line,
    resolve_axes,
    set_axes_title,
    set_axis_labels,
    set_tick_labels,
)
from betahat.reporting.plots.event import MAX_PERIOD_TICKS, EventSeries, draw_event_series
from betahat.reporting.plots.marks import draw_point_intervals


def plot_effects(effects: Any, ax: Any, simultaneous: bool, level: float | None, title: str | None) -> Axes:
    """Plot one `TreatmentEffects`."""
    legend = f"Estimate, with {describe_intervals(level or effects.level, simultaneous)}"
    y_label = f"Effect on {effects.about.outcome}"
    if effects.by == "event":
        return plot_event_overlay({legend: build_effect_series(effects, simultaneous, level)}, ax, y_label, title)
    if effects.by == "cohort_time":
        raise BetahatError('Plot the effects by "event", "cohort" or "time", or pass these to plot_coefficients.')
    estimates, low, high = _extract_intervals(effects, simultaneous, level)
    axes = resolve_axes(ax)
    positions = np.arange(len(estimates))
    points = draw_point_intervals(axes, positions, estimates, low, high, BLUE)
    draw_zero_line(axes)
    labels = [term.removeprefix(f"{effects.by}[").removesuffix("]") for term in effects.terms]
    step = 1 + sum(map(len, labels)) // (3 * MAX_PERIOD_TICKS)
    set_tick_labels(axes.xaxis, positions[::step], labels[::step])
    add_legend(axes, [(points, legend)])
    if title:
        set_axes_title(axes, title)
    return set_axis_labels(axes, "First treated period" if effects.by == "cohort" else "Period", y_label)


def build_effect_series(effects: Any, simultaneous: bool, level: float | None) -> EventSeries:
    """Extract the series of a `TreatmentEffects` by event time."""
    if effects.by != "event":
        raise BetahatError(f'An event plot needs effects by "event", not by "{effects.by}".')
    estimates, low, high = _extract_intervals(effects, simultaneous, level)
    event_times = effects.averages.keys
    panel = effects.study.panel
    base_times = panel.event_times[panel.is_base][:-1]
    return EventSeries(event_times, estimates, low, high, np.setdiff1d(base_times, event_times))


def describe_intervals(level: float, simultaneous: bool) -> str:
    return f"simultaneous {format_percent(level)} band" if simultaneous else f"{format_percent(level)} interval"


def plot_event_overlay(series_by_name: Mapping[str, EventSeries], ax: Any, y_label: str, title: str | None) -> Axes:
    if len(series_by_name) > limits.PLOTTED_MODELS:
        raise BetahatError(f"A plot holds up to {limits.PLOTTED_MODELS} models, not {len(series_by_name):,}.")
    axes = draw_event_series(resolve_axes(ax), series_by_name)
    if title:
        set_axes_title(axes, title)
    x_label = "Periods since treatment"
    if any(series.window != (None, None) for series in series_by_name.values()):
        x_label += "; the end bins of event() are pooled"
    return set_axis_labels(axes, x_label, y_label)


def _extract_intervals(effects: Any, simultaneous: bool, level: float | None) -> Any:
    return effects.tidy(level, simultaneous=simultaneous)["estimate", "conf_low", "conf_high"].to_numpy().T
