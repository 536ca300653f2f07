"""The scalar distribution functions agree with SciPy, far into the tails."""

import numpy as np
import pytest
from scipy import special, stats
from support import assert_allclose

from betahat.distributions import (
    SCIPY_FROM_CRITICAL_VALUES,
    SCIPY_FROM_VALUES,
    VECTORIZE_FROM_VALUES,
    compute_chi_square_p_value,
    compute_f_p_value,
    compute_t_critical_values,
    compute_t_p_values,
)

DEGREES_OF_FREEDOM = [0.3, 1, 2, 3.7, 12, 29.9, 30, 31, 522, 1e4, 5e6, 1e10, np.inf]


@pytest.mark.parametrize("df", DEGREES_OF_FREEDOM)
@pytest.mark.parametrize("count", [VECTORIZE_FROM_VALUES - 1, 3000, SCIPY_FROM_VALUES])
def test_t_p_values_match_scipy(df, count):
    statistics = np.exp(np.random.default_rng(0).uniform(-6, 6, count))
    statistics[:6] = [0, np.nan, np.inf, -np.inf, -2, 1e-170]
    assert_allclose(compute_t_p_values(statistics, df), 2 * stats.t.sf(abs(statistics), df), rtol=1e-12, atol=1e-300)


@pytest.mark.parametrize("count", [5, SCIPY_FROM_CRITICAL_VALUES - 1, SCIPY_FROM_CRITICAL_VALUES])
def test_each_row_can_have_its_own_degrees_of_freedom(count):
    df = np.arange(count)[::-1, None]
    statistics = np.random.default_rng(0).normal(0, 9, (count, 3))
    assert_allclose(compute_t_p_values(statistics, df), 2 * stats.t.sf(abs(statistics), df), rtol=1e-12)
    assert_allclose(compute_t_critical_values(0.9, df), stats.t.ppf(0.95, df), rtol=1e-12)


@pytest.mark.parametrize("df", DEGREES_OF_FREEDOM)
def test_t_critical_values_match_scipy(df):
    levels = np.array([0.01, 0.5, 0.9, 0.95, 0.999, 1 - 2**-40])
    actual = [compute_t_critical_values(level, df) for level in levels]
    assert_allclose(actual, stats.t.isf((1 - levels) / 2, df), rtol=1e-12)
    assert_allclose(compute_t_critical_values(1e-300, df) * 1e300, 0.5 / stats.t.pdf(0, df), rtol=1e-10)


@pytest.mark.parametrize("count", [6, VECTORIZE_FROM_VALUES, SCIPY_FROM_VALUES])
def test_extreme_statistics_match_the_cauchy_distribution(count):
    statistics = np.resize([1e-300, 1e-8, 1.0, 1e153, 1e155, 1e299], count)
    assert_allclose(compute_t_p_values(statistics, 1), 2 / np.pi * np.arctan(1 / statistics), rtol=1e-12, atol=0)


@pytest.mark.parametrize("level", [1e-300, 1e-12, 1e-3, 3e-3, 0.5, 1 - 1e-12, 1 - 2**-53])
def test_extreme_levels_match_the_formula_for_two_degrees_of_freedom(level):
    expected = level * np.sqrt(2 / ((1 - level) * (1 + level)))
    assert_allclose(compute_t_critical_values(level, 2), expected, rtol=1e-10, atol=0)


@pytest.mark.parametrize("level", [0.5, 0.95, 1 - 1e-12])
def test_many_critical_values_match_scipy_and_do_not_depend_on_the_batch(level):
    df = np.geomspace(0.5, 1e4, 2 * SCIPY_FROM_CRITICAL_VALUES)
    assert_allclose(compute_t_critical_values(level, df), stats.t.isf((1 - level) / 2, df), rtol=1e-12)
    expected = [compute_t_critical_values(level, value) for value in np.ceil(df)]
    assert compute_t_critical_values(level, np.ceil(df)).tolist() == expected


def test_overflow_is_avoided_or_gives_infinity():
    assert_allclose(compute_f_p_value(1e308, 2, 1), np.sqrt(0.5) * 1e-154, rtol=1e-12, atol=0)
    assert compute_t_critical_values(0.95, 1e-3) == np.inf


@pytest.mark.parametrize("numerator_df", [1, 2, 3, 10, 201, 3000])
def test_f_and_chi_square_p_values_match_scipy(numerator_df):
    statistics = [0, 1e-9, 0.3, 0.98, 1.05, 1.4, 3, 20, 1e3, 1e12, np.inf, np.nan]
    for df in (1, 4.5, 30, 522, 1e5):
        actual = [compute_f_p_value(statistic, numerator_df, df) for statistic in statistics]
        assert_allclose(actual, special.fdtrc(numerator_df, df, statistics), rtol=1e-10, atol=1e-280)
    chi_squares = np.multiply(statistics, numerator_df)
    actual = [compute_chi_square_p_value(statistic, numerator_df) for statistic in chi_squares]
    assert_allclose(actual, special.chdtrc(numerator_df, chi_squares), rtol=1e-10, atol=1e-280)


@pytest.mark.parametrize("df", [0, -1, np.nan])
def test_invalid_degrees_of_freedom_give_nan(df):
    values = [*compute_t_p_values(np.ones(1), df), compute_t_critical_values(0.95, df), compute_f_p_value(1, 1, df)]
    assert np.isnan(values).all()
