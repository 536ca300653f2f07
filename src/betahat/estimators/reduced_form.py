"""The reduced form of a 2SLS fit, in low-dimensional coordinates that LIML, GMM and all instrument tests share.

One regression of the outcome on the controls, the excluded instruments and the endogenous regressors orthonormalises
those columns, in that order. With the controls partialled out, any variable of the model is then a short vector of
coordinates: one for each excluded instrument, one for each first-stage residual, and one for the final residual.
"""

from math import nan, sqrt
from typing import NamedTuple

import numpy as np

from betahat.covariance.base import CovarianceEstimate, CovarianceEstimator
from betahat.estimate import LeastSquaresEstimate
from betahat.estimators.least_squares import LeastSquares, regress_columns, wrap_least_squares
from betahat.estimators.pipeline import FitResult, compute_covariance
from betahat.kernels.arrays import Floats
from betahat.linalg.solution import LeastSquaresSolution


class ReducedForm(NamedTuple):
    """Counts and names exclude the columns that were dropped as collinear."""

    two_stage: LeastSquaresEstimate
    covariance_estimator: CovarianceEstimator
    """The estimator for the auxiliary regressions."""
    solution: LeastSquaresSolution
    """The regression that defines the coordinates."""
    control_count: int
    instrument_count: int
    """The number of excluded instruments."""
    endogenous_names: list[str]
    endogenous_columns: list[int]
    """Their indices in Z."""
    endogenous: Floats
    """The coordinates of the endogenous regressors, one in each column."""
    outcome: Floats
    """The coordinates of the outcome."""
    endogenous_coefficients: Floats

    @property
    def residual(self) -> Floats:
        """The coordinates of the 2SLS residual."""
        return self.outcome - self.endogenous @ self.endogenous_coefficients

    @property
    def first_stage_coefficients(self) -> Floats:
        """The coefficients on the orthonormalised instruments, of shape (instruments, endogenous regressors)."""
        return self.endogenous[: self.instrument_count]

    @property
    def instrument_axes(self) -> Floats:
        """The unit vectors of the instruments' coordinates, one in each column."""
        return np.eye(len(self.outcome), self.instrument_count)

    @property
    def first_stage_residual_axes(self) -> Floats:
        """The unit vectors of the first-stage residuals' coordinates, one in each column."""
        return np.eye(len(self.outcome))[:, self.instrument_count : -1]

    @property
    def instrument_contrasts(self) -> Floats:
        """The contrasts that select the instruments' coefficients from the θ of `regress_on_instruments`."""
        return np.eye(self.instrument_count, self.control_count + self.instrument_count, self.control_count)

    @property
    def df_residual(self) -> int:
        """The residual degrees of freedom of a first stage."""
        return self.two_stage.nobs - self.two_stage.rank + len(self.endogenous_names) - self.instrument_count

    def split_sum_of_squares(self, variable: Floats) -> tuple[float, float]:
        """Return the explained and the residual sum of squares in the regression of `variable` on the instruments."""
        explained, unexplained = np.split(variable, [self.instrument_count])
        return float(explained @ explained), float(unexplained @ unexplained)

    @np.errstate(divide="ignore")
    def compute_variance_ratios(self) -> Floats:
        """Return the stationary values of the ratio of `split_sum_of_squares` over all y − Xb, in ascending order."""
        basis = np.linalg.qr(np.column_stack([self.endogenous, self.residual])).Q
        # These are the squared cosines and sines of the principal angles. Neither is computed as 1 minus the other.
        explained, unexplained = (
            np.linalg.eigvalsh(part.T @ part).clip(0) for part in np.split(basis, [self.instrument_count])
        )
        ratios: Floats = explained / unexplained[::-1]
        return ratios

    def regress_on_instruments(self, variable: Floats) -> FitResult:
        return self.regress_on_axes(variable, self.instrument_axes)

    def regress_on_axes(self, variable: Floats, axes: Floats, residual: Floats | None = None) -> FitResult:
        """Regress a variable on the controls and on `axes`, with the `covariance_estimator`.

        Args:
            variable: The coordinates of the dependent variable.
            axes: Orthonormal columns of coordinates, with 0 in the last row.
            residual: The coordinates of the residual for the covariance. Default: that of this regression.

        Returns:
            A result in which only θ and its covariance are valid. The controls' elements of θ are 0.
        """
        solution = self.solution
        control_count = self.control_count
        axis_coefficients = axes.T @ variable
        if residual is None:
            residual = variable - axes @ axis_coefficients
        parameter_count = control_count + len(axis_coefficients)
        change_of_basis = np.eye(len(solution.theta), parameter_count)
        change_of_basis[control_count:, control_count:] = axes[:-1]
        basis = solution.basis @ change_of_basis
        residual_multiplier = residual[-1] / sqrt(solution.ss_residual or 1)
        auxiliary_solution = solution._replace(
            to_coefficients=solution.to_coefficients @ change_of_basis,
            theta=np.append(np.zeros(control_count), axis_coefficients),
            regressors=basis,
            basis=basis,
            residual=solution.basis[:, control_count:] @ residual[:-1] + solution.residual * residual_multiplier,
            kept=solution.kept[:parameter_count],
            ss_residual=float(residual @ residual),
        )
        two_stage = self.two_stage
        regression = two_stage._replace(solution=auxiliary_solution, roles=two_stage.roles._replace(instruments=None))
        estimate = wrap_least_squares(regression)
        covariance = compute_covariance(self.covariance_estimator, estimate)
        return FitResult(estimate, LeastSquares(), covariance, self.covariance_estimator, level=nan)

    def drop_control_block(self, covariance: CovarianceEstimate) -> Floats:
        """Return the covariance of θ without the controls, before any repair of negative eigenvalues."""
        return covariance.unrepaired[self.control_count :, self.control_count :]


def build_reduced_form(two_stage: LeastSquaresEstimate, covariance_estimator: CovarianceEstimator) -> ReducedForm:
    layout = two_stage.sample.design.layout
    endogenous = [regressor for regressor in layout.endogenous if regressor.column in two_stage.solution.kept]
    endogenous_columns = [regressor.column for regressor in endogenous]
    instrument_columns = [instrument.column for instrument in layout.instruments]
    regressor_columns = np.r_[two_stage.roles.instruments, endogenous_columns]
    solution = regress_columns(two_stage, two_stage.outcome.column, regressor_columns)

    control_count = int(np.isin(solution.kept, instrument_columns + endogenous_columns, invert=True).sum())
    noncontrol_columns = solution.kept[control_count:]
    coordinates = np.zeros((len(noncontrol_columns) + 1, len(solution.coefficients)))
    coordinates[:-1, noncontrol_columns] = np.linalg.inv(solution.to_coefficients[noncontrol_columns, control_count:])
    # An endogenous regressor is dropped here if its first-stage residual is collinear with the earlier ones.
    for column in set(endogenous_columns) - set(noncontrol_columns.tolist()):
        coordinates[:, column] = -coordinates @ solution.aliases[column]
    return ReducedForm(
        two_stage=two_stage,
        covariance_estimator=covariance_estimator,
        solution=solution,
        control_count=control_count,
        instrument_count=int(np.isin(noncontrol_columns, instrument_columns).sum()),
        endogenous_names=[regressor.name for regressor in endogenous],
        endogenous_columns=endogenous_columns,
        endogenous=coordinates[:, endogenous_columns],
        outcome=np.append(solution.theta[control_count:], sqrt(solution.ss_residual)),
        endogenous_coefficients=two_stage.solution.coefficients[endogenous_columns],
    )
