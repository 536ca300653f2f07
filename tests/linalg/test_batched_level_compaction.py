"""Groups and windows with factors of many levels, of which each regression has only some."""

import numpy as np
import polars as pl
import pytest

import betahat as bh
from betahat.linalg.batched import levels, solve


def make_data(row_count, level_count, group_count):
    rng = np.random.default_rng(level_count)
    group = np.sort(rng.integers(0, group_count, row_count))
    level = (rng.integers(0, level_count, row_count) // (1 + group % 3) + 7 * group) % level_count
    x = rng.normal(size=row_count)
    columns = {"y": x + level / 10 + rng.normal(size=row_count), "x": x, "g": group, "f": level}
    return pl.DataFrame(columns | {"w": rng.uniform(1, 2, row_count), "t": np.arange(row_count)})


def solve_directly(data):
    """The slope of x, its HC1 error and the residuals, by weighted least squares on the levels that occur."""
    design = np.column_stack([data["x"], data["f"].to_numpy()[:, None] == data["f"].unique().to_numpy()])
    scale = np.sqrt(data["w"].to_numpy())
    inverse = np.linalg.pinv(design * scale[:, None])
    coefficients = inverse @ (data["y"].to_numpy() * scale)
    residuals = data["y"].to_numpy() - design @ coefficients
    variance = np.sum((inverse[0] * residuals * scale) ** 2) * len(data) / (len(data) - design.shape[1])
    return coefficients[0], np.sqrt(variance), residuals


@pytest.mark.parametrize("formula", ["y ~ x + factor(f)", "y ~ 0 + factor(f) + x", "y ~ x + factor(f) + I(2 * x)"])
@pytest.mark.parametrize(("row_count", "level_count"), [(400, 12), (400, 40), (900, 300), (6000, 70)])
def test_groups_match_direct_least_squares(formula, row_count, level_count, kernels):
    data = make_data(row_count, level_count, 5)
    fits = bh.ols_by(formula, data, "g", weights="w", vcov="HC1")
    slopes, errors, residuals = zip(*map(solve_directly, data.partition_by("g")), strict=True)
    np.testing.assert_allclose(fits.coef["x"], slopes, rtol=1e-10)
    np.testing.assert_allclose(fits.std_error["x"], errors, rtol=1e-10)
    np.testing.assert_allclose(fits.residuals, np.concatenate(residuals), atol=1e-10)


def test_compacted_levels_map_to_correct_coefficients():
    data = make_data(600, 90, 4)
    fits = bh.ols_by("y ~ 0 + factor(f)", data, "g")
    for row, group in zip(fits.coef.drop("g").to_numpy(), data.partition_by("g"), strict=True):
        means = dict(group.group_by("f").agg(pl.col("y").mean()).iter_rows())
        expected = [means.get(level, np.nan) for level in data["f"].unique().sort()]
        np.testing.assert_allclose(row, expected, rtol=1e-11)


def test_windows_match_direct_least_squares():
    data = make_data(150, 60, 3)
    fits = bh.rolling("y ~ x + factor(f)", data, 80, time="t", weights="w", vcov="HC1")
    for stop in (80, 117, 150):
        slope, error, residuals = solve_directly(data[stop - 80 : stop])
        actual = fits.coef["x"][stop - 1], fits.std_error["x"][stop - 1], fits.residuals[stop - 1]
        np.testing.assert_allclose(actual, [slope, error, residuals[-1]], rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("formula", ["y ~ x * factor(f)", "y ~ factor(f) + x + factor(t % 5)", "y ~ x:factor(f)"])
def test_level_compaction_changes_no_result_or_note(formula, monkeypatch):
    data = make_data(500, 30, 6).with_columns(y=pl.when(pl.col("g") != 2).then("y"))
    compact = bh.ols_by(formula, data, "g")
    monkeypatch.setattr(levels, "MIN_DUMMY_COUNT", 10**6)
    full = bh.ols_by(formula, data, "g")
    assert compact.notes == full.notes
    np.testing.assert_allclose(compact.coef, full.coef, rtol=1e-9)
    np.testing.assert_allclose(compact.std_error, full.std_error, rtol=1e-9)


def test_solver_column_count_follows_levels_per_group(monkeypatch):
    column_counts = []
    original = solve.order_columns
    monkeypatch.setattr(
        solve, "order_columns", lambda roles: column_counts.append(len(roles.regressors)) or original(roles)
    )
    data = make_data(2000, 10, 50).with_columns(f=pl.col("f") + 10 * pl.col("g"))
    bh.ols_by("y ~ x + factor(f)", data, "g")
    assert 0 < max(column_counts) <= 11


@pytest.mark.parametrize("vcov", ["HC0", "HC1", "HC2", "HC3"])
@pytest.mark.parametrize("options", [{}, {"weights": "w"}, {"frequency_weights": "I(1 + t % 3)"}], ids=str)
@pytest.mark.parametrize("min_products", [0, 10**12], ids=["sparse", "dense"])
def test_wide_robust_errors_match_ols(vcov, options, min_products, monkeypatch):
    monkeypatch.setattr(levels, "MIN_SPARSE_PRODUCTS", min_products)
    data = make_data(1800, 60, 2)
    # Group 1 has the only row of level 99, which therefore has a leverage of 1.
    data = data.with_columns(f=pl.when(pl.col("t") == 1797).then(99).otherwise(pl.col("t") % 60))
    fits = bh.ols_by("y ~ x + factor(f)", data, "g", vcov=vcov, **options)
    for index, group in enumerate(data.partition_by("g")):
        expected = bh.ols("y ~ x + factor(f)", group, vcov=vcov, **options)
        errors = fits.std_error.select(expected.terms).to_numpy()[index]
        np.testing.assert_allclose(errors, expected.tidy()["std_error"], rtol=1e-9)
        statistic = fits.glance()["f_statistic"].to_numpy()[index]
        np.testing.assert_allclose(statistic, expected.glance()["f_statistic"].to_numpy()[0], rtol=1e-8)
