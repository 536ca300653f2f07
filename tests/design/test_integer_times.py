"""`period=` on integer times, and times that are never one period apart."""

from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest

import betahat as bh

MONTHS = [100 * year + month for year in range(2000, 2004) for month in range(1, 13)]


def build_series(times):
    x, y = np.random.default_rng(0).normal(size=(2, len(times)))
    return pl.DataFrame({"t": times, "x": x, "y": y, "index": np.arange(len(times))})


def encode_dates(pattern, step, count):
    return [int(format(date(2019, 12, 2) + timedelta(step * index), pattern)) for index in range(count)]


def list_weeks(week_counts):
    return [100 * year + week for year, count in week_counts.items() for week in range(1, count + 1)]


@pytest.mark.parametrize(
    ("times", "period"),
    [
        (MONTHS, "month"),
        ([float(month) for month in MONTHS], "month"),
        (encode_dates("%G%V", 7, 400), "week"),
        (list_weeks({2017: 52, 2018: 52, 2019: 52}), "week"),
        (list_weeks({2013: 52, 2014: 53, 2015: 52, 2016: 52}), "week"),
        ([10 * year + quarter for year in range(2000, 2010) for quarter in range(1, 5)], "quarter"),
        (encode_dates("%Y%m%d", 1, 100), "day"),
        (encode_dates("%Y%j", 1, 100), "day"),
    ],
)
def test_date_codes_are_consecutive_across_year_ends(times, period):
    data = build_series(times)
    fit = bh.ols("y ~ lag(x)", data, time="t", period=period)
    assert fit.nobs == len(times) - 1
    assert fit.coef["lag(x)"] == pytest.approx(np.polyfit(data["x"][:-1], data["y"][1:], 1)[0])
    with pytest.raises(bh.BetahatError, match="period="):
        bh.ols("y ~ lag(x)", data, time="t")


def test_absent_iso_week_53_is_a_gap_or_ambiguous():
    data = build_series(encode_dates("%G%V", 7, 400)).filter(pl.col("t") != 202053)
    assert bh.ols("y ~ lag(x)", data, time="t", period="week").nobs == len(data) - 2  # 202653 shows the calendar
    with pytest.raises(bh.BetahatError, match="without 202053"):
        bh.ols("y ~ lag(x)", data.head(100), time="t", period="week")


@pytest.mark.parametrize(
    ("start", "period"), [(18262, "month"), (43831, "week"), (600, "quarter"), (600, "year"), (1_700_000_000, "day")]
)
def test_counter_cannot_be_converted_to_another_period(start, period):
    data = build_series(start + np.arange(60))
    assert bh.ols("y ~ lag(x)", data, time="t").nobs == 59
    for fit_function in (
        lambda: bh.ols("y ~ lag(x)", data, time="t", period=period),
        lambda: bh.ols("y ~ x", data, time="t", period=period, vcov="NW"),
        lambda: bh.rolling("y ~ x", data, 10, time="t", period=period),
        lambda: bh.fama_macbeth("y ~ 1", data, "t", period=period),
    ):
        with pytest.raises(bh.BetahatError, match="cannot be applied"):
            fit_function()


@pytest.mark.parametrize(("start", "period"), [(18262, "day"), (1950, "year"), (200_001, None)])
def test_counter_accepts_its_native_period(start, period):
    assert bh.ols("y ~ lag(x)", build_series(start + np.arange(40)), time="t", period=period).nobs == 39


def test_period_requires_time():
    with pytest.raises(bh.BetahatError, match="time="):
        bh.ols_by("y ~ x", build_series(MONTHS), by="t", period="year")


@pytest.mark.parametrize("invalid_code", [999999, 0, -99, 200113])
def test_where_excludes_invalid_codes(invalid_code):
    data = build_series([*MONTHS, invalid_code, invalid_code])
    for fit_function in (
        lambda data, **options: bh.ols("y ~ lag(x)", data, **options),
        lambda data, **options: bh.ols("y ~ x", data, vcov=bh.NeweyWest(3), **options),
        lambda data, **options: bh.ols("y ~ x", data, vcov=bh.DriscollKraay(3), **options),
        lambda data, **options: bh.rolling("y ~ x", data, 15, vcov=bh.NeweyWest(2), **options),
        lambda data, **options: bh.fama_macbeth("y ~ 1", data, lags=2, **options),
    ):
        expected = fit_function(data.head(48), time="index").tidy()["std_error"].drop_nulls()
        actual = (
            fit_function(data, time="t", period="month", where=f"t != {invalid_code}").tidy()["std_error"].drop_nulls()
        )
        assert actual.to_list() == pytest.approx(expected.to_list())
        with pytest.raises(bh.BetahatError, match=f"{invalid_code} is not a valid"):
            fit_function(data, time="t", period="month")
        with pytest.raises(bh.BetahatError, match="period="):
            fit_function(data, time="t")


@pytest.fixture
def five_yearly_panel():
    return build_series(1970 + 5 * (np.arange(120) % 10)).with_columns(firm=pl.col("index") // 10)


@pytest.mark.parametrize(
    "fit_function",
    [
        lambda data, **options: bh.ols("y ~ lag(x)", data, **options),
        lambda data, **options: bh.ols("diff(y) ~ x", data, **options),
        lambda data, **options: bh.ols("y ~ x", data, vcov=bh.NeweyWest(2), **options),
        lambda data, **options: bh.ols("y ~ x", data, vcov="DK", **options),
        lambda data, **options: bh.ols_by("y ~ x", data, by="firm", vcov="NW", **options),
        lambda data, **options: bh.fama_macbeth("y ~ x", data, lags=2, **options),
    ],
)
def test_five_yearly_data_require_observed_periods(five_yearly_panel, fit_function):
    with pytest.raises(bh.BetahatError, match='period="observed"'):
        fit_function(five_yearly_panel, unit="firm", time="t")
    expected = fit_function(five_yearly_panel.with_columns(pl.col("t") // 5), unit="firm", time="t")
    assert fit_function(five_yearly_panel, unit="firm", time="t", period="observed").tidy().equals(expected.tidy())


def test_five_yearly_data_allow_a_lag_of_five_and_no_hac_lags(five_yearly_panel):
    assert bh.ols("y ~ lag(x, 5)", five_yearly_panel, unit="firm", time="t", vcov=bh.NeweyWest(0)).nobs == 108


def test_time_step_is_measured_within_units(five_yearly_panel):
    staggered = five_yearly_panel.with_columns(pl.col("t") + pl.col("firm"))
    with pytest.raises(bh.BetahatError, match="within a unit"):
        bh.ols("y ~ x", staggered, unit="firm", time="t", vcov=bh.NeweyWest(2))


def test_serial_tests_name_observed_periods(five_yearly_panel):
    fit = bh.ols("y ~ x", five_yearly_panel, unit="firm", time="t")
    assert 'period="observed"' in " ".join(str(fit.diagnostics()).split())


@pytest.mark.parametrize("row_count", [30_000, 230_000])
@pytest.mark.parametrize("descending", [False, True])
def test_long_counter_is_not_a_date_code(row_count, descending):
    data = build_series(np.arange(row_count)).sort("t", descending=descending)
    assert bh.ols("y ~ lag(x)", data, time="t").nobs == row_count - 1
