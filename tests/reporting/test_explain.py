"""The interpretation of each type of coefficient, with expected values computed from the coefficients."""

from math import exp, log

import polars as pl
import pytest

import betahat as bh
from betahat.display import format_significant


def get_interpretation(fit, term):
    return next(line for line in fit.explain().readings if line.startswith(f"{term} = "))


@pytest.mark.parametrize(
    ("formula", "term", "expected_text", "format_value"),
    [
        ("wage ~ educ", "educ", "with educ one unit higher, predicted wage is {} higher", format_significant),
        ("log(wage) ~ educ", "educ", "(exactly {}%) higher", lambda b: format_significant(100 * (exp(b) - 1), 3)),
        (
            "wage ~ log(exper)",
            "log(exper)",
            "exper 1% higher, predicted wage is {}",
            lambda b: format_significant(b * log(1.01)),
        ),
        ("log(wage) ~ log(exper)", "log(exper)", "about {}% higher: an elasticity", format_significant),
        (
            "wage ~ female",
            "female",
            "where female = 1, predicted wage is {} lower than where female = 0",
            lambda b: format_significant(-b),
        ),
        ("log(wage) ~ female", "female", "(exactly {}%) lower", lambda b: format_significant(100 * (1 - exp(b)), 3)),
        (
            "married ~ exper",
            "exper",
            "that married = 1 is {} percentage points higher",
            lambda b: format_significant(100 * b),
        ),
        ("wage ~ region", "region[west]", "is {} higher than where region is east", format_significant),
        (
            "wage ~ C(region, ref='south')",
            "region[west]",
            "is {} higher than where region is south",
            format_significant,
        ),
        ("wage ~ (educ > 12)", "educ > 12", "is {} higher than where educ > 12 is false", format_significant),
        (
            "wage ~ scale(educ)",
            "scale(educ)",
            "one standard deviation higher, predicted wage is {}",
            format_significant,
        ),
        ("wage ~ educ^2", "educ^2", "with educ^2 one unit higher, predicted wage is {}", format_significant),
        (
            "wage ~ educ * exper",
            "educ:exper",
            "exper one unit higher, the slope of wage in educ is {} higher",
            format_significant,
        ),
        (
            "wage ~ female * educ",
            "female:educ",
            "wage in educ is {} lower where female = 1",
            lambda b: format_significant(-b),
        ),
        (
            "wage ~ region:educ",
            "region[west]:educ",
            "west, with educ one unit higher, predicted wage is {}",
            format_significant,
        ),
    ],
)
def test_interpretation_contains_expected_value(wages, formula, term, expected_text, format_value):
    fit = bh.ols(formula, wages)
    assert expected_text.format(format_value(fit.coef[term])) in get_interpretation(fit, term)


@pytest.mark.parametrize(
    ("formula", "term", "expected_text"),
    [
        ("wage ~ 1", "(Intercept)", "the mean of wage"),
        ("wage ~ exper", "(Intercept)", "outside the data's range of exper"),
        ("wage ~ educ * female", "educ", "only where female = 0"),
        ("wage ~ educ * region", "educ", "only where region is east"),
        ("wage ~ educ * region", "region[west]", "only where educ = 0"),
        ("wage ~ female * married", "female:married", "difference in differences"),
        ("wage ~ 0 + region", "region[east]", "the intercept for the rows where region is east"),
        ("wage ~ south + region", "region[west]", "than where region is one of east and south"),
        ("wage ~ exper + exper^2", "exper", "the slope at exper = 0 only"),
        ("wage ~ exper + exper^2 + exper^3", "exper^2", "cannot be interpreted alone"),
        ("wage ~ exper + log(exper)", "log(exper)", "cannot be interpreted alone"),
        ("wage ~ educ * female * married", "educ:female", "cannot be interpreted alone"),
        ("wage ~ (exper + exper^2) * female", "exper:female", "cannot be interpreted alone"),
        ("wage ~ poly(exper, 2)", "poly(exper, 2)[1]", "orthogonal polynomial, which cannot be interpreted alone"),
    ],
)
def test_interpretation_accounts_for_other_terms(wages, formula, term, expected_text):
    assert expected_text in get_interpretation(bh.ols(formula, wages), term)


