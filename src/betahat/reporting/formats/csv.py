"""A table as CSV, with numbers as displayed and text escaped against formula injection."""

import csv
import io

from betahat.display.grid import Cell, GridRow, NumericCell, TableDocument
from betahat.errors import escape_control_characters
from betahat.io.output import escape_csv_formula


def render_document(document: TableDocument) -> str:
    rows: list[GridRow] = [[line] for line in (document.title, *document.header_lines) if line]
    for index, grid in enumerate(document.grids):
        if index > 0:
            rows.append([])
        rows += [*map(grid.expand_span_labels, grid.spanner_rows), grid.headings, *grid.rows]
    rows += [[note] for note in document.notes]

    column_count = max(map(len, rows))
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    for row in rows:
        empty_fields = [""] * (column_count - len(row))
        writer.writerow([*map(_render_cell, row), *empty_fields])
    return buffer.getvalue().removesuffix("\n")


def _render_cell(cell: Cell) -> str:
    if isinstance(cell, NumericCell):
        return str(cell)
    return escape_csv_formula(escape_control_characters(str(cell)))
