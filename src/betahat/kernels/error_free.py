"""Error-free transformations, and arithmetic on (high, low) pairs of float64, which carry 106 significant bits.

The functions run on NumPy arrays, and on scalars inside Numba kernels. Never compile them with fastmath: reassociation
would simplify the error terms to zero.

Reference: Dekker (1971), "A floating-point technique for extending the available precision", Numerische Mathematik 18.
"""

from typing import Any

Pair = tuple[Any, Any]
_VELTKAMP_FACTOR = 2.0**27 + 1


def add_with_error(a: Any, b: Any) -> Pair:
    """Return the rounded sum and its exact rounding error (Knuth's TwoSum)."""
    total = a + b
    rounded_b = total - a
    rounded_a = total - rounded_b
    return total, (a - rounded_a) + (b - rounded_b)


def multiply_with_error(a: Any, b: Any) -> Pair:
    """Return the rounded product and its exact rounding error (Dekker's TwoProduct)."""
    product = a * b
    a_high, a_low = _split_significand(a)
    b_high, b_low = _split_significand(b)
    return product, ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low


def normalize_pair(high: Any, low: Any) -> Pair:
    """Return the rounded sum and its rounding error, which is exact if |high| ≥ |low| (FastTwoSum)."""
    total = high + low
    return total, low - (total - high)


def add_pairs(a_high: Any, a_low: Any, b_high: Any, b_low: Any) -> Pair:
    """Add two double-double numbers. The error is of order 2⁻¹⁰⁶ (|a| + |b|)."""
    total, error = add_with_error(a_high, b_high)
    return normalize_pair(total, error + (a_low + b_low))


def multiply_pairs(a_high: Any, a_low: Any, b_high: Any, b_low: Any) -> Pair:
    """Multiply two double-double numbers. The omitted term `a_low * b_low` is of order 2⁻¹⁰⁶ |ab|."""
    product, error = multiply_with_error(a_high, b_high)
    return normalize_pair(product, error + (a_high * b_low + a_low * b_high))


def _split_significand(value: Any) -> Pair:
    """Split `value` into two summands of at most 26 bits, whose products are exact (Veltkamp's splitting)."""
    scaled = _VELTKAMP_FACTOR * value
    high = scaled - (scaled - value)
    return high, value - high
