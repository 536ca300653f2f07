"""rdd: agreement with rdrobust, invariances, the plot, the table over bandwidths and the errors."""

import json
from datetime import date, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from discontinuity_cases import CASES, load_case_data, simulate_discontinuity
from support import assert_allclose, load_json_fixture, run_cli

import betahat as bh
from betahat.kernels.backend import select_backend
from betahat.reporting.plots.canvas import OffscreenTarget


@pytest.fixture(scope="module")
def data():
    return pl.DataFrame(load_case_data("simulated"))


def collect_numbers(result):
    return result.tidy().drop("term").row(0, named=True) | result.glance().row(0, named=True)


def assert_same_effect(actual, expected):
    assert_allclose(actual.tidy().row(0)[1:], expected.tidy().row(0)[1:], 1e-6)


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_rdrobust(name):
    data_name, formula, options = CASES[name]
    actual = collect_numbers(bh.rdd(formula, load_case_data(data_name), **options))
    expected = load_json_fixture("discontinuity")[name]
    assert {key: actual[key] for key in expected} == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("cutoff", [2.3, 2.4])
def test_float32_rows_at_the_cutoff_are_on_the_right(cutoff):
    """In float32, 2.3 rounds down and 2.4 rounds up."""
    generator = np.random.default_rng(0)
    grade = generator.uniform(1, 4, 2_000).round(2)
    data = pl.DataFrame({"grade": grade, "y": grade + 2 * (grade >= cutoff) + generator.normal(size=2_000)})
    result = bh.rdd("y ~ grade", data.cast({"grade": pl.Float32}), cutoff=cutoff, bandwidth=5)
    assert result.glance().select("cutoff", "nobs_right").row(0) == (cutoff, np.count_nonzero(grade >= cutoff))
    assert_allclose(result.coef["effect"], bh.rdd("y ~ grade", data, cutoff=cutoff, bandwidth=5).coef["effect"], 1e-6)


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("is_compiled", [False, True])
def test_neighbor_residuals_follow_their_definition(seed, is_compiled):
    generator = np.random.default_rng(seed)
    row_count = 2 + 2 * seed
    positions = np.sort(generator.choice(3 * row_count, row_count, replace=seed % 2 == 0))
    values = generator.normal(size=row_count)
    expected = []
    for row in range(row_count):
        distances = np.delete(np.abs(positions - positions[row]), row)
        neighbors = np.delete(values, row)[distances <= np.sort(distances)[:3].max()]
        expected.append((values[row] - neighbors.mean()) * np.sqrt(len(neighbors) / (len(neighbors) + 1)))
    kernels = select_backend(0, require_numba=is_compiled)
    assert_allclose(kernels.compute_neighbor_residuals(positions / 10, values), expected, atol=1e-12)


def test_estimate_is_kernel_weighted_least_squares(data):
    result = bh.rdd("y ~ x + z1 + factor(group)", data, bandwidth=0.4)
    extended = data.with_columns(right=(pl.col("x") >= 0) * 1.0)
    fit = bh.ols("y ~ right * x + z1 | group", extended, weights="1 - abs(x) / 0.4", where="abs(x) < 0.4")
    assert result.coef["effect"] == pytest.approx(fit.coef["right"], rel=1e-9)


def test_is_invariant_to_row_order_units_and_offsets(data):
    changed = data.sample(fraction=1, shuffle=True, seed=1).with_columns(
        x=pl.col("x") * 1e9 + 5e9, z1=pl.col("z1") * 1e-12, z2=pl.col("z2") + 1e9, group=pl.format("g{}", "group")
    )
    expected = bh.rdd("y ~ x + z1 + z2", data, cluster="group")
    assert_same_effect(bh.rdd("I(y + 1e6) ~ x + z1 + z2", changed, cutoff=5e9, cluster="group"), expected)


def test_orders_distances_that_differ_only_in_their_last_bits(data):
    jittered = data.with_columns(x=pl.col("coarse") + 0.5 + pl.col("w") * 1e-14)
    assert all((np.diff(side.distances) >= 0).all() for side in bh.rdd("y ~ x", jittered, bandwidth=5).data.sides)


