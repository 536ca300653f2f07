"""Values that are representable in float32 by coincidence count as exact; values rounded to float32 do not."""

import numpy as np
import polars as pl
import pytest

import betahat as bh

PAIRS = [(20200102.0, 20200104.0), (2459000.5, 2459000.75), (1.7e9 + 128, 1.7e9 + 256), (-20200102.0, -20200104.0)]


def make_data(low, high):
    rng = np.random.default_rng(0)
    is_high = rng.random(120) < 0.3
    columns = {"y": is_high + rng.normal(size=120), "day": np.where(is_high, high, low), "g": np.arange(120) % 2}
    return pl.DataFrame(columns | {"t": np.arange(120)})


def compute_slope(data):
    return np.polyfit(data["day"] - data["day"][0], data["y"], 1)[0]


@pytest.mark.parametrize(("low", "high"), PAIRS)
def test_two_adjacent_large_values_are_not_constant(low, high):
    data = make_data(low, high)
    expected = compute_slope(data)
    assert bh.ols("y ~ day", data).coef["day"] == pytest.approx(expected, rel=1e-9)
    assert bh.ols("y ~ day", data.lazy(), stream=True).coef["day"] == pytest.approx(expected, rel=1e-9)
    assert bh.rolling("y ~ day", data, 120, time="t").coef["day"][-1] == pytest.approx(expected, rel=1e-9)
    by_group = [*map(compute_slope, data.partition_by("g"))]
    np.testing.assert_allclose(bh.ols_by("y ~ day", data, "g").coef["day"], by_group, rtol=1e-9)


@pytest.mark.parametrize("formula", ["y ~ factor(g) + day", "y ~ day | g"])
def test_dates_vary_within_years(formula):
    data = make_data(*PAIRS[0]).with_columns(pl.col("day") + 10_000 * pl.col("g"))
    expected = compute_slope(data.select(pl.col(name) - pl.col(name).mean().over("g") for name in ("y", "day")))
    assert bh.ols(formula, data).coef["day"] == pytest.approx(expected, rel=1e-9)


def test_large_float32_total_is_still_collinear_with_its_parts():
    rng = np.random.default_rng(0)
    a, b = rng.normal(5e7, 1e6, (2, 200))
    data = pl.DataFrame({"a": a, "b": b, "total": a + b}).cast(pl.Float32).with_columns(y=rng.normal(size=200))
    assert bh.ols("y ~ a + b + total", data).notes == ("Dropped total: collinear with a and b.",)
