"""Several files as one table, loaded into memory or as the provider of a stream."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import polars as pl

from betahat.errors import BetahatError
from betahat.forks import needs_polars_threads
from betahat.io.batches import PartitionReader, choose_batch_size
from betahat.io.columns import ColumnTable, to_column_table
from betahat.io.common_types import cast_to_text, concat_exact, concat_keys, get_kind
from betahat.io.formats.base import DataFile, InferredTypes, RequestedColumns
from betahat.io.source import ColumnRequest
from betahat.io.streams import PartitionProvider
from betahat.io.time_zones import resolve_frame_offsets
from betahat.io.type_inference.across_files import (
    has_lossy_float_keys,
    infer_stream_types,
    read_with_date_orders,
    scan_column_types,
)
from betahat.io.type_inference.context import KeyTypeError
from betahat.io.type_inference.rules import UNKNOWN_TYPE, UPPERCASE_CODE_TYPE, ColumnUse, InferredType
lazy from betahat.io.dask_executor import call_on_worker

TEXT_MEMORY_RATIO = 8
"""The approximate memory that text takes while it is parsed, relative to the numbers that it holds."""
_BATCHES_PER_TASK = 8
"""The size of a Dask worker's partition, for formats that can read a range of rows."""


class FileSet(PartitionProvider):
    """The concatenated rows of `files`. With a Dask `client`, only its workers need access to the files."""

    is_streamed = False

    def __init__(self, files: Sequence[DataFile], client: Any = None) -> None:
        self.files = files
        self.client = client
        self.paths = [path for file in files for path in file.paths]
        self.labels = files[0].labels
        self.read_options = files[0].read_options
        row_counts = [file.row_count for file in files if file.row_count is not None]
        self.row_count = sum(row_counts) if len(row_counts) == len(files) else None
        self.names = list(dict.fromkeys(name for file in files for name in file.names))
        self._reader_cache: dict[tuple[tuple[str, str], ...], _FileBatchReader] = {}
        self._scanned_key_types: dict[str, InferredType] = {}

    @property
    def notes(self) -> Sequence[str]:
        return [note for file in self.files for note in file.notes]

    def load_table(self, request: ColumnRequest) -> ColumnTable:
        return to_column_table(_read_concatenated_files(self.files, request or {self.names[0]: "key"}))

    def read_frame(self, names: Sequence[str] | None = None) -> pl.DataFrame:
        request = dict.fromkeys(names or self.names, "any")
        return resolve_frame_offsets(self._call_with_files(_read_concatenated_files, request))

    def check_has_rows(self) -> None:
        """Raise an error that names the file, if the set is one text file or sheet without data rows."""
        if len(self.files) == 1 and self.row_count is None:
            self.files[0].load_table({})

    def scan_key_types(self, request: ColumnRequest) -> bool:
        key_request = dict.fromkeys(self._get_reader(request).provisional_keys, "key")
        if key_request:
            self._scanned_key_types |= self._call_with_files(scan_column_types, key_request)
            self._reader_cache.clear()
        return bool(key_request)

    def list_partitions(self, request: ColumnRequest, is_distributed: bool) -> Sequence[PartitionReader]:
        reader = self._get_reader(request)
        partitions = []
        for file in self.files:
            row_ranges = _split_rows(file.row_count if is_distributed else None, reader.batch_rows * _BATCHES_PER_TASK)
            for start, stop in row_ranges:
                read_batches = partial(reader.iter_batches, file, start, stop)
                read_preview = partial(reader.read_preview, file)
                partitions.append(PartitionReader(repr(file.file_input.name), read_batches, read_preview))
        return partitions

    def _get_reader(self, request: ColumnRequest) -> _FileBatchReader:
        key = tuple(request.items())
        if key not in self._reader_cache:
            known_types = {
                name: key_type for name, key_type in self._scanned_key_types.items() if request.get(name) == "key"
            }
            batch_rows = choose_batch_size(len(self.names))
            self._reader_cache[key] = self._call_with_files(_build_reader, dict(request), known_types, batch_rows)
        return self._reader_cache[key]

    def _call_with_files[R](self, function: Callable[..., R], *arguments: Any) -> R:
        """Call `function(self.files, *arguments)` in a process that has access to the files."""
        if self.client is None:
            return function(self.files, *arguments)
        return call_on_worker(self.client, function, self.files, *arguments)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"client": None}


def _split_rows(row_count: int | None, partition_rows: int) -> list[tuple[int, int | None]]:
    """Return (start, stop) ranges. An unknown or zero `row_count` gives one unbounded range."""
    if not row_count:
        return [(0, None)]
    return [(start, start + partition_rows) for start in range(0, row_count, partition_rows)]


