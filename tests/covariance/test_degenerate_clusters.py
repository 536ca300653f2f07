"""A term that depends on one cluster, period, location or row has a null standard error, and no other term does.

The expected terms are those that a dense design matrix no longer identifies once some cluster is removed.
"""

import numpy as np
import polars as pl
import pytest
import reference_covariances as slow
from streaming import write_partition_files
from support import assert_allclose, load_wooldridge

import betahat as bh
from betahat.covariance.degenerate import bisection
from betahat.errors import format_list

CLUSTERED = [None, "CR2", "CR3", bh.WildBootstrap(99)]
INFERENCE_COLUMNS = ["std_error", "statistic", "p_value", "conf_low", "conf_high"]


def get_null_terms(fit):
    """Also asserts that the inference columns, `vcov` and the notes agree."""
    nulls = fit.tidy().drop_nulls("estimate").select("term", pl.col(INFERENCE_COLUMNS).is_null())
    assert all(nulls[name].equals(nulls["std_error"]) for name in INFERENCE_COLUMNS)
    assert np.isnan(fit.vcov.diagonal()).tolist() == fit.tidy()["std_error"].is_null().to_list()
    terms = nulls.filter("std_error")["term"].to_list()
    assert any(note.startswith("No standard error for") for note in fit.notes) == bool(terms)
    return terms


def simulate_panel(seed, state_count=12, year_count=8):
    """No regressor affects y. `rate` changes in one state, `shared` in two, and `spike` in one row."""
    rng = np.random.default_rng(seed)
    state, year = np.indices((state_count, year_count)).reshape(2, -1)
    treated, other = rng.choice(state_count, 2, replace=False)
    is_late = year >= year_count // 2
    y, x, z = rng.normal(size=(3, len(state)))
    baseline = rng.uniform(2, 8, state_count)[state] + rng.uniform(0, 1, year_count)[year]
    columns = {
        "y": y,
        "x": x,
        "z": x + z,
        "state": state,
        "year": year,
        "group": 0 * state,
        "latitude": 3.0 * state,
        "longitude": 0.0 * state,
        "weight": rng.uniform(0.5, 2, len(state)),
        "count": rng.integers(1, 4, len(state)),
        "dummy": 1.0 * (state == treated),
        "rate": baseline + (state == treated) * is_late,
        "shared": baseline + np.isin(state, [treated, other]) * is_late,
        "spike": baseline + (state == treated) * (year == 2),
        "impulse": 1.0 * (state == treated) * (year == 2),
    }
    return pl.DataFrame(columns).sample(fraction=1, shuffle=True, seed=seed)


@pytest.mark.parametrize("vcov", CLUSTERED)
@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize(
    "terms",
    [
        "x + factor(state)",
        "factor(state)",
        "x + factor(firm) + factor(year)",
        "x + x:factor(state)",
        "x + (state != 2) + (state < 2)",
        "x + factor(year)",
        "x + poly(state, 4)",
    ],
)
def test_null_terms_are_those_unidentified_without_a_cluster(panel, terms, weights, vcov):
    fit = bh.ols(f"y ~ {terms}", panel, cluster="state", vcov=vcov, weights=weights)
    is_expected = slow.find_single_cluster_coefficients(
        bh.ols(f"y ~ {terms}", panel).geometry.X, panel["state"].to_numpy()
    )
    expected = np.array(fit.terms)[is_expected].tolist()
    assert get_null_terms(fit) == expected
    assert not expected or f"No standard error for {format_list(expected)}: " in " ".join(fit.notes)


STATE_COVARIANCES = [
    *({"cluster": "state", "vcov": vcov} for vcov in CLUSTERED),
    {"cluster": "state", "weights": "weight"},
    {"cluster": "state", "frequency_weights": "count"},
    {"cluster": ["year", "state"]},
    {"vcov": "DK", "time": "state"},
    {"vcov": bh.Conley("latitude", "longitude", 400, "bartlett")},
]


@pytest.mark.parametrize(("seed", "options"), [*enumerate(STATE_COVARIANCES)], ids=str)
def test_one_treated_cluster_has_no_p_value(seed, options):
    data = simulate_panel(seed)
    for formula, expected in {
        "y ~ x + dummy": ["dummy"],
        "y ~ x + dummy | year": ["dummy"],
        "y ~ x + rate | state + year": ["rate"],
        "y ~ x + rate | state[year] + year": ["rate"],
        "y ~ x + rate + factor(year) | state": None,
        "y ~ x + rate + factor(state) + factor(year)": None,
        "y ~ rate | state + year | x ~ z": ["rate"],
        "y ~ x + shared | state + year": [],
    }.items():
        null_terms = get_null_terms(bh.ols(formula, data, **options))
        assert null_terms == expected or (expected is None and "rate" in null_terms and "x" not in null_terms)


