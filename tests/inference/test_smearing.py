"""Predictions of y from a model of log(y), against the direct formula."""

import numpy as np
import polars as pl
import pytest

import betahat as bh

NEW_FIRM = {"sales": [5000.0], "mktval": [10000.0], "ceoten": [10]}


@pytest.mark.parametrize("function", ["log", "log2", "log10"])
def test_example_6_7(function, tmp_path):
    """Wooldridge's smearing factor is 1.136, and the prediction from the rounded factor 1,262.76."""
    fit = bh.ols(f"{function}(salary) ~ log(sales) + log(mktval) + ceoten", "wooldridge:ceosal2")
    fit.save(tmp_path / "fit.json")
    for model in (fit, bh.load(tmp_path / "fit.json")):
        assert model.predict(NEW_FIRM, scale="original").item() == pytest.approx(1262.76, rel=1e-3)


def test_weights_log1p_and_prediction_interval():
    data = bh.read("wooldridge:wage1").with_columns(pl.col("educ").replace(0, None))
    fit = bh.ols("log1p(wage) ~ educ", data, weights="numdep + 1")
    used = data.with_columns(residual=fit.residuals).drop_nulls("residual")
    factor = np.average(np.exp(used["residual"]), weights=used["numdep"] + 1)
    logs = fit.predict(interval="prediction")
    actual = fit.predict(interval="prediction", scale="original")
    np.testing.assert_allclose(actual["fitted"], factor * np.exp(logs["fitted"]) - 1)
    np.testing.assert_allclose(actual["conf_high"], np.expm1(logs["conf_high"]))
    assert actual["std_error"].is_null().all()


def test_outcome_must_be_a_logarithm():
    with pytest.raises(bh.BetahatError, match="Write the logarithm in the formula"):
        bh.ols("lwage ~ educ", "wooldridge:wage1").predict(scale="original")


@pytest.mark.parametrize(("outcome", "shift"), [("log(wage + 1)", 1), ("log(2 + wage)", 2), ("log(wage - 0.5)", -0.5)])
def test_constant_in_the_logarithm_is_subtracted(outcome, shift):
    fit = bh.ols(f"{outcome} ~ educ", "wooldridge:wage1")
    expected = fit.fitted.exp() * fit.residuals.exp().mean() - shift
    np.testing.assert_allclose(fit.predict(scale="original")["fitted"], expected)
