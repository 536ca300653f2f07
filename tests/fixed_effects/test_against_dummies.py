"""Absorbed fixed effects equal the dummy-variable regression, for every solver."""

import numpy as np
import polars as pl
import pytest
from fixed_effect_helpers import (
    build_dummy_matrix,
    fit_with_dummies,
    make_core_periphery_panel,
    make_cycle_graph_panel,
    make_panel,
    make_random_panel,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.sparse.linalg import splu
from support import assert_allclose, use_compiled_kernels

import betahat as bh
from betahat import limits
from betahat.fixed_effects import demeaning
from betahat.fixed_effects.solver import approximate_cholesky, preconditioners, rank, schur_system, sorted_rows

EFFECTS = [
    "a",
    "a + b",
    "b + a + c",
    "a + b^c",
    "a^c + b^c",
    "a[s]",
    "a[c] + c",
    "a + b + b[s]",
    "a + a[s]",
    "a + b[s, w]",
    "b[s, c] + a[s] + c",
]


def assert_matches_dummy_fit(data, effects, weights=None, kinds=("classical", "HC2", "HC3")):
    fit = bh.ols(f"y ~ x + z | {effects}", data, weights=weights, singletons="keep")
    expected = fit_with_dummies(data, effects, weights)
    assert_allclose(fit.tidy()["estimate"], expected.slopes)
    assert_allclose(fit.residuals, expected.residuals, atol=1e-9)
    assert fit.glance()["df_residual"][0] == expected.df
    for kind in kinds:
        assert_allclose(fit.with_vcov(kind).tidy()["std_error"], expected.std_errors[kind], 1e-8)
    assert_allclose(
        fit.predict(data.drop("y").reverse())["fitted"].reverse(), data["y"] - expected.residuals, atol=1e-8
    )


@pytest.mark.parametrize("effects", EFFECTS)
@pytest.mark.parametrize("weights", [None, "w"])
def test_every_effect_specification_matches_dummies(effects, weights, kernels):
    assert_matches_dummy_fit(make_random_panel(), effects, weights)


@settings(max_examples=30)
@given(st.integers(0, 999), st.sampled_from(["a + b", "a + b + c", "a[s] + b"]), st.integers(2, 45), st.integers(1, 45))
def test_disconnected_designs_match_dummies(seed, effects, first, second):
    assert_matches_dummy_fit(make_random_panel(seed, 150, (first, second, 8)), effects, kinds=["classical"])


@pytest.mark.parametrize(
    ("effects", "sizes"),
    [
        ("a + b", (150, 70, 2)),  # stars alone
        ("c + b + a", (150, 70, 11)),  # stars and a border of two SIMD vectors
        ("a + b + c", (150, 70, 66)),  # too wide for a border
        ("a + b + c + n", (150, 70, 5)),
        ("a + b[s]", (250, 110, 2)),  # stars with slopes
        ("a + b[s, w] + c", (250, 70, 5)),
        ("a[s] + b[s, w] + c", (100, 70, 5)),
        ("a + b + c", (12, 5, 3)),  # stored matrices
        ("a + b", (90, 15, 2)),  # stored matrices if the rows are not sorted
    ],
)
@pytest.mark.parametrize(("weights", "is_sorted"), [(None, True), ("w", False)])
@pytest.mark.parametrize("max_dense_size", [50, 400])
def test_each_form_of_the_compiled_schur_complement_matches_dummies(
    effects, sizes, weights, is_sorted, max_dense_size, monkeypatch
):
    monkeypatch.setattr(sorted_rows, "ROWS_PER_TASK", 256)
    monkeypatch.setattr(schur_system, "MAX_SMALL_SYSTEM_SIZE", max_dense_size)
    data = make_random_panel(size=900, sizes=sizes)
    with use_compiled_kernels():
        assert_matches_dummy_fit(data.sort("a") if is_sorted else data, effects, weights, kinds=["classical"])


@pytest.mark.parametrize("effects", ["a[s] + b", "a[s] + b + c", "a[s] + b[s]", "a[s, n] + b[w] + c"])
@pytest.mark.parametrize(("weights", "max_share"), [(None, 1), ("w", 1), (None, 0)])
def test_slopes_of_groups_that_seldom_move_match_dummies(effects, weights, max_share, monkeypatch):
    monkeypatch.setattr(sorted_rows, "ROWS_PER_TASK", 256)
    monkeypatch.setattr(schur_system, "MAX_SMALL_SYSTEM_SIZE", 10)
    monkeypatch.setattr(schur_system, "MAX_CONDENSED_VARIATION_SHARE", max_share)
    rng = np.random.default_rng(0)
    rows = np.arange(720)
    firms = rng.integers(0, 30, 720)[np.maximum.accumulate(rows * ((rows % 8 == 0) | (rng.random(720) < 0.15)))]
    with use_compiled_kernels():
        assert_matches_dummy_fit(make_panel(a=rows // 8, b=firms, c=rows % 8), effects, weights, kinds=["classical"])


def test_slopes_that_only_rows_of_low_weight_identify_are_absorbed(kernels):
    rows = np.arange(400)
    data = make_panel(a=rows // 10, b=np.where(rows == 0, 1, rows // 200))
    data = data.with_columns(w=pl.when(pl.col("a") == 0).then(1e-9).otherwise(1.0))
    assert abs(bh.ols("y ~ x | a[s] + b", data, weights="w").residuals[0]) < 1e-3


@pytest.mark.parametrize(
    "slope_variable",
    [pl.col("a") % 7, pl.col("b").sin(), pl.col("c"), pl.int_range(pl.len()).over("b") % 2],
    ids=["constant in a", "constant in b", "the third effect", "sums that cancel"],
)
def test_degenerate_slopes_in_the_condensed_complement_match_dummies(slope_variable):
    data = make_random_panel(size=300, sizes=(230, 105, 4))
    data = pl.concat([data, *(make_random_panel(seed, 300).with_columns(data["a", "b"]) for seed in (1, 2, 3))])
    data = data.sort("a", "b", maintain_order=True).with_columns(a=pl.col("a") + 230 * (pl.col("b") % 2))
    with use_compiled_kernels():
        assert_matches_dummy_fit(data.with_columns(s=slope_variable), "a + b[s] + c", kinds=["classical"])


@pytest.mark.parametrize("is_sorted", [True, False])
def test_unbalanced_panel_of_many_units_matches_demeaned_dummies(is_sorted):
    """The units span several partial sums and several tasks."""
    rng = np.random.default_rng(0)
    unit, year = np.indices((12_000, 19)).reshape(2, -1)
    is_observed = np.abs(year - rng.integers(0, 19, 12_000)[unit]) < rng.integers(2, 16, 12_000)[unit]
    data = make_panel(a=unit[is_observed], b=year[is_observed])
    data = data if is_sorted else data.sample(fraction=1, shuffle=True, seed=0)
    columns = ["y", "x", "z", *((pl.col("b") == year).cast(float).alias(str(year)) for year in range(1, 19))]
    demeaned = data.select("a", *columns).select(pl.exclude("a") - pl.exclude("a").mean().over("a")).to_numpy()
    coefficients = np.linalg.lstsq(demeaned[:, 1:], demeaned[:, 0])[0]
    fit = bh.ols("y ~ x + z | a + b", data)
    assert_allclose(fit.tidy()["estimate"], coefficients[:2], 1e-11)
    assert_allclose(fit.residuals, demeaned[:, 0] - demeaned[:, 1:] @ coefficients, atol=1e-10)


@pytest.mark.parametrize("effect_scale", [0, 5, 1e4])
@pytest.mark.parametrize("max_dense_size", [50, 400])
def test_moments_are_accurate_whatever_share_the_effects_explain(effect_scale, max_dense_size, monkeypatch):
    """Adding effects to the columns must not change the fit, though it rules out computing moments by subtraction."""
    monkeypatch.setattr(schur_system, "MAX_SMALL_SYSTEM_SIZE", max_dense_size)
    data = make_random_panel(size=900, sizes=(90, 70, 5))
    expected = fit_with_dummies(data, "a + b + c", "w")
    effects = effect_scale * (pl.col("a").sin() + pl.col("b").cos())
    with use_compiled_kernels():
        fit = bh.ols(
            "y ~ x + z | a + b + c", data.with_columns(pl.col("y", "x") + effects), weights="w", singletons="keep"
        )
    assert_allclose(fit.tidy()["estimate"], expected.slopes, 1e-11)
    assert_allclose(fit.tidy()["std_error"], expected.std_errors["classical"], 1e-11)
    ss_residual = data["w"].to_numpy() @ expected.residuals**2
    log_likelihood = (np.log(data["w"].to_numpy()).sum() - 900 * (np.log(2 * np.pi * ss_residual / 900) + 1)) / 2
    assert_allclose(fit.glance()["log_likelihood"], [log_likelihood])


def test_age_period_cohort_effects_lose_one_more_degree_of_freedom(kernels):
    assert_matches_dummy_fit(make_random_panel(sizes=(12, 9, 2)).with_columns(c=pl.col("a") - pl.col("b")), "a + b + c")


@pytest.mark.parametrize("effects", ["a^c + b^c + a^b", "a^b + c + b^c + a^c"])
def test_effects_that_overlap_in_a_cycle_need_no_factorisation(effects, monkeypatch):
    monkeypatch.setattr(rank, "EXACT_RANK_GROUPS", 0)
    data = make_random_panel(size=600, sizes=(9, 8, 6))
    with use_compiled_kernels():
        fit = bh.ols(f"y ~ x + z | {effects}", data, singletons="keep", weights="w")
    assert (fit.glance()["df_residual"][0], fit.notes) == (fit_with_dummies(data, effects).df, ())


@pytest.mark.parametrize("effects", ["a + b[c] + c", "a[c] + b[c] + c", "a[s] + b[s, w]", "b[c] + a^c"])
@pytest.mark.parametrize("weights", [None, "w"])
def test_slopes_that_several_effects_span_need_no_factorisation(effects, weights, monkeypatch):
    monkeypatch.setattr(rank, "EXACT_RANK_GROUPS", 0)
    data = make_random_panel(size=600, sizes=(9, 8, 6))
    fit = bh.ols(f"y ~ x + z | {effects}", data.with_columns(pl.col("c") + 2000), singletons="keep", weights=weights)
    assert (fit.glance()["df_residual"][0], fit.notes) == (fit_with_dummies(data, effects).df, ())


def test_low_weight_row_connects_two_components(kernels):
    data = make_random_panel(sizes=(10, 6, 3))
    data = data.with_columns(b=pl.col("b") + 6 * (pl.col("a") > 4))
    data = pl.concat([data, data[:1].with_columns(a=pl.col("a") * 0, b=pl.col("b") * 0 + 7, w=1e-12)])
    fit = bh.ols("y ~ x + z | a[c] + b + c", data, weights="w")
    expected = fit_with_dummies(data, "a[c] + b + c", "w")
    assert_allclose(fit.tidy()["std_error"], expected.std_errors["classical"])


@pytest.mark.parametrize("weight", [1e-2, 1e-6])
def test_rows_that_alone_link_large_groups_have_no_residual(weight, kernels):
    worker = np.arange(5_000) // 5
    is_mover = (np.arange(5_000) % 5 == 0) & (worker < 9)
    data = make_panel(a=worker, b=worker % 10 + is_mover).with_columns(w=np.where(is_mover, weight, 1.0))
    fit = bh.ols("y ~ x + z | a + b", data, weights="w")
    assert_allclose(fit.residuals.filter(is_mover), np.zeros(9), atol=1e-11 / weight)
    stayers = data.filter(~is_mover).select(pl.col("y", "x", "z") - pl.col("y", "x", "z").mean().over("a")).to_numpy()
    assert_allclose(fit.tidy()["estimate"], np.linalg.lstsq(stayers[:, 1:], stayers[:, 0])[0], 1e-11)


def test_slope_redundant_up_to_rounding_is_not_counted(kernels):
    data = make_random_panel(size=900).with_columns(age=pl.col("c") + 20 + pl.col("a") / 7)
    fit = bh.ols("y ~ x + z | a[age] + c", data.with_columns(pl.col("age").cast(pl.Float32)), singletons="keep")
    assert_allclose(fit.tidy()["std_error"], fit_with_dummies(data, "a[c] + c").std_errors["classical"], 1e-6)


def test_approximate_rank_is_an_upper_bound(monkeypatch):
    monkeypatch.setattr(rank, "EXACT_RANK_GROUPS", 5)
    data = make_random_panel(sizes=(12, 9, 2)).with_columns(c=pl.col("a") - pl.col("b"))
    fit = bh.ols("y ~ x + z | a + b + c", data, singletons="keep")
    assert fit.glance()["df_residual"][0] == fit_with_dummies(data, "a + b + c").df - 1
    assert "slightly too large" in fit.notes[0]


def make_crossed_cycle_panel():
    """Return a panel whose weakly connected graph is between the two smaller effects."""
    data = make_cycle_graph_panel(24_000, 3_001, 6)
    return data.with_columns(c="a", a=np.random.default_rng(0).integers(0, 4_500, data.height))


def make_torus_panel(side=90):
    """Return a panel whose firm graph is a torus, which has no ordering with a small bandwidth."""
    grid = np.arange(side**2).reshape(side, side)
    firms = np.vstack([np.column_stack([grid.ravel(), np.roll(grid, 1, axis).ravel()]) for axis in (0, 1)]).ravel()
    return make_panel(a=np.arange(len(firms)) // 2, b=firms)


WEAKLY_CONNECTED_PANELS = {
    "ring": (lambda: make_cycle_graph_panel(30_000, 5_003), "ab"),
    "ring and years": (lambda: make_cycle_graph_panel(30_000, 5_003), "abc"),
    "ring with repeated edges": (lambda: make_cycle_graph_panel(40_000, 601, 4), "abc"),
    "small ring": (lambda: make_cycle_graph_panel(3_000, 503), "ab"),
    "fringes": (lambda: make_core_periphery_panel(300, 10, 400), "abc"),
    "mesh": (make_torus_panel, "ab"),
    "crossed ring": (make_crossed_cycle_panel, "abc"),
}


@pytest.mark.parametrize("shape", WEAKLY_CONNECTED_PANELS)
@pytest.mark.parametrize("weights", [None, "w"])
def test_weakly_connected_effects_converge(shape, weights):
    """Residuals sum to zero in every group, and are recovered after random-walk effects are added."""
    data = WEAKLY_CONNECTED_PANELS[shape][0]()
    names = WEAKLY_CONNECTED_PANELS[shape][1]
    fit = bh.ols(f"y ~ x + z | {' + '.join(names)}", data, weights=weights, singletons="keep")
    residuals = np.asarray(fit.residuals)
    scale = data[weights].to_numpy() if weights else 1
    for name in names:
        assert np.abs(np.bincount(data[name], scale * residuals)).max() < 1e-7
    rng = np.random.default_rng(2)
    synthetic_outcome = (
        2 * data["x"] + residuals + sum(rng.standard_normal(data.height).cumsum()[data[name]] for name in names)
    )
    refit = bh.ols(
        f"y ~ x + z | {' + '.join(names)}", data.with_columns(y=synthetic_outcome), weights=weights, singletons="keep"
    )
    assert_allclose(refit.tidy()["estimate"], [2, 0], atol=1e-9)
    assert_allclose(refit.residuals, residuals, atol=1e-7)


@pytest.mark.parametrize("effects", ["a[s] + b[s]", "a[s] + b", "a + b[s, w]"])
def test_varying_slopes_converge_on_cycle_graph(effects, monkeypatch):
    monkeypatch.setattr(limits, "COLUMNS", 100)  # disables the dense factorisation fallback
    data = make_cycle_graph_panel(24_000, 1_501, 8)
    residuals = np.asarray(bh.ols(f"y ~ x | {effects}", data).residuals)
    for effect in effects.split(" + "):
        for values in (1, data["s"].to_numpy())[: 1 + ("s" in effect)]:
            assert np.abs(np.bincount(data[effect[0]], residuals * values)).max() < 1e-8


def test_extreme_weights_converge_on_cycle_graph():
    data = make_cycle_graph_panel(40_000, 5_001, 8).with_columns(
        w=np.exp(5 * np.random.default_rng(0).standard_normal(40_000))
    )
    scores = np.asarray(bh.ols("y ~ x | a + b", data, weights="w").residuals) * data["w"].to_numpy()
    for name in "ab":
        assert np.abs(np.bincount(data[name], scores) / np.bincount(data[name], data["w"])).max() < 1e-6


def test_approximate_factor_grows_beyond_its_initial_capacity(monkeypatch):
    data = make_torus_panel()
    expected = bh.ols("y ~ x | a + b", data).residuals
    monkeypatch.setattr(approximate_cholesky, "INITIAL_FILL_RATIO", 1)
    assert_allclose(bh.ols("y ~ x | a + b", data).residuals, expected, 0)


def test_long_cycle_graph_matches_sparse_direct_solve():
    data = make_cycle_graph_panel(60_000, 20_011, 2)
    rows = np.arange(data.height)
    a, b = (sparse.csc_array((np.ones(data.height), (rows, data[name].to_numpy()))) for name in "ab")
    matrix = sparse.hstack([a, b[:, 1:]]).tocsc()
    values = data.select("y", "x").to_numpy()
    factor = splu((matrix.T @ matrix).tocsc())
    for _ in range(2):
        values = values - matrix @ factor.solve(matrix.T @ values)
    y, x = values.T
    assert_allclose(bh.ols("y ~ x | a + b", data).residuals, y - x * (x @ y / (x @ x)), atol=1e-9)


def test_effects_that_do_not_converge_are_rejected(monkeypatch):
    monkeypatch.setattr(preconditioners, "iter_graph_preconditioners", lambda _: [(np.copy, 1)])
    monkeypatch.setattr(preconditioners, "MAX_ITERATIONS", 5)
    with pytest.raises(bh.BetahatError, match="did not converge"):
        bh.ols("y ~ x | a + b", make_cycle_graph_panel(30_000, 6_007))


def test_leverage_above_size_limit_is_rejected():
    with pytest.raises(bh.BetahatError, match="Use HC1 or clustered"):
        bh.ols("y ~ x | a + b", make_cycle_graph_panel(30_000, 6_007), vcov="HC3")


@pytest.mark.parametrize(
    ("regressor_count", "effects", "weights"), [(2, "a", None), (7, "a + b + c", "w"), (17, "a[s] + b", "w")]
)
def test_clustered_errors_match_the_sandwich_of_dummies(regressor_count, effects, weights, kernels):
    data = make_random_panel(size=700, sizes=(30, 12, 4))
    regressors = np.random.default_rng(1).normal(size=(700, regressor_count))
    regressors[::50, -1] = np.nan
    names = [f"x{index}" for index in range(regressor_count)]
    data = data.hstack(pl.DataFrame(regressors, names)).with_columns(g=pl.int_range(700) % 41)
    fit = bh.ols(f"y ~ {' + '.join(names)} | {effects}", data, weights=weights, cluster="g")

    data = data.drop_nans()
    roots = data[weights].sqrt().to_numpy() if weights else np.ones(data.height)
    matrix = np.column_stack([data[names], build_dummy_matrix(data, effects)]) * roots[:, None]
    outcome = data["y"].to_numpy() * roots
    inverse = np.linalg.pinv(matrix, 1e-11)
    sums = inverse[:regressor_count] * (outcome - matrix @ inverse @ outcome) @ np.eye(41)[data["g"].to_numpy()]
    correction = (data.height - 1) / (data.height - np.linalg.matrix_rank(matrix)) * 41 / 40
    assert_allclose(fit.vcov, sums @ sums.T * correction, 1e-8, 1e-14)


def test_solver_set_up_beside_the_first_pass_matches_dummies(monkeypatch):
    monkeypatch.setattr(demeaning, "MIN_OVERLAPPED_ROWS", 0)
    with use_compiled_kernels():
        assert_matches_dummy_fit(make_random_panel(size=900, sizes=(150, 70, 5)), "a + b + c", kinds=["classical"])


@pytest.mark.parametrize("weight", [1.0, 1e-3])
def test_one_small_component_of_three_effects_is_counted(weight, kernels):
    data = make_random_panel(size=600, sizes=(40, 15, 4))
    component = make_random_panel(1, 8, (2, 1, 4)).with_columns(pl.col("a", "b") + 100, pl.col("w") * weight)
    assert_matches_dummy_fit(pl.concat([data, component]), "a + b + c", "w", kinds=["classical"])


def test_fit_is_correct_with_more_columns_than_simd_lanes():
    data = make_random_panel(size=900, sizes=(60, 30, 14))
    with use_compiled_kernels():
        fit = bh.ols("y ~ x + z + factor(c) | a + b", data, singletons="keep")
    assert_allclose(fit.residuals, fit_with_dummies(data, "a + b + c").residuals, atol=1e-10)


@pytest.mark.parametrize("effects", ["a", "a + b + c", "b^c + a[s]", "a[s, w] + b[s]"])
def test_estimated_effects_rebuild_the_fitted_values(effects, kernels):
    data = make_random_panel()
    fit = bh.ols(f"y ~ x + z | {effects}", data, singletons="keep")
    frames = fit.fixed_effects()
    assert list(frames) == effects.split(" + ")
    values = np.concatenate(
        [frame[:, frame.columns.index("estimate") :].to_numpy().T.ravel() for frame in frames.values()]
    )
    assert_allclose(
        build_dummy_matrix(data, effects) @ values + data["x"] * fit.coef["x"] + data["z"] * fit.coef["z"],
        fit.fitted,
        atol=1e-8,
    )


def test_estimated_effects_are_the_dummies_coefficients():
    data = make_random_panel().with_columns(b=pl.format("firm {}", "b"))
    frames = bh.ols("y ~ x | a + b", data, singletons="keep").fixed_effects()
    expected = bh.ols("y ~ 0 + factor(a) + b + x", data).coef
    for name, frame in frames.items():
        assert_allclose(frame["estimate"], [expected.get(f"{name}[{level}]", 0) for level in frame[name]], atol=1e-10)


@pytest.mark.parametrize("is_sorted", [True, False])
def test_effects_whose_tables_are_prefetched_satisfy_the_normal_equations(is_sorted):
    rng = np.random.default_rng(0)
    rows = np.arange(150_000) if is_sorted else rng.permutation(150_000)
    data = make_panel(a=rows // 6, b=rng.integers(0, 18_000, len(rows)), c=rows % 6)
    fit = bh.ols("y ~ x | a + b + c", data, cluster="b", singletons="keep")
    within_y, within_x = (
        np.asarray(bh.ols(f"{name} ~ 1 | a + b + c", data, singletons="keep").residuals) for name in "yx"
    )
    for key in "abc":
        assert_allclose([np.bincount(data[key], within_y), np.bincount(data[key], within_x)], 0, atol=1e-8)
    slope = within_x @ within_y / (within_x @ within_x)
    scores = np.bincount(data["b"], within_x * (within_y - slope * within_x)) / (within_x @ within_x)
    assert_allclose(fit.coef["x"], slope)
    assert_allclose(fit.std_error["x"] ** 2, scores @ scores * fit.result.covariance.correction)
