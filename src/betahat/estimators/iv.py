"""LIML and two-step GMM. Each is a correction to 2SLS, computed in the coordinates of its reduced form.

In the coordinates θ of 2SLS, let R be the regressors, û the residuals, P the projection on all instruments and
M = I − P. Then B = PR is orthonormal, and B′û = 0.

References:
    Hansen (1982), Econometrica 50, 1029-1054.
    Fuller (1977), Econometrica 45, 939-953.
    Davidson and MacKinnon (2004), Econometric Theory and Methods, sections 9.2 and 12.5.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from math import inf, nan
from numbers import Real
from typing import ClassVar, NamedTuple

import numpy as np

from betahat.covariance.base import EIGENVALUE_TOLERANCE, CovarianceEstimator
from betahat.covariance.classical import Classical
from betahat.design.sample import Sample
from betahat.errors import BetahatError, format_count
from betahat.estimate import Estimate, LeastSquaresEstimate, Predictor
from betahat.estimators.least_squares import LeastSquares
from betahat.estimators.least_squares_statistics import compute_two_step_statistics
from betahat.estimators.reduced_form import ReducedForm, build_reduced_form
from betahat.kernels.arrays import Floats
from betahat.kernels.double_double import DoubleDouble, Matrix, round_to_float64
from betahat.kernels.parallel import limit_blas_threads
from betahat.linalg.solution import LeastSquaresSolution


class _SecondStep(NamedTuple):
    solution: LeastSquaresSolution
    to_two_stage: Floats | None = None
    """The matrix that maps the θ of `solution` to that of 2SLS. None if `solution` is that of 2SLS."""


@dataclass(frozen=True)
class LIML:
    """The `Estimator` behind `liml`: the k-class estimator whose κ is the least variance ratio."""

    fuller: float = 0.0
    """Fuller's constant, which reduces κ by `fuller` / (N − instruments)."""
    singletons: str = "drop"

    def __post_init__(self) -> None:
        if not isinstance(self.fuller, Real) or not 0 <= self.fuller < inf:
            raise BetahatError(f"fuller must be a non-negative number, such as 1, not {self.fuller!r}.")

    def fit_sample(self, sample: Sample) -> Estimate:
        method = f"Fuller({self.fuller:g})" if self.fuller else "LIML"
        two_stage = _solve_two_stage(sample, self.singletons, "liml")
        if not two_stage.solution.ss_residual:  # every κ gives the same perfect fit
            return _build_estimate(method, two_stage, _SecondStep(two_stage.solution), {"kappa": nan})
        with limit_blas_threads(len(two_stage.moments.gram) ** 3):
            reduced_form = build_reduced_form(two_stage, Classical())
            excess = self._compute_kappa_excess(reduced_form)
            return _build_estimate(method, two_stage, _solve_k_class(reduced_form, excess), {"kappa": 1 + excess})

    def _compute_kappa_excess(self, reduced_form: ReducedForm) -> float:
        """Return κ − 1."""
        is_overidentified = reduced_form.instrument_count > len(reduced_form.endogenous_names)
        ratio = float(reduced_form.compute_variance_ratios()[0]) if is_overidentified else 0.0
        if reduced_form.df_residual < 1 or not ratio < 1 / EIGENVALUE_TOLERANCE:
            raise BetahatError(
                "LIML is undefined: the instruments fit the outcome and the endogenous regressors perfectly. "
                "Use fewer instruments."
            )
        return ratio - float(self.fuller) / reduced_form.df_residual


@dataclass(frozen=True)
class GMM:
    """The `Estimator` behind `gmm`: the weight matrix is the inverse covariance of the 2SLS moment conditions."""

    covariance_estimator: CovarianceEstimator
    """The estimator of that covariance."""
    singletons: str = "drop"
    default_vcov: ClassVar[str] = "HC1"

    def fit_sample(self, sample: Sample) -> Estimate:
        if name := self.covariance_estimator.get_least_squares_reason():
            raise BetahatError(f"{name} requires least squares, so it does not apply to a GMM fit.")
        two_stage = _solve_two_stage(sample, self.singletons, "gmm")
        with limit_blas_threads(len(two_stage.moments.gram) ** 3):
            reduced_form = build_reduced_form(two_stage, self.covariance_estimator)
            reason = _explain_equality_with_two_stage(reduced_form)
            second_step = _SecondStep(two_stage.solution) if reason else _solve_efficient_gmm(reduced_form)
        notes = (f"{reason}, so GMM equals 2SLS.",) if reason else ()
        return _build_estimate("GMM", two_stage, second_step, {})._replace(notes=notes, default_vcov=self.default_vcov)


def _explain_equality_with_two_stage(reduced_form: ReducedForm) -> str | None:
    if reduced_form.instrument_count == len(reduced_form.endogenous_names):
        return "The model is exactly identified"
    if isinstance(reduced_form.covariance_estimator, Classical):
        return "The weight matrix is classical"
    return None if reduced_form.two_stage.solution.ss_residual else "The first step has no residuals"


def _solve_two_stage(sample: Sample, singletons: str, function_name: str) -> LeastSquaresEstimate:
    if not sample.design.spec.formula.instruments:
        raise BetahatError(
            f"{function_name} needs instruments. Specify them after | in the formula: y ~ x | price ~ cost."
        )
    return LeastSquares(singletons).solve_sample(sample)


