"""Classify the cells of a text file or a sheet, to distinguish data rows from titles and footnotes."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from itertools import zip_longest
from typing import Literal, NamedTuple

from betahat.io.type_inference.numbers import MISSING_NUMBER_MARKERS, NUMBER_OR_DATE

Row = Sequence[str]
"""Cells stripped of whitespace."""
CellKind = Literal["empty", "missing", "year", "number", "date", "text"]
SAMPLE_ROWS = 150
"""The number of leading rows in which the header is searched for."""
SUPPRESSED_MARKER = "X"
"""Statistical offices print it for a confidential value, so it does not make a column a text column."""
_PROFILE_ROWS = 25
_WIDE_COLUMNS = 500
_WIDE_PROFILE_ROWS = 5
_VALUE_KINDS = ("year", "number", "date")
_YEAR = re.compile("(?:1[89]|2[01])[0-9]{2}")
_NUMBER = re.compile(r"[-+−(.$€£¥₹ ]*[0-9][0-9.,'’\s]*(?:[eEdD][-+]?[0-9]+)?[-%)$€£¥₹\s]*(?: [a-z]{1,4})?")
_DECIMAL = re.compile(r"-?[0-9]+\.[0-9]+")
_NUMBER_LINES = re.compile(r"(?:-?[0-9]{1,99}+(?:\.[0-9]{1,99}+)?+\n)++")
_MISSING = re.compile(r"[-–—]+|: ?[a-z]{0,4}|[<>] ?[0-9]*[.,][0-9]+")
"""Placeholders for a number: dashes, Eurostat's colon, and detection limits such as "<0.5"."""
_MONTH = "jan|fe[bv]|mar|a[pb]r|ma[yi]|jun|jul|aug|ago|se[pt]|o[cku]t|nov|de[cz]"
_DATE = re.compile(
    rf"(?:[0-9]{{1,2}}[-/ ])?(?:{_MONTH})[a-zç]{{0,6}}\.?[-/ ](?:[0-9]{{1,2}},? )?[0-9]{{2,4}}"
    rf"|[0-9]{{1,2}}(?:{_MONTH})[0-9]{{4}}|[0-9]{{4}}[- ]?[qm][0-9]{{1,2}}|[0-9][-0-9/.]+ [0-9:.]+ ?(?:[ap]m|utc)",
    re.IGNORECASE,
)


class Sentence(list[str]):
    """A row whose separators are spaced like punctuation, unlike those of the data rows."""


class Profile(NamedTuple):
    """The column types and fill rates of the first data rows."""

    field_count: int
    """The modal number of cells in a row."""
    kinds: dict[int, CellKind]
    """The predominant kind of each column that has a value or text, by index."""
    filled_columns: frozenset[int]
    """The columns that are filled in at least half of the rows."""
    markers: Collection[str]
    """The values of `missing=`."""

    def is_numeric(self, index: int) -> bool:
        """Whether the column holds numbers or dates."""
        return self.kinds.get(index) in _VALUE_KINDS

    def count_values(self, row: Row) -> int:
        """Count the numbers, dates and missing-value markers outside the text columns."""
        return sum(self._iter_value_flags(row))

    def has_value(self, row: Row) -> bool:
        """As `count_values(row) > 0`, but stops at the first value."""
        return any(self._iter_value_flags(row))

    def find_labels(self, row: Row) -> list[str]:
        """Return the cells that are in a numeric column but are not values of that column."""
        if _are_numbers(row):
            return []
        return [
            cell
            for index, cell in enumerate(row)
            if cell and self.is_numeric(index) and not self._is_value(index, cell)
        ]

    def _iter_value_flags(self, row: Row) -> Iterator[bool]:
        return (
            self.kinds.get(index) != "text" and self._is_value(index, cell) for index, cell in enumerate(row) if cell
        )

    def _is_value(self, index: int, cell: str) -> bool:
        kind = classify_cell(cell)
        is_date_among_numbers = kind == "date" and self.kinds.get(index) in ("number", "year")
        return cell in self.markers or not (kind == "text" or is_date_among_numbers)


