"""One-sided tests, long-run sums and Lagrange multiplier tests, against their defining formulas."""

import numpy as np
import pytest
from scipy import stats

import betahat as bh

CRIME_FORMULA = "narr86 ~ pcnv + avgsen + tottime + ptime86 + qemp86"


@pytest.mark.parametrize(
    ("restriction", "alternative", "sign"),
    [
        ("educ > 0.5", None, 1),
        ("educ <= 0.5", None, 1),
        ("0.5 < educ", None, 1),
        ("educ = 0.5", "greater", 1),
        ("educ < 0.5", None, -1),
        ("educ >= 0.5", None, -1),
        ("educ = 0.5", "less", -1),
    ],
)
def test_one_sided(restriction, alternative, sign):
    fit = bh.ols("wage ~ educ", "wooldridge:wage1")
    statistic = (fit.coef["educ"] - 0.5) / fit.std_error["educ"]
    test = fit.test(restriction, alternative=alternative)
    assert test.statistic == pytest.approx(statistic)
    assert test.p_value == test.tidy()["p_value"][0] == pytest.approx(stats.t.sf(sign * statistic, 524))
    assert f"alternative educ {'>' if sign > 0 else '<'} 0.5" in str(test)


def test_long_run_propensity():
    """Wooldridge's Example 10.4."""
    fit = bh.ols("gfr ~ lag(pe, 0:2) + ww2 + pill", "wooldridge:fertil3", time="year")
    long_run = fit.test("sum(lag(pe, 0:2))")
    assert (round(long_run.estimate, 3), round(long_run.std_error, 3)) == (0.101, 0.030)
    assert round(fit.test("lag(pe, 0:2)").p_value, 3) == 0.012
    assert round(fit.test("lag(pe, 1:2) = 0").p_value, 2) == 0.95
    assert fit.test("2 * sum(lag(pe, 0:2)) > 0").estimate == pytest.approx(2 * long_run.estimate)
    with pytest.raises(bh.BetahatError, match=r"no term 'lag\(pe, 3\)'"):
        fit.test("sum(lag(pe, 0:3))")


def test_lm_test_of_example_5_3():
    test = bh.ols(CRIME_FORMULA, "wooldridge:crime1").run_lm_test("avgsen", "tottime")
    assert (test.statistic, test.df, test.p_value) == pytest.approx((4.0707, 2, 0.1306), abs=1e-4)


def test_robust_lm_test_of_example_8_3():
    formula = "narr86 ~ pcnv + avgsen + avgsen^2 + ptime86 + qemp86 + inc86 + black + hispan"
    fit = bh.ols(formula, "wooldridge:crime1")
    assert round(fit.run_lm_test("avgsen", "avgsen^2").statistic, 2) == 3.46
    assert round(fit.with_vcov("HC1").run_lm_test("avgsen", "avgsen^2").statistic, 2) == 4.00


def test_clustered_lm_test_with_weights_and_effects():
    panel = bh.read("wooldridge:wagepan")
    root_weights = np.sqrt(panel["hours"].to_numpy())
    controls = root_weights[:, None] * np.column_stack([panel["year"].to_dummies(), panel["married"]])
    columns = root_weights[:, None] * np.column_stack([panel["lwage"] - 0.1 * panel["union"], panel["union"]])
    residuals, union = (columns - controls @ np.linalg.lstsq(controls, columns)[0]).T
    scores = np.bincount(panel["nr"], residuals * union)
    fit = bh.ols("lwage ~ union + married | year", panel, weights="hours", cluster="nr")
    correction = 545 / 544 * (4360 - 1) / (4360 - 10)
    expected = scores.sum() ** 2 / (scores @ scores) / correction
    assert fit.run_lm_test("union = 0.1").statistic == pytest.approx(expected)


def test_lm_test_refuses_nonlinear_restrictions():
    with pytest.raises(bh.BetahatError, match="linear equations"):
        bh.ols(CRIME_FORMULA, "wooldridge:crime1").run_lm_test("pcnv / avgsen = 1")


def test_lm_test_has_no_statistic_if_the_restricted_fit_is_perfect():
    fit = bh.ols("I(0.3 * educ) ~ educ + exper", "wooldridge:wage1")
    assert fit.run_lm_test("exper").statistic is None
    assert fit.run_lm_test("educ").statistic == pytest.approx(fit.nobs)


def test_factor_is_found_with_any_spacing():
    fit = bh.ols("wage ~ cut(educ, [-1, 11, 12, inf])", "wooldridge:wage1")
    assert fit.test("cut(educ,[-1,11,12,inf])").statistic == pytest.approx(fit.glance()["f_statistic"].item())
