"""Plots of a simulation: the sampling distribution of an estimator, and the coverage of its intervals."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from betahat.display import format_significant
from betahat.errors import BetahatError
from betahat.kernels.arrays import Floats
from betahat.reporting.plots.canvas import BLUE, GREY, RED, add_legend, resolve_axes, set_axis_labels, use_unicode_minus
from betahat.reporting.plots.marks import draw_histogram

MAX_DISPLAYED_INTERVALS = 100


def plot_sampling_distribution(estimates: Floats, true_value: float, *, term: str, ax: Any = None) -> Axes:
    estimates = estimates[np.isfinite(estimates)]
    if not len(estimates):
        raise BetahatError(f"No sample gave an estimate of {term}, so there is nothing to draw. Use larger samples.")
    mean = float(estimates.mean())
    axes = resolve_axes(ax)
    histogram_entries = draw_histogram(axes, estimates, None)
    entries = [
        (axes.axvline(true_value, color=RED, linewidth=1.8), _format_label("True value", true_value)),
        (axes.axvline(mean, color=BLUE, linewidth=1.5, linestyle="--"), _format_label("Mean estimate", mean)),
    ]
    add_legend(axes, [*entries, *histogram_entries])
    return set_axis_labels(axes, f"Estimate of {term} in {len(estimates):,} samples", "Density")


def plot_interval_coverage(low: Floats, high: Floats, true_value: float, *, term: str, ax: Any = None) -> Axes:
    """Plot the first samples' confidence intervals, highlighting those that exclude `true_value`."""
    low = low[:MAX_DISPLAYED_INTERVALS]
    high = high[:MAX_DISPLAYED_INTERVALS]
    sample_numbers = np.arange(len(low)) + 1
    covers = (low <= true_value) & (true_value <= high)
    misses = (low > true_value) | (true_value > high)
    axes = resolve_axes(ax)
    entries = []
    for mask, color, linewidth, label in ((covers, BLUE, 1, "Covers it"), (misses, RED, 2.2, "Misses it")):
        lines = axes.vlines(sample_numbers[mask], low[mask], high[mask], color, linewidth=linewidth)
        entries.append((lines, f"{label} ({mask.sum()})"))
    true_line = axes.axhline(true_value, color=GREY, linewidth=1)
    add_legend(axes, [(true_line, _format_label("True value", true_value)), *entries])
    return set_axis_labels(axes, "Sample", f"Confidence interval for {term}")


def _format_label(name: str, value: float) -> str:
    return f"{name} {use_unicode_minus(format_significant(value))}"
