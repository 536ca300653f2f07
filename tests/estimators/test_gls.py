"""Random effects against plm; Prais-Winsten and FGLS against the textbook; and all three against dense GLS."""

import pickle
from functools import partial

import numpy as np
import polars as pl
import pytest
from matplotlib.figure import Figure
from streaming import assert_equivalent_fits, write_partition_files
from support import REPOSITORY_ROOT, assert_allclose, load_json_fixture, load_wooldridge

import betahat as bh

FORMULA = "y ~ x + size"
PANEL = {"unit": "firm", "time": "year"}
for_each_estimator = pytest.mark.parametrize("name", ["random_effects", "prais_winsten", "fgls"])


@pytest.fixture(scope="module")
def panel():
    """An unbalanced panel in random order, with gaps and a firm that has one row."""
    generator = np.random.default_rng(11)
    firm, year = np.divmod(np.arange(240), 8)
    x = np.round(1024 * (generator.normal(size=240) + generator.normal(size=30)[firm])) / 1024
    size = generator.integers(0, 9, 30)[firm]
    error = generator.normal(size=30)[firm] + generator.normal(size=240) * np.exp(0.2 * x)
    columns = {"y": 1 + x + size + error, "x": x, "size": size, "firm": firm, "year": year}
    columns |= {"weight": generator.uniform(0.5, 3, 240), "count": generator.integers(0, 4, 240)}
    return pl.DataFrame(columns)[generator.permutation(233)[:190].tolist()].filter(pl.col("firm") != 4)


def fit_panel(name, data, formula=FORMULA, **options):
    return getattr(bh, name)(formula, data, **(PANEL | options))


def get_diagnostic(fit, test):
    return fit.diagnostics().row(by_predicate=pl.col("test") == test, named=True)


@pytest.mark.parametrize("case", load_json_fixture("panels"), ids=lambda case: case["dataset"])
def test_random_effects_and_panel_tests_match_plm(case):
    name = case["dataset"]
    data = pl.read_csv(REPOSITORY_ROOT / "tests/fixtures/grunfeld.csv") if name == "grunfeld" else load_wooldridge(name)
    unit = case["unit"]
    if case["is_subset"]:
        data = data.filter(pl.int_range(1, pl.len() + 1) ** 2 % 1009 % 9 != 0)
    options = {"unit": unit, "time": "year"}
    fit = bh.random_effects(case["formula"], data, **options)
    assert_allclose(fit.tidy()["estimate"], case["coefficients"], 1e-7)
    assert_allclose(fit.tidy()["std_error"], case["classical"], 1e-7)
    assert_allclose(fit.with_vcov("HC1").tidy()["std_error"], case["HC1"], 1e-7)
    assert_allclose(fit.with_vcov(cluster=unit).tidy()["std_error"], case["clustered"], 1e-7)
    glance = fit.glance().row(0, named=True)
    assert_allclose([glance["sigma_e"], glance["sigma_u"]], case["sigma"], 1e-7)
    assert_allclose([glance.get(key, glance["theta"]) for key in ("theta_min", "theta_max")], case["theta"], 1e-7)
    assert_allclose(get_diagnostic(fit, "Breusch-Pagan LM")["statistic"], case["lagrange_multiplier"], 1e-7)
    assert_allclose(get_diagnostic(fit, "Hausman")["statistic"], case["hausman"], 1e-7)
    if "NA" in case["cd"]:  # plm has no result if a unit's residuals are constant
        return
    within = bh.ols(f"{case['formula']} | {unit}", data, **options)
    fits = (fit, within, bh.ols(case["formula"], data, **options))
    assert_allclose([get_diagnostic(fit, "Pesaran CD")["statistic"] for fit in fits], case["cd"], 1e-7)


