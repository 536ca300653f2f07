"""Blocks of columns of D, and the products between them."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, Protocol

import numpy as np
lazy from scipy.sparse import csr_array

from betahat.fixed_effects.solver.cells import GroupBasis, multiply_vectors
from betahat.kernels.arrays import Floats
from betahat.kernels.types import EffectTerm


class EffectBlock:
    """The terms of some effects. The block has a column for each group of each term, in that order.

    Attributes:
        squared_norms: For each term, the weighted sums of squares of its columns.
        term_offsets: The first column of each term, followed by `size`.
        size: The column count.
    """

    def __init__(self, terms: Sequence[EffectTerm], bases: Sequence[GroupBasis]) -> None:
        self.terms = terms
        self.bases = bases
        self.squared_norms = [norms for basis in bases for norms in basis.squared_norms]
        self.term_offsets = [0, *accumulate(map(len, self.squared_norms))]
        self.size = self.term_offsets[-1]

    @property
    def row_count(self) -> int:
        return len(self.terms[0].codes)

    def split_by_term(self, table: Floats) -> list[Floats]:
        """Split a table with a row for each column of the block into one view per term."""
        return [
            table[start : start + len(norms)]
            for start, norms in zip(self.term_offsets, self.squared_norms, strict=False)
        ]

    def to_sparse_matrix(self, weights: Floats | None = None) -> Any:
        """Return the block as a CSR array, with each row multiplied by its weight."""
        indices = np.column_stack(
            [term.codes + offset for term, offset in zip(self.terms, self.term_offsets, strict=False)]
        )
        values = np.ones(indices.shape)
        for column, term in zip(values.T, self.terms, strict=True):
            if (weighted_values := multiply_vectors(weights, term.values)) is not None:
                column[:] = weighted_values
        row_pointers = np.arange(0, indices.size + 1, len(self.terms))
        return csr_array((values.ravel(), indices.ravel(), row_pointers), (len(indices), self.size))


class SchurProducts(Protocol):
    """The steps of block elimination, in the package's notation. The arguments are tables."""

    def multiply_schur_rows(self, coefficients: Floats, eliminated_sums: Floats | None = None) -> Floats:
        """Return C a₂ + B′a₁, where a₁ = A⁻(b₁ − B a₂). Without b₁, this is the product with the Schur complement."""

    def back_substitute(self, coefficients: Floats, eliminated_sums: Floats) -> None:
        """Overwrite b₁ with a₁ = A⁻(b₁ − B a₂)."""

    def compute_explained_gram(self) -> Floats:
        """Return B′A⁻B as a dense matrix."""
