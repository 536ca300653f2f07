"""The rows of many regressions, as ranges of one row order, and their Gram matrices."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from betahat.kernels.arrays import Bools, Floats, Ints
from betahat.kernels.double_double import DoubleDouble, Matrix, compute_inner_products
from betahat.kernels.parallel import raise_if_cancelled
from betahat.linalg.block import Block, SparseTerm

PADDED_ELEMENTS = 1 << 17
"""The target size of the rows that are gathered at once."""
CHUNK_ELEMENTS = 1 << 18
"""The target size of the regressions that are solved together."""
MAX_NARROW_COLUMNS = 48
"""With more columns, BLAS is faster than loops that are vectorised over the regressions."""
NEGLIGIBLE_ROW_COUNT = 2048
"""Processing this many extra rows costs less than another round of NumPy calls."""
MIN_LENGTH_RATIO = 0.7
"""Ranges are padded together if they are at least this long, relative to the longest."""


class PaddedRanges(NamedTuple):
    """Ranges of similar lengths, padded to a common length with copies of their last rows."""

    range_indices: Ints
    rows: Ints
    """Ranges × length: row indices in the partition."""
    valid_mask: Bools | None
    """False in the padding; None if there is none."""


class BatchData(NamedTuple):
    """All the rows of a partition."""

    get_block: Callable[[bool], Block]
    """Returns Z; with the rounding errors of its products if the argument is True."""
    get_source_columns: Callable[[], Sequence[Any]]
    """Returns the source columns from which Z is computed."""
    atoms: Block
    """The variables whose products are Z's columns."""