def test_textbook_examples():
    fit = bh.prais_winsten("inf ~ unem", load_wooldridge("phillips"), time="year", where="year <= 1996")
    actual = [fit.coef["unem"], fit.std_error["unem"], fit.glance()["rho"].item()]
    assert_allclose(actual, [-0.7157, 0.3135, 0.7805], atol=5e-5)
    fit = bh.fgls("cigs ~ lincome + lcigpric + educ + age + agesq + restaurn", load_wooldridge("smoke"))
    assert_allclose([fit.coef["restaurn"], fit.std_error["restaurn"]], [-3.46, 0.80], atol=5e-3)
    assert_allclose(fit.r_squared, 0.1134, atol=5e-5)


def build_error_covariance(name, data, weights, X, residuals):
    """Return the covariance of the errors up to σ², by dense formulas. `residuals` are those of the GLS fit."""
    y = data["y"].to_numpy()
    roots = np.sqrt(weights)
    is_same_unit = np.equal.outer(data["firm"].to_numpy(), data["firm"].to_numpy())
    weighted_X = X * roots[:, None]

    def compute_annihilator(projection):
        return projection - projection @ weighted_X @ np.linalg.pinv(projection @ weighted_X, rtol=1e-10)

    if name == "fgls":
        log_squares = np.log((compute_annihilator(np.eye(len(y))) @ (y * roots)) ** 2)
        return np.diag(np.exp(X @ np.linalg.lstsq(X, log_squares)[0]) / weights)
    if name == "prais_winsten":
        gaps = np.subtract.outer(data["year"].to_numpy(), data["year"].to_numpy())
        current, lagged = ((residuals * roots)[rows] for rows in np.nonzero(is_same_unit & (gaps == 1)))
        rho = current @ lagged / (lagged @ lagged)
        return is_same_unit * rho ** np.abs(gaps) / (1 - rho**2) / np.outer(roots, roots)
    effect_covariance = is_same_unit * np.outer(roots, roots)
    between_projection = effect_covariance / (is_same_unit @ weights)
    forms = [compute_annihilator(np.eye(len(y)) - between_projection), compute_annihilator(between_projection)]
    expectations = [[form.trace(), (form @ effect_covariance).trace()] for form in forms]
    variances = np.linalg.solve(expectations, [(y * roots) @ form @ (y * roots) for form in forms])
    return np.diag(1 / weights) + is_same_unit * variances[1] / variances[0]


@for_each_estimator
@pytest.mark.parametrize("weight_column", [None, "weight"])
def test_estimates_match_dense_gls(name, weight_column, panel, kernels):
    fit = fit_panel(name, panel, weights=weight_column)
    X = np.column_stack([np.ones(panel.height), panel["x"], panel["size"]])
    y = panel["y"].to_numpy()
    weights = panel[weight_column].to_numpy() if weight_column else np.ones(panel.height)
    error_covariance = build_error_covariance(name, panel, weights, X, fit.residuals.to_numpy())
    precision = np.linalg.inv(error_covariance)
    bread = np.linalg.inv(X.T @ precision @ X)
    coefficients = bread @ X.T @ precision @ y
    residuals = y - X @ coefficients
    df = panel.height - 3
    dispersion = residuals @ precision @ residuals / df
    assert_allclose(fit.tidy()["estimate"], coefficients)
    assert_allclose(fit.tidy()["std_error"], np.sqrt(dispersion * bread.diagonal()))
    assert_allclose(fit.residuals, residuals, atol=1e-9)
    assert_allclose(fit.predict(panel)["fitted"], X @ coefficients)
    assert_allclose(fit.glance()["f_statistic"].item(), fit.test("x", "size").statistic)

    scores = panel.select("firm").to_dummies().to_numpy().T @ (X * (precision @ residuals)[:, None]) @ bread
    correction = (panel.height - 1) / df * len(scores) / (len(scores) - 1)
    assert_allclose(fit.with_vcov(cluster="firm").tidy()["std_error"], np.sqrt(correction * (scores**2).sum(0)))
    scale = fit.glance()["sigma_e"].item() ** 2 if name == "random_effects" else dispersion
    variances = dispersion * np.vecdot(X @ bread, X) + scale * error_covariance.diagonal()
    assert_allclose(fit.predict(panel, interval="prediction")["std_error"], np.sqrt(variances))


