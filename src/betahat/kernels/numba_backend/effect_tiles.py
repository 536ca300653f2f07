"""The fixed-effect kernels that read the data, one tile at a time.

A tile holds `LANES` variables of `TILE_ROWS` rows, by row. The data are stored by column, so the kernels transpose them
in squares of `LANES` rows and columns.
"""

from typing import Any

import numpy as np

from betahat.kernels.arrays import FLOAT_BYTES, Floats
from betahat.kernels.numba_backend.jit import (
    Addresses,
    compile_compact_kernel,
    compile_inline,
    compile_kernel,
    prefetch_address,
)
lazy from betahat.kernels.numba_backend.memory import (
    add_scaled_lanes,
    load_code,
    load_factor,
    transpose_square,
)
lazy from betahat.kernels.numba_backend.simd import (
    LANES,
    load_lanes,
    load_partial_lanes,
    make_zero_lanes,
    multiply_add_lanes,
    multiply_masked,
    store_lanes,
    subtract_scalar,
    sum_lanes,
)

TILE_ROWS = 128
PREFETCH_ROWS = 32
MAX_CACHED_ELEMENTS = 1 << 17
"""A table of this size stays in the second-level cache, so prefetching its groups would only cost time."""


@compile_inline
def prefetch_group(table: Any, codes: Any, row: int, stride: int) -> None:
    """Prefetch the group of `row`. In a long loop body, the processor overlaps too few cache misses by itself."""
    prefetch_address(table + np.uintp(FLOAT_BYTES * stride * load_code(codes, row)))


