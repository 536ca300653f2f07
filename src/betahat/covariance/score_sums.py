"""Sums of scores by group, and the cluster meat S′S, where S has one row of sums for each cluster.

A score here is weight × residual × row of Z; multiplying by `get_score_basis` gives θ. S is a dense table if it is
small. Otherwise `sparse_meat` computes the meat.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import prod
from operator import add
from typing import Any

import numpy as np

from betahat.design.evaluate import get_group_codes
from betahat.design.groups import GroupCodes, mark_observed_codes
from betahat.design.keyed_sums import KeyedSums, LocalSums, concatenate_keys
from betahat.design.partition import RowRange
from betahat.design.row_filter import FilteredBlock
from betahat.estimate import ScoreModel, get_score_basis, iter_score_blocks
from betahat.formula.model import GroupKey
from betahat.io.columns import Column
from betahat.kernels.arrays import Floats, Ints, allocate_aligned_zeros, round_up
from betahat.kernels.parallel import limit_blas_threads
from betahat.linalg.block import Block
from betahat.linalg.solution import LeastSquaresSolution
lazy from betahat.covariance.sparse_meat import compute_sparse_meat
lazy from betahat.fixed_effects.within import WithinTransform

MAX_TABLE_ELEMENTS = 1 << 22
"""S is sparse if clusters × columns exceeds this."""
MAX_STREAMED_COLUMNS = 64
"""A stream's clusters are not counted in advance, so its S is sparse if it has more columns than this."""
MAX_COMBINATIONS_PER_ROW = 16
MIN_ROWS_PER_GRID_CELL = 4
"""With at least 2, `intersect_groups` numbers all cells of the grid, in row-major order."""

type GroupAccumulator = Callable[[Block, Ints, Floats], None]
"""Takes a block, the group codes of its rows and a groups × columns table, and adds to the table in place."""
type _RowAccumulator = Callable[[Block, RowRange, Ints, Floats], None]


def sum_scores_by_group(model: ScoreModel, key: GroupKey) -> LocalSums | KeyedSums:
    """Return S as a dense table."""
    return _sum_scores_by_keys(model, [key])[0]


def _sum_scores_by_keys(model: ScoreModel, keys: Sequence[GroupKey]) -> list[LocalSums | KeyedSums]:
    column_count = len(get_score_basis(model.solution))
    accumulate = partial(_ignore_rows, partial(add_scores_by_group, model.solution))
    totals = _sum_rows_by_keys(model, keys, accumulate, round_up(column_count, 4))
    return [scores._replace(sums=scores.sums[:, :column_count]) for scores in totals]


def add_scores_by_group(solution: LeastSquaresSolution, block: Block, codes: Ints, table: Floats) -> None:
    """Add each row's score to `table[codes[i]]`. It is fastest if the table's width is a multiple of 4."""
    for chunk, residual_coefficients in iter_score_blocks(block, solution):
        chunk_codes = codes[chunk.start - block.start :][: chunk.row_count]
        chunk.add_by_group(chunk.get_row_weights(), chunk_codes, table, residual_coefficients)


def sum_rows_by_group(
    model: ScoreModel, key: GroupKey, accumulate: GroupAccumulator, column_count: int
) -> LocalSums | KeyedSums:
    """Run `accumulate` over every block into a groups × `column_count` table. Groups with no used row hold zeros."""
    return _sum_rows_by_keys(model, [key], partial(_ignore_rows, accumulate), column_count)[0]


def _ignore_rows(accumulate: GroupAccumulator, block: Block, _: RowRange, codes: Ints, table: Floats) -> None:
    accumulate(block, codes, table)


