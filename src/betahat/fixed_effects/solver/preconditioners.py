"""The preconditioners for the Schur complement, in order of increasing strength and cost."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from betahat import limits
from betahat.fixed_effects.solver.conjugate_gradient import PreconditionerStage
from betahat.fixed_effects.solver.schur_system import SchurSystem
lazy from betahat.fixed_effects.solver.graph_preconditioners import iter_graph_preconditioners

MAX_EARLY_FACTORIZATION_SIZE = 1_500
"""Up to this size, a dense factorization takes less time than compiling the graph preconditioners."""
MAX_ITERATIONS = 20_000


def iter_preconditioners(system: SchurSystem, column_count: int) -> Iterator[PreconditionerStage]:
    """Yield each preconditioner with its iteration limit. Each is built only after the previous one has stalled.

    Diagonal (Jacobi) scaling suffices for well-connected effects. Weakly connected ones need the graph
    preconditioners. The dense Cholesky factorization is exact up to rounding, but its cost is cubic.
    """
    if system.needs_pivoting:
        yield system.inverse, 8
    elif system.is_small:
        yield system.compute_pseudoinverse().dot, 8
    jacobi = partial(np.multiply, system.jacobi_scale.repeat(column_count).reshape(-1, column_count))
    if system.has_slopes:  # Their isolated small eigenvalues delay convergence, whatever the preconditioner.
        yield jacobi, 100
    else:
        yield jacobi, 30
        system.merge_parallel_edges()
        yield jacobi, 70  # A graph preconditioner, with its set-up, can cost as much as these.
    if not system.kernels.is_compiled and system.schur_block.size <= MAX_EARLY_FACTORIZATION_SIZE:
        yield system.inverse, 8
    for graph_preconditioner, max_iterations in iter_graph_preconditioners(system):
        yield graph_preconditioner, max_iterations
    if system.schur_block.size <= limits.COLUMNS:
        yield system.inverse, 100
    yield graph_preconditioner, MAX_ITERATIONS
