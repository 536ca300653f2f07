"""Support for forked worker processes.

Polars' thread pool does not survive a fork, and a child process that uses it deadlocks. In such a child, functions
marked `needs_polars_threads` run in a fresh interpreter, and Polars objects are pickled without the pool. This is the
only module that changes another library's behavior.
"""

import copyreg
import os
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, cast
lazy from inspect import isgeneratorfunction

lazy import polars as pl

from betahat.errors import BetahatError
lazy from betahat.subprocesses import call_in_subprocess

_PF_FORKNOEXEC = 0x40
"""The Linux process flag for "forked but did not exec"."""
_FLAGS_FIELD_INDEX = 6
"""The index of the flags among the fields of /proc/self/stat that follow the command name."""

_is_thread_pool_lost = False


def needs_polars_threads[F: Callable[..., Any]](function: F) -> F:
    """Decorate `function` to run in a subprocess after a fork.

    Its arguments must be positional and picklable, and what it returns or yields must be picklable.
    """

    @wraps(function)
    def call_function(*arguments: Any) -> Any:
        if not _is_thread_pool_lost:
            return function(*arguments)
        results = call_in_subprocess(call_function, arguments)
        if isgeneratorfunction(function):
            return results
        (result,) = results
        return result

    return cast(F, call_function)


def has_polars_threads() -> bool:
    """Return False in a forked child, where Polars' thread pool must not be used."""
    return not _is_thread_pool_lost


def refuse_after_fork(description: str) -> None:
    """Raise `BetahatError` in a forked child, for work that cannot be sent to a subprocess."""
    if _is_thread_pool_lost:
        raise BetahatError(
            f"Polars cannot run {description} in a forked process. Pass a path or a DataFrame, "
            'or start the workers with multiprocessing.get_context("spawn").'
        )


def _handle_fork_in_child() -> None:
    global _is_thread_pool_lost
    if hasattr(sys.modules.get("polars"), "Series"):
        _is_thread_pool_lost = True
        # Polars also pickles on its thread pool, and a worker must pickle the fit that it returns.
        copyreg.pickle(pl.Series, _reduce_series)
        copyreg.pickle(pl.DataFrame, _reduce_frame)


def _reduce_frame(frame: pl.DataFrame) -> tuple[Any, ...]:
    return type(frame), (frame.get_columns(),)


def _reduce_series(series: pl.Series) -> tuple[Any, ...]:
    dtype = series.dtype
    physical = series.to_physical() if dtype.is_temporal() or dtype.is_nested() else series
    has_numpy_dtype = physical.dtype.is_float() or (physical.dtype.is_signed_integer() and dtype != pl.Int128)
    values = physical.to_numpy() if has_numpy_dtype and not physical.null_count() else physical.to_list()
    return _rebuild_series, (series.name, values, physical.dtype, dtype)


def _rebuild_series(name: str, values: Any, physical_dtype: pl.DataType, dtype: pl.DataType) -> pl.Series:
    return pl.Series(name, values, physical_dtype).cast(dtype)


def _is_forked_process() -> bool:
    """Detect a fork that happened before betahat was imported. Only Linux reports it."""
    try:
        with open("/proc/self/stat", "rb") as file:  # noqa: PTH123
            _, _, fields = file.read().rpartition(b")")
    except OSError:
        return False
    flags = int(fields.split()[_FLAGS_FIELD_INDEX])
    return bool(flags & _PF_FORKNOEXEC)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_handle_fork_in_child)
    if "polars" in sys.modules and _is_forked_process():
        _handle_fork_in_child()
