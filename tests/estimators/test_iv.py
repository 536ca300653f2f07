"""LIML and GMM against linearmodels and published figures, and the conditional likelihood-ratio interval."""

from functools import partial

import numpy as np
import polars as pl
import pytest
from streaming import assert_equivalent_fits, write_partition_files
from support import assert_allclose, load_json_fixture, load_wooldridge

import betahat as bh

CARD_CONTROLS = "exper + expersq + black + smsa + south + smsa66 + " + " + ".join(f"reg66{i}" for i in range(2, 10))
CARD_FORMULA = f"lwage ~ {CARD_CONTROLS} | educ ~ nearc2 + nearc4"
FORMULA = "y ~ control | x ~ z1 + z2 + z3"


def simulate_data(strength=1.0, seed=0, row_count=200):
    generator = np.random.default_rng(seed)
    control, z1, z2, z3, confounder, noise = generator.normal(size=(6, row_count))
    x = strength * (z1 + z2) + control + confounder
    y = control + 0.5 * x + confounder + noise * (1 + np.abs(z1))
    return pl.DataFrame({"y": y, "control": control, "x": x, "z1": z1, "z2": z2, "z3": z3})


def test_estimators_match_linearmodels():
    for case in load_json_fixture("iv_estimators"):
        is_gmm = case["fuller"] is None
        estimate = bh.gmm if is_gmm else partial(bh.liml, fuller=case["fuller"])
        fit = estimate(case["formula"], load_wooldridge(case["dataset"]), **case["options"])
        assert_allclose(fit.tidy()["estimate"], case["coefficients"], 1e-7)
        assert_allclose(fit.tidy()["std_error"], case["std_errors"], 1e-7)
        assert_allclose(fit.glance()["hansen_j" if is_gmm else "kappa"].item(), case["statistic"], 1e-7)


def test_card_matches_published_figures():
    card = load_wooldridge("card")
    fit = bh.liml(CARD_FORMULA, card)
    assert_allclose([fit.coef["educ"], fit.std_error["educ"]], [0.1640278, 0.0554951], atol=5e-8)
    assert_allclose(fit.glance()["sargan"], fit.nobs * (1 - 1 / fit.glance()["kappa"]))
    assert_allclose(bh.liml(CARD_FORMULA, card, fuller=1).coef["educ"], 0.1582588, atol=5e-8)
    assert_allclose(bh.gmm(CARD_FORMULA, card).coef["educ"], 0.1552102, atol=5e-8)
    assert_allclose(fit.compute_clr_interval().intervals, [[0.06212, 0.33618]], atol=5e-6)


@pytest.mark.parametrize("estimate", [bh.liml, bh.gmm])
def test_instrument_tests_are_those_of_2sls(estimate):
    crime = load_wooldridge("crime4")
    formula = "lcrmrte ~ ldensity | county + year | lprbarr ~ ltaxpc + lmix"
    fit = estimate(formula, crime, cluster="county")
    two_stage = bh.ols(formula, crime, cluster="county")
    assert_equivalent_fits(fit.first_stages()["lprbarr"], two_stage.first_stages()["lprbarr"])
    assert fit.anderson_rubin() == two_stage.anderson_rubin()
    names = ["first_stage_f", "effective_f", "wu_hausman"]
    assert fit.glance()[names].equals(two_stage.glance()[names])
    assert f"skipped: not valid for {fit.about.method}" in fit.diagnostics()["note"]
    assert_allclose(fit.predict(crime)["fitted"], crime["lcrmrte"] - fit.residuals, 1e-7)
    assert_allclose(fit.glance()["ss_residual"].item(), (fit.residuals**2).sum())


@pytest.mark.parametrize("estimate", [bh.liml, bh.gmm])
def test_exactly_identified_model_equals_2sls(estimate):
    formula = "y ~ control | x ~ z1"
    fit = estimate(formula, simulate_data(), vcov="HC1")
    assert_allclose(fit.tidy().drop("term"), bh.ols(formula, simulate_data(), vcov="HC1").tidy().drop("term"))