@pytest.mark.parametrize("seed", range(30))
def test_absorbed_effects_agree_with_dense_rank(seed, monkeypatch):
    """Unbalanced designs with sparse regressors, half of them large enough to be subsampled first."""
    monkeypatch.setattr(bisection, "SUBSAMPLE_ROWS", 30 if seed % 2 else 1000)
    rng = np.random.default_rng(seed)
    cluster = rng.choice(9, 150, p=rng.dirichlet(np.full(9, 2)))
    first = rng.integers(0, 12, 150) if seed % 3 else 2 * cluster + rng.integers(0, 2, 150)
    second = rng.integers(0, 5, 150)
    supports = [np.isin(cluster, rng.choice(9, size)) for size in (1, 1, 2, 3, 9)]
    sparse = np.column_stack([support * rng.normal(size=150) for support in supports])
    mixing = np.eye(5) + np.triu(rng.random((5, 5)) < 0.2, 1)
    regressors = sparse @ mixing + rng.normal(size=(18, 5))[first] + rng.normal(size=(5, 5))[second]
    data = dict(zip("abcde", regressors.T, strict=True))
    data |= {"y": rng.normal(size=150), "first": first, "second": second, "cluster": cluster}
    data |= {"weight": np.where(cluster == cluster[0], 1000.0, 1.0)}
    fit = bh.ols("y ~ a + b + c + d + e | first + second", data, cluster="cluster", weights="weight")
    is_estimated = fit.tidy()["estimate"].is_not_null().to_numpy()
    design = np.hstack([regressors[:, is_estimated], np.eye(18)[first], np.eye(5)[second]])
    is_expected = slow.find_single_cluster_coefficients(design, cluster)[: is_estimated.sum()]
    assert get_null_terms(fit) == np.array(fit.terms)[is_estimated][is_expected].tolist()


@pytest.mark.parametrize("seed", range(6))
def test_sparse_effects_agree_with_dense_rank(seed, kernels):
    """Without half of the clusters, most rows or all of them are singletons."""
    rng = np.random.default_rng(seed)
    worker = np.arange(150) // 3
    firm = rng.integers(0, 60 + 5 * seed, 150)
    regressors = rng.normal(size=(150, 3)) * np.column_stack([firm >= 0, firm % 4 == 0, firm % 20 == 0])
    data = dict(zip("abc", regressors.T, strict=True)) | {"y": rng.normal(size=150), "worker": worker, "firm": firm}
    fit = bh.ols("y ~ a + b + c | worker + firm", data, cluster="firm", singletons="keep")
    is_estimated = fit.tidy()["estimate"].is_not_null().to_numpy()
    design = np.hstack([regressors[:, is_estimated], np.eye(50)[worker], np.eye(90)[firm]])
    is_expected = slow.find_single_cluster_coefficients(design, firm)[: is_estimated.sum()]
    assert get_null_terms(fit) == np.array(fit.terms)[is_estimated][is_expected].tolist()


@pytest.mark.parametrize("state_count", [12, 1500])
@pytest.mark.parametrize("stream", [False, True])
def test_null_terms_are_detected_below_and_above_subsample_size(state_count, stream, tmp_path):
    data = simulate_panel(0, state_count).with_columns(name=pl.format("s{}", "state"), id=pl.col("state") + 2**60)
    source = {"data": write_partition_files(data, tmp_path), "stream": True} if stream else {"data": data}
    for cluster in ("name", "id"):
        assert get_null_terms(bh.ols("y ~ x + rate | state + year", cluster=cluster, **source)) == ["rate"]
        assert get_null_terms(bh.ols("y ~ x + shared | state + year", cluster=cluster, **source)) == []
        assert get_null_terms(bh.ols("y ~ x + dummy", cluster=cluster, **source)) == ["dummy"]
    assert get_null_terms(bh.ols("y ~ x + spike + shared | state + year", vcov="HC1", **source)) == ["spike"]
    assert get_null_terms(bh.ols("y ~ x + impulse", vcov="HC1", **source)) == ["impulse"]


