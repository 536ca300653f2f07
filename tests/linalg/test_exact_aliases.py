"""Collinear columns in large fits, which a pass over the rows confirms without a double-double Gram matrix."""

import numpy as np
import polars as pl
import pytest
from support import assert_allclose

import betahat as bh
from betahat.estimators import least_squares

ROW_COUNT = 600


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(3)
    y, a, b, z = rng.normal(size=(4, ROW_COUNT))
    year = rng.integers(2000, 2010, ROW_COUNT)
    birth = rng.integers(1940, 1980, ROW_COUNT)
    columns = {"y": y + a, "a": a, "b": b, "z": z, "p": z + b + y, "total": a + 1e4 * b, "year": year, "birth": birth}
    dummies = {f"d{level}": (birth % 3 == level) * 1 for level in range(3)}
    extras = {"age": year - birth, "w": rng.lognormal(size=ROW_COUNT), "firm": np.arange(ROW_COUNT) // 6}
    return pl.DataFrame(columns | dummies | extras)


@pytest.fixture(params=[0, np.inf], ids=["alias pass", "double-double"])
def min_products(request, monkeypatch):
    monkeypatch.setattr(least_squares, "MIN_PRODUCTS_FOR_ALIAS_PASS", request.param)
    return request.param


@pytest.mark.parametrize(
    ("kept", "dropped", "suffix"),
    [
        (["a", "b"], "total", ""),
        (["a", "year", "birth"], "age", ""),
        (["a", "d0", "d1"], "d2", ""),
        (["a", "d0", "d1"], "d2", " | firm"),
    ],
)
def test_a_collinear_column_is_dropped(data, kept, dropped, suffix, min_products, kernels, monkeypatch):
    if not min_products:
        monkeypatch.delattr(least_squares, "compute_gram_double_double")
    fit = bh.ols(f"y ~ {' + '.join([*kept, dropped])}{suffix}", data, weights="w")
    constants = np.eye(ROW_COUNT // 6)[data["firm"]] if suffix else np.ones((ROW_COUNT, 1))
    root_weights = np.sqrt(data["w"].to_numpy())
    matrix = np.column_stack([data[kept].to_numpy(), constants]) * root_weights[:, None]
    expected, *_ = np.linalg.lstsq(matrix, data["y"].to_numpy() * root_weights)
    assert_allclose([fit.coef[name] for name in kept], expected[: len(kept)], 1e-8)
    assert any(dropped in note and "collinear" in note for note in fit.notes)


def test_a_collinear_control_is_dropped_in_2sls(data, min_products):
    regressors, instruments = (np.c_[np.ones(ROW_COUNT), data["a", "b", last].to_numpy()] for last in "pz")
    expected = np.linalg.solve(instruments.T @ regressors, instruments.T @ data["y"].to_numpy())
    assert_allclose(bh.ols("y ~ a + b + total | p ~ z", data).coef["p"], expected[-1])


def test_a_column_that_only_seems_collinear_is_kept(data, min_products):
    nearly_collinear = data.with_columns(code=pl.col("birth") * 10**9 + pl.col("d0"))
    expected, *_ = np.linalg.lstsq(np.c_[np.ones(ROW_COUNT), data["birth", "d0"].to_numpy()], data["y"].to_numpy())
    assert_allclose(bh.ols("y ~ birth + code", nearly_collinear).coef["code"], expected[-1], 1e-8)
