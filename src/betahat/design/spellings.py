"""A column that is both a key and a value is loaded as numbers, which would merge keys such as 250.1 and 250.10."""

from functools import lru_cache, partial
from operator import or_
from typing import cast

import numpy as np
import polars as pl

from betahat.design.partition import Partition
from betahat.design.spec import ModelSpec, build_column_request
from betahat.io.columns import Column, ColumnTable
from betahat.io.source import Source, StreamSource
lazy from betahat.design.groups import factorize_columns


def attach_spellings(spec: ModelSpec, source: Source, partition: Partition) -> Partition:
    """Return `partition`, with `Column.spellings` set wherever grouping by value would merge keys."""
    for name in _list_numeric_keys(spec):
        column = partition.columns[name].slice_rows(0, partition.row_count)
        if column.kind != "number" or column.key_values.dtype.kind != "f" or column.spellings is not None:
            continue
        spellings = source.load_table({name: "key"}).columns[name]
        if spellings.kind != "text":
            continue
        if source.is_streamed:
            if build_column_request(spec)[name] == "value":
                _check_unique_spellings(cast(StreamSource, source), name)
            continue
        spellings = spellings._replace(present=column.compute_valid_mask())
        if _count_groups(spellings) > _count_groups(column):
            columns = {**partition.columns, name: column._replace(spellings=spellings)}
            partition = Partition(ColumnTable(columns, partition.row_count), partition.panel)
    return partition


@lru_cache(256)
def _list_numeric_keys(spec: ModelSpec) -> list[str]:
    uses = [(node.value, role) for node, role in spec.iter_column_uses()]
    keys = {name for name, role in uses if role == "key"}
    return sorted(keys.intersection(name for name, role in uses if role != "key"))


def _count_groups(column: Column) -> int:
    groups = factorize_columns([column])
    return int(np.count_nonzero(np.bincount(groups.codes, groups.present)))


def _check_unique_spellings(source: StreamSource, name: str) -> None:
    """Raise an error if column `name` has several spellings of one number, which a stream cannot keep apart."""
    labels = source.map_reduce({name: "key"}, partial(_collect_labels, name), or_)
    numbers = pl.Series(list(labels), dtype=pl.String).cast(pl.Float64, strict=False).drop_nulls().to_list()
    if len(set(numbers)) < len(numbers):
        raise source.build_streaming_error(
            f"Using {name!r} both as a number and as a key with several spellings of one number"
        )


def _collect_labels(name: str, table: ColumnTable) -> set[str]:
    labels = table.columns[name].labels
    return set() if labels is None else set(labels.to_list())
