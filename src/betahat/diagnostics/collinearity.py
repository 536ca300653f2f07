"""Collinearity measures, computed from the moments with no pass over the rows."""

from collections.abc import Iterator
from itertools import groupby
from math import exp, nan, sqrt
from typing import NamedTuple

import numpy as np

from betahat.estimate import LeastSquaresEstimate
from betahat.estimators.least_squares import solve_normal_equations
from betahat.formula.terms import format_term_label
from betahat.inference.row_values import list_kept_regressors
from betahat.kernels.arrays import Floats
from betahat.linalg.moments import shift_gram

ZERO_CORRELATION_TOLERANCE = 1e-14
"""A cross-product below this fraction of the product of its columns' norms is rounding error."""


class VarianceInflation(NamedTuple):
    term: str
    factor: float
    column_count: int
    """Greater than 1 for the generalised factor of a term with several columns."""


def compute_condition_number(estimate: LeastSquaresEstimate) -> float:
    """Return the 2-norm condition number of √W X, neither centred nor scaled, as statsmodels does."""
    estimate = refit_without_instruments(estimate)
    kept = estimate.solution.kept
    inverse_root = estimate.solution.to_coefficients
    if not len(kept):
        return nan
    # Only a matrix's largest singular value is always accurate, so X's smallest is taken from the inverse.
    largest = np.linalg.eigvalsh(compute_unshifted_gram(estimate)[np.ix_(kept, kept)])[-1]
    return sqrt(largest) * float(np.linalg.norm(inverse_root[kept], 2))


def iter_variance_inflation(estimate: LeastSquaresEstimate) -> Iterator[VarianceInflation]:
    """Yield each column's VIF, 1 / (1 − R²) on the other columns; then the GVIF of each multi-column term.

    The GVIF is det((X′WX)ₜₜ) det(((X′WX)⁻¹)ₜₜ) over the term's columns t (Fox and Monette, 1992).
    """
    estimate = refit_without_instruments(estimate)
    solution = estimate.solution
    shifted_gram = estimate.moments.gram
    centered_gram = shifted_gram - np.outer(shifted_gram[0], shifted_gram[0]) / shifted_gram[0, 0]
    uncentered_gram = compute_unshifted_gram(estimate)

    def compute_factor(columns: list[int]) -> float:
        inverse_root = solution.to_coefficients[columns]
        # R² is centred if the other columns span the constant.
        is_centered = solution.constant is not None and np.all(
            np.square(inverse_root @ solution.constant) < 1e-16 * np.vecdot(inverse_root, inverse_root)
        )
        gram = (centered_gram if is_centered else uncentered_gram)[np.ix_(columns, columns)]
        if len(columns) == 1:
            return float(gram[0, 0] * (inverse_root[0] @ inverse_root[0]))
        return exp(np.linalg.slogdet(gram).logabsdet + np.linalg.slogdet(inverse_root @ inverse_root.T).logabsdet)

    slopes = [regressor for regressor in list_kept_regressors(estimate) if regressor.column]
    for regressor in slopes:
        yield VarianceInflation(regressor.name, compute_factor([regressor.column]), 1)
    for term, regressors in groupby(slopes, lambda regressor: regressor.term):
        columns = [regressor.column for regressor in regressors]
        if len(columns) > 1:
            yield VarianceInflation(format_term_label(term), compute_factor(columns), len(columns))


def compute_unshifted_gram(estimate: LeastSquaresEstimate) -> Floats:
    """Return Z′WZ without the column shift. Rounding error, as between disjoint dummies, is set to 0."""
    gram = shift_gram(estimate.moments.gram, estimate.moments.shift)
    norms = np.sqrt(np.abs(gram.diagonal()))
    return np.where(np.abs(gram) < ZERO_CORRELATION_TOLERANCE * np.outer(norms, norms), 0.0, gram)


def refit_without_instruments(estimate: LeastSquaresEstimate) -> LeastSquaresEstimate:
    """Return the OLS estimate on the same regressors."""
    if not estimate.is_instrumented:
        return estimate
    roles = estimate.roles._replace(instruments=None)
    return estimate._replace(roles=roles, solution=solve_normal_equations(estimate.sample, estimate.moments, roles))
