"""Differences of differences eliminate any number of absorbed effects, whatever the range of their codes."""

import numpy as np
import pytest

from betahat.covariance.degenerate.differencing import _difference_effects


@pytest.mark.parametrize("effect_count", [1, 2, 4])
@pytest.mark.parametrize("code_step", [1, 2**30 - 1])
def test_differences_remove_the_effects_within_each_half(effect_count, code_step):
    rng = np.random.default_rng(0)
    groups = rng.integers(0, 3, (effect_count, 400))
    halves = rng.integers(0, 2, 400)
    effects = sum(rng.normal(size=(2, 3))[halves, codes] for codes in groups)
    noise = rng.normal(size=400)
    values = np.array([effects, noise * (halves == 0), noise * (halves == 1)])

    differences, difference_halves = _difference_effects(values, halves, (groups * code_step).astype(np.int32))

    assert set(difference_halves) == {0, 1}
    np.testing.assert_allclose(differences[0], 0, atol=1e-14)
    np.testing.assert_array_equal(differences[1:] != 0, [difference_halves == 0, difference_halves == 1])
