"""Kernel-weighted least squares on one side of the cutoff, and the variance of a linear function of its outcome.

The regressors are the powers of u = (running variable − cutoff) / bandwidth, so no result depends on its units.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from betahat.covariance.corrections import (
    adjust_for_leverage,
    apply_cluster_correction,
    compute_hc_correction,
    compute_parameter_correction,
    has_unit_leverage,
    requires_leverage,
)
from betahat.errors import BetahatError
from betahat.estimators.causal.discontinuity.sides import Side
from betahat.kernels.arrays import Bools, Floats
from betahat.kernels.parallel import split_range
from betahat.linalg.factorization import invert_cholesky_factor

CHUNK_ROWS = 1 << 15
COLLINEARITY_TOLERANCE = 1e-11
"""A covariate is collinear if the earlier columns leave less than this fraction of its sum of squares."""
PERFECT_FIT_TOLERANCE = 1e-12
"""Residuals whose norm is below this fraction of the outcome's are rounding error."""


class WeightKernel(NamedTuple):
    compute_weights: Callable[[Floats], Floats]
    """Maps |u| ≤ 1 to weights, up to a constant factor."""
    includes_boundary: bool
    """Whether |u| = 1 has a positive weight."""
    pilot_constant: float
    """The constant of the normal reference rule for a density's bandwidth."""


WEIGHT_KERNELS = {
    "triangular": WeightKernel(lambda u: 1 - u, False, 2.576),
    "epanechnikov": WeightKernel(lambda u: 1 - u * u, False, 2.34),
    "uniform": WeightKernel(np.ones_like, True, 1.843),
}


class InsufficientDataError(BetahatError):
    """The rows within a bandwidth do not identify an estimate."""


class LocalFit(NamedTuple):
    """The regression of every column of `side` on a polynomial in u."""

    side: Side
    bandwidth: float
    weights: Floats
    """The kernel times the user's weights, for the rows within the bandwidth."""
    inverse_gram: Floats
    """Shape (degree + 1, degree + 1)."""
    coefficients: Floats
    """Shape (degree + 1, columns)."""
    coordinates: Floats
    """The same fit in an orthonormal basis of the polynomials."""
    bias_constants: Floats
    """The bias of each coefficient, per unit of the omitted coefficient of u^(degree + 1)."""

    @property
    def degree(self) -> int:
        return len(self.inverse_gram) - 1

    @property
    def row_count(self) -> int:
        return len(self.weights)

    def evaluate_polynomial(self, coefficients: Floats, distances: Floats) -> Floats:
        """Evaluate the polynomial in u that has `coefficients`, by Horner's rule."""
        values = np.full(len(distances), coefficients[-1])
        for start, stop in split_range(len(distances), CHUNK_ROWS):
            u = distances[start:stop] * (self.side.sign / self.bandwidth)
            chunk = values[start:stop]
            for coefficient in coefficients[-2::-1]:
                chunk *= u
                chunk += coefficient
        return values

    def compute_equivalent_weights(self, power: int) -> Floats:
        """Return the weights a for which the coefficient of u^`power` is Σ aᵢyᵢ, over the rows within the bandwidth."""
        return self.weights * self.evaluate_polynomial(self.inverse_gram[power], self.side.distances[: self.row_count])

    def compute_column_gram(self) -> Floats:
        """Return the weighted cross-products of the columns."""
        columns = list(self.side.columns[:, : self.row_count])
        return self.side.kernels.compute_gram(columns, np.zeros(len(columns)), np.sqrt(self.weights), None)[1:, 1:]

    def compute_leverages(self) -> Floats:
        flipped = self.inverse_gram[::-1]
        coefficients = np.array([flipped.trace(offset) for offset in range(-self.degree, self.degree + 1)])
        return self.weights * self.evaluate_polynomial(coefficients, self.side.distances[: self.row_count])


def fit_local_polynomial(side: Side, kernel: WeightKernel, bandwidth: float, degree: int) -> LocalFit:
    """Raise InsufficientDataError if the rows within `bandwidth` do not identify a polynomial of `degree`."""
    row_count = side.distances.searchsorted(bandwidth, "right" if kernel.includes_boundary else "left")
    distances = side.distances[:row_count]
    scaled_distances = distances / bandwidth
    weights = kernel.compute_weights(scaled_distances)
    if side.weights is not None:
        weights *= side.weights[:row_count]
    size = degree + 1
    power_sums, cross_products = side.kernels.sum_weighted_powers(scaled_distances, weights, side.columns, size)
    powers = np.arange(2 * size)
    signs = float(side.sign) ** powers
    gram = (power_sums * signs)[powers[:size, None] + powers[: size + 1]]  # the last column is for the omitted power
    try:
        if find_distinct_distance(distances, size) is None:
            raise np.linalg.LinAlgError
        inverse_factor = invert_cholesky_factor(gram[:, :size])
    except np.linalg.LinAlgError:
        raise InsufficientDataError(
            f"Within {bandwidth:.4g} {side.label} the cutoff, the running variable has too few distinct values for a "
            f"polynomial of degree {degree}."
        ) from None
    coordinates = inverse_factor.T @ (cross_products * signs[:size, None])
    return LocalFit(
        side,
        bandwidth,
        weights,
        inverse_gram=inverse_factor @ inverse_factor.T,
        coefficients=inverse_factor @ coordinates,
        coordinates=coordinates,
        bias_constants=inverse_factor @ (inverse_factor.T @ gram[:, size]),
    )