def test_frequency_weights_repeat_rows(data):
    counted = data.with_columns(count=pl.col("group") % 3)
    repeated = counted[np.repeat(np.arange(counted.height), counted["count"])]
    assert_same_effect(bh.rdd("y ~ x", counted, frequency_weights="count"), bh.rdd("y ~ x", repeated))


def test_counts_dropped_rows_and_covariates(data):
    incomplete = data.with_columns(
        takeup=pl.when(pl.col("group") > 0).then(pl.col("takeup") == 1), copy=2 * pl.col("z1")
    )
    result = bh.rdd("y ~ x + z1 + copy", incomplete.lazy(), treatment="takeup", where="x > -0.8")
    assert_same_effect(
        result, bh.rdd("y ~ x + z1", data.filter(pl.col("group") > 0, pl.col("x") > -0.8), treatment="takeup")
    )
    assert "missing takeup" in result.notes[0]
    assert result.notes[1].startswith("Dropped copy: collinear")
    assert "first stage" in str(result)


def test_perfect_fit_has_no_p_value(data):
    result = bh.rdd("I(2 * x + 1) ~ x", data, bandwidth=0.5, vcov="HC1")
    assert (result.std_error["effect"], result.p_value["effect"]) == (0, None)


def test_wald_test_and_tables_use_robust_inference(data):
    result = bh.rdd("y ~ x", data)
    numbers = collect_numbers(result)
    assert result.test(f"effect = {numbers['conf_low']}").p_value == pytest.approx(0.05)
    assert result.vcov.item() == pytest.approx(numbers["std_error"] ** 2)
    assert "bias-corrected" in str(bh.table([result, bh.ols("y ~ x", data)]))
    assert "Sharp RD" in result._repr_html_()
    assert bh.plot_coefficients([result], ax=OffscreenTarget()).get_yticklabels()[0].get_text() == "effect"


def test_robust_interval_covers_the_effect():
    results = [bh.rdd("y ~ x", simulate_discontinuity(1_000, seed)) for seed in range(100)]
    intervals = np.array([result.tidy().select("conf_low", "conf_high").row(0) for result in results])
    assert 0.88 <= np.mean((intervals[:, 0] < 1.1) & (intervals[:, 1] > 1.1)) < 1


def test_bandwidth_table_has_one_fit_per_row(data):
    result = bh.rdd("y ~ x", data)
    assert result.tabulate_bandwidths().frame.row(2, named=True)["conf_low"] == result.tidy()["conf_low"].item()
    table = result.tabulate_bandwidths([1e-9, 0.3])
    too_narrow, row = table.frame.to_dicts()
    expected = collect_numbers(bh.rdd("y ~ x", data, bandwidth=0.3, bias_bandwidth=row["bias_bandwidth"]))
    assert row == {name: expected[name] for name in row}
    assert too_narrow["estimate"] is None
    assert "too few distinct values" in " ".join(str(table).split())


@pytest.mark.parametrize("formula", ["y ~ x + z1", "y ~ coarse"])
def test_plot_does_not_cross_the_cutoff(data, formula):
    result = bh.rdd(formula, data)
    axes = result.plot(ax=OffscreenTarget())
    left_curve, right_curve, _ = axes.lines
    left_points, right_points = (collection.get_offsets() for collection in axes.collections)
    assert left_curve.get_xdata().max() == 0 == right_curve.get_xdata().min()
    assert left_points[:, 0].max() < 0 <= right_points[:, 0].min()
    assert right_curve.get_ydata()[0] - left_curve.get_ydata()[0] == pytest.approx(result.coef["effect"])


