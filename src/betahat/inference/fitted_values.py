"""The fitted values and the residuals of the rows of a fit."""

from functools import partial

import numpy as np

from betahat.design.evaluate import evaluate_as_float64
from betahat.design.partition import RowRange
from betahat.estimate import Estimate, Predictor, compute_block_residuals
from betahat.formula.nodes import Node
from betahat.kernels.arrays import Floats
from betahat.linalg.block import Block


def compute_fitted_and_residuals(estimate: Estimate) -> Floats:
    """Return an array of shape (2, input rows), with NaN where a row was not used."""
    result: Floats = estimate.scores.concatenate_blocks(
        partial(_stack_fitted_and_residuals, estimate.predictor, estimate.outcome.term[0])
    )
    return result


def compute_block_fitted_and_residuals(
    predictor: Predictor, outcome: Node, block: Block, rows: RowRange
) -> tuple[Floats, Floats, Floats]:
    """Return the linear predictor, the fitted values and the residuals of a block of the fit's own rows."""
    outcomes = evaluate_as_float64(outcome, rows)
    if predictor.compute_fitted_eta is not None:
        linear_predictor = predictor.compute_fitted_eta(block, rows)
        fitted = predictor.apply_inverse_link(linear_predictor)
        return linear_predictor, fitted, outcomes - fitted
    residuals = block.fill_excluded_rows(compute_block_residuals(block, predictor.solution), np.nan)
    linear_predictor = outcomes - residuals
    return linear_predictor, predictor.apply_inverse_link(linear_predictor), residuals


def _stack_fitted_and_residuals(predictor: Predictor, outcome: Node, block: Block, rows: RowRange) -> Floats:
    _, fitted, residuals = compute_block_fitted_and_residuals(predictor, outcome, block, rows)
    return np.array([fitted, residuals])
