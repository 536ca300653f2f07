"""Predictions, and fits to arrays, against statsmodels."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from support import assert_allclose, load_wooldridge

import betahat as bh

NEW_DATA = {"educ": [12, 16, 8], "exper": [10, 1, 60], "numdep": [0, 2, 2]}


@pytest.mark.parametrize("vcov", ["classical", "HC1"])
@pytest.mark.parametrize(("interval", "prefix"), [("confidence", "mean"), ("prediction", "obs")])
@pytest.mark.parametrize("terms", ["educ + exper + exper^2", "scale(educ) + poly(exper, 2)"])
def test_intervals_use_training_encodings_and_match_statsmodels(vcov, interval, prefix, terms, kernels):
    data = load_wooldridge("wage1")
    reference = smf.ols("lwage ~ educ + exper + I(exper * 1.0 * exper) + C(numdep)", data.to_pandas())
    reference = reference.fit(cov_type="HC1" if vcov == "HC1" else "nonrobust", use_t=True)
    fit = bh.ols(f"lwage ~ {terms} + factor(numdep)", data, vcov=vcov)
    for new_data in (NEW_DATA, None):
        expected = reference.get_prediction(new_data and pd.DataFrame(new_data)).summary_frame(0.1)[
            ["mean", f"{prefix}_ci_lower", f"{prefix}_ci_upper"]
        ]
        assert_allclose(fit.predict(new_data, interval=interval, level=0.9).drop("std_error"), expected)


def test_missing_regressor_gives_a_null():
    fit = bh.ols("lwage ~ log(educ) + factor(numdep)", load_wooldridge("wage1"))
    actual = fit.predict({"educ": [12, None, 0, 12], "numdep": [1, 1, 1, None]}, interval="prediction")
    assert [row.count(None) for row in actual.rows()] == [0, 4, 4, 4]


@pytest.mark.parametrize(
    ("new_data", "message"),
    [
        ({"educ": [12], "twice": [24], "numdep": [77]}, "level 77"),
        ({"educ": [12], "twice": [24]}, "no column 'numdep'"),
        ({"educ": [12], "twice": [5], "numdep": [1]}, "twice was dropped"),
    ],
)
def test_invalid_prediction_data_is_rejected(new_data, message):
    fit = bh.ols(
        "lwage ~ educ + twice + factor(numdep)", load_wooldridge("wage1").with_columns(twice=2 * pl.col("educ"))
    )
    with pytest.raises(bh.BetahatError, match=message):
        fit.predict(new_data)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("intercept_index", [None, 0, 2])
def test_ols_arrays_matches_statsmodels_without_adding_intercept(order, intercept_index, kernels):
    rng = np.random.default_rng(4)
    x = rng.normal(3, 1, (80, 3))
    y = rng.normal(size=80)
    w = rng.uniform(1, 2, 80)
    groups = rng.integers(0, 9, 80)
    x = np.array(x if intercept_index is None else np.insert(x, intercept_index, 1, axis=1), order=order)
    fit = bh.ols_arrays(y, x, weights=w, cluster=groups)
    reference = sm.WLS(y, x, w).fit(cov_type="cluster", cov_kwds={"groups": groups})
    assert_allclose(fit.tidy().select("estimate", "std_error"), np.column_stack([reference.params, reference.bse]))
    assert_allclose(fit.vcov, reference.cov_params())
    assert_allclose(fit.r_squared, reference.rsquared)
    assert_allclose(fit.predict(x[:5])["fitted"], reference.fittedvalues[:5])


def test_arrays_of_different_lengths_are_rejected():
    with pytest.raises(bh.BetahatError, match="differ in length"):
        bh.ols_arrays(np.ones(5), np.ones((6, 2)))


@pytest.mark.parametrize("container", [np.asarray, pd.DataFrame, pl.DataFrame])
def test_booleans_in_an_array_are_zeros_and_ones(container):
    rng = np.random.default_rng(5)
    x = rng.random((50, 2)) < 0.5
    y = rng.normal(size=50)
    assert_allclose([*bh.ols_arrays(y, container(x)).coef.values()], np.linalg.lstsq(1.0 * x, y)[0])


def test_ols_arrays_accepts_masked_outcome_and_integer_names():
    y = np.ma.masked_array([[1.0], [2], [9], [4]], [[0], [0], [1], [0]])
    x = np.array([[1, 1], [1, 2], [1, 3], [1, 4]])
    fit = bh.ols_arrays(y, x, names=np.array([0, 1]))
    assert_allclose([fit.nobs, fit.coef["1"], fit.predict((1, 7)).item()], [3, 1, 7])


@pytest.mark.parametrize(
    ("y", "x", "message"),
    [
        (pd.Series([1, 2, 4])[::-1], pd.DataFrame({"x": [1, 2, 3]}), "different indexes"),
        ([1, 2, 4], pd.DataFrame({"g": [*"aba"]}), "must hold numbers"),
        ([1, 2, 4], np.array([1j, 2, 3]), "rectangle of numbers"),
        (np.ones((3, 2)), [1, 2, 3], "one column"),
        ([[1, 2], [3], [4]], [1, 2, 3], "Convert it to numbers"),
        (None, [1, 2, 3], "column of values"),
    ],
)
def test_invalid_arrays_are_rejected(y, x, message):
    with pytest.raises(bh.BetahatError, match=message):
        bh.ols_arrays(y, x)


@pytest.mark.parametrize("new_data", [[2, 1], {"x1": [2], "x2": [1]}])
def test_prediction_rejects_non_unit_intercept_column(new_data):
    with pytest.raises(bh.BetahatError, match="x1 was all ones"):
        bh.ols_arrays([1, 2, 4], [[1, 1], [1, 2], [1, 3]]).predict(new_data)
