"""Coefficients in standard deviations of the outcome per standard deviation of each term."""

from typing import Any

import numpy as np

from betahat.errors import BetahatError
from betahat.estimators.pipeline import FitResult
from betahat.inference.coefficients import compute_coefficient_inference


def standardize_coefficients(result: FitResult) -> dict[str, Any]:
    """Return the columns of `tidy` for the slopes, rescaled.

    The standard deviations are weighted, are computed from the rows used before any within transformation, and are
    treated as constants.
    """
    estimate = result.estimate
    if estimate.predictor.inverse_link is not None:
        raise BetahatError(
            f"standardized() does not apply to a {estimate.method} fit, whose coefficients are not in the units of the "
            "outcome. Write scale(x) in the formula, or use margins()."
        )
    sums_of_squares = estimate.centered_sums_of_squares
    slope_indices = [index for index, regressor in enumerate(estimate.regressors) if regressor.column]
    slopes = [estimate.regressors[index] for index in slope_indices]
    ss_outcome = sums_of_squares[estimate.outcome.column] or np.nan
    sd_ratios = np.sqrt(sums_of_squares[[slope.column for slope in slopes]] / ss_outcome)
    columns: dict[str, Any] = {"term": [slope.name for slope in slopes]}
    for name, values in compute_coefficient_inference(result)._asdict().items():
        is_scale_free = name in ("statistic", "p_value")
        columns[name] = values[slope_indices] if is_scale_free else values[slope_indices] * sd_ratios
    return columns
