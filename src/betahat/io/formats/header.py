"""Find the header of a table among the titles above it, in text files and sheets alike."""

import re
from collections.abc import Sequence
from itertools import pairwise, takewhile
from typing import NamedTuple, cast
from unicodedata import normalize

from betahat.errors import BetahatError
from betahat.io.formats.rows import (
    Profile,
    Row,
    Sentence,
    classify_cell,
    count_filled,
    count_words,
    infer_profile,
    is_value,
)
from betahat.io.read_options import ReadOptions

_DECIMAL_COMMA = re.compile("-?[0-9]+,[0-9]+")
_THOUSANDS = re.compile(r"-?[0-9]{1,3},[0-9]{3}(?:\.[0-9]+)?")
_QUALTRICS_ID = re.compile(r"""\{["']ImportId["']:""")
_EUROSTAT_DIMENSION = re.compile(r"\w+ \((?:Labels|Codes)\)")
_KEY_NAME = re.compile(
    r"(?:\w+_)?(?:id|key|code|name)|label|group|category|item|variable|sample|subject|firm|country|region|state",
    re.IGNORECASE,
)
_METADATA_KEY = re.compile(r".*:|title|source|series|survey|study|report|table|data ?set|project", re.IGNORECASE)
_NONRESPONSE = re.compile(
    r"refused|declined|unknown|missing|pending|withheld|no (?:answer|data|response)|not \w+|do(?:n't| not) know",
    re.IGNORECASE,
)
_MIN_DECIMAL_COUNT = 10


class TableLayout(NamedTuple):
    data_start: int
    """The index of the first row below the header."""
    names: Row
    """A name for each column; empty for a column that has neither a name nor values."""
    header: Row
    """The cells of the row that supplied the names."""
    skipped_rows: Sequence[Row]
    """The titles and the header rows that supplied no names."""
    profile: Profile

    def can_detect_repeated_header(self) -> bool:
        """Whether a row equal to `header`, as in concatenated files, cannot be an observation."""
        has_text = "text" in map(classify_cell, self.header)
        has_numeric_column = any(map(self.profile.is_numeric, self.profile.kinds))
        return has_text and (has_numeric_column or len(self.header) > 2)


class MissingHeaderError(BetahatError):
    """The first row of the table holds data."""


def infer_layout(
    rows: Sequence[Row], read_options: ReadOptions, file_name: str, separator: str = "", is_quoted: bool = False
) -> TableLayout:
    """Locate the header among the first `rows` of a file, and derive the column names.

    `separator` is empty for a sheet. `is_quoted` is True if every line of a text file starts with a quote.
    """
    data_start = read_options.get("header_row")
    if data_start is not None and data_start > len(rows):
        raise BetahatError(f"header_row is {data_start}, but {file_name!r} has only {len(rows)} rows.")
    profile = infer_profile(rows[data_start:], cast(Sequence[str], read_options.get("missing", ())))
    first = 0 if data_start is None else data_start - 1
    if 0 <= first < len(rows) and _has_row_names(rows[first], rows[first + 1 :], profile, separator, is_quoted):
        data_start = first + 1
        names: Row = ["", *rows[first]]
        name_rows = [first]
    elif data_start is None:
        index = _find_header(rows, profile)
        if "column_names" not in read_options:
            _check_header(rows, index, profile, file_name)
        header_rows = _extend_header(rows, index, profile)
        data_start = _find_data_start(rows, header_rows.stop, profile)
        names, name_rows = _choose_names({row_index: rows[row_index] for row_index in header_rows}, profile)
    else:
        names = rows[first] if data_start else [""] * len(max(rows, key=count_filled))
        name_rows = [first] if data_start else []
    header = rows[name_rows[0]] if name_rows else ()
    skipped_rows = [row for index, row in enumerate(rows[:data_start]) if any(row) and index not in name_rows]
    names = _resolve_column_names(names, rows[data_start:], profile, read_options, file_name)
    return TableLayout(data_start, names, header, skipped_rows, profile)


