"""The kernel that adds rows to the sums of their groups."""

import numpy as np

from betahat.kernels.arrays import FLOAT_BYTES, Floats, Ints
from betahat.kernels.numba_backend.jit import Addresses, compile_kernel, prefetch_address
from betahat.kernels.numba_backend.simd import (
    LANES,
    broadcast_lanes,
    load_partial_lanes,
    mask_lanes,
    multiply_add_lanes,
    multiply_masked,
    store_lanes,
    subtract_scalar,
)
from betahat.kernels.numba_backend.simd_products import add_scaled_transpose

TILE_ROWS = 31 * LANES
"""With shorter tiles, the misses on the columns and on the sums slow each other down. An odd number of cache lines maps
the tile's columns to different cache sets."""
COLUMN_PREFETCH_ROWS = 64
SUM_PREFETCH_ROWS = 24
MIN_PREFETCHED_ELEMENTS = 1 << 18
"""A smaller table of sums stays in the cache."""


@compile_kernel
def scatter_rows(
    column_addresses: Addresses,
    shift: Floats,
    scale: Floats,
    residual_coefficients: Floats,
    codes: Ints,
    tile: Floats,
    out: Floats,
) -> None:
    """Add row i of SZ to `out[codes[i]]`, for each i.

    `tile` holds `TILE_ROWS` rows of each column. It is padded with zeros to a multiple of four columns, which are added
    four at a time as far as `out` has columns. One more column holds the residuals.
    """
    tile_address = np.uintp(tile.ctypes.data)
    tile_stride = np.uintp(FLOAT_BYTES * TILE_ROWS)
    out_address = np.uintp(out.ctypes.data)
    out_stride = np.uintp(out.strides[0])
    scale_address = np.uintp(scale.ctypes.data)
    last = len(tile) - 1
    vectorized_columns = min(last, out.shape[1]) // 4 * 4
    for start in range(0, len(codes), TILE_ROWS):
        row_count = min(len(codes) - start, TILE_ROWS)

        # Pack the tile with the scaled rows, which are multiplied by their residuals as they are added.
        for i in range(0, row_count, LANES):
            row_scales = (
                load_partial_lanes(scale_address, start + i, row_count - i) if len(scale) else broadcast_lanes(1.0)
            )
            residuals = broadcast_lanes(residual_coefficients[0] if len(residual_coefficients) else 1.0)
            store_lanes(tile_address, i, row_scales)
            for j in range(len(column_addresses)):
                prefetch_address(column_addresses[j] + np.uintp(FLOAT_BYTES * (start + i + COLUMN_PREFETCH_ROWS)))
                shifted = subtract_scalar(load_partial_lanes(column_addresses[j], start + i, row_count - i), shift[j])
                if len(residual_coefficients):
                    residuals = multiply_add_lanes(residuals, residual_coefficients[j + 1], shifted)
                scaled = multiply_masked(row_scales, shifted) if len(scale) else shifted
                store_lanes(tile_address, TILE_ROWS * (j + 1) + i, scaled)
            store_lanes(tile_address, TILE_ROWS * last + i, mask_lanes(residuals, row_scales))

        # Add 4 × 4 submatrices, then the remaining elements one at a time.
        vectorized_rows = row_count // 4 * 4
        for i in range(0, vectorized_rows, 4):
            if out.size >= MIN_PREFETCHED_ELEMENTS:
                for later_row in range(
                    start + i + SUM_PREFETCH_ROWS, min(start + i + SUM_PREFETCH_ROWS + 4, len(codes))
                ):
                    target = out_address + np.uintp(codes[np.uintp(later_row)]) * out_stride
                    prefetch_address(target)
                    prefetch_address(target + np.uintp(FLOAT_BYTES * len(column_addresses)))
            row = np.uintp(start + i)
            out_0 = out_address + np.uintp(codes[row]) * out_stride
            out_1 = out_address + np.uintp(codes[row + np.uintp(1)]) * out_stride
            out_2 = out_address + np.uintp(codes[row + np.uintp(2)]) * out_stride
            out_3 = out_address + np.uintp(codes[row + np.uintp(3)]) * out_stride
            factors = (tile[last, i], tile[last, i + 1], tile[last, i + 2], tile[last, i + 3])
            for j in range(0, vectorized_columns, 4):
                source = tile_address + np.uintp(j) * tile_stride + np.uintp(FLOAT_BYTES * i)
                offset = np.uintp(FLOAT_BYTES * j)
                targets = (out_0 + offset, out_1 + offset, out_2 + offset, out_3 + offset)
                add_scaled_transpose(source, tile_stride, factors, targets)
        for i in range(0 if vectorized_columns <= len(column_addresses) else vectorized_rows, row_count):
            code = np.uint32(codes[np.uintp(start + i)])
            for j in range(vectorized_columns if i < vectorized_rows else 0, len(column_addresses) + 1):
                out[code, np.uintp(j)] += tile[np.uintp(j), i] * tile[last, i]
