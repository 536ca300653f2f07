"""Edge cases: large ids, collinearity, missing values, degenerate fits and mutated input."""

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from support import assert_allclose, assert_same_fit, load_wooldridge

import betahat as bh


def load_wages(**columns):
    return load_wooldridge("wage1").with_columns(**columns)


def has_note(fit, text):
    return any(text in note for note in fit.notes)


def test_ids_stay_exact_beyond_float64():
    data = load_wages(small=pl.col("tenure"), large=pl.col("tenure").cast(pl.Int64) + 2**60)
    data = data.with_columns(pl.when(pl.col("educ") > 5).then(pl.col("small", "large")))
    assert_same_fit(bh.ols("wage ~ educ", data, cluster="large"), bh.ols("wage ~ educ", data, cluster="small"))
    assert bh.ols("wage ~ educ", data, where=f"large == {2**60 + 1}").nobs == (data["small"] == 1).sum()


def test_multiple_is_dropped_and_its_cause_named(kernels):
    fit = bh.ols("wage ~ educ + twice + exper", load_wages(twice=2 * pl.col("educ")))
    assert fit.coef["twice"] is None
    assert has_note(fit, "Dropped twice: collinear with educ.")
    assert_allclose(
        fit.tidy().drop_nulls().drop("term"), bh.ols("wage ~ educ + exper", load_wages()).tidy().drop("term")
    )


@pytest.mark.parametrize(
    "round_values", [lambda x: x.astype(np.float32), lambda x: np.array([float(f"{v:.9g}") for v in x])]
)
def test_rounded_sum_of_regressors_is_dropped(round_values, kernels):
    y, a, b = np.random.default_rng(1).normal(5, 2, (3, 300))
    fit = bh.ols(
        "y ~ a + b + total", {"y": y, "a": round_values(a), "b": round_values(b), "total": round_values(a + b)}
    )
    assert has_note(fit, "Dropped total: collinear with a and b.")


def test_rounded_sum_is_dropped_from_interactions():
    y, a, b = np.random.default_rng(1).normal(5, 2, (3, 300))
    data = {name: np.round(x, 7) for name, x in {"y": y, "a": a, "b": b, "total": a + b}.items()}
    fit = bh.ols("y ~ (a + b + total) * factor(g)", data | {"g": np.arange(300) % 2})
    assert [term for term, value in fit.coef.items() if value is None] == ["total", "total:g[1]"]


def test_square_of_a_dummy_and_a_constant_are_dropped():
    fit = bh.ols("wage ~ female + female^2 + flat + none", load_wages(flat=0.1, none=0))
    assert [term for term, value in fit.coef.items() if value is None] == ["female^2", "flat", "none"]
    assert has_note(fit, "Dropped flat: constant")


def test_levels_come_from_the_rows_used():
    fit = bh.ols("wage ~ factor(numdep)", load_wages(), where="numdep in [1, 2]")
    means = [load_wages().filter(numdep=count)["wage"].mean() for count in (1, 2)]
    assert fit.terms == ["(Intercept)", "numdep[2]"]
    assert_allclose([*fit.coef.values()], [means[0], means[1] - means[0]])


