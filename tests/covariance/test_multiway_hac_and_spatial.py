"""Multiway clustering, Newey-West, Driscoll-Kraay and Conley, against sums over all pairs of rows."""

import tracemalloc
from datetime import date

import numpy as np
import polars as pl
import pytest
import reference_covariances as slow
from streaming import write_partition_files
from support import assert_allclose, assert_same_fit

import betahat as bh
from betahat.covariance import bartlett, score_sums, sparse_meat, spatial


def assert_matches_sandwich(fit, model, pair_weights, scale):
    contrasts = fit.result.least_squares.solution.to_coefficients[
        [item.column for item in fit.result.least_squares.regressors]
    ]
    slopes = contrasts[[fit.terms.index("control"), fit.terms.index("x")]]
    assert_allclose(
        slopes @ fit.result.covariance.unrepaired @ slopes.T, model.compute_sandwich(pair_weights)[:2, :2] * scale, 1e-8
    )


@pytest.mark.parametrize("lags", [0, 1, 3, 50])
@pytest.mark.parametrize("effects", [(), ("firm", "sector")])
def test_hac_matches_pairwise_sum(panel, lags, effects, kernels):
    model = slow.build_reference_regression(panel, "y", ["control", "x"], effects, "w", "z")
    formula = f"y ~ control {'| firm + sector' if effects else ''} | x ~ z"
    year = panel["year"].to_numpy()
    pair_weights = (1 - np.abs(year[:, None] - year) / (lags + 1)).clip(0)
    scale = 169 / model.df * 9 / 8
    fit = bh.ols(formula, panel, weights="w", vcov=bh.NeweyWest(lags), unit="firm", time="year", singletons="keep")
    assert_matches_sandwich(fit, model, pair_weights * slow.build_equality_matrix(panel["firm"]), scale)
    assert fit.result.covariance.df == model.df
    assert_matches_sandwich(pooled := fit.with_vcov(bh.DriscollKraay(lags)), model, pair_weights, scale)
    assert ("too small" in str(pooled), "too small" in str(fit)) == (lags == 50, False)


@pytest.mark.parametrize("lags", [0, 7, 3000, 10**9])
def test_hac_meat_is_correct_across_chunks(lags, monkeypatch):
    monkeypatch.setattr(bartlett, "CHUNK_ELEMENTS", 1)
    rng = np.random.default_rng(lags)
    periods = rng.integers(0, 9000, 2200)
    scores = rng.normal(size=(2200, 2))
    expected = scores.T @ (1 - np.abs(periods[:, None] - periods) / (lags + 1)).clip(0) @ scores
    assert_allclose(bartlett.compute_hac_meat(scores, periods, lags), expected, 1e-9)


@pytest.mark.parametrize("vcov", [bh.NeweyWest(2), bh.DriscollKraay(2)], ids=repr)
def test_fully_dropped_period_is_a_time_gap(panel, vcov):
    """A date whose rows are all incomplete is a gap, even among the observed dates."""
    data = panel.with_columns(
        y=pl.when(pl.col("year") != 2002).then("y"), step=pl.col("year").rank("dense"), day=pl.date("year", 3, 1)
    )

    def fit_with_time(time, period=None):
        return bh.ols("y ~ x", data, vcov=vcov, unit="firm", time=time, period=period)

    assert_same_fit(fit_with_time("day", "year"), fit_with_time("year"))
    assert_same_fit(fit_with_time("day", "observed"), fit_with_time("step"))
    with pytest.raises(bh.BetahatError, match="how long a period is"):
        fit_with_time("day")


def test_only_duplicates_among_the_rows_used_are_rejected(panel):
    options = {"vcov": bh.NeweyWest(1), "time": "year"}
    assert_same_fit(
        bh.ols("y ~ x", panel, where="firm == 3", **options), bh.ols("y ~ x", panel.filter(firm=3), **options)
    )
    with pytest.raises(bh.BetahatError, match=r"duplicates in time.*pass unit="):
        bh.ols("y ~ x", panel, **options)
    for vcov in ("NW", "DK"):
        with pytest.raises(bh.BetahatError, match="duplicates in time"):
            bh.ols("y ~ x", pl.concat([panel, panel[:1]]), vcov=vcov, unit="firm", time="year")


