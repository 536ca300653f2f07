"""A column of data, in one representation for every library and file format."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import polars as pl
lazy import nanoarrow

from betahat.errors import BetahatError
from betahat.kernels.arrays import Bools
from betahat.kernels.parallel import map_in_parallel
lazy from betahat.io.common_types import cast_to_integers, exceeds_float_precision
lazy from betahat.io.text_codes import factorize_text
lazy from betahat.io.time_zones import attach_time_zone, is_zoned, unpack_times

ColumnKind = Literal["number", "boolean", "text", "date"]
_MIN_PARALLEL_ROWS = 1 << 16


@dataclass(frozen=True)
class NullableBuffer:
    """A view of Arrow's value buffer and validity bitmap. `Series.to_numpy` would copy, and round large integers."""

    values: Any
    validity_bitmap: Any
    bit_offset: int

    @staticmethod
    def from_series(series: pl.Series) -> NullableBuffer:
        (array,) = nanoarrow.c_array_stream(series.rechunk())
        view = array.view()
        validity_bitmap = np.frombuffer(view.buffer(0), np.uint8)
        values = np.asarray(view.buffer(1))[array.offset : array.offset + array.length]
        return NullableBuffer(values, validity_bitmap, array.offset)

    def __len__(self) -> int:
        return len(self.values)

    def slice_rows(self, start: int, stop: int) -> tuple[Any, Bools]:
        """Return the values and the validity mask of the rows from `start` to `stop`."""
        values = self.values[start:stop]
        first_byte, skipped_bits = divmod(self.bit_offset + start, 8)
        bits = np.unpackbits(self.validity_bitmap[first_byte:], count=skipped_bits + len(values), bitorder="little")
        return values, bits[skipped_bits:].view(np.bool_)


class Column(NamedTuple):
    """Values in their stored type, without a copy. A row is missing if it is NaN or NaT, or false in `present`."""

    values: Any
    """A NumPy array; for text, codes into `labels`. A column with nulls or several chunks holds a `NullableBuffer` or
    a Polars series, which `slice_rows` converts to an array."""
    kind: ColumnKind = "number"
    present: Bools | None = None
    """The validity mask, or None if no row is null."""
    labels: Any = None
    """For text, a Polars series of the distinct strings."""
    ordered: bool = False
    """Whether `labels` are in an order that the user declared."""
    exact: Any = None
    """A NumPy array that identifies each value where `values` cannot. For integers wider than 64 bits it holds Python
    ints, and `values` their float64. For zoned timestamps it holds UTC times, and `values` the local times."""
    time_zone: str | None = None
    """The zone of `exact` timestamps, or None if each row has its own UTC offset."""
    spellings: Column | None = None
    """The text that numbers were parsed from, by which they are grouped, if it distinguishes more keys."""

    @property
    def key_values(self) -> Any:
        """The array by which rows are grouped, sorted and tested for equality."""
        return self.values if self.exact is None else self.exact

    def slice_rows(self, start: int, stop: int) -> Column:
        """Return the rows from `start` to `stop`, with `values` as a NumPy array."""
        present: Bools | None
        if isinstance(self.values, np.ndarray):
            return self if stop - start == len(self.values) else self.take_rows(slice(start, stop))
        if isinstance(self.values, NullableBuffer):
            values, present = self.values.slice_rows(start, stop)
        else:
            values, present = _get_values_and_validity(self.values.slice(start, stop - start))
        return Column(values, self.kind, present)

    def take_rows(self, rows: Any) -> Column:
        """Select rows by a NumPy index. Requires that `values` is a NumPy array."""
        present = None if self.present is None else self.present[rows]
        exact = None if self.exact is None else self.exact[rows]
        spellings = None if self.spellings is None else self.spellings.take_rows(rows)
        return Column(
            self.values[rows], self.kind, present, self.labels, self.ordered, exact, self.time_zone, spellings
        )

    def compute_valid_mask(self) -> Bools | None:
        """Return the mask of rows that are not missing, or None if no row is missing."""
        if self.values.dtype.kind not in "fM":
            return self.present
        is_nan: Bools = np.isnan(self.values)  # also true for NaT
        if not is_nan.any():
            return self.present
        return ~is_nan if self.present is None else ~is_nan & self.present

    def to_series(self, name: str = "") -> pl.Series:
        """Convert to Polars, with nulls for missing rows. Requires that `values` is a NumPy array."""
        if self.kind == "text":
            labels = self.labels if len(self.labels) else pl.Series([""])
            series: pl.Series = labels[pl.Series(self.values.astype(np.uint32))]  # gather would run a query
            if self.ordered:
                series = series.cast(pl.Enum(self.labels))
        elif self.exact is None:
            series = pl.Series(self.values != 0 if self.kind == "boolean" else self.values)
        elif self.kind == "date":
            series = attach_time_zone(pl.Series(self.exact), pl.Series(self.values), self.time_zone)
        else:
            series = build_integer_series(self.exact.tolist())
        if (is_valid := self.compute_valid_mask()) is not None:
            series = series.scatter(np.flatnonzero(~is_valid), None)
        return series.alias(name)


