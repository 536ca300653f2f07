"""Kernels for products with Z. They work on tiles: transposed copies of `TILE_ROWS` rows, which fit in the cache.

`column_addresses` locates the columns of Z other than the constant. An empty `scale` or `residual_coefficients` is
omitted from S.
"""

from typing import Any

import numpy as np

from betahat.kernels.arrays import CACHE_LINE_FLOATS, FLOAT_BYTES, Floats, allocate_aligned_zeros, round_up
from betahat.kernels.numba_backend.jit import (
    Addresses,
    compile_compact_kernel,
    compile_fastmath_kernel,
    compile_inline,
    compile_kernel,
    get_vector_view,
    prefetch_address,
)
from betahat.kernels.numba_backend.simd_products import (
    MICROKERNEL_SIZE,
    add_square,
    add_triangle,
    add_wide_rectangle,
    add_wide_triangle,
)

TILE_ROWS = 256
FLUSH_ROWS = 32 * TILE_ROWS
"""Partial sums are added to the total after this many rows. Summing in two levels limits rounding error."""
COMBINE_CHUNK_ROWS = 2048
PANEL_COLUMNS = 3 * MICROKERNEL_SIZE
"""This many columns of a tile stay in the first-level cache while they are multiplied by all the others."""


def allocate_tile(column_count: int, row_count: int) -> Floats:
    """Return a tile padded by one cache line per column, so that its columns map to different cache sets."""
    return allocate_aligned_zeros(column_count, row_count + CACHE_LINE_FLOATS)


def allocate_workspace(column_count: int) -> tuple[Floats, Floats]:
    """Return a tile and a matrix for its partial sums, both padded to a multiple of `MICROKERNEL_SIZE` columns.

    A single column beyond a multiple needs no padding, since it widens the last blocks.
    """
    padded_count = max(round_up(column_count - 1, MICROKERNEL_SIZE), column_count, MICROKERNEL_SIZE)
    return allocate_tile(padded_count, TILE_ROWS), np.zeros((padded_count, padded_count))


@compile_kernel
def pack_tile(
    column_addresses: Addresses,
    shift: Floats,
    scale: Floats,
    residual_coefficients: Floats,
    start: int,
    row_count: int,
    tile: Floats,
) -> None:
    """Write the rows `start:start + row_count` of SZ, transposed, to `tile`."""
    factors = get_vector_view(tile.ctypes.data, 0, row_count, np.float64)
    if len(residual_coefficients):
        combine_columns(column_addresses, shift, residual_coefficients, start, factors)
    else:
        for i in range(row_count):
            factors[i] = 1.0
    for i in range(row_count if len(scale) else 0):
        row_scale = scale[np.uintp(start + i)]
        factors[i] = factors[i] * row_scale if row_scale != 0 else 0.0
    for j in range(len(column_addresses)):
        values = get_vector_view(column_addresses[j], start, row_count, np.float64)
        out = get_vector_view(tile.ctypes.data, (j + 1) * tile.shape[1], row_count, np.float64)
        column_shift = shift[j]
        if len(scale):
            for i in range(row_count):
                scaled = (values[i] - column_shift) * factors[i]
                out[i] = scaled if factors[i] != 0 else 0.0
        else:
            for i in range(row_count):
                out[i] = (values[i] - column_shift) * factors[i]


@compile_kernel
def combine_columns(
    column_addresses: Addresses, shift: Floats, coefficients: Floats, first_row: int, out: Floats
) -> None:
    """Write Z @ coefficients to `out`, from `first_row` on. Adding four columns per loop saves loads and stores."""
    for start in range(0, len(out), COMBINE_CHUNK_ROWS):
        row = first_row + start
        row_count = min(COMBINE_CHUNK_ROWS, len(out) - start)
        total = get_vector_view(out.ctypes.data, start, row_count, np.float64)
        for i in range(row_count):
            total[i] = coefficients[0]
        j = int(np.intp(0))  # A literal would compile `_find_next_term` twice.
        while j < len(column_addresses):
            a, a_shift, a_slope, j = _find_next_term(column_addresses, shift, coefficients, j, row, row_count)
            b, b_shift, b_slope, j = _find_next_term(column_addresses, shift, coefficients, j, row, row_count)
            c, c_shift, c_slope, j = _find_next_term(column_addresses, shift, coefficients, j, row, row_count)
            d, d_shift, d_slope, j = _find_next_term(column_addresses, shift, coefficients, j, row, row_count)
            for i in range(row_count):
                first_pair = (a[i] - a_shift) * a_slope + (b[i] - b_shift) * b_slope
                second_pair = (c[i] - c_shift) * c_slope + (d[i] - d_shift) * d_slope
                total[i] += first_pair + second_pair


@compile_inline
def _find_next_term(
    column_addresses: Addresses, shift: Floats, coefficients: Floats, index: int, start: int, row_count: int
) -> tuple[Floats, float, float, int]:
    """Find the first column from `index` on whose coefficient is nonzero.

    Returns:
        Its values, shift and coefficient, and the next index. If there is none, the last column with coefficient 0.
    """
    while index < len(column_addresses) and not coefficients[index + 1]:
        index += 1
    j = min(index, len(column_addresses) - 1)
    values = get_vector_view(column_addresses[j], start, row_count, np.float64)
    return values, shift[j], coefficients[j + 1] * (index == j), index + 1


