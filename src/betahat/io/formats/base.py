"""The base class of the file readers, which validates column requests and converts column types."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import ClassVar

import polars as pl

from betahat.errors import BetahatError, suggest_choice
from betahat.forks import needs_polars_threads
from betahat.io.columns import ColumnTable, to_column_table
from betahat.io.common_types import cast_to_text, concat_exact, get_kind
from betahat.io.formats.file_input import FileInput
from betahat.io.read_options import ReadOptions
from betahat.io.source import ColumnRequest, Labels
from betahat.io.time_zones import resolve_frame_offsets
from betahat.io.type_inference.context import ParseContext
from betahat.io.type_inference.rules import UNKNOWN_TYPE, ColumnUse, InferredType
from betahat.io.type_inference.stored_text import convert_stored_column

RequestedColumns = Mapping[str, ColumnUse]
InferredTypes = Mapping[str, InferredType]
HEAD_ROWS = 20_000
SCAN_ROWS = 1 << 18
_NUMBER_TYPE = InferredType("number")
BLANK_ROW_COLUMN = "\0blank"
"""The name of a mask of blank rows. They are dropped after type conversion, so that errors report line numbers."""


class DataFile(ABC):
    """An open file whose header has been read. Subclasses supply the column names and the unconverted columns."""

    options: ClassVar[Sequence[str]] = ()
    """The read options that are specific to this format."""
    is_streamed = False
    supports_batches = False
    """Whether `iter_batches` holds only one batch in memory."""
    row_count: int | None = None
    schema: Mapping[str, pl.DataType] = {}
    """The column types, if the header declares them."""
    labels = Labels()
    paths: Sequence[str] = ()
    notes: Sequence[str] = ()
    names: Sequence[str]
    duplicate_names: Sequence[str] = ()
    """Names that occur more than once in the header. All occurrences but the first get a suffix."""

    def __init__(self, file_input: FileInput, read_options: ReadOptions, file_format: str) -> None:
        self.file_input = file_input
        self.read_options = read_options
        self.file_format = file_format
        self.context = ParseContext(read_options, file_input.name)

    @abstractmethod
    def read_raw_columns(self, request: RequestedColumns) -> pl.DataFrame:
        """Read the requested columns without type conversion."""

    def iter_raw_batches(
        self, request: RequestedColumns, batch_rows: int, start: int, stop: int | None
    ) -> Iterator[pl.DataFrame]:
        """Yield rows `start` to `stop` of `read_raw_columns`, about `batch_rows` at a time."""
        yield self.read_raw_columns(request)[start:stop]

    def estimate_row_count(self) -> int:
        """Estimate the row count from the header or the first rows. Return 0 if it is unknown."""
        return self.row_count or 0

    def convert_column(
        self, column: pl.Series, use: ColumnUse, context: ParseContext, known_type: InferredType
    ) -> tuple[pl.Series, InferredType]:
        return convert_stored_column(column, use, context, known_type)

    @needs_polars_threads
    def read_typed_columns(self, request: RequestedColumns, types: InferredTypes) -> tuple[pl.DataFrame, InferredTypes]:
        """Read and convert the requested columns, and return them with their types. `types` are already known."""
        self._validate_request(request)
        with self.file_input.guard_read(self.file_format):
            return self._convert_frame(self.read_raw_columns(request), request, types)

    def load_table(self, request: ColumnRequest) -> ColumnTable:
        frame, _ = self.read_typed_columns(request or {self.names[0]: "key"}, {})
        return to_column_table(frame)

    def read_frame(self, names: Sequence[str] | None = None) -> pl.DataFrame:
        frame, _ = self.read_typed_columns(dict.fromkeys(names or self.names, "any"), {})
        return resolve_frame_offsets(frame)

    def read_head_frame(self, request: RequestedColumns, types: InferredTypes) -> pl.DataFrame:
        frame, _ = self.read_head(request, types)
        return frame

    def iter_batches(
        self, request: RequestedColumns, types: InferredTypes, batch_rows: int, start: int = 0, stop: int | None = None
    ) -> Iterator[pl.DataFrame]:
        """Yield converted batches, the same on every call. `start` and `stop` require a known `row_count`."""
        return (frame for frame, _ in self._iter_typed_batches(request, types, batch_rows, start, stop))

    @needs_polars_threads
    def read_distinct_cells(self, name: str) -> pl.Series:
        """Return the distinct non-null cells of a column before any parsing, reading one batch at a time."""
        self._validate_request({name: "key"})
        distinct = pl.Series(name)
        with self.file_input.guard_read(self.file_format):
            for batch in self.iter_raw_batches({name: "key"}, SCAN_ROWS, 0, None):
                distinct = concat_exact([distinct, batch[name].drop_nulls()]).unique(maintain_order=True)
        return cast_to_text(distinct) if get_kind(distinct.dtype) == "text" else distinct

    @needs_polars_threads
    def read_head(self, request: RequestedColumns, types: InferredTypes) -> tuple[pl.DataFrame, InferredTypes]:
        """Return the first batch and its column types."""
        stop = self.row_count and HEAD_ROWS
        with closing(self._iter_typed_batches(request, types, HEAD_ROWS, 0, stop)) as batches:
            return next(batches)

    @needs_polars_threads
    def _iter_typed_batches(
        self, request: RequestedColumns, types: InferredTypes, batch_rows: int, start: int, stop: int | None
    ) -> Generator[tuple[pl.DataFrame, InferredTypes]]:
        self._validate_request(request)
        with self.file_input.guard_read(self.file_format):
            for raw_batch in self.iter_raw_batches(request, batch_rows, start, stop):
                batch, types = self._convert_frame(raw_batch, request, types, start)
                yield batch, types
                start += raw_batch.height

    def _convert_frame(
        self, raw_frame: pl.DataFrame, request: RequestedColumns, known_types: InferredTypes, rows_before: int = 0
    ) -> tuple[pl.DataFrame, InferredTypes]:
        """Convert each column and drop the blank rows. Return the frame and the types that could be inferred."""
        is_numeric = all(dtype.is_numeric() for dtype in raw_frame.dtypes)
        expects_text = any(known_type.kind == "text" for known_type in known_types.values())
        if is_numeric and not expects_text and not self.context.markers:
            return raw_frame, {column.name: _NUMBER_TYPE for column in raw_frame if column.count()} | dict(known_types)
        columns = {}
        types = {}
        for name, use in request.items():
            context = self.context._replace(rows_before=rows_before, column=name)
            known_type = known_types.get(name, UNKNOWN_TYPE)
            columns[name], column_type = self.convert_column(raw_frame[name].alias(""), use, context, known_type)
            if column_type.kind:
                types[name] = column_type
        frame = pl.DataFrame(columns)
        if BLANK_ROW_COLUMN in raw_frame.columns and raw_frame[BLANK_ROW_COLUMN].any():
            frame = frame.filter(~raw_frame[BLANK_ROW_COLUMN].fill_null(False))
        return frame, types

    def _validate_request(self, request: RequestedColumns) -> None:
        """Raise if a requested column or one in `text=` is absent, or if a requested name is ambiguous."""
        if unknown_names := {*request, *(self.read_options.get("text") or ())}.difference(self.names):
            name = min(unknown_names)
            raise BetahatError(f"{self.file_input.name!r} has no column {name!r}. {suggest_choice(name, self.names)}")
        for name in self.duplicate_names:
            if name in request and (request[name] != "any" or self.read_options.get("strict")):
                raise BetahatError(
                    f"{self.file_input.name!r} has duplicate columns named {name!r} in its header, row "
                    f"{self.context.header_line}. Rename all but one, or name every column with column_names=."
                )


def may_have_blank_rows(columns: Iterable[pl.Series]) -> bool:
    """A fast necessary condition for `mask_blank_rows`: every column is text or has a null."""
    return all(column.null_count() or column.dtype == pl.String for column in columns)


def mask_blank_rows(frame: pl.DataFrame | pl.LazyFrame) -> pl.Series:
    """Return True for each row whose cells are all null or whitespace."""
    is_blank_text = pl.col(pl.String).str.strip_chars().fill_null("") == ""
    is_blank_row = pl.all_horizontal(is_blank_text, pl.exclude(pl.String).is_null())
    return frame.lazy().select(is_blank_row).collect().to_series()


def deduplicate_names(names: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return `names` with a suffix on each repetition (x, x_2), and the names that were repeated."""
    used_names = set(names)
    if len(used_names) == len(names):
        return list(names), []
    counts = Counter[str]()
    unique_names = []
    for name in names:
        counts[name] += 1
        unique_name = name
        if counts[name] > 1:
            unique_name = f"{name}_{counts[name]}"
            while unique_name in used_names:
                unique_name += "_"
            used_names.add(unique_name)
        unique_names.append(unique_name)
    return unique_names, [name for name, count in counts.items() if count > 1]
