"""The t tests of the coefficients of many fits, in one vectorised call where the fits allow it."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np

from betahat.covariance.base import is_inestimable
from betahat.covariance.classical import Classical
from betahat.estimators.deferred import DeferredResult, ModelResult, get_template, resolve_result
from betahat.inference.coefficients import (
    Inference,
    compute_coefficient_inference,
    compute_standard_errors,
    run_t_tests,
    zero_negligible_variances,
)
from betahat.kernels.arrays import Floats


def compute_stacked_inference(results: Sequence[ModelResult], level: float | None) -> Inference:
    """Concatenate `compute_coefficient_inference` over `results`, which have one confidence level."""
    first = get_template(results[0])
    if any(result.covariance.reference or result.covariance.df != first.covariance.df for result in results):
        return Inference(*np.hstack([compute_coefficient_inference(resolve_result(item), level) for item in results]))
    estimates, std_errors = map(np.concatenate, zip(*_iter_estimates(results), strict=True))
    std_errors[np.isnan(estimates)] = np.nan
    return run_t_tests(estimates, std_errors, first.covariance.df, level or first.level)


def _iter_estimates(results: Sequence[ModelResult]) -> Iterator[tuple[Floats, Floats]]:
    """Yield the coefficients and standard errors of each result, or of consecutive ones that share a template."""
    for _, members in groupby(results, lambda result: isinstance(result, DeferredResult) and id(result.template)):
        deferred_results = []
        for result in members:
            if isinstance(result, DeferredResult):
                deferred_results.append(result)
            else:
                coefficients, jacobian = result.estimate.extract_coefficients()
                yield coefficients, compute_standard_errors(result, jacobian)
        if deferred_results:
            yield _compute_deferred_estimates(deferred_results)


def _compute_deferred_estimates(results: Sequence[DeferredResult]) -> tuple[Floats, Floats]:
    """`extract_coefficients` and `compute_standard_errors` for `results` that share a template."""
    template = results[0].template
    scores = template.estimate.scores
    columns = [regressor.column for regressor in scores.regressors]
    coefficients = np.array([result.solution.coefficients for result in results])[:, columns]
    contrasts = np.array([result.solution.to_coefficients for result in results])[:, columns]
    variances = np.vecdot(contrasts @ np.array([result.covariance.matrix for result in results]), contrasts)
    if not isinstance(template.covariance_estimator, Classical):
        dispersions = np.array([[result.solution.ss_residual] for result in results]) / scores.df_residual
        zero_negligible_variances(variances, np.vecdot(contrasts, contrasts), dispersions)
    if (directions := template.covariance.nonestimable_directions) is not None:
        variances[is_inestimable(contrasts, directions)] = np.nan
    return coefficients.ravel(), np.sqrt(variances).ravel()
