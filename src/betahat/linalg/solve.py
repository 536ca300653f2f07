"""OLS and 2SLS from the Gram matrix G = Z′WZ: in float64 if the error bounds allow it, else in double-double.

Factoring G gives a basis B for which ZB is orthonormal and spans the regressors. Then θ = B′Z′Wy is read from the
outcome's row of G, and the coefficients are Bθ. In 2SLS, ZB spans the regressors' projections on the instruments.
"""

from collections.abc import Callable
from functools import partial
from math import sqrt
from operator import neg

import numpy as np

from betahat.errors import BetahatError
from betahat.kernels.arrays import Floats, Ints, get_identity_matrix
from betahat.kernels.double_double import DoubleDouble, Matrix, round_to_float64
from betahat.linalg.error_bounds import (
    AMBIGUOUS_PIVOT_RATIO,
    are_float64_rows_accurate,
    find_accurate_outcomes,
    is_solution_accurate,
)
from betahat.linalg.factorization import (
    InputRounding,
    OrthonormalBasis,
    RankTolerance,
    ZeroResidualTest,
    orthonormalize_double_double,
    orthonormalize_float64,
)
from betahat.linalg.moments import Moments, shift_gram
from betahat.linalg.solution import ColumnRoles, LeastSquaresSolution

MIN_FIRST_STAGE_PIVOT = 1e-20
"""A model is not identified if the instruments explain a smaller share of an orthonormal regressor."""


class _AmbiguousRankError(Exception):
    """Float64 cannot decide whether a residual is zero."""


def solve_float64(
    moments: Moments,
    roles: ColumnRoles,
    row_count: int,
    orthonormalize: Callable[[Floats, Ints], OrthonormalBasis] = orthonormalize_float64,
) -> LeastSquaresSolution | None:
    """The float64 solution, or None if it fails the error bounds or its rank is ambiguous."""
    if not roles.has_intercept:
        moments = moments.with_shift(np.zeros(len(moments.shift)))
    gram = moments.gram
    is_zero = partial(_reject_ambiguous_residual, gram)
    try:
        solution = _solve_normal_equations(gram, moments.shift, roles, orthonormalize, is_zero)
    except np.linalg.LinAlgError, _AmbiguousRankError:
        return None
    return solution if is_solution_accurate(solution, gram, roles, row_count) else None


@np.errstate(all="ignore")
def solve_outcomes_float64(
    grams: Floats, shifts: Floats, roles: ColumnRoles, degrees: Floats, row_count: int
) -> list[LeastSquaresSolution | None]:
    """`solve_float64` with one factorisation, for models that differ only in the outcome's row and column.

    The first axis of `grams`, `shifts` and `degrees` runs over the models.
    """
    bases: dict[bytes, OrthonormalBasis] = {}

    def orthonormalize_once(gram: Floats, columns: Ints) -> OrthonormalBasis:
        if (key := columns.tobytes()) not in bases:
            bases[key] = orthonormalize_float64(gram, columns)
        return bases[key]

    def solve_outcome(index: int) -> LeastSquaresSolution | None:
        moments = Moments(shifts[index], grams[index])
        return solve_float64(moments, roles._replace(degrees=degrees[index]), row_count, orthonormalize_once)

    template = solve_outcome(0)
    solutions: list[LeastSquaresSolution | None] = [None] * len(grams)
    if template is not None and roles.instruments is None and not template.aliases:
        solutions = _solve_like_template(template, grams, shifts, roles, degrees, row_count)
    return [template, *(solutions[index] or solve_outcome(index) for index in range(1, len(grams)))]


