"""CR2, CR3 and the wild cluster bootstrap, against their definitions."""

from itertools import product

import numpy as np
import polars as pl
import pytest
import reference_covariances as slow
from scipy import stats
from support import assert_allclose, use_compiled_kernels

import betahat as bh
from betahat import limits
from betahat.covariance.bootstrap import estimator as bootstrap_estimator
from betahat.covariance.bootstrap.distribution import BootstrapDraws

EFFECTS = [
    (),
    ("firm",),
    ("year",),
    ("firm", "year", "sector"),
    ("firm[control]", "year"),
    ("state", "sector[control]"),
]
for_each_model = pytest.mark.parametrize(
    ("effects", "weights", "instrument"), list(product(EFFECTS, (None, "w"), (None, "z"))), ids=str
)


def fit_with_reference(data, effects, weights, instrument, **options):
    """Return the fit and its dense reference regression, in which x has index 1."""
    data = data.with_columns(other=pl.col("lat").sin())
    formula_sections = ["y ~ other" if instrument else "y ~ other + x", " + ".join(effects), instrument and "x ~ z"]
    fit = bh.ols(" | ".join(filter(None, formula_sections)), data, weights=weights, singletons="keep", **options)
    return fit, slow.build_reference_regression(data, "y", ["other", "x"], effects, weights, instrument)


@for_each_model
def test_cr2_and_cr3_match_definitions(panel, effects, weights, instrument):
    for cluster in ("state", "firm"):
        fit, model = fit_with_reference(panel, effects, weights, instrument, vcov="CR2", cluster=cluster)
        (error,), (df,) = slow.compute_cr2_errors_and_df(model, panel[cluster], np.array([[0, 1.0]]))
        assert_allclose(
            [fit.std_error["x"], fit.p_value["x"]], [error, 2 * stats.t.sf(abs(fit.coef["x"]) / error, df)], 1e-8
        )
    assert_allclose(
        fit.with_vcov("CR3", cluster="state").std_error["x"], slow.compute_cr3_errors(model, panel["state"])[1], 1e-8
    )


@pytest.mark.parametrize("weights", [None, "w"])
def test_cr2_matches_definition_with_high_leverage_cluster(weights, kernels):
    rng = np.random.default_rng(1)
    data = pl.DataFrame({name: rng.normal(size=400) for name in "yxz"} | {"g": rng.integers(0, 130, 400)})
    data = data.with_columns(z=pl.col("z") * pl.when(pl.col("g") == 3).then(1).otherwise(1e-4), w=pl.col("x").abs() + 1)
    fit = bh.ols("y ~ x + z", data, vcov="CR2", cluster="g", weights=weights)
    contrasts = np.array([[1.0, 0, 0], [0, 1, 0], [2, 1e-3, 1]])
    errors, df = slow.compute_cr2_errors_and_df(
        slow.build_reference_regression(data, "y", ["x", "z"], (), weights), data["g"], contrasts
    )
    tidy = fit.tidy()[1:]
    predicted = fit.predict({"x": [2.0], "z": [1e-3]}, interval="confidence")
    margins = [*(tidy["conf_high"] - tidy["estimate"]), *(predicted["conf_high"] - predicted["fitted"])]
    assert_allclose(margins, errors * stats.t.ppf(0.975, df), 1e-7)


@pytest.mark.parametrize(("clustered", "robust"), [("CR2", "HC2"), ("CR3", "HC3")])
def test_single_row_clusters_reduce_to_hc2_and_hc3(panel, clustered, robust):
    fit = bh.ols("y ~ x + control", panel.with_row_index(), vcov=clustered, cluster="index")
    assert_allclose(fit.vcov, fit.with_vcov(robust).vcov)


def test_cr3_is_null_for_single_cluster_term(panel):
    fit = bh.ols("y ~ x + (state == 1)", panel, vcov="CR3", cluster="state")
    assert fit.tidy()["std_error"].is_null().to_list() == [False, False, True]
    assert "a single value of state" in fit.notes[-1]


