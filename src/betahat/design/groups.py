"""Factorize columns into integer codes, for factors, clusters, fixed effects and groups."""

from collections.abc import Sequence
from datetime import time, timezone
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from betahat.io.columns import Column
from betahat.kernels.arrays import Bools, Ints
from betahat.kernels.backend import select_backend
from betahat.kernels.parallel import split_range

Value = str | int | float | bool
"""A level or a key, in a form that is the same in every partition and in a saved fit."""
_CHUNK_ROWS = 1 << 18
_SAMPLE_STRIDE = 7


class GroupCodes(NamedTuple):
    """The group of each row of one partition. Some codes below `group_count` may have no rows."""

    codes: Ints
    """int32; any valid code where the key is missing."""
    group_count: int
    present: Bools | None
    """Whether the key of each row is present. None if every key is."""
    columns: Sequence[Column]

    def decode_keys(self, codes: Ints) -> list[Column]:
        """Return the key columns for `codes`, each of which must occur in some row."""
        row_count = len(self.codes)
        row_by_code = np.full(self.group_count, -1, np.intp)
        for stop in (min(16 * self.group_count, row_count), row_count):  # the first rows often include every code
            rows = np.arange(stop) if self.present is None else np.flatnonzero(self.present[:stop])
            row_by_code[self.codes[:stop] if self.present is None else self.codes[rows]] = rows
            if stop == row_count or row_by_code[codes].min(initial=0) >= 0:
                break
        return [column.take_rows(row_by_code[codes]) for column in self.columns]

    def decode_key_series(self, codes: Ints) -> list[pl.Series]:
        return [column.to_series() for column in self.decode_keys(codes)]

    def find_observed_codes(self) -> Ints:
        """Return the codes that occur in some row, in ascending order."""
        is_observed = np.zeros(self.group_count, np.bool_)
        mark_observed_codes(is_observed, self.codes, self.present)
        return np.flatnonzero(is_observed)


def mark_observed_codes(is_observed: Bools, codes: Ints, keep: Bools | None) -> None:
    """Set `is_observed` at the `codes` in `keep`. If groups are large, a sample of the rows often has every code."""
    is_long = len(codes) >= _CHUNK_ROWS // 8
    reachable = is_observed[codes.min() : codes.max() + 1] if is_long else is_observed  # a narrow range if sorted
    has_large_groups = len(codes) > 4 * _SAMPLE_STRIDE * len(reachable)
    for stride in (_SAMPLE_STRIDE, 1) if has_large_groups else (1,):
        if not reachable.all():
            sampled_codes = codes[::stride] if keep is None else codes[::stride][keep[::stride]]
            is_observed[sampled_codes.astype(np.intp)] = True


def factorize_columns(columns: Sequence[Column]) -> GroupCodes:
    """Give a code to each combination of values. The columns must come from `Column.slice_rows`."""
    return intersect_groups([_factorize_key_column(column) for column in columns])


def intersect_groups(factors: Sequence[GroupCodes]) -> GroupCodes:
    """Give a code to each combination of the groups of `factors`."""
    codes, group_count = reduce(_combine_codes, [(factor.codes, factor.group_count) for factor in factors])
    present = combine_masks([factor.present for factor in factors])
    return GroupCodes(codes, group_count, present, [column for factor in factors for column in factor.columns])


def combine_masks(masks: Sequence[Bools | None]) -> Bools | None:
    """Return the intersection of `masks`, where None means every row."""
    intersection = None
    for mask in masks:
        if mask is not None:
            intersection = mask if intersection is None else intersection & mask
    return intersection


def to_python_values(column: Column) -> list[Value]:
    """Integer-valued floats become ints, and dates ISO text, so that a level does not depend on its storage type."""
    values: list[Any]
    if column.kind == "text":
        values = column.labels[column.values].to_list()
    elif column.kind == "date":
        values = list(_format_dates(column))
    elif column.kind == "boolean":
        values = (column.values != 0).tolist()
    elif column.key_values.dtype.kind == "f":
        values = [int(value) if value.is_integer() else float(str(value)) for value in column.values]
    else:
        values = column.key_values.tolist()
    return values