@compile_kernel
def add_tile_products(
    tile: Floats, row_count: int, partial_sums: Floats, prefetch_columns: Addresses, prefetch_row: int
) -> None:
    """Add the Gram matrix of `tile` to the upper triangle of `partial_sums`.

    Meanwhile, prefetch the tile of `prefetch_columns` that starts at `prefetch_row`.
    """
    line_count = -(-row_count // CACHE_LINE_FLOATS)
    if row_count % CACHE_LINE_FLOATS:
        for j in range(len(tile)):
            for i in range(row_count, line_count * CACHE_LINE_FLOATS):
                tile[j, i] = 0.0
    tile_address = np.uintp(tile.ctypes.data)
    stride = np.uintp(tile.strides[0])
    sums_address = np.uintp(partial_sums.ctypes.data)
    sums_stride = np.uintp(partial_sums.strides[0])
    squares_per_side = len(partial_sums) // MICROKERNEL_SIZE
    square_count = squares_per_side * (squares_per_side + 1) // 2
    offset = np.uintp(FLOAT_BYTES * prefetch_row)
    column_count = len(prefetch_columns)
    square = 0
    for panel_start in range(0, len(partial_sums) - 1, PANEL_COLUMNS):
        panel_stop = min(panel_start + PANEL_COLUMNS, len(partial_sums) - 1)
        for a in range(0, panel_stop, MICROKERNEL_SIZE):
            left = tile_address + np.uintp(a) * stride
            for b in range(max(a, panel_start), panel_stop, MICROKERNEL_SIZE):
                # Three columns per square cover all columns. `left` is already cached, so it serves as a no-op.
                second = square + square_count
                third = second + square_count
                prefetches = (
                    prefetch_columns[square] + offset if square < column_count else left,
                    prefetch_columns[second] + offset if second < column_count else left,
                    prefetch_columns[third] + offset if third < column_count else left,
                )
                square += 1
                out = sums_address + np.uintp(a) * sums_stride + np.uintp(FLOAT_BYTES * b)
                right = tile_address + np.uintp(b) * stride
                is_wide = b + MICROKERNEL_SIZE + 1 == len(partial_sums)
                if a == b and is_wide:
                    add_wide_triangle(left, left, stride, line_count, out, sums_stride, prefetches)
                elif a == b:
                    add_triangle(left, left, stride, line_count, out, sums_stride, prefetches)
                elif is_wide:
                    add_wide_rectangle(left, right, stride, line_count, out, sums_stride, prefetches)
                else:
                    add_square(left, right, stride, line_count, out, sums_stride, prefetches)


@compile_kernel
def flush_partial_sums(partial_sums: Floats, gram: Floats) -> None:
    """Add the upper triangle of `partial_sums` to both triangles of `gram`, and reset it to zero."""
    for a in range(len(gram)):
        for b in range(a, len(gram)):
            gram[b, a] = gram[a, b] = gram[a, b] + partial_sums[a, b]
            partial_sums[a, b] = 0.0


@compile_compact_kernel
def accumulate_gram(
    column_addresses: Addresses,
    shift: Floats,
    scale: Floats,
    residual_coefficients: Floats,
    row_count: int,
    tile: Floats,
    partial_sums: Floats,
    gram: Floats,
) -> None:
    """Add Z′S²Z to `gram`."""
    for start in range(0, row_count, TILE_ROWS):
        tile_rows = min(TILE_ROWS, row_count - start)
        pack_tile(column_addresses, shift, scale, residual_coefficients, start, tile_rows, tile)
        add_tile_products(tile, tile_rows, partial_sums, column_addresses, start + TILE_ROWS)
        if (start + tile_rows) % FLUSH_ROWS == 0 or start + tile_rows == row_count:
            flush_partial_sums(partial_sums, gram)


@compile_fastmath_kernel
def accumulate_quadratic_forms(
    column_addresses: Addresses, shift: Floats, matrix: Floats, empty_vector: Floats, tile: Floats, out: Floats
) -> None:
    """Add z′ matrix z to `out` for each row z, from the lower triangle. `tile` needs one extra column as workspace."""
    products = tile[len(matrix)]
    for start in range(0, len(out), TILE_ROWS):
        total = out[start : start + TILE_ROWS]
        pack_tile(column_addresses, shift, empty_vector, empty_vector, start, len(total), tile)
        for a in range(len(matrix)):
            if a:
                _prefetch_tile(column_addresses[a - 1], start + TILE_ROWS)
            column = tile[a]
            factor = matrix[a, a]
            for i in range(len(total)):
                products[i] = factor * column[i]
            for b in range(a):
                other_column = tile[b]
                factor = 2 * matrix[a, b]
                for i in range(len(total)):
                    products[i] += factor * other_column[i]
            for i in range(len(total)):
                total[i] += column[i] * products[i]


@compile_inline
def _prefetch_tile(column_address: Any, start: int) -> None:
    for i in range(start, start + TILE_ROWS, CACHE_LINE_FLOATS):
        prefetch_address(column_address + np.uintp(FLOAT_BYTES * i))