@dataclass(frozen=True)
class RowRanges:
    """Regression i uses the rows `order[starts[i]:stops[i]]` of `data`."""

    data: BatchData
    order: Ints
    starts: Ints
    stops: Ints

    def __getitem__(self, selection: Any) -> RowRanges:
        return replace(self, starts=self.starts[selection], stops=self.stops[selection])

    @property
    def block(self) -> Block:
        return self.data.get_block(False)

    def split_into_chunks(self) -> list[slice]:
        """Slices of consecutive regressions to solve together, of about equal cost."""
        column_count = self.block.column_count
        if len(self.order) * column_count + len(self.starts) * column_count**2 < CHUNK_ELEMENTS:
            return [slice(0, len(self.starts))]
        costs = (self.stops - self.starts) * (column_count / 4) + column_count**2
        chunk_indices = np.cumsum(costs) // CHUNK_ELEMENTS
        boundaries = (np.flatnonzero(np.diff(chunk_indices)) + 1).tolist()
        return [slice(start, stop) for start, stop in pairwise([0, *boundaries, len(costs)])]

    def compute_moments(self, centred: bool) -> tuple[Floats, Floats]:
        """Each regression's shift and Z′WZ. A shift is one of the column's values, so a constant column becomes 0."""
        shift = self.choose_shifts() if centred else np.zeros((self.block.column_count - 1, len(self.starts)))
        return shift, self.compute_grams(shift, double_double=False)

    def select_residual_rows(self) -> RowRanges:
        """The rows for which each regression reports residuals."""
        return self

    def choose_shifts(self) -> Floats:
        """The median of each column's values in the first, middle and last rows of each range."""
        positions = np.array([self.starts, (self.starts + self.stops) // 2, self.stops - 1])
        first, middle, last = self.gather_values(positions)
        return np.asarray(np.maximum(np.minimum(first, middle), np.minimum(np.maximum(first, middle), last)))

    def gather_values(self, positions: Ints) -> Floats:
        """Z's columns except the constant, along the second-last axis, at `positions` in `order`, which are clipped."""
        if not len(self.order):
            return np.zeros((*positions.shape[:-1], self.block.column_count - 1, positions.shape[-1]))
        return gather_rows(self.block, self.order.take(positions, mode="clip"))[1:].swapaxes(0, -2)

    def compute_grams(self, shift: Floats, double_double: bool) -> Matrix:
        """Z′WZ at `shift`, as columns × columns × regressions."""
        block = self.block
        column_count = len(shift) + 1
        is_supported = not (double_double or block.sparse or column_count > MAX_NARROW_COLUMNS)
        if is_supported and (batch_kernels := block.kernels.get_batch_kernels()):
            return batch_kernels.compute_range_grams(block, self.order, self.starts, self.stops, shift)
        grams = allocate_zeros((column_count, column_count, len(self.starts)), double_double)
        for padded in self.iter_padded_ranges():
            rows = self.gather_weighted_rows(padded, shift, double_double)
            rows = map_components(rows, lambda values: values.swapaxes(0, 1))
            products = compute_inner_products(rows, rows) if double_double else rows @ rows.mT
            grams[..., padded.range_indices] += map_components(products, lambda values: values.transpose(1, 2, 0))
        return grams

    def sum_over_rows(self, sum_function: Callable[..., Matrix], *arrays: Matrix) -> Matrix:
        """`sum_function(ranges, *arrays)`, summed over partitions, of which data in memory have one.

        The last axis of the `arrays` and of the result runs over the regressions.
        """
        return sum_function(self, *arrays)

    def fill_by_row(self, fill_function: Callable[..., None], *arrays: Matrix, out: Floats) -> None:
        """As `sum_over_rows`, for a function that writes a value into `out` for each row."""
        fill_function(self, *arrays, out=out)

    def sum_by_range(self, values: Any) -> Any:
        """Each range's sum of per-row `values`. It subtracts prefix sums, so use it only for counts and logarithms."""
        prefix_sums = np.append(0, values.take(self.order).cumsum())
        return prefix_sums[self.stops] - prefix_sums[self.starts]

    def iter_padded_ranges(self, split_ranges: bool = True) -> Iterator[PaddedRanges]:
        """Cover every row of every range. With `split_ranges`, a long range is spread over several items."""
        starts = self.starts
        lengths = self.stops - self.starts
        range_indices = np.arange(len(lengths))
        max_length = self._max_padded_rows
        if split_ranges and lengths.max(initial=0) > max_length:
            segment_counts = -(-lengths // max_length)
            range_indices = range_indices.repeat(segment_counts)
            first_segments = segment_counts.cumsum() - segment_counts
            offsets = (np.arange(len(range_indices)) - first_segments[range_indices]) * max_length
            starts = starts[range_indices] + offsets
            lengths = np.minimum(lengths[range_indices] - offsets, max_length)
        for padded in self.iter_padded_segments(starts, lengths):
            yield padded._replace(range_indices=range_indices[padded.range_indices])

    def iter_padded_segments(
        self, starts: Ints, lengths: Ints, directions: Ints | None = None
    ) -> Iterator[PaddedRanges]:
        """Group the nonempty segments of `order` by length. A segment runs backwards if its direction is −1."""
        longest_first = (-lengths).argsort(kind="stable")[: np.count_nonzero(lengths)]
        negated_lengths = -lengths[longest_first]
        position = 0
        while position < len(longest_first):
            raise_if_cancelled()
            length = -int(negated_lengths[position])
            similar_count = int(negated_lengths.searchsorted(-length * MIN_LENGTH_RATIO)) - position
            count = min(max(similar_count, NEGLIGIBLE_ROW_COUNT // length), self._max_padded_rows // length)
            indices = longest_first[position : position + max(count, 1)]
            position += len(indices)
            offsets = np.arange(length)
            valid_mask = None
            if lengths[indices[-1]] < length:
                valid_mask = offsets < lengths[indices, None]
                offsets = np.minimum(offsets, lengths[indices, None] - 1)
            if directions is not None:
                offsets = offsets * directions[indices, None]
            yield PaddedRanges(indices, self.order.take(starts[indices, None] + offsets), valid_mask)

    def gather_weighted_rows(
        self, padded: PaddedRanges, shift: Floats, double_double: bool, weighted: bool = True
    ) -> Matrix:
        """√W Z at `shift`, as columns × ranges × rows, with zeros in the padding."""
        block = self.data.get_block(double_double)
        terms = self.take_sparse_terms(block, padded.rows, padded.range_indices)
        rows: Matrix = gather_rows(block, padded.rows, terms)
        if double_double:
            rows = DoubleDouble(rows, _gather_low_parts(block, padded.rows, terms))
        rows[1:] -= shift[:, padded.range_indices, None]
        if weighted and block.weights is not None:
            rows *= np.sqrt(block.weights.take(padded.rows))
        if padded.valid_mask is not None:
            rows *= padded.valid_mask.astype(np.float64)
        return rows

    def take_sparse_terms(self, block: Block, rows: Ints, regression_indices: Ints) -> list[SparseTerm]:
        """The sparse terms of `block` at `rows`, whose first axis runs over `regression_indices`."""
        return [term.take_rows(rows) for term in block.sparse]

    @property
    def _max_padded_rows(self) -> int:
        return max(PADDED_ELEMENTS // self.block.column_count, NEGLIGIBLE_ROW_COUNT)


def allocate_zeros(shape: tuple[int, ...], double_double: bool) -> Matrix:
    return DoubleDouble.from_value(np.zeros(shape)) if double_double else np.zeros(shape)


def map_components(values: Matrix, rearrange: Callable[[Floats], Floats]) -> Matrix:
    """Apply `rearrange`, which must do no arithmetic, to a float64 array or to both components of a double-double."""
    if isinstance(values, DoubleDouble):
        return DoubleDouble(rearrange(values.high), rearrange(values.low))
    return rearrange(values)


def gather_rows(block: Block, rows: Ints, terms: Sequence[SparseTerm] | None = None) -> Floats:
    """The unshifted columns of Z at `rows`, along a new first axis. `terms` are the sparse terms at those rows."""
    values = np.empty((block.column_count, *rows.shape))
    values[0] = 1
    for target, column in zip(values[1:], block.dense, strict=False):
        column.take(rows, out=target, mode="clip")
    terms = terms or [term.take_rows(rows) for term in block.sparse]
    for (columns, _), term in zip(block.iter_sparse_terms(), terms, strict=True):
        values[columns] = 0
        np.put_along_axis(values[columns], term.codes[None], term.values, 0)
    return values


def _gather_low_parts(block: Block, rows: Ints, terms: Sequence[SparseTerm]) -> Floats:
    """The rounding errors of the values that `gather_rows` returns."""
    values = np.zeros((block.column_count, *rows.shape))
    for target, column in zip(values[1:], block.low, strict=False):
        if column is not None:
            column.take(rows, out=target, mode="clip")
    for (columns, _), term in zip(block.iter_sparse_terms(), terms, strict=True):
        if term.low is not None:
            np.put_along_axis(values[columns], term.codes[None], term.low, 0)
    return values
