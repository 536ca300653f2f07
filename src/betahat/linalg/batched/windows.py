"""Overlapping ranges, whose Gram matrices take linear time and depend on no row outside the window.

Each window contains one anchor row, which it shares with its neighbours. Its sum is a prefix sum forwards from the
anchor plus one backwards from it, both shifted by the anchor's values. Nothing is subtracted, so nothing cancels.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from betahat.kernels import error_free
from betahat.kernels.arrays import Floats, Ints
from betahat.kernels.double_double import DoubleDouble, Matrix
from betahat.kernels.parallel import split_range
from betahat.linalg.batched.ranges import (
    CHUNK_ELEMENTS,
    MAX_NARROW_COLUMNS,
    NEGLIGIBLE_ROW_COUNT,
    RowRanges,
    allocate_zeros,
    gather_rows,
    map_components,
)


@dataclass(frozen=True)
class RollingWindows(RowRanges):
    """`starts`, `stops` and `anchors` are nondecreasing positions in `order`."""

    anchors: Ints
    last_period_starts: Ints

    def __getitem__(self, selection: Any) -> RollingWindows:
        return RollingWindows(
            self.data,
            self.order,
            self.starts[selection],
            self.stops[selection],
            self.anchors[selection],
            self.last_period_starts[selection],
        )

    def select_residual_rows(self) -> RowRanges:
        return RowRanges(self.data, self.order, self.last_period_starts, self.stops)

    def split_into_chunks(self) -> list[slice]:
        # Each chunk restarts the prefix sums, so long windows need long chunks.
        max_length = int((self.stops - self.starts).max())
        rows_per_chunk = max(CHUNK_ELEMENTS // self.block.column_count**2, max_length // 32)
        window_count = len(self.starts)
        windows_per_chunk = max(rows_per_chunk * window_count // max(len(self.order), window_count), 1)
        return [slice(start, stop) for start, stop in split_range(window_count, windows_per_chunk)]

    def choose_shifts(self) -> Floats:
        return self.gather_values(self.anchors)

    def compute_grams(self, shift: Floats, double_double: bool) -> Matrix:
        shared_row_count = self.stops[0] - self.starts[-1]
        if self.anchors[0] == self.anchors[-1] and shared_row_count > max(len(self.starts), NEGLIGIBLE_ROW_COUNT):
            shared = RowRanges(self.data, self.order, self.starts[-1:], self.stops[:1])
            unshared_grams = self._remove_shared_rows().compute_grams(shift, double_double)
            return unshared_grams + shared.compute_grams(shift[:, :1], double_double)
        if len(shift) > 2 * MAX_NARROW_COLUMNS:  # prefix sums would hold columns² values for every row
            return super().compute_grams(shift, double_double)
        block = self.block
        if double_double or not (batch_kernels := block.kernels.get_batch_kernels()):
            return self._compute_grams_by_prefix_sums(shift, double_double)
        offset = self.starts[0]
        rows = self.order[offset : self.stops[-1]]
        scale = np.ones(len(rows)) if block.weights is None else np.sqrt(block.weights.take(rows))
        return batch_kernels.compute_window_grams(
            gather_rows(block, rows), scale, self.starts - offset, self.anchors - offset, self.stops - offset, shift
        )

    def _remove_shared_rows(self) -> RollingWindows:
        """The windows without the rows that all of them contain, which need no prefix sums."""
        leading_rows = self.order[self.starts[0] : self.starts[-1]]
        trailing_rows = self.order[self.stops[0] : self.stops[-1]]
        starts = self.starts - self.starts[0]
        stops = self.stops - self.stops[0] + len(leading_rows)
        anchors = np.full(len(starts), len(leading_rows))
        return RollingWindows(self.data, np.append(leading_rows, trailing_rows), starts, stops, anchors, stops)

    def _compute_grams_by_prefix_sums(self, shift: Floats, double_double: bool) -> Matrix:
        """The NumPy implementation. Each distinct anchor has a forward and a backward segment of rows."""
        left_columns, right_columns, pair_indices = _index_column_pairs(len(shift) + 1)
        has_new_anchor = np.concatenate([[True], self.anchors[1:] != self.anchors[:-1]])
        first_windows = np.flatnonzero(has_new_anchor)
        anchor_indices = has_new_anchor.cumsum() - 1
        anchors = self.anchors[first_windows]
        extents = np.array([self.stops - self.anchors, self.anchors - self.starts])
        lengths = np.maximum.reduceat(extents, first_windows, 1).ravel()
        directions = np.array([1, -1]).repeat(len(anchors))
        segments = list(self.iter_padded_segments(np.concatenate([anchors, anchors - 1]), lengths, directions))
        segment_shifts = shift[:, np.concatenate([first_windows, first_windows])]

        # The prefix sums of all segments are concatenated, after a zero that serves as the empty sum.
        pair_count = len(left_columns)
        sums = allocate_zeros((pair_count, 1 + sum(padded.rows.size for padded in segments)), double_double)
        segment_offsets = np.zeros(len(lengths), np.intp)
        start = 0
        for padded in segments:
            rows = self.gather_weighted_rows(padded._replace(valid_mask=None), segment_shifts, double_double)
            stop = start + padded.rows.size
            prefix_sums = _compute_prefix_sums(rows[left_columns] * rows[right_columns])
            sums[:, 1 + start : 1 + stop] = prefix_sums.reshape(pair_count, stop - start)
            segment_offsets[padded.range_indices] = np.arange(start, stop, padded.rows.shape[1])
            start = stop
        positions = (segment_offsets.reshape(2, -1)[:, anchor_indices] + extents) * (extents > 0)
        one_sided_sums = map_components(sums, lambda values: values.take(positions, 1))
        return (one_sided_sums[:, 0] + one_sided_sums[:, 1])[pair_indices]


@cache
def _index_column_pairs(column_count: int) -> tuple[Ints, Ints, Ints]:
    """The two columns of each distinct product, and the symmetric matrix of indices into those products."""
    left_columns, right_columns = np.triu_indices(column_count)
    pair_indices = np.empty((column_count, column_count), np.intp)
    pair_indices[left_columns, right_columns] = np.arange(len(left_columns))
    pair_indices[right_columns, left_columns] = np.arange(len(left_columns))
    return left_columns, right_columns, pair_indices


def _compute_prefix_sums(values: Matrix) -> Matrix:
    """Cumulative sums along the last axis; in double-double, with the rounding error of each addition recovered."""
    if not isinstance(values, DoubleDouble):
        return values.cumsum(-1)
    high = values.high.cumsum(-1)
    _, rounding_errors = error_free.add_with_error(high[..., :-1], values.high[..., 1:])
    low = values.low.copy()
    low[..., 1:] += rounding_errors
    return DoubleDouble(*error_free.add_with_error(high, low.cumsum(-1)))
