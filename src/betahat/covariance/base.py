"""The interface of covariance estimators, and the t inference that they share."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from betahat import limits
from betahat.design.spec import ModelSpec
from betahat.distributions import compute_t_critical_values, compute_t_p_values
from betahat.estimate import ScoreModel
from betahat.kernels.arrays import Bools, Floats

EIGENVALUE_TOLERANCE = 1e-10
"""An eigenvalue below this fraction of the largest is zero up to rounding error."""
ESTIMABILITY_TOLERANCE = 1e-8
"""A contrast is inestimable if more than this fraction of its squared length lies in `nonestimable_directions`.

It exceeds the tolerances that find those directions, so an extreme outlier in one regressor does not null the others.
"""


def is_inestimable(contrasts: Floats, directions: Floats) -> Bools:
    """Return whether each row of `contrasts` has a component along the columns of `directions`."""
    result: Bools = np.square(contrasts @ directions).sum(-1) > ESTIMABILITY_TOLERANCE * np.vecdot(contrasts, contrasts)
    return result


def check_table_size(element_count: int, name: str, dimensions: str, remedy: str = "") -> None:
    """Raise BetahatError if the covariance `name` needs an array of more than `COVARIANCE_ELEMENTS` elements.

    The message describes the array by `dimensions`, such as "rows × columns", and ends with `remedy`.
    """
    remedy = remedy or "Absorb factors that have many levels: y ~ x | firm."
    limits.check_element_count(
        element_count, limits.COVARIANCE_ELEMENTS, f"{name} needs a table of {dimensions}", remedy
    )


def compute_t_inference(
    values: Floats, standard_errors: Floats, statistics: Floats, df: Any, level: float
) -> tuple[Floats, ...]:
    """Return two-sided p-values and the lower and upper confidence limits under Student's t."""
    return compute_t_p_values(statistics, df), *compute_t_interval(values, standard_errors, df, level)


def compute_t_interval(values: Floats, standard_errors: Floats, df: Any, level: float) -> tuple[Floats, Floats]:
    """Return the lower and upper confidence limits. `df` is a scalar, or an array that broadcasts against `values`."""
    margins = standard_errors * compute_t_critical_values(level, df)
    return values - margins, values + margins


class ReferenceDistribution(Protocol):
    """A distribution for t statistics other than one Student's t: Satterthwaite's, or a bootstrap's."""

    def compute_inference(
        self, contrasts: Floats, values: Floats, standard_errors: Floats, level: float
    ) -> tuple[Floats, ...]:
        """Return p-values against zero and confidence limits for `values`, whose Jacobian by θ is `contrasts`."""


class CovarianceEstimate(NamedTuple):
    """What a `CovarianceEstimator` returns. Only `matrix`, `df` and `name` are required."""

    matrix: Floats
    """The covariance of the solution's θ."""
    df: float
    """The degrees of freedom of t, and of the denominator of F."""
    name: str
    """Shown in summaries and tables."""
    notes: tuple[str, ...] = ()
    nonestimable_directions: Floats | None = None
    """A matrix whose columns span the directions of θ whose variance is not estimable."""
    clusters: Mapping[str, int] = {}
    reference: ReferenceDistribution | None = None
    correction: float = 1.0
    """The small-sample factor that `matrix` includes."""
    indefinite: Floats | None = None
    """The matrix before `repair_indefinite`, or None if it needed no repair."""
    nonestimable_notes: tuple[str, ...] = ()
    """Those of the `notes` that describe the `nonestimable_directions`."""

    @property
    def unrepaired(self) -> Floats:
        """The matrix before any repair. Unlike the repaired one, it is a quadratic form in the residuals."""
        return self.matrix if self.indefinite is None else self.indefinite

    def repair_indefinite(self) -> CovarianceEstimate:
        """Set negative eigenvalues to 0. They are those of θ, so the result is invariant to units and origins."""
        if not np.isfinite(self.matrix).all():
            return self
        eigenvalues, eigenvectors = np.linalg.eigh(self.matrix)
        if eigenvalues.min(initial=0) >= -EIGENVALUE_TOLERANCE * eigenvalues.max(initial=0):
            return self
        note = (
            "The covariance matrix was not positive semi-definite. It is repaired: negative eigenvalues are set to 0."
        )
        matrix = (eigenvectors * eigenvalues.clip(0)) @ eigenvectors.T
        if eigenvalues.max() <= 0:
            matrix = matrix * np.nan
            note = "Every estimated variance is negative, so there are no standard errors."
        return self._replace(matrix=matrix, indefinite=self.matrix, notes=(*self.notes, note))


class CovarianceEstimator:
    """The base class of covariances. Subclass it, override `compute_covariance`, and pass an instance as `vcov=`."""

    def compute_covariance(self, model: ScoreModel) -> CovarianceEstimate:
        """Return the covariance of θ, the coefficients in coordinates in which the bread is the identity.

        With `scores = model.compute_score_matrix()`, HC0 is `scores.T @ scores`. `model.nobs`, `model.rank` and
        `model.df_residual` give the counts for a small-sample correction.
        """
        raise NotImplementedError(f"{type(self).__name__} must override compute_covariance.")

    def add_required_columns(self, spec: ModelSpec) -> ModelSpec:
        """Return `spec` with the keys and values that every row must have for this covariance."""
        return spec

    def get_in_memory_reason(self, spec: ModelSpec) -> str | None:
        """Return the name to show in the error for streamed data, or None if this covariance can stream."""
        return None

    def get_least_squares_reason(self) -> str | None:
        """Return the name to show in the error for other estimators, or None if this covariance suits them all."""
        return None
