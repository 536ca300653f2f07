"""The p-value of the Durbin-Watson test (Durbin and Watson, 1950 and 1951).

The statistic is d = û′Aû / û′û, where A = D′D and D takes the differences of adjacent rows. H0 is independent normal
errors, against positive autocorrelation. Given X, P(d ≤ c) = P(Σ (λᵢ − c) zᵢ² ≤ 0), where the zᵢ are independent
standard normal and the λᵢ are the eigenvalues of A on the residual space.
"""

from math import nan, pi, sqrt

import numpy as np
from scipy.special import ndtr

from betahat.diagnostics.residual_statistics import shift_by_periods
from betahat.estimate import LeastSquaresEstimate, get_score_basis
from betahat.formula.exogeneity import has_lagged_outcome
from betahat.inference.row_values import compute_row_values, mask_used_rows, whiten_values
from betahat.kernels.arrays import Floats, Ints

MIN_ASYMPTOTIC_ROWS = 100
"""The normal approximation applies from this number of observations."""
MAX_DESIGN_ELEMENTS = 1 << 25
"""The largest design matrix that is materialised for the p-value."""
QUADRATURE_STEP = 0.08
"""The step in log(u) of Imhof's integral."""


def explain_missing_p_value(estimate: LeastSquaresEstimate) -> str | None:
    """Return the reason why `compute_p_value` does not apply, or None if it does."""
    if estimate.is_instrumented:
        return "no p-value with instruments"
    if has_lagged_outcome(estimate.spec.formula):
        return "a lagged outcome biases it towards 2"
    if estimate.df_residual < 2:
        return "too few rows for a p-value"
    if estimate.sample.source.is_streamed or estimate.sample_statistics.row_count * estimate.rank > MAX_DESIGN_ELEMENTS:
        return "no p-value for large or streamed data"
    return None


def compute_p_value(estimate: LeastSquaresEstimate, statistic: float) -> float:
    """Return P(d ≤ `statistic`) under H0: exact in a small sample, else by the normal approximation."""
    score_basis = get_score_basis(estimate.solution)
    basis = compute_row_values(
        estimate, lambda block, *_: whiten_values(False, block, block.multiply_matrix(score_basis))
    )
    is_used = ~np.isnan(basis[0]) if len(basis) else mask_used_rows(estimate)
    if not is_used.all():
        basis = basis[:, is_used]
    used_indices = np.where(is_used, is_used.cumsum() - 1.0, np.nan)
    predecessors = shift_by_periods(estimate, used_indices, 1)[is_used]
    later_rows = np.flatnonzero(~np.isnan(predecessors))
    earlier_rows = predecessors[later_rows].astype(np.intp)
    if estimate.nobs < MIN_ASYMPTOTIC_ROWS:
        return _compute_exact_p_value(basis, later_rows, earlier_rows, statistic)
    return _approximate_p_value(basis, later_rows, earlier_rows, statistic)


def _compute_exact_p_value(basis: Floats, later_rows: Ints, earlier_rows: Ints, statistic: float) -> float:
    """Evaluate the integral of Imhof (1961). In log(u), the trapezoidal rule converges to rounding error.

    Args:
        basis: Orthonormal basis of the column space of X, of shape (rank, rows).
        later_rows: The second row of each adjacent pair.
        earlier_rows: The first row of each adjacent pair.
        statistic: The observed d.
    """
    residual_basis = np.linalg.qr(basis.T, "complete").Q[:, len(basis) :]
    differences = residual_basis[later_rows] - residual_basis[earlier_rows]
    eigenvalues = np.linalg.eigvalsh(differences.T @ differences) - statistic
    if np.abs(eigenvalues).max() < 1e-10:  # d has a degenerate distribution
        return nan
    products = np.outer(np.exp(np.arange(-36, 36, QUADRATURE_STEP)), eigenvalues)
    integrand = np.sin(np.arctan(products).sum(1) / 2) * np.exp(-np.log1p(products**2).sum(1) / 4)
    return float(np.clip(0.5 - QUADRATURE_STEP * integrand.sum() / pi, 0, 1))


def _approximate_p_value(basis: Floats, later_rows: Ints, earlier_rows: Ints, statistic: float) -> float:
    """Use the normal distribution with the exact mean and variance of d, from tr(MA) and tr((MA)²).

    The arguments are those of `_compute_exact_p_value`.
    """
    rank, row_count = basis.shape
    df = row_count - rank
    pair_count = len(later_rows)
    differences = basis.take(later_rows, 1) - basis.take(earlier_rows, 1)
    gram = differences @ differences.T
    # DD′ has 2 on its diagonal, and −1 where one pair starts at the row at which another ends.
    pair_ending_at_row = np.full(row_count, -1)
    pair_ending_at_row[later_rows] = np.arange(pair_count)
    previous_pairs = pair_ending_at_row[earlier_rows]
    chained_pairs = np.flatnonzero(previous_pairs >= 0)
    overlap = np.vdot(differences.take(chained_pairs, 1), differences.take(previous_pairs[chained_pairs], 1))
    trace = 2 * pair_count - gram.trace()
    trace_of_square = 4 * pair_count + 2 * len(chained_pairs) - 4 * (gram.trace() - overlap) + np.vdot(gram, gram)
    variance = 2 * (trace_of_square - trace**2 / df) / (df * (df + 2))
    return float(ndtr((statistic - trace / df) / sqrt(variance))) if variance > 1e-20 else nan
