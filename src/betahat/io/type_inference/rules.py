"""Infer the type of a text column and convert it. All formats and all batches share these rules."""

import re
from typing import Literal, NamedTuple

import polars as pl

from betahat.io.columns import ColumnKind
from betahat.io.common_types import MAX_EXACT_FLOAT, cast_to_text
from betahat.io.source import ColumnRole
from betahat.io.type_inference.context import CellError, KeyTypeError, ParseContext
from betahat.io.type_inference.dates import parse_dates, parse_datetime
from betahat.io.type_inference.numbers import MISSING_LABEL_MARKERS, MISSING_NUMBER_MARKERS, parse_numbers

ColumnUse = ColumnRole | Literal["any"]
"""A role in a model, or "any" when all columns are read."""
MAX_NUMERIC_LEVELS = 20
"""With more distinct values than this, numeric text is a measurement rather than a set of labels."""
MIN_DEDUPLICATION_ROWS = 20_000
_QUANTITY = r"^[<>~≈]?\s*[-+$€£¥₹]?[0-9]+(?:[.,][0-9]{3})*(?:[.,][0-9]+)?[^0-9]{0,8}$"
_UPPERCASE_CODE = re.compile("(?!YES)[A-Z]{2,5}")


class InferredType(NamedTuple):
    """The type inferred from earlier rows, to which later batches must conform."""

    kind: ColumnKind | None = None
    text_format: str | None = None
    """The decimal mark of numbers or the field order of dates; for text, "NA" if that is a label."""


UNKNOWN_TYPE = InferredType()
UPPERCASE_CODE_TYPE = InferredType("text", "NA")
ConvertedColumn = tuple[pl.Series, InferredType]


def infer_and_convert(
    column: pl.Series, use: ColumnUse, context: ParseContext, known_type: InferredType = UNKNOWN_TYPE
) -> ConvertedColumn:
    """Convert `column` to numbers, booleans, dates or labels, and return it with its type.

    Raises:
        CellError: A cell contradicts `known_type` or the rest of the column, or is ambiguous.
    """
    if column.dtype.is_numeric() and known_type.kind == "text":  # other files have non-numeric ids in this column
        column = cast_to_text(column)
    if column.dtype != pl.String:
        return mask_missing_codes(column, context), known_type._replace(kind="number") if column.count() else known_type
    if len(column) > MIN_DEDUPLICATION_ROWS and (converted := _try_convert_distinct(column, use, context, known_type)):
        return converted
    if markers := context.markers:
        column = column.set(column.str.strip_chars().is_in(markers), None)
    if context.column in (context.read_options.get("text") or ()):
        return _normalize_labels(column, frozenset([""])), InferredType("text")
    try:
        if known_type.kind in (None, "number") and (converted := _try_parse_numbers(column, use, context, known_type)):
            numbers, number_type = converted
            return mask_missing_codes(numbers, context), number_type
        if known_type.kind != "text":
            converted = _try_parse_booleans(column, context, known_type)
            if converted := converted or _try_parse_dates(column, use, context, known_type):
                return converted
    except CellError as error:
        if known_type.kind and use == "key":
            raise KeyTypeError(str(error)) from None
        if known_type.kind or use in ("value", "time") or (use == "any" and context.read_options.get("strict")):
            raise
    label_type = known_type
    if not label_type.kind:
        label_type = UPPERCASE_CODE_TYPE if _has_uppercase_codes(column) else InferredType("text")
    return _normalize_labels(column, MISSING_LABEL_MARKERS - {label_type.text_format}), label_type


def mask_missing_codes(values: pl.Series, context: ParseContext) -> pl.Series:
    """Replace the numbers that `missing=` lists with null."""
    if not (values.dtype.is_numeric() and (markers := context.markers)):
        return values
    codes = pl.Series(markers).cast(pl.Float64, strict=False).drop_nulls()
    dtype = pl.Float32 if values.dtype == pl.Float32 else pl.Float64
    is_code = values.cast(dtype).is_in(codes.cast(dtype).implode())
    if not values.dtype.is_float() and (codes.abs() >= MAX_EXACT_FLOAT).any():  # other ids round to the same float
        is_exact = values.cast(pl.Float64).abs() < MAX_EXACT_FLOAT
        is_code &= is_exact | values.cast(pl.String).is_in(markers)
    return values.zip_with(~is_code.fill_null(False), values.clear(1))


def _try_convert_distinct(
    texts: pl.Series, use: ColumnUse, context: ParseContext, known_type: InferredType
) -> ConvertedColumn | None:
    """Convert each distinct text once. Return None if most are distinct, or any is a number: then counts matter."""
    if _has_numbers(texts.head(100)):
        return None
    head = texts.head(MIN_DEDUPLICATION_ROWS)
    if head.n_unique() > 0.9 * len(head):
        return None
    distinct_texts = texts.drop_nulls().unique(maintain_order=True)
    if not 0 < 2 * len(distinct_texts) < len(texts) or _has_numbers(distinct_texts):
        return None
    try:
        values, column_type = infer_and_convert(distinct_texts, use, context, known_type)
    except CellError:  # converting the full column raises it again, with the correct row number
        return None
    if values.equals(distinct_texts, check_dtypes=True):
        return texts, column_type
    indices = texts.replace_strict(distinct_texts, pl.int_range(len(distinct_texts), eager=True), default=None)
    return values.gather(indices), column_type


