"""`c(y1, y2) ~ x` matches separate fits, and its tests across equations match a stacked regression."""

import pickle

import numpy as np
import polars as pl
import pytest
from streaming import assert_equivalent_fits, write_partition_files
from support import assert_allclose

import betahat as bh
from betahat.covariance import shared_meats
from betahat.design.sample import Sample
from betahat.estimators import multiple_outcomes

OUTCOMES = ["y0", "y1", "log(w)", "gaps0", "offset", "exact", "gaps1", "other_gaps", "y2 - y0", "(y3 > 0)", "scale(y4)"]


def make_data(seed=0, row_count=403):
    rng = np.random.default_rng(seed)
    x, z, shock = rng.normal(size=(3, row_count))
    outcomes = x + shock + rng.normal(size=(20, row_count))
    is_present = rng.random((2, row_count)) > 0.1
    return pl.DataFrame(
        {
            **{f"y{index}": values for index, values in enumerate(outcomes)},
            "gaps0": np.where(is_present[0], outcomes[5], np.nan),
            "gaps1": np.where(is_present[0], outcomes[6], np.nan),
            "other_gaps": np.where(is_present[1], outcomes[7], np.nan),
            "offset": 1e6 + outcomes[8],
            "exact": 2 * x,
            "x": x,
            "z": z,
            "price": z + shock,
            "w": rng.uniform(0.5, 2, row_count),
            "count": rng.integers(0, 4, row_count),
            "industry": rng.choice([*"abcdefghij"], row_count),
            "g": np.arange(row_count) % 13,
            "t": np.arange(row_count) // 13,
            "firm": rng.integers(0, 120, row_count),
        }
    )


@pytest.mark.parametrize(
    ("right_side", "options"),
    [
        ("x + z", {}),
        ("x + x:z + industry", {"cluster": "g", "weights": "w"}),
        ("0 + x + (g == 3)", {"cluster": ["g", "t"], "where": "z < 1"}),
        ("x + I(2 * x)", {"vcov": "HC1", "frequency_weights": "count"}),
        ("x | price ~ z", {"vcov": "HC0", "weights": "w"}),
        ("x + scale(z) + g | firm + g", {"cluster": "g"}),
        ("x | t | price ~ z", {"vcov": "HC1"}),
        ("x", {"vcov": bh.NeweyWest(2), "unit": "g", "time": "t"}),
    ],
)
def test_each_outcome_matches_separate_fit(right_side, options, kernels):
    data = make_data()
    fits = bh.ols_many(f"c({', '.join(OUTCOMES)}) ~ {right_side}", data, **options)
    for outcome, fit in zip(OUTCOMES, fits, strict=True):
        expected = bh.ols(f"{outcome} ~ {right_side}", data, **options)
        assert (fit.terms, fit.notes) == (expected.terms, expected.notes)
        assert_allclose(fit.tidy()[:, 1:3], expected.tidy()[:, 1:3], 1e-8, 1e-12)
        assert_allclose(fit.residuals, expected.residuals, atol=1e-8)
    assert_allclose(fits.tidy()[:, 2:], pl.concat(fit.tidy() for fit in fits)[:, 1:], 1e-12)


@pytest.mark.parametrize("right_side", ["x + z", "x | firm"])
@pytest.mark.parametrize("pass_elements", [1 << 25, 13 * 4 * 8, 1])
def test_chunks_and_passes_do_not_change_results(right_side, pass_elements, kernels, monkeypatch):
    monkeypatch.setattr(multiple_outcomes, "MAX_CHUNK_OUTCOMES", 16)
    monkeypatch.setattr(shared_meats, "MAX_PASS_ELEMENTS", pass_elements)
    data = make_data()
    fits = bh.ols_many(f"c({', '.join(f'y{index}' for index in range(20))}) ~ {right_side}", data, cluster="g")
    for index in (0, 5, 9, 15, 19):
        assert_equivalent_fits(fits[f"y{index}"], bh.ols(f"y{index} ~ {right_side}", data, cluster="g"))


def test_pass_count_does_not_grow_with_the_outcomes(monkeypatch):
    passes = []
    map_reduce = Sample.map_reduce
    monkeypatch.setattr(Sample, "map_reduce", lambda *args, **kwargs: passes.append(1) or map_reduce(*args, **kwargs))
    bh.ols_many([f"y{index} ~ x + z" for index in range(20)], make_data(), cluster="g")
    assert len(passes) == 3  # the moments, the first outcome's covariance, and all scores


@pytest.mark.parametrize("right_side", ["x + industry", "x | t"])
def test_streamed_outcomes_agree(right_side, tmp_path):
    data = make_data()
    formula = f"cbind(y0, gaps0, y1, gaps1) ~ {right_side}"
    fits = bh.ols_many(formula, write_partition_files(data, tmp_path), stream=True, cluster="g")
    expected = bh.ols_many(formula, data, cluster="g")
    for fit, expected_fit in zip(fits, expected, strict=True):
        assert_equivalent_fits(fit, expected_fit, 1e-8)
    assert_allclose(fits.test("x").statistic, expected.test("x").statistic, 1e-7)


@pytest.mark.parametrize("right_side", ["x + industry", "x | t"])
def test_shared_fit_supports_postestimation(right_side, tmp_path):
    data = make_data()
    fit = pickle.loads(pickle.dumps(bh.ols_many(f"c(y0, y1) ~ {right_side}", data)[1]))
    expected = bh.ols(f"y1 ~ {right_side}", data)
    fit.save(tmp_path / "fit.json")
    assert_allclose(bh.load(tmp_path / "fit.json").predict(data), expected.predict(data))
    assert_equivalent_fits(fit.with_vcov(cluster="g"), expected.with_vcov(cluster="g"))
    assert_allclose(fit.glance(), expected.glance())


