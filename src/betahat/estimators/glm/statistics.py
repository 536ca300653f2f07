"""The columns of `glance` for a likelihood. They take a pass over the rows, so they are computed on request."""

from functools import partial
from math import log, nan
from operator import add

import numpy as np

from betahat.design.partition import RowRange
from betahat.design.sample import Sample
from betahat.estimate import Estimate, WaldFunction
from betahat.estimators.glm.newton import MAX_ITERATIONS, NONCANONICAL_TOLERANCE, maximize_likelihood
from betahat.estimators.glm.steps import StepSolver
from betahat.estimators.glm.working import Coefficients, LikelihoodModel
from betahat.kernels.arrays import Floats
from betahat.linalg.block import Block
from betahat.linalg.moments import NO_SHIFT


def compute_likelihood_statistics(
    model: LikelihoodModel, point: Coefficients, estimate: Estimate, run_wald_test: WaldFunction
) -> dict[str, float]:
    """Return the log-likelihood, the deviance, McFadden's R², the Wald test of all slopes, AIC and BIC.

    The null model has a constant and the offset. The log-likelihood is flat at `point`, so its error there is nil.
    """
    scores = estimate.scores
    sample = estimate.sample.replace_design(working_model=None, transform=None)
    null_constant = _fit_null_constant(sample, model)
    sum_block = partial(_sum_block, model, point, null_constant, estimate.spec.has_frequency_weights)
    sums, _ = sample.reduce_blocks(sum_block, add, NO_SHIFT)
    log_likelihood, null_log_likelihood, deviance, null_deviance = sums.tolist()
    solution = scores.solution
    contrasts = solution.to_coefficients[solution.kept[solution.kept > 0]]
    values = solution.coefficients[solution.kept[solution.kept > 0]]
    if solution.constant is not None and 0 not in solution.kept:  # a full set of dummies
        contrasts = np.linalg.qr(solution.constant[:, None], "complete").Q.T[1:]
        values = contrasts @ solution.theta
    f_statistic, p_value = run_wald_test(values, contrasts)
    return {
        "nobs": scores.nobs,
        "log_likelihood": log_likelihood,
        "null_log_likelihood": null_log_likelihood,
        "deviance": max(deviance, 0.0),
        "null_deviance": max(null_deviance, 0.0),
        "pseudo_r_squared": 1 - log_likelihood / null_log_likelihood if null_log_likelihood < 0 else nan,
        "wald_statistic": f_statistic * len(values),
        "wald_p_value": p_value,
        "df_model": len(values),
        "df_residual": scores.df_residual,
        "aic": 2 * scores.rank - 2 * log_likelihood,
        "bic": log(scores.nobs) * scores.rank - 2 * log_likelihood,
    }


def _fit_null_constant(sample: Sample, model: LikelihoodModel) -> float:
    if model.offset is None:
        return float(model.family.apply_link(np.array(model.outcome.mean)))
    layout = sample.design.layout
    null_layout = layout._replace(roles=layout.roles._replace(regressors=np.zeros(1, np.intp)))
    solver = StepSolver(sample.replace_design(layout=null_layout), model._replace(effects=None))
    point = maximize_likelihood(solver, NONCANONICAL_TOLERANCE, MAX_ITERATIONS)
    return nan if point is None else float(point.columns[0])


def _sum_block(
    model: LikelihoodModel,
    point: Coefficients,
    null_constant: float,
    has_frequency_weights: bool,
    block: Block,
    rows: RowRange,
) -> Floats:
    """Return the log-likelihoods of the model and of the null model, and then their deviances."""
    family = model.family
    outcome = block.select_used_rows(block.dense[0])
    weights = np.ones(len(outcome)) if block.weights is None else block.select_used_rows(block.weights)
    etas = np.array([model.multiply_coefficients(point, block, rows), np.full(block.row_count, null_constant)])
    if (offset := model.evaluate_offset(block, rows)) is not None:
        etas += offset
    values = family.compute_likelihood(outcome, block.select_used_rows(etas)).value
    constant = family.sum_likelihood_constants(outcome, weights, has_frequency_weights)
    deviances = 2 * (family.compute_saturated_likelihood(outcome) - values) @ weights
    return np.append(values @ weights + constant, deviances)
