"""Exact integer arithmetic on columns: in int64 where the result fits, and otherwise in Python integers."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from betahat import limits
from betahat.design.groups import combine_masks
from betahat.io.columns import Column

MAX_EXACT_BITS = 256
"""A larger result is computed in float64, which bounds the time and memory that a formula can take."""
_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, ":": operator.mul, "%": operator.mod, "^": operator.pow,
}  # fmt: skip


def convert_to_integers(column: Column) -> Column | None:
    """`column` with an integer dtype, or None if it holds floats. Conditions and constants such as 1e18 convert."""
    values = column.values
    if values.dtype.kind in "iuO":
        return column
    if column.exact is not None:
        return Column(column.exact, present=column.compute_valid_mask())
    if column.kind == "boolean" and (values.ndim or not np.isnan(values)):
        return Column(np.asarray(values == 1).astype(np.int8), present=column.compute_valid_mask())
    if values.ndim == 0 and values.item().is_integer() and abs(values) < 2.0**MAX_EXACT_BITS:
        return Column(np.array(int(values)))
    return None


def compute_exactly(left: Column, symbol: str, right: Column) -> Column | None:
    """`left symbol right`, or None unless the operands and the result are integers."""
    if symbol not in _OPERATORS or (first := convert_to_integers(left)) is None:
        return None
    if (second := convert_to_integers(right)) is None:
        return None
    if (bound := _bound_result(first.values, symbol, second.values)) is None or bound.bit_length() > MAX_EXACT_BITS:
        return None
    dtype = _choose_dtype(bound)
    left_values = first.values.astype(dtype, copy=False)
    right_values = second.values.astype(dtype, copy=False)
    present = combine_masks([first.present, second.present])
    if symbol == "%" and not right_values.all():
        present = combine_masks([present, right_values != 0])
        right_values = np.where(right_values == 0, 1, right_values)
    return Column(np.asarray(_OPERATORS[symbol](left_values, right_values), left_values.dtype), present=present)


def apply_sign_function(function: np.ufunc, column: Column) -> Column:
    """`np.negative` or `np.abs`. Both are exact, so floats keep their dtype; integers are widened so as not to wrap."""
    if exact := convert_to_integers(column):
        column = Column(exact.values.astype(find_common_dtype(exact), copy=False), present=exact.present)
    return Column(np.asarray(function(column.values), column.values.dtype), present=column.present)


def find_common_dtype(*columns: Column) -> Any:
    """The dtype that holds all the values of these integer columns."""
    return _choose_dtype(max(_compute_max_magnitude(column.values) for column in columns))


def widen_for_float_comparison(values: Any) -> Any:
    """NumPy rounds integers above 2^53 to compare them with floats, whereas Python compares them exactly."""
    return values.astype(object) if _compute_max_magnitude(values) > 2**53 else values


def narrow_integers(column: Column) -> Column:
    """Python integers as int64 or uint64 if they fit, and otherwise as float64, with exact keys if Int128 fits."""
    if column.values.dtype.kind != "O":
        return column
    values = column.values if column.present is None else np.where(column.present, column.values, 0)
    minimum = values.min(initial=0)
    maximum = values.max(initial=0)
    for info in (np.iinfo(np.int64), np.iinfo(np.uint64)):
        if info.min <= minimum and maximum <= info.max:
            return Column(values.astype(info.dtype), present=column.present)
    floats = np.where(True if column.present is None else column.present, values.astype(np.float64), np.nan)
    return Column(floats, present=column.present, exact=values if max(-minimum, maximum) < 2**127 else None)


def _bound_result(left: Any, symbol: str, right: Any) -> int | None:
    """An upper bound on the magnitudes of the operands and of the result. None if the result is not an integer."""
    left_bound = max(_compute_max_magnitude(left), 1)
    right_bound = max(_compute_max_magnitude(right), 1)
    if symbol == "^":
        return max(left_bound**right_bound, right_bound) if right.ndim == 0 and 1 <= right <= limits.EXPONENT else None
    if symbol == "%":
        return None if right.ndim == 0 and right == 0 else max(left_bound, right_bound)
    return left_bound + right_bound if symbol in "+-" else left_bound * right_bound


def _compute_max_magnitude(values: Any) -> int:
    if values.ndim == 0:
        return abs(int(values))
    return max(-int(values.min(initial=0)), int(values.max(initial=0)))


def _choose_dtype(magnitude: int) -> Any:
    return np.int64 if magnitude < 2**63 else object