def test_event_study_with_one_treated_cluster_has_null_standard_errors():
    data = simulate_panel(0)
    fit = bh.ols("y ~ x + dummy:factor(year) | state + year", data, cluster="state")
    assert get_null_terms(fit) == [term for term in fit.terms if term != "x" and fit.coef[term] is not None]


@pytest.mark.parametrize("vcov", ["HC0", "HC1", "HC2", "HC3", "NW"])
def test_unit_leverage_row_gives_null_standard_error(vcov):
    data = simulate_panel(0)
    options = {"vcov": vcov, "unit": "state", "time": "year"}
    assert get_null_terms(bh.ols("y ~ x + impulse + dummy", data, **options)) == ["impulse"]
    assert get_null_terms(bh.ols("y ~ x + spike + rate | state + year", data, **options)) == ["spike"]
    errors = bh.ols_by("y ~ x + impulse + dummy", data, "group", **options).std_error
    assert [column.name for column in errors if column.has_nulls()] == ["impulse"]


@pytest.mark.parametrize("formula", ["y ~ x + impulse", "y ~ x + impulse | state + year"])
@pytest.mark.parametrize("count", [1, 2])
def test_repeated_row_does_not_have_leverage_one(formula, count):
    data = simulate_panel(0).with_columns(count=count)
    assert get_null_terms(bh.ols(formula, data, vcov="HC1", frequency_weights="count")) == (
        ["impulse"] if count == 1 else []
    )


@pytest.mark.parametrize("effects", ["+ factor(nr) + factor(year)", "| nr + year"])
def test_other_terms_agree_with_sandwich(effects):
    """The expected values are from R's lm with dummies: vcovHC(type = "HC1"), and vcovCL(~nr, type = "HC1")."""
    data = load_wooldridge("wagepan").filter(pl.col("nr") < 1000)
    terms = "union + married + (nr == 13 & year > 1983) + (nr == 17 & year == 1981)"
    robust = bh.ols(f"lwage ~ {terms} {effects}", data, vcov="HC1")
    clustered = robust.with_vcov(cluster="nr")
    names = [term for term in robust.terms if term in ("union", "married") or "==" in term]
    # With absorbed effects, K leaves out the dummies that are nested in the clusters.
    nested_count = data["nr"].n_unique() - 1 if effects.startswith("|") else 0
    df_residual = robust.glance()["df_residual"][0]
    scale = np.sqrt(df_residual / (df_residual + nested_count))
    for fit, expected in (
        (robust, [0.05665539850421, 0.05854985037887, 0.57155196571896, np.nan]),
        (clustered, scale * np.array([0.08047076948068, 0.08729886325940, np.nan, np.nan])),
    ):
        assert_allclose(np.array([fit.std_error[name] for name in names], float), expected)


def test_other_terms_keep_their_standard_errors(panel):
    model = slow.build_reference_regression(panel, "y", ["x"], ["state"])
    count = panel["state"].n_unique()
    rows = len(panel)
    variance = (
        model.compute_sandwich(slow.build_equality_matrix(panel["state"]))[0, 0]
        * (rows - 1)
        / model.df
        * count
        / (count - 1)
    )
    assert_allclose(bh.ols("y ~ x + factor(state)", panel, cluster="state").std_error["x"], variance**0.5)


@pytest.mark.parametrize(
    "options",
    [{"cluster": ["firm", "year"]}, {"vcov": "DK", "time": "year"}, {"vcov": bh.Conley("north", "east", 300)}],
)
@pytest.mark.parametrize("effects", ["", " | firm"])
def test_period_and_location_dummies_have_null_standard_errors(panel, options, effects):
    data = panel.with_columns(north=2.0 * (pl.col("year") - 2000), east=0.0)
    fit = bh.ols("y ~ x + factor(year)" + effects, data, **options)
    assert get_null_terms(fit) == [term for term in fit.terms if term != "x"]


@pytest.mark.parametrize("terms", ["x + factor(state)", "x + z + control + lat + lon + w + (state == 0)"])
def test_groups_agree_with_single_fits(panel, terms):
    data = panel.with_columns(late=pl.col("year") > 2003)
    fits = bh.ols_by(f"y ~ {terms}", data, by="late", cluster="state")
    for late, *errors in fits.std_error.rows():
        fit = bh.ols(f"y ~ {terms}", data.filter(late=late), cluster="state")
        assert get_null_terms(fit)
        assert_allclose(np.array(errors, float), fit.tidy()["std_error"].to_numpy())


