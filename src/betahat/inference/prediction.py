"""Predictions with their intervals."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from betahat.covariance.base import compute_t_interval
from betahat.design.evaluate import evaluate_as_float64
from betahat.design.partition import RowRange
from betahat.design.spec import Names, build_column_request
from betahat.errors import BetahatError, validate_choice
from betahat.estimate import Estimate, LeastSquaresEstimate
from betahat.estimators.pipeline import FitResult, check_confidence_level
from betahat.inference.coefficients import compute_standard_errors
from betahat.inference.fitted_values import compute_block_fitted_and_residuals
from betahat.inference.new_data import (
    build_prediction_spec,
    detach_estimate_data,
    get_interval_weights,
    load_prediction_sample,
    map_new_rows,
    mask_inestimable_rows,
)
from betahat.inference.smearing import compute_smearing_factor, find_outcome_logarithm
from betahat.io.opening import Data, open_source
from betahat.io.read_options import ReadOptions
from betahat.io.source import Source
from betahat.kernels.arrays import Floats
from betahat.kernels.double_double import round_to_float64
from betahat.linalg.block import Block
lazy from betahat.io.inherited import open_with_inherited_options

COLUMNS = ("fitted", "std_error", "conf_low", "conf_high")


class PredictionOptions(NamedTuple):
    """The options of `Fit.predict` with the same names."""

    interval: str | None = None
    level: float | None = None
    scale: str = "response"
    smearing_factor: float = 1.0


def build_prediction_options(
    result: FitResult, interval: str | None, level: float | None, scale: str
) -> PredictionOptions:
    """Validate the options, and estimate the smearing factor if `scale` needs it."""
    options = PredictionOptions(interval, level, scale)
    _validate_options(result.estimate, options)
    return options._replace(smearing_factor=compute_smearing_factor(result)) if scale == "original" else options


def compute_predictions(result: FitResult, source: Source | None, options: PredictionOptions) -> dict[str, Floats]:
    """Predict the rows of `source`, or those of the fit if it is None. NaN where a regressor is missing."""
    estimate = result.estimate
    if source is None:
        *values, _residuals = estimate.scores.concatenate_blocks(build_in_sample_predictor(result, options))
    else:
        predict_block = partial(_predict_new_block, _detach_data(result), options)
        values = list(map_new_rows(estimate, load_prediction_sample(estimate, source, options.interval), predict_block))
    return dict(zip(COLUMNS, values, strict=False))


def open_new_data(
    estimate: Estimate | LeastSquaresEstimate, data: Data, read_options: ReadOptions, keep: Names = None
) -> Source:
    """Open `data` with the fit's read options, except those that `read_options` overrides."""
    if not estimate.sample.source.read_options:
        return open_source(data, read_options)
    kept_columns = [keep] if isinstance(keep, str) else keep or ()
    required_columns = [*build_column_request(build_prediction_spec(estimate, None)), *kept_columns]
    return open_with_inherited_options(data, read_options, estimate.sample.source, required_columns)


def build_in_sample_predictor(result: FitResult, options: PredictionOptions) -> Callable[[Block, RowRange], Floats]:
    """Return a function that maps a block of the fit's rows to the prediction `COLUMNS`, followed by the residuals."""
    return partial(_predict_fitted_block, _detach_data(result), options)


def _validate_options(estimate: Estimate, options: PredictionOptions) -> None:
    validate_choice("scale", options.scale, ("response", "link", "original"))
    if options.level is not None:
        check_confidence_level(options.level)
    if options.interval is None:
        return
    validate_choice("interval", options.interval, ("confidence", "prediction"))
    estimate.predictor.require_link_derivatives(f"interval={options.interval!r}")
    if options.interval == "prediction" and estimate.predictor.link:
        raise BetahatError(
            f'interval="prediction" adds a normal error of constant variance, so it does not apply to a '
            f'{estimate.method} fit. Use interval="confidence" for the conditional mean.'
        )
    if options.interval == "confidence" and options.scale == "original":
        raise BetahatError(
            'With scale="original", a confidence interval would omit the sampling error of the smearing factor. '
            'Use interval="prediction", or fit the mean of the outcome directly with poisson().'
        )
    if estimate.effects:
        raise BetahatError(
            "Absorbed effects have no standard errors, so predictions with them have no interval. "
            "Write the effects as factor() terms to get one."
        )


def _detach_data(result: FitResult) -> FitResult:
    return result._replace(estimate=detach_estimate_data(result.estimate))


def _predict_fitted_block(result: FitResult, options: PredictionOptions, block: Block, rows: RowRange) -> Floats:
    estimate = result.estimate
    linear_predictor, _, residuals = compute_block_fitted_and_residuals(
        estimate.predictor, estimate.outcome.term[0], block, rows
    )
    return np.vstack([_build_prediction_columns(result, options, block, rows, linear_predictor), residuals])


