"""OLS against R's lm and sandwich; tests/fixtures/lm.R generates the expected values."""

import numpy as np
import polars as pl
import pytest
from reference_covariances import find_single_cluster_coefficients
from support import assert_allclose, load_json_fixture, load_wooldridge

import betahat as bh


@pytest.fixture(scope="module")
def wages():
    region = pl.when(south=1).then(pl.lit("south")).when(west=1).then(pl.lit("west"))
    return load_wooldridge("wage1").with_columns(
        region=region.when(northcen=1).then(pl.lit("north")).otherwise(pl.lit("east")),
        band="b" + (pl.col("exper") // 4).clip(0, 10).cast(pl.String).str.zfill(2),
        wed=pl.col("married") == 1,
        gaps=pl.when(pl.int_range(1, pl.len() + 1) % 17 > 0).then("tenure"),
        w=1 + pl.col("numdep") / 3,
    )


@pytest.mark.parametrize(
    "case", load_json_fixture("lm"), ids=lambda case: case["formula"] + (" [w]" if case["weighted"] else "")
)
def test_agrees_with_lm_and_sandwich(case, wages, kernels):
    fit = bh.ols(case["formula"], wages, weights="w" if case["weighted"] else None)
    assert_allclose(fit.tidy()["estimate"], case["estimate"])
    for kind, expected in case["std_error"].items():
        refit = fit.with_vcov(cluster="numdep") if kind == "cluster" else fit.with_vcov(kind)
        expected = np.array(expected, float)
        if kind == "cluster":  # sandwich reports a number for a term that depends on one cluster
            clusters = wages["numdep"].filter(fit.fitted.is_not_null()).to_numpy()
            expected[np.flatnonzero(expected >= 0)[find_single_cluster_coefficients(fit.geometry.X, clusters)]] = np.nan
        assert_allclose(refit.tidy()["std_error"], expected)
    glance = fit.glance().row(0, named=True)
    if "0 + region" not in case["formula"]:  # R ignores the intercept that the dummies imply
        assert_allclose(glance["r_squared"], case["r_squared"], atol=1e-15)
    for name in ("nobs", "sigma", "log_likelihood"):
        assert_allclose(glance[name], case[name])
    # R gives new rows a weight of 1 unless it is passed `weights`.
    predicted = fit.predict(wages.head(4).with_columns(w=1.0), interval="prediction")
    assert_allclose(predicted.select("fitted", "conf_low", "conf_high").rows(), case["prediction"])