def test_plot_shows_the_means_of_each_side(data):
    axes = bh.rdd("y ~ x", data, treatment="takeup").plot(bins=1, first_stage=True, ax=OffscreenTarget())
    expected = data.filter(pl.col("x") < 0).select("x", "takeup").mean().row(0)
    assert_allclose(axes.collections[0].get_offsets()[0], expected)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ x", {"cutoff": 3}, "strictly inside the range"),
        ("y ~ 1", {}, "running variable first"),
        ("y ~ factor(group)", {}, "one numeric column"),
        ("y ~ x | group", {}, "as covariates"),
        ("y ~ x | takeup ~ z1", {}, "treatment="),
        ("y ~ x", {"bandwidth": 1e-9}, "wider bandwidth"),
        ("y ~ x", {"bandwidth": -1}, "bandwidth must be"),
        ("y ~ x", {"degree": 5}, "degree must be"),
        ("y ~ x", {"kernel": "gaussian"}, "kernel cannot be"),
        ("y ~ x", {"vcov": "classical"}, "other covariances"),
        ("y ~ x", {"cluster": ["group", "z2"]}, "one dimension"),
        ("y ~ x", {"treatment": "w > 0"}, "does not jump"),
        ("I(w > 0) ~ x", {}, "outcome is constant"),
        ("y ~ I(floor(3 * x))", {}, "cannot be selected"),
    ],
)
def test_rejects_invalid_models(data, formula, options, message):
    with pytest.raises(bh.BetahatError, match=message):
        bh.rdd(formula, data, **options)


def test_command_prints_the_estimate_and_saves_the_plot(data, tmp_path):
    path = tmp_path / "data.parquet"
    data.write_parquet(path)
    arguments = ["rdd", "y ~ x", path, "--treatment", "takeup", "--format", "json"]
    output = json.loads(run_cli(*arguments, "--plot", tmp_path / "plot.svg"))
    expected = load_json_fixture("discontinuity")["fuzzy"]
    assert output["tidy"][0]["estimate"] == pytest.approx(expected["estimate"])
    assert "Bin means" in (tmp_path / "plot.svg").read_text(encoding="utf-8")
    assert json.loads(run_cli(*arguments, "--bandwidth-table"))[2]["bandwidth"] == pytest.approx(expected["bandwidth"])


@pytest.mark.parametrize("origin", [date(2021, 3, 1), datetime(2021, 3, 1, 9, 30)])
def test_dates_give_the_difference_of_the_two_intercepts(origin, tmp_path):
    generator = np.random.default_rng(0)
    days = generator.integers(-200, 200, 500)
    y = (days >= 0) + generator.normal(size=500)
    frame = pl.DataFrame({"y": y, "day": [origin + timedelta(count) for count in days.tolist()]})
    sides = ((days >= -90) & (days < 0), (days >= 0) & (days <= 90))
    left, right = (np.polyfit(days[side], y[side], 1)[1] for side in sides)
    result = bh.rdd("y ~ day", frame, cutoff=origin, bandwidth=timedelta(90), kernel="uniform")
    assert result.coef["effect"] == pytest.approx(right - left, rel=1e-9)
    assert f"Cutoff: day = {origin}" in str(result)
    with pytest.raises(bh.BetahatError, match="cutoff must be a date"):
        bh.rdd("y ~ day", frame)
    frame.write_csv(path := tmp_path / "days.csv")
    assert run_cli("rdd", "y ~ day", path, "--cutoff", origin, "--bandwidth", 90, "--kernel", "uniform").startswith(
        str(result)
    )


def test_zoned_cutoff_is_the_same_instant_in_the_zone_of_the_data():
    generator = np.random.default_rng(0)
    hours = np.arange(-100, 100)
    times = pl.Series([datetime(2021, 6, 1, 9) + timedelta(hours=hour) for hour in hours.tolist()])
    frame = pl.DataFrame({"y": (hours >= 0) + generator.normal(size=200), "time": times, "hours": hours})
    zoned = frame.with_columns(times.dt.replace_time_zone("America/New_York").alias("time"))
    expected = bh.rdd("y ~ hours", frame, bandwidth=48).coef["effect"]
    for cutoff in (zoned["time"][100], "2021-06-01T13:00Z"):
        assert bh.rdd("y ~ time", zoned, cutoff=cutoff, bandwidth=2).coef["effect"] == pytest.approx(expected)
    with pytest.raises(bh.BetahatError, match="time has none"):
        bh.rdd("y ~ time", frame, cutoff="2021-06-01T13:00Z")