def _has_row_names(header: Row, body: Sequence[Row], profile: Profile, separator: str, is_quoted: bool) -> bool:
    """Whether each row starts with a unique name that has no header cell, as R's write.table writes it."""
    body = [row for row in body if any(row)]
    if not body or not any(header) or any(len(row) != len(header) + 1 for row in body):
        return False
    row_names = [row[0] for row in body]
    if len(set(row_names)) < len(body) or not all(row_names) or _is_label_row(body[0], profile):
        return False
    if is_quoted:
        return any(row[-1] for row in body)
    if len(header) < 2 or len(header) not in profile.filled_columns or (separator == "," and _has_split_numbers(body)):
        return False
    return all(map(str.isdecimal, row_names)) or not any(map(is_value, row_names))


def _has_split_numbers(body: Sequence[Row]) -> bool:
    """Whether two adjacent columns may be one column, split at an unquoted decimal comma or thousands separator."""
    columns = list(zip(*body, strict=True))
    has_decimal_points = any("." in cell and is_value(cell) for row in body for cell in row)
    pattern = _THOUSANDS if has_decimal_points else _DECIMAL_COMMA
    return any(
        all(pattern.fullmatch(f"{left},{right}") for left, right in zip(*pair, strict=True))
        for pair in pairwise(columns)
    )


def _find_header(rows: Sequence[Row], profile: Profile) -> int:
    """Return the index of the first row that names most columns, unless a row above the data names them better."""
    best = None
    for index, row in enumerate(rows):
        if best is None:
            best = index if _has_most_columns(row, profile) else None
        elif _has_most_columns(row, profile) and _is_better_header(row, rows[best], rows[best + 1 : index], profile):
            best = index
        elif _is_record(row, profile) and (count_filled(row) > 2 or _has_all_columns(rows[best], profile)):
            break
    if best is None:
        return next((index for index, row in enumerate(rows) if any(row)), 0)
    if best and _is_data_row(rows[best], rows[best + 1 :], profile):  # the header may leave most columns unnamed
        for index, row in enumerate(rows[:best]):
            if len(row) >= profile.field_count and _is_label_row(row, profile):
                return index
    return best


def _is_better_header(row: Row, header: Row, rows_between: Sequence[Row], profile: Profile) -> bool:
    """Whether `row` names the columns better than `header`, the best candidate above it."""
    follows_blank = not all(map(any, rows_between))
    extra_name_count = _count_names(row, profile) - _count_names(header, profile)
    is_title = isinstance(header, Sentence) and not isinstance(row, Sentence)
    if not any(map(profile.is_numeric, profile.kinds)):
        return is_title or (follows_blank and extra_name_count > 0)
    if _is_year_row(row, profile):
        numeric_columns = filter(profile.is_numeric, profile.filled_columns - {0})
        has_all_names = all(index < len(header) and header[index] for index in numeric_columns)
        return (count_filled(row) > count_filled(header) and not has_all_names) or (is_title and extra_name_count >= 0)
    if is_title and profile.find_labels(row):
        return extra_name_count >= 0 or _has_all_columns(row, profile)
    if not _is_label_row(row, profile):
        return False
    if extra_name_count > 0:
        return True
    if not follows_blank or not _has_all_columns(row, profile):
        return False
    # Below a full header, the row may be an observation with words for its missing numbers.
    if row[0] and not profile.is_numeric(0) and count_filled(header) == len(row) > 2:
        return False
    is_first_row = not any(map(any, rows_between)) and len(header) == len(row) and _has_all_columns(header, profile)
    return not is_first_row or _is_title_above(header, row)


def _is_title_above(candidate: Row, row: Row) -> bool:
    """Whether `candidate` is a title and `row` the header, rather than the header and a record without numbers."""
    if _has_duplicates(row) or any(map(_NONRESPONSE.fullmatch, row)):
        return False
    if _METADATA_KEY.fullmatch(candidate[0]) or any(map(is_value, candidate)):
        return True
    return count_words(candidate) > count_filled(candidate) or _has_duplicates(candidate)