def test_cr2_rejects_too_many_crossed_effects(panel, monkeypatch):
    monkeypatch.setattr(limits, "DUMMY_EFFECTS", 10)
    with pytest.raises(bh.BetahatError, match="these have 24"):
        bh.ols("y ~ x | firm", panel, vcov="CR2", cluster="year", singletons="keep")


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("instrument", [None, "z"])
@pytest.mark.parametrize("effects", [["firm"], ["firm[lat]", "year", "sector"]])
def test_cr3_refits_above_dummy_effects_limit(panel, monkeypatch, kernels, effects, instrument, weights):
    monkeypatch.setattr(limits, "DUMMY_EFFECTS", 10)
    formula = f"y ~ control{'' if instrument else ' + x'} | {' + '.join(effects)}{' | x ~ z' if instrument else ''}"
    fit = bh.ols(formula, panel, vcov="CR3", cluster="year", weights=weights, singletons="keep")
    model = slow.build_reference_regression(panel, "y", ["control", "x"], effects, weights, instrument)
    assert_allclose(fit.tidy()["std_error"], slow.compute_cr3_errors(model, panel["year"])[:2], 1e-8)


def test_cr3_refits_null_unidentified_terms_and_enforce_row_limit(panel, monkeypatch):
    monkeypatch.setattr(limits, "DUMMY_EFFECTS", 10)
    fit = bh.ols("y ~ x + (year == 2003) | firm", panel, vcov="CR3", cluster="year")
    assert fit.tidy()["std_error"].is_null().to_list() == [False, True]
    monkeypatch.setattr(limits, "REFITTED_ROWS", 1000)
    with pytest.raises(bh.BetahatError, match="9 times 170 rows"):
        fit.with_vcov("CR3", cluster="year")


def check_bootstrap(fit, model, clusters, signs, level):
    """Assert that the p-value matches explicit refits, and that it crosses 1 - level at each interval endpoint."""
    row = fit.tidy(level).filter(term="x").row(0, named=True)
    assert row["p_value"] == slow.compute_wild_bootstrap_p_value(model, clusters, 1, 0, signs)
    for end, step in ((row["conf_low"], -1e-6), (row["conf_high"], 1e-6)):
        inside, outside = (
            slow.compute_wild_bootstrap_p_value(model, clusters, 1, end + side * step, signs) for side in (-1, 1)
        )
        assert outside <= 1 - level < inside


@for_each_model
def test_bootstrap_enumerates_all_sign_vectors(panel, effects, weights, instrument):
    fit, model = fit_with_reference(panel, effects, weights, instrument, vcov=bh.WildBootstrap(), cluster="state")
    check_bootstrap(fit, model, panel["state"], np.array(list(product((-1, 1), repeat=7))).T, 0.9)
    assert_allclose(fit.vcov, fit.with_vcov(cluster="state").vcov)
    assert "128 draws" in fit.about.covariance


@pytest.mark.parametrize("kind", ["rademacher", "webb"])
@pytest.mark.parametrize("effects", [(), ("year", "firm")])
def test_bootstrap_with_random_draws_matches_refits(panel, kind, effects, kernels):
    fit, model = fit_with_reference(panel, effects, "w", None, vcov=bh.WildBootstrap(499, kind), cluster="firm", seed=7)
    check_bootstrap(fit, model, panel["firm"], BootstrapDraws(499, kind, 7).draw_weights(0, 499, 24), 0.95)


@pytest.mark.parametrize("instrument", [None, "z"])
def test_bootstrap_with_large_crossed_effect_matches_refits(panel, instrument, monkeypatch, kernels):
    monkeypatch.setattr(bootstrap_estimator, "MAX_BASIS_RANK", 0)
    fit, model = fit_with_reference(
        panel, ("firm", "year", "sector"), "w", instrument, vcov="bootstrap", cluster="year"
    )
    check_bootstrap(fit, model, panel["year"], np.array(list(product((-1, 1), repeat=9))).T, 0.95)


