"""OLS for a batch of Gram matrices, with the error bounds and the rank tolerance of `linalg.solve`."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from betahat.kernels.arrays import Bools, Floats, Ints
from betahat.kernels.backend import KernelBackend
from betahat.kernels.double_double import DoubleDouble, Matrix, round_to_float64
from betahat.linalg.batched.factorization import eliminate_columns, orthonormalize_batch_float64, select_submatrices
from betahat.linalg.error_bounds import AMBIGUOUS_PIVOT_RATIO, BatchErrorBounds, sum_leading_products
from betahat.linalg.factorization import InputRounding, RankTolerance, ZeroResidualTest
from betahat.linalg.moments import shift_gram
from betahat.linalg.solution import ColumnRoles


class BatchSolution(NamedTuple):
    """As `LeastSquaresSolution`, but on the columns that `order_columns` lists. A dropped regressor's entries are 0."""

    shift: Floats
    coefficients: Floats
    intercept: Floats | None
    """The first row of `to_coefficients`, if there is an intercept. The other rows are those of `basis`."""
    variances: Floats
    """The squared norms of the rows of `basis`."""
    theta: Floats
    basis: Matrix
    residual: Matrix
    kept: Bools
    has_constant: Bools
    constant: Floats
    ss_residual: Floats
    ss_explained: Floats
    ss_total: Floats
    outcome_mean: Floats

    @property
    def to_coefficients(self) -> Floats:
        basis = round_to_float64(self.basis)
        return basis if self.intercept is None else np.concatenate([self.intercept[None], basis[1:]])


def order_columns(roles: ColumnRoles) -> Ints:
    """The indices in Z of the regressors, the outcome, and the constant if it is not a regressor."""
    columns = [*roles.regressors.tolist(), roles.outcome]
    return np.array(columns if roles.has_intercept else [*columns, 0])


def solve_batch_float64(
    gram: Floats,
    shift: Floats,
    roles: ColumnRoles,
    nobs: Ints,
    get_rounding: Callable[[], InputRounding],
    kernels: KernelBackend,
) -> tuple[BatchSolution, Bools]:
    """Solve each regression in float64.

    Args:
        gram: Columns × columns × regressions.
        shift: (Columns − 1) × regressions; the constant has no shift.
        roles: The same for all regressions.
        nobs: The number of observations of each regression.
        get_rounding: Called only if the rank depends on the precision of the data.
        kernels: The backend, which may have a compiled elimination.

    Returns:
        The solutions, and a mask of those that must be solved again in double-double.
    """
    columns = order_columns(roles)
    regressor_count = len(roles.regressors)
    offsets = _select_shifts(shift, columns)
    diagonal = gram[columns, columns]
    is_zero_column = diagonal == 0
    is_ambiguous = np.zeros(len(nobs), np.bool_)

    def is_zero(_combination: Floats, squared_norm: Floats, column: int) -> Bools:
        if column > regressor_count:  # the constant, which may or may not be in the span of the regressors
            is_ambiguous[:] = squared_norm < AMBIGUOUS_PIVOT_RATIO * diagonal[column]
        return np.asarray(is_zero_column[column])

    workspace = orthonormalize_batch_float64(gram, columns, ~is_zero_column[:regressor_count], kernels)
    solutions = _extract_solutions(gram, workspace, shift, offsets, roles, is_zero)
    bounds = BatchErrorBounds(
        gram, columns, offsets, roles.degrees, nobs, solutions.variances, solutions.residual, solutions.ss_residual
    )
    return solutions, is_ambiguous | ~bounds.find_accurate_solutions(get_rounding)


def solve_batch_double_double(
    gram: DoubleDouble, shift: Floats, roles: ColumnRoles, nobs: Ints, rounding: InputRounding
) -> BatchSolution:
    """Solve each regression in double-double. `rounding` describes each regression's rows, along a last axis."""
    columns = order_columns(roles)
    regressor_count = len(roles.regressors)
    offsets = _select_shifts(shift, columns)
    tolerance = _build_rank_tolerance(gram, shift, columns, roles.has_intercept, rounding)

    def is_zero(leading_entries: Floats, squared_norm: Floats, column: int) -> Bools:
        padding = np.zeros((len(columns) - len(leading_entries), len(nobs)))
        combination = np.concatenate([leading_entries, padding])
        if column == regressor_count:  # the outcome
            return np.asarray(tolerance.is_perfect_fit(combination, squared_norm))
        return np.asarray(tolerance.is_collinear(combination, squared_norm, column))

    workspace = select_submatrices(gram, columns)
    eliminate_columns(workspace, regressor_count, is_zero)
    solutions = _extract_solutions(gram, workspace, shift, offsets, roles, is_zero)
    rounded = solutions._replace(basis=solutions.basis.high, residual=solutions.residual.high)
    bounds = BatchErrorBounds(
        gram.high, columns, offsets, roles.degrees, nobs, rounded.variances, rounded.residual, rounded.ss_residual
    )
    return rounded if bounds.are_float64_rows_accurate() else solutions


