"""The kernel that takes rolling windows from their rows to their classical statistics, within the processor's cache.

The columns are the constant, the other regressors and the outcome. `types.BatchKernels.fit_windows` documents it.
"""

from typing import Any

import numpy as np

from betahat.kernels.arrays import Floats, Ints
from betahat.kernels.normwise_bound import passes_normwise_bound
from betahat.kernels.numba_backend.elimination import eliminate_tile
from betahat.kernels.numba_backend.jit import Addresses, compile_inline, compile_kernel, get_vector_view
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

_passes_normwise_bound = compile_inline(passes_normwise_bound)


@compile_kernel
def fit_windows(
    column_addresses: Addresses,
    row_count: int,
    weights: Floats,
    order: Ints,
    starts: Ints,
    anchors: Ints,
    stops: Ints,
    nobs: Floats,
    min_obs: int,
    limits: Floats,
    pair_offsets: Ints,
    shift: Floats,
    rows: Floats,
    sums: Floats,
    tile: Floats,
    lane_windows: Ints,
    first_output: int,
    out: Floats,
) -> None:
    """Collect the Gram matrices of `LANES` windows in `tile`, and solve them together.

    The parameters from `shift` to `lane_windows` are workspace. `tile` has the layout of `eliminate_tile`, with further
    columns for the shifts and for the results. `pair_offsets` locates the upper triangle in it, row by row.
    """
    size = len(shift)
    for statistic in range(len(out)):
        out[statistic, first_output : first_output + len(starts)] = np.nan
    lane = 0
    stop_window = 0
    first_row = 0
    last_window = len(starts) - 1
    while last_window >= 0 and nobs[last_window] < min_obs:
        last_window -= 1
    for window in range(last_window + 1):
        if nobs[window] < min_obs:
            continue
        if window >= stop_window:  # Sum the rows of all windows that share this anchor.
            stop_window = window + 1
            while stop_window <= last_window and anchors[stop_window] == anchors[window]:
                stop_window += 1
            first_row = starts[window]
            indices = order[first_row : stops[stop_window - 1]]
            _gather_rows(column_addresses, row_count, weights, indices, order[anchors[window]], shift, rows)
            _sum_from_anchor(rows, len(indices), anchors[window] - first_row, sums)
        backward_sums = sums[starts[window] - first_row]
        forward_sums = sums[stops[window] - first_row]
        entries = get_vector_view(tile.ctypes.data, lane, tile.size - lane, np.float64)
        for pair in range(len(pair_offsets)):
            entries[np.uint64(pair_offsets[pair])] = backward_sums[pair] + forward_sums[pair]
        for j in range(size):
            entries[np.uint64((size * (size + 1) + j) * LANES)] = shift[j]
        entries[np.uint64(size * (size + 2) * LANES)] = nobs[window]
        lane_windows[lane] = window
        lane += 1
        if lane == LANES or window == last_window:
            _solve_tile(tile.ctypes.data, size)
            _store_accurate_results(tile, size, lane_windows[:lane], nobs, limits, first_output, out)
            lane = 0


@compile_inline
def _gather_rows(
    column_addresses: Addresses, row_count: int, weights: Floats, indices: Ints, anchor: int, shift: Floats, out: Floats
) -> None:
    """Write the rows of √W Z at `indices` to `out`, and the values of row `anchor`, which they are shifted by."""
    for i in range(len(indices)):
        out[i, 0] = np.sqrt(weights[np.uint64(indices[i])]) if len(weights) else 1.0
    for j in range(1, len(shift)):
        values = get_vector_view(column_addresses[j - 1], 0, row_count, np.float64)
        column_shift = values[anchor]
        shift[j] = column_shift
        for i in range(len(indices)):
            out[i, j] = (values[np.uint64(indices[i])] - column_shift) * out[i, 0]


@compile_inline
def _sum_from_anchor(rows: Floats, row_count: int, anchor: int, out: Floats) -> None:
    """Write to `out[i]` the upper triangle of the Gram matrix of the rows between i and `anchor`, packed by row.

    The lanes past the last column are overwritten by the next pairs, or fall in the padding of `out`.
    """
    size = rows.shape[1]
    stride = out.shape[1]
    pair = 0
    for j in range(size):
        for k in range(j, size, LANES):
            forward_sums = store_lanes(out.ctypes.data, anchor * stride + pair, make_zero_lanes())
            backward_sums = forward_sums
            for i in range(anchor, row_count):
                row = load_lanes(rows.ctypes.data, i * size + k)
                forward_sums = multiply_add_lanes(forward_sums, rows[np.uint64(i), j], row)
                store_lanes(out.ctypes.data, (i + 1) * stride + pair, forward_sums)
            for i in range(anchor - 1, -1, -1):
                row = load_lanes(rows.ctypes.data, i * size + k)
                backward_sums = multiply_add_lanes(backward_sums, rows[np.uint64(i), j], row)
                store_lanes(out.ctypes.data, i * stride + pair, backward_sums)
            pair += min(size - k, LANES)