def _solve_like_template(
    template: LeastSquaresSolution, grams: Floats, shifts: Floats, roles: ColumnRoles, degrees: Floats, row_count: int
) -> list[LeastSquaresSolution | None]:
    """Solve OLS for all outcomes at once in the basis of `template`. None marks a failed normwise error bound."""
    if not roles.has_intercept:
        if template.constant is not None:
            return [None] * len(grams)
        grams = np.moveaxis(shift_gram(np.moveaxis(grams, 0, -1), shifts.T), -1, 0)
        shifts = np.zeros_like(shifts)
    outcome = roles.outcome
    basis = round_to_float64(template.basis)
    thetas = grams[:, outcome] @ basis
    coefficients = thetas @ basis.T
    residuals = -coefficients
    residuals[:, outcome] = 1.0
    ss_residuals = np.vecdot(residuals, np.matvec(grams, residuals))
    ss_totals = grams[:, outcome, outcome]
    if roles.has_intercept:
        coefficients[:, 0] = np.vecdot(residuals[:, 1 : 1 + shifts.shape[1]], shifts) - residuals[:, 0]
        ss_totals = (ss_totals - grams[:, 0, outcome] ** 2 / grams[:, 0, 0]).clip(0)
    ss_explained = np.square(thetas[:, int(roles.has_intercept) :]).sum(1)
    is_accurate = find_accurate_outcomes(basis, residuals, ss_residuals, grams, shifts, degrees, row_count)
    sums_of_squares = np.column_stack([ss_residuals, ss_explained, ss_totals]).tolist()
    return [
        LeastSquaresSolution(
            shifts[index],
            coefficients[index],
            template.to_coefficients,
            thetas[index],
            basis,
            basis,
            residuals[index],
            template.kept,
            template.aliases,
            template.constant,
            *sums_of_squares[index],
        )
        if is_outcome_accurate
        else None
        for index, is_outcome_accurate in enumerate(is_accurate.tolist())
    ]


def solve_double_double(
    gram: DoubleDouble, shift: Floats, roles: ColumnRoles, rounding: InputRounding, row_count: int
) -> LeastSquaresSolution:
    """The solution from a double-double Gram matrix, without the columns that are collinear within `rounding`.

    `shift` must be zero unless there is an intercept.

    Raises:
        BetahatError: The instruments do not identify the model.
    """
    diagonal = DoubleDouble(gram.high.diagonal(), gram.low.diagonal())
    centred_norms = np.sqrt(np.abs((diagonal - gram[0] * gram[0] / gram[0, 0]).high))
    tolerance = RankTolerance(rounding, shift_gram(gram.high, shift), np.sqrt(diagonal.high), centred_norms)
    orthonormalize = partial(orthonormalize_double_double, is_zero=tolerance.is_collinear)
    solution = _solve_normal_equations(gram, shift, roles, orthonormalize, tolerance.is_collinear)
    if tolerance.is_perfect_fit(round_to_float64(solution.residual), solution.ss_residual):
        constant_count = 0 if solution.constant is None else 1
        ss_total = solution.ss_total if len(solution.kept) > constant_count else 0.0
        return solution._replace(ss_residual=0.0, ss_explained=ss_total, ss_total=ss_total)
    rounded = solution._replace(
        regressors=solution.regressors.high, basis=solution.basis.high, residual=solution.residual.high
    )
    return rounded if are_float64_rows_accurate(rounded, gram.high, roles, row_count) else solution


def _reject_ambiguous_residual(gram: Floats, _combination: Floats, squared_norm: float, column: int) -> bool:
    """The `ZeroResidualTest` of float64, which can only establish that a residual is not zero."""
    if squared_norm < AMBIGUOUS_PIVOT_RATIO * gram[column, column]:
        raise _AmbiguousRankError
    return False