def test_dot_excludes_every_outcome_and_errors_name_the_formula():
    data = make_data()["y0", "y1", "x", "industry"]
    fits = bh.ols_many({"all": "c(y0, y1) ~ . - industry"}, data)
    assert (fits.names, fits[1].terms) == (("all.y0", "all.y1"), ["(Intercept)", "x"])
    with pytest.raises(bh.BetahatError, match="In 'industry ~ x'"):
        bh.ols_many("c(y0, industry) ~ x", data)


@pytest.mark.parametrize(
    "options",
    [
        {"cluster": "g", "weights": "w"},
        {"cluster": ["g", "t"]},
        {"vcov": "HC1", "frequency_weights": "count"},
        {"vcov": "HC3", "weights": "w"},
        {"weights": "w"},
        {"frequency_weights": "count"},
        {"vcov": bh.NeweyWest(), "unit": "g", "time": "t"},
        {"vcov": bh.DriscollKraay(2), "time": "t"},
    ],
)
@pytest.mark.parametrize("right_side", ["x + z", "x | t | price ~ z"])
def test_equal_slopes_match_regression_of_the_difference(right_side, options):
    data = make_data()
    test = bh.ols_many(f"c(y0, y1) ~ {right_side}", data, **options).test("y0:x = y1:x")
    expected = bh.ols(f"I(y0 - y1) ~ {right_side}", data, **options).test("x")
    assert_allclose(test.tidy()[:, 1:], expected.tidy()[:, 1:], 1e-7)


def test_different_samples_and_regressors_match_direct_formula():
    data = make_data()
    fits = bh.ols_many(["gaps0 ~ x", "other_gaps ~ x + z"], data, vcov="HC0")
    slopes = []
    influences = []
    for outcome, regressors in [("gaps0", ["x"]), ("other_gaps", ["x", "z"])]:
        y = data[outcome].to_numpy()
        design = np.column_stack([np.ones(len(y)), data[regressors]]) * np.isfinite(y)[:, None]
        projection = np.linalg.pinv(design)
        coefficients = projection @ np.nan_to_num(y)
        slopes.append(coefficients[1])
        influences.append(projection[1] * (np.nan_to_num(y) - design @ coefficients))
    covariance = np.inner(influences, influences)
    assert_allclose(fits.test("x").chi_squared, slopes @ np.linalg.solve(covariance, slopes))
    gradient = np.array([1, -slopes[0] / slopes[1]]) / slopes[1]
    assert_allclose(fits.test("gaps0:x / other_gaps:x = 1").std_error, np.sqrt(gradient @ covariance @ gradient))


def test_equation_names_and_unsupported_covariances():
    data = make_data()
    fits = bh.ols_many(["y0 ~ x + x^2 + industry", "y0 ~ x + z"], data, vcov="HC1")
    for restriction in ("x^2", "(Intercept)", "industry"):
        assert_allclose(fits.test(f"model1:{restriction}").statistic, fits[0].test(restriction).statistic)
    assert bh.ols_many("c(y0, y1) ~ industry", data).test("industry").df == 18
    with pytest.raises(bh.BetahatError, match="Did you mean 'model2:z'"):
        fits.test("model2:zz")
    with pytest.raises(bh.BetahatError, match="across equations does not apply"):
        bh.ols_many("c(y0, y1) ~ x", data, vcov="CR2", cluster="g").test("x")


@pytest.mark.parametrize(
    ("right_side", "options"),
    [
        ("x + z", {"vcov": "HC1", "where": "z < 1"}),
        ("x + z + w + price + g + t + count", {"cluster": "firm"}),
        ("0 + x + z", {"cluster": "g", "weights": "count"}),
        ("x + z | firm + g", {"cluster": "t"}),
    ],
)
def test_outcomes_that_span_several_panels_match_separate_fits(right_side, options):
    data = make_data(row_count=70_003).with_columns(z=pl.when(pl.col("w") < 1.9).then("z"))
    outcomes = [*(f"y{index}" for index in range(10)), "gaps0", "gaps1"]
    fits = bh.ols_many(f"c({', '.join(outcomes)}) ~ {right_side}", data, **options)
    expected = [bh.ols(f"{outcome} ~ {right_side}", data, **options) for outcome in outcomes]
    assert_allclose(fits.tidy()[:, 2:4], pl.concat(fit.tidy() for fit in expected)[:, 1:3], 1e-9)
    assert [fit.notes for fit in fits] == [fit.notes for fit in expected]
    assert_allclose(fits[-3].glance(), expected[-3].glance(), 1e-9)
    assert_allclose(fits[-1].residuals, expected[-1].residuals, atol=1e-9)


def test_equations_and_terms_may_be_quoted():
    data = make_data()
    expected = bh.ols_many("c(y0, y1) ~ x", data)
    fits = bh.ols_many("c(`y 0`, y1) ~ `x 1`", data.rename({"y0": "y 0", "x": "x 1"}))
    assert_allclose(fits.test("`y 0`:`x 1` = y1:`x 1`").statistic, expected.test("y0:x = y1:x").statistic)
    assert_allclose(fits.test("`x 1`").statistic, expected.test("x").statistic)
