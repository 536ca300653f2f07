"""Drop exactly collinear columns, as in the dummy variable trap, without a double-double Gram matrix.

Float64 cross-products resolve a residual only to 10⁻⁸ of its column's norm, which is too coarse to call it zero. They
do give the coefficients of a suspected dependency to full precision, and the rows then give its residual directly.
"""

from collections.abc import Mapping

import numpy as np

from betahat.kernels.arrays import Floats, Ints
from betahat.kernels.double_double import DoubleDouble
from betahat.linalg.block import Block
from betahat.linalg.factorization import InputRounding, OrthonormalBasis, RankTolerance
from betahat.linalg.moments import Moments

PIVOT_ROUNDING = 2.0**-44
"""Bounds the rounding error of a pivot, relative to the squared norms of the terms that cancel in it."""
COEFFICIENT_ROUNDING = 2.0**-34
"""A term of a dependency whose norm is below this fraction of the largest is rounding error."""


def orthonormalize_without_aliases(gram: Floats, columns: Ints) -> OrthonormalBasis:
    """Orthonormalise `columns` by Gram-Schmidt, dropping each one whose pivot may be zero."""
    submatrix = gram[np.ix_(columns, columns)]
    norms = np.sqrt(submatrix.diagonal())
    basis = np.zeros(submatrix.shape)  # by row, and zero for a dropped column
    aliases = {}
    for index, column in enumerate(columns.tolist()):
        earlier = basis[:index, :index]
        coordinates = earlier @ submatrix[index, :index]
        combination = np.append(-coordinates @ earlier, 1.0)
        pivot = submatrix[index, index] - coordinates @ coordinates
        terms = np.abs(combination) * norms[: index + 1]
        if pivot > PIVOT_ROUNDING * (terms @ terms):
            basis[index, : index + 1] = combination / np.sqrt(pivot)
        else:
            aliases[column] = np.zeros(len(gram))
            aliases[column][columns[: index + 1]] = combination * (terms > COEFFICIENT_ROUNDING * terms.max())
            aliases[column][column] = 1.0
    is_kept = basis.diagonal() != 0
    matrix = np.zeros((len(gram), np.count_nonzero(is_kept)))
    matrix[columns] = basis[is_kept].T
    return OrthonormalBasis(matrix, columns[is_kept], aliases)


def sum_squared_residuals(combinations: Floats, block: Block) -> Floats:
    """Return the weighted sum of squares of Z @ c for each column c of `combinations`."""
    has_low_parts = any(low is not None for low in (*block.low, *(term.low for term in block.sparse)))
    matrix = DoubleDouble.from_value(combinations) if has_low_parts else combinations
    sums = np.zeros(combinations.shape[1])
    for chunk in block.iter_chunks(1 + len(block.dense) + len(sums)):
        residuals = chunk.multiply_matrix(matrix)
        sums += np.vecdot(residuals, residuals if chunk.weights is None else residuals * chunk.weights)
    return sums


def are_aliases_exact(
    aliases: Mapping[int, Floats], squared_residuals: Floats, moments: Moments, rounding: InputRounding
) -> bool:
    """Whether the double-double solver would drop each of `aliases` too, since its residuals can only be smaller."""
    gram = moments.gram
    centred_norms = np.sqrt(np.abs(gram.diagonal() - gram[0] ** 2 / gram[0, 0]))
    unshifted_gram = moments.with_shift(0 * moments.shift).gram
    tolerance = RankTolerance(rounding, unshifted_gram, np.sqrt(gram.diagonal()), centred_norms)
    return all(map(tolerance.is_collinear, aliases.values(), squared_residuals, aliases, strict=True))
