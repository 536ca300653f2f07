"""Nearest-neighbour residuals in NumPy, which estimate each row's error variance without a model of the mean.

Reference:
    Abadie and Imbens (2006), Econometrica 74, 235-267.
"""

from functools import reduce

import numpy as np

from betahat.kernels.arrays import Floats
from betahat.kernels.parallel import split_range

NEIGHBOR_COUNT = 3
TIE_TOLERANCE = 2.0**-26
"""Distances that differ by less than this fraction are tied, so that rounding does not break a regular grid's ties."""
CHUNK_ROWS = 1 << 14


def compute_neighbor_residuals(positions: Floats, values: Floats) -> Floats:
    """See `KernelBackend.compute_neighbor_residuals`."""
    is_new = positions[1:] != positions[:-1]
    if is_new.all():
        counts, sums = _sum_neighborhoods(positions, np.ones(len(values)), values, _compute_radii(positions))
    else:  # Tied rows have the same neighbourhood, so each distinct position is searched once.
        starts = np.flatnonzero(np.append(True, is_new))
        sizes = np.diff(starts, append=len(positions))
        radii = _compute_radii(positions)[starts]
        totals = _sum_neighborhoods(positions[starts], sizes.astype(np.float64), np.add.reduceat(values, starts), radii)
        counts, sums = totals.repeat(sizes, axis=1)
    residuals: Floats = (counts * values - sums) / np.sqrt(counts * (counts - 1))
    return residuals


def _compute_radii(positions: Floats) -> Floats:
    """Return each row's distance to its farthest neighbour: the least reach of any run of rows that contains it."""
    padded = _pad_vector(positions, -np.inf, np.inf)
    radii = np.empty(len(positions))
    for start, stop in split_range(len(positions), CHUNK_ROWS):
        gaps = [np.abs(window - positions[start:stop]) for window in _list_shifted_views(padded, start, stop)]
        reaches = map(np.maximum, gaps, gaps[NEIGHBOR_COUNT:], strict=False)
        radii[start:stop] = reduce(np.minimum, reaches) * (1 + TIE_TOLERANCE)
    return radii


def _sum_neighborhoods(positions: Floats, sizes: Floats, sums: Floats, radii: Floats) -> Floats:
    """Sum `sizes` and `sums` over the distinct `positions` within each one's radius. The shape is (2, positions)."""
    vectors = [_pad_vector(positions, -np.inf, np.inf), _pad_vector(sizes, 0, 0), _pad_vector(sums, 0, 0)]
    totals = np.zeros((2, len(positions)))
    for start, stop in split_range(len(positions), CHUNK_ROWS):
        rows = slice(start, stop)
        views = (_list_shifted_views(vector, start, stop) for vector in vectors)
        for other_positions, other_sizes, other_sums in zip(*views, strict=True):
            is_neighbor = (np.abs(other_positions - positions[rows]) <= radii[rows]).astype(np.float64)
            totals[0, rows] += is_neighbor * other_sizes
            totals[1, rows] += is_neighbor * other_sums
    return totals


def _pad_vector(values: Floats, before: float, after: float) -> Floats:
    return np.concatenate([[before] * NEIGHBOR_COUNT, values, [after] * NEIGHBOR_COUNT])


def _list_shifted_views(padded: Floats, start: int, stop: int) -> list[Floats]:
    """Return the rows `start:stop` of a padded vector, shifted by each offset within ±NEIGHBOR_COUNT."""
    return [padded[start + offset : stop + offset] for offset in range(2 * NEIGHBOR_COUNT + 1)]
