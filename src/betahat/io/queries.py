"""A Polars LazyFrame as the provider of a stream."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from shutil import rmtree
from tempfile import mkdtemp
from typing import Any

import polars as pl

from betahat.errors import BetahatError
from betahat.io.batches import HEAD_ROWS, PartitionReader, choose_batch_size, convert_batch
from betahat.io.formats.base import InferredTypes
from betahat.io.query_plans import is_repeatable_plan, list_scanned_paths
from betahat.io.read_options import ReadOptions
from betahat.io.source import ColumnRequest
from betahat.io.streams import PartitionProvider
from betahat.io.type_inference.context import ParseContext


class LazyFrameProvider(PartitionProvider):
    """Runs a repeatable query on each pass, and any other query once, into a temporary Parquet file.

    All passes must see identical rows. Joins, parallel float aggregates and Python functions can differ between runs.
    """

    def __init__(self, query: pl.LazyFrame, read_options: ReadOptions) -> None:
        self.query = query.clone()
        self.read_options = read_options
        with _translate_polars_errors():
            self.names = self.query.collect_schema().names()
            self._plan = self.query.explain(optimized=False)
            self.paths = list_scanned_paths(self.query, self._plan)

    def collect_query(self, max_rows: int | None) -> pl.DataFrame:
        """Run the query into memory, without a temporary file."""
        query = self.query if max_rows is None else self.query.head(max_rows)
        with _translate_polars_errors():
            return query.collect()

    def read_frame(self) -> pl.DataFrame:
        with _translate_polars_errors():
            return self._repeatable_query.collect()

    def list_partitions(self, request: ColumnRequest, is_distributed: bool) -> Sequence[PartitionReader]:
        indices = [self.names.index(name) for name in request]  # pl.col would treat some names as patterns
        query = self._repeatable_query.select(pl.nth(indices))
        read_batches = partial(self._iter_batches, query, request)
        read_preview = partial(self._iter_batches, query.head(HEAD_ROWS), request)
        return [PartitionReader("the LazyFrame", read_batches, read_preview)]

    @cached_property
    def _repeatable_query(self) -> pl.LazyFrame:
        """The query itself if it is repeatable, or else a scan of a temporary file that is deleted with this object."""
        if is_repeatable_plan(self._plan):
            return self.query
        with _translate_polars_errors():
            directory = Path(mkdtemp(prefix="betahat-"))
            weakref.finalize(self, rmtree, directory, ignore_errors=True)
            path = directory / "rows.parquet"
            self.query.sink_parquet(path, compression="lz4", statistics=False)
        return pl.scan_parquet(path, glob=False)

    def _iter_batches(self, query: pl.LazyFrame, request: ColumnRequest) -> Iterator[pl.DataFrame]:
        types: InferredTypes = {}
        row_offset = 0
        with _translate_polars_errors():
            for raw_batch in query.collect_batches(chunk_size=choose_batch_size(len(self.names))):
                context = ParseContext(self.read_options, rows_before=row_offset)
                batch, types = convert_batch(raw_batch, request, context, types)
                row_offset += batch.height
                yield batch

    def __getstate__(self) -> dict[str, Any]:
        """A copy may outlive the temporary file, so it runs the query again."""
        return {name: value for name, value in vars(self).items() if name != "_repeatable_query"}


@contextmanager
def _translate_polars_errors() -> Iterator[None]:
    try:
        yield
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        raise BetahatError(
            f"Polars cannot run the LazyFrame: {error}\n"
            "Check the query and its files. To identify a corrupt file, pass the path or glob as the data."
        ) from error
