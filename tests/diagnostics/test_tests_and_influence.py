"""Diagnostics and influence, against R (tests/fixtures/diagnostics.R), statsmodels and direct formulas."""

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from statsmodels.stats import diagnostic, stattools
from streaming import write_partition_files
from support import assert_allclose, load_json_fixture, require_reference_path

import betahat as bh

RESULT_COLUMNS = ["statistic", "df", "df2", "p_value"]


def collect_test_results(fit, **options):
    """Map each test name to its non-null values of RESULT_COLUMNS."""
    rows = fit.diagnostics(**options).filter(pl.col("term").is_null()).select("test", *RESULT_COLUMNS).rows()
    return {test: [value for value in values if value is not None] for test, *values in rows}


def get_test_note(fit, test):
    return fit.diagnostics().filter(test=test)["note"].item()


def assert_same_diagnostics(first, second, excluded=(), rtol=1e-7):
    first, second = (fit.diagnostics().filter(~pl.col("test").is_in(excluded)) for fit in (first, second))
    assert first["test"].to_list() == second["test"].to_list()
    assert_allclose(first[RESULT_COLUMNS].to_numpy(), second[RESULT_COLUMNS].to_numpy(), rtol, 1e-10)


@pytest.mark.parametrize(
    "case",
    load_json_fixture("diagnostics")["cases"],
    ids=lambda case: case["formula"] + (" [w]" if case["weighted"] else ""),
)
def test_agrees_with_r(case, wages, kernels):
    fit = bh.ols(case["formula"], wages, weights="w" if case["weighted"] else None)
    tests = collect_test_results(fit, lags=3)
    for name, expected in case["tests"].items():
        assert_allclose(tests[name], expected, 1e-7)
    assert_allclose(fit.influence()[case["rows"]].to_numpy(), case["influence"], atol=1e-14)  # some are true zeros
    assert_allclose(bh.anova(fit).tidy().drop("term").to_numpy(), case["sequential"], 1e-8)
    if case["vif"]:
        factors = fit.diagnostics().filter(pl.col("test").str.ends_with("VIF"), ~pl.col("term").str.contains(r"\["))
        assert_allclose(sorted(factors["statistic"]), sorted(case["vif"]))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_agrees_with_statsmodels_over_many_blocks(long_data):
    rows = long_data.drop_nans()
    X = sm.add_constant(rows.select("x", "z").to_numpy())
    fit = bh.ols("y ~ x + z", long_data)
    reference = sm.OLS(rows["y"].to_numpy(), X).fit()
    tests = collect_test_results(fit, lags=2)
    assert_allclose(tests["Breusch-Pagan"][::2], diagnostic.het_breuschpagan(reference.resid, X)[:2])
    assert_allclose(tests["White"][::2], diagnostic.het_white(reference.resid, X)[:2])
    assert_allclose(tests["RESET"][0], diagnostic.linear_reset(reference, 3, use_f=True).fvalue)
    assert_allclose(tests["Breusch-Godfrey"][::2], diagnostic.acorr_breusch_godfrey(reference, 2)[:2], 1e-7)
    assert_allclose(tests["Durbin-Watson"][0], stattools.durbin_watson(reference.resid))
    assert_allclose(tests["Jarque-Bera"][::2], stattools.jarque_bera(reference.resid)[:2])
    assert_allclose(tests["Omnibus"][::2], stattools.omni_normtest(reference.resid), 1e-7)
    assert_allclose(tests["Condition number"], [reference.condition_number])
    assert_allclose(fit.influence()["cooks_distance"].drop_nulls(), reference.get_influence().cooks_distance[0], 1e-7)


@given(st.integers(0, 999), st.sampled_from([1e-9, 1.0, 1e9]), st.sampled_from([0, 1e6]))
def test_diagnostics_are_invariant_to_scale_offset_and_row_order(seed, scale, offset):
    rng = np.random.default_rng(seed)
    x, z, u = rng.normal(size=(3, 40))
    data = pl.DataFrame({"y": x + z + u, "x": x, "z": z, "t": np.arange(40)})
    transformed = data.with_columns((pl.col("x", "y") + offset) * scale)[rng.permutation(40)]
    assert_same_diagnostics(
        *(bh.ols("y ~ x + z", rows, time="t") for rows in (data, transformed)), excluded=["Condition number"], rtol=1e-6
    )


