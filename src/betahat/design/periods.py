"""Convert times to period numbers, so that lags and windows are defined by time and never by row order."""

from typing import Any, NamedTuple

import numpy as np

from betahat.design.date_codes import (
    LAST_YEAR,
    MAX_DISTINCT_CODES,
    WEEKS,
    count_weeks,
    detect_date_code,
    is_small_counter,
    reject_two_digit_years,
)
from betahat.design.groups import GroupCodes, combine_masks, factorize_columns, to_python_values
from betahat.design.partition import PanelSpec
from betahat.design.row_order import select_kept_rows, sort_rows_by_key
from betahat.errors import BetahatError
from betahat.formula.model import format_key_label
from betahat.formula.nodes import Node
from betahat.io.columns import Column
from betahat.kernels.arrays import Bools, Ints
from betahat.kernels.parallel import map_in_parallel, split_range

PERIODS = ("day", "week", "month", "quarter", "year", "observed")
CHUNK_ROWS = 1 << 16
MAX_SORTED_ROWS = 4096
MAX_DAY_COUNT = 100_000
"""Above the day counts of R, Stata, SAS and Excel, and below Unix times and YYMMDD codes."""
_MONTHS_PER_PERIOD = {"month": 1, "quarter": 3, "year": 12}
STATA_EPOCH_YEAR = 1960
STATA_PERIODS_PER_YEAR = {"week": 52, "month": 12, "quarter": 4, "half-year": 2, "year": 1}
"""Stata's week 52 includes the last one or two days of the year, so every year has 52 weeks."""
_PERIODS_BY_STATA_UNIT = {
    "week": ("week", "year"),
    "month": ("month", "quarter", "year"),
    "quarter": ("quarter", "year"),
    "half-year": ("year",),
    "year": ("year",),
}


class PanelIndex(NamedTuple):
    periods: Ints
    """Each row's period, counted from the first."""
    units: Ints
    present: Bools | None
    """The rows that have a unit and a time."""
    order: Ints
    """Those rows, sorted by unit and then by period."""
    sorted_units: Ints
    sorted_periods: Ints
    """The units and the periods of the rows in `order`."""

    def find_shifted_rows(self, steps: int) -> Ints:
        """For each row, return the row of the same unit `steps` periods later, or -1."""
        shifted_rows = np.full(len(self.periods), -1)
        last_period = int(self.sorted_periods.max(initial=0))
        if not len(self.order) or abs(steps) > last_period:
            return shifted_rows
        # The padding between units keeps a shifted key from matching a row of the adjacent unit.
        key_stride = np.int64(last_period + abs(steps) + 1)

        def fill_chunk(bounds: tuple[int, int]) -> None:
            start, stop = bounds
            neighbourhood = slice(max(start - abs(steps), 0), stop + abs(steps))
            keys = self.sorted_units[neighbourhood] * key_stride + self.sorted_periods[neighbourhood]
            source_positions = np.arange(start, stop) - neighbourhood.start
            targets = keys[source_positions] + steps
            # Without a gap in time, the row is `steps` positions away, so only the others need a search.
            positions = source_positions + steps
            mismatches = np.flatnonzero(keys.take(positions, mode="clip") != targets)
            positions[mismatches] = keys.searchsorted(targets[mismatches])
            rows = self.order[neighbourhood].take(positions, mode="clip")
            rows[mismatches[keys.take(positions[mismatches], mode="clip") != targets[mismatches]]] = -1
            shifted_rows[self.order[start:stop]] = rows

        map_in_parallel(fill_chunk, split_range(len(self.order), max(CHUNK_ROWS, abs(steps))))
        return shifted_rows

    def check_step(self, panel: PanelSpec) -> None:
        """Raise if no unit has rows in two consecutive periods."""
        check_time_step(panel, self.sorted_periods, self.sorted_units)


def require_time_variable(panel: PanelSpec) -> Node:
    if panel.time is None:
        raise BetahatError("This is defined by time, not by row. Pass time=, and unit= for a panel.")
    return panel.time


def build_panel_index(
    panel: PanelSpec, time: Column, units: GroupCodes | None, row_mask: Bools | None = None
) -> PanelIndex:
    """Index the rows in `row_mask` by unit and period. Two of them with one unit and one period raise an error."""
    time_variable = require_time_variable(panel)
    periods = compute_panel_periods(panel, time)
    present = combine_masks([time.compute_valid_mask(), units and units.present, row_mask])
    unit_codes = units.codes if units else np.zeros(len(periods), np.int32)
    period_count = int(periods.max(initial=0)) + 1
    if period_count * (units.group_count if units else 1) >= 2**61:
        raise BetahatError(f'{time_variable.label} spans too many periods. Pass period="observed".')
    keys = unit_codes * np.int64(period_count) + periods if units else periods
    order, sorted_keys = sort_rows_by_key(*select_kept_rows(present, keys))
    if (is_duplicate := sorted_keys[1:] == sorted_keys[:-1]).any():
        raise _build_duplicate_error(panel, time, units, order[is_duplicate.argmax() :][:2])
    sorted_units = sorted_keys // period_count
    return PanelIndex(periods, unit_codes, present, order, sorted_units, sorted_keys - sorted_units * period_count)


