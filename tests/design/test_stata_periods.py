"""`period=` on Stata's %tw, %tm, %tq, %th and %ty columns. Expected periods come from the calendar fields."""

import numpy as np
import polars as pl
import pyreadstat
import pytest
from numpy.testing import assert_allclose

import betahat as bh

PERIODS_PER_YEAR = {"%tw": 52, "%tm": 12, "%tq": 4, "%th": 2, "%ty": 1}
FIRM_COUNT = 8
PERIOD_COUNT = 12
SUPPORTED_CONVERSIONS = [
    ("%tw", "week", 52),
    ("%tw", "year", 1),
    ("%tm", "month", 12),
    ("%-tmCCYY-NN", "quarter", 4),
    ("%tm", "year", 1),
    ("%tq", "quarter", 4),
    ("%tq", "year", 1),
    ("%th", "year", 1),
    ("%ty", "year", 1),
]


def build_panel(display_format, periods_per_year, first_year=1991):
    """One row per firm and period. `step` numbers the periods, and `t` is a random Stata time within each."""
    generator = np.random.default_rng(0)
    firms, steps = np.divmod(np.arange(FIRM_COUNT * PERIOD_COUNT), PERIOD_COUNT)
    years, periods_of_year = np.divmod(steps, periods_per_year)
    units_per_year = PERIODS_PER_YEAR[display_format.replace("-", "")[:3]]
    units_per_period = units_per_year // periods_per_year
    units_of_year = periods_of_year * units_per_period + generator.integers(units_per_period, size=len(steps))
    epoch_year = 0 if display_format == "%ty" else 1960
    times = (first_year + years - epoch_year) * units_per_year + units_of_year
    x, y = generator.normal(size=(2, len(steps)))
    return pl.DataFrame({"firm": firms, "step": steps, "t": times, "x": x, "y": y})


def write_stata_file(path, frame, display_format):
    pyreadstat.write_dta(frame.to_pandas(), path, variable_format={"t": display_format})
    return path


@pytest.fixture
def monthly_path(tmp_path):
    """Quarterly observations, dated by a month."""
    return write_stata_file(tmp_path / "monthly.dta", build_panel("%tm", 4), "%tm")


@pytest.mark.parametrize("first_year", [1955, 1991])  # negative values, and %tw values from 1612 that resemble years
@pytest.mark.parametrize(("display_format", "period", "periods_per_year"), SUPPORTED_CONVERSIONS)
def test_lags_step_by_the_period(tmp_path, display_format, period, periods_per_year, first_year):
    frame = build_panel(display_format, periods_per_year, first_year)
    path = write_stata_file(tmp_path / "panel.dta", frame, display_format)
    lagged = frame.with_columns(pl.col("x").shift().over("firm")).drop_nulls()
    expected = np.polyfit(lagged["x"], lagged["y"], 1)[::-1]
    fit = bh.ols("y ~ lag(x)", path, unit="firm", time="t", period=period, where="firm >= 0")
    assert fit.nobs == lagged.height
    assert_allclose(fit.tidy()["estimate"], expected)


@pytest.mark.parametrize("vcov", [bh.NeweyWest(2), bh.DriscollKraay(2)], ids=["NeweyWest", "DriscollKraay"])
def test_hac_errors_step_by_the_period(monthly_path, vcov):
    options = {"unit": "firm", "time": "t", "period": "quarter"}
    expected = bh.ols("y ~ x", monthly_path, vcov=vcov, unit="firm", time="step", where="x < 1").tidy()["std_error"]
    fits = [
        bh.ols("y ~ x", monthly_path, vcov=vcov, where="x < 1", **options),
        bh.ols("y ~ x", monthly_path, where="x < 1").with_vcov(vcov, **options),
        bh.ols_many(["y ~ x", "y ~ 1"], monthly_path, vcov=vcov, where="x < 1", **options)["y ~ x"],
    ]
    for fit in fits:
        assert_allclose(fit.tidy()["std_error"], expected)


