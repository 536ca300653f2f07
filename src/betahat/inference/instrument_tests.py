"""Tests of weak instruments, overidentifying restrictions and endogeneity. Each uses the fit's covariance estimator."""

from collections.abc import Iterator
from math import nan
from typing import NamedTuple

import numpy as np

from betahat.covariance.classical import Classical
from betahat.distributions import compute_chi_square_p_value
from betahat.estimators.iv import LIML
from betahat.estimators.pipeline import FitResult
from betahat.estimators.reduced_form import ReducedForm, build_reduced_form
from betahat.inference.coefficients import compute_standard_errors, compute_wald_test
from betahat.kernels.arrays import Floats


class InstrumentTest(NamedTuple):
    """One row of `Fit.diagnostics`. NaN stands for null."""

    test: str
    term: str | None
    statistic: float
    df: float = nan
    df2: float = nan
    p_value: float = nan
    """NaN for the weak-instrument statistics, whose critical values depend on the bias that is tolerated."""


def run_instrument_tests(result: FitResult) -> list[InstrumentTest]:
    reduced_form = build_reduced_form(result.estimate.require_two_stage(), result.covariance_estimator)
    if not reduced_form.endogenous_names:
        return []
    tests = [*_iter_overidentification_tests(reduced_form, result), *_iter_endogeneity_tests(reduced_form, result)]
    if not reduced_form.two_stage.solution.ss_residual:  # these statistics would be ratios of rounding errors
        tests = [test._replace(statistic=nan, p_value=nan) for test in tests]
    return [*_iter_weak_instrument_tests(reduced_form), *tests]


def compute_instrument_statistics(result: FitResult) -> dict[str, float]:
    """Return the instrument tests as columns of `glance`. Of several first-stage F statistics, keep the minimum."""
    statistics: dict[str, float] = {}
    for row in run_instrument_tests(result):
        key = row.test.lower().replace("-", "_").replace(" ", "_")
        statistics[key] = float(np.minimum(row.statistic, statistics.get(key, row.statistic)))  # propagates NaN
        if row.term is None and not key.endswith("_f"):
            statistics[f"{key}_p_value"] = row.p_value
    return statistics


def _iter_weak_instrument_tests(reduced_form: ReducedForm) -> Iterator[InstrumentTest]:
    instrument_count = reduced_form.instrument_count
    for name, coordinates in zip(reduced_form.endogenous_names, reduced_form.endogenous.T, strict=True):
        first_stage = reduced_form.regress_on_instruments(coordinates)
        f_statistic, p_value = _run_wald_test(reduced_form, first_stage, np.eye(instrument_count))
        yield InstrumentTest("First-stage F", name, f_statistic, instrument_count, first_stage.covariance.df, p_value)
    rank_test_name = "Cragg-Donald F" if _is_classical(reduced_form) else "Kleibergen-Paap F"
    if len(reduced_form.endogenous_names) > 1:
        yield InstrumentTest(rank_test_name, None, _compute_kleibergen_paap_f(reduced_form))
    else:
        yield InstrumentTest(rank_test_name, None, f_statistic)  # the rank statistic equals the only first-stage F
        yield InstrumentTest("Effective F", None, _compute_effective_f(reduced_form, first_stage))


def _compute_effective_f(reduced_form: ReducedForm, first_stage: FitResult) -> float:
    """Return π̂′π̂ / tr Var(π̂) for orthonormal instruments (Montiel Olea and Pflueger, 2013)."""
    coefficients = reduced_form.first_stage_coefficients[:, 0]
    total_variance = reduced_form.drop_control_block(first_stage.covariance).trace()
    std_errors = compute_standard_errors(first_stage, reduced_form.instrument_contrasts)
    is_estimable = total_variance > 0 and not np.isnan(std_errors).any()
    return float(coefficients @ coefficients / total_variance) if is_estimable else nan


