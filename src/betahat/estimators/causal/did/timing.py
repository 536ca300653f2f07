"""Number the periods, and find each unit's first treated period from `cohort=` or `treatment=`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from betahat.design.evaluate import evaluate_as_float64, evaluate_condition, evaluate_expression, evaluate_time
from betahat.design.groups import GroupCodes, combine_masks, factorize_columns, to_python_values
from betahat.design.partition import PanelSpec, RowRange
from betahat.design.periods import compute_panel_periods, describe_unit, require_time_variable
from betahat.errors import BetahatError, format_count
from betahat.formula.nodes import Node
from betahat.io.columns import Column
from betahat.kernels.arrays import Floats, Ints

type RowSelection = Ints | slice


class DistinctValues(NamedTuple):
    """The distinct values of a column in ascending order, and the means to map results for them back to the rows."""

    column: Column
    codes: Ints
    """The code in `groups` of each distinct value."""
    groups: GroupCodes

    def map_to_rows(self, values: Any, rows: RowSelection, missing: float = 0) -> Any:
        """Return, for each of `rows`, the element of `values` for its distinct value, or `missing`."""
        value_by_code = np.zeros(self.groups.group_count, values.dtype)
        value_by_code[self.codes] = values
        mapped = value_by_code.take(self.groups.codes[rows])
        return mapped if self.groups.present is None else np.where(self.groups.present[rows], mapped, missing)

    def build_labels(self, numbers: Any) -> dict[float, str]:
        """Map each of `numbers` to the text of the first distinct value that has it."""
        return dict(zip(numbers.tolist()[::-1], map(str, to_python_values(self.column)[::-1]), strict=True))


class Timeline(NamedTuple):
    panel: PanelSpec
    """With `period` resolved."""
    times: DistinctValues
    periods: Ints
    """The period number of each distinct time."""


class Adoption(NamedTuple):
    starts: Floats
    """The first treated period of each unit code: ∞ if it is never treated, and −∞ if it is treated in every row."""
    labels: Mapping[float, str]
    notes: tuple[str, ...] = ()


def build_timeline(rows: RowRange) -> Timeline:
    """Number the periods as lags do, except that dates without `period=` are counted as they occur."""
    panel = rows.partition.panel
    times = _find_distinct_values(evaluate_time(rows))
    if panel.period is None and times.column.kind == "date":
        panel = panel._replace(period="observed")
    return Timeline(panel, times, compute_panel_periods(panel, times.column))


def read_cohorts(node: Node, rows: RowRange, used: RowSelection, units: GroupCodes, timeline: Timeline) -> Adoption:
    """Read the first treated periods from the column `node`, which must be constant over a unit's `used` rows."""
    cohorts = _find_distinct_values(evaluate_expression(node, rows))
    starts = _number_cohorts(node, cohorts.column, timeline)
    row_starts = cohorts.map_to_rows(starts, used, np.inf)
    remedy = "It must be the unit's first treated period in all of its rows. For a 0/1 column, pass treatment=."
    unit_starts = collapse_to_units(row_starts, used, units, timeline.panel, f"cohort={node.label}", remedy)
    notes: tuple[str, ...] = ()
    times = timeline.times.column
    if times.kind == "number" and times.values[0] < 0 <= times.values[-1] and 0 in cohorts.column.values:
        notes = (f"{node.label} = 0 means never treated. If it means treated in period 0, pass treatment= instead.",)
    return Adoption(unit_starts, cohorts.build_labels(starts), notes)


