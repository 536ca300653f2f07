"""Predictions and effects that depend on a dropped term are refused whatever its mean, and rounding is tolerated."""

import numpy as np
import polars as pl
import pytest
from support import assert_allclose

import betahat as bh

OFFSETS = [2001, 202001, 20200101, 1_700_000_000]


@pytest.fixture(scope="module")
def panel():
    rng = np.random.default_rng(0)
    unit, period = np.divmod(np.arange(400), 5)
    x, z, noise = rng.normal(size=(3, 400))
    return pl.DataFrame({"y": x + period + noise, "x": x, "z": z, "unit": unit, "period": period})


@pytest.mark.parametrize("offset", OFFSETS)
@pytest.mark.parametrize("terms", ["day + factor(period)", "factor(period) + day", "factor(period) + day | unit"])
def test_effects_of_collinear_dates_are_null(panel, terms, offset):
    margins = bh.ols(f"y ~ x + {terms}", panel.with_columns(day=pl.col("period") + offset)).margins()
    assert margins.drop_nulls("estimate")["term"].to_list() == ["x"]


@pytest.mark.parametrize("offset", OFFSETS)
@pytest.mark.parametrize("formula", ["y ~ x + day", "y ~ x + day | sector"])
def test_a_date_outside_a_constant_sample_is_not_predicted(panel, formula, offset):
    data = panel.with_columns(day=pl.col("period") + offset, sector=pl.col("unit") % 4)
    fit = bh.ols(formula, data, where="period == 0")
    assert fit.predict(data.head(1))["fitted"].is_finite().all()
    with pytest.raises(bh.BetahatError, match="Row 2 cannot be predicted"):
        fit.predict(data.head(2))


@pytest.mark.parametrize("offset", [0, 1e3, 1e5])
@pytest.mark.parametrize("suffix", ["", " - 1", " | unit"])
def test_float32_rounding_of_a_collinear_term_is_tolerated(panel, offset, suffix):
    data = panel.with_columns(pl.col("x") + offset).with_columns(total=(pl.col("x") + pl.col("z")).cast(pl.Float32))
    fit = bh.ols(f"y ~ x + z + period + total{suffix}", data)
    expected = bh.ols(f"y ~ x + z + period{suffix}", data)
    assert_allclose(fit.predict(data)["fitted"], expected.predict(data)["fitted"], atol=1e-8)
    assert_allclose(fit.margins("period")["estimate"], expected.coef["period"])


def test_anova_rejects_different_standardized_outcomes(panel):
    with pytest.raises(bh.BetahatError, match="different outcomes"):
        bh.anova(bh.ols("scale(z) ~ x", panel), bh.ols("scale(y) ~ x | unit", panel))


@pytest.mark.parametrize("offset", OFFSETS[:3])
@pytest.mark.parametrize("terms", ["treated * day", "0 + factor(treated) + factor(treated):day"])
def test_an_interaction_with_a_date_is_identified_only_at_its_observed_value(panel, terms, offset):
    data = panel.with_columns(treated=(pl.col("unit") < 20) * 1, sector=pl.col("unit") % 2)
    data = data.with_columns(day=offset + pl.when(treated=1).then(2).otherwise("period"))
    fit = bh.ols(f"y ~ {terms}", data)
    assert fit.margins("treated", at={"day": offset + 3})["estimate"].is_null().all()
    assert fit.margins("treated", at={"day": offset + 2})["estimate"].is_not_null().all()
    assert fit.predict(data)["fitted"].is_not_null().all()
    later = data.head(1).with_columns(pl.col("day") + 1)
    with pytest.raises(bh.BetahatError, match="Row 1 cannot be predicted"):
        fit.predict(later)
    fits = bh.ols_by(f"y ~ {terms}", data, by="sector")
    assert fits.predict(pl.concat([later, data]))["fitted"].is_null().arg_true().to_list() == [0]


def test_a_small_member_of_an_exact_collinearity_has_no_effect(panel):
    data = panel.with_columns(dummy=pl.col("unit") % 2, income=(pl.col("x") * 1e7).round())
    fit = bh.ols("y ~ z + dummy + income + total", data.with_columns(total=pl.col("income") + pl.col("dummy")))
    assert fit.margins().drop_nulls("estimate")["term"].to_list() == ["z"]


def test_groups_predict_their_own_float32_rows(panel):
    data = panel.with_columns(year=2020 + pl.col("x") / 4, age=40 + pl.col("z"), sector=pl.col("unit") % 2)
    data = data.with_columns(birth=pl.col("year") - pl.col("age")).cast(
        dict.fromkeys(["year", "age", "birth"], pl.Float32)
    )
    assert bh.ols_by("y ~ year + age + birth", data, by="sector").predict(data)["fitted"].is_not_null().all()
