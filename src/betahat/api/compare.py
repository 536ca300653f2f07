"""Compare nested fits."""

from collections.abc import Sequence

from betahat.diagnostics.anova import Anova, compute_anova
from betahat.diagnostics.omitted_variables import OmittedBias, decompose_omitted_bias
from betahat.errors import BetahatError, format_list
from betahat.estimators.pipeline import FitResult
from betahat.fit import Fit
lazy from betahat.diagnostics.likelihood_ratio import DevianceAnalysis, compute_deviance_analysis


def anova(*fits: Fit | Sequence[Fit]) -> Anova | DevianceAnalysis:
    """Run F tests between nested fits on one sample or, for one fit, of each term given those before it.

    The tests use the largest model's covariance. With classical standard errors they equal the tests from sums of
    squares. Poisson, logit and probit fits get likelihood-ratio tests instead.

    Args:
        fits: The fits, in any order. A model is nested in another if its columns are in the other's column space, as
            `I(a + b)` is in that of `a + b`, or if the other only adds terms and absorbed effects.
    """
    arguments: list[object] = []
    for item in fits:
        arguments.extend(item if isinstance(item, Sequence) and not isinstance(item, str) else [item])
    results = [_require_fit_result(fit, "anova(short, long)") for fit in arguments or [None]]
    if all(result.estimate.least_squares for result in results):
        return compute_anova(results)
    methods = list(dict.fromkeys(result.estimate.method for result in results))
    if len(methods) > 1:
        raise BetahatError(f"anova() compares fits of one estimator, so it does not apply to {format_list(methods)}.")
    if results[0].estimate.predictor.link is None:
        raise BetahatError(f"anova() does not apply to a {methods[0]} fit. To test its terms, use fit.test().")
    return compute_deviance_analysis(results)


def omitted_bias(short: Fit, long: Fit, term: str | None = None) -> OmittedBias:
    """Decompose the change in each coefficient exactly over the variables that the long model adds (Gelbach).

    Args:
        short: The fit that omits some variables.
        long: The fit that includes them, on the same rows.
        term: One coefficient of the short model; by default, each of its slopes.
    """
    short_regression, long_regression = (
        _require_fit_result(fit, "omitted_bias(short, long)").estimate.require_least_squares("omitted_bias()")
        for fit in (short, long)
    )
    return decompose_omitted_bias(short_regression, long_regression, term)


def _require_fit_result(fit: object, usage: str) -> FitResult:
    if not isinstance(fit, Fit):
        raise BetahatError(f"Pass fits from ols(), as in {usage}, not {type(fit).__name__}.")
    return fit.result
