"""The estimates and standard errors of `did`, against R and against direct formulas."""

import numpy as np
import polars as pl
import pytest
from did_helpers import METHODS, fit_did, load_did_panel, simulate_staggered_panel
from scipy.special import fdtrc
from scipy.stats import t as student_t
from scipy.stats import ttest_ind
from support import assert_allclose, load_json_fixture

import betahat as bh

IS_TREATED = (pl.col("first") > 0) & (pl.col("year") >= pl.col("first"))


def collect_terms(study):
    results = [study, *map(study.aggregate_effects, ("event", "cohort", "time", "cohort_time"))]
    return {term: (estimate, error) for result in results for term, estimate, error, *_ in result.tidy().iter_rows()}


@pytest.mark.parametrize(
    "case", load_json_fixture("did"), ids=lambda case: "-".join(map(str, case["options"].values()))
)
def test_agrees_with_r(case):
    options = dict(case["options"])
    covariates = options.pop("covariates")
    terms = collect_terms(fit_did(load_did_panel(case["data"]), f"y ~ {covariates}", **options))
    actual = np.array([terms[term] for term in case["terms"]])
    expected = np.array(list(case["terms"].values()))
    assert_allclose(actual[:, 0], expected[:, 0], 1e-6)
    # R's errors are not those of its estimator in these two cases, so later tests use direct formulas.
    is_weighted_imputation = options["method"] == "imputation" and "weights" in options
    is_adjusted_unbalanced = options["method"] == METHODS[0] and covariates != "1" and "observed" in str(options)
    if not (is_weighted_imputation or is_adjusted_unbalanced):
        assert_allclose(actual[:, 1], expected[:, 1], 1e-6)


def test_sun_abraham_on_castle_from_the_treatment_dummy():
    study = fit_did(load_did_panel("castle"), cohort=None, treatment="post", method="sun_abraham")
    assert_allclose([study.coef["ATT"], study.std_error["ATT"]], [0.01940282, 0.03658939], 1e-6)


@pytest.mark.parametrize(
    ("formula", "unbalanced"), [("y ~ x", "cross_sections"), ("y ~ x", "pairs"), ("y ~ 1", "pairs")]
)
def test_unbalanced_error_is_the_infinitesimal_jackknife(formula, unbalanced):
    data = load_did_panel("simulated").filter(pl.col("observed") == 1, pl.col("year").is_between(2003, 2005))
    data = data.with_columns(group=pl.col("unit") % 8)

    def fit_reweighted(group, step):
        weighted = data.with_columns(w=pl.col("row_weight") * (1 + step * (pl.col("group") == group)))
        return fit_did(weighted, formula, weights="w", cluster="group", unbalanced=unbalanced)

    differences = [fit_reweighted(g, 1e-5).coef["ATT"] - fit_reweighted(g, -1e-5).coef["ATT"] for g in range(8)]
    assert_allclose(fit_reweighted(0, 0).std_error["ATT"], np.linalg.norm(differences) / 2e-5, 1e-6)


def test_pairs_average_the_changes_of_units_observed_twice():
    data = load_did_panel("simulated").filter(pl.col("observed") == 1)
    wide = data.pivot("year", index=["unit", "first"], values="y")
    changes = dict(wide.group_by("first").agg((pl.col("2006") - pl.col("2003")).mean()).iter_rows())
    cells = fit_did(data, unbalanced="pairs", control_group="never_treated").aggregate_effects("cohort_time")
    assert_allclose(cells.coef["cohort[2004]:time[2006]"], changes[2004] - changes[0])


