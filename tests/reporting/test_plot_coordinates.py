"""Plotted coordinates, against R, statsmodels and direct formulas."""

from datetime import date, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.collections import PathCollection, QuadMesh
from matplotlib.figure import Figure
from scipy import stats
from support import assert_allclose, load_json_fixture, load_wooldridge

import betahat as bh
from betahat.reporting.plots.smoothing import compute_loess, compute_normal_quantiles

R_OUTPUT = load_json_fixture("plots")


def get_scatter_points(ax):
    return np.array(next(item for item in ax.collections if isinstance(item, PathCollection)).get_offsets()).T


def get_band_limits(ax, x):
    corners = ax.collections[-1].get_paths()[0].vertices
    return np.array([[f(corners[corners[:, 0] == x_value, 1]) for x_value in x] for f in (min, max)])


def get_annotation_texts(ax):
    return [text.get_text() for text in (*ax.texts, *ax.get_legend().get_texts())]


def fit_weighted_cars():
    return bh.ols("mpg ~ wt + hp", R_OUTPUT["data"], weights="carb")


def test_scatter_is_jittered_and_its_band_follows_the_covariance(ax):
    wages = load_wooldridge("wage1")
    assert bh.ols("wage ~ educ", wages, vcov="HC1").plot(ax=ax, level=0.9) is ax
    (x, y) = get_scatter_points(ax)
    (grid, line) = ax.lines[0].get_data()
    assert 0.2 < np.abs(x - wages["educ"].to_numpy()).max() <= 0.3
    assert_allclose(y, wages["wage"])
    reference = smf.ols("wage ~ educ", wages.to_pandas()).fit(cov_type="HC1", use_t=True)
    reference = reference.get_prediction(pd.DataFrame({"educ": grid}))
    assert_allclose(line, reference.predicted_mean)
    assert_allclose(get_band_limits(ax, grid), reference.conf_int(alpha=0.1).T)
    assert ax.get_xlabel() == "educ (jittered)"


@pytest.mark.parametrize("terms", ["exper + exper^2 + exper:female", "poly(exper, 2) + exper:female"])
def test_curve_holds_the_other_terms_at_their_means(ax, terms):
    wages = load_wooldridge("wage1")
    bh.ols(f"lwage ~ educ + female + {terms}", wages, weights="educ + 1").plot("fit", "exper", ax=ax, jitter=False)
    frame = wages.to_pandas()
    weights = wages["educ"].to_numpy() + 1
    reference = smf.wls("lwage ~ educ + female*exper + I(exper**2)", frame, weights=weights).fit()

    def predict_at_means(exper):
        means = {name: np.average(frame[name], weights=weights) for name in ("educ", "female")}
        return reference.get_prediction(pd.DataFrame({"exper": exper, **means}))

    grid, line = ax.lines[0].get_data()
    assert_allclose(line, predict_at_means(grid).predicted_mean)
    assert_allclose(get_band_limits(ax, grid), predict_at_means(grid).conf_int().T)
    assert_allclose(
        get_scatter_points(ax)[1],
        predict_at_means(frame["exper"].to_numpy()).predicted_mean + reference.resid,
        atol=1e-12,
    )


def test_logged_variable_is_drawn_on_the_scale_that_is_named():
    fit = bh.ols("log(salary) ~ log(sales)", load_wooldridge("ceosal1"))
    for term, label, transform in ((None, "log(sales)", np.asarray), ("sales", "sales", np.log)):
        ax = fit.plot("fit", term, ax=Figure().add_subplot())
        grid, line = ax.lines[0].get_data()
        assert_allclose(line, 4.822 + 0.25667 * transform(grid), 1e-4)
        assert ax.get_xlabel() == label


def test_factor_shows_each_levels_mean(ax):
    bh.ols("y ~ g", {"y": [1, 3, 5, 9, 4, None], "g": [*"aabbcd"]}).plot(ax=ax)
    assert_allclose(ax.lines[0].get_ydata(), [2, 7, 4])
    assert [label.get_text() for label in ax.get_xticklabels()] == [*"abc"]


