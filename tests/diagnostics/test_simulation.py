"""Simulation, against statsmodels on one sample and against theory over many."""

import numpy as np
import pytest
import statsmodels.api as sm
from scipy.stats import kstest, norm
from support import assert_allclose

import betahat as bh


def simulate_slope_summary(model="y = 5.5x + 12u", **options):
    return bh.simulate(model, **{"n": 100, "repetitions": 4000, "seed": 2} | options).tidy().row(1, named=True)


@pytest.mark.parametrize("vcov", ["classical", "HC0", "HC1", "HC2", "HC3"])
def test_sample_is_fitted_as_statsmodels_fits_it(vcov):
    model = "y = 1 - 2x + x^2/4 + 3 * x * z - 0.5 + 2(z > 0) + exp(z)*u"
    simulation = bh.simulate(model, 50, 3, vcov=vcov, seed=4, endogeneity=0.3, heteroskedasticity=0.2, correlation=0.5)
    y, x, z, u = simulation.data.to_numpy().T
    X = np.column_stack([np.ones(50), x, x**2, x * z, z > 0])
    assert [*simulation.truth.values()] == [0.5, -2, 0.25, 3, 2]
    assert_allclose(y, X @ [0.5, -2, 0.25, 3, 2] + np.exp(z) * u)
    reference = sm.OLS(y, X).fit(cov_type="nonrobust" if vcov == "classical" else vcov)
    assert_allclose([simulation.estimates.row(0), simulation.std_errors.row(0)], [reference.params, reference.bse])
    assert bh.ols(simulation.formula, simulation.data).terms == [*simulation.truth]


def test_draws_are_independent_standard_normals():
    # With n = 4, twice the mean of u is standard normal.
    draws = 2 * bh.simulate("y = u", n=4, repetitions=999_999, seed=1).estimates.to_numpy()
    assert kstest(draws.ravel(), "norm").pvalue > 0.01
    assert_allclose((np.abs(draws) > 3.5).sum(), draws.size * 2 * norm.sf(3.5), 0.15)
    halves = draws.ravel()[:499_999], draws.ravel()[500_000:]
    assert_allclose(np.corrcoef([*halves, *np.square(halves)]), np.eye(4), atol=0.005)


def test_ols_is_unbiased_and_its_intervals_cover():
    row = simulate_slope_summary()
    assert abs(row["bias"]) < 3 * row["bias_error"]
    assert_allclose(row["sd"], 12 / 97**0.5, 0.035)
    assert_allclose(row["coverage"], 0.95, atol=0.011)
    assert_allclose(simulate_slope_summary(n=4, level=0.8)["coverage"], 0.8, atol=0.02)


def test_endogeneity_and_omission_give_the_bias_of_theory():
    row = simulate_slope_summary(endogeneity=0.5)
    assert_allclose(row["bias"], 12 * 0.5, atol=3 * row["bias_error"])
    row = simulate_slope_summary("y = x + 3z + u", correlation=0.4, omit="z")
    assert_allclose(row["bias"], 3 * 0.4, atol=3 * row["bias_error"])


def test_heteroskedasticity_reduces_classical_but_not_robust_coverage():
    # E[x²u²] is 1 + 4h², so the classical variance is too small by that factor.
    assert_allclose(
        simulate_slope_summary(n=500, heteroskedasticity=0.5)["coverage"], 2 * norm.cdf(1.96 / 2**0.5) - 1, atol=0.02
    )
    assert_allclose(simulate_slope_summary(n=500, heteroskedasticity=0.5, vcov="HC3")["coverage"], 0.95, atol=0.011)


def test_seeded_result_is_bit_identical_across_thread_counts(monkeypatch):
    first = bh.simulate("y = x + u", repetitions=3000)
    monkeypatch.setenv("BETAHAT_THREADS", "1")
    assert bh.simulate("y = x + u", repetitions=3000, seed=first.seed).estimates.equals(first.estimates)
    assert first.estimates["x"].n_unique() == 3000
    assert f"seed {first.seed}" in str(first)


def test_samples_that_cannot_be_fitted_are_counted():
    simulation = bh.simulate("y = (x > 0) + u", n=4, repetitions=2000, seed=1)
    failed = simulation.estimates[:, 1].null_count()
    assert_allclose(failed / 2000, 1 / 8, atol=0.025)
    assert f"Left out {failed} samples" in str(simulation)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("5.5x + u", {}, "State the outcome"),
        (None, {}, "as text"),
        ("y = 2x", {}, "needs the error u"),
        ("y = y + u", {}, "is the outcome"),
        ("y = lag(x) + u", {}, "An equation has"),
        ("y = log(x) + u", {}, "No sample"),
        ("y = x + 2(3x) + u", {}, "No sample"),
        ("y = x/0 + u", {}, "not a finite"),
        ("y = x + u", {"n": 2}, "n must"),
        ("y = x + u", {"n": 10**12}, "n must"),
        ("y = x + u", {"repetitions": 10**12}, "repetitions must"),
        ("y = x + u", {"seed": -1}, "seed must"),
        ("y = x + u", {"endogeneity": 1.5}, "endogeneity must"),
        ("y = x + u", {"heteroskedasticity": float("nan")}, "heteroskedasticity must"),
        ("y = x + u", {"correlation": 0.5}, "more variables"),
        ("y = x + u", {"omit": "z"}, "omit cannot"),
        ("y = x + u", {"vcov": "CR2"}, "vcov cannot"),
    ],
)
def test_invalid_input_is_rejected(model, options, message):
    with pytest.raises(bh.BetahatError, match=message):
        bh.simulate(model, **options)