@compile_inline
def _multiply_lanes(left: Any, right: Any) -> Any:
    return multiply_add_lanes(make_zero_lanes(), left, right)


@compile_inline
def _solve_tile(tile: int, size: int) -> None:
    """Write the rows of the output, and then κ, c and the input amplification of `linalg.error_bounds`."""
    count = size - 1  # of regressors; also the outcome's index
    diagonal = size * size
    shifts = diagonal + size
    results = shifts + size
    zeros = make_zero_lanes()
    ones = broadcast_lanes(1.0)
    df = multiply_add_lanes(load_lanes(tile, results * LANES), -float(count), ones)
    eliminate_tile(tile, size, count)
    ss_residual = load_lanes(tile, (count * size + count) * LANES)
    store_lanes(tile, (count * size + count) * LANES, ones)
    dispersion = _multiply_lanes(ss_residual, invert_masked(df, ones))

    condition = zeros
    cancellation = zeros
    relative_shifts = zeros
    intercept_variance = zeros
    ss_explained = zeros
    for i in range(size):
        squared_norm = load_lanes(tile, (diagonal + i) * LANES)
        shift = load_lanes(tile, (shifts + i) * LANES)
        relative_shifts = multiply_add_lanes(
            relative_shifts, _multiply_lanes(shift, shift), invert_masked(squared_norm, ones)
        )
        residual = load_lanes(tile, (count * size + i) * LANES)
        cancellation = multiply_add_lanes(cancellation, _multiply_lanes(residual, residual), squared_norm)
        # The negated value of the combination in column i where all unshifted variables are zero.
        origin_value = _multiply_lanes(-1.0, load_lanes(tile, i * size * LANES))
        for k in range(1, i + 1):
            entry = load_lanes(tile, (i * size + k) * LANES)
            origin_value = multiply_add_lanes(origin_value, entry, load_lanes(tile, (shifts + k) * LANES))
        if i == count:
            store_lanes(tile, results * LANES, origin_value)
            break
        intercept_variance = multiply_add_lanes(intercept_variance, origin_value, origin_value)
        variance = zeros
        for k in range(i, count):
            entry = load_lanes(tile, (k * size + i) * LANES)
            variance = multiply_add_lanes(variance, entry, entry)
        condition = multiply_add_lanes(condition, variance, squared_norm)
        if i:
            theta = load_lanes(tile, (i * size + count) * LANES)
            ss_explained = multiply_add_lanes(ss_explained, theta, theta)
            store_lanes(tile, (results + i) * LANES, _multiply_lanes(-1.0, residual))
            store_lanes(
                tile, (results + count + i) * LANES, compute_square_roots(_multiply_lanes(variance, dispersion))
            )
    store_lanes(tile, (results + count) * LANES, compute_square_roots(_multiply_lanes(intercept_variance, dispersion)))

    f_statistic = _multiply_lanes(ss_explained, invert_masked(_multiply_lanes(count - 1.0, dispersion), ones))
    ss_total = multiply_add_lanes(ss_residual, 1.0, ss_explained)
    outcome_shift = load_lanes(tile, (shifts + count) * LANES)
    outcome_mean = multiply_add_lanes(outcome_shift, load_lanes(tile, 0), load_lanes(tile, count * LANES))
    input_amplification = _multiply_lanes(
        2.0 * size, multiply_add_lanes(ones, load_lanes(tile, diagonal * LANES), relative_shifts)
    )
    statistics = (df, f_statistic, ss_total, ss_explained, ss_residual, outcome_mean)
    for index, values in enumerate(statistics + (condition, cancellation, input_amplification)):  # noqa: RUF005
        store_lanes(tile, (results + 2 * count + index) * LANES, values)


@compile_inline
def _store_accurate_results(
    tile: Floats, size: int, windows: Ints, nobs: Floats, limits: Floats, first_output: int, out: Floats
) -> None:
    """Apply `linalg.error_bounds.passes_fast_error_bound` to each lane. `limits` is `FitLimits[1:]`."""
    results = tile[size * (size + 2) :]
    for lane in range(len(windows)):
        ss_residual = results[len(out) - 2, lane]
        condition = results[len(out), lane]
        cancellation = results[len(out) + 1, lane]
        row_count = nobs[np.uint64(windows[lane])]
        is_accurate = _passes_normwise_bound(condition, cancellation, ss_residual, row_count, limits[0])
        is_accurate &= condition * results[len(out) + 2, lane] < limits[1]
        for j in range(size):
            squared_norm = tile[np.uint64(size * size + j), lane]
            is_accurate &= (limits[2] < squared_norm) & (squared_norm < limits[3])
        if is_accurate:
            for statistic in range(len(out)):
                out[statistic, np.uint64(first_output + windows[lane])] = results[statistic, lane]
