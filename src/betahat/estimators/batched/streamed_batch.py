"""Regressions by group on a stream. Each partition is arranged as a batch in memory, and its sums are merged by key."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import add
from typing import Any, NamedTuple, cast

import numpy as np

from betahat.design.keyed_sums import concatenate_keys, find_key_indices
from betahat.design.partition import Partition, RowRange
from betahat.design.sample import Design, MergeFunction, PassResult, Sample
from betahat.design.sorting import argsort_keys
from betahat.estimators.batched.batch import BatchCounts, RegressionBatch, build_group_batch, check_batch_size
from betahat.io.columns import Column
from betahat.kernels.arrays import Floats, Ints
from betahat.kernels.double_double import DoubleDouble, Matrix
from betahat.linalg.batched.ranges import RowRanges, allocate_zeros
from betahat.linalg.moments import shift_gram


class _GroupMoments(NamedTuple):
    """The last axis of each array runs over the groups of `keys`."""

    keys: Sequence[Column]
    counts: BatchCounts
    shift: Floats
    gram: Floats

    @property
    def group_count(self) -> int:
        return len(self.counts.nobs)


class _IndexedSums(NamedTuple):
    """The last axis of `sums` runs over the groups with these `indices`."""

    indices: Ints
    sums: Matrix


@dataclass(frozen=True)
class StreamedGroups:
    """The `BatchRows` of a stream. All groups form one chunk, so that more groups need no more passes."""

    sample: Sample
    keys: Sequence[Column]
    shift: Floats
    gram: Floats

    def __getitem__(self, selection: slice | Ints) -> StreamedGroups:
        keys = [key.take_rows(selection) for key in self.keys]
        return StreamedGroups(self.sample, keys, self.shift[:, selection], self.gram[..., selection])

    def split_into_chunks(self) -> list[slice]:
        return [slice(0, None)]

    def compute_moments(self, centered: bool) -> tuple[Floats, Floats]:
        return self.shift, self.gram

    def sum_over_rows(self, map_function: Callable[..., Matrix], *arrays: Matrix) -> Matrix:
        sum_partition = partial(_sum_partition_rows, map_function, self.keys, arrays)
        (indices, sums), _ = _map_reduce_batches(self.sample, sum_partition, _add_indexed_sums)
        return sums[..., indices.argsort()]

    def fill_by_row(self, map_function: Callable[..., None], *arrays: Matrix, out: Floats) -> None:
        compute_values = partial(_compute_partition_row_values, map_function, self.keys, arrays, len(out))
        partition_values, _ = _map_reduce_batches(self.sample, compute_values, add)
        values = np.concatenate(partition_values, axis=1)
        np.copyto(out, values, where=~np.isnan(values))


def build_streamed_batch(sample: Sample) -> RegressionBatch:
    """Make one pass for the moments of each group, and sort the groups by key."""
    design = sample.design
    compute_moments = partial(_compute_group_moments, design)
    moments, statistics = _map_reduce_batches(sample, compute_moments, partial(_merge_group_moments, design))
    order = argsort_keys(moments.keys)
    groups = StreamedGroups(sample._replace(statistics=statistics), moments.keys, moments.shift, moments.gram)[order]
    counts = BatchCounts(*(values[..., order] for values in moments.counts))
    return RegressionBatch(groups.keys, groups, counts, statistics)


def _map_reduce_batches[R](
    sample: Sample, map_batch: Callable[[RegressionBatch], R], merge: MergeFunction[R]
) -> PassResult[R]:
    return sample.map_reduce_stream(partial(_map_partition_batch, sample.design, map_batch), merge)


def _map_partition_batch[R](
    design: Design, map_batch: Callable[[RegressionBatch], R], partition: Partition
) -> PassResult[R]:
    with np.errstate(all="ignore"):
        batch = build_group_batch(design, RowRange(partition, 0, partition.row_count, design.encodings))
        return map_batch(batch), batch.statistics


def _compute_group_moments(design: Design, batch: RegressionBatch) -> _GroupMoments:
    check_batch_size(design, len(batch.counts.nobs), keeps_moments=True)
    shift, gram = batch.regressions.compute_moments(design.layout.roles.has_intercept)
    return _GroupMoments(batch.keys, batch.counts, shift, gram)


def _merge_group_moments(design: Design, first: _GroupMoments, second: _GroupMoments) -> _GroupMoments:
    """The merged moments of a group use the shift of the operand that has more of its weight."""
    if not (first.group_count and second.group_count):
        return first if first.group_count else second
    indices = _find_group_indices(second.keys, first.keys)
    new_groups = np.flatnonzero(indices < 0)
    indices[new_groups] = first.group_count + np.arange(len(new_groups))
    check_batch_size(design, first.group_count + len(new_groups), keeps_moments=True)

    def append_zeros(values: Any) -> Any:
        return np.concatenate([values, np.zeros((*values.shape[:-1], len(new_groups)), values.dtype)], axis=-1)

    counts = BatchCounts(*map(append_zeros, first.counts))
    for totals, values in zip(counts, second.counts, strict=True):
        totals[..., indices] = totals[..., indices] + values

    shift = append_zeros(first.shift)
    gram = append_zeros(first.gram)
    first_shift = shift[:, indices]
    first_gram = gram[..., indices]
    merged_shift = np.where(first_gram[0, 0] >= second.gram[0, 0], first_shift, second.shift)
    shift[:, indices] = merged_shift
    first_gram = shift_gram(first_gram, first_shift - merged_shift)
    gram[..., indices] = first_gram + shift_gram(second.gram, second.shift - merged_shift)
    keys = [
        concatenate_keys(first_key.to_series(), second_key.take_rows(new_groups).to_series())
        for first_key, second_key in zip(first.keys, second.keys, strict=True)
    ]
    return _GroupMoments(keys, counts, shift, gram)


def _find_group_indices(keys: Sequence[Column], reference_keys: Sequence[Column]) -> Ints:
    return find_key_indices([key.to_series() for key in keys], [key.to_series() for key in reference_keys])


def _select_groups(batch: RegressionBatch, keys: Sequence[Column]) -> tuple[RowRanges, Ints]:
    """Return the groups of `batch` that are among `keys`, and their indices in `keys`."""
    indices = _find_group_indices(batch.keys, keys)
    is_selected = indices >= 0
    return cast(RowRanges, batch.regressions)[is_selected], indices[is_selected]


def _sum_partition_rows(
    map_function: Callable[..., Matrix], keys: Sequence[Column], arrays: Sequence[Matrix], batch: RegressionBatch
) -> _IndexedSums:
    ranges, indices = _select_groups(batch, keys)
    return _IndexedSums(indices, map_function(ranges, *(values[..., indices] for values in arrays)))


def _add_indexed_sums(first: _IndexedSums, second: _IndexedSums) -> _IndexedSums:
    union = np.union1d(first.indices, second.indices)
    totals = allocate_zeros((*first.sums.shape[:-1], len(union)), isinstance(first.sums, DoubleDouble))
    for indices, sums in (first, second):
        totals[..., union.searchsorted(indices)] += sums
    return _IndexedSums(union, totals)


def _compute_partition_row_values(
    map_function: Callable[..., None],
    keys: Sequence[Column],
    arrays: Sequence[Matrix],
    output_count: int,
    batch: RegressionBatch,
) -> list[Floats]:
    """Return one array of shape (`output_count`, rows), with NaN in the rows of groups that are not among `keys`."""
    ranges, indices = _select_groups(batch, keys)
    row_values = np.full((output_count, batch.statistics.row_count), np.nan)
    map_function(ranges, *(values[..., indices] for values in arrays), out=row_values)
    return [row_values]
