"""Select, sort and renumber rows by integer keys."""

import numpy as np

from betahat.kernels.arrays import Bools, Ints, is_sorted

MAX_SLOTS_PER_KEY = 4


def select_kept_rows(keep: Bools | None, values: Ints) -> tuple[Ints, Ints]:
    """Return the indices of the rows in `keep`, and their `values`."""
    if keep is None:
        return np.arange(len(values)), values
    rows = np.flatnonzero(keep)
    return rows, values.take(rows)


def sort_rows_by_key(rows: Ints, keys: Ints) -> tuple[Ints, Ints]:
    """Sort ascending `rows` and their non-negative `keys` by key, and then by row.

    Distinct keys in a narrow range, as those of a panel's rows are, index their own positions. For other keys, sorting
    both packed into one int64 is several times faster than an argsort.
    """
    if is_sorted(keys):
        return rows, keys
    row_bits = int(rows[-1]).bit_length()
    max_key = int(keys.max())
    if len(keys) <= max_key + 1 <= MAX_SLOTS_PER_KEY * len(keys) and row_bits < 32:
        row_by_key = np.full(max_key + 1, -1, np.int32)
        row_by_key[keys] = rows
        if len(sorted_keys := np.flatnonzero(row_by_key >= 0)) == len(keys):
            return row_by_key.take(sorted_keys).astype(np.int64), sorted_keys
    if max_key.bit_length() + row_bits > 63:
        order = keys.argsort(kind="stable")
        return rows[order], keys[order]
    packed = np.left_shift(keys, row_bits, dtype=np.int64)
    packed |= rows
    packed.sort()
    return packed & ((1 << row_bits) - 1), packed >> row_bits


def concatenate_ranges(starts: Ints, stops: Ints) -> Ints:
    """Return the integers of each range from `starts[i]` to `stops[i]`, in order."""
    lengths = stops - starts
    return np.asarray(np.arange(lengths.sum()) + (stops - lengths.cumsum()).repeat(lengths))


def compact_codes(codes: Ints) -> Ints:
    """Renumber nonnegative `codes` consecutively from 0, in ascending order."""
    return (np.cumsum(np.bincount(codes) > 0) - 1)[codes]
