"""Infer one type for each column of several files, or of one file that is read in batches."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import NamedTuple

import polars as pl

from betahat.forks import needs_polars_threads
from betahat.io.common_types import cast_to_text, get_kind
from betahat.io.formats.base import DataFile, InferredTypes, RequestedColumns
from betahat.io.type_inference.context import CellError
from betahat.io.type_inference.dates import parse_datetime
from betahat.io.type_inference.rules import UNKNOWN_TYPE, ColumnUse, InferredType, infer_and_convert


class _ColumnSample(NamedTuple):
    """The first non-null value of a column in the first rows of a file, and the type inferred from those rows."""

    file: DataFile
    values: pl.Series
    column_type: InferredType


@needs_polars_threads
def scan_column_types(files: Sequence[DataFile], request: RequestedColumns) -> InferredTypes:
    """Infer types from the distinct cells of all rows. A column with an invalid cell gets none."""
    types = {}
    for name, use in request.items():
        with suppress(CellError):  # reading the file reports the cell with its row number
            types[name] = _scan_column_type(files, name, use)
    return types


def read_with_date_orders[R](
    files: Sequence[DataFile], request: RequestedColumns, read: Callable[[InferredTypes], R]
) -> R:
    """Call `read`. If a date column raises an error, repeat with the order of day and month that all rows imply."""
    types: dict[str, InferredType] = {}
    while True:
        try:
            return read(types)
        except CellError as error:
            name = error.column
            if name in types or request.get(name) not in ("time", "any"):
                raise
            types[name] = scan_column_types(files, {name: request[name]}).get(name, UNKNOWN_TYPE)
            if types[name].kind != "date":
                raise


def infer_stream_types(
    files: Sequence[DataFile], request: RequestedColumns, known_types: InferredTypes
) -> tuple[InferredTypes, set[str]]:
    """Infer types from the first rows, or from all rows where those are inconclusive.

    Return the types, and the names of the columns whose types are final: those known or scanned in full.
    """
    unknown = {name: use for name, use in request.items() if name not in known_types}
    samples = read_with_date_orders(files, unknown, partial(_read_column_samples, files, unknown))
    inconclusive = {name: use for name, use in unknown.items() if use == "key" and _is_inconclusive(samples[name])}
    types = {name: _select_type(column_samples) for name, column_samples in samples.items()}
    return {**types, **known_types, **scan_column_types(files, inconclusive)}, {*known_types, *inconclusive}


def has_lossy_float_keys(file: DataFile, values: pl.Series) -> bool:
    """Whether `values` are floats parsed from text. Elsewhere 250.10 may be written 250.1, which is another key."""
    return values.dtype.is_float() and file.row_count is None and values.count() > 0


def _scan_column_type(files: Sequence[DataFile], name: str, use: ColumnUse) -> InferredType:
    distinct_by_file = [file.read_distinct_cells(name) for file in files]
    text_files = [
        file
        for file, distinct in zip(files, distinct_by_file, strict=True)
        if distinct.dtype == pl.String and len(distinct)
    ]
    if not text_files:
        return UNKNOWN_TYPE
    if use != "time" and any(name in file.schema for file in text_files):
        return InferredType("text")
    if {".", ","} <= {file.context.decimal_mark for file in files} and use != "time":
        return UNKNOWN_TYPE  # each file is parsed with its own decimal mark
    cells = pl.concat(map(cast_to_text, distinct_by_file)).unique(maintain_order=True)
    _, column_type = infer_and_convert(cells, use, text_files[0].context._replace(column=name))
    return column_type


def _read_column_samples(
    files: Sequence[DataFile], request: RequestedColumns, known_types: InferredTypes
) -> dict[str, list[_ColumnSample]]:
    """A column is read until a file decides its type: for a key, one with text, and otherwise one with values."""
    samples: dict[str, list[_ColumnSample]] = {name: [] for name in request}
    pending = dict(request)
    for file in files:
        untyped = {name: use for name, use in pending.items() if get_kind(file.schema.get(name, pl.String())) == "text"}
        if not untyped:
            continue
        frame, types = file.read_head(untyped, known_types)
        for name, use in untyped.items():
            values = frame[name].drop_nulls()[:1]
            samples[name].append(sample := _ColumnSample(file, values, types.get(name, UNKNOWN_TYPE)))
            if len(values) and (use != "key" or sample.column_type.kind == "text"):
                del pending[name]
    return samples


def _select_type(samples: Sequence[_ColumnSample]) -> InferredType:
    types = [sample.column_type for sample in samples if len(sample.values)]
    text_types = (column_type for column_type in types if column_type.kind == "text")
    return next(chain(text_types, types), UNKNOWN_TYPE)


def _is_inconclusive(samples: Sequence[_ColumnSample]) -> bool:
    nonempty = [sample for sample in samples if sample.values.count()]
    if not nonempty:
        return any(sample.file.row_count is None for sample in samples)
    last = nonempty[-1]
    if last.column_type.kind == "text":  # dates stay text while the order of day and month is ambiguous
        return last.file.row_count is None and parse_datetime(str(last.values[0]), "dmy", False) is not None
    has_mixed_kinds = len({sample.column_type.kind for sample in nonempty}) > 1
    return has_mixed_kinds or any(has_lossy_float_keys(sample.file, sample.values) for sample in nonempty)