def _build_rank_tolerance(
    gram: DoubleDouble, shift: Floats, columns: Ints, has_intercept: bool, rounding: InputRounding
) -> RankTolerance:
    diagonal = gram[columns, columns]
    column_sums = gram[0][columns]
    norms = np.sqrt(diagonal.high)
    centred_norms = np.sqrt(np.abs((diagonal - column_sums * column_sums / gram[0, 0]).high))
    if has_intercept:  # Match a single fit, which is shifted to its means, unless the shift is far from them.
        norms[1:] = np.maximum(centred_norms, norms / 16)[1:]
    rounding = rounding._replace(powers=rounding.powers[:, columns], may_be_rounded=rounding.may_be_rounded[columns])
    return RankTolerance(rounding, shift_gram(gram.high, shift)[np.ix_(columns, columns)], norms, centred_norms)


def _extract_solutions(
    gram: Matrix, workspace: Matrix, shift: Floats, offsets: Floats, roles: ColumnRoles, is_zero: ZeroResidualTest
) -> BatchSolution:
    """Read the solutions from `workspace`: the Gram matrices of `order_columns`, with the regressors eliminated."""
    count = len(roles.regressors)  # also the outcome's index in `workspace`
    theta = workspace[count, :count]
    basis = workspace[:count, :count]
    ss_residual = round_to_float64(workspace)[count, count].copy()
    workspace[count, count] = 1.0
    residual = workspace[: count + 1, count]
    is_perfect = is_zero(round_to_float64(residual), ss_residual, count)
    coefficients = -round_to_float64(residual)[:count]
    variances = np.einsum("ijb,ijb->ib", round_to_float64(basis), round_to_float64(basis))

    is_empty = round_to_float64(gram)[0, 0] == 0
    weight_sum = gram[0, 0] + is_empty.astype(np.float64)
    outcome_sum = gram[0, roles.outcome]
    if roles.has_intercept:
        coefficients[0] = -_evaluate_at_origin(residual, offsets)
        intercept = _evaluate_at_origin(basis, offsets)
        has_constant = np.ones(len(is_perfect), np.bool_)
        constant = np.eye(count, 1)
        mean = outcome_sum / weight_sum
        centred_theta = round_to_float64(theta)[1:]
    else:
        intercept = None
        has_constant = _detect_constant_in_span(round_to_float64(workspace), roles, is_zero)
        constant_theta = workspace[count + 1, :count]
        constant = round_to_float64(constant_theta) / np.sqrt(round_to_float64(weight_sum)) * has_constant
        mean = outcome_sum / weight_sum * has_constant.astype(np.float64)
        centred_theta = round_to_float64(theta - constant_theta * mean)

    kept = variances != 0
    has_slopes = kept.sum(0) > has_constant
    ss_total = np.maximum(round_to_float64(gram[roles.outcome, roles.outcome] - outcome_sum * mean), 0)
    ss_explained = sum_leading_products(centred_theta, centred_theta) * has_slopes
    if is_perfect.any():
        ss_total[is_perfect & ~has_slopes] = 0
        ss_residual[is_perfect] = 0
        ss_explained[is_perfect] = ss_total[is_perfect]
    return BatchSolution(
        shift=shift,
        coefficients=coefficients,
        intercept=intercept,
        variances=variances,
        theta=round_to_float64(theta),
        basis=basis,
        residual=residual,
        kept=kept,
        has_constant=has_constant,
        constant=constant,
        ss_residual=ss_residual,
        ss_explained=ss_explained,
        ss_total=ss_total,
        outcome_mean=round_to_float64(outcome_sum) / round_to_float64(weight_sum) + shift[roles.outcome - 1],
    )


def _detect_constant_in_span(workspace: Floats, roles: ColumnRoles, is_zero: ZeroResidualTest) -> Bools:
    """Whether the regressors of a model without an intercept span the constant, the last column of `workspace`."""
    if roles.spans_constant:
        return np.ones(workspace.shape[2], np.bool_)
    outcome_index = len(roles.regressors)
    constant_index = outcome_index + 1
    residual = workspace[:, constant_index].copy()
    residual[outcome_index] = 0.0
    residual[constant_index] = 1.0
    return np.asarray(is_zero(residual, workspace[constant_index, constant_index], constant_index))


def _evaluate_at_origin(combinations: Matrix, offsets: Floats) -> Floats:
    """The value of combinations of the shifted columns where all unshifted variables are zero."""
    if isinstance(combinations, DoubleDouble):
        terms = (-combinations[j] * offsets[j] for j in range(1, combinations.shape[0]))
        return round_to_float64(sum(terms, combinations[0]))
    return np.asarray(combinations[0] - np.einsum("i...b,ib->...b", combinations, offsets[: len(combinations)]))


def _select_shifts(shift: Floats, columns: Ints) -> Floats:
    """The shift of each of `columns`; 0 for the constant."""
    offsets: Floats = shift[columns - 1]
    offsets[columns == 0] = 0
    return offsets
