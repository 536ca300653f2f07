"""Inspect the plan of a Polars LazyFrame: whether it is repeatable, and which files it reads.

Polars exposes a plan only as text (`explain`) and as MessagePack (`serialize`), and neither format is stable. So
anything unrecognised gives the conservative answer: the query is not repeatable, and its files are unknown.
"""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path

import polars as pl

from betahat.io.source import UNKNOWN_PATH

_REPEATABLE_PLAN_LINE = re.compile(
    r"""
    (Parquet|Csv|Ipc|NDJson)\ SCAN\ \[.*\] | DF\ \[.*COLUMNS | PROJECT\ \S+\ COLUMNS | ESTIMATED\ ROWS:\ \d+
    | ROW[\ _]INDEX\b.* | SLICE\[.*\] | SLICE:\ .* | (END\ )?UNION\[maintain_order:\ true\] | PLAN\ \d+:
    | FROM | WITH_COLUMNS: | simple\ π\ .*
    | (?P<expressions> FILTER\ .* | SELECT\ \[.*\] | \[.*\] )
    """,
    re.VERBOSE,
)
"""The lines of scans, projections, filters, slices and ordered concatenations."""

_FUNCTION_CALL = re.compile(r"(\bstr\.|\bdt\.|:)?(\w+)\(")
"""Captures a namespace and a function name. The colon precedes a function of a plugin."""
_REPEATABLE_NAMESPACES = {"str.", "dt."}
_ELEMENTWISE_FUNCTIONS = {
    *("col", "alias", "cast", "strict_cast", "when", "then", "otherwise", "coalesce", "fill_null", "replace"),
    *("is_null", "is_not_null", "is_nan", "is_not_nan", "is_finite", "is_infinite", "is_in", "is_between", "not"),
    *("abs", "negate", "sign", "round", "floor", "ceil", "clip", "pow", "sqrt", "cbrt", "exp", "log", "log1p"),
    *("sin", "cos", "tan", "arcsin", "arccos", "arctan", "sinh", "cosh", "tanh", "arcsinh", "arccosh", "arctanh"),
    *("all_horizontal", "any_horizontal", "sum_horizontal", "mean_horizontal", "min_horizontal", "max_horizontal"),
    *("replace_strict", "Datetime", "Duration", "Decimal", "Enum"),  # data types print like calls
}

_SCAN_LINE = re.compile(r"\s*\w+ SCAN \[(?P<sources>.*?)(, \.\.\. (?P<other_count>\d+) other sources)?\]")
_REMOTE_URL = re.compile(r"(?!file:)\w{2,}://")
_SERIALIZED_PATH = re.compile(rb"\xa5inner(?:([\xa0-\xbf])|\xd9(.)|\xda(..))", re.DOTALL)
"""The MessagePack key of a scan's path, and the header of its value: a fixstr, a str 8 or a str 16."""
_FIXSTR_LENGTH_MASK = 0x1F


def is_repeatable_plan(plan: str) -> bool:
    """Whether every run of the unoptimized `plan` is known to give identical rows in the same order."""
    for line in filter(None, map(str.strip, plan.splitlines())):
        match = _REPEATABLE_PLAN_LINE.fullmatch(line)
        if match is None:
            return False
        # Polars does not escape quotes, so string literals cannot be skipped safely.
        for namespace, name in _FUNCTION_CALL.findall(match["expressions"] or ""):
            if namespace not in _REPEATABLE_NAMESPACES and namespace + name not in _ELEMENTWISE_FUNCTIONS:
                return False
    return True


def list_scanned_paths(query: pl.LazyFrame, plan: str) -> list[str]:
    """List the local files that `query` scans, with `UNKNOWN_PATH` if the list may be incomplete.

    The unoptimized `plan` names at most two sources of each scan, and counts the others. Those come from the
    serialized query, and are checked against the plan.
    """
    scans = [_SCAN_LINE.fullmatch(line) for line in plan.splitlines() if re.match(r"\s*(\w+ )*SCAN\b", line)]
    local_scans = [scan for scan in scans if scan and not _REMOTE_URL.match(scan["sources"])]
    paths = {scan["sources"] for scan in local_scans}
    is_complete = all(scans)
    if any(scan["other_count"] or not os.path.isfile(scan["sources"]) for scan in local_scans):  # noqa: PTH113
        paths = {path for pattern in _iter_serialized_paths(query) for path in _expand_path(pattern)}
        is_complete &= all(_contains_scan(paths, scan) for scan in local_scans)
    absolute_paths = sorted(str(Path(path).absolute()) for path in paths)
    return absolute_paths if is_complete else [*absolute_paths, UNKNOWN_PATH]


def _contains_scan(paths: set[str], scan: re.Match[str]) -> bool:
    """Whether `paths` has the sources that `scan` names, and at least as many files as it counts."""
    named_paths = {str(Path(path)) for path in scan["sources"].split(", ")}
    return named_paths <= paths and len(paths) > int(scan["other_count"] or 0)


def _iter_serialized_paths(query: pl.LazyFrame) -> Iterator[str]:
    """Yield the paths, globs and directories that were passed to the scans of `query`."""
    try:
        content = query.serialize()
    except pl.exceptions.PolarsError:  # an open file, or a Python function that cannot be pickled
        return
    for match in _SERIALIZED_PATH.finditer(content):
        fixstr_header, str8_length, str16_length = match.groups()
        length = (
            ord(fixstr_header) & _FIXSTR_LENGTH_MASK if fixstr_header else int.from_bytes(str8_length or str16_length)
        )
        yield content[match.end() : match.end() + length].decode(errors="replace")


def _expand_path(pattern: str) -> list[str]:
    """List the files that `pattern` denotes as a literal path, a directory or a glob."""
    if Path(pattern).is_dir():
        matches = [str(path) for path in Path(pattern).rglob("*", recurse_symlinks=True)]
    else:
        matches = [pattern, *glob.glob(pattern, recursive=True, include_hidden=True)]  # noqa: PTH207
    return [str(path) for path in map(Path, matches) if path.is_file()]
