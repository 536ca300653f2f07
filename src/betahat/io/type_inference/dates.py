"""Parse dates, timestamps and period labels in numeric and textual formats."""

import re
import unicodedata
from datetime import date, datetime

import polars as pl

from betahat.forks import needs_polars_threads
from betahat.io.time_zones import pack_times

_ENGLISH_MONTHS = "january february march april may june july august september october november december"
_FOREIGN_MONTHS = (
    "janeiro fevereiro marco abril maio junho julho agosto setembro outubro novembro dezembro",
    "enero febrero marzo abril mayo junio julio agosto septiembre octubre noviembre diciembre",
    "janvier fevrier mars avril mai juin juillet aout septembre octobre novembre decembre",
    "januar februar marz april mai juni juli august september oktober november dezember",
    "gennaio febbraio marzo aprile maggio giugno luglio agosto settembre ottobre novembre dicembre",
)
"""Portuguese, Spanish, French, German and Italian, without diacritics."""
_MONTHS = {name[:length]: number for number, name in enumerate(_ENGLISH_MONTHS.split(), 1) for length in (3, 4, 9)}
_TRANSLATIONS = {
    **{
        name[:length]: english
        for names in _FOREIGN_MONTHS
        for name, english in zip(names.split(), _ENGLISH_MONTHS.split(), strict=True)
        for length in (3, 4, 5, None)
        if name[:length] != "jui"  # juin or juillet
    },
    **{"janner": "january", "maerz": "march", "mrz": "march", "setiembre": "september"},
    **dict.fromkeys(("t", "trim", "trimestre", "quartal", "quarter"), "q"),
    **dict.fromkeys(("h", "semestre", "halbjahr"), "s"),
}
_FILLER_WORDS = frozenset(("de", "del", "di", "of", "o", "e", "er", "eme", "do", "to"))
"""Prepositions and ordinal suffixes, as in "1º de maio de 2020"."""
_MONTHS_PER_PERIOD = {"q": 3, "s": 6}
_WEEKDAY = re.compile(r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? |(?<=[0-9])(?:st|nd|rd|th)\b")
_DIACRITICS = re.compile("[\u0300-\u036f°]")
_ZONE = r" ?(?:z|utc|([-+])([01][0-9]):?([0-5][0-9])?)"
_DATETIME = re.compile(
    r"([-a-z0-9/.,: ]{4,30}?)(?:[ t:]([0-9]{1,2}):([0-9]{2})(?::([0-9]{2})(?:\.([0-9]+))?)? ?([ap]m)?"
    rf"(?:{_ZONE})?)?"
)
_ZONED_TIME = rf"(?i)[0-9 ][ t:][0-9]{{1,2}}:[0-9]{{2}}[0-9:.]* ?(?:[ap]m)?({_ZONE})\s*$"
_TOKEN = re.compile("[a-z]+|[0-9]+")
_ISO_DATE = r"^[12][0-9]{3}-[0-9]{2}-[0-9]{2}$"
_ISO_SECONDS = r"^[12][0-9]{3}-[0-9]{2}-[0-9]{2}[ T][0-9:]{6}[0-5][0-9]"
_ISO_NAIVE_TIMESTAMP = rf"{_ISO_SECONDS}(?:\.[0-9]{{1,6}})?$"
_ISO_TIMESTAMP = rf"{_ISO_SECONDS}(?:\.[0-9]+)?(?i:{_ZONE})?$"
_ISO_SECONDS_LENGTH = len("2020-01-31 16:30:00")


@needs_polars_threads
def parse_dates(texts: pl.Series, date_order: str, is_lenient: bool) -> pl.Series:
    """Return dates, datetimes if any has a time of day, or a `pack_times` struct if any has a UTC offset.

    Texts that are not dates become null. `is_lenient` also accepts period labels, two-digit years and month names in
    other languages, which outside a time column may be labels.
    """
    if texts.str.contains(_ISO_DATE).all():
        return texts.str.to_date("%Y-%m-%d", strict=False)
    if texts.str.contains(_ISO_NAIVE_TIMESTAMP).all():  # no offsets or nanoseconds to search for
        times = _parse_iso_times(texts)
    else:
        times = _add_nanoseconds(_parse_local_times(texts, date_order, is_lenient), texts)
        if (offsets := _parse_offsets(texts)) is not None:
            return pack_times((times - offsets).cast(times.dtype), times)
    days = times.cast(pl.Date)
    return days if (days.cast(times.dtype) == times).all() else times


def _parse_local_times(texts: pl.Series, date_order: str, is_lenient: bool) -> pl.Series:
    """ISO 8601 is parsed by Polars, and any other format once for each distinct cell."""
    if texts.str.contains(_ISO_TIMESTAMP).all():
        return _parse_iso_times(texts.str.replace(rf"(?i)(?:{_ZONE})$", ""))
    distinct_texts = texts.drop_nulls().unique()
    values = pl.Series(
        [parse_datetime(text, date_order, is_lenient) for text in distinct_texts], dtype=pl.Datetime("us")
    )
    return texts.replace_strict(distinct_texts, values, default=None, return_dtype=values.dtype)


def _parse_iso_times(texts: pl.Series) -> pl.Series:
    """`texts` are ISO 8601 timestamps without a UTC offset."""
    fraction = "" if (texts.str.len_bytes() == _ISO_SECONDS_LENGTH).all() else "%.f"
    normalized = texts.str.replace("T", " ", literal=True)
    return normalized.str.to_datetime(f"%Y-%m-%d %H:%M:%S{fraction}", time_unit="us", strict=False, cache=False)


def _add_nanoseconds(times: pl.Series, texts: pl.Series) -> pl.Series:
    """`times` has the first six decimals of the seconds. Nanoseconds span only the years 1678 to 2261."""
    if not texts.str.contains(r":[0-9]{2}\.[0-9]{6}0{0,2}[1-9]").any():
        return times
    if not times.dt.year().is_between(1678, 2261).all():
        return times
    digits = texts.str.extract(r":[0-9]{2}\.[0-9]{6}([0-9]{1,3})").str.pad_end(3, "0")
    return times.cast(pl.Datetime("ns")) + digits.cast(pl.Int64).fill_null(0).cast(pl.Duration("ns"))


def _parse_offsets(texts: pl.Series) -> pl.Series | None:
    """Return each cell's UTC offset, which is 0 where it has none, or None if no cell has one."""
    if not texts.str.contains(_ZONED_TIME).any():
        return None
    _, signs, hours, minutes = texts.str.extract_groups(_ZONED_TIME).struct.unnest()
    total_minutes = 60 * hours.cast(pl.Int64).fill_null(0) + minutes.cast(pl.Int64).fill_null(0)
    signed_minutes = (-total_minutes).zip_with(signs.eq_missing("-"), total_minutes)
    return (signed_minutes * 60 * 10**9).cast(pl.Duration("ns"))


def parse_datetime(text: str, date_order: str, is_lenient: bool) -> datetime | None:
    """Return the local time in `text`, to the microsecond, or None if it is not a date."""
    if is_lenient and not text.isascii():
        text = _DIACRITICS.sub("", unicodedata.normalize("NFKD", text))
    if not (match := _DATETIME.fullmatch(_WEEKDAY.sub("", text.strip().lower()))):
        return None
    date_text, hour, minute, second, fraction, meridiem, *_ = match.groups("0")
    tokens = _TOKEN.findall(date_text)
    if is_lenient:
        tokens = [_TRANSLATIONS.get(token, token) for token in tokens if token not in _FILLER_WORDS]
    try:
        year, month, day = (is_lenient and _parse_period(tokens)) or _parse_date_fields(tokens, date_order, is_lenient)
        hours = int(hour)
        if meridiem != "0":
            hours = hours % 12 + (12 if meridiem == "pm" else 0)
        return datetime(year, month, day, hours, int(minute), int(second), int(fraction[:6].ljust(6, "0")))
    except ValueError, OverflowError:
        return None


def _parse_period(tokens: list[str]) -> tuple[int, int, int] | None:
    """Return the year, month and day that represent a period label, or None if `tokens` are not one."""
    match tokens:
        case [year, "q" | "s" as unit, number] | [year, number, "q" | "s" as unit] if len(year) == 4:
            pass
        case ["q" | "s" as unit, number, year] | [number, "q" | "s" as unit, year]:
            pass
        case [year, "w", week] if len(year) == 4:
            monday = date.fromisocalendar(int(year), int(week), 1)
            return monday.year, monday.month, monday.day
        case [year, "m", month, "d", day]:
            return _parse_year(year, is_lenient=True), int(month), int(day)
        case [first, second, last, year] if {first, second, last} <= _MONTHS.keys():  # IBGE's moving quarters
            return _parse_year(year, is_lenient=True), _MONTHS[last], 1
        case _:
            return None
    return _parse_year(year, is_lenient=True), _MONTHS_PER_PERIOD[unit] * (int(number) - 1) + 1, 1


def _parse_date_fields(tokens: list[str], date_order: str, is_lenient: bool) -> tuple[int, int, int]:
    """Return the year, month and day, or raise ValueError."""
    match tokens:
        case [year, "m", month] | [year, month] if is_lenient and len(year) == 4 and year.isdigit():
            day = "1"
        case [month, year] if is_lenient and (len(year) == 4 or month in _MONTHS):
            day = "1"
        case [month, day, year] if month in _MONTHS:
            pass
        case [year, month, day] if len(year) == 4 or date_order == "ymd":
            pass
        case [day, month, year] if month in _MONTHS or date_order == "dmy":
            pass
        case [month, day, year]:
            pass
        case _:
            raise ValueError
    return _parse_year(year, is_lenient), _MONTHS.get(month) or int(month), int(day)


def _parse_year(digits: str, is_lenient: bool) -> int:
    """Two digits denote the latest such year that is not in the future."""
    if len(digits) == 2 and is_lenient:
        current_year = date.today().year
        return current_year - (current_year - int(digits)) % 100
    if len(digits) != 4 or not 1000 <= int(digits) < 3000:
        raise ValueError
    return int(digits)