def _has_numbers(texts: pl.Series) -> bool:
    return any(parse_numbers(texts, decimal_mark).count() for decimal_mark in ".,")


def _try_parse_numbers(
    texts: pl.Series, use: ColumnUse, context: ParseContext, known_type: InferredType
) -> ConvertedColumn | None:
    """Return None if the column is not numeric, or holds ids that must stay text."""
    if not known_type.kind and texts.count() and texts.str.contains("^[0-9]{4}-[0-9]{2}-[0-9]").all():
        return None  # ISO dates, on which the number parser is slow to fail
    resolved_mark = context.read_options.get("decimal") or known_type.text_format
    decimal_mark = resolved_mark or context.decimal_mark or "."
    values = parse_numbers(texts, decimal_mark)
    is_invalid = _mask_invalid_cells(texts, values)
    is_ambiguous = None
    if not resolved_mark and (is_invalid.any() or not context.decimal_mark) and _is_mark_sensitive(texts, context):
        resolved_mark = decimal_mark
        alternative_mark = "," if decimal_mark == "." else "."
        alternative_values = parse_numbers(texts, alternative_mark)
        if alternative_values.count() > values.count():
            resolved_mark = alternative_mark
            values = alternative_values
            is_invalid = _mask_invalid_cells(texts, values)
        elif alternative_values.count() == values.count() and not context.decimal_mark:
            is_ambiguous = values != alternative_values
    if is_invalid.any():
        if not (known_type.kind or _is_mostly_numeric(texts, values, is_invalid, use)):
            return None
        raise _build_invalid_cell_error(texts, is_invalid, "number", context)
    if not values.count():
        return values, known_type
    if is_ambiguous is not None and is_ambiguous.any():
        cause = 'which may have decimals or thousands. Pass decimal="." or decimal=",".'
        raise context.build_cell_error(texts, is_ambiguous, cause)
    if use in ("value", "time"):
        values = _restore_long_integers(texts, values)
    if (is_lossy := _mask_lossy_ids(texts, values, use)) is not None:
        if use != "value" and not known_type.kind:
            return None
        advice = f"To keep ids apart, write {_format_factor_term(context.column)} or pass text={[context.column]}."
        raise context.build_cell_error(
            texts, is_lossy, f"which as a number would lose leading zeros or digits. {advice}"
        )
    return values, InferredType("number", resolved_mark)


def _restore_long_integers(texts: pl.Series, values: pl.Series) -> pl.Series:
    """Return exact integers in place of float `values` if every cell is an integer and some exceed 2**53."""
    if not (values.dtype.is_float() and (values.abs() >= MAX_EXACT_FLOAT).any()):
        return values
    integers = texts.str.strip_chars().cast(pl.Int128, strict=False)
    return integers if integers.null_count() == values.null_count() else values


def _is_mark_sensitive(texts: pl.Series, context: ParseContext) -> bool:
    """Whether the parsed values may depend on the choice of decimal mark."""
    pattern = "[0-9][.,]" if context.is_point_ambiguous or context.decimal_mark == "," else "[0-9],"
    return texts.str.contains(pattern).any()


def _mask_invalid_cells(texts: pl.Series, values: pl.Series) -> pl.Series:
    """Return True where parsing `texts` gave a null in `values`, and the text is not a missing-value marker."""
    is_unparsed = values.is_null() & texts.is_not_null()
    if not is_unparsed.any():
        return is_unparsed
    stripped = texts.str.strip_chars()
    return is_unparsed & ~stripped.is_in(MISSING_NUMBER_MARKERS) & ~stripped.str.contains("^(?i)[-+]?nan$")


def _is_mostly_numeric(texts: pl.Series, values: pl.Series, is_invalid: pl.Series, use: ColumnUse) -> bool:
    """Whether the column is numeric with some invalid cells, rather than labels of which some are numbers."""
    if use == "key":
        return False
    invalid_texts = texts.filter(is_invalid).unique().str.strip_chars()
    if use == "any" and invalid_texts.str.contains("[0-9][A-Za-z]|[A-Za-z][0-9]").all():
        return False  # ids, such as CUSIPs
    if values.count() >= is_invalid.sum() or values.drop_nulls().n_unique() > len(invalid_texts):
        return True
    quantities = invalid_texts.filter(invalid_texts.str.contains(_QUANTITY))
    is_measurement = len(quantities) > MAX_NUMERIC_LEVELS or quantities.str.contains(r"[0-9][.,][0-9]").any()
    return use == "value" and is_measurement and 2 * len(quantities) > len(invalid_texts)


