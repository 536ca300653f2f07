"""The outcome's mean in bins of one variable, net of the other terms.

The bins' dummies and the controls go into one regression. Binning residuals instead distorts any relation that is not
a straight line (Cattaneo, Crump, Farrell and Feng, "On Binscatter", 2024).
"""

from typing import Any

import numpy as np

from betahat import limits
from betahat.diagnostics.observed import ModelVariable, ObservedValues
from betahat.diagnostics.refit import make_synthetic_column, refit_with_columns
from betahat.errors import BetahatError, validate_integer
from betahat.estimate import LeastSquaresEstimate
from betahat.estimators.pipeline import FitResult
from betahat.formula.nodes import Node
from betahat.formula.terms import Term
from betahat.inference.row_values import list_kept_regressors
from betahat.kernels.arrays import Floats, Ints

_BIN_COLUMN = make_synthetic_column("bin")
_BIN_FACTOR = Node(f"factor({_BIN_COLUMN.code})", "call", "factor", (_BIN_COLUMN,))


def compute_binned_means(
    result: FitResult, variable: ModelVariable, data: ObservedValues, bin_count: Any
) -> tuple[Floats, Floats]:
    """Return each bin's mean of `variable`, and its mean outcome with the controls at their means."""
    estimate = result.least_squares
    bin_count = validate_integer("bins", bin_count, 2, limits.BINS)
    if estimate.is_instrumented:
        raise BetahatError("Bins' means do not show a 2SLS slope. Bin a first stage or the reduced form instead.")
    bins = _assign_bins(data.x, data.weights, bin_count)
    weights = 1.0 if data.weights is None else data.weights
    bin_weights = np.bincount(bins, data.weights)
    x, y = (np.bincount(bins, weights * values) / bin_weights for values in (data.x, data.y))
    terms = {regressor.term: regressor for regressor in list_kept_regressors(estimate) if regressor.term}
    binned_terms = {
        term
        for term, regressor in terms.items()
        if any(atom in variable.atoms for atom, _ in (*regressor.powers, *regressor.levels))
    }
    controls = [term for term in terms if term not in binned_terms]
    if not (controls or estimate.effects) or len(bin_weights) == 1:
        return x, y
    refit = _regress_on_bins(result, bins, controls)
    columns = [regressor.column for regressor in refit.regressors if regressor.term == (_BIN_FACTOR,)]
    has_all_bins = len(columns) >= len(bin_weights) - 1 and np.isin(columns, refit.solution.kept).all()
    if not has_all_bins or _has_control_aliased_with_bins(refit, columns):
        raise BetahatError(
            f"The other terms explain some bins of {variable.label} exactly. Ask for fewer bins, "
            'or draw "added_variable".'
        )
    bin_effects = np.append(0.0, refit.solution.coefficients[columns])
    return x, bin_effects + np.average(y - bin_effects, weights=bin_weights)


def _assign_bins(x: Floats, weights: Floats | None, bin_count: int) -> Ints:
    """Return each row's bin index: quantile bins as far as ties allow, or one bin for each value if there are few."""
    sorted_x = np.sort(x)
    edges = sorted_x[np.flatnonzero(sorted_x[1:] != sorted_x[:-1])]
    if len(edges) >= bin_count:
        probabilities = np.arange(1, bin_count) / bin_count
        quantiles = np.quantile(
            sorted_x if weights is None else x, probabilities, weights=weights, method="inverted_cdf"
        )
        edges = np.unique(quantiles[quantiles < sorted_x[-1]])
    return edges.searchsorted(x)


def _regress_on_bins(result: FitResult, bins: Ints, controls: list[Term]) -> LeastSquaresEstimate:
    result.least_squares.sample.require_in_memory("A binned scatter with controls")
    codes = result.least_squares.compute_residuals().copy()
    codes[~np.isnan(codes)] = bins
    return refit_with_columns(result, {_BIN_COLUMN: codes}, terms=((_BIN_FACTOR,), *controls), has_intercept=True)


def _has_control_aliased_with_bins(refit: LeastSquaresEstimate, columns: list[int]) -> bool:
    """Return whether a control was dropped as collinear with the bin dummies, which then include its effect."""
    return any(np.abs(alias[columns]).max() > 1e-7 for alias in refit.solution.aliases.values())
