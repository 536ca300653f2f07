"""Auxiliary regressions of a function of the residuals on the regressors and extra columns, from one Gram matrix."""

from collections.abc import Callable, Sequence
from functools import partial
from math import sqrt
from operator import add
from typing import NamedTuple

import numpy as np

from betahat.design.partition import RowRange
from betahat.estimate import LeastSquaresEstimate, get_score_basis, iter_residual_blocks
from betahat.kernels.arrays import Floats
from betahat.linalg.block import Block
from betahat.linalg.factorization import compute_projection_coordinates
from betahat.linalg.solution import LeastSquaresSolution

COLLINEARITY_TOLERANCE = 1e-11
"""A column is dropped if its residual on the others has less than this fraction of its sum of squares."""
ExtraColumnFunction = Callable[[Block, Floats], Sequence[Floats]]
"""Maps a block from `iter_residual_blocks`, and its residuals, to columns whose mean squares are not far below 1."""


class AuxiliaryMoments(NamedTuple):
    """The mean cross-products of [1, extra columns, orthonormal regressors]."""

    gram: Floats
    extra_column_count: int

    def compute_r_squared(self, target: int, added: Sequence[int], *, constant: bool) -> tuple[float, int]:
        """Regress the extra column `target` on the regressors and on the extra columns `added`.

        Returns:
            The uncentred R², which is NaN if the target or the design is zero, and the rank of the design.
        """
        columns = [0] if constant else []
        columns += range(1 + self.extra_column_count, len(self.gram))
        columns += (1 + index for index in added)
        # No column is scaled up, so that one that holds only rounding error stays below the tolerance.
        scale = np.sqrt(np.maximum(self.gram.diagonal()[columns], 1))
        scaled_gram = self.gram[columns][:, columns] / scale / scale[:, None]
        cross_products = self.gram[columns, 1 + target] / scale
        coordinates = compute_projection_coordinates(scaled_gram, cross_products, COLLINEARITY_TOLERANCE)
        rank = len(coordinates)
        mean_square = self.gram[1 + target, 1 + target]
        if not rank or mean_square < COLLINEARITY_TOLERANCE**2:
            return np.nan, rank
        return min(float(coordinates @ coordinates / mean_square), 1.0), rank


def accumulate_auxiliary_moments(
    estimate: LeastSquaresEstimate,
    solution: LeastSquaresSolution,
    build_extra_columns: ExtraColumnFunction,
    extra_column_count: int,
    *,
    weighted: bool,
) -> AuxiliaryMoments:
    """Accumulate the moments of the extra columns and of the regressors of `solution`, in one pass.

    Analytic weights apply only if `weighted`. Frequency weights always apply.
    """
    weighted = weighted or estimate.spec.has_frequency_weights
    map_function = partial(_compute_block_gram, solution, build_extra_columns, extra_column_count, weighted)
    gram, _ = estimate.sample.reduce_blocks(map_function, add, solution.shift, solution.is_double_double)
    basis = compute_unit_variance_basis(estimate, solution)
    regressor_start = 1 + extra_column_count
    transform = np.zeros((len(gram), regressor_start + basis.shape[1]))
    transform[:regressor_start, :regressor_start] = np.eye(regressor_start)
    transform[0, regressor_start:] = basis[0]
    transform[regressor_start:, regressor_start:] = basis[1:]
    return AuxiliaryMoments(transform.T @ (gram / gram[0, 0]) @ transform, extra_column_count)


def compute_unit_variance_basis(estimate: LeastSquaresEstimate, solution: LeastSquaresSolution) -> Floats:
    """Return the matrix that maps a block from `iter_residual_blocks` to orthogonal regressors of mean square 1."""
    return get_score_basis(solution) * sqrt(estimate.moments.gram[0, 0])


def _compute_block_gram(
    solution: LeastSquaresSolution,
    build_extra_columns: ExtraColumnFunction,
    extra_column_count: int,
    weighted: bool,
    full_block: Block,
    _: RowRange,
) -> Floats:
    gram = np.zeros(())
    for chunk in full_block.iter_chunks(4 * extra_column_count):
        for block, residuals in iter_residual_blocks(chunk, solution):
            shift = np.concatenate([np.zeros(extra_column_count), block.shift])
            augmented = block._replace(
                dense=[*build_extra_columns(block, residuals), *block.dense], shift=shift, low=()
            )
            root_weights = (block if weighted else block._replace(weights=None)).compute_root_weights()
            gram = gram + augmented.compute_gram(root_weights)
    return gram
