"""Leverage weights and small-sample factors of the sandwich estimators.

With N observations, K parameters, G clusters or periods, and the leverage h of a row:

    HC0   no correction
    HC1   covariance × N/(N − K)
    HC2   residual / √(1 − h)
    HC3   residual / (1 − h)
    CR1   covariance × (N − 1)/(N − K) × G/(G − 1)

Counts are scalars for one regression, or arrays with one element for each regression of a batch.

References:
    MacKinnon and White (1985), Journal of Econometrics 29, 305-325.
    Cameron and Miller (2015), Journal of Human Resources 50, 317-372.
"""

from typing import Any

import numpy as np

from betahat.kernels.arrays import Bools, Floats

HC_KINDS = ("HC0", "HC1", "HC2", "HC3")
FULL_LEVERAGE = 1 - 1e-9
"""A leverage above this is 1 up to rounding error."""


def requires_leverage(kind: str) -> bool:
    return kind in ("HC2", "HC3")


def has_unit_leverage(leverages: Floats) -> Bools:
    """Return the mask of the rows whose residual is zero whatever their error variance."""
    return leverages > FULL_LEVERAGE


def adjust_for_leverage(kind: str, residuals: Floats | float, leverages: Floats) -> Floats:
    """Divide `residuals` by √(1 − h) if `kind` is "HC2", or by 1 − h if it is "HC3".

    The result is meaningless where `has_unit_leverage`; the caller masks those rows.
    """
    complement = 1 - leverages
    return residuals / (complement if kind == "HC3" else np.sqrt(complement))


def compute_df_correction(nobs: Any, df_residual: Any) -> Any:
    """Return N/(N − K), or NaN if there are no residual degrees of freedom."""
    return nobs / mask_nonpositive(df_residual)


def compute_hc_correction(kind: str, nobs: Any, df_residual: Any) -> Any:
    """Return N/(N − K) for HC1 and 1 for the other kinds, or NaN if there are no residual degrees of freedom."""
    return compute_df_correction(nobs if kind == "HC1" else df_residual, df_residual)


def compute_parameter_correction(nobs: Any, df_residual: Any) -> Any:
    """Return (N − 1)/(N − K), the first factor of CR1, or NaN if there are no residual degrees of freedom."""
    return (nobs - 1) / mask_nonpositive(df_residual)


def apply_cluster_correction(factor: Any, cluster_count: Any) -> Any:
    """Multiply `factor` by G/(G − 1), the second factor of CR1. Return NaN if there are fewer than 2 clusters."""
    return factor * cluster_count / mask_nonpositive(cluster_count - 1)


def mask_nonpositive(values: Any) -> Any:
    """Replace values that are not positive by NaN, so that a ratio with them as its denominator is null."""
    if isinstance(values, np.ndarray):
        return np.where(values > 0, values, np.nan)
    return values if values > 0 else np.nan