@pytest.mark.parametrize("seed", range(3))
def test_rolling_and_ols_many_null_single_cluster_terms(seed):
    data = simulate_panel(seed)
    windows = bh.rolling("y ~ x + dummy", data, 4, time="year", unit="state", cluster="state")
    assert windows.tidy().filter(term="dummy")["p_value"].is_null().all()
    assert not windows.tidy().filter(term="x")["p_value"].has_nulls()
    assert windows.glance()["f_statistic"].is_null().all()
    formulas = ["y ~ x + rate | state + year", "y ~ shared | state + year", "y ~ dummy"]
    fits = bh.ols_many(formulas, data, cluster="state")
    assert [get_null_terms(fit) for fit in fits] == [["rate"], [], ["dummy"]]


@pytest.mark.parametrize("vcov", CLUSTERED)
def test_nulls_propagate_and_survive_saving(vcov, tmp_path):
    data = simulate_panel(0)
    fit = bh.ols("y ~ x + dummy", data, cluster="state", vcov=vcov)
    fit.save(tmp_path / "fit.json")
    for candidate in (fit, bh.load(tmp_path / "fit.json")):
        assert get_null_terms(candidate) == ["dummy"]
        assert candidate.glance()["f_statistic"][0] is None
        assert candidate.test("dummy + x = 0").p_value is None
        assert candidate.test("dummy", "x").p_value is None
        assert candidate.test("x").p_value is not None
        predictions = candidate.predict({"x": [0.0, 0.0], "dummy": [0.0, 1.0]}, interval="confidence")
        assert predictions["conf_low"].is_null().to_list() == [False, True]
        assert "No standard error for dummy" in str(bh.table([candidate]))
    assert fit.margins()["p_value"].is_null().to_list() == [False, True]


@pytest.mark.parametrize(("state_count", "is_noted"), [(29, True), (30, False)])
def test_few_clusters_are_noted_below_30(state_count, is_noted):
    data = simulate_panel(0, state_count, 30)
    results = [
        bh.ols("y ~ x", data, cluster="state"),
        bh.ols("y ~ x | state", data, cluster=["year", "state"]),
        bh.ols_by("y ~ x", data, "group", cluster="state"),
        bh.rolling("y ~ x", data, 5, time="year", unit="state", cluster="state"),
    ]
    for result in results:
        assert any("CR2" in note and "wild bootstrap" in note for note in result.notes) == is_noted
    assert bh.ols("y ~ x", data, cluster="state", vcov="CR2").notes == ()


@pytest.mark.parametrize("treated_firm", [None, 0, 299])
def test_single_treated_firm_is_found_among_many_movers(treated_firm):
    """Few rows of low firm codes decide the fit without the dummy, and must not hide one firm's, wherever it is."""
    rng = np.random.default_rng(0)
    rows = np.arange(40_000)
    x, y = rng.standard_normal((2, len(rows)))
    data = pl.DataFrame(
        {"y": y, "x": x, "worker": rows // 20, "year": rows % 20, "firm": rng.integers(300, size=40_000)}
    )
    is_treated = (pl.col("year") > 9) & (
        pl.col("firm") % 2 == 0 if treated_firm is None else pl.col("firm") == treated_firm
    )
    fit = bh.ols("y ~ x + d | worker + firm + year", data.with_columns(d=is_treated.cast(float)), cluster="firm")
    assert fit.tidy()["std_error"].is_null().to_list() == [False, treated_firm is not None]


@pytest.mark.parametrize("cluster", ["origin^destination", "origin", ["origin", "destination"]])
@pytest.mark.parametrize("treated_origins", [[0], [69], [0, 30, 69]])
def test_single_treated_pair_is_found_in_a_gravity_model(cluster, treated_origins):
    rng = np.random.default_rng(0)
    origin, destination, year = np.indices((70, 70, 5)).reshape(3, -1)
    y, x = rng.normal(size=(2, len(year)))
    pact = np.isin(origin, treated_origins) & (destination == (origin + 1) % 70) & (year > 2)
    data = pl.DataFrame({"y": y, "x": x, "pact": pact * 1.0, "origin": origin, "destination": destination, "t": year})
    data = data.filter(rng.random(len(year)) < 0.95 + pact)
    effects = "origin^t + destination^t + origin^destination"
    assert get_null_terms(bh.ols(f"y ~ x | {effects}", data, cluster=cluster)) == []
    null_terms = get_null_terms(bh.ols(f"y ~ x + pact | {effects}", data, cluster=cluster))
    assert null_terms == (["pact"] if len(treated_origins) == 1 else [])
