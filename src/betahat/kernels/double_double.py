"""Arrays in double-double precision, with the operators that the solver uses on float64 arrays."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from betahat.kernels import error_free
from betahat.kernels.arrays import Floats

Matrix = Any
"""A float64 array or a `DoubleDouble`. Code that takes a Matrix is written once for both precisions."""
TILE_ROWS = 192
"""`compute_inner_products` needs about 80 temporaries per entry of its result, so it works on tiles of this size."""


@dataclass(frozen=True, slots=True)
class DoubleDouble:
    """The unevaluated sum `high + low`, elementwise."""

    high: Any
    low: Any
    __array_ufunc__ = None  # NumPy then defers mixed arithmetic to the reflected operators.

    @staticmethod
    def from_value(value: Matrix) -> DoubleDouble:
        return value if isinstance(value, DoubleDouble) else DoubleDouble(value, np.zeros(np.shape(value)))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(np.shape(self.high))

    @property
    def T(self) -> DoubleDouble:
        return DoubleDouble(self.high.T, self.low.T)

    def reshape(self, *shape: int) -> DoubleDouble:
        return DoubleDouble(self.high.reshape(shape), self.low.reshape(shape))

    def __getitem__(self, index: Any) -> DoubleDouble:
        return DoubleDouble(self.high[index], self.low[index])

    def item(self, *index: int) -> DoubleDouble:
        return self[index]

    def __setitem__(self, index: Any, value: Matrix) -> None:
        value = DoubleDouble.from_value(value)
        self.high[index] = value.high
        self.low[index] = value.low

    def __float__(self) -> float:
        return float(self.high)

    def __neg__(self) -> DoubleDouble:
        return DoubleDouble(-self.high, -self.low)

    def __add__(self, other: Matrix) -> DoubleDouble:
        return DoubleDouble(*error_free.add_pairs(self.high, self.low, *_to_pair(other)))

    def __sub__(self, other: Matrix) -> DoubleDouble:
        return self.__add__(-other)

    def __rsub__(self, other: Matrix) -> DoubleDouble:
        return (-self).__add__(other)

    def __mul__(self, other: Matrix) -> DoubleDouble:
        return DoubleDouble(*error_free.multiply_pairs(self.high, self.low, *_to_pair(other)))

    __radd__ = __add__
    __rmul__ = __mul__

    def __truediv__(self, other: Matrix) -> DoubleDouble:
        other = DoubleDouble.from_value(other)
        quotient = self.high / other.high
        remainder = self - other * quotient
        return DoubleDouble(*error_free.normalize_pair(quotient, remainder.high / other.high))

    def sqrt(self) -> DoubleDouble:
        """Refine the float64 square root by one Newton step."""
        root = np.sqrt(self.high)
        remainder = self - DoubleDouble(*error_free.multiply_with_error(root, root))
        return DoubleDouble(*error_free.normalize_pair(root, remainder.high / (2 * root)))

    def scale_by_power_of_two(self, power_of_two: Any) -> DoubleDouble:
        return DoubleDouble(self.high * power_of_two, self.low * power_of_two)

    def __matmul__(self, other: Matrix) -> DoubleDouble:
        other = DoubleDouble.from_value(other)
        shape = self.shape[:-1] + other.shape[1:]
        left = self if len(self.shape) == 2 else self[None, :]
        right = other if len(other.shape) == 2 else other[:, None]
        # Slices are relative to the largest entry of a row, so first equilibrate along the summation index.
        if right.shape[1] == 1:
            scale = _compute_power_of_two_bound(right.high, 1).T
        else:
            scale = 1 / _compute_power_of_two_bound(left.high, 0)
        product = compute_inner_products(left.scale_by_power_of_two(scale), right.T.scale_by_power_of_two(1 / scale))
        return product.reshape(*shape)

    dot = __matmul__  # Callers use `dot` because, on small NumPy arrays, it takes half the time of `@`.

    def __rmatmul__(self, other: Matrix) -> DoubleDouble:
        return DoubleDouble.from_value(other) @ self


def round_to_float64(value: Matrix) -> Floats:
    """Return the nearest float64 array."""
    result: Floats = value.high if isinstance(value, DoubleDouble) else value
    return result


def stack_columns(*arrays: Matrix) -> Matrix:
    """Apply `np.column_stack` to arrays that are all float64 or all double-double."""
    if isinstance(arrays[0], DoubleDouble):
        high = np.column_stack([array.high for array in arrays])
        low = np.column_stack([array.low for array in arrays])
        return DoubleDouble(high, low)
    return np.column_stack(arrays)


def compute_inner_products(left: DoubleDouble, right: DoubleDouble) -> DoubleDouble:
    """Return `left @ right.T` in double-double, through BLAS. Axes before the last two are batch axes.

    Each row is split into slices of b bits, where 2b + log₂(n) ≤ 53 for rows of length n. The inner product of two
    such slices is exact in float64, in any order of summation. Only the last slice, a tiny remainder, is rounded.

    Reference: Ozaki, Ogita, Oishi and Rump (2012), "Error-free transformations of matrix multiplication by using fast
    routines of matrix multiplication and its applications", Numerical Algorithms 59.
    """
    left_rows = left.shape[-2]
    right_rows = right.shape[-2]
    if left_rows > TILE_ROWS:
        upper = compute_inner_products(left[..., : left_rows // 2, :], right)
        lower = compute_inner_products(left[..., left_rows // 2 :, :], right)
        return DoubleDouble(np.concatenate([upper.high, lower.high], -2), np.concatenate([upper.low, lower.low], -2))
    if right_rows > TILE_ROWS:
        transposed = compute_inner_products(right, left)
        return DoubleDouble(transposed.high.mT.copy(), transposed.low.mT.copy())

    slice_bits = (53 - left.shape[-1].bit_length()) // 2
    slice_count = 54 // slice_bits + 2
    left_slices = np.concatenate(_split_into_slices(left, slice_bits, slice_count, -1), -2)
    if right is left:
        right_slices = left_slices
    else:
        right_slices = np.concatenate(_split_into_slices(right, slice_bits, slice_count, -1), -2)
    batch_shape = left.shape[:-2]
    products = (left_slices @ right_slices.mT).reshape(*batch_shape, slice_count, left_rows, slice_count, right_rows)
    slice_axes = (-4, -2)
    return sum_double_double(
        DoubleDouble.from_value(products), slice_count**2, lambda values: values.sum(slice_axes), slice_axes
    )


def sum_double_double(
    values: DoubleDouble, term_count: int, sum_float64: Callable[[Floats], Floats], axis: Any = None
) -> DoubleDouble:
    """Apply a float64 summation to `values`, with double-double accuracy.

    Args:
        values: The summands. They are split into two slices whose sums are exact, and a tiny remainder.
        term_count: An upper bound on the number of terms in any one sum.
        sum_float64: Sums a float64 array of the shape of `values`, over all of `axis` or by group.
        axis: The axis or axes of summation, or None for all.
    """
    slices = _split_into_slices(values, 51 - term_count.bit_length(), 3, axis)
    leading, middle, remainder = map(sum_float64, slices)
    return DoubleDouble(*error_free.add_with_error(leading, middle)) + remainder


def _split_into_slices(values: DoubleDouble, slice_bits: int, slice_count: int, axis: Any) -> list[Floats]:
    """Split `values` into float64 summands of decreasing magnitude.

    In every slice but the last, the entries along `axis` are multiples of one power of two and have at most
    `slice_bits` bits. Adding and subtracting a large constant rounds them to that multiple.
    """
    rounding_constant = _compute_power_of_two_bound(values.high, axis) * (0.75 * 2.0 ** (54 - slice_bits))
    remainder = values.high
    slices = []
    for _ in range(slice_count - 1):
        leading_bits = (remainder + rounding_constant) - rounding_constant
        slices.append(leading_bits)
        remainder = remainder - leading_bits
        rounding_constant = rounding_constant * 2.0**-slice_bits
    return [*slices, remainder + values.low]


def _compute_power_of_two_bound(values: Floats, axis: Any) -> Floats:
    """Return the next power of two above the largest magnitude along `axis`, or a tiny one if all values are zero."""
    max_magnitude = np.abs(values).max(axis, keepdims=True, initial=2.0**-500)
    _, exponent = np.frexp(max_magnitude)
    result: Floats = np.ldexp(1.0, exponent)
    return result


def _to_pair(value: Matrix) -> error_free.Pair:
    return (value.high, value.low) if isinstance(value, DoubleDouble) else (value, 0.0)
