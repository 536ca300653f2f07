"""Formula semantics and formula error messages."""

import keyword
from datetime import date

import numpy as np
import polars as pl
import pytest
from support import assert_allclose, assert_same_fit

import betahat as bh

RNG = np.random.default_rng(3)
DATA = pl.DataFrame(RNG.uniform(1, 9, (60, 4)), [*"yabc"], orient="row")
MIXED_TYPE_DATA = DATA.with_columns(
    f=pl.Series(RNG.choice([*"pqr"], 60)), t=pl.date_range(date(2020, 1, 1), date(2020, 2, 29))
)


@pytest.mark.parametrize(
    ("right_hand_side", "terms"),
    [
        ("a * b", "(Intercept) a b a:b"),
        ("(a + b + c)^2 - a:c - 1", "a b c a:b b:c"),
        ("a:b + c + 0", "c a:b"),
        (". - b", "(Intercept) a c"),
        (".^2 - .", "(Intercept) a:b a:c b:c"),
        ("a + a + a^2", "(Intercept) a a^2"),
        ("1", "(Intercept)"),
    ],
)
def test_operators_expand_to_expected_terms(right_hand_side, terms):
    assert bh.ols(f"y ~ {right_hand_side}", DATA).terms == terms.split()


@pytest.mark.parametrize(
    ("term", "values"),
    [
        *[(square, pl.col("a") ** 2) for square in ("a^2", "a**2", "I(a^2)", "I(a * a)")],
        ("I((a - 4)^2)", (pl.col("a") - 4) ** 2),
        ("I(-a^2 / b)", -(pl.col("a") ** 2) / pl.col("b")),
        ("a^0.5", pl.col("a").sqrt()),
        *[(f"{name}(a)", getattr(pl.col("a"), name)()) for name in ("log", "log1p", "log10", "exp", "sqrt")],
        ("abs(a - b)", (pl.col("a") - pl.col("b")).abs()),
        ("scale(a)", (pl.col("a") - pl.col("a").mean()) / pl.col("a").std()),
        ("center(log(a))", pl.col("a").log() - pl.col("a").log().mean()),
        ("(a > 5)", pl.col("a") > 5),
        ("(2 < a <= b)", pl.col("a").is_between(2, pl.col("b"))),
        ("(f == 'q' | !(a > 3))", (pl.col("f") == "q") | (pl.col("a") <= 3)),
        ("(f in ['p', 'r'])", pl.col("f") != "q"),
        ("(t >= '2020-01-20')", pl.col("t") >= date(2020, 1, 20)),
        ("(t >= '20200120')", pl.col("t") >= date(2020, 1, 20)),
        ("month(t)", pl.col("t").dt.month()),
        ("ifelse(a > b, a, b)", pl.max_horizontal("a", "b")),
        ("winsor(a, 0.1)", pl.col("a").clip(*np.quantile(DATA["a"], [0.1, 0.9]))),
    ],
)
def test_expression_terms_match_polars(term, values):
    slope, intercept = np.polyfit(MIXED_TYPE_DATA.select(values.cast(float)).to_series(), MIXED_TYPE_DATA["y"], 1)
    assert_allclose([*bh.ols(f"y ~ {term}", MIXED_TYPE_DATA).coef.values()], [intercept, slope])


@pytest.mark.parametrize("name", ["log.wage", "año", "salário_médio", "收入", *keyword.kwlist[3::4], "C", "I", "log"])
def test_unquoted_column_names_are_accepted(name):
    assert (
        bh.ols(f"y ~ {name} + log(b)", DATA.rename({"a": name})).coef[name] == bh.ols("y ~ a + log(b)", DATA).coef["a"]
    )


@pytest.mark.parametrize("name", ["R&D %", "2020", "a + b", "^x$", "*", "=1+1", "True"])
def test_backtick_quoted_column_names_are_accepted(name):
    data = DATA.rename({"a": name})
    assert bh.ols(f"y ~ `{name}` + b + c", data).coef == bh.ols("y ~ .", data).coef
    assert bh.ols("y ~ b", data, weights=name).coef == bh.ols("y ~ b", DATA, weights="a").coef


def test_ref_argument_sets_reference_level():
    means = dict(MIXED_TYPE_DATA.group_by("f").agg(pl.mean("y")).rows())
    for call in ("factor(f, ref='q')", 'C(f, ref="q")'):
        fit = bh.ols(f"y ~ {call}", MIXED_TYPE_DATA)
        assert_allclose([fit.coef["f[p]"], fit.coef["f[r]"]], [means["p"] - means["q"], means["r"] - means["q"]])


def test_declared_order_sets_the_reference():
    assert bh.ols("y ~ f", MIXED_TYPE_DATA.cast({"f": pl.Enum([*"rqp"])})).terms[1:] == ["f[q]", "f[p]"]


def test_reference_level_applies_in_nested_call():
    assert [term[-2] for term in bh.ols("y ~ I(factor(f, ref='q'))", MIXED_TYPE_DATA).terms[1:]] == ["p", "r"]


def test_without_an_intercept_only_the_first_factor_keeps_every_level():
    terms = ["f[p]:a", "f[q]:a", "f[r]:a", "month(t)[2]:a"]  # as in R's model.matrix
    assert bh.ols("y ~ 0 + f:a + factor(month(t)):a", MIXED_TYPE_DATA).terms == terms


