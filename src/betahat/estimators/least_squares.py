"""Ordinary, weighted and two-stage least squares: one pass for the moments, and a second if float64 is inaccurate."""

from dataclasses import dataclass
from operator import add

import numpy as np
from numpy.typing import ArrayLike

from betahat.design.encoding import fit_encodings
from betahat.design.sample import Sample
from betahat.design.sample_moments import accumulate_moments
from betahat.errors import validate_choice
from betahat.estimate import Estimate, LeastSquaresEstimate, Predictor
from betahat.kernels.parallel import limit_blas_threads
from betahat.linalg.factorization import InputRounding
from betahat.linalg.moments import Moments, compute_gram_double_double
from betahat.linalg.solution import ColumnRoles, LeastSquaresSolution
from betahat.linalg.solve import solve_double_double, solve_float64
lazy from betahat.design.rounding import detect_input_rounding
lazy from betahat.estimators.least_squares_statistics import compute_least_squares_statistics
lazy from betahat.fixed_effects.absorbed_effects import absorb_fixed_effects
lazy from betahat.linalg.aliases import are_aliases_exact, orthonormalize_without_aliases, sum_squared_residuals

MIN_PRODUCTS_FOR_ALIAS_PASS = 1 << 21
"""Below this many products, a double-double Gram matrix takes about as long as confirming collinear columns."""


@dataclass(frozen=True, slots=True)
class LeastSquares:
    """The `Estimator` behind `ols`: OLS, WLS or 2SLS, as the formula and the weights determine."""

    singletons: str = "drop"
    """Whether to "drop" or "keep" the rows that are alone in a group of a fixed effect."""

    def __post_init__(self) -> None:
        if self.singletons != "drop":
            validate_choice("singletons", self.singletons, ("drop", "keep"))

    def fit_sample(self, sample: Sample) -> Estimate:
        return wrap_least_squares(self.solve_sample(sample))

    def solve_sample(self, sample: Sample) -> LeastSquaresEstimate:
        """Fit the encodings, absorb any fixed effects, accumulate Z′WZ and solve the normal equations."""
        if sample.design.spec.formula.absorbed:
            sample, moments, effects = absorb_fixed_effects(sample, self.singletons == "drop")
        else:
            sample, moments = accumulate_moments(fit_encodings(sample))
            effects = None
        layout = sample.design.layout
        solution = solve_normal_equations(sample, moments, layout.roles)
        return LeastSquaresEstimate(sample, moments, layout.roles, solution, layout.outcome, layout.regressors, effects)


def wrap_least_squares(regression: LeastSquaresEstimate) -> Estimate:
    """Wrap a solved regression in the interface that all estimators share."""
    scores = regression.build_score_model()
    spec = regression.sample.design.spec
    if scores.is_instrumented:
        method = "2SLS"
    elif spec.has_analytic_weights:
        method = "WLS"
    else:
        method = "OLS"
    predictor = Predictor(regression.solution)
    return Estimate(method, scores, predictor, regression.moments, compute_least_squares_statistics, regression)


@np.errstate(all="ignore")
def solve_normal_equations(sample: Sample, moments: Moments, roles: ColumnRoles) -> LeastSquaresSolution:
    """Solve a regression among the columns of `sample`, whose Z′WZ is `moments`.

    If the float64 error bound is too large, this takes another pass over the rows, in double-double.
    """
    row_count = sample.statistics.used_count if sample.statistics else 0
    if (transform := sample.design.transform) is not None:
        # The within transformation shrinks each column, but not the rounding error of its inputs.
        roles = roles._replace(degrees=roles.degrees * np.append(0, transform.shrinkage))
    with limit_blas_threads(len(moments.gram) ** 3):
        if (solution := solve_float64(moments, roles, row_count)) is not None:
            return solution
    rounding = detect_input_rounding(sample)
    is_large = max(row_count, len(moments.gram)) * len(moments.gram) ** 2 >= MIN_PRODUCTS_FOR_ALIAS_PASS
    if is_large and (solution := _solve_with_exact_aliases(sample, moments, roles, rounding, row_count)) is not None:
        return solution
    shift = moments.means if roles.has_intercept else np.zeros(len(moments.shift))
    gram, _ = sample.reduce_blocks(lambda block, _: compute_gram_double_double(block), add, shift, exact=True)
    return solve_double_double(gram, shift, roles, rounding, row_count)


def _solve_with_exact_aliases(
    sample: Sample, moments: Moments, roles: ColumnRoles, rounding: InputRounding, row_count: int
) -> LeastSquaresSolution | None:
    """The float64 solution without the columns that seem collinear, if it is accurate and a pass confirms them."""
    with limit_blas_threads(len(moments.gram) ** 3):
        solution = solve_float64(moments, roles, row_count, orthonormalize_without_aliases)
    if solution is None:
        return None
    moments = moments.with_shift(solution.shift)
    aliases = {column: alias for column, alias in solution.aliases.items() if moments.gram[column, column]}
    if not aliases:
        return None
    combinations = np.column_stack(list(aliases.values()))
    with sample.design.kernels.prevent_blas_contention():
        squares, _ = sample.reduce_blocks(
            lambda block, _: sum_squared_residuals(combinations, block), add, solution.shift, exact=True
        )
    return solution if are_aliases_exact(aliases, squares, moments, rounding) else None


def regress_columns(estimate: LeastSquaresEstimate, outcome: int, regressors: ArrayLike) -> LeastSquaresSolution:
    """Regress column `outcome` of the estimate's Z on the columns `regressors`."""
    columns = np.asarray(regressors, np.intp)
    roles = ColumnRoles(outcome, columns, None, estimate.roles.degrees, 0 in columns)
    return solve_normal_equations(estimate.sample, estimate.moments, roles)
