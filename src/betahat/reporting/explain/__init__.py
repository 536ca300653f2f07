"""A fit explained for students: the derivation, the interpretation and the assumptions."""

from dataclasses import dataclass

from betahat.display import Displayable, DisplaySection, SectionHeading
from betahat.estimators.pipeline import FitResult
from betahat.reporting.explain.assumptions import describe_assumptions
from betahat.reporting.explain.derivation import describe_derivation
from betahat.reporting.explain.interpretations import describe_coefficients
from betahat.reporting.explain.methods import describe_method_derivation


@dataclass(frozen=True, eq=False, repr=False)
class Explanation(Displayable):
    """The result of `Fit.explain`. Each attribute is a list of paragraphs."""

    derivation: list[DisplaySection]
    """It may include a table of the normal equations."""
    readings: list[str]
    """A general paragraph, followed by the interpretation of each coefficient."""
    assumptions: list[str]

    def build_sections(self) -> list[DisplaySection | SectionHeading]:
        return [
            SectionHeading("Derivation"),
            *self.derivation,
            SectionHeading("Interpretation"),
            *self.readings,
            SectionHeading("Assumptions"),
            *self.assumptions,
        ]


def build_explanation(result: FitResult) -> Explanation:
    estimate = result.estimate
    derivation = describe_derivation(result) if estimate.least_squares else describe_method_derivation(result)
    return Explanation(
        derivation=list(derivation),
        readings=describe_coefficients(estimate),
        assumptions=describe_assumptions(result),
    )
