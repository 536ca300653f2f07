"""The contract between estimators, covariances and sources. Add each new estimator to ESTIMATORS."""

import pickle
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl
import pytest
from matplotlib.figure import Figure
from scipy import stats
from streaming import assert_equivalent_fits, write_partition_files
from support import assert_allclose

import betahat as bh
from betahat.estimate import Estimate, Predictor
from betahat.estimators.least_squares import LeastSquares
from betahat.estimators.pipeline import fit_model
from betahat.kernels.double_double import round_to_float64
from betahat.reporting.result import CoefficientResult

ROW_COUNT = 240
FIRM_COUNT = 30
YEAR_COUNT = ROW_COUNT // FIRM_COUNT


@dataclass(frozen=True)
class KClass:
    """Theil's k-class estimator: X is instrumented by (1 − k)X + kPX, where P projects on the instruments."""

    k: float

    def fit_sample(self, sample):
        two_stage = LeastSquares().solve_sample(sample)
        start = two_stage.solution
        gram = two_stage.moments.with_shift(start.shift).gram
        regressors = round_to_float64(start.regressors)
        instruments = (1 - self.k) * regressors + self.k * round_to_float64(start.basis)
        start_residual = round_to_float64(start.residual)
        # The inverse square root of the Jacobian gives coordinates in which the bread is the identity.
        eigenvalues, eigenvectors = np.linalg.eigh(instruments.T @ gram @ regressors)
        rotation = eigenvectors / np.sqrt(eigenvalues)
        step = (instruments @ rotation).T @ gram @ start_residual
        residual = start_residual - regressors @ rotation @ step
        solution = start._replace(
            coefficients=start.coefficients + start.to_coefficients @ rotation @ step,
            to_coefficients=start.to_coefficients @ rotation,
            theta=np.linalg.solve(rotation, start.theta) + step,
            regressors=regressors @ rotation,
            basis=instruments @ rotation,
            residual=residual,
            ss_residual=float(residual @ gram @ residual),
        )
        scores = two_stage._replace(solution=solution).build_score_model()
        return Estimate("k-class", scores, Predictor(solution), two_stage.moments, self.compute_statistics)

    def compute_statistics(self, estimate, run_wald_test):
        return {"nobs": estimate.nobs, "kappa": self.k}


@dataclass(frozen=True)
class UserSandwich(bh.CovarianceEstimator):
    """HC1, written as a user would write it."""

    name: str = "my sandwich"

    def compute_covariance(self, model):
        scores = model.compute_score_matrix()
        return bh.CovarianceEstimate(scores.T @ scores * model.nobs / model.df_residual, model.df_residual, self.name)


class EstimatorCase(NamedTuple):
    """An estimator, with the k, the weights and the fixed effects of its k-class formula."""

    method: str
    estimator: object
    formula: str
    k: float
    weights: str | None = None
    has_effects: bool = False


IV_FORMULA = "y ~ control | x ~ z1 + z2"
ESTIMATORS = {
    "ols": EstimatorCase("OLS", LeastSquares(), "y ~ control + x", 0),
    "wls": EstimatorCase("WLS", LeastSquares(), "y ~ control + x", 0, weights="weight"),
    "within": EstimatorCase("OLS", LeastSquares(), "y ~ control + x | year", 0, has_effects=True),
    "2sls": EstimatorCase("2SLS", LeastSquares(), IV_FORMULA, 1),
    "k-class": EstimatorCase("k-class", KClass(0.6), IV_FORMULA, 0.6),
}
PANEL = {"unit": "firm", "time": "year"}
COVARIANCES = {
    **{name: {"vcov": name} for name in ("classical", "HC0", "HC1", "HC2", "HC3")},
    **{name: {"vcov": name, "cluster": "firm"} for name in ("CR1", "CR2", "CR3")},
    "two-way": {"cluster": ["firm", "year"]},
    "bootstrap": {"vcov": bh.WildBootstrap(draws=99), "cluster": "firm", "seed": 1},
    "NeweyWest": {"vcov": bh.NeweyWest(lags=2), **PANEL},
    "DriscollKraay": {"vcov": bh.DriscollKraay(lags=2), "time": "year"},
    "Conley": {"vcov": bh.Conley("latitude", "longitude", cutoff=300)},
    "user": {"vcov": UserSandwich()},
}
LEAST_SQUARES_COVARIANCES = {"CR2", "CR3", "bootstrap"}
IN_MEMORY_COVARIANCES = {"CR2", "CR3", "NeweyWest", "Conley"}

