"""Space-aligned tables of numbers whose header is blank over the first column, as Kenneth French's are."""

import re
from itertools import pairwise
from typing import NamedTuple

from betahat.io.formats.rows import classify_cell

_NUMBER_LINE = re.compile(r" *-?[0-9][-0-9.]*(?: +-?[0-9.]+)+ *")


class AlignedHeader(NamedTuple):
    line_index: int
    names: list[str]
    """The first name is empty."""


def find_aligned_header(text: str) -> AlignedHeader | None:
    """Return the header above the first line of numbers, or None if the table does not have this layout."""
    lines = [line.rstrip() for line in text.split("\n")]
    data_index = next((index for index, line in enumerate(lines) if _NUMBER_LINE.fullmatch(line)), 0)
    if not data_index or not lines[data_index - 1].startswith(" "):
        return None
    if any(line.count('"') % 2 for line in lines[:data_index]):  # the lines may be inside a quoted cell
        return None
    column_ends = [match.end() for match in re.finditer(r"\S+", lines[data_index])]
    if not (names := _split_names(lines[data_index - 1], column_ends)):
        return None
    if not lines[data_index - 1].startswith(" " * column_ends[0]) and "text" not in map(classify_cell, names):
        return None  # a short data row
    above = lines[data_index - 2] if data_index > 1 else ""
    groups = re.split(" {2,}", above.strip())
    if len(set(names)) < len(names) and above.startswith(" " * column_ends[0]) and len(names) % len(groups) == 0:
        group_size = len(names) // len(groups)
        names = [f"{groups[index // group_size]}_{name}" for index, name in enumerate(names)]
    return AlignedHeader(data_index - 1, ["", *names])


def _split_names(line: str, column_ends: list[int]) -> list[str] | None:
    """Split `line` into one name for each column but the first, or return None. Names may contain spaces."""
    candidates = [line.split()]
    if line.startswith(" " * column_ends[0]):
        candidates.append(re.split(" {2,}", line.strip()))
        if len(line.split()) > len(column_ends):
            candidates.append([line[start:end].strip() for start, end in pairwise([*column_ends[:-1], len(line)])])
    return next((names for names in candidates if len(names) == len(column_ends) - 1), None)
