"""Gaussian elimination of `LANES` Gram matrices at a time, one in each SIMD lane."""

from betahat.kernels.numba_backend.jit import compile_inline
from betahat.kernels.numba_backend.simd import (
    LANES,
    broadcast_lanes,
    compute_square_roots,
    invert_masked,
    load_lanes,
    make_zero_lanes,
    multiply_add_lanes,
    store_lanes,
)


@compile_inline
def eliminate_tile(tile_address: int, size: int, regressor_count: int) -> None:
    """Eliminate the first `regressor_count` columns as `linalg.batched.factorization` does, dropping those of zeros.

    The tile is ordered by column, row and lane. On entry it needs only the upper triangle. The original diagonal is
    saved in an extra column.
    """
    column_stride = size * LANES
    diagonal = size * column_stride
    zeros = make_zero_lanes()
    for k in range(size):
        for i in range(k):
            store_lanes(tile_address, (i * size + k) * LANES, load_lanes(tile_address, (k * size + i) * LANES))
        store_lanes(tile_address, diagonal + k * LANES, load_lanes(tile_address, (k * size + k) * LANES))
    for j in range(regressor_count):
        pivot_column = j * column_stride
        pivot = load_lanes(tile_address, pivot_column + j * LANES)
        inverse_pivot = invert_masked(pivot, load_lanes(tile_address, diagonal + j * LANES))
        negated_inverse = multiply_add_lanes(zeros, -1.0, inverse_pivot)
        store_lanes(tile_address, pivot_column + j * LANES, broadcast_lanes(1.0))
        for later_column in range(pivot_column + column_stride, diagonal, column_stride):
            multiplier = multiply_add_lanes(zeros, negated_inverse, load_lanes(tile_address, later_column + j * LANES))
            store_lanes(tile_address, later_column + j * LANES, zeros)
            for row in range(0, column_stride, LANES):
                entry = load_lanes(tile_address, later_column + row)
                entry = multiply_add_lanes(entry, multiplier, load_lanes(tile_address, pivot_column + row))
                store_lanes(tile_address, later_column + row, entry)
        inverse_norm = compute_square_roots(inverse_pivot)
        for i in range(size):
            normalized = multiply_add_lanes(zeros, inverse_norm, load_lanes(tile_address, pivot_column + i * LANES))
            store_lanes(tile_address, pivot_column + i * LANES, zeros if j < i < regressor_count else normalized)
