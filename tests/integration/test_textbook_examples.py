"""Introductory textbook examples, against the values that R, statsmodels and Stata print."""

import re
from math import cos

import numpy as np
import pytest
from support import assert_allclose, load_wooldridge

import betahat as bh


def assert_rounds_to(actual, text):
    """Assert that each value in `actual` rounds to the corresponding number in `text`."""
    for value, expected_value in zip(actual, text.split(), strict=True):
        assert f"{value:.{len(expected_value.partition('.')[2])}f}" == expected_value


def assert_contains_in_order(result, text):
    """Assert that the tokens of `text` occur in `str(result)` in the same order."""
    tokens = iter(re.split(r"\.?[,\s]+", f"{result} "))
    assert [expected_value for expected_value in text.split() if expected_value not in tokens] == []


@pytest.fixture(scope="module")
def houses():
    return bh.ols("price ~ bedrooms", {"price": [10, 4, 6], "bedrooms": [4, 1, 1]})


@pytest.fixture(scope="module")
def salaries(tmp_path_factory):
    path = tmp_path_factory.mktemp("stata") / "ceosal1.dta"
    load_wooldridge("ceosal1").to_pandas().to_stata(path, write_index=False)
    return path


@pytest.fixture(scope="module")
def simulated_data():
    rng = np.random.RandomState(1)
    x = rng.normal(size=10_000)
    u = rng.normal(size=10_000)
    return {"y": 5.5 * x + 12 * u, "x": x, "u": u}


def test_three_row_fit_matches_hand_calculation(houses):
    assert_rounds_to(houses.coef.values(), "3.333 1.667")
    assert_allclose(houses.fitted, [10, 5, 5])
    assert_allclose(houses.residuals, [0, -1, 1], atol=1e-14)
    assert_rounds_to(houses.glance().select("ss_total", "ss_explained", "ss_residual").row(0), "18.67 16.67 2.00")


def test_three_row_fit_satisfies_projection_identities(houses):
    geometry = houses.geometry
    X = geometry.X
    y = geometry.y
    P = geometry.P.dense()
    M = geometry.M.dense()
    assert_allclose(X, [[1, 4], [1, 1], [1, 1]])
    assert_allclose(X.T @ houses.residuals.to_numpy(), [0, 0], atol=1e-14)
    for matrix in (P, M):
        assert_allclose(matrix, matrix.T, atol=1e-14)
        assert_allclose(matrix @ matrix, matrix, atol=1e-14)
    assert_allclose(geometry.P @ geometry.M, np.zeros((3, 3)), atol=1e-14)
    assert_allclose(geometry.P @ y, [10, 5, 5])
    assert_allclose(geometry.M @ y, [0, -1, 1], atol=1e-14)
    assert_allclose([houses.r_squared, cos(geometry.angle) ** 2], [np.corrcoef(y, [10, 5, 5])[0, 1] ** 2] * 2)
    assert geometry.check()["holds"].to_list() == [True] * 14


def test_wage_skim_matches_published_values():
    skim = bh.skim(load_wooldridge("wage1"), ["wage", "educ", "exper", "female", "nonwhite"])
    assert_contains_in_order(
        skim, "wage 241 0 5.9 3.7 0.5 4.7 25.0 educ exper 51 0 17.0 13.6 1.0 13.5 51.0 female nonwhite"
    )
    assert str(skim).count("█") >= 5


def test_fit_moments_and_normal_equations_match_published_values():
    data = load_wooldridge("wage1")
    fit = bh.ols("wage ~ educ", data)
    moments = bh.moments(data, ["wage", "educ"])
    slope = moments.covariance_matrix[0, 1] / moments.variance["educ"]
    by_moments = moments.mean["wage"] - slope * moments.mean["educ"], slope
    for estimates in (fit.coef.values(), by_moments, np.linalg.inv(fit.geometry.XtX) @ fit.geometry.Xty):
        assert_rounds_to(estimates, "-0.9049 0.5414")
    values = fit.glance().select("ss_total", "ss_explained", "ss_residual", "r_squared", "sigma").row(0)
    assert_rounds_to(values, "7160 1180 5981 0.1648 3.378")
    assert_allclose([fit.residuals.sum(), fit.residuals.dot(data["educ"])], [0, 0], atol=1e-10)
    assert_allclose(fit.predict({"educ": [data["educ"].mean()]})["fitted"], [data["wage"].mean()])
    assert ((fit.residuals > 0).sum(), (fit.residuals < 0).sum()) == (199, 327)
    assert_contains_in_order(
        fit.explain(), "4.15086 7.66749 0.5414 5.89610 12.5627 -0.9049 7160.41 1179.73 5980.68 0.1648 3.378"
    )


