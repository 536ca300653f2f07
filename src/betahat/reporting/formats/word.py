"""A table as a Word document, with native tables and booktabs-style horizontal rules.

Lengths are in points, except text widths, which are in digit widths of half the font size.
"""

import io
from collections.abc import Sequence
from typing import Any

from betahat.display.grid import (
    AlignedCell,
    ColumnSpan,
    Grid,
    GridLayout,
    HeadingCell,
    HistogramCell,
    NumericCell,
    TableDocument,
    compute_grid_layout,
)
from betahat.errors import escape_control_characters, import_extra

docx = import_extra("docx", "word")
Pt = docx.shared.Pt

FONT_NAME = "Times New Roman"
MAX_FONT_SIZE = 11
MIN_PORTRAIT_FONT_SIZE = 8
MIN_FONT_SIZE = 5
COLUMN_GAP_DIGITS = 3
WIDTH_SAFETY_FACTOR = 1.25
"""Prevents line breaks in a cell if a wider font is substituted."""
PAGE_MARGIN = 72
CELL_MARGIN = 5
PAGE_SHORT_SIDE = 612
PAGE_LONG_SIDE = 792
# Border sizes are in eighths of a point.
THICK_BORDER_SIZE = 8
THIN_BORDER_SIZE = 4


def render_document(document: TableDocument) -> bytes:
    word_document = docx.Document()
    word_document.core_properties.author = ""
    word_document.core_properties.comments = ""
    layouts = [compute_grid_layout(grid, column_gap=COLUMN_GAP_DIGITS) for grid in document.grids]
    table_width_digits = max(sum(map(_compute_padded_width, layout.column_widths)) for layout in layouts)
    is_landscape = table_width_digits * MIN_PORTRAIT_FONT_SIZE / 2 > PAGE_SHORT_SIDE - 2 * PAGE_MARGIN
    text_width = _configure_page(word_document.sections[0], is_landscape)
    font_size = max(min(MAX_FONT_SIZE, int(2 * text_width / table_width_digits)), MIN_FONT_SIZE)
    _configure_style(word_document.styles["Normal"], font_size)

    if document.title:
        _add_header_line(word_document, document.title, is_bold=True)
    for line in filter(None, document.header_lines):
        _add_header_line(word_document, line, is_bold=False)
    for index, (grid, layout) in enumerate(zip(document.grids, layouts, strict=True)):
        if index > 0:
            word_document.add_paragraph()
        _add_table(word_document, grid, layout, digit_width=font_size / 2)
    for note in document.notes:
        word_document.add_paragraph().add_run(escape_control_characters(note)).font.size = Pt(font_size - 1.5)

    buffer = io.BytesIO()
    word_document.save(buffer)
    return buffer.getvalue()


def _compute_padded_width(text_width_digits: float) -> float:
    return WIDTH_SAFETY_FACTOR * text_width_digits + COLUMN_GAP_DIGITS


def _configure_page(section: Any, is_landscape: bool) -> int:
    """Set the page size and margins, and return the width between the margins."""
    page_width = PAGE_LONG_SIDE if is_landscape else PAGE_SHORT_SIDE
    page_height = PAGE_SHORT_SIDE if is_landscape else PAGE_LONG_SIDE
    orientations = docx.enum.section.WD_ORIENTATION
    section.orientation = orientations.LANDSCAPE if is_landscape else orientations.PORTRAIT
    section.page_width = Pt(page_width)
    section.page_height = Pt(page_height)
    section.left_margin = Pt(PAGE_MARGIN)
    section.right_margin = Pt(PAGE_MARGIN)
    return page_width - 2 * PAGE_MARGIN


def _configure_style(style: Any, font_size: int) -> None:
    style.font.name = FONT_NAME
    style.font.size = Pt(font_size)
    style.paragraph_format.space_before = Pt(1)
    style.paragraph_format.space_after = Pt(1)
    style.paragraph_format.line_spacing = 1


def _add_header_line(word_document: Any, text: str, is_bold: bool) -> None:
    paragraph = word_document.add_paragraph()
    paragraph.add_run(escape_control_characters(text)).bold = is_bold
    paragraph.paragraph_format.keep_with_next = True
    paragraph.paragraph_format.space_after = Pt(5)


