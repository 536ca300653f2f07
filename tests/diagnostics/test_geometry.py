"""The operators and Frisch-Waugh-Lovell, against the matrix formulas."""

import numpy as np
import pytest
from support import assert_allclose

import betahat as bh

MODELS = {
    "plain": ("wage ~ educ + gaps + band", {}),
    "weights": ("wage ~ educ + gaps + I(2 * educ)", {"weights": "w"}),
    "frequencies": ("wage ~ educ + gaps", {"frequency_weights": "times"}),
    "no constant": ("wage ~ 0 + educ + gaps", {}),
    "implied constant": ("wage ~ 0 + region + educ + gaps", {}),
    "effects": ("wage ~ educ + gaps | band + region", {"weights": "w"}),
    "offset": ("I(wage + 1e6) ~ educ + I(gaps + 1e3)", {}),
}


@pytest.mark.parametrize("model_name", MODELS)
def test_operators_equal_the_matrices(model_name, wages, kernels):
    formula, options = MODELS[model_name]
    fit = bh.ols(formula, wages, **options)
    geometry = fit.geometry
    X = geometry.X
    y = geometry.y
    w = geometry.weights
    P = X @ np.linalg.pinv(X * np.sqrt(w)[:, None]) * np.sqrt(w)
    v = np.random.default_rng(1).normal(size=len(y))
    for actual, expected in [
        (geometry.XtX, X.T * w @ X),
        (geometry.Xty, X.T * w @ y),
        (geometry.P.dense(), P),
        (geometry.M @ v, v - P @ v),
        (v @ geometry.P, v @ P),
        (geometry.P @ X, X),
        (geometry.leverage, P.diagonal() / (w if model_name == "frequencies" else 1)),
        (X @ geometry.coefficients, geometry.fitted),
        (geometry.M @ fit.residuals, fit.residuals),
    ]:
        assert_allclose(actual, expected, 1e-8, 1e-8)
    holds = geometry.check()["holds"]
    assert (holds.all(), holds.null_count()) == (True, 4 if model_name == "no constant" else 0)


@pytest.mark.parametrize("model_name", MODELS)
def test_partial_is_the_two_auxiliary_regressions(model_name, wages):
    formula, options = MODELS[model_name]
    fit = bh.ols(formula, wages, **options)
    controls_formula = formula.replace(" + I(2 * educ)", "").replace("educ + ", "")
    partial = fit.partial("educ")
    assert_allclose(partial.y, bh.ols(controls_formula, wages, **options).residuals, 1e-7, 1e-8)
    assert_allclose(
        partial.x, bh.ols(f"educ ~ {controls_formula.partition('~')[2]}", wages, **options).residuals, 1e-7, 1e-8
    )
    assert_allclose([partial.slope, partial.std_error], [fit.coef["educ"], fit.std_error["educ"]])


def test_design_matrix_holds_the_data_exactly(wages):
    geometry = bh.ols("wage ~ educ + lwage + band", wages).geometry
    assert (geometry.X[:, 2] == wages["lwage"].to_numpy()).all()
    assert (geometry.y == wages["wage"].to_numpy()).all()
    assert (geometry.X[:, geometry.terms.index("band[b03]")] == (wages["band"] == "b03").to_numpy()).all()


def test_two_stage_least_squares_projects_obliquely(wages):
    fit = bh.ols("wage ~ exper | educ ~ numdep + smsa", wages)
    geometry = fit.geometry
    Z = np.column_stack([np.ones(526), wages["exper", "numdep", "smsa"]])
    X = geometry.X
    fitted = Z @ np.linalg.lstsq(Z, X)[0]
    assert_allclose(geometry.P.dense(), X @ np.linalg.solve(fitted.T @ X, fitted.T), 1e-7, 1e-11)
    holds = dict(geometry.check().select("identity", "holds").rows())
    assert [holds[name] for name in ("X′û = 0", "X̂′û = 0", "P is symmetric", "PP = P")] == [None, True, None, True]
    assert geometry.angle is None
    with pytest.raises(bh.BetahatError, match="2SLS"):
        fit.partial("exper")


def test_operators_work_at_sizes_where_the_matrix_is_rejected(long_data):
    fit = bh.ols("y ~ x + z", long_data)
    assert_allclose(fit.geometry.M @ long_data["y"], fit.residuals, 1e-9, 1e-11)
    assert fit.geometry.check()["holds"].all()
    with pytest.raises(bh.BetahatError, match="limit is 5,000"):
        fit.geometry.P.dense()


def test_identity_check_detects_perturbed_solution(wages):
    result = bh.ols("wage ~ educ", wages).result
    solution = result.least_squares.solution
    perturbed = solution._replace(residual=solution.residual + np.array([0, 0, 1e-4]), basis=solution.basis * 1.0001)
    estimate = result.estimate._replace(least_squares=result.least_squares._replace(solution=perturbed))
    check = bh.Fit(result._replace(estimate=estimate)).geometry.check()
    assert {"X′û = 0", "Py = ŷ", "PP = P", "PM = 0"} <= set(check.filter(holds=False)["identity"])


@pytest.mark.parametrize("y", [[1, 2, 3, 4], [0.1] * 4, [0] * 4, [1, -1, -1, 1]], ids=str)
@pytest.mark.parametrize("formula", ["y ~ x", "y ~ 1", "y ~ poly(x, 3)", "y ~ 0 + x", "y ~ 1 | g"])
def test_degenerate_fits_render_without_nan(formula, y):
    fit = bh.ols(formula, {"y": y, "x": [1, 2, 3, 4], "g": [1, 1, 2, 2]})
    assert fit.geometry.check()["holds"].all()
    for result in (fit.geometry, fit.explain(), fit.diagnostics(), bh.anova(fit), *map(fit.partial, fit.terms)):
        assert "nan" not in str(result) + result._repr_html_().replace("tabular", "")
    assert fit.influence().height == 4


@pytest.mark.parametrize("vector", [[1, 2], "abc", 3.0, np.ones((526, 2, 2)), ["a"] * 526], ids=range(5))
def test_invalid_vectors_are_rejected(wages, vector):
    with pytest.raises(bh.BetahatError, match="P and M multiply"):
        bh.ols("wage ~ educ", wages).geometry.P @ vector