def _predict_new_block(result: FitResult, options: PredictionOptions, block: Block, rows: RowRange) -> Floats:
    estimate = result.estimate
    # A likelihood fit drops separated rows, so even its own data can have rows that it does not identify.
    is_strict = estimate.predictor.link is None
    is_inestimable = mask_inestimable_rows(estimate, block, rows, is_strict)
    linear_predictor = estimate.predictor.compute_linear_predictor(block)
    linear_predictor[is_inestimable] = np.nan
    if estimate.effects:
        residual_combination = round_to_float64(estimate.solution.residual)
        linear_predictor += estimate.effects.predict_effects(residual_combination, rows, block.keep, is_strict)
    if estimate.spec.offset:
        linear_predictor += evaluate_as_float64(estimate.spec.offset, rows)
    return _build_prediction_columns(result, options, block, rows, block.fill_excluded_rows(linear_predictor, np.nan))


def _build_prediction_columns(
    result: FitResult, options: PredictionOptions, block: Block, rows: RowRange, linear_predictor: Floats
) -> Floats:
    """Return the `COLUMNS` on the requested scale, or only the first without an interval.

    The limits for the response are the inverse link of those for the linear predictor, so they stay in its range.
    """
    predictor = result.estimate.predictor
    if options.scale == "original" and (logarithm := find_outcome_logarithm(result.estimate)):
        log_columns = _build_prediction_columns(result, options._replace(scale="link"), block, rows, linear_predictor)
        columns = logarithm.invert_values(log_columns)  # quantiles need no smearing
        columns[0] = logarithm.invert_values(linear_predictor, options.smearing_factor)
        columns[1:2] = np.nan  # a standard error on the log scale has no equivalent
        return columns
    if options.interval is None:
        return (linear_predictor if options.scale == "link" else predictor.apply_inverse_link(linear_predictor))[None]
    columns = _add_interval(result, options.interval, options.level, block, rows, linear_predictor)
    if options.scale == "link" or predictor.link is None:
        return columns
    _, std_errors, conf_low, conf_high = columns
    fitted, conf_low, conf_high = map(predictor.link.compute_mean, (linear_predictor, conf_low, conf_high))
    return np.array([fitted, std_errors * predictor.link.compute_derivative(linear_predictor), conf_low, conf_high])


def _compute_error_variances(estimate: Estimate, interval: str, block: Block, rows: RowRange) -> Floats:
    """Return the variance of a new error in each row."""
    variances = _divide_dispersion_by_weights(estimate, interval, block, rows)
    if (model := estimate.predictor.error_variance) is None:
        return variances
    return model.unit_variance + variances * np.exp(block.combine_columns(model.log_scale))


def _divide_dispersion_by_weights(estimate: Estimate, interval: str, block: Block, rows: RowRange) -> Floats:
    """Return σ²/w for each row; NaN where the weight is missing, zero or infinite."""
    if (node := get_interval_weights(estimate, interval)) is None:
        return np.broadcast_to(estimate.scores.dispersion, block.row_count)
    weights = evaluate_as_float64(node, rows)
    if (block.select_used_rows(weights) < 0).any():
        min_weight = np.nanmin(block.select_used_rows(weights))
        raise BetahatError(
            f"The weights {node.label} include the negative value {min_weight:g}. Correct or remove the row."
        )
    return estimate.scores.dispersion / np.where((weights > 0) & np.isfinite(weights), weights, np.nan)


def _add_interval(
    result: FitResult, interval: str, level: float | None, block: Block, rows: RowRange, fitted: Floats
) -> Floats:
    """Return the `COLUMNS`. `std_error` is that of the mean for "confidence", and of a new outcome for "prediction"."""
    regressors = result.estimate.solution.regressors
    covariance = result.covariance
    level = level or result.level
    error_variances = _compute_error_variances(result.estimate, interval, block, rows)
    chunk_columns = []
    for chunk in block.iter_chunks(regressors.shape[1] + 1):
        offset = chunk.start - block.start
        row_slice = slice(offset, offset + chunk.row_count)
        chunk_fitted = fitted[row_slice]
        contrasts = chunk.multiply_matrix(regressors).T
        std_errors = compute_standard_errors(result, contrasts)
        if interval == "prediction":
            std_errors = np.sqrt(std_errors**2 + error_variances[row_slice])
        if interval == "prediction" or covariance.reference is None:
            conf_low, conf_high = compute_t_interval(chunk_fitted, std_errors, covariance.df, level)
        else:
            _, conf_low, conf_high = covariance.reference.compute_inference(contrasts, chunk_fitted, std_errors, level)
        chunk_columns.append([chunk_fitted, chunk.fill_excluded_rows(std_errors, np.nan), conf_low, conf_high])
    return np.concatenate(chunk_columns, axis=-1)
