"""Lossless conversion of numbers and arrays to strict JSON, which has no NaN and no infinity."""

from typing import Any

import numpy as np

from betahat.kernels.double_double import DoubleDouble, Matrix

type JsonObject = dict[str, Any]


def serialize_array(values: Any) -> Any:
    """Convert a scalar or an array to a float or nested lists. Non-finite values become "nan", "inf" or "-inf".

    None stays None, and a DoubleDouble becomes an object with the keys "high" and "low".
    """
    if values is None:
        return None
    if isinstance(values, DoubleDouble):
        return {"high": serialize_array(values.high), "low": serialize_array(values.low)}
    array = np.asarray(values, np.float64)
    is_finite = np.isfinite(array)
    if is_finite.all():
        return array.tolist()
    elements = array.astype(object)
    elements[~is_finite] = array[~is_finite].astype(str)
    return elements.tolist()


def deserialize_array(values: Any, *expected_shape: int | None) -> Any:
    """Return a float64 array, or a scalar if `expected_shape` is empty. A length of None matches any length.

    Raises:
        ValueError: If the shape of `values` differs from `expected_shape`.
    """
    array = np.array(values, np.float64)
    if array.size == 0:  # an empty list does not record the lengths of the axes nested in it
        inner_shape = [length or 0 for length in expected_shape[array.ndim :]]
        array = array.reshape(*array.shape, *inner_shape)
    has_expected_shape = array.ndim == len(expected_shape) and all(
        expected in (None, actual) for expected, actual in zip(expected_shape, array.shape, strict=True)
    )
    if not has_expected_shape:
        raise ValueError(f"an array has the shape {array.shape}, but {expected_shape} was expected")
    return array[()]


def deserialize_matrix(values: Any, *expected_shape: int) -> Matrix:
    """Return a float64 or a double-double array, whichever was saved."""
    if isinstance(values, dict):
        high = deserialize_array(values["high"], *expected_shape)
        low = deserialize_array(values["low"], *expected_shape)
        return DoubleDouble(high, low)
    matrix: Matrix = deserialize_array(values, *expected_shape)
    return matrix


def serialize_number(value: float) -> Any:
    """Like `serialize_array`, but an int stays an int."""
    return int(value) if isinstance(value, int | np.integer) else serialize_array(value)


def deserialize_number(value: Any) -> float:
    return value if isinstance(value, int) else float(value)


def deserialize_strings(values: Any) -> tuple[str, ...]:
    return tuple(map(str, values))
