"""Marginal effects against differences of statsmodels' design matrices, and standardised coefficients."""

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from support import assert_allclose, load_wooldridge

import betahat as bh


def load_wages():
    region = pl.when(pl.col("south") == 1).then(pl.lit("s")).when(pl.col("west") == 1).then(pl.lit("w"))
    data = load_wooldridge("wage1").with_columns(pl.col("female") == 1, region=region.otherwise(pl.lit("n")))
    return data.with_columns(w=pl.col("numdep") + 1.0)


def build_design_matrix(educ, exper, female, region):
    s = region == "s"
    w = region == "w"
    columns = [1, educ, exper, exper**2, np.log(exper), female, s, w, educ * female, s * exper, w * exper]
    return np.column_stack(np.broadcast_arrays(*columns)).astype(float)


FORMULA = "lwage ~ educ + exper + exper^2 + log(exper) + female + region + educ:female + region:exper"


@pytest.mark.parametrize("fixed_values", [{}, {"exper": 5}, {"region": "w", "female": True}])
@pytest.mark.parametrize("weights", [None, "w"])
def test_margins_match_finite_differences(fixed_values, weights):
    data = load_wages()
    observed = {name: data[name].to_numpy() for name in ("educ", "exper", "female", "region")}
    w = data["w"].to_numpy() if weights else np.ones(len(data))
    reference = sm.WLS(data["lwage"].to_numpy(), build_design_matrix(**observed), w).fit(cov_type="HC1")
    variables = observed | fixed_values

    def compute_mean_design_change(name, low, high):
        return np.average(
            build_design_matrix(**variables | {name: high}) - build_design_matrix(**variables | {name: low}), 0, w
        )

    gradients = [
        compute_mean_design_change(name, variables[name] - 1e-4, variables[name] + 1e-4) / 2e-4
        for name in ("educ", "exper")
    ]
    gradients += [
        compute_mean_design_change("female", False, True),
        compute_mean_design_change("region", "n", "s"),
        compute_mean_design_change("region", "n", "w"),
    ]
    expected = reference.t_test(np.array(gradients))
    actual = bh.ols(FORMULA, data, weights=weights, vcov="HC1").margins(at=fixed_values)
    assert actual["term"].to_list() == ["educ", "exper", "female", "region[s]", "region[w]"]
    assert_allclose(actual["estimate"], expected.effect, 1e-7)
    assert_allclose(actual["std_error"], expected.sd, 1e-7)


@pytest.mark.parametrize(
    "terms",
    ["poly(exper, 2) + educ", "scale(exper) + scale(exper)^2 + center(educ)", "I((exper - 9)^2/7) + exper + educ"],
)
def test_margins_are_invariant_to_parameterization(terms):
    for fixed_values in ({}, {"exper": 3}):
        expected = bh.ols("lwage ~ exper + exper^2 + educ", load_wages()).margins(["exper", "educ"], at=fixed_values)
        actual = bh.ols(f"lwage ~ {terms}", load_wages()).margins(["exper", "educ"], at=fixed_values)
        assert_allclose(actual.drop("term"), expected.drop("term"), 1e-8)


def test_margins_are_invariant_to_factor_coding():
    expected = bh.ols("lwage ~ region * educ + female * exper", load_wages()).margins().sort("term")
    actual = bh.ols("lwage ~ 0 + region + region:educ + female + female:exper", load_wages()).margins().sort("term")
    assert_allclose(actual.drop("term"), expected.drop("term"), 1e-8)


def test_margins_of_piecewise_linear_and_step_terms():
    fit = bh.ols("lwage ~ educ + ifelse(educ > 12, educ - 12, 0) + (exper > 9)", load_wages())
    _, below, above, step = fit.coef.values()
    assert_allclose(fit.margins()["estimate"], [below + above * (load_wages()["educ"] > 12).mean(), step])


def test_effect_that_the_fixed_effects_absorb_is_null():
    data = load_wooldridge("wagepan")
    fit = bh.ols("lwage ~ union * educ | nr", data)
    expected = fit.coef["union"] + fit.coef["union:educ"] * data["educ"].mean()
    assert_allclose(fit.margins()["estimate"], [expected, None])


def test_unknown_variable_or_level_is_rejected():
    fit = bh.ols(FORMULA, load_wages())
    with pytest.raises(bh.BetahatError, match="Did you mean 'educ'"):
        fit.margins("edu")
    with pytest.raises(bh.BetahatError, match="no level 'e'"):
        fit.margins(at={"region": "e"})


@pytest.mark.parametrize("effects", ["", " | numdep"])
def test_standardized_is_the_fit_on_scaled_data(effects):
    actual = bh.ols(f"wage ~ educ + exper^2{effects}", load_wages(), vcov="HC1").standardized()
    expected = bh.ols(f"scale(wage) ~ scale(educ) + scale(exper^2){effects}", load_wages(), vcov="HC1").tidy()
    assert_allclose(actual.drop("term"), expected.tail(2).drop("term"))


def test_at_accepts_boolean_as_text():
    fit = bh.ols("wage ~ educ * woman", load_wages().with_columns(woman=pl.col("female") == 1))
    assert_allclose(fit.margins("educ", at={"woman": "true"})["estimate"], [fit.coef["educ"] + fit.coef["educ:woman"]])
    with pytest.raises(bh.BetahatError, match="true or false"):
        fit.margins(at={"woman": 2})


@pytest.mark.parametrize(
    "fixed_values", [[1], {"educ": [1, 2]}, {"region": ["south"]}, {"educ": float("nan")}, {"educ": None}]
)
def test_at_requires_one_scalar_per_variable(fixed_values):
    with pytest.raises(bh.BetahatError, match="at= takes"):
        bh.ols("wage ~ educ * region", load_wages()).margins(at=fixed_values)


def test_factors_effects_are_named_as_its_terms_are():
    fit = bh.ols("wage ~ factor(numdep + 1)", load_wages())
    assert fit.margins()["term"].to_list() == fit.terms[1:]