def compute_panel_periods(panel: PanelSpec, time: Column) -> Ints:
    """Number the periods consecutively from 0. A missing time gets 0."""
    node = require_time_variable(panel)
    if time.kind == "text":
        raise BetahatError(f"The time {node.label} is text. Make it dates or integers.")
    valid = time.compute_valid_mask()
    if valid is not None:
        if not valid.any():
            return np.zeros(len(valid), np.int64)
        time = time.take_rows(np.where(valid, np.arange(len(valid)), valid.argmax()))._replace(present=None)
    if not len(time.values):
        return np.zeros(0, np.int64)
    numbers = _rank_times(time) if panel.period == "observed" else _convert_to_periods(panel, time.values)
    result: Ints = numbers - numbers.min()
    return result


def check_time_step(panel: PanelSpec, periods: Ints, units: Ints | None = None) -> None:
    """Raise if no two `periods` of one unit are consecutive. They are sorted by unit, and then by period."""
    gaps = np.diff(periods) if units is None else np.diff(periods)[units[1:] == units[:-1]]
    if (gaps == 1).any() or not gaps.any():
        return
    remedy = 'Pass period="observed" to step through the times that occur.'
    if panel.period == "observed":
        remedy = 'period="observed" counts the times of all rows, so remove the other times from the data first.'
    scope = " within a unit" if units is not None and panel.unit else ""
    raise BetahatError(
        f"No two values of {require_time_variable(panel).label}{scope} "
        f"are in adjacent periods; the smallest gap is {gaps[gaps > 0].min():,}. {remedy}"
    )


def find_invalid_codes(panel: PanelSpec, time: Column) -> Bools | None:
    """The rows whose time is invalid in the column's date format, such as 999999 among YYYYMM. None if no row is."""
    period = panel.period
    if time.kind != "number" or period == "observed":
        return None
    valid = time.compute_valid_mask()
    values = time.values if valid is None else time.values[valid]
    if not len(values) or not _are_integers(values) or (period is None and _is_integer_counter(values)):
        return None
    if panel.time_unit and _is_stata_counter(values, panel.time_unit):
        return None
    distinct = _find_distinct_integers(values.astype(np.int64, copy=False))
    if (code := detect_date_code(distinct, period)) is None or (is_valid := code.is_valid(distinct)).all():
        return None
    return np.isin(time.values, distinct[~is_valid])


def describe_unit(panel: PanelSpec, units: GroupCodes, row: int) -> str:
    """Name the unit of `row`, as in "state = Ohio"."""
    values = (to_python_values(column.take_rows([row]))[0] for column in units.columns)
    return f"{format_key_label(panel.unit)} = {', '.join(map(str, values))}"


