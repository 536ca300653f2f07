"""The stocks that can be sorted in each period, as they were known before its returns.

A stock that is delisted has no row in the next period, although its lagged characteristics exist. Dropping it would let
the delisting change the breakpoints, so such absent rows are reconstructed, with a missing return.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from betahat.design.evaluate import evaluate_condition, evaluate_expression
from betahat.design.groups import combine_masks
from betahat.design.partition import Partition, RowRange
from betahat.design.periods import PanelIndex, require_time_variable
from betahat.design.row_filter import FilteredBlock
from betahat.design.row_order import concatenate_ranges
from betahat.design.spec import ModelSpec
from betahat.estimators.finance.returns import Calendar, ReturnSample, filter_return_rows
from betahat.formula.functions import PANEL_FUNCTIONS
from betahat.formula.nodes import Node
from betahat.io.columns import Column, ColumnTable
from betahat.kernels.arrays import Bools, Floats, Ints


class Candidates(NamedTuple):
    """Stock-periods, with what is known of them when the portfolios are formed."""

    period_indices: Ints
    """Into the calendar."""
    characteristics: Sequence[Floats]
    keep: Bools | None
    """The rows that are sorted; None for all."""
    is_reference: Bools | None
    """The rows in `keep` that determine the breakpoints; None for all."""


def list_time_offsets(node: Node, column_name: str | None = None) -> list[int]:
    """Return the periods, relative to a row, in which `node` reads any column, or the column `column_name`."""
    if node.kind == "name":
        return [0] if column_name in (None, node.value) else []
    steps = node.get_option("k", 1) if node.is_call_to(*PANEL_FUNCTIONS) else 0
    if type(steps) is not int:  # evaluation reports the error
        return []
    shifts = {"lead": [steps], "diff": [0, -steps]}.get(node.value if steps else "", [-steps])
    offsets = {offset for argument in node.args for offset in list_time_offsets(argument, column_name)}
    return sorted({offset + shift for offset in offsets for shift in shifts})


def list_formation_nodes(spec: ModelSpec) -> list[Node]:
    """Return the expressions that must be known before the return: characteristics, weights and `breakpoints=`."""
    return [*(node for term in spec.formula.terms for node in term), *filter(None, [spec.weights]), *spec.required]


def check_no_look_ahead(spec: ModelSpec) -> None:
    """Raise BetahatError if a portfolio would be formed from later periods than its return, or from that return."""
    outcome = spec.formula.outcome
    return_offset = max(list_time_offsets(outcome), default=0)
    return_name = outcome.find_column_nodes()[0].value
    for node in list_formation_nodes(spec):
        if max(list_time_offsets(node), default=return_offset) > return_offset or (
            return_offset in list_time_offsets(node, return_name)
        ):
            raise node.build_error(
                f"{node.label} is not known before the return {outcome.label}, so the portfolios would look ahead. "
                "Use earlier values, with lag()."
            )
    if spec.where is not None and max(list_time_offsets(spec.where), default=return_offset) > return_offset:
        raise spec.where.build_error(
            f"where= reads a later period than the return {outcome.label}, so the portfolios would look ahead. "
            "Select the stocks by earlier values, with lag()."
        )


@np.errstate(all="ignore")
def build_candidates(filtered: FilteredBlock, period_indices: Ints, reference_condition: Node | None) -> Candidates:
    is_reference = filtered.keep
    if reference_condition is not None:
        meets_condition = evaluate_condition(reference_condition, filtered.rows) == 1
        is_reference = combine_masks([is_reference, np.broadcast_to(meets_condition, len(period_indices))])
    return Candidates(period_indices, filtered.values, filtered.keep, is_reference)


@np.errstate(all="ignore")
def find_absent_candidates(
    data: ReturnSample, panel_index: PanelIndex, calendar: Calendar, reference_condition: Node | None
) -> Candidates | None:
    """Return the stock-periods that have lagged characteristics but no row; None if there are none.

    Their unlagged columns, which `where=`, `weights=` and `breakpoints=` may read, keep their last known values.
    """
    spec = data.spec
    offsets = [list_time_offsets(node) or [0] for term in spec.formula.terms for node in term]
    if not spec.panel.unit or max(map(max, offsets)) >= 0:
        return None
    positions, period_indices = _find_absent_periods(panel_index, calendar, min(-max(item) for item in offsets))
    if not len(positions):
        return None

    # The lags are evaluated in a small table: the absent rows, followed by the rows that precede them.
    expressions = [*list_formation_nodes(spec), *filter(None, [spec.where])]
    history_length = -min(offset for node in expressions for offset in list_time_offsets(node))
    last_positions = np.unique(positions)
    first_positions = np.maximum(last_positions - history_length + 1, np.append(0, last_positions[:-1] + 1))
    history_positions = concatenate_ranges(first_positions, last_positions + 1)
    source_rows = panel_index.order[np.concatenate([positions, history_positions])]
    periods = panel_index.periods[source_rows]
    periods[: len(positions)] = calendar.periods[period_indices]
    is_absent = np.arange(len(source_rows)) < len(positions)

    partition = data.sample.partition
    time_rows = source_rows.copy()
    row_by_period = np.zeros(len(calendar.periods), np.intp)
    row_by_period[calendar.index_by_row[panel_index.order]] = panel_index.order
    time_rows[is_absent] = row_by_period[period_indices]
    time_names = {node.value for node in require_time_variable(spec.panel).find_column_nodes()}
    columns = {
        name: column.slice_rows(0, partition.row_count).take_rows(time_rows if name in time_names else source_rows)
        for name, column in partition.columns.items()
    }
    units = panel_index.units[source_rows]
    order = np.lexsort((periods, units))
    cache: dict[Hashable, Any] = {"panel_index": PanelIndex(periods, units, None, order, units[order], periods[order])}

    def build_rows(table: dict[str, Column]) -> RowRange:
        return RowRange(Partition(ColumnTable(table, len(units)), spec.panel, cache), 0, len(units), {})

    # A lag must not read a value that was carried forward, so the lags are cached from the observed rows alone.
    observed_rows = build_rows({name: _mask_rows(column, ~is_absent) for name, column in columns.items()})
    calls = [node for item in expressions for node in item.iter_nodes() if node.is_call_to(*PANEL_FUNCTIONS)]
    cache |= {node: evaluate_expression(node, observed_rows) for node in calls}
    filtered = filter_return_rows(data.sample, data.regressors, build_rows(columns))
    filtered = filtered._replace(keep=filtered.mask & is_absent)
    return build_candidates(filtered, np.pad(period_indices, (0, len(history_positions))), reference_condition)


def _find_absent_periods(panel_index: PanelIndex, calendar: Calendar, lag: int) -> tuple[Ints, Ints]:
    """Find the periods up to `lag` after a row in which its unit has no row.

    Returns:
        For each, the position in `panel_index.order` of the unit's preceding row, and an index into `calendar`.
    """
    indices = calendar.index_by_row[panel_index.order]
    units = panel_index.sorted_units
    next_indices = np.append(indices[1:], 0)
    next_indices[np.append(units[1:] != units[:-1], True)] = len(calendar.periods)
    positions = np.flatnonzero(next_indices - indices > 1)
    starts = indices[positions] + 1
    stops = np.minimum(
        next_indices[positions], calendar.periods.searchsorted(calendar.periods[starts - 1] + lag, "right")
    )
    return positions.repeat(stops - starts), concatenate_ranges(starts, stops)


def _mask_rows(column: Column, is_present: Bools) -> Column:
    return column._replace(present=combine_masks([column.present, is_present]))
