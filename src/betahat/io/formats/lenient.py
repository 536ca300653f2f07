"""Parse, in Python, the blocks of delimited text that Polars rejects or cannot split."""

import re
from collections.abc import Callable, Mapping, Sequence

import polars as pl

from betahat.errors import BetahatError, format_count
from betahat.io.formats.base import BLANK_ROW_COLUMN
from betahat.io.formats.records import Record, split_records

type RowFormatter = Callable[[int], str]
"""Describes the position in the file of the block's row with the given index."""


def parse_leniently(
    text: str, separator: str, column_count: int, column_indices: Mapping[str, int], format_row: RowFormatter
) -> pl.DataFrame:
    """Return the columns in `column_indices` as text, and the mask of blank rows."""
    records = list(split_records(text, separator))
    closed_records = [record for record in records if record.is_closed]
    if separator == " ":
        rows = _complete_spaced_rows(text, closed_records, column_count, format_row)
    else:
        rows = [record.fields for record in closed_records]
    for row_index, row in enumerate(rows):
        if len(row) > column_count and any(map(str.strip, row[column_count:])):
            raise BetahatError(
                f"Row {format_row(row_index)} has {len(row)} cells, but the header has "
                f"{format_count(column_count, 'name')}. Put quotes around cells that hold {separator!r}, "
                "or check separator=, header_row= and column_names=."
            )
    if len(rows) < len(records):
        raise BetahatError(
            f"A quote in row {format_row(len(rows))} is never closed. "
            "Close it; or if the file is cut off, save or download it again."
        )
    columns = {
        name: [(row[index] or None) if index < len(row) else None for row in rows]
        for name, index in column_indices.items()
    }
    is_blank = pl.Series(BLANK_ROW_COLUMN, [not "".join(row).strip() for row in rows], pl.Boolean)
    return pl.DataFrame(columns, dict.fromkeys(columns, pl.String)).hstack([is_blank])


def _complete_spaced_rows(
    text: str, records: Sequence[Record], column_count: int, format_row: RowFormatter
) -> list[list[str]]:
    """Return the fields of `records`. A run of spaces is one separator, so an empty cell would shift the later ones."""
    full_lines = (text[record.start : record.end] for record in records if len(record.fields) == column_count)
    full_line = next(full_lines, "")
    rows = []
    for row_index, (start, end, fields, _) in enumerate(records):
        row: list[str] | None = fields
        if 0 < len(fields) < column_count:
            row = _complete_spaced_row(text[start:end].rstrip("\r\n"), full_line, fields, column_count)
        if row is None:
            raise BetahatError(
                f"Row {format_row(row_index)} has {format_count(len(fields), 'cell')} for {column_count} columns, and "
                "spaces do not show which are empty. Write NA in each empty cell, or save the file as CSV."
            )
        rows.append(row)
    return rows


def _complete_spaced_row(line: str, full_line: str, fields: list[str], column_count: int) -> list[str] | None:
    """Return the `fields` of a short `line` in their columns, or None if `full_line` leaves these ambiguous."""
    if "  " in full_line.rstrip():  # the columns are aligned
        spans, full_spans = ([match.span() for match in re.finditer(r"\S+", text)] for text in (line, full_line))
        pairs = zip(spans, full_spans, strict=False)
        is_prefix = all(start == full_start or end == full_end for (start, end), (full_start, full_end) in pairs)
        return fields if is_prefix and len(full_spans) == column_count else None
    padding = full_line.rstrip("\r\n").removeprefix(full_line.rstrip())
    cells = line.removesuffix(padding).split(" ")
    return cells if '"' not in line and len(cells) == column_count and not full_line.startswith(" ") else None
