"""The result of one of many outcomes. Its `Estimate` costs more than its numbers do, so it is built on first use."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from betahat.covariance.base import CovarianceEstimate
from betahat.estimate import Estimate
from betahat.estimators.pipeline import FitResult
from betahat.formula.model import Formula
from betahat.linalg.solution import LeastSquaresSolution


@dataclass(eq=False)
class DeferredResult:
    formula: Formula
    solution: LeastSquaresSolution
    covariance: CovarianceEstimate
    template: FitResult
    """Another outcome's result, with the same terms, degrees of freedom and options. Neither has a dropped term."""
    build_estimate: Callable[[], Estimate]

    @cached_property
    def result(self) -> FitResult:
        return self.template._replace(estimate=self.build_estimate(), covariance=self.covariance)


type ModelResult = FitResult | DeferredResult


def resolve_result(result: ModelResult) -> FitResult:
    return result.result if isinstance(result, DeferredResult) else result


def get_template(result: ModelResult) -> FitResult:
    """Return a result with the same terms and options, without building one."""
    return result.template if isinstance(result, DeferredResult) else result


def get_formula(result: ModelResult) -> Formula:
    return result.formula if isinstance(result, DeferredResult) else result.estimate.spec.formula
