"""Streams: data that are read again on each pass, one batch at a time."""

import re
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import reduce
from itertools import islice
from typing import Protocol
lazy from concurrent.futures import ThreadPoolExecutor

import polars as pl

from betahat.errors import BetahatError
from betahat.io.batches import PartitionReader, combine_heads
from betahat.io.columns import ColumnTable, to_column_table
from betahat.io.read_options import ReadOptions
from betahat.io.source import ColumnRequest, Labels, Source
from betahat.io.type_inference.context import KeyTypeError
lazy from betahat.io.progress import show_progress


class PartitionProvider(Protocol):
    """Supplies the partitions of a stream. The attributes are those of `Source`."""

    names: Sequence[str]
    paths: Sequence[str]
    read_options: ReadOptions
    labels: Labels = Labels()
    row_count: int | None = None
    """None unless it is known without reading the rows."""

    @property
    def notes(self) -> Sequence[str]:
        return ()

    def list_partitions(self, request: ColumnRequest, is_distributed: bool) -> Sequence[PartitionReader]:
        """List the partitions in row order. If `is_distributed`, each should take a worker about a second."""

    def read_frame(self) -> pl.DataFrame: ...

    def check_has_rows(self) -> None:
        """Raise an error if the provider can explain why it has no rows."""
        return

    def scan_key_types(self, request: ColumnRequest) -> bool:
        """Infer the types of key columns from all rows. Return whether any had been inferred from fewer."""
        return False


class LocalStream:
    """A `StreamSource` whose partitions are read in this process.

    Args:
        provider: Supplies the partitions.
        load_if_small: Returns an in-memory source if the requested columns fit in memory, else None.
    """

    is_streamed = True

    def __init__(
        self, provider: PartitionProvider, load_if_small: Callable[[ColumnRequest], Source | None] | None = None
    ) -> None:
        self.provider = provider
        self.names = provider.names
        self.labels = provider.labels
        self.paths = provider.paths
        self._load_if_small = load_if_small
        self._row_count = provider.row_count
        self._head_cache: dict[tuple[tuple[str, str], ...], pl.DataFrame] = {}

    @property
    def notes(self) -> Sequence[str]:
        return self.provider.notes

    @property
    def read_options(self) -> ReadOptions:
        return self.provider.read_options

    def load_table(self, request: ColumnRequest) -> ColumnTable:
        return to_column_table(self.read_head(request))

    def read_frame(self, names: Sequence[str] | None = None) -> pl.DataFrame:
        frame = self.provider.read_frame()
        return frame if names is None else frame[names]

    def select_execution_mode(self, request: ColumnRequest) -> Source:
        if self._load_if_small is None:
            return self
        return self._load_if_small(request) or LocalStream(self.provider)

    def build_streaming_error(self, operation: str) -> BetahatError:
        return BetahatError(
            f"{operation} needs all rows at once, so it cannot stream. If the model's columns fit in memory, "
            "pass stream=False (--no-stream on the command line)."
        )

    def read_head(self, request: ColumnRequest) -> pl.DataFrame:
        """Read the first rows, whose column kinds every batch must have."""
        request = self._ensure_one_column(request)
        key = tuple(request.items())
        if key not in self._head_cache:
            head = combine_heads(self._iter_partition_heads(request))
            if head is None:
                head = pl.DataFrame(schema=dict.fromkeys(request, pl.Null))
            if head.is_empty():
                self.provider.check_has_rows()
            self._head_cache[key] = head
        return self._head_cache[key]

    def iter_batches(self, request: ColumnRequest) -> Generator[pl.DataFrame]:
        """Key types are inferred from all rows first, because the consumer cannot restart."""
        self._scan_key_types(request)
        return self._read_batches(request)

    def map_reduce[R](
        self, request: ColumnRequest, map_function: Callable[[ColumnTable], R], merge: Callable[[R, R], R]
    ) -> R:
        """Key types are inferred from the first rows. If a later row contradicts them, the pass is repeated."""
        with suppress(KeyTypeError):
            return self._run_pass(request, map_function, merge)
        self._scan_key_types(request)
        return self._run_pass(request, map_function, merge)

    def _run_pass[R](
        self, request: ColumnRequest, map_function: Callable[[ColumnTable], R], merge: Callable[[R, R], R]
    ) -> R:
        with closing(self._read_batches(request)) as batches:  # erases the progress bar before an error is printed
            return merge_incrementally(map_batches(map_function, batches, "the data"), merge)

    def _read_batches(self, request: ColumnRequest) -> Generator[pl.DataFrame]:
        """Yield at least one batch, which is empty if the stream has no rows."""
        head = self.read_head(request)
        batches = self._iter_partition_batches(self._ensure_one_column(request), head.schema)
        row_count = 0
        with show_progress(self._row_count, "row") as update_progress:
            for batch in _prefetch_batches(batches):
                yield batch
                row_count += batch.height
                update_progress(row_count)
        self._row_count = row_count
        if not row_count:
            yield head.clear()

    def _scan_key_types(self, request: ColumnRequest) -> None:
        if self.provider.scan_key_types(self._ensure_one_column(request)):
            self._head_cache.clear()

    def _ensure_one_column(self, request: ColumnRequest) -> ColumnRequest:
        """Replace an empty request with the first column, so that rows can be counted."""
        return request or dict.fromkeys(self.names[:1], "key")

    def _iter_partition_heads(self, request: ColumnRequest) -> Iterator[pl.DataFrame | None]:
        for partition in self.provider.list_partitions(request, is_distributed=False):
            yield partition.read_head()

    def _iter_partition_batches(self, request: ColumnRequest, schema: pl.Schema) -> Iterator[pl.DataFrame]:
        for partition in self.provider.list_partitions(request, is_distributed=False):
            yield from partition.iter_batches(schema)


def map_batches[R](
    map_function: Callable[[ColumnTable], R], batches: Iterable[pl.DataFrame], source_name: str
) -> Iterator[R]:
    """Apply `map_function` to each batch. Row numbers in errors count from the first batch."""
    row_offset = 0
    for batch in batches:
        with translate_row_numbers(row_offset, source_name):
            result = map_function(to_column_table(batch))
        row_offset += batch.height
        yield result


@contextmanager
def translate_row_numbers(row_offset: int, source_name: str) -> Iterator[None]:
    """Rewrite an error that starts with "Row N", relative to a batch, as "Row N + row_offset of source_name"."""
    try:
        yield
    except BetahatError as error:
        match = re.fullmatch(r"Row (?P<row>[\d,]+)(?P<rest>.*)", str(error), re.DOTALL)
        if match is None:
            raise
        row_number = row_offset + int(match["row"].replace(",", ""))
        raise BetahatError(f"Row {row_number:,} of {source_name}{match['rest']}") from None


def merge_incrementally[R](values: Iterable[R], merge: Callable[[R, R], R]) -> R:
    """Merge n values in consecutive groups of sizes 1, 2, 3, ..., and merge the group results in order.

    Only two partial results are held, and each value passes through O(√n) merges, which bounds the rounding error.
    """
    values = iter(values)
    group_results = (reduce(merge, islice(values, index), first) for index, first in enumerate(values))
    return reduce(merge, group_results)


def _prefetch_batches(batches: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """Read the next batch in a background thread while the current one is processed."""
    with ThreadPoolExecutor(1, "betahat-reader") as executor:
        future = executor.submit(next, batches, None)
        while (batch := future.result()) is not None:
            future = executor.submit(next, batches, None)
            yield batch
