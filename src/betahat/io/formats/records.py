"""Split text into records and fields, and infer the separator.

The standard library's reader is not used, because its field size limit can be raised only for the whole process.
"""

import re
from bisect import bisect
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from betahat.io.formats.aligned import find_aligned_header
from betahat.io.formats.rows import Row, Sentence, classify_cell, count_words, is_value

SEPARATORS = "\t;,|"
"""In order of precedence, where two fit equally well."""
QUOTED_TEXT = r'(?:[^"]++|"")*+'
_DECIMAL_COMMA = re.compile("-?[0-9]+(?:,[0-9]+)?")
_SPACED_THOUSANDS = re.compile(r"\s*-?[0-9]{1,3}(?: [0-9]{3})*(?:[.,][0-9]+)?\s*")


class Record(NamedTuple):
    """A record and its character offsets in the text."""

    start: int
    end: int
    fields: list[str]
    is_closed: bool = True
    """False if the text ends inside quotes."""


class Dialect(NamedTuple):
    separator: str
    is_padded: bool = False
    """Whether the data rows have spaces after their separators."""

    def read_rows(self, text: str, start: int = 0) -> Iterator[tuple[Record, Row]]:
        """Yield each record from the offset `start` on, with its fields stripped of whitespace."""
        for record in split_records(text, self.separator, start):
            line = text[record.start : record.end].rstrip("\r\n")
            if " " not in line and line.isprintable():  # the line has no whitespace
                yield record, record.fields
            else:
                row = list(map(str.strip, record.fields))
                yield record, Sentence(row) if self._is_sentence(line.strip(), row) else row

    def _is_sentence(self, line: str, row: Row) -> bool:
        if len(row) < 2 or " " not in line or line[0] == '"':
            return False
        if self.separator == " ":
            return self.is_padded and "  " not in line and 2 * sum(map(is_value, row)) < len(row)
        if self.separator not in ",;" or not all(row) or line.count(self.separator + " ") < len(row) - 1:
            return False
        if self.is_padded:
            return all(classify_cell(cell) == "text" for cell in row) and any(cell.count(" ") > 2 for cell in row)
        return count_words(row) > len(row)


class _DialectScore(NamedTuple):
    """How consistently a dialect gives the header and the rows one field count. Scores compare lexicographically."""

    negative_table_start: int
    """Minus the offset of the first row with the modal field count, which is the header if the dialect is correct."""
    row_count: int
    """The number of rows with the modal field count."""
    value_share: float
    """The fraction of fields that are one number or date."""


def split_records(text: str, separator: str, start: int = 0) -> Iterator[Record]:
    """Spaces before a quote and quotes inside a field are tolerated. A run of spaces is one separator."""
    while start < len(text):
        end = text.find("\n", start) + 1 or len(text)
        line = text[start:end].rstrip("\r\n")
        if '"' in line:
            record = _parse_quoted_record(text, separator, start)
        else:
            fields = line.split(separator)
            record = Record(start, end, list(filter(None, fields)) if separator == " " else fields)
        yield record
        start = record.end


def _parse_quoted_record(text: str, separator: str, start: int) -> Record:
    fields = []
    for match in _compile_field_pattern(separator).finditer(text, start):
        quoted, closing_quote, unquoted, terminator = match.groups("")
        is_last = terminator != separator
        fields.append(quoted.replace('""', '"') + (unquoted.rstrip("\r") if is_last else unquoted))
        if is_last:
            break
    is_quoted = match[1] is not None
    if separator == " " and not is_quoted and not fields[-1]:
        fields.pop()
    return Record(start, match.end(), fields, is_closed=not is_quoted or bool(closing_quote))


def find_record_starts(text: str, separator: str, offsets: Iterator[int]) -> Iterator[int]:
    """Yield those of the ascending line starts `offsets` that are outside quoted fields."""
    if '"' not in text:
        yield from offsets
        return
    escaped = re.escape(separator)
    match_fields = re.compile(rf'(?:(?: *+"{QUOTED_TEXT}"|(?! *+"))[^{escaped}\n]*+[{escaped}\n])*+').match
    is_balanced = text.count('"') % 2 == 0
    counted_end = 0
    quote_count = 0
    boundary = 0
    for offset in offsets:
        new_quote_count = text.count('"', counted_end, offset)
        if boundary < counted_end and not new_quote_count:  # still quoted; matching again would take quadratic time
            counted_end = offset
            continue
        quote_count += new_quote_count
        counted_end = offset
        if is_balanced and quote_count % 2 == 0:
            boundary = offset
        elif match := match_fields(text, boundary, offset):  # slower, but distinguishes stray from opening quotes
            boundary = match.end()
        if boundary == offset:
            yield offset


def find_last_records(text: str, separator: str, count: int) -> list[int]:
    """Return the offsets of the last `count` records."""
    line_count = count
    while True:
        starts = deque[int]()
        end = len(text)
        while end and len(starts) < line_count:
            end = text.rfind("\n", 0, end - 1) + 1
            starts.appendleft(end)
        offsets = list(find_record_starts(text, separator, iter(starts)))
        if len(offsets) >= count or not end:
            return offsets[max(len(offsets) - count, 0) :]
        line_count *= 8


def infer_dialect(text: str, separator: str | None) -> tuple[Dialect, list[tuple[Record, Row]]]:
    """Return the dialect of `text`, and its rows in that dialect. `separator` is inferred if it is None."""

    @cache
    def read_rows(dialect: Dialect) -> list[tuple[Record, Row]]:
        return list(dialect.read_rows(text))

    dialect = _build_dialect(text, separator) if separator else _select_dialect(text, read_rows)
    return dialect, read_rows(dialect)


