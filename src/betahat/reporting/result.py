"""The base class of the public results that have coefficients."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Protocol

import polars as pl

from betahat.design.layout import Regressor
from betahat.estimators.pipeline import check_confidence_level
from betahat.inference.coefficients import Inference
from betahat.inference.distribution import CoefficientDistribution
from betahat.kernels.arrays import Floats
from betahat.reporting.frames import TermValues, build_single_row_frame, build_term_frame, build_term_values
lazy from betahat.formula.hypotheses import Alternative
lazy from betahat.inference.wald_test import WaldTest, run_wald_test
lazy from betahat.reporting.metadata import ModelMetadata


class Renderable(Protocol):
    """An object whose `str` is its text representation, and which notebooks display as HTML."""

    def _repr_html_(self) -> str: ...


class CoefficientResult(ABC):
    """A result with coefficients. It prints as a summary, and `table` and `plot_coefficients` accept it.

    A subclass implements the abstract members. If it is a dataclass, it needs `repr=False`.
    """

    @property
    def terms(self) -> list[str]:
        """The names of the coefficients, dropped ones included."""
        return [regressor.name for regressor in self._get_regressors()]

    @property
    def coef(self) -> TermValues:
        """The estimate of each term; None if the term was dropped."""
        return build_term_values(self.terms, self._inference.estimate)

    @property
    def std_error(self) -> TermValues:
        """The standard error of each term; None if it is not estimable."""
        return build_term_values(self.terms, self._inference.std_error)

    @property
    def p_value(self) -> TermValues:
        """The two-sided p-value of each term, for the null hypothesis that its coefficient is zero."""
        return build_term_values(self.terms, self._inference.p_value)

    @property
    def vcov(self) -> Floats:
        """The covariance matrix of the coefficients, in the order of `terms`; NaN where there is no standard error."""
        return self._build_distribution().compute_vcov()

    @property
    @abstractmethod
    def notes(self) -> tuple[str, ...]:
        """The rows and terms that were dropped, by cause, and any warnings about the estimates."""

    @property
    @abstractmethod
    def about(self) -> ModelMetadata:
        """The model's metadata: its method, formula, outcome, covariance, fixed effects and instruments."""

    def tidy(self, level: float | None = None, *, exponentiate: bool = False) -> pl.DataFrame:
        """Return a row for each term: estimate, std_error, statistic, p_value, conf_low and conf_high.

        Args:
            level: The confidence level of the intervals; by default, the one that the model was fitted with.
            exponentiate: Whether to report exp of each estimate and limit: odds ratios after `logit`, and rate ratios
                after `poisson`. The standard errors are then by the delta method, and the tests do not change.
        """
        if level is None:
            inference = self._inference
        else:
            inference = self._build_distribution().compute_coefficient_inference(check_confidence_level(level))
        if exponentiate:
            inference = inference.exponentiate_estimates()
        return build_term_frame(self.terms, inference._fields, inference)

    def glance(self) -> pl.DataFrame:
        """Return the model's statistics as one row. The columns depend on the estimator."""
        return build_single_row_frame(self._compute_statistics())

    def test(self, *restrictions: str | Sequence[str], alternative: Alternative | None = None) -> WaldTest:
        """Run a joint Wald test under this result's covariance. Nonlinear restrictions use the delta method.

        Args:
            restrictions: Equations in the terms, such as "educ = 0.1" or "exper / tenure = 1", or lists of them.
                An expression alone is tested against zero, and the name of a factor tests all its levels.
                "sum(lag(x, 0:4))" is the long-run effect of x, and "educ > 0" is a one-sided alternative.
            alternative: "greater" or "less" for a one-sided test of one equation.
        """
        return run_wald_test(self._build_distribution(), self._get_regressors(), restrictions, alternative)

    def __repr__(self) -> str:
        return str(self._build_summary())

    def _repr_html_(self) -> str:
        return self._build_summary()._repr_html_()

    @cached_property
    def _inference(self) -> Inference:
        return self._build_distribution().compute_coefficient_inference(None)

    @abstractmethod
    def _get_regressors(self) -> Sequence[Regressor]:
        """Return one regressor for each coefficient, in the order of the output."""

    @abstractmethod
    def _build_distribution(self) -> CoefficientDistribution:
        """Return the coefficients with their covariance and degrees of freedom."""

    @abstractmethod
    def _compute_statistics(self) -> Mapping[str, float]:
        """Return the columns of `glance`, with NaN for null."""

    @abstractmethod
    def _build_summary(self) -> Renderable:
        """Return what the result prints as."""
