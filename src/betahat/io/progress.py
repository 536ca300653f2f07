"""Progress bars for passes over a stream, shown only on a terminal or in a notebook."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from math import inf
from threading import RLock
from time import monotonic
from typing import Any

lazy from tqdm import tqdm

from betahat.terminal import get_interactive_output

DISPLAY_DELAY_SECONDS = 1.0
REFRESH_SECONDS = 0.1
_MAX_GAP_SECONDS = 0.25
"""Passes that are at most this far apart, such as those of one fit, share one display delay."""
_busy_interval = ContextVar("busy_interval", default=(0.0, -inf))
"""The start and end times of the latest sequence of consecutive passes."""


@contextmanager
def show_progress(total: int | None, unit: str) -> Iterator[Callable[[int], object]]:
    """Yield a function that takes the number of completed units. The bar is erased on exit."""
    output = get_interactive_output()
    if output is None:
        yield lambda _: None
        return
    now = monotonic()
    start_time, end_time = _busy_interval.get()
    if now - end_time > _MAX_GAP_SECONDS:
        start_time = now
    bar = _define_bar_class()(
        total=total,
        unit=f" {unit}s",
        unit_scale=unit == "row",
        file=output,
        leave=False,
        delay=max(start_time + DISPLAY_DELAY_SECONDS - now, 0),
        mininterval=REFRESH_SECONDS,
        miniters=0,
    )
    try:
        yield lambda completed_count: bar.update(completed_count - bar.n)
    finally:
        bar.close()
        _busy_interval.set((start_time, monotonic()))


@cache
def _define_bar_class() -> Any:
    """Subclass tqdm, whose defaults start a monitor thread and fix the start method of `multiprocessing`."""

    class ProgressBar(tqdm):  # type: ignore[type-arg]
        monitor_interval = 0

    ProgressBar.set_lock(RLock())
    return ProgressBar