@lru_cache(maxsize=4096)
def _classify_short_cell(cell: str) -> CellKind:
    if cell in MISSING_NUMBER_MARKERS or _MISSING.fullmatch(cell):
        return "missing" if cell else "empty"
    if _NUMBER.fullmatch(cell) and not re.fullmatch(r"[0-9]+\.[0-9]{1,2}\.[0-9]+", cell):
        return "year" if _YEAR.fullmatch(cell) else "number"
    is_numeric_date = NUMBER_OR_DATE.fullmatch(cell) and re.search("[0-9][-/.:][0-9]", cell)
    return "date" if is_numeric_date or _DATE.fullmatch(cell) else "text"


def classify_cell(cell: str) -> CellKind:
    if _DECIMAL.fullmatch(cell):  # the most common cell, and too varied to cache
        return "number"
    return _classify_short_cell(cell) if len(cell) < 400 else "text"


def is_value(cell: str) -> bool:
    """Whether the cell is a number or a date."""
    return classify_cell(cell) in _VALUE_KINDS


def count_filled(row: Row) -> int:
    return len(row) - row.count("")


def count_words(row: Row) -> int:
    return len(" ".join(row).split())


def infer_profile(rows: Sequence[Row], markers: Collection[str]) -> Profile:
    records = _sample_records(rows)[-_PROFILE_ROWS:] or [row for row in rows if any(row)][-_PROFILE_ROWS:]
    if records and len(records[0]) > _WIDE_COLUMNS:
        records = records[-_WIDE_PROFILE_ROWS:]
    kinds: dict[int, CellKind] = {}
    filled_columns = set()
    for index, column in enumerate(zip_longest(*records, fillvalue="")):
        if 2 * count_filled(column) >= len(column):
            filled_columns.add(index)
        if kind := _classify_column(column, markers):
            kinds[index] = kind
    field_counts = Counter(map(len, records))
    field_count = max(field_counts, key=lambda count: (field_counts[count], count), default=0)
    return Profile(field_count, kinds, frozenset(filled_columns), markers)


def _are_numbers(cells: Row) -> bool:
    """Whether all `cells` are unformatted numbers. One match is several times faster than classifying each."""
    return bool(_NUMBER_LINES.fullmatch("\n".join(cells) + "\n"))


def _classify_column(cells: Row, markers: Collection[str]) -> CellKind | None:
    """Return the predominant kind of `cells`, or None if they hold only missing values."""
    if not markers and _are_numbers(cells) and not _YEAR.fullmatch(cells[0]):
        return "number"
    counts = Counter(classify_cell(cell) for cell in cells if cell not in markers and cell != SUPPRESSED_MARKER)
    number_count = counts["number"] + counts["year"]
    if counts["text"] and counts["text"] >= number_count + counts["date"] + counts["missing"]:
        return "text"
    if counts["date"] > number_count:
        return "date"
    if number_count:
        return "number" if counts["number"] else "year"
    return None


def _sample_records(rows: Sequence[Row]) -> list[Row]:
    """Return the rows of the first table that hold a number or a date."""
    runs: list[list[Row]] = [[]]
    follows_blank = False
    for row in rows:
        run = runs[-1]
        if not isinstance(row, Sentence) and any(map(is_value, row)):
            run.append(row)
        elif run and any(row) and (follows_blank or _is_run_boundary(row, run[-1])):
            if len(run) >= 5 or sum(not _is_metadata(record) for record in run) >= 2:
                return run
            runs.append([])
        follows_blank = not any(row)
    return max(reversed(runs), key=len)


def _is_run_boundary(row: Row, record: Row) -> bool:
    pairs = zip(row, record, strict=False)
    return len(row) == 1 or any(classify_cell(cell) == "text" and is_value(above) for cell, above in pairs)


def _is_metadata(row: Row) -> bool:
    """Whether the row may be a key with its value, or a header of years."""
    return not is_value(row[0]) and (count_filled(row) <= 2 or "number" not in map(classify_cell, row))
