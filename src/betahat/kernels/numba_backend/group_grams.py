"""Kernels for the Gram matrices of subsets of rows. Empty `weights` stand for ones."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from betahat.kernels.arrays import CACHE_LINE_BYTES, FLOAT_BYTES, Floats, Ints
from betahat.kernels.numba_backend.jit import (
    Addresses,
    compile_kernel,
    get_column_addresses,
    get_vector_view,
    prefetch_address,
    to_array_or_empty,
)
from betahat.kernels.numba_backend.simd import LANES, load_lanes, make_zero_lanes, multiply_add_lanes, store_lanes
from betahat.kernels.numba_backend.tiles import TILE_ROWS, add_tile_products, allocate_workspace

UnsignedInts = NDArray[np.uint32]
CHUNK_ROWS_PER_GROUP = 128
"""Rows are sorted in chunks: short enough to stay in the cache, and long enough to fill much of each group's tile."""
MIN_SORTED_ROWS_PER_GROUP = 12
"""With fewer rows in a group, adding them one at a time is faster than filling a tile."""
PREFETCH_ROWS = 8


def add_narrow_grams(
    columns: Sequence[Floats], shift: Floats, weights: Floats | None, codes: Ints, out: Floats
) -> None:
    """Add Z′WZ over the rows with code g to `out[g]`. With many columns, BLAS is faster."""
    group_count, column_count, _ = out.shape
    addresses = get_column_addresses(columns)
    weights = to_array_or_empty(weights)
    groups = codes.astype(np.uint32)
    if len(codes) < MIN_SORTED_ROWS_PER_GROUP * group_count:
        products = np.empty(column_count**2 + LANES)
        _add_outer_products(addresses, shift, weights, groups, np.ones(column_count + LANES), products, out)
        return
    chunk_rows = CHUNK_ROWS_PER_GROUP * max(group_count, 32)
    group_stops = np.empty(group_count + 1, np.uint32)
    order = np.empty(min(chunk_rows, len(codes)), np.uint32)
    tile, partial_sums = allocate_workspace(column_count)
    _add_group_grams(addresses, shift, weights, groups, group_stops, order, tile, partial_sums, out)


@compile_kernel
def _add_outer_products(
    column_addresses: Addresses,
    shift: Floats,
    weights: Floats,
    codes: UnsignedInts,
    row: Floats,
    products: Floats,
    out: Floats,
) -> None:
    """Add each row's outer product to its group. `row`, which starts with 1, and `products` are padded workspace."""
    size = out.shape[1]
    for i in range(len(codes)):
        later_group = out.ctypes.data + np.uintp(codes[min(i + PREFETCH_ROWS, len(codes) - 1)] * out.strides[0])
        for offset in range(0, out.strides[0] + CACHE_LINE_BYTES - FLOAT_BYTES, CACHE_LINE_BYTES):
            prefetch_address(later_group + np.uintp(offset))
        weight = weights[i] if len(weights) else 1.0
        if weight:
            for j in range(len(column_addresses)):
                row[j + 1] = get_vector_view(column_addresses[j], i, 1, np.float64)[0] - shift[j]
            for j in range(size):
                for k in range(0, size, LANES):  # The next j overwrites the lanes past the last column.
                    values = multiply_add_lanes(make_zero_lanes(), weight * row[j], load_lanes(row.ctypes.data, k))
                    store_lanes(products.ctypes.data, j * size + k, values)
            gram = get_vector_view(out.ctypes.data, codes[i] * size * size, size * size, np.float64)
            for k in range(len(gram)):
                gram[k] += products[k]


@compile_kernel
def _add_group_grams(
    column_addresses: Addresses,
    shift: Floats,
    weights: Floats,
    codes: UnsignedInts,
    group_stops: UnsignedInts,
    order: UnsignedInts,
    tile: Floats,
    partial_sums: Floats,
    out: Floats,
) -> None:
    for start in range(0, len(codes), max(len(order), 1)):
        _sort_rows_by_group(codes, weights, start, min(start + len(order), len(codes)), group_stops, order)
        group_start = 0
        for group in range(len(out)):
            group_stop = int(group_stops[group])
            if group_start == group_stop:
                continue
            rows = order[group_start:group_stop]
            compute_subset_gram(column_addresses, len(codes), shift, weights, rows, tile, partial_sums)
            for a in range(out.shape[1]):
                for b in range(out.shape[1]):
                    out[group, a, b] += partial_sums[min(a, b), max(a, b)]
            group_start = group_stop


@compile_kernel
def _sort_rows_by_group(
    codes: UnsignedInts, weights: Floats, start: int, stop: int, group_stops: UnsignedInts, order: UnsignedInts
) -> None:
    """Counting-sort the rows in `start:stop` with nonzero weight into `order`. Group g ends at `group_stops[g]`."""
    group_stops[:] = 0
    for i in range(np.uint64(start), np.uint64(stop)):
        if not len(weights) or weights[i] != 0:
            group_stops[np.uint32(codes[i] + 1)] += 1
    for group in range(1, len(group_stops)):
        group_stops[group] += group_stops[group - 1]
    for i in range(np.uint64(start), np.uint64(stop)):
        if not len(weights) or weights[i] != 0:
            order[group_stops[codes[i]]] = i
            group_stops[codes[i]] += 1


@compile_kernel
def compute_subset_gram(
    column_addresses: Addresses,
    column_length: int,
    shift: Floats,
    weights: Floats,
    rows: UnsignedInts | Ints,
    tile: Floats,
    out: Floats,
) -> None:
    """Write the upper triangle of Z′WZ over the row indices `rows` to `out`."""
    out[:] = 0
    root_weights = tile[0]
    for start in range(0, len(rows), TILE_ROWS):
        tile_rows = rows[start : start + TILE_ROWS]
        for i in range(len(tile_rows)):
            root_weights[i] = np.sqrt(weights[np.uint64(tile_rows[i])]) if len(weights) else 1.0
        for j in range(len(column_addresses)):
            values = get_vector_view(column_addresses[j], 0, column_length, np.float64)
            tile_column = tile[j + 1]
            column_shift = shift[j]
            for i in range(len(tile_rows)):
                tile_column[i] = (values[np.uint64(tile_rows[i])] - column_shift) * root_weights[i]
        add_tile_products(tile, len(tile_rows), out, column_addresses[:0], start)  # No prefetching.
