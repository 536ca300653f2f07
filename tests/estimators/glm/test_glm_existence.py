"""Estimates that do not exist: outcomes out of range, groups at a bound, and separation."""

import numpy as np
import polars as pl
import pytest
from scipy.optimize import linprog
from streaming import write_partition_files
from support import assert_allclose, load_wooldridge

import betahat as bh
from betahat.fixed_effects.solver import schur_system

FUNCTIONS = [bh.poisson, bh.logit, bh.probit]


def find_separated_rows(regressors, outcome, is_binary):
    """Maximise the number of rows that one direction moves towards their bound, by linear programming."""
    signs = np.where(outcome == 0, -1.0, is_binary * 1.0)
    at_bound = signs != 0
    bound_count = at_bound.sum()
    column_count = regressors.shape[1]
    interior = regressors[~at_bound]
    solution = linprog(
        np.append(np.zeros(column_count), -np.ones(bound_count)),
        A_ub=np.hstack([-signs[at_bound, None] * regressors[at_bound], np.eye(bound_count)]),
        b_ub=np.zeros(bound_count),
        A_eq=np.hstack([interior, np.zeros((len(interior), bound_count))]),
        b_eq=np.zeros(len(interior)),
        bounds=[(None, None)] * column_count + [(0, 1)] * bound_count,
    )
    is_separated = np.zeros(len(outcome), bool)
    is_separated[at_bound] = solution.x[column_count:] > 0.5
    return is_separated


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("effects", ["+ factor(g) + factor(h)", "| g + h"])
@pytest.mark.parametrize("seed", range(4))
def test_dropped_rows_are_those_of_the_linear_program(function, effects, seed):
    generator = np.random.default_rng(seed)
    g, h = generator.integers(0, 20, (2, 110))
    x = generator.normal(size=110)
    y = generator.poisson(np.exp(0.3 * x - 0.7)).clip(0, None if function is bh.poisson else 1)
    rare = (generator.random(110) < 0.04) * generator.integers(1, 5, 110)
    fit = function(f"y ~ x + rare {effects}", {"y": y, "x": x, "rare": rare, "g": g, "h": h}, singletons="keep")
    regressors = np.column_stack([x, rare, np.eye(20)[g], np.eye(20)[h]])
    assert fit.fitted.is_null().to_list() == find_separated_rows(regressors, y, function is not bh.poisson).tolist()


@pytest.mark.parametrize("function", [bh.logit, bh.probit])
@pytest.mark.parametrize("seed", range(5))
def test_separation_among_saturated_rows_is_that_of_the_linear_program(function, seed):
    generator = np.random.default_rng(seed)
    g = generator.integers(0, 37, 150)
    h = generator.integers(0, 30, 150)
    x = generator.normal(size=150)
    skewed = np.exp(2 * generator.normal(size=150)) * (generator.random(150) < 0.2)
    y = 1 * (x - skewed + generator.normal(size=37)[g] + generator.logistic(size=150) > 0)
    expected = find_separated_rows(np.column_stack([x, skewed, np.eye(37)[g], np.eye(30)[h]]), y, True)
    data = {"y": y, "x": x, "skewed": skewed, "g": g, "h": h}
    if expected.all():
        with pytest.raises(bh.BetahatError, match="Complete separation"):
            function("y ~ x + skewed | g + h", data, singletons="keep")
    else:
        fit = function("y ~ x + skewed | g + h", data, singletons="keep")
        assert fit.fitted.is_null().to_list() == expected.tolist()


