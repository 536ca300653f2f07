"""The matrix D′WD in block form, with its Schur complement. The package docstring defines A, B and C."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
lazy from scipy.linalg.lapack import dpotrs, dpstrf

from betahat.fixed_effects.solver.cells import EffectCodes, has_extreme_weights, invert_positive, multiply_vectors
from betahat.fixed_effects.solver.effect_block import EffectBlock, SchurProducts
from betahat.fixed_effects.solver.stored_products import StoredProducts, compute_cross_products, to_dense_matrix
from betahat.kernels.arrays import Floats, Ints, is_sorted
from betahat.kernels.backend import KernelBackend
from betahat.kernels.shuffling import draw_probe_values
lazy from betahat.fixed_effects.solver.condensed import CondensedComplement, condense_complement
lazy from betahat.fixed_effects.solver.schur_operator import SchurOperator
lazy from betahat.fixed_effects.solver.sorted_rows import SortedRows, sort_rows
lazy from betahat.fixed_effects.solver.star_graphs import StarGraph

PIVOT_TOLERANCE = 1e-10
"""A column of D is redundant if its residual on the others has at most this fraction of its squared norm."""
EXTREME_WEIGHT_PIVOT_TOLERANCE = 1e-13
"""A column that only cells of low weight identify has a pivot about as small as their share of its weight."""
MAX_SMALL_SYSTEM_SIZE = 200
NULL_EIGENVALUE = 1e-11
"""An eigenvalue of a small Schur complement, after `jacobi_scale`, is rounding error below this."""
MAX_BORDER_SIZE = 64
MAX_CONDENSED_VARIATION_SHARE = 0.8
"""If more pairs of a group's rows differ in the second effect, the stars of its slopes cost more than its rows do."""
MIN_DIAGONAL_SHARE = 1e-3
"""Bounds the Jacobi scaling of a column of D that the eliminated effect spans, whose residual is rounding error."""
MAX_STORED_ELEMENTS_PER_ROW = 1 / 4
"""Up to this size of B, a product with it costs less than a pass over the rows."""
MAX_UNSORTED_ELEMENTS_PER_ROW = 2
"""Up to this size of B, the few products of a small system cost less than sorting the rows."""
SORTEDNESS_ROWS = 64
"""If this many evenly spaced rows are in order, sorting the rest is cheap or unnecessary."""


@dataclass(frozen=True, eq=False)
class SchurInverse:
    """A generalized inverse of the Schur complement, from the Cholesky factor of its `kept` rows and columns."""

    kept: Ints
    factor: Floats

    def __call__(self, right_hand_side: Floats) -> Floats:
        solution = np.zeros(right_hand_side.shape)
        if len(self.kept):
            solution[self.kept], _ = dpotrs(self.factor, right_hand_side[self.kept])
        return solution

    def mask_redundant(self, values: Floats) -> Floats:
        """Return `values` with zeros for the redundant columns."""
        result = np.zeros(len(values))
        result[self.kept] = values[self.kept]
        return result


