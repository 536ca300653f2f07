"""Concatenate chunks of one column whose dtypes differ, without merging or splitting keys."""

from collections.abc import Sequence

import polars as pl

from betahat.forks import needs_polars_threads
from betahat.io.time_zones import convert_offsets_to_utc, is_zoned, pack_times, unpack_times

MAX_EXACT_FLOAT = 2**53
"""float64 represents every integer up to this magnitude."""


def concat_exact(chunks: Sequence[pl.Series]) -> pl.Series:
    """Concatenate without loss. Polars' supertypes would round long integers and truncate timestamps."""
    if all(chunk.dtype == chunks[0].dtype for chunk in chunks):
        return pl.concat(chunks)
    return _concat_mixed_types(chunks)


def concat_keys(chunks: Sequence[pl.Series]) -> pl.Series:
    """As `concat_exact`, but a float32 5.9 and a float64 5.9 are equal, because they name the same group."""
    if {pl.Float32(), pl.Float64()} <= {chunk.dtype for chunk in chunks}:
        chunks = [chunk.cast(pl.String).cast(pl.Float64) if chunk.dtype == pl.Float32 else chunk for chunk in chunks]
    return concat_exact(chunks)


def get_kind(dtype: pl.DataType) -> str:
    """Name the family of `dtype`, as error messages do."""
    if dtype.is_numeric():
        return "numbers"
    if isinstance(dtype, pl.String | pl.Categorical | pl.Enum):
        return "text"
    if is_zoned(dtype):
        return "timestamps with a time zone"
    return "dates" if isinstance(dtype, pl.Date | pl.Datetime) else f"{dtype} values"


def cast_to_text(series: pl.Series) -> pl.Series:
    """Integer-valued floats lose their ".0", so that 7.0 matches the label "7"."""
    if series.dtype.is_float():
        return series.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    return convert_offsets_to_utc(series).cast(pl.String)


def cast_to_integers(series: pl.Series) -> pl.Series | None:
    """Return a numeric series as Int64, Int128 or UInt128, or None if that would change a value."""
    for dtype in (pl.Int64, pl.Int128, pl.UInt128):
        integers = series.cast(dtype, strict=False)
        if integers.null_count() == series.null_count():
            return integers if integers.cast(series.dtype).equals(series) else None
    return None


def exceeds_float_precision(series: pl.Series) -> bool:
    """Whether a conversion to float64 could round an integer of a numeric series."""
    floats = series.cast(pl.Float64)
    return any(isinstance(bound, float) and abs(bound) >= MAX_EXACT_FLOAT for bound in (floats.min(), floats.max()))


@needs_polars_threads
def _concat_mixed_types(chunks: Sequence[pl.Series]) -> pl.Series:
    frames = [chunk.to_frame(chunks[0].name) for chunk in _cast_to_common_type(chunks)]
    return pl.concat(frames, how="vertical_relaxed").to_series()


def _cast_to_common_type(chunks: Sequence[pl.Series]) -> Sequence[pl.Series]:
    """Cast where Polars' supertype would lose information. A chunk of only nulls does not affect the type."""
    dtypes = {chunk.dtype for chunk in chunks if chunk.count()} or {chunks[0].dtype}
    nulls = pl.Series(dtype=next(iter(dtypes)))
    chunks = [chunk if chunk.count() else nulls.clear(len(chunk)).alias(chunk.name) for chunk in chunks]
    if len(dtypes) == 1:
        return chunks
    kinds = set(map(get_kind, dtypes))
    if "text" in kinds:
        return list(map(cast_to_text, chunks))
    if kinds == {"numbers"}:
        return _align_numbers(chunks)
    if kinds == {"dates"}:
        return _align_time_units(chunks)
    if all(map(is_zoned, dtypes)):
        return _align_time_zones(chunks)
    return chunks


def _align_numbers(chunks: Sequence[pl.Series]) -> Sequence[pl.Series]:
    """Cast all chunks to integers if float64 would round some and all values are integers."""
    if not any(not chunk.dtype.is_float() and exceeds_float_precision(chunk) for chunk in chunks):
        return chunks
    converted = [cast_to_integers(chunk.fill_nan(None) if chunk.dtype.is_float() else chunk) for chunk in chunks]
    integers = [chunk for chunk in converted if chunk is not None]
    return integers if len(integers) == len(chunks) else chunks


def _align_time_units(chunks: Sequence[pl.Series]) -> list[pl.Series]:
    """Nanoseconds span only the years 1677 to 2262, so they are used only if a value needs them."""
    nanosecond_counts = [chunk.to_physical() for chunk in chunks if chunk.dtype == pl.Datetime("ns")]
    has_nanoseconds = any((counts % 1000 != 0).any() for counts in nanosecond_counts)
    return [chunk.cast(pl.Datetime("ns" if has_nanoseconds else "us")) for chunk in chunks]


def _align_time_zones(chunks: Sequence[pl.Series]) -> list[pl.Series]:
    """If the zones differ, each row keeps both its instant and its local time."""
    unpacked = list(map(unpack_times, chunks))
    utc_times = _align_time_units([utc for utc, _ in unpacked])
    local_times = _align_time_units([local for _, local in unpacked])
    time_zone, *other_zones = {getattr(chunk.dtype, "time_zone", None) for chunk in chunks}
    if time_zone and not other_zones:
        return [times.dt.replace_time_zone("UTC").dt.convert_time_zone(time_zone) for times in utc_times]
    return list(map(pack_times, utc_times, local_times, strict=True))
