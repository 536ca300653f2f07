"""Parse formatted numbers: decimal commas, thousands separators, currencies and percentages."""

import re
from collections.abc import Iterable

import polars as pl

MISSING_LABEL_MARKERS = frozenset(["", ".", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", r"\N"])
"""The missing-value markers of any column."""
MISSING_NUMBER_MARKERS = MISSING_LABEL_MARKERS | {
    *("na", "n.a.", "N.A.", "#NA", "Null", "None", "NaT", "..", "...", "?", ":"),
    *("#DIV/0!", "#VALUE!", "#NUM!", "#REF!", "#NAME?", "#NULL!", "#N/A N/A", "#NV"),
    *(f".{letter}" for letter in "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_"),
}
"""The missing-value markers of number and date columns. A dash is excluded: in accounting it means zero."""

NUMBER_OR_DATE = re.compile(r"[-+−(.$€£¥₹ ]*[0-9][-+0-9.,:/'’%)$€£¥₹\sTZEe]*")
"""An approximate pattern that distinguishes numbers and dates from words."""
_UNAMBIGUOUS_DECIMAL = re.compile(
    r"[-+]?(?:[0-9]+([.,])(?:[0-9]{1,2}|[0-9]{4,})|0([.,])[0-9]+|[0-9]+[.,][0-9]{3}([.,])[0-9]{1,2})"
)
_ASCII_EQUIVALENTS = dict(zip("−–－．０１２３４５６７８９", "---.0123456789", strict=True))


def infer_decimal_mark(cells: Iterable[str]) -> str | None:
    """Return the decimal mark of the unambiguous `cells`, or None if there are none or they disagree."""
    marks = {match[match.lastindex or 0] for match in map(_UNAMBIGUOUS_DECIMAL.fullmatch, cells) if match}
    return marks.pop() if len(marks) == 1 else None


def parse_numbers(texts: pl.Series, decimal_mark: str) -> pl.Series:
    """Return Int64 if all numbers are integers, else Float64, with null where a text is not a number."""
    normalized = texts
    if decimal_mark == ",":
        normalized = texts.str.replace(".", "_", literal=True).str.replace(",", ".", literal=True)
    values = normalized.cast(pl.Float64, strict=False)
    if values.null_count() > texts.null_count():
        unparsed = texts.filter(values.is_null()).drop_nulls().unique()
        if unparsed.str.contains(r"\d").any():
            replacements = texts.replace_strict(unparsed, _normalize_numbers(unparsed, decimal_mark), default=None)
            normalized = normalized.zip_with(values.is_not_null(), replacements)
            values = normalized.cast(pl.Float64, strict=False)
    integers = normalized.cast(pl.Int64, strict=False)
    return integers if integers.null_count() == values.null_count() < len(texts) else values.fill_nan(None)


def _normalize_numbers(texts: pl.Series, decimal_mark: str) -> pl.Series:
    """Rewrite formatted numbers as float literals, with null where a text is not a number."""
    currencies = texts.str.extract("([$€£¥₹])").drop_nulls().unique()
    currency = rf"\s*[{currencies[0]}]\s*|" if len(currencies) == 1 else ""
    cleaned = (
        pl.first()
        .str.replace_all(rf"{currency}^\s+|\s+$", "")
        .str.replace_many(_ASCII_EQUIVALENTS)
        .str.replace(r"^\((.+)\)$|^(.+)-$", "-$1$2")  # negative numbers in accounting: (12) and 12-
        .str.replace(r"\s*%$", "e-2")
        .str.replace(r"(\.[0-9]+)[dD]([-+][0-9]+)$", "${1}e$2")  # a Fortran exponent
    )
    group_separator = rf"[{',' if decimal_mark == '.' else '.'}'’\s]"
    # Digits are ungrouped, in groups of three, or in Indian groups (12,34,567).
    integer = rf"[0-9]*|[1-9][0-9]{{0,2}}(?:{group_separator}[0-9]{{3}})+|[1-9][0-9]?(?:,[0-9]{{2}})+,[0-9]{{3}}"
    is_number = pl.first().str.contains(rf"^[-+]?(?:{integer})(?:[{decimal_mark}][0-9]*)?(?:[eE][-+]?[0-9]+)?$")
    literal = pl.first().str.replace_all(group_separator, "").str.replace(",", ".", literal=True)
    return texts.to_frame().select(cleaned).select(pl.when(is_number).then(literal)).to_series()