class SchurSystem:
    """The two blocks of D, and the products between them, which are computed on first use.

    Attributes:
        eliminated_inverse_diagonal: The diagonal of A⁻.
        schur_diagonal: The diagonal of C.
        schur_inverse_diagonal: Its reciprocals, with 0 for 0.
    """

    def __init__(
        self,
        eliminated_block: EffectBlock,
        schur_block: EffectBlock,
        weights: Floats | None,
        kernels: KernelBackend,
        previous: SchurSystem | None = None,
    ) -> None:
        """`previous` is a system of the same blocks with other weights, whose sorted rows are reused."""
        self._sorted_rows: SortedRows | None = None if previous is None else previous._sorted_rows
        self.eliminated_block = eliminated_block
        self.schur_block = schur_block
        self.weights = weights
        self.kernels = kernels
        self.eliminated_inverse_diagonal = invert_positive(np.concatenate([[], *eliminated_block.squared_norms]))
        self.schur_diagonal = np.concatenate([[], *schur_block.squared_norms])
        self.schur_inverse_diagonal = invert_positive(self.schur_diagonal)
        self._has_few_columns = schur_block.size <= MAX_SMALL_SYSTEM_SIZE

    @property
    def needs_pivoting(self) -> bool:
        """Whether to factorize the Schur complement before trying any iterations.

        Slopes can be redundant up to the rounding of their variables, which only a factorization detects.
        """
        return self._has_few_columns and self.has_slopes

    @cached_property
    def is_small(self) -> bool:
        """Whether to store the Schur complement as a dense matrix, and to invert it."""
        return self._has_few_columns and not self.has_slopes

    @cached_property
    def is_stored(self) -> bool:
        """Whether products use B and C as matrices, and not the compiled operator."""
        elements_per_row = self.eliminated_block.size * self.schur_block.size / self.schur_block.row_count
        if not self.kernels.is_compiled or elements_per_row <= MAX_STORED_ELEMENTS_PER_ROW:
            return True
        if not self._has_few_columns or elements_per_row > MAX_UNSORTED_ELEMENTS_PER_ROW:
            return False
        sampled_codes = self.eliminated_block.terms[0].codes[:: self.schur_block.row_count // SORTEDNESS_ROWS | 1]
        return not is_sorted(sampled_codes)

    @cached_property
    def has_slopes(self) -> bool:
        return any(term.values is not None for term in (*self.eliminated_block.terms, *self.schur_block.terms))

    @property
    def sorted_rows(self) -> SortedRows:
        if self._sorted_rows is None:
            group_weights = self.eliminated_block.squared_norms[0]
            group_sizes = group_weights if self.weights is None else None
            eliminated = EffectCodes(self.eliminated_block.terms[0].codes, len(group_weights), (), group_sizes)
            schur_codes = [term.codes for term in self.schur_block.terms]
            self._sorted_rows = sort_rows(eliminated, schur_codes, self.schur_block.size, self.kernels)
        return self._sorted_rows

    @cached_property
    def cross_products(self) -> Any:
        """B, as a dense or sparse array."""
        return compute_cross_products(self.eliminated_block, self.schur_block, self.weights, self.kernels)

    @cached_property
    def schur_block_gram(self) -> Any:
        """C, as a dense or sparse array."""
        return compute_cross_products(self.schur_block, self.schur_block, self.weights, self.kernels)

    @cached_property
    def compiled_operator(self) -> SchurOperator:
        blocks = self.eliminated_block, self.schur_block
        return SchurOperator(self.sorted_rows, *blocks, self.weights, self.eliminated_inverse_diagonal)

    @cached_property
    def products(self) -> SchurProducts:
        return self._stored_products if self.is_stored else self.compiled_operator

    @property
    def _stored_products(self) -> StoredProducts:
        return StoredProducts(self.eliminated_inverse_diagonal[:, None], self.cross_products, self.schur_block_gram)

    @cached_property
    def condensed_complement(self) -> CondensedComplement | None:
        """A faster form of the Schur complement than `products` has, if the effects allow one."""
        large_effect, *border_effects = (basis.squared_norms for basis in self.schur_block.bases)
        border_sizes = [len(norms) for effect in border_effects for norms in effect]
        has_narrow_border = len(border_sizes) <= 1 and sum(border_sizes) <= MAX_BORDER_SIZE
        if self.is_stored or self._has_few_columns or not has_narrow_border:
            return None
        rows = self.sorted_rows
        _, *eliminated_slopes = self.compiled_operator.eliminated_values
        if eliminated_slopes and rows.estimate_variation_shares()[0] > MAX_CONDENSED_VARIATION_SHARE:
            return None
        weighted_values = self.compiled_operator.weighted_values[: len(large_effect)]
        border = rows.codes[-1] if border_sizes else None, sum(border_sizes)
        complement = condense_complement(rows, rows.codes[0], weighted_values, large_effect, *border)
        _, *inverse_diagonals = self.eliminated_block.split_by_term(self.eliminated_inverse_diagonal)
        for slope, inverse_diagonal in zip(eliminated_slopes, inverse_diagonals, strict=True):
            products = [multiply_vectors(slope, values) for values in weighted_values]
            complement += condense_complement(rows, rows.codes[0], products, large_effect, *border, inverse_diagonal)
        return complement

    @cached_property
    def jacobi_scale(self) -> Floats:
        """The reciprocals of the diagonal of the Schur complement, or of an estimate of it."""
        inverse_diagonal = self.schur_inverse_diagonal
        condensed = self.condensed_complement
        if self.is_small or condensed is not None:
            diagonal = self._small_complement.diagonal() if condensed is None else condensed.diagonal
            return np.asarray(inverse_diagonal / np.maximum(diagonal * inverse_diagonal, MIN_DIAGONAL_SHARE))
        if len(self.schur_block.terms) == 1:
            return inverse_diagonal
        if not (self.is_stored or self.has_slopes):
            shares_by_term = np.clip(self.sorted_rows.estimate_variation_shares(), MIN_DIAGONAL_SHARE, 1)
            return np.asarray(inverse_diagonal / shares_by_term.repeat(np.diff(self.schur_block.term_offsets)))
        # Estimate each term's mean ratio to the diagonal of C from a product with random signs (Hutchinson, 1989).
        vectors = self.kernels.allocate_table(self.schur_block.size, 1)
        signs = np.sign(draw_probe_values(vectors.size)).reshape(vectors.shape)
        vectors[:] = signs * np.sqrt(inverse_diagonal)[:, None]
        estimates = np.vecdot(vectors, self.multiply_complement(vectors)) / vectors.shape[1]
        return np.concatenate(
            [
                scale / max(shares.sum() / np.count_nonzero(scale), MIN_DIAGONAL_SHARE) if scale.any() else scale
                for scale, shares in zip(
                    *map(self.schur_block.split_by_term, (inverse_diagonal, estimates)), strict=True
                )
            ]
        )

    @cached_property
    def inverse(self) -> SchurInverse:
        """The pivoted Cholesky factorization of the Schur complement, which also reveals its rank."""
        column_scale = np.sqrt(self.schur_inverse_diagonal)
        complement = self._compute_complement() * column_scale * column_scale[:, None]
        tolerance = EXTREME_WEIGHT_PIVOT_TOLERANCE if has_extreme_weights(self.weights) else PIVOT_TOLERANCE
        if complement.diagonal().max() <= tolerance:  # LAPACK accepts the first pivot, however small.
            return SchurInverse(np.zeros(0, np.intp), np.zeros((0, 0)))
        factor, pivot_order, rank, _ = dpstrf(complement, tol=tolerance)
        kept = pivot_order[:rank] - 1
        return SchurInverse(kept, np.asfortranarray(factor[:rank, :rank] / column_scale[kept]))

    def compute_pseudoinverse(self) -> Floats:
        """Return a generalized inverse of a small Schur complement. Unlike `inverse`, it needs no SciPy.

        It omits the null space, in which the solution would otherwise grow by amplified rounding errors.
        """
        scales = np.sqrt(self.jacobi_scale)[:, None]
        eigenvalues, eigenvectors = np.linalg.eigh(self._small_complement * scales * scales.T)
        first = eigenvalues.searchsorted(NULL_EIGENVALUE)
        root = eigenvectors[:, first:] * scales / np.sqrt(eigenvalues[first:])
        return np.asarray(root.dot(root.T))

    def build_products(self) -> tuple[SchurProducts, Floats | CondensedComplement | None]:
        """Compute now what a solve would otherwise compute on first use."""
        return self.products, self._small_complement if self.is_small else self.condensed_complement

    def merge_parallel_edges(self) -> None:
        """Prepare effects without slopes for many products. Weakly connected groups have few distinct neighbors."""
        if self.condensed_complement is not None:
            self.condensed_complement = self.condensed_complement.merge_parallel_edges()

    def build_star_graph(self, term_index: int) -> StarGraph:
        """Return the bipartite graph of the eliminated effect and a constant term of the Schur block."""
        condensed = self.condensed_complement
        if condensed is None or term_index or self.has_slopes:
            rows = self.sorted_rows
            group_weights = self.schur_block.squared_norms[term_index]
            weights = self.compiled_operator.weighted_values[term_index]
            condensed = condense_complement(rows, rows.codes[term_index], [weights], [group_weights])
        return condensed.concatenate_stars()

    def multiply_complement(self, coefficients: Floats) -> Floats:
        if self.is_small:
            return np.asarray(self._small_complement.dot(coefficients))
        if self.condensed_complement is None:
            return self.products.multiply_schur_rows(coefficients)
        return self.condensed_complement.multiply(coefficients)

    @cached_property
    def _small_complement(self) -> Floats:
        """Each effect's block is a Laplacian, so its diagonal follows from its other entries, without cancellation."""
        complement = self._compute_complement()
        np.fill_diagonal(complement, 0)
        blocks = [complement[start:stop, start:stop] for start, stop in pairwise(self.schur_block.term_offsets)]
        np.fill_diagonal(complement, -np.concatenate([block.sum(1) for block in blocks]))
        return complement

    def _compute_complement(self) -> Floats:
        """Return the Schur complement as a dense matrix."""
        products = self.products if self._has_few_columns else self._stored_products
        return to_dense_matrix(self.schur_block_gram) - products.compute_explained_gram()
