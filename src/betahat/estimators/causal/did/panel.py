"""A staggered-adoption panel as dense arrays, and the interface of the estimators that fit it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress, pairwise
from typing import Any, NamedTuple

import numpy as np

from betahat import limits
from betahat.errors import format_list
from betahat.kernels.arrays import Bools, Floats, Ints


@dataclass(frozen=True, eq=False)
class StaggeredPanel:
    """N units sorted by cohort, in T periods, with G cohorts. An unobserved unit-period has weight 0."""

    outcome: Floats
    """Shape (N, T), centred."""
    covariates: Floats
    """Shape (K, N, T), centred and scaled to unit variance."""
    weights: Floats
    """Shape (N, T)."""
    clusters: Ints | None
    """The cluster code of each unit; None if the units are the clusters."""
    cohort_sizes: Ints
    """The number of units in each cohort."""
    starts: Floats
    """The first treated period of each cohort, in ascending order; infinite for the never treated."""
    periods: Ints
    """The period numbers, in ascending order. They may have gaps."""
    anticipation: int
    cohort_labels: Sequence[str]
    period_labels: Sequence[str]
    covariate_names: Sequence[str]
    dropped: Mapping[str, int]
    """The number of rows that `drop_rows` removed, by reason."""

    @cached_property
    def cohort_slices(self) -> list[slice]:
        return [slice(*bounds) for bounds in pairwise([0, *self.cohort_sizes.cumsum().tolist()])]

    @cached_property
    def event_times(self) -> Floats:
        """The periods since treatment in each cell, of shape (G, T)."""
        return self.periods - self.starts[:, None]

    @cached_property
    def is_untreated(self) -> Bools:
        """Whether each cell precedes both the treatment and its anticipation."""
        return self.event_times < -self.anticipation

    @cached_property
    def base_indices(self) -> Ints:
        """The index of each cohort's last untreated period."""
        return np.asarray(self.is_untreated.sum(1) - 1)

    @cached_property
    def is_base(self) -> Bools:
        return np.asarray(np.arange(len(self.periods)) == self.base_indices[:, None])

    @cached_property
    def row_counts(self) -> Ints:
        """The number of observed rows in each cell."""
        if self.is_balanced:
            return np.repeat(self.cohort_sizes[:, None], len(self.periods), 1)
        return self.sum_by_cohort(self.weights > 0).astype(np.int64)

    @cached_property
    def is_balanced(self) -> bool:
        return bool(self.weights.min() > 0)

    @cached_property
    def has_constant_weights(self) -> bool:
        """Whether the panel is balanced, and each unit has the same weight in all periods."""
        return self.is_balanced and bool((self.weights == self.weights[:, :1]).all())

    @cached_property
    def cluster_count(self) -> int:
        return len(self.weights) if self.clusters is None else len(np.unique(self.clusters))

    def mask_single_cluster_cohorts(self) -> list[bool]:
        clusters = np.arange(len(self.weights)) if self.clusters is None else self.clusters
        return [not np.ptp(clusters[units]) for units in self.cohort_slices]

    def describe_dropped_covariates(self, is_kept: Bools, cause: str) -> tuple[str, ...]:
        names = list(compress(self.covariate_names, ~is_kept))
        return (f"Dropped {format_list(names, 20)}: {cause}.",) if names else ()

    def sum_by_cohort(self, values: Any) -> Floats:
        """Sum `values`, of shape (..., N, T), over the units of each cohort, to shape (..., G, T)."""
        sums = [np.ones(units.stop - units.start) @ values[..., units, :] for units in self.cohort_slices]
        return np.stack(sums, -2)

    def expand_cells(self, values: Any) -> Any:
        """Repeat `values`, of shape (..., G, T), for the units of each cohort, to shape (..., N, T)."""
        return np.repeat(values, self.cohort_sizes, -2)

    def combine_periods(self, loadings: Floats, values: Floats) -> Floats:
        """Return Σₜ loadings[j, cohort of i, t] × values[i, t], of shape (len(loadings), N)."""
        return np.hstack([loadings[:, cohort] @ values[units].T for cohort, units in enumerate(self.cohort_slices)])

    def drop_rows(self, is_dropped: Bools, reason: str) -> StaggeredPanel:
        """Drop the rows in a mask that broadcasts to (N, T), and the units, cohorts and periods left without rows."""
        if not is_dropped.any() or not (dropped_count := int(np.count_nonzero(self.weights * is_dropped))):
            return self
        weights = self.weights * ~is_dropped
        keeps_unit = weights.any(1)
        keeps_period = weights.any(0)
        sizes = np.array([np.count_nonzero(keeps_unit[units]) for units in self.cohort_slices])

        def select_rows(values: Floats) -> Floats:
            return values.compress(keeps_unit, -2).compress(keeps_period, -1)

        return replace(
            self,
            outcome=select_rows(self.outcome),
            covariates=select_rows(self.covariates),
            weights=select_rows(weights),
            clusters=None if self.clusters is None else self.clusters[keeps_unit],
            cohort_sizes=sizes[sizes > 0],
            starts=self.starts[sizes > 0],
            periods=self.periods[keeps_period],
            cohort_labels=list(compress(self.cohort_labels, sizes)),
            period_labels=list(compress(self.period_labels, keeps_period)),
            dropped={**self.dropped, reason: self.dropped.get(reason, 0) + dropped_count},
        )


class LinearEstimates(NamedTuple):
    """Estimates with their influence functions. The covariance is the cross-product of the latter's cluster sums."""

    estimates: Floats
    influence: Floats
    """Shape (len(estimates), N), including the square root of any small-sample correction."""


class CellEffects(NamedTuple):
    """What each estimator returns: the average effect in each cell. Arrays over cells have shape (G, T)."""

    estimates: Floats
    """NaN in a cell without an estimate, and 0 in a base period."""
    sizes: Floats
    """The relative weight of each cell in an average of effects."""
    compute_influence: Callable[[Floats], Floats]
    """Maps J linear combinations of `estimates`, of shape (J, G, T), to their influence functions, of shape (J, N)."""
    unit_shares: Floats | None = None
    """Each unit's share of its cohort's size, if the standard errors treat `sizes` as estimated."""
    estimate_leads: Callable[[], tuple[Floats, LinearEstimates]] | None = None
    """Returns the event times before treatment and their coefficients, if `estimates` has no such cells."""
    notes: tuple[str, ...] = ()


def check_array_size(element_count: int, dimensions: str) -> None:
    """Raise BetahatError if an array, whose axes `dimensions` names, would exceed `limits.DID_ELEMENTS`."""
    remedy = "Aggregate the data to longer periods, or select fewer rows with where=."
    limits.check_element_count(element_count, limits.DID_ELEMENTS, f"did needs an array of {dimensions}", remedy)
