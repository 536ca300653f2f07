"""Write files atomically and never over an input, and escape text for output."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import polars as pl

from betahat.errors import BetahatError, escape_control_characters
from betahat.io.source import UNKNOWN_PATH

PathLike = str | os.PathLike[str]

_DOCUMENT_SIGNATURES = (b"\x89PNG\r\n", b"%PDF-", b'{"format":"betahat')
"""The first bytes of a PNG image, a PDF document and a saved fit."""
_DOCUMENT_SUFFIXES = {".docx", ".htm", ".html", ".jpeg", ".jpg", ".md", ".svg", ".tex", ".typ"}


def validate_output_path(path: PathLike) -> str:
    """Return `path` as a string, or raise `BetahatError` if it is not a valid path."""
    if not isinstance(path, str | os.PathLike) or "\0" in (name := os.fspath(path)):
        raise BetahatError(f"{path!r} cannot name a file. Pass a path, as a str or a Path.")
    return name


@contextmanager
def write_atomically(path: PathLike, inputs: Iterable[PathLike] = ()) -> Iterator[Path]:
    """Yield a temporary path with the suffix of `path`, and rename it to `path` if the block succeeds.

    Args:
        path: The output file. A symbolic link is followed, and an existing file keeps its permissions.
        inputs: Files that must not be replaced. `UNKNOWN_PATH` stands for any file that may hold data.
    """
    name = validate_output_path(path)
    target = Path(os.path.realpath(os.path.expanduser(name)))  # noqa: PTH111
    temporary_path = target.parent / f".betahat-{os.urandom(6).hex()}{target.suffix}"
    try:
        mode = 0o666
        if target.exists():
            _check_replaceable(name, target, list(inputs))
            mode = target.stat().st_mode
        temporary_path.touch(mode, exist_ok=False)
        yield temporary_path
        if target.exists():
            temporary_path.chmod(target.stat().st_mode)
        temporary_path.replace(target)
    except (OSError, pl.exceptions.ComputeError) as error:  # Polars wraps the I/O errors of its Parquet writer
        cause = getattr(error, "strerror", None) or error
        raise BetahatError(f"Cannot write {name!r}: {cause}. Choose another path.") from error
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def _check_replaceable(name: str, target: Path, inputs: list[PathLike]) -> None:
    known_inputs = [Path(path) for path in inputs if path != UNKNOWN_PATH]
    if any(path.exists() and target.samefile(path) for path in known_inputs):
        raise BetahatError(f"{name!r} is the input, and is never overwritten. Choose another name.")
    if not target.is_file():
        raise BetahatError(f"Cannot write {name!r}: it is not an ordinary file. Choose another name.")
    if not os.access(target, os.W_OK):
        raise BetahatError(f"Cannot write {name!r}: it is read-only. Choose another name.")
    if UNKNOWN_PATH in inputs and _is_possible_input(target):
        raise BetahatError(
            f"{name!r} exists, and betahat cannot tell whether it is the input: the files of this LazyFrame or Dask "
            "frame cannot be listed. Choose another name, or delete the file first if the query does not read it."
        )


def _is_possible_input(path: Path) -> bool:
    """Whether a query could read the file: any non-empty file that is not a document, an image or a saved fit."""
    if path.suffix.lower() in _DOCUMENT_SUFFIXES:
        return False
    with path.open("rb") as file:
        header = file.read(max(map(len, _DOCUMENT_SIGNATURES)))
    return bool(header) and not header.startswith(_DOCUMENT_SIGNATURES)


def escape_controls(frame: pl.DataFrame) -> pl.DataFrame:
    """Apply `escape_control_characters` to the column names and text values of `frame`."""

    def escape_column(column: pl.Series) -> pl.Series:
        candidates = column.filter(column.str.contains(r"[\p{C}\p{Zl}\p{Zp}]")).unique()
        return column.replace({text: escape_control_characters(text) for text in candidates})

    text_columns = frame.select(_select_text_columns())
    return frame.with_columns(map(escape_column, text_columns)).rename(escape_control_characters)


def escape_csv_formula(text: str) -> str:
    """Prefix an apostrophe if a spreadsheet would run `text` as a formula (CSV injection)."""
    return "'" + text if text.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r")) else text


def escape_csv_frame(frame: pl.DataFrame) -> pl.DataFrame:
    """Apply the rule of `escape_csv_formula` to the column names and text values of `frame`."""
    escaped = _select_text_columns().str.replace(r"^( *[=+\-@\t\r])", "'$1")
    return frame.with_columns(escaped).rename(escape_csv_formula)


def _select_text_columns() -> pl.Expr:
    return pl.col(pl.String, pl.Categorical, pl.Enum).cast(pl.String)
