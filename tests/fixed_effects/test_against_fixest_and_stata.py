"""Absorbed fits against fixest and Stata."""

import json
from functools import cache

import polars as pl
import pytest
from support import assert_allclose, load_json_fixture, load_wooldridge, require_reference_path

import betahat as bh


@cache
def load_districts():
    return (
        load_wooldridge("mathpnl")
        .filter(pl.col("math4") < 75, pl.col("lfound").is_not_null())
        .with_columns(band=pl.col("lunch") // 5, size=(pl.col("lenrol") * 4).floor(), trend=pl.col("year") - 1995)
    )


@pytest.mark.parametrize(
    "case", load_json_fixture("fixed_effects"), ids=lambda case: f"{case['formula']}, {case['weighted']}"
)
def test_absorbed_fit_matches_fixest(case, kernels):
    fit = bh.ols(case["formula"], load_districts(), weights="enrol" if case["weighted"] else None)
    assert fit.nobs == case["nobs"]
    assert_allclose([fit.coef[term] for term in case["terms"]], case["estimates"], 1e-7)
    for kind, expected in case["errors"].items():
        refit = fit.with_vcov(kind) if kind in ("classical", "HC1") else fit.with_vcov(cluster=kind)
        assert_allclose([refit.std_error[term] for term in case["terms"]], expected, 1e-7)
    if "lfound" not in case["formula"]:  # with instruments, fixest's R² is that of the second stage
        assert_allclose(
            fit.glance().select("r_squared", "within_r_squared").row(0),
            [case["r_squared"], case["within_r_squared"]],
            1e-7,
        )


PANEL = "y_light ~ x1_light + x2_light + x3_light + x4_light + x5_light | firm_id"


@pytest.mark.parametrize(
    ("name", "formula", "options", "rtol"),
    [
        ("simpanel_xtreg_fe_conventional", PANEL, {}, 1e-9),
        ("simpanel_xtreg_fe_cluster", PANEL, {"cluster": "firm_id"}, 1e-9),
        ("mtcars_areg_robust", "mpg ~ hp | carb", {"vcov": "HC1"}, 2e-5),
        ("mtcars_areg_cluster", "mpg ~ hp | carb", {"cluster": "cyl"}, 2e-5),
    ],
)
def test_absorbed_fit_matches_stata(name, formula, options, rtol):
    (case,) = (
        case for case in json.loads(require_reference_path("stata/cases.json").read_text("utf-8")) if case["id"] == name
    )
    fit = bh.ols(formula, require_reference_path(f"stata/{case['data']}"), singletons="keep", **options)
    assert fit.nobs == case["N"]
    for actual, published in ((fit.coef, case["coefficients"]), (fit.std_error, case["std_errors"])):
        for term in published.keys() - {"_cons"}:
            assert_allclose(actual[term], published[term], rtol)
    assert_allclose(fit.glance()["f_statistic"][0], case["F"], 1e-6)
