"""Frisch-Waugh-Lovell: one coefficient of a multiple regression, as the slope of a simple one."""

from dataclasses import dataclass
from math import nan

import numpy as np
import polars as pl

from betahat.design.partition import RowRange
from betahat.display import Displayable, DisplaySection, format_significant
from betahat.errors import BetahatError, format_list
from betahat.estimate import get_score_basis
from betahat.estimators.pipeline import FitResult
from betahat.inference.coefficients import compute_standard_errors
from betahat.inference.row_values import (
    collect_row_weights,
    compute_row_values,
    find_kept_regressor,
    list_kept_regressors,
)
from betahat.kernels.arrays import Floats
from betahat.linalg.block import Block


@dataclass(frozen=True, eq=False, repr=False)
class PartialRegression(Displayable):
    """The Frisch-Waugh-Lovell regression for one term, as returned by `Fit.partial`.

    The term and the outcome are each regressed on the controls. The slope between the two residual vectors equals the
    term's coefficient in the full model.
    """

    term: str
    """The name of the term."""
    outcome: str
    """The name of the outcome."""
    controls: tuple[str, ...]
    """The names of the other regressors, followed by "the fixed effects" if any are absorbed."""
    x: pl.Series
    """The term's residuals on the controls, for each row of the input; null where the row was not used."""
    y: pl.Series
    """The outcome's residuals on the controls."""
    weights: pl.Series | None
    """The weight of each input row; None if the fit has no weights."""
    estimate: float
    """The slope of y on x, which is the term's coefficient in the fit."""
    std_error: float
    """The standard error in the full model. That of y on x alone would have the wrong degrees of freedom."""
    r_squared: float
    """The partial R²: the fraction of the sum of squares of y that x explains."""
    ss_x: float
    """The weighted sum of squares of x."""

    @property
    def slope(self) -> float:
        """The same as `estimate`."""
        return self.estimate

    @property
    def data(self) -> pl.DataFrame:
        """The columns x and y, and the weights if there are any."""
        return pl.DataFrame([self.x, self.y] if self.weights is None else [self.x, self.y, self.weights])

    def build_sections(self) -> list[DisplaySection]:
        controls = format_list(self.controls) if self.controls else "nothing"
        ratio = "Σxy / Σx²" if self.weights is None else "Σwxy / Σwx²"
        numerator = format_significant(self.estimate * self.ss_x, 6)
        denominator = format_significant(self.ss_x, 6)
        std_error = format_significant(self.std_error) or "unknown"
        r_squared = format_significant(self.r_squared) or "undefined"
        return [
            f"Frisch-Waugh-Lovell for {self.term}",
            f"1. Regress {self.term} on {controls}. The residuals x are the part of {self.term} that is its own.",
            f"2. Regress {self.outcome} on the same, and call the residuals y.",
            f"3. The slope of y on x is {ratio} = {numerator} / {denominator} = {format_significant(self.estimate)}, "
            f"the coefficient in the full model (standard error {std_error}). The partial R² is {r_squared}.",
            f"Step 1 is the one that matters: {self.outcome} itself on x gives the same slope, "
            f"but y on {self.term} itself in general does not.",
        ]


def compute_partial_regression(result: FitResult, term: str) -> PartialRegression:
    estimate = result.least_squares
    if estimate.is_instrumented:
        raise BetahatError(
            "A 2SLS coefficient is not the slope between two sets of residuals. Use partial() on a least squares fit, "
            "such as one of fit.first_stages()."
        )
    solution = estimate.solution
    column = find_kept_regressor(estimate, term).column
    contrast = solution.to_coefficients[column]
    slope = float(solution.coefficients[column])
    # The coefficient is Σwxy / Σwx², so x is the term's column of X(X′WX)⁻¹ times Σwx²; and y = slope × x + û.
    ss_x = 1 / float(contrast @ contrast)
    direction = get_score_basis(solution) @ contrast * ss_x

    def compute_partial_residuals(block: Block, residuals: Floats, _: RowRange) -> Floats:
        x = block.combine_columns(direction)
        return np.array([x, slope * x + residuals])

    x, y = compute_row_values(estimate, compute_partial_residuals)
    controls = [regressor.name for regressor in list_kept_regressors(estimate) if regressor.column != column]
    if estimate.effects:
        controls.append("the fixed effects")
    weights = pl.Series("weight", collect_row_weights(estimate), nan_to_null=True) if estimate.spec.weights else None
    ss_y = slope**2 * ss_x + solution.ss_residual
    return PartialRegression(
        term=term,
        outcome=estimate.outcome.name,
        controls=tuple(controls),
        x=pl.Series("x", x, nan_to_null=True),
        y=pl.Series("y", y, nan_to_null=True),
        weights=weights,
        estimate=slope,
        std_error=float(compute_standard_errors(result, contrast[None])[0]),
        r_squared=slope**2 * ss_x / ss_y if ss_y else nan,
        ss_x=ss_x,
    )
