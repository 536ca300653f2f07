"""Refuse Delta, Iceberg and Hudi tables, whose directories keep data files that the table no longer contains."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from betahat.errors import BetahatError
from betahat.io.remote import list_s3_objects


class _TableFormat(NamedTuple):
    name: str
    log_directory: str
    log_file_pattern: str
    remedy: str


_FORMATS = (
    _TableFormat("Delta", "_delta_log", "", "Pass polars.scan_delta(path) as the data"),
    _TableFormat("Iceberg", "metadata", r"\.metadata\.json", "Pass polars.scan_iceberg(path) as the data"),
    _TableFormat("Hudi", ".hoodie", "", "Load it with a Hudi reader and pass the data frame"),
)


def check_not_in_table(paths: Iterable[str]) -> None:
    """Raise an error if an ancestor directory of any path holds the log of a table format."""
    parents = map(Path.resolve, {Path(path).parent for path in paths})
    ancestors = {str(ancestor) for parent in parents for ancestor in (parent, *parent.parents)}
    _check_directories(ancestors, os.listdir)


def check_s3_not_in_table(root: str, urls: Iterable[str], objects: Sequence[str]) -> None:
    """As `check_not_in_table`. `objects` lists everything below `root`, so only its ancestors need a request."""
    children: dict[str, list[str]] = {}
    for url in objects:
        directory, _, name = url.rpartition("/")
        children.setdefault(directory, []).append(name)

    def list_directory(directory: str) -> Sequence[str]:
        return children.get(directory, []) if directory.startswith(root) else list_s3_objects(directory)

    ancestors = {url[: match.start()] for url in urls for match in re.finditer("(?<![:/])/", url)}
    _check_directories(ancestors, list_directory)


def _check_directories(directories: Iterable[str], list_directory: Callable[[str], Sequence[str]]) -> None:
    for directory in sorted(directories):
        for table_format in _FORMATS:
            names: Sequence[str] = ()
            with suppress(OSError, BetahatError):  # absent, or above the directories that the user may list
                names = list_directory(f"{directory}/{table_format.log_directory}")
            if any(re.search(table_format.log_file_pattern, name) for name in names):
                raise BetahatError(
                    f"{directory!r} is a table in {table_format.name} format, so its files may hold deleted or "
                    f"replaced rows that only its log identifies. {table_format.remedy}, or export it to Parquet."
                )
