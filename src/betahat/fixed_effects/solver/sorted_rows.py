"""The rows of the Schur block, sorted by the groups of the eliminated effect, so that a kernel sees whole groups."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from betahat.fixed_effects.solver.cells import EffectCodes, take_optional
from betahat.kernels.arrays import Ints
from betahat.kernels.backend import KernelBackend, map_vectors
from betahat.kernels.numba_backend.fixed_effects import sort_by_group
from betahat.kernels.parallel import split_range

MAX_TASKS = 16
ROWS_PER_TASK = 1 << 17
SAMPLED_ROWS = 1 << 12
GROUPS_PER_PARTIAL_SUM = 1 << 10
"""All groups contribute to a small effect's products. Two-level sums keep their rounding far below the tolerance."""


class SortedRows(NamedTuple):
    """Nothing here depends on the weights."""

    group_bounds: Ints
    """The rows of group g are `group_bounds[g]:group_bounds[g + 1]`."""
    order: Ints | None
    """The cell of each row; None if the cells are already sorted."""
    codes: Sequence[Ints]
    """The sorted codes of each term of the Schur block."""
    task_ranges: Sequence[Sequence[int]]
    """The start and stop group of each parallel task."""

    def estimate_variation_shares(self) -> list[float]:
        """For each term, estimate the probability that two rows of an eliminated group have different codes."""
        rows = np.arange(0, self.group_bounds[-1], self.group_bounds[-1] // SAMPLED_ROWS | 1)
        groups = self.group_bounds.searchsorted(rows, "right") - 1
        starts = self.group_bounds[groups]
        sizes = self.group_bounds[groups + 1] - starts
        other_rows = starts + (rows - starts + sizes // 2) % sizes
        return [float((codes[rows] != codes[other_rows]).mean()) for codes in self.codes]


def sort_rows(
    eliminated: EffectCodes, schur_codes: Sequence[Ints], schur_size: int, kernels: KernelBackend
) -> SortedRows:
    group_bounds, order = sort_by_group(eliminated.codes, eliminated.group_count, eliminated.group_sizes)
    codes = schur_codes
    if order is not None:
        codes = map_vectors(kernels, lambda codes: take_optional(codes, order), schur_codes, len(order))
    # Each task fills a separate table of sums, so a large Schur block calls for few tasks.
    row_count = len(eliminated.codes)
    task_count = min(2 * max(row_count // (128 * schur_size), 1), MAX_TASKS, row_count // ROWS_PER_TASK + 1)
    task_ranges = group_bounds.searchsorted(split_range(row_count, -(-row_count // task_count)))
    return SortedRows(group_bounds, order, codes, task_ranges.tolist())
