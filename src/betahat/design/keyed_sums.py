"""Match keys across partitions, each of which has its own group codes, and merge sums by group."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from betahat.design.groups import GroupCodes, factorize_columns
from betahat.io.columns import Column, to_column
from betahat.kernels.arrays import Bools, Floats, Ints
lazy from betahat.io.common_types import concat_keys


class LocalSums(NamedTuple):
    """A row of sums for each group code of one partition."""

    groups: GroupCodes
    is_observed: Bools
    """Whether any row contributed to each code."""
    sums: Floats

    def __add__(self, other: LocalSums) -> LocalSums:  # type: ignore[override]
        """Overwrites `sums`, since a new table would be as large."""
        return LocalSums(self.groups, self.is_observed | other.is_observed, np.add(self.sums, other.sums, self.sums))

    @property
    def size(self) -> int:
        return int(np.count_nonzero(self.is_observed))

    def to_keyed_sums(self) -> KeyedSums:
        codes = np.flatnonzero(self.is_observed)
        sums = self.sums if len(codes) == len(self.sums) else self.sums.take(codes, axis=0)
        return KeyedSums(self.groups.decode_key_series(codes), sums)


class KeyedSums(NamedTuple):
    """A row of sums for each distinct key."""

    keys: Sequence[pl.Series]
    sums: Floats

    def __add__(self, other: KeyedSums) -> KeyedSums:  # type: ignore[override]
        if not (self.size and other.size):
            return self if self.size else other
        if all(left.equals(right, check_dtypes=True) for left, right in zip(self.keys, other.keys, strict=True)):
            return KeyedSums(self.keys, self.sums + other.sums)
        groups = factorize_concatenated_keys(self.keys, other.keys)
        union_codes = np.flatnonzero(np.bincount(groups.codes))
        sums = _reindex_sums(self.sums, groups.codes[: self.size], union_codes)
        sums += _reindex_sums(other.sums, groups.codes[self.size :], union_codes)
        return KeyedSums(groups.decode_key_series(union_codes), sums)

    @property
    def size(self) -> int:
        return len(self.sums)


def concatenate_keys(*partition_keys: pl.Series) -> Column:
    """Concatenate one key column of several partitions, in a type that holds all their values."""
    keys = concat_keys(partition_keys).rechunk()
    return to_column("key", keys).slice_rows(0, len(keys))


def factorize_concatenated_keys(first: Sequence[pl.Series], second: Sequence[pl.Series]) -> GroupCodes:
    """Give common codes to two tables of keys. The rows of `first` precede those of `second`."""
    return factorize_columns([concatenate_keys(*pair) for pair in zip(first, second, strict=True)])


def find_key_indices(keys: Sequence[pl.Series], reference_keys: Sequence[pl.Series]) -> Ints:
    """Return the index of each row of `keys` in `reference_keys`.

    The index is -1 if the key is missing, is absent, or equals several reference keys in the common type.
    """
    if keys[0].is_empty():
        return np.zeros(0, np.intp)
    reference_count = len(reference_keys[0])
    groups = factorize_concatenated_keys(reference_keys, keys)
    is_present = np.ones(len(groups.codes), np.bool_) if groups.present is None else groups.present
    reference_rows = np.flatnonzero(is_present[:reference_count])
    reference_codes = groups.codes[reference_rows]
    index_by_code = np.full(groups.group_count, -1, np.intp)
    index_by_code[reference_codes] = reference_rows
    index_by_code[np.bincount(reference_codes, minlength=groups.group_count) > 1] = -1
    return np.where(is_present[reference_count:], index_by_code[groups.codes[reference_count:]], -1)


def _reindex_sums(sums: Floats, codes: Ints, target_codes: Ints) -> Floats:
    """Return the row of `sums` for each of the ascending `target_codes`, or zeros if it is not among `codes`."""
    row_by_code = np.full(target_codes[-1] + 1, -1, np.intp)
    row_by_code[codes] = np.arange(len(codes))
    rows = row_by_code[target_codes]
    reindexed = sums.take(rows, axis=0)
    reindexed[rows < 0] = 0
    return reindexed
