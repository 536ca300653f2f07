"""Restrict each regression of a batch to the factor levels in its rows, so that absent levels cost nothing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np

from betahat.kernels.arrays import Bools, Floats, Ints
from betahat.kernels.double_double import Matrix
from betahat.kernels.parallel import raise_if_cancelled
from betahat.linalg.batched.ranges import RowRanges, allocate_zeros
from betahat.linalg.batched.windows import RollingWindows
from betahat.linalg.block import Block, SparseTerm
from betahat.linalg.factorization import InputRounding
from betahat.linalg.moments import compute_gram_double_double
from betahat.linalg.solution import ColumnRoles

MIN_DUMMY_COUNT = 24
"""With fewer dummies, solving for all of them is faster than finding the levels that occur."""
MIN_SPARSE_PRODUCTS = 1 << 21
"""Rows × columns² from which a regression's Gram matrix is summed from factor codes instead of dense dummies."""
PADDING_CODE = np.iinfo(np.int32).max
"""A level code that matches no row and sorts last."""


@dataclass(frozen=True)
class CompactRanges(RowRanges):
    """Dummy j of sparse term t stands for the level `levels[t][j, i]` in regression i. Rows keep their global codes."""

    levels: Sequence[Ints]
    residual_starts: Ints
    """The `starts` of `select_residual_rows`."""

    def __getitem__(self, selection: Any) -> CompactRanges:
        levels = [codes[:, selection] for codes in self.levels]
        residual_starts = self.residual_starts[selection]
        return CompactRanges(
            self.data, self.order, self.starts[selection], self.stops[selection], levels, residual_starts
        )

    def select_residual_rows(self) -> RowRanges:
        return replace(self, starts=self.residual_starts)

    def choose_shifts(self) -> Floats:
        """Dummies are not shifted, which keeps them sparse."""
        dense_block = self.block._replace(sparse=())
        dense_ranges = RowRanges(
            self.data._replace(get_block=lambda _: dense_block), self.order, self.starts, self.stops
        )
        dummy_count = sum(map(len, self.levels))
        return np.pad(dense_ranges.choose_shifts(), ((0, dummy_count), (0, 0)))

    def compute_grams(self, shift: Floats, double_double: bool) -> Matrix:
        if not self.is_sparse:
            return super().compute_grams(shift, double_double)
        column_count = self.block.column_count
        grams = allocate_zeros((column_count, column_count, len(self.starts)), double_double)
        for index, blocks in self.iter_regression_blocks(shift, double_double):
            grams[..., index] = reduce(add, (_compute_block_gram(block, double_double) for block in blocks))
        return grams

    @property
    def is_sparse(self) -> bool:
        """Whether sums over `iter_regression_blocks` are faster than sums over dense dummies."""
        product_count = (self.stops - self.starts).mean() * self.block.column_count**2
        return bool(self.block.sparse and product_count >= MIN_SPARSE_PRODUCTS)

    def iter_regression_blocks(self, shift: Floats, double_double: bool) -> Iterator[tuple[int, Iterator[Block]]]:
        """Yield the index of each regression that has rows, and those rows in blocks."""
        block = self.data.get_block(double_double)
        dense_count = len(block.dense)
        for index in np.flatnonzero(self.stops - self.starts).tolist():
            raise_if_cancelled()
            regression_block = self._take_regression_rows(block, index, shift[:dense_count, index].copy())
            yield index, regression_block.iter_chunks(dense_count)

    def take_sparse_terms(self, block: Block, rows: Ints, regression_indices: Ints) -> list[SparseTerm]:
        terms = super().take_sparse_terms(block, rows, regression_indices)
        return [
            _recode_term(term, codes[:, regression_indices]) for term, codes in zip(terms, self.levels, strict=False)
        ]

    def _take_regression_rows(self, block: Block, index: int, shift: Floats) -> Block:
        rows = self.order[self.starts[index] : self.stops[index]]
        terms = [
            SparseTerm(term.codes[0], term.values[0], term.column_count, None if term.low is None else term.low[0])
            for term in self.take_sparse_terms(block, rows[None], np.array([index]))
        ]
        dense = [column.take(rows) for column in block.dense]
        low = [None if column is None else column.take(rows) for column in block.low]
        weights = None if block.weights is None else block.weights.take(rows)
        return Block(block.kernels, 0, dense, shift, terms, None, weights, low)


class RegressionChunk(NamedTuple):
    """Regressions of a batch that are solved together."""

    indices: slice | Ints
    """Of the regressions, within the batch."""
    regressions: Any
    """`RowRanges`, or their counterpart for a stream."""
    roles: ColumnRoles
    """In terms of the compact columns."""
    full_roles: ColumnRoles
    """In terms of all of Z's columns."""
    columns: Ints | None = None
    """For each compact column, a column of Z from the same term. None if all of Z is used."""

    def select_regressions(self, positions: Ints) -> RegressionChunk:
        indices = positions + self.indices.start if isinstance(self.indices, slice) else self.indices[positions]
        return self._replace(indices=indices, regressions=self.regressions[positions])

    def restrict_rounding(self, rounding: InputRounding) -> InputRounding:
        """`rounding` for the compact columns."""
        if self.columns is None:
            return rounding
        return rounding._replace(
            powers=rounding.powers[:, self.columns], may_be_rounded=rounding.may_be_rounded[self.columns]
        )

    def expand_terms(self, values: Any) -> Any:
        """Map `values` (regressors × regressions) to the regressors of `full_roles`. Absent levels get NaN or False."""
        if self.columns is None:
            return values
        regression_count = values.shape[1]
        padding_index = len(self.full_roles.degrees)  # an extra row, which is discarded
        targets = np.repeat(self.columns[:, None], regression_count, 1)
        sparse_terms = self.regressions.block.iter_sparse_terms()
        for (term_columns, _), codes in zip(sparse_terms, self.regressions.levels, strict=True):
            first_column = self.columns[term_columns.start]
            targets[term_columns] = np.where(codes == PADDING_CODE, padding_index, codes + first_column)
        fill_value = np.nan if values.dtype.kind == "f" else 0
        expanded = np.full((padding_index + 1, regression_count), fill_value, values.dtype)
        np.put_along_axis(expanded, targets[self.roles.regressors], values, 0)
        return expanded[self.full_roles.regressors]


