"""Absorbed fixed effects, as the consumers of an estimate see them."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from betahat.design.partition import RowRange
from betahat.design.sample import Sample
from betahat.formula.model import GroupKey
from betahat.kernels.arrays import Bools, Floats
from betahat.linalg.moments import Moments
lazy from betahat.fixed_effects.solver.normal_equations import EffectSolver


class EstimatedEffects(Protocol):
    """Absorbed fixed effects. The blocks of the sample then hold within-transformed columns."""

    @property
    def sizes(self) -> Sequence[int]:
        """The number of groups of each effect in the formula."""

    @property
    def rank(self) -> int: ...

    @property
    def means(self) -> Floats:
        """The weighted mean of each column of Z after the constant, before the within transformation."""

    @property
    def centered_sums_of_squares(self) -> Floats:
        """The weighted sums of squares of those columns about the `means`."""

    @property
    def notes(self) -> Sequence[str]: ...

    @property
    def explained(self) -> Sequence[int]:
        """The columns of Z that are collinear with the effects."""

    @property
    def solver(self) -> EffectSolver:
        """For data in memory, its cells are the rows used."""

    def find_nested_effects(self, sample: Sample, clusters: Sequence[GroupKey]) -> list[bool]:
        """For each effect, whether each of its groups lies within one cluster."""

    def compute_non_nested_rank(self, sample: Sample, clusters: Sequence[GroupKey]) -> int:
        """The rank that a clustered correction counts, which excludes effects nested in a cluster."""

    def build_leverage_function(self, sample: Sample) -> Callable[[RowRange], Floats]:
        """The effects' contribution to each row's leverage, per unit of weight. Raises BetahatError if too costly."""

    def predict_effects(
        self, combination: Floats, rows: RowRange, keep: Bools | None, is_strict: bool = True
    ) -> Floats:
        """The effects' fit of Z @ combination in new rows, for the solution's residual or one of its aliases.

        A row that the effects do not identify raises BetahatError if `is_strict`, and is NaN otherwise.
        """


def compute_weighted_means(moments: Moments, effects: EstimatedEffects | None) -> Floats:
    """Return the weighted mean of each column of Z, before any shift or within transformation."""
    if effects:
        return np.append(1.0, effects.means)
    means: Floats = moments.gram[0] / moments.gram[0, 0]
    means[1 : 1 + len(moments.shift)] += moments.shift
    return means


def compute_centered_sums_of_squares(moments: Moments, effects: EstimatedEffects | None) -> Floats:
    """Return the weighted sum of squares of each column of Z about its mean, before any within transformation."""
    if effects:
        return np.append(0.0, effects.centered_sums_of_squares)
    gram = moments.gram
    sums_of_squares: Floats = (gram.diagonal() - gram[0] ** 2 / gram[0, 0]).clip(0)
    return sums_of_squares
