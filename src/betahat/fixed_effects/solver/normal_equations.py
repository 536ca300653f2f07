"""The solver for the fixed-effect coefficients of any columns, on one sample."""

from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np

from betahat.errors import BetahatError
from betahat.fixed_effects.solver.cells import EffectCells, orthogonalize_slopes
from betahat.fixed_effects.solver.conjugate_gradient import solve_pcg
from betahat.fixed_effects.solver.effect_block import EffectBlock
from betahat.fixed_effects.solver.preconditioners import iter_preconditioners
from betahat.fixed_effects.solver.schur_system import SchurInverse, SchurSystem
from betahat.kernels.arrays import Floats
from betahat.kernels.backend import KernelBackend, map_vectors
from betahat.kernels.parallel import use_single_blas_thread
from betahat.kernels.shuffling import draw_probe_values

TOLERANCE = 1e-12
"""Bounds the residual of the normal equations, scaled by the diagonal of D′WD, relative to the column's norm."""
RESIDUAL_DRIFT = 100
"""The factor by which the recomputed residual may exceed `TOLERANCE`, since the recursively updated one drifts."""
DRIFT_ROUNDING = 2.0**-46
"""Bounds that drift, relative to the coefficients scaled by the diagonal of D′WD."""


class EffectSolver:
    """Solves D′WD a = D′WZ. Its tables have a row for each group of each term, with the effects in `order`.

    Attributes:
        bases: Each effect's within-group orthogonalization.
        sizes: Each effect's number of nonempty groups.
        ranks: Each effect's number of identified parameters, apart from the other effects.
        order: The index of the effect with the highest rank, which is eliminated, then the others by descending size.
        blocks: The eliminated block and the Schur block.
    """

    def __init__(self, cells: EffectCells, kernels: KernelBackend) -> None:
        self.cells = cells
        self.kernels = kernels
        orthogonalize = partial(orthogonalize_slopes, weights=cells.weights, kernels=kernels)
        has_sums = cells.weights is None and all(e.group_sizes is not None and not e.slopes for e in cells.effects)
        results = map_vectors(kernels, orthogonalize, cells.effects, 0 if has_sums else cells.cell_count)
        self.bases = [basis for basis, _ in results]
        self._terms = [terms for _, terms in results]
        self.group_counts = [int(np.count_nonzero(basis.squared_norms[0])) for basis in self.bases]
        self.ranks = [sum(int(np.count_nonzero(norms)) for norms in basis.squared_norms) for basis in self.bases]
        eliminated_effect = self.ranks.index(max(self.ranks))
        other_effects = [index for index in range(len(self.bases)) if index != eliminated_effect]
        other_effects.sort(key=lambda index: -self.group_counts[index])
        self.order = [eliminated_effect, *other_effects]
        self.blocks = self.select_block([eliminated_effect]), self.select_block(other_effects)

    def select_block(self, effect_indices: Sequence[int]) -> EffectBlock:
        terms = [term for index in effect_indices for term in self._terms[index]]
        return EffectBlock(terms, [self.bases[index] for index in effect_indices])

    @cached_property
    def system(self) -> SchurSystem:
        eliminated_block, schur_block = self.blocks
        return SchurSystem(eliminated_block, schur_block, self.cells.weights, self.kernels)

    def reweight(self, weights: Floats) -> EffectSolver:
        """Return the solver of the same cells with other positive `weights`."""
        solver = EffectSolver(self.cells._replace(weights=weights), self.kernels)
        if solver.order == self.order:
            solver.system = SchurSystem(*solver.blocks, weights, self.kernels, self.system)
        return solver

    def solve_normal_equations(
        self,
        sums: Floats,
        squared_norms: Floats,
        probe: bool = False,
        start: Floats | None = None,
        tolerance: float = TOLERANCE,
    ) -> Floats:
        """Return the coefficients a, which overwrite `sums`.

        Args:
            sums: D′WZ, in a table from `kernels.allocate_table`.
            squared_norms: The weighted sum of squares of each column of Z, which scales its tolerance.
            probe: Also solve for the next column of `sums`, which must be zero, from a random initial value. Its
                solution is a random vector in the null space of D, which shows how the columns are redundant.
            start: The coefficients of an earlier solve, for similar columns or weights, as the initial value.
            tolerance: As `TOLERANCE`.

        Raises:
            BetahatError: If the iterations fail to converge with every preconditioner.
        """
        system = self.system
        if not system.schur_block.terms:
            sums *= system.eliminated_inverse_diagonal[:, None]
            return sums
        schur_size = system.schur_block.size
        column_count = len(squared_norms)
        initial_coefficients = self.kernels.allocate_table(schur_size, sums.shape[1])
        reference_norms = np.ones(sums.shape[1])
        reference_norms[:column_count] = np.where(squared_norms > 0, squared_norms, 1.0)
        if start is not None:
            initial_coefficients[:, :column_count] = start[-schur_size:, :column_count]
        if probe:
            draws = draw_probe_values(schur_size)
            initial_coefficients[:, column_count] = draws * np.sqrt(system.schur_inverse_diagonal)
            reference_norms[column_count] = schur_size
        with use_single_blas_thread():
            return _solve_schur_system(system, sums, initial_coefficients, tolerance**2 * reference_norms)


def _compute_scaled_norms(
    kernels: KernelBackend, row_weights: Floats, squared_tolerances: Floats, residual: Floats
) -> Floats:
    """Return each column's weighted squared norm, as a multiple of its tolerance."""
    return kernels.compute_column_products(residual, residual, row_weights) / squared_tolerances


def _solve_schur_system(system: SchurSystem, sums: Floats, coefficients: Floats, squared_tolerances: Floats) -> Floats:
    """Iterate from the initial Schur-block `coefficients`, with each preconditioner in turn. Overwrite `sums`."""
    eliminated_sums = sums[: system.eliminated_block.size]
    schur_sums = sums[system.eliminated_block.size :]
    multiply = system.multiply_complement
    residual = schur_sums - system.products.multiply_schur_rows(coefficients, eliminated_sums)
    for precondition, max_iterations in iter_preconditioners(system, sums.shape[1]):
        row_weights = system.schur_inverse_diagonal
        if isinstance(precondition, SchurInverse):  # The equations of redundant columns follow from the others.
            row_weights = precondition.mask_redundant(row_weights)
        compute_norms = partial(_compute_scaled_norms, system.kernels, row_weights, squared_tolerances)
        # If two preconditioners in a row stall this close to the tolerance, the residual is rounding error.
        started_near_tolerance = compute_norms(residual).max() <= RESIDUAL_DRIFT**2
        converged = solve_pcg(
            multiply, precondition, compute_norms, coefficients, residual, max_iterations, system.kernels
        )
        if converged or started_near_tolerance:
            # The drift of the updated residual is proportional to the coefficients, so it is usually negligible.
            drift = _compute_scaled_norms(system.kernels, system.schur_diagonal, squared_tolerances, coefficients)
            if not converged or drift.max() * DRIFT_ROUNDING**2 > 1:
                residual = schur_sums - system.products.multiply_schur_rows(coefficients, eliminated_sums)
            if compute_norms(residual).max() <= RESIDUAL_DRIFT**2:
                system.products.back_substitute(coefficients, eliminated_sums)
                schur_sums[:] = coefficients
                return sums
    raise BetahatError(
        "The fixed effects did not converge: their groups are too weakly connected, or their slope variables or "
        "weights vary too much in magnitude. Remove an effect or a slope, or write the smallest effect as a "
        "factor() term."
    )
