"""The command `betahat report`."""

from typing import Any

from betahat.cli.decorators import (
    add_option,
    build_command,
)
from betahat.cli.estimators import add_estimator_options, fit_formula
from betahat.cli.options import (
    add_data_argument,
    add_file_option,
    add_formula_argument,
    add_model_options,
    add_read_options,
)
from betahat.cli.printing import print_notes
lazy from betahat.reporting.report import validate_report_path


@build_command("report")
@add_formula_argument
@add_data_argument
@add_file_option("--output", "-o", required=True, help="The .html file to write.")
@add_option("--title", help="The page's heading.")
@add_estimator_options
@add_model_options
@add_read_options
def run_report_command(formula: str, data: str, output: str, title: str | None, **api_options: Any) -> None:
    """Write a self-contained HTML page: data, estimates, interpretation, diagnostics and plots.

    \b
    Example:
      betahat report "log(wage) ~ educ + exper + exper^2" wooldridge:wage1 --vcov HC1 -o report.html
    """
    validate_report_path(output)
    fit = fit_formula(formula, data, api_options)
    fit.report(output, title=title)
    print_notes(fit.notes)
