"""The file context of a text column, which resolves ambiguous formats and locates errors."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import polars as pl

from betahat.errors import BetahatError
from betahat.io.read_options import ReadOptions


class CellError(BetahatError):
    """A cell does not match its column's type, or is ambiguous."""

    column = ""


class KeyTypeError(CellError):
    """A batch contradicts the type that was inferred for a key from the first rows. A full scan can resolve it."""


class ParseContext(NamedTuple):
    read_options: ReadOptions = {}  # noqa: RUF012
    file: str = ""
    decimal_mark: str | None = None
    """The decimal mark inferred from the first rows of all columns."""
    is_point_ambiguous: bool = False
    """Whether 1.234 may mean 1234, as in a semicolon-separated file."""
    header_line: int | None = None
    rows_before: int = 0
    column: str = ""
    """The column name. The series is unnamed, since Polars interprets a name such as ^x$ as a pattern."""

    @property
    def markers(self) -> list[str]:
        """The values of `missing=`."""
        return [*cast(Sequence[str], self.read_options.get("missing", ()))]

    def build_cell_error(self, cells: pl.Series, is_invalid: pl.Series, cause: str) -> CellError:
        """Build the error for the first cell at which `is_invalid` is True."""
        index = int(is_invalid.arg_true()[0])
        row = self.rows_before + index + 1
        line = "" if self.header_line is None else f" (line {self.header_line + row})"
        file = f" of {self.file!r}" if self.file else ""
        text = cells[index].strip()[:60]
        error = CellError(f"Column {self.column!r} has {text!r} in row {row}{line}{file}, {cause}")
        error.column = self.column
        return error
