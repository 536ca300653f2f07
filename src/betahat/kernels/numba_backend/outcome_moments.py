"""The moments of many outcomes with the same regressors. Each outcome is read once, while the regressors stay cached.

X is the constant and the regressors, with K columns, and Y is the m outcomes. A panel is a transposed copy of some rows
of X, with `MICROKERNEL_SIZE` further vectors through which the outcomes pass.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from betahat.kernels.arrays import FLOAT_BYTES, Causes, Floats, Ints, round_up
from betahat.kernels.numba_backend.jit import (
    Addresses,
    compile_compact_kernel,
    compile_kernel,
    get_column_addresses,
)
from betahat.kernels.numba_backend.scan import HASH_MULTIPLIER, scan_tile_column
from betahat.kernels.numba_backend.simd import (
    LANES,
    load_lanes,
    multiply_masked,
    store_lanes,
)
from betahat.kernels.numba_backend.simd_products import MICROKERNEL_SIZE, add_square, add_triangle
from betahat.kernels.numba_backend.tiles import TILE_ROWS, allocate_tile

PANEL_ELEMENTS = 1 << 15
"""Half of a typical second-level cache."""


def scan_and_sum_outcomes(
    columns: Sequence[Floats],
    mask_addresses: Addresses,
    shift: Floats,
    scale: Floats,
    outcome_count: int,
    causes: Causes,
    digests: Ints,
) -> tuple[Floats, bool]:
    """Scan `columns`, which are Y and then the regressors, as `scan.scan_columns` does.

    Returns:
        Z′S²Z over the valid rows, with zeros between different outcomes; and whether all rows are valid.
    """
    size = 1 + len(columns) - outcome_count
    padded_size = round_up(size, MICROKERNEL_SIZE)
    panel = allocate_panel(padded_size + MICROKERNEL_SIZE)
    addresses = get_column_addresses(columns)
    for _ in range(2):  # The second run excludes the rows in which the first found an invalid outcome.
        digests[:] = 0
        sums, partial_sums = np.zeros((2, padded_size + round_up(outcome_count, MICROKERNEL_SIZE), len(panel)))
        are_regressors_valid, are_outcomes_valid = _scan_and_sum(
            addresses, mask_addresses, causes, digests, shift, scale, outcome_count, panel, partial_sums, sums
        )
        if are_outcomes_valid:
            break
    outcomes = np.arange(outcome_count)
    regressors = np.append(0, np.arange(1 + outcome_count, 1 + len(columns)))
    outcome_sums = sums[padded_size:][:outcome_count]
    gram = np.zeros((1 + len(columns), 1 + len(columns)))
    gram[regressors[:, None], regressors] = np.triu(sums[:size, :size]) + np.triu(sums[:size, :size], 1).T
    gram[1 : 1 + outcome_count, regressors] = outcome_sums[:, :size]
    gram[regressors, 1 : 1 + outcome_count] = outcome_sums[:, :size].T
    gram[1 + outcomes, 1 + outcomes] = outcome_sums[outcomes, padded_size + outcomes % MICROKERNEL_SIZE]
    return gram, are_regressors_valid and are_outcomes_valid


def allocate_panel(vector_count: int) -> Floats:
    return allocate_tile(vector_count, max(PANEL_ELEMENTS // vector_count // TILE_ROWS, 1) * TILE_ROWS)


@compile_kernel
def _scale_vector(address: Any, factors: Any, row_count: int) -> None:
    """Multiply the vector at `address` by `factors`. Where a factor is 0, so is the result."""
    for row in range(0, row_count, LANES):
        store_lanes(address, row, multiply_masked(load_lanes(factors, row), load_lanes(address, row)))


@compile_compact_kernel
def _scan_and_sum(
    column_addresses: Addresses,
    mask_addresses: Addresses,
    causes: Causes,
    digests: Ints,
    shift: Floats,
    scale: Floats,
    outcome_count: int,
    panel: Floats,
    partial_sums: Floats,
    sums: Floats,
) -> tuple[bool, bool]:
    """Add the upper triangle of X′S²X to `sums`, and below it Y′S²X, followed by the diagonal squares of Y′S²Y.

    A row is excluded if it has a cause after the scan of X. Return whether all regressors and all outcomes are valid.
    """
    padded_size = len(panel) - MICROKERNEL_SIZE
    panel_rows = panel.shape[1] - LANES
    causes_address = np.uintp(causes.ctypes.data)
    panel_address = np.uintp(panel.ctypes.data)
    stride = np.uintp(panel.strides[0])
    outcomes = panel_address + np.uintp(padded_size) * stride
    sums_address = np.uintp(partial_sums.ctypes.data)
    sums_stride = np.uintp(partial_sums.strides[0])
    are_regressors_valid = True
    are_outcomes_valid = True
    for start in range(0, len(causes), panel_rows):
        stop = min(start + panel_rows, len(causes))
        padded_rows = (stop - start + LANES - 1) // LANES * LANES

        is_panel_valid, is_scaled = _pack_regressors(
            column_addresses, mask_addresses, causes, digests, shift, scale, outcome_count, start, stop, panel
        )
        are_regressors_valid &= is_panel_valid
        for row in range(0, padded_rows, TILE_ROWS):
            tile = panel_address + np.uintp(FLOAT_BYTES * row)
            line_count = min(TILE_ROWS, padded_rows - row) // LANES
            for a in range(0, padded_size, MICROKERNEL_SIZE):
                for b in range(a, padded_size, MICROKERNEL_SIZE):
                    left = tile + np.uintp(a) * stride
                    out = sums_address + np.uintp(a) * sums_stride + np.uintp(FLOAT_BYTES * b)
                    add_square(left, tile + np.uintp(b) * stride, stride, line_count, out, sums_stride, (left,))

        for first in range((outcome_count - 1) // MICROKERNEL_SIZE * MICROKERNEL_SIZE, -1, -MICROKERNEL_SIZE):
            last = min(first + MICROKERNEL_SIZE, outcome_count) - 1
            for row in range(start, stop, TILE_ROWS):
                tile = panel_address + np.uintp(FLOAT_BYTES * (row - start))
                row_count = min(TILE_ROWS, stop - row)
                for j in range(last, first - 1, -1):
                    out = outcomes + np.uintp(j - first) * stride
                    digest, is_valid = scan_tile_column(
                        column_addresses[j], mask_addresses[j], j, row, row_count, causes_address, shift[j], out
                    )
                    digests[j] = digests[j] * HASH_MULTIPLIER + digest
                    are_outcomes_valid &= is_valid
                    if is_scaled:
                        _scale_vector(out, tile, row_count)

                # Each square prefetches the next tile of two outcomes, which are the next ones after the last tile.
                is_last_tile = row + TILE_ROWS >= stop
                j = max(first - MICROKERNEL_SIZE, 0) if is_last_tile else first
                offset = np.uintp(FLOAT_BYTES * (start if is_last_tile else row + TILE_ROWS))
                line_count = (row_count + LANES - 1) // LANES
                for b in range(0, padded_size + 1, MICROKERNEL_SIZE):
                    out = sums_address + np.uintp(padded_size + first) * sums_stride + np.uintp(FLOAT_BYTES * b)
                    index = j + b // MICROKERNEL_SIZE
                    prefetches = (
                        column_addresses[min(index, outcome_count - 1, j + MICROKERNEL_SIZE - 1)] + offset,
                        column_addresses[min(j + MICROKERNEL_SIZE - 1, outcome_count - 1)] + offset,
                    )
                    if b < padded_size:
                        right = tile + np.uintp(b) * stride
                        add_square(outcomes, right, stride, line_count, out, sums_stride, prefetches)
                    else:
                        add_triangle(outcomes, outcomes, stride, line_count, out, sums_stride, prefetches)

        # Summing in two levels limits rounding error.
        for a in range(len(sums)):
            for b in range(len(panel)):
                sums[a, b] += partial_sums[a, b]
                partial_sums[a, b] = 0.0
    return are_regressors_valid, are_outcomes_valid


@compile_compact_kernel
def _pack_regressors(
    column_addresses: Addresses,
    mask_addresses: Addresses,
    causes: Causes,
    digests: Ints,
    shift: Floats,
    scale: Floats,
    outcome_count: int,
    start: int,
    stop: int,
    panel: Floats,
) -> tuple[bool, bool]:
    """Scan the rows `start:stop` of X, and write SX to `panel`. Return whether X is valid, and whether S is not I."""
    size = 1 + len(column_addresses) - outcome_count
    padded_rows = (stop - start + LANES - 1) // LANES * LANES
    causes_address = np.uintp(causes.ctypes.data)
    panel_address = np.uintp(panel.ctypes.data)
    stride = np.uintp(panel.strides[0])
    all_valid = True
    for a in range(size - 1, 0, -1):  # A row's first invalid column is written last.
        j = outcome_count + a - 1
        for row in range(start, stop, TILE_ROWS):
            out = panel_address + np.uintp(a) * stride + np.uintp(FLOAT_BYTES * (row - start))
            row_count = min(TILE_ROWS, stop - row)
            digest, is_valid = scan_tile_column(
                column_addresses[j], mask_addresses[j], j, row, row_count, causes_address, shift[j], out
            )
            digests[j] = digests[j] * HASH_MULTIPLIER + digest
            all_valid &= is_valid
    is_scaled = False
    for i in range(padded_rows):
        factor = 0.0
        if start + i < stop and not causes[start + i]:
            factor = scale[start + i] if len(scale) else 1.0
        panel[0, i] = factor
        is_scaled |= factor != 1
    for a in range(1, size if is_scaled else 0):
        _scale_vector(panel_address + np.uintp(a) * stride, panel_address, padded_rows)
    return all_valid, is_scaled
