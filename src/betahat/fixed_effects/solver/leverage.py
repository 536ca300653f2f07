"""The fixed effects' exact contribution to the leverage of a row d of D: d′(D′WD)⁻d.

In the package's notation, with M = −A⁻B and the Schur complement S, the block inverse is

    (D′WD)⁻ = [A⁻ + M S⁻ M′   M S⁻]
              [S⁻ M′          S⁻  ].

A row belongs to one group of the eliminated effect, so only the within-group entries of the first block are needed.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from betahat import limits
from betahat.errors import BetahatError
from betahat.fixed_effects.solver.cells import multiply_optional, multiply_vectors
from betahat.fixed_effects.solver.schur_system import SchurSystem
from betahat.kernels.arrays import Floats
from betahat.kernels.types import EffectTerm


class InverseSubmatrix(NamedTuple):
    """A summand of the submatrix of (D′WD)⁻ for two terms, with `row_term <= column_term`."""

    row_term: int
    column_term: int
    values: Floats
    """The diagonal if both terms belong to the eliminated effect, and otherwise the full matrix."""


class EffectLeverage(NamedTuple):
    """Computes d′(D′WD)⁻d for each row of the terms that it is called with."""

    submatrices: Sequence[InverseSubmatrix]

    def __call__(self, terms: Sequence[EffectTerm]) -> Floats:
        leverage = np.zeros(len(terms[0].codes))
        for row_term, column_term, values in self.submatrices:
            left = terms[row_term]
            right = terms[column_term]
            entries = values[left.codes] if values.ndim == 1 else values[left.codes, right.codes]
            multiplicity = 1 if row_term == column_term else 2
            leverage += multiply_optional(entries, multiply_vectors(left.values, right.values)) * multiplicity
        return leverage


def build_effect_leverage(system: SchurSystem) -> EffectLeverage:
    """Compute the entries of (D′WD)⁻ that leverages depend on.

    Raises:
        BetahatError: If S⁻ or M S⁻ would exceed its size limit.
    """
    eliminated_block = system.eliminated_block
    schur_block = system.schur_block
    diagonals = eliminated_block.split_by_term(system.eliminated_inverse_diagonal)
    submatrices = [InverseSubmatrix(term, term, diagonal) for term, diagonal in enumerate(diagonals)]
    if not schur_block.terms:
        return EffectLeverage(submatrices)
    if schur_block.size > limits.COLUMNS or eliminated_block.size * schur_block.size > limits.LEVERAGE_ELEMENTS:
        raise BetahatError(
            "HC2, HC3 and influence measures need exact leverages, which cost too much to compute with "
            f"{eliminated_block.size:,} groups in the largest fixed effect and {schur_block.size:,} in the others. "
            f"The limits are {limits.COLUMNS:,} for the second number and {limits.LEVERAGE_ELEMENTS:,} for the "
            "product of the two. Use HC1 or clustered standard errors."
        )

    schur_inverse = system.inverse(np.eye(schur_block.size))
    multipliers = system.cross_products * -system.eliminated_inverse_diagonal[:, None]
    off_diagonal_block = multipliers @ schur_inverse
    if not isinstance(multipliers, np.ndarray):
        multipliers = multipliers.tocsr()
    rows_by_term = [*eliminated_block.split_by_term(off_diagonal_block), *schur_block.split_by_term(schur_inverse)]
    for row_term, rows in enumerate(rows_by_term):
        for column_term, (start, stop) in enumerate(pairwise(eliminated_block.term_offsets)):
            if row_term <= column_term:
                diagonal = (multipliers[start:stop] * rows).sum(1)
                submatrices.append(InverseSubmatrix(row_term, column_term, diagonal))
        for column_term, transposed in enumerate(schur_block.split_by_term(rows.T), len(eliminated_block.terms)):
            if row_term <= column_term:
                submatrices.append(InverseSubmatrix(row_term, column_term, transposed.T))
    return EffectLeverage(submatrices)
