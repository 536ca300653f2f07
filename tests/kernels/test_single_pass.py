"""The fast path and the single-pass kernels for untransformed columns, against dense formulas."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from support import assert_allclose, use_compiled_kernels

import betahat as bh
from betahat.design import sample


def make_chunked_frame(columns):
    return pl.concat(pl.DataFrame(columns).iter_slices(30), rechunk=False)


CONTAINERS = {"dict": dict, "polars": pl.DataFrame, "chunked": make_chunked_frame, "pandas": pd.DataFrame}


def compute_dense_reference(y, x, groups=None):
    """Return the coefficients, the residuals, and the classical, HC0 and unscaled clustered standard errors."""
    x = np.column_stack([np.ones(len(y)), x])
    coefficients = np.linalg.lstsq(x, y)[0]
    bread = np.linalg.inv(x.T @ x)
    residuals = y - x @ coefficients
    scores = x * residuals[:, None] @ bread
    errors = [
        np.sqrt(bread.diagonal() * (residuals @ residuals) / (len(y) - x.shape[1])),
        np.linalg.norm(scores, axis=0),
    ]
    if groups is not None:
        errors.append(np.linalg.norm([scores[groups == group].sum(0) for group in np.unique(groups)], axis=0))
    return coefficients, residuals, *errors


@pytest.mark.parametrize("container", CONTAINERS.values(), ids=CONTAINERS)
@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "int64", "int8", "uint32"])
def test_fast_path_accepts_every_numeric_dtype(container, dtype):
    values = np.random.default_rng(0).uniform(0, 100, (70, 3)).astype(dtype)
    fit = bh.ols("y ~ a + b", container(dict(zip("yab", values.T, strict=True))))
    coefficients, residuals, classical, robust = compute_dense_reference(
        values[:, 0].astype(float), values[:, 1:].astype(float)
    )
    for candidate in (pickle.loads(pickle.dumps(fit)), fit):
        assert_allclose(candidate.tidy()["estimate"], coefficients, 1e-11)
        assert_allclose(candidate.tidy()["std_error"], classical, 1e-11)
        assert_allclose(candidate.with_vcov("HC0").tidy()["std_error"], robust, 1e-11)
        assert_allclose(candidate.residuals, residuals, atol=1e-10)


@pytest.mark.parametrize(
    ("column", "terms", "nobs"),
    [
        (pd.Categorical([1, 2, 3, 1, 2, 3]), ["x[2]", "x[3]"], 6),
        (pd.array([1, 2, None, 4, 7, 3], "Int64"), ["x"], 5),
        (np.ma.masked_equal([1, 2, 0, 4, 7, 3], 0), ["x"], 5),
        (pl.Series([1, 2, None, 4, 7, 3]), ["x"], 5),
        (np.array([1, 2, np.inf, 4, np.nan, 3]), ["x"], 4),
    ],
)
def test_categorical_and_incomplete_columns_are_not_treated_as_dense(column, terms, nobs):
    data = {"y": np.array([3.0, 1, 4, 1, 5, 9]), "x": column}
    for source in (data, (pl.DataFrame if isinstance(column, pl.Series) else pd.DataFrame)(data)):
        fit = bh.ols("y ~ x", source)
        assert (fit.terms[1:], fit.nobs) == (terms, nobs)


@pytest.mark.parametrize("seed", range(24))
def test_rows_are_excluded_at_any_tile_and_block_position(seed, monkeypatch):
    """Excluded rows contain extreme values and may fill entire tiles."""
    monkeypatch.setattr(sample, "BLOCK_ROWS", 1 << 16 if seed % 2 else 1 << 10)
    rng = np.random.default_rng(seed)
    row_count = [255, 256, 257, 1030, 8192, 9001][seed // 4]
    regressor_count = seed % 9 + 1
    values = rng.normal(size=(row_count, 1 + regressor_count)) + 20
    groups = rng.integers(0, 40, row_count)
    groups = np.sort(groups) if seed % 3 else groups
    faults = rng.integers(1, 6, row_count) * (rng.random(row_count) < seed % 4 / 8)
    faults[: row_count // 3 * (seed % 4 == 3)] = 1
    stored = np.where(faults[:, None], 1e200, values)
    fault_columns = rng.integers(0, 1 + regressor_count, row_count)
    stored[faults == 1, fault_columns[faults == 1]] = np.nan
    stored[faults == 2, fault_columns[faults == 2]] = np.inf
    columns = [
        pl.Series(f"x{j}", column).scatter(np.flatnonzero((faults == 3) & (fault_columns == j)), None)
        for j, column in enumerate(stored.T)
    ]
    data = pl.DataFrame(columns).with_columns(
        g=pl.Series(groups).scatter(np.flatnonzero(faults == 4), None), fault=faults
    )

    is_used = faults == 0
    coefficients, residuals, classical, robust, clustered = compute_dense_reference(
        values[is_used, 0], values[is_used, 1:], groups[is_used]
    )
    nobs = is_used.sum()
    cluster_count = len(np.unique(groups[is_used]))
    with use_compiled_kernels():
        formula = "x0 ~ " + " + ".join(data.columns[1 : 1 + regressor_count])
        fit = bh.ols(formula, data, cluster="g", where="fault != 5" if faults.any() else None)
    assert_allclose(fit.tidy()["estimate"], coefficients, atol=1e-9)
    assert_allclose(
        fit.tidy()["std_error"],
        clustered * np.sqrt((nobs - 1) / (nobs - regressor_count - 1) * cluster_count / (cluster_count - 1)),
    )
    assert_allclose(fit.with_vcov("HC0").tidy()["std_error"], robust)
    assert_allclose(fit.with_vcov("classical").tidy()["std_error"], classical)
    assert_allclose(fit.residuals.drop_nulls(), residuals, atol=1e-9)
    assert sum(fit.result.least_squares.sample_statistics.dropped.values()) == row_count - nobs


@pytest.mark.parametrize("row_count", [300, 41_000])
@pytest.mark.parametrize("mutation", ["last bit", "sign", "swap", "swap columns", "gap"])
def test_any_mutation_after_fit_is_detected(row_count, mutation):
    rng = np.random.default_rng(1)
    y = rng.normal(size=row_count)
    x = rng.integers(1, 1000, row_count).astype(float)
    fit = bh.ols("y ~ x", {"y": y, "x": x}, vcov="HC1")
    assert len(fit.residuals) == row_count
    match mutation:
        case "last bit":
            x[-1] = np.nextafter(x[-1], 0)
        case "sign":
            x[[3, 5]] *= -1
        case "swap":
            x[[0, 256]] = x[[256, 0]]
        case "swap columns":
            x[7], y[7] = y[7], x[7]
        case "gap":
            y[100] = np.nan
    with pytest.raises(bh.BetahatError, match="have changed"):
        fit.with_vcov("HC0")