for_each_estimator = pytest.mark.parametrize("case", ESTIMATORS.values(), ids=ESTIMATORS)


@pytest.fixture(scope="module")
def data():
    generator = np.random.default_rng(3)
    control, z1, z2, confounder, noise = generator.normal(size=(5, ROW_COUNT))
    x = z1 + 0.5 * z2 + confounder
    firm = np.arange(ROW_COUNT) // (ROW_COUNT // FIRM_COUNT)
    columns = {
        "y": 1 + control + 0.5 * x + confounder + noise * (1 + np.abs(control)),
        "control": control,
        "x": x,
        "z1": z1,
        "z2": z2,
        "firm": firm,
        "year": np.arange(ROW_COUNT) % (ROW_COUNT // FIRM_COUNT),
        "weight": generator.uniform(0.5, 2, ROW_COUNT),
        "latitude": generator.uniform(30, 50, FIRM_COUNT)[firm],
        "longitude": generator.uniform(0, 20, FIRM_COUNT)[firm],
    }
    return pl.DataFrame(columns)


@pytest.fixture(scope="module")
def partition_glob(data, tmp_path_factory):
    return write_partition_files(data, tmp_path_factory.mktemp("partitions"))


def fit_case(case, data, **options):
    return bh.Fit(fit_model(case.estimator, case.formula, data, weights=case.weights, **options))


def compute_reference(case, data, covariance_name):
    """Return the coefficients of control and x, their covariance and its degrees of freedom, by dense formulas."""
    constants = data.select("year").to_dummies().to_numpy() if case.has_effects else np.ones((ROW_COUNT, 1))
    root_weights = np.sqrt(data[case.weights].to_numpy()) if case.weights else np.ones(ROW_COUNT)
    X = np.column_stack([data["control"], data["x"], constants]) * root_weights[:, None]
    Z = np.column_stack([data["control"], data["z1"], data["z2"], constants]) * root_weights[:, None]
    y = data["y"].to_numpy() * root_weights
    instruments = (1 - case.k) * X + case.k * Z @ np.linalg.lstsq(Z, X)[0]
    bread = np.linalg.inv(instruments.T @ X)
    coefficients = bread @ instruments.T @ y
    residuals = y - X @ coefficients
    scores = instruments * residuals[:, None]
    df = ROW_COUNT - X.shape[1]
    if covariance_name == "classical":
        covariance = bread * (residuals @ residuals) / df
    elif covariance_name == "CR1":
        cluster_scores = data.select("firm").to_dummies().to_numpy().T @ scores
        correction = (ROW_COUNT - 1) / df * FIRM_COUNT / (FIRM_COUNT - 1)
        covariance = bread @ cluster_scores.T @ cluster_scores @ bread * correction
        df = FIRM_COUNT - 1
    else:
        covariance = bread @ scores.T @ scores @ bread * ROW_COUNT / df
    return coefficients[:2], covariance[:2, :2], df


@for_each_estimator
@pytest.mark.parametrize("covariance_name", ["classical", "HC1", "CR1", "user"])
def test_inference_matches_dense_formulas(case, covariance_name, data):
    fit = fit_case(case, data, **COVARIANCES[covariance_name])
    coefficients, covariance, df = compute_reference(case, data, covariance_name)
    errors = np.sqrt(covariance.diagonal())
    table = pl.concat(fit.tidy().filter(term=term) for term in ("control", "x"))
    assert_allclose(table["estimate"], coefficients)
    assert_allclose(table["std_error"], errors)
    assert_allclose(table["p_value"], 2 * stats.t.sf(np.abs(coefficients / errors), df), 1e-7)
    assert_allclose(fit.test("control", "x").statistic, coefficients @ np.linalg.solve(covariance, coefficients) / 2)
    assert_allclose(fit.margins("x")["std_error"], errors[1:])


@for_each_estimator
def test_every_estimator_supports_common_fit_members(case, data):
    fit = fit_case(case, data)
    assert fit.about.method == case.method
    assert str(fit).startswith(f"{case.method}: ")
    assert fit.glance()["nobs"].item() == fit.nobs == ROW_COUNT
    assert fit.notes == ()
    assert "control" in str(bh.table(fit))
    assert_allclose(fit.fitted + fit.residuals, data["y"])
    assert_allclose(fit.predict(data)["fitted"], fit.fitted)
    assert pickle.loads(pickle.dumps(fit)).tidy().equals(fit.tidy())


@for_each_estimator
@pytest.mark.parametrize("covariance_name", COVARIANCES)
def test_every_covariance_in_memory_streamed_and_saved(case, covariance_name, data, partition_glob, tmp_path):
    options = COVARIANCES[covariance_name]
    is_least_squares = isinstance(case.estimator, LeastSquares)
    if covariance_name in LEAST_SQUARES_COVARIANCES and not is_least_squares:
        with pytest.raises(bh.BetahatError, match=f"does not apply to a {case.method} fit"):
            fit_case(case, data, **options)
        return
    fit = fit_case(case, data, **options)
    assert (fit.tidy()["std_error"] > 0).all(ignore_nulls=False)
    assert_equivalent_fits(fit_case(case, data).with_vcov(**options), fit)

    fit_stream = partial(fit_case, case, partition_glob, read_options={"stream": True}, **options)
    if covariance_name in IN_MEMORY_COVARIANCES or (covariance_name == "bootstrap" and case.has_effects):
        with pytest.raises(bh.BetahatError, match="stream=False"):
            fit_stream()
    else:
        assert_allclose(fit_stream().tidy().drop("term"), fit.tidy().drop("term"), 1e-7)

    path = tmp_path / "fit.json"
    fit.save(path)
    assert_equivalent_fits(bh.load(path), fit)
    assert str(bh.load(path)) == str(fit)


@pytest.mark.parametrize(
    "operation",
    [
        lambda fit: fit.geometry,
        lambda fit: fit.r_squared,
        lambda fit: fit.influence(),
        lambda fit: fit.diagnostics(),
        lambda fit: fit.explain(),
        lambda fit: fit.partial("x"),
        lambda fit: fit.summary("stata"),
    ],
)
def test_least_squares_operations_reject_other_estimators(operation, data):
    with pytest.raises(bh.BetahatError, match="does not apply to a k-class fit"):
        operation(fit_case(ESTIMATORS["k-class"], data))


@pytest.fixture(params=[*ESTIMATORS, "Fama-MacBeth"])
def method_and_result(request, data):
    if request.param == "Fama-MacBeth":
        return request.param, bh.fama_macbeth("y ~ control + x", data, time="year")
    case = ESTIMATORS[request.param]
    return case.method, fit_case(case, data)


def test_result_members_are_consistent(method_and_result):
    _, result = method_and_result
    assert isinstance(result, CoefficientResult)
    table = result.tidy()
    assert table["term"].to_list() == result.terms
    assert table["estimate"].to_list() == list(result.coef.values())
    assert table["std_error"].to_list() == list(result.std_error.values())
    assert table["p_value"].to_list() == list(result.p_value.values())
    assert (result.tidy(0.5)["conf_low"] > table["conf_low"]).all()
    assert_allclose(np.sqrt(result.vcov.diagonal()), table["std_error"])
    assert_allclose(result.test("x").p_value, result.p_value["x"])
    assert result.glance()["nobs"].item() == ROW_COUNT
    assert result.notes == ()
    assert pickle.loads(pickle.dumps(result)).tidy().equals(table)


def test_result_is_displayed_under_its_method_name(method_and_result, data):
    method, result = method_and_result
    assert repr(result).startswith(f"{method}: ")
    assert f"{method}: " in result._repr_html_()
    table = bh.table(result, bh.ols("y ~ x", data, weights="weight"))
    assert ["Estimator", method, "WLS"] in [line.split() for line in str(table).splitlines()]
    assert table.frame.filter(model="(1)").drop("model").equals(result.tidy())


def test_coefficient_plot_shows_result_estimates(method_and_result):
    _, result = method_and_result
    axes = bh.plot_coefficients(result, ax=Figure().subplots())
    expected = [result.coef[label.get_text()] for label in axes.get_yticklabels()]
    assert len(expected) == 2
    assert expected in [list(line.get_xdata()) for line in axes.lines]


def test_other_estimator_reports_no_least_squares_statistics(data):
    fit = fit_case(ESTIMATORS["k-class"]._replace(formula="y ~ 0 + control | x ~ z1 + z2"), data)
    text = str(bh.table(fit))
    assert "Instrumented x with z1 and z2." in text
    assert not any(label in text for label in ("R²", "OLS", "2SLS", "First-stage F"))
    axes = fit.plot("coefficients", ax=Figure().subplots())
    assert [label.get_text() for label in axes.get_yticklabels()] == fit.terms


def compute_fama_macbeth_reference(data, lags):
    """Return the mean coefficients of y ~ control + x over the years, and their Newey-West covariance."""
    yearly_coefficients = []
    for rows in data.sort("year").partition_by("year"):
        X = np.column_stack([np.ones(len(rows)), rows["control"], rows["x"]])
        yearly_coefficients.append(np.linalg.solve(X.T @ X, X.T @ rows["y"].to_numpy()))
    means = np.mean(yearly_coefficients, axis=0)
    deviations = yearly_coefficients - means
    years = np.arange(YEAR_COUNT)
    bartlett_weights = np.maximum(1 - np.abs(years[:, None] - years) / (lags + 1), 0)
    return means, deviations.T @ bartlett_weights @ deviations / (YEAR_COUNT * (YEAR_COUNT - 1))


@pytest.mark.parametrize("lags", [0, 2])
def test_fama_macbeth_wald_tests_match_direct_formula(lags, data):
    result = bh.fama_macbeth("y ~ control + x", data, time="year", lags=lags)
    means, covariance = compute_fama_macbeth_reference(data, lags)
    intercept, control, x = means
    ratio_gradient = [0, 1 / x, -control / x**2]
    cases = [
        (["control = x"], [control - x], [[0, 1, -1]]),
        (["control = 1", "control + 2*x = 3"], [control - 1, control + 2 * x - 3], [[0, 1, 0], [0, 1, 2]]),
        (["control / x = 2"], [control / x - 2], [ratio_gradient]),
        (["control / x = 2", "(Intercept) = 1"], [control / x - 2, intercept - 1], [ratio_gradient, [1, 0, 0]]),
    ]
    for restrictions, discrepancies, jacobian in cases:
        restriction_count = len(restrictions)
        restriction_covariance = jacobian @ covariance @ np.transpose(jacobian)
        expected_f = discrepancies @ np.linalg.solve(restriction_covariance, discrepancies) / restriction_count
        test = result.test(restrictions)
        assert (test.df, test.df2) == (restriction_count, YEAR_COUNT - 1)
        assert_allclose(test.statistic, expected_f)
        assert_allclose(test.p_value, stats.f.sf(expected_f, restriction_count, YEAR_COUNT - 1))
        assert_allclose(test.tidy()["std_error"], np.sqrt(restriction_covariance.diagonal()))


def test_fama_macbeth_test_uses_minimum_df_of_involved_terms(data):
    year = pl.col("year")
    firm = pl.col("firm")
    sector = pl.when(firm < 5, year < 4).then(pl.lit("b")).when(firm > 25, year == 0).then(pl.lit("c"))
    data = data.with_columns(sector=sector.otherwise(pl.lit("a")), duplicate=pl.col("x"))
    result = bh.fama_macbeth("y ~ x + duplicate + sector", data, time="year")
    assert result.test("x").df2 == YEAR_COUNT - 1
    assert_allclose(result.test("x").p_value, result.p_value["x"])
    assert result.test("x", "sector[b]").df2 == 3
    assert_allclose(result.test("sector[b]").p_value, result.p_value["sector[b]"])
    assert result.test("sector").statistic is None  # sector[c] has one period, and so no variance
    with pytest.raises(bh.BetahatError, match="duplicate was dropped"):
        result.test("duplicate")


def test_fama_macbeth_joint_test_detects_singularity_in_any_units(data):
    expected = bh.fama_macbeth("y ~ control + x", data, time="year").test("control", "x").statistic
    rescaled = bh.fama_macbeth("y ~ control + x", data.with_columns(pl.col("x") * 1e9), time="year")
    assert_allclose(rescaled.test("control", "x").statistic, expected)
    two_periods = bh.fama_macbeth("y ~ control + x", data, time="year", where="year < 2")
    assert two_periods.test("control", "x").statistic is None


def test_estimator_supplies_glance(data):
    fit = fit_case(ESTIMATORS["k-class"], data)
    assert fit.glance().to_dicts() == [{"nobs": ROW_COUNT, "kappa": 0.6}]
    assert "R²" not in str(fit)


def test_predictions_apply_inverse_link(data):
    linear_fit = fit_case(ESTIMATORS["k-class"], data)
    estimate = linear_fit.result.estimate
    estimate = estimate._replace(predictor=Predictor(estimate.solution, np.exp))
    fit = bh.Fit(linear_fit.result._replace(estimate=estimate))
    expected = np.exp(linear_fit.fitted.to_numpy())
    assert_allclose(fit.fitted, expected)
    assert_allclose(fit.predict(data)["fitted"], expected)
    for operation in (fit.margins, partial(fit.predict, interval="confidence")):
        with pytest.raises(bh.BetahatError, match="nonlinear link"):
            operation()


def test_user_covariance_in_public_functions(data):
    data = data.with_columns(pl.when(pl.col("firm") > 1).then("x"))
    formulas = ["y ~ x + factor(year)", "y ~ x + poly(control, 2)"]
    for formula, fit in zip(formulas, bh.ols_many(formulas, data, vcov=UserSandwich()), strict=True):
        expected = bh.ols(formula, data, vcov="HC1")
        assert fit.about.covariance == "my sandwich"
        assert_equivalent_fits(fit, expected)
        assert_equivalent_fits(bh.ols(formula, data, vcov=UserSandwich()), expected)


def test_saved_user_covariance_named_classical_keeps_its_matrix(data, tmp_path):
    fit = bh.ols("y ~ control + x", data, vcov=UserSandwich("classical"))
    fit.save(tmp_path / "fit.json")
    assert_equivalent_fits(bh.load(tmp_path / "fit.json"), fit)


def test_invalid_user_covariances_are_rejected(data):
    class WrongShape(bh.CovarianceEstimator):
        def compute_covariance(self, model):
            return bh.CovarianceEstimate(np.eye(5), 10, "wrong shape")

    with pytest.raises(bh.BetahatError, match=r"WrongShape.compute_covariance must return .* shape \(2, 2\)"):
        bh.ols("y ~ x", data, vcov=WrongShape())
    with pytest.raises(bh.BetahatError, match=r"Pass vcov=UserSandwich\(\)"):
        bh.ols("y ~ x", data, vcov=UserSandwich)
    with pytest.raises(bh.BetahatError, match="does not go with cluster="):
        bh.ols("y ~ x", data, vcov=UserSandwich(), cluster="firm")
    with pytest.raises(bh.BetahatError):
        bh.ols_by("y ~ x", data, by="year", vcov=UserSandwich())
