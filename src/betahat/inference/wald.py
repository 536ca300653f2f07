"""The Wald statistic F = v′V⁻¹v / q of q restrictions with the estimates v and the covariance V.

The restrictions must be orthonormal in θ, which makes the test for a singular V independent of units and collinearity.
"""

import numpy as np

from betahat.kernels.arrays import Floats, Ints
lazy from betahat.linalg.batched.factorization import eliminate_positive_definite

SINGULARITY_TOLERANCE = 1e-12
"""V is singular if its variance in some direction is below this fraction of its scale."""


def compute_wald_statistic(
    values: Floats, covariance: Floats, restriction_count: int | Ints, min_variance: float | Floats = 0.0
) -> Floats:
    """Return F for one fit or for each regression of a batch; NaN where `covariance` is singular or null.

    Args:
        values: Shape (size,) or (size, regressions).
        covariance: Shape (size, size) or (size, size, regressions).
        restriction_count: q. A batch pads its restrictions to a common size with values of 0 and a positive variance.
        min_variance: A variance that does not exceed this is zero within rounding error.
    """
    compute_form = _compute_form_by_eigenvalues if values.ndim == 1 else _compute_form_by_elimination
    return compute_form(values, covariance, min_variance) / restriction_count


def _compute_form_by_eigenvalues(values: Floats, covariance: Floats, min_variance: float | Floats) -> Floats:
    """Return v′V⁻¹v for one matrix, for which a single LAPACK call is fastest."""
    variances, eigenvectors = np.linalg.eigh(covariance)
    if variances[0] <= max(SINGULARITY_TOLERANCE * variances[-1], min_variance):
        return np.array(np.nan)
    return np.asarray((np.square(eigenvectors.T @ values) / variances).sum())


def _compute_form_by_elimination(values: Floats, covariance: Floats, min_variance: float | Floats) -> Floats:
    """Return v′V⁻¹v for many matrices, as the negated Schur complement of V in [[V, v], [v′, 0]]."""
    size, regression_count = values.shape
    bordered = np.zeros((size + 1, size + 1, regression_count))
    bordered[:size, :size] = covariance
    bordered[size, :size] = values
    bordered[:size, size] = values
    min_pivot = np.maximum(SINGULARITY_TOLERANCE * np.einsum("iib->b", covariance), min_variance)
    is_definite = eliminate_positive_definite(bordered, size, min_pivot)
    return np.where(is_definite, -bordered[size, size], np.nan)
