"""The sandwich covariances of several outcomes, from one pass over their scores.

Outcomes with the same rows and regressors share all of a covariance except its meat: the correction, the degrees of
freedom and the degenerate directions. One outcome's covariance is therefore a template for the others.
"""

from collections.abc import Sequence
from functools import partial, reduce
from math import prod
from operator import add
from typing import NamedTuple

import numpy as np

from betahat.covariance.base import CovarianceEstimate, CovarianceEstimator
from betahat.covariance.classical import Classical
from betahat.covariance.clustered import Clustered, iter_signed_intersections
from betahat.covariance.corrections import requires_leverage
from betahat.covariance.robust import Robust
from betahat.covariance.score_sums import sum_rows_by_group
from betahat.covariance.sparse_meat import MAX_PASS_ELEMENTS
from betahat.design.blocks import to_dense_block
from betahat.design.partition import RowRange
from betahat.estimate import ScoreModel
from betahat.formula.model import GroupKey
from betahat.kernels.arrays import CACHE_LINE_FLOATS, Floats, Ints, round_up
from betahat.kernels.parallel import split_range
from betahat.linalg.block import Block
from betahat.linalg.solution import LeastSquaresSolution

MAX_SHARED_COLUMNS = 64
"""With more columns, a pass for each outcome is faster, since it keeps dummies sparse."""
MAX_COLUMNS_PER_OUTCOME = 8
"""A shared pass also sums X′X by cluster, which fewer outcomes do not repay."""
TILE_ELEMENTS = 1 << 16
TILES_PER_TASK = 16


class _OutcomeScores(NamedTuple):
    """Forms the scores of m outcomes from a block of the joint Z. X is its constant and its other K − 1 columns."""

    outcome_indices: Sequence[int]
    """Among the columns of the joint Z after the constant."""
    regressor_start: int
    """The index, among the same columns, at which X continues."""
    residual_coefficients: Floats
    """Shape (m, K). The residuals of outcome j are that outcome plus X @ row j."""

    def split_block(self, block: Block) -> tuple[list[Floats], Floats]:
        """Return the columns of X after the constant, followed by the outcomes, and their shifts."""
        block = to_dense_block(block)
        indices = [*range(self.regressor_start, len(block.dense)), *self.outcome_indices]
        return [block.dense[index] for index in indices], block.shift[indices]

    def add_by_group(self, block: Block, codes: Ints, table: Floats) -> None:
        """Add each group's X′WX and X′WY. Its scores are linear in them."""
        out = table.reshape(len(table), -1, self.residual_coefficients.shape[1], CACHE_LINE_FLOATS)
        block.kernels.add_group_products(*self.split_block(block), block.get_row_weights(), codes, out)

    def sum_outer_products(self, has_frequency_weights: bool, block: Block, _: RowRange) -> Floats:
        """Return the upper triangles of the HC0 meats, of shape (m, K (K + 1) / 2)."""
        # Each repeat of a row has its own score, so a frequency weight enters the meat unsquared.
        scale = block.compute_root_weights() if has_frequency_weights else block.get_row_weights()
        return block.kernels.sum_score_products(*self.split_block(block), scale, self.residual_coefficients)


def count_outcomes_per_pass(
    estimator: CovarianceEstimator, template: CovarianceEstimate, model: ScoreModel, outcome_count: int
) -> int:
    """Return how many of `outcome_count` outcomes one pass can hold; 0 if each should have a pass of its own."""
    column_count = len(model.solution.coefficients)
    if type(estimator) is Classical:
        return MAX_PASS_ELEMENTS
    if column_count > MAX_SHARED_COLUMNS:
        return 0
    if type(estimator) is Robust and not requires_leverage(estimator.kind):
        return MAX_PASS_ELEMENTS
    if type(estimator) is not Clustered:
        return 0
    cluster_count = min(prod(template.clusters.values()), model.sample_statistics.used_count)
    line_count = MAX_PASS_ELEMENTS // (cluster_count * column_count * CACHE_LINE_FLOATS)
    pass_size = max(min(line_count * CACHE_LINE_FLOATS - column_count + 1, outcome_count), 0)
    is_faster = model.sample.source.is_streamed or pass_size * MAX_COLUMNS_PER_OUTCOME >= column_count
    return pass_size if is_faster else 0


