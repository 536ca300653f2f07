"""Version 3 of the saved format, which holds any estimator, and the migration from version 2.

The files in fixtures/saved-3 were written from `fit_case`. Never rewrite them: a later version of the format gets its
own directory.
"""

import json
import pickle

import pytest
from estimator_cases import ESTIMATOR_CASES, fit_estimator_case, load_panel
from polars.testing import assert_frame_equal
from support import REPOSITORY_ROOT

import betahat as bh

FIXTURE_DIRECTORY = REPOSITORY_ROOT / "tests" / "fixtures" / "saved-3"
VERSION_2_PATHS = sorted((FIXTURE_DIRECTORY.parent / "saved-2").glob("*.json"))
FORMULA_CASES = {
    "poisson_effects": ("poisson", "hours ~ married + educ | nr[exper] + year"),
    "logit_effects": ("logit", "union ~ poly(hours, 2) + factor(year) | nr"),
    "logit_separation": ("logit", "union ~ exper + (nr == 17)"),
    "liml_effects": ("liml", "lwage ~ exper | nr | married ~ rur + hours"),
}
CASE_NAMES = ["ols", *ESTIMATOR_CASES, *FORMULA_CASES]


def fit_case(name):
    if name == "ols":
        return bh.ols("lwage ~ exper + married", load_panel(), cluster="nr")
    return fit_estimator_case(*FORMULA_CASES.get(name, [name]))


def assert_same_numbers(loaded, fit, tolerance):
    rows = load_panel().filter(fit.fitted.is_not_null())
    operations = [
        lambda fit: fit.tidy(0.9, exponentiate=True),
        lambda fit: fit.glance()[loaded.glance().columns],
        lambda fit: fit.test(f"{fit.terms[-1 if fit.coef[fit.terms[-1]] else 0]} = 0.1").tidy(),
        lambda fit: fit.predict(rows, scale="link"),
        lambda fit: fit.predict(rows, None if fit.about.fixed_effects else "confidence"),
    ]
    if fit.about.fixed_effects:
        operations.append(lambda fit: next(iter(fit.fixed_effects().values())))
    elif fit.about.link == "identity":
        operations.append(lambda fit: fit.predict(rows, "prediction"))
    for operation in operations:
        assert_frame_equal(operation(loaded), operation(fit), rel_tol=tolerance, abs_tol=tolerance)


@pytest.mark.parametrize("name", CASE_NAMES)
def test_saved_files_reproduce_a_new_fit(name, tmp_path):
    fit = fit_case(name)
    assert_same_numbers(bh.load(FIXTURE_DIRECTORY / f"{name}.json"), fit, 1e-6)
    fit.save(tmp_path / "fit.json")
    loaded = bh.load(tmp_path / "fit.json")
    assert_same_numbers(loaded, fit, 1e-12)
    assert_frame_equal(loaded.glance(), fit.glance(), check_exact=True)
    assert loaded.notes == fit.notes
    assert str(loaded) == str(fit)
    assert str(bh.table(loaded, outcome_mean=True)) == str(bh.table(fit, outcome_mean=True))
    assert loaded.explain().derivation
    assert str(pickle.loads(pickle.dumps(loaded))) == str(fit)
    loaded.save(tmp_path / "again.json")
    assert (tmp_path / "again.json").read_bytes() == (tmp_path / "fit.json").read_bytes()


@pytest.mark.parametrize("name", ["poisson", "logit_effects", "gmm", "random_effects"])
def test_operations_on_the_rows_are_rejected(name):
    loaded = bh.load(FIXTURE_DIRECTORY / f"{name}.json")
    operations = [lambda: loaded.fitted, loaded.augment, loaded.predict, lambda: loaded.with_vcov("HC0"), loaded.plot]
    operations.append(loaded.diagnostics if loaded.about.link == "identity" else loaded.margins)
    for operation in operations:
        with pytest.raises(bh.BetahatError, match="needs the rows"):
            operation()


@pytest.mark.parametrize("path", VERSION_2_PATHS, ids=lambda path: path.stem)
def test_migration_keeps_every_field_of_version_2(path, tmp_path):
    bh.load(path).save(tmp_path / "fit.json")
    before, after = (json.loads(source.read_bytes()) for source in (path, tmp_path / "fit.json"))
    assert after["version"] == 3
    assert {field: after["fit"][field] for field in before["fit"]} == before["fit"]