def test_streamed_driscoll_kraay_errors_step_by_the_period(monthly_path):
    expected = bh.ols("y ~ x", monthly_path, vcov=bh.DriscollKraay(2), time="step")
    actual = bh.ols("y ~ x", monthly_path, vcov=bh.DriscollKraay(2), time="t", period="quarter", stream=True)
    assert_allclose(actual.tidy()["std_error"], expected.tidy()["std_error"])


@pytest.mark.parametrize(
    ("fit_models", "options"),
    [
        (bh.ols_by, {"by": "firm", "vcov": bh.NeweyWest(2)}),
        (bh.rolling, {"by": "firm", "window": 6}),
        (bh.fama_macbeth, {"lags": 2}),
    ],
)
def test_grouped_fits_step_by_the_period(monthly_path, fit_models, options):
    expected = fit_models("y ~ x", monthly_path, time="step", **options).tidy()
    actual = fit_models("y ~ x", monthly_path, time="t", period="quarter", **options).tidy()
    assert_allclose(actual["estimate", "std_error"], expected["estimate", "std_error"])


def test_predictions_use_the_unit_of_the_new_file_or_else_of_the_fit(monthly_path, tmp_path):
    frame = bh.read(monthly_path)
    quarterly_frame = frame.with_columns(t=pl.col("step") + 124)
    quarterly_path = write_stata_file(tmp_path / "quarterly.dta", quarterly_frame, "%tq")
    expected = bh.ols("y ~ lag(x)", frame, unit="firm", time="step").predict(frame)
    fit = bh.ols("y ~ lag(x)", monthly_path, unit="firm", time="t", period="quarter")
    fit.save(tmp_path / "fit.json")
    for model in (fit, bh.load(tmp_path / "fit.json")):
        for new_data in (monthly_path, frame, quarterly_path):
            assert_allclose(model.predict(new_data), expected)


def test_with_vcov_keeps_the_unit_only_for_the_same_time(monthly_path):
    options = {"unit": "firm", "time": "t", "period": "quarter"}
    fit = bh.ols("y ~ lag(x)", monthly_path, **options)
    assert fit.with_vcov(bh.NeweyWest(1), **options).nobs == fit.nobs
    with pytest.raises(bh.BetahatError, match="cannot be applied to step"):
        bh.ols("y ~ x", monthly_path, **options).with_vcov(bh.NeweyWest(1), time="step")


@pytest.mark.parametrize(
    ("display_format", "period", "time_unit"),
    [
        ("%tw", "month", "week"),
        ("%tw", "quarter", "week"),
        ("%tm", "day", "month"),
        ("%tq", "month", "quarter"),
        ("%th", "quarter", "half-year"),
        ("%ty", "week", "year"),
    ],
)
def test_incompatible_period_is_refused_with_the_unit(tmp_path, display_format, period, time_unit):
    path = write_stata_file(tmp_path / "panel.dta", build_panel(display_format, 1), display_format)
    with pytest.raises(bh.BetahatError, match=f'period="{period}" cannot be applied to t, which counts {time_unit}s'):
        bh.ols("y ~ lag(x)", path, unit="firm", time="t", period=period)


def test_date_codes_with_a_stata_format_remain_date_codes(tmp_path):
    frame = build_panel("%tm", 12).with_columns(
        t=pl.col("step") + pl.when(pl.col("step") < 6).then(202007).otherwise(202095)
    )
    path = write_stata_file(tmp_path / "panel.dta", frame, "%tm")
    assert bh.ols("y ~ lag(x)", path, unit="firm", time="t", period="month").nobs == FIRM_COUNT * (PERIOD_COUNT - 1)


def test_counter_in_a_frame_is_refused_with_the_remedy(monthly_path):
    with pytest.raises(bh.BetahatError, match=r"pass the path of the \.dta file"):
        bh.ols("y ~ lag(x)", bh.read(monthly_path), unit="firm", time="t", period="quarter")
