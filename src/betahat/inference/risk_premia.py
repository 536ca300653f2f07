"""Two-pass risk premia, with Shanken's correction for the estimation error in the betas.

A period's premia λₜ are its factors fₜ plus an error that is uncorrelated with them. With V(·) for the covariance of a
mean over time, and c = λ′Σ⁻¹λ for the covariance Σ of the factors, the covariance of the mean premia λ is

    (1 + c) V(λₜ − fₜ) + V(fₜ).

With complete returns and no lags this is [(1 + c) A Σₑ A′ + Σ] / T, where A = (β′β)⁻¹β′ and Σₑ is the covariance of the
time-series residuals.

Reference: Shanken (1992), Review of Financial Studies 5, 1-33.
"""

import numpy as np

from betahat.estimators.finance.time_series import invert_grams
from betahat.inference.fama_macbeth import CoefficientMeans, compute_coefficient_means
from betahat.kernels.arrays import Floats, Ints


def compute_mean_premia(premia: Floats, factors: Floats, periods: Ints, lags: int, shanken: bool) -> CoefficientMeans:
    """Average `premia` (terms × periods) over the periods that have them. A constant precedes the `factors`' terms."""
    is_solved = ~np.isnan(premia[0])
    if not is_solved.all():
        premia = premia[:, is_solved]
        factors = factors[:, is_solved]
        periods = periods[is_solved]
    term_count, period_count = premia.shape
    if period_count < 2:
        null_vcov = np.full((term_count, term_count), np.nan)
        return CoefficientMeans(null_vcov[0], null_vcov, np.zeros(term_count, np.intp))
    if not shanken:
        return compute_coefficient_means(premia, periods, lags)
    factor_terms = slice(term_count - len(factors), None)
    errors = premia.copy()
    errors[factor_terms] -= factors
    error_means = compute_coefficient_means(errors, periods, lags)
    factor_means = compute_coefficient_means(factors, periods, lags)
    independent_vcov = compute_coefficient_means(factors, periods, 0).vcov if lags else factor_means.vcov
    factor_precision, _ = invert_grams(independent_vcov * period_count)
    estimate = premia.mean(1)
    vcov = (1 + estimate[factor_terms] @ factor_precision @ estimate[factor_terms]) * error_means.vcov
    vcov[factor_terms, factor_terms] += factor_means.vcov
    return CoefficientMeans(estimate, vcov, error_means.periods)