@pytest.mark.parametrize(("kind", "fourth_moment"), [("rademacher", 1), ("webb", 7 / 6)])
def test_bootstrap_weights_have_expected_moments(kind, fourth_moment):
    draws = BootstrapDraws(500, kind, 0).draw_weights(0, 500, 400)
    assert_allclose([np.mean(draws**power) for power in (1, 2, 3, 4)], [0, 1, 0, fourth_moment], 0, 0.02)


def test_seed_determines_bootstrap_result(panel):
    first, repeated, other = (bh.ols("y ~ x", panel, vcov="bootstrap", cluster="firm", seed=seed) for seed in (1, 1, 2))
    assert first.tidy().equals(repeated.tidy())
    assert not first.tidy().equals(other.tidy())


def test_four_clusters_cannot_reject_at_five_percent(panel):
    fit = bh.ols(
        "y ~ control", panel.with_columns(y=pl.col("y") + 1e5 * pl.col("control")), vcov="bootstrap", cluster="sector"
    )
    assert fit.tidy().row(1)[4:] == (2 / 16, -np.inf, np.inf)
    assert "webb" in fit.notes[-1]


def test_cr2_and_bootstrap_improve_coverage_with_few_unbalanced_clusters():
    rng = np.random.default_rng(0)
    cluster = np.repeat(np.arange(12), 2 + np.arange(12) ** 2 // 4)
    covered = []
    for _ in range(200):
        x, y = rng.normal(size=(2, 12))[:, cluster] + 0.7 * rng.normal(size=(2, len(cluster)))
        fit = bh.ols("y ~ x", {"y": y, "x": x, "g": cluster}, cluster="g")
        others = [fit.with_vcov(vcov, cluster="g") for vcov in ("CR2", bh.WildBootstrap(199))]
        covered.append([candidate.p_value["x"] > 0.05 for candidate in (fit, *others)])
    cr1, cr2, wild = np.mean(covered, axis=0)
    assert cr1 < 0.89 < min(cr2, wild) < 0.98


@pytest.mark.parametrize("instrument", [None, "z"])
@pytest.mark.parametrize("has_tiny_cluster", [False, True])
def test_large_clusters_match_definitions(has_tiny_cluster, instrument, kernels):
    """Compiled kernels replace large clusters by their Gram matrices, which are singular for a tiny cluster."""
    rng = np.random.default_rng(2)
    z, noise, other, errors = rng.normal(size=(4, 300))
    clusters = 2 * rng.integers(0, 4, 300)
    clusters[0] = 5 if has_tiny_cluster else 0
    data = pl.DataFrame({"y": z + errors, "x": 50 + z + noise, "z": z, "lat": other, "g": clusters, "w": 1 + noise**2})
    fit, model = fit_with_reference(data, (), None, instrument, vcov="CR2", cluster="g")
    (error,), (df,) = slow.compute_cr2_errors_and_df(model, data["g"], np.array([[0, 1.0]]))
    expected = [error, 2 * stats.t.sf(abs(fit.coef["x"]) / error, df)]
    assert_allclose([fit.std_error["x"], fit.p_value["x"]], expected, 1e-8)
    fit, model = fit_with_reference(data, (), "w", instrument, vcov="CR3", cluster="g")
    assert_allclose(fit.std_error["x"], slow.compute_cr3_errors(model, data["g"])[1], 1e-8)


@pytest.mark.parametrize("vcov", ["CR2", "CR3"])
def test_large_clusters_null_a_single_cluster_term_and_skip_dropped_rows(vcov):
    rng = np.random.default_rng(3)
    data = pl.DataFrame({"y": rng.normal(size=400), "x": rng.normal(size=400), "g": np.arange(400) % 6})
    data = data.with_columns(treated=pl.col("g") == 1, x=pl.when(pl.col("g") != 2).then("x"))
    expected = bh.ols("y ~ x + treated + I(2 * x)", data, vcov=vcov, cluster="g")
    with use_compiled_kernels():
        fit = bh.ols("y ~ x + treated", data, vcov=vcov, cluster="g")
    assert fit.std_error["treated"] is None
    assert_allclose([fit.std_error["x"], fit.p_value["x"]], [expected.std_error["x"], expected.p_value["x"]], 1e-9)