def derive_cohorts(node: Node, rows: RowRange, units: GroupCodes, timeline: Timeline) -> Adoption:
    """Find the first period in which the 0/1 column `node` is 1. Rows that the model drops still date the treatment."""
    panel = timeline.panel
    treatment = evaluate_as_float64(node, rows)
    is_known = combine_masks([~np.isnan(treatment), units.present, timeline.times.groups.present])
    assert is_known is not None
    is_selected = is_known if panel.where is None else is_known & (evaluate_condition(panel.where, rows) == 1)
    if (is_invalid := is_selected & (treatment != 0) & (treatment != 1)).any():
        raise BetahatError(
            f"treatment={node.label} must be 0 or 1, but includes {treatment[is_invalid][0]:g}. "
            f'Pass a condition such as treatment="{node.code} > 0", or the first treated period as cohort=.'
        )
    periods = timeline.times.map_to_rows(timeline.periods.astype(np.float64), slice(None))
    labels = timeline.times.build_labels(timeline.periods)
    starts = np.full(units.group_count, np.inf)
    np.minimum.at(starts, units.codes, np.where(is_known & (treatment == 1), periods, np.inf))
    is_zero = is_known & (treatment == 0)
    is_before_start = periods < starts.take(units.codes)
    if (is_reversal := is_selected & is_zero & ~is_before_start).any():
        row = int(is_reversal.argmax())
        raise BetahatError(
            f"The treatment turns off: {node.label} is 1 in {labels[starts[units.codes[row]]]} and 0 in "
            f"{labels[periods[row]]} for {describe_unit(panel, units, row)}. did needs a treatment that stays on. "
            "Exclude such units with where=, or pass the first treated period as cohort= for the effect of ever "
            "having been treated."
        )
    last_untreated = np.full(units.group_count, -np.inf)
    np.maximum.at(last_untreated, units.codes, np.where(is_zero & is_before_start, periods, -np.inf))
    starts[np.isinf(last_untreated)] = -np.inf
    return Adoption(starts, labels, _describe_uncertain_starts(node, starts, last_untreated, timeline))


def collapse_to_units(
    values: Any, used: RowSelection, units: GroupCodes, panel: PanelSpec, option: str, remedy: str
) -> Any:
    """Return the value of each unit code, from `values` in the `used` rows. Raise if `option` varies within a unit."""
    codes = units.codes[used].astype(np.intp)
    unit_values = np.zeros(units.group_count, values.dtype)
    unit_values[codes] = values
    if (differs := unit_values.take(codes) != values).any():
        row = np.arange(len(units.codes))[used][differs.argmax()]
        raise BetahatError(f"{option} varies within {describe_unit(panel, units, row)}. {remedy}")
    return unit_values


def _find_distinct_values(column: Column) -> DistinctValues:
    groups = factorize_columns([column._replace(spellings=None)])
    codes = groups.find_observed_codes()
    (distinct,) = groups.decode_keys(codes)
    order = distinct.key_values.argsort()
    return DistinctValues(distinct.take_rows(order)._replace(present=None), codes[order], groups)


def _number_cohorts(node: Node, cohorts: Column, timeline: Timeline) -> Floats:
    """Convert the distinct values of `cohort=` to period numbers, with ∞ for the never treated."""
    panel = timeline.panel
    times = timeline.times.column
    starts = np.full(len(cohorts.values), np.inf)
    if not len(starts):
        return starts
    if cohorts.kind != times.kind:
        raise BetahatError(
            f"cohort={node.label} is of type {cohorts.kind}, but time={require_time_variable(panel).label} is of type "
            f"{times.kind}. The cohort is the first treated period, in the type of time=. For a 0/1 column, pass "
            "treatment=."
        )
    is_treated = np.full(len(starts), True) if times.kind == "date" else ~np.isin(cohorts.values, (0, np.inf))
    values = cohorts.values[is_treated]
    if panel.period is None:
        starts[is_treated] = np.ceil(values.astype(np.float64) - times.values[0])
    elif panel.period == "observed":
        indices = np.searchsorted(times.values, values)
        starts[is_treated] = np.append(timeline.periods, np.inf)[indices]
    else:
        numbers = compute_panel_periods(panel, Column(np.concatenate([times.values, values]), times.kind))
        starts[is_treated] = numbers[len(times.values) :] - numbers[0]
    return starts


def _describe_uncertain_starts(
    node: Node, starts: Floats, last_untreated: Floats, timeline: Timeline
) -> tuple[str, ...]:
    is_dated = np.isfinite(starts)
    next_periods = timeline.periods[np.searchsorted(timeline.periods, last_untreated[is_dated], "right")]
    if not (count := np.count_nonzero(next_periods < starts[is_dated])):
        return ()
    return (
        f"For {format_count(int(count), 'unit')}, {node.label} is unobserved in the period before it is first 1, so "
        "the treatment may have begun earlier. Pass cohort= if its start is known.",
    )
