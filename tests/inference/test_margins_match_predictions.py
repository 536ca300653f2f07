"""A marginal effect equals the finite difference of the model's predictions, or is null with a note."""

import numpy as np
import polars as pl
import pytest
from matplotlib.figure import Figure
from support import assert_allclose

import betahat as bh

TERMS = [
    *("x", "x^2", "log(z)", "x:z", "poly(z, 2)", "I(z % 2)", "female", "x:female", "z:flag", "flag", "factor(flag):x"),
    *("factor(g)", "C(g, ref=2):z", "g:x", "I(g^2):z", "(g > 1):x", "factor(g > 2):z", "ifelse(g == 1, x, 0)"),
    *("region", "region:x", '(region == "b"):z', '(region > "b"):x', "factor(region):female"),
]
EFFECTS = ["", "", " | unit", " | female", " | g", " | region^female", " | unit[x]"]
STEP = 1e-6


def make_data(seed=0, row_count=400):
    generator = np.random.default_rng(seed)
    unit = np.arange(row_count) % 10
    return pl.DataFrame(
        {
            "y": generator.normal(size=row_count),
            "x": generator.normal(2, 1, row_count),
            "z": generator.uniform(1, 5, row_count),
            "g": generator.integers(1, 4, row_count),
            "flag": generator.random(row_count) < 0.5,
            "region": pl.Series(generator.choice(["a", "b", "c"], row_count), dtype=pl.Enum(["c", "a", "b"])),
            "unit": unit,
            "female": unit % 2,
            "w": generator.uniform(1, 3, row_count),
        }
    )


def compute_prediction_change(fit, data, term):
    """Return None for a term that is an expression, such as (g > 1), which no single column sets."""
    name, _, level = term.removesuffix("]").partition("[")
    if name not in data.columns:
        return None

    def predict_mean(value):
        rows = data.with_columns(value.cast(pl.Float64 if is_derivative else data[name].dtype).alias(name))
        return np.average(fit.predict(rows)["fitted"], weights=data["w"])

    is_derivative = not level and name != "flag"
    if is_derivative:
        return (predict_mean(pl.col(name) + STEP) - predict_mean(pl.col(name) - STEP)) / (2 * STEP)
    if name == "flag":
        return predict_mean(pl.lit(True)) - predict_mean(pl.lit(False))
    labels = {"g": {"1", "2", "3"}, "region": {"a", "b", "c"}}[name]
    (reference,) = labels - {margin_term[-2] for margin_term in fit.margins(name)["term"]}
    return predict_mean(pl.lit(level)) - predict_mean(pl.lit(reference))


@pytest.mark.parametrize("seed", range(60))
def test_random_models_match_differences_of_predictions(seed):
    generator = np.random.default_rng(seed)
    terms = generator.choice(TERMS, 4, replace=False)
    data = make_data(seed)
    fit = bh.ols(f"y ~ x + factor(g) + region + {' + '.join(terms)}{generator.choice(EFFECTS)}", data, weights="w")
    fixed_values = [{}, {"g": 3}, {"region": "a", "x": 1.5}][seed % 3]
    fixed_data = data.with_columns(pl.lit(value, data[name].dtype).alias(name) for name, value in fixed_values.items())
    margins = fit.margins(at=fixed_values)
    assert margins["estimate"].is_not_null().any()
    for row in margins.iter_rows(named=True):
        if row["estimate"] is None:
            assert row["note"]
        elif (expected := compute_prediction_change(fit, fixed_data, row["term"])) is not None:
            assert_allclose(row["estimate"], expected, 1e-5, 1e-7)


@pytest.mark.parametrize("fixed_values", [{}, {"x": 3.0}])
def test_variable_used_as_factor_and_number_changes_in_both_terms(fixed_values):
    data = make_data()
    fit = bh.ols("y ~ x + factor(g) + g:x", data)
    x = fixed_values.get("x", data["x"].mean())
    margins = fit.margins("g", at=fixed_values)
    assert margins["term"].to_list() == ["g[2]", "g[3]"]
    assert_allclose(margins["estimate"], [fit.coef[f"g[{g}]"] + (g - 1) * x * fit.coef["g:x"] for g in (2, 3)])
    assert_allclose(fit.margins("x", at={"factor(g)": 3})["estimate"], [fit.coef["x"] + 3 * fit.coef["g:x"]])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("formula", "variable", "reason"),
    [
        ("y ~ x + x:female | female", "female", "absorbed by female"),
        ("y ~ x + x:female | unit", "female", "absorbed by unit"),
        ("y ~ x * female | unit", "female", "absorbed by unit"),
        ("y ~ x + x:factor(g) | g^flag", "g", "absorbed by g^flag"),
        ("y ~ x + x:z | unit[z]", "z", "slopes unit[z]"),
        ("y ~ x + x:g + event(g - 2)", "g", "also defines event(g - 2)"),
        ("y ~ x + x:(g > 1) + factor(g)", "g > 1", "with g held constant"),
        ("y ~ x + female + factor(unit)", "female", "which was dropped"),
    ],
)
def test_undetermined_effect_is_null_with_the_reason(formula, variable, reason, stream):
    fit = bh.ols(formula, make_data().lazy(), stream=stream)
    margins = fit.margins(variable)
    assert margins["estimate"].is_null().all()
    assert margins["note"].str.contains(reason, literal=True).all()
    assert fit.margins("x")["estimate"].is_not_null().all()


def test_variable_that_varies_within_groups_needs_no_main_effect():
    data = make_data()
    fit = bh.ols("y ~ x + x:z | unit", data)
    assert_allclose(fit.margins("z")["estimate"], [fit.coef["x:z"] * data["x"].mean()])


def test_curve_of_a_factor_that_is_also_a_number_is_the_mean_prediction():
    data = make_data()
    fit = bh.ols("y ~ x + factor(g) + g:x", data)
    axes = fit.plot("fit", "g", ax=Figure().add_subplot())
    expected = [fit.predict(data.with_columns(g=level))["fitted"].mean() for level in (1, 2, 3)]
    assert_allclose(axes.lines[-1].get_ydata(), expected)


def test_absorbed_variables_are_not_plotted_or_interpreted_in_isolation():
    with pytest.raises(bh.BetahatError, match="absorbed by female"):
        bh.ols("y ~ x + x:female | female", make_data()).plot("fit", "female", ax=Figure().add_subplot())
    assert "slopes unit[z]" in bh.ols("y ~ log(z) | unit[z]", make_data()).explain().readings[1]