@pytest.mark.parametrize("anticipation", [0, 1])
def test_weighted_imputation_matches_the_dummy_variable_formula(anticipation):
    data = load_did_panel("simulated").filter(
        pl.col("first") != 2001, (pl.col("observed") == 1) | (pl.col("year") < 2002)
    )
    y, x, weights, unit, year, first = data["y", "x", "row_weight", "unit", "year", "first"].to_numpy().T
    unit_dummies = unit[:, None] == np.unique(unit)
    design = np.column_stack([unit_dummies, year[:, None] == np.unique(year)[1:], x])
    fit_weights = weights * ((first == 0) | (year < first - anticipation))
    target = weights * ((first > 0) & (year >= first))
    target /= target.sum()
    solver = np.linalg.solve(design.T * fit_weights @ design, design.T * fit_weights)
    row_weights = target - target @ design @ solver
    residuals = y - design @ solver @ y
    for cell in np.unique((first * 10_000 + year)[target > 0]):
        rows = first * 10_000 + year == cell
        residuals[rows] -= np.average(residuals[rows], weights=target[rows] ** 2)
    study = fit_did(data, "y ~ x", method="imputation", weights="row_weight", anticipation=anticipation)
    assert_allclose(study.coef["ATT"], row_weights @ y)
    assert_allclose(study.std_error["ATT"], np.linalg.norm((row_weights * residuals) @ unit_dummies))


def test_imputation_from_the_never_treated_compares_with_the_mean_before_treatment():
    data = load_did_panel("simulated")
    means = data.group_by("first", "year").agg(pl.col("y").mean()).sort("year").pivot("first", index="year")
    gaps = (means["2005"] - means["0"]).to_numpy()
    study = fit_did(data, method="imputation", control_group="never_treated")
    assert_allclose(study.aggregate_effects("cohort").coef["cohort[2005]"], gaps[4:].mean() - gaps[:4].mean())


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("where", [None, "first > 0", "year != 2", "(unit + year) % 5 > 0"])
def test_recovers_the_mean_effect_without_noise(method, where):
    data = simulate_staggered_panel(np.random.default_rng(1), 80, noise=0).with_columns(treated=IS_TREATED)
    options = {"unbalanced": "pairs"} if method == METHODS[0] else {}
    study = fit_did(data, method=method, where=where, **options)
    for term, estimate in study.aggregate_effects("cohort_time").coef.items():
        first, year = int(term[7]), int(term[-2])
        assert estimate == pytest.approx(3 - 0.5 * first + 0.3 * (year - first) if year >= first else 0, abs=1e-12)
    if where is None:
        assert_allclose(study.coef["ATT"], data.filter("treated")["effect"].mean())


@pytest.mark.parametrize("method", METHODS)
def test_invariant_to_order_units_and_types(method):
    data = load_did_panel("simulated").filter(pl.col("observed") == 1)
    expected = fit_did(data, "y ~ x", method=method, weights="row_weight")
    transformed = data.sample(fraction=1, shuffle=True, seed=1).with_columns(
        unit="u" + pl.col("unit").cast(pl.String),
        year=pl.date("year", 7, 1),
        first=pl.when(pl.col("first") > 0).then(pl.date("first", 7, 1)),
        x=1e9 + 1e4 * pl.col("x"),
        y=1e6 + pl.col("y"),
        row_weight=1e12 * pl.col("row_weight"),
    )
    for frame, period in ((transformed, None), (transformed.to_pandas(), "year")):
        actual = fit_did(frame, "y ~ x", method=method, weights="row_weight", period=period)
        assert actual.aggregate_effects().terms == expected.aggregate_effects().terms
        assert_allclose(actual.aggregate_effects().vcov, expected.aggregate_effects().vcov, 1e-6)
        assert_allclose(actual.coef["ATT"], expected.coef["ATT"], 1e-8)
        assert actual.aggregate_effects("cohort").terms[0] == "cohort[2004-07-01]"


def test_pretrend_test_is_the_wald_test_of_the_leads():
    study = fit_did(load_did_panel("simulated"), anticipation=1)
    leads = study.aggregate_effects("event", window=(-9, -2))
    assert leads.terms == ["event[-6]", "event[-5]", "event[-4]", "event[-3]"]
    estimates = leads.tidy()["estimate"].to_numpy()
    test = study.run_pretrend_test()
    assert_allclose(test.chi_squared, estimates @ np.linalg.solve(leads.vcov, estimates))
    assert_allclose(test.p_value, fdtrc(4, test.df2, test.statistic))
    assert study.glance()["pretrend_p_value"][0] == test.p_value
    assert study.run_pretrend_test(window=(-4, 0)).df == 2


