"""Data that are already in memory: Polars, pandas and Arrow frames, and dicts of columns. Never imports pandas."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set, Sized
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import lru_cache
from itertools import pairwise
from math import isnan
from typing import Any, NamedTuple, cast

import numpy as np
import polars as pl

from betahat.errors import BetahatError, format_count
from betahat.forks import needs_polars_threads
from betahat.io.columns import ColumnTable, build_integer_series, to_column, to_columns
from betahat.io.read_options import ReadOptions
from betahat.io.source import ColumnRequest, ColumnRole, Labels
lazy from betahat.io.arrow_columns import convert_arrow_column, is_wide_decimal, split_arrow_stream
lazy from betahat.io.common_types import MAX_EXACT_FLOAT
lazy from betahat.io.time_zones import attach_time_zone, has_offsets, localize_times, unpack_times
lazy from betahat.io.type_inference.context import ParseContext
lazy from betahat.io.type_inference.dates import parse_dates
lazy from betahat.io.type_inference.stored_text import contains_numeric_text, convert_stored_column

_NUMERIC_TYPE_CODES = {*"df", *np.typecodes["AllInteger"]}
_NUMERIC_POLARS_TYPES = {
    *(pl.Float32, pl.Float64),
    *(pl.Int8, pl.Int16, pl.Int32, pl.Int64),
    *(pl.UInt8, pl.UInt16, pl.UInt32, pl.UInt64),
}
"""The types that NumPy represents without conversion."""


class InMemorySource(NamedTuple):
    """A `Source` over a frame or a dict of columns."""

    data: Any
    """A Polars frame, a pandas frame or a dict, which no other code modifies."""
    names: Sequence[str]
    labels: Labels = Labels()
    read_options: ReadOptions | None = None
    paths: Sequence[str] = ()
    is_streamed: bool = False
    notes: Sequence[str] = ()

    @property
    def index_names(self) -> Sequence[str]:
        """The uniquely named levels of a pandas index. A formula may name them, but a dot omits them."""
        if not _is_pandas(type(self.data)):
            return ()
        level_names = [name for name in self.data.index.names if isinstance(name, str)]
        return [name for name in level_names if level_names.count(name) == 1]

    def load_table(self, request: ColumnRequest) -> ColumnTable:
        """Text is parsed if it holds the dates of a time column, or numbers that would otherwise become a factor."""
        if not request:
            return ColumnTable({}, len(self.get_column(self.names[0])) if self.names else 0)
        values_by_name = {name: self.get_column(name) for name in request}
        columns = to_columns(values_by_name)
        name_by_length = {}
        has_missing_markers = self._has_missing_markers
        for name, role in request.items():
            values = values_by_name[name]
            column = columns[name]
            may_parse = column.kind == "text" and role != "key"
            should_parse = may_parse and (role == "time" or contains_numeric_text(column.labels, len(values)))
            if has_missing_markers or should_parse:
                series = _apply_read_options(pl.Series(name, values), role, self.read_options or {})
                columns[name] = to_column(name, series)
            name_by_length[len(values)] = name
        return ColumnTable(columns, _get_common_length(name_by_length))

    def get_numeric_arrays(self, names: Sequence[str], row_limit: int) -> list[Any] | None:
        """Return the columns `names` as NumPy vectors, for the small-data fast path.

        Returns:
            None unless every column is a float or integer vector without nulls that needs no conversion, and all have
            the same length, which is below `row_limit`.
        """
        if self.read_options or set(map(self.names.count, names)) != {1}:
            return None
        if isinstance(self.data, dict):
            arrays = [self.data[name] for name in names]
        elif len(self.data) >= row_limit:
            return None
        elif isinstance(self.data, pl.DataFrame):
            arrays = [_get_numeric_array(self.data.get_column(name)) for name in names]
        else:
            arrays = [_get_pandas_column(self.data, self.names.index(name)) for name in names]
        return arrays if _are_numeric_vectors(arrays) and len(arrays[0]) < row_limit else None

    def read_frame(self, names: Sequence[str] | None = None) -> pl.DataFrame:
        if isinstance(self.data, pl.DataFrame) and not (self._has_missing_markers or names):
            return self.data
        columns = []
        for name in names or self.names:
            column = pl.Series(name, self.get_column(name), nan_to_null=True)
            columns.append(attach_time_zone(*unpack_times(column)) if has_offsets(column.dtype) else column)
        _get_common_length({len(column): column.name for column in columns})
        if self._has_missing_markers:
            columns = [_apply_read_options(column, "key", self.read_options or {}) for column in columns]
        return pl.DataFrame(columns)

    def get_column(self, name: str) -> Any:
        """Return a column, or a level of a pandas index, as a Polars series or a numeric NumPy array."""
        if isinstance(self.data, pl.DataFrame):
            return self.data.get_column(name)
        if isinstance(self.data, dict):
            return as_column(name, self.data[name])
        match_count = self.names.count(name)
        if match_count > 1:
            raise BetahatError(f"The data have {match_count} columns named {name!r}. Rename all but one.")
        if match_count == 0:
            return as_column(name, self.data.index.get_level_values(name))
        return as_column(name, _get_pandas_column(self.data, self.names.index(name)))

    @property
    def _has_missing_markers(self) -> bool:
        return self.read_options is not None and "missing" in self.read_options


def _get_numeric_array(series: pl.Series) -> Any:
    """Return `series` as a NumPy array, or None if it has nulls or a type that needs conversion."""
    if type(series.dtype) not in _NUMERIC_POLARS_TYPES or series.null_count():
        return None
    return series.to_numpy()


def _get_pandas_column(frame: Any, index: int) -> Any:
    """Return the column at `index` as a NumPy array, or as an extension array if it has a temporal or pandas dtype."""
    series = frame[index]
    dtype = series.dtype
    return series.values if isinstance(dtype, np.dtype) and dtype.kind not in "Mm" else series.array


def _are_numeric_vectors(arrays: Sequence[Any]) -> bool:
    """Whether all `arrays` are one-dimensional, of equal length, and of a float or integer dtype."""
    for array in arrays:
        if type(array) is not np.ndarray or array.ndim != 1 or len(array) != len(arrays[0]):
            return False
        if array.dtype.char not in _NUMERIC_TYPE_CODES:
            return False
    return True


def _get_common_length(name_by_length: Mapping[int, str]) -> int:
    """Return the only key of `name_by_length`, or raise an error that names a column of each length."""
    if len(name_by_length) > 1:
        sizes = ", ".join(f"{name!r} has {format_count(length, 'row')}" for length, name in name_by_length.items())
        raise BetahatError(f"The columns differ in length: {sizes}. Give each the same rows.")
    return next(iter(name_by_length), 0)


@needs_polars_threads
def _apply_read_options(series: pl.Series, role: ColumnRole, read_options: ReadOptions) -> pl.Series:
    """Replace missing-value markers with nulls, and parse text as `role` requires."""
    converted, _ = convert_stored_column(series.alias(""), role, ParseContext(read_options, column=series.name))
    return converted.alias(series.name)


def wrap_native_frame(data: Any) -> InMemorySource | None:
    """Wrap a Polars or pandas frame, or return None for other data.

    The source holds a shallow copy. Both libraries copy on write, so later edits to `data` do not reach the fit.
    """
    if isinstance(data, pl.DataFrame):
        return InMemorySource(data.clone(), data.columns)
    if _is_pandas(type(data)) and data.ndim == 2:
        return wrap_pandas_frame(data)
    return None


def wrap_pandas_frame(frame: Any) -> InMemorySource:
    """Wrap a shallow copy whose columns are labelled by position, which pandas looks up faster than names or iloc."""
    names = list(map(str, frame.columns.tolist()))
    positional_frame = frame.copy(deep=False)
    positional_frame.columns = range(len(names))
    return InMemorySource(positional_frame, names)


def wrap_in_memory_data(data: Any) -> InMemorySource | None:
    """Wrap a frame, a mapping of columns or an Arrow stream, or return None for other data."""
    if (source := wrap_native_frame(data)) is not None:
        return source
    if isinstance(data, Mapping):
        check_aligned(data)
        columns = _broadcast_scalars({str(name): _copy_shallow(values) for name, values in data.items()})
        return InMemorySource(columns, list(columns))
    if hasattr(data, "__arrow_c_stream__") and not isinstance(data, pl.Series) and not _is_pandas(type(data)):
        if hasattr(data, "column_names"):  # a PyArrow table
            names = data.column_names
            arrays = data.columns
        else:
            names, arrays = split_arrow_stream(data)
        if duplicate_names := [name for name, count in Counter(names).items() if count > 1]:
            raise BetahatError(f"The data have several columns named {duplicate_names[0]!r}. Rename all but one.")
        return wrap_in_memory_data(dict(zip(names, arrays, strict=True)))
    return None


def check_aligned(columns: Mapping[str, Any]) -> None:
    """Reject pandas objects with different indexes: pandas matches rows by label, and betahat by position."""
    indexes = [(name, values.index) for name, values in columns.items() if _has_pandas_index(values)]
    for (first_name, first_index), (second_name, second_index) in pairwise(indexes):
        if len(first_index) == len(second_index) and not first_index.equals(second_index):
            raise BetahatError(
                f"{first_name!r} and {second_name!r} have different indexes, so their rows may not match. "
                "Join them in one frame to match them by index, or pass each .to_numpy() to match them by position."
            )


def _copy_shallow(values: Any) -> Any:
    """Detach a list or a series from later edits, and consume an iterator. Arrays are returned unchanged."""
    if isinstance(values, list | pl.Series):
        return values[:]
    if isinstance(values, Iterator):
        return list(values)
    return values.copy(deep=False) if _has_pandas_index(values) else values


def _broadcast_scalars(columns: dict[str, Any]) -> dict[str, Any]:
    """Repeat each scalar for every row, as in {"educ": [12, 16], "region": "south"}."""
    scalars = {name: np.asarray(values)[()] for name, values in columns.items() if _is_scalar(values)}
    lengths = (len(values) for name, values in columns.items() if name not in scalars and isinstance(values, Sized))
    row_count = next(lengths, 1)
    return columns | {name: [value] * row_count for name, value in scalars.items()}


def _is_scalar(value: Any) -> bool:
    if hasattr(value, "__arrow_c_stream__"):
        return False
    return isinstance(value, str) or not isinstance(value, Sized) or getattr(value, "ndim", 1) == 0


def _has_pandas_base(class_: type) -> bool:
    return any(base.__module__ == "pandas" or base.__module__.startswith("pandas.") for base in class_.__mro__)


_is_pandas: Callable[[type], bool] = lru_cache(64)(_has_pandas_base)


def _has_pandas_index(values: Any) -> bool:
    return hasattr(values, "iloc") and _is_pandas(type(values))


def as_column(name: str, values: Any) -> Any:
    """Convert any one-dimensional container to a Polars series or a numeric NumPy array."""
    if isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "fiub":
        if isinstance(values, np.ma.MaskedArray):
            return pl.Series(values.data).scatter(np.flatnonzero(np.ma.getmaskarray(values)), None)
        return values
    if isinstance(values, pl.Series):
        return values
    if len(shape := getattr(values, "shape", ())) > 1:
        if shape[1:] != (1,):
            raise BetahatError(f"{name!r} must be one column of values, but has the shape {shape}.")
        source = wrap_in_memory_data(values)
        return source.get_column(source.names[0]) if source else as_column(name, np.ravel(values))
    if _is_pandas(type(values)):
        return _convert_pandas_array(name, getattr(values, "array", values))
    if hasattr(values, "__arrow_c_stream__") or hasattr(values, "__arrow_c_array__"):
        return _convert_arrow_array(name, values)
    if isinstance(values, np.ndarray) and values.dtype.kind in "Mm":
        is_supported = values.dtype in ("M8[D]", "M8[ms]", "M8[ns]", "m8[ms]", "m8[ns]")
        return pl.Series(values if is_supported else values.astype(f"{values.dtype.kind}8[us]"))
    return _convert_objects(name, values)


def _convert_pandas_array(name: str, array: Any) -> Any:
    if array.dtype.name == "category":
        codes = pl.Series(array.codes).scatter(np.flatnonzero(array.codes < 0), None)
        return _build_enum_series(array.categories.tolist(), codes, is_ordered=True)
    if hasattr(array, "to_timestamp"):
        array = array.to_timestamp()
    if getattr(array.dtype, "storage", "") == "pyarrow":
        return _convert_arrow_array(name, array.__arrow_array__())
    if array.dtype.kind == "M" and hasattr(array, "tz_localize"):
        local_times = as_column(name, array.tz_localize(None).to_numpy())
        if array.tz is None:
            return local_times
        utc_times = as_column(name, array.tz_convert(None).to_numpy())
        return localize_times(utc_times, local_times, str(array.tz))
    if array.dtype.kind in "fiub":
        is_missing = np.asarray(array.isna())
        if not is_missing.any():
            return as_column(name, np.asarray(array))
        values = array.to_numpy(getattr(array.dtype, "numpy_dtype", None), na_value=0)
        return as_column(name, np.ma.MaskedArray(values, is_missing))
    return _convert_objects(name, array.to_numpy(object, na_value=None))


def _convert_arrow_array(name: str, values: Any) -> pl.Series:
    """Polars lacks some Arrow types, and would drop a dictionary's order or convert its labels to numbers."""
    dtype: Any = getattr(values, "type", None)
    if is_wide_decimal(values) or str(dtype).startswith("run_end_encoded"):
        return _convert_objects(name, values.to_pylist())
    is_dictionary = hasattr(dtype, "ordered")
    if not is_dictionary or (not dtype.ordered and "string" in str(dtype.value_type)):
        return convert_arrow_column(values)
    array = values.combine_chunks() if hasattr(values, "chunks") else values
    return _build_enum_series(array.dictionary.to_pylist(), pl.Series(array.indices), is_ordered=dtype.ordered)


