"""The Lagrange multiplier (score) test of linear restrictions after least squares.

In the orthonormal coordinates θ, the restricted estimate is the projection of θ on the restrictions, so it needs no
second fit. The statistic is Wald's, with the covariance estimated from the restricted residuals (Wooldridge,
Introductory Econometrics, sections 5-2a and 8-2a).
"""

from dataclasses import dataclass

import numpy as np
import polars as pl

from betahat.covariance.robust import Robust
from betahat.display import Displayable, DisplaySection, format_significant
from betahat.display.number_format import format_named_value, format_p_value
from betahat.distributions import compute_chi_square_p_value
from betahat.errors import BetahatError
from betahat.estimators.pipeline import FitResult
from betahat.inference.coefficients import compute_wald_test
from betahat.inference.distribution import FitDistribution
from betahat.inference.restrictions import Restrictions, find_independent_restrictions, linearize_restrictions
from betahat.kernels.arrays import Floats

MIN_RESIDUAL_SHARE = 1e-24
"""After a perfect fit, a smaller share of the total sum of squares is rounding error."""


@dataclass(frozen=True, eq=False, repr=False)
class LMTest(Displayable):
    """A Lagrange multiplier test."""

    statistic: float | None
    """χ² with `df` degrees of freedom; None if the covariance of the restrictions is singular or undefined."""
    df: int
    p_value: float | None
    covariance: str
    """The name of the covariance estimator."""

    def glance(self) -> pl.DataFrame:
        """Return the test as one row: statistic, df and p_value."""
        values = {"statistic": self.statistic, "df": self.df, "p_value": self.p_value}
        return pl.DataFrame([values], dict.fromkeys(values, pl.Float64))

    def build_sections(self) -> list[DisplaySection]:
        title = f"Lagrange multiplier test. Covariance: {self.covariance}"
        if self.statistic is None:
            return [title, "There is no statistic: the covariance of the restrictions is singular or not estimable."]
        p_value = format_named_value("p", format_p_value(self.p_value))
        return [title, f"χ²({self.df}) = {format_significant(self.statistic)}, {p_value}"]


def run_lm_test(result: FitResult, restrictions: Restrictions) -> LMTest:
    """Test linear `restrictions` jointly, under the kind of covariance that the fit has."""
    if result.estimate.require_least_squares("run_lm_test()").is_instrumented:
        raise BetahatError("run_lm_test() does not apply to 2SLS. Use test() for a Wald test.")
    if name := result.covariance_estimator.get_least_squares_reason():
        raise BetahatError(f"run_lm_test() does not apply to {name}. Use test(), or with_vcov(cluster=...).")
    linearized = linearize_restrictions(FitDistribution(result), result.estimate.regressors, restrictions)
    if not linearized.is_linear or linearized.alternative != "two-sided":
        raise BetahatError("run_lm_test() takes linear equations. Use test() for other restrictions.")
    rows = find_independent_restrictions(linearized)
    discrepancies = linearized.discrepancies[rows]
    contrasts = linearized.contrasts[rows]
    restricted = _impose_restrictions(result, discrepancies, contrasts)
    statistic = len(rows) * compute_wald_test(restricted, discrepancies, contrasts)[0]
    if np.isnan(statistic):
        return LMTest(None, len(rows), None, restricted.covariance.name)
    return LMTest(statistic, len(rows), compute_chi_square_p_value(statistic, len(rows)), restricted.covariance.name)


def _impose_restrictions(result: FitResult, discrepancies: Floats, contrasts: Floats) -> FitResult:
    """Return `result` with the covariance that the restricted residuals give."""
    scores = result.estimate.scores
    solution = scores.solution
    basis, triangular_factor = np.linalg.qr(contrasts.T)
    step = basis @ np.linalg.solve(triangular_factor.T, discrepancies)
    ss_residual = solution.ss_residual + float(step @ step)
    if ss_residual <= MIN_RESIDUAL_SHARE * solution.ss_total and not solution.ss_residual:
        ss_residual = 0.0  # the restricted fit is perfect too, so there is no statistic
    solution = solution._replace(residual=solution.residual + solution.regressors @ step, ss_residual=ss_residual)
    # The statistic is N R², where absorbed effects reduce N. The robust form has no small-sample factor either.
    scores = scores._replace(
        solution=solution, dispersion=ss_residual / (scores.nobs - (scores.effects.rank if scores.effects else 0))
    )
    estimator = Robust("HC0") if isinstance(result.covariance_estimator, Robust) else result.covariance_estimator
    covariance = estimator.compute_covariance(scores)
    # A direction without residual variation in the fit has none to estimate a variance from under the null either.
    return result._replace(
        covariance=covariance._replace(nonestimable_directions=result.covariance.nonestimable_directions)
    )
