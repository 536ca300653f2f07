"""The cluster meat S′S for many clusters × columns, in memory that is linear in the data.

S has one row of score sums for each cluster. Its dummy columns are sparse, and clusters of one row are not stored.
"""

from collections.abc import Iterator
from operator import add
from typing import Any, NamedTuple

import numpy as np
import polars as pl
lazy from scipy.sparse import csr_array

from betahat.design.evaluate import get_group_codes
from betahat.design.groups import mark_observed_codes
from betahat.design.keyed_sums import KeyedSums, LocalSums, find_key_indices
from betahat.design.row_filter import FilteredBlock
from betahat.estimate import ScoreModel, get_score_basis, iter_residual_blocks
from betahat.formula.model import GroupKey
from betahat.kernels.arrays import Floats, Ints
from betahat.kernels.parallel import split_range

MAX_PASS_ELEMENTS = 1 << 25
"""Absorbed effects and double-double precision make dummies dense. One pass then holds at most this many sums."""
SINGLETON_SLOT = 0
"""Marks a cluster of one row, whose score enters the meat directly."""
SKIPPED_SLOT = -1
"""Marks a cluster that another pass sums."""


class _SparseClusterScores(NamedTuple):
    """S without its zeros, and without the clusters of one row."""

    singleton_meat: Floats
    dense_sums: Any
    """`LocalSums`, or `KeyedSums` from a stream."""
    dummy_sums: Any
    """A sparse matrix, or 0 if S has no sparse columns; or from a stream, `KeyedSums` by cluster and column."""

    def __add__(self, other: _SparseClusterScores) -> _SparseClusterScores:  # type: ignore[override]
        return _SparseClusterScores(*map(add, self, other, strict=True))

    def to_keyed_sums(self) -> _SparseClusterScores:
        entries = self.dummy_sums.tocoo()
        keys = [*self.dense_sums.groups.decode_key_series(entries.row), pl.Series(entries.col, dtype=pl.Int32)]
        dummy_sums = KeyedSums(keys, entries.data[:, None])
        return _SparseClusterScores(self.singleton_meat, self.dense_sums.to_keyed_sums(), dummy_sums)


def compute_sparse_meat(model: ScoreModel, key: GroupKey) -> tuple[Floats, int]:
    """Return S′S and the number of clusters, in as many passes as the dense columns of S require."""
    sample = model.sample
    if sample.source.is_streamed:
        return _run_sparse_pass(model, key, None)
    solution = model.solution
    groups = get_group_codes(key, sample.rows)
    has_several_rows = sample.design.kernels.sum_by_group(groups.codes, None, groups.group_count) > 1
    summed_clusters = np.flatnonzero(has_several_rows)
    is_all_dense = solution.is_double_double or model.effects
    dense_count = len(get_score_basis(solution)) if is_all_dense else 1 + len(solution.shift)
    clusters_per_pass = max(MAX_PASS_ELEMENTS, len(groups.codes) * len(sample.design.plan.atoms)) // dense_count

    meat = np.zeros(())
    for start, stop in split_range(len(summed_clusters), clusters_per_pass):
        slots = np.full(groups.group_count, SKIPPED_SLOT if start else SINGLETON_SLOT, np.int32)
        slots[summed_clusters] = SKIPPED_SLOT
        slots[summed_clusters[start:stop]] = np.arange(1, stop - start + 1)
        pass_meat, cluster_count = _run_sparse_pass(model, key, slots)
        meat = meat + pass_meat
    return meat, cluster_count


def _run_sparse_pass(model: ScoreModel, key: GroupKey, slots: Ints | None) -> tuple[Floats, int]:
    """Return the meat of the clusters that `slots` selects, and the number of all clusters.

    `slots` holds each cluster's row in the table of sums, counting from 1, or `SINGLETON_SLOT` or `SKIPPED_SLOT`. It is
    None for a stream, where any cluster may have more rows in a later partition.
    """
    sample = model.sample
    solution = model.solution
    column_count = len(get_score_basis(solution))

    def sum_blocks(filtered_blocks: Iterator[FilteredBlock]) -> _SparseClusterScores:
        singleton_meat = np.zeros((column_count, column_count))
        dense_sums = None
        triplets = []
        for filtered in filtered_blocks:
            groups = get_group_codes(key, filtered.rows)
            block = sample.design.build_block(filtered, solution.shift, solution.is_double_double)
            for chunk, residuals in iter_residual_blocks(block, solution):
                codes = groups.codes[chunk.row_slice]
                row_scales = chunk.apply_weights(residuals)
                if dense_sums is None:
                    slot_count = groups.group_count if slots is None else int(slots.max(initial=0)) + 1
                    table = np.zeros((slot_count, 1 + len(chunk.dense)))
                    dense_sums = LocalSums(groups, np.zeros(groups.group_count, np.bool_), table)
                mark_observed_codes(dense_sums.is_observed, codes, chunk.keep)
                if slots is not None:
                    row_slots = slots.take(codes)
                    if (is_singleton := row_slots == SINGLETON_SLOT).any():
                        singleton_meat += chunk.compute_gram(row_scales * is_singleton)
                    codes = row_slots.clip(0)
                    row_scales = row_scales * (row_slots > 0)
                if row_scales.any():
                    chunk._replace(sparse=()).add_by_group(row_scales, codes, dense_sums.sums)
                    for column_slice, term in chunk.iter_sparse_terms():
                        triplets.append((row_scales * term.values, codes, term.codes + column_slice.start))
        assert dense_sums is not None
        needs_matrix = slots is None or dense_sums.sums.shape[1] < column_count  # which imports SciPy
        dummy_sums = _build_sparse_matrix(triplets, (len(dense_sums.sums), column_count)) if needs_matrix else 0
        return _SparseClusterScores(singleton_meat, dense_sums, dummy_sums)

    scores, _ = sample.map_reduce(sum_blocks, add, max_tasks=2, finish=_SparseClusterScores.to_keyed_sums)
    dense = scores.dense_sums.sums
    dummies = scores.dummy_sums
    if slots is None:
        dummies = _align_dummy_sums(dummies, scores.dense_sums, column_count)
    dense_count = dense.shape[1]
    meat = scores.singleton_meat
    if dense_count < column_count:
        cross_products = dummies.T @ dense
        meat += (dummies.T @ dummies).toarray()
        meat[:, :dense_count] += cross_products
        meat[:dense_count] += cross_products.T
    meat[:dense_count, :dense_count] += dense.T @ dense
    return meat, scores.dense_sums.size


def _build_sparse_matrix(triplets: list[tuple[Floats, Ints, Ints]], shape: tuple[int, int]) -> Any:
    """Sum `triplets` of values, row indices and column indices into a CSR matrix."""
    if not triplets:
        return csr_array(shape)
    values, rows, columns = map(np.concatenate, zip(*triplets, strict=True))
    is_nonzero = values != 0
    return csr_array((values[is_nonzero], (rows[is_nonzero], columns[is_nonzero])), shape=shape)


def _align_dummy_sums(dummy_sums: KeyedSums, dense_sums: KeyedSums, column_count: int) -> Any:
    """Convert a stream's `dummy_sums` to a sparse matrix whose rows are the clusters of `dense_sums`, in order."""
    shape = (dense_sums.size, column_count)
    if not dummy_sums.size:
        return _build_sparse_matrix([], shape)
    *cluster_keys, column_indices = dummy_sums.keys
    row_indices = find_key_indices(cluster_keys, dense_sums.keys)
    return _build_sparse_matrix([(dummy_sums.sums[:, 0], row_indices, column_indices.to_numpy())], shape)
