"""Every model of `ols_many` matches a separate `ols` fit, whichever computations the models share."""

import pickle

import numpy as np
import polars as pl
import pytest
from streaming import assert_equivalent_fits, write_partition_files
from support import assert_allclose, assert_same_fit

import betahat as bh
from betahat.design.sample import Sample
from betahat.fixed_effects.demeaning import FixedEffects

FORMULAS = [
    "y ~ x",
    "y ~ x + z + x:z + x^2",
    "z ~ x + y",
    "y ~ x + few + many",
    "y ~ 0 + few + x:many",
    "y ~ scale(x) + poly(z, 2)",
    "y ~ log(center(x))",
    "y ~ x + I(2 * x) + price",
    "y ~ x + incomplete",
    "incomplete ~ log(z) + few",
    "y ~ x + incomplete + factor(g)",
    "y ~ x | z ~ price + w",
    "y ~ x",
    "y ~ x | g + firm",
    "z ~ scale(x) + many + g | g + firm",
    "y ~ x + incomplete | g + firm",
    "y ~ x | g + firm | z ~ price",
    "y ~ x | few[z]",
    "w ~ x + y | few[z]",
]


def make_data(seed=0, row_count=400):
    rng = np.random.default_rng(seed)
    x, z, noise = rng.normal(size=(3, row_count))
    return pl.DataFrame(
        {
            "y": x + z + noise,
            "x": x,
            "z": z,
            "price": 1e9 + z + rng.normal(size=row_count),
            "incomplete": np.where(rng.random(row_count) < 0.2, np.nan, rng.normal(size=row_count)),
            "few": rng.choice(["a", "b", "c"], row_count),
            "many": rng.choice([*"abcdefghij"], row_count),
            "g": rng.integers(0, 12, row_count),
            "firm": rng.integers(0, row_count // 3, row_count),
            "plant": rng.integers(0, row_count // 3, row_count),
            "w": rng.integers(0, 4, row_count),
        }
    )


@pytest.mark.parametrize(
    "options", [{}, {"vcov": "HC3", "weights": "w"}, {"cluster": "g", "frequency_weights": "w", "where": "x < 1"}]
)
def test_each_model_matches_separate_fit(options, kernels):
    data = make_data()
    for formula, fit in zip(FORMULAS, bh.ols_many(FORMULAS, data, **options), strict=True):
        expected = bh.ols(formula, data, **options)
        assert_equivalent_fits(fit, expected, 1e-8 if expected.about.fixed_effects else 1e-10)
        assert_allclose(fit.residuals, expected.residuals, atol=1e-9)
        used_rows = data.filter(expected.residuals.is_not_null())
        assert_allclose(fit.predict(used_rows)["fitted"], expected.predict(used_rows)["fitted"], atol=1e-5)


def test_models_on_the_same_rows_share_one_pass(monkeypatch):
    passes = []
    map_reduce = Sample.map_reduce
    monkeypatch.setattr(Sample, "map_reduce", lambda *args, **kwargs: passes.append(1) or map_reduce(*args, **kwargs))
    bh.ols_many(["y ~ x", "y ~ x + z", "z ~ x + w"], make_data(row_count=20_000))
    assert len(passes) == 1


def test_streamed_models_agree(tmp_path):
    data = make_data()
    fits = bh.ols_many(FORMULAS, write_partition_files(data, tmp_path), stream=True, vcov="HC1")
    for formula, fit in zip(FORMULAS, fits, strict=True):
        assert_equivalent_fits(fit, bh.ols(formula, data, vcov="HC1"), 1e-8)


def test_common_sample_excludes_rows_missing_in_any_model():
    data = make_data().with_columns(z=pl.col("z").clip(-1) + 1, few=pl.when(pl.col("g") > 0).then("few"))
    formulas = ["y ~ scale(x)", "y ~ x + poly(incomplete, 2)", "y ~ log(z)", "y ~ C(few)"]
    complete = data.filter(pl.col("incomplete").is_not_nan(), pl.col("z") > 0, pl.col("g") > 0)
    for formula, fit in zip(formulas, bh.ols_many(formulas, data, common_sample=True), strict=True):
        assert_allclose(fit.tidy()[:, 1:], bh.ols(formula, complete).tidy()[:, 1:], atol=1e-12)
        assert fit.nobs == complete.height


def test_models_with_the_same_effects_share_the_absorption(monkeypatch):
    runs = []
    demean_columns = FixedEffects.demean_columns
    monkeypatch.setattr(FixedEffects, "demean_columns", lambda *args: runs.append(1) or demean_columns(*args))
    bh.ols_many(["y ~ x | g + firm", "y ~ x + z | g + firm", "z ~ few | g + firm"], make_data())
    assert len(runs) == 1


def test_common_sample_excludes_singletons_of_every_model():
    data = make_data()
    formulas = ["y ~ x", "y ~ x | firm", "y ~ z | plant"]
    rows = data.filter(bh.ols("y ~ x | firm + plant", data).residuals.is_not_null())
    for formula, fit in zip(formulas, bh.ols_many(formulas, data, common_sample=True, cluster="g"), strict=True):
        assert_same_fit(fit, bh.ols(formula, rows, cluster="g"))


def test_shared_fit_rejects_changed_data_and_pickles():
    data = {name: make_data()[name].to_numpy().copy() for name in "xyz"}
    fit = bh.ols_many(["y ~ x", "y ~ x + z"], data)[0]
    assert_equivalent_fits(pickle.loads(pickle.dumps(fit)).with_vcov("HC1"), bh.ols("y ~ x", data, vcov="HC1"))
    data["x"][3] += 1
    with pytest.raises(bh.BetahatError, match="changed"):
        _ = fit.residuals


@pytest.mark.parametrize("formula", ["y ~ scale(x) + many", "y ~ x + few | g"])
def test_shared_fit_supports_postestimation(formula, tmp_path):
    data = make_data().with_columns(some=pl.when(pl.col("w") > 0).then("firm"))
    fit = bh.ols_many([formula.replace("y ~", "z ~ price +"), formula], data)[1]
    expected = bh.ols(formula, data)
    fit.save(tmp_path / "fit.json")
    assert_allclose(bh.load(tmp_path / "fit.json").predict(data), expected.predict(data))
    assert_allclose(fit.influence(), expected.influence(), 1e-7, 1e-12)
    assert_allclose(fit.margins()["estimate"], expected.margins()["estimate"])
    assert_equivalent_fits(fit.with_vcov(cluster="some"), expected.with_vcov(cluster="some"))


def test_models_may_have_disjoint_samples():
    data = make_data().with_columns(other=pl.when(pl.col("incomplete").is_nan()).then("z"))
    assert sum(fit.nobs for fit in bh.ols_many(["y ~ incomplete", "y ~ other"], data)) == data.height


def test_fits_are_accessible_by_index_name_and_formula():
    fits = bh.ols_many({"Short": "y ~ x", "<b>Long": "y ~ x + z"}, make_data())
    assert fits["Short"] is fits[0] is fits["y ~ x"]
    assert fits.tidy()["model"].to_list() == ["Short"] * 2 + ["<b>Long"] * 3
    assert fits[1:].glance()["model"].to_list() == ["<b>Long"]
    assert "Short" in repr(fits)
    assert "&lt;b&gt;Long" in fits._repr_html_()
    with pytest.raises(bh.BetahatError, match="Did you mean 'Short'"):
        fits["short"]


def test_specification_curve_marks_differing_terms():
    from matplotlib.figure import Figure

    axes = bh.ols_many(["y ~ x", "y ~ x + z", "y ~ x + few", "y ~ z"], make_data()).plot(ax=Figure().subplots())
    assert axes.get_ylabel() == "Coefficient on x"
    assert [label.get_text() for label in axes.figure.axes[-1].get_yticklabels()] == ["z", "few"]


@pytest.mark.parametrize(
    ("formulas", "message"),
    [
        ([], "formulas come first"),
        (3, "formulas come first"),
        (["y ~ x", "y ~ nothing"], "no column 'nothing'"),
        (["y ~ x", "few ~ x"], "In 'few ~ x': A number is needed"),
        (["y ~ x", "y ~ 1 | x + z ~ w"], "not identified"),
    ],
)
def test_errors_name_the_invalid_model(formulas, message):
    with pytest.raises(bh.BetahatError, match=message):
        bh.ols_many(formulas, make_data())
