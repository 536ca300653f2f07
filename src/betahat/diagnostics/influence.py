"""Leave-one-out influence measures in closed form (Belsley, Kuh and Welsch, 1980; Cook, 1977).

With frequency weights, the observation that is left out is one replicate of the row.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

from betahat.covariance.corrections import has_unit_leverage
from betahat.covariance.robust import LeverageFunction, build_leverage_function
from betahat.design.partition import RowRange
from betahat.errors import BetahatError
from betahat.estimate import LeastSquaresEstimate, get_score_basis
from betahat.estimators.pipeline import FitResult
from betahat.inference.row_values import check_row_matrix_size, compute_row_values, list_kept_regressors, whiten_values
from betahat.kernels.arrays import Floats
from betahat.linalg.block import Block

MEASURES = ("leverage", "standardized_residual", "studentized_residual", "cooks_distance", "dffits", "loo_error")


class _InfluenceInputs(NamedTuple):
    """The quantities of the full fit that each block's measures depend on."""

    compute_leverage: LeverageFunction
    has_frequency_weights: bool
    residual_variance: float
    df_residual: int
    rank: int
    dfbetas_directions: Floats
    """Z @ dfbetas_directions is X(X′WX)⁻¹, with column j divided by √((X′WX)⁻¹)ⱼⱼ."""


def tabulate_influence(result: FitResult) -> pl.DataFrame:
    return pl.DataFrame(compute_influence_measures(result.least_squares), nan_to_null=True)


def compute_influence_measures(estimate: LeastSquaresEstimate, *, dfbetas: bool = True) -> dict[str, Floats]:
    """Return the columns in `MEASURES` and, if `dfbetas`, a column `dfbetas_<term>` for each kept term.

    Unused rows are NaN. Rows with leverage 1 are NaN in every column but `leverage`.
    """
    if estimate.is_instrumented:
        raise BetahatError(
            "These influence measures hold for least squares, not for 2SLS. Look at those of fit.first_stages()."
        )
    regressors = list_kept_regressors(estimate) if dfbetas else []
    names = [*MEASURES, *(f"dfbetas_{regressor.name}" for regressor in regressors)]
    check_row_matrix_size(estimate, len(names), "The influence measures")
    contrasts = estimate.solution.to_coefficients[[regressor.column for regressor in regressors]]
    inputs = _InfluenceInputs(
        build_leverage_function(estimate),
        estimate.spec.has_frequency_weights,
        estimate.residual_variance,
        estimate.df_residual,
        estimate.rank,
        get_score_basis(estimate.solution) @ (contrasts.T / np.linalg.norm(contrasts, axis=1)),
    )
    values = compute_row_values(estimate, partial(_compute_block_influence, inputs))
    return dict(zip(names, values, strict=True))


def _compute_block_influence(inputs: _InfluenceInputs, block: Block, residuals: Floats, rows: RowRange) -> Floats:
    leverage = inputs.compute_leverage(block, rows)
    complement = np.where(has_unit_leverage(leverage), np.nan, 1 - leverage)
    leverage_odds = leverage / complement
    whitened = whiten_values(inputs.has_frequency_weights, block, residuals)
    standardized = whitened / np.sqrt(inputs.residual_variance * complement)
    # s²₍ᵢ₎ / s², which is 0 if row i has the only nonzero residual.
    variance_ratio = np.maximum(inputs.df_residual - standardized**2, 0) / (inputs.df_residual - 1 or np.nan)
    studentized = standardized / np.sqrt(variance_ratio)
    cooks_distance = standardized**2 * leverage_odds / inputs.rank
    dffits = studentized * np.sqrt(leverage_odds)
    output = np.empty((len(MEASURES) + inputs.dfbetas_directions.shape[1], block.row_count))
    output[: len(MEASURES)] = [leverage, standardized, studentized, cooks_distance, dffits, residuals / complement]
    scale = whiten_values(inputs.has_frequency_weights, block, studentized / np.sqrt(complement))
    for direction, dfbetas in zip(inputs.dfbetas_directions.T, output[len(MEASURES) :], strict=True):
        np.multiply(block.combine_columns(direction), scale, out=dfbetas)
    return output