class ColumnTable(NamedTuple):
    """The columns that a model uses, for one partition of the rows."""

    columns: Mapping[str, Column]
    row_count: int


def to_column_table(frame: pl.DataFrame) -> ColumnTable:
    """Convert every column of `frame` by its dtype, without type inference."""
    return ColumnTable(to_columns(frame.to_dict()), frame.height)


def to_columns(data_by_name: Mapping[str, Any]) -> dict[str, Column]:
    """Apply `to_column` to each value. Long text columns, which are slow to factorize, are converted in parallel."""
    text_names = [
        name
        for name, data in data_by_name.items()
        if len(data) >= _MIN_PARALLEL_ROWS and isinstance(data.dtype, pl.String)
    ]
    text_columns = map_in_parallel(_to_text_column, [data_by_name[name] for name in text_names])
    converted = dict(zip(text_names, text_columns, strict=True))
    return {name: converted.get(name) or to_column(name, data) for name, data in data_by_name.items()}


def to_column(name: str, data: Any) -> Column:
    """Convert a Polars series or a numeric NumPy array. Safe after a fork, except for time zones."""
    if isinstance(data, np.ndarray):
        return Column(data, "boolean" if data.dtype.kind == "b" else "number")
    dtype = data.dtype
    if dtype.is_numeric():
        return _to_numeric_column(data)
    if isinstance(dtype, pl.String | pl.Categorical | pl.Enum):
        return _to_text_column(data)
    if isinstance(dtype, pl.Boolean):
        return Column(data.cast(pl.UInt8), "boolean")
    if isinstance(dtype, pl.Null):
        return Column(np.full(len(data), np.nan))
    if is_zoned(dtype):
        utc_times, local_times = unpack_times(data)
        time_zone = getattr(dtype, "time_zone", None)
        return Column(local_times.to_numpy(), "date", exact=utc_times.to_numpy(), time_zone=time_zone)
    if isinstance(dtype, pl.Date | pl.Datetime):
        return Column(data.to_numpy(), "date")
    raise BetahatError(f"Column {name!r} holds {dtype} values. Convert it to numbers, text, booleans or dates.")


def build_integer_series(integers: Sequence[int | None]) -> pl.Series:
    """Return an Int128 series, or else a UInt128 one, or text if neither holds every value."""
    for dtype in (pl.Int128, pl.UInt128):
        series = pl.Series(integers, dtype=dtype, strict=False)
        if series.null_count() == integers.count(None):
            return series
    return pl.Series([None if integer is None else str(integer) for integer in integers])


def _to_numeric_column(series: pl.Series) -> Column:
    if isinstance(series.dtype, pl.Decimal | pl.Float16 | pl.Int128 | pl.UInt128):
        series = _cast_to_integers_or_float64(series)
        if isinstance(series.dtype, pl.Int128 | pl.UInt128):
            exact = np.array([integer or 0 for integer in series.to_list()], object)
            return Column(series.cast(pl.Float64).to_numpy(), exact=exact)
    if series.n_chunks() > 1:
        return Column(series)
    if series.null_count():
        return Column(NullableBuffer.from_series(series))
    return Column(series.to_numpy())


def _cast_to_integers_or_float64(series: pl.Series) -> pl.Series:
    """Integers may be identifiers, so they stay exact. Other Decimal and Float16 values become Float64."""
    has_integer_type = series.dtype.is_integer() or getattr(series.dtype, "scale", None) == 0
    integers = cast_to_integers(series) if has_integer_type or exceeds_float_precision(series) else None
    return series.cast(pl.Float64) if integers is None else integers


def _to_text_column(series: pl.Series) -> Column:
    dtype = series.dtype
    if isinstance(dtype, pl.Enum):
        code_series = series.to_physical()
        labels = dtype.categories
    else:
        code_series, labels = factorize_text(series)
    codes, present = _get_values_and_validity(code_series)
    # The code stored under a null is arbitrary, so it is set to 0.
    codes = codes.astype(np.int32) if present is None else np.multiply(codes, present, dtype=np.int32, casting="unsafe")
    return Column(codes, "text", present, labels, ordered=isinstance(dtype, pl.Enum))


def _get_values_and_validity(series: pl.Series) -> tuple[Any, Bools | None]:
    if series.null_count():
        return NullableBuffer.from_series(series).slice_rows(0, len(series))
    return series.to_numpy(), None
