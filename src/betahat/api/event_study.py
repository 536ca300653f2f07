"""Plot the event studies of several estimators."""

from collections.abc import Mapping, Sequence
from typing import Any

lazy from matplotlib.axes import Axes

from betahat.errors import BetahatError
from betahat.estimators.pipeline import check_confidence_level
from betahat.fit import Fit
from betahat.reporting.did import TreatmentEffects
from betahat.reporting.regression_table.model import Results, resolve_named_results
from betahat.reporting.result import CoefficientResult
lazy from betahat.reporting.plots.effects import build_effect_series, describe_intervals, plot_event_overlay
lazy from betahat.reporting.plots.event import EventSeries, build_event_series, select_event_node


def plot_event_study(
    fits: Results,
    *more: CoefficientResult,
    names: Sequence[str] | None = None,
    simultaneous: bool = False,
    level: float | None = None,
    title: str | None = None,
    ax: Any = None,
) -> Axes:
    """Overlay the effects by event time of several estimators, and return matplotlib's Axes.

    Args:
        fits: One result, a list, or a dict by name: those of `did`, of its `aggregate_effects("event")`, or of `ols`
            with an `event()` term.
        more: Further results, if `fits` is a single one.
        names: The legend entries; by default, the names of the methods.
        simultaneous: Whether to draw the simultaneous bands of `did` rather than pointwise intervals.
        level: The confidence level; by default, that of each result.
        title: The title of the plot.
        ax: The Axes to draw on; by default, those of a new figure.
    """
    if level is not None:
        check_confidence_level(level)
    named_results = resolve_named_results([fits, *more] if more else fits, names)
    metadata = [result.about for _, result in named_results]
    labels = [name for name, _ in named_results]
    if names is None and not isinstance(fits, Mapping):
        labels = [about.method for about in metadata]
    if len(set(labels)) < len(labels):
        labels = [f"({number}) {label}" for number, label in enumerate(labels, 1)]
    series_by_name = {
        label: _extract_series(result, simultaneous, level)
        for label, (_, result) in zip(labels, named_results, strict=True)
    }
    outcomes = " or ".join(dict.fromkeys(about.outcome for about in metadata))
    intervals = " or ".join(dict.fromkeys(describe_intervals(level or about.level, simultaneous) for about in metadata))
    return plot_event_overlay(series_by_name, ax, f"Effect on {outcomes}, with {intervals}", title)


def _extract_series(result: CoefficientResult, simultaneous: bool, level: float | None) -> EventSeries:
    if isinstance(result, TreatmentEffects):
        return build_effect_series(result.select_plotted_effects(), simultaneous, level)
    if not isinstance(result, Fit):
        raise BetahatError(f"{result.about.method} has no effects by event time. Pass results of did, or of ols.")
    if simultaneous:
        raise BetahatError("Only the results of did have simultaneous bands. Leave out simultaneous=, or the ols fit.")
    name, node = select_event_node(result.result.estimate, None)
    series, *others = build_event_series(result.result, name, node, level).values()
    if others:
        raise BetahatError('An event() term with interactions has several series. Plot it with fit.plot("event").')
    return series