def _compute_kleibergen_paap_f(reduced_form: ReducedForm) -> float:
    """Return the rk Wald statistic of Kleibergen and Paap (2006), divided by the number of instruments.

    It tests the first stage of the combination of endogenous regressors that has the smallest canonical correlation
    with the instruments, along the directions orthogonal to the other canonical variates. Under the classical
    covariance it is the Cragg-Donald statistic.
    """
    instrument_count = reduced_form.instrument_count
    endogenous_count = len(reduced_form.endogenous_names)
    orthonormal_endogenous = np.linalg.qr(reduced_form.endogenous).Q
    left_vectors, _, right_vectors = np.linalg.svd(orthonormal_endogenous[:instrument_count])
    weakest_first_stage = reduced_form.regress_on_instruments(orthonormal_endogenous @ right_vectors[-1])
    contrasts = left_vectors.T[endogenous_count - 1 :]
    f_statistic, _ = _run_wald_test(reduced_form, weakest_first_stage, contrasts)
    return f_statistic * len(contrasts) / instrument_count


def _iter_overidentification_tests(reduced_form: ReducedForm, result: FitResult) -> Iterator[InstrumentTest]:
    """Yield Sargan's or Hansen's J test, if the model is overidentified.

    The minimised objective of efficient GMM equals a Wald statistic for the 2SLS residual, along the instrument
    directions that are orthogonal to every first stage, without the small-sample correction. LIML uses its
    own residual, which is not orthogonal to the first stages, so its N R² has a term for every instrument.
    """
    endogenous_count = len(reduced_form.endogenous_names)
    df = reduced_form.instrument_count - endogenous_count
    if df <= 0:
        return
    contrasts = np.linalg.qr(reduced_form.first_stage_coefficients, "complete").Q.T[endogenous_count:]
    residual = reduced_form.residual
    if isinstance(result.estimator, LIML):
        coefficients = result.estimate.solution.coefficients[reduced_form.endogenous_columns]
        residual = reduced_form.outcome - reduced_form.endogenous @ coefficients
        contrasts = np.eye(reduced_form.instrument_count) if _is_classical(reduced_form) else contrasts
    regression = reduced_form.regress_on_axes(residual, reduced_form.instrument_axes, residual)
    f_statistic, _ = _run_wald_test(reduced_form, regression, contrasts)
    statistic = f_statistic * len(contrasts) * regression.covariance.correction
    name = "Sargan" if _is_classical(reduced_form) else "Hansen J"
    yield InstrumentTest(name, None, statistic, df, p_value=compute_chi_square_p_value(statistic, df))


def _iter_endogeneity_tests(reduced_form: ReducedForm, result: FitResult) -> Iterator[InstrumentTest]:
    """Yield the Wu-Hausman test, that the first-stage residuals have zero coefficients when added to the OLS model.

    There is no test if every first stage fits perfectly.
    """
    residual_axes = reduced_form.first_stage_residual_axes
    df = residual_axes.shape[1]
    if df == 0:
        return
    fitted_basis, triangular_factor = np.linalg.qr(reduced_form.first_stage_coefficients)
    axes = np.column_stack([reduced_form.instrument_axes @ fitted_basis, residual_axes])
    augmented = reduced_form.regress_on_axes(reduced_form.outcome, axes)
    first_stage_residuals = reduced_form.endogenous[reduced_form.instrument_count : -1]
    contrasts = np.column_stack([-first_stage_residuals @ np.linalg.inv(triangular_factor), np.eye(df)])
    statistic, p_value = _run_wald_test(reduced_form, augmented, contrasts)
    if not _has_standard_errors(result, reduced_form.endogenous_columns):
        statistic = p_value = nan
    yield InstrumentTest("Wu-Hausman", None, statistic, df, augmented.covariance.df, p_value)


def _has_standard_errors(result: FitResult, columns: list[int]) -> bool:
    """Whether the coefficients of all `columns` have standard errors, which a comparison with OLS requires."""
    std_errors = compute_standard_errors(result, result.estimate.solution.to_coefficients[columns])
    return not np.isnan(std_errors).any()


def _is_classical(reduced_form: ReducedForm) -> bool:
    return isinstance(reduced_form.covariance_estimator, Classical)


def _run_wald_test(reduced_form: ReducedForm, regression: FitResult, contrasts: Floats) -> tuple[float, float]:
    """Return F and its p-value. `contrasts` has a column for each element of θ after the controls."""
    padded_contrasts = np.pad(contrasts, ((0, 0), (reduced_form.control_count, 0)))
    return compute_wald_test(regression, padded_contrasts @ regression.estimate.solution.theta, padded_contrasts)
