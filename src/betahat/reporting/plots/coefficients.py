"""Estimates with their confidence intervals, for one model or several."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, MaxNLocator

from betahat import limits
from betahat.errors import BetahatError
from betahat.estimators.pipeline import FitResult
from betahat.inference.coefficients import compute_coefficient_inference
from betahat.reporting.frames import build_frame
from betahat.reporting.metadata import build_model_metadata
from betahat.reporting.options import coerce_to_list
from betahat.reporting.plots.canvas import (
    GREY,
    MARKERS,
    PALETTE,
    add_legend,
    draw_zero_line,
    resolve_axes,
    set_axis_labels,
    set_tick_labels,
)
from betahat.reporting.plots.marks import draw_point_intervals
from betahat.reporting.regression_table.model import CoefficientRow, ModelColumn, describe_intervals
from betahat.reporting.regression_table.terms import TermLabeler, TermRow, build_term_rows, select_terms

MIN_LOG_TICK_DECADES = 1
"""A logarithmic axis that spans fewer powers of 10 has ticks at evenly spaced values."""
MAX_SUBDIVIDED_DECADES = 3
"""A logarithmic axis that spans fewer powers of 10 also has ticks at their multiples by 2 and 5."""


def plot_fit_coefficients(
    result: FitResult,
    ax: Any,
    keep: Any = None,
    drop: Any = None,
    level: float | None = None,
    exponentiate: bool = False,
) -> Axes:
    inference = compute_coefficient_inference(result, level)
    if exponentiate:
        inference = inference.exponentiate_estimates()
    tidy = build_frame({"term": result.estimate.terms, **inference._asdict()})
    terms = {row["term"]: row for row in tidy.iter_rows(named=True)}
    model = ModelColumn("", build_model_metadata(result), terms, level or result.level, is_exponentiated=exponentiate)
    return plot_estimates([model], ax, keep, drop, {}, {})


def plot_estimates(
    models: Sequence[ModelColumn],
    ax: Any,
    keep: Any,
    drop: Any,
    rename: Mapping[str, str],
    labels: Mapping[str, str],
    transpose: bool = False,
) -> Axes:
    """Plot the coefficients of `models`. The intercept would dominate the scale, so it is omitted without `keep`."""
    terms = select_terms(models, coerce_to_list(keep), coerce_to_list(drop))
    if not keep:
        terms = [term for term in terms if term != "(Intercept)"] or terms
    rows = build_term_rows(models, terms, rename, TermLabeler({**labels, **rename}))
    labels_by_axis = [list(map(_format_label, rows)), [model.name for model in models]]
    estimates_by_row = [row.estimates for row in rows]
    row_labels, series_labels = reversed(labels_by_axis) if transpose else labels_by_axis
    if not rows or len(row_labels) > limits.PLOTTED_TERMS or len(series_labels) > limits.PLOTTED_MODELS:
        term_limit = limits.PLOTTED_MODELS if transpose else limits.PLOTTED_TERMS
        model_limit = limits.PLOTTED_TERMS if transpose else limits.PLOTTED_MODELS
        raise BetahatError(
            f"A plot holds 1 to {term_limit} terms of up to {model_limit} models, not {len(rows):,} of "
            f"{len(models):,}. Pass fewer models, select terms with keep= or drop=, or change transpose=."
        )
    estimates_by_series = estimates_by_row if transpose else list(zip(*estimates_by_row, strict=True))
    axes = _draw_series(ax, estimates_by_series, row_labels, series_labels)
    quantity = _draw_null_value(axes, models)
    if factors := {model.scales[term] for model in models for term in terms if term in model.scales}:
        quantity += f" × {factors.pop():,.10g}"
    if transpose and len(rows) == 1:
        quantity += " for " + series_labels[0]
    if any(term and term["conf_low"] is not None for row in rows for term in row.estimates):
        quantity += f", with {describe_intervals(models)}"
    return set_axis_labels(axes, quantity)


def _draw_series(
    ax: Any,
    estimates_by_series: Sequence[Sequence[CoefficientRow | None]],
    row_labels: Sequence[str],
    series_labels: Sequence[str],
) -> Axes:
    """Draw each series in a colour of its own, with an interval in each row for which it has an estimate."""
    series_count = len(series_labels)
    height_inches = len(row_labels) * (0.16 + 0.13 * series_count)
    axes = resolve_axes(ax, (6.4, min(max(1.1 + height_inches, 2.2), 60)))
    handles = []
    spacing = min(0.2, 0.7 / series_count)
    for index, (estimates, color, marker) in enumerate(zip(estimates_by_series, cycle(PALETTE), cycle(MARKERS))):
        estimates_by_row = {position: term for position, term in enumerate(estimates) if term}
        positions = np.array([*estimates_by_row]) + spacing * (index - (series_count - 1) / 2)
        values, low, high = (
            np.array([term[field] for term in estimates_by_row.values()], np.float64)
            for field in ("estimate", "conf_low", "conf_high")
        )
        handles.append(draw_point_intervals(axes, positions, values, low, high, color, horizontal=True, marker=marker))
    if series_count > 2:
        for row in range(1, len(row_labels), 2):
            axes.axhspan(row - 0.5, row + 0.5, color=GREY, alpha=0.08, linewidth=0)
    set_tick_labels(axes.yaxis, range(len(row_labels)), row_labels)
    axes.set_ylim(len(row_labels) - 0.4, -0.6)
    axes.tick_params(left=False)
    if series_count > 1:
        add_legend(axes, list(zip(handles, series_labels, strict=True)))
    return axes


def _draw_null_value(axes: Axes, models: Sequence[ModelColumn]) -> str:
    """Draw a line at 0, or for ratios at 1 on a logarithmic axis. Return the name of the plotted quantity."""
    flags = {model.is_exponentiated for model in models}
    if len(flags) > 1:
        raise BetahatError("The models of a plot share one axis, so exponentiate takes one value for all of them.")
    if not flags.pop():
        draw_zero_line(axes, vertical=True)
        return "Estimate"
    axes.set_xscale("log")
    axes.axvline(1, color=GREY, linewidth=0.8)
    decade_count = np.ptp(np.log10(axes.get_xlim()))
    if decade_count < MIN_LOG_TICK_DECADES:
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    else:
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if decade_count < MAX_SUBDIVIDED_DECADES else (1,)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    return " or ".join(dict.fromkeys(model.metadata.ratio_name for model in models))


def _format_label(row: TermRow) -> str:
    is_estimated = any(term and term["estimate"] is not None for term in row.estimates)
    return row.label if is_estimated else f"{row.label} (dropped)"