def _build_enum_series(categories: Sequence[Any], codes: pl.Series, *, is_ordered: bool) -> pl.Series:
    """Decode `codes`. The levels follow the order of `categories` if `is_ordered`, and are sorted by value if not."""
    labels = [None if category is None else _format_category(category) for category in categories]
    if is_ordered:
        levels = [label for label in labels if label is not None]
    else:
        levels = list(map(_format_category, sorted(category for category in categories if category is not None)))
    return pl.Series(labels, dtype=pl.String).cast(pl.Enum(list(dict.fromkeys(levels)))).gather(codes)


def _format_category(category: Any) -> str:
    """Integer-valued floats lose their ".0", so that a level's name does not depend on its storage type."""
    return str(category).removesuffix(".0") if isinstance(category, float) else str(category)


def _convert_objects(name: str, values: Any) -> pl.Series:
    """Convert an iterable of Python objects."""
    if isinstance(values, Mapping | Set):
        raise BetahatError(f"Column {name!r} is a {type(values).__name__}, which has no rows. Pass a list of values.")
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise BetahatError(f"{name!r} must be a column of values, not {values!r}.")
    objects = values.tolist() if isinstance(values, np.ndarray) else values
    if isinstance(objects, list) and objects and all(isinstance(item, np.datetime64) for item in objects):
        return cast(pl.Series, as_column(name, np.array(objects)))
    items = _unify_item_types(list(map(_to_python_scalar, objects)))
    types = set(map(type, items)) - {type(None)}
    if int in types and types <= {int, float} and (integers := _convert_long_integers(items)) is not None:
        return integers.alias(name)
    if types and all(issubclass(item_type, datetime) for item_type in types):
        return _convert_datetimes(items).alias(name)
    return pl.Series(name, items, strict=False)


