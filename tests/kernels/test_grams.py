"""Compiled Gram matrices: of any width, and of groups whose rows are added one at a time or sorted first."""

import numpy as np
import pytest
from support import assert_allclose

from betahat.kernels.numba_backend.backend import NumbaBackend


@pytest.mark.parametrize("column_count", range(1, 18))
def test_gram_matches_direct_product_for_every_width_of_the_last_blocks(column_count):
    columns = np.random.default_rng(column_count).random((column_count, 603))
    transposed = np.vstack([np.ones(603), columns])
    gram = NumbaBackend().compute_gram(list(columns), np.zeros(column_count), None, None)
    assert_allclose(gram, transposed @ transposed.T, 1e-13)


@pytest.mark.parametrize("group_count", [3, 200])
def test_group_grams_match_direct_products(group_count):
    rng = np.random.default_rng(group_count)
    columns = rng.normal(size=(4, 600))
    shift = rng.normal(size=4)
    weights = rng.integers(0, 3, 600).astype(float)
    codes = rng.integers(0, group_count, 600, np.int32)
    rows = np.column_stack([np.ones(600), columns.T - shift])
    expected = np.einsum("ig,i,ij,ik->gjk", np.eye(group_count)[codes], weights, rows, rows)
    columns[0, weights == 0] = np.nan
    grams = np.zeros(expected.shape)
    NumbaBackend().add_group_grams(list(columns), shift, weights, codes, grams)
    assert_allclose(grams, expected, 1e-10)
