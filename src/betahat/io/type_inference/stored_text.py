"""Text columns of data frames and typed formats, which are parsed only where a model needs numbers or dates."""

import polars as pl

from betahat.io.type_inference.context import ParseContext
from betahat.io.type_inference.numbers import NUMBER_OR_DATE
from betahat.io.type_inference.rules import (
    MAX_NUMERIC_LEVELS,
    UNKNOWN_TYPE,
    ColumnUse,
    InferredType,
    infer_and_convert,
    mask_missing_codes,
)


def contains_numeric_text(labels: pl.Series, row_count: int) -> bool:
    """Whether the distinct `labels` are numbers stored as text. A few distinct integers count as labels."""
    head = labels[:200].to_list()
    if all(map(_is_integer, head)) and all(map(_is_integer, labels[200:5000].to_list())):
        return len(labels) > max(MAX_NUMERIC_LEVELS, row_count / 2)
    return 4 * sum(bool(NUMBER_OR_DATE.match(text)) for text in head) >= len(head) > 0


def convert_stored_column(
    column: pl.Series, use: ColumnUse, context: ParseContext, known_type: InferredType = UNKNOWN_TYPE
) -> tuple[pl.Series, InferredType]:
    """As `infer_and_convert`, but labels are returned without normalization."""
    if column.dtype != pl.String and not (use == "time" and isinstance(column.dtype, pl.Categorical | pl.Enum)):
        return mask_missing_codes(column, context), known_type
    texts = column.cast(pl.String)
    if known_type.kind not in (None, "text") or (not known_type.kind and _needs_inference(texts, use)):
        converted, column_type = infer_and_convert(texts, use, context, known_type)
        if column_type.kind == "number" or (column_type.kind == "date" and use == "time"):
            return converted, column_type
    if markers := context.markers:
        column = column.set(texts.is_in(markers), None)
    return column, InferredType("text")


def _is_integer(text: str) -> bool:
    return text.removeprefix("-").isdecimal()


def _needs_inference(texts: pl.Series, use: ColumnUse) -> bool:
    return use == "time" or (use == "value" and contains_numeric_text(texts.drop_nulls().unique(), len(texts)))
