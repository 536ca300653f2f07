"""Margins, predictions and likelihood-ratio tests of models with a link function, against R.

tests/fixtures/response_margins.R has the models. marginaleffects differentiates numerically, which limits agreement.
"""

import numpy as np
import polars as pl
import pytest
from matplotlib.figure import Figure
from polars.testing import assert_frame_equal
from scipy import special, stats
from streaming import write_partition_files
from support import assert_allclose, load_json_fixture, load_wooldridge

import betahat as bh
from betahat import limits

TERMS = "educ * city + exper + exper^2 + children + children:nwifeinc + log(age)"
CASES = {f"{case['family']}-{case['weighted']}": case for case in load_json_fixture("response_margins")}
INVERSE_LINKS = {"logit": special.expit, "probit": special.ndtr, "poisson": np.exp}
NORMAL_QUANTILE = stats.norm.ppf(0.975)

for_each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


@pytest.fixture(scope="module")
def mroz():
    children = pl.col("kidsge6").clip(0, 3).cast(pl.String)
    return load_wooldridge("mroz").with_columns(children=children, weight=1 + pl.col("age") % 3)


def fit_case(case, data, terms=TERMS, **options):
    if case["family"] == "poisson":
        options["exposure"] = "husage"
    weights = "weight" if case["weighted"] else None
    fit_function = getattr(bh, case["family"])
    return fit_function(f"{case['outcome']} ~ {terms}", data, weights=weights, vcov="classical", **options)


def assert_matches_margins(margins, expected):
    assert sorted(margins["term"]) == expected["term"]
    margins = margins.sort("term")
    assert_allclose(margins["estimate"], expected["estimate"], 1e-6)
    assert_allclose(margins["std_error"], expected["std_error"], 1e-5)


@for_each_case
def test_margins_match_marginaleffects(case, mroz):
    fit = fit_case(case, mroz)
    assert_matches_margins(fit.margins(), case["margins"])
    held_values = {"exper": 10, "children": "2"} | ({"husage": 40} if case["family"] == "poisson" else {})
    assert_matches_margins(fit.margins(at=held_values), case["held"])


@for_each_case
def test_predictions_match_r_on_both_scales(case, mroz):
    fit = fit_case(case, mroz)
    row_indices = [0, 199, 499, 752]
    link_limits = np.array(case["link"]) + np.outer([-NORMAL_QUANTILE, NORMAL_QUANTILE], case["link_error"])
    for scale, bounds in (("link", link_limits), ("response", INVERSE_LINKS[case["family"]](link_limits))):
        expected = np.column_stack([case[scale], case[f"{scale}_error"], *bounds])
        new_rows = mroz[row_indices].drop(case["outcome"], "weight")
        assert_allclose(fit.predict(new_rows, "confidence", scale=scale), expected, 1e-6)
        assert_allclose(fit.predict(interval="confidence", scale=scale)[row_indices], expected, 1e-6)
        assert_allclose(fit.predict(new_rows, scale=scale)["fitted"], case[scale], 1e-7)


@for_each_case
def test_likelihood_ratio_tests_match_r(case, mroz):
    fits = [fit_case(case, mroz, terms) for terms in (TERMS, "educ", "educ + children")]
    tables = {"comparison": bh.anova(fits), "sequential": bh.anova(fit_case(case, mroz, "educ + children + exper"))}
    for name, table in tables.items():
        for column, expected in case[name].items():
            assert_allclose(table.tidy()[column][1:], expected, 1e-7)
            assert_allclose(getattr(table, column), expected[-1], 1e-7)


def test_streamed_results_equal_those_in_memory(mroz, tmp_path):
    case = CASES["poisson-True"]
    fit = fit_case(case, mroz, where="age > 32")
    streamed = fit_case(case, write_partition_files(mroz, tmp_path), where="age > 32", stream=True)
    assert_frame_equal(streamed.margins(), fit.margins(), rel_tol=1e-7)
    streamed.write_predictions(tmp_path / "link.csv", interval="confidence", scale="link")
    written = pl.read_csv(tmp_path / "link.csv").drop("residual")
    assert_frame_equal(written, fit.predict(interval="confidence", scale="link"), rel_tol=1e-7)


