"""The kernels of regression discontinuity and of permutation tests. `KernelBackend` documents the methods."""

import numpy as np
from numpy.typing import NDArray

from betahat.kernels.arrays import Floats, Ints
from betahat.kernels.neighbors import NEIGHBOR_COUNT, TIE_TOLERANCE
from betahat.kernels.numba_backend.jit import compile_fastmath_kernel, compile_inline, compile_kernel
from betahat.kernels.shuffling import SPLITMIX_INCREMENT, draw_index, mix_bits

TILE_ROWS = 1024
WINDOW_REACH = NEIGHBOR_COUNT + 1

_draw_index = compile_inline(draw_index)
_mix_bits = compile_inline(mix_bits)


def sum_weighted_powers(x: Floats, weights: Floats, columns: Floats, size: int) -> tuple[Floats, Floats]:
    power_sums = np.zeros(2 * size)
    cross_products = np.zeros((size, len(columns)))
    _add_weighted_powers(x, weights, columns, np.empty(TILE_ROWS), power_sums, cross_products)
    return power_sums, cross_products


def compute_neighbor_residuals(positions: Floats, values: Floats) -> Floats:
    residuals = np.full(len(values), np.nan)
    _fill_interior_residuals(positions, values, residuals)
    _fill_remaining_residuals(positions, values, residuals)
    return residuals


def shuffle_values(values: Floats, first_indices: Ints, seeds: Ints) -> Floats:
    shuffled = np.empty((len(seeds), len(values)))
    _shuffle_values(values, first_indices.view(np.uint64), seeds.view(np.uint64), shuffled)
    return shuffled


@compile_fastmath_kernel
def _add_weighted_powers(
    x: Floats, weights: Floats, columns: Floats, tile: Floats, power_sums: Floats, cross_products: Floats
) -> None:
    """`tile` holds w xᵏ for some rows, for each k in turn."""
    for start in range(0, len(x), TILE_ROWS):
        x_tile = x[start : start + TILE_ROWS]
        weight_tile = weights[start : start + TILE_ROWS]
        for row in range(len(x_tile)):
            tile[row] = weight_tile[row]
        for power in range(len(power_sums)):
            for column in range(len(columns) if power < len(cross_products) else 0):
                values = columns[column][start:]
                total = 0.0
                for row in range(len(x_tile)):
                    total += tile[row] * values[row]
                cross_products[power, column] += total
            total = 0.0
            for row in range(len(x_tile)):
                total += tile[row]
                tile[row] *= x_tile[row]
            power_sums[power] += total


@compile_kernel
def _fill_interior_residuals(positions: Floats, values: Floats, out: Floats) -> None:
    """Search a fixed window about each row, which vectorizes. A row whose ties extend past the window gets NaN."""
    for start in range(len(values) - 2 * WINDOW_REACH):
        row = start + WINDOW_REACH
        position = positions[row]
        radius = np.inf
        for offset in range(1, NEIGHBOR_COUNT + 2):  # each run of rows that contains this one
            left_gap = position - positions[start + offset]
            right_gap = positions[start + offset + NEIGHBOR_COUNT] - position
            radius = min(radius, max(left_gap, right_gap))
        radius *= 1 + TIE_TOLERANCE
        count = 0.0
        total = 0.0
        for offset in range(1, 2 * WINDOW_REACH):
            is_neighbor = 1.0 if abs(positions[start + offset] - position) <= radius else 0.0
            count += is_neighbor
            total += is_neighbor * values[start + offset]
        residual = (count * values[row] - total) / np.sqrt(count * (count - 1))
        outer_gap = min(position - positions[start], positions[row + WINDOW_REACH] - position)
        out[row] = residual if outer_gap > radius else np.nan


@compile_kernel
def _fill_remaining_residuals(positions: Floats, values: Floats, out: Floats) -> None:
    """Replace each NaN in `out`, by growing a neighbourhood `low:high` that tied rows share."""
    row_count = len(values)
    position = np.nan
    mean = 0.0
    scale = 0.0
    for row in range(row_count):
        if not np.isnan(out[row]):
            continue
        if positions[row] != position:
            position = positions[row]
            low = row
            high = row + 1
            radius = 0.0
            while high - low < row_count:
                left_gap = position - positions[low - 1] if low else np.inf
                right_gap = positions[high] - position if high < row_count else np.inf
                if high - low <= NEIGHBOR_COUNT:
                    radius = min(left_gap, right_gap) * (1 + TIE_TOLERANCE)
                elif min(left_gap, right_gap) > radius:
                    break
                if left_gap < right_gap:
                    low -= 1
                else:
                    high += 1
            total = 0.0
            for neighbor in range(low, high):
                total += values[neighbor]
            count = float(high - low)
            mean = total / count
            scale = np.sqrt(count / (count - 1))
        out[row] = (values[row] - mean) * scale


@compile_kernel
def _shuffle_values(values: Floats, first_indices: NDArray[np.uint64], seeds: NDArray[np.uint64], out: Floats) -> None:
    for draw in range(len(seeds)):
        state = seeds[draw]
        shuffled = out[draw]
        for index in range(len(values)):
            state += SPLITMIX_INCREMENT
            first = first_indices[index]
            target = first + _draw_index(_mix_bits(state), np.uint64(index + 1) - first)
            shuffled[index] = shuffled[target]
            shuffled[target] = values[index]