def test_newey_west_defaults_to_6_lags_for_1000_periods():
    days = pl.date_range(date(2000, 1, 1), date(2002, 9, 26), eager=True)
    data = {"y": np.random.default_rng(0).normal(size=1000), "day": days}
    assert bh.ols("y ~ 1", data, vcov="Newey-West", time="day", period="day").about.covariance == "Newey-West (6 lags)"


@pytest.mark.parametrize("kernel", ["uniform", "bartlett"])
@pytest.mark.parametrize(
    ("lat", "lon", "cutoff"),
    [
        pytest.param((30, 45), (-110, -80), 400, id="country"),
        pytest.param((85, 90), (0, 360), 150, id="pole"),
        pytest.param((-2, 2), (178, 182), 200, id="date line"),
        pytest.param((50, 50.001), (8, 8.001), 0.01, id="street"),
        pytest.param((-90, 90), (-180, 180), 15_000, id="globe"),
    ],
)
def test_conley_matches_pairwise_sum(lat, lon, cutoff, kernel, monkeypatch):
    monkeypatch.setattr(spatial, "MAX_LEAF_POINTS", 5)
    rng = np.random.default_rng(2)
    lat, lon = np.array([rng.uniform(*lat, 900), (rng.uniform(*lon, 900) + 180) % 360 - 180])[
        :, rng.integers(0, 900, 700)
    ]
    data = pl.DataFrame({name: rng.normal(size=700) for name in ("y", "x", "control")} | {"lat": lat, "lon": lon})
    relative_distances = slow.compute_haversine_distances(lat, lon) / cutoff
    pair_weights = relative_distances <= 1 if kernel == "uniform" else (1 - relative_distances).clip(0)
    fit = bh.ols("y ~ control + x", data, vcov=bh.Conley("lat", "lon", cutoff, kernel))
    assert_matches_sandwich(fit, slow.build_reference_regression(data, "y", ["control", "x"]), pair_weights, 700 / 697)


def test_three_way_clustering_matches_pairwise_sum(panel, kernels):
    fit = bh.ols("y ~ control + x", panel, cluster=["firm", "year", "sector"], weights="w")
    pair_weights = (
        slow.build_equality_matrix(panel["firm"])
        | slow.build_equality_matrix(panel["year"])
        | slow.build_equality_matrix(panel["sector"])
    )
    assert_matches_sandwich(
        fit, slow.build_reference_regression(panel, "y", ["control", "x"], (), "w"), pair_weights, 169 / 167 * 4 / 3
    )
    assert fit.about.covariance == "clustered by firm, year and sector (24, 9 and 4 clusters)"
    assert fit.result.covariance.df == 3


def test_nested_clusters_need_no_psd_repair(panel):
    fit = bh.ols("y ~ x + factor(year)", panel, cluster=["firm", "state"])
    assert_allclose(fit.vcov, fit.with_vcov(cluster="state").vcov, 1e-9, 1e-14)
    assert not any("repaired" in note for note in fit.notes)


def test_psd_repair_is_reported_and_scale_invariant(panel):
    fit = bh.ols("y ~ x + control + factor(year)", panel, cluster=["sector", "state"])
    assert np.linalg.eigvalsh(fit.result.covariance.unrepaired)[0] < -1e-3
    assert np.linalg.eigvalsh(fit.vcov)[0] > -1e-14
    assert "repaired" in str(fit)
    assert "repaired" in str(bh.table([fit]))
    transformed = bh.ols("y ~ I(1e6 * control + 3e7) + x + C(year, ref=2003)", panel, cluster=["state", "sector"])
    assert_allclose(transformed.tidy()["std_error"][1:3], [fit.std_error["control"] / 1e6, fit.std_error["x"]])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "formula",
    ["y ~ x * factor(firm) + factor(year)", "y ~ x", "y ~ x + year + year^2 + year^3", "y ~ x + factor(firm) | year"],
)
def test_sparse_cluster_sums_equal_dense_sums(panel, formula, stream, tmp_path, monkeypatch):
    data = panel.with_columns(cell=(pl.col("lat") * 8).cast(int).cast(str), y=pl.when(pl.col("z") < 1.5).then("y"))
    options = {"cluster": ["cell", "sector"], "frequency_weights": "count"}
    expected = bh.ols(formula, data, **options)
    for limit in ("MAX_TABLE_ELEMENTS", "MAX_STREAMED_COLUMNS"):
        monkeypatch.setattr(score_sums, limit, 0)
    monkeypatch.setattr(sparse_meat, "MAX_PASS_ELEMENTS", 0)
    fit = (
        bh.ols(formula, write_partition_files(data, tmp_path), stream=True, **options)
        if stream
        else bh.ols(formula, data, **options)
    )
    assert_same_fit(fit, expected, 1e-8)
    assert fit.about.covariance == expected.about.covariance


