"""The critical value of a simultaneous (sup-t) confidence band.

References:
    Montiel Olea and Plagborg-Møller (2019), Journal of Applied Econometrics 34, 1-17.
"""

import numpy as np

from betahat.covariance.base import EIGENVALUE_TOLERANCE, compute_t_interval
from betahat.kernels.arrays import Floats
from betahat.kernels.parallel import use_single_blas_thread

DRAWS_PER_BATCH = 5_000
BATCH_COUNT = 10
"""With 50,000 draws, the coverage of a 95% band has a simulation error of 0.1 percentage points."""


def compute_sup_t_critical_value(vcov: Floats, df: float, level: float, seed: int) -> float:
    """Simulate the `level` quantile of the largest |t|, for estimates that are multivariate t with covariance `vcov`.

    Estimates without a positive variance are ignored. The result is at least the pointwise critical value.
    """
    _, (pointwise,) = compute_t_interval(np.zeros(1), np.ones(1), df, level)
    indices = np.flatnonzero(vcov.diagonal() > 0)
    if len(indices) < 2:
        return float(pointwise)
    std_errors = np.sqrt(vcov.diagonal()[indices])
    generator = np.random.default_rng(seed)
    with use_single_blas_thread():
        root = compute_correlation_root(vcov[np.ix_(indices, indices)] / std_errors / std_errors[:, None])
        batches = (root.T @ generator.standard_normal((len(root), DRAWS_PER_BATCH)) for _ in range(BATCH_COUNT))
        maxima = np.concatenate([np.abs(batch).max(0) for batch in batches])
    maxima /= np.sqrt(generator.chisquare(df, len(maxima)) / df)
    return float(max(np.quantile(maxima, level), pointwise))


def compute_correlation_root(correlation: Floats) -> Floats:
    """Return a square root with unit columns. The symmetric root is continuous, so rounding cannot change the draws."""
    eigenvalues, eigenvectors = np.linalg.eigh(correlation)
    root = (eigenvectors * np.sqrt(np.where(eigenvalues > EIGENVALUE_TOLERANCE, eigenvalues, 0.0))) @ eigenvectors.T
    return np.asarray(root / np.linalg.norm(root, axis=0))
