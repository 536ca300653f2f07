"""Find where the data rows end, and footnotes or further tables begin."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice, pairwise, takewhile
from typing import NamedTuple

from betahat.errors import BetahatError, format_count
from betahat.io.formats.header import TableLayout
from betahat.io.formats.rows import SAMPLE_ROWS, Row, Sentence, classify_cell, count_filled, count_words

_NOTE_LABEL = re.compile(r"(?:data )?(?:sources?|notes?|quelle|fontes?|fuente|notas?)\s*:", re.IGNORECASE)
_TOTAL = re.compile(
    r"(?:(?:grand |sub-?)?total[es]?(?: (?:result|g[eé]n[eé]ral|geral|complessivo))?|(?-i:All)"
    r"|sum|mean|median|average|m(?:in|ax)imum|std\.? ?dev\.?"
    r"|summe|(?:ins)?gesamt(?:ergebnis|summe)?|(?:eind)?totaal|somme|suma|soma"
    r"|(?:общий )?итого?|всего|[合总総總][计計]):?",
    re.IGNORECASE,
)
"""The labels of summary rows, including those of pivot tables in the main locales of Excel, and in pandas."""
_ID = re.compile(r"#?[^\W\d]{0,12}[-_]?[0-9]+[^\W\d]{0,2}")
END_OF_FILE: Row = ("\0",)
"""The sentinel after the last row of a file, as opposed to the last row of a block."""


class Footer(NamedTuple):
    line_count: int = 0
    """The non-blank lines below the data."""
    row_count: int = 0
    """The rows from the data to the last non-blank one, as `skip_footer` counts them."""
    first_rows: Sequence[Row] = ()
    has_table: bool = False
    repeated_header_count: int = 0
    """The copies of the header between the data rows."""


def find_footer(
    candidates: Iterable[int], read_rows: Callable[[int], Iterator[tuple[int, Row]]], layout: TableLayout
) -> tuple[int, bool] | None:
    """Return the first of the ascending `candidates` that starts a footer, and whether it has another table.

    `read_rows` yields each row from a position on, with its position. A footer is a run of blank lines and
    footnotes that reaches the end of the file or the header of another table.
    """
    last_checked = -1
    for start in candidates:
        if start <= last_checked:
            continue
        starts_remark = _is_multirow_remark((row for _, row in read_rows(start)), layout)
        has_title = False
        for (last_checked, row), (_, next_row) in pairwise(chain(read_rows(start), [(-1, ())])):
            if row is END_OF_FILE:
                return start, False
            if last_checked > start and any(row) and _is_next_header(row, next_row, has_title, layout):
                return start, True
            if any(row) and not _is_footnote(row, starts_remark or last_checked > start, layout):
                break
            has_title = has_title or any(row)
    return None


def summarize_footer(first_rows: Iterable[Row], line_count: int, has_table: bool) -> Footer:
    filled_rows = {number: row for number, row in enumerate(islice(first_rows, SAMPLE_ROWS), 1) if any(row)}
    return Footer(line_count, max(filled_rows, default=0), list(filled_rows.values()), has_table)


def is_total(row: Row) -> bool:
    return bool(_TOTAL.fullmatch(_get_label(row)))


def check_last_row(rows: Sequence[Row], footer: Footer, file_name: str) -> None:
    """Raise on a total at the end of `rows`, the last data rows, since it may or may not be an observation."""
    if not (rows and is_total(rows[-1])):
        return
    label = _get_label(rows[-1])
    if not any(label in row for row in rows[:-1]):
        raise BetahatError(
            f"The last row of {file_name!r} is labelled {label!r}, so it may not be an observation. Pass "
            f"skip_footer={footer.row_count + 1} to leave it out, or skip_footer={footer.row_count} to keep it."
        )


def check_has_rows(row_count: int, file_name: str) -> None:
    if not row_count:
        raise BetahatError(
            f"{file_name!r} has a header but no data rows, so there are no rows to use. Export it again."
        )


def describe_skipped(layout: TableLayout, footer: Footer, file_name: str) -> list[str]:
    """Return a note that counts the non-blank lines that were not read as names or data."""
    descriptions = []
    if layout.skipped_rows:
        line_count = format_count(len(layout.skipped_rows), "line")
        descriptions.append(f"{line_count} above the data ({_format_excerpt(layout.skipped_rows[0])})")
    if footer.repeated_header_count:
        descriptions.append(format_count(footer.repeated_header_count, "repeated header"))
    if footer.first_rows:
        line_count = format_count(footer.line_count, "line")
        descriptions.append(f"{line_count} below the data ({_format_excerpt(footer.first_rows[0])})")
    ending = " Only the first table was read." if footer.has_table else ""
    return [f"Skipped {' and '.join(descriptions)} in {file_name!r}.{ending}"] if descriptions else []


def _get_label(row: Row) -> str:
    return next(filter(None, row), "")


def _format_excerpt(row: Row) -> str:
    text = " ".join(" ".join(row).split())
    excerpt = text if len(text) <= 40 else text[:39] + "…"
    return f"from {excerpt!r}"


def _is_footnote(row: Row, is_detached: bool, layout: TableLayout) -> bool:
    """`is_detached` is True if a blank line or a footnote separates `row` from the data."""
    profile = layout.profile
    has_note_label = bool(_NOTE_LABEL.match(_get_label(row)))
    is_short = len(row) < profile.field_count
    if not (is_short or has_note_label or isinstance(row, Sentence)) and profile.has_value(row):
        return False
    if count_filled(row) == 1 and profile.kinds.get(0) == "text" and _ID.fullmatch(row[0]):
        return False
    labels = profile.find_labels(row)
    if len(layout.names) == 1:
        return bool(labels) and (has_note_label or (is_detached and count_words(row) > 1))
    if _NOTE_LABEL.fullmatch(row[0]) and (labels or is_short):
        return True
    if isinstance(row, Sentence):
        has_number = any(classify_cell(cell) == "number" for cell in row)
        is_prose = is_short and not has_number and (is_detached or count_words(row) > len(row))
        if is_prose or has_note_label or (labels and (is_detached or not has_number)):
            return True
    if value_count := profile.count_values(row):
        return is_short and is_detached and count_words(labels) > value_count
    if count_filled(row) == 1:
        return is_detached or len(row) == 1 or has_note_label or (bool(row[0]) and bool(labels))
    if len(row) > len(layout.names):
        return is_detached or has_note_label
    return is_detached and (
        has_note_label or (bool(labels) and (is_short or not _is_record_without_values(row, layout)))
    )


def _is_record_without_values(row: Row, layout: TableLayout) -> bool:
    """Whether a row without values still looks like an observation whose numbers are marked as missing."""
    profile = layout.profile
    is_brief = all(count_words([label]) <= 2 for label in profile.find_labels(row))
    return is_brief and not profile.is_numeric(0) and count_filled(row) >= len(profile.filled_columns) > 2


def _is_multirow_remark(rows: Iterator[Row], layout: TableLayout) -> bool:
    """Whether the first row starts a remark that is spread over the cells of the next rows, numeric columns too."""
    profile = layout.profile
    sparse_rows = takewhile(lambda row: 0 < 2 * count_filled(row) < len(row) and not profile.count_values(row), rows)
    later_rows = list(islice(sparse_rows, 1, 4))
    return bool(later_rows) and not later_rows[0][0] and any(map(profile.find_labels, later_rows))


def _is_next_header(row: Row, next_row: Row, has_title: bool, layout: TableLayout) -> bool:
    """Whether `row`, which follows a blank line or a title, is the header of another table."""
    profile = layout.profile
    if " ".join(row).split() == " ".join(layout.header).split():
        return has_title  # without a title, the rows below may continue the table
    labels = profile.find_labels(row)
    if isinstance(row, Sentence) or not labels:
        return False
    if has_title and len(row) > len(layout.names) and len(labels) > 1:
        return True
    if profile.count_values(row) or count_filled(row) < (2 if row[0] else 1):
        return False
    has_different_width = len(row) == len(next_row) and len(row) not in (profile.field_count, len(layout.names))
    has_corner = has_title and not row[0] and not any(layout.header[:1])
    may_be_record = not (has_title or profile.is_numeric(0) or any(cell in layout.header for cell in row if cell))
    has_names = len(set(labels)) > 1 and (has_title or len(set(labels)) == len(labels))
    return has_different_width or has_corner or (has_names and not may_be_record)
