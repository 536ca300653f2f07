"""Read a sheet at full precision. Each fastexcel call parses the sheet again, so calls are minimized."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import polars as pl

from betahat.errors import BetahatError, import_extra, suggest_choice
from betahat.io.formats.rows import Row
from betahat.io.type_inference.numbers import infer_decimal_mark


@contextmanager
def suppress_warnings() -> Iterator[None]:
    """Without a handler, the library's warning about each empty column would be printed."""
    logger = logging.getLogger("fastexcel")
    logger.addHandler(handler := logging.NullHandler())
    try:
        yield
    finally:
        logger.removeHandler(handler)


def find_sheet(workbook: Any, sheet: str | int, file_name: str) -> str:
    names: list[str] = workbook.sheet_names
    names_by_key = {str(number): name for number, name in enumerate(names, 1)}
    names_by_key |= {name.casefold(): name for name in names if isinstance(sheet, str)}
    if (name := names_by_key.get(str(sheet).casefold())) is None:
        advice = suggest_choice(str(sheet), names)
        raise BetahatError(f"{file_name!r} has no sheet {sheet!r}; numbers start at 1. {advice}")
    return name


def try_read_typed_sheet(workbook: Any, sheet: str, allow_hidden: bool) -> pl.DataFrame | None:
    """Read with fastexcel's types. Return None unless row 1 names every column and none mixes text and numbers."""
    try:
        loaded_sheet = workbook.load_sheet(sheet, schema_sample_rows=None, duplicate_column_separator="\0")
        frame = pl.DataFrame(loaded_sheet)
    except import_extra("fastexcel", "excel").FastExcelError:  # a column has an error value, or types that do not mix
        return None
    if loaded_sheet.visible != "visible" and not allow_hidden:
        return None
    if pl.Float64 not in frame.dtypes or any(re.search("\0|^__UNNAMED__", name) for name in frame.columns):
        return None
    if any(cells.dtype == pl.String and cells.str.contains(r"^[-+0-9.,\s]+$").any() for cells in frame):
        return None
    if any(cells.dtype == pl.String and (cells == cells.name).any() for cells in frame):  # maybe a repeated header
        return None
    filled_counts = frame.select(pl.sum_horizontal(pl.all().is_not_null())).to_series()
    if (filled_counts < min(frame.width, 2)).any():  # the library reads "NA" as null, so a record could pass as blank
        return None
    return pl.DataFrame([*map(_narrow_dtype, frame)])


def _narrow_dtype(values: pl.Series) -> pl.Series:
    """Cast floats to integers and datetimes to dates where that is lossless. A sheet stores neither type."""
    if values.dtype not in (pl.Float64, pl.Datetime):
        return values if values.dtype in (pl.Boolean, pl.Duration) else values.cast(pl.String)
    narrowed = values.cast(pl.Int64 if values.dtype == pl.Float64 else pl.Date, strict=False)
    return narrowed if narrowed.cast(values.dtype).equals(values) else values


def read_sheet_as_text(workbook: Any, sheet: str) -> tuple[pl.DataFrame, bool]:
    """Return every cell as text, and whether the sheet is visible."""
    loaded_sheet = workbook.load_sheet(sheet, header_row=None, skip_rows=0, dtypes="string")
    return pl.DataFrame(loaded_sheet), loaded_sheet.visible == "visible"


def restore_full_precision(
    workbook: Any, sheet: str, texts: pl.DataFrame, decimal_mark: str | None
) -> tuple[pl.DataFrame, str | None]:
    """Reformat the numbers in `texts`, which fastexcel rounds to nine decimals.

    Return the cells and their decimal mark: `decimal_mark` if given, and otherwise that of numbers stored as text.
    """
    numbers = _load_sheet_as(workbook, sheet, "float")
    if decimal_mark == "," or any(text.str.contains(r"^[-+0-9.\s]+,[0-9.,]+$").any() for text in texts):
        booleans = _load_sheet_as(
            workbook, sheet, "boolean"
        )  # numeric cells convert to booleans, but numeric text does not
        numbers = pl.DataFrame(
            [number.set(boolean.is_null(), None) for number, boolean in zip(numbers, booleans, strict=True)]
        )
        text_cells = (
            text.filter(number.is_null()).drop_nulls()[:40] for text, number in zip(texts, numbers, strict=True)
        )
        decimal_mark = decimal_mark or infer_decimal_mark(chain.from_iterable(text_cells))
    columns = []
    for text, number in zip(texts, numbers, strict=True):
        is_rounded = (text.cast(pl.Float64, strict=False) != number).fill_null(False)
        full_precision = number.cast(pl.String).zip_with(is_rounded, text)
        if decimal_mark == ",":
            full_precision = full_precision.str.replace(".", ",", literal=True).zip_with(
                number.is_not_null(), full_precision
            )
        columns.append(
            full_precision.str.replace_all("\0", "", literal=True)
        )  # the library leaves these in some .xls files
    return pl.DataFrame(columns), decimal_mark


def iter_rows(cells: pl.DataFrame, start: int = 0) -> Iterator[Row]:
    for index in range(start, cells.height):
        yield ["" if cell is None else str(cell).strip() for cell in cells.row(index)]


def _load_sheet_as(workbook: Any, sheet: str, dtype: str) -> pl.DataFrame:
    return pl.DataFrame(workbook.load_sheet(sheet, header_row=None, skip_rows=0, dtypes=dtype))
