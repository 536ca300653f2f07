"""The distribution of one estimate whose tests and intervals are those of a bias-corrected version of it."""

from math import inf
from typing import NamedTuple

import numpy as np

from betahat.inference.coefficients import Inference, run_t_tests
from betahat.kernels.arrays import Floats


class BiasCorrectedDistribution(NamedTuple):
    """A `CoefficientDistribution` of one coefficient, with a normal reference distribution."""

    estimate: float
    std_error: float
    bias_corrected_estimate: float
    robust_std_error: float
    covariance_name: str
    level: float

    @property
    def is_student_t(self) -> bool:
        return True

    def extract_coefficients(self) -> tuple[Floats, Floats]:
        return np.array([self.estimate]), np.eye(1)

    def compute_vcov(self) -> Floats:
        return np.array([[self.std_error**2]])

    def compute_coefficient_inference(self, level: float | None) -> Inference:
        return self._replace(level=level or self.level).compute_contrast_inference(*self.extract_coefficients())

    def compute_contrast_inference(self, values: Floats, contrasts: Floats) -> Inference:
        slopes = contrasts[:, 0]
        corrected_values = values + slopes * (self.bias_corrected_estimate - self.estimate)
        robust_inference = run_t_tests(corrected_values, np.abs(slopes) * self.robust_std_error, inf, self.level)
        return robust_inference._replace(estimate=values, std_error=np.abs(slopes) * self.std_error)

    def compute_joint_test(self, values: Floats, contrasts: Floats) -> tuple[float, float]:
        inference = self.compute_contrast_inference(values, contrasts)
        return inference.statistic.item() ** 2, inference.p_value.item()

    def get_denominator_df(self, contrasts: Floats) -> float:
        return inf
