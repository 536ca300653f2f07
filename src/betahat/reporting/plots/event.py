"""The event-study plot: estimates by relative period, such as the coefficients of an event() term."""

from collections.abc import Mapping
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from betahat.design.event_bins import find_pooled_levels
from betahat.display.number_format import format_percent
from betahat.errors import BetahatError, validate_choice
from betahat.estimate import Estimate
from betahat.estimators.pipeline import FitResult
from betahat.formula.nodes import Node
from betahat.inference.coefficients import compute_coefficient_inference
from betahat.kernels.arrays import Floats
from betahat.reporting.plots.canvas import (
    GREY,
    MARKERS,
    PALETTE,
    add_legend,
    draw_zero_line,
    resolve_axes,
    set_axis_labels,
    set_tick_labels,
    use_unicode_minus,
)
from betahat.reporting.plots.marks import draw_point_intervals

MAX_PERIOD_TICKS = 17


class EventSeries(NamedTuple):
    """Estimates by relative period, with their confidence limits."""

    periods: Floats
    estimates: Floats
    low: Floats
    high: Floats
    references: Floats
    """The periods that are normalised to zero."""
    window: tuple[Any, ...] = (None, None)
    """The first and the last period, if they pool the periods beyond them."""


def find_event_nodes(estimate: Estimate) -> dict[str, Node]:
    """Return the formula's event() nodes, keyed by the label of their relative-period argument."""
    nodes = (node for regressor in estimate.regressors for node, _ in regressor.levels if node.is_call_to("event"))
    return {node.args[0].unwrapped.label: node for node in nodes}


def plot_event_study(result: FitResult, ax: Any, term: str | None = None, level: float | None = None) -> Axes:
    """Plot the coefficients of the event() term `term`, with one series for each of its interactions."""
    estimate = result.estimate
    name, node = select_event_node(estimate, term)
    series_by_name = build_event_series(result, name, node, level)
    if len(series_by_name) == 1:
        (series,) = series_by_name.values()
        series_by_name = {f"Estimate, with {format_percent(level or result.level)} interval": series}
    axes = draw_event_series(resolve_axes(ax), series_by_name)
    x_label = f"Periods since the event ({name})"
    if find_pooled_levels(estimate.sample.design, node):
        x_label += "; end bins are pooled"
    return set_axis_labels(axes, x_label, f"Coefficient for {estimate.outcome.name}")


def select_event_node(estimate: Estimate, term: str | None) -> tuple[str, Node]:
    """Return the label and the node of the event() term `term`, by default the first."""
    events = find_event_nodes(estimate)
    if not events:
        raise BetahatError('The formula has no event() term. Write one, as in "y ~ event(year - start) | unit + year".')
    name = term or next(iter(events))
    validate_choice("term", name, events)
    return name, events[name]


def build_event_series(result: FitResult, name: str, node: Node, level: float | None) -> dict[str, EventSeries]:
    """Map each interaction of the event `node` to its series. The main effect is keyed by `name`."""
    estimate = result.estimate
    inference = compute_coefficient_inference(result, level)
    columns = np.array([inference.estimate, inference.conf_low, inference.conf_high])
    encoding = estimate.sample.design.encodings[node.code]
    references = np.array([encoding.values[encoding.reference]])
    window = tuple(node.get_option("window", [None, None]))
    series_by_name = {}
    for interaction, indices_by_period in _group_event_coefficients(estimate, node).items():
        values, low, high = columns[:, [*indices_by_period.values()]]
        periods = np.array([*indices_by_period])
        series_by_name[interaction or name] = EventSeries(periods, values, low, high, references, window)
    return series_by_name


def draw_event_series(axes: Axes, series_by_name: Mapping[str, EventSeries]) -> Axes:
    """Draw the series side by side at each period, with the reference periods, the ticks and the legend."""
    all_series = series_by_name.values()
    references = np.unique(np.concatenate([series.references for series in all_series]))
    periods = np.unique(np.concatenate([references, *(series.periods for series in all_series)])).tolist()
    period_step = np.diff(periods).min() if len(periods) > 1 else 1
    series_spacing = period_step * min(0.18, 0.7 / len(all_series))
    entries = []
    dropped_positions = []
    styles = zip(cycle(PALETTE), cycle(MARKERS))
    for index, (name, series) in enumerate(series_by_name.items()):
        color, marker = next(styles)
        x = series.periods + series_spacing * (index - (len(all_series) - 1) / 2)
        points = draw_point_intervals(axes, x, series.estimates, series.low, series.high, color, marker=marker)
        entries.append((points, name))
        dropped_positions += x[np.isnan(series.estimates)].tolist()
    unfilled_style: dict[str, Any] = {"color": GREY, "markerfacecolor": axes.get_facecolor(), "zorder": 4}
    for positions, marker, label in ((references, "o", "Reference period"), (dropped_positions, "x", "Dropped")):
        if len(positions):
            (points,) = axes.plot(positions, np.zeros(len(positions)), marker, **unfilled_style)
            entries.append((points, label))
    draw_zero_line(axes)
    if periods[0] < 0 <= periods[-1]:
        axes.axvline(-period_step / 2, color=GREY, linewidth=0.8, linestyle=":")
    windows = {series.window for series in all_series}
    _set_period_ticks(axes, periods, windows.pop() if len(windows) == 1 else (None, None))
    add_legend(axes, entries)
    return axes


def _group_event_coefficients(estimate: Estimate, node: Node) -> dict[str, dict[float, int]]:
    """Map each interaction of the event `node` ("" for the main effect) to its coefficient indices by period."""
    encoding = estimate.sample.design.encodings[node.code]
    period_by_label = dict(zip(encoding.labels, encoding.values, strict=True))
    series: dict[str, dict[float, int]] = {}
    for index, regressor in enumerate(estimate.regressors):
        label = dict(regressor.levels).get(node)
        if label is not None:
            factors = [atom.label for atom, _ in regressor.powers]
            factors += [f"{factor.label}[{level}]" for factor, level in regressor.levels if factor != node]
            series.setdefault(":".join(factors), {})[period_by_label[label]] = index
    return series


def _set_period_ticks(axes: Axes, periods: Any, window: Any) -> None:
    """Set the period ticks, marking the endpoints of `window` with ≤ and ≥ since they pool the periods beyond."""
    ticks = (
        periods if len(periods) <= MAX_PERIOD_TICKS else MaxNLocator(integer=True).tick_values(periods[0], periods[-1])
    )
    endpoints = [end for end in window if end in periods]
    clearance = (ticks[1] - ticks[0]) / 2 if len(periods) > MAX_PERIOD_TICKS else 0
    ticks = [x for x in ticks if periods[0] <= x <= periods[-1] and all(abs(x - end) > clearance for end in endpoints)]
    ticks = sorted([*ticks, *endpoints])
    first_period, last_period = window
    signs = {first_period: "≤", last_period: "≥"}
    set_tick_labels(axes.xaxis, ticks, [signs.get(tick, "") + use_unicode_minus(f"{tick + 0:g}") for tick in ticks])
