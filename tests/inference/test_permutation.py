"""The permutation test against refits of the whole regression under every assignment."""

import json
from itertools import permutations, product

import numpy as np
import polars as pl
import pytest
from scipy import stats
from support import assert_allclose, run_cli, use_compiled_kernels

import betahat as bh
from betahat.estimators.causal.experiments.assignments import plan_assignments


@pytest.fixture(scope="module")
def trial():
    """8 villages of 6 rows in 2 districts, with 2 treated villages in each district."""
    generator = np.random.default_rng(0)
    village = np.arange(48) // 6
    x, noise = generator.normal(size=(2, 48))
    treated = np.array([1, 0, 0, 1, 0, 1, 0, 1])[village]
    columns = {
        "village": village,
        "district": village // 4,
        "wave": np.arange(48) % 3,
        "team": generator.integers(0, 4, 48),
        "treated": treated,
        "arm": np.array(list("abcaabca"))[village],
        "x": x,
        "w": generator.uniform(0.5, 2, 48),
        "y": 0.5 * treated + x + noise,
    }
    return pl.DataFrame(columns)


def list_assignments(levels):
    """Every distinct assignment to the 8 villages that keeps each district's levels."""
    by_district = [sorted(set(permutations(levels[start : start + 4]))) for start in (0, 4)]
    return [np.repeat([*first, *second], 6) for first, second in product(*by_district)]


@pytest.mark.parametrize(
    ("formula", "term", "treatment", "options"),
    [
        ("y ~ treated", "treated", "treated", {}),
        ("y ~ 0 + treated", "treated", "treated", {}),
        ("y ~ treated + x + factor(team)", "treated", "treated", {"weights": "w", "where": "x > -1.2"}),
        ("y ~ treated | team", "treated", "treated", {}),
        ("y ~ treated + x | team + wave + district", "treated", "treated", {"weights": "w"}),
        ("y ~ treated | wave[x] + team", "treated", "treated", {}),
        ("y ~ treated * center(x)", "treated", "treated", {"weights": "w"}),
        ("y ~ treated:wave | village + wave", "treated:wave", "treated", {}),
        ("y ~ arm + x", "arm[b]", "arm", {}),
    ],
)
def test_exact_test_equals_refitting(trial, formula, term, treatment, options):
    fit = bh.ols(formula, trial, **options)
    test = fit.run_permutation_test(term, treatment=treatment, cluster="village", strata="district")
    assignments = list_assignments(trial[treatment].to_list()[::6])
    refits = [bh.ols(formula, trial.with_columns(pl.Series(treatment, values)), **options) for values in assignments]
    expected = np.array([refit.coef[term] for refit in refits])
    assert test.is_exact
    assert test.estimate == fit.coef[term]
    assert_allclose(np.sort(test.distribution), np.sort(expected), atol=1e-9)
    assert test.p_value == np.mean(np.abs(expected) >= abs(test.estimate) - 1e-9)


@pytest.mark.parametrize(
    ("formula", "term", "treatment"),
    [
        ("y ~ treated * x", "treated", "treated"),
        ("y ~ treated + x | team + wave", "treated", "treated"),
        ("y ~ treated:wave | wave[x]", "treated:wave", "treated"),
    ],
)
def test_t_statistics_are_proportional_to_those_of_clustered_refits(trial, formula, term, treatment):
    def fit_assignment(values):
        return bh.ols(formula, trial.with_columns(treated=values), weights="w", cluster="village")

    fit = fit_assignment(trial["treated"])
    test = fit.run_permutation_test(term, treatment=treatment, strata="district", statistic="t")
    refits = map(fit_assignment, list_assignments(trial["treated"].to_list()[::6]))
    expected = np.sort([refit.coef[term] / refit.std_error[term] for refit in refits])
    assert_allclose(np.sort(test.distribution) / test.distribution.max(), expected / expected.max(), atol=1e-9)
    assert test.p_value == np.mean(np.abs(expected) >= abs(fit.coef[term] / fit.std_error[term]) - 1e-9)