@pytest.mark.parametrize(
    "options",
    [
        {"vcov": "HC3"},
        {"vcov": "CR2", "cluster": "firm"},
        {"vcov": "CR3", "cluster": "firm"},
        {"vcov": bh.WildBootstrap(draws=99), "cluster": "firm"},
        {"cluster": ["firm", "year"]},
        {"vcov": "NeweyWest"},
        {"vcov": "DriscollKraay"},
    ],
)
def test_covariances_are_those_of_the_quasi_demeaned_regression(options, panel):
    fit = fit_panel("random_effects", panel, **options)
    expected = bh.ols("y ~ 0 + constant + x + size", quasi_demean(panel, fit), **PANEL, **options)
    assert_allclose(fit.tidy().drop("term"), expected.tidy().drop("term"), 1e-7)


def quasi_demean(data, fit):
    """Transform the model's columns and a constant, and add the transformed unit mean of x."""
    glance = fit.glance().row(0, named=True)
    scale = 1 / (1 + pl.len().over("firm") * (glance["sigma_u"] / glance["sigma_e"]) ** 2).sqrt()
    columns = pl.col("y", "x", "size")
    mean_x = scale * pl.col("x").mean().over("firm")
    return data.with_columns(columns - (1 - scale) * columns.mean().over("firm"), constant=scale, mean_x=mean_x)


def test_mundlak_test_is_the_clustered_test_of_the_unit_means(panel):
    fit = fit_panel("random_effects", panel)
    expected = bh.ols("y ~ 0 + constant + x + size + mean_x", quasi_demean(panel, fit), cluster="firm").test("mean_x")
    row = get_diagnostic(fit, "Mundlak")
    assert_allclose(
        [row["statistic"], row["df2"], row["p_value"]], [expected.statistic, expected.df2, expected.p_value]
    )


def test_mundlak_test_matches_plm_after_the_small_sample_factor():
    """The expected value is from phtest(inv ~ value + capital, Grunfeld, method = "aux", vcov = vcovHC)."""
    fit = bh.random_effects("inv ~ value + capital", REPOSITORY_ROOT / "tests/fixtures/grunfeld.csv", unit="firm")
    assert_allclose(get_diagnostic(fit, "Mundlak")["statistic"] * 2 * (10 / 9) * (199 / 195), 8.29983661683412)


def test_period_dummies_count_for_no_df_and_invalidate_the_cd_test():
    formula = "lwage ~ educ + married + union + factor(year)"
    fit = bh.random_effects(formula, load_wooldridge("wagepan"), unit="nr", time="year")
    assert get_diagnostic(fit, "Hausman")["df"] == get_diagnostic(fit, "Mundlak")["df"] == 2
    assert "df omits 7 terms" in get_diagnostic(fit, "Hausman")["note"]
    assert get_diagnostic(fit, "Pesaran CD")["p_value"] is None


@for_each_estimator
def test_cd_test_detects_period_dummies_in_an_unbalanced_panel(name, panel):
    assert get_diagnostic(fit_panel(name, panel), "Pesaran CD")["p_value"] is not None
    assert get_diagnostic(fit_panel(name, panel, FORMULA + " + factor(year)"), "Pesaran CD")["p_value"] is None