def find_distinct_distance(distances: Floats, rank: int) -> float | None:
    """Return the `rank`th smallest distinct value of the sorted `distances`, or None if there are fewer."""
    index = 0
    for _ in range(rank - 1):
        if index < len(distances):
            index = int(distances.searchsorted(distances[index], "right"))
    return distances.item(index) if index < len(distances) else None


def partial_out_covariates(fits: Sequence[LocalFit], outcome_count: int) -> tuple[Floats, Bools]:
    """Regress the first `outcome_count` columns on the others, with one slope for each covariate in all `fits`.

    Returns:
        The combination of the columns that is each outcome net of the covariates, of shape (outcome_count, columns);
        and the mask of the covariates that were dropped as collinear.
    """
    if len(fits[0].side.columns) == outcome_count:
        return np.eye(outcome_count), np.zeros(0, np.bool_)
    gram = np.sum([fit.compute_column_gram() for fit in fits], axis=0)
    min_pivots = COLLINEARITY_TOLERANCE * gram.diagonal()
    gram -= np.sum([fit.coordinates.T @ fit.coordinates for fit in fits], axis=0)
    combinations = np.eye(len(gram))
    is_collinear = np.zeros(len(gram), np.bool_)
    for column in range(outcome_count, len(gram)):
        is_collinear[column] = gram[column, column] <= min_pivots[column]
        if not is_collinear[column]:
            slopes = gram[:, column, None] / gram[column, column]
            combinations -= slopes * combinations[column]
            gram -= slopes * gram[column]
    return combinations[:outcome_count], is_collinear[outcome_count:]


def linearize_ratio(combinations: Floats, values: Floats) -> Floats:
    """Return the gradient by `values` of the outcome's combination, divided by the treatment's if there is one."""
    if len(combinations) == 1:
        return np.asarray(combinations[0])
    numerator, denominator = combinations @ values
    return np.asarray((combinations[0] - numerator / denominator * combinations[1]) / denominator)


def compute_residuals(fit: LocalFit, combination: Floats, row_count: int, variance_kind: str) -> Floats:
    """Return the residuals of a `combination` of the columns in the first `row_count` rows, even past the bandwidth.

    `variance_kind` is "NN" for nearest neighbours, "HC0" to "HC3", or "CR1".
    """
    distances = fit.side.distances[:row_count]
    values = _combine_columns(fit.side.columns[:, :row_count], combination)
    if variance_kind == "NN":
        return fit.side.kernels.compute_neighbor_residuals(distances, values)
    rounding_error = PERFECT_FIT_TOLERANCE * np.linalg.norm(values)
    values -= fit.evaluate_polynomial(fit.coefficients @ combination, distances)
    if fit.row_count <= fit.degree + 1:  # an interpolating polynomial leaves no information on the variance
        return values * np.nan
    if np.linalg.norm(values) <= rounding_error:
        return np.zeros(row_count)
    if requires_leverage(variance_kind):
        leverages = fit.compute_leverages()
        leverages[has_unit_leverage(leverages)] = np.nan
        values[: fit.row_count] = adjust_for_leverage(variance_kind, values[: fit.row_count], leverages)
    return values


def _combine_columns(columns: Floats, combination: Floats) -> Floats:
    """BLAS is slow for one column, the usual case."""
    return np.asarray(combination[0] * columns[0] if len(columns) == 1 else combination @ columns)


def compute_variance(fit: LocalFit, equivalent_weights: Floats, residuals: Floats, variance_kind: str) -> float:
    """Return the variance of Σ aᵢyᵢ, where a is `equivalent_weights`. N in the corrections is `len(residuals)`."""
    scores = equivalent_weights * residuals[: len(equivalent_weights)]
    nobs = len(residuals)
    df_residual = nobs - fit.degree - 1
    if (clusters := fit.side.clusters) is None:
        return float(
            scores @ scores * (compute_hc_correction("HC1", nobs, df_residual) if variance_kind == "HC1" else 1)
        )
    sums = np.bincount(clusters[: len(scores)], scores)
    correction = compute_parameter_correction(nobs, df_residual)
    return float(sums @ sums * apply_cluster_correction(correction, count_clusters(fit.side, nobs)))


def count_clusters(side: Side, row_count: int) -> int:
    """Count the clusters among the first `row_count` rows; 0 if the errors are not clustered."""
    return 0 if side.clusters is None else int(np.count_nonzero(np.bincount(side.clusters[:row_count])))
