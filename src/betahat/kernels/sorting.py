"""Indirect sorting at nearly the speed of NumPy's direct sort, which is several times that of its `argsort`."""

from typing import Any

import numpy as np

from betahat.kernels.arrays import Ints

MIN_PACKED_LENGTH = 4096


def sort_with_indices(values: Any) -> tuple[Any, Ints]:
    """Return the finite `values` in ascending order, and the index of each in `values`. Ties are in no given order."""
    if len(values) < MIN_PACKED_LENGTH:
        order = values.argsort()
        return values.take(order), order
    # Each index replaces the lowest bits of its value's mantissa, so one direct sort moves both.
    index_mask = (1 << len(values).bit_length()) - 1
    order = values.astype(np.float64, copy=False).view(np.int64) & ~index_mask
    order |= np.arange(len(values))
    order.view(np.float64).sort()
    order &= index_mask
    sorted_values = values.take(order, mode="clip")
    if not (sorted_values[1:] < sorted_values[:-1]).any():
        return sorted_values, order
    # Only values that differ in the replaced bits alone are out of order, and a stable sort merges the sorted runs.
    correction = sorted_values.argsort(kind="stable")
    return sorted_values.take(correction), order.take(correction)