def _add_table(word_document: Any, grid: Grid, layout: GridLayout, digit_width: float) -> None:
    table = word_document.add_table(0, len(layout.column_widths))
    table.autofit = False
    for column, column_width in zip(table.columns, layout.column_widths, strict=True):
        column.width = Pt(_compute_padded_width(column_width) * digit_width)

    def write_row(word_cells: Sequence[Any], row: Sequence[AlignedCell]) -> None:
        columns = zip(word_cells, row, grid.alignments, layout.column_widths, strict=True)
        for word_cell, (cell, alignment, indent), column_alignment, column_width in columns:
            if alignment != column_alignment:  # a number in a centered column, which the safety factor has widened
                indent += (WIDTH_SAFETY_FACTOR - 1) * column_width / 2
            _write_cell(word_cell, AlignedCell(cell, alignment, indent), digit_width)

    for spanner_row in grid.spanner_rows:
        _add_spanner_row(table, spanner_row, digit_width)
    write_row(_add_header_row(table), grid.heading_row)
    for row_group in layout.row_groups:
        for row_index, row in enumerate(row_group):
            word_cells = table.add_row().cells
            if isinstance(heading := row[0].cell, HeadingCell):
                word_cells = [word_cells[0].merge(word_cells[-1])]
                paragraph = word_cells[0].paragraphs[0]
                paragraph.add_run(escape_control_characters(heading.text)).italic = True
                paragraph.paragraph_format.keep_with_next = True
            else:
                write_row(word_cells, row)
            if row_index == 0:
                for word_cell in word_cells:
                    word_cell._tc.get_or_add_tcPr().append(_build_border_element("tcBorders", top=THIN_BORDER_SIZE))
    # The schema fixes the order of a table's properties.
    borders = _build_border_element("tblBorders", top=THICK_BORDER_SIZE, bottom=THICK_BORDER_SIZE)
    table._tbl.tblPr.insert_element_before(borders, "w:tblLayout")


def _add_spanner_row(table: Any, spanner_row: Sequence[ColumnSpan], digit_width: float) -> None:
    word_cells = _add_header_row(table)
    for span in spanner_row:
        merged_cell = word_cells[span.start].merge(word_cells[span.stop - 1])
        _write_cell(merged_cell, AlignedCell(span.text, "center"), digit_width)
        merged_cell.paragraphs[0]._p.get_or_add_pPr().insert(0, _build_border_element("pBdr", bottom=THIN_BORDER_SIZE))


def _add_header_row(table: Any) -> Any:
    """Append a row that repeats on each page, and return its cells."""
    row = table.add_row()
    row._tr.get_or_add_trPr().append(docx.oxml.OxmlElement("w:tblHeader"))
    return row.cells


def _write_cell(word_cell: Any, aligned_cell: AlignedCell, digit_width: float) -> None:
    cell, alignment, indent = aligned_cell
    paragraph = word_cell.paragraphs[0]
    paragraph.alignment = docx.enum.text.WD_PARAGRAPH_ALIGNMENT[alignment.upper()]
    if alignment == "left":  # a slightly too long line extends into the cell's margin instead of breaking
        paragraph.paragraph_format.right_indent = Pt(-CELL_MARGIN)
    if indent:
        setattr(paragraph.paragraph_format, f"{alignment}_indent", Pt(indent * digit_width))
    if isinstance(cell, HistogramCell):
        font = paragraph.add_run(cell.text_without_spaces).font
        font.size = Pt(round(1.2 * digit_width))
        font.color.rgb = docx.shared.RGBColor(110, 110, 110)
    elif isinstance(cell, NumericCell) and cell.stars.strip("*+"):
        paragraph.add_run(cell.text)
        paragraph.add_run(escape_control_characters(cell.stars)).font.superscript = True
    else:
        paragraph.add_run(escape_control_characters(str(cell)))


def _build_border_element(tag: str, **sizes_by_edge: int) -> Any:
    edges = "".join(f'<w:{edge} w:val="single" w:sz="{size}" w:color="auto"/>' for edge, size in sizes_by_edge.items())
    return docx.oxml.parse_xml(f"<w:{tag} {docx.oxml.ns.nsdecls('w')}>{edges}</w:{tag}>")