def _solve_normal_equations(
    gram: Matrix,
    shift: Floats,
    roles: ColumnRoles,
    orthonormalize: Callable[[Matrix, Ints], OrthonormalBasis],
    is_zero: ZeroResidualTest,
) -> LeastSquaresSolution:
    """Solve in the precision of `gram`."""
    outcome = roles.outcome
    regressors, kept, aliases = orthonormalize(gram, roles.regressors)
    basis = regressors
    if roles.instruments is not None:
        instruments = orthonormalize(gram, roles.instruments)
        regressors, basis = _project_on_instruments(gram, regressors, instruments.matrix)
        aliases = {**instruments.aliases, **aliases}
    unrounded_theta = gram[outcome].dot(basis)
    slopes = regressors.dot(unrounded_theta)
    residual = -slopes
    residual[outcome] = 1.0
    ss_residual = residual.dot(gram.dot(residual))

    theta = round_to_float64(unrounded_theta)
    coefficients = round_to_float64(slopes)
    to_coefficients = round_to_float64(regressors).copy()
    weight_sum = gram.item(0, 0)
    outcome_sum = gram.item(0, outcome)
    if roles.has_intercept:
        # The intercept is the prediction at the row of Z whose variables are all zero.
        sparse_count = gram.shape[0] - 1 - len(shift)
        origin = np.array([1.0, *map(neg, shift.tolist()), *[0.0] * sparse_count])
        coefficients[0] = -float(residual.dot(origin))
        to_coefficients[0] = round_to_float64(regressors.T.dot(origin))
        constant = get_identity_matrix(len(theta))[0]
        centred_theta = theta[1:]
    else:
        constant = None
        centred_theta = theta
        constant_theta = gram[0].dot(basis)
        if roles.spans_constant or _is_constant_in_span(gram, regressors, constant_theta, is_zero):
            constant = round_to_float64(constant_theta) / sqrt(weight_sum)
            mean_theta = constant_theta * (outcome_sum / weight_sum)
            centred_theta = round_to_float64(unrounded_theta - mean_theta) if len(kept) > 1 else np.zeros(0)

    ss_mean = 0.0 if constant is None else outcome_sum * (outcome_sum / weight_sum)
    ss_total = gram.item(outcome, outcome) - ss_mean
    # In OLS this is summed directly, because a tiny R² would lose digits in a difference.
    ss_explained = centred_theta.dot(centred_theta) if roles.instruments is None else ss_total - ss_residual
    return LeastSquaresSolution(
        shift,
        coefficients,
        to_coefficients,
        theta,
        regressors,
        basis,
        residual,
        kept,
        aliases,
        constant,
        float(ss_residual),
        float(ss_explained),
        max(float(ss_total), 0.0),
    )


def _is_constant_in_span(gram: Matrix, regressors: Matrix, constant_theta: Matrix, is_zero: ZeroResidualTest) -> bool:
    """Whether the regression of the constant on `regressors`, with coordinates `constant_theta`, has no residual."""
    residual = -(regressors @ constant_theta)
    residual[0] = 1.0
    return bool(is_zero(round_to_float64(residual), float(residual @ (gram @ residual)), 0))


def _project_on_instruments(gram: Matrix, regressors: Matrix, instruments: Matrix) -> tuple[Matrix, Matrix]:
    """The first stage of 2SLS, from orthonormal bases of the regressors and of the instruments.

    Returns:
        The regressors, recombined so that their projections on the instruments are orthonormal, and those projections.
    """
    first_stage = (gram @ instruments).T @ regressors
    projected_gram = first_stage.T @ first_stage
    columns = np.arange(regressors.shape[1])
    if isinstance(gram, DoubleDouble):
        second_stage = orthonormalize_double_double(
            projected_gram, columns, lambda _combination, pivot, _column: pivot < MIN_FIRST_STAGE_PIVOT
        )
        if second_stage.aliases:
            raise BetahatError(
                "The model is not identified: the first-stage fitted values of the endogenous regressors are collinear "
                "with each other or with the controls. Add an instrument, or check that none is collinear with the "
                "controls."
            )
    else:
        second_stage = orthonormalize_float64(projected_gram, columns)
        if second_stage.aliases:
            raise _AmbiguousRankError
    return regressors @ second_stage.matrix, instruments @ (first_stage @ second_stage.matrix)
