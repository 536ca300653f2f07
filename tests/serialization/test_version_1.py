"""What users have saved must open in every later release.

The files in fixtures/saved-1 were written by release 0.1.0, from the fits in saved_cases.py. Never write them
again: a later version of the format gets a directory of its own.
"""

import pytest
from polars.testing import assert_frame_equal
from saved_cases import SAVED_CASES, get_version_1_path, load_case_data
from support import assert_allclose, load_wooldridge

import betahat as bh


@pytest.mark.parametrize("name", SAVED_CASES)
def test_a_file_of_version_1_answers_as_a_new_fit_does(name):
    data, formula, options = SAVED_CASES[name]
    loaded, fit = bh.load(get_version_1_path(name)), bh.ols(formula, load_case_data(data), **options)
    rows = load_case_data(data).filter(fit.fitted.is_not_null())
    # Release 0.1.0 gave standard errors, and so an F statistic, to terms that depend on one cluster.
    has_error = fit.tidy()["std_error"].is_not_null()
    assert_frame_equal(loaded.tidy().filter(has_error), fit.tidy().filter(has_error), rel_tol=1e-7)
    assert_frame_equal(loaded.tidy()["term", "estimate"], fit.tidy()["term", "estimate"], rel_tol=1e-7)
    columns = [name for name in loaded.glance().columns if has_error.all() or not name.startswith("f_")]
    assert_frame_equal(loaded.glance()[columns], fit.glance()[columns], rel_tol=1e-7)
    assert_frame_equal(loaded.predict(rows), fit.predict(rows), rel_tol=1e-7)
    assert formula in repr(loaded)


def test_a_file_of_version_1_gives_wooldridges_example_2_4():
    assert_allclose(bh.load(get_version_1_path("plain")).tidy()["estimate"], [-0.90, 0.54], atol=0.005)


def test_files_of_version_1_keep_the_p_values_that_they_were_saved_with():
    """A new fit would not show it if the bootstrap's draws were to change."""
    assert_allclose(
        [bh.load(get_version_1_path(name)).tidy()["p_value"][1] for name in ("webb", "rademacher")],
        [46 / 999, 252 / 999],
    )


def test_a_cr2_file_of_version_1_tests_a_combination():
    fit = bh.ols("wage ~ educ", load_wooldridge("wage1"), **SAVED_CASES["cr2"][2])
    restriction = "(Intercept) + 12 * educ = 5"
    assert_allclose(bh.load(get_version_1_path("cr2")).test(restriction).p_value, fit.test(restriction).p_value)
