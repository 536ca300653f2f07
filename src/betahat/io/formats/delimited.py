"""Delimited text. Polars parses undecorated numbers; other columns are read as text and go through type inference."""

import io
import re
import string
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import compress
from mmap import ACCESS_READ, mmap
from typing import Any, Literal, NamedTuple

import polars as pl

from betahat.errors import BetahatError
from betahat.io.columns import ColumnTable
from betahat.io.formats.aligned import find_aligned_header
from betahat.io.formats.base import (
    BLANK_ROW_COLUMN,
    DataFile,
    RequestedColumns,
    deduplicate_names,
    mask_blank_rows,
    may_have_blank_rows,
)
from betahat.io.formats.blocks import FooterSplitter
from betahat.io.formats.conventions import infer_conventions
from betahat.io.formats.file_input import FileInput
from betahat.io.formats.footer import Footer, check_has_rows, describe_skipped
from betahat.io.formats.header import TableLayout, infer_layout
from betahat.io.formats.quotes import find_merged_rows
from betahat.io.formats.records import SEPARATORS, Record, infer_dialect
from betahat.io.formats.rows import SAMPLE_ROWS, Row, classify_cell
from betahat.io.formats.text import START_BYTES, open_text
from betahat.io.read_options import ReadOptions
from betahat.io.source import ColumnRequest
from betahat.io.type_inference.numbers import MISSING_NUMBER_MARKERS, infer_decimal_mark
from betahat.io.type_inference.rules import ColumnUse, infer_and_convert
lazy from betahat.io.formats.lenient import parse_leniently

BLOCK_BYTES = 1 << 23
_TYPE_SAMPLE_ROWS = 40
_HEAD_CHARACTERS = 1 << 20
_HEAD_LINES = 10_000
_MIN_DIRECT_PARSE_BYTES = 16 * START_BYTES
_OVERFLOW_COLUMN = "overflow"
"""A column after the last. Polars detects a surplus field only if this column or all others are selected."""
_INTEGER_LINES = re.compile(r"(?:-?(?:0|[1-9][0-9]{0,17})\n)+")
_FLOAT_LINES = re.compile(r"(?:-?(?:(?:0|[1-9][0-9]*)(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?\n)+")

_FieldType = Literal["text", "float", "integer", "integer_key"]
"""An "integer_key" is read as text and then cast, because a later 007 would show that the column holds labels."""
_SCAN_DTYPES = {"text": pl.String, "float": pl.Float64, "integer": pl.Int64, "integer_key": pl.String}


class _ParseSchema(NamedTuple):
    """How Polars parses the requested columns."""

    field_types: Mapping[str, _FieldType]
    null_markers: Mapping[str, str]
    """The most frequent missing-value marker of each numeric column that has one."""