@pytest.mark.parametrize("function", [bh.logit, bh.probit])
@pytest.mark.parametrize("effects", ["city", "city + kidsge6"])
def test_group_that_is_only_fitted_to_rounding_error_stays_in_the_sample(function, effects):
    data = load_wooldridge("mroz").select("inlf", "educ", "city", pl.col("kidsge6").clip(0, 3)).cast(pl.Int64)
    group = pl.DataFrame({"inlf": [0, 1], "educ": [-400, 700], "city": [2, 2], "kidsge6": [0, 1]})
    fit = function(f"inlf ~ educ | {effects}", pl.concat([data, group]))
    assert (fit.nobs, fit.notes) == (755, ())
    assert_allclose(fit.tidy()[:, 1:3], function(f"inlf ~ educ | {effects}", data).tidy()[:, 1:3], 1e-8)


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("effects", ["", "| city"])
def test_outlier_is_not_dropped_with_separated_rows(function, effects):
    data = load_wooldridge("mroz").with_columns(pl.col("educ").cast(pl.Float64))
    formula = f"inlf ~ educ + factor(kidslt6) {effects}"
    fit = function(formula, data.with_columns(data["educ"].clone().scatter([752], -1e8)))
    assert fit.notes[0] == "Dropped 3 of 753 rows: separated by kidslt6[3] (3)."
    assert_allclose(fit.coef["educ"], function(formula, data[:-1]).coef["educ"], 1e-8)


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("effects", ["", "| city"])
def test_separating_term_is_null_and_named(function, effects, kernels):
    data = load_wooldridge("mroz")
    fit = function(f"inlf ~ educ + factor(kidslt6) {effects}", data)
    expected = function(f"inlf ~ educ + factor(kidslt6) {effects}", data, where="kidslt6 < 3")
    assert fit.notes[0] == "Dropped 3 of 753 rows: separated by kidslt6[3] (3)."
    assert fit.coef["kidslt6[3]"] is None
    assert_allclose(fit.tidy()[:-1, 1:3], expected.tidy()[:, 1:3])
    predictions = fit.predict(data, interval=None if effects else "confidence")
    assert all(column.is_null().equals(data["kidslt6"] == 3) for column in predictions)
    assert_allclose(predictions["fitted"], expected.fitted, 1e-7)


def test_separation_by_a_combination_of_regressors():
    # Correia, Guimarães and Zylkin's example: 2 x1 − x2 is 0 wherever y > 0, and positive in one row.
    data = {"y": [0, 0, 0, 1, 2, 3], "x1": [1, 0, 2, 1, 2, 1], "x2": [2, 0, 3, 2, 4, 2], "x3": [1, 2, 3, 4, 5, 6]}
    fit = bh.poisson("y ~ x1 + x2 + x3", data)
    assert fit.fitted.is_null().to_list() == [False, False, True, False, False, False]
    assert fit.coef["x2"] is None
    assert fit.notes[-1].startswith("The estimates for x1 are relative to the dropped terms")


def test_separation_by_two_effects_in_a_large_sample():
    generator = np.random.default_rng(0)
    row_count = 60_000
    side = np.arange(row_count) % 2
    first, second = generator.integers(0, 300, (2, row_count)) + 300 * side
    x = generator.normal(size=row_count)
    y = generator.poisson(np.exp(x / 2))
    # Only these two zeros connect the sides, both in the same direction.
    second[[0, 2]] += 300
    y[[0, 2]] = 0
    data = {"y": y, "x": x, "first": first, "second": second}
    fit = bh.poisson("y ~ x | first + second", data)
    assert fit.notes[0] == "Dropped 2 of 60,000 rows: separated by the fixed effects (2)."
    assert fit.predict(data)["fitted"].is_null().arg_true().to_list() == [0, 2]


@pytest.mark.parametrize("seed", [1, 3, 10, 12])
@pytest.mark.parametrize("max_dense_size", [20, 200])
def test_poisson_converges_if_zeros_alone_link_some_firms(seed, max_dense_size, monkeypatch):
    """The search for separation gives those rows negligible weights, which must not destabilize the solver."""
    monkeypatch.setattr(schur_system, "MAX_SMALL_SYSTEM_SIZE", max_dense_size)
    generator = np.random.default_rng(seed)
    row_count = 12_000
    worker = np.arange(row_count) // 40
    firm = np.where(generator.random(row_count) < 1 / 60, generator.integers(0, 150, row_count), worker % 150)
    x = generator.normal(size=row_count)
    year = generator.integers(0, 12, row_count)
    y = generator.poisson(np.exp(0.3 * x + 2 * np.sin(worker)))
    fit = bh.poisson("y ~ x | worker + year + firm", {"y": y, "x": x, "worker": worker, "year": year, "firm": firm})
    scores = np.nan_to_num(y - fit.fitted.to_numpy())  # singletons and separated rows are fitted perfectly
    score_sums = [x @ scores, *(np.abs(np.bincount(codes, scores)).max() for codes in (worker, year, firm))]
    assert_allclose(score_sums, np.zeros(4), atol=1e-6)


