"""A table as an Excel worksheet: unrounded numbers with display formats, and no formulas."""

import io
import re
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from betahat.display.grid import (
    Cell,
    ColumnSpan,
    Grid,
    HeadingCell,
    HistogramCell,
    NumericCell,
    TableDocument,
    compute_grid_layout,
)
from betahat.errors import escape_control_characters, import_extra

# XlsxWriter's border style indices.
NO_BORDER = 0
THIN_BORDER = 1
THICK_BORDER = 2

_NUMBER_PATTERN = re.compile(r"(\(?)-?([\d,]+)(\.\d+)?(e[-+]\d+)?(\)?)")
_FORMAT_LITERAL_PATTERN = re.compile(r'[^"\\]{0,20}')


def render_document(document: TableDocument) -> bytes:
    buffer = io.BytesIO()
    with import_extra("xlsxwriter", "excel").Workbook(buffer, {"in_memory": True}) as workbook:
        worksheet = workbook.add_worksheet("Table")
        worksheet.hide_gridlines(2)
        worksheet.fit_to_pages(1, 0)
        worksheet.ignore_errors({"number_stored_as_text": "A1:XFD1048576"})
        for column_index, text_width in enumerate(_compute_column_widths(document.grids)):
            worksheet.set_column(column_index, column_index, 1.15 * text_width + 3)

        writer = _WorksheetWriter(workbook, worksheet)
        if document.title:
            writer.write_line(document.title, bold=True)
        for line in filter(None, document.header_lines):
            writer.write_line(line)
        for index, grid in enumerate(document.grids):
            if index > 0:
                writer.row_index += 1
            writer.write_grid(grid)
        for note in document.notes:
            writer.write_line(note, font_size=9)
    return buffer.getvalue()


class _WorksheetWriter:
    """Appends rows to a worksheet. A `style` holds XlsxWriter format properties."""

    def __init__(self, workbook: Any, worksheet: Any) -> None:
        self.workbook = workbook
        self.worksheet = worksheet
        self.row_index = 0

    def write_line(self, text: str, **style: Any) -> None:
        self._write_text_cell(0, text, style)
        self.row_index += 1

    def write_grid(self, grid: Grid) -> None:
        top_border = {"top": THICK_BORDER}
        for spanner_row in grid.spanner_rows:
            for span in grid.fill_span_gaps(spanner_row):
                self._write_span(span, top_border)
            self.row_index += 1
            top_border = {}
        self._write_row(grid.headings, grid, {"bold": True, "bottom": THIN_BORDER, **top_border})

        row_groups = [row_group for row_group in grid.row_groups if row_group]
        for group_number, (*rows, last_row) in enumerate(row_groups, 1):
            for row in rows:
                self._write_row(row, grid, {})
            bottom_border = THICK_BORDER if group_number == len(row_groups) else THIN_BORDER
            self._write_row(last_row, grid, {"bottom": bottom_border})

    def _write_span(self, span: ColumnSpan, row_style: dict[str, int]) -> None:
        style = {"align": "center", "bottom": THIN_BORDER if span.text else NO_BORDER, **row_style}
        if span.column_count > 1:
            cell_format = self.workbook.add_format(style)
            self.worksheet.merge_range(self.row_index, span.start, self.row_index, span.stop - 1, "", cell_format)
        self._write_text_cell(span.start, span.text, style)

    def _write_row(self, row: Sequence[Cell], grid: Grid, row_style: dict[str, int]) -> None:
        for column_index, (cell, alignment) in enumerate(zip(row, grid.alignments, strict=True)):
            indent = 1 if alignment == "left" and column_index > 0 else 0
            style = {"align": alignment, "indent": indent, **row_style}
            if isinstance(cell, HistogramCell):
                histogram_style = {"font_size": 7, "font_color": "gray", **style}
                self._write_text_cell(column_index, cell.text_without_spaces, histogram_style)
            elif isinstance(cell, HeadingCell):  # it overflows into the empty cells beside it
                self._write_text_cell(column_index, cell.text, {"italic": True, **style})
            elif isinstance(cell, NumericCell) and (number_format := _build_number_format(cell)):
                cell_format = self.workbook.add_format({"num_format": number_format, **style})
                self.worksheet.write_number(self.row_index, column_index, cell.value, cell_format)
            else:
                self._write_text_cell(column_index, str(cell), style)
        self.row_index += 1

    def _write_text_cell(self, column_index: int, text: str, style: dict[str, Any]) -> None:
        text = escape_control_characters(text)
        cell_format = self.workbook.add_format(style)
        if not text:
            self.worksheet.write_blank(self.row_index, column_index, None, cell_format)
        elif text.startswith("<r>"):
            # XlsxWriter would copy this string unescaped, as rich text XML. Two fragments are escaped separately.
            fragments = (text[:1], self.workbook.add_format(), text[1:])
            self.worksheet.write_rich_string(self.row_index, column_index, *fragments, cell_format)
        else:
            self.worksheet.write_string(self.row_index, column_index, text, cell_format)


def _compute_column_widths(grids: Sequence[Grid]) -> list[float]:
    """Return each worksheet column's largest text width over `grids`, ignoring text that overflows into empty cells."""
    column_count = max(len(grid.alignments) for grid in grids)
    widths_by_grid = []
    for grid in grids:
        column_widths = compute_grid_layout(grid).column_widths
        can_last_column_overflow = len(grid.alignments) < column_count and grid.alignments[-1] == "left"
        widths_by_grid.append(column_widths[:-1] if can_last_column_overflow else column_widths)
    return [max(column_widths) for column_widths in zip_longest(*widths_by_grid, fillvalue=0)]


def _build_number_format(cell: NumericCell) -> str | None:
    """Return the Excel number format that displays `cell.value` as `str(cell)`, with its parentheses and stars.

    Return None if the cell is not a single number, such as an interval or "<0.001".
    """
    match = _NUMBER_PATTERN.fullmatch(cell.text)
    stars = escape_control_characters(cell.stars)
    if cell.value is None or not match or not _FORMAT_LITERAL_PATTERN.fullmatch(stars):
        return None
    opening_parenthesis, integer_digits, decimals, exponent, closing_parenthesis = match.groups("")
    digits = "#,##0" if "," in integer_digits else "0"
    digits += re.sub(r"\d", "0", decimals)
    if exponent:
        digits += "E+00"
    prefix = _quote_format_literal(opening_parenthesis)
    suffix = _quote_format_literal(closing_parenthesis + stars)
    if opening_parenthesis:  # a second section puts the minus sign inside the parentheses
        return f"{prefix}{digits}{suffix};{prefix}-{digits}{suffix}"
    return f"{digits}{suffix}"


def _quote_format_literal(text: str) -> str:
    return f'"{text}"' if text else ""
