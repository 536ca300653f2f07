"""Sensitivity of a coefficient to an omitted confounder (Cinelli and Hazlett, 2020; Oster, 2019)."""

from collections.abc import Sequence
from math import nan, sqrt
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from betahat.distributions import compute_t_critical_values
from betahat.errors import BetahatError
from betahat.estimate import LeastSquaresEstimate
from betahat.estimators.least_squares import regress_columns

DEFAULT_R_MAX_RATIO = 1.3
"""The default `r_max`, as a multiple of the fit's R²."""


class TreatmentEstimate(NamedTuple):
    """A coefficient, its classical standard error and the residual df, which determine the bias formulas."""

    estimate: float
    std_error: float
    df: int

    @property
    def partial_r_squared(self) -> float:
        return self.estimate**2 / (self.estimate**2 + self.df * self.std_error**2)

    def compute_critical_value(self, level: float) -> float:
        """Return the two-sided critical t value of the model that includes the confounder."""
        return float(compute_t_critical_values(level, self.df - 1))

    def compute_robustness_value(self, level: float | None = None) -> float:
        """Return the smallest partial R², with both term and outcome, at which a confounder makes the estimate 0.

        If `level` is given, the confidence interval at that level need only reach 0.
        """
        partial_f = abs(self.estimate) / self.std_error / sqrt(self.df)
        critical_f = self.compute_critical_value(level) / sqrt(self.df - 1) if level else 0.0
        if partial_f <= critical_f:
            return 0.0
        if partial_f * critical_f > 1:  # the worst case has an interior partial R² with the outcome
            return (partial_f**2 - critical_f**2) / (1 + partial_f**2)
        return 2 / (1 + sqrt(1 + 4 / (partial_f - critical_f) ** 2))

    def adjust_for_confounder(self, term_r_squared: Any, outcome_r_squared: Any) -> tuple[Any, Any]:
        """Return the estimate and standard error given a confounder with these partial R² that biases away from 0."""
        bias = self.std_error * np.sqrt(self.df * outcome_r_squared * term_r_squared / (1 - term_r_squared))
        std_error = self.std_error * np.sqrt((1 - outcome_r_squared) / (1 - term_r_squared) * self.df / (self.df - 1))
        return self.estimate - np.copysign(bias, self.estimate), std_error


def extract_treatment_estimate(estimate: LeastSquaresEstimate, column: int) -> TreatmentEstimate:
    solution = estimate.solution
    if estimate.is_instrumented:
        raise BetahatError("Sensitivity is for least squares. Use it on the reduced form, or on a first stage.")
    if estimate.df_residual < 2 or not solution.ss_residual:
        raise BetahatError("The fit leaves no variation for an omitted variable to explain.")
    std_error = float(np.linalg.norm(solution.to_coefficients[column])) * sqrt(estimate.residual_variance)
    return TreatmentEstimate(float(solution.coefficients[column]), std_error, estimate.df_residual)


def compute_benchmark_r_squared(
    estimate: LeastSquaresEstimate, column: int, benchmark: Sequence[int]
) -> tuple[float, float]:
    """Return the partial R² of the `benchmark` columns with the term in `column`, and with the outcome."""
    ss_term = _compute_ss_residual(estimate, column, _list_other_columns(estimate, [column]))
    ss_term_restricted = _compute_ss_residual(estimate, column, _list_other_columns(estimate, [column, *benchmark]))
    ss_outcome_restricted = _compute_ss_residual(
        estimate, estimate.outcome.column, _list_other_columns(estimate, benchmark)
    )
    term_r_squared = max(1 - ss_term / ss_term_restricted, 0)
    outcome_r_squared = max(1 - estimate.solution.ss_residual / ss_outcome_restricted, 0)
    return term_r_squared, outcome_r_squared


def bound_confounder_strength(term_r_squared: float, outcome_r_squared: float, multiple: float) -> tuple[float, float]:
    """Bound the partial R², with term and outcome, of a confounder `multiple` times as strong as a benchmark.

    The arguments are the benchmark's partial R². Both bounds are NaN if no confounder can be that strong.
    """
    term_bound = multiple * term_r_squared / (1 - term_r_squared)
    if term_bound >= 1:
        return nan, nan
    # The confounder's partial R² with the benchmark, given the term.
    induced_r_squared = term_bound * term_r_squared / (1 - multiple * term_r_squared)
    eta_squared = (sqrt(multiple) + sqrt(induced_r_squared)) ** 2 / (1 - induced_r_squared)
    return term_bound, min(eta_squared * outcome_r_squared / (1 - outcome_r_squared), 1.0)


def compute_oster_delta(estimate: LeastSquaresEstimate, column: int, r_max: float | None) -> tuple[float, float]:
    """Return Oster's δ for the term in `column`, and the `r_max` used.

    δ is the ratio of selection on unobservables to selection on the controls at which the true effect is 0. Absorbed
    effects enter every regression, so R² is then the within R².
    """
    solution = estimate.solution
    constant_columns = [] if solution.constant is None else [0]
    short = regress_columns(estimate, estimate.outcome.column, [*constant_columns, column])
    ss_y = solution.ss_total
    ss_x = _compute_ss_residual(estimate, column, constant_columns)
    ss_x_partial = _compute_ss_residual(estimate, column, _list_other_columns(estimate, [column]))
    r_squared = 1 - solution.ss_residual / ss_y
    if r_max is None:
        r_max = min(DEFAULT_R_MAX_RATIO * r_squared, 1.0)
    if not (isinstance(r_max, Real) and r_squared <= r_max <= 1):
        raise BetahatError(f"r_max must lie between the fit's R², {r_squared:.4f}, and 1, not at {r_max!r}.")
    if len(solution.kept) <= len(short.kept) or column not in short.kept:
        return nan, r_max
    slope = float(solution.coefficients[column])
    slope_change = float(short.coefficients[column]) - slope
    ss_controls = short.ss_residual - solution.ss_residual
    numerator = ss_x_partial * slope * (ss_controls + ss_x * (slope_change + slope) ** 2 - ss_x_partial * slope**2)
    denominator = (r_max - r_squared) * ss_y + ss_x_partial * slope**2
    denominator *= slope_change * ss_x + slope * (ss_x - ss_x_partial)
    delta = numerator / denominator if denominator else nan
    return delta, r_max


def _list_other_columns(estimate: LeastSquaresEstimate, columns: Sequence[int]) -> list[int]:
    return [column for column in estimate.solution.kept.tolist() if column not in columns]


def _compute_ss_residual(estimate: LeastSquaresEstimate, column: int, regressors: Sequence[int]) -> float:
    return regress_columns(estimate, column, regressors).ss_residual
