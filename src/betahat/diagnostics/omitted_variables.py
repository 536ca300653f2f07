"""The decomposition of omitted-variable bias of Gelbach (2016)."""

from dataclasses import dataclass
from math import nan

import numpy as np
import polars as pl

from betahat.diagnostics.nested_models import (
    build_not_nested_error,
    build_sample_mismatch_error,
    check_comparable,
    derive_restrictions_by_name,
    has_same_effects,
    list_missing_terms,
)
from betahat.display import Displayable, DisplaySection, format_significant
from betahat.errors import BetahatError
from betahat.estimate import LeastSquaresEstimate
from betahat.inference.row_values import find_kept_regressor, list_kept_regressors
from betahat.kernels.arrays import Floats


@dataclass(frozen=True, eq=False, repr=False)
class OmittedBias(Displayable):
    """The change in each coefficient between nested fits, by added variable, as returned by `omitted_bias`.

    short = long + Σ (an added variable's coefficient) × (its auxiliary slope on the term). The identity is exact, and
    does not depend on the order of the added variables (Gelbach, 2016).
    """

    short: dict[str, float]
    """The terms' coefficients in the short model."""
    long: dict[str, float]
    """The same terms' coefficients in the long model."""
    omitted: dict[str, float]
    """The added variables' coefficients in the long model."""
    slopes: Floats
    """The auxiliary slopes, of shape (terms, added variables): each added variable on the short model's regressors."""

    @property
    def bias(self) -> dict[str, float]:
        """The short coefficient minus the long coefficient, for each term."""
        return {term: value - self.long[term] for term, value in self.short.items()}

    def tidy(self) -> pl.DataFrame:
        """A row for each term and added variable. Its `contribution` to the bias is `coefficient` × `slope`."""
        coefficients = np.array([*self.omitted.values()])
        contributions = self.slopes * coefficients
        biases = np.array([[bias or nan] for bias in self.bias.values()])
        columns = {
            "term": [term for term in self.short for _ in self.omitted],
            "omitted": [*self.omitted] * len(self.short),
            "coefficient": np.tile(coefficients, len(self.short)),
            "slope": self.slopes.ravel(),
            "contribution": contributions.ravel(),
            "share": (contributions / biases).ravel(),
        }
        return pl.DataFrame(columns, nan_to_null=True)

    def build_sections(self) -> list[DisplaySection]:
        frame = self.tidy().drop("term")
        omitted_count = len(self.omitted)
        sections: list[DisplaySection] = []
        for index, (term, bias) in enumerate(self.bias.items()):
            change = f"{'−' if bias < 0 else '+'} {format_significant(abs(bias))}"
            short = format_significant(self.short[term])
            long = format_significant(self.long[term])
            sections.append(f"{term}: short {short} = long {long} {change}")
            sections.append(frame.slice(index * omitted_count, omitted_count))
        return [
            *sections,
            "A contribution is the omitted variable's coefficient in the long model, times its slope on the term in a "
            "regression on all the short model's regressors. The long model may itself omit variables.",
        ]


def decompose_omitted_bias(short: LeastSquaresEstimate, long: LeastSquaresEstimate, term: str | None) -> OmittedBias:
    """Decompose the change in the coefficient of `term`, or of every slope if `term` is None."""
    check_comparable(short, long)
    if not has_same_effects(short, long):
        raise BetahatError("The fits absorb different effects. Write those that differ as factor() terms.")
    if missing_terms := list_missing_terms(short, long):
        raise build_not_nested_error(short, long, missing_terms)
    if derive_restrictions_by_name(short, long) is None:
        raise build_sample_mismatch_error()
    short_columns = {regressor.name: regressor.column for regressor in list_kept_regressors(short)}
    long_columns = {regressor.name: regressor.column for regressor in list_kept_regressors(long)}
    added = {name: column for name, column in long_columns.items() if name not in short_columns}
    if not added:
        raise BetahatError("The long model adds no regressor to the short one, so there is no change to explain.")
    slope_names = [name for name, column in short_columns.items() if column]
    terms = (slope_names or [*short_columns]) if term is None else [find_kept_regressor(short, term).name]
    # With C C′ = (X′X)⁻¹, the auxiliary slopes are −C₁C₂′(C₂C₂′)⁻¹, so they need no rows.
    long_coefficients = long.solution.coefficients
    inverse_root = long.solution.to_coefficients
    directions, triangular_factor = np.linalg.qr(inverse_root[[*added.values()]].T)
    auxiliary_slopes = -np.linalg.solve(
        triangular_factor, (inverse_root[[long_columns[name] for name in terms]] @ directions).T
    ).T
    return OmittedBias(
        {name: float(short.solution.coefficients[short_columns[name]]) for name in terms},
        {name: float(long_coefficients[long_columns[name]]) for name in terms},
        {name: float(long_coefficients[column]) for name, column in added.items()},
        auxiliary_slopes,
    )
