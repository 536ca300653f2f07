"""Poisson, logit and probit against R's glm, sandwich and fixest, and against Wooldridge's Example 17.1."""

import numpy as np
import pytest
from scipy import stats
from support import assert_allclose, load_json_fixture, load_wooldridge

import betahat as bh

COVARIANCE_OPTIONS = {
    "NW": {"vcov": bh.NeweyWest(2), "unit": "id", "time": "year"},
    "DK": {"vcov": bh.DriscollKraay(1), "time": "year"},
    "Conley": {"vcov": bh.Conley("lat", "lon", 300 * 6371 / 6376)},  # fixest's Earth has a radius of 6,376 km
    **{name: {"vcov": name} for name in ("classical", "HC0", "HC1", "HC2", "HC3")},
}
PARTICIPATION = "inlf ~ nwifeinc + educ + exper + expersq + age + kidslt6 + kidsge6"


def compute_unrepaired_errors(fit):
    """Return the standard errors before any repair of the covariance, negative where the variance is."""
    _, contrasts = fit.result.estimate.extract_coefficients()
    variances = np.diag(contrasts @ fit.result.covariance.unrepaired @ contrasts.T)
    return np.sign(variances) * np.sqrt(np.abs(variances))


@pytest.mark.parametrize("case", load_json_fixture("glm"), ids="{family}, {formula}, {weighted}".format_map)
def test_estimates_errors_and_statistics_match_r(case, routes, solver_route):
    weights = "w" if case["weighted"] else None
    fit = getattr(bh, case["family"])(case["formula"], routes, weights=weights, offset=case.get("offset"))
    assert fit.nobs == case["nobs"]
    assert_allclose(fit.tidy()["estimate"], case["estimates"], 1e-8)
    statistics = fit.glance().select(*case["statistics"]).row(0)
    assert_allclose(statistics, list(case["statistics"].values()), 1e-9)
    for name, expected in case["errors"].items():
        options = COVARIANCE_OPTIONS.get(name, {"cluster": name})
        assert_allclose(compute_unrepaired_errors(fit.with_vcov(**options)), expected, 1e-6)


@pytest.mark.parametrize(("function", "expected"), [(bh.logit, 0.221170), (bh.probit, 0.130905)])
def test_labor_force_participation_matches_wooldridge(function, expected, kernels, solver_route):
    fit = function(PARTICIPATION, load_wooldridge("mroz"))
    assert round(fit.coef["educ"], 6) == expected
    assert fit.glance()["pseudo_r_squared"].round(3).item() == (0.220 if function is bh.logit else 0.221)


@pytest.mark.parametrize(
    ("options", "distribution"),
    [({}, stats.norm), ({"vcov": "classical"}, stats.norm), ({"cluster": "year"}, stats.t(3))],
)
def test_statistics_are_normal_or_t_with_clusters(options, distribution, routes):
    row = bh.poisson("flights ~ growth", routes, **options).tidy().row(1, named=True)
    assert_allclose(row["p_value"], 2 * distribution.sf(abs(row["statistic"])))
    assert_allclose(row["conf_high"], row["estimate"] + distribution.ppf(0.975) * row["std_error"])
