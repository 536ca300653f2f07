"""The options of `betahat fit` that request postestimation steps. Each step's name is its key in the JSON output."""

import click

from betahat.cli.decorators import (
    KeywordArguments,
    add_option,
    add_repeatable_option,
    combine_decorators,
    convert_options,
    drop_unset_options,
)
from betahat.cli.postestimation import (
    ANDERSON_RUBIN_STEP,
    CLR_STEP,
    EXPLAIN_STEP,
    FIRST_STAGES_STEP,
    FIXED_EFFECTS_STEP,
    GEOMETRY_STEP,
    INFLUENCE_STEP,
    STANDARDIZED_STEP,
    PostestimationStep,
    build_frame_step,
    build_partial_step,
    build_wald_test_step,
)
from betahat.errors import BetahatError


def _select_analysis_steps(
    explain: bool,
    geometry: bool,
    partial: str | None,
    test: list[str] | None,
    lm_test: list[str] | None,
    diagnostics: bool,
    serial_lags: int | None,
    influence: bool,
) -> KeywordArguments:
    steps = {}
    if explain:
        steps["explain"] = EXPLAIN_STEP
    if geometry:
        steps["geometry"] = GEOMETRY_STEP
    if partial:
        steps["partial"] = build_partial_step(partial)
    if test:
        steps["test"] = build_wald_test_step(test)
    if lm_test:
        steps["lm_test"] = PostestimationStep(
            lambda fit: fit.run_lm_test(lm_test), convert_to_frame=lambda test: test.glance()
        )
    diagnostics_options = drop_unset_options({"lags": serial_lags})
    if diagnostics or diagnostics_options:
        steps["diagnostics"] = build_frame_step("Diagnostics", lambda fit: fit.diagnostics(**diagnostics_options))
    if influence:
        steps["influence"] = INFLUENCE_STEP
    return {"analysis_steps": steps}


def _select_research_steps(
    margins: bool,
    at: list[str] | None,
    standardized: bool,
    sensitivity: str | None,
    benchmark: list[str] | None,
    multiples: list[float] | None,
    r_max: float | None,
    first_stages: bool,
    anderson_rubin: bool,
    clr: bool,
    fixed_effects: bool,
) -> KeywordArguments:
    fixed_values = dict(map(_parse_at_assignment, at or ()))
    sensitivity_options = drop_unset_options({"benchmark": benchmark, "multiples": multiples, "r_max": r_max})
    if sensitivity_options and not sensitivity:
        raise BetahatError("--benchmark, --multiple and --r-max require --sensitivity TERM.")

    steps = {}
    if margins or fixed_values:
        steps["margins"] = build_frame_step("Average marginal effects", lambda fit: fit.margins(at=fixed_values))
    if standardized:
        steps["standardized"] = STANDARDIZED_STEP
    if sensitivity:
        steps["sensitivity"] = PostestimationStep(lambda fit: fit.sensitivity(sensitivity, **sensitivity_options))
    if first_stages:
        steps["first_stages"] = FIRST_STAGES_STEP
    if anderson_rubin:
        steps["anderson_rubin"] = ANDERSON_RUBIN_STEP
    if clr:
        steps["clr"] = CLR_STEP
    if fixed_effects:
        steps["fixed_effects"] = FIXED_EFFECTS_STEP
    return {"research_steps": steps}


def _parse_at_assignment(assignment: str) -> tuple[str, str]:
    name, separator, value = assignment.partition("=")
    if not (name.strip() and separator):
        raise BetahatError(f"--at takes a name, an equals sign and a value, such as exper=10, not {assignment!r}.")
    return name.strip(), value.strip()


add_analysis_options = combine_decorators(
    click.option("--explain", is_flag=True, help="Add the derivation and an interpretation of each coefficient."),
    click.option("--geometry", is_flag=True, help="Add the projection angle and a check of each OLS identity."),
    add_option("--partial", metavar="TERM", help="Add the Frisch-Waugh-Lovell regression for this term."),
    add_repeatable_option(
        "--test", metavar="RESTRICTION", help='Add a Wald test, such as "educ = 0.1"; repeat it for a joint test.'
    ),
    add_repeatable_option("--lm-test", metavar="RESTRICTION", help="Add a Lagrange multiplier test, as for --test."),
    click.option("--diagnostics", is_flag=True, help="Add specification tests and variance inflation factors."),
    add_option("--serial-lags", type=int, help="The lag order of the Breusch-Godfrey test; 1 by default."),
    click.option("--influence", is_flag=True, help="Add the most influential rows; or every row, in CSV or JSON."),
    convert_options(_select_analysis_steps),
)
add_research_options = combine_decorators(
    click.option("--margins", is_flag=True, help="Add the average marginal effects."),
    add_repeatable_option("--at", metavar="NAME=VALUE", help="For --margins: fix a variable at a value."),
    click.option("--standardized", is_flag=True, help="Add the standardized coefficients."),
    add_option("--sensitivity", metavar="TERM", help="Add this term's sensitivity to an omitted variable."),
    add_repeatable_option("--benchmark", metavar="TERM", help="For --sensitivity: a control to use as a benchmark."),
    add_repeatable_option(
        "--multiple",
        "--multiples",
        "multiples",
        type=float,
        help="A multiple of the benchmark's strength; 1, 2 and 3 by default.",
    ),
    add_option("--r-max", type=float, help="For Oster's delta: the R² with all omitted variables included."),
    click.option("--first-stages", is_flag=True, help="Add the first stages of an instrumented model."),
    click.option("--anderson-rubin", is_flag=True, help="Add a confidence set that is robust to weak instruments."),
    click.option("--clr", is_flag=True, help="Add the conditional likelihood-ratio interval, for weak instruments."),
    click.option("--fixed-effects", is_flag=True, help="Add the estimates of the absorbed fixed effects."),
    convert_options(_select_research_steps),
)
