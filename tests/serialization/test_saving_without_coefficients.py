"""A model with only fixed effects has no coefficients, so the arrays of its covariance have an empty axis."""

import pytest
from support import assert_allclose

import betahat as bh

DATA = {"y": [1.0, 3.0, 4.0, 8.0, 2.0, 7.0], "firm": [1, 1, 2, 2, 3, 3]}


@pytest.mark.parametrize("vcov", ["CR2", bh.WildBootstrap(draws=99)], ids=["CR2", "bootstrap"])
def test_loaded_fit_predicts_group_means(vcov, tmp_path):
    path = tmp_path / "fit.json"
    bh.ols("y ~ 0 | firm", DATA, vcov=vcov, cluster="firm").save(path)
    predictions = bh.load(path).predict({"firm": [1, 2, 3]})
    assert_allclose(predictions["fitted"], [2.0, 6.0, 4.5])
