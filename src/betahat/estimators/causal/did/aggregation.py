"""Average the cell effects overall, or by event time, cohort or period, with their joint covariance."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from betahat.estimators.causal.did.panel import LinearEstimates, check_array_size
from betahat.estimators.causal.did.study import Study
from betahat.kernels.arrays import Bools, Floats
from betahat.kernels.parallel import split_range, use_single_blas_thread

ROUNDING_TOLERANCE = 1e-14
"""A standard error below this fraction of the outcome's magnitude is rounding error, and is set to 0."""
CONTRAST_ELEMENTS = 1 << 22
"""Averages × cells in one chunk of contrasts, which bounds the memory of their influence functions."""


class AverageEffects(NamedTuple):
    terms: Sequence[str]
    estimates: Floats
    vcov: Floats
    influence: Floats
    """The influence functions' cluster sums, of shape (terms, clusters)."""
    keys: Floats
    """The key of each term, in ascending order. In an event study, it is the event time."""
    cell_keys: Floats
    """The key of the term to which each cohort and period belongs; NaN if there is none."""

    def select_terms(self, is_selected: Bools) -> AverageEffects:
        indices = np.flatnonzero(is_selected)
        return AverageEffects(
            [self.terms[index] for index in indices.tolist()],
            self.estimates[indices],
            self.vcov[np.ix_(indices, indices)],
            self.influence[indices],
            self.keys[indices],
            self.cell_keys,
        )


@np.errstate(all="ignore")
def aggregate_cells(study: Study, by: str) -> AverageEffects:
    """Average the effects for each value of `by`: "overall", "event", "cohort", "time" or "cohort_time".

    Only "event" and "cohort_time" include the cells before treatment. They omit the base period, whose effect is 0.
    """
    with use_single_blas_thread():
        if by == "event":
            return _aggregate_event_times(study)
        panel = study.panel
        shape = panel.event_times.shape
        cohorts = np.arange(shape[0])[:, None]
        periods = np.arange(shape[1])
        is_included = ~panel.is_base if by == "cohort_time" else panel.event_times >= 0
        keys = {"overall": 0, "cohort": cohorts, "time": periods, "cohort_time": cohorts * shape[1] + periods}
        cell_keys = np.where(is_included, np.asarray(keys[by]), np.nan)
        distinct_keys, averages = _average_cells(study, cell_keys, is_included)
        terms = [_format_term(study, by, int(key)) for key in distinct_keys]
        influence = _sum_by_cluster(study, averages.influence)
        vcov = _compute_vcov(study, influence)
        return AverageEffects(terms, averages.estimates, vcov, influence, distinct_keys, cell_keys)


def _format_term(study: Study, by: str, key: int) -> str:
    panel = study.panel
    match by:
        case "overall":
            return "ATT"
        case "cohort":
            return f"cohort[{panel.cohort_labels[key]}]"
        case "time":
            return f"time[{panel.period_labels[key]}]"
    cohort, period = divmod(key, len(panel.periods))
    return f"{_format_term(study, 'cohort', cohort)}:{_format_term(study, 'time', period)}"


def _aggregate_event_times(study: Study) -> AverageEffects:
    panel = study.panel
    # With gaps in time, one cohort's base period may share its event time with another cohort's estimate.
    is_estimated = np.isfinite(study.effects.estimates) & ~panel.is_base
    is_included = np.isin(panel.event_times, panel.event_times[is_estimated])
    event_times, (estimates, influence) = _average_cells(study, panel.event_times, is_included)
    if study.effects.estimate_leads:
        lead_times, leads = study.effects.estimate_leads()
        event_times = np.concatenate([lead_times, event_times])
        estimates = np.concatenate([leads.estimates, estimates])
        influence = np.concatenate([leads.influence, influence])
    terms = [f"event[{int(time)}]" for time in event_times]
    influence = _sum_by_cluster(study, influence)
    return AverageEffects(terms, estimates, _compute_vcov(study, influence), influence, event_times, panel.event_times)


def _average_cells(study: Study, keys: Floats, is_included: Bools) -> tuple[Floats, LinearEstimates]:
    """Return the distinct `keys` of the included cells that have an estimate, and the weighted mean effect of each."""
    panel = study.panel
    effects = study.effects
    is_included = is_included & np.isfinite(effects.estimates)
    distinct_keys = np.unique(keys[is_included])
    check_array_size(len(distinct_keys) * max(keys.size, len(panel.weights)), "effects × units, or effects × cells")
    cohorts, periods = np.nonzero(is_included)
    codes = distinct_keys.searchsorted(keys[is_included])
    weights = effects.sizes[is_included] / np.bincount(codes, effects.sizes[is_included])[codes]
    estimates = np.bincount(codes, weights * effects.estimates[is_included])
    influence = np.empty((len(estimates), len(panel.weights)))
    for start, stop in split_range(len(estimates), max(CONTRAST_ELEMENTS // keys.size, 1)):
        in_chunk = (codes >= start) & (codes < stop)
        contrasts = np.zeros((stop - start, *keys.shape))
        contrasts[codes[in_chunk] - start, cohorts[in_chunk], periods[in_chunk]] = weights[in_chunk]
        influence[start:stop] = effects.compute_influence(contrasts)
    if effects.unit_shares is not None:  # a unit increases the weight of its cohort's cells
        deviations = np.zeros((len(estimates), len(keys)))
        np.add.at(deviations, (codes, cohorts), weights * (effects.estimates[is_included] - estimates[codes]))
        influence += np.repeat(deviations, panel.cohort_sizes, 1) * effects.unit_shares
    return distinct_keys, LinearEstimates(estimates, influence)


def _sum_by_cluster(study: Study, influence: Floats) -> Floats:
    """Return a column for each cluster that has a unit, in the order of their codes."""
    clusters = study.panel.clusters
    if clusters is None or not len(influence):
        return influence
    return np.stack([np.bincount(clusters, values) for values in influence]).compress(np.bincount(clusters) > 0, 1)


def _compute_vcov(study: Study, influence: Floats) -> Floats:
    panel = study.panel
    vcov = influence @ influence.T
    magnitude = max(panel.outcome.max(), -panel.outcome.min())
    is_zero = vcov.diagonal() <= (ROUNDING_TOLERANCE * magnitude) ** 2
    # A cohort with one cluster has no residuals, so a variance of 0 is then no evidence of a perfect fit.
    fill = np.nan if is_zero.any() and any(panel.mask_single_cluster_cohorts()) else 0.0
    return np.where(is_zero | is_zero[:, None], fill, vcov)