@pytest.mark.parametrize("family", ["poisson", "logit", "probit"])
def test_margins_with_absorbed_effects_equal_those_with_dummies(family, mroz):
    fit_function = getattr(bh, family)
    absorbed = fit_function("inlf ~ educ * city + log(age) | children", mroz, weights="weight")
    dummies = fit_function("inlf ~ educ * city + log(age) + children", mroz, weights="weight")
    expected = dummies.margins(["educ", "city", "age"], at={"age": 40})
    assert_frame_equal(absorbed.margins(at={"age": 40}), expected, rel_tol=1e-6, abs_tol=0)
    assert_allclose(absorbed.predict(mroz, scale="link"), dummies.predict(scale="link"), 1e-6)
    assert_allclose(absorbed.about.outcome_mean, np.average(mroz["inlf"], weights=mroz["weight"]))
    curves = [fit.plot("fit", "educ", ax=Figure().subplots()).lines[0].get_ydata() for fit in (absorbed, dummies)]
    assert_allclose(*curves, 1e-7)
    short = fit_function("inlf ~ educ", mroz, weights="weight")
    assert_allclose(bh.anova(short, absorbed).statistic, bh.anova(short, dummies).statistic, 1e-7)


@pytest.mark.parametrize(
    "options",
    [
        {"vcov": "classical"},
        {"vcov": "HC1", "frequency_weights": "weight"},
        {"cluster": "age", "where": "age > 32"},
        {"cluster": "age", "stream": True},
        {"vcov": bh.DriscollKraay(lags=1), "time": "age"},
        {"vcov": bh.Conley("age", "husage", cutoff=100)},
    ],
    ids=["classical", "frequencies", "clustered", "streamed", "DriscollKraay", "Conley"],
)
def test_margin_errors_allow_for_crossed_effects_and_slopes(options, mroz):
    data = mroz.lazy() if "stream" in options else mroz
    absorbed = bh.probit("inlf ~ educ + (kidslt6 > 0) | children[exper] + city", data, **options)
    dummies = bh.probit("inlf ~ educ + (kidslt6 > 0) + children * exper + city", data, **options)
    margins = absorbed.margins()
    assert_frame_equal(margins, dummies.margins(margins["term"].to_list()), rel_tol=1e-6, abs_tol=0)


def test_margin_errors_with_absorbed_effects_are_null_past_their_limits(mroz, monkeypatch):
    fit = bh.logit("inlf ~ educ | children", mroz)
    expected = fit.margins()["estimate"]
    leverage_margins = fit.with_vcov("HC3").margins()
    monkeypatch.setattr(limits, "MARGIN_ELEMENTS", 2)
    for margins in (leverage_margins, fit.margins()):
        assert_allclose(margins["estimate"], expected)
        assert margins["std_error"].item() is None
        assert "no standard error" in margins["note"].item()


def test_margin_that_depends_on_a_dropped_term_is_null(mroz):
    data = mroz.with_columns(total=pl.col("educ") + pl.col("exper"))
    margins = bh.logit("inlf ~ age + educ + exper + total", data).margins()
    assert margins["estimate"].is_null().to_list() == [False, True, True, True]
    assert_allclose(margins["estimate"][0], bh.logit("inlf ~ age + educ + exper", data).margins("age")["estimate"][0])


@pytest.mark.parametrize("seed", range(3))
def test_margins_scale_with_the_units_of_a_regressor(seed, mroz):
    generator = np.random.default_rng(seed)
    scale = 10.0 ** generator.integers(-6, 7)
    shifted = mroz.with_columns((pl.col("exper") + generator.uniform(0, 1000)) * scale).sample(fraction=1, shuffle=True)
    expected, actual = (bh.probit("inlf ~ exper * educ", data).margins("exper") for data in (mroz, shifted))
    assert_allclose(actual["estimate", "std_error"] * scale, expected["estimate", "std_error"], 1e-7)


def test_fitted_curve_is_the_predicted_probability(mroz):
    fit = bh.logit("inlf ~ exper + exper^2", mroz)
    axes = fit.plot(ax=Figure().subplots())
    grid, curve = axes.lines[0].get_data()
    intercept, slope, curvature = fit.coef.values()
    assert_allclose(curve, special.expit(intercept + slope * grid + curvature * grid**2))
    band = axes.collections[-1].get_paths()[0].vertices[:, 1]
    assert 0 < band.min() < curve.min() < curve.max() < band.max() < 1


