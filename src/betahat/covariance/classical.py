"""The classical covariance s²(X′WX)⁻¹ for homoskedastic, uncorrelated errors. In θ it is s²I.

Reference: Wooldridge (2010), Econometric Analysis of Cross Section and Panel Data, chapter 4.
"""

from dataclasses import dataclass
from typing import ClassVar

from betahat.covariance.base import CovarianceEstimate, CovarianceEstimator
from betahat.covariance.corrections import compute_df_correction
from betahat.estimate import ScoreModel
from betahat.kernels.arrays import get_identity_matrix


@dataclass(frozen=True)
class Classical(CovarianceEstimator):
    name: ClassVar[str] = "classical"

    def compute_covariance(self, model: ScoreModel) -> CovarianceEstimate:
        matrix = get_identity_matrix(len(model.solution.theta)) * model.dispersion
        correction = 1.0 if model.is_asymptotic else compute_df_correction(model.nobs, model.df_residual)
        return CovarianceEstimate(matrix, model.df_inference, self.name, correction=correction)
