"""Repeated samples from a stated model."""

from math import isfinite
from secrets import randbelow
from typing import Any

from betahat import limits
from betahat.design.spec import Names
from betahat.diagnostics.simulation import COVARIANCE_KINDS, Experiment, evaluate_constant, run_repetitions
from betahat.errors import BetahatError, suggest_choice, validate_choice, validate_integer, validate_number
from betahat.estimators.pipeline import check_confidence_level
from betahat.formula.derivative import ONE
from betahat.formula.equation import Equation, parse_equation
from betahat.formula.nodes import Node
from betahat.reporting.options import coerce_to_list
from betahat.reporting.simulation import Simulation, mask_complete_samples


def simulate(
    model: str,
    n: int = 100,
    repetitions: int = 1000,
    *,
    endogeneity: float = 0.0,
    heteroskedasticity: float = 0.0,
    correlation: float = 0.0,
    omit: Names = None,
    vcov: str = "classical",
    level: float = 0.95,
    seed: int | None = None,
) -> Simulation:
    """Draw samples from a stated model and fit each by OLS, to show the sampling distribution, bias and coverage.

    Args:
        model: Such as "y = 2 + 5.5x + 12u". Each name is a standard normal draw, and u is the error.
        n: The number of rows in each sample.
        repetitions: The number of samples.
        endogeneity: The correlation between u and the first variable.
        heteroskedasticity: u's standard deviation is proportional to exp(this × the first variable).
        correlation: The correlation between each pair of variables other than u.
        omit: Variables to leave out of the fitted regression, with every term that has them.
        vcov: "classical", or "HC0" to "HC3".
        level: The confidence level of the intervals.
        seed: By default one is chosen, and printed.
    """
    equation = parse_equation(model)
    terms = _select_fitted_terms(equation, coerce_to_list(omit))
    variable_count = len(equation.variables) - 1  # without u
    column_count = max(len(equation.coefficients), variable_count) + 1
    if column_count > limits.SIMULATED_TERMS:
        raise BetahatError(f"The model has {column_count} terms or variables; the limit is {limits.SIMULATED_TERMS}.")
    max_length = limits.SIMULATED_ELEMENTS // column_count
    sample_size = validate_integer("n", n, len(terms) + 2, max_length)
    max_repetitions = min(max_length, limits.SIMULATED_OPERATIONS // (sample_size * column_count**2))
    repetitions = validate_integer("repetitions", repetitions, 1, max_repetitions)
    min_correlation = -1 / max(variable_count - 1, 1)  # below it, the correlation matrix is not positive definite
    experiment = Experiment(
        equation=equation,
        terms=terms,
        sample_size=sample_size,
        seed=validate_integer("seed", randbelow(10**6) if seed is None else seed, 0, 2**32 - 1),
        correlation=_validate_draw_option("correlation", correlation, min_correlation, 1, variable_count > 1),
        endogeneity=_validate_draw_option("endogeneity", endogeneity, -1, 1, variable_count > 0),
        heteroskedasticity=_validate_draw_option("heteroskedasticity", heteroskedasticity, -5, 5, variable_count > 0),
        vcov=_resolve_covariance_kind(vcov),
    )
    check_confidence_level(level)
    statistics = run_repetitions(experiment, repetitions)
    if not mask_complete_samples(statistics).any():
        raise BetahatError(
            "No sample could be fitted: terms are collinear, or not finite. Variables are standard normal, so "
            "log(x) and sqrt(x) are undefined in half the rows; write log(abs(x))."
        )
    return Simulation(experiment, level, statistics)


def _resolve_covariance_kind(vcov: str) -> str:
    aliases = {kind.lower(): kind for kind in COVARIANCE_KINDS} | {"robust": "HC1", "iid": "classical"}
    kind = aliases.get(str(vcov).lower(), vcov)
    validate_choice("vcov", kind, COVARIANCE_KINDS)
    return kind


def _select_fitted_terms(equation: Equation, omit: list[str]) -> list[Node]:
    for name in omit:
        if name not in equation.variables[:-1]:
            raise BetahatError(f"omit cannot be {name!r}. {suggest_choice(str(name), equation.variables[:-1])}")
    if not all(isfinite(evaluate_constant(coefficient)) for coefficient in equation.coefficients.values()):
        raise BetahatError("A coefficient of the model is not a finite number.")
    return [
        term
        for term in equation.coefficients
        if term != ONE and not any(node.value in omit for node in term.find_column_nodes())
    ]


def _validate_draw_option(option: str, value: Any, low: float, high: float, has_enough_variables: bool) -> float:
    number = validate_number(option, value, low, high)
    if number and not has_enough_variables:
        raise BetahatError(f'{option} needs more variables besides u, as in "y = 2x1 + 3x2 + u".')
    return number