@for_each_estimator
@pytest.mark.parametrize(
    ("dummy", "options"),
    [
        ("is_first", {"vcov": "HC1"}),
        ("is_first", {"vcov": "HC3"}),
        ("is_first", {"vcov": "NeweyWest"}),
        ("I(year == 3)", {"cluster": "year"}),
        ("I(year == 3)", {"cluster": "year", "vcov": "CR2"}),
        ("I(year == 3)", {"vcov": "DriscollKraay"}),
        ("I(firm == 3)", {"cluster": "firm"}),
    ],
)
def test_dummy_of_one_row_or_cluster_has_no_standard_error(name, dummy, options, panel):
    data = panel.with_columns(is_first=pl.int_range(pl.len()) == 0, y=pl.col("y") * 1e9)
    fit = fit_panel(name, data, f"{FORMULA} + {dummy}", **options)
    assert fit.tidy()["std_error"].is_null().to_list() == [False, False, False, True]
    assert sum(note.startswith("No standard error") for note in fit.notes) == 1


@pytest.mark.parametrize("name", ["random_effects", "prais_winsten"])
def test_lagged_outcome_has_a_note(name, panel):
    assert any("lagged outcome" in note for note in fit_panel(name, panel, "y ~ lag(y) + x").notes)
    assert not any("lagged outcome" in note for note in fit_panel(name, panel, "y ~ lag(x)").notes)


@pytest.mark.parametrize("name", ["random_effects", "prais_winsten"])
def test_with_vcov_rejects_another_unit(name, panel):
    with pytest.raises(bh.BetahatError, match="depend on unit="):
        fit_panel(name, panel).with_vcov("DriscollKraay", unit="size")


def test_fgls_does_not_overflow_with_extreme_units(panel):
    fit = bh.fgls(FORMULA, panel.with_columns(pl.col("y") * 1e-100, pl.col("x") * 1e100))
    assert_allclose(fit.coef["size"] * 1e100, bh.fgls(FORMULA, panel).coef["size"])


@for_each_estimator
def test_estimates_are_invariant_to_order_offsets_and_unused_rows(name, panel):
    expected = fit_panel(name, panel, vcov="HC1").tidy()[1:].drop("term")
    unused = panel[:3].with_columns(y=None, firm=pl.Series([4, 0, None]), year=99)
    changed = pl.concat([unused, panel.sort("firm", "year")], how="vertical_relaxed").with_columns(
        pl.col("x") + 2**32, pl.col("firm").cast(pl.String), double=2 * pl.col("size")
    )
    fit = fit_panel(name, changed, FORMULA + " + double", vcov="HC1")
    assert_allclose(fit.tidy()[1:3].drop("term"), expected, 1e-7)
    assert fit.coef["double"] is None or np.isnan(fit.coef["double"])
    assert pickle.loads(pickle.dumps(fit)).with_vcov("HC1").tidy().equals(fit.tidy())


@pytest.mark.parametrize("name", ["random_effects", "fgls"])
def test_frequency_weights_and_streams_equal_the_expanded_data(name, panel, tmp_path):
    estimate = partial(getattr(bh, name), "y ~ x + factor(year)", unit="firm", vcov="HC1")
    expected = estimate(panel[np.arange(panel.height).repeat(panel["count"].to_numpy()).tolist()])
    for data in (panel, write_partition_files(panel, tmp_path)):
        fit = estimate(data, frequency_weights="count", stream=isinstance(data, str) or None)
        assert_allclose(fit.tidy().drop("term"), expected.tidy().drop("term"), 1e-8)
        assert_allclose(fit.glance(), expected.glance(), 1e-8)
        if name == "random_effects":
            assert_allclose(fit.diagnostics()["statistic"][:3], expected.diagnostics()["statistic"][:3], 1e-8)


@for_each_estimator
def test_blocks_do_not_change_the_estimates(name, panel, monkeypatch):
    expected = fit_panel(name, panel, cluster="firm", weights="weight")
    monkeypatch.setattr("betahat.design.sample.BLOCK_ROWS", 32)
    monkeypatch.setattr("betahat.linalg.block.CHUNK_ELEMENTS", 1)
    monkeypatch.setattr("betahat.linalg.block.MIN_CHUNK_ROWS", 7)
    assert_equivalent_fits(fit_panel(name, panel, cluster="firm", weights="weight"), expected, 1e-9)