def split_batch(regressions: Any, roles: ColumnRoles, may_compact: bool = True) -> list[RegressionChunk]:
    """Split `regressions` into chunks, which are restricted to their factor levels if that is allowed and faster."""
    if may_compact and isinstance(regressions, RowRanges) and _should_compact(regressions):
        return list(_split_by_column_count(regressions, roles))
    return [RegressionChunk(indices, regressions[indices], roles, roles) for indices in regressions.split_into_chunks()]


def _should_compact(ranges: RowRanges) -> bool:
    """Compact windows share no prefix sums, so very long windows are not compacted."""
    block = ranges.block
    if sum(term.column_count for term in block.sparse) < MIN_DUMMY_COUNT:
        return False
    return not isinstance(ranges, RollingWindows) or bool((ranges.stops - ranges.starts).mean() < block.column_count**2)


def _split_by_column_count(ranges: RowRanges, roles: ColumnRoles) -> Iterator[RegressionChunk]:
    """A chunk is padded to its largest regression, so it holds those whose dummy counts are within a factor of √2."""
    masks = [_find_required_levels(ranges, term, roles.has_intercept) for term in ranges.block.sparse]
    dummy_counts = np.maximum(sum(mask.sum(1) for mask in masks), MIN_DUMMY_COUNT // 2)
    buckets = np.ceil(2 * np.log2(dummy_counts))
    for bucket in np.unique(buckets):
        indices = np.flatnonzero(buckets == bucket)
        compact = _build_compact_ranges(ranges[indices], [_list_level_codes(mask[indices]) for mask in masks])
        columns = np.arange(1 + len(ranges.block.dense))
        for (term_columns, _), codes in zip(ranges.block.iter_sparse_terms(), compact.levels, strict=True):
            columns = np.append(columns, term_columns.start + np.arange(len(codes)))
        regressors = columns.searchsorted(roles.regressors[np.isin(roles.regressors, columns)])
        compact_roles = roles._replace(regressors=regressors, degrees=roles.degrees[columns])
        for selection in compact.split_into_chunks():
            yield RegressionChunk(indices[selection], compact[selection], compact_roles, roles, columns)


def _find_required_levels(ranges: RowRanges, term: SparseTerm, has_intercept: bool) -> Bools:
    """Regressions × levels: the dummies of `term` that each regression needs."""
    mask = np.zeros((len(ranges.starts), term.column_count + 1), np.bool_)
    for padded in ranges.iter_padded_ranges():
        codes = np.where(term.values.take(padded.rows) != 0, term.codes.take(padded.rows), term.column_count)
        mask[padded.range_indices[:, None], codes] = True
    mask = mask[:, :-1]
    if has_intercept:
        # Without a row at the reference level the dummies sum to the intercept, and the last one would be dropped as
        # collinear. Omitting it here saves the double-double solve.
        saturated = np.flatnonzero(ranges.sum_by_range(term.values != 1) == 0)
        last_levels = term.column_count - 1 - mask[saturated, ::-1].argmax(1)
        mask[saturated, last_levels] = False
    return mask


def _list_level_codes(mask: Bools) -> Ints:
    """Dummies × regressions: the codes that `mask` selects, in ascending order, followed by `PADDING_CODE`."""
    level_counts = mask.sum(1)
    levels = np.full((len(mask), level_counts.max(initial=1)), PADDING_CODE)
    _, codes = mask.nonzero()
    levels[np.arange(levels.shape[1]) < level_counts[:, None]] = codes
    return levels.T


def _build_compact_ranges(ranges: RowRanges, levels: Sequence[Ints]) -> CompactRanges:
    def get_block(double_double: bool) -> Block:
        block = ranges.data.get_block(double_double)
        terms = [term._replace(column_count=len(codes)) for term, codes in zip(block.sparse, levels, strict=True)]
        return block._replace(sparse=terms)

    data = ranges.data._replace(get_block=get_block)
    return CompactRanges(data, ranges.order, ranges.starts, ranges.stops, levels, ranges.select_residual_rows().starts)


def _compute_block_gram(block: Block, double_double: bool) -> Matrix:
    return compute_gram_double_double(block) if double_double else block.compute_gram(block.compute_root_weights())


def _recode_term(term: SparseTerm, levels: Ints) -> SparseTerm:
    """Replace the codes of `term` (regressions × rows) by their indices in `levels`. Other levels get a value of 0."""
    # Offsetting each regression's codes makes all the keys ascend, so that one binary search serves all regressions.
    offsets = np.arange(levels.shape[1])[:, None] * (PADDING_CODE + 1)
    level_keys = (levels.T + offsets).ravel()
    row_keys = term.codes + offsets
    indices = np.minimum(level_keys.searchsorted(row_keys), len(level_keys) - 1)
    has_level = level_keys[indices] == row_keys
    codes = (indices % term.column_count).astype(term.codes.dtype)
    low = None if term.low is None else term.low * has_level
    return SparseTerm(codes, term.values * has_level, term.column_count, low)