def test_predictions_compare_levels_in_training_order(tmp_path):
    declared = MIXED_TYPE_DATA.cast({"f": pl.Enum([*"rqp"])})
    new = pl.DataFrame({"f": ["p"]})
    formula = "y ~ (f > 'q')"
    mean = MIXED_TYPE_DATA.filter(f="p")["y"].mean()
    bh.ols(formula, declared).save(tmp_path / "fit.json")
    shared = bh.ols_many([formula, "y ~ a"], declared)[0]
    for fit in (bh.ols(formula, declared), bh.load(tmp_path / "fit.json"), shared):
        assert_allclose(fit.predict(new).item(), mean)
    assert_allclose(bh.ols("y ~ (f < 'q')", MIXED_TYPE_DATA).predict(new.cast(declared["f"].dtype)).item(), mean)
    with pytest.raises(bh.BetahatError, match="'Q' is not in the declared order"):
        bh.ols("y ~ a", declared, where="f < 'Q'")


def test_categories_that_are_numbers_compare_with_numbers():
    data = DATA.with_columns(k=pl.col("a").cast(int) * 3)
    assert_same_fit(
        bh.ols("y ~ b", data.cast({"k": str}).cast({"k": pl.Categorical}), where="k > 9"),
        bh.ols("y ~ b", data.filter(pl.col("k") > 9)),
    )


def test_date_outside_nanosecond_range_is_comparable():
    assert bh.ols("y ~ a", MIXED_TYPE_DATA.cast({"t": pl.Datetime("ns")}), where="t < '9999-12-31'").nobs == len(
        MIXED_TYPE_DATA
    )


def test_remainder_of_long_ids_is_exact():
    data = DATA.with_columns(id=pl.int_range(60) + 2**60)
    assert_same_fit(bh.ols("y ~ a", data, where="id % 2 == 1"), bh.ols("y ~ a", DATA[1::2]))


def test_duplicate_term_names_are_disambiguated():
    fit = bh.ols("y ~ a^2 + `a^2`", DATA.rename({"b": "a^2"}))
    assert [fit.coef["a^2"], fit.coef["a^2'"]] == [*bh.ols("y ~ a^2 + b", DATA).coef.values()][1:]


def test_where_equals_filtering():
    filtered = MIXED_TYPE_DATA.filter((pl.col("a") > 2) & (pl.col("f") != "p"))
    assert_same_fit(
        bh.ols("log(y) ~ scale(b) + f", MIXED_TYPE_DATA, where="a > 2 and f != 'p'"),
        bh.ols("log(y) ~ scale(b) + f", filtered),
    )


@pytest.mark.parametrize(
    ("formula", "message", "underlined_text"),
    [
        ("y ~ a + bb", "Did you mean 'b'", "bb"),
        ("y ~ (a - 40)^2", "Write I((a - 40)^2)", "(a - 40)^2"),
        ("y ~ (a - b)^2", "Write I((a - b)^2)", "(a - b)^2"),
        ("y ~ a / b", "Write I(a/b)", "a / b"),
        ("y ~ a - b", "not among the terms", "b"),
        ("y ~ a, b", "with +", ","),
        ("y ~ a b", "operator", "b"),
        ("y ~ ln(a)", "Did you mean 'log'", "ln"),
        ("y ~ __import__('os')", "no function", "__import__"),
        ("y ~ log(f)", "is text", "f"),
        ("y ~ t", "is a date", "t"),
        ("y ~ a + b > 5", "in parentheses", "a + b > 5"),
        ("y ~ !(a > 5) + (b > 5)", "in parentheses", "!(a > 5) + (b > 5)"),
        ("y ~ (a %in% b)", "takes a list", "b"),
        ("y ~ (floor(a) %in% 1:3)", "Write 1 <= x <= 3", "1:3"),
        ("y ~ (floor(a) == 2 | 1)", "not a condition", "floor(a) == 2 | 1"),
        ("y ~ (a != NA)", "is_missing", "NA"),
        ("y ~ (t <= '2020')", "complete date", "'2020'"),
        ("y ~ (t <= '2020-01-09T12:00Z')", "no time zone", "'2020-01-09T12:00Z'"),
        ("y ~ I(b * factor(a))", "several columns", "factor(a)"),
        ("factor(a) ~ b", "several columns", "factor(a)"),
        ("poly(a, 2) ~ b", "several columns", "poly(a, 2)"),
        ("y ~ log(poly(a, 2, raw=true))", "several columns", "poly(a, 2, raw=true)"),
        ("y ~ factor(poly(a, 2))", "several columns", "poly(a, 2)"),
        ("y ~ poly(a, 2, raw='no')", "without quotes", "poly(a, 2, raw='no')"),
        ("y ~ a + y", "is the outcome", "y"),
        ("y ~ 1 | a ~ b | f", "in this order", "|"),
        ("y ~ factor(f, ref='z')", "not among the rows used", "factor(f, ref='z')"),
    ],
)
def test_errors_underline_the_invalid_token(formula, message, underlined_text):
    with pytest.raises(bh.BetahatError) as caught:
        bh.ols(formula, MIXED_TYPE_DATA)
    *text, line, carets = str(caught.value).splitlines()
    assert message in " ".join(text)
    assert line[carets.index("^") : len(carets)] == underlined_text
