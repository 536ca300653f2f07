"""The bandwidth, common to both sides, that minimises the asymptotic mean squared error of the estimated jump.

The optimal bandwidth for a coefficient of a local polynomial depends on its variance, which is estimated at a
rule-of-thumb pilot bandwidth, and on the next derivative of the mean. That derivative needs a bandwidth of its own, so
the selection has three stages, which start from a polynomial over all rows. The constants are those of rdrobust's
"mserd" selector, so that the two programs agree.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from betahat.estimators.causal.discontinuity.local_polynomial import (
    InsufficientDataError,
    LocalFit,
    WeightKernel,
    compute_residuals,
    compute_variance,
    find_distinct_distance,
    fit_local_polynomial,
    linearize_ratio,
    partial_out_covariates,
)
from betahat.estimators.causal.discontinuity.sides import DiscontinuitySample, Side
from betahat.kernels.arrays import Floats

MASS_POINT_SHARE = 0.2
"""The running variable has mass points if this share of the rows on one side repeat a value."""
MIN_PILOT_VALUES = 10
"""With mass points, the pilot bandwidths cover this many distinct values on each side."""
BOUNDARY_PADDING = 1 + 2.0**-26
"""Widens a bandwidth so that the row at its boundary has a positive weight."""
NORMAL_INTERQUARTILE_RANGE = 1.349
REGULARIZATION_FACTOR = 3
"""The multiple of the bias estimate's variance that is added to its square, which keeps the bandwidth finite."""


class _Stage(NamedTuple):
    """One selection: the bandwidth for the coefficient of u^`power` in a polynomial of `degree`."""

    degree: int
    power: int
    bias_bandwidth: float | None
    """The bandwidth at which the bias is estimated. None selects all rows, and no regularization."""


class _Selector(NamedTuple):
    data: DiscontinuitySample
    kernel: WeightKernel
    variance_kind: str
    pilot_bandwidth: float

    def solve_stage(self, stage: _Stage) -> float:
        left, right = self.data.map_sides(partial(self._estimate_error_terms, stage))
        variance, _, bias_variance = left + right
        squared_bias = (right[1] - left[1]) ** 2 + REGULARIZATION_FACTOR * bias_variance
        ratio = (2 * stage.power + 1) * variance / (2 * (stage.degree + 1 - stage.power) * squared_bias)
        if not ratio > 0:
            raise InsufficientDataError(
                f"The variance within {self.pilot_bandwidth:.4g} of the cutoff is zero or undefined: the outcome is "
                "constant there, or one side has too few rows or clusters."
            )
        return min(self.pilot_bandwidth * float(ratio) ** (1 / (2 * stage.degree + 3)), self.data.max_distance)

    def _estimate_error_terms(self, stage: _Stage, side: Side) -> Floats:
        """Return the coefficient's variance, its bias and the variance of that bias, at the pilot bandwidth."""
        pilot = fit_local_polynomial(side, self.kernel, self.pilot_bandwidth, stage.degree)
        combination = self._select_combination(pilot, stage.power)
        variance = self._compute_coefficient_variance(pilot, combination, stage.power)

        next_power = stage.degree + 1
        bias_bandwidth = stage.bias_bandwidth or side.distances[-1] * BOUNDARY_PADDING
        bias_fit = fit_local_polynomial(side, self.kernel, bias_bandwidth, next_power)
        scale = pilot.bias_constants[stage.power] * (self.pilot_bandwidth / bias_bandwidth) ** next_power
        bias = scale * (bias_fit.coefficients[next_power] @ combination)
        if stage.bias_bandwidth is None:
            return np.array([variance, bias, 0.0])
        return np.array(
            [variance, bias, scale**2 * self._compute_coefficient_variance(bias_fit, combination, next_power)]
        )

    def _select_combination(self, pilot: LocalFit, power: int) -> Floats:
        """Return the combination of the columns whose mean squared error is minimised."""
        combinations, _ = partial_out_covariates([pilot], self.data.outcome_count)
        if self.data.treatment is not None and any(map(self._has_constant_treatment, self.data.sides)):
            combinations = combinations[:1]  # one-sided noncompliance: the ratio is undefined on that side
        return linearize_ratio(combinations, pilot.coefficients[power] + (0 if power else self.data.shift))

    def _has_constant_treatment(self, side: Side) -> bool:
        treatment = side.columns[1, : side.distances.searchsorted(self.pilot_bandwidth)]
        return bool((treatment == treatment[:1]).all())

    def _compute_coefficient_variance(self, fit: LocalFit, combination: Floats, power: int) -> float:
        residuals = compute_residuals(fit, combination, fit.row_count, self.variance_kind)
        return compute_variance(fit, fit.compute_equivalent_weights(power), residuals, self.variance_kind)


def select_bandwidths(
    data: DiscontinuitySample, kernel: WeightKernel, degree: int, variance_kind: str
) -> tuple[float, float]:
    """Return the bandwidth for the jump in a polynomial of `degree`, and the one for its bias.

    Raises:
        InsufficientDataError: If a pilot regression is not identified.
    """
    min_bandwidth = _compute_min_pilot_bandwidth(data)
    distinct_count = sum(side.distinct_count for side in data.sides)
    reference_bandwidth = kernel.pilot_constant * _compute_robust_scale(data) * distinct_count**-0.2
    selector = _Selector(data, kernel, variance_kind, max(min(reference_bandwidth, data.max_distance), min_bandwidth))
    derivative_bandwidth = max(selector.solve_stage(_Stage(degree + 2, degree + 2, None)), min_bandwidth)
    bias_bandwidth = selector.solve_stage(_Stage(degree + 1, degree + 1, derivative_bandwidth))
    return selector.solve_stage(_Stage(degree, 0, bias_bandwidth)), bias_bandwidth


def has_mass_points(data: DiscontinuitySample) -> bool:
    return any(1 - side.distinct_count / len(side.distances) >= MASS_POINT_SHARE for side in data.sides)


def _compute_min_pilot_bandwidth(data: DiscontinuitySample) -> float:
    if not has_mass_points(data):
        return 0.0
    distances = (find_distinct_distance(side.distances, MIN_PILOT_VALUES) for side in data.sides)
    limits = (distance or side.distances.item(-1) for distance, side in zip(distances, data.sides, strict=True))
    return max(limits) * BOUNDARY_PADDING


def _compute_robust_scale(data: DiscontinuitySample) -> float:
    """Return the lesser of the running variable's standard deviation and its normalised interquartile range."""
    left, right = data.sides
    nobs = data.nobs
    total = right.distances.sum() - left.distances.sum()
    sum_of_squares = sum(np.einsum("i,i", side.distances, side.distances) for side in data.sides)

    def get_order_statistic(rank: int) -> float:
        index = rank - len(left.distances)
        return right.distances.item(index) if index >= 0 else -left.distances.item(-1 - index)

    # A quartile averages two order statistics where the empirical distribution function is flat.
    lower, upper = (get_order_statistic((k * nobs - 1) // 4) + get_order_statistic(k * nobs // 4) for k in (1, 3))
    standard_deviation = np.sqrt((sum_of_squares - total**2 / nobs) / (nobs - 1))
    return float(min(standard_deviation, (upper - lower) / 2 / NORMAL_INTERQUARTILE_RANGE))
