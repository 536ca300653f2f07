"""Products with the blocks of D′WD from stored matrices, for small data or few groups."""

from itertools import product
from typing import Any, NamedTuple

import numpy as np

from betahat.fixed_effects.solver.cells import multiply_vectors
from betahat.fixed_effects.solver.effect_block import EffectBlock
from betahat.kernels.arrays import Floats
from betahat.kernels.backend import KernelBackend, map_vectors

# A matrix of cross-products is stored densely up to this size.
DENSE_ELEMENTS_PER_ROW = 16
DENSE_BASE_ELEMENTS = 1 << 16
MAX_DENSE_ELEMENTS = 1 << 28


class StoredProducts(NamedTuple):
    """`SchurProducts` from A⁻, as a column, and from B and C, as dense or sparse arrays."""

    inverse_diagonal: Floats
    cross_products: Any
    schur_block_gram: Any

    def multiply_schur_rows(self, coefficients: Floats, eliminated_sums: Floats | None = None) -> Floats:
        remaining_sums = (0 if eliminated_sums is None else eliminated_sums) - self.cross_products @ coefficients
        product: Floats = self.cross_products.T @ (remaining_sums * self.inverse_diagonal)
        product += self.schur_block_gram @ coefficients
        return product

    def back_substitute(self, coefficients: Floats, eliminated_sums: Floats) -> None:
        eliminated_sums -= self.cross_products @ coefficients
        eliminated_sums *= self.inverse_diagonal

    def compute_explained_gram(self) -> Floats:
        scaled_products = self.cross_products * np.sqrt(self.inverse_diagonal)
        return to_dense_matrix(scaled_products.T @ scaled_products)


def compute_cross_products(
    left: EffectBlock, right: EffectBlock, weights: Floats | None, kernels: KernelBackend
) -> Any:
    """Return left′ W right, as a sparse array if a dense one would be large relative to the data."""
    max_elements = min(DENSE_ELEMENTS_PER_ROW * left.row_count + DENSE_BASE_ELEMENTS, MAX_DENSE_ELEMENTS)
    if left.size * right.size > max_elements:
        return (left.to_sparse_matrix(weights).T @ right.to_sparse_matrix()).tocsr()
    result = np.empty((left.size, right.size))
    submatrices = [right.split_by_term(rows.T) for rows in left.split_by_term(result)]

    def fill_submatrix(term_indices: tuple[int, int]) -> None:
        left_index, right_index = term_indices
        left_term = left.terms[left_index]
        right_term = right.terms[right_index]
        submatrix = submatrices[left_index][right_index].T
        if left_term is right_term:
            submatrix[:] = np.diag(left.squared_norms[left_index])
            return
        flat_indices = left_term.codes * submatrix.shape[1] + right_term.codes
        products = multiply_vectors(weights, left_term.values, right_term.values)
        submatrix[:] = kernels.sum_by_group(flat_indices, products, submatrix.size).reshape(submatrix.shape)

    term_pairs = list(product(range(len(left.terms)), range(len(right.terms))))
    map_vectors(kernels, fill_submatrix, term_pairs, left.row_count)
    return result


def to_dense_matrix(matrix: Any) -> Floats:
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()