def _check_header(rows: Sequence[Row], index: int, profile: Profile, file_name: str) -> None:
    if _is_data_row(rows[index], rows[index + 1 :], profile):
        raise MissingHeaderError(
            f"{file_name!r} has numbers in row {index + 1}, where the header should be. "
            f"Pass header_row=0 and column_names= if it has none, or header_row={index + 1} if that is it."
        )


def _is_data_row(row: Row, rows_below: Sequence[Row], profile: Profile) -> bool:
    """Whether the numbers in `row` are observations.

    They are column names if they are years, or integers that form an arithmetic sequence, follow an empty cell or the
    name of a key, or increase above columns of decimals.
    """
    numbers = [cell for index, cell in enumerate(row) if profile.is_numeric(index) and is_value(cell)]
    if not numbers or profile.find_labels(row) or all(classify_cell(cell) == "year" for cell in numbers):
        return False
    if not all(cell.isdecimal() and len(cell) < 20 for cell in numbers):
        return True
    steps = {second - first for first, second in pairwise(map(int, numbers))}
    is_sequence = len(steps) == 1 and min(steps) > 0 and (len(numbers) > 2 or numbers == ["0", "1"])
    if is_sequence or not row[0] or list(row) == ["0"]:
        return False
    if profile.kinds.get(0) != "text":
        return True
    is_increasing = min(steps, default=0) > 0
    return not (_KEY_NAME.fullmatch(row[0]) or (is_increasing and _has_only_decimals(rows_below, profile)))


def _has_only_decimals(rows: Sequence[Row], profile: Profile) -> bool:
    """Whether the numeric columns have enough values to show that none is written as an integer."""
    values = [cell for row in rows for index, cell in enumerate(row) if profile.is_numeric(index) and is_value(cell)]
    return len(values) >= _MIN_DECIMAL_COUNT and not any(cell.removeprefix("-").isdecimal() for cell in values)


def _extend_header(rows: Sequence[Row], index: int, profile: Profile) -> range:
    """Return the indices of all header rows: group names above `index`, and units, labels or ids below it."""
    for last, row in enumerate(rows[index : index + 3], index):
        if last > index and any(map(_QUALTRICS_ID.match, row)):
            return range(index, last + 1)
    above = takewhile(lambda row: any(row[1:]) and not isinstance(row, Sentence), reversed(rows[:index]))
    start = index - len(list(above))
    stop = index + 1
    while stop < len(rows) and _is_header_continuation(rows[stop], rows[start:stop], start > 0, profile):
        stop += 1
    return range(start, stop)


def _find_data_start(rows: Sequence[Row], header_end: int, profile: Profile) -> int:
    """Skip the blank rows before a first record without values, which would otherwise start a second table."""
    for index, row in enumerate(rows[header_end:], header_end):
        if any(row):
            return index if _is_label_row(row, profile) else header_end
    return header_end


def _is_header_continuation(row: Row, above: Sequence[Row], has_title: bool, profile: Profile) -> bool:
    if not any(row):
        return False
    if _EUROSTAT_DIMENSION.fullmatch(row[0]):
        return True
    labels = profile.find_labels(row)
    if not any(row[1:]):  # pandas writes the name of the index below a header of several rows
        return len(above) > 1 and bool(labels)
    repeats_first_cell = bool(row[0]) and row[0] == above[-1][0]
    if _is_year_row(row, profile):
        is_merged = not row[0] and 0 in profile.filled_columns
        if is_merged or not repeats_first_cell:
            return has_title and is_merged
        if len(row) <= 2:
            return has_title
        # Below a distinct name for every column, the years are observations.
        return _count_names(above[-1], profile) < _count_names(row, profile) or _has_duplicates(above[-1])
    if not _is_label_row(row, profile):
        return False
    numeric_count = sum(map(profile.is_numeric, profile.filled_columns - {0}))
    if not row[0] or repeats_first_cell:
        return repeats_first_cell or 2 * len(labels) > numeric_count
    return profile.is_numeric(0) and len(set(labels)) > 1 and len(labels) > numeric_count


