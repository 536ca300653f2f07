"""Syntax from R, fixest, Stata, patsy and linearmodels; unquoted dates; controls that are endogenous."""

import numpy as np
import polars as pl
import pytest

import betahat as bh
from betahat.formula.model import parse_formula

RNG = np.random.default_rng(12)
INDEX = np.arange(120)
DATA = pl.DataFrame(RNG.uniform(1, 9, (120, 6)), [*"yxzpab"], orient="row").with_columns(
    g=pl.Series([*"abc"] * 40),
    d=RNG.integers(0, 2, 120),
    firm=INDEX // 10,
    t=INDEX % 10,
    date=20080128 + INDEX // 12 * 10_000 + INDEX % 12 * 100,
)


def fit_panel(formula, **options):
    return bh.ols(formula, DATA, unit="firm", time="t", **options)


def get_first_error_line(formula, **options):
    with pytest.raises(bh.BetahatError) as caught:
        fit_panel(formula, **options)
    return str(caught.value).splitlines()[0]


@pytest.mark.parametrize(
    ("foreign_syntax", "native_syntax"),
    [
        ("relevel(factor(g), ref='b')", "factor(g, ref='b')"),
        ("relevel(as.factor(g), 'b')", "factor(g, ref='b')"),
        ("C(g, Treatment(reference='b'))", "factor(g, ref='b')"),
        ("C(t, Treatment(3))", "factor(t, ref=3)"),
        ("as.factor(t)", "factor(t)"),
        ("lag(x, 1:3)", "lag(x, 1) + lag(x, 2) + lag(x, 3)"),
        ("l(x, -1:1)", "lag(x, -1) + x + lag(x, 1)"),
        ("lag(x, c(1, 3)):d", "lag(x, 1):d + lag(x, 3):d"),
        ("l(x) + f(x, 2) + d(z)", "lag(x) + lead(x, 2) + diff(z)"),
        ("np.log(x) + np.where(z > 5, a, b)", "log(x) + ifelse(z > 5, a, b)"),
        ("Q('x') + x**2", "x + x^2"),
        ("(g %in% c('a', 'b'))", "(g in ['a', 'b'])"),
    ],
)
def test_equivalent_syntax_gives_the_same_fit(foreign_syntax, native_syntax):
    assert fit_panel(f"y ~ {foreign_syntax}").coef == fit_panel(f"y ~ {native_syntax}").coef


@pytest.mark.parametrize(
    ("terms", "suggestion"),
    [
        ("relevel(factor(t), ref=2)", "factor(g, ref="),
        ("C(g, Sum)", "factor(g)"),
        ("C(g, Treatment)", "factor(g)"),
        ("L.x", "lag(x)"),
        ("L2.x", "lag(x, 2)"),
        ("L(1/3).x", "lag(x, 1:3)"),
        ("D.x", "diff(x)"),
        ("i.g", "factor(g)"),
        ("c.x#c.x", "x^2"),
        ("g/x", "g + g:x"),
        ("g + x %in% g", "a + a:b"),
        ("1 + x + [p ~ z]", "y ~ x | p ~ z"),
        ("1 + x + [np.log(p) ~ z]", "y ~ x | p ~ z"),
        ("x | firm | (p ~ z)", "y ~ x | firm | p ~ z"),
        ("x + (p = z)", "y ~ x | p ~ z"),
        ("x + EntityEffects", "y ~ x | firm"),
        ("x + (1 | firm)", "y ~ x | g"),
        ("x | firm[[t]]", "factor(firm):t"),
        ("i(g, x)", "factor(g):x"),
        ("log(x, 10)", "log10(x)"),
        ("x + offset(z)", "I(y - z)"),
        ("csw(x, z)", "ols_many"),
        ("x.shift(1)", "lag(x, 1)"),
        ("I(lag(x, 1:2))", "lag(column, k)"),
    ],
)
def test_formula_error_suggests_native_syntax(terms, suggestion):
    assert suggestion in get_first_error_line(f"y ~ {terms}")


def test_foreign_syntax_in_column_names_and_strings_is_accepted():
    data = DATA.rename({"x": "L.x", "z": "a#b [[c]] 2010-01-01"})
    fit = bh.ols("y ~ L.x + `a#b [[c]] 2010-01-01`", data, where="g != '{1/31/2010}'")
    assert [*fit.coef.values()] == pytest.approx([*bh.ols("y ~ x + z", DATA).coef.values()])


