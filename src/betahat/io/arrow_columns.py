"""Import Arrow data one column at a time, so that an unused column of an unsupported type does not fail."""

import re
from typing import Any

import polars as pl
lazy import nanoarrow

from betahat.errors import BetahatError
from betahat.io.time_zones import pack_times

_FIXED_OFFSET = re.compile(r"([-+])([0-9]{2}):([0-9]{2})")


def split_arrow_stream(stream: Any) -> tuple[list[str], list[Any]]:
    """Consume a stream of record batches, and return its column names and its unconverted columns."""
    batches = nanoarrow.Array(stream)
    if batches.schema.type != nanoarrow.Type.STRUCT:
        raise BetahatError("The Arrow data are a single array. Pass a table, or a dict of named columns.")
    if any(batch.offset for batch in batches.iter_chunks()):  # child() ignores the offset of a sliced struct array
        frame = pl.DataFrame(batches)
        return frame.columns, frame.get_columns()
    return [field.name for field in batches.schema.fields], list(batches.iter_children())


def is_wide_decimal(array: Any) -> bool:
    """Whether `array` holds 256-bit decimals, on which Polars panics."""
    return bool(nanoarrow.Array(array).schema.type == nanoarrow.Type.DECIMAL256)


def convert_arrow_column(array: Any) -> pl.Series:
    """Convert an Arrow array. A type that Polars lacks, such as an interval, becomes an Object column."""
    chunks = nanoarrow.Array(array)
    schema = chunks.schema
    if schema.type == nanoarrow.Type.TIMESTAMP and (offset := _FIXED_OFFSET.fullmatch(schema.timezone or "")):
        return _convert_fixed_offset(chunks, *offset.groups())
    try:
        series = pl.Series(nanoarrow.c_array_stream(chunks))
    except pl.exceptions.PolarsError, pl.exceptions.PanicException:
        return pl.Series(chunks.to_pylist(), dtype=pl.Object)
    if schema.dictionary_ordered:
        dictionaries = [pl.Series(chunk.dictionary) for chunk in nanoarrow.c_array_stream(chunks)]
        labels = pl.concat([pl.Series(dtype=pl.String), *(dictionary.cast(pl.String) for dictionary in dictionaries)])
        levels = labels.drop_nulls().unique(maintain_order=True)
        return series.cast(pl.String).cast(pl.Enum(levels))
    return series


def _convert_fixed_offset(chunks: Any, sign: str, hours: str, minutes: str) -> pl.Series:
    """Polars has no time zone for an offset such as +05:30, so the buffers are imported as naive UTC times."""
    schema = nanoarrow.timestamp(chunks.schema.unit)
    arrays = [
        nanoarrow.c_array_from_buffers(schema, len(chunk), chunk.view().buffers, offset=chunk.offset)
        for chunk in nanoarrow.c_array_stream(chunks)
    ]
    utc_times = pl.concat(map(pl.Series, arrays or [nanoarrow.c_array([], schema)]))
    return pack_times(utc_times, utc_times.dt.offset_by(f"{sign.strip('+')}{hours}h{minutes}m"))