def extract_calendar_field(node: Node, column: Column) -> Column:
    """year(), quarter(), month(), or days() since 1970."""
    if column.kind != "date":
        raise node.build_error(f"{node.value}() needs a date, but {node.args[0].label} is {column.kind}.")
    if node.value == "days":
        return Column((column.values - np.datetime64("1970-01-01")) / np.timedelta64(1, "D"))
    years, months = np.divmod(column.values.astype("M8[M]").view(np.int64), 12)
    fields = {"year": years + 1970, "quarter": months // 3 + 1, "month": months + 1}
    return Column(fields[node.value], present=column.compute_valid_mask())


def _find_distinct_integers(values: Ints) -> Ints:
    """As `np.unique`, but values in a narrow range are marked in a table."""
    minimum = values.min()
    range_size = int(values.max()) - int(minimum) + 1
    if range_size > 8 * len(values):
        return np.unique(values)
    is_observed = np.zeros(range_size, np.bool_)
    is_observed[values - minimum] = True
    return np.flatnonzero(is_observed) + minimum


def _rank_times(time: Column) -> Ints:
    """Return the index of each time among the sorted distinct ones, without sorting a long column."""
    if len(time.values) <= MAX_SORTED_ROWS:
        return np.unique_inverse(time.key_values).inverse_indices
    groups = factorize_columns([time])
    codes = np.flatnonzero(np.bincount(groups.codes))
    (keys,) = groups.decode_keys(codes)
    ranks = np.zeros(groups.group_count, np.int64)
    ranks[codes[keys.key_values.argsort()]] = np.arange(len(codes))
    return ranks[groups.codes]


def _are_integers(values: Any) -> bool:
    return values.dtype.kind != "f" or bool(((np.abs(values) < 2**62) & (values == np.floor(values))).all())


def _is_integer_counter(values: Any) -> bool:
    """A fast path that rules out date codes: `values` are all too small, or start with too many distinct ones."""
    if is_small_counter(int(values.min()), int(values.max())):
        return True
    head = values[: MAX_DISTINCT_CODES + 1]
    return len(head) > MAX_DISTINCT_CODES and bool(np.diff(np.sort(head)).all())


def _is_stata_counter(values: Any, time_unit: str) -> bool:
    """Whether `values` are plausible in `time_unit`. Date codes such as 202001 are not, whatever their format."""
    epoch_year = 0 if time_unit == "year" else STATA_EPOCH_YEAR
    return bool(epoch_year + int(values.min()) // STATA_PERIODS_PER_YEAR[time_unit] <= LAST_YEAR)


def _convert_stata_counter(node: Node, values: Ints, time_unit: str, period: str | None) -> Ints:
    """Aggregate `values` to a `period` that consists of whole `time_unit`s. Value 0 is the first period of a year."""
    if period is None:
        return values
    if period not in _PERIODS_BY_STATA_UNIT[time_unit]:
        choices = " or ".join(f'"{name}"' for name in (*_PERIODS_BY_STATA_UNIT[time_unit], "observed"))
        raise BetahatError(
            f'period="{period}" cannot be applied to {node.label}, which counts {time_unit}s according to its Stata '
            f"format. Omit period= to step by one {time_unit}, or pass period={choices}."
        )
    return values // (STATA_PERIODS_PER_YEAR[time_unit] // STATA_PERIODS_PER_YEAR[period])


def _convert_to_periods(panel: PanelSpec, values: Any) -> Ints:
    node = require_time_variable(panel)
    period = panel.period
    if values.dtype.kind == "M":
        if period is None:
            raise _build_period_error(node, f"dates, such as {values[0]}")
        return _convert_dates_to_periods(values, period)
    if values.dtype.kind == "f" and not np.abs(values).max() < 2**62:
        raise BetahatError(f"The time {node.label} has infinite or huge values. Correct them, or make them missing.")
    if not _are_integers(values):
        raise BetahatError(f'The time {node.label} has fractions. Make it integers, or pass period="observed".')
    integers: Ints = values.astype(np.int64, copy=False)
    if panel.time_unit and _is_stata_counter(integers, panel.time_unit):
        return _convert_stata_counter(node, integers, panel.time_unit, period)
    if period is None and _is_integer_counter(integers):
        return integers
    distinct = _find_distinct_integers(integers)
    distinct_periods = _convert_integers_to_periods(node, distinct, period)
    return integers if distinct_periods is distinct else distinct_periods[_rank_times(Column(integers))]


def _convert_integers_to_periods(node: Node, distinct: Ints, period: str | None) -> Ints:
    """A counter has no origin or unit, so it cannot be converted to a `period` longer than a day."""
    code = detect_date_code(distinct, period)
    reject_two_digit_years(node.label, distinct, code)
    if code is None:
        if period is None or (period == "day" and np.abs(distinct).max() < MAX_DAY_COUNT):
            return distinct
        raise BetahatError(
            f'period="{period}" cannot be applied to {node.label}, whose values from {distinct[0]} to {distinct[-1]} '
            f"are not dates or date codes for that period. If they count {period}s, omit period=, since integers "
            'step by 1. Otherwise convert them to dates, or pass period="observed". For a Stata time variable '
            "(%tw, %tm, %tq, %th), pass the path of the .dta file as the data: a frame does not keep the unit."
        )
    is_valid = code.is_valid(distinct)
    if period is None:
        raise _build_period_error(node, f"dates coded as integers, such as {distinct[is_valid][0]}")
    if not is_valid.all():
        raise BetahatError(
            f"{node.label} holds {code.name} codes, but {distinct[~is_valid][0]} is not a valid one. "
            "Exclude those rows with where=, or make the value missing."
        )
    if code == WEEKS and period == "week":
        return count_weeks(node.label, distinct)
    return _convert_dates_to_periods(code.decode(distinct), period)


def _convert_dates_to_periods(dates: Any, period: str) -> Ints:
    if period in _MONTHS_PER_PERIOD:
        months: Ints = dates.astype("M8[M]").view(np.int64)
        return months // _MONTHS_PER_PERIOD[period]
    days: Ints = dates.astype("M8[D]").view(np.int64)
    return days if period == "day" else (days + 3) // 7  # weeks start on Monday


def _build_period_error(node: Node, contents: str) -> BetahatError:
    return BetahatError(
        f"{node.label} holds {contents}, so say how long a period is: "
        'period="day", "week", "month", "quarter", "year", or "observed" for the dates that occur (trading days).'
    )


def _build_duplicate_error(panel: PanelSpec, time: Column, units: GroupCodes | None, rows: Ints) -> BetahatError:
    """`rows` are the two rows that have the same unit and period."""
    key = f"{require_time_variable(panel).label} = {to_python_values(time.take_rows(rows))[0]}"
    remedy = "If the data are a panel, pass unit=; otherwise remove or combine the duplicates."
    if units:
        key = f"{describe_unit(panel, units, rows[0])}, {key}"
        remedy = "Remove or combine the duplicates."
    return BetahatError(f"Rows {rows[0] + 1:,} and {rows[1] + 1:,} are duplicates in time ({key}). {remedy}")