@pytest.mark.parametrize("estimate", [bh.liml, bh.gmm])
def test_slopes_are_invariant_to_offsets_units_and_redundant_columns(estimate):
    data = simulate_data().with_columns((pl.all() * 1024).round() / 1024)
    expected = estimate(FORMULA, data, vcov="HC1").tidy().filter(term="x").drop("term")
    shifted = data.with_columns(pl.col("control", "z2", "x") + 2**31, z1=pl.col("z1") * 1e-9, z4=2 * pl.col("z3"))
    for formula in (FORMULA, FORMULA + " + z4", "y ~ 0 + factor(z1 > 1e9) + control | x ~ z1 + z2 + z3"):
        assert_allclose(estimate(formula, shifted, vcov="HC1").tidy().filter(term="x").drop("term"), expected, 1e-7)


@pytest.mark.parametrize("estimate", [bh.liml, bh.gmm])
def test_absorbed_effects_give_the_slopes_of_dummies(estimate):
    data = simulate_data().with_columns(group=pl.int_range(pl.len()) % 9)
    absorbed = estimate("y ~ control | group | x ~ z1 + z2 + z3", data, vcov="HC1")
    dummies = estimate("y ~ control + factor(group) | x ~ z1 + z2 + z3", data, vcov="HC1")
    assert_allclose(absorbed.tidy()["estimate"], [dummies.coef[term] for term in absorbed.terms])
    assert_allclose(absorbed.glance()["hansen_j"], dummies.glance()["hansen_j"])


def test_hac_gmm_matches_the_dense_formula():
    data = simulate_data().with_row_index("time")
    fit = bh.gmm("y ~ 0 + control | x ~ z1 + z2 + z3", data, vcov=bh.NeweyWest(lags=3), time="time")
    y = data["y"].to_numpy()
    X = data.select("control", "x").to_numpy()
    Z = data.select("control", "z1", "z2", "z3").to_numpy()
    kernel = (1 - np.abs(np.subtract.outer(np.arange(len(y)), np.arange(len(y)))) / 4).clip(0)
    inverse_weights = Z.T @ Z
    for _ in range(2):
        instruments = Z @ np.linalg.solve(inverse_weights, Z.T @ X)
        to_coefficients = np.linalg.solve(instruments.T @ X, instruments.T)
        residuals = y - X @ to_coefficients @ y
        error_covariance = kernel * np.outer(residuals, residuals)
        inverse_weights = Z.T @ error_covariance @ Z
    variances = (to_coefficients @ error_covariance @ to_coefficients.T).diagonal() * len(y) / (len(y) - 2)
    assert_allclose(fit.tidy()["estimate"], to_coefficients @ y)
    assert_allclose(fit.tidy()["std_error"], np.sqrt(variances))


@pytest.mark.parametrize("estimate", [bh.liml, bh.gmm])
def test_streamed_frequency_weights_equal_the_expanded_data(estimate, tmp_path):
    data = simulate_data().with_columns(count=pl.int_range(pl.len()) % 3 + 1)
    expanded = data[np.arange(data.height).repeat(data["count"].to_numpy()).tolist()]
    fit = estimate(FORMULA, write_partition_files(data, tmp_path), stream=True, frequency_weights="count", vcov="HC1")
    assert_equivalent_fits(fit, estimate(FORMULA, expanded, vcov="HC1"))


@pytest.mark.parametrize("options", [{"cluster": "group"}, {"vcov": "HC1"}])
def test_fuller_has_no_standard_error_if_the_instrument_varies_in_one_cluster_or_row(options):
    index = pl.int_range(pl.len())
    data = simulate_data().with_columns(group=index % 40, z1=pl.col("z1") * (index % 40 == 0))
    data = data if "cluster" in options else data.with_columns(z1=index == 0)
    fit = bh.liml("y ~ control | x ~ z1", data, fuller=1, **options)
    assert fit.tidy().filter(term="x")["std_error"].item() is None
    assert fit.notes == bh.ols("y ~ control | x ~ z1", data, **options).notes


