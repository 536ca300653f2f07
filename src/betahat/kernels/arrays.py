"""Array type aliases and allocation."""

from ctypes import addressof, c_char
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.signedinteger[Any]]
Bools = NDArray[np.bool_]
Causes = NDArray[np.uint16]
"""For each row, the code of the cause that excludes it, or 0 if the row is used."""

FEW_COLUMNS = 32
"""Below this column count, the overhead of a NumPy call exceeds its arithmetic."""
FLOAT_BYTES = 8
CACHE_LINE_BYTES = 64
CACHE_LINE_FLOATS = CACHE_LINE_BYTES // FLOAT_BYTES

_IDENTITY_MATRICES = [np.broadcast_to(np.eye(size), (size, size)) for size in range(FEW_COLUMNS)]


def get_identity_matrix(size: int) -> Floats:
    """Return an identity matrix. Small ones are shared and read-only, since allocation would dominate their use."""
    return _IDENTITY_MATRICES[size] if size < FEW_COLUMNS else np.eye(size)


def allocate_aligned_zeros(row_count: int, column_count: int) -> Floats:
    """Return a matrix of zeros that starts on a cache line boundary, so that no SIMD load straddles two lines."""
    element_count = row_count * column_count
    buffer = np.zeros(element_count + CACHE_LINE_FLOATS)
    offset = -addressof(c_char.from_buffer(buffer)) % CACHE_LINE_BYTES // FLOAT_BYTES  # Faster than `ctypes.data`.
    return buffer[offset : offset + element_count].reshape(row_count, column_count)


def round_up(value: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `value`."""
    return -(-value // multiple) * multiple


def is_sorted(values: NDArray[Any]) -> bool:
    return bool((values[:-1] <= values[1:]).all())