def _sum_rows_by_keys(
    model: ScoreModel, keys: Sequence[GroupKey], accumulate: _RowAccumulator, column_count: int
) -> list[LocalSums | KeyedSums]:
    """Return `sum_rows_by_group` for each of `keys`, from one pass."""
    sample = model.sample
    solution = model.solution

    def allocate_sums(groups: GroupCodes) -> LocalSums:
        table = allocate_aligned_zeros(groups.group_count, column_count)
        return LocalSums(groups, np.zeros(groups.group_count, np.bool_), table)

    def sum_blocks(filtered_blocks: Iterator[FilteredBlock]) -> list[Any]:
        totals: list[LocalSums] = []
        for filtered in filtered_blocks:
            totals = totals or [allocate_sums(get_group_codes(key, filtered.rows)) for key in keys]
            block = sample.design.build_block(filtered, solution.shift, solution.is_double_double)
            for total in totals:
                codes = total.groups.codes[filtered.rows.row_slice]
                accumulate(block, filtered.rows, codes, total.sums)
                mark_observed_codes(total.is_observed, codes, block.keep)
        return totals

    # Each task has its own tables, so larger tables allow fewer tasks.
    element_count = column_count * _count_groups(model, keys)
    if element_count > 4 * MAX_TABLE_ELEMENTS:
        task_count = 1
    else:
        task_count = 2 * min(max(sample.partition.row_count // (16 * element_count), 1), 16)
    totals, _ = sample.map_reduce(sum_blocks, _add_totals, max_tasks=task_count, finish=_to_keyed_totals)
    return totals


def _count_groups(model: ScoreModel, keys: Sequence[GroupKey]) -> int:
    return sum(get_group_codes(key, model.sample.rows).group_count for key in keys)


def _add_totals(first: list[Any], second: list[Any]) -> list[Any]:
    return list(map(add, first, second, strict=True))


def _to_keyed_totals(totals: list[Any]) -> list[Any]:
    return [total.to_keyed_sums() for total in totals]


def extract_observed_groups(sums: LocalSums | KeyedSums) -> tuple[list[Column], Floats]:
    """Return the key columns and the sums of the groups that have a used row."""
    if isinstance(sums, KeyedSums):
        return [concatenate_keys(key) for key in sums.keys], sums.sums
    codes = np.flatnonzero(sums.is_observed)
    return sums.groups.decode_keys(codes), sums.sums if sums.is_observed.all() else sums.sums[codes]


def compute_cluster_meats(model: ScoreModel, keys: Sequence[GroupKey]) -> list[tuple[Floats, int]]:
    """Return S′S and the number of clusters for each of `keys`. They share a pass if their tables are small."""
    column_count = len(get_score_basis(model.solution))
    is_streamed = model.sample.source.is_streamed
    if is_streamed:
        is_large = column_count > MAX_STREAMED_COLUMNS
    else:
        is_large = _count_groups(model, keys) * column_count > MAX_TABLE_ELEMENTS
    if is_large and len(keys) > 1:
        return [result for key in keys for result in compute_cluster_meats(model, [key])]
    if is_large:
        return [compute_sparse_meat(model, keys[0])]
    totals = [_sum_nonzero_scores(model, keys[0])] if len(keys) == 1 else _sum_scores_by_keys(model, keys)
    return [(_compute_table_gram(scores.sums, column_count), scores.size) for scores in totals]


def compute_grid_meats(model: ScoreModel, keys: Sequence[GroupKey]) -> list[tuple[Floats, int]] | None:
    """`compute_cluster_meats` for keys that combine the variables of the last, from the sums on their grid alone.

    Return None unless the grid is much smaller than the data, as that of states and years often is.
    """
    sample = model.sample
    if sample.source.is_streamed:
        return None
    column_count = len(get_score_basis(model.solution))
    variables = keys[-1]
    shape = [get_group_codes((node,), sample.rows).group_count for node in variables]
    if prod(shape) > min(sample.partition.row_count // MIN_ROWS_PER_GRID_CELL, MAX_TABLE_ELEMENTS // column_count):
        return None
    scores = _sum_nonzero_scores(model, variables)
    assert isinstance(scores, LocalSums)
    meats = []
    for key in keys:
        other_axes = tuple(axis for axis, node in enumerate(variables) if node not in key)
        sums = scores.sums.reshape(*shape, -1)
        if other_axes:
            sums = np.einsum(sums, range(sums.ndim), [axis for axis in range(sums.ndim) if axis not in other_axes])
        cluster_count = np.count_nonzero(scores.is_observed.reshape(shape).any(other_axes))
        meats.append((_compute_table_gram(sums.reshape(-1, sums.shape[-1]), column_count), int(cluster_count)))
    return meats


def _sum_nonzero_scores(model: ScoreModel, key: GroupKey) -> LocalSums | KeyedSums:
    """Return S, without the column of the constant if it is absorbed. One loop then also absorbs the effects."""
    within = model.sample.design.transform  # Marginal effects wrap the within transformation in another.
    if not model.effects or model.solution.is_double_double or not isinstance(within, WithinTransform):
        return sum_scores_by_group(model, key)
    accumulate = partial(within.add_scores_by_group, model.solution.score_residual)
    raw_model = model._replace(sample=model.sample.replace_design(transform=None))
    [scores] = _sum_rows_by_keys(raw_model, [key], accumulate, within.coefficients.shape[1])
    return scores._replace(sums=scores.sums[:, : len(within.shift)])


def _compute_table_gram(table: Floats, column_count: int) -> Floats:
    """Return S′S, where `table` holds the last columns of S, and any others are 0."""
    first = column_count - table.shape[1]
    gram = np.zeros((column_count, column_count))
    with limit_blas_threads(table.size * table.shape[1]):
        gram[first:, first:] = table.T @ table
    return gram


def compute_intersection_meat(model: ScoreModel, key: GroupKey) -> Floats:
    """Return S′S for an intersection of clusters. In a panel's units and periods, each row is usually a cluster."""
    sample = model.sample
    solution = model.solution
    if sample.source.is_streamed or not _are_keys_distinct([get_group_codes((node,), sample.rows) for node in key]):
        [(meat, _)] = compute_cluster_meats(model, [key])
        return meat

    def sum_blocks(filtered_blocks: Iterator[FilteredBlock]) -> Floats:
        meat = np.zeros(())
        for filtered in filtered_blocks:
            block = sample.design.build_block(filtered, solution.shift, solution.is_double_double)
            for chunk, residual_coefficients in iter_score_blocks(block, solution):
                meat = meat + chunk.compute_gram(chunk.get_row_weights(), residual_coefficients)
        return meat

    meat, _ = sample.map_reduce(sum_blocks, add)
    return np.asarray(meat)


def _are_keys_distinct(factors: Sequence[GroupCodes]) -> bool:
    """Whether no two rows have the same combination of codes. False if there are too many combinations to mark."""
    row_count = len(factors[0].codes)
    shape = [factor.group_count for factor in factors]
    if not row_count <= prod(shape) <= MAX_COMBINATIONS_PER_ROW * row_count:
        return False
    combinations = factors[0].codes.astype(np.intp)
    for factor in factors[1:]:
        combinations *= factor.group_count
        combinations += factor.codes
    is_observed = np.zeros(prod(shape), np.bool_)
    is_observed[combinations] = True
    return bool(np.count_nonzero(is_observed) == row_count)
