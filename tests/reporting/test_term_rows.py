"""Equivalent terms share a row, and pooled event bins are marked."""

import csv
import io

import numpy as np
import polars as pl
import pytest
from matplotlib.figure import Figure

import betahat as bh

RNG = np.random.default_rng(0)
INDEX = np.arange(180)
DATA = pl.DataFrame({name: RNG.uniform(1, 2, 180) for name in ("y", "x", "z", "my x", "x-z")}).with_columns(
    b=INDEX % 2,
    firm=INDEX // 18,
    g=INDEX % 3,
    since=INDEX % 9 - 4,
    band=np.array(["(0, 1]", "(1, 2]", "a:b"])[INDEX % 3],
)
POOLED = "y ~ x + event(since, window=[-2, 2])"


def read_term_rows(*formulas, **options):
    table = bh.table([bh.ols(formula, DATA) for formula in formulas], statistic=None, stats=[], **options)
    rows = [row for row in csv.reader(io.StringIO(table.to_csv())) if len(row) == len(formulas) + 1]
    return {label: cells for label, *cells in rows if any(cells) and label not in ("", "(Intercept)", "Std. errors")}


def read_tick_labels(axis):
    return [label.get_text() for label in axis.get_ticklabels()]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("x:b", "b:x"),
        ("x:b", "I(b * x)"),
        ("I(z^2)", "z**2"),
        ("z + I(z * z)", "poly(z, 2, raw=true)"),
        ("log(x+z)", "log( z + x )"),
        ("factor(g):x", "x:C(g)"),
        ("band:x", "x:band"),
        ("`my x`:z", "z:`my x`"),
        ("x + x:(z > 1.5)", "x + I(z>1.5):x"),
        ("x | firm^b", "x | b^firm"),
        ("x | firm[z, b]", "x | firm[b, z]"),
    ],
)
def test_equivalent_terms_share_a_row(first, second):
    rows = read_term_rows(f"y ~ {first}", f"y ~ {second}")
    assert rows
    assert all(left == right for left, right in rows.values())


@pytest.mark.parametrize(
    ("first", "second"), [("I(x - z)", "I(z - x)"), ("I(x - z)", "`x-z`"), ("z^2", "z^3"), ("I(x/z)", "I(z/x)")]
)
def test_different_terms_keep_their_rows(first, second):
    assert len(read_term_rows(f"y ~ {first}", f"y ~ {second}")) == 2


def test_equivalent_terms_of_one_model_keep_their_rows():
    assert read_term_rows("y ~ x:b", "y ~ I(x * b) + x:b")["x:b"][1] == "dropped"


@pytest.mark.parametrize("spelling", ["x:b", "b:x", "I(x*b)", "b : x"])
def test_options_accept_any_spelling(spelling):
    formulas = ("y ~ z + x:b", "y ~ z + b:x")
    assert [*read_term_rows(*formulas, keep=[spelling, "z"])] == ["x:b", "z"]
    assert [*read_term_rows(*formulas, drop=spelling)] == ["z"]
    assert [*read_term_rows(*formulas, rename={spelling: "Product"})] == ["z", "Product"]
    fits = [bh.ols(formula, DATA) for formula in formulas]
    axes = bh.plot_coefficients(fits, rename={spelling: "Product"}, ax=Figure().add_subplot())
    assert read_tick_labels(axes.yaxis) == ["z", "Product"]


def test_rename_accepts_variables_outcomes_and_effects():
    rename = {"my x": "Hours", "factor(g)": "Group", "b^firm": "Cell", "y": "Outcome"}
    rows = read_term_rows("y ~ `my x`:z + C(g) | firm^b", rename=rename)
    assert [*rows] == ["Group [1]", "Group [2]", "Hours × z", "Cell fixed effects"]


@pytest.mark.parametrize("function", [bh.table, bh.plot_coefficients])
def test_unknown_rename_key_is_an_error(function):
    with pytest.raises(bh.BetahatError, match="rename names 'sinse'"):
        function(bh.ols("y ~ since", DATA), rename={"sinse": "Time"})


def test_pooled_bin_does_not_share_a_row_with_a_single_period():
    rows = read_term_rows(POOLED, "y ~ x + event(since)", keep="since[2]")
    assert {label: [*map(bool, cells)] for label, cells in rows.items()} == {
        "since[2] (pooled)": [True, False],
        "since[2]": [False, True],
    }


def test_pooled_bins_are_marked_but_keep_their_term_names():
    fit = bh.ols(POOLED, DATA)
    assert fit.terms == ["(Intercept)", "x", "since[-2]", "since[0]", "since[1]", "since[2]"]
    assert "since[-2] (periods -2 and earlier)" in " ".join(fit.notes)
    for text in (fit.summary(), fit.summary("r"), bh.table(fit).to_html()):
        assert "since[2] (pooled)" in text
        assert "since[1] (pooled)" not in text
    assert "where since is 2 or later (pooled)" in fit.explain().readings[-1]
    assert fit.margins("since")["note"].is_not_null().to_list() == [True, False, False, True]
    assert "since[2] (pooled)" in read_tick_labels(fit.plot("coefficients", ax=Figure().add_subplot()).yaxis)
    assert "2 (pooled)" in read_tick_labels(fit.plot("fit", "since", ax=Figure().add_subplot()).xaxis)
    assert "≥2" in read_tick_labels(fit.plot("event", ax=Figure().add_subplot()).xaxis)