def test_ill_conditioned_fit_matches_orthogonal_parameterization(kernels):
    data = pl.read_csv(require_reference_path("nist/filip.csv"))
    raw, orthogonal = (bh.ols(f"y ~ poly(x, 10{option})", data) for option in (", raw=true", ""))
    assert_same_diagnostics(raw, orthogonal, excluded=["Condition number", "VIF", "GVIF", "White"], rtol=1e-6)
    assert_allclose(raw.influence()[:, :6].to_numpy(), orthogonal.influence()[:, :6].to_numpy(), 1e-7)
    assert raw.geometry.check()["holds"].all()


def test_frequency_weights_equal_the_expanded_data(wages):
    copies = np.repeat(np.arange(wages.height), wages["times"])
    fit = bh.ols("wage ~ educ + gaps", wages, frequency_weights="times")
    expanded = bh.ols("wage ~ educ + gaps", wages[copies])
    assert_same_diagnostics(fit, expanded, excluded=["Breusch-Godfrey", "Durbin-Watson"])
    assert "no order" in get_test_note(fit, "Durbin-Watson")
    assert_allclose(fit.influence()[copies].to_numpy(), expanded.influence().to_numpy())


def test_zero_weights_equal_deleting_the_rows(wages):
    assert_same_diagnostics(
        *(bh.ols("wage ~ educ + exper", rows, weights="numdep") for rows in (wages, wages.filter(pl.col("numdep") > 0)))
    )


def test_serial_tests_follow_time_within_unit(kernels):
    rng = np.random.default_rng(3)
    data = pl.DataFrame({"firm": np.repeat(range(8), 12), "year": np.tile(range(12), 8)})
    data = data.with_columns(x=rng.normal(size=96), y=rng.normal(size=96))[rng.permutation(96)[:80]]
    fit = bh.ols("y ~ x", data, unit="firm", time="year")
    residuals = dict(zip(data.select("firm", "year").rows(), fit.residuals, strict=True))
    u = fit.residuals.to_numpy()
    lags = np.array([[residuals.get((firm, year - k), np.nan) for k in (1, 2)] for firm, year in residuals])
    auxiliary = sm.OLS(u, np.column_stack([np.ones(80), data["x"], np.nan_to_num(lags)])).fit()
    tests = collect_test_results(fit, lags=2)
    assert_allclose(tests["Breusch-Godfrey"][:2], [80 * auxiliary.rsquared, 2])
    assert_allclose(tests["Durbin-Watson"][0], np.nansum((u - lags[:, 0]) ** 2) / (u @ u))
    assert "duplicates in time" in get_test_note(bh.ols("y ~ x", data, time="year"), "Breusch-Godfrey")
    assert "time=" in get_test_note(bh.ols("y ~ x", data, unit="firm"), "Durbin-Watson")
    assert "adjacent" in get_test_note(bh.ols("y ~ x", data, unit="firm", time="2 * year"), "Breusch-Godfrey")


def test_two_stage_fits_are_tested_on_the_instruments(wages):
    fit = bh.ols("wage ~ exper | educ ~ numdep + smsa", wages)
    Z = sm.add_constant(wages.select("exper", "numdep", "smsa").to_numpy().astype(float))
    assert_allclose(
        collect_test_results(fit)["Breusch-Pagan"][::2], diagnostic.het_breuschpagan(fit.residuals.to_numpy(), Z)[:2]
    )
    assert "2SLS" in get_test_note(fit, "RESET")
    first = bh.anova(bh.ols("educ ~ exper", wages), bh.ols("educ ~ exper + numdep + smsa", wages))
    assert any(np.isclose(first.statistic, fit.diagnostics()["statistic"].to_numpy(), 1e-9))
    with pytest.raises(bh.BetahatError, match="2SLS"):
        fit.influence()


def test_absorbed_effects_equal_dummies(wages):
    absorbed, dummies = (bh.ols(f"wage ~ educ + gaps {separator} band", wages, weights="w") for separator in "|+")
    influence = absorbed.influence()
    assert_allclose(influence.to_numpy(), dummies.influence()[influence.columns].to_numpy(), 1e-7)
    assert_allclose(absorbed.partial("educ").data.to_numpy(), dummies.partial("educ").data.to_numpy(), 1e-7)
    assert_allclose(collect_test_results(absorbed)["Jarque-Bera"], collect_test_results(dummies)["Jarque-Bera"])
    within = bh.ols("educ ~ gaps | band", wages, weights="w").glance()["within_r_squared"]
    assert_allclose(absorbed.diagnostics().filter(term="educ")["statistic"], 1 / (1 - within))
    index = "({} * educ + {} * gaps)".format(*absorbed.coef.values())
    augmented_fit = bh.ols(f"wage ~ educ + gaps + band + I({index}^2) + I({index}^3)", wages, weights="w")
    assert_allclose(collect_test_results(absorbed)["RESET"][0], bh.anova(dummies, augmented_fit).statistic, 1e-7)


