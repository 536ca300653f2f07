"""Arbitrary text either parses as a formula, a condition or a frame, or raises BetahatError."""

from contextlib import suppress
from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import betahat as bh
from betahat.formula.model import parse_formula

RNG = np.random.default_rng(6)
ROW_COUNT = 24
DATA = pl.DataFrame(
    {
        "y": RNG.normal(size=ROW_COUNT),
        "x": pl.Series(RNG.normal(size=ROW_COUNT)).scatter([2], None),
        "k": RNG.integers(0, 3, ROW_COUNT).astype(np.int8),
        "g": RNG.choice(["a", "b", "c"], ROW_COUNT),
        "b": RNG.random(ROW_COUNT) < 0.5,
        "d": [date(2020, 1, 1) + timedelta(index) for index in range(ROW_COUNT)],
    }
)
FUNCTIONS = """log exp sqrt abs I C factor poly scale center winsor lag lead diff event ifelse is_missing year month
days eval"""
ATOMS = [
    *DATA.columns,
    "z",
    "`x`",
    ".",
    "0",
    "1",
    "2",
    "-1",
    "0.5",
    "1e999",
    "9" * 25,
    "'a'",
    '"2020-01-05"',
    "''",
    "TRUE",
]
OPERATORS = ["+", "-", "*", "/", ":", "^", "**", "%", "==", "!=", "<", ">=", "&", "|", " in ", " not in ", " and "]
TOKENS = [*ATOMS, *OPERATORS, *FUNCTIONS.split(), *"()[],~!=`'\" \n$", "ref="]

token_sequences = st.lists(st.sampled_from(TOKENS), max_size=12).map("".join)
expressions = st.recursive(
    st.sampled_from(DATA.columns) | st.sampled_from(ATOMS),
    lambda inner: st.one_of(
        st.builds("{}{}{}".format, inner, st.sampled_from(OPERATORS), inner),
        st.builds(str.format, st.sampled_from(["({})", "-{}", "!{}", "[{}]", "[{}, 1]"]), inner),
        st.builds("{}({})".format, st.sampled_from(FUNCTIONS.split()), inner),
        st.builds(
            "{}({}, {}{})".format,
            st.sampled_from(FUNCTIONS.split()),
            inner,
            st.sampled_from(["", "", "ref=", "raw=", "k=", "x, "]),
            inner,
        ),
    ),
    max_leaves=4,
)
FORMULA_TEMPLATES = ["y ~ {}", "y ~ {} + {}", "{} ~ x", "y ~ x | {}", "y ~ x | g[{}]", "y ~ 1 | {} ~ {}"]
formulas = st.builds(str.format, st.sampled_from(FORMULA_TEMPLATES), expressions, expressions)
FUZZ_SETTINGS = settings(max_examples=200)


@FUZZ_SETTINGS
@given(st.text() | token_sequences | token_sequences.map("y ~ {}".format))
def test_any_text_is_a_formula_or_is_rejected(text):
    try:
        assert parse_formula(text, DATA.columns).outcome
    except bh.BetahatError as error:
        assert str(error)


@FUZZ_SETTINGS
@given(formulas)
def test_any_formula_is_fitted_or_is_rejected(formula):
    with suppress(bh.BetahatError):
        assert str(bh.ols(formula, DATA, time="d", period="day"))


@FUZZ_SETTINGS
@given(
    expressions | token_sequences | st.text(max_size=10),
    st.sampled_from(["where", "where", "weights", "cluster", "time"]),
)
def test_any_condition_selects_rows_or_is_rejected(text, option):
    with suppress(bh.BetahatError):
        assert 0 < bh.ols("y ~ x", DATA, **{option: text}).nobs < ROW_COUNT


CSV_FRAGMENTS = ["1", "2.5", "1,234", "007", "x", "y", "é", "NA", "1/2/2020", "true", "Total", *',,,;\t\n\n\n\r" -']


@FUZZ_SETTINGS
@given(st.lists(st.sampled_from(CSV_FRAGMENTS), max_size=30).map("".join).map(str.encode) | st.binary(max_size=40))
def test_any_file_is_read_or_raises_specific_error(tmp_path_factory, content):
    (path := tmp_path_factory.getbasetemp() / "fuzzed.csv").write_bytes(content)
    try:
        assert bh.read(path).width
    except bh.BetahatError as error:
        assert isinstance(error.__cause__, UnicodeError | None), error.__cause__


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ " + "x + " * 30_000 + "x",
        "y ~ " + "(" * 5000 + "x" + ")" * 5000,
        "y ~ " + "log(" * 5000 + "x" + ")" * 5000,
        "y ~ I(" + "-" * 5000 + "x)",
        "y ~ I(" + "x^" * 5000 + "x)",
        "y ~ (" + " + ".join(f"log(x + {index})" for index in range(26)) + ")^9",
        "y ~ " + " * ".join(f"log(x + {index})" for index in range(60)),
        "y ~ " + ":".join(f"poly(x + {index}, 20)" for index in range(9)),
        "y ~ poly(x, 1000000000)",
        "y ~ factor(id)",
        "y ~ factor(id % 99):factor(id % 101)",
    ],
    ids=lambda formula: formula[:24],
)
def test_formula_above_size_limits_is_rejected(formula):
    data = {"y": np.arange(20_000.0), "x": np.arange(20_000.0), "id": np.arange(20_000)}
    with pytest.raises(bh.BetahatError, match=r"limit|at most|1 to 30"):
        bh.ols(formula, data)


def test_line_above_length_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr("betahat.limits.LINE_BYTES", 1000)
    (path := tmp_path / "a.csv").write_text("a," * 1000)
    with pytest.raises(bh.BetahatError, match="limit"):
        bh.read(path)
