"""`log()` terms with the compiled kernels."""

import numpy as np
import polars as pl
import pytest
from support import assert_allclose, use_compiled_kernels

import betahat as bh


@pytest.mark.parametrize("dtype", [pl.Float64, pl.Float32])
def test_rows_without_a_logarithm_are_dropped_by_cause(dtype):
    rng = np.random.default_rng(1)
    x, y = rng.integers(1, 900, 600).astype(float), rng.normal(size=607)
    data = pl.DataFrame({"y": y, "x": pl.Series([0, -0.0, -3, np.inf, -np.inf, np.nan, None, *x], dtype=dtype)})
    with use_compiled_kernels():
        fit = bh.ols("y ~ log(x)", data)
    assert_allclose(fit.tidy()["estimate"], np.polyfit(np.log(x), y[7:], 1)[::-1])
    assert fit.result.least_squares.sample_statistics.dropped == {"missing x": 2, "log(x) is not finite": 5}
