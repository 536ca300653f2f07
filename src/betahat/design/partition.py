"""A partition of the data, and a range of its rows on which expressions are evaluated."""

import threading
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from betahat.formula.model import GroupKey
from betahat.formula.nodes import Node
from betahat.io.columns import ColumnTable


class PanelSpec(NamedTuple):
    """The options that define the unit and the period of each row."""

    unit: GroupKey = ()
    time: Node | None = None
    period: str | None = None
    where: Node | None = None
    """The fit's row filter. The rows that it excludes may have invalid date codes, such as 999999."""
    time_unit: str | None = None
    """The unit of an integer `time` whose file declares one, as in `Labels.time_units`."""


class Partition:
    """A table, with a thread-safe cache of what is computed from entire columns, such as group codes and lags."""

    __slots__ = ("_cache", "_lock", "columns", "panel", "row_count", "row_filter_cache")

    def __init__(self, table: ColumnTable, panel: PanelSpec, cache: Mapping[Hashable, Any] = {}) -> None:
        self.columns = table.columns
        self.row_count = table.row_count
        self.panel = panel
        self._cache = {**cache}
        self._lock = threading.RLock()
        self.row_filter_cache: dict[Hashable, Any] | None = None
        """The filter results of each block, by the fingerprint of their pass. Set only while the data cannot change."""

    def get_or_compute[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        if key not in self._cache:
            with self._lock:
                if key not in self._cache:
                    self._cache[key] = compute()
        value: T = self._cache[key]
        return value

    def with_columns(self, table: ColumnTable, panel: PanelSpec) -> Partition:
        """Return a copy that also has the columns of `table`. The cache is kept if `panel` is unchanged."""
        cache = self._cache if panel == self.panel else {}
        return Partition(ColumnTable({**table.columns, **self.columns}, self.row_count), panel, cache)

    def __reduce__(self) -> tuple[Any, ...]:
        return Partition, (ColumnTable(self.columns, self.row_count), self.panel, self._cache)


class RowRange(NamedTuple):
    partition: Partition
    start: int
    stop: int
    encodings: Mapping[str, Any]
    """The fitted levels of each factor and parameters of each transform, by the code of its expression."""

    @property
    def row_count(self) -> int:
        return self.stop - self.start

    @property
    def row_slice(self) -> slice:
        return slice(self.start, self.stop)

    @property
    def full_range(self) -> RowRange:
        return RowRange(self.partition, 0, self.partition.row_count, self.encodings)
