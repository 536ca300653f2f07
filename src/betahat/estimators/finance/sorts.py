"""Sort stocks into portfolios by the quantiles of one or two characteristics, and average each period's returns.

Quantiles interpolate linearly between order statistics. A stock at a breakpoint goes to the lower portfolio, so tied
stocks stay together and the order of the rows has no effect.
"""

from collections.abc import Sequence
from itertools import pairwise
from math import prod
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from betahat import limits
from betahat.design.evaluate import get_panel_index
from betahat.design.row_order import select_kept_rows, sort_rows_by_key
from betahat.errors import BetahatError, format_count, validate_integer
from betahat.estimators.finance.formation import Candidates, build_candidates, find_absent_candidates
from betahat.estimators.finance.returns import Calendar, ReturnSample, build_calendar, check_result_size
from betahat.formula.nodes import Node
from betahat.kernels.arrays import Bools, Floats, Ints
from betahat.kernels.parallel import map_in_parallel, split_range

CHUNK_ROWS = 1 << 16
MAX_TASKS = 16
RANK_TOLERANCE = 1e-7
"""A quantile whose rank is this close to an integer is that order statistic, whatever the rounding of its product."""


class SortRule(NamedTuple):
    probabilities: Sequence[Floats]
    """For each characteristic, the increasing probabilities of its breakpoints."""
    is_dependent: bool
    """Whether the second characteristic has separate breakpoints within each bin of the first."""
    reference_condition: Node | None
    min_obs: int
    """The number of reference stocks that a period needs."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(probabilities) + 1 for probabilities in self.probabilities)


class SortedPortfolios(NamedTuple):
    """Portfolios are numbered from 0, with the bin of the last characteristic varying fastest."""

    calendar: Calendar
    breakpoints: Sequence[Floats]
    """For each characteristic, shape (periods, bins that condition it, breakpoints); NaN if there are none."""
    returns: Floats
    """Shape (portfolios, periods); NaN for an empty portfolio."""
    counts: Ints
    """The number of returns in each element of `returns`."""
    portfolio_by_row: Ints
    """For each input row; -1 if it is not sorted."""
    unsorted_count: int
    """The filtered rows whose period has too few reference stocks."""
    absent_count: int
    """The sorted stock-periods that have no row."""


def resolve_quantiles(quantiles: Any, characteristic_count: int) -> list[Floats]:
    """Convert `quantiles=` to the probabilities of the breakpoints of each characteristic."""
    items = list(quantiles) if isinstance(quantiles, list | tuple | np.ndarray) else None
    if items is None or all(isinstance(item, Real) and not isinstance(item, Integral) for item in items):
        items = [quantiles] * characteristic_count
    if len(items) != characteristic_count:
        raise BetahatError(
            f"quantiles={quantiles!r} does not fit {format_count(characteristic_count, 'characteristic')}. Pass a "
            "number of portfolios, probabilities such as [0.3, 0.7], or one of those for each characteristic."
        )
    probabilities = [*map(_resolve_probabilities, items)]
    if (portfolio_count := prod(len(item) + 1 for item in probabilities)) > limits.PORTFOLIOS:
        raise BetahatError(f"quantiles= gives {portfolio_count:,} portfolios, and the limit is {limits.PORTFOLIOS:,}.")
    return probabilities


def _resolve_probabilities(quantiles: Any) -> Floats:
    if not isinstance(quantiles, list | tuple | np.ndarray):
        bin_count = validate_integer("quantiles", quantiles, 2, limits.PORTFOLIOS)
        return np.arange(1, bin_count) / bin_count
    is_numeric = len(quantiles) and all(isinstance(item, Real) for item in quantiles)
    if not (is_numeric and all(low < high for low, high in pairwise([0, *quantiles, 1]))):
        raise BetahatError(
            f"The probabilities in quantiles= must increase and lie strictly between 0 and 1, as [0.3, 0.7] do, not "
            f"{quantiles!r}."
        )
    return np.array(quantiles, np.float64)


def form_portfolios(data: ReturnSample, rule: SortRule) -> SortedPortfolios:
    """Sort the rows of each period, and compute the weighted mean of the returns that each portfolio has."""
    rows = data.sample.rows
    panel_index = get_panel_index(rows)
    calendar = build_calendar(rows, panel_index)
    period_count = len(calendar.periods)
    portfolio_count = prod(rule.shape)
    check_result_size(period_count * portfolio_count, "periods × portfolios")
    present = build_candidates(data.filtered, calendar.index_by_row, rule.reference_condition)
    absent = find_absent_candidates(data, panel_index, calendar, rule.reference_condition)
    tables = [present] if absent is None else [present, absent]

    # Each sort refines the cell of a row, which starts as its period.
    cells = [table.period_indices for table in tables]
    cell_count = period_count
    all_breakpoints = []
    for index, probabilities in enumerate(rule.probabilities):
        groups = cells if rule.is_dependent else [table.period_indices for table in tables]
        group_count = cell_count if rule.is_dependent else period_count
        values, sizes = _sort_reference_values(tables, index, groups, group_count)
        breakpoints = _interpolate_quantiles(values, sizes, probabilities).reshape(period_count, -1, len(probabilities))
        breakpoints[sizes.reshape(period_count, -1).sum(1) < rule.min_obs] = np.nan
        all_breakpoints.append(breakpoints)
        cells = [
            _refine_cells(table_cells, table.characteristics[index], table_groups, breakpoints.reshape(group_count, -1))
            for table, table_cells, table_groups in zip(tables, cells, groups, strict=True)
        ]
        cell_count *= len(probabilities) + 1

    # The last breakpoints are NaN wherever the first are.
    has_breakpoints = ~np.isnan(all_breakpoints[-1][..., 0]).ravel()
    is_formed = has_breakpoints.repeat(cell_count // len(has_breakpoints))
    masks = [is_formed.take(table_cells) for table_cells in cells]
    for mask, table in zip(masks, tables, strict=True):
        mask &= True if table.keep is None else table.keep
    returns, counts = _average_returns(data, cells[0], masks[0], cell_count)
    portfolio_by_row = np.where(
        masks[0], np.tile(np.arange(portfolio_count, dtype=np.int16), period_count)[cells[0]], -1
    )
    return SortedPortfolios(
        calendar=calendar,
        breakpoints=all_breakpoints,
        returns=returns.reshape(period_count, -1).T,
        counts=counts.reshape(period_count, -1).T,
        portfolio_by_row=portfolio_by_row,
        unsorted_count=data.statistics.used_count - int(np.count_nonzero(masks[0])),
        absent_count=sum(int(np.count_nonzero(mask)) for mask in masks[1:]),
    )


def _sort_reference_values(
    tables: Sequence[Candidates], index: int, groups: Sequence[Ints], group_count: int
) -> tuple[Floats, Ints]:
    """Return characteristic `index` of the reference stocks, sorted by group and then by value, and the group sizes."""
    chunks = [
        (table, table_groups, slice(*bounds))
        for table, table_groups in zip(tables, groups, strict=True)
        for bounds in split_range(len(table_groups), max(CHUNK_ROWS, 4 * group_count))
    ]

    def group_chunk(chunk: tuple[Candidates, Ints, slice]) -> tuple[Floats, Ints, Ints]:
        table, table_groups, rows = chunk
        keep = None if table.is_reference is None else table.is_reference[rows]
        order, sorted_groups = sort_rows_by_key(*select_kept_rows(keep, table_groups[rows]))
        bounds = sorted_groups.searchsorted(np.arange(group_count + 1))
        return table.characteristics[index][rows].take(order), bounds[:-1], np.diff(bounds)

    # A counting sort in two levels, since chunks that fit the cache are grouped much faster than the whole.
    grouped_chunks = map_in_parallel(group_chunk, chunks)
    chunk_sizes = np.array([sizes for _, _, sizes in grouped_chunks])
    sizes = chunk_sizes.sum(0)
    stops = sizes.cumsum()
    targets = stops - sizes + chunk_sizes.cumsum(0) - chunk_sizes
    values = np.empty(stops[-1])

    def scatter_chunk(chunk_index: int) -> None:
        chunk_values, starts, counts = grouped_chunks[chunk_index]
        values[np.arange(len(chunk_values)) + (targets[chunk_index] - starts).repeat(counts)] = chunk_values

    def sort_groups(bounds: tuple[int, int]) -> None:
        for stop, size in zip(stops[slice(*bounds)].tolist(), sizes[slice(*bounds)].tolist(), strict=True):
            values[stop - size : stop].sort()

    map_in_parallel(scatter_chunk, range(len(chunks)))
    task_count = min(len(values) // CHUNK_ROWS + 1, MAX_TASKS)
    map_in_parallel(sort_groups, split_range(group_count, -(-group_count // task_count)))
    return values, sizes


def _interpolate_quantiles(sorted_values: Floats, sizes: Ints, probabilities: Floats) -> Floats:
    """Return the quantiles of consecutive groups, of shape (groups, probabilities); NaN for an empty group."""
    quantiles = np.full((len(sizes), len(probabilities)), np.nan)
    is_occupied = sizes > 0
    ranks = np.outer(sizes[is_occupied] - 1, probabilities)
    ranks = np.where(np.abs(ranks - ranks.round()) < RANK_TOLERANCE, ranks.round(), ranks)
    starts = (sizes.cumsum() - sizes)[is_occupied, None]
    lower = sorted_values[starts + np.floor(ranks).astype(np.intp)]
    upper = sorted_values[starts + np.ceil(ranks).astype(np.intp)]
    quantiles[is_occupied] = lower + ranks % 1 * (upper - lower)
    return quantiles


def _refine_cells(cells: Ints, values: Floats, groups: Ints, breakpoints: Floats) -> Ints:
    """Return `cells` × bins + the bin of each of `values` among the row of `breakpoints` for its group."""
    group_count, breakpoint_count = breakpoints.shape
    depth = breakpoint_count.bit_length()
    table = np.full((group_count, 1 << depth), np.inf)
    table[:, :breakpoint_count] = breakpoints
    flat_table = table.ravel()
    refined_cells = np.empty(len(cells), np.intp)

    def refine_chunk(bounds: tuple[int, int]) -> None:
        rows = slice(*bounds)
        indices = np.left_shift(groups[rows], depth, dtype=np.intp)
        for level in reversed(range(depth)):  # a binary search in all rows at once
            is_above = values[rows] > flat_table[(1 << level) - 1 :].take(indices)
            indices += is_above * np.int16(1 << level)
        indices &= (1 << depth) - 1
        np.add(cells[rows] * (breakpoint_count + 1), indices, out=refined_cells[rows])

    map_in_parallel(refine_chunk, split_range(len(cells), CHUNK_ROWS))
    return refined_cells


@np.errstate(all="ignore")
def _average_returns(data: ReturnSample, cells: Ints, is_sorted: Bools, cell_count: int) -> tuple[Floats, Ints]:
    """Return the weighted mean and the number of the finite returns in each cell."""
    returns = data.evaluate_returns(data.spec.formula.outcome)
    weights = data.filtered.weights

    def sum_chunk(bounds: tuple[int, int]) -> Floats:
        rows = slice(*bounds)
        # Unused rows go to an extra cell, which is faster than removing them.
        chunk_cells = np.where(is_sorted[rows] & np.isfinite(returns[rows]), cells[rows], cell_count)
        summands = [None, returns[rows]] if weights is None else [None, returns[rows] * weights[rows], weights[rows]]
        return np.array([np.bincount(chunk_cells, values, cell_count + 1)[:-1] for values in summands], np.float64)

    chunk_rows = max(CHUNK_ROWS, 16 * cell_count)
    counts, totals, *weight_sums = np.sum(map_in_parallel(sum_chunk, split_range(len(cells), chunk_rows)), axis=0)
    return totals / next(iter(weight_sums), counts), counts.astype(np.int64)