def test_quadratic_has_its_turning_point_and_its_slope_at_the_mean(wages):
    fit = bh.ols("wage ~ exper + I(exper^2)", wages)
    _, linear, square = fit.coef.values()
    assert f"has a maximum at exper = {format_significant(-linear / 2 / square)}, inside" in get_interpretation(
        fit, "I(exper^2)"
    )
    assert f"it is {format_significant(linear + 2 * square * wages['exper'].mean())}" in get_interpretation(
        fit, "exper"
    )


def test_derivation_matches_model_type(wages):
    def render_explanation(formula, **options):
        return str(bh.ols(formula, wages, **options).explain())

    covariances = [format_significant(wages.select(pl.cov("numdep", name)).item(), 6) for name in ("wage", "educ")]
    assert "cov(numdep, wage) / cov(numdep, educ) = ({}) / ({})".format(*covariances) in render_explanation(
        "wage ~ 1 | educ ~ numdep"
    )
    assert format_significant(float(wages["educ"].dot(wages["exper"]))) in render_explanation("wage ~ educ + exper")
    assert "X′WX" in render_explanation("wage ~ educ + exper", weights="w")
    assert "Σy²" in render_explanation("wage ~ 0 + educ")
    assert "Σ(y − ȳ)²" in render_explanation("wage ~ educ")
    assert "fixed effects are first partialled out" in render_explanation("wage ~ educ | band")
    assert "they are robust (HC1)" in render_explanation("wage ~ educ", vcov="HC1")
    assert "This failed for I(2 * educ)" in render_explanation("wage ~ educ + I(2 * educ)")


def test_exogeneity_is_marked_as_untestable(wages):
    (line,) = (line for line in bh.ols("wage ~ educ", wages).explain().assumptions if "E[u|x]" in line)
    assert "[data cannot test it]" in line
    assert "by construction, so that is no evidence" in line


def test_names_are_escaped(wages):
    data = wages.rename({"educ": "<b>\x1b[31m", "exper": "β̂"})
    explanation = bh.ols("wage ~ `<b>\x1b[31m` + `β̂`", data).explain()
    assert "\x1b" not in str(explanation)
    assert "<b>" not in explanation._repr_html_()


def test_loaded_fit_is_explained_and_tested_without_its_rows(wages, tmp_path):
    fit = bh.ols("wage ~ educ + exper", wages, vcov="HC1")
    fit.save(tmp_path / "fit.json")
    loaded = bh.load(tmp_path / "fit.json")
    assert get_interpretation(loaded, "educ") == get_interpretation(fit, "educ")
    assert str(loaded.test("educ = exper")) == str(fit.test("educ = exper"))
    with pytest.raises(bh.BetahatError, match="needs the rows"):
        loaded.diagnostics()


@pytest.mark.parametrize("step", ["explain", "diagnostics", "influence"])
def test_data_that_changed_after_the_fit_are_rejected(wages, step):
    data = {name: wages[name].to_numpy().astype(float) for name in ("wage", "educ")}
    fit = bh.ols("wage ~ educ", data)
    data["educ"][0] += 1
    with pytest.raises(bh.BetahatError, match="have changed"):
        getattr(fit, step)()


def test_interpretation_of_computed_dummies_centred_squares_and_dropped_terms(wages):
    def join_interpretations(formula):
        return " ".join(bh.ols(formula, wages).explain().readings)

    assert "where 1 - female = 1," in join_interpretations("wage ~ I(1 - female)")
    assert "At the mean, 0," in join_interpretations("wage ~ scale(exper) + scale(exper)^2")
    assert "collinear with I(educ + exper) also include" in join_interpretations(
        "wage ~ educ + exper + I(educ + exper)"
    )
    assert "also include" not in join_interpretations("wage ~ educ + south | region")