def _select_dialect(text: str, read_rows: Callable[[Dialect], list[tuple[Record, Row]]]) -> Dialect:
    """Select the dialect that gives the header and the rows one field count."""
    has_spaces = " " in text
    if has_spaces and find_aligned_header(text):
        return Dialect(" ", is_padded=True)
    dialects = [_build_dialect(text, candidate) for candidate in SEPARATORS if candidate in text]
    scores = {dialect: score for dialect in dialects if (score := _score_dialect(text, dialect, read_rows(dialect)))}
    max_row_count = max((score.row_count for score in scores.values()), default=0)
    candidates = [dialect for dialect, score in scores.items() if 2 * score.row_count > max_row_count]
    best = max(candidates, key=scores.__getitem__, default=None)
    spaces = _build_dialect(text, " ")
    if has_spaces and (space_score := _score_dialect(text, spaces, read_rows(spaces))):
        if best and (space_score.value_share <= scores[best].value_share or space_score.row_count < max_row_count):
            return best  # text fields contain spaces too, so spaces must isolate more values than the other separator
        if _has_spaced_header(text, spaces, read_rows(spaces), -space_score.negative_table_start):
            return spaces
    return best or Dialect("\t" if "," in text else ",")


def _build_dialect(text: str, separator: str) -> Dialect:
    """Infer from the last lines of `text` whether separators are followed by spaces."""
    if " " not in text:
        return Dialect(separator)
    lines = [line for line in map(str.strip, text.split("\n")[-60:]) if line]
    if separator == " ":
        lines = [line for line in lines if line[-1].isdigit()] or lines
        padded_count = sum("  " in line for line in lines)
    else:
        lines = [line for line in lines if re.search("[0-9]", line)] or lines
        padded_count = sum(line.count(separator + " ") == line.count(separator) > 0 for line in lines)
    return Dialect(separator, 2 * padded_count > len(lines))


def _score_dialect(text: str, dialect: Dialect, records: Sequence[tuple[Record, Row]]) -> _DialectScore | None:
    """Score `records`, which are `text` in `dialect`. Return None if they do not form a table."""
    offsets = [record.start for record, row in records if any(row)]
    rows = [row for _, row in records if any(row)]
    field_counts = Counter(len(row) for row in rows if len(row) > 1 and not isinstance(row, Sentence))
    if not field_counts:
        return (
            _DialectScore(0, 0, 0) if rows and dialect.separator != " " and all(len(row) > 1 for row in rows) else None
        )
    field_count = max(field_counts, key=lambda count: (field_counts[count], count))
    matching = [index for index, row in enumerate(rows) if len(row) == field_count and not isinstance(row, Sentence)]
    # The table starts below the last single-field row that precedes its middle.
    title_indices = [index for index in range(matching[len(matching) // 2]) if len(rows[index]) < 2]
    start_index = matching[bisect(matching, max(title_indices, default=-1))]
    cells = [cell for index in matching[-10:] for cell in rows[index][:40]]
    value_share = sum(count for cell, count in Counter(cells).items() if _is_single_value(cell)) / len(cells)
    if len(rows[0]) == 1:  # a title, or the header of a single column whose fields contain the separator
        has_values_above = any(len(row) == 1 and is_value(row[0]) for row in rows[1 : matching[0]])
        if 2 * len(matching) < len(rows) and (has_values_above or not value_share or len(matching) < 2):
            return None
        if not text.startswith('"') and all(_DECIMAL_COMMA.fullmatch(dialect.separator.join(row)) for row in rows[1:]):
            return None
        is_irregular = dialect.is_padded or len(matching) < len(rows) - matching[0]
        if not any(map(is_value, cells)) and matching[0] == 1 and is_irregular:
            return None
    return _DialectScore(-offsets[start_index], len(matching), value_share)


def _is_single_value(cell: str) -> bool:
    """Whether the cell is one number or date, and not fragments of two."""
    if classify_cell(cell) == "date":
        return "," not in cell
    return is_value(cell) and " " not in cell and not cell.endswith(",")


def _has_spaced_header(text: str, dialect: Dialect, records: Sequence[tuple[Record, Row]], table_start: int) -> bool:
    """Whether spaces delimit both the header and the rows, as opposed to occurring inside one column."""
    rows = [(record, row) for record, row in records if any(row)]
    if all(_SPACED_THOUSANDS.fullmatch(text[record.start : record.end]) for record, _ in rows[1:]):
        return False
    field_counts = {len(row) for _, row in rows}
    if len(field_counts) == 1:
        has_number = any(classify_cell(cell) in ("number", "year") for _, row in rows for cell in row)
        return has_number or dialect.is_padded or '"' in text or min(field_counts) > 2
    body = [row for record, row in rows if record.start >= table_start]
    above = [(record, row) for record, row in rows if record.start < table_start]
    if not any(map(is_value, body[0])) and len(body) > 1 and any(map(is_value, body[1])):
        return True
    if not above:
        return False
    record, header = above[-1]
    if text[record.start] == '"':
        return len(header) == len(body[0]) - 1 and text[table_start] == '"'
    return any(map(is_value, body[0])) and (text[record.start] == " " or len(header) == len(body[0]) - 1 > 1)


@cache
def _compile_field_pattern(separator: str) -> re.Pattern[str]:
    escaped = re.escape(separator)
    return re.compile(rf' *+(?:"({QUOTED_TEXT})("?))?([^{escaped}\n]*+)([{escaped}\n]?)')
