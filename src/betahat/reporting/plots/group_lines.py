"""A scatter plot with a fitted line for each group."""

from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_hex, to_rgba_array

from betahat.diagnostics.fitted_curve import build_group_curves
from betahat.diagnostics.observed import ModelVariable, collect_observed_values, find_variable, list_model_variables
from betahat.errors import BetahatError, UnknownNameError
from betahat.estimate import Estimate
from betahat.estimators.pipeline import FitResult
from betahat.reporting.plots import marks
from betahat.reporting.plots.canvas import PALETTE, add_legend, resolve_axes, set_axis_labels

LARGE_PALETTE = tuple(to_hex(colormaps["tab20"](index)) for index in (*range(0, 20, 2), *range(1, 20, 2)))
"""For more groups than `PALETTE` has colours: ten dark colours, then their light forms."""


def plot_group_lines(
    result: FitResult, ax: Any, term: str | None, by: str, jitter: bool | None, band: bool, level: float | None
) -> Axes:
    """Plot the curve along `term` at each value of `by`. With further regressors, the points are partial residuals."""
    estimate = result.estimate
    apply_inverse_link = estimate.predictor.apply_inverse_link
    group = _find_group_variable(estimate, by)
    variable = _select_axis_variable(estimate, term, group)
    data = collect_observed_values(estimate, variable)
    group_values, group_indices = np.unique(collect_observed_values(estimate, group).x, return_inverse=True)
    if len(group_values) > len(LARGE_PALETTE):
        raise BetahatError(
            f"by={by!r} has {len(group_values):,} values, and the plot can distinguish {len(LARGE_PALETTE)}. "
            "Choose a coarser variable, such as one from cut()."
        )
    palette = PALETTE if len(group_values) <= len(PALETTE) else LARGE_PALETTE
    curves = build_group_curves(estimate, variable, group, group_values)
    is_adjusted = len(list_model_variables(estimate)) > 2 or estimate.effects is not None

    axes = resolve_axes(ax)
    y = data.y.copy()
    entries = []
    for index, (value, curve, color) in enumerate(zip(group_values, curves, palette, strict=False)):
        is_member = group_indices == index
        x = data.x[is_member]
        if is_adjusted and estimate.predictor.inverse_link is None:
            y[is_member] = curve.evaluate_curve(x) + data.residuals[is_member]
        grid = np.linspace(x.min(), x.max(), marks.CURVE_POINT_COUNT)
        (line,) = axes.plot(grid, apply_inverse_link(curve.evaluate_curve(grid)), color=color, linewidth=2)
        entries.append((line, f"{group.label} = {group.levels[int(value)] if group.levels else f'{value:g}'}"))
        if band:
            inference = curve.compute_confidence_band(result, grid, level)
            low, high = map(apply_inverse_link, (inference.conf_low, inference.conf_high))
            marks.draw_confidence_band(axes, grid, low, high, color)
    colors = to_rgba_array(palette)[group_indices[: marks.MAX_SCATTER_POINTS]]  # a density plot has no colours
    x_label = marks.draw_points_against_variable(axes, variable.label, (), data.x, y, data.weights, jitter, colors)
    add_legend(axes, entries)
    outcome = estimate.outcome.name
    return set_axis_labels(axes, x_label, f"{outcome}, other terms at their means" if is_adjusted else outcome)


def _find_group_variable(estimate: Estimate, by: str) -> ModelVariable:
    try:
        return find_variable(estimate, by)
    except UnknownNameError as error:
        raise UnknownNameError(
            f"{error} The lines are those of this fit, so by= must be a regressor: write x + factor({by}) for parallel "
            f"lines, or x * factor({by}) for separate slopes."
        ) from None


def _select_axis_variable(estimate: Estimate, term: str | None, group: ModelVariable) -> ModelVariable:
    """Return the variable `term`, or by default the first numeric one other than `group`."""
    candidates = list_model_variables(estimate) if term is None else [find_variable(estimate, term)]
    for variable in candidates:
        if not variable.levels and variable.atoms != group.atoms:
            return variable
    raise BetahatError(f"The lines by {group.label} need another variable, a numeric one, as term=.")