@pytest.mark.parametrize(
    ("options", "suggestion"),
    [
        ({"vcov": "HAC"}, 'vcov="NeweyWest"'),
        ({"vcov": "hac-groupsum"}, 'vcov="DriscollKraay"'),
        ({"vcov": "twoway"}, 'cluster=["firm", "year"]'),
        ({"vcov": {"CRV1": "firm"}}, 'cluster="firm"'),
        ({"vcov": "~firm"}, 'cluster="firm"'),
        ({"vcov": "firm"}, 'cluster="firm"'),
        ({"cluster": "~firm"}, 'cluster="firm"'),
    ],
)
def test_covariance_error_suggests_native_syntax(options, suggestion):
    assert suggestion in get_first_error_line("y ~ x", **options)


@pytest.mark.parametrize(
    ("foreign_syntax", "native_syntax"), [("hetero", "HC1"), ("nonrobust", "classical"), ("NW", "NeweyWest")]
)
def test_covariance_aliases_give_same_standard_errors(foreign_syntax, native_syntax):
    assert fit_panel("y ~ x", vcov=foreign_syntax).std_error == fit_panel("y ~ x", vcov=native_syntax).std_error


@pytest.mark.parametrize(
    "literal",
    [
        "2010-01-01",
        "2010-1-1",
        "2010 - 01 - 01",
        "2010-01",
        "2010-12",
        "2010/01/01",
        "1/31/2010",
        "31-01-2010",
        "1/31/10",
    ],
)
def test_unquoted_date_is_rejected(literal):
    for condition in (f"date >= {literal}", f"{literal}<=date", f"date in [{literal}]"):
        assert "unquoted date" in get_first_error_line("y ~ x", where=condition)
        assert "unquoted date" in get_first_error_line(f"y ~ ({condition})")


@pytest.mark.parametrize(
    ("expression", "value"),
    [("2010 - 10", 2000), ("2010 - 5", 2005), ("2000 / 10", 200), ("2010-1990", 20), ("1/2/4", 0.125)],
)
def test_arithmetic_on_literals_is_not_a_date(expression, value):
    data = DATA.with_columns(k=pl.Series([float(value), 0] * 60))
    assert bh.ols("y ~ x", data, where=f"k == {expression}").nobs == 60


@pytest.mark.parametrize(
    ("formula", "corrected"),
    [
        ("y ~ d + p:d | p ~ z", "y ~ d | p + p:d ~ z + z:d"),
        ("y ~ p^2 | firm | p ~ z + a", "y ~ 1 | firm | p + p^2 ~ z + a + z^2 + a^2"),
        ("y ~ 0 + I(p * d) | p ~ z", "y ~ 0 | p + I(p * d) ~ z + I(z * d)"),
        ("y ~ diff(p) | p ~ z", "y ~ 1 | p + diff(p) ~ z + diff(z)"),
        ("y ~ (p > 5) | log(p) ~ z", "y ~ 1 | log(p) + (p > 5) ~ z + (z > 5)"),
        ("y ~ lag(p, 0) | p ~ z", "y ~ 1 | p + lag(p, 0) ~ z + lag(z, 0)"),
        ("y ~ x | g[p] | p ~ z", "y ~ x | g | p + factor(g):p ~ z + z:factor(g)"),
        ("y ~ x | p ~ z + p:d", "y ~ x | p ~ z"),
    ],
)
def test_function_of_an_endogenous_regressor_is_rejected(formula, corrected):
    assert get_first_error_line(formula).endswith(f": {corrected}")
    assert fit_panel(corrected).nobs > 100


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ lag(p) + lag(diff(p)) | p ~ z + lag(p, 3)",
        "y ~ d | p + p:d ~ z + z:d",
        "y ~ log(b) | log(a/b) ~ z",
        "y ~ lag(p) | diff(p) ~ z",
        "y ~ x | lag(y) ~ lag(diff(y))",
        "y ~ x | g | p:g ~ z:g",
    ],
)
def test_exogenous_controls_and_instruments_are_accepted(formula):
    assert fit_panel(formula).nobs > 80


def test_saved_fit_loads_even_if_its_formula_is_now_rejected(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("betahat.design.spec.parse_valid_formula", parse_formula)
        patch.setattr("betahat.formula.model.check_syntax", lambda text: None)
        fit = bh.ols("y ~ d + p:d + (t > 1/31/2010) | p ~ z", DATA, where="date >= 2010-01-01")
    fit.save(tmp_path / "fit.json")
    loaded = bh.load(tmp_path / "fit.json")
    assert loaded.tidy().equals(fit.tidy())
    assert loaded.predict(DATA).equals(fit.predict(DATA))
