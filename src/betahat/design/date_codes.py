"""Integers that encode dates: YYYYMMDD with an optional time of day, YYYYDDD, YYYYMM, YYYYWW, YYYYQ and YYYY."""

from typing import Any, NamedTuple

import numpy as np

from betahat.errors import BetahatError
from betahat.kernels.arrays import Bools, Ints

FIRST_YEAR = 1600
LAST_YEAR = 2199
MAX_DISTINCT_CODES = 366 * (LAST_YEAR - FIRST_YEAR + 1)
MIN_SHORT_CODE = 101
"""1 January 2000 as YYMMDD, and January 2001 as YYMM."""
MAX_SHORT_CODES = 366 * 100
MIN_SHORT_CODE_FRACTION = 0.9


class DateCode(NamedTuple):
    """The format `year * scale + suffix`, with a suffix from 1 to `max_suffix`."""

    name: str
    scale: int
    max_suffix: int

    @property
    def time_of_day_divisor(self) -> int:
        """The divisor that removes the time of day. It is 1 for a format without one."""
        return max(self.scale // DAYS.scale, 1)

    def is_valid(self, values: Ints) -> Bools:
        if self.time_of_day_divisor > 1:
            days, clock = np.divmod(values, self.time_of_day_divisor)
            clock *= 10**6 // self.time_of_day_divisor  # as HHMMSS, where some sources count hours from 1 to 24
            return DAYS.is_valid(days) & (clock <= 240_000) & (clock % 10_000 < 6000) & (clock % 100 < 60)
        years, suffixes = np.divmod(values, self.scale)
        valid: Bools = (years >= FIRST_YEAR) & (years <= LAST_YEAR)
        if self != YEARS:
            valid &= (suffixes >= 1) & (suffixes <= self.max_suffix)
        # A day that is out of range, as in 20210230, overflows into the next month or year.
        if self == DAYS:
            valid &= self.decode(values).astype("M8[M]").view(np.int64) % 12 + 1 == suffixes // 100
        if self == ORDINAL_DAYS:
            valid &= self.decode(values).astype("M8[Y]").view(np.int64) + 1970 == years
        return valid

    def decode(self, values: Ints) -> Any:
        """The first day of each value's interval as datetime64. For YYYYWW, only its year."""
        if self.time_of_day_divisor > 1:
            return DAYS.decode(values // self.time_of_day_divisor)
        years, suffixes = np.divmod(values, self.scale)
        januaries = ((years - 1970) * 12).astype("M8[M]")
        if self == DAYS:
            return (januaries + (suffixes // 100 - 1).astype("m8[M]")) + (suffixes % 100 - 1).astype("m8[D]")
        if self == ORDINAL_DAYS:
            return januaries + (suffixes - 1).astype("m8[D]")
        if self in (WEEKS, YEARS):
            return januaries
        return januaries + ((suffixes - 1) * (12 // self.max_suffix)).astype("m8[M]")


DAYS = DateCode("YYYYMMDD", 10_000, 1231)
ORDINAL_DAYS = DateCode("YYYYDDD", 1000, 366)
MONTHS = DateCode("YYYYMM", 100, 12)
WEEKS = DateCode("YYYYWW", 100, 53)
QUARTERS = DateCode("YYYYQ", 10, 4)
PADDED_QUARTERS = DateCode("YYYYQQ", 100, 4)
YEARS = DateCode("YYYY", 1, 0)
_TIMESTAMPS = (
    DateCode("YYYYMMDDHH", 10**6, 123_124),
    DateCode("YYYYMMDDHHMM", 10**8, 12_312_400),
    DateCode("YYYYMMDDHHMMSS", 10**10, 1_231_240_000),
)
_CANDIDATES_BY_PERIOD = {
    None: (DAYS, ORDINAL_DAYS, MONTHS, WEEKS, QUARTERS),
    "day": (DAYS, ORDINAL_DAYS, MONTHS),
    "week": (DAYS, ORDINAL_DAYS, WEEKS),
    "month": (DAYS, ORDINAL_DAYS, MONTHS, QUARTERS),
    "quarter": (DAYS, ORDINAL_DAYS, MONTHS, QUARTERS),
    "year": (DAYS, ORDINAL_DAYS, WEEKS, QUARTERS, YEARS),  # every YYYYMM code is also a YYYYWW code of that year
}


def detect_date_code(distinct: Ints, period: str | None) -> DateCode | None:
    """The format of the sorted `distinct` times, of which a few may be invalid (999999). None for a counter."""
    if len(distinct) > MAX_DISTINCT_CODES:
        return None
    median = int(distinct[len(distinct) // 2])
    for code in (*_CANDIDATES_BY_PERIOD[period], *_TIMESTAMPS):
        if not FIRST_YEAR <= median // code.scale <= LAST_YEAR:
            continue
        valid = distinct[code.is_valid(distinct)]
        invalid_count = len(distinct) - len(valid)
        if invalid_count >= len(valid) or invalid_count > max(3, len(distinct) // 4):
            continue
        if period is None and (invalid_count or code in (WEEKS, ORDINAL_DAYS)) and not np.ptp(valid // code.scale):
            continue  # without a change of year, a counter such as 200001 to 200040 looks the same
        if period is None and code in _TIMESTAMPS and not np.ptp(valid // 100):
            continue  # without a rollover, the codes step by 1
        return PADDED_QUARTERS if (code, period) == (MONTHS, "quarter") and _are_quarters(valid % 100) else code
    return None


def reject_two_digit_years(label: str, distinct: Ints, code: DateCode | None) -> None:
    """Raise if the sorted `distinct` times are YYMMDD or YYMM codes. `code` is the format that they also match."""
    # Months of 2001 to 2012 are valid YYMMDD codes too, as are weeks 1 to 31 of those years.
    if code is not None and (code not in (MONTHS, WEEKS) or not 12 < (distinct % 100).max() <= 31):
        return
    if len(distinct) > MAX_SHORT_CODES / MIN_SHORT_CODE_FRACTION:
        return
    short = distinct[(distinct >= MIN_SHORT_CODE) & (distinct < 10**6)]
    days = short[DAYS.is_valid(short + 20_000_000)]
    months = short[(short < 10**4) & MONTHS.is_valid(short + 200_000)]
    for name, valid in (("YYMM", months), ("YYMMDD", days)):
        # Four-digit values such as years match by chance more often, so more of them are required.
        min_count = 13 if valid.max(initial=0) < 10**4 else 4
        if len(valid) >= max(min_count, MIN_SHORT_CODE_FRACTION * len(distinct)) and np.ptp(valid // 100):
            raise BetahatError(
                f"{label} looks like {name} codes, such as {valid[-1]}, whose century is ambiguous. Convert them to "
                f'dates or to YY{name}, or pass period="observed" if they are in chronological order.'
            )


def is_small_counter(minimum: int, maximum: int) -> bool:
    """Whether the extreme values of a column rule out every date code."""
    may_roll_over = minimum // 100 < maximum // 100 and 1 <= minimum % 100 <= 31 and 1 <= maximum % 100 <= 31
    return maximum < 10**4 and not (minimum >= MIN_SHORT_CODE and may_roll_over)


def count_weeks(label: str, values: Ints) -> Ints:
    """Consecutive week numbers for YYYYWW `values`. A year has 53 weeks if the data or ISO 8601 give it a week 53."""
    years, weeks = np.divmod(values, 100)
    calendar_years = np.arange(years.min(), years.max() + 1)
    if len(calendar_years) > 1 and weeks.max() <= 12:
        raise BetahatError(
            f'{label} looks like YYYYMM, not YYYYWW: no week exceeds 12. Pass period="month", or convert it to dates.'
        )
    has_week_53 = np.isin(calendar_years, years[weeks == 53])
    is_long_iso_year = _is_long_iso_year(calendar_years)
    if not has_week_53.any() and is_long_iso_year[:-1].any():
        year = calendar_years[is_long_iso_year][0]
        raise BetahatError(
            f"{label} holds YYYYWW codes without {year}53, which is an ISO week, so it is ambiguous whether "
            f'{year + 1}01 follows {year}52. If it does, pass period="observed"; otherwise convert the codes to dates.'
        )
    is_iso_calendar = not (has_week_53 & ~is_long_iso_year).any()
    week_counts = 52 + (is_long_iso_year if is_iso_calendar else has_week_53)
    numbers: Ints = (week_counts.cumsum() - week_counts)[years - calendar_years[0]] + weeks
    return numbers


def _is_long_iso_year(years: Ints) -> Bools:
    """A year has 53 ISO weeks if it has 53 Thursdays."""
    starts = (years - 1970).astype("M8[Y]")
    return np.asarray(np.busday_count(starts, starts + np.timedelta64(1, "Y"), weekmask="Thu") == 53)


def _are_quarters(suffixes: Ints) -> bool:
    """202001 to 202004 count quarters, whereas 202001, 202004, 202007 and 202010 name months."""
    return bool(suffixes.max() <= 4 and (suffixes % 3 != suffixes[0] % 3).any())
