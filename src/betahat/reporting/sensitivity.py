"""Sensitivity of one estimate to an omitted confounder, after Cinelli and Hazlett (2020) and Oster (2019)."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf, isnan
from typing import Any

import numpy as np
import polars as pl

from betahat.covariance.base import compute_t_interval
from betahat.covariance.classical import Classical
from betahat.design.spec import Names
from betahat.diagnostics.confounding import (
    TreatmentEstimate,
    bound_confounder_strength,
    compute_benchmark_r_squared,
    compute_oster_delta,
    extract_treatment_estimate,
)
from betahat.display import Displayable, DisplaySection, format_significant
from betahat.display.number_format import format_percent
from betahat.errors import BetahatError, UnknownNameError, suggest_choice, validate_choice, validate_number
from betahat.estimate import LeastSquaresEstimate
from betahat.estimators.pipeline import FitResult
from betahat.formula.terms import format_term_label
from betahat.inference.row_values import find_kept_regressor, list_kept_regressors
from betahat.kernels.arrays import Floats
from betahat.reporting.frames import build_frame, build_single_row_frame
from betahat.reporting.options import coerce_to_list
lazy from betahat.reporting.plots.contour import plot_sensitivity_contours


@dataclass(frozen=True, eq=False, repr=False)
class Sensitivity(Displayable):
    """How strong an omitted confounder must be to change the conclusion about `term`."""

    term: str
    outcome: str
    treatment: TreatmentEstimate
    level: float
    strengths: dict[str, tuple[float, float]]
    """For each multiple of a benchmark, the confounder's maximum partial R² with the term and with the outcome."""
    oster_delta: float
    r_max: float
    notes: tuple[str, ...]

    @property
    def partial_r_squared(self) -> float:
        """The partial R² of the term with the outcome."""
        return self.treatment.partial_r_squared

    @property
    def robustness_value(self) -> float:
        """The partial R², with both the term and the outcome, of a confounder that reduces the estimate to zero."""
        return self.treatment.compute_robustness_value()

    @property
    def robustness_value_significance(self) -> float:
        """The partial R², with both the term and the outcome, of a confounder that makes the estimate insignificant."""
        return self.treatment.compute_robustness_value(self.level)

    @property
    def bounds(self) -> pl.DataFrame:
        """A row for each multiple of a benchmark, with the estimate adjusted for the worst-case confounder."""
        term_r_squared, outcome_r_squared = np.reshape(list(self.strengths.values()), (-1, 2)).T
        estimates, std_errors = self.treatment.adjust_for_confounder(term_r_squared, outcome_r_squared)
        conf_low, conf_high = compute_t_interval(estimates, std_errors, self.treatment.df - 1, self.level)
        return build_frame(
            {
                "bound": list(self.strengths),
                "r2_term": term_r_squared,
                "r2_outcome": outcome_r_squared,
                "estimate": estimates,
                "std_error": std_errors,
                "conf_low": conf_low,
                "conf_high": conf_high,
            }
        )

    def tidy(self) -> pl.DataFrame:
        """Return `bounds`."""
        return self.bounds

    def glance(self) -> pl.DataFrame:
        """Return one row with the unadjusted estimate and the sensitivity statistics."""
        return build_single_row_frame(
            {
                "estimate": self.treatment.estimate,
                "std_error": self.treatment.std_error,
                "df": self.treatment.df,
                "partial_r_squared": self.partial_r_squared,
                "robustness_value": self.robustness_value,
                "robustness_value_significance": self.robustness_value_significance,
                "oster_delta": self.oster_delta,
                "r_max": self.r_max,
            }
        )

    def plot(self, what: str = "estimate", *, limit: float | None = None, ax: Any = None) -> Any:
        """Plot contours of the adjusted "estimate" or "t", over the confounder's two partial R² up to `limit`."""
        validate_choice("what", what, ("estimate", "t"))

        def compute_adjusted_statistic(term_r_squared: Floats, outcome_r_squared: Floats) -> Floats:
            estimates, std_errors = self.treatment.adjust_for_confounder(term_r_squared, outcome_r_squared)
            statistics: Floats = estimates / std_errors if what == "t" else estimates
            return statistics

        critical_value = 0.0
        if what == "t":
            critical_value = np.copysign(self.treatment.compute_critical_value(self.level), self.treatment.estimate)
        return plot_sensitivity_contours(
            compute_adjusted_statistic,
            self.strengths,
            term=self.term,
            outcome=self.outcome,
            what=what,
            critical=critical_value,
            limit=limit,
            ax=ax,
        )

    def build_sections(self) -> list[DisplaySection]:
        sections: list[DisplaySection] = [
            f"Sensitivity of {self.term} ({format_significant(self.treatment.estimate)}) to an omitted variable",
            f"To reduce the estimate to zero, a confounder must explain {_format_r_squared(self.robustness_value)} of "
            f"the residual variance of both {self.term} and {self.outcome} (the robustness value); for the "
            f"{format_percent(self.level)} confidence interval to include zero, "
            f"{_format_r_squared(self.robustness_value_significance)}. A confounder that explains all the residual "
            f"variance of {self.outcome} must explain {_format_r_squared(self.partial_r_squared)} of that of "
            f"{self.term} to reduce the estimate to zero.",
        ]
        if self.strengths:
            sections += ["Worst-case estimates for a confounder as strong as a multiple of a benchmark:", self.bounds]
        if not isnan(self.oster_delta):
            sections.append(
                f"Oster's delta is {format_significant(self.oster_delta, 3)}: the effect is zero if selection on "
                "unobservables is that many times the selection on the controls, and including the unobservables "
                f"would raise R² to {format_significant(self.r_max, 3)}."
            )
        return [*sections, *self.notes]


