"""The range and mean of each variable over the rows used, and whether it is a dummy."""

from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np

from betahat.design.row_filter import FilteredBlock
from betahat.estimate import Estimate
from betahat.formula.nodes import Node
from betahat.kernels.arrays import Floats

ZERO_MEAN_TOLERANCE = 1e-13
"""A mean below this fraction of the range, as of a centred variable, is rounding error and is reported as 0."""


class VariableRange(NamedTuple):
    minimum: float
    maximum: float
    mean: float
    is_dummy: bool


def compute_variable_ranges(estimate: Estimate) -> dict[Node, VariableRange]:
    summaries, _ = estimate.sample.map_reduce(_summarize_blocks, _merge_summaries)
    total_weight = float(estimate.moments.gram[0, 0])
    ranges = {}
    for node, summary in zip(estimate.sample.design.plan.atoms, summaries.tolist(), strict=True):
        minimum, maximum, weighted_sum, is_nonbinary = summary
        mean = weighted_sum / total_weight
        if abs(mean) <= ZERO_MEAN_TOLERANCE * (maximum - minimum):
            mean = 0.0
        ranges[node] = VariableRange(minimum, maximum, mean, is_dummy=not is_nonbinary)
    return ranges


def _summarize_blocks(blocks: Iterator[FilteredBlock]) -> Floats:
    """Return an array with one `_summarize_variable` row for each variable."""
    summaries = (np.array([_summarize_variable(values, block) for values in block.values]) for block in blocks)
    return reduce(_merge_summaries, summaries)


def _summarize_variable(values: Floats, block: FilteredBlock) -> tuple[object, ...]:
    """Return the minimum, the maximum, the weighted sum, and whether any used value is neither 0 nor 1."""
    rows = slice(None) if block.keep is None else block.keep
    values = values[rows]
    minimum = values.min(initial=np.inf)
    maximum = values.max(initial=-np.inf)
    weighted_sum = values.sum() if block.weights is None else values @ block.weights[rows]
    is_nonbinary = minimum < 0 or maximum > 1 or ((values != 0) & (values != 1)).any()
    return minimum, maximum, weighted_sum, is_nonbinary


def _merge_summaries(left: Floats, right: Floats) -> Floats:
    minima = np.minimum(left[:, 0], right[:, 0])
    maxima = np.maximum(left[:, 1], right[:, 1])
    return np.column_stack([minima, maxima, left[:, 2:] + right[:, 2:]])
