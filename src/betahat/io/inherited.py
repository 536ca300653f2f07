"""Open new data with the read options of the data that a model was fitted to."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import filterfalse
from typing import Any, cast

from betahat.errors import BetahatError
from betahat.io.opening import Data, open_source
from betahat.io.paths import expand_user_path
from betahat.io.read_options import ReadOptions, validate_read_options
from betahat.io.remote import is_url
from betahat.io.source import Source

_VALUE_OPTIONS = ("missing", "decimal", "date_order")
"""With `text`, these describe values, so they apply to any file or frame."""
_FORMAT_OPTIONS = ("separator", "encoding", "sheet", "dataset")
"""These describe a file, but cannot drop its rows."""


def open_with_inherited_options(
    data: Data, overrides: ReadOptions, training_source: Source, required_names: Sequence[str]
) -> Source:
    """Open `data` with the read options of `training_source`, updated with `overrides`.

    The value options always apply. The training files themselves get every option. Any other file gets the first of
    `_iter_safe_layouts` under which it has the columns `required_names`.
    """
    inherited_options: dict[str, Any] = dict(training_source.read_options or {})
    explicit_options = validate_read_options(overrides)
    value_options = _select_options(inherited_options, _VALUE_OPTIONS)
    if text_names := [name for name in inherited_options.get("text", ()) if name in required_names]:
        value_options["text"] = text_names

    def open_with_layout(layout: dict[str, Any]) -> Source:
        return open_source(data, cast(ReadOptions, {**layout, **value_options, **explicit_options}))

    layout = _select_options(inherited_options, (*_FORMAT_OPTIONS, "header_row", "skip_footer", "column_names"))
    if layout and _can_reopen(data):
        # A URL is recorded without its query string, so it does not identify a file.
        training_paths = set(filterfalse(is_url, training_source.paths))
        with suppress(BetahatError):
            source = open_with_layout(layout)
            if source.paths and training_paths.issuperset(source.paths):
                return source
        for candidate in _iter_safe_layouts(layout):
            with suppress(BetahatError):  # the options may not apply to this file's format
                source = open_with_layout(candidate)
                if set(required_names).issubset(source.names):
                    return source
    return open_with_layout({})


def _iter_safe_layouts(layout: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the subsets of `layout` that cannot drop data rows of another file. None includes skip_footer."""
    file_format = _select_options(layout, _FORMAT_OPTIONS)
    if file_format:
        yield file_format
    yield {}
    # The names found at header_row confirm that it is the header, unless column_names replaces them.
    if layout.get("header_row") == 0 or ("header_row" in layout and "column_names" not in layout):
        yield file_format | _select_options(layout, ("header_row", "column_names"))


def _select_options(options: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    return {name: options[name] for name in names if name in options}


def _can_reopen(data: Data) -> bool:
    """Whether `data` is a path that can be read more than once, unlike standard input or a pipe."""
    return isinstance(data, str | os.PathLike) and data != "-" and not expand_user_path(os.fspath(data)).is_fifo()
