"""Lags, periods and per-group transforms, against joins and window expressions in Polars."""

from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_allclose

import betahat as bh


def evaluate_term(term, data, **options):
    """Return the per-row values of `term`, recovered as fitted value plus residual with `term` as the outcome."""
    rows = bh.ols_by(f"{term} ~ 1", data, **options).augment()
    return rows[".fitted"] + rows[".residual"]


def make_panel(seed):
    rng = np.random.default_rng(seed)
    unit, t = np.indices((4, 25)).reshape(2, -1)
    x = pl.Series(rng.normal(size=100)).scatter(rng.choice(100, 8), None)
    columns = {"unit": np.array(["b", "a", "d", "c"])[unit], "t": t - 10, "x": x, "g": rng.integers(0, 3, 100)}
    return pl.DataFrame(columns).sample(fraction=0.8, shuffle=True, seed=seed)


def compute_lagged_x(data, steps):
    shifted = data.select("unit", pl.col("t") + steps, lagged="x")
    return data.join(shifted, on=["unit", "t"], how="left", maintain_order="left")["lagged"]


@settings(max_examples=15)
@given(st.integers(0, 10**6), st.integers(1, 4), st.sampled_from([pl.Int8, pl.Int64, pl.Float32]))
def test_lags_use_all_rows_of_the_unit(seed, steps, dtype):
    data = make_panel(seed)
    options = {"by": "g", "unit": "unit", "time": "t", "where": "t > -5"}
    for term, expected in (
        (f"lag(x, {steps})", compute_lagged_x(data, steps)),
        (f"lead(x, {steps})", compute_lagged_x(data, -steps)),
        (f"diff(x, {steps})", data["x"] - compute_lagged_x(data, steps)),
        ("lag(diff(x))", compute_lagged_x(data, 1) - compute_lagged_x(data, 2)),
    ):
        actual = evaluate_term(term, data.cast({"t": dtype}), **options)
        assert_allclose(actual, np.where(data["t"] > -5, expected, np.nan), atol=1e-12)


@pytest.mark.parametrize(
    ("period", "encode_time"),
    [
        ("day", lambda t: date(1970, 1, 1) + timedelta(t)),
        ("day", lambda t: int(f"{date(2020, 3, 1) + timedelta(t):%Y%m%d}")),
        ("week", lambda t: date(1970, 1, 5) + timedelta(7 * t + t % 7)),
        ("month", lambda t: date(1970 + t // 12, t % 12 + 1, 28 - t % 3)),
        ("month", lambda t: 100 * (2000 + t // 12) + t % 12 + 1),
        ("quarter", lambda t: date(1970 + t // 4, 3 * (t % 4) + 1 + t % 3, 1)),
        ("quarter", lambda t: 100 * (2000 + t // 4) + 3 * (t % 4) + 3),
        ("quarter", lambda t: 10 * (2000 + t // 4) + t % 4 + 1),
        ("year", lambda t: date(1970 + t, 1 + t % 12, 1)),
        ("year", lambda t: 1970 + t),
        ("observed", lambda t: date(2000, 1, 1) + timedelta(t**3)),
        ("observed", lambda t: t / 7),
    ],
)
def test_every_time_encoding_gives_same_lags_and_windows(period, encode_time):
    data = make_panel(1)
    data = data.with_columns(when=pl.Series([*map(encode_time, data["t"])]))
    assert_allclose(
        evaluate_term("lag(x, 2)", data, by="unit", time="when", period=period), compute_lagged_x(data, 2), atol=1e-12
    )
    actual = bh.rolling("x ~ 1", data, 5, time="when", period=period, by="unit", min_obs=1).coef["(Intercept)"]
    assert_allclose(actual, data.sort("unit", "t").select(pl.col("x").rolling_mean_by("t", "5i").over("unit"))["x"])


@settings(max_examples=10)
@given(st.integers(0, 10**6))
def test_transforms_use_their_groups_rows(seed):
    data = make_panel(seed).with_columns(g=pl.when(pl.col("t") != 3).then("g"))
    x = pl.when(pl.col("t") > -8, pl.col("g").is_not_null()).then("x")
    for term, expected in (
        ("center(x)", x - x.mean()),
        ("scale(x)", (x - x.mean()) / x.std()),
        ("winsor(x, 0.2)", x.clip(x.quantile(0.2, "linear"), x.quantile(0.8, "linear"))),
    ):
        actual = evaluate_term(term, data, by=["g", "unit"], where="t > -8")
        expected = data.select(expected.over("g", "unit")).to_series()
        assert_allclose(actual.filter(expected.is_not_null()), expected.drop_nulls(), atol=1e-12)
