"""Lags, leads, differences and event time, against joins on unit and period."""

from datetime import date

import numpy as np
import polars as pl
import pytest
from support import assert_allclose

import betahat as bh


def make_panel(seed=5):
    """Return an unbalanced panel in random row order."""
    rng = np.random.default_rng(seed)
    data = pl.DataFrame({"firm": np.repeat([*"abcdef"], 30), "t": np.tile(np.arange(30), 6)})
    data = data.with_columns(x=rng.normal(size=180), y=rng.normal(size=180))
    return data.sample(fraction=0.8, shuffle=True, seed=seed)


def join_shifted_x(data, steps):
    shifted = data.select("firm", pl.col("t") + steps, other="x")
    return data.join(shifted, on=["firm", "t"], how="left", maintain_order="left")


def assert_same_estimates(actual, expected):
    assert_allclose(actual.tidy().drop("term"), expected.tidy().drop("term"))
    assert_allclose(actual.residuals, expected.residuals)


@pytest.mark.parametrize(
    ("term", "steps", "reference_term"),
    [
        ("lag(x)", 1, "other"),
        ("lag(x, 3)", 3, "other"),
        ("lag(lag(x, 0), 2)", 2, "other"),
        ("lead(x, 2)", -2, "other"),
        ("diff(x)", 1, "I(x - other)"),
        ("diff(exp(x), k=2)", 2, "I(exp(x) - exp(other))"),
    ],
)
def test_lag_terms_follow_time_within_unit(term, steps, reference_term, kernels):
    data = make_panel()
    actual = bh.ols(f"y ~ {term}", data, unit="firm", time="t", where="t % 2 == 0")
    assert_same_estimates(actual, bh.ols(f"y ~ {reference_term}", join_shifted_x(data, steps), where="t % 2 == 0"))


def test_lags_with_disjoint_time_ranges_per_unit():
    data = make_panel().with_columns(pl.col("t") + 1000 * pl.col("firm").rank("dense").cast(int))
    data = data.with_columns(pl.when(pl.col("y") < 1).then("t"))
    assert_same_estimates(
        bh.ols("y ~ lag(x, 2)", data, unit="firm", time="t"), bh.ols("y ~ other", join_shifted_x(data, 2))
    )


def build_date_expression(step):
    return pl.lit(date(2019, 11, 4)).dt.offset_by(pl.format("{}" + step, "t"))


@pytest.mark.parametrize(
    ("time", "period"),
    [
        (build_date_expression("d"), "day"),
        (build_date_expression("w"), "week"),
        (build_date_expression("mo").dt.month_end(), "month"),
        (build_date_expression("q").cast(pl.Datetime), "quarter"),
        (build_date_expression("y"), "year"),
        (build_date_expression("mo").dt.strftime("%Y%m").cast(int), "month"),
        (build_date_expression("d").dt.strftime("%Y%m%d").cast(int), "day"),
        (build_date_expression("mo").cast(str), "month"),
        (pl.col("t") ** 3 / 7, "observed"),
    ],
)
def test_each_period_type_matches_integer_time(time, period):
    data = make_panel().with_columns(when=time)
    actual = bh.ols("y ~ lag(x)", data, unit="firm", time="when", period=period)
    assert_same_estimates(actual, bh.ols("y ~ other", join_shifted_x(data, 1)))
    with pytest.raises(bh.BetahatError, match="period="):
        bh.ols("y ~ lag(x)", data, unit="firm", time="when")


@pytest.mark.parametrize(("options", "message"), [({}, "Pass time="), ({"time": "t"}, "duplicates in time")])
def test_missing_or_duplicate_time_is_rejected(options, message):
    with pytest.raises(bh.BetahatError, match=message):
        bh.ols("y ~ lag(x)", make_panel(), **options)


def test_winsorising_ignores_missing_values():
    data = make_panel().with_columns(pl.when(pl.col("t") > 4).then("x").otherwise(np.nan))
    clipped = data.with_columns(pl.col("x").clip(*np.nanquantile(data["x"], [0.05, 0.95])))
    assert_same_estimates(bh.ols("y ~ winsor(x, 0.05)", data), bh.ols("y ~ x", clipped))


def test_event_dummies_bin_the_ends_and_keep_the_never_treated():
    since = pl.col("t") - pl.col("firm").replace_strict({"a": 9, "b": 12, "c": 20}, default=None)
    data = make_panel().with_columns(since=since, binned=since.clip(-3, 2).fill_null(-1))
    actual = bh.ols("y ~ event(since, window=[-3, 2]) | firm + t", data)
    assert actual.terms == [f"since[{k}]" for k in (-3, -2, 0, 1, 2)]
    assert_same_estimates(actual, bh.ols("y ~ factor(binned, ref=-1) | firm + t", data))


@pytest.mark.parametrize("steps", [1, 3, -2])
def test_lags_across_chunks_of_a_shuffled_panel_with_gaps(steps):
    rng = np.random.default_rng(0)
    unit, time = np.divmod(rng.permutation(200_000)[:150_000], 1_000)
    panel = pl.DataFrame({"unit": unit, "time": time, "x": rng.standard_normal(len(unit))})
    panel = panel.with_columns(y=rng.standard_normal(len(unit)))
    shifted = panel.select("unit", pl.col("time") + steps, shifted="x")
    expected = bh.ols("y ~ shifted", panel.join(shifted, on=["unit", "time"]))
    actual = bh.ols(f"y ~ lag(x, {steps})", panel, unit="unit", time="time")
    assert actual.nobs == expected.nobs
    np.testing.assert_allclose(list(actual.coef.values()), list(expected.coef.values()), rtol=1e-9)