def compute_shared_covariances(
    estimator: CovarianceEstimator,
    template: CovarianceEstimate,
    joint_model: ScoreModel,
    solutions: dict[int, LeastSquaresSolution],
) -> list[CovarianceEstimate]:
    """Return the covariance of each of `solutions`.

    Args:
        estimator: One for which `count_outcomes_per_pass` is at least the number of `solutions`.
        template: The covariance of another outcome, whose fit is not perfect.
        joint_model: The scores of that outcome, but with the joint sample of `solutions`.
        solutions: Maps indices of the joint outcomes to float64 solutions that shift the regressors alike.
    """
    if isinstance(estimator, Classical):
        dispersions = np.array([solution.ss_residual for solution in solutions.values()]) / joint_model.df_residual
        return _replace_matrix(template, dispersions[:, None, None] * np.eye(len(template.matrix)))
    first_solution = next(iter(solutions.values()))
    joint_outcome_count = joint_model.sample.design.layout.column_count - len(first_solution.coefficients) + 1
    shift = np.append(np.zeros(joint_outcome_count), first_solution.shift[1:])
    shift[[*solutions]] = [solution.shift[0] for solution in solutions.values()]
    joint_model = joint_model._replace(solution=first_solution._replace(shift=shift))
    residual_coefficients = np.delete([solution.residual for solution in solutions.values()], 1, axis=1)
    scores = _OutcomeScores([*solutions], joint_outcome_count, np.ascontiguousarray(residual_coefficients))
    if isinstance(estimator, Clustered):
        intersections = iter_signed_intersections(estimator.keys)
        meats = reduce(add, (sign * _compute_cluster_meats(joint_model, scores, key) for sign, key in intersections))
    else:
        meats = _compute_robust_meats(joint_model, scores)
    meats = _expand_triangles(meats, residual_coefficients.shape[1])

    bases = np.delete([solution.basis for solution in solutions.values()], 1, axis=1)
    if template.indefinite is not None:  # the last note reports the template's own repair
        template = template._replace(indefinite=None, notes=template.notes[:-1])
    covariances = _replace_matrix(template, bases.mT @ meats @ bases * template.correction)
    is_multiway = len(template.clusters) > 1
    return [covariance.repair_indefinite() for covariance in covariances] if is_multiway else covariances


def _replace_matrix(template: CovarianceEstimate, matrices: Floats) -> list[CovarianceEstimate]:
    _, *other_fields = template
    return [CovarianceEstimate._make((matrix, *other_fields)) for matrix in matrices]


def _compute_cluster_meats(model: ScoreModel, scores: _OutcomeScores, key: GroupKey) -> Floats:
    """Return the upper triangle of each outcome's meat, with shape (m, K (K + 1) / 2)."""
    outcome_count, size = scores.residual_coefficients.shape
    padded_count = round_up(size + outcome_count, CACHE_LINE_FLOATS)
    sums = sum_rows_by_group(model, key, scores.add_by_group, size * padded_count).sums

    def sum_tile(bounds: tuple[int, int]) -> Floats:
        lines = sums[slice(*bounds)].reshape(-1, padded_count // CACHE_LINE_FLOATS, size, CACHE_LINE_FLOATS)
        products = lines.swapaxes(1, 2).reshape(-1, padded_count)
        cluster_scores = products[:, :size] @ scores.residual_coefficients.T
        cluster_scores += products[:, size : size + outcome_count]
        cluster_scores = cluster_scores.reshape(-1, size, outcome_count)
        return np.vstack([np.einsum("gm,gkm->km", cluster_scores[:, a], cluster_scores[:, a:]) for a in range(size)])

    def sum_tiles(bounds: tuple[int, int]) -> Floats:
        return reduce(add, map(sum_tile, tiles[slice(*bounds)]))

    tiles = split_range(len(sums), TILE_ELEMENTS // sums.shape[1] + 1)
    return reduce(add, model.sample.design.kernels.map_items(sum_tiles, split_range(len(tiles), TILES_PER_TASK))).T


def _compute_robust_meats(model: ScoreModel, scores: _OutcomeScores) -> Floats:
    """Return the upper triangles, as `_compute_cluster_meats` does."""
    sum_block = partial(scores.sum_outer_products, model.spec.has_frequency_weights)
    triangles, _ = model.sample.reduce_blocks(sum_block, add, model.solution.shift)
    return np.asarray(triangles)


def _expand_triangles(triangles: Floats, size: int) -> Floats:
    matrices = np.empty((len(triangles), size, size))
    first, second = np.triu_indices(size)
    matrices[:, first, second] = triangles
    matrices[:, second, first] = triangles
    return matrices
