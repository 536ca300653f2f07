"""How closely a new row must satisfy an alias: a linear dependency among the columns of the fitted data.

A large mean, as of a date such as 20200101, must not widen the tolerance.
"""

from typing import Any

import numpy as np

from betahat.estimate import Estimate, LeastSquaresEstimate
from betahat.kernels.arrays import Floats

COLLINEARITY_TOLERANCE = 1e-5
"""The fraction of the deviations that cancel in an alias by which a row may violate it."""
EXACT_TOLERANCE = 1e-10
"""The same for an exact alias. It also bounds the relative error of an integer."""
FRACTION_TOLERANCE = 2.0**-22
"""Bounds the relative error of a value that is not an integer, and so may come from float32."""
COEFFICIENT_ROUNDING = 1e-12


def compute_value_errors(values: Floats) -> Floats:
    """Bound the storage error of each value."""
    return np.abs(values) * np.where(values == np.rint(values), EXACT_TOLERANCE, FRACTION_TOLERANCE)


def has_integer_coefficients(alias: Floats, deviations: Floats) -> Any:
    """Whether an alias is exact, as those of dummies and totals are. Rounded data would perturb its coefficients.

    The first axis runs over the columns of Z, which have the standard `deviations`. A second one may index aliases.
    """
    errors = np.abs(alias - np.rint(alias)) * deviations
    return errors[1:].max(0) <= COEFFICIENT_ROUNDING * (np.abs(alias) * deviations)[1:].max(0)


def is_exact_alias(estimate: Estimate, alias: Floats, deviations: Floats) -> bool:
    """An alias omits the absorbed effects, which may explain a column only up to its rounding."""
    return not estimate.effects and bool(has_integer_coefficients(alias, deviations))


def compute_standard_deviations(estimate: Estimate | LeastSquaresEstimate) -> Floats:
    """Return the weighted standard deviation of each column of Z."""
    return np.asarray(np.sqrt(estimate.centered_sums_of_squares / estimate.moments.gram[0, 0]))


def compute_alias_residual(estimate: Estimate, alias: Floats) -> float:
    """Return the root mean square of Z @ `alias` in the fitted data, which is the rounding error of its variables."""
    moments = estimate.moments
    combination = alias.copy()
    combination[0] += alias[1 : 1 + len(moments.shift)] @ (moments.shift - estimate.solution.shift)
    return float(np.sqrt(abs(combination @ moments.gram @ combination) / moments.gram[0, 0]))