def _to_python_scalar(item: Any) -> Any:
    """Convert NaN and pandas' NA and NaT to None, and a NumPy scalar to its Python equivalent."""
    is_missing = isnan(item) if isinstance(item, float) else type(item).__name__ in ("NAType", "NaTType")
    if is_missing:
        return None
    return item.item() if isinstance(item, np.generic) else item


def _unify_item_types(items: list[Any]) -> list[Any]:
    """Convert decimals to int or float, and a mix of numbers and dates to text.

    Polars would convert a date among numbers to a count of days. As text, it is reported as an invalid value.
    """
    types = set(map(type, items))
    if Decimal in types:
        items = [_convert_decimal(item) if type(item) is Decimal else item for item in items]
        types = set(map(type, items))
    if types & {int, float} and any(issubclass(item_type, date | time | timedelta) for item_type in types):
        return [None if item is None else str(item) for item in items]
    return items


def _convert_decimal(number: Decimal) -> int | float:
    return int(number) if number.is_finite() and number == int(number) else float(number)


def _convert_long_integers(items: list[Any]) -> pl.Series | None:
    """Return exact integers if all items are integer-valued and float64 would round some, else None.

    A mix with floats that exceeds 128 bits is returned as floats.
    """
    numbers = [item for item in items if item is not None]
    max_magnitude = max(map(abs, numbers))
    if max_magnitude >= 2**127 and any(isinstance(number, float) for number in numbers):
        # Such floats are integer-valued but no identifiers, and Polars would make such integers null.
        return pl.Series([None if item is None else float(Decimal(item)) for item in items])
    if max_magnitude <= MAX_EXACT_FLOAT or not all(number.is_integer() for number in numbers):
        return None
    series = build_integer_series([None if item is None else int(item) for item in items])
    return series.cast(pl.Int64) if max_magnitude < 2**63 else series


def _convert_datetimes(items: list[Any]) -> pl.Series:
    """Polars would convert fixed UTC offsets to UTC, and it does not accept several time zones."""
    time_zones = {item.tzinfo for item in items if item is not None}
    if len(time_zones) == 1 and all(zone is None or hasattr(zone, "key") for zone in time_zones):
        return pl.Series(items, strict=False)
    texts = pl.Series([None if item is None else item.isoformat() for item in items])
    return parse_dates(texts, "ymd", False)
