"""Descriptive statistics and simulations remain accurate when values have a large offset."""

import statistics

import numpy as np
import polars as pl
import pytest
from support import assert_allclose

import betahat as bh


@pytest.mark.parametrize(
    ("offset", "dtype"), [(2**53 - 4, pl.Int64), (2**60, pl.Int64), (-(2**63), pl.Int64), (2**64 - 99, pl.UInt64)]
)
@pytest.mark.parametrize("repeats", [1, 9000])
def test_skim_and_moments_of_large_integers(offset, dtype, repeats):
    steps = [1, 2, 4, 7, 11, 16, 22, 29] * repeats
    data = pl.DataFrame({"a": pl.Series([*(offset + step for step in steps), None], dtype=dtype), "b": [*steps, 0]})
    table = bh.skim(data, "a")
    assert_allclose(table.frame["sd"], [statistics.stdev(steps)])
    assert f"{offset + 29:,}" in str(table)
    assert table.frame["min", "max"].row(0) == (offset + 1, offset + 29)
    assert_allclose(bh.skim(data).frame["max"], [offset + 29, 29])
    moments = bh.moments(data)
    assert_allclose(moments.covariance_matrix, np.full((2, 2), statistics.variance(steps)))
    assert_allclose(moments.mean["a"], offset + statistics.mean(steps), 1e-15)


def test_skim_of_integers_spanning_int64_range():
    values = [-(2**63), 2**62, 2**63 - 1]
    assert_allclose(bh.skim({"a": np.array(values)}).frame["sd"], [statistics.stdev(values)])


@pytest.mark.parametrize("vcov", ["classical", "HC1", "HC3"])
@pytest.mark.parametrize("model", ["y = 2(x + 1000) + u", "y = 2(x + 1e8) + z + u", "y = (x + 1e4) + (x + 1e4)^2 + u"])
def test_simulate_matches_ols_with_a_large_offset(model, vcov):
    simulation = bh.simulate(model, repetitions=50, vcov=vcov, seed=1)
    expected = bh.ols(simulation.formula, simulation.data, vcov=vcov).tidy()
    assert_allclose(simulation.estimates.row(0), expected["estimate"], 1e-5)
    assert_allclose(simulation.std_errors.row(0), expected["std_error"], 1e-5)
    assert simulation.estimates.drop_nulls().height == 50


def test_simulate_rejects_terms_that_differ_only_by_an_offset():
    with pytest.raises(bh.BetahatError, match="collinear"):
        bh.simulate("y = (x + 100000) + x + u")