def fit_noise_panel(cohort_sizes, period_count, seed=0, **options):
    """`cohort_sizes` maps each first treated period, or 0, to its number of units."""
    first = np.repeat(list(cohort_sizes), list(cohort_sizes.values()))
    unit, time = np.indices((len(first), period_count)).reshape(2, -1)
    outcome = np.random.default_rng(seed).normal(size=len(unit))
    data = {"y": outcome, "unit": unit, "time": time + 1, "first": first[unit], "pair": unit // 2}
    return outcome.reshape(-1, period_count), bh.did("y ~ 1", data, unit="unit", time="time", cohort="first", **options)


@pytest.mark.parametrize("cluster", [None, "pair"])
def test_pretrend_test_of_one_lead_is_close_to_welch_test(cluster):
    outcome, study = fit_noise_panel({3: 60, 0: 200}, 3, cluster=cluster)
    changes = (outcome[:, 0] - outcome[:, 1]).reshape(-1, 2 if cluster else 1).mean(1)
    expected = ttest_ind(*np.split(changes, [30 if cluster else 60]), equal_var=False)
    test = study.run_pretrend_test()
    assert_allclose(test.statistic, expected.statistic**2)
    assert test.df2 == pytest.approx(expected.df, rel=0.02)


def test_pretrend_test_keeps_its_size_with_many_leads_and_small_cohorts():
    """F(q, G − q) rejects in about a third of these panels."""
    cohort_sizes = dict.fromkeys([*range(5, 60, 3), 0], 12)
    p_values = [fit_noise_panel(cohort_sizes, 60, seed)[1].run_pretrend_test().p_value for seed in range(20)]
    assert sum(p_value < 0.05 for p_value in p_values) <= 2


@pytest.mark.parametrize(("by", "terms"), [("event", slice(-7, None)), ("time", slice(7)), ("cohort_time", slice(3))])
def test_joint_test_keeps_its_size_with_small_cohorts(by, terms):
    """F(q, G − 1) rejects in about a quarter of these panels."""
    results = [fit_noise_panel({4: 5, 6: 5, 8: 5, 0: 20}, 10, seed)[1].aggregate_effects(by) for seed in range(40)]
    tests = [effects.test(effects.terms[terms]) for effects in results]
    assert sum(test.p_value < 0.05 for test in tests) <= 4


@pytest.mark.parametrize("method", ["callaway_santanna", "sun_abraham", "imputation"])
def test_joint_tests_count_the_clusters_that_are_observed_in_the_tested_periods(method):
    """Of 40 treated units, one is observed in the first period, and five after the treatment."""
    unit, time = np.indices((80, 7)).reshape(2, -1)
    data = pl.DataFrame({"unit": unit, "time": time + 1, "first": 5 * (unit < 40)})
    data = data.with_columns(y=np.random.default_rng(0).normal(size=560))
    data = data.filter((unit >= 40) | ((time > 0) | (unit == 0)) & ((time < 4) | (unit < 5)))
    study = bh.did("y ~ 1", data, unit="unit", time="time", cohort="first", method=method)
    test = study.aggregate_effects().test("event[0]", "event[1]")
    assert 3 <= test.df2 < 10  # Hotelling's test has 3 for five units, and 38 for forty
    assert "starts at event[-3]" in study.run_pretrend_test().note


def test_joint_test_is_invariant_to_the_form_of_its_restrictions():
    _, study = fit_noise_panel({4: 12, 6: 9, 0: 20}, 8)
    effects = study.aggregate_effects("event")
    assert effects.test(effects.terms[:4]).p_value == pytest.approx(study.run_pretrend_test().p_value)
    test = effects.test("event[0]", "event[1] = 1")
    equivalent_test = effects.test("event[0] + event[1] = 1", "2 * event[0]", "event[1] = 1")
    assert_allclose([equivalent_test.p_value, equivalent_test.df2], [test.p_value, test.df2])
    discrepancies = [effects.coef["event[0]"], effects.coef["event[1]"] - 1]
    assert_allclose(test.chi_squared, discrepancies @ np.linalg.solve(effects.vcov[4:6, 4:6], discrepancies))


def test_joint_test_has_no_p_value_for_a_cohort_with_one_cluster():
    effects = fit_noise_panel({3: 20, 4: 20, 6: 1, 0: 20}, 8)[1].aggregate_effects("cohort")
    test = effects.test("cohort[4]", "cohort[6]")
    assert test.p_value is None and "one cluster" in str(test)
    assert effects.test("cohort[3]", "cohort[4]").p_value > 0


@pytest.mark.parametrize(
    ("cohort_sizes", "cause"), [({5: 40, 12: 6, 0: 40}, "too few clusters"), ({5: 40, 7: 1, 0: 40}, "one cluster")]
)
def test_pretrend_test_omits_the_leads_that_too_few_clusters_identify(cohort_sizes, cause):
    _, study = fit_noise_panel(cohort_sizes, 12)
    all_leads_test = study.run_pretrend_test(window=(-20, -2))
    assert all_leads_test.p_value is None and cause in all_leads_test.note and cause in str(all_leads_test)
    test = study.run_pretrend_test()
    assert 3 <= test.df < all_leads_test.df
    assert test.p_value == study.run_pretrend_test(window=(-1 - test.df, -2)).p_value
    assert f"starts at event[{-1 - test.df}]" in test.note and test.note in study.notes and test.note in str(test)


def test_pretrend_test_is_null_if_no_lead_has_enough_clusters():
    _, study = fit_noise_panel({5: 2, 0: 40}, 8)
    assert study.run_pretrend_test().p_value is study.glance()["pretrend_p_value"][0] is None
    assert "Pre-trends: not testable" in str(study)


def test_simultaneous_band_has_its_nominal_level():
    effects = fit_did(load_did_panel("simulated")).aggregate_effects("event")
    rng = np.random.default_rng(3)
    df = effects.glance()["clusters"][0] - 1
    draws = rng.multivariate_normal(np.zeros(len(effects.terms)), effects.vcov, 40_000)
    draws /= np.sqrt(rng.chisquare(df, (len(draws), 1)) / df)
    band = effects.tidy(0.9, simultaneous=True)
    margins = (band["conf_high"] - band["estimate"]).to_numpy()
    assert (np.abs(draws) < margins).all(1).mean() == pytest.approx(0.9, abs=0.006)
    assert band.equals(effects.tidy(0.9, simultaneous=True))
    assert_allclose(fit_did(load_did_panel("simulated")).compute_critical_value(), student_t.ppf(0.975, df))


@pytest.mark.parametrize("method", METHODS)
def test_intervals_cover_the_effect(method):
    rng = np.random.default_rng(5)
    covered = []
    for _ in range(200):
        data = simulate_staggered_panel(rng, 200)
        low, high = fit_did(data, method=method).tidy()["conf_low", "conf_high"].row(0)
        population_effect = (1.95 * 4 + 1.3 * 3 + 0) / 8
        covered.append(
            low < (population_effect if method == METHODS[0] else data.filter(IS_TREATED)["effect"].mean()) < high
        )
    assert 0.91 <= np.mean(covered) <= 0.99  # the simulation error is 0.015


@pytest.mark.parametrize(("name", "weights"), [("castle", None), ("simulated", "unit_weight")])
def test_bacon_decomposition_sums_to_the_two_way_estimate(name, weights):
    data = load_did_panel(name).with_columns(treated=IS_TREATED.cast(pl.Int8))
    decomposition = fit_did(data, weights=weights).decompose_bacon()
    formula = "y ~ treated | unit + year"
    assert_allclose(decomposition.estimate, bh.ols(formula, data, weights=weights).coef["treated"])
    assert_allclose(decomposition.summarize_comparisons()["weight"].sum(), 1)
    assert ("always treated" in decomposition.tidy()["control"]) == (name == "simulated")
    pair = data.filter(pl.col("first").is_in([2004, 2007] if weights else [2006, 2007]))
    earlier = pair["first"].min()
    row = decomposition.tidy().row(by_predicate=(pl.col("treated") == "2007") & (pl.col("control") == str(earlier)))
    assert row[0] == "later vs earlier treated"
    assert_allclose(row[3], bh.ols(formula, pair, weights=weights, where=f"year >= {earlier}").coef["treated"])