def test_negative_unit_variance_gives_pooled_ols(panel):
    data = panel.with_columns(pl.col("y", "x") - pl.col("y", "x").mean().over("firm"))
    fit = bh.random_effects("y ~ x", data, unit="firm")
    assert "set to 0" in fit.notes[0]
    assert_allclose(fit.tidy().drop("term")[1], bh.ols("y ~ x", data).tidy().drop("term")[1])


def test_fgls_omits_zero_residuals_from_the_variance_regression(panel):
    fit = bh.fgls(FORMULA + " + first", panel.with_columns(first=pl.int_range(pl.len()) == 0))
    assert fit.notes[0] == "The regression of log û² omits 1 row with a residual of zero."
    assert fit.tidy()["std_error"].is_null().to_list() == [False, False, False, True]
    assert_allclose(fit.tidy()["estimate"][:3], bh.fgls(FORMULA, panel[1:]).tidy()["estimate"])


@pytest.mark.parametrize(
    ("name", "formula", "options", "message"),
    [
        ("random_effects", FORMULA, {"unit": None}, "needs unit="),
        ("random_effects", FORMULA, {"unit": "weight"}, "no residual variation is left within weight"),
        ("random_effects", "y ~ x + factor(firm)", {}, "fit the means of firm perfectly"),
        ("random_effects", "y ~ x | year", {}, r"factor\(year\)"),
        ("prais_winsten", FORMULA, {"client": None}, "There is no option client=. Choose from"),
        ("fgls", "y ~ 1 | x ~ size", {}, "takes no instruments"),
        ("fgls", "I(2 * x) ~ x", {}, "The fit is perfect"),
        ("prais_winsten", FORMULA, {"time": None}, "Pass time="),
        ("prais_winsten", FORMULA, {"unit": None}, "duplicates in time"),
        ("prais_winsten", FORMULA, {"where": "year == 1"}, "every unit has a single row"),
        ("prais_winsten", FORMULA, {"frequency_weights": "count"}, "repeat a row within one period"),
        ("prais_winsten", "exp(year) ~ x", {}, "not stationary"),
    ],
)
def test_invalid_requests_name_the_cause(name, formula, options, message, panel):
    with pytest.raises(bh.BetahatError, match=message):
        fit_panel(name, panel, formula, **options)


def test_autocorrelation_plot_follows_time_within_units(panel):
    def draw_autocorrelations(fit, **options):
        return fit.plot("autocorrelation", ax=Figure().add_subplot(), lags=3, **options).lines[0].get_ydata()

    series = bh.ols("inf ~ unem", load_wooldridge("phillips"))
    residuals = series.residuals.to_numpy()
    expected = [residuals[lag:] @ residuals[:-lag] / (residuals @ residuals) for lag in (1, 2, 3)]
    assert_allclose(draw_autocorrelations(series), expected)

    fit = fit_panel("prais_winsten", panel)
    rows = panel.with_columns(u=(fit.residuals - fit.residuals.mean()) / fit.residuals.std(ddof=0))
    pairs = rows.join(rows.with_columns(pl.col("year") + 2), on=["firm", "year"])
    assert_allclose(draw_autocorrelations(fit)[1], pairs["u"].dot(pairs["u_right"]) / (pairs.height + 2))
    assert abs(draw_autocorrelations(fit, whitened=True)[0]) < draw_autocorrelations(fit)[0]


@pytest.mark.parametrize("weight", [1e-3, 1e3])
def test_rho_does_not_depend_on_the_scale_of_the_weights(weight):
    data = load_wooldridge("wagepan").with_columns(w=weight)
    unweighted = bh.random_effects("lwage ~ union", data, unit="nr").glance()
    expected = unweighted["sigma_u"] ** 2 / (unweighted["sigma_u"] ** 2 + unweighted["sigma_e"] ** 2)
    assert_allclose(bh.random_effects("lwage ~ union", data, unit="nr", weights="w").glance()["rho"], expected)
