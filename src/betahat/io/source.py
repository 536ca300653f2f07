"""The protocols that every data source implements."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol, cast

import polars as pl

from betahat.errors import BetahatError
from betahat.io.columns import ColumnTable
from betahat.io.read_options import ReadOptions

ColumnRole = Literal["value", "key", "time"]
"""How a model uses a column. A key identifies groups, so "007" and "7" differ; a time may be a date stored as text."""
ColumnRequest = Mapping[str, ColumnRole]

UNKNOWN_PATH = "<query>"
"""The entry of `Source.paths` for a LazyFrame or a Dask frame that may read files other than those listed."""


class Labels(NamedTuple):
    """The per-column metadata of a Stata, SPSS or SAS file: variable labels, value labels and time units."""

    variables: Mapping[str, str] = {}
    values: Mapping[str, Mapping[float, str]] = {}
    time_units: Mapping[str, str] = {}
    """The unit of each Stata period counter: "week", "month", "quarter", "half-year" or "year"."""


class NoRowsError(BetahatError):
    """Raised when an operation on a loaded fit requires the original rows."""

    def __init__(self, message: str = "") -> None:
        super().__init__(message or "This needs the rows, which a saved fit does not keep. Fit the model again.")


class Source(Protocol):
    """A table whose columns are loaded on request."""

    @property
    def names(self) -> Sequence[str]:
        """The column names, in order."""

    @property
    def labels(self) -> Labels: ...

    @property
    def paths(self) -> Sequence[str]:
        """The input files, which no output may replace. May contain `UNKNOWN_PATH`."""

    @property
    def notes(self) -> Sequence[str]:
        """What the reader skipped or reinterpreted, such as lines outside the table."""

    @property
    def read_options(self) -> ReadOptions | None: ...

    @property
    def is_streamed(self) -> bool:
        """Whether this is a `StreamSource`."""

    def load_table(self, request: ColumnRequest) -> ColumnTable:
        """Load the requested columns. A stream returns only its first rows, which determine the column kinds."""

    def read_frame(self, names: Sequence[str] | None = None) -> pl.DataFrame:
        """Read all rows of the columns `names`, or of every column."""


class StreamSource(Source, Protocol):
    """A source that is read again on each pass, one partition at a time."""

    def map_reduce[R](
        self, request: ColumnRequest, map_function: Callable[[ColumnTable], R], merge: Callable[[R, R], R]
    ) -> R:
        """Apply `map_function` to each partition, and merge the results in row order.

        Both functions and their results must be picklable.
        """

    def iter_batches(self, request: ColumnRequest) -> Iterator[pl.DataFrame]:
        """Yield the partitions of `map_reduce` in row order, in this process."""

    def select_execution_mode(self, request: ColumnRequest) -> Source:
        """Return an in-memory source if streaming was chosen by size and the requested columns fit, else a stream."""

    def build_streaming_error(self, operation: str) -> BetahatError:
        """Build the error for an `operation` that requires all rows in memory."""


def select_execution_mode(source: Source, request: ColumnRequest) -> Source:
    """Apply `StreamSource.select_execution_mode` to a stream, and return any other source unchanged."""
    return cast(StreamSource, source).select_execution_mode(request) if source.is_streamed else source
