"""`mean(x, by=g)` and `cut(x, breaks)` equal the same columns computed with Polars and pandas."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import betahat as bh


def build_panel(row_count):
    rng = np.random.default_rng(row_count)
    firm = rng.integers(0, row_count // 8, row_count)
    x = rng.standard_normal(row_count) + firm % 5
    y = np.where(rng.random(row_count) < 0.1, np.nan, x + firm % 3 + rng.standard_normal(row_count))
    columns = {"y": y, "x": x, "firm": [f"F{number}" for number in firm], "year": rng.integers(0, 3, row_count)}
    return pl.DataFrame(columns | {"w": rng.uniform(1, 4, row_count)}, nan_to_null=True)


PANEL = build_panel(400)


def get_slopes(fit):
    return fit.tidy().select("estimate", "std_error").to_numpy()


@pytest.mark.parametrize("row_count", [400, 50_000])
@pytest.mark.parametrize(("by", "keys"), [("firm", ["firm"]), ("firm^year", ["firm", "year"])])
def test_mean_is_over_the_rows_used(row_count, by, keys):
    panel = build_panel(row_count)
    used = panel.drop_nulls().filter(pl.col("w") > 1.5).with_columns(m=pl.col("x").mean().over(keys))
    actual = bh.ols(f"y ~ x + mean(x, by={by})", panel, where="w > 1.5")
    np.testing.assert_allclose(get_slopes(actual), get_slopes(bh.ols("y ~ x + m", used)), rtol=1e-9)


@pytest.mark.parametrize("weights", [None, "w"])
def test_mundlak_regression_gives_the_within_estimate(weights):
    fit = bh.ols("y ~ x + mean(x, by=firm)", PANEL, weights=weights)
    expected = bh.ols("y ~ x + factor(firm)", PANEL, weights=weights).coef["x"]
    assert fit.coef["x"] == pytest.approx(expected, rel=1e-10)
    assert fit.margins()["estimate"].to_list() == pytest.approx([expected, fit.coef["mean(x, by=firm)"]])


def test_mean_without_groups_centers():
    actual = bh.ols("y ~ I(x - mean(x))", PANEL)
    assert actual.coef["(Intercept)"] == pytest.approx(PANEL["y"].mean())


def test_deviation_of_a_group_constant_is_dropped():
    panel = PANEL.with_columns(size=pl.col("x").first().over("firm") + 0.1)
    assert bh.ols("y ~ x + I(size - mean(size, by=firm))", panel).tidy()["estimate"][-1] is None


def test_row_without_a_group_is_dropped():
    panel = PANEL.drop_nulls().with_columns(firm=pl.when(pl.col("year") > 0).then("firm"))
    actual = bh.ols("y ~ mean(x, by=firm) + center(w)", panel)
    expected = bh.ols("y ~ mean(x, by=firm) + center(w)", panel.drop_nulls())
    np.testing.assert_allclose(get_slopes(actual), get_slopes(expected))


def test_mean_within_grouped_regressions():
    used = PANEL.drop_nulls().with_columns(m=pl.col("x").mean().over("year", "firm"))
    actual = bh.ols_by("y ~ x + mean(x, by=firm)", PANEL, by="year")
    np.testing.assert_allclose(get_slopes(actual), get_slopes(bh.ols_by("y ~ x + m", used, by="year")), rtol=1e-9)


def test_prediction_uses_the_means_of_the_fit(tmp_path):
    fit = bh.ols("y ~ x + mean(x, by=firm)", PANEL)
    fit.save(tmp_path / "fit.json")
    group_mean = PANEL.drop_nulls().filter(firm="F3")["x"].mean()
    expected = np.dot(list(fit.coef.values()), [1, 9, group_mean])
    for model in (fit, bh.load(tmp_path / "fit.json")):
        predictions = model.predict({"x": [9.0, 9.0], "firm": ["F3", "new"]})["fitted"]
        assert predictions.to_list() == [pytest.approx(expected), None]


@pytest.mark.parametrize("right", [True, False])
def test_cut_matches_pandas(right):
    wages = bh.read("wooldridge:wage1")
    codes = pd.cut(wages["educ"].to_numpy(), [0, 8, 12, np.inf], right=right).codes
    expected = bh.ols("wage ~ factor(bin)", wages.with_columns(bin=codes), where="bin >= 0")
    actual = bh.ols(f"wage ~ cut(educ, [0, 8, 12, inf], right={right})", wages)
    np.testing.assert_allclose(get_slopes(actual), get_slopes(expected))
    assert actual.terms[1:] == (["educ[(8, 12]]", "educ[(12, inf]]"] if right else ["educ[[8, 12)]", "educ[[12, inf)]"])
    assert actual.test("educ").p_value == pytest.approx(expected.test("bin").p_value)
    assert actual.margins()["estimate"].to_list() == pytest.approx(actual.tidy()["estimate"][1:].to_list())
    assert actual.terms[1] in str(bh.table([actual]))
    assert any("outside cut" in note for note in actual.notes) == right


def test_cut_as_a_fixed_effect():
    absorbed = bh.ols("y ~ w | cut(x, [-inf, 1, 3, inf])", PANEL)
    assert absorbed.coef["w"] == pytest.approx(bh.ols("y ~ w + cut(x, [-inf, 1, 3, inf])", PANEL).coef["w"])


@pytest.mark.parametrize("term", ["cut(x, 3)", "cut(x)", "cut(x, [2, 1])", "cut(x, [1, w, 3])", "mean(x, by='firm')"])
def test_invalid_arguments(term):
    with pytest.raises(bh.BetahatError, match=r"increasing breaks|without quotes"):
        bh.ols(f"y ~ {term}", PANEL)
