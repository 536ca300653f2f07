"""The two-way fixed effects estimate as a weighted mean of all two-group, two-period comparisons.

References:
    Goodman-Bacon (2021), Journal of Econometrics 225, 254-277.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import permutations
from typing import NamedTuple

import numpy as np
import polars as pl

from betahat.display import Displayable, DisplaySection, format_significant
from betahat.errors import BetahatError
from betahat.estimators.causal.did.panel import StaggeredPanel


class _Comparison(NamedTuple):
    comparison: str
    treated: str
    control: str
    estimate: float
    weight: float


@dataclass(frozen=True, eq=False, repr=False)
class BaconDecomposition(Displayable):
    """The comparisons that a regression on a treatment dummy with unit and time effects averages."""

    _comparisons: pl.DataFrame

    @property
    def estimate(self) -> float:
        """The two-way fixed effects coefficient, which is the weighted mean of the comparisons."""
        return float((self._comparisons["estimate"] * self._comparisons["weight"]).sum())

    def tidy(self) -> pl.DataFrame:
        """Return a row for each pair of cohorts: comparison, treated, control, estimate and weight."""
        return self._comparisons.clone()

    def summarize_comparisons(self) -> pl.DataFrame:
        """Return a row for each type of comparison, with its weighted mean estimate and its total weight."""
        weight = pl.col("weight")
        return self._comparisons.group_by("comparison", maintain_order=True).agg(
            (pl.col("estimate") * weight).sum() / weight.sum(), weight.sum()
        )

    def build_sections(self) -> list[DisplaySection]:
        title = (
            f"Goodman-Bacon decomposition of the two-way fixed effects estimate, {format_significant(self.estimate)}"
        )
        caveat = "A comparison with earlier-treated or always-treated controls is biased if effects change over time."
        return [title, self.summarize_comparisons(), caveat]


def decompose_two_way_estimate(panel: StaggeredPanel) -> BaconDecomposition:
    """Decompose the estimate for all rows of `panel`, including those of always-treated units."""
    if len(panel.covariates):
        raise BetahatError('The Goodman-Bacon decomposition takes no covariates. Fit "y ~ 1", and decompose that.')
    if not panel.has_constant_weights:
        raise BetahatError(
            "The Goodman-Bacon decomposition needs a balanced panel, with weights that are constant within units. "
            "Keep the units that are observed in every period."
        )
    frame = pl.DataFrame(list(_iter_comparisons(panel)), _Comparison._fields, orient="row")
    frame = frame.with_columns(pl.col("weight") / pl.col("weight").sum())
    return BaconDecomposition(frame.sort("comparison", descending=True, maintain_order=True))


def _iter_comparisons(panel: StaggeredPanel) -> Iterator[_Comparison]:
    """A comparison spans the periods in which its control's status is constant. Its weight is not normalised."""
    period_count = len(panel.periods)
    first_indices = np.searchsorted(panel.periods, panel.starts)
    onsets, offsets = np.unique(first_indices, return_index=True)  # cohorts with the same treated periods are pooled
    sizes = np.add.reduceat(panel.sum_by_cohort(panel.weights), offsets)
    means = np.add.reduceat(panel.sum_by_cohort(panel.weights * panel.outcome), offsets) / sizes
    untimed_labels = {0: "always treated", period_count: "never treated"}
    for treated, control in permutations(range(len(onsets)), 2):
        onset = onsets[treated]
        if onset in untimed_labels:
            continue
        start, stop = (0, onsets[control]) if control > treated else (onsets[control], period_count)
        gaps = means[treated] - means[control]
        if untimed_label := untimed_labels.get(onsets[control]):
            kind = f"treated vs {untimed_label}"
        else:
            kind = "earlier vs later treated" if control > treated else "later vs earlier treated"
        yield _Comparison(
            kind,
            panel.cohort_labels[offsets[treated]],
            untimed_label or panel.cohort_labels[offsets[control]],
            float(gaps[onset:stop].mean() - gaps[start:onset].mean()),
            float(sizes[treated, 0] * sizes[control, 0] * (onset - start) * (stop - onset)),
        )
