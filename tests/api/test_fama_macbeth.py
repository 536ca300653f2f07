"""Fama-MacBeth regression, against linearmodels and per-period `ols` fits."""

import numpy as np
import polars as pl
import pytest
from streaming import write_partition_files
from support import assert_allclose

import betahat as bh


def make_returns(seed=0, firm_count=40, month_count=30):
    rng = np.random.default_rng(seed)
    firm, month = np.indices((firm_count, month_count)).reshape(2, -1)
    beta, size, noise = rng.normal(size=(3, len(firm)))
    premium = rng.normal(size=month_count).cumsum()[month]
    columns = {"ret": premium * beta + noise, "beta": beta, "size": np.where(rng.random(len(firm)) < 0.1, np.nan, size)}
    frame = pl.DataFrame({"firm": firm, "month": month, **columns, "w": rng.random(len(firm)), "sector": firm % 3})
    return frame.sample(fraction=0.9, shuffle=True, seed=seed)


@pytest.mark.parametrize(("lags", "weights"), [(0, None), (4, None), (2, "w")])
def test_agrees_with_linearmodels(lags, weights):
    from linearmodels import FamaMacBeth

    # The last month has too few rows, and in the one before it size is constant: both implementations exclude them.
    data = make_returns().filter((pl.col("month") < 29) | (pl.col("firm") < 2))
    data = data.with_columns(size=pl.when(month=28).then(1.0).otherwise("size"))
    frame = data.drop_nans().to_pandas().set_index(["firm", "month"]).sort_index()
    model = FamaMacBeth.from_formula("ret ~ 1 + beta + size", frame, weights=frame[weights] if weights else None)
    reference = model.fit(cov_type="kernel", bandwidth=lags) if lags else model.fit()
    fit = bh.fama_macbeth("ret ~ beta + size", data, time="month", lags=lags, weights=weights)
    assert_allclose(fit.tidy()["estimate"], reference.params)
    assert_allclose(fit.tidy()["std_error"], reference.std_errors)
    assert_allclose(fit.vcov, reference.cov)
    assert_allclose(fit.cross_sections.coef[:28, 1:], reference.all_params[:28])
    assert "Left out 2 of 30 cross-sections" in fit.notes[-1]


def test_means_are_regressions_on_a_constant_across_gaps():
    data = make_returns().filter(~pl.col("month").is_in([4, 5, 17]))
    fit = bh.fama_macbeth("ret ~ scale(beta) + size", data, time="month", lags=3, level=0.9)
    fits = {month: bh.ols("ret ~ scale(beta) + size", rows) for (month,), rows in data.group_by("month")}
    for index, term in enumerate(fit.terms):
        slopes = {"month": [*fits], "b": [period_fit.coef[term] for period_fit in fits.values()]}
        assert_allclose(
            fit.tidy()[index, 1:], bh.ols("b ~ 1", slopes, vcov=bh.NeweyWest(3), time="month", level=0.9).tidy()[:, 1:]
        )
    assert_allclose(fit.r_squared, np.mean([period_fit.r_squared for period_fit in fits.values()]))
    assert fit.glance().select("nobs", "periods").row(0) == (sum(period_fit.nobs for period_fit in fits.values()), 27)


def test_dates_of_one_period_form_one_cross_section(tmp_path):
    day = pl.date(2000 + pl.col("month") // 12, pl.col("month") % 12 + 1, 26 + pl.col("sector"))
    data = make_returns().with_columns(day=day)
    expected = bh.fama_macbeth("ret ~ winsor(lag(beta), 0.1)", data, time="month", unit="firm", lags=2)
    fit = bh.fama_macbeth("ret ~ winsor(lag(beta), 0.1)", data, time="day", period="month", unit="firm", lags=2)
    assert_allclose(fit.tidy()[:, 1:], expected.tidy()[:, 1:])
    assert set(fit.cross_sections.coef["day"].dt.day()) == {28}
    with pytest.raises(bh.BetahatError, match="period="):
        bh.fama_macbeth("ret ~ beta", data, time="day", lags=2)
    with pytest.raises(bh.BetahatError, match="cannot stream"):
        bh.fama_macbeth("ret ~ beta", write_partition_files(data, tmp_path), time="day", period="month", stream=True)


def test_level_is_averaged_over_the_periods_that_have_it(tmp_path):
    data = make_returns().filter((pl.col("month") > 4) | (pl.col("sector") < 2))
    fit = bh.fama_macbeth("ret ~ beta + factor(sector) + I(2 * beta)", data, time="month")
    slopes = fit.cross_sections.coef["sector[2]"].drop_nulls()
    assert_allclose([fit.coef["sector[2]"], fit.std_error["sector[2]"]], [slopes.mean(), slopes.std() / 5])
    assert fit.coef["I(2 * beta)"] is None
    assert fit.notes[-1] == "Averaged over fewer than all 30 periods: sector[2] (25)."
    streamed = bh.fama_macbeth(fit.about.formula, write_partition_files(data, tmp_path), time="month", stream=True)
    assert_allclose(streamed.tidy()[:, 1:], fit.tidy()[:, 1:])


def test_result_works_in_tables_and_plots():
    from matplotlib.figure import Figure

    fit = bh.fama_macbeth("ret ~ beta", make_returns(), time="month", lags=2)
    table = str(bh.table({"FM": fit, "Pooled": bh.ols("ret ~ beta", make_returns())}))
    for text in ("Fama-MacBeth", "Periods", f"{fit.coef['beta']:.3f}", f"({fit.std_error['beta']:.3f})"):
        assert text in table
    assert "Newey-West (2 lags)" in repr(fit)
    assert "<table" in fit._repr_html_()
    assert bh.plot_coefficients(fit, ax=Figure().subplots()).has_data()
    assert_allclose(fit.plot(ax=Figure().subplots()).lines[0].get_ydata(), fit.cross_sections.coef["beta"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": "month == 3"}, "at least 2 cross-sections"),
        ({"min_obs": 1000}, "min_obs"),
        ({"vcov": "HC1"}, "pass lags="),
        ({"lags": -1}, "must be an integer"),
        ({"unit": "sector"}, "duplicates"),
        ({"time": None}, "time="),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(bh.BetahatError, match=message):
        bh.fama_macbeth("ret ~ beta", make_returns(), **{"time": "month"} | options)


def test_lags_spanning_all_periods_are_noted():
    short, long = (bh.fama_macbeth("lwage ~ educ", "wooldridge:wagepan", "year", lags=lags) for lags in (2, 7))
    assert not short.notes
    assert "too small" in str(bh.table([long]))