def format_times(times: Any) -> list[str]:
    """Return ISO 8601 text without trailing zero fields, so that it does not depend on the time unit."""
    return [str(text).removesuffix("T00:00") for text in np.datetime_as_string(times, "auto")]


def _format_dates(column: Column) -> list[str]:
    """Zoned timestamps end with a space and their UTC offset."""
    texts = format_times(column.values)
    if column.exact is None:
        return texts
    offsets = (column.values - column.exact).astype("m8[s]").tolist()
    return [f"{text} {time(tzinfo=timezone(offset)):%:z}" for text, offset in zip(texts, offsets, strict=True)]


def _factorize_key_column(column: Column) -> GroupCodes:
    present = column.compute_valid_mask()
    column = column.spellings or column
    return GroupCodes(*_factorize_column(column, present), present, [column])


def _factorize_column(column: Column, present: Bools | None) -> tuple[Ints, int]:
    """Return the code of each row, and the number of codes."""
    values = column.key_values
    if column.kind == "text":
        return values, len(column.labels) or 1
    if values.dtype.kind == "O":
        code_by_value: dict[int, int] = {}
        codes = np.array([code_by_value.setdefault(value, len(code_by_value)) for value in values], np.int32)
        return codes, len(code_by_value) or 1
    if values.dtype.kind == "f":
        values = _convert_float_keys(values if present is None else np.where(present, values, 0))
    elif values.dtype.kind in "Mu" and values.itemsize == 8:
        values = values.view(np.int64)
    elif values.dtype.kind == "b":
        values = values.view(np.uint8)
    return _factorize_integers(values, present)


def _combine_codes(first: tuple[Ints, int], second: tuple[Ints, int]) -> tuple[Ints, int]:
    """Code the pairs of two codes, each given with its count. If few pairs are possible, each of them has a code."""
    (first_codes, first_count), (second_codes, second_count) = first, second
    row_count = len(first_codes)
    if first_count * second_count <= _get_max_range_size(row_count):
        codes = np.multiply(first_codes, second_count, dtype=np.int32)
        codes += second_codes
        return codes, first_count * second_count
    if first_count < second_count:  # The finer key is more often sorted.
        return _combine_codes(second, first)
    kernels = select_backend(row_count)
    if kernels.is_nested(first_codes, first_count, second_codes):
        return first
    first_codes, second_codes = (np.ascontiguousarray(codes, np.int32) for codes in (first_codes, second_codes))
    codes, pair_count = kernels.factorize_pairs(first_codes, first_count, second_codes, second_count)
    return codes, pair_count or 1


def _get_max_range_size(row_count: int) -> int:
    """The number of codes up to which unused ones cost less than finding the distinct values."""
    return max(row_count // 2, 256)


def _convert_float_keys(values: Any) -> Any:
    """Return int64 keys that are equal where `values` are: the values if all are integers, else their bit patterns."""
    with np.errstate(invalid="ignore"):
        integers = values.astype(np.int64)
    if (integers == values).all():
        return integers
    return np.add(values, 0.0, dtype=np.float64).view(np.int64)  # adding 0.0 turns -0.0 into 0.0


def _factorize_integers(values: Ints, present: Bools | None) -> tuple[Ints, int]:
    """Integers in a narrow range are coded by their offset from the minimum, which avoids hashing."""
    if not len(values):
        return np.zeros(0, np.int32), 1
    if present is not None:
        values = np.where(present, values, values[present.argmax()])
    kernels = select_backend(len(values))
    codes = np.empty(len(values), np.int32)
    chunks = [slice(*bounds) for bounds in split_range(len(values), _CHUNK_ROWS)]
    extremes = kernels.map_items(lambda chunk: kernels.truncate_integers(values[chunk], codes[chunk]), chunks)
    minima, maxima = zip(*extremes, strict=True)
    minimum = min(minima)
    range_size = max(maxima) - minimum + 1
    if range_size > _get_max_range_size(len(values)):
        return kernels.factorize_values(values)
    if minimum:
        unsigned_codes = codes.view(np.uint32)  # The offsets are exact modulo 2³².
        unsigned_codes -= minimum % 2**32
    return codes, range_size
