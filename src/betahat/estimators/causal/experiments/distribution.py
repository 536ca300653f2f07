"""Evaluate a test statistic under many assignments, in batches and on threads."""

from collections.abc import Sequence
from functools import partial
from typing import Protocol

import numpy as np

from betahat import limits
from betahat.errors import BetahatError
from betahat.estimators.causal.experiments.assignments import Assignments
from betahat.estimators.causal.experiments.partialling import DISPLAY_NAME
from betahat.kernels.arrays import Floats
from betahat.kernels.parallel import map_in_parallel, raise_if_cancelled, split_range

BATCH_ELEMENTS = 1 << 16
"""Assignments × rows in one batch, which then stays in the processor's cache."""
MIN_BATCH_ASSIGNMENTS = 16
"""Fewer would not amortize reading the controls."""
MAX_BATCH_ELEMENTS = 1 << 22
TASK_BATCHES = 16


class PermutationStatistic(Protocol):
    @property
    def shape(self) -> tuple[int, int, int]:
        """The numbers of the treatment's columns, of controls, and of rows that one assignment is evaluated on."""

    def compute_values(self, columns: Sequence[Floats]) -> Floats:
        """Return the statistic, or NaN if it is not identified. Each of `columns` has shape (assignments, units)."""


def compute_distribution(statistic: PermutationStatistic, assignments: Assignments) -> Floats:
    """Return the value of `statistic` under each of `assignments`."""
    column_count, control_count, row_count = statistic.shape
    assignment_size = row_count * column_count
    operation_count = assignments.assignment_count * assignment_size * (1 + control_count + column_count)
    if operation_count > limits.PERMUTATION_OPERATIONS:
        raise BetahatError(
            f"{DISPLAY_NAME} needs {operation_count:,} operations, and the limit is "
            f"{limits.PERMUTATION_OPERATIONS:,}. Lower draws=, or absorb the factors among the controls."
        )
    batch_size = max(BATCH_ELEMENTS // assignment_size, MIN_BATCH_ASSIGNMENTS)
    batch_size = min(batch_size, max(MAX_BATCH_ELEMENTS // assignment_size, 1))
    batches = split_range(assignments.assignment_count, batch_size)
    tasks = [batches[start:stop] for start, stop in split_range(len(batches), TASK_BATCHES)]
    return np.concatenate(map_in_parallel(partial(_evaluate_batches, statistic, assignments), tasks))


def _evaluate_batches(
    statistic: PermutationStatistic, assignments: Assignments, batches: Sequence[tuple[int, int]]
) -> Floats:
    values = []
    for start, stop in batches:
        raise_if_cancelled()
        values.append(statistic.compute_values(assignments.build_batch(start, stop)))
    return np.concatenate(values)
