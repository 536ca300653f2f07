"""The preconditioned conjugate gradient method, for many right-hand sides at once.

Reference: Saad (2003), Iterative Methods for Sparse Linear Systems, 2nd edition, section 9.2.
"""

from collections.abc import Callable
from math import log

import numpy as np

from betahat.kernels.arrays import Floats
from betahat.kernels.backend import KernelBackend
from betahat.kernels.parallel import raise_if_cancelled

LONG_STAGE_ITERATIONS = 100
"""A stage with this iteration limit or a higher one may start slowly, so its rate is not judged early."""

Operator = Callable[[Floats], Floats]
"""A linear map, applied to each column of a table. It returns a new table."""
PreconditionerStage = tuple[Operator, int]
"""A preconditioner, and the maximum number of iterations to run with it."""


def solve_pcg(
    multiply: Operator,
    precondition: Operator,
    compute_scaled_norms: Callable[[Floats], Floats],
    solution: Floats,
    residual: Floats,
    max_iterations: int,
    kernels: KernelBackend,
) -> bool:
    """Solve a positive semidefinite system for each column, updating `solution` and `residual` in place.

    Args:
        multiply: Applies the system's matrix.
        precondition: Applies an approximation of its inverse.
        compute_scaled_norms: Measures each column of a residual. A column has converged at 1 or less, and is frozen.
        solution: The initial value, with shape (unknowns, right-hand sides).
        residual: The right-hand side minus `multiply(solution)`.
        max_iterations: The iteration limit.
        kernels: The backend whose layout the tables have.

    Returns:
        True if all columns converged. False as soon as the observed rate implies more than `max_iterations`.
    """
    direction = kernels.allocate_table(*residual.shape)
    products = np.zeros(residual.shape[1])
    norms = compute_scaled_norms(residual)
    norm_history: list[float] = [max(norms.tolist())]
    while norm_history[-1] > 1:
        if _is_stalled(norm_history, max_iterations):
            return False
        raise_if_cancelled()
        kernels.update_direction(direction, residual, precondition(residual), products)
        kernels.take_step(solution, residual, direction, multiply(direction), products * (norms > 1))
        norms = compute_scaled_norms(residual)
        norm_history.append(max(norms.tolist()))
    return True


def _is_stalled(norm_history: list[float], max_iterations: int) -> bool:
    """Whether linear convergence, at the rate of the latter half of the iterations, would miss the limit."""
    iteration_count = len(norm_history) - 1
    if iteration_count < (max_iterations // 8 if max_iterations >= LONG_STAGE_ITERATIONS else 3):
        return False
    recent_count = (iteration_count + 1) // 2
    best_norm = min(norm_history)
    required_reduction = log(best_norm)
    recent_reduction = log(min(norm_history[:-recent_count]) / best_norm)
    remaining_count = max_iterations - iteration_count
    return required_reduction * recent_count > remaining_count * recent_reduction or remaining_count <= 0
