"""The correlogram of the residuals."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from scipy.special import ndtri

from betahat.diagnostics.autocorrelation import compute_autocorrelations
from betahat.diagnostics.residual_statistics import build_residual_regression
from betahat.diagnostics.specification import get_lag_unit
from betahat.display.number_format import format_percent
from betahat.errors import BetahatError
from betahat.estimators.pipeline import FitResult
from betahat.reporting.plots.canvas import BLUE, GREY, add_legend, draw_zero_line, resolve_axes, set_axis_labels


def plot_autocorrelations(
    result: FitResult, ax: Any, lags: int | None = None, level: float | None = None, whitened: bool = False
) -> Axes:
    """Plot the autocorrelations up to `lags`. With `whitened`, use the residuals after the GLS transformation."""
    if whitened and result.estimate.whitening is None:
        raise BetahatError("whitened=True applies to random_effects, prais_winsten and fgls only. Leave it out.")
    estimate = build_residual_regression(result.estimate, "A plot of autocorrelations", whitened=whitened)
    values, std_errors = compute_autocorrelations(estimate, lags)
    level = level or result.level
    positions = np.arange(1, len(values) + 1)
    bounds = ndtri((1 + level) / 2) * std_errors.repeat(2)
    edges = np.add.outer(positions, [-0.5, 0.5]).ravel()

    axes = resolve_axes(ax)
    (points,) = axes.plot(positions, values, "o", color=BLUE, markersize=4.5, zorder=3)
    axes.vlines(positions, 0, values, color=BLUE, linewidth=1.5)
    band = axes.fill_between(edges, -bounds, bounds, color=GREY, alpha=0.18, linewidth=0)
    draw_zero_line(axes)
    axes.set_xlim(edges[0], edges[-1])
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    label = "Whitened residuals" if whitened else "Residuals"
    add_legend(axes, [(points, label), (band, f"{format_percent(level)} band for independent errors")])
    return set_axis_labels(axes, f"Lag ({get_lag_unit(estimate)}s)", "Autocorrelation")
