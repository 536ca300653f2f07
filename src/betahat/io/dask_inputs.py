"""List the files that a Dask frame reads, from the tasks of its graph that have no dependencies."""

import inspect
import io
import os
import pickle
from pathlib import Path
from typing import Any

from betahat.errors import import_extra
from betahat.io.source import UNKNOWN_PATH

_READER_PACKAGES = {
    *("dask", "fsspec", "numpy", "pandas", "pyarrow"),
    *("builtins", "collections", "copyreg", "datetime", "functools", "operator", "_operator", "pathlib", "zoneinfo"),
}
"""Packages whose code opens only the paths that it is given. Other code may compute a path when it runs."""


def list_dask_paths(frame: Any) -> list[str]:
    """List the local files that `frame` reads, with `UNKNOWN_PATH` if the list may be incomplete.

    The list is complete if each task without dependencies names a file or holds data, and runs no custom code.
    """
    graph = dict(frame.__dask_graph__())
    dependencies, _ = import_extra("dask.core", "dask").get_deps(graph)
    paths: set[str] = set()
    for key, task in graph.items():
        if not dependencies[key]:
            paths |= _TaskInspector().find_paths(task)
    return sorted(paths)


class _TaskInspector(pickle.Pickler):
    """Visits every object of a task by pickling it, so it depends on no attribute of Dask's task classes."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.strings: set[str] = set()
        self.has_data = False
        self.has_custom_code = False
        pandas = import_extra("pandas", "dask")
        self.pandas_types = (pandas.DataFrame, pandas.Series)

    def find_paths(self, task: Any) -> set[str]:
        try:
            self.dump(task)
        except Exception:  # `__reduce__` may raise anything
            self.has_custom_code = True
        paths = {str(Path(text).absolute()) for text in self.strings if os.path.isfile(text)}  # noqa: PTH113
        is_complete = not self.has_custom_code and (bool(paths) or self.has_data)
        return paths if is_complete else paths | {UNKNOWN_PATH}

    def persistent_id(self, value: Any) -> str | None:
        """Record `value`. Return None to visit its contents, or a placeholder to skip them."""
        if isinstance(value, str):
            self.strings.add(value)
            return None
        if isinstance(value, self.pandas_types):
            self.has_data |= not value.empty  # an empty frame only describes a schema
            return "data"
        # Python and Cython functions have `__code__`. So does a bound method, whose instance must be visited.
        is_code = isinstance(value, type) or (hasattr(type(value), "__code__") and not inspect.ismethod(value))
        module = (value if is_code else type(value)).__module__ or ""
        package, _, _ = module.partition(".")
        if package not in _READER_PACKAGES:
            self.has_custom_code = True
            return "custom code"
        return "code" if is_code else None
