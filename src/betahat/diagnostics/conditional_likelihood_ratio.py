"""The conditional likelihood-ratio (CLR) confidence set for one endogenous coefficient.

Let Q(b) be the χ² form of the classical Anderson-Rubin statistic, and λ₁ ≤ λ₂ its extremes over b. The likelihood
ratio is Q(b) − λ₁, and its null distribution is known given the strength of the instruments, λ₁ + λ₂ − Q(b). The
p-value decreases in the likelihood ratio, so the set is a quadratic inequality with a constant critical value.

References:
    Moreira (2003), Econometrica 71, 1027-1048.
    Andrews, Moreira and Stock (2007), Journal of Econometrics 139, 116-132.
    Mikusheva (2010), Journal of Econometrics 157, 236-247.
"""

from functools import partial
from math import cos, inf, pi, sin

import numpy as np
from scipy.integrate import quad
from scipy.optimize import brentq
from scipy.special import beta, chdtrc, chdtri

from betahat.covariance.classical import Classical
from betahat.diagnostics.anderson_rubin import (
    ConfidenceSet,
    build_univariate_reduced_form,
    compute_anderson_rubin_set,
    find_accepted_intervals,
)
from betahat.errors import BetahatError
from betahat.estimators.pipeline import FitResult
from betahat.kernels.arrays import Floats


class ConditionalLikelihoodRatio(ConfidenceSet):
    """A conditional likelihood-ratio confidence set. Its `statistic` is the likelihood ratio."""

    method = "conditional likelihood-ratio"
    statistic_name = "LR"


def compute_clr_set(result: FitResult, level: float) -> ConditionalLikelihoodRatio:
    reduced_form = build_univariate_reduced_form(result, "A conditional likelihood-ratio interval")
    if not isinstance(result.covariance_estimator, Classical):
        raise BetahatError(
            "The conditional likelihood-ratio interval assumes homoskedastic, uncorrelated errors, but this fit's "
            f"covariance is {result.covariance.name}. Use anderson_rubin(), which is valid under that covariance, "
            'or call with_vcov("classical") first.'
        )
    instrument_count = reduced_form.instrument_count
    if instrument_count == 1:  # λ₁ = 0, so the test is Anderson and Rubin's
        return ConditionalLikelihoodRatio(**vars(compute_anderson_rubin_set(result, level)))
    df = reduced_form.df_residual
    if df < 2 or not reduced_form.two_stage.solution.ss_residual:
        raise BetahatError("There is no conditional likelihood-ratio interval: the reduced form has no residuals.")

    smallest, largest = (df * reduced_form.compute_variance_ratios()).tolist()
    compute_p_value = partial(_compute_p_value, instrument_count, largest)
    # The conditional distribution lies between χ²(1) and χ²(instruments), which brackets the critical value.
    upper_bound = min(largest - smallest, 2 * chdtri(instrument_count, 1 - level))
    if compute_p_value(upper_bound) >= 1 - level:
        intervals: tuple[tuple[float, float], ...] = ((-inf, inf),)
    else:
        critical_value = brentq(lambda ratio: compute_p_value(ratio) - (1 - level), 0, upper_bound)

        def compute_acceptance(variable: Floats) -> Floats:
            explained, unexplained = reduced_form.split_sum_of_squares(variable)
            return np.array([[(smallest + critical_value) * unexplained - df * explained]])

        intervals = find_accepted_intervals(reduced_form, compute_acceptance)
    explained, unexplained = reduced_form.split_sum_of_squares(reduced_form.outcome)
    statistic = max(df * explained / unexplained - smallest, 0.0) if unexplained else inf
    (term,) = reduced_form.endogenous_names
    return ConditionalLikelihoodRatio(term, level, intervals, statistic, compute_p_value(statistic), Classical.name)


def _compute_p_value(instrument_count: int, largest: float, likelihood_ratio: float) -> float:
    """Return P(LR > `likelihood_ratio`), given that the instruments' strength is `largest` − `likelihood_ratio`."""
    if not 0 < likelihood_ratio < inf:
        return float(likelihood_ratio == 0)
    share = likelihood_ratio / largest

    def compute_integrand(angle: float) -> float:
        threshold = likelihood_ratio / (share + (1 - share) * sin(angle) ** 2)
        return float(chdtrc(instrument_count, threshold) * cos(angle) ** (instrument_count - 2))

    integral, *_ = quad(compute_integrand, 0, pi / 2, epsabs=0, epsrel=1e-11, limit=200, full_output=True)
    return min(float(2 * integral / beta(0.5, (instrument_count - 1) / 2)), 1.0)
