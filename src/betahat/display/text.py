"""Tables as plain text. The rules are ASCII, so that they display in any console encoding."""

from collections.abc import Iterable, Sequence

lazy import wcwidth

from betahat.display.grid import (
    AlignedCell,
    Alignment,
    Grid,
    TableDocument,
    compute_grid_layout,
    compute_span_width,
)
from betahat.errors import escape_control_characters

COLUMN_GAP = 2


def render_document_text(document: TableDocument) -> str:
    header_lines = [escape_control_characters(line) for line in (document.title, *document.header_lines) if line]
    notes = [escape_control_characters(note) for note in document.notes if note]
    return "\n".join([*header_lines, "\n\n".join(map(render_grid_text, document.grids)), *notes])


def render_grid_text(grid: Grid) -> str:
    layout = compute_grid_layout(grid, _measure_escaped_width, COLUMN_GAP)
    column_widths = [int(column_width) for column_width in layout.column_widths]
    rule = "-" * (sum(column_widths) + COLUMN_GAP * (len(column_widths) - 1))
    lines = [rule]
    for spanner_row in grid.spanner_rows:
        spans = list(grid.fill_span_gaps(spanner_row))
        span_widths = [int(compute_span_width(span, column_widths, COLUMN_GAP)) for span in spans]
        labels = [AlignedCell(span.text, "center") for span in spans]
        underlines = [
            AlignedCell("-" * span_width if span.text else "", "left")
            for span, span_width in zip(spans, span_widths, strict=True)
        ]
        lines += [_render_row(labels, span_widths), _render_row(underlines, span_widths)]
    lines += [_render_row(grid.heading_row, column_widths), rule]
    for row_group in layout.nonempty_row_groups:
        lines += [_render_row(row, column_widths) for row in row_group]
        lines.append(rule)
    return "\n".join(lines)


def measure_terminal_width(text: str) -> int:
    """Return the number of terminal columns that `text` occupies."""
    return len(text) if text.isascii() else wcwidth.width(text)


def pad_text(text: str, total_width: int, alignment: Alignment = "left", indent: float = 0) -> str:
    """Pad `text` with spaces to `total_width` terminal columns, `indent` columns from the edge it is aligned to."""
    padding = total_width - measure_terminal_width(text)
    if alignment == "left":
        left_padding = int(indent)
    elif alignment == "right":
        left_padding = padding - int(indent)
    else:
        left_padding = padding // 2
    return " " * left_padding + text + " " * (padding - left_padding)


def _escape_unprintable_text(text: str) -> str:
    """`escape_control_characters`, without the cost of a regular expression for a typical cell."""
    return text if text.isprintable() else escape_control_characters(text)


def _measure_escaped_width(text: str) -> int:
    return measure_terminal_width(_escape_unprintable_text(text))


def _render_row(row: Iterable[AlignedCell], column_widths: Sequence[int]) -> str:
    padded_texts = [
        pad_text(_escape_unprintable_text(str(cell)), column_width, alignment, indent)
        for (cell, alignment, indent), column_width in zip(row, column_widths, strict=True)
    ]
    return (" " * COLUMN_GAP).join(padded_texts).rstrip()
