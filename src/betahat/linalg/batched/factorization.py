"""Factorisation of a batch of Gram matrices, by an elimination that is vectorised over the regressions.

Eliminating the first k columns of [[A, C], [C′, D]], where A = R′R, turns it into

    [[R⁻¹, −A⁻¹C], [C′R⁻¹, D − C′A⁻¹C]]:

the orthonormal basis, the negated coefficients, the coordinates θ and the Schur complement. The row and column of a
dropped column are zero. Wide float64 matrices go through LAPACK's Cholesky factorisation, one at a time.
"""

from contextlib import suppress

import numpy as np
lazy from scipy.linalg import solve_triangular

from betahat.kernels.arrays import Bools, Floats, Ints
from betahat.kernels.backend import KernelBackend, select_elimination_backend
from betahat.kernels.double_double import DoubleDouble, Matrix, round_to_float64
from betahat.linalg.batched.ranges import MAX_NARROW_COLUMNS, map_components
from betahat.linalg.factorization import ZeroResidualTest, invert_cholesky_factor

MIN_COMPILED_BATCH_SIZE = 16
"""The compiled elimination is faster only if it can fill its SIMD lanes with regressions."""


def orthonormalize_batch_float64(gram: Floats, columns: Ints, is_kept: Bools, kernels: KernelBackend) -> Floats:
    """The Gram matrices of `columns`, with the first `len(is_kept)` eliminated.

    `is_kept` (regressors × regressions) is False for columns of zeros. The result is meaningless for a regression
    whose other columns are collinear, which the error bounds detect.
    """
    if len(is_kept) > MAX_NARROW_COLUMNS:
        return _eliminate_by_cholesky(gram[columns[:, None], columns], is_kept)
    if gram.shape[2] >= MIN_COMPILED_BATCH_SIZE and (batch_kernels := kernels.get_batch_kernels()):
        return batch_kernels.orthonormalize_batch(gram, columns, len(is_kept))
    workspace: Floats = select_submatrices(gram, columns)
    eliminate_columns(workspace, len(is_kept), lambda _combination, _pivot, column: ~is_kept[column])
    return workspace


def select_submatrices(gram: Matrix, columns: Ints) -> Matrix:
    """A copy of the Gram matrices of `columns` whose contiguous axis is a long one, as NumPy's loops need."""
    submatrices = gram[columns[:, None], columns]
    return submatrices if submatrices.shape[2] >= len(columns) else map_components(submatrices, np.asfortranarray)


def eliminate_columns(workspace: Matrix, column_count: int, is_zero: ZeroResidualTest) -> None:
    """Eliminate the first `column_count` columns in place, dropping those that satisfy `is_zero`.

    `is_zero` receives only the leading entries of each combination; the others are zero.
    """
    for j in range(column_count):
        pivot = map_components(workspace[j, j], np.copy)
        workspace[j, j] = 1.0
        is_dropped = is_zero(round_to_float64(workspace)[: j + 1, j], round_to_float64(pivot), j)
        if is_dropped.all():
            workspace[j, j:] = 0.0
            workspace[:, j] = 0.0
            continue
        inverse_pivot, inverse_norm = _invert_pivots(pivot, is_dropped)
        multipliers = workspace[j, j + 1 :] * inverse_pivot
        workspace[j, j + 1 :] = 0.0
        _subtract_outer_products(workspace[:, j + 1 :], workspace[:, j], multipliers)
        workspace[:, j] *= inverse_norm
        workspace[j + 1 : column_count, j] = 0.0


def eliminate_positive_definite(workspace: Floats, column_count: int, min_pivot: Floats | float) -> Bools:
    """Eliminate the first `column_count` columns in place, and return whether all their pivots exceed `min_pivot`.

    Where they do, the trailing block becomes the Schur complement. The rest of `workspace` is unspecified.
    """
    if column_count > MAX_NARROW_COLUMNS:
        pivots = [_update_schur_complement(workspace[..., index], column_count) for index in range(workspace.shape[2])]
        return np.asarray(np.array(pivots) > min_pivot)
    eliminate_columns(workspace, column_count, lambda _combination, pivot, _column: pivot <= min_pivot)
    return np.asarray(np.einsum("iib->ib", workspace)[:column_count].all(0))


def _update_schur_complement(matrix: Floats, count: int) -> float:
    """Update the trailing block in place, without forming R⁻¹. Return the smallest pivot; NaN if not positive."""
    try:
        factor = np.linalg.cholesky(matrix[:count, :count])
    except np.linalg.LinAlgError:
        return np.nan
    theta = solve_triangular(factor, matrix[:count, count:], lower=True, check_finite=False)
    matrix[count:, count:] -= theta.T @ theta
    return float(factor.diagonal().min() ** 2)


def _invert_pivots(pivot: Matrix, is_dropped: Bools) -> tuple[Matrix, Matrix]:
    """1 / pivot and 1 / √pivot, with zeros where `is_dropped`."""
    if not isinstance(pivot, DoubleDouble):
        reciprocal = 1 / np.where(is_dropped, np.inf, pivot)
        return reciprocal, np.sqrt(reciprocal)
    # Double-double arithmetic has no infinity, so a dropped pivot is replaced by 1 and its results are masked.
    dropped = is_dropped.astype(np.float64)
    kept = 1.0 - dropped
    inverse = DoubleDouble.from_value(kept) / (pivot * kept + dropped)
    return inverse, (inverse + dropped).sqrt() * kept


def _subtract_outer_products(target: Matrix, column: Matrix, row: Matrix) -> None:
    """Subtract each regression's outer product of `column` and `row` from `target`, in place."""
    if isinstance(target, DoubleDouble) and (backend := select_elimination_backend(target.shape[0])).is_compiled:
        for index in range(target.shape[2]):  # wide matrices are column-major, so the transpose has contiguous rows
            backend.subtract_outer_double_double(target[..., index].T, row[:, index], column[:, index])
    else:
        target[:] -= column[:, None] * row


def _eliminate_by_cholesky(gram: Floats, is_kept: Bools) -> Floats:
    """The result of `eliminate_columns` through LAPACK. It is NaN where the kept columns are not positive definite."""
    count = len(is_kept)
    workspace = np.ascontiguousarray(gram.transpose(2, 0, 1))
    basis = np.full((len(workspace), count, count), np.nan)
    for index, mask in enumerate(is_kept.T):
        with suppress(np.linalg.LinAlgError):  # a unit diagonal entry stands in for each column of zeros
            basis[index] = invert_cholesky_factor(workspace[index, :count, :count] + np.diag(~mask)) * mask
    theta = workspace[:, count:, :count] @ basis
    workspace[:, :count, :count] = basis
    workspace[:, count:, :count] = theta
    workspace[:, :count, count:] = -basis @ theta.mT
    workspace[:, count:, count:] -= theta @ theta.mT
    return workspace.transpose(1, 2, 0)
