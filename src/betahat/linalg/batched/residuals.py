"""Per-row values of a batch's solutions: the residuals, and the regressors in orthonormal coordinates."""

from collections.abc import Iterator
from functools import reduce
from operator import add

import numpy as np

from betahat.kernels.arrays import Floats, Ints
from betahat.kernels.double_double import DoubleDouble, Matrix
from betahat.linalg.batched.ranges import PaddedRanges, RowRanges, allocate_zeros
from betahat.linalg.batched.solve import BatchSolution, order_columns
from betahat.linalg.solution import ColumnRoles


def build_projection_matrices(
    solutions: BatchSolution, roles: ColumnRoles, regression_indices: Ints, with_basis: bool = True
) -> Matrix:
    """Combinations × columns of Z × regressions: the residual combination, then the basis if `with_basis`."""
    columns = order_columns(roles)
    regressor_count = len(roles.regressors)
    basis_count = regressor_count if with_basis else 0
    shape = (1 + basis_count, len(columns), len(regression_indices))
    matrices = allocate_zeros(shape, isinstance(solutions.residual, DoubleDouble))
    matrices[0][columns[: regressor_count + 1]] = solutions.residual[:, regression_indices]
    for j in range(basis_count):
        matrices[1 + j][columns[:regressor_count]] = solutions.basis[:, j][:, regression_indices]
    return matrices


def iter_projected_rows(
    ranges: RowRanges, shift: Floats, projections: Matrix, *, split_ranges: bool = True, weighted: bool = True
) -> Iterator[tuple[PaddedRanges, Floats]]:
    """Yield padded ranges with √W Z times their `projections`, as ranges × combinations × rows."""
    double_double = isinstance(projections, DoubleDouble)
    for padded in ranges.iter_padded_ranges(split_ranges):
        rows = ranges.gather_weighted_rows(padded, shift, double_double, weighted)
        matrices = projections[..., padded.range_indices]
        if double_double:
            products = (matrices[:, j, :, None] * rows[j] for j in range(len(shift) + 1))
            yield padded, reduce(add, products).high.swapaxes(0, 1)
        else:
            yield padded, np.ascontiguousarray(matrices.transpose(2, 0, 1)) @ rows.swapaxes(0, 1)


def fill_residuals(ranges: RowRanges, shift: Floats, projections: Matrix, out: Floats) -> None:
    """Write the outcomes into `out[0]` and the residuals into `out[1]`."""
    for padded, values in iter_projected_rows(ranges.select_residual_rows(), shift, projections, weighted=False):
        valid = ... if padded.valid_mask is None else padded.valid_mask
        rows = padded.rows[valid]
        out[0, rows] = ranges.block.dense[0].take(rows)
        out[1, rows] = values[:, 0][valid]