@pytest.mark.parametrize("estimate", [bh.liml, bh.gmm])
@pytest.mark.parametrize("effects", ["", "| period"])
def test_dummy_of_one_cluster_has_no_standard_error(estimate, effects):
    index = pl.int_range(pl.len())
    data = simulate_data().with_columns(group=index % 20, period=index // 20)
    fit = estimate(f"y ~ control + I(group == 0) {effects} | x ~ z1 + z2 + z3", data, cluster="group")
    assert fit.tidy()["std_error"].is_null().to_list()[-3:] == [False, True, False]
    assert fit.notes[0] == "group has only 20 clusters, so the standard errors may be too small."


@pytest.mark.parametrize("estimate", [bh.ols, bh.liml, bh.gmm])
def test_perfect_fit_has_no_tests_of_its_residuals(estimate):
    fit = estimate("I(0.1 * x + 0.3 * control) ~ control | x ~ z1 + z2", simulate_data(), vcov="classical")
    assert fit.glance().select("sargan", "wu_hausman").row(0) == (None, None)
    assert fit.glance()["first_stage_f"].item() > 10


def test_invalid_requests_name_the_remedy():
    data = simulate_data().with_columns(pair=pl.int_range(pl.len()) % 2)
    with pytest.raises(bh.BetahatError, match="liml needs instruments"):
        bh.liml("y ~ x", data)
    with pytest.raises(bh.BetahatError, match="fuller must be a non-negative number"):
        bh.liml(FORMULA, data, fuller=-1)
    with pytest.raises(bh.BetahatError, match="LIML is undefined"):
        bh.liml(FORMULA, data[:5])
    with pytest.raises(bh.BetahatError, match="GMM has no weight matrix"):
        bh.gmm(FORMULA, data, cluster="pair")
    with pytest.raises(bh.BetahatError, match=r'with_vcov\("classical"\)'):
        bh.gmm(FORMULA, data).compute_clr_interval()
    assert bh.gmm(FORMULA, data).with_vcov().about.covariance == "robust (HC1)"
    assert bh.gmm(FORMULA, data, vcov="classical").notes == ("The weight matrix is classical, so GMM equals 2SLS.",)


def simulate_clr_p_value(data, null_value):
    """Moreira's statistic from its definition, against 200,000 draws from its conditional distribution."""
    controls = np.column_stack([np.ones(data.height), data["control"]])
    values = data.select("y", "x", "z1", "z2", "z3").to_numpy()
    Y, Z = np.hsplit(values - controls @ np.linalg.lstsq(controls, values)[0], [2])
    projected = np.linalg.qr(Z).Q.T @ Y
    omega = (Y.T @ Y - projected.T @ projected) / (data.height - 5)
    b = np.array([1, -null_value])
    a = np.linalg.solve(omega, [null_value, 1])
    T = projected @ a / np.sqrt(a @ omega @ a)
    S = np.vstack([projected @ b / np.sqrt(b @ omega @ b), np.random.default_rng(1).normal(size=(200_000, 3))])
    difference = np.vecdot(S, S) - T @ T
    ratios = (difference + np.sqrt(difference**2 + 4 * (S @ T) ** 2)) / 2
    return ratios[0], (ratios[1:] > ratios[0]).mean()


@pytest.mark.parametrize(("strength", "seed", "finite_count"), [(1, 0, 2), (0.05, 1, 2), (0, 0, 0)])
def test_clr_set_inverts_the_conditional_test(strength, seed, finite_count):
    data = simulate_data(strength, seed)
    confidence_set = bh.ols(FORMULA, data).compute_clr_interval(0.9)
    statistic, p_value = simulate_clr_p_value(data, 0)
    assert_allclose(confidence_set.statistic, statistic)
    assert_allclose(confidence_set.p_value, p_value, atol=0.004)
    bounds = [bound for bound in np.ravel(confidence_set.intervals) if np.isfinite(bound)]
    assert len(bounds) == finite_count
    assert_allclose([simulate_clr_p_value(data, bound)[1] for bound in bounds], [0.1] * finite_count, atol=0.003)
