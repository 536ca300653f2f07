"""Predict y from a model of log(y), by smearing (Duan 1983, Journal of the American Statistical Association 78).

E[y | x] = exp(xβ) E[exp(u)] if the error u is independent of x, and the mean of exp(û) estimates the second factor.
"""

from functools import partial
from math import log
from operator import add
from typing import Any, NamedTuple

import numpy as np

from betahat.design.evaluate import evaluate_as_float64
from betahat.design.partition import RowRange
from betahat.errors import BetahatError
from betahat.estimate import Estimate, Predictor
from betahat.estimators.pipeline import FitResult
from betahat.formula.nodes import Node
from betahat.inference.fitted_values import compute_block_fitted_and_residuals
from betahat.kernels.arrays import Floats
from betahat.linalg.block import Block


class Logarithm(NamedTuple):
    """The function log(y + shift) / log_base."""

    log_base: float = 1.0
    shift: float = 0.0

    def invert_values(self, values: Floats, smearing_factor: float = 1.0) -> Floats:
        return np.asarray(smearing_factor * np.exp(self.log_base * values) - self.shift)


_LOGARITHMS = {"log": Logarithm(), "log1p": Logarithm(shift=1), "log2": Logarithm(log(2)), "log10": Logarithm(log(10))}


def find_outcome_logarithm(estimate: Estimate) -> Logarithm | None:
    """Return the logarithm that the formula applies to the outcome of a linear model, or None."""
    outcome = estimate.spec.formula.outcome.unwrapped
    if not outcome.is_call_to(*_LOGARITHMS) or estimate.predictor.link:
        return None
    logarithm = _LOGARITHMS[outcome.value]
    summands = outcome.args[0].unwrapped.list_signed_summands()
    constant = sum(node.value if sign == "+" else -node.value for sign, node in summands if node.kind == "number")
    has_subtracted_variable = any(sign == "-" and node.kind != "number" for sign, node in summands)
    return logarithm if has_subtracted_variable else logarithm._replace(shift=logarithm.shift + constant)


def compute_smearing_factor(result: FitResult) -> float:
    """Return the weighted mean of exp(û). Raises BetahatError unless the outcome is a logarithm."""
    estimate = result.estimate
    if (logarithm := find_outcome_logarithm(estimate)) is None:
        raise BetahatError(
            f'scale="original" predicts y from a linear model of log(y), but this is a {estimate.method} fit of '
            f"{estimate.outcome.name}. Write the logarithm in the formula, as in log(wage) ~ educ."
        )
    if result.saved_smearing_factor is not None:
        return result.saved_smearing_factor
    solution = estimate.scores.solution
    sum_block = partial(_sum_block, logarithm, estimate.predictor, estimate.outcome.term[0], estimate.spec.weights)
    sums, _ = estimate.sample.reduce_blocks(sum_block, add, solution.shift, solution.is_double_double)
    return float(sums[1] / sums[0])


def _sum_block(
    logarithm: Logarithm, predictor: Predictor, outcome: Node, weights: Node | None, block: Block, rows: RowRange
) -> Any:
    """Return Σw and Σw exp(û), with the user's weights and not those of a GLS transformation."""
    _, _, residuals = compute_block_fitted_and_residuals(predictor, outcome, block, rows)
    is_used = ~np.isnan(residuals)
    row_weights = np.broadcast_to(evaluate_as_float64(weights, rows) if weights else 1.0, len(residuals))[is_used]
    return np.array([row_weights.sum(), row_weights @ np.exp(logarithm.log_base * residuals[is_used])])
