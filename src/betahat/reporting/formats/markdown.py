"""A table as a Markdown pipe table, for GitHub, Pandoc and Quarto."""

import re

from betahat.display.grid import Cell, Grid, HeadingCell, HistogramCell, TableDocument
from betahat.display.text import measure_terminal_width, pad_text
from betahat.errors import escape_control_characters

_MARKUP_PATTERN = re.compile(r"[\\`*\[\]|$~]|<(?! )|&(?=#?\w+;)|\^(?=.*\^)|(?<![^\W_])_|_(?![^\W_])|(?<!\w)@")
_BLOCK_START_PATTERN = re.compile(r"^(\d+(?=[.)])|(?=[-+#>=:]))")
_DELIMITER_TEMPLATES = {"left": ":{}-", "right": "-{}:", "center": ":{}:"}


def render_document(document: TableDocument) -> str:
    blocks = [f"**{_escape_markdown(document.title.strip())}**"] if document.title else []
    blocks += map(_render_paragraph, document.header_lines)
    blocks += map(_render_grid, document.grids)
    blocks += map(_render_paragraph, document.notes)
    return "\n\n".join(blocks)


def _render_grid(grid: Grid) -> str:
    """Markdown has one header row and no merged cells, so the spanner rows become the first body rows."""
    source_rows = [grid.headings, *map(grid.expand_span_labels, grid.spanner_rows), *grid.rows]
    rows = [[_render_cell(cell) for cell in row] for row in source_rows]
    column_widths = [max(3, *map(measure_terminal_width, column)) for column in zip(*rows, strict=True)]
    delimiter_row = [
        _DELIMITER_TEMPLATES[alignment].format("-" * (column_width - 2))
        for alignment, column_width in zip(grid.alignments, column_widths, strict=True)
    ]
    rows.insert(1, delimiter_row)
    padded_rows = (map(pad_text, row, column_widths, grid.alignments, strict=True) for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in padded_rows)


def _render_cell(cell: Cell) -> str:
    if isinstance(cell, str):
        return _escape_markdown(cell)
    if isinstance(cell, HeadingCell):
        return f"**{_escape_markdown(cell.text.strip())}**" if cell.text.strip() else ""
    if isinstance(cell, HistogramCell):
        return cell.text_without_spaces
    # Asterisks directly after a number cannot open emphasis, so they need no escaping.
    return cell.text + _escape_markdown(cell.stars) if cell.stars.strip("*") else str(cell)


def _render_paragraph(text: str) -> str:
    return _BLOCK_START_PATTERN.sub(r"\1\\", _escape_markdown(text.strip()))


def _escape_markdown(text: str) -> str:
    return _MARKUP_PATTERN.sub(r"\\\g<0>", escape_control_characters(text))
