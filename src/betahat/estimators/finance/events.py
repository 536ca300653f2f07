"""Abnormal returns around events: the prediction errors of a regression over each event's estimation window.

Reference: MacKinlay (1997), Journal of Economic Literature 35, 13-39.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from betahat.design.evaluate import evaluate_time, get_group_codes, get_panel_index
from betahat.design.keyed_sums import concatenate_keys, find_key_indices
from betahat.design.partition import PanelSpec, RowRange
from betahat.design.periods import PanelIndex, compute_panel_periods, require_time_variable
from betahat.errors import BetahatError
from betahat.estimators.finance.returns import (
    NO_RETURNS_MESSAGE,
    Calendar,
    ReturnSample,
    build_calendar,
    check_result_size,
)
from betahat.estimators.finance.time_series import regress_on_factors
from betahat.formula.nodes import Node
from betahat.io.columns import Column
from betahat.io.common_types import get_kind
from betahat.kernels.arrays import Bools, Floats, Ints
from betahat.kernels.parallel import map_in_parallel, split_range

CHUNK_ELEMENTS = 1 << 17

type Window = tuple[int, int]
"""The first and the last period, relative to the event."""


class EventWindows(NamedTuple):
    event: Window
    estimation: Window
    min_obs: int


class EventFits(NamedTuple):
    """The first axis of each array runs over events."""

    nobs: Ints
    """The returns in the estimation window."""
    coefficients: Floats
    """The alpha and the betas; NaN if they are not identified."""
    sigma: Floats
    abnormal_returns: Floats
    """One for each period of the event window; NaN where a return or a factor is missing."""
    car_std_errors: Floats
    """The standard deviation of the sum of the prediction errors, which includes the error in the coefficients."""


class EventStudy(NamedTuple):
    fits: EventFits
    periods: Ints
    """The period 0 of each event."""
    times: Column
    """The time of that period."""
    is_postponed: Bools
    """Whether period 0 is later than the event, whose own period has no rows."""
    exclusions: dict[str, Bools]
    """Disjoint masks of the events that are left out, by cause."""

    @property
    def is_used(self) -> Bools:
        return np.asarray(~np.logical_or.reduce([*self.exclusions.values()]))


def fit_events(
    data: ReturnSample,
    risk_free: Node | None,
    event_rows: RowRange,
    windows: EventWindows,
) -> EventStudy:
    """Estimate the abnormal returns of each of `event_rows`, whose panel options name its unit and its time."""
    rows = data.sample.rows
    event_count = event_rows.row_count
    check_result_size(event_count * (windows.event[1] - windows.event[0] + 1), "events × periods")
    panel_index = get_panel_index(rows)
    calendar = build_calendar(rows, panel_index)
    units = _match_units(rows, event_rows)
    event_times = evaluate_time(event_rows)
    has_time = event_times.compute_valid_mask()
    indices, is_postponed = _locate_events(data.spec.panel, calendar, event_times)
    is_located = indices >= 0
    periods = calendar.periods[indices]

    returns = data.evaluate_returns(data.spec.formula.outcome, risk_free)
    is_usable = data.filtered.mask & np.isfinite(returns)
    series = _UnitSeries.from_panel(panel_index, is_usable, returns, data.filtered.values)
    fits = _fit_in_chunks(series, np.where(is_located, units, -1), periods, windows)

    _, first_events = np.unique(np.where(is_located, units * len(calendar.periods) + indices, -1), return_index=True)
    causes = {
        "the time is missing": np.zeros(event_count, np.bool_) if has_time is None else ~has_time,
        "the unit is not in the data": units < 0,
        "the time is outside the data": ~is_located,
        "an earlier event has the same unit and period": ~np.isin(np.arange(event_count), first_events),
        f"the estimation window has fewer than min_obs={windows.min_obs} returns": fits.nobs < windows.min_obs,
        "the factors are constant or collinear in the estimation window": np.isnan(fits.coefficients[:, 0]),
        "a return or a factor is missing in the event window": np.isnan(fits.abnormal_returns).any(1),
    }
    is_excluded = np.zeros(event_count, np.bool_)
    for cause, mask in causes.items():
        causes[cause] = mask & ~is_excluded
        is_excluded |= mask
    times = calendar.times.take_rows(indices)._replace(present=is_located)
    return EventStudy(fits, periods, times, is_postponed, causes)


def _match_units(rows: RowRange, event_rows: RowRange) -> Ints:
    """Return the code in `rows` of each event's unit, or -1."""
    unit = rows.partition.panel.unit
    if not unit:
        return np.zeros(event_rows.row_count, np.intp)
    groups = get_group_codes(unit, rows)
    codes = groups.find_observed_codes()
    event_keys = [column.to_series() for column in get_group_codes(unit, event_rows).columns]
    indices = find_key_indices(event_keys, groups.decode_key_series(codes))
    return np.where(indices >= 0, codes[indices], -1)


