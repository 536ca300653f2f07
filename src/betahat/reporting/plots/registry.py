"""The plots of `Fit.plot`, by kind. Each function takes the result and the axes, then its own options."""

from collections.abc import Callable, Mapping
from inspect import signature
from typing import Any

import numpy as np

from betahat.design.spec import Names
from betahat.diagnostics.observed import find_first_slope
from betahat.errors import BetahatError, format_list, validate_choice
from betahat.estimators.pipeline import FitResult, check_confidence_level
from betahat.reporting.plots import autocorrelation, coefficients, event, projection, regression_lines, residuals
from betahat.reporting.plots.canvas import LITERAL_TEXT_STYLE, OffscreenTarget, set_axes_title, truncate_label
from betahat.reporting.sensitivity import compute_sensitivity


def _plot_sensitivity(result: FitResult, ax: Any, term: str | None = None, benchmark: Names = None) -> Any:
    term = term or find_first_slope(result.least_squares)
    sensitivity = compute_sensitivity(result, term, benchmark, (1, 2, 3), None)
    return sensitivity.plot(ax=ax)


PLOT_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "fit": regression_lines.plot_fitted_line,
    "equation": regression_lines.plot_fitted_line_with_equation,
    "decomposition": regression_lines.plot_variance_decomposition,
    "log_log": regression_lines.plot_levels_and_logs,
    "added_variable": regression_lines.plot_added_variable,
    "binned": regression_lines.plot_binned_scatter,
    "residuals": residuals.plot_residuals,
    "histogram": residuals.plot_residual_histogram,
    "qq": residuals.plot_normal_qq,
    "scale_location": residuals.plot_scale_location,
    "leverage": residuals.plot_leverage,
    "diagnostics": residuals.plot_diagnostic_panels,
    "autocorrelation": autocorrelation.plot_autocorrelations,
    "projection": projection.plot_projection,
    "coefficients": coefficients.plot_fit_coefficients,
    "event": event.plot_event_study,
    "sensitivity": _plot_sensitivity,
}
_KIND_ALIASES = {
    "scatter": "fit",
    "q_q": "qq",
    "binscatter": "binned",
    "loglog": "log_log",
    "event_study": "event",
    "acf": "autocorrelation",
}


def plot_fit(result: FitResult, kind: str | None, term: str | None, ax: Any, options: Mapping[str, Any]) -> Any:
    """Validate `options` against the plot function for `kind`, draw the plot, and return its axes."""
    name = "fit" if kind is None else str(kind).lower().replace("-", "_")
    name = _KIND_ALIASES.get(name, name)
    validate_choice("kind", name, PLOT_FUNCTIONS)
    arguments = dict(options)
    if term is not None:
        arguments["term"] = term
    title = arguments.pop("title", None)
    _result, _ax, *option_names = signature(PLOT_FUNCTIONS[name]).parameters
    if unknown := [option for option in arguments if option not in option_names]:
        accepted = format_list([*option_names, "title"])
        raise BetahatError(f"The {name} plot has no option {unknown[0]!r}. It takes {accepted}.")
    if not isinstance(term, str | None):
        raise BetahatError(f"term is one name, as text, not {type(term).__name__}. Draw one plot for each.")
    if arguments.get("level") is not None:
        check_confidence_level(arguments["level"])
    axes = PLOT_FUNCTIONS[name](result, ax, **arguments)
    if title and np.size(axes) > 1 and isinstance(ax, OffscreenTarget | None):
        axes.flat[0].figure.suptitle(truncate_label(title, 100), fontweight="bold", **LITERAL_TEXT_STYLE)
    elif title:
        set_axes_title(np.ravel(axes)[0], title)
    return axes