def test_equation_plot_shows_coefficients_and_r_squared(ax):
    bh.ols("wage ~ educ", load_wooldridge("wage1")).plot("equation", ax=ax)
    assert "Fitted wage = −0.9049 + 0.5414 educ\nR² = 0.165" in get_annotation_texts(ax)


def test_decomposition_plot_matches_hand_calculation(ax):
    bh.ols("price ~ bedrooms", {"price": [10, 4, 6], "bedrooms": [4, 1, 1]}).plot("decomposition", ax=ax)
    assert_allclose([line.get_ydata() for line in ax.lines[-3:]], [[20 / 3, 5], [5, 4], [20 / 3, 4]])
    assert get_annotation_texts(ax)[:4] == [
        *("explained", "residual", "total"),
        "Sums of squares: total 18.67 = explained 16.67 + residual 2.000",
    ]


@pytest.mark.parametrize("formula", ["salary ~ sales", "log(salary) ~ log(sales)"])
def test_log_log_plot_shows_level_and_log_fits(ax, formula):
    levels, logs = bh.ols(formula, load_wooldridge("ceosal1")).plot("log-log", ax=ax)
    assert levels is ax
    for panel, expected in ((levels, [0.01547, 1174.005]), (logs, [0.25667, 4.822])):
        assert_allclose(np.polyfit(*panel.lines[0].get_data(), 1), expected, 1e-4)


def test_projection_keeps_lengths_and_angles(ax):
    axes = bh.ols("price ~ bedrooms", {"price": [10, 4, 6], "bedrooms": [4, 1, 1]}).plot("projection", ax=ax)
    ones, bedrooms, _, *vectors = (np.diff(line.get_data_3d())[:, 0] for line in axes.lines)
    expected_vectors = np.array([[10, 4, 6], [10, 5, 5], [0, -1, 1]])
    assert_allclose(np.inner(vectors, vectors), np.inner(expected_vectors, expected_vectors), atol=1e-12)
    assert_allclose(np.inner(vectors, ones) / np.linalg.norm(ones), expected_vectors @ [1, 1, 1] / 3**0.5, atol=1e-12)
    assert_allclose(
        np.inner(vectors, bedrooms) / np.linalg.norm(bedrooms), expected_vectors @ [4, 1, 1] / 18**0.5, atol=1e-12
    )
    assert "û = My = (0, −1, 1)" in get_annotation_texts(axes)


def test_weighted_projection_preserves_vector_norms(ax):
    axes = fit_weighted_cars().plot("projection", ax=ax)
    y, fitted = np.array([R_OUTPUT["data"]["mpg"], R_OUTPUT["fitted"]]) * np.sqrt(R_OUTPUT["data"]["carb"])
    lengths = [np.linalg.norm(np.diff(line.get_data_3d())) for line in axes.lines[-3:]]
    assert_allclose(lengths, np.linalg.norm([y, fitted, y - fitted], axis=1))


def test_smoother_is_loess(ax):
    bh.ols("mpg ~ wt", R_OUTPUT["data"]).plot("residuals", "wt", ax=ax)
    x, y = ax.lines[-1].get_data()
    assert_allclose(np.interp(np.linspace(x[0], x[-1], 80), x, y), R_OUTPUT["loess"], atol=1e-4)


def test_binning_many_points_preserves_smoother():
    rng = np.random.default_rng(1)
    x = np.append(rng.normal(size=999), 1e4)
    y = np.sin(x) + rng.normal(size=1000)
    inner = np.linspace(-1, 1, 9)
    few = compute_loess(x, y, None)
    many = compute_loess(np.tile(x, 30), np.tile(y, 30), None)
    assert_allclose(np.interp(inner, *many), np.interp(inner, *few), atol=0.01)


@pytest.mark.parametrize(
    ("kind", "term", "expected"),
    [
        ("residuals", None, [R_OUTPUT["fitted"], np.subtract(R_OUTPUT["data"]["mpg"], R_OUTPUT["fitted"])]),
        ("qq", None, [R_OUTPUT["normal_scores"], sorted(R_OUTPUT["standardized"])]),
        ("scale-location", None, [R_OUTPUT["fitted"], np.sqrt(np.abs(R_OUTPUT["standardized"]))]),
        ("leverage", None, [R_OUTPUT["leverage"], R_OUTPUT["standardized"]]),
        ("added-variable", "hp", [R_OUTPUT["added_x"], R_OUTPUT["added_y"]]),
    ],
)
def test_diagnostic_plot_points_match_r(ax, kind, term, expected):
    assert_allclose(get_scatter_points(fit_weighted_cars().plot(kind, term, ax=ax)), expected)


