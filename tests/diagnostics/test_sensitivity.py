"""Sensitivity to omitted variables, against sensemakr and against variables that are really omitted."""

import numpy as np
import polars as pl
import pytest
from support import assert_allclose, load_json_fixture, load_wooldridge

import betahat as bh


def test_agrees_with_sensemakr():
    case = load_json_fixture("sensitivity")
    actual = bh.ols(case["formula"], load_wooldridge("wage2")).sensitivity("educ", ["IQ", "south"])
    bounds = case["bounds"]
    assert_allclose([actual.partial_r_squared, actual.robustness_value], [case["r2yd_x"], case["rv_q"]])
    assert_allclose(actual.robustness_value_significance, case["rv_qa"])
    names = {"r2_term": "r2dz_x", "r2_outcome": "r2yz_dx", "estimate": "adjusted_estimate", "std_error": "adjusted_se"}
    for column, reference_column in names.items():
        assert_allclose(actual.bounds[column], bounds[reference_column])
    assert "robustness value" in str(actual)
    assert "1× IQ" in actual._repr_html_()


@pytest.mark.parametrize(("effects", "weights"), [("", None), (" | sibs", "hours")])
def test_adjustment_gives_the_long_regression(effects, weights):
    def fit_formula(formula):
        return bh.ols(formula + effects, load_wooldridge("wage2"), weights=weights, singletons="keep")

    long = fit_formula("lwage ~ educ + exper + IQ")
    strength = fit_formula("educ ~ exper + IQ").partial("IQ").r_squared, long.partial("IQ").r_squared
    adjusted = fit_formula("lwage ~ educ + exper").sensitivity("educ").treatment.adjust_for_confounder(*strength)
    assert_allclose(adjusted, [long.coef["educ"], long.std_error["educ"]])


@pytest.mark.parametrize("seed", range(4))
def test_oster_recovers_the_true_delta(seed):
    """In the sample itself the effect is zero, and the omitted part is orthogonal to the control."""
    rng = np.random.default_rng(seed)
    _, observed, unobserved, treatment_noise, noise = np.linalg.qr(
        np.column_stack([np.ones(200), rng.normal(size=(200, 4))])
    )[0].T
    a, b, c, d = rng.uniform(0.3, 2, 4)
    data = {
        "x": a * observed + b * unobserved + treatment_noise,
        "w": observed,
        "y": c * observed + d * unobserved + noise,
    }
    actual = bh.ols("y ~ x + w", data).sensitivity("x", r_max=1 - 1 / (c**2 + d**2 + 1))
    assert_allclose(actual.oster_delta, (b / d) / (a / c))


def test_factor_and_sum_of_terms_are_grouped_benchmarks():
    data = load_wooldridge("wage2").with_columns(kind=pl.format("{}", pl.col("sibs").clip(0, 2)))
    explicit_dummies = bh.ols("lwage ~ educ + (sibs == 1) + (sibs > 1)", data).sensitivity(
        "educ", "sibs == 1 + sibs > 1"
    )
    assert_allclose(
        bh.ols("lwage ~ educ + kind", data).sensitivity("educ", "kind").bounds["estimate"],
        explicit_dummies.bounds["estimate"],
    )


def test_infeasible_bound_is_null():
    actual = bh.ols("lwage ~ educ + IQ", load_wooldridge("wage2")).sensitivity("educ", "IQ", multiples=[1, 9])
    assert actual.bounds["estimate"].is_null().to_list() == [False, True]
    assert "impossible" in str(actual)
    assert "IQ" in " ".join(text.get_text() for text in actual.plot("t").texts)


def test_invalid_benchmark_r_max_and_2sls_are_rejected():
    fit = bh.ols("lwage ~ educ + IQ", load_wooldridge("wage2"))
    with pytest.raises(bh.BetahatError, match="Did you mean 'IQ'"):
        fit.sensitivity("educ", "iq")
    with pytest.raises(bh.BetahatError, match="r_max"):
        fit.sensitivity("educ", r_max=0.01)
    with pytest.raises(bh.BetahatError, match="least squares"):
        bh.ols("lwage ~ IQ | educ ~ sibs", load_wooldridge("wage2")).sensitivity("educ")


@pytest.mark.parametrize(
    "options", [{"term": ["educ"]}, {"term": "(Intercept)"}, {"benchmark": 3}, {"multiples": ["a"]}, {"r_max": "1"}]
)
def test_invalid_options_are_rejected(options):
    with pytest.raises(bh.BetahatError):
        bh.ols("lwage ~ educ + IQ", load_wooldridge("wage2")).sensitivity(**{"term": "educ", **options})
