"""The jump at the cutoff, with its conventional and its robust bias-corrected variance."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from betahat import limits
from betahat.errors import BetahatError, validate_choice, validate_integer
from betahat.estimators.causal.discontinuity.bandwidth import select_bandwidths
from betahat.estimators.causal.discontinuity.local_polynomial import (
    WEIGHT_KERNELS,
    InsufficientDataError,
    LocalFit,
    compute_residuals,
    compute_variance,
    fit_local_polynomial,
    linearize_ratio,
    partial_out_covariates,
)
from betahat.estimators.causal.discontinuity.sides import DiscontinuitySample, Side
from betahat.kernels.arrays import Bools, Floats

MIN_SELECTION_ROWS = 20
"""With fewer rows, the bandwidth is the largest distance from the cutoff."""
ZERO_JUMP_TOLERANCE = 1e-10
"""A jump in the treatment below this fraction of its range is rounding error."""


class Jump(NamedTuple):
    """The right limit minus the left limit at the cutoff, or the ratio of two such differences."""

    estimate: float
    std_error: float
    bias_corrected_estimate: float
    robust_std_error: float
    """The standard error of `bias_corrected_estimate`, which includes the variance of the correction."""


class DiscontinuityEstimate(NamedTuple):
    effect: Jump
    first_stage: Jump | None
    """The jump in the treatment; None in a sharp design."""
    bandwidth: float
    bias_bandwidth: float
    fits: Sequence[LocalFit]
    """The polynomial on each side, at `bandwidth`."""
    combinations: Floats
    """The combination of the columns that is the outcome, and any treatment, net of the covariates."""
    is_collinear: Bools
    """For each covariate, whether it was dropped."""


class _CorrectedFit(NamedTuple):
    """One side's polynomial, and the polynomial of the next degree that estimates its bias."""

    fit: LocalFit
    bias_fit: LocalFit

    @property
    def bias_scale(self) -> float:
        """The bias of the intercept of `fit`, per unit of the last coefficient of `bias_fit`."""
        bandwidth_ratio = self.fit.bandwidth / self.bias_fit.bandwidth
        return float(self.fit.bias_constants[0] * bandwidth_ratio**self.bias_fit.degree)

    @property
    def biases(self) -> Floats:
        return np.asarray(self.bias_scale * self.bias_fit.coefficients[-1])

    def compute_variances(self, combination: Floats, variance_kind: str) -> Floats:
        """Return the variance of the intercept of a `combination` of the columns, before and after the correction."""
        fit, bias_fit = self
        row_count = max(fit.row_count, bias_fit.row_count)
        weights = fit.compute_equivalent_weights(0)
        corrected_weights = np.zeros(row_count)
        corrected_weights[: fit.row_count] = weights
        corrected_weights[: bias_fit.row_count] -= self.bias_scale * bias_fit.compute_equivalent_weights(-1)
        residuals = compute_residuals(fit, combination, row_count, variance_kind)
        variance = compute_variance(fit, weights, residuals, variance_kind)
        if variance_kind != "NN":
            residuals = compute_residuals(bias_fit, combination, row_count, variance_kind)
        return np.array([variance, compute_variance(bias_fit, corrected_weights, residuals, variance_kind)])


@dataclass(frozen=True)
class LocalPolynomial:
    """The options of the estimator. It holds no data."""

    degree: int
    kernel: str
    variance_kind: str
    """One of "NN" for nearest neighbours, "HC0" to "HC3", or "CR1"."""

    def __post_init__(self) -> None:
        validate_integer("degree", self.degree, 0, limits.LOCAL_DEGREE)
        validate_choice("kernel", self.kernel, WEIGHT_KERNELS)

    @np.errstate(all="ignore")
    def select_bandwidths(self, data: DiscontinuitySample) -> tuple[float, float]:
        """Return the bandwidth of the estimate, and that of its bias."""
        if data.nobs < MIN_SELECTION_ROWS:
            return data.max_distance, data.max_distance
        try:
            return select_bandwidths(data, WEIGHT_KERNELS[self.kernel], self.degree, self.variance_kind)
        except InsufficientDataError as error:
            raise BetahatError(f"The bandwidth cannot be selected. {error} Pass bandwidth=.") from None

    @np.errstate(all="ignore")
    def estimate_jump(
        self, data: DiscontinuitySample, bandwidth: float, bias_bandwidth: float
    ) -> DiscontinuityEstimate:
        """Raise InsufficientDataError if the rows within the bandwidths do not identify the effect."""
        kernel = WEIGHT_KERNELS[self.kernel]

        def fit_side(side: Side) -> _CorrectedFit:
            fit = fit_local_polynomial(side, kernel, bandwidth, self.degree)
            return _CorrectedFit(fit, fit_local_polynomial(side, kernel, bias_bandwidth, self.degree + 1))

        try:
            left, right = data.map_sides(fit_side)
        except InsufficientDataError as error:
            raise InsufficientDataError(f"{error} Pass a wider bandwidth= or a lower degree=.") from None
        fits = (left.fit, right.fit)
        combinations, is_collinear = partial_out_covariates(fits, data.outcome_count)
        jumps = right.fit.coefficients[0] - left.fit.coefficients[0]

        def build_jump(estimate: float, gradient: Floats) -> Jump:
            variances = data.map_sides(
                lambda side: (left if side.sign < 0 else right).compute_variances(gradient, self.variance_kind)
            )
            std_error, robust_std_error = np.sqrt(np.add(*variances)).tolist()
            return Jump(
                estimate, std_error, estimate - float(gradient @ (right.biases - left.biases)), robust_std_error
            )

        effect = float(combinations[0] @ jumps)
        first_stage = None
        if data.treatment is not None:
            first_stage = build_jump(float(combinations[1] @ jumps), combinations[1])
            _check_first_stage(first_stage, fits, data.treatment.label)
            effect /= first_stage.estimate
        jump = build_jump(effect, linearize_ratio(combinations, jumps))
        return DiscontinuityEstimate(jump, first_stage, bandwidth, bias_bandwidth, fits, combinations, is_collinear)


def _check_first_stage(first_stage: Jump, fits: Sequence[LocalFit], treatment_name: str) -> None:
    treatment_range = np.ptp(np.concatenate([fit.side.columns[1, : fit.row_count] for fit in fits]))
    if not treatment_range or abs(first_stage.estimate) <= ZERO_JUMP_TOLERANCE * treatment_range:
        raise InsufficientDataError(
            f"The treatment {treatment_name} does not jump at the cutoff, so its effect is not identified. "
            "Check cutoff= and treatment=, and that no covariate determines the treatment."
        )