def _choose_names(header_rows: dict[int, Row], profile: Profile) -> tuple[Row, list[int]]:
    """Return the column names, and the indices of the rows that supplied them."""
    first, *_ = header_rows
    last_row = header_rows[max(header_rows)]
    if len(header_rows) == 1 or any(map(_QUALTRICS_ID.match, last_row)):
        return header_rows[first], [first]
    column_count = max(map(len, header_rows.values()))
    rows = {index: [*row, *[""] * (column_count - len(row))] for index, row in header_rows.items()}

    def rank_row(index: int) -> tuple[int, ...]:
        row = rows[index]
        name_count = len({cell for cell in row[1:] if cell})
        is_years = _is_year_row(row, profile)
        return name_count, row[0].casefold() == "date", is_years, bool(row[0]), -count_words(row), -index

    best = max(rows, key=rank_row)
    name_rows = [best]
    columns = zip(*rows.values(), strict=True)
    names = [cell or next(filter(None, column), "") for cell, column in zip(rows[best], columns, strict=True)]
    if _has_duplicates(names):
        levels = {index: _fill_merged_cells(row[1:]) for index, row in rows.items()}
        levels = {index: level for index, level in levels.items() if len(set(level) - {""}) > 1}
        joined = [
            "_".join(dict.fromkeys(filter(None, level_names))) for level_names in zip(*levels.values(), strict=True)
        ]
        if len(set(joined)) == column_count - 1:
            names = [names[0], *joined]
            name_rows = list(levels)
    if not any(last_row[1:]):
        names[0] = last_row[0]
    return names, name_rows


def _fill_merged_cells(row: Row) -> list[str]:
    """Forward-fill `row`, since a merged cell is stored in its first column only."""
    filled: list[str] = []
    for cell in row:
        filled.append(cell or (filled[-1] if filled else ""))
    return filled


def _resolve_column_names(
    header: Row, body: Sequence[Row], profile: Profile, read_options: ReadOptions, file_name: str
) -> Row:
    """Apply `column_names=`, and name the columns that have values but no name."""
    if column_names := read_options.get("column_names"):
        if len(column_names) < (column_count := max(profile.filled_columns, default=0) + 1):
            raise BetahatError(
                f"column_names has {len(column_names)} names, but {file_name!r} has {column_count} columns."
            )
        header = [*column_names, *header[len(column_names) :]]
    names = []
    for index, name in enumerate(header):
        if not name and any(row[index] for row in body if index < len(row)):
            name = f"column_{index + 1}"
        names.append(normalize("NFC", " ".join(name.split()) if "\n" in name else name))
    return names


def _has_duplicates(row: Row) -> bool:
    return len(set(row) - {""}) < count_filled(row)


def _count_names(row: Row, profile: Profile) -> int:
    """Count the distinct names over the filled columns. The first column often has none, so it is not counted."""
    return len({cell for index, cell in enumerate(row) if cell and index and index in profile.filled_columns})


def _has_all_columns(row: Row, profile: Profile) -> bool:
    return any(row) and all(index < len(row) and row[index] for index in profile.filled_columns - {0})


def _has_most_columns(row: Row, profile: Profile) -> bool:
    if count_filled(row) < 2 and profile.field_count > 1 and not any(row[1:]):
        return False
    return 2 * count_filled(row) > len(profile.filled_columns) or _has_all_columns(row, profile)


def _is_record(row: Row, profile: Profile) -> bool:
    if isinstance(row, Sentence):
        return False
    labels = profile.find_labels(row)
    return profile.count_values(row) > len(labels) if labels else profile.has_value(row)


def _is_label_row(row: Row, profile: Profile) -> bool:
    return _is_year_row(row, profile) or (not profile.has_value(row) and bool(profile.find_labels(row)))


def _is_year_row(row: Row, profile: Profile) -> bool:
    """Whether the row has years, and no other numbers, over the columns of other numbers."""
    kinds = (classify_cell(cell) for index, cell in enumerate(row) if profile.kinds.get(index) == "number")
    value_kinds = (kind for kind in kinds if kind not in ("empty", "text"))
    return next(value_kinds, None) == "year" and all(kind == "year" for kind in value_kinds)
