"""Hive partitioning: directories named key=value become columns of the files below them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import PurePath
from urllib.parse import unquote

import polars as pl

from betahat.errors import BetahatError
from betahat.io.formats.base import DataFile, RequestedColumns
from betahat.io.type_inference.context import CellError, ParseContext
from betahat.io.type_inference.rules import ColumnUse, InferredType, infer_and_convert
from betahat.io.type_inference.stored_text import convert_stored_column

_NULL_VALUES = ("__HIVE_DEFAULT_PARTITION__", "")
PartitionKeys = Mapping[str, str | None]


def parse_partition_keys(relative_path: str) -> dict[str, str | None]:
    """Return the percent-decoded value of each key=value directory in `relative_path`."""
    keys: dict[str, str | None] = {}
    for directory in PurePath(relative_path).parent.parts:
        name, separator, text = map(unquote, directory.partition("="))
        value = None if text in _NULL_VALUES else text
        if name and separator and keys.setdefault(name, value) != value:
            raise BetahatError(f"{relative_path!r} has two values for the partition key {name!r}. Rename a directory.")
    return keys


def add_partition_columns(files: Sequence[DataFile], keys: Sequence[PartitionKeys], root: str) -> list[DataFile]:
    """Append to each file the columns of its entry in `keys`. A stored column takes precedence over a key."""
    columns = {}
    for name in {name for file_keys in keys for name in file_keys}:
        distinct_values = list(dict.fromkeys(file_keys[name] for file_keys in keys if name in file_keys))
        columns[name] = _PartitionColumn(distinct_values, ParseContext(files[0].read_options, root, column=name))
    partitioned = []
    for file, file_keys in zip(files, keys, strict=True):
        added_keys = {name: (columns[name], value) for name, value in file_keys.items() if name not in file.names}
        partitioned.append(HivePartitionFile(file, added_keys) if added_keys else file)
    return partitioned


class _PartitionColumn:
    """The distinct values of one key in all directories, so that they are converted to one type."""

    def __init__(self, values: Sequence[str | None], context: ParseContext) -> None:
        self._indices = {value: index for index, value in enumerate(values)}
        self._context = context
        self._converted: dict[ColumnUse, pl.Series] = {}

    def repeat_value(self, value: str | None, use: ColumnUse, row_count: int) -> pl.Series:
        if use not in self._converted:
            self._converted[use] = self._convert_values(use)
        return self._converted[use].new_from_index(self._indices[value], row_count)

    def _convert_values(self, use: ColumnUse) -> pl.Series:
        """Numbers, booleans or dates if that keeps all values distinct; otherwise, the rules for stored text apply."""
        context = self._context
        texts = pl.Series([None if text in context.markers else text for text in self._indices], dtype=pl.String)
        if context.column in (context.read_options.get("text") or ()):
            return texts
        with suppress(CellError):
            values, _ = infer_and_convert(texts, use, context)
            if values.dtype != pl.String and values.drop_nulls().n_unique() == texts.count():
                return values
        values, _ = convert_stored_column(texts, use, context)
        return values


class HivePartitionFile(DataFile):
    """A file of any format, followed by the constant columns that its directories name.

    `notes` are about the directory, and precede those of the file.
    """

    def __init__(
        self, file: DataFile, keys: Mapping[str, tuple[_PartitionColumn, str | None]], notes: Sequence[str] = ()
    ) -> None:
        super().__init__(file.file_input, file.read_options, file.file_format)
        self._file = file
        self._keys = keys
        self._notes = notes
        self.names = [*file.names, *keys]
        self.context = file.context
        self.row_count = file.row_count
        self.supports_batches = file.supports_batches
        self.labels = file.labels
        self.paths = file.paths
        self.duplicate_names = file.duplicate_names
        self.schema = file.schema

    @property
    def notes(self) -> Sequence[str]:  # type: ignore[override]
        return [*self._notes, *self._file.notes]

    def estimate_row_count(self) -> int:
        return self._file.estimate_row_count()

    def read_raw_columns(self, request: RequestedColumns) -> pl.DataFrame:
        return self._append_keys(self._file.read_raw_columns(self._select_stored_columns(request)), request)

    def iter_raw_batches(
        self, request: RequestedColumns, batch_rows: int, start: int, stop: int | None
    ) -> Iterator[pl.DataFrame]:
        for batch in self._file.iter_raw_batches(self._select_stored_columns(request), batch_rows, start, stop):
            yield self._append_keys(batch, request)

    def convert_column(
        self, column: pl.Series, use: ColumnUse, context: ParseContext, known_type: InferredType
    ) -> tuple[pl.Series, InferredType]:
        if context.column in self._keys:
            return column, InferredType("text") if column.dtype == pl.String else known_type
        return self._file.convert_column(column, use, context, known_type)

    def _select_stored_columns(self, request: RequestedColumns) -> RequestedColumns:
        """Select the requested columns that the file stores, or else its first column, for the row count."""
        return {name: use for name, use in request.items() if name not in self._keys} or {self.names[0]: "key"}

    def _append_keys(self, stored: pl.DataFrame, request: RequestedColumns) -> pl.DataFrame:
        columns = stored.to_dict()
        for name, (column, value) in self._keys.items():
            if name in request:
                columns[name] = column.repeat_value(value, request[name], stored.height)
        requested = {name: columns.pop(name) for name in request}
        auxiliary = {name: values for name, values in columns.items() if name not in self.names}
        return pl.DataFrame(requested | auxiliary)
