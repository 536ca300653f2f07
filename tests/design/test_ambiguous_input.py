"""Time values and formulas that are ambiguous, so that one interpretation would give a wrong fit."""

import re
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest

import betahat as bh


def make_data(times):
    y, x, p, z = np.random.default_rng(0).normal(size=(4, len(times)))
    return pl.DataFrame({"y": y, "x": x, "p": p, "z": z, "t": times})


def make_codes(start, step, pattern, count=100):
    return [int((datetime.fromisoformat(start) + index * step).strftime(pattern)) for index in range(count)]


@pytest.mark.parametrize("start", ["1995-11-20", "1999-11-20", "2000-02-01", "2005-03-01", "2020-01-01", "2023-11-20"])
@pytest.mark.parametrize("period", [None, "day", "week", "year"])
def test_two_digit_years_are_rejected(start, period):
    data = make_data(make_codes(start, timedelta(days=1), "%y%m%d"))
    with pytest.raises(bh.BetahatError, match="YYMMDD codes"):
        bh.ols("y ~ lag(x)", data, time="t", period=period)


def test_months_with_two_digit_years_are_rejected():
    data = make_data([year * 100 + month for year in range(90, 95) for month in range(1, 13)])
    with pytest.raises(bh.BetahatError, match="YYMM codes"):
        bh.ols("y ~ lag(x)", data, time="t")


@pytest.mark.parametrize("pattern", ["%Y%m%d%H", "%Y%m%d%H%M", "%Y%m%d%H%M%S"])
def test_timestamp_codes_need_a_period(pattern):
    hourly = make_data(make_codes("2020-12-30", timedelta(hours=1), pattern))
    with pytest.raises(bh.BetahatError, match='"observed"'):
        bh.ols("y ~ lag(x)", hourly, time="t")
    assert bh.ols("y ~ lag(x)", hourly, time="t", period="observed").nobs == 99
    daily = make_data(make_codes("2020-12-01 16:00", timedelta(days=1), pattern))
    assert bh.ols("y ~ lag(x)", daily, time="t", period="day").nobs == 99


@pytest.mark.parametrize("start", [101, 1912, 1999, 10_101, 21_101, 950_101, 1_609_010_100])
@pytest.mark.parametrize("count", [20, 500, 5000])
def test_counters_are_not_read_as_codes(start, count):
    assert bh.ols("y ~ lag(x)", make_data(np.arange(start, start + count)), time="t").nobs == count - 1


@pytest.mark.parametrize(
    "where",
    ["t >= 2010-1", "t>2010/1 & x > 0", "(t <= 2010/12)", "2010-1 <= t", "t in [2010-1, 2010-2]", "t > (2010/12)"],
)
def test_unquoted_months_are_rejected(where):
    with pytest.raises(bh.BetahatError, match="unquoted date"):
        bh.ols("y ~ x", make_data(range(50)), where=where)


@pytest.mark.parametrize("expression", ["2020-10*200", "(2020-10)/100", "40000 * 1/2000", "2032-12 - 2000"])
def test_arithmetic_within_an_operand_is_evaluated(expression):
    fit = bh.ols("y ~ x", make_data(range(50)), where=f"t <= {expression}")
    assert fit.nobs == 21


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("y ~ x + p | x + z", "y ~ x | p ~ z"),
        ("y ~ p + t + I(t^2) | z + t + I(t^2)", "y ~ t + I(t^2) | p ~ z"),
        ("y ~ x + p + factor(t) | x + z + factor(t)", "y ~ x + factor(t) | p ~ z"),
        ("y ~ x + p | . - p + z", "y ~ x | p ~ z"),
        ("y ~ x | p | z", "y ~ x | p ~ z"),
        ("y ~ p | z", "y ~ x | p ~ z"),
    ],
)
def test_ivreg_formula_error_suggests_native_syntax(formula, expected):
    with pytest.raises(bh.BetahatError, match=re.escape(expected)):
        bh.ols(formula, make_data(np.arange(50) % 5))


@pytest.mark.parametrize("formula", ["y ~ x + t | t", "y ~ x * t | t + (z > 0)", "y ~ x + factor(t) | t + (z > 0)"])
def test_absorbed_regressors_are_dropped_where_ivreg_does_not_apply(formula):
    assert any("absorbed" in note for note in bh.ols(formula, make_data(np.arange(50) % 5)).notes)


@pytest.mark.parametrize("year_type", [pl.Int64, pl.Float64])
def test_absorbed_regressor_with_integer_keys_is_not_read_as_ivreg(year_type):
    firms = np.arange(50) // 5
    years = np.arange(50) % 5
    data = make_data(years).with_columns(firm=firms, year=pl.Series(years, dtype=year_type))
    regressors = np.column_stack([data["x"], np.eye(10)[firms], np.eye(5)[years]])
    expected, *_ = np.linalg.lstsq(regressors, data["y"].to_numpy())
    fit = bh.ols("y ~ x + year | firm + year", data)
    assert fit.coef["x"] == pytest.approx(expected[0], rel=1e-10)
    assert any("year" in note and "absorbed" in note for note in fit.notes)


def test_group_without_consecutive_periods_gets_null_errors():
    data = make_data([*range(1950, 1990), *range(1800, 2000, 5)]).with_columns(g=np.repeat(["annual", "sparse"], 40))
    fits = bh.ols_by("y ~ x", data, "g", time="t", vcov="NeweyWest")
    expected = bh.ols("y ~ x", data[:40], time="t", vcov="NeweyWest").tidy()["std_error"][1]
    assert fits.std_error["x"].to_list() == [pytest.approx(expected), None]
    assert fits.glance()["note"].str.contains("adjacent periods").to_list() == [None, True]
    assert bh.ols_by("y ~ x", data, "g", time="t", vcov=bh.NeweyWest(0)).std_error["x"].null_count() == 0


def test_window_without_consecutive_periods_gets_null_errors():
    data = make_data([*range(30), *range(31, 90, 2)])
    errors = bh.rolling("y ~ x", data, 20, time="t", min_obs=5, vcov="NeweyWest").std_error
    # The last consecutive periods are 28 and 29, and the window that ends at 47 is the last to contain both.
    assert errors.filter(pl.col("x").is_not_null())["t"].max() == 47