def compute_sensitivity(
    result: FitResult, term: str, benchmarks: Names, multiples: Sequence[float], r_max: float | None
) -> Sensitivity:
    """Implement `Fit.sensitivity`, which documents the arguments."""
    estimate = result.least_squares
    term_column = find_kept_regressor(estimate, term).column
    if term_column == 0:
        raise BetahatError("An omitted variable cannot be correlated with the intercept. Name a regressor.")
    treatment = extract_treatment_estimate(estimate, term_column)
    multiples = [validate_number("Each of multiples", multiple, 0, inf) for multiple in coerce_to_list(multiples)]

    strengths = {}
    for benchmark in map(str, coerce_to_list(benchmarks)):
        benchmark_columns = _resolve_benchmark_columns(estimate, term_column, benchmark)
        r_squared_pair = compute_benchmark_r_squared(estimate, term_column, benchmark_columns)
        for multiple in multiples:
            strengths[f"{multiple:g}× {benchmark}"] = bound_confounder_strength(*r_squared_pair, multiple)

    notes = []
    if np.isnan(list(strengths.values())).any():
        notes.append(f"A blank bound is impossible: the confounder's partial R² with {term} would exceed 1.")
    if not isinstance(result.covariance_estimator, Classical):
        notes.append(
            "The bounds on the estimate hold under any covariance. "
            "The standard errors and confidence intervals here are classical."
        )
    oster_delta, r_max = compute_oster_delta(estimate, term_column, r_max)
    outcome = estimate.outcome.name
    return Sensitivity(term, outcome, treatment, result.level, strengths, oster_delta, r_max, tuple(notes))


def _resolve_benchmark_columns(estimate: LeastSquaresEstimate, term_column: int, benchmark: str) -> list[int]:
    """Return the columns of Z for `benchmark`: a control, a factor with all its dummies, or several joined by +."""
    columns_by_name: dict[str, set[int]] = {}
    for regressor in list_kept_regressors(estimate):
        if regressor.column not in (0, term_column):
            for name in (regressor.name, format_term_label(regressor.term)):
                columns_by_name.setdefault(name, set()).add(regressor.column)
    names = [benchmark] if benchmark in columns_by_name else [name.strip() for name in benchmark.split("+")]
    columns: list[int] = []
    for name in names:
        if name not in columns_by_name:
            suggestion = suggest_choice(name, columns_by_name) if columns_by_name else "This model has none."
            raise UnknownNameError(f"A benchmark must be a control in the model, and {name!r} is not. {suggestion}")
        columns += columns_by_name[name]
    return columns


def _format_r_squared(r_squared: float) -> str:
    return f"{format_significant(100 * r_squared, 3)}%"