def make_short_panel(seed, unit_count=150):
    """Return a panel of 2 to 5 periods per unit, with x correlated with that count, which biases naive tests."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(2, 6, unit_count)
    unit = np.repeat(range(unit_count), lengths)
    time = np.concatenate([np.arange(length) for length in lengths])
    x, z, u = rng.normal(size=(3, len(unit)))
    x = x / 3 + lengths[unit]
    return pl.DataFrame({"unit": unit, "time": time, "x": x, "z": z, "u": u, "mean": x + z + unit % 7})


def test_tests_with_absorbed_effects_follow_their_formulas(kernels):
    data = make_short_panel(0, 40).with_columns(y=pl.col("mean") + pl.col("u"))
    tests = collect_test_results(bh.ols("y ~ x + z | unit", data.reverse(), unit="unit", time="time"))
    x, z, y, unit = (data[name].to_numpy() for name in ("x", "z", "y", "unit"))
    reference = sm.OLS(y, np.column_stack([x, z, np.eye(40)[unit]])).fit()
    one_minus_leverage = 1 - reference.get_influence().hat_matrix_diag
    for test, columns in (("Breusch-Pagan", [x, z]), ("White", [x, z, x * x, x * z, z * z])):
        auxiliary = sm.WLS(
            reference.resid**2 / one_minus_leverage, sm.add_constant(np.column_stack(columns)), one_minus_leverage
        ).fit()
        assert_allclose(tests[test][:2], [reference.df_resid * auxiliary.rsquared, len(columns)], 1e-7)
    differences = data.with_columns(pl.col("x", "y", "z").diff().over("unit")).drop_nulls()
    residuals = sm.OLS(differences["y"].to_numpy(), differences["x", "z"].to_numpy()).fit().resid
    rows = differences.with_columns(a=residuals).with_columns(b=pl.col("a").shift().over("unit")).drop_nulls()
    serial = sm.OLS(rows["a"].to_numpy(), rows["b"].to_numpy())
    expected = serial.fit(cov_type="cluster", cov_kwds={"groups": rows["unit"].to_numpy()}).f_test("x1 = -0.5")
    assert_allclose(tests["Wooldridge"], [expected.fvalue, 1, expected.df_denom, expected.pvalue], 1e-7)


def test_tests_with_absorbed_effects_keep_their_size_and_have_power():
    def compute_p_values(seed, error):
        data = make_short_panel(seed).with_columns(y=pl.col("mean") + error)
        tests = collect_test_results(bh.ols("y ~ x + z | unit", data, unit="unit", time="time"))
        return [tests[name][-1] for name in ("Breusch-Pagan", "White", "RESET", "Wooldridge")]

    u = pl.col("u")
    assert (np.mean([np.less(compute_p_values(seed, u), 0.05) for seed in range(60)], axis=0) < 0.14).all()
    assert max(compute_p_values(0, u * (pl.col("x") / 2).exp())[:2]) < 0.01
    assert compute_p_values(0, u.cum_sum().over("unit"))[3] < 0.01


@pytest.mark.parametrize(
    ("effects", "options", "reason"),
    [
        ("unit", {}, "unit= and time="),
        ("unit[time]", {"unit": "unit", "time": "time"}, "do not remove unit[time]"),
        ("unit", {"unit": "unit", "time": "time", "weights": "exp(z)"}, "weights change"),
        ("unit", {"unit": "unit", "time": "time", "where": "time < 2"}, "three consecutive periods"),
    ],
)
def test_wooldridge_test_is_skipped_when_assumptions_fail(effects, options, reason):
    assert reason in get_test_note(bh.ols(f"u ~ x | {effects}", make_short_panel(0), **options), "Wooldridge")


@pytest.mark.parametrize(("rows", "expected"), load_json_fixture("diagnostics")["durbin_watson"])
def test_exact_durbin_watson_p_value_is_that_of_r(wages, rows, expected):
    """At 99 rows, the sixth digit of R's p-value depends on its iteration count."""
    assert_allclose(
        collect_test_results(bh.ols("wage ~ educ + exper", wages.head(rows)))["Durbin-Watson"], expected, 1e-5
    )


