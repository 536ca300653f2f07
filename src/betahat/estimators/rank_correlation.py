"""Spearman's correlation: Pearson's correlation of the ranks, with the mean rank for ties."""

from functools import partial
from operator import add

import numpy as np

from betahat.design.partition import RowRange
from betahat.design.sample import Sample
from betahat.kernels.arrays import Floats
from betahat.kernels.parallel import map_in_parallel
from betahat.kernels.sorting import sort_with_indices
from betahat.linalg.block import Block
from betahat.linalg.moments import NO_SHIFT

MIN_PARALLEL_ROWS = 10_000


def compute_rank_comoments(sample: Sample) -> Floats:
    """Return the weighted cross-products of the centred ranks of the dense columns. This holds them all in memory."""
    blocks, _ = sample.reduce_blocks(_list_used_columns, add, NO_SHIFT)
    columns = [parts[0] if len(parts) == 1 else np.concatenate(parts) for parts in zip(*blocks, strict=True)]
    weights = None if sample.design.spec.weights is None else columns.pop()
    ranks = np.empty((len(columns), len(columns[0])))
    write_ranks = partial(_write_centered_ranks, columns, weights, ranks)
    indices = range(len(columns))
    list(map(write_ranks, indices) if ranks.shape[1] < MIN_PARALLEL_ROWS else map_in_parallel(write_ranks, indices))
    if weights is not None:
        ranks *= np.sqrt(weights / weights.mean())
    return ranks @ ranks.T


def _list_used_columns(block: Block, rows: RowRange) -> list[list[Floats]]:
    columns = block.dense if block.weights is None else [*block.dense, block.weights]
    return [list(map(block.select_used_rows, columns))]


def _write_centered_ranks(columns: list[Floats], weights: Floats | None, out: Floats, index: int) -> None:
    """A value's rank is the share of the weight below it plus half the share of its ties, less the mean rank of ½."""
    values = columns[index]
    sorted_values, order = sort_with_indices(values)
    is_run_end = sorted_values[1:] != sorted_values[:-1]
    if weights is None and is_run_end.all():
        out[index][order] = np.arange(1 - len(values), len(values), 2) / (2 * len(values))
        return
    run_stops = np.append(np.flatnonzero(is_run_end) + 1, len(values))
    upper = run_stops if weights is None else weights.take(order).cumsum().take(run_stops - 1)
    run_ranks = (upper + np.append(0, upper[:-1]) - upper[-1]) / (2 * upper[-1])
    out[index][order] = run_ranks if len(run_stops) == len(values) else run_ranks.repeat(np.diff(run_stops, prepend=0))
