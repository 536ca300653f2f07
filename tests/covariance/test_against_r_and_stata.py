"""Covariances against fixest, estimatr, sandwich and Stata's published output."""

import json

import numpy as np
import pytest
from support import assert_allclose, load_json_fixture, require_reference_path

import betahat as bh

OPTIONS = {
    "NW": {"vcov": bh.NeweyWest(2), "unit": "id", "time": "year"},
    "DK": {"vcov": bh.DriscollKraay(1), "time": "year"},
    "Conley": {"vcov": bh.Conley("lat", "lon", 300 * 6371 / 6376)},  # fixest's Earth has a radius of 6,376 km
    **{name: {"vcov": name} for name in ("classical", "HC1", "HC2", "HC3")},
    **{f"{kind} {key}": {"vcov": kind, "cluster": key} for kind in ("CR2", "CR3") for key in ("id", "band")},
}


@pytest.mark.parametrize(
    "case", load_json_fixture("covariances"), ids="{peer}, {formula}, {vcov}, {weighted}".format_map
)
def test_standard_errors_match_r_packages(case, routes):
    options = OPTIONS.get(case["vcov"], {"cluster": case["vcov"]})
    fit = bh.ols(case["formula"], routes, weights="w" if case["weighted"] else None, **options)
    solution = fit.result.least_squares.solution
    terms = case["terms"]
    assert_allclose([fit.coef[term] for term in terms], case["estimate"], 1e-7)
    columns = {item.name: item.column for item in fit.result.least_squares.regressors}
    contrasts = solution.to_coefficients[[columns[term] for term in terms]]
    variances = np.diag(contrasts @ fit.result.covariance.unrepaired @ contrasts.T)
    assert_allclose(np.sign(variances) * np.sqrt(np.abs(variances)), case["std_error"], 1e-7)
    if not any("repaired" in note for note in fit.notes):
        assert_allclose([fit.std_error[term] for term in terms], case["std_error"], 1e-7)
    if case["p_value"]:
        assert_allclose([fit.p_value[term] for term in terms], case["p_value"], 1e-7)


PANEL = "y_light ~ x1_light + x2_light + x3_light + x4_light + x5_light | firm_id"
HOUSING = "rent ~ pcturban | hsngval ~ faminc + region"
STATA_CASES = {
    "macro_newey4": ("g_realinv ~ g_realgdp + L_realint", {"vcov": bh.NeweyWest(4), "time": "t"}),
    "grunfeld_cluster": ("invest ~ mvalue + kstock", {"cluster": "company"}),
    "grunfeld_aweight_robust": ("invest ~ mvalue + kstock", {"vcov": "HC1", "weights": "w"}),
    "cpunish_fweight_cluster": (
        "executions ~ income + perpoverty + perblack + LN_VC100k96 + south + degree",
        {"cluster": "id", "frequency_weights": "fweight"},
    ),
    "hsng_2sls_unadjusted_small": (HOUSING, {}),
    "hsng_2sls_robust_small": (HOUSING, {"vcov": "HC1"}),
    "simpanel_xtreg_fe_conventional": (PANEL, {}),
    "simpanel_xtreg_fe_cluster": (PANEL, {"cluster": "firm_id"}),
    "mtcars_areg_robust": ("mpg ~ hp | carb", {"vcov": "HC1"}),
    "mtcars_areg_cluster": ("mpg ~ hp | carb", {"cluster": "cyl"}),
    "petersen_ols": ("y ~ x", {}),
    "petersen_robust": ("y ~ x", {"vcov": "HC1"}),
    "petersen_firm": ("y ~ x", {"cluster": "firmid"}),
}
# (rtol, atol). A standard error derived as published b / published t carries the rounding error of both.
PUBLISHED_TOLERANCES = {"petersen": (0, 5e-5), "mtcars": (1.4e-5, 0), "hsng": (2.5e-9, 0), "simpanel": (1e-10, 0)}


def test_standard_errors_match_stata():
    cases = json.loads(require_reference_path("stata/cases.json").read_text(encoding="utf-8"))
    assert {case["id"] for case in cases} == set(STATA_CASES)
    for case in cases:
        formula, options = STATA_CASES[case["id"]]
        fit = bh.ols(formula, require_reference_path(f"stata/{case['data']}"), singletons="keep", **options)
        assert fit.nobs == case["N"]
        assert fit.result.covariance.df == case.get("df_r", fit.result.covariance.df)
        for actual, expected in ((fit.coef, case["coefficients"]), (fit.std_error, case["std_errors"])):
            names = {name: name.replace("_cons", "(Intercept)") for name in expected}
            names = {name: term for name, term in names.items() if name != "_cons" or term in fit.terms}
            tolerances = PUBLISHED_TOLERANCES.get(case["id"].split("_")[0], (1e-12, 1e-14))
            assert_allclose([actual[term] for term in names.values()], [expected[name] for name in names], *tolerances)
        if "F" in case:
            assert_allclose(fit.glance()["f_statistic"], [case["F"]], 1e-6)