def test_t_statistics_by_row_equal_those_of_hc0_refits(trial):
    rows = trial[::6]
    test = bh.ols("y ~ treated + x", rows).run_permutation_test("treated", strata="district", statistic="t")
    assignments = list_assignments(rows["treated"].to_list())
    refits = [bh.ols("y ~ treated + x", rows.with_columns(treated=values[::6]), vcov="HC0") for values in assignments]
    assert_allclose(np.sort(test.distribution), np.sort([refit.tidy()["statistic"][1] for refit in refits]))


@pytest.mark.parametrize(("outcome", "expected"), [([0.3] * 3 + [0.1] * 3, 2 / 20), ([0.1] * 6, 1)])
def test_t_statistic_with_zero_variance(outcome, expected):
    fit = bh.ols("y ~ treated", {"treated": [1] * 3 + [0] * 3, "y": outcome})
    assert fit.run_permutation_test("treated", statistic="t").p_value == expected


def test_t_statistic_holds_its_size_with_unequal_variances():
    generator = np.random.default_rng(2)
    treated = np.arange(200) < 40
    outcomes = generator.normal(size=(150, 200)) * (1 + 3 * treated)
    fits = [bh.ols("y ~ treated", {"y": outcome, "treated": 1 * treated}) for outcome in outcomes]
    p_values = [fit.run_permutation_test("treated", statistic="t", draws=99).p_value for fit in fits]
    assert stats.kstest(p_values, "uniform").pvalue > 0.01
    assert 'pass statistic="t"' in fits[0].run_permutation_test("treated", draws=999).notes[0]


@pytest.mark.parametrize("alternative", ["greater", "less"])
def test_one_sided_test_with_ties_equals_fishers_exact_test(alternative):
    data = {"treated": [1] * 6 + [0] * 7, "y": [1, 1, 1, 1, 1, 0, 1, 1, 0, 0, 0, 0, 0]}
    test = bh.ols("y ~ treated", data).run_permutation_test("treated", alternative=alternative)
    assert test.p_value == pytest.approx(stats.fisher_exact([[5, 1], [2, 5]], alternative).pvalue)


def test_sampled_test_approximates_the_exact_one(trial):
    fit = bh.ols("y ~ treated + x", trial[::3])
    exact = fit.run_permutation_test("treated", draws=20_000)
    sampled = fit.run_permutation_test("treated")
    assert (exact.draws, sampled.draws, sampled.is_exact) == (12_870, 9_999, False)
    assert sampled.p_value == pytest.approx(exact.p_value, abs=4 * sampled.glance()["p_value_std_error"].item())
    assert fit.run_permutation_test("treated", seed=1).p_value != sampled.p_value