class DelimitedFile(DataFile):
    options = ("header_row", "skip_footer", "column_names", "separator", "encoding")
    supports_batches = True
    convert_column = staticmethod(infer_and_convert)

    def __init__(self, file_input: FileInput, read_options: ReadOptions, file_format: str) -> None:
        super().__init__(file_input, read_options, file_format)
        self.text = open_text(file_input, read_options.get("encoding"))
        head = self._read_head_text()
        dialect, records = infer_dialect(head, read_options.get("separator"))
        self.separator = dialect.separator
        rows = [row for _, row in records]
        if not any(map(any, rows)) or not head.strip(SEPARATORS + string.whitespace):
            raise BetahatError(f"{file_input.name!r} is empty. Save or download it again.")
        last_record, _ = records[-1]
        if not last_record.is_closed and len(rows) > 1:
            rows.pop()
        self.layout = layout = self._infer_layout(head, records, rows)

        header_lines = (head[record.start : record.end] for record, row in records if row is layout.header)
        header_line = next(header_lines, "").rstrip("\r\n") if layout.can_detect_repeated_header() else ""
        self.splitter = FooterSplitter(dialect, layout, read_options.get("skip_footer"), file_input.name, header_line)
        self.footer: Footer | None = None
        """None until a pass has reached the end of the table."""
        header_end = max((record.end for record, _ in records[: layout.data_start]), default=0)
        self.header_line_count = len(io.StringIO(head[:header_end], newline="\n").readlines())
        self.mean_line_bytes = len(head) // max(head.count("\n"), 1) + 1
        self.needs_lenient_parser = self.separator == " " or f'{self.separator} "' in head

        # Columns with neither a name nor values get a placeholder, since the schema for Polars lists every field.
        field_names = [name or f"\0{index}" for index, name in enumerate(layout.names)]
        field_names, self.duplicate_names = deduplicate_names(field_names)
        self.names = list(compress(field_names, layout.names))
        self.column_indices = {name: index for index, name in enumerate(field_names)}

        data_rows = rows[layout.data_start :]
        self.sample_rows = data_rows[:_TYPE_SAMPLE_ROWS]
        self.conventions = infer_conventions(layout, data_rows)
        decimal_mark = infer_decimal_mark({cell for row in self.sample_rows for cell in row[:40]})
        self.context = self.context._replace(
            read_options=self.conventions.extend_read_options(read_options),
            decimal_mark=None if decimal_mark == self.separator else decimal_mark,  # a quoted "1,2" may be a list
            is_point_ambiguous=self.separator == ";" or decimal_mark == ",",
            header_line=self.header_line_count,
        )

    @cached_property
    def notes(self) -> Sequence[str]:  # type: ignore[override]
        file_name = self.file_input.name
        skipped_notes = describe_skipped(self.layout, self._find_footer(), file_name)
        return (*skipped_notes, *self.conventions.build_notes(file_name))

    def __getstate__(self) -> dict[str, Any]:
        """Find the footer before pickling: the receiver may lack access to the file, and workers return no state."""
        with suppress(BetahatError):  # the first pass raises it again
            self._find_footer()
        return self.__dict__

    def load_table(self, request: ColumnRequest) -> ColumnTable:
        table = super().load_table(request)
        check_has_rows(table.row_count, self.file_input.name)
        return table

    def read_raw_columns(self, request: RequestedColumns) -> pl.DataFrame:
        schema = self._infer_schema(request)
        if (frame := self._try_parse_file(schema)) is not None:
            return self._apply_conventions(frame)
        batch_rows = BLOCK_BYTES // self.mean_line_bytes
        batches = list(self._parse_blocks(schema, batch_rows, 0))
        if len(batches) == 1:
            return batches[0]
        if any({pl.Float64(), pl.String()} <= {batch.schema[name] for batch in batches} for name in request):
            # Casting parsed floats back to text would not restore the original text.
            batches = list(self._parse_blocks(_build_text_schema(request), batch_rows, 0))
        return pl.concat(batches, how="diagonal_relaxed")

    def iter_raw_batches(
        self, request: RequestedColumns, batch_rows: int, start: int, stop: int | None
    ) -> Iterator[pl.DataFrame]:
        return self._parse_blocks(self._infer_schema(request), batch_rows, start)

    def estimate_row_count(self) -> int:
        return self.file_input.size // self.mean_line_bytes

    def _read_head_text(self) -> str:
        """Read the first lines, and more of them if quoted fields span many lines, as survey questions do."""
        line_count = SAMPLE_ROWS + (self.read_options.get("header_row") or 0)
        while True:
            lines = self.text.read_first_lines(line_count)
            head = "".join(lines)
            if len(head) > _HEAD_CHARACTERS and '"' not in head:  # fewer rows suffice for a wide file
                return "".join(lines[: line_count - SAMPLE_ROWS + _TYPE_SAMPLE_ROWS])
            unquoted_text = "".join(head.split('"')[::2])
            has_enough_records = 2 * unquoted_text.count("\n") > SAMPLE_ROWS
            if has_enough_records or len(lines) < line_count or line_count >= _HEAD_LINES:
                return head
            line_count *= 4

    def _infer_layout(self, head: str, records: Sequence[tuple[Record, Row]], rows: Sequence[Row]) -> TableLayout:
        read_options = self.read_options
        file_name = self.file_input.name
        if self.separator == " " and "header_row" not in read_options and (aligned := find_aligned_header(head)):
            index = aligned.line_index
            named_rows = [*rows[:index], aligned.names, *rows[index + 1 :]]
            layout = infer_layout(named_rows, read_options | {"header_row": index + 1}, file_name)
            return layout._replace(header=rows[index])
        is_quoted = all(head[record.start] == '"' for record, row in records if any(row))
        return infer_layout(rows, read_options, file_name, self.separator, is_quoted)

    def _iter_data_blocks(self, block_bytes: int) -> Iterator[bytes]:
        """Yield the records between the header and the footer in blocks, and set `footer`."""
        footer_bytes = 8 * self.mean_line_bytes * (self.read_options.get("skip_footer") or 0)
        blocks = self.text.read_blocks(self.header_line_count, max(block_bytes, footer_bytes, START_BYTES))
        for block, footer in self.splitter.split_blocks(blocks):
            self.footer = footer or self.footer
            yield block

    def _find_footer(self) -> Footer:
        if self.footer is None:
            with self.file_input.guard_read(self.file_format):
                deque(self._iter_data_blocks(BLOCK_BYTES), maxlen=0)
        return self.footer or Footer()

    def _parse_blocks(self, schema: _ParseSchema, batch_rows: int, rows_before: int) -> Iterator[pl.DataFrame]:
        """Parse each block with `schema`; if that fails, as text; and if that fails, with the lenient parser."""
        for block in self._iter_data_blocks(batch_rows * self.mean_line_bytes):
            batch = self._try_parse(block, schema)
            if batch is None:
                batch = self._try_parse(block, _build_text_schema(schema.field_types))
            if batch is None:
                batch = self._parse_lenient(block, list(schema.field_types), rows_before)
            if b'"' in block and batch.height < _count_lines(block):
                self._check_quoted_cells(block, rows_before)
            yield self._apply_conventions(batch)
            rows_before += batch.height

    def _check_quoted_cells(self, block: bytes, rows_before: int) -> None:
        """Raise if a quoted cell of several lines holds rows of the table."""
        if lines := find_merged_rows(block.decode(errors="replace"), self.splitter.dialect, self.layout.profile):
            first, last = (self.header_line_count + rows_before + line for line in lines)
            raise BetahatError(
                f"A quote in line {first} of {self.file_input.name!r} is not closed until line {last}, which would "
                "make those rows one cell. Remove or close it. If they are one cell, pass pl.read_csv(path) as data."
            )

    def _try_parse_file(self, schema: _ParseSchema) -> pl.DataFrame | None:
        """Parse the file in one call, which saves a copy of every byte.

        Return None unless it is large, uncompressed UTF-8 with one row in each line, no footer and no repeated
        header.
        """
        file_input = self.file_input
        if file_input.compression or self.text.encoding or not file_input.file_signature:
            return None
        if file_input.size < _MIN_DIRECT_PARSE_BYTES or self.read_options.get("skip_footer"):
            return None
        if not self._ends_with_data() or (frame := self._try_parse(file_input.content, schema)) is None:
            return None
        has_only_numbers = frame.width == len(self.column_indices) and all(dtype.is_numeric() for dtype in frame.dtypes)
        if not has_only_numbers and self._has_irregular_quotes(frame.height):
            return None
        if self._is_single_table(frame):
            self.footer = Footer()
        footer = self._find_footer()
        return None if footer.line_count or footer.repeated_header_count else frame

    def _has_irregular_quotes(self, row_count: int) -> bool:
        """Whether an uncompressed file with `row_count` parsed rows has backslash escapes or cells of several lines."""
        with self.file_input.open_stream() as stream, mmap(stream.fileno(), 0, access=ACCESS_READ) as content:
            header_bytes = sum(len(content.readline()) for _ in range(self.header_line_count))
            if content.find(b'"', header_bytes) < 0:
                return False
            if (backslash := content.find(b"\\")) >= 0 and content.find(b'\\"', backslash) >= 0:
                return True
        return self.header_line_count + row_count < _count_lines(self.file_input.content)

    def _ends_with_data(self) -> bool:
        with self.file_input.open_stream() as stream:
            stream.seek(-START_BYTES, io.SEEK_END)
            _, _, tail = stream.read().partition(b"\n")
        if not tail:
            return False
        data_bytes, _ = self.splitter.split_last_block(tail)
        return data_bytes == tail

    def _is_single_table(self, frame: pl.DataFrame) -> bool:
        """Whether the parsed columns rule out a repeated header and a second table, which saves a pass."""
        # A repeated header would have failed to parse in a numeric column whose name is text.
        if not any(column.dtype.is_numeric() and self._has_text_header(column.name) for column in frame):
            return False
        # A second table follows a blank line or a title, in which every column but the first is empty.
        later_columns = frame[[name for name in frame.columns if self.column_indices.get(name)]]
        if any(column.dtype.is_numeric() and not column.null_count() for column in later_columns):
            return True
        return later_columns.width > 0 and not mask_blank_rows(later_columns).any()

    def _has_text_header(self, name: str) -> bool:
        index = self.column_indices[name]
        return index < len(self.layout.header) and classify_cell(self.layout.header[index]) == "text"

    def _apply_conventions(self, frame: pl.DataFrame) -> pl.DataFrame:
        return self.conventions.decode_frame(frame, self.column_indices, self.layout.profile, self.read_options)

    def _infer_schema(self, request: RequestedColumns) -> _ParseSchema:
        """Infer each column's field type and null marker from `sample_rows`."""
        field_types = {}
        null_markers = {}
        for name, use in request.items():
            index = self.column_indices[name]
            cells = [row[index] for row in self.sample_rows if index < len(row)]
            field_types[name] = self._infer_field_type(name, use, cells)
            if field_types[name] != "text" and (markers := MISSING_NUMBER_MARKERS.intersection(cells) - {""}):
                null_markers[name] = max(sorted(markers), key=cells.count)
        return _ParseSchema(field_types, null_markers)

    def _infer_field_type(self, name: str, use: ColumnUse, cells: Sequence[str]) -> _FieldType:
        if name in (self.read_options.get("text") or ()):
            return "text"
        lines = "".join([cell + "\n" for cell in cells if cell not in MISSING_NUMBER_MARKERS])
        if _INTEGER_LINES.fullmatch(lines):
            return "integer_key" if use in ("key", "any") else "integer"
        if use == "key":
            return "text"
        default_mark = "," if self.context.is_point_ambiguous else "."
        decimal_mark = self.read_options.get("decimal") or self.context.decimal_mark or default_mark
        return "float" if decimal_mark == "." and "." in lines and _FLOAT_LINES.fullmatch(lines) else "text"

    def _try_parse(self, source: str | bytes, schema: _ParseSchema) -> pl.DataFrame | None:
        """Parse a path or a block with Polars. Return None if the records are irregular or do not match `schema`."""
        ends_in_open_quote = isinstance(source, bytes) and source.endswith(f'{self.separator}"'.encode())
        if self.needs_lenient_parser or not source or ends_in_open_quote:
            return None
        field_count = len(schema.field_types)
        selects_all = field_count == len(self.column_indices) and set(map(len, self.sample_rows)) == {field_count}
        fields = []
        error_masks = [] if selects_all else [pl.col(_OVERFLOW_COLUMN).is_not_null()]
        for name, field_type in schema.field_types.items():
            field = pl.col(str(self.column_indices[name]))
            if field_type == "integer_key":
                error_masks.append(field.str.starts_with("0") & (field != "0"))
                field = field.cast(pl.Int64)
            fields.append(field)
        error_masks = [mask.alias(f"error {index}") for index, mask in enumerate(error_masks)]
        try:
            results = self._scan_csv(source, schema, not selects_all).select(*fields, *error_masks).collect()
            columns = results.get_columns()[:field_count]
            errors = results.get_columns()[field_count:]
            # Polars substitutes U+FFFD for bytes that are not UTF-8.
            errors += [column.str.contains("\ufffd", literal=True) for column in columns if column.dtype == pl.String]
            if any(map(pl.Series.any, errors)):
                return None
            named_columns = dict(zip(schema.field_types, columns, strict=True))
            if may_have_blank_rows(columns) and mask_blank_rows(pl.DataFrame(columns)).any():
                named_columns[BLANK_ROW_COLUMN] = mask_blank_rows(
                    self._scan_csv(source, _ParseSchema({}, {}), not selects_all)
                )
        except pl.exceptions.PolarsError, pl.exceptions.PanicException:
            return None
        return pl.DataFrame(named_columns)

    def _scan_csv(self, source: str | bytes, schema: _ParseSchema, add_overflow_column: bool) -> pl.LazyFrame:
        """Scan every field, named by its index. Fields that `schema` omits are text."""
        dtypes: dict[str, Any] = dict.fromkeys(map(str, self.column_indices.values()), pl.String())
        for name, field_type in schema.field_types.items():
            dtypes[str(self.column_indices[name])] = _SCAN_DTYPES[field_type]
        if add_overflow_column:
            dtypes[_OVERFLOW_COLUMN] = pl.Boolean
        null_values = {str(self.column_indices[name]): marker for name, marker in schema.null_markers.items()}
        return pl.scan_csv(
            source,
            has_header=False,
            skip_lines=self.header_line_count if isinstance(source, str) else 0,
            separator=self.separator,
            schema=dtypes,
            null_values=null_values or None,
            missing_columns="insert",
            encoding="utf8-lossy",
            glob=False,
        )

    def _parse_lenient(self, block: bytes, names: Sequence[str], rows_before: int) -> pl.DataFrame:
        """Parse a block that Polars rejects, in Python, and return the columns `names` as text."""

        def format_row(index: int) -> str:
            row_number = rows_before + index + 1
            return f"{row_number} (line {self.header_line_count + row_number}) of {self.file_input.name!r}"

        indices = {name: self.column_indices[name] for name in names}
        return parse_leniently(
            self.text.decode_block(block), self.separator, len(self.column_indices), indices, format_row
        )


def _count_lines(source: str | bytes) -> int:
    lines = pl.scan_csv(source, has_header=False, quote_char=None, schema={"line": pl.String}, glob=False)
    return int(lines.select(pl.len()).collect().item())


def _build_text_schema(names: Iterable[str]) -> _ParseSchema:
    return _ParseSchema(dict.fromkeys(names, "text"), {})
