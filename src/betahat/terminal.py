"""Transient output, shown only on a terminal or in a notebook."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO


def get_interactive_output() -> TextIO | None:
    if type(sys.stdout).__module__.startswith("ipykernel"):  # a notebook shows standard error in red
        return sys.stdout
    with suppress(AttributeError, ValueError):  # standard error may be None, closed, or a logger's adapter
        return sys.stderr if sys.stderr.isatty() else None
    return None


@contextmanager
def show_status(message: str) -> Iterator[None]:
    """Show a one-line `message`, and erase it on exit."""
    if (output := get_interactive_output()) is None:
        yield
        return
    print(f"\r{message}", end="", file=output, flush=True)
    try:
        yield
    finally:
        print(f"\r{' ' * len(message)}\r", end="", file=output, flush=True)
