"""The options, notes, errors and output of `did`."""

import json
import pickle

import matplotlib
import numpy as np
import polars as pl
import pytest
from did_helpers import METHODS, fit_did, load_did_panel
from matplotlib.figure import Figure
from support import assert_allclose, assert_same_fit, run_cli

import betahat as bh
from betahat import limits

matplotlib.use("agg")


@pytest.fixture
def panel():
    is_treated = (pl.col("first") > 0) & (pl.col("year") >= pl.col("first"))
    return load_did_panel("simulated").with_columns(post=is_treated)


def join_notes(result):
    return " ".join(result.notes)


@pytest.mark.parametrize("method", METHODS)
def test_always_treated_units_are_dropped_and_counted(panel, method):
    study = fit_did(panel, method=method)
    assert_same_fit(study, fit_did(panel.filter(pl.col("first") != 2001), method=method))
    assert study.notes[0] == "Dropped 70 of 840 rows: always treated (70)."
    assert "10 always-treated units" in study.notes[1]


@pytest.mark.parametrize("method", METHODS)
def test_effects_without_controls_are_dropped_and_counted(panel, method):
    study = fit_did(panel.filter(pl.col("first") > 2001), method=method)
    assert study.aggregate_effects("time").terms == ["time[2004]", "time[2005]", "time[2006]"]
    assert "Dropped 3 of 8 cohort-period effects" in join_notes(study)

    no_late_controls = panel.filter((pl.col("first") > 0) | (pl.col("year") < 2007))
    study = fit_did(no_late_controls, method=method)
    assert "time[2007]" not in study.aggregate_effects("time").terms
    assert "Dropped 3 of 8 cohort-period effects" in join_notes(study)


@pytest.mark.parametrize("never", [None, np.nan, np.inf, 9999])
def test_codes_for_never_treated(panel, never):
    recoded = panel.with_columns(pl.col("first").cast(pl.Float64).replace(0, never))
    assert_same_fit(fit_did(recoded), fit_did(panel))


def test_treatment_is_dated_by_rows_with_a_missing_outcome(panel):
    is_missing = (pl.col("year") == pl.col("first")) & (pl.col("unit") % 2 == 0)
    data = panel.with_columns(y=pl.when(~is_missing).then("y"))
    study = fit_did(data, cohort=None, treatment="post")
    assert_same_fit(study.aggregate_effects(), fit_did(data).aggregate_effects())
    assert "may have begun earlier" not in join_notes(study)
    assert "may have begun earlier" in join_notes(fit_did(data.drop_nulls(), cohort=None, treatment="post"))


def test_reversal_is_refused_unless_excluded(panel):
    data = panel.with_columns(post=pl.col("post") & (pl.col("year") < 2007))
    with pytest.raises(bh.BetahatError, match=r"turns off: post is 1 in 200\d and 0 in 2007 for unit = "):
        fit_did(data, cohort=None, treatment="post")
    assert_same_fit(
        fit_did(data, cohort=None, treatment="post", where="year < 2007"), fit_did(data, where="year < 2007")
    )


def test_event_time_is_in_the_units_of_time(panel):
    biennial = panel.with_columns(pl.col("year", "first") * 2)
    assert fit_did(biennial).aggregate_effects(window=(-4, 2)).terms == ["event[-4]", "event[0]", "event[2]"]
    assert_same_fit(fit_did(biennial, period="observed").aggregate_effects(), fit_did(panel).aggregate_effects())


@pytest.mark.parametrize("method", METHODS[1:])
def test_collinear_covariates(panel, method):
    study = fit_did(panel, "y ~ size + x + I(2 * x)", method=method)
    assert_same_fit(study, fit_did(panel, "y ~ x", method=method))
    assert "Dropped size and I(2 * x): collinear" in join_notes(study)
    with pytest.raises(bh.BetahatError, match="covariates determine the treatment"):
        fit_did(panel, "y ~ post", method=method)


def test_covariates_that_never_vary_are_reported(panel):
    study = fit_did(panel, "y ~ x + year + I(2 * x)")
    assert_same_fit(study, fit_did(panel, "y ~ x"))
    assert "Dropped year and I(2 * x): constant or collinear" in join_notes(study)


def test_cohort_without_overlap_is_dropped_and_counted(panel):
    study = fit_did(panel, "y ~ I(first == 2004) + size", control_group="never_treated")
    expected = fit_did(panel, "y ~ size", control_group="never_treated", where="first != 2004")
    assert_allclose(study.tidy()["estimate", "std_error"], expected.tidy()["estimate", "std_error"])
    assert "Dropped 6 comparisons in which the covariates" in join_notes(study)


