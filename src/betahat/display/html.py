"""Tables as HTML fragments. Styles are inline and colors inherited, so they suit any page or notebook theme."""

from collections.abc import Iterable, Sequence
from html import escape

from betahat.display.grid import (
    AlignedCell,
    Alignment,
    ColumnSpan,
    Grid,
    HeadingCell,
    HistogramCell,
    TableDocument,
    compute_grid_layout,
)
from betahat.errors import escape_control_characters

CELL_PADDING_CH = 1.25
_THICK_BORDER = "1.5px solid"
_THIN_BORDER = "1px solid"
_TABLE_STYLE = (
    "border-collapse:collapse;table-layout:auto;width:auto;margin:.4em 0;white-space:nowrap;"
    f"font-variant-numeric:lining-nums tabular-nums;border:0;border-top:{_THICK_BORDER};border-bottom:{_THICK_BORDER}"
)
_BAR_PITCH_PX = 6
_BAR_WIDTH_PX = 5
_MAX_BAR_HEIGHT_PX = 14
_MIN_BAR_HEIGHT_PX = 0.8


def render_document_html(document: TableDocument) -> str:
    fragments = []
    if document.title:
        fragments.append(render_paragraph_html(document.title, "margin:.2em 0;font-weight:600"))
    fragments += [render_paragraph_html(line, "margin:.1em 0") for line in document.header_lines]
    fragments += [render_grid_html(grid) for grid in document.grids]
    fragments += [render_paragraph_html(note, "margin:.15em 0;font-size:.9em") for note in document.notes]
    return wrap_html_fragments(fragments)


def render_grid_html(grid: Grid) -> str:
    header = "".join(_render_row(map(_render_span, grid.fill_span_gaps(row))) for row in grid.spanner_rows)
    header += _render_row(_render_cell(heading, "th") for heading in grid.heading_row)
    layout = compute_grid_layout(grid, column_gap=2 * CELL_PADDING_CH)
    body = "".join(map(_render_row_group, layout.nonempty_row_groups))
    table = f'<table style="{_TABLE_STYLE}"><thead style="border:0">\n{header}</thead>{body}</table>'
    return f'<div style="overflow-x:auto">{table}</div>'


def wrap_html_fragments(fragments: Iterable[str]) -> str:
    """Wrap `fragments` in a `div` whose classes stop MathJax from typesetting dollar signs in names."""
    return "\n".join(['<div class="betahat tex2jax_ignore mathjax_ignore">', *fragments, "</div>"])


def render_paragraph_html(text: str, style: str = "") -> str:
    return f'<p style="{style}">{escape_html(text)}</p>' if style else f"<p>{escape_html(text)}</p>"


def escape_html(text: str) -> str:
    return escape(escape_control_characters(text))


def _render_row_group(rows: Iterable[Sequence[AlignedCell]]) -> str:
    content = "".join(map(_render_body_row, rows))
    return f'<tbody style="border-top:{_THIN_BORDER}">\n{content}</tbody>'


def _render_body_row(row: Sequence[AlignedCell]) -> str:
    if not isinstance(heading := row[0].cell, HeadingCell):
        return _render_row(map(_render_cell, row))
    style = f"{_build_cell_style('left')};font-weight:400;font-style:italic"
    return _render_row([f'<th colspan="{len(row)}" style="{style}">{escape_html(heading.text)}</th>'])


def _render_row(rendered_cells: Iterable[str]) -> str:
    return f'<tr style="background:none">{"".join(rendered_cells)}</tr>\n'


def _render_span(span: ColumnSpan) -> str:
    content = ""
    if span.text:
        content = f'<div style="border-bottom:{_THIN_BORDER};padding-bottom:.2em">{escape_html(span.text)}</div>'
    return f'<th colspan="{span.column_count}" style="{_build_cell_style("center")};font-weight:400">{content}</th>'


def _render_cell(aligned_cell: AlignedCell, tag: str = "td") -> str:
    cell, alignment, indent = aligned_cell
    content = _render_histogram_svg(cell) if isinstance(cell, HistogramCell) else escape_html(str(cell))
    return f'<{tag} style="{_build_cell_style(alignment, indent)}">{content}</{tag}>'


def _build_cell_style(alignment: Alignment, indent: float = 0) -> str:
    right_padding = CELL_PADDING_CH + (indent if alignment == "right" else 0)
    left_padding = CELL_PADDING_CH + (indent if alignment == "left" else 0)
    return f"text-align:{alignment};border:0;padding:.2em {right_padding:.3g}ch .2em {left_padding:.3g}ch"


def _render_histogram_svg(histogram: HistogramCell) -> str:
    path = ""
    for index, bar_height in enumerate(histogram.bar_heights):
        if bar_height:
            height_px = max(_MAX_BAR_HEIGHT_PX * bar_height, _MIN_BAR_HEIGHT_PX)
            path += f"M{_BAR_PITCH_PX * index} {_MAX_BAR_HEIGHT_PX}h{_BAR_WIDTH_PX}v-{height_px:.1f}h-{_BAR_WIDTH_PX}z"
    size = f'width="{_BAR_PITCH_PX * len(histogram.bar_heights)}" height="{_MAX_BAR_HEIGHT_PX}"'
    return f'<svg {size} role="img" aria-label="histogram"><path d="{path}" fill="currentColor" opacity=".6"/></svg>'
