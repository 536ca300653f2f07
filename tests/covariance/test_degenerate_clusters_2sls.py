"""Null standard errors in 2SLS and its instrument tests; an outlier alone does not cause them."""

import numpy as np
import polars as pl
import pytest
from streaming import write_partition_files

import betahat as bh

STATE_COUNT = 12


def simulate_panel(year_count=8):
    """`policy` is nonzero in the last state only, and `shared` in the first and the last."""
    rng = np.random.default_rng(0)
    state, year = np.indices((STATE_COUNT, year_count)).reshape(2, -1)
    y, x, z, noise = rng.normal(size=(4, len(state)))
    policy = 1.0 * (state == STATE_COUNT - 1) * (year >= year_count // 2)
    shared = policy + (state == 0) * (year >= year_count // 2)
    columns = {"y": y, "x": x, "z": z, "state": state, "year": year, "policy": policy, "shared": shared}
    return pl.DataFrame({**columns, "proxy": shared + 0.1 * noise})


def get_null_terms(fit):
    return [term for term in fit.terms if fit.std_error[term] is None]


@pytest.mark.parametrize("year_count", [8, 400])
@pytest.mark.parametrize("effects", ["", "state |", "state + year |"])
@pytest.mark.parametrize("vcov", [None, "CR2", "CR3", bh.WildBootstrap(99)])
def test_endogenous_regressor_in_one_cluster_is_null(vcov, effects, year_count):
    data = simulate_panel(year_count)
    fit = bh.ols(f"y ~ x | {effects} policy ~ proxy", data, vcov=vcov, cluster="state")
    assert get_null_terms(fit) == ["policy"]
    assert sum(note.startswith("No standard error for policy") for note in fit.notes) == 1
    assert not get_null_terms(bh.ols(f"y ~ x | {effects} shared ~ proxy", data, vcov=vcov, cluster="state"))


@pytest.mark.parametrize("effects", ["", "state + year |"])
def test_endogenous_regressor_in_one_cluster_is_null_at_any_scale(effects):
    data = simulate_panel().with_columns(x=1e12 + 1e6 * pl.col("x"), policy=1e-9 * pl.col("policy"))
    fit = bh.ols(f"y ~ x + z + z^2 | {effects} policy ~ proxy", data, cluster="state")
    assert get_null_terms(fit) == ["policy"]


@pytest.mark.parametrize("effects", ["", "state + year |"])
def test_instrument_in_one_cluster_has_no_test(effects):
    fit = bh.ols(f"y ~ x | {effects} proxy ~ policy", simulate_panel(), cluster="state")
    strength = fit.diagnostics().filter(pl.col("test").is_in(["First-stage F", "Kleibergen-Paap F", "Effective F"]))
    assert strength["statistic"].to_list() == [None] * 3
    assert "No standard error for" in str(fit)
    with pytest.raises(bh.BetahatError, match="an instrument depends on one cluster"):
        fit.anderson_rubin()


@pytest.mark.parametrize("effects", ["", "state + year |"])
def test_streamed_endogenous_regressor_in_one_cluster_is_null(effects, tmp_path):
    files = write_partition_files(simulate_panel(), tmp_path)
    for term, expected in [("policy", ["policy"]), ("shared", [])]:
        fit = bh.ols(f"y ~ x | {effects} {term} ~ proxy", files, cluster="state", stream=True)
        assert get_null_terms(fit) == expected


@pytest.mark.parametrize("term", ["policy", "shared"])
def test_endogeneity_test_is_null_with_the_standard_error(term):
    diagnostics = bh.ols(f"y ~ x | {term} ~ proxy", simulate_panel(), cluster="state").diagnostics()
    assert (diagnostics.filter(test="Wu-Hausman")["p_value"].item() is None) == (term == "policy")


@pytest.mark.parametrize("options", [{"vcov": "HC1"}, {"vcov": "HC3"}, {"cluster": "state"}])
@pytest.mark.parametrize("outlier", [1e6, 1e7, 1e9])
def test_extreme_outlier_does_not_null_other_standard_errors(outlier, options):
    data = simulate_panel()
    data[5, "z"] = outlier
    assert set(get_null_terms(bh.ols("y ~ x + z", data, **options))) <= {"z"}
