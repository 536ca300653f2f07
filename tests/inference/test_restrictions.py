"""Restrictions, anova and omitted-variable bias, against R (tests/fixtures/diagnostics.R) and refitted models."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_allclose, load_json_fixture

import betahat as bh

LONG_FORMULA = "log(wage) ~ educ + exper + expersq + tenure + region"
COVARIANCE_OPTIONS = {"classical": {}, "HC3": {"vcov": "HC3"}, "cluster": {"cluster": "band"}}


@pytest.fixture(scope="module")
def fit(wages):
    data = wages.with_columns(pl.col("region").replace({"south": "o'Hare, <b>=1", "west": "new York"}))
    formula = "wage ~ educ * female + exper + exper^2 + I(tenure^2) + tenure + log(w) + region + `R&D %` + I(2 * educ)"
    return bh.ols(formula, data.rename({"smsa": "R&D %"}))


@pytest.mark.parametrize("kind", COVARIANCE_OPTIONS)
def test_agrees_with_car_and_lmtest(kind, wages):
    long = bh.ols(LONG_FORMULA, wages, **COVARIANCE_OPTIONS[kind])
    expected = load_json_fixture("diagnostics")["restrictions"][kind]
    for case in expected["linear"]:
        test = long.test(case["text"])
        assert_allclose([test.statistic, test.df], case["test"][:2])
        if kind != "cluster":  # R keeps the residual degrees of freedom
            assert_allclose([test.df2, test.p_value], case["test"][2:])
        assert (test.is_linear, test.df2) == (True, 10 if kind == "cluster" else 518)
    for case in expected["nonlinear"]:
        test = long.test(case["text"])
        assert_allclose([test.estimate, test.std_error], case["value"])
        assert "delta method" in str(test)
    assert_allclose(bh.anova(long, bh.ols("log(wage) ~ educ", wages)).statistic, expected["nested"])


@pytest.mark.parametrize(
    ("text", "term"),
    [
        ("exper^2", "exper^2"),
        ("exper ** 2 == 0", "exper^2"),
        ("0 = `exper^2`", "exper^2"),
        ("tenure^2", "I(tenure^2)"),
        ("(Intercept) = 0", "(Intercept)"),
        ("educ : female", "educ:female"),
        ("log( w )", "log(w)"),
        ("region[new York]", "region[new York]"),
        ("region[o'Hare, <b>=1] = 0", "region[o'Hare, <b>=1]"),
        ("R&D %", "R&D %"),
        ("`R&D %` = 0", "R&D %"),
    ],
)
def test_terms_are_referenced_by_printed_name(fit, text, term):
    assert_allclose(fit.test(text).tidy().row(0)[2:], fit.tidy().filter(term=term).row(0)[1:])


def test_equivalent_joint_hypotheses_give_same_statistic(fit):
    expected = fit.test("exper = 0", "exper^2 = 0").statistic
    for texts in (
        ["exper, exper^2"],
        ["exper = exper^2 = 0"],
        [["exper", "exper^2"]],
        ["exper, exper^2, exper = exper^2"],
    ):
        test = fit.test(*texts)
        assert_allclose([test.statistic, test.df], [expected, 2])
    assert_allclose(fit.test("region").statistic, fit.test([term for term in fit.terms if "region" in term]).statistic)
    assert_allclose(fit.test("(exper)^2").estimate, fit.coef["exper"] ** 2)
    assert "<b>" not in fit.test("region = 0")._repr_html_()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("edcu = 0", "Did you mean 'educ'"),
        ("female:educ", "no term 'female:educ'"),
        ("region[Mars' moon]", "no term"),
        ("I(2 * educ) = 0", "was dropped"),
        ("educ > 0, exper > 0", "one-sided"),
        ("educ =", "missing here"),
        ("", "missing here"),
        ("1 = 2", "does not depend"),
        ("educ - educ", "does not depend"),
        ("educ = 0, educ = 1", "contradicts"),
        ("educ / 0", "not a finite"),
        ("sqrt(-exper)", "not a finite"),
        ("floor(educ)", "an equation"),
        ("__import__('os')", "no function"),
        (3, "as text"),
    ],
)
def test_invalid_restrictions_are_rejected(fit, text, message):
    with pytest.raises(bh.BetahatError, match=message):
        fit.test(text)


def test_more_restrictions_than_clusters_allow_have_no_statistic(wages):
    test = bh.ols(LONG_FORMULA, wages, cluster="female").test("educ, exper, tenure")
    assert (test.statistic, test.p_value) == (None, None)


@pytest.mark.parametrize("vcov", ["CR2", "bootstrap"])
def test_single_restriction_uses_reference_distribution_of_covariance(wages, vcov):
    options = {"cluster": "band"} | ({"vcov": vcov} if vcov == "CR2" else {"vcov": bh.WildBootstrap(), "seed": 1})
    transformed = bh.ols("I(wage - 0.5 * educ) ~ educ + exper", wages, **options)
    assert_allclose(
        bh.ols("wage ~ educ + exper", wages, **options).test("educ = 0.5").p_value, transformed.p_value["educ"]
    )


def test_anova_agrees_with_r(wages):
    fits = [
        bh.ols(formula, wages) for formula in (LONG_FORMULA, "log(wage) ~ educ", "log(wage) ~ educ + exper + expersq")
    ]
    assert_allclose(bh.anova(fits).tidy().drop("model").to_numpy(), load_json_fixture("diagnostics")["anova"])


@pytest.mark.parametrize(
    ("short", "long"),
    [
        ("educ", "factor(educ)"),
        ("I(educ + exper)", "educ + exper"),
        ("exper", "poly(exper, 3)"),
        ("0 + educ", "educ + exper"),
        ("0 + I(educ + exper)", "educ + exper"),
        ("1", "0 + region"),
        ("educ | band", "educ + exper | band"),
        ("I(educ + exper) | band", "educ + exper | band"),
        ("educ", "educ | band"),
        ("educ + region | band", "educ + exper | band + region"),
    ],
)
@pytest.mark.parametrize("weights", [{}, {"weights": "w"}, {"frequency_weights": "times"}], ids=str)
def test_anova_of_any_nesting_is_the_f_from_sums_of_squares(wages, short, long, weights):
    fits = [bh.ols(f"wage ~ {side}", wages, where="gaps >= 0", **weights) for side in (short, long)]
    (df0, rss0), (df1, rss1) = (fit.glance().select("df_residual", "ss_residual").row(0) for fit in fits)
    table = bh.anova(*fits)
    assert_allclose(
        [table.statistic, table.df, table.df2], [(rss0 - rss1) / (df0 - df1) / (rss1 / df1), df0 - df1, df1]
    )


def test_anova_of_a_restricted_model_is_the_robust_test_of_the_restriction(wages):
    long = bh.ols("wage ~ educ + exper + tenure", wages, vcov="HC1")
    short = bh.ols("wage ~ educ + I(exper + tenure)", wages)
    assert_allclose(bh.anova(short, long).statistic, long.test("exper = tenure").statistic)


@pytest.mark.parametrize("compare", [bh.anova, bh.omitted_bias])
def test_fits_that_cannot_be_compared_are_rejected(compare, wages):
    short = bh.ols("wage ~ educ", wages)
    shuffled = wages.with_columns(pl.col("educ").reverse())
    for long, message in [
        (bh.ols("wage ~ educ + gaps", wages), "different samples, of 526 and 496"),
        (bh.ols("wage ~ educ + exper", shuffled), "different samples"),
        (bh.ols("log(wage) ~ educ + exper", wages), "different outcomes"),
        (bh.ols("wage ~ educ + exper", wages, weights="w"), "different weights"),
        (bh.ols("wage ~ exper + tenure", wages), "not nested"),
        (bh.ols("wage ~ exper | educ ~ numdep", wages), "2SLS"),
        (bh.ols("wage ~ educ | band", wages, vcov="HC1"), "factor"),
        (short, "one model|adds no regressor"),
        ("wage ~ educ", "Pass fits"),
    ]:
        with pytest.raises(bh.BetahatError, match=message):
            compare(short, long)
    halves = bh.ols("wage ~ educ", wages[:200]), bh.ols("wage ~ educ + exper", wages[200:400])
    with pytest.raises(bh.BetahatError, match="different samples"):
        compare(*halves)


@given(
    st.integers(0, 999), st.sampled_from([None, "w"]), st.sampled_from(["", "+ 0", "| g"]), st.sampled_from([0, 1e4])
)
def test_contributions_are_coefficients_times_auxiliary_slopes(seed, weights, suffix, offset):
    rng = np.random.default_rng(seed)
    data = dict(zip("yxzab", rng.normal(size=(5, 5)) @ rng.normal(size=(5, 30)) + offset, strict=True))
    data |= {"w": rng.random(30), "g": np.arange(30) % 3}
    short, long, *auxiliary = (
        bh.ols(f"{formula} {suffix}", data, weights=weights)
        for formula in ("y ~ x + z", "y ~ a + x + b + z", "a ~ x + z", "b ~ x + z")
    )
    decomposition = bh.omitted_bias(short, long, "x").tidy()
    assert_allclose(decomposition["slope"], [fit.coef["x"] for fit in auxiliary], 1e-7)
    assert_allclose(decomposition["contribution"].sum(), short.coef["x"] - long.coef["x"], 1e-7)
