"""Quotes that do not follow RFC 4180. A parser that pairs two of them reads the rows in between as one cell."""

import re

from betahat.io.formats.records import QUOTED_TEXT, SEPARATORS, Dialect
from betahat.io.formats.rows import Profile, is_value

_ESCAPED_TEXT = re.compile(
    rf'(?:[^"]++|(?<![^{SEPARATORS} \n])"(?:[^"\\]++|\\"?+)*+"(?![^{SEPARATORS} \r\n]))*+'.encode()
)
"""Text whose quotes are all around cells or escaped by a backslash."""
_THOUSANDS_SEPARATOR = re.compile(r"(?<=[0-9]),(?=[0-9]{3}\b)")
_SAMPLED_LINES = 20
_MANY_LINES = 5


def convert_backslash_escapes(content: bytes) -> bytes:
    r"""Replace \" by "" if the quotes of `content` pair up that way, as R's `write.table` writes them."""
    has_escapes = b"\\" in content and b'\\"' in content  # the search for one byte is many times faster
    return content.replace(b'\\"', b'""') if has_escapes and _ESCAPED_TEXT.fullmatch(content) else content


def find_merged_rows(text: str, dialect: Dialect, profile: Profile) -> tuple[int, int] | None:
    """Return the first and last line, from 1, of the first quoted cell whose lines are themselves rows of the table."""
    escaped = re.escape(dialect.separator)
    single_line_fields = rf'(?:(?: *+"(?:[^"\n]++|"")*+"|(?! *+"))[^{escaped}\n]*+[{escaped}\n])*+'
    match_next = re.compile(rf'{single_line_fields} *+("{QUOTED_TEXT}")([^{escaped}\n]*+)[{escaped}\n]?').match
    end = 0
    while match := match_next(text, end):
        end = match.end()
        start = text.rfind("\n", 0, match.start(1)) + 1
        first, *later = text[start : text.find("\n", match.end(1)) + 1 or len(text)].split("\n")
        lines = list(filter(str.strip, later))[-_SAMPLED_LINES:]
        is_malformed = bool(match[2].strip())
        if lines and _are_rows(first, lines, match[1], is_malformed, dialect, profile):
            first_line = text.count("\n", 0, start) + 1
            return first_line, first_line + match[1].count("\n")
    return None


def _are_rows(first: str, later: list[str], cell: str, is_malformed: bool, dialect: Dialect, profile: Profile) -> bool:
    """Whether the lines of a quoted `cell` are rows. A malformed or long cell needs less evidence than a valid one."""
    first_cells, *later_cells = (_split_line(line, dialect.separator) for line in (first, *later))
    if not is_malformed and profile.field_count <= 2:  # a numbered list resembles the rows of so narrow a table
        return False
    if len(later) >= _MANY_LINES:
        widths = range(max(profile.field_count - 1, 2), profile.field_count + 1)
        matches = [len(cells) in widths and (is_malformed or _has_number(cells, profile)) for cells in later_cells]
    else:
        has_only_amounts = len(later) == 1 and dialect.separator not in _THOUSANDS_SEPARATOR.sub("", cell)
        if not is_malformed and (has_only_amounts or not _is_row(first_cells, dialect, profile)):
            return False
        matches = [_is_row(cells, dialect, profile) for cells in later_cells]
    return (is_malformed or matches[-1]) and 4 * sum(matches) >= 3 * len(matches)


def _split_line(line: str, separator: str) -> list[str]:
    """Split `line` as if its unpaired quotes were text."""
    escaped = re.escape(separator)
    cells = re.findall(rf'( *+"(?:[^"]|"")*+"|[^{escaped}]*+){escaped}', line.rstrip("\r") + separator)
    return list(filter(None, cells)) if separator == " " else cells


def _has_number(cells: list[str], profile: Profile) -> bool:
    return any(profile.is_numeric(index) and is_value(cell.strip(' "')) for index, cell in enumerate(cells))


def _is_row(cells: list[str], dialect: Dialect, profile: Profile) -> bool:
    """Whether `cells` have the count, types and spacing of the table's rows."""
    row = [cell.strip(' "') for cell in cells]
    is_prose = not dialect.is_padded and any(cell.startswith(" ") for cell in cells)
    return len(row) == profile.field_count and not is_prose and profile.has_value(row) and not profile.find_labels(row)
