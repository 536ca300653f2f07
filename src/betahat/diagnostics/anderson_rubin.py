"""The Anderson-Rubin confidence set for one endogenous coefficient, which is valid under weak instruments.

A value b is in the set if the instruments are jointly insignificant in a regression of y − bx on them and the controls.
With π their coefficients, V the covariance of π and c the critical value, that is π′V⁻¹π < c, which holds exactly when
the acceptance matrix cV − ππ′ is positive definite. That matrix is quadratic in b, so the boundaries of the set solve a
quadratic eigenvalue problem, and no grid search is needed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from math import inf
from typing import ClassVar

import numpy as np
from scipy.linalg import eigvals
from scipy.special import fdtri

from betahat.covariance.base import is_inestimable
from betahat.display import Displayable, DisplaySection, format_significant
from betahat.display.number_format import format_named_value, format_p_value, format_percent
from betahat.errors import BetahatError, format_count
from betahat.estimators.pipeline import FitResult
from betahat.estimators.reduced_form import ReducedForm, build_reduced_form
from betahat.inference.coefficients import compute_standard_errors, compute_wald_test
from betahat.kernels.arrays import Floats

type Intervals = tuple[tuple[float, float], ...]


@dataclass(frozen=True, repr=False)
class ConfidenceSet(Displayable):
    """A confidence set that is valid under weak instruments, with the test that the coefficient is zero."""

    method: ClassVar[str]
    statistic_name: ClassVar[str]
    term: str
    level: float
    intervals: Intervals
    """Usually one. Weak instruments can give unbounded intervals, and invalid instruments an empty set."""
    statistic: float
    """The test statistic for a coefficient of zero."""
    p_value: float
    covariance: str

    def build_sections(self) -> list[DisplaySection]:
        interval_texts = [f"[{format_significant(low)}, {format_significant(high)}]" for low, high in self.intervals]
        set_text = " and ".join(interval_texts) or "empty"
        p_value_text = format_named_value("p", format_p_value(self.p_value))
        sections: list[DisplaySection] = [
            f"{format_percent(self.level)} {self.method} set for {self.term}: {set_text}",
            f"Test of a zero coefficient: {self.statistic_name} = {format_significant(self.statistic)}, "
            f"{p_value_text}. Covariance: {self.covariance}.",
        ]
        if not self.intervals:
            sections.append(
                "Every value is rejected, which is evidence against the overidentifying restrictions: "
                "at least one instrument may be invalid."
            )
        elif np.isinf(self.intervals).any():
            sections.append("The set is unbounded: the instruments are too weak.")
        return sections


class AndersonRubin(ConfidenceSet):
    """An Anderson-Rubin confidence set. Its `statistic` is F."""

    method = "Anderson-Rubin"
    statistic_name = "F"


def compute_anderson_rubin_set(result: FitResult, level: float) -> AndersonRubin:
    reduced_form = build_univariate_reduced_form(result, "An Anderson-Rubin set")
    (term,) = reduced_form.endogenous_names
    intervals = find_accepted_intervals(reduced_form, partial(_compute_acceptance_matrix, reduced_form, level=level))
    statistic, p_value = compute_wald_test(
        reduced_form.regress_on_instruments(reduced_form.outcome),
        reduced_form.outcome[: reduced_form.instrument_count],
        reduced_form.instrument_contrasts,
    )
    return AndersonRubin(term, level, intervals, statistic, p_value, result.covariance.name)


def build_univariate_reduced_form(result: FitResult, operation: str) -> ReducedForm:
    """Return the reduced form. Raise a BetahatError that names `operation` unless one regressor is endogenous."""
    reduced_form = build_reduced_form(result.estimate.require_two_stage(), result.covariance_estimator)
    endogenous_count = len(reduced_form.endogenous_names)
    if endogenous_count != 1:
        raise BetahatError(
            f"{operation} requires exactly one endogenous regressor, but this fit has {endogenous_count}."
        )
    return reduced_form


def find_accepted_intervals(reduced_form: ReducedForm, compute_acceptance: Callable[[Floats], Floats]) -> Intervals:
    """Return the b for which `compute_acceptance`, quadratic in the coordinates of y − bx, is positive definite."""
    coefficient = reduced_form.endogenous_coefficients.item()
    residual = reduced_form.residual
    # Let b = coefficient + t × scale, so that y − bx = residual − t × step, in which both vectors have the same norm.
    scale = float(np.linalg.norm(residual) / np.linalg.norm(reduced_form.endogenous))
    step = reduced_form.endogenous[:, 0] * scale
    constant = compute_acceptance(residual)
    quadratic = compute_acceptance(step)
    linear = compute_acceptance(residual - step) - constant - quadratic
    t_intervals = _find_positive_definite_intervals(constant, linear, quadratic)
    return tuple((coefficient + scale * low, coefficient + scale * high) for low, high in t_intervals)


def _compute_acceptance_matrix(reduced_form: ReducedForm, variable: Floats, level: float) -> Floats:
    """Return cV − ππ′ for the regression on the instruments of `variable`, given in reduced-form coordinates.

    Raises:
        BetahatError: If V is not estimable, or has too few degrees of freedom for a joint test.
    """
    instrument_count = reduced_form.instrument_count
    contrasts = reduced_form.instrument_contrasts
    regression = reduced_form.regress_on_instruments(variable)
    covariance = regression.covariance
    nonestimable_directions = covariance.nonestimable_directions
    if nonestimable_directions is not None and is_inestimable(contrasts, nonestimable_directions).any():
        raise BetahatError(
            "There is no Anderson-Rubin set: an instrument depends on one cluster, period, location or row, "
            "so its variance is not estimable. Use instruments that vary in several, or a permutation test."
        )
    is_testable = covariance.df >= instrument_count and variable.any()
    if not is_testable or np.isnan(compute_standard_errors(regression, contrasts)).any():
        raise BetahatError(
            "This fit has too few degrees of freedom or too little residual variation to test "
            f"{format_count(instrument_count, 'instrument')} jointly."
        )
    critical_value = instrument_count * fdtri(instrument_count, covariance.df, level)
    coefficients = variable[:instrument_count]
    scaled_covariance: Floats = critical_value * reduced_form.drop_control_block(covariance)
    return scaled_covariance - np.outer(coefficients, coefficients)


def _find_positive_definite_intervals(constant: Floats, linear: Floats, quadratic: Floats) -> list[tuple[float, float]]:
    """Return the maximal intervals of t on which constant + linear t + quadratic t² is positive definite.

    Definiteness can change only where the determinant is zero: at the real eigenvalues of the companion pencil.
    """
    zeros = np.zeros_like(constant)
    scaled_identity = np.eye(len(constant)) * np.abs(constant).max()
    roots = eigvals(
        np.block([[zeros, scaled_identity], [-constant, -linear]]),
        np.block([[scaled_identity, zeros], [zeros, quadratic]]),
    )
    real_roots = np.unique(roots[np.isfinite(roots) & (roots.imag == 0)].real).tolist()
    intervals: list[tuple[float, float]] = []
    previous_high = None
    for low, high in pairwise([-inf, *real_roots, inf]):
        t = np.tan(np.arctan([low, high]).mean())  # an interior point, even if the interval is unbounded
        if np.linalg.eigvalsh(constant + linear * t + quadratic * t**2).min() > 0:
            if low == previous_high:  # merge with the adjacent interval
                low, _ = intervals.pop()
            intervals.append((low, high))
            previous_high = high
    return intervals