def test_comparison_of_two_single_units_has_no_standard_error():
    study = fit_did(load_did_panel("castle"), where="first > 0")
    assert study.aggregate_effects().std_error["event[3]"] is None
    assert "Cohorts with one cluster: 2006 and 2010" in join_notes(study)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"unit": None}, "needs unit= and time="),
        ({"treatment": "post"}, "not both"),
        ({"cohort": "frist"}, "Did you mean 'first'"),
        ({"cohort": "post"}, "pass treatment="),
        ({"cohort": "year"}, "varies within unit = 1"),
        ({"cohort": None, "treatment": "x"}, "must be 0 or 1"),
        ({"method": "twfe"}, "method cannot be"),
        ({"control_group": "nevertreated"}, "Did you mean 'never_treated'"),
        ({"control_group": "never_treated", "where": "first > 0"}, "have none"),
        ({"anticipation": -1}, "anticipation must be"),
        ({"anticipation": 9}, "No treated rows are left"),
        ({"where": "first == 0"}, "No unit is treated"),
        ({"where": "first == 2004"}, "No treated rows are left"),
        ({"where": "year > 3000"}, "No rows are left"),
        ({"unit": "first"}, "are duplicates"),
        ({"cluster": "year"}, "cluster=year varies within"),
        ({"cluster": ["unit", "region"]}, "one dimension"),
        ({"cluster": "observed", "where": "observed == 1"}, "at least 2 clusters"),
        ({"vcov": "HC1"}, "does not apply"),
        ({"frequency_weights": "observed"}, "does not apply"),
        ({"method": "imputation", "unbalanced": "pairs"}, "does not apply"),
        ({"formula": "y ~ post", "cohort": None, "treatment": "post"}, "cannot be a covariate"),
        ({"formula": "y ~ 1 | unit"}, "no section after"),
    ],
)
def test_invalid_input_is_refused(panel, options, message):
    with pytest.raises(bh.BetahatError, match=message):
        fit_did(panel, **options)


def test_invalid_requests_are_refused(panel, monkeypatch):
    with pytest.raises(bh.BetahatError, match="balanced panel"):
        fit_did(panel, where="observed == 1").decompose_bacon()
    with pytest.raises(bh.BetahatError, match="includes no estimate"):
        fit_did(panel).aggregate_effects(window=(20, 30))
    monkeypatch.setattr(limits, "DID_ELEMENTS", 500)
    with pytest.raises(bh.BetahatError, match="the limit is 500"):
        fit_did(panel)


@pytest.mark.parametrize("method", METHODS)
def test_two_periods_give_the_difference_in_differences(panel, method):
    data = panel.filter(pl.col("year").is_between(2003, 2004), pl.col("first") != 2001)
    study = fit_did(data, method=method)
    assert_allclose(study.coef["ATT"], bh.ols("y ~ I(post * 1) | unit + year", data).tidy()["estimate"][0])
    assert "Pre-trends: not testable" in str(study)
    with pytest.raises(bh.BetahatError, match="no effects before treatment"):
        study.run_pretrend_test()


def test_results_print_pickle_and_go_into_tables(panel):
    studies = [fit_did(panel, method=method) for method in METHODS]
    assert "Callaway-Sant'Anna" in str(studies[0])
    assert "event[0]" in studies[1].aggregate_effects()._repr_html_()
    assert "Sun-Abraham" in str(bh.table(studies))
    assert bh.plot_coefficients(studies, ax=Figure().add_subplot()).get_yticklabels()[0].get_text() == "ATT"
    for study in studies:
        assert_same_fit(pickle.loads(pickle.dumps(study)).aggregate_effects(), study.aggregate_effects())


def test_event_plot_overlays_estimators(panel):
    study = fit_did(panel)
    two_way = bh.ols(
        "y ~ event(since) | unit + year", panel.with_columns(since=pl.col("year") - pl.col("first").replace(0, None))
    )
    axes = bh.plot_event_study(study, fit_did(panel, method="imputation"), two_way, ax=Figure().add_subplot())
    legend = [text.get_text() for text in axes.get_legend().get_texts()]
    assert legend[:4] == ["Callaway-Sant'Anna", "Imputation", "OLS", "Reference period"]
    assert_allclose(axes.lines[0].get_ydata(), study.aggregate_effects().tidy()["estimate"])
    assert axes.lines[0].get_xdata().round().tolist() == [-6, -5, -4, -3, -2, 0, 1, 2, 3]

    effects = study.aggregate_effects("cohort")
    segments = effects.plot(simultaneous=True, ax=Figure().add_subplot()).collections[0].get_segments()
    assert_allclose(np.array(segments)[:, :, 1], effects.tidy(simultaneous=True)["conf_low", "conf_high"])


def test_command_reads_dates_from_a_text_file(panel, tmp_path):
    path = tmp_path / "panel.csv"
    dates = {name: pl.when(pl.col(name) > 0).then(pl.date(name, 1, 1)) for name in ("year", "first")}
    panel.with_columns(**dates).write_csv(path)
    arguments = ["did", "y ~ 1", path, "--unit", "unit", "--time", "year", "--cohort", "first"]
    output = json.loads(
        run_cli(*arguments, "--aggregate", "event", "--window", -3, 1, "--simultaneous", "--format", "json")
    )
    expected = fit_did(panel).aggregate_effects(window=(-3, 1)).tidy(simultaneous=True)
    assert_allclose([row["conf_low"] for row in output["tidy"]], expected["conf_low"])
    table = run_cli(*arguments, "--method", "imputation", "--method", "sun_abraham", "--plot", tmp_path / "event.svg")
    assert "Imputation" in table
    assert (tmp_path / "event.svg").stat().st_size
    assert "later vs earlier treated" in run_cli(*arguments, "--bacon")
