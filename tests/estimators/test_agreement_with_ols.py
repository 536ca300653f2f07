"""`simulate`, `ols_by` and `ols` give the same estimates, standard errors and notes for the same rows."""

import re
from collections import Counter

import numpy as np
import polars as pl
import pytest

import betahat as bh
from betahat.diagnostics import simulation as simulation_module
from betahat.inference.batched_notes import MAX_NOTE_PATTERNS

COVARIANCE_KINDS = ["classical", "HC0", "HC1", "HC2", "HC3"]
ROW_COUNT = 12


def remove_row_numbers(note):
    """A batch does not record which rows have a leverage of 1."""
    return re.sub(r" \(rows? [^)]*, counting from 1\)", "", note)


def list_regression_notes(fit):
    """Return the notes of `fit` except that on dropped rows, which a batch reports once for all groups."""
    return [remove_row_numbers(note) for note in fit.notes if not re.match(r"Dropped \d+ of", note)]


def assert_same_values(actual, expected):
    np.testing.assert_allclose(np.array(actual, float), np.array(expected, float), rtol=1e-7, atol=1e-9)


def assert_groups_match_ols(formula, data, **options):
    """Return the fit of `ols` for each value of the column `group`."""
    grouped = bh.ols_by(formula, data, by="group", **options)
    glance = grouped.glance()
    fits = []
    for index, group in enumerate(glance["group"]):
        fit = bh.ols(formula, data.filter(group=group), **options)
        assert_same_values(grouped.coef.drop("group").row(index), fit.tidy()["estimate"])
        assert_same_values(grouped.std_error.drop("group").row(index), fit.tidy()["std_error"])
        assert_same_values(glance.drop("group", "note").row(index), fit.glance().row(0))
        assert (glance["note"][index] or "") == " ".join(list_regression_notes(fit))
        fits.append(fit)
    return fits


@pytest.fixture(scope="module")
def degenerate_groups():
    x, z, w, noise = np.random.default_rng(7).normal(size=(4, ROW_COUNT))
    row_index = np.arange(ROW_COUNT)
    regular = pl.DataFrame({"y": 1 + x - z + noise, "x": x, "z": z, "w": w, "cluster": row_index % 6})
    groups = {
        "regular": regular,
        "perfect": regular.with_columns(y=2 * x - z),
        "constant outcome": regular.with_columns(y=3.0),
        "collinear": regular.with_columns(w=x - 2 * z),
        "collinear with an offset": regular.with_columns(x=x + 1e6, z=2 * (x + 1e6) + 5),
        "constant": regular.with_columns(z=4.0),
        "zero": regular.with_columns(x=0.0, w=0.0),
        "two causes": regular.with_columns(z=0.0, w=3 * x),
        "no residual df": regular.head(4),
        "too few rows": regular.head(2),
        "leverage 1": regular.with_columns(w=(row_index == 3) * 1.0),
        "dropped rows": regular.with_columns(x=np.where(row_index < 2, np.nan, x)),
    }
    return pl.concat(rows.with_columns(group=pl.lit(name)) for name, rows in groups.items())


@pytest.mark.parametrize("vcov", COVARIANCE_KINDS)
@pytest.mark.parametrize("formula", ["y ~ x + z + w", "y ~ 0 + x + z + w"])
def test_degenerate_groups_match_ols(degenerate_groups, formula, vcov):
    assert_groups_match_ols(formula, degenerate_groups, vcov=vcov)


def test_clustered_groups_match_ols(degenerate_groups):
    data = degenerate_groups.filter(~pl.col("group").is_in(["no residual df", "too few rows"]))
    assert_groups_match_ols("y ~ x + z + w", data, cluster="cluster")


def test_dropped_rows_have_the_note_of_ols(degenerate_groups):
    expected = bh.ols("y ~ x + z + w", degenerate_groups).notes[0]
    assert expected.startswith("Dropped 2 of")
    assert bh.ols_by("y ~ x + z + w", degenerate_groups, by="group").notes[0] == expected


def test_the_number_of_distinct_notes_is_bounded():
    rng = np.random.default_rng(0)
    names = [f"x{index}" for index in range(8)]
    data = pl.DataFrame(rng.integers(0, 2, (3000, 8)), names, orient="row")
    data = data.with_columns(y=rng.normal(size=3000), group=np.arange(3000) // 5)
    grouped = bh.ols_by(f"y ~ {' + '.join(names)}", data, by="group")
    assert len(grouped.notes) <= MAX_NOTE_PATTERNS + len(names) + 2
    assert grouped.glance()["note"].str.starts_with("Dropped").all()


@pytest.mark.parametrize("vcov", COVARIANCE_KINDS)
@pytest.mark.parametrize(
    ("model", "expected_note"),
    [
        ("y = 1 + 2x - z + u", None),
        ("y = 1 + 2x + 0u", "the fit is perfect"),
        ("y = 1 + x + 2(z > 0.8) + u", "zero in every row"),
        ("y = 1 + x + 2(z > -0.8) + u", "constant in the rows used"),
        ("y = 1 + 2x + 3abs(x + 1) + u", "collinear with (Intercept) and x"),
    ],
)
def test_simulated_samples_match_ols_by_and_ols(model, expected_note, vcov, monkeypatch):
    chunks = []
    draw_variables = simulation_module._draw_variables

    def record_variables(*arguments):
        chunks.append(draw_variables(*arguments))
        return chunks[-1]

    monkeypatch.setenv("BETAHAT_THREADS", "1")
    monkeypatch.setattr(simulation_module, "_draw_variables", record_variables)
    simulation = bh.simulate(model, n=7, repetitions=30, vcov=vcov, seed=3)
    data = pl.concat(map(pl.DataFrame, chunks))
    x = pl.col("x")
    z = pl.col("z")
    u = pl.col("u")
    outcomes = {
        None: 1 + 2 * x - z + u,
        "the fit is perfect": 1 + 2 * x,
        "zero in every row": 1 + x + 2 * (z > 0.8) + u,
        "constant in the rows used": 1 + x + 2 * (z > -0.8) + u,
        "collinear with (Intercept) and x": 1 + 2 * x + 3 * (x + 1).abs() + u,
    }
    data = data.with_columns(y=outcomes[expected_note], group=pl.int_range(pl.len()) // 7)

    fits = assert_groups_match_ols(simulation.formula, data, vcov=vcov)
    assert_same_values(simulation.estimates.rows(), [fit.tidy()["estimate"] for fit in fits])
    assert_same_values(simulation.std_errors.rows(), [fit.tidy()["std_error"] for fit in fits])
    counts = Counter(note[0].lower() + note[1:] for fit in fits for note in list_regression_notes(fit))
    assert set(simulation.notes) == {f"In {count} of 30 samples: {note}" for note, count in counts.items()}
    notes_text = " ".join(simulation.notes)
    assert expected_note in notes_text if expected_note else not notes_text
    if "z >" in model and vcov != "classical":
        assert "leverage is 1" in notes_text