def test_shuffles_are_uniform_within_strata():
    levels = np.tile([0, 0, 1], 10)
    (draws,) = plan_assignments(np.array([[0.0, 1.0]]), levels, np.arange(30) // 3, 6_000, 0).build_batch(0, 6_000)
    draws = draws.reshape(-1, 10, 3)
    assert (np.sort(draws) == levels[:3]).all()
    positions = draws.argmax(2)
    assert stats.chisquare(np.bincount(3 * positions[:, 0] + positions[:, 9])).pvalue > 0.001


def test_backends_draw_the_same_assignments(trial):
    fit = bh.ols("y ~ arm + x", trial)
    expected = fit.run_permutation_test("arm[b]", strata="team", draws=99).distribution
    with use_compiled_kernels():
        assert_allclose(fit.run_permutation_test("arm[b]", strata="team", draws=99).distribution, expected)


def test_p_value_is_invariant_to_row_order_ids_and_units(trial):
    data = trial.with_columns(dose=pl.col("w").rank() % 3)
    changed = data.sample(fraction=1, shuffle=True, seed=3).with_columns(
        dose=1e9 + 4 * pl.col("dose"), x=pl.col("x") * 1e-6 + 1, team=pl.format("t{}", 9 - pl.col("team"))
    )
    first, second = (
        bh.ols("y ~ dose + x", frame).run_permutation_test("dose", strata="team") for frame in (data, changed)
    )
    assert first.p_value == second.p_value


@pytest.mark.parametrize("statistic", ["coefficient", "t"])
def test_frequency_weights_permute_each_repeat(trial, statistic):
    counted = trial.with_columns(count=pl.col("wave"))
    repeated = counted[np.repeat(np.arange(48), counted["count"])]
    fits = [bh.ols("y ~ treated + x", counted, frequency_weights="count"), bh.ols("y ~ treated + x", repeated)]
    actual, expected = (fit.run_permutation_test("treated", statistic=statistic).distribution for fit in fits)
    assert_allclose(actual, expected, atol=1e-10)


def test_default_cluster_is_the_fits_if_treatment_is_constant_within_it(trial):
    by_village = bh.ols("y ~ treated", trial, cluster="village").run_permutation_test("treated")
    assert (by_village.draws, "8 clusters of village" in str(by_village)) == (70, True)
    by_row = bh.ols("y ~ treated", trial, cluster="team").run_permutation_test("treated")
    assert "48 observations" in str(by_row)
    assert "varies within the fit's clusters" in by_row.notes[0]


def test_unidentified_assignments_are_dropped_and_counted(trial):
    test = bh.ols("y ~ treated | district", trial).run_permutation_test("treated", cluster="village")
    assert test.draws == 68
    assert test.notes == ("Dropped 2 assignments in which treated is not identified.",)


def test_size_is_valid_with_clustered_outcomes():
    generator = np.random.default_rng(5)
    village = np.repeat(np.arange(16), np.arange(1, 17))
    p_values = []
    for _ in range(200):
        y = generator.normal(size=16)[village] + generator.normal(size=len(village))
        data = {"y": y, "treated": generator.permutation(np.arange(16) % 2)[village], "village": village}
        p_values.append(
            bh.ols("y ~ treated", data).run_permutation_test("treated", cluster="village", draws=99).p_value
        )
    assert stats.kstest(p_values, "uniform").pvalue > 0.01


@pytest.mark.parametrize(
    ("formula", "term", "options", "message"),
    [
        ("y ~ treated", "treat", {}, "Did you mean 'treated'"),
        ("y ~ arm", "arm", {}, "several coefficients"),
        ("y ~ treated", "(Intercept)", {}, "no treatment to permute"),
        ("y ~ treated | village", "treated", {}, "was dropped"),
        ("y ~ treated * x", "treated:x", {}, "is an interaction"),
        ("y ~ treated + exp(treated * x)", "treated", {}, "more than its own row"),
        ("y ~ treated + mean(treated, by=team)", "treated", {}, "more than its own row"),
        ("y ~ treated + I(1 - treated)", "treated", {}, "collinear"),
        ("y ~ 1 | x ~ treated", "x", {}, "reduced form"),
        ("y ~ treated", "treated", {"cluster": "team"}, "varies within a cluster"),
        ("y ~ treated", "treated", {"cluster": "village", "strata": "wave"}, "spans several strata"),
        ("y ~ treated", "treated", {"strata": "village"}, "nothing to permute"),
        ("y ~ treated", "treated", {"strata": "log(wave - 1)"}, "is missing in 16"),
        ("y ~ treated + I(1 - treated)", "treated", {"statistic": "t"}, "collinear"),
        ("y ~ treated", "treated", {"draws": 0}, "draws must be"),
    ],
)
def test_rejects_invalid_designs(trial, formula, term, options, message):
    with pytest.raises(bh.BetahatError, match=message):
        bh.ols(formula, trial).run_permutation_test(term, **options)


def test_needs_the_rows(trial, tmp_path):
    bh.ols("y ~ treated", trial).save(tmp_path / "fit.json")
    with pytest.raises(bh.BetahatError, match="saved fit"):
        bh.load(tmp_path / "fit.json").run_permutation_test("treated")


def test_command_loads_a_large_file_and_matches_the_method(trial, tmp_path, monkeypatch):
    monkeypatch.setattr("betahat.io.locations.MAX_LOADED_BYTES", 1)
    trial.write_csv(path := tmp_path / "trial.csv")
    options = ["--term", "treated", "--cluster", "village", "--strata", "district", "--format", "json"]
    expected = bh.ols("y ~ treated", trial).run_permutation_test("treated", cluster="village", strata="district")
    assert json.loads(run_cli("permutation-test", "y ~ treated", path, *options))[0]["p_value"] == expected.p_value
