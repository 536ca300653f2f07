"""The doubly robust estimator of one two-period comparison, with its influence function.

The propensity score is a logit and the outcome models are linear, both with an intercept. With one sample of changes in
the outcome this is the panel estimator; the difference over two samples of levels is the locally efficient estimator
for repeated cross-sections.

References:
    Sant'Anna and Zhao (2020), Journal of Econometrics 219, 101-122.
"""

from typing import NamedTuple

import numpy as np

from betahat.covariance.base import EIGENVALUE_TOLERANCE
from betahat.estimators.causal.did.regression import ALIAS_TOLERANCE, orthonormalize_variables
from betahat.kernels.arrays import Bools, Floats

MAX_PROPENSITY = 0.999
"""A comparison lacks overlap if any propensity score reaches this."""
TRIMMED_PROPENSITY = 0.995
"""A control whose propensity score reaches this gets no inverse probability weight."""
MAX_NEWTON_STEPS = 100
NEWTON_TOLERANCE = 1e-12
"""The logit has converged once the Newton decrement, for weights that sum to 1, is below this."""


class NoOverlapError(Exception):
    """The covariates of some treated rows have no counterpart among the controls."""


class PropensityModel(NamedTuple):
    """A fitted logit for n rows, of which the first `treated_count` are treated."""

    basis: Floats
    """The intercept and the covariates, orthonormalised, of shape (k, n)."""
    weights: Floats
    treated_count: int
    odds: Floats
    """For the controls only; 0 where trimmed."""
    scores: Floats
    """The weighted residuals of the logit."""
    inverse_hessian: Floats
    is_trimmed: bool
    is_kept: Bools
    """Whether each covariate is linearly independent of the intercept and the earlier ones."""


def fit_propensity(covariates: Floats, weights: Floats, treated_count: int) -> PropensityModel:
    """Fit the logit by Newton's method with step halving. `covariates` has shape (K, n), and no intercept.

    Raises:
        NoOverlapError: If the covariates predict treatment almost perfectly in some row.
    """
    weights = weights / weights.sum()
    basis = np.vstack([np.ones(len(weights)), covariates])
    _, is_kept = orthonormalize_variables(basis, weights)
    basis = basis[is_kept]
    is_treated = (np.arange(len(weights)) < treated_count).astype(np.float64)
    treated_share = weights[:treated_count].sum()
    index = np.full(len(weights), np.log(treated_share / weights[treated_count:].sum()))
    propensities, log_likelihood = _evaluate_logit(index, is_treated, weights)
    decrement = np.inf
    for _ in range(MAX_NEWTON_STEPS):
        scores = weights * (is_treated - propensities)
        hessian = (basis * (weights * propensities * (1 - propensities))) @ basis.T
        inverse_hessian = np.linalg.pinv(hessian, hermitian=True)
        if decrement < NEWTON_TOLERANCE:
            break
        gradient = basis @ scores
        decrement = gradient @ inverse_hessian @ gradient
        step = inverse_hessian @ gradient @ basis
        while not (candidate := _evaluate_logit(index + step, is_treated, weights))[1] >= log_likelihood - 1e-10:
            step /= 2
        index += step
        propensities, log_likelihood = candidate
    has_covariates = len(basis) > 1
    if decrement >= NEWTON_TOLERANCE or (has_covariates and propensities.max() >= MAX_PROPENSITY):
        raise NoOverlapError
    is_trimmed = has_covariates & (propensities[treated_count:] >= TRIMMED_PROPENSITY)
    odds = np.where(is_trimmed, 0, np.exp(index[treated_count:]))
    return PropensityModel(
        basis, weights, treated_count, odds, scores, inverse_hessian, bool(is_trimmed.any()), is_kept[1:]
    )


def estimate_adjusted_gap(model: PropensityModel, outcome: Floats, in_sample: Bools | bool) -> tuple[float, Floats]:
    """Estimate the mean gap between the treated and the controls, at the covariates of all treated rows.

    Args:
        model: The propensity model of all n rows.
        outcome: Shape (n,).
        in_sample: The rows whose outcomes are compared, or True for all.

    Returns:
        The estimate, and its influence function, of shape (n,).

    Raises:
        NoOverlapError: If the sample does not identify an outcome model at the covariates of the treated.
    """
    treated = slice(model.treated_count)
    controls = slice(model.treated_count, None)
    treated_basis = model.basis[:, treated]
    control_basis = model.basis[:, controls]
    sample_weights = model.weights * in_sample
    target_weights = model.weights[treated] / model.weights[treated].sum()
    balancing_weights = sample_weights[controls] * model.odds
    if not balancing_weights.any():
        raise NoOverlapError
    balancing_weights /= balancing_weights.sum()
    target = treated_basis @ target_weights
    imbalance = target - control_basis @ balancing_weights
    treated_model = _fit_outcome_model(treated_basis, outcome[treated], sample_weights[treated], target)
    control_model = _fit_outcome_model(control_basis, outcome[controls], sample_weights[controls], imbalance)

    gaps = (treated_model.coefficients - control_model.coefficients) @ treated_basis
    mean_gap = target_weights @ gaps
    mean_residual = balancing_weights @ control_model.residuals
    residual_influence = balancing_weights * (control_model.residuals - mean_residual)
    influence = -(control_basis @ residual_influence @ model.inverse_hessian @ model.basis) * model.scores
    influence[treated] += target_weights * (gaps - mean_gap) + treated_model.influence
    influence[controls] -= residual_influence + control_model.influence
    return float(mean_gap - mean_residual), influence


class _OutcomeModel(NamedTuple):
    coefficients: Floats
    residuals: Floats
    influence: Floats
    """That of `contrast` @ `coefficients`."""


def _fit_outcome_model(basis: Floats, outcome: Floats, weights: Floats, contrast: Floats) -> _OutcomeModel:
    weighted_basis = basis * weights
    gram = weighted_basis @ basis.T
    inverse = np.linalg.pinv(gram, EIGENVALUE_TOLERANCE, hermitian=True)
    direction = inverse @ contrast
    if np.abs(gram @ direction - contrast).max() > ALIAS_TOLERANCE:
        raise NoOverlapError
    coefficients = inverse @ (weighted_basis @ outcome)
    residuals = outcome - coefficients @ basis
    return _OutcomeModel(coefficients, residuals, (direction @ weighted_basis) * residuals)


def _evaluate_logit(index: Floats, is_treated: Floats, weights: Floats) -> tuple[Floats, float]:
    """Return the probabilities and the log-likelihood."""
    propensities = 1 / (1 + np.exp(-index))
    return propensities, weights @ np.log(np.abs(1 - is_treated - propensities))