def _mask_lossy_ids(texts: pl.Series, values: pl.Series, use: ColumnUse) -> pl.Series | None:
    """Return True for the ids that `values` do not represent uniquely, such as 007 or 12345E10, or else None."""
    is_float = values.dtype.is_float()
    if use == "time" or (is_float and use == "value"):
        return None
    pattern = r"^\s*0[0-9]+\s*$" if values.dtype.is_integer() else r"^\s*(?:0[0-9]+|[0-9]{16,}|[0-9]{4,}E[0-9]+)\s*$"
    is_lossy = texts.str.contains(pattern)
    if use == "any" and is_float and texts.str.contains("[0-9](?:[.,]|[eE]-)[0-9]").any():
        return None
    if use == "value" and not is_lossy.any():
        return None
    if use == "value" or (use == "key" and is_float and not is_lossy.any()):
        normalized = texts.str.strip_chars().str.replace("[.,]0+$", "")
        is_lossy = normalized.is_first_distinct() & ~values.is_first_distinct() & values.is_not_null()
    return is_lossy if is_lossy.any() else None


def _try_parse_booleans(texts: pl.Series, context: ParseContext, known_type: InferredType) -> ConvertedColumn | None:
    if known_type.kind not in (None, "boolean"):
        return None
    if not known_type.kind:
        head = map(str.strip, texts.drop_nulls().head(100))
        first_text = next((text for text in head if text not in MISSING_NUMBER_MARKERS), "")
        if first_text.lower() not in ("true", "false"):
            return None
    values = texts.str.strip_chars().str.to_lowercase().replace_strict({"true": True, "false": False}, default=None)
    if (is_invalid := _mask_invalid_cells(texts, values)).any():
        raise _build_invalid_cell_error(texts, is_invalid, "boolean", context)
    return values, InferredType("boolean")


def _try_parse_dates(
    texts: pl.Series, use: ColumnUse, context: ParseContext, known_type: InferredType
) -> ConvertedColumn | None:
    """Parse with the field order that accepts more cells. Return None if most of the first cells are not dates."""
    is_lenient = use == "time"
    if known_order := context.read_options.get("date_order") or known_type.text_format:
        orders = [known_order]
    else:
        orders = ["ymd"] if texts.str.contains("^[0-9]{4}-").all() else ["dmy", "mdy"]
    if not known_type.kind:
        distinct_head = texts.drop_nulls().head(10_000).unique(maintain_order=True).head(20)
        sample = [text for text in distinct_head if text not in MISSING_NUMBER_MARKERS]
        date_count = sum(any(parse_datetime(text, order, is_lenient) for order in orders) for text in sample)
        if 2 * date_count < len(sample):
            return None
    dates_by_order = {order: parse_dates(texts, order, is_lenient) for order in orders}
    orders.sort(key=lambda order: dates_by_order[order].null_count())
    values = dates_by_order[orders[0]]
    alternative_values = dates_by_order[orders[-1]]
    if (is_invalid := _mask_invalid_cells(texts, values)).any():
        raise _build_invalid_cell_error(texts, is_invalid, "date", context)
    if values.equals(alternative_values):
        return values, InferredType("date", known_order)
    if values.count() > alternative_values.count():
        return values, InferredType("date", orders[0])
    cause = 'which may have the day or the month first. Pass date_order="dmy" or date_order="mdy".'
    raise context.build_cell_error(texts, values != alternative_values, cause)


def _build_invalid_cell_error(
    texts: pl.Series, is_invalid: pl.Series, kind: ColumnKind, context: ParseContext
) -> CellError:
    text = texts.filter(is_invalid)[0].strip()[:60]
    format_option = {"number": "decimal", "date": "date_order"}.get(kind)
    format_advice = f", check {format_option}=" if format_option and re.search("[0-9][.,/][0-9]", text) else ""
    cause = (
        f"which is not a {kind}. Correct it{format_advice}, or pass missing={[text]} if it marks a missing value. "
        f"If the column holds labels, write {_format_factor_term(context.column)} or pass text={[context.column]}."
    )
    return context.build_cell_error(texts, is_invalid, cause)


def _format_factor_term(name: str) -> str:
    return f"factor({name})" if name.isidentifier() else f"factor(`{name}`)"


def _has_uppercase_codes(texts: pl.Series) -> bool:
    """Whether all labels are codes such as DE or APAC. NA is then Namibia or North America, in later batches too."""
    if not all(map(_UPPERCASE_CODE.fullmatch, _collect_labels(texts.head(20)))):
        return False
    labels = _collect_labels(texts.unique().head(1000))
    return any(len(label) == 2 for label in labels) and all(map(_UPPERCASE_CODE.fullmatch, labels))


def _collect_labels(texts: pl.Series) -> set[str]:
    return {text.strip() for text in texts.to_list() if text} - MISSING_LABEL_MARKERS


def _normalize_labels(texts: pl.Series, missing_markers: frozenset[str]) -> pl.Series:
    """Strip whitespace, apply NFC and replace non-breaking spaces, so that these do not create separate levels."""
    labels = texts.str.strip_chars()
    if (labels.str.len_bytes() != labels.str.len_chars()).any():
        labels = labels.str.normalize("NFC").str.replace_all("\u00a0", " ", literal=True)
    return labels.set(labels.is_in(missing_markers), None)