def test_dropped_rows_are_counted_by_cause(kernels):
    data = {
        "y": [None, 1, 2, 3, 4, 5, 6, 7, 8, 3, 1],
        "x": [1, np.nan, 0, -1, np.inf, 2, 3, 4, 5, 6, 9],
        "g": [1, 1, 1, 1, 1, None, 1, 1, 2, 2, 1],
        "w": [1, 1, 1, 1, 1, 1, 0, 1, 1, 1, 2],
    }
    fit = bh.ols("y ~ log(x)", data, cluster="g", weights="w")
    for cause in ("7 of 11 rows", "missing y (1)", "missing x (1)", "log(x) is not finite (3)", "missing g", "zero w"):
        assert cause in fit.notes[0]
    assert fit.residuals.is_null().to_list() == fit.augment()[".fitted"].is_null().to_list() == [True] * 7 + [False] * 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "educ - 5"}, "negative"),
        ({"frequency_weights": "educ / 2"}, "fraction"),
        ({"cluster": "female", "where": "female == 1"}, "at least 2 clusters"),
        ({"where": "educ > 99"}, "No rows are left"),
        ({"where": "educ"}, "A condition is needed"),
        ({"vcov": "HC9"}, "vcov cannot be"),
        ({"level": 95}, "between 0 and 1"),
        ({"cluster": "femal"}, "Did you mean 'female'"),
        ({"weight": "educ"}, "Did you mean 'weights'"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(bh.BetahatError, match=message):
        bh.ols("wage ~ educ", load_wages(), **options)


def test_constant_that_dummies_imply_keeps_r_squared_centred():
    expected = bh.ols("wage ~ female + educ", load_wages())
    data = load_wages(male=1 - pl.col("female"))
    for formula in ("wage ~ 0 + factor(female) + educ", "wage ~ 0 + female + male + educ"):
        assert_allclose(bh.ols(formula, data).glance().row(0), expected.glance().row(0))


def test_uncentred_r_squared_is_labelled():
    fit = bh.ols("wage ~ educ - 1", load_wages())
    assert_allclose(
        fit.r_squared, sm.OLS(load_wages()["wage"].to_numpy(), load_wages()["educ"].to_numpy()).fit().rsquared
    )
    assert has_note(fit, "uncentred")


@pytest.mark.parametrize("vcov", ["HC2", "HC3"])
def test_unit_leverage_nulls_only_dependent_standard_errors(vcov):
    fit = bh.ols("wage ~ educ + lone", load_wages(lone=pl.int_range(pl.len()) == 4), vcov=vcov)
    assert fit.std_error["lone"] is None
    assert_allclose(
        fit.std_error["educ"],
        bh.ols("wage ~ educ", load_wages().filter(pl.row_index() != 4), vcov=vcov).std_error["educ"],
    )
    assert has_note(fit, "row 5")


@pytest.mark.parametrize("y", [0.1 + 0.3 * np.arange(9), np.full(9, 0.7)])
@pytest.mark.parametrize("covariance_options", [{}, {"vcov": "HC1"}, {"cluster": "g"}])
def test_perfect_fit_has_null_test_statistics(y, covariance_options, kernels):
    tidy = bh.ols("y ~ x", {"y": y, "x": np.arange(9), "g": np.arange(9) % 3}, **covariance_options).tidy()
    assert_allclose(tidy["estimate"], [y[0], y[1] - y[0]], atol=1e-15)
    assert tidy.select("std_error", "statistic", "p_value").rows() == [(0, None, None)] * 2


def test_saturated_fit_has_null_standard_errors():
    fit = bh.ols("y ~ x + z", {"y": [1, 4], "x": [0, 1], "z": [3, 9]})
    assert fit.tidy().select("estimate", "std_error").rows() == [(1, None), (3, None), (None, None)]
    assert "degrees of freedom" in str(fit)


@pytest.mark.parametrize(
    "mutate",
    [
        lambda frame: frame.loc.__setitem__((0, "wage"), 99),
        lambda frame: frame.insert(0, "first", 1.5),
        lambda frame: frame.pop("educ"),
        lambda frame: frame.__imul__(2),
        lambda frame: frame.iloc.__setitem__(slice(5), 1),
        lambda frame: setattr(frame, "columns", ["wage", "exper", "educ"]),
    ],
)
def test_mutating_pandas_frame_does_not_affect_fit(mutate):
    frame = load_wages().select("wage", "educ", "exper").to_pandas()
    fit = bh.ols("wage ~ educ", frame)
    expected = bh.ols("wage ~ educ", pl.from_pandas(frame.copy()))
    mutate(frame)
    assert_allclose(fit.augment(), expected.augment())


@pytest.mark.parametrize("mutate", [lambda x: x.__setitem__(70, 9), np.ndarray.sort, lambda x: np.negative(x, x)])
def test_mutated_array_is_detected(mutate, kernels):
    y, x = np.random.default_rng(2).normal(size=(2, 200))
    fit = bh.ols("y ~ x", {"y": y, "x": x})
    mutate(x)
    for operation in (lambda: fit.residuals, lambda: fit.with_vcov("HC1")):
        with pytest.raises(bh.BetahatError, match="have changed"):
            operation()


def test_with_vcov_equals_refit():
    data = load_wages(g=pl.when(pl.col("educ") > 8).then(pl.col("tenure")))
    for options in ({"vcov": "HC2"}, {"cluster": "numdep"}, {"cluster": "g"}):
        assert_same_fit(
            bh.ols("wage ~ scale(exper)", data).with_vcov(**options), bh.ols("wage ~ scale(exper)", data, **options)
        )


def test_high_cardinality_factor_is_rejected():
    with pytest.raises(bh.BetahatError, match="absorb it"):
        bh.ols("y ~ factor(id)", {"y": np.ones(30_000), "id": np.arange(30_000)})


@pytest.mark.parametrize("variant", ["north", "North.", "North ", "Ｎｏｒｔｈ", "East"])
def test_near_duplicate_level_names_are_noted(variant):
    fit = bh.ols("y ~ region", {"y": [1, 2, 4, 3, 7], "region": ["North", "North", variant, "South", "South"]})
    assert any("almost alike" in note and repr(variant) in note for note in fit.notes) == (variant != "East")
