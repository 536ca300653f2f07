"""Batches of rows: their size, and the column kinds that all partitions of a stream must share."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import polars as pl

from betahat.errors import BetahatError
from betahat.io.common_types import get_kind
from betahat.io.formats.base import InferredTypes
from betahat.io.source import ColumnRequest
from betahat.io.type_inference.context import ParseContext
from betahat.io.type_inference.rules import InferredType
from betahat.io.type_inference.stored_text import convert_stored_column

HEAD_ROWS = 1024
_BATCH_ELEMENTS = 1 << 24
_MIN_BATCH_ROWS = 1 << 14
_MAX_BATCH_ROWS = 1 << 20


class PartitionReader(NamedTuple):
    """A range of rows that any process can read independently."""

    name: str
    """Identifies the partition in error messages."""
    read_batches: Callable[[], Iterable[pl.DataFrame]]
    read_preview: Callable[[], Iterable[pl.DataFrame]] = tuple
    """Reads the first rows, if that is cheaper than reading a batch."""

    def iter_batches(self, schema: pl.Schema) -> Iterator[pl.DataFrame]:
        """Yield the non-empty batches. Raise `BetahatError` if a column's kind differs from that in `schema`."""
        for batch in self.read_batches():
            if batch.height:
                yield pl.DataFrame([self._match_kind(batch[name], dtype) for name, dtype in schema.items()])

    def read_head(self) -> pl.DataFrame | None:
        """Read the first rows, continuing until each column's type is known. Return None if there is no batch."""
        readers = (self.read_preview, self.read_batches)
        return combine_heads(_take_head(batch) for reader in readers for batch in reader())

    def _match_kind(self, column: pl.Series, dtype: pl.DataType) -> pl.Series:
        if column.dtype == dtype:
            return column
        if column.null_count() == len(column):
            return pl.Series(column.name, dtype=dtype).extend_constant(None, len(column))
        if (kind := get_kind(column.dtype)) != get_kind(dtype):
            raise BetahatError(
                f"Column {column.name!r} holds {kind} in {self.name}, but {get_kind(dtype)} in the rows "
                "before. Store it with the same type in every partition."
            )
        return column


def choose_batch_size(column_count: int) -> int:
    """Return the rows per batch for a source with `column_count` columns.

    The count is that of the source, not of the model, so that every pass has the same batch boundaries.
    """
    row_count = _BATCH_ELEMENTS // max(column_count, 1)
    return min(max(row_count, _MIN_BATCH_ROWS), _MAX_BATCH_ROWS)


def convert_batch(
    batch: pl.DataFrame, request: ColumnRequest, context: ParseContext, known_types: InferredTypes
) -> tuple[pl.DataFrame, InferredTypes]:
    """Convert the text columns of `batch` as for a frame in memory.

    Returns:
        The requested columns, and `known_types` updated with the types that later batches must have.
    """
    columns = {}
    types = dict(known_types)
    for name, role in request.items():
        column, inferred_type = convert_stored_column(batch[name], role, context, types.get(name, InferredType()))
        columns[name] = column
        if column.count():
            types[name] = inferred_type
    return pl.DataFrame(columns), types


def combine_heads(heads: Iterable[pl.DataFrame | None]) -> pl.DataFrame | None:
    """Return the first non-empty head, with each Null column cast to its type in the first later head that has one."""
    combined = None
    for head in heads:
        if head is None:
            continue
        if combined is None or combined.is_empty():
            combined = head
        untyped_names = [name for name, dtype in combined.schema.items() if dtype == pl.Null]
        combined = combined.cast({name: head.schema[name] for name in untyped_names})
        if pl.Null not in combined.dtypes:
            break
    return combined


def _take_head(batch: pl.DataFrame) -> pl.DataFrame:
    """Take the first `HEAD_ROWS` rows. A column that is null throughout `batch` gets the Null type."""
    null_names = [column.name for column in batch if column.null_count() == batch.height]
    return batch.head(HEAD_ROWS).with_columns(pl.lit(None).alias(name) for name in null_names)
