"""betahat as a scikit-learn regressor."""

from numbers import Real
from typing import Any, Self

import numpy as np

from betahat.api.ols import ols_arrays
from betahat.covariance.registry import Vcov
from betahat.design.layout import INTERCEPT
from betahat.errors import build_missing_package_error
from betahat.kernels.arrays import Floats

try:
    from sklearn.base import BaseEstimator, RegressorMixin
    from sklearn.utils import check_array
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError as error:
    raise build_missing_package_error("scikit-learn", "sklearn") from error


class OLSRegressor(RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """Least squares for scikit-learn's pipelines and cross-validation.

    `fit` sets `coef_`, with 0 for a column that is collinear with earlier ones; `intercept_`; and `fit_`, the `Fit`
    with standard errors and tests.

    Args:
        fit_intercept: Whether to add a constant.
        vcov: The covariance estimator of `fit_`, such as "HC1".
    """

    def __init__(self, fit_intercept: bool = True, vcov: Vcov = None) -> None:
        self.fit_intercept = fit_intercept
        self.vcov = vcov

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the coefficients, and return this estimator.

        Args:
            X: The regressors, of shape (n, k).
            y: The outcome, of shape (n,).
            sample_weight: Analytic weights, of shape (n,), or one weight for all rows.
        """
        X, y = validate_data(self, X, y, dtype=[np.float64, np.float32], y_numeric=True)
        row_count, feature_count = X.shape
        weights = None if sample_weight is None else _validate_sample_weight(sample_weight, row_count)
        names = getattr(self, "feature_names_in_", [f"x{index}" for index in range(feature_count)])
        columns = {INTERCEPT.name: np.ones(row_count)} if self.fit_intercept else {}
        columns.update(zip(names, X.T, strict=True))
        self.fit_ = ols_arrays(y, columns, vcov=self.vcov, weights=weights)
        coefficients = [value or 0.0 for value in self.fit_.coef.values()]
        self.intercept_ = coefficients.pop(0) if self.fit_intercept else 0.0
        self.coef_ = np.array(coefficients)
        return self

    def predict(self, X: Any) -> Floats:
        """Return the fitted value of each row.

        Args:
            X: The regressors, with the same columns as in `fit`.
        """
        check_is_fitted(self)
        fitted_values: Floats = validate_data(self, X, reset=False) @ self.coef_ + self.intercept_
        return fitted_values


def _validate_sample_weight(sample_weight: Any, row_count: int) -> Floats:
    """Return one weight per row. Invalid weights raise ValueError, as scikit-learn's conventions require."""
    if isinstance(sample_weight, Real):
        sample_weight = np.full(row_count, sample_weight)
    weights: Floats = check_array(
        sample_weight, ensure_2d=False, dtype=[np.float64, np.float32], input_name="sample_weight"
    )
    if weights.shape != (row_count,):
        raise ValueError(f"sample_weight must have shape ({row_count},), not {weights.shape}.")
    if not weights.any():
        raise ValueError("sample_weight is zero in every row. At least one weight must be positive.")
    return weights