def test_leverage_names_rows_of_the_input(ax):
    padded = {name: [None, *values] for name, values in R_OUTPUT["data"].items()}
    bh.ols("mpg ~ wt + hp", padded, weights="carb").plot("leverage", ax=ax)
    assert {text.get_text() for text in ax.texts} == {
        f"row {index + 2}" for index in np.argsort(R_OUTPUT["cooks"])[-3:]
    }


def test_residual_plot_accepts_columns_outside_the_model():
    days = [date(2020, 1, 1) + timedelta(index) for index in range(5)]
    data = pl.DataFrame(
        {"y": [1, 2, None, 4, 9], "z": [5, None, 7, 8, 9], "day": days, "g": ["b", "a", "c", None, "b"]}
    )
    fit = bh.ols("y ~ 1", data)
    for term, expected in {
        "z": [[5, 8, 9], [-3, 0, 5]],
        "day": [[18262, 18263, 18265, 18266], [-3, -2, 0, 5]],
        "g": [[1, 0, 1], [-3, -2, 5]],
    }.items():
        assert_allclose(
            get_scatter_points(fit.plot("residuals", term, ax=Figure().add_subplot())), expected, atol=1e-12
        )


def test_thinned_normal_scores_are_true_order_statistics():
    values = np.random.default_rng(2).standard_t(3, 50_000)
    scores, quantiles = compute_normal_quantiles(values, None)
    ranks = np.rint(stats.norm.cdf(scores) * len(values) - 0.5).astype(int)
    assert_allclose(quantiles, np.sort(values)[ranks])
    assert len(quantiles) < 5_000
    assert {*range(1000), *range(49_000, 50_000)} <= {*ranks}


@pytest.mark.parametrize(
    ("formula", "controls"), [("y ~ x", ""), ("y ~ x + z", "+ z"), ("y ~ x + z | g", "+ z + C(g)")]
)
def test_bins_and_controls_are_fitted_together(ax, formula, controls):
    rng = np.random.default_rng(3)
    x = rng.normal(size=400)
    g = rng.integers(0, 5, 400)
    z = x + rng.normal(size=400)
    frame = pl.DataFrame({"x": x, "z": z, "g": g, "y": x**2 + z + g, "bin": x.argsort().argsort() // 50}).to_pandas()
    bh.ols(formula, frame).plot("binned", "x", bins=8, ax=ax)
    reference = smf.ols(f"y ~ C(bin) {controls}", frame).fit()
    assert_allclose(
        get_scatter_points(ax),
        [frame.groupby("bin")["x"].mean(), [reference.predict(frame.assign(bin=index)).mean() for index in range(8)]],
    )


@settings(max_examples=5)
@given(st.integers(0, 1000))
def test_frequency_weights_draw_as_the_expanded_data(seed):
    rng = np.random.default_rng(seed)
    data = pl.DataFrame({name: rng.normal(size=40) for name in "xyz"} | {"n": rng.integers(0, 4, 40)})
    expanded = data[np.repeat(np.arange(40), data["n"])]
    fits = bh.ols("y ~ x + z", data, frequency_weights="n"), bh.ols("y ~ x + z", expanded)
    for kind, options in {"qq": {}, "binned": {"bins": 4}}.items():
        assert_allclose(
            *(get_scatter_points(fit.plot(kind, ax=Figure().add_subplot(), **options)) for fit in fits), atol=1e-10
        )


def test_density_plot_counts_every_point(ax):
    x, y = np.random.default_rng(4).normal(size=(2, 30_000))
    bh.ols("y ~ x", {"x": x, "y": y}).plot(ax=ax)
    (mesh,) = (item for item in ax.collections if isinstance(item, QuadMesh | PathCollection))
    assert_allclose(mesh.get_array().filled(0), np.histogram2d(y, x, mesh.get_array().shape)[0])
