"""Timestamps with a UTC offset per row. No Polars dtype holds them, so they are a struct of UTC and local time."""

from datetime import UTC
from functools import cache
from typing import cast
from zoneinfo import ZoneInfo, available_timezones

import polars as pl

from betahat.forks import needs_polars_threads

_UTC_FIELD = "utc_time"
_LOCAL_FIELD = "local_time"
_COMMON_ZONES = (
    *("America/New_York", "America/Chicago", "America/Denver", "America/Los_Angeles"),
    *("Europe/London", "Europe/Berlin", "Asia/Kolkata", "Australia/Sydney"),
)


def has_offsets(dtype: pl.DataType) -> bool:
    """Whether `dtype` is the struct that `pack_times` returns."""
    return isinstance(dtype, pl.Struct) and [field.name for field in dtype.fields] == [_UTC_FIELD, _LOCAL_FIELD]


def is_zoned(dtype: pl.DataType) -> bool:
    return has_offsets(dtype) or (isinstance(dtype, pl.Datetime) and dtype.time_zone is not None)


@needs_polars_threads
def pack_times(utc_times: pl.Series, local_times: pl.Series) -> pl.Series:
    """Combine two naive Datetime series into one struct series, which is null where they are."""
    fields = pl.DataFrame([utc_times.alias(_UTC_FIELD), local_times.alias(_LOCAL_FIELD)])
    packed = pl.when(pl.first().is_not_null()).then(pl.struct(pl.all()))
    return fields.select(packed).to_series().alias(local_times.name)


@needs_polars_threads
def unpack_times(series: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Return the UTC times and the local times of a zoned series, both naive."""
    if has_offsets(series.dtype):
        utc_times = series.struct.field(_UTC_FIELD).alias(series.name)
        local_times = series.struct.field(_LOCAL_FIELD).alias(series.name)
        return utc_times, local_times
    local_times = series.dt.replace_time_zone(None)
    return series.to_physical().cast(local_times.dtype), local_times


def attach_time_zone(utc_times: pl.Series, local_times: pl.Series, time_zone: str | None = None) -> pl.Series:
    """Return the instants in `time_zone`. The default is a zone that reproduces `local_times`, or else UTC."""
    time_unit = cast(pl.Datetime, utc_times.dtype).time_unit
    dtype = pl.Datetime(time_unit, time_zone or _find_time_zone(utc_times, local_times))
    return utc_times.to_physical().cast(dtype)


def localize_times(utc_times: pl.Series, local_times: pl.Series, time_zone: str) -> pl.Series:
    """Return a Datetime series in `time_zone` if that is an IANA name, else a `pack_times` struct."""
    if time_zone in _list_time_zones():
        return attach_time_zone(utc_times, local_times, time_zone)
    return pack_times(utc_times, local_times)


def convert_offsets_to_utc(series: pl.Series) -> pl.Series:
    """Convert a `pack_times` struct to UTC, so that all batches have one dtype. Other series are returned unchanged."""
    return attach_time_zone(*unpack_times(series), "UTC") if has_offsets(series.dtype) else series


def resolve_frame_offsets(frame: pl.DataFrame) -> pl.DataFrame:
    """Apply `resolve_offsets` to every column."""
    if not any(map(has_offsets, frame.dtypes)):
        return frame
    return pl.DataFrame([resolve_offsets(column) for column in frame])


@needs_polars_threads
def resolve_offsets(series: pl.Series) -> pl.Series:
    """Convert a `pack_times` struct to a Date or Datetime series for output. Other series are returned unchanged."""
    if not has_offsets(series.dtype):
        return series
    utc_times, local_times = unpack_times(series)
    dates = local_times.cast(pl.Date)
    if dates.cast(local_times.dtype).equals(local_times) and dates.n_unique() == utc_times.n_unique():
        return dates
    return attach_time_zone(utc_times, local_times)


@needs_polars_threads
def _find_time_zone(utc_times: pl.Series, local_times: pl.Series) -> str:
    """Return the first IANA zone that maps `utc_times` to `local_times`, or UTC. One row per offset screens zones."""
    offsets = local_times - utc_times
    is_probe = offsets.is_first_distinct() & offsets.is_not_null()
    probes = list(zip(utc_times.filter(is_probe), offsets.filter(is_probe), strict=True))
    if not any(offset for _, offset in probes):
        return "UTC"
    for zone in _load_time_zones():
        is_candidate = all(time.replace(tzinfo=UTC).astimezone(zone).utcoffset() == offset for time, offset in probes)
        if is_candidate:
            _, zone_times = unpack_times(attach_time_zone(utc_times, local_times, zone.key))
            if zone_times.equals(local_times):
                return zone.key
    return "UTC"


_list_time_zones = cache(available_timezones)


@cache
def _load_time_zones() -> list[ZoneInfo]:
    """Fixed offsets come first, because they imply no location. Of equivalent zones, the common ones are next."""
    names = sorted(name for name in _list_time_zones() if "/" in name)
    names.sort(key=lambda name: (not name.startswith("Etc/"), name not in _COMMON_ZONES))
    return list(map(ZoneInfo, names))
