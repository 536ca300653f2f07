"""Sort groups by their keys, and rows by their groups."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from betahat.design.evaluate import evaluate_condition, get_group_codes
from betahat.design.groups import combine_masks
from betahat.design.partition import RowRange
from betahat.design.sample import Design
from betahat.io.columns import Column
from betahat.kernels.arrays import Bools, Ints


def argsort_keys(keys: Sequence[Column]) -> Ints:
    """Return the permutation that sorts the rows of `keys`. Text sorts by its declared order, if it has one."""
    return np.lexsort([_compute_sort_values(key) for key in reversed(keys)])


def mask_grouped_rows(design: Design, rows: RowRange) -> Bools | None:
    """The rows that satisfy `where` and have a `by` key. Their groups are reported, even if no row is usable."""
    spec = design.spec
    masks: list[Bools | None] = []
    if spec.where is not None:
        masks.append(np.broadcast_to(evaluate_condition(spec.where, rows) == 1, rows.row_count))
    if spec.by:
        masks.append(get_group_codes(spec.by, rows).present)
    return combine_masks(masks)


def rank_groups(design: Design, rows: RowRange, mask: Bools | None) -> tuple[Ints, list[Column], Ints]:
    """Sort the `by` groups that have a row in `mask`.

    Returns:
        The rank of each row's group, the sorted keys, and the number of rows in `mask` for each of those keys.
    """
    groups = get_group_codes(design.spec.by, rows)
    if mask is None and (groups.codes[1:] >= groups.codes[:-1]).all():  # sorted data are common, and save two passes
        first_rows = groups.codes.searchsorted(np.arange(groups.group_count + 1, dtype=np.int32))
        sizes = np.diff(first_rows)
        codes = np.flatnonzero(sizes)
        keys = [column.take_rows(first_rows[codes]) for column in groups.columns]
    else:
        sizes = np.bincount(groups.codes if mask is None else groups.codes[mask], minlength=groups.group_count)
        codes = np.flatnonzero(sizes)
        keys = groups.decode_keys(codes)
    order = argsort_keys(keys)
    sorted_codes = codes[order]
    if np.array_equal(sorted_codes, np.arange(groups.group_count)):
        return groups.codes, keys, sizes
    rank_by_code = np.zeros(groups.group_count, np.int32)
    rank_by_code[sorted_codes] = np.arange(len(codes))
    return rank_by_code.take(groups.codes), [key.take_rows(order) for key in keys], sizes[sorted_codes]


def _compute_sort_values(key: Column) -> Any:
    if key.kind != "text" or key.ordered:
        return key.key_values
    # NumPy sorts the labels, because Polars' sort hangs in a forked process.
    label_ranks = np.array(key.labels.to_list(), "T").argsort(kind="stable").argsort()
    return label_ranks[key.values]