@pytest.mark.parametrize("rows", [60, 150])
def test_durbin_watson_p_value_of_a_panel_with_gaps_matches_a_simulation(rows):
    rng = np.random.default_rng(rows)
    panel_indices = rng.permutation(2 * rows)[:rows]
    data = pl.DataFrame({"firm": panel_indices // 20, "year": panel_indices % 20, "y": rng.normal(size=rows)})
    statistic, p_value = collect_test_results(bh.ols("y ~ year", data, unit="firm", time="year"))["Durbin-Watson"]
    draws = sm.OLS(rng.normal(size=(rows, 20_000)), sm.add_constant(panel_indices % 20)).fit().resid
    later, earlier = np.nonzero((panel_indices[:, None] - panel_indices == 1) & (panel_indices[:, None] % 20 > 0))
    simulated = np.square(draws[later] - draws[earlier]).sum(0) / np.square(draws).sum(0)
    assert abs(p_value - np.mean(simulated < statistic)) < 0.02


def test_durbin_watson_p_value_is_null_with_lagged_outcome(wages):
    fit = bh.ols("wage ~ lag(wage)", wages.with_row_index(), time="index")
    assert len(collect_test_results(fit)["Durbin-Watson"]) == 1
    assert "lagged outcome" in get_test_note(fit, "Durbin-Watson")


def test_stream_equals_the_loaded_data(wages, tmp_path):
    formula = "wage ~ educ + gaps + region"
    streamed = bh.ols(formula, write_partition_files(wages, tmp_path), stream=True)
    loaded = bh.ols(formula, wages)
    assert_same_diagnostics(streamed, loaded, excluded=["Breusch-Godfrey", "Durbin-Watson"])
    assert_allclose(collect_test_results(streamed)["Durbin-Watson"], collect_test_results(loaded)["Durbin-Watson"][:1])
    assert "memory" in get_test_note(streamed, "Breusch-Godfrey")
    assert_allclose(streamed.influence().to_numpy(), loaded.influence().to_numpy(), 1e-7)
    assert_allclose(streamed.partial("educ").data.to_numpy(), loaded.partial("educ").data.to_numpy(), 1e-7)
    assert_allclose(streamed.geometry.X, loaded.geometry.X)
    assert streamed.explain().readings == loaded.explain().readings
    with pytest.raises(bh.BetahatError, match="cannot stream"):
        streamed.geometry.check()


def test_leave_one_out_equals_refitting(wages):
    data = wages.head(30)
    fit = bh.ols("wage ~ educ + exper", data)
    errors = [
        data["wage"][row]
        - bh.ols("wage ~ educ + exper", data.filter(pl.int_range(30) != row)).predict(data[row]).item()
        for row in range(30)
    ]
    assert_allclose(fit.influence()["loo_error"], errors)


def test_row_of_leverage_one_has_null_measures(wages):
    row = bh.ols("wage ~ educ + lone", wages.with_columns(lone=pl.int_range(526) == 0)).influence().row(0)
    assert_allclose(row[0], 1)
    assert set(row[1:]) == {None}


@pytest.mark.parametrize(
    ("formula", "y", "test", "reason"),
    [
        ("y ~ x", [1, 2, 3, 4, 5, 6], "White", "perfect"),
        ("y ~ x", [2, 2, 2, 2, 2, 2], "RESET", "perfect"),
        ("y ~ 1", [1, 3, 2, 9, 5, 6], "Breusch-Pagan", "no regressor varies"),
        ("y ~ (x > 3)", [1, 3, 2, 9, 5, 6], "RESET", "add nothing"),
        ("y ~ (x > 2)", [0, 2, 5, 7, 5, 7], "Breusch-Pagan", "squared residuals are constant"),
        ("y ~ poly(x, 3)", [1, 3, 2, 9, 5, 6], "White", "too few rows"),
        ("y ~ poly(x, 3)", [1, 3, 2, 9, 5, 6], "RESET", "too few rows"),
        ("y ~ x", [1, 3, 2, 9, 5, 6], "Omnibus", "8 rows"),
    ],
)
def test_inapplicable_test_reports_reason(formula, y, test, reason):
    fit = bh.ols(formula, {"y": y, "x": [1, 2, 3, 4, 5, 6]})
    assert collect_test_results(fit)[test] == []
    assert reason in get_test_note(fit, test)


@pytest.mark.parametrize("lags", [0, -1, 1.5, "2", True, 10**9])
def test_invalid_lags_are_rejected(wages, lags):
    with pytest.raises(bh.BetahatError, match="lags must"):
        bh.ols("wage ~ educ", wages).diagnostics(lags=lags)


def test_table_prints_untruncated_and_escapes_names(wages):
    table = bh.ols("wage ~ `<b>` + band", wages.rename({"educ": "<b>"})).diagnostics()
    assert all(term in str(table) for term in table["term"].drop_nulls())
    assert "&lt;b&gt;" in table._repr_html_()
    assert "<b>" not in table._repr_html_()