@compile_kernel
def gather_terms(term_addresses: Addresses, offset: int, stride: int, start: int, stop: int, tile: Any) -> None:
    """Write D @ tables to the tile, for the rows `start:stop`.

    Each row of `term_addresses` locates a term's codes, values (0 for ones) and table. The lanes of a table start at
    element `offset`, and its rows are `stride` elements apart.
    """
    # Up to three leading terms without values share one loop. The first term has none.
    plain_count = 1
    while plain_count < min(len(term_addresses), 3) and not term_addresses[plain_count, 1]:
        plain_count += 1
    first_codes, first_table = term_addresses[0, 0], term_addresses[0, 2]
    second_codes, second_table = term_addresses[plain_count // 2, 0], term_addresses[plain_count // 2, 2]
    third_codes, third_table = term_addresses[plain_count - 1, 0], term_addresses[plain_count - 1, 2]
    for row in range(start, stop):
        total = load_lanes(first_table, load_code(first_codes, row) * stride + offset)
        if plain_count > 1:
            total = multiply_add_lanes(
                total, 1.0, load_lanes(second_table, load_code(second_codes, row) * stride + offset)
            )
        if plain_count > 2:
            total = multiply_add_lanes(
                total, 1.0, load_lanes(third_table, load_code(third_codes, row) * stride + offset)
            )
        store_lanes(tile, (row - start) * LANES, total)
    for term in range(plain_count, len(term_addresses)):
        codes, values, table = term_addresses[term, 0], term_addresses[term, 1], term_addresses[term, 2]
        for row in range(start, stop):
            effect = load_lanes(table, load_code(codes, row) * stride + offset)
            add_scaled_lanes(tile, (row - start) * LANES, load_factor(values, row), effect)


@compile_kernel
def scatter_terms(term_addresses: Addresses, offset: int, stride: int, start: int, stop: int, tile: Any) -> None:
    """Add D′ @ tile to the tables. This is the transpose of `gather_terms`, and any term may have values."""
    # Interleave four ranges of rows. With sorted codes, each addition would otherwise depend on the previous one.
    range_length = (stop - start) >> 2
    for term in range(len(term_addresses)):
        codes, values, table = term_addresses[term, 0], term_addresses[term, 1], term_addresses[term, 2]
        for step in range(start, start + range_length):
            for range_index in range(4):
                row = step + range_index * range_length
                index = load_code(codes, row) * stride + offset
                add_scaled_lanes(table, index, load_factor(values, row), load_lanes(tile, (row - start) * LANES))
        for row in range(start + 4 * range_length, stop):
            index = load_code(codes, row) * stride + offset
            add_scaled_lanes(table, index, load_factor(values, row), load_lanes(tile, (row - start) * LANES))


@compile_inline
def _pack_rows(
    column_addresses: Addresses,
    shift: Floats,
    scale: Any,
    first_column: int,
    start: int,
    stop: int,
    squares: Any,
    tile: Any,
) -> None:
    """Write `scale` × (columns − shift) to the tile. The lanes beyond the last column are those of `squares`."""
    for lane in range(min(LANES, len(column_addresses) - first_column)):
        column = column_addresses[first_column + lane]
        column_shift = shift[first_column + lane]
        for row in range(start, stop, LANES):
            prefetch_address(column + np.uintp(FLOAT_BYTES * (row + TILE_ROWS)))
            values = subtract_scalar(load_partial_lanes(column, row, stop - row), column_shift)
            if scale:
                values = multiply_masked(load_partial_lanes(scale, row, stop - row), values)
            store_lanes(squares, (row - start + lane) * LANES, values)
    for row in range(0, stop - start, LANES):
        transpose_square(tile, squares, row * LANES)


@compile_kernel
def accumulate_group_sums(
    column_addresses: Addresses,
    shift: Floats,
    row_count: int,
    term_addresses: Addresses,
    stride: int,
    addresses: Addresses,
) -> None:
    """`addresses` locates the scale (0 for ones), the tile, and a zeroed tile for the squares before transposition."""
    scale = addresses[0]
    tile = addresses[1]
    squares = addresses[2]
    # The last lanes are processed first, while the squares are still zero beyond the last column.
    for first_column in range((len(column_addresses) - 1) // LANES * LANES, -1, -LANES):
        for start in range(0, row_count, TILE_ROWS):
            stop = min(start + TILE_ROWS, row_count)
            _pack_rows(column_addresses, shift, scale, first_column, start, stop, squares, tile)
            scatter_terms(term_addresses, first_column, stride, start, stop, tile)


@compile_kernel
def subtract_effects(
    column_addresses: Addresses,
    shift: Floats,
    row_count: int,
    term_addresses: Addresses,
    stride: int,
    addresses: Addresses,
) -> None:
    """`addresses` locates the tile, and then each output column, which is padded to a multiple of `LANES` rows."""
    tile = addresses[0]
    for first_column in range(0, len(column_addresses), LANES):
        for start in range(0, row_count, TILE_ROWS):
            stop = min(start + TILE_ROWS, row_count)
            gather_terms(term_addresses, first_column, stride, start, stop, tile)
            for row in range(0, stop - start, LANES):
                transpose_square(tile, tile, row * LANES)
            for lane in range(min(LANES, len(column_addresses) - first_column)):
                column = column_addresses[first_column + lane]
                column_shift = shift[first_column + lane]
                output = addresses[1 + first_column + lane]
                for row in range(start, stop, LANES):
                    prefetch_address(column + np.uintp(FLOAT_BYTES * (row + TILE_ROWS)))
                    values = subtract_scalar(load_partial_lanes(column, row, stop - row), column_shift)
                    store_lanes(
                        output, row, multiply_add_lanes(values, -1.0, load_lanes(tile, (row - start + lane) * LANES))
                    )


@compile_compact_kernel
def add_within_scores(
    column_addresses: Addresses,
    shift: Floats,
    row_count: int,
    term_addresses: Addresses,
    stride: int,
    addresses: Addresses,
) -> None:
    """`addresses` locates the weights (0 for ones), the codes, the residual's coefficients and the output; and then
    zeroed squares, tiles of rows and tiles of effects, each for all `stride` columns."""
    weights = addresses[0]
    codes = addresses[1]
    coefficients = addresses[2]
    output = addresses[3]
    row_tiles = addresses[5]
    effect_tiles = addresses[6]
    second = min(1, len(term_addresses) - 1)
    first_codes, first_table = term_addresses[0, 0], term_addresses[0, 2]
    second_codes, second_table = term_addresses[second, 0], term_addresses[second, 2]
    for start in range(0, row_count, TILE_ROWS):
        stop = min(start + TILE_ROWS, row_count)
        for column in range(0, len(column_addresses), LANES):
            offset = np.uintp(FLOAT_BYTES * TILE_ROWS * column)
            squares = addresses[4] + offset
            _pack_rows(column_addresses, shift, np.uintp(0), column, start, stop, squares, row_tiles + offset)
            gather_terms(term_addresses, column, stride, start, stop, effect_tiles + offset)
        code_span = 0
        for vector in (codes, first_codes, second_codes):
            code_span += abs(load_code(vector, stop - 1) - load_code(vector, start))
        is_scattered = 2 * code_span * stride > MAX_CACHED_ELEMENTS and stop + TILE_ROWS <= row_count
        for row in range(start, stop):
            if is_scattered:
                prefetch_group(output, codes, row + PREFETCH_ROWS, stride)
                prefetch_group(first_table, first_codes, row + TILE_ROWS, stride)
                prefetch_group(second_table, second_codes, row + TILE_ROWS, stride)
            weight = load_factor(weights, row)
            if not weight:
                continue
            index = (row - start) * LANES
            values = multiply_add_lanes(load_lanes(row_tiles, index), -1.0, load_lanes(effect_tiles, index))
            products = multiply_add_lanes(make_zero_lanes(), load_lanes(coefficients, 0), values)
            for column in range(LANES, len(column_addresses), LANES):
                index += TILE_ROWS * LANES
                others = multiply_add_lanes(load_lanes(row_tiles, index), -1.0, load_lanes(effect_tiles, index))
                store_lanes(row_tiles, index, others)
                products = multiply_add_lanes(products, load_lanes(coefficients, column), others)
            factor = weight * sum_lanes(products)
            target = load_code(codes, row) * stride
            add_scaled_lanes(output, target, factor, values)
            for column in range(LANES, len(column_addresses), LANES):
                others = load_lanes(row_tiles, TILE_ROWS * column + (row - start) * LANES)
                add_scaled_lanes(output, target + column, factor, others)
