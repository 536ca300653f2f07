"""First-order error estimates that decide whether a float64 solution is accurate, for one fit and for a batch.

Model. The computed Gram matrix is G + E. The entries of E are taken as independent, of size u·lᵢ·lⱼ, where u is
`GRAM_ROUNDOFF` and lᵢ is the norm of column i. So a bilinear form a′Eb has the size u·‖a‖ₗ·‖b‖ₗ, with
‖a‖ₗ² = Σ lᵢ²aᵢ². These are typical errors, not worst cases.

Componentwise bound. Let B be the basis (B′GB = I), r the residual combination (r′Gr = SSR and B′Gr = 0), mₖ the row
that maps θ to the coefficient βₖ, vₖ = ‖mₖ‖² its variance per unit of error variance, and aₖ = B mₖ. To first order,

    δSSR = r′Er,    δvₖ = −aₖ′Eaₖ,    δβₖ = aₖ′Er.

Define the cancellation c = ‖r‖ₗ², the sensitivity sₖ = ‖aₖ‖ₗ², and the amplification limit L = tolerance / u. With n
rows, all three relative errors are within the tolerance if

    c ≤ L·SSR,    sₖ ≤ L·vₖ,    sₖ·c ≤ L²·max(βₖ², vₖ·SSR / n).

The maximum compares the error of a coefficient near zero with its standard error.

Normwise bound. By Cauchy-Schwarz, sₖ ≤ κ·vₖ, where the condition estimate κ = Σᵢⱼ lᵢ²Bᵢⱼ² is the trace of the
inverse of the regressors' Gram matrix scaled to a unit diagonal. So it is sufficient that

    c ≤ L·SSR,    κ ≤ L,    κ·c·n ≤ L²·SSR.

A batch uses the normwise bound alone. One fit tries it first, and the componentwise bound if it fails.

Rank. If the stored variables have the relative error ε, a column of degree dᵢ and unshifted norm ρᵢ is perturbed by
at most ε·dᵢ·ρᵢ, and a combination Za by at most ε·Σ dᵢρᵢ|aᵢ|. The rank is certain if this is below 1/2 for each column
of B, and the fit is not perfect if it is below √SSR for r. Otherwise the double-double solver decides.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from betahat.kernels.arrays import Bools, Floats, Ints
from betahat.kernels.normwise_bound import passes_normwise_bound
from betahat.linalg.factorization import FLOAT32_ROUNDING, FLOAT64_ROUNDING, InputRounding, orthonormalize_float64
from betahat.linalg.solution import ColumnRoles, LeastSquaresSolution

GRAM_ROUNDOFF = 2.0**-52
"""The typical error of a float64 cross-product, relative to the norms of its two columns."""
AMPLIFICATION_LIMIT = 5e-12 / GRAM_ROUNDOFF
SMALL_DATA_AMPLIFICATION_LIMIT = 1e-13 / GRAM_ROUNDOFF
"""Stricter, because double-double is cheap on small data."""
SMALL_DATA_ELEMENTS = 10_000
AMBIGUOUS_PIVOT_RATIO = 1e-6
"""Below this ratio of a pivot to its diagonal entry, float64 does not decide whether the pivot is zero."""
MAX_BLOCK_ROWS = 1 << 20
"""An upper bound on the rows of one block."""
IV_ROUNDING_STEPS = 4
"""2SLS factors three matrices and multiplies them, and each step rounds as much as the sums do."""
_MAX_SQUARED_PERTURBATION = 1 / 4
"""Of a basis column, whose norm is 1."""
MAX_FLOAT32_AMPLIFICATION = _MAX_SQUARED_PERTURBATION / FLOAT32_ROUNDING**2


def passes_row_bound(condition: Any, cancellation: Any, ss_residual: Any, limit: float) -> Any:
    """Whether float64 suffices for residuals and scores, given an accurate solution. For scalars or arrays.

    The residuals Zr have an error of norm u·√c, and sums of products of scores have the relative error u·κ. Each must
    be within a tenth of the tolerance.
    """
    return (condition < limit / 10) & (cancellation < limit**2 * ss_residual / 100)


def is_solution_accurate(solution: LeastSquaresSolution, gram: Floats, roles: ColumnRoles, row_count: int) -> bool:
    """Whether the float64 `solution` of `gram` is within the tolerance and has a certain rank."""
    if passes_fast_error_bound(solution, gram, roles, row_count):
        return True
    return passes_componentwise_bound(solution, gram, roles, row_count)


def passes_fast_error_bound(solution: LeastSquaresSolution, gram: Floats, roles: ColumnRoles, row_count: int) -> bool:
    """The normwise bound for one OLS fit. It implies `passes_componentwise_bound` and takes a quarter of its time."""
    if roles.instruments is not None or solution.aliases:
        return False
    shift = solution.shift
    ss_residual = solution.ss_residual
    max_degree = max(roles.degrees.tolist())
    squared_norms = gram.diagonal() if max_degree <= 1 else _compute_error_norms(gram, shift, roles) ** 2
    condition = sum(squared_norms.dot(solution.basis * solution.basis).tolist())
    cancellation = float(squared_norms.dot(solution.residual * solution.residual))
    # Cauchy-Schwarz gives (Σ dρ|B|)² ≤ κ·Σ d²ρ²/l², and ρ² ≤ 2(l² + shift²·Σw). This also rules out a perfect fit.
    relative_shifts = float(shift.dot(shift / squared_norms[1 : 1 + len(shift)]))
    input_amplification = 2 * max_degree * max_degree * (len(gram) + gram.item(0) * relative_shifts)
    limit = _select_amplification_limit(row_count, len(gram))
    return bool(
        ss_residual > 0
        and passes_normwise_bound(condition, cancellation, ss_residual, row_count, limit)
        and input_amplification * max(condition, 1.0) < MAX_FLOAT32_AMPLIFICATION
    )


def find_accurate_outcomes(
    basis: Floats,
    residuals: Floats,
    ss_residuals: Floats,
    grams: Floats,
    shifts: Floats,
    degrees: Floats,
    row_count: int,
) -> Bools:
    """`passes_fast_error_bound` for OLS fits with one `basis`. The other arrays have a row for each fit."""
    squared_norms = grams.diagonal(axis1=1, axis2=2).copy()
    dense = slice(1, 1 + shifts.shape[1])
    squared_norms[:, dense] += (degrees[:, dense] > 1) * shifts**2
    condition = squared_norms @ np.vecdot(basis, basis)
    cancellation = np.vecdot(squared_norms, residuals**2)
    relative_shifts = np.vecdot(shifts, shifts / squared_norms[:, dense])
    input_amplification = 2 * degrees.max(1) ** 2 * (len(basis) + grams[:, 0, 0] * relative_shifts)
    limit = _select_amplification_limit(row_count, len(basis))
    is_accurate = (ss_residuals > 0) & passes_normwise_bound(condition, cancellation, ss_residuals, row_count, limit)
    return np.asarray(is_accurate & (input_amplification * condition.clip(1) < MAX_FLOAT32_AMPLIFICATION))


def passes_componentwise_bound(
    solution: LeastSquaresSolution, gram: Floats, roles: ColumnRoles, row_count: int
) -> bool:
    """The componentwise bound and the rank condition, for one OLS or 2SLS fit."""
    limit = _select_amplification_limit(row_count, len(gram))
    norms = _compute_error_norms(gram, solution.shift, roles)
    scaled_residual = solution.residual * norms
    cancellation = scaled_residual @ scaled_residual
    if not cancellation < limit * solution.ss_residual:
        return False
    to_coefficients = solution.to_coefficients.take(solution.kept, 0)
    variances = np.vecdot(to_coefficients, to_coefficients)
    squared_gradients = (to_coefficients @ solution.basis.T) ** 2
    sensitivities = squared_gradients @ norms**2
    squared_errors = sensitivities * cancellation
    if roles.instruments is not None:
        # E also perturbs the first stage, which matters as far as the residuals are correlated with the instruments.
        kept_instruments = roles.instruments[[column not in solution.aliases for column in roles.instruments.tolist()]]
        instruments = orthonormalize_float64(gram, kept_instruments).matrix
        projected_residual = instruments @ (solution.residual @ gram @ instruments) * norms
        first_stage_sensitivities = (to_coefficients @ solution.regressors.T) ** 2 @ norms**2
        squared_errors += (sensitivities + first_stage_sensitivities) * (projected_residual @ projected_residual)
        sensitivities = np.sqrt(sensitivities * first_stage_sensitivities)
        limit /= IV_ROUNDING_STEPS
    elif row_count > MAX_BLOCK_ROWS:
        blockwise_errors = _estimate_blockwise_errors(solution, gram, norms, cancellation, row_count)
        squared_errors = np.minimum(squared_errors, squared_gradients @ blockwise_errors)
    squared_scales = np.maximum(
        solution.coefficients[solution.kept] ** 2, variances * (solution.ss_residual / row_count)
    )
    is_accurate = (sensitivities <= limit * variances) & (squared_errors <= limit**2 * squared_scales)
    return all(is_accurate.tolist()) and _has_certain_rank(solution, gram, roles)


def are_float64_rows_accurate(solution: LeastSquaresSolution, gram: Floats, roles: ColumnRoles, row_count: int) -> bool:
    """`passes_row_bound` for a double-double `solution` that has been rounded to float64."""
    squared_norms = _compute_error_norms(gram, solution.shift, roles) ** 2
    condition = (squared_norms @ solution.basis**2).max(initial=0)
    cancellation = squared_norms @ solution.residual**2
    limit = _select_amplification_limit(row_count, len(gram))
    return bool(passes_row_bound(condition, cancellation, solution.ss_residual, limit))


def _select_amplification_limit(row_count: int, column_count: int) -> float:
    return SMALL_DATA_AMPLIFICATION_LIMIT if row_count * column_count <= SMALL_DATA_ELEMENTS else AMPLIFICATION_LIMIT


def _compute_error_norms(gram: Floats, shift: Floats, roles: ColumnRoles) -> Floats:
    """The norms l. That of a product column includes its shift, because products are rounded before the shift."""
    norms = np.sqrt(gram.diagonal())
    if max(roles.degrees.tolist()) > 1:
        dense = slice(1, 1 + len(shift))
        norms[dense] = np.hypot(norms[dense], (roles.degrees[dense] > 1) * shift)
    return norms


def _estimate_blockwise_errors(
    solution: LeastSquaresSolution, gram: Floats, norms: Floats, cancellation: float, row_count: int
) -> Floats:
    """The squared entries of Er, in units of u², for a Gram matrix that is summed from many blocks.

    Blocks round independently, so their errors average out. The rounding of each entry in merging and factoring
    remains. Without this estimate, any coefficient near zero would send a very long fit to double-double.
    """
    factor = np.abs(gram @ solution.basis)
    merge_depth = np.log2(row_count / MAX_BLOCK_ROWS * 2)
    entry_errors = (factor @ factor.T) ** 2 @ solution.residual**2 * merge_depth
    return np.asarray(entry_errors + norms**2 * (cancellation * MAX_BLOCK_ROWS / row_count))


def _has_certain_rank(solution: LeastSquaresSolution, gram: Floats, roles: ColumnRoles) -> bool:
    """Whether every column would be kept even if the data were stored as float32, and the fit is not perfect."""
    unshifted_norms = np.sqrt(gram.diagonal())
    unshifted_norms[1 : 1 + len(solution.shift)] += np.abs(solution.shift) * unshifted_norms[0]
    perturbations = unshifted_norms * roles.degrees
    amplification = max((perturbations @ np.abs(solution.basis)).tolist(), default=0)
    return bool(
        amplification * amplification < MAX_FLOAT32_AMPLIFICATION
        and (perturbations @ np.abs(solution.residual) * FLOAT64_ROUNDING) ** 2 < solution.ss_residual
    )


class BatchErrorBounds:
    """The bounds for a batch of OLS fits. The last axis of each array runs over the regressions.

    Args:
        gram: The Gram matrices, in the column order of Z.
        columns: The indices in Z of the regressors, then the outcome, then any other column.
        offsets: The shift of each of `columns`.
        degrees: The degree of each column of Z.
        nobs: The number of observations of each regression.
        variances: The squared norm of each row of the basis B.
        residual: The combination r of the regressors and the outcome.
        ss_residual: The residual sums of squares.
    """

    def __init__(
        self,
        gram: Floats,
        columns: Ints,
        offsets: Floats,
        degrees: Floats,
        nobs: Ints,
        variances: Floats,
        residual: Floats,
        ss_residual: Floats,
    ) -> None:
        self._columns = columns
        self._offsets = offsets
        self._degrees = degrees[columns, None]
        self._nobs = nobs
        self._variances = variances
        self._squared_residual = residual**2
        self._ss_residual = ss_residual
        self._weight_sums = gram[0, 0]
        self._diagonal = gram[columns, columns]
        squared_norms = self._diagonal
        if (is_product := self._degrees > 1).any():  # products are rounded before the shift
            squared_norms = squared_norms + is_product * offsets**2 * (self._weight_sums / nobs)
        self._condition = sum_leading_products(variances, squared_norms)
        self._cancellation = sum_leading_products(self._squared_residual, squared_norms)

    def find_accurate_solutions(self, get_rounding: Callable[[], InputRounding]) -> Bools:
        """Which float64 solutions pass the normwise bound and the rank condition.

        `get_rounding` reads the data, so it is called only if the rank would be uncertain for float32 data.
        """
        is_accurate = passes_normwise_bound(
            self._condition, self._cancellation, self._ss_residual, self._nobs, AMPLIFICATION_LIMIT
        )
        # Cauchy-Schwarz over k + 1 columns gives (Σ dρ|a|)² ≤ (k + 1)·Σ d²ρ²a², and ρ² ≤ 2(l² + shift²·Σw).
        outcome_index = len(self._variances)
        unshifted_squares = (self._diagonal + self._offsets**2 * self._weight_sums) * (2 * (outcome_index + 1))
        perturbations = unshifted_squares * self._degrees**2
        residual_noise = sum_leading_products(self._squared_residual, perturbations) * FLOAT64_ROUNDING**2
        is_accurate &= (residual_noise < self._ss_residual) | (self._diagonal[outcome_index] == 0)
        has_certain_rank = sum_leading_products(self._variances, perturbations) < MAX_FLOAT32_AMPLIFICATION
        if (is_accurate & ~has_certain_rank).any():
            rounding = get_rounding()
            perturbations = unshifted_squares * (rounding.powers[:, self._columns].T @ rounding.relative_errors) ** 2
            has_certain_rank = sum_leading_products(self._variances, perturbations) < _MAX_SQUARED_PERTURBATION
        return np.asarray(is_accurate & has_certain_rank)

    def are_float64_rows_accurate(self) -> bool:
        """Whether every fit is perfect or passes `passes_row_bound`."""
        is_accurate = passes_row_bound(self._condition, self._cancellation, self._ss_residual, AMPLIFICATION_LIMIT)
        return bool((is_accurate | (self._ss_residual == 0)).all())


def sum_leading_products(left: Floats, right: Floats) -> Floats:
    """The inner product of each column of `left` with the first `len(left)` rows of that column of `right`."""
    return np.asarray(np.einsum("ib,ib->b", left, right[: len(left)]))
