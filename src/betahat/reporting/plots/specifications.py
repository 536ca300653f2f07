"""The specification curve: one coefficient across many models, above the choices that each model makes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl
from matplotlib.axes import Axes

from betahat import limits
from betahat.errors import BetahatError
from betahat.reporting.plots.canvas import (
    BLUE,
    GREY,
    add_legend,
    draw_zero_line,
    resolve_panel_axes,
    set_axis_labels,
    set_tick_labels,
)
from betahat.reporting.plots.marks import draw_point_intervals


def plot_specification_curve(
    estimates: pl.DataFrame, choices: Mapping[str, Sequence[bool]], *, term: str, ax: Any = None
) -> Axes:
    """Plot the sorted estimates of `term` above a matrix of the models' choices, and return the upper axes.

    Args:
        estimates: The columns estimate, conf_low and conf_high, with a row for each model.
        choices: For each choice, by label, whether each model makes it.
    """
    values = estimates.select("estimate", "conf_low", "conf_high").cast(pl.Float64).to_numpy()
    order = np.argsort(values[:, 0], kind="stable")[: np.isfinite(values[:, 0]).sum()]
    if not len(order):
        raise BetahatError(f"No model has an estimate of {term}. Choose another term.")
    if len(choices) > limits.PLOTTED_CHOICES:
        raise BetahatError(
            f"The models differ in {len(choices):,} ways; a plot holds {limits.PLOTTED_CHOICES}. Draw fewer."
        )
    estimate, low, high = values[order].T
    ranks = np.arange(len(order)) + 1
    choice_matrix = np.array([*choices.values()], bool).reshape(len(choices), len(values))[:, order]
    excludes_zero = (low > 0) | (high < 0)

    heights = (2.8, 0.22 * len(choices) + 0.2)
    curve_axes, choice_axes = resolve_panel_axes(ax, (2, 1), (7.2, sum(heights) + 0.8), height_ratios=heights)
    choice_axes.sharex(curve_axes)
    marker_size = float(np.clip(260 / len(order), 1.5, 5.5))
    entries = []
    for mask, color, face_color, label in (
        (excludes_zero, BLUE, BLUE, "Interval excludes 0"),
        (~excludes_zero, GREY, curve_axes.get_facecolor(), "Interval includes 0"),
    ):
        if mask.any():
            style: dict[str, Any] = {"markersize": marker_size, "markerfacecolor": face_color}
            points = draw_point_intervals(
                curve_axes,
                ranks[mask],
                estimate[mask],
                low[mask],
                high[mask],
                color,
                linewidth=marker_size / 4,
                **style,
            )
            entries.append((points, label))
            choice_indices, model_indices = np.nonzero(choice_matrix & mask)
            choice_axes.plot(ranks[model_indices], choice_indices, "o", color=color, **style)
    draw_zero_line(curve_axes)
    add_legend(curve_axes, entries)
    curve_axes.tick_params(bottom=False, labelbottom=False)
    _format_choice_axes(choice_axes, [*choices], len(order))
    return set_axis_labels(curve_axes, y=f"Coefficient on {term}")


def _format_choice_axes(axes: Axes, labels: Sequence[str], model_count: int) -> None:
    axes.hlines(range(len(labels)), 0.5, model_count + 0.5, GREY, linewidth=0.5, alpha=0.3, zorder=1)
    set_tick_labels(axes.yaxis, range(len(labels)), labels)
    axes.set(ylim=(len(labels) - 0.3, -0.7), xticks=[])
    axes.tick_params(left=False)
    axes.spines[:].set_visible(False)
    set_axis_labels(axes, f"{model_count:,} specifications, in the order of their estimates")