def test_robust_fits_also_get_a_wald_test(mroz):
    long = bh.poisson("kidsge6 ~ educ + age + city", mroz)
    table = bh.anova(bh.poisson("kidsge6 ~ educ", mroz), long)
    assert_allclose(table.tidy()["wald_p_value"][1], long.test("age", "city").p_value)
    assert "overdispersion" in str(table)


def test_nesting_is_detected_from_the_columns(mroz):
    assert bh.anova(bh.logit("inlf ~ I(educ + age)", mroz), bh.logit("inlf ~ educ + age", mroz)).df == 1


@pytest.mark.parametrize(
    ("fit_other", "message"),
    [
        (lambda data: bh.poisson("inlf ~ age", data), "not nested"),
        (lambda data: bh.poisson("inlf ~ educ", data, exposure="age"), "offsets differ"),
        (lambda data: bh.poisson("inlf ~ educ", data[1:]), "different samples"),
        (lambda data: bh.poisson("inlf ~ educ", data, weights="weight"), "different weights"),
        (lambda data: bh.poisson("city ~ educ", data), "different outcomes"),
        (lambda data: bh.poisson("inlf ~ exper + educ", data), "one model"),
        (lambda data: bh.logit("inlf ~ educ", data), "one estimator"),
        (lambda data: bh.ols("inlf ~ educ", data), "one estimator"),
    ],
)
def test_anova_rejects_fits_that_are_not_comparable(fit_other, message, mroz):
    with pytest.raises(bh.BetahatError, match=message):
        bh.anova(fit_other(mroz), bh.poisson("inlf ~ educ + exper", mroz))


def test_narrow_ratio_axis_has_several_ticks(mroz):
    axes = bh.plot_coefficients(bh.logit("inlf ~ educ + age", mroz), exponentiate=True, ax=Figure().subplots())
    low, high = axes.get_xlim()
    assert sum(low <= tick <= high for tick in axes.get_xticks()) >= 3


def test_exponentiated_estimates_are_odds_ratios(mroz):
    """A logit on one dummy gives the odds ratio of the 2 × 2 table, with Woolf's standard error of its logarithm."""
    counts = mroz.group_by("city", "inlf").len().sort("city", "inlf")["len"].to_numpy().astype(float)
    odds_ratio = counts[0] * counts[3] / (counts[1] * counts[2])
    log_error = np.sqrt((1 / counts).sum())
    bounds = odds_ratio * np.exp(np.array([-NORMAL_QUANTILE, NORMAL_QUANTILE]) * log_error)
    fit = bh.logit("inlf ~ city", mroz)
    tidy = fit.tidy(exponentiate=True)
    expected = [odds_ratio, odds_ratio * log_error, *bounds]
    assert_allclose(tidy["estimate", "std_error", "conf_low", "conf_high"].row(1), expected, 1e-7)
    assert_frame_equal(tidy["statistic", "p_value"], fit.tidy()["statistic", "p_value"])
    assert "Odds ratio" in fit.summary(exponentiate=True)

    linear_fit = bh.ols("inlf ~ city", mroz)
    table = bh.table(linear_fit, fit, exponentiate=[False, True])
    assert_frame_equal(table.frame.drop("model"), pl.concat([linear_fit.tidy(), tidy]))
    assert all(text in str(table) for text in ("(2) Estimates are exponentiated: odds ratios", "Pseudo R²", "Logit"))
    axes = bh.plot_coefficients(fit, exponentiate=True, ax=Figure().subplots())
    assert axes.get_xscale() == "log"
    assert_allclose(axes.lines[0].get_xdata(), [odds_ratio], 1e-7)


def test_invalid_prediction_options_are_rejected(mroz):
    fit = bh.poisson("kidsge6 ~ educ", mroz, exposure="age")
    with pytest.raises(bh.BetahatError, match="scale cannot be 'log'"):
        fit.predict(scale="log")
    with pytest.raises(bh.BetahatError, match="does not apply to a Poisson fit"):
        fit.predict(interval="prediction")
    with pytest.raises(bh.BetahatError, match="no column 'age'"):
        fit.predict({"educ": [12]})
    assert fit.predict({"educ": [12, 12], "age": [30, None]})["fitted"].is_null().to_list() == [False, True]