def test_memory_is_bounded_with_many_clusters_and_dummies():
    rng = np.random.default_rng(0)
    data = {"y": rng.normal(size=39_000), "level": rng.integers(0, 400, 39_000), "pair": np.arange(39_000) // 2}
    fit = bh.ols("y ~ factor(level)", data)
    tracemalloc.start()
    fit.with_vcov(cluster="pair")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 19_500 * 400 * 8 / 3


@pytest.mark.parametrize("missing_period", [None, 50_000])
def test_newey_west_on_a_long_shuffled_series(missing_period):
    """Chunks of consecutive periods and chunks with a gap take different routes."""
    rng = np.random.default_rng(1)
    time = np.delete(np.arange(120_000), [] if missing_period is None else missing_period)
    y = rng.standard_normal(len(time))
    scores = np.zeros(120_000)
    scores[time] = y - y.mean()
    meat = scores @ scores + sum(2 * (1 - lag / 5) * (scores[lag:] @ scores[:-lag]) for lag in range(1, 5))
    order = rng.permutation(len(time))
    fit = bh.ols("y ~ 1", {"y": y[order], "time": time[order]}, vcov=bh.NeweyWest(4), time="time")
    assert fit.vcov[0, 0] == pytest.approx(meat / len(y) / (len(y) - 1), rel=1e-10)


@pytest.mark.parametrize("repeated_count", [0, 1])
def test_two_way_clustering_matches_pairwise_sum_with_and_without_repeated_pairs(panel, repeated_count, kernels):
    data = pl.concat([panel.unique(["firm", "year"], keep="first", maintain_order=True), panel.head(repeated_count)])
    fit = bh.ols("y ~ control + x", data, cluster=["firm", "year"], weights="w")
    pair_weights = slow.build_equality_matrix(data["firm"]) | slow.build_equality_matrix(data["year"])
    model = slow.build_reference_regression(data, "y", ["control", "x"], (), "w")
    assert_matches_sandwich(fit, model, pair_weights, (len(data) - 1) / (len(data) - 3) * 9 / 8)


@pytest.mark.parametrize("rows_per_cell", [4, 10**6], ids=["grid", "rows"])
@pytest.mark.parametrize("effects", [(), ("a", "c")])
@pytest.mark.parametrize("keys", [("a", "b"), ("a", "b", "c"), ("a^c", "b^c")])
def test_crossed_clusters_match_pairwise_sum(keys, effects, rows_per_cell, kernels, monkeypatch):
    monkeypatch.setattr(score_sums, "MIN_ROWS_PER_GRID_CELL", rows_per_cell)
    rng = np.random.default_rng(2)
    codes = {"a": rng.choice([0, 1, 2, 3, 6], 600), "b": rng.integers(0, 6, 600), "c": rng.integers(0, 3, 600)}
    data = pl.DataFrame(dict(zip(["y", "control", "x"], rng.normal(size=(3, 600)), strict=True)) | codes)
    fit = bh.ols(f"y ~ control + x{' | a + c' if effects else ''}", data, cluster=list(keys), where="b > 0")
    used = data.filter(pl.col("b") > 0)
    ids = [used.select(key.split("^")).hash_rows() for key in keys]
    shares_cluster = np.any([slow.build_equality_matrix(values) for values in ids], axis=0)
    model = slow.build_reference_regression(used, "y", ["control", "x"], effects)
    assert_matches_sandwich(fit, model, shares_cluster, fit.result.covariance.correction)
    assert list(fit.result.covariance.clusters.values()) == [values.n_unique() for values in ids]