def _locate_events(panel: PanelSpec, calendar: Calendar, event_times: Column) -> tuple[Ints, Bools]:
    """Return the index of the first period of `calendar` from each event on, or -1, and whether that is a later one."""
    calendar_series = calendar.times.to_series()
    event_series = event_times.to_series()
    if event_series.count() and get_kind(event_series.dtype) != get_kind(calendar_series.dtype):
        raise BetahatError(
            f"{require_time_variable(panel).label} holds {get_kind(calendar_series.dtype)}, but the times of the "
            f"events are {get_kind(event_series.dtype)}. Convert them to one type."
        )
    times = concatenate_keys(calendar_series, event_series)
    period_count = len(calendar.periods)
    if times.kind == "date" and panel.period == "observed":
        days = times.values.astype("M8[D]")
        if np.diff(days[:period_count].view(np.int64)).all():  # in daily data, an event at any hour belongs to its day
            times = Column(days, "date", times.present)
    periods = compute_panel_periods(panel, times)
    calendar_periods = periods[:period_count]
    event_periods = periods[period_count:]
    indices = calendar_periods.searchsorted(event_periods)
    is_inside = (event_periods >= calendar_periods[0]) & (indices < period_count) & _mask_valid(event_series)
    indices = np.where(is_inside, indices, -1)
    return indices, is_inside & (calendar_periods[indices] > event_periods)


def _mask_valid(series: pl.Series) -> Bools:
    is_valid = series.is_not_null() & series.is_not_nan() if series.dtype.is_float() else series.is_not_null()
    return is_valid.to_numpy()


class _UnitSeries(NamedTuple):
    """The usable rows, sorted by unit and then by period."""

    keys: Ints
    """Unit × `period_count` + period."""
    rows: Ints
    period_count: int
    returns: Floats
    factors: Sequence[Floats]

    @staticmethod
    def from_panel(
        panel_index: PanelIndex, is_usable: Bools, returns: Floats, factors: Sequence[Floats]
    ) -> _UnitSeries:
        positions = slice(None) if is_usable.all() else is_usable[panel_index.order]
        period_count = int(panel_index.periods.max()) + 1
        keys = panel_index.sorted_units * np.int64(period_count) + panel_index.sorted_periods
        return _UnitSeries(keys[positions], panel_index.order[positions], period_count, returns, factors)

    def find_ranges(self, units: Ints, periods: Ints, window: Window) -> tuple[Ints, Ints]:
        """Return the start and the stop, in `rows`, of each event's `window`. A unit of -1 has an empty range."""
        first, last = window
        starts, stops = (
            self.keys.searchsorted(units * self.period_count + (periods + offset).clip(0, self.period_count))
            for offset in (first, last + 1)
        )
        return starts, stops

    def gather_ranges(self, starts: Ints, stops: Ints, length: int) -> tuple[Floats, Floats]:
        """Return the returns (events × `length`), padded with NaN, and the factors (events × K × `length`)."""
        positions = starts[:, None] + np.arange(length)
        rows = self.rows.take(positions, mode="clip")
        returns = np.where(positions < stops[:, None], self.returns.take(rows), np.nan)
        factors = np.empty((len(starts), len(self.factors), length))
        for index, values in enumerate(self.factors):
            factors[:, index] = values.take(rows)
        return returns, factors


def _fit_in_chunks(series: _UnitSeries, units: Ints, periods: Ints, windows: EventWindows) -> EventFits:
    if not len(series.rows):
        raise BetahatError(NO_RETURNS_MESSAGE)
    event_length = windows.event[1] - windows.event[0] + 1
    estimation_starts, estimation_stops = series.find_ranges(units, periods, windows.estimation)
    event_starts, event_stops = series.find_ranges(units, periods, windows.event)
    estimation_length = max(int((estimation_stops - estimation_starts).max()), 1)
    event_stops = np.where(event_stops - event_starts == event_length, event_stops, event_starts)

    @np.errstate(all="ignore")
    def fit_chunk(bounds: tuple[int, int]) -> EventFits:
        events = slice(*bounds)
        ranges = (estimation_starts[events], estimation_stops[events])
        fits = regress_on_factors(*series.gather_ranges(*ranges, estimation_length))
        returns, factors = series.gather_ranges(event_starts[events], event_stops[events], event_length)
        factors -= fits.factor_means[..., None]
        factor_sums = factors.sum(-1)
        factor_variance = np.vecdot(factor_sums, np.matvec(fits.inverse_grams, factor_sums))
        sigma = np.sqrt(fits.ss_residual / fits.df_residual)
        return EventFits(
            nobs=fits.nobs,
            coefficients=np.column_stack([fits.alphas, fits.betas]),
            sigma=sigma,
            abnormal_returns=returns - fits.return_means[:, None] - np.vecmat(fits.betas, factors),
            car_std_errors=sigma * np.sqrt(event_length + event_length**2 / fits.nobs + factor_variance),
        )

    chunk_size = CHUNK_ELEMENTS // ((estimation_length + event_length) * (1 + len(series.factors))) + 1
    chunks = map_in_parallel(fit_chunk, split_range(len(units), chunk_size))
    return EventFits._make(map(np.concatenate, zip(*chunks, strict=True)))