class _FileBatchReader(NamedTuple):
    """Reads the requested columns from any file of a set, with the same types."""

    request: ColumnRequest
    types: InferredTypes
    unordered_names: list[str]
    """Categorical columns on whose order the files disagree."""
    provisional_keys: list[str]
    """Keys whose type was inferred from the first rows only."""
    batch_rows: int

    def iter_batches(self, file: DataFile, start: int, stop: int | None) -> Iterator[pl.DataFrame]:
        batch_rows = self.batch_rows // TEXT_MEMORY_RATIO if file.row_count is None else self.batch_rows
        for batch in file.iter_batches(self.request, self.types, batch_rows, start, stop):
            for name in self.provisional_keys:
                if has_lossy_float_keys(file, batch[name]):
                    raise KeyTypeError(f"Key {name!r} has decimals after integers. Pass text={[name]}.")
            yield self._cast_text_columns(batch)

    def read_preview(self, file: DataFile) -> list[pl.DataFrame]:
        return [self._cast_text_columns(file.read_head_frame(self.request, self.types))]

    def _cast_text_columns(self, batch: pl.DataFrame) -> pl.DataFrame:
        """Cast the unordered categoricals to text, and each key that is text in any file."""
        text_keys = [
            name
            for name, role in self.request.items()
            if role == "key" and self.types[name].kind == "text" and get_kind(batch[name].dtype) != "text"
        ]
        names = {*self.unordered_names, *text_keys}
        if not names:
            return batch
        return pl.DataFrame([cast_to_text(column) if column.name in names else column for column in batch])


@needs_polars_threads
def _build_reader(
    files: Sequence[DataFile], request: ColumnRequest, known_types: InferredTypes, batch_rows: int
) -> _FileBatchReader:
    types, scanned_names = infer_stream_types(files, request, known_types)
    provisional_keys = [
        name
        for name, role in request.items()
        if role == "key" and name not in scanned_names and types[name].kind not in (None, "text")
    ]
    unordered_names = [name for name in request if _has_conflicting_categories(files, name)]
    return _FileBatchReader(request, types, unordered_names, provisional_keys, batch_rows)


def _has_conflicting_categories(files: Sequence[DataFile], name: str) -> bool:
    dtypes = {file.schema.get(name, pl.Null()) for file in files} - {pl.Null()}
    return len(dtypes) > 1 and any(isinstance(dtype, pl.Enum) for dtype in dtypes)


@needs_polars_threads
def _read_concatenated_files(files: Sequence[DataFile], request: RequestedColumns) -> pl.DataFrame:
    """Read the rows of all files. A column on whose type they disagree is read again with one type for all."""
    results = read_with_date_orders(
        files, request, lambda types: [file.read_typed_columns(request, types) for file in files]
    )
    columns = []
    for name, use in request.items():
        chunks = [frame[name] for frame, _ in results]
        chunk_types = [types.get(name, UNKNOWN_TYPE) for _, types in results]
        common_type = _find_common_type(files, chunks, chunk_types, use)
        if common_type.kind:
            chunks = [_read_column_as(file, name, use, common_type) for file in files]
        _check_compatible_kinds(files, chunks, use)
        columns.append(concat_keys(chunks) if use == "key" else concat_exact(chunks))
    return pl.DataFrame(columns)


def _find_common_type(
    files: Sequence[DataFile], chunks: Sequence[pl.Series], chunk_types: Sequence[InferredType], use: ColumnUse
) -> InferredType:
    """Return the type with which to read a column again, or `UNKNOWN_TYPE` if its chunks, one per file, agree."""
    name = chunks[0].name
    kinds = {get_kind(chunk.dtype) for chunk in chunks if chunk.count()}
    has_float_keys = use == "key" and any(map(has_lossy_float_keys, files, chunks, strict=True))
    if use in ("key", "any") and (len(kinds) > 1 or has_float_keys):
        scanned_type = scan_column_types(files, {name: use}).get(name, UNKNOWN_TYPE)
        return UNKNOWN_TYPE if len(kinds) == 1 and scanned_type.kind == "number" else scanned_type
    if UPPERCASE_CODE_TYPE in chunk_types and len(set(chunk_types)) > 1:  # NA is a label in all files or in none
        return UPPERCASE_CODE_TYPE
    return UNKNOWN_TYPE


def _read_column_as(file: DataFile, name: str, use: ColumnUse, column_type: InferredType) -> pl.Series:
    if column_type.kind == "text":
        use = "key"  # a key is never parsed directly as floats
    frame, _ = file.read_typed_columns({name: use}, {name: column_type})
    return frame[name]


def _check_compatible_kinds(files: Sequence[DataFile], chunks: Sequence[pl.Series], use: ColumnUse) -> None:
    """Raise an error if the chunks of a column, one per file, have kinds that cannot be concatenated for `use`."""
    file_by_kind = {
        "numbers" if chunk.dtype == pl.Boolean else get_kind(chunk.dtype): file.file_input.name
        for chunk, file in zip(chunks, files, strict=True)
        if chunk.count()
    }
    if len(file_by_kind) > 1 and (use in ("value", "time") or "text" not in file_by_kind):
        (first_kind, first_file), (second_kind, second_file), *_ = file_by_kind.items()
        raise BetahatError(
            f"Column {chunks[0].name!r} holds {first_kind} in {first_file!r}, but {second_kind} in {second_file!r}. "
            "Correct the files, or pass missing= for the strings that mark a missing value."
        )
