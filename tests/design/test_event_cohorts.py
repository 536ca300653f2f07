"""The note on an `event()` term with staggered cohorts."""

import polars as pl
import pytest
from did_helpers import load_did_panel

import betahat as bh


def has_did_note(fit):
    return any("betahat.did" in note for note in fit.notes)


@pytest.fixture
def panel():
    data = load_did_panel("simulated").with_columns(pl.col("first").replace(0, None))
    return data.with_columns(since=pl.col("year") - pl.col("first"))


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ event(year - first) | unit + year", {}),
        ("y ~ event(since, window=[-2, 2]) | unit + year", {}),
        ("y ~ event(since) + factor(year) | unit", {}),
        ("y ~ event(since) | unit", {"unit": "unit", "time": "year"}),
    ],
)
def test_only_staggered_events_get_the_note(panel, formula, options):
    assert has_did_note(bh.ols(formula, panel, **options))
    assert not has_did_note(bh.ols(formula, panel, where="is_missing(first) | first == 2004", **options))


def test_note_survives_streaming_and_saving(panel, tmp_path):
    fit = bh.ols("y ~ event(since) | unit + year", panel.lazy(), stream=True)
    fit.save(tmp_path / "fit.json")
    assert has_did_note(fit)
    assert has_did_note(bh.load(tmp_path / "fit.json"))