def test_prediction_matches_published_value():
    assert_rounds_to(bh.ols("wage ~ exper", load_wooldridge("wage1")).predict({"exper": [10]})["fitted"], "5.681")


def test_omitted_variable_table_matches_published_values():
    data = load_wooldridge("wage2")
    short = bh.ols("wage ~ educ", data)
    long = bh.ols("wage ~ educ + IQ", data)
    table = bh.table([short, long])
    assert_contains_in_order(
        table, "146.952+ -128.890 (77.715) (92.182) 60.214*** 42.058*** (5.695) (6.550) 5.138*** (0.956)"
    )
    assert_contains_in_order(table, "N 935 935 R² 0.107 0.134 + 0.1 * 0.05 ** 0.01 *** 0.001")
    slope = bh.ols("IQ ~ educ", data).coef["educ"]
    assert_allclose(short.coef["educ"], long.coef["educ"] + long.coef["IQ"] * slope, 1e-13)
    assert_allclose(
        bh.omitted_bias(short, long).tidy().row(0)[2:], [long.coef["IQ"], slope, long.coef["IQ"] * slope, 1]
    )


def test_level_and_log_table_matches_published_values():
    fits = [bh.ols(formula, load_wooldridge("ceosal1")) for formula in ("salary ~ sales", "log(salary) ~ log(sales)")]
    table = bh.table(fits)
    assert_contains_in_order(
        table, "1174.005*** 4.822*** (112.813) (0.288) 0.015+ (0.009) 0.257*** (0.035) N 209 209 R² 0.014 0.211"
    )
    assert "with sales 1% higher, predicted salary is about 0.2567% higher: an elasticity" in str(fits[1].explain())
    assert "elasticity" not in str(fits[0].explain())


def test_vote_share_r_squared_matches_published_value():
    assert_rounds_to([bh.ols("voteA ~ shareA", load_wooldridge("vote1")).r_squared], "0.856")


def test_stata_file_fit_matches_published_values(salaries):
    assert_rounds_to(bh.skim(salaries, "salary").frame.select("mean", "sd").row(0), "1281.12 1372.345")
    fit = bh.ols("salary ~ roe", salaries)
    assert_rounds_to([*fit.coef.values(), *fit.std_error.values()], "963.1913 18.50119 213.2403 11.12325")
    assert_rounds_to([fit.r_squared], "0.013188624081034")


@pytest.mark.parametrize(
    ("style", "values"),
    [
        ("r", "-1160.2 -526.0 -254.0 138.8 13499.9 4.517 1.05e-05 1.663 0.0978 1367 207 0.008421 2.767 0.09777"),
        ("statsmodels", "-1804.5 3613 3620 311.096 2.105 31120.902 6.915 61.158 43.3"),
        ("stata", "5166419.04 1 386566563 207 1867471.32 391732982 208 1883331.64 1366.6 -3.428196 40.43057"),
    ],
)
def test_summary_styles_match_published_output(salaries, style, values):
    assert_contains_in_order(bh.ols("salary ~ roe", salaries).summary(style), values)


def test_seeded_simulation_matches_published_estimates(simulated_data):
    sample = bh.simulate("y = 5.5x + 12u", n=10_000, repetitions=1, seed=1).data
    assert_allclose(sample.to_numpy().T, [*simulated_data.values()], 1e-15)
    fit = bh.ols("y ~ x", sample)
    assert_rounds_to([*fit.coef.values(), *fit.std_error.values(), fit.r_squared], "0.1114 5.6887 0.120 0.120 0.183")
    tests = dict(fit.diagnostics().select("test", "statistic").rows())
    assert_rounds_to([tests[name] for name in ("Durbin-Watson", "Jarque-Bera", "Omnibus")], "2.050 0.672 0.640")


def test_simulated_fit_skim_matches_published_values(simulated_data):
    rows = bh.skim(bh.ols("y ~ x", simulated_data).augment(), detail=True).frame
    assert_rounds_to(rows.filter(variable=".fitted").select("mean", "sd").row(0), "0.166975 5.682040")
    assert_rounds_to(rows.filter(variable=".residual").select("p25", "p75").row(0), "-8.199882 8.147307")


def test_partialling_out_only_the_outcome_gives_different_slope():
    data = load_wooldridge("wage1")
    fit = bh.ols("wage ~ educ + exper", data)
    partial = fit.partial("educ")
    combined = data.hstack(partial.data)
    assert_allclose([bh.ols(formula, combined).coef["x"] for formula in ("y ~ x", "wage ~ x")], [fit.coef["educ"]] * 2)
    assert bh.ols("y ~ educ", combined).coef["educ"] < 0.95 * fit.coef["educ"]
