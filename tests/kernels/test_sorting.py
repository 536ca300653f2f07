"""Indirect sorting, on both sides of the length at which indices are packed into the values."""

import numpy as np
import pytest

from betahat.kernels.sorting import MIN_PACKED_LENGTH, sort_with_indices

GENERATORS = {
    "normal": lambda rng, size: rng.normal(size=size),
    "ties and signed zeros": lambda rng, size: rng.normal(size=size).round(),
    "large offset": lambda rng, size: rng.normal(size=size) - 1e14,
    "extreme": lambda rng, size: rng.choice([-1.7976931348623157e308, -5e-324, 0, 5e-324, 1.7e308], size),
    "wide integers": lambda rng, size: 2**62 + rng.integers(0, 1000, size),
    "float32": lambda rng, size: rng.random(size, np.float32),
    "boolean": lambda rng, size: rng.random(size) < 0.5,
    "strided": lambda rng, size: rng.normal(size=(size, 2))[:, 0],
}


@pytest.mark.parametrize("size", [MIN_PACKED_LENGTH - 1, MIN_PACKED_LENGTH])
@pytest.mark.parametrize("name", GENERATORS)
def test_sort_with_indices_agrees_with_numpy(name, size):
    values = GENERATORS[name](np.random.default_rng(0), size)
    sorted_values, order = sort_with_indices(values)
    np.testing.assert_array_equal(sorted_values, np.sort(values))
    np.testing.assert_array_equal(values[order], sorted_values)
    np.testing.assert_array_equal(np.sort(order), np.arange(size))
