"""The line of each group passes through the model's predictions for that group."""

import numpy as np
import pytest
from matplotlib.figure import Figure

import betahat as bh


@pytest.mark.parametrize("group", ["female", "factor(female)"])
@pytest.mark.parametrize("estimator", [bh.ols, bh.poisson])
def test_lines_are_predictions(estimator, group):
    wages = bh.read("wooldridge:wage1")
    fit = estimator(f"wage ~ {group} * (educ + educ^2) + tenure", wages)
    axes = fit.plot(by="female", ax=Figure().add_subplot())
    assert [text.get_text() for text in axes.get_legend().get_texts()] == ["female = 0", "female = 1"]
    for female, line in enumerate(axes.get_lines()):
        educ, actual = line.get_data()
        new = {"educ": educ, "female": np.full(len(educ), female), "tenure": np.full(len(educ), wages["tenure"].mean())}
        np.testing.assert_allclose(actual, fit.predict(new)["fitted"])


def test_too_many_groups():
    with pytest.raises(bh.BetahatError, match="can distinguish 20"):
        bh.ols("wage ~ educ * exper", "wooldridge:wage1").plot(by="exper", ax=Figure().add_subplot())


def test_ten_groups_have_distinct_colours():
    axes = bh.ols("wage ~ educ + factor(exper % 10)", "wooldridge:wage1").plot(by="exper", ax=Figure().add_subplot())
    assert len({line.get_color() for line in axes.lines}) == 10


def test_variable_outside_the_model_names_the_formula_to_fit():
    with pytest.raises(bh.BetahatError, match=r"x \* factor\(female\)"):
        bh.ols("wage ~ educ", "wooldridge:wage1").plot(by="female", ax=Figure().add_subplot())