def _solve_k_class(reduced_form: ReducedForm, excess: float) -> _SecondStep:
    """Solve R′(I − κM)(û − R step) = 0 for κ = 1 + `excess`. 2SLS is the case κ = 1, and OLS the case κ = 0.

    As in Stata, the bread is R′(I − κM)R, and the scores use the first-stage fitted values B.
    """
    start = reduced_form.two_stage.solution
    instrument_count = reduced_form.instrument_count
    first_stage_residuals = _compute_regressor_coordinates(reduced_form)[instrument_count:]
    jacobian = np.eye(len(start.theta)) - excess * (first_stage_residuals.T @ first_stage_residuals)
    try:
        to_start = np.linalg.inv(np.linalg.cholesky(jacobian, upper=True))
    except np.linalg.LinAlgError:
        raise BetahatError(
            "The LIML estimate is infinite, because the instruments are too weak. Pass fuller=1."
        ) from None
    gradient = -excess * (reduced_form.residual[instrument_count:] @ first_stage_residuals)
    return _update_solution(reduced_form, to_start @ (gradient @ to_start), to_start, start.basis @ to_start)


def _solve_efficient_gmm(reduced_form: ReducedForm) -> _SecondStep:
    """Solve H′(û − R step) = 0 for the efficient instruments H = B − CA.

    C is an orthonormal basis of the instruments that are orthogonal to B, and A holds the coefficients of the moment
    conditions B′u on C′u. Only the covariance of C′u is inverted, so that of the controls' conditions may be singular.
    """
    start = reduced_form.two_stage.solution
    parameter_count = len(start.theta)
    control_count = reduced_form.control_count
    instrument_count = reduced_form.instrument_count
    fitted_axes = _compute_regressor_coordinates(reduced_form)[:instrument_count, control_count:]
    overidentifying_axes = np.linalg.qr(fitted_axes, "complete").Q[:, fitted_axes.shape[1] :]
    axes = reduced_form.instrument_axes @ np.hstack([fitted_axes, overidentifying_axes])
    regression = reduced_form.regress_on_axes(reduced_form.residual, axes, reduced_form.residual)
    conditions = regression.estimate.solution
    cross_covariance, covariance = np.hsplit(regression.covariance.matrix[parameter_count:], [parameter_count])
    is_testable = regression.covariance.df >= instrument_count and np.isfinite(covariance).all()
    if not (is_testable and np.linalg.eigvalsh(covariance)[0] > EIGENVALUE_TOLERANCE * covariance.trace()):
        raise BetahatError(
            f"GMM has no weight matrix: the covariance of {format_count(instrument_count, 'instrument')} is singular "
            f"when it is {regression.covariance.name}. Use fewer instruments, another covariance, or 2SLS with ols."
        )
    loadings = np.linalg.solve(covariance, cross_covariance)
    overidentifying_basis = _convert_combinations(conditions.basis[:, parameter_count:], conditions, start)
    instruments = start.basis - overidentifying_basis @ loadings
    # H′H = I + A′A and H′R = I. In the new coordinates, both are the identity.
    factor = np.linalg.cholesky(np.eye(parameter_count) + loadings.T @ loadings)
    step = -conditions.theta[parameter_count:] @ loadings
    return _update_solution(reduced_form, step, factor, instruments @ np.linalg.inv(factor).T)


def _compute_regressor_coordinates(reduced_form: ReducedForm) -> Floats:
    """Return the reduced-form coordinates of R, with a column for each element of θ. Those of the controls are 0."""
    to_coefficients = reduced_form.two_stage.solution.to_coefficients
    return reduced_form.endogenous @ to_coefficients[reduced_form.endogenous_columns]


def _convert_combinations(matrix: Matrix, source: LeastSquaresSolution, target: LeastSquaresSolution) -> Matrix:
    """Convert combinations of the columns of Z from the shift and the precision of `source` to those of `target`."""
    change_of_shift = np.eye(matrix.shape[0])
    change_of_shift[0, 1 : 1 + len(source.shift)] = target.shift - source.shift
    converted = change_of_shift @ matrix
    return DoubleDouble.from_value(converted) if target.is_double_double else round_to_float64(converted)


def _update_solution(reduced_form: ReducedForm, step: Floats, to_start: Floats, basis: Matrix) -> _SecondStep:
    """Apply `add_step` to the 2SLS solution, and replace its `basis` and its sums of squares."""
    start = reduced_form.two_stage.solution
    residual = reduced_form.residual - _compute_regressor_coordinates(reduced_form) @ step
    control_step = step[: reduced_form.control_count]
    ss_residual = float(residual @ residual + control_step @ control_step)
    solution = start.add_step(step, to_start)
    solution = solution._replace(basis=basis, ss_residual=ss_residual, ss_explained=start.ss_total - ss_residual)
    return _SecondStep(solution, to_start)


def _build_estimate(
    method: str,
    two_stage: LeastSquaresEstimate,
    second_step: _SecondStep,
    statistics: Mapping[str, float],
) -> Estimate:
    return Estimate(
        method,
        two_stage._replace(solution=second_step.solution).build_score_model(),
        Predictor(second_step.solution),
        two_stage.moments,
        partial(compute_two_step_statistics, statistics),
        first_step=two_stage,
        to_first_step=second_step.to_two_stage,
    )
