"""Open a path, a glob or a directory as one table, which is loaded if it is small and streamed otherwise."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from betahat.errors import BetahatError, format_count, format_list
from betahat.io.files import is_parquet, open_file
from betahat.io.formats.base import DataFile
from betahat.io.hive import HivePartitionFile, add_partition_columns, parse_partition_keys
from betahat.io.paths import FileListing, expand_user_path, list_files
from betahat.io.read_options import ReadOptions
from betahat.io.remote import is_url
from betahat.io.source import ColumnRequest, Source
lazy from betahat.io.dask_executor import call_on_worker
lazy from betahat.io.dask_streams import DaskStream
lazy from betahat.io.file_sets import FileSet
lazy from betahat.io.streams import LocalStream

MAX_LOADED_BYTES = 1 << 29
"""By default, files are streamed if their estimated size in memory exceeds this."""
_BYTES_PER_VALUE = 8
_TEXT_SIZE_RATIO = 3
"""The approximate size of a text file, relative to the columns that a model loads from it."""


def open_files(path: str, read_options: ReadOptions, stream: bool | None, client: Any) -> Source:
    """Open the files at `path`. If `stream` is None, their size decides whether they are streamed."""
    if client is not None:
        if not is_url(path):  # a worker has its own working directory
            path = str(expand_user_path(path).absolute())
        files = call_on_worker(client, _open_matching_files, path, read_options)
        return DaskStream(FileSet(files, client), client)
    files = _open_matching_files(path, read_options)
    loaded_source: Source = files[0] if len(files) == 1 else FileSet(files)
    can_stream = len(files) > 1 or files[0].supports_batches
    is_large = can_stream and sum(map(_estimate_loaded_bytes, files)) > MAX_LOADED_BYTES
    should_stream = is_large if stream is None else stream
    if not should_stream:
        return loaded_source
    if stream or not all(file.supports_batches for file in files):
        return LocalStream(FileSet(files))
    row_count = sum(file.estimate_row_count() for file in files)
    return LocalStream(FileSet(files), partial(_select_if_small, loaded_source, row_count))


def _select_if_small(source: Source, row_count: int, request: ColumnRequest) -> Source | None:
    """Return `source` if the requested columns, often a few of hundreds, fit in `MAX_LOADED_BYTES`."""
    return source if _BYTES_PER_VALUE * row_count * len(request) <= MAX_LOADED_BYTES else None


def _estimate_loaded_bytes(file: DataFile) -> int:
    if file.file_input.file_signature is None:  # a pipe, which is already in memory
        return 0
    if file.row_count is not None:
        return _BYTES_PER_VALUE * file.row_count * len(file.names)
    return file.file_input.size // _TEXT_SIZE_RATIO


def _open_matching_files(path: str, read_options: ReadOptions) -> list[DataFile]:
    listing = list_files(path)
    if listing is None:
        return [open_file(path, read_options)]
    if not listing.paths:
        raise BetahatError(f"No file matches {path!r}. Check the path and the pattern.")
    return _open_listed_files(listing, read_options)


def _open_listed_files(listing: FileListing, read_options: ReadOptions) -> list[DataFile]:
    """A directory with Parquet files is a Parquet data set, whose other files, such as a README, are skipped."""
    parquet_paths = list(filter(is_parquet, listing.paths)) if listing.is_directory else []
    paths = parquet_paths or listing.paths
    files = [open_file(path, read_options) for path in paths]
    other_paths = sorted(set(listing.paths).difference(paths))
    for path in other_paths:
        _check_unrelated_file(path, files[0].names, listing.root)
    keys = [parse_partition_keys(path.removeprefix(listing.root)) for path in paths]
    files = add_partition_columns(files, keys, listing.root)
    skipped = [*listing.skipped, *(f"{path!r} (not Parquet)" for path in other_paths)]
    if skipped:
        note = f"Skipped {format_count(len(skipped), 'file')}: {format_list(skipped, 3)}."
        files[0] = HivePartitionFile(files[0], {}, [note])
    return files


def _check_unrelated_file(path: str, column_names: Sequence[str], root: str) -> None:
    """Raise an error if the file at `path` has more than half of the data set's `column_names`."""
    shared_names: set[str] = set()
    with suppress(BetahatError):  # the file is not a table, and a note lists it as skipped
        shared_names = set(column_names).intersection(open_file(path, {}).names)
    if 2 * len(shared_names) > len(column_names):
        raise BetahatError(
            f"{root!r} has mixed formats: {path!r} has the columns of its Parquet files, and may hold more rows or a "
            f"copy. Pass a glob: {root + '**/*.parquet'!r} for the Parquet files, or {root + '**'!r} for all files."
        )