@pytest.mark.parametrize(("seed", "nobs", "slope"), [(15, 2407, 1.8287073166), (43, 2266, 1.3289695089)])
def test_rare_outcome_is_separated_by_three_effects(seed, nobs, slope):
    """Expected: the rows that a linear program finds unseparated, and Newton's method on their dummy variables."""
    generator = np.random.default_rng(seed)
    worker, year = np.indices((1_000, 8)).reshape(2, -1)
    is_move = (year == 0) | (generator.random(8_000) < 0.08)
    firm = generator.integers(0, 300, 8_000)[np.maximum.accumulate(np.arange(8_000) * is_move)]
    x = generator.normal(size=8_000)
    y = x / 2 + generator.normal(size=1_000)[worker] + generator.normal(size=8_000) > 2
    weights = generator.lognormal(0, 2, 1_000)[worker]
    data = {"y": y, "x": x, "worker": worker, "firm": firm, "year": year, "state": worker % 50, "w": weights}
    fit = bh.probit("y ~ x | worker + firm + state^year", data, weights="w")
    assert fit.nobs == nobs
    assert_allclose(fit.coef["x"], slope, 1e-8)


@pytest.mark.parametrize("function", [bh.logit, bh.probit])
@pytest.mark.parametrize("effects", ["", "| city"])
def test_complete_separation_is_refused(function, effects):
    with pytest.raises(bh.BetahatError, match="inlf is predicted perfectly by hours"):
        function(f"inlf ~ educ + hours {effects}", load_wooldridge("mroz"))


@pytest.mark.parametrize("function", [bh.logit, bh.probit])
@pytest.mark.parametrize("effects", ["", "| city"])
@pytest.mark.parametrize("outlier", [1e4, 1e8])
def test_well_predicted_outlier_is_not_separated(function, effects, outlier):
    data = load_wooldridge("mroz").with_columns(pl.col("educ").cast(pl.Float64))
    fit = function(f"inlf ~ educ {effects}", data.with_columns(data["educ"].clone().scatter([0], outlier)))
    assert fit.nobs == 753
    assert_allclose(fit.coef["educ"], function(f"inlf ~ educ {effects}", data[1:]).coef["educ"], 1e-8)


@pytest.mark.parametrize("is_streamed", [False, True])
def test_groups_at_a_bound_are_counted_and_have_null_predictions(is_streamed, tmp_path):
    data = load_wooldridge("wagepan").select("union", "married", "nr")
    is_constant = data.select(pl.col("union").n_unique().over("nr") == 1).to_series()
    options = {"stream": True} if is_streamed else {}
    fit = bh.logit("union ~ married | nr", write_partition_files(data, tmp_path) if is_streamed else data, **options)
    assert f"union is all 0 or all 1 in a fixed-effect group ({is_constant.sum():,})" in fit.notes[0]
    assert "incidental-parameter bias" in fit.notes[1]
    assert fit.fitted.is_null().to_list() == is_constant.to_list()
    assert_allclose(fit.predict(data)["fitted"], fit.fitted)


def test_long_groups_and_poisson_have_no_note_on_bias():
    data = load_wooldridge("wagepan")
    assert not bh.logit("union ~ married | year", data).notes
    assert not bh.poisson("hours ~ married | nr", data).notes


@pytest.mark.parametrize(("function", "value"), [(bh.poisson, -0.5), (bh.logit, 2), (bh.probit, -1)])
@pytest.mark.parametrize("effects", ["", "| g"])
def test_outcome_out_of_range_is_refused_with_its_row(function, value, effects, tmp_path):
    data = pl.DataFrame({"y": [0.0, 1.0] * 10, "x": [None, *range(19)], "g": [0] * 10 + [1] * 10})
    data[16, "y"] = value
    with pytest.raises(bh.BetahatError, match=f"y is {value} in row 17 "):
        function(f"y ~ x {effects}", write_partition_files(data, tmp_path), stream=True)


@pytest.mark.parametrize(
    ("function", "formula", "message"),
    [
        (bh.poisson, "zero ~ x", "zero is 0 in every row"),
        (bh.logit, "I(zero + 1) ~ x", "is 1 in every row"),
        (bh.logit, "y ~ x | g", "all 0 or all 1 within every group"),
        (bh.poisson, "I(y * 1e-100) ~ x", "Rescale the outcome"),
        (bh.probit, "answer ~ x", "such as answer == 'yes'"),
    ],
)
def test_unusable_outcome_is_refused(function, formula, message):
    data = {"zero": [0] * 4, "y": [0, 0, 1, 1], "g": [1, 1, 2, 2], "x": [1, 2, 3, 1], "answer": ["yes", "no"] * 2}
    with pytest.raises(bh.BetahatError, match=message):
        function(formula, data)
