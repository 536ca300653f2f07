"""Select the rows that have a comparison, run an estimator on them, and describe what was dropped."""

from collections.abc import Iterator
from itertools import compress
from typing import NamedTuple

import numpy as np

from betahat.design.encoding import describe_dropped_rows
from betahat.design.row_filter import SampleStatistics
from betahat.errors import BetahatError, format_count, format_list
from betahat.estimators.causal.did.loading import LoadedPanel
from betahat.estimators.causal.did.panel import CellEffects, StaggeredPanel
from betahat.kernels.arrays import Bools
from betahat.kernels.parallel import use_single_blas_thread
lazy from betahat.estimators.causal.did.callaway_santanna import fit_callaway_santanna
lazy from betahat.estimators.causal.did.imputation import fit_imputation
lazy from betahat.estimators.causal.did.sun_abraham import fit_sun_abraham

METHOD_LABELS = {"callaway_santanna": "Callaway-Sant'Anna", "sun_abraham": "Sun-Abraham", "imputation": "Imputation"}
CONTROL_GROUPS = ("not_yet_treated", "never_treated")
UNBALANCED_RULES = ("cross_sections", "pairs")
ALWAYS_TREATED = "always treated"
NO_CONTROLS = "no controls in the period"
SINGLETON = "singleton unit"


class StudyOptions(NamedTuple):
    method: str
    control_group: str
    unbalanced: str


class Study(NamedTuple):
    options: StudyOptions
    data: LoadedPanel
    """All usable rows, including those without a comparison."""
    panel: StaggeredPanel
    """The rows that the estimator used. Its last cohort is untreated in all of its periods."""
    effects: CellEffects

    @property
    def sample_statistics(self) -> SampleStatistics:
        return _count_rows(self.data, self.panel)

    def describe_controls(self) -> str:
        if self.options.method != "sun_abraham":
            return self.options.control_group.replace("_", " ")
        label = self.panel.cohort_labels[-1]
        return label if np.isinf(self.panel.starts[-1]) else f"the last cohort ({label})"

    def iter_notes(self) -> Iterator[str]:
        """Yield what the count of dropped rows does not show: the units and the cell effects that were dropped."""
        yield from self.data.notes
        loaded = self.data.panel
        if count := int(_mask_always_treated(loaded, self.options.method).sum()):
            yield f"Dropped {format_count(count, 'always-treated unit')}, with no untreated period to compare with."
        is_treated = (loaded.event_times >= 0) & (loaded.row_counts > 0) & _mask_observed_untreated(loaded)[:, None]
        total = int(is_treated.sum())
        if count := total - int(np.isfinite(self.effects.estimates[self.panel.event_times >= 0]).sum()):
            effects = format_count(total, "cohort-period effect")
            yield f"Dropped {count:,} of {effects}, which have no controls or no base period. Averages omit them."
        yield from self.effects.notes
        if labels := list(compress(self.panel.cohort_labels, self.panel.mask_single_cluster_cohorts())):
            yield (
                f"Cohorts with one cluster: {format_list(labels)}. The variance of their own outcomes is not "
                "estimable, so standard errors and p-values that rely on them are too small."
            )


@np.errstate(all="ignore")
def fit_study(data: LoadedPanel, options: StudyOptions) -> Study:
    """Estimate the effect in each cell. Raise BetahatError if no treated cell has an estimate."""
    uses_not_yet_treated = options.control_group == "not_yet_treated"
    with use_single_blas_thread():
        panel = _select_comparable_rows(data, options.method)
        if not uses_not_yet_treated and np.isfinite(panel.starts[-1]):
            raise BetahatError(
                'control_group="never_treated" needs units that are never treated, and the rows used have none. '
                'Pass control_group="not_yet_treated", or mark such units with a cohort of 0 or null.'
            )
        match options.method:
            case "callaway_santanna":
                effects = fit_callaway_santanna(panel, uses_not_yet_treated, options.unbalanced == "pairs")
            case "sun_abraham":
                effects = fit_sun_abraham(panel)
            case _:
                effects = fit_imputation(panel, uses_not_yet_treated)
    if not np.isfinite(effects.estimates[panel.event_times >= 0]).any():
        message = (
            "No treatment effect is identified: no cohort is observed together with controls both before and after "
            "its treatment, or the covariates determine the treatment."
        )
        raise BetahatError(" ".join([message, *effects.notes]))
    return Study(options, data, panel, effects)


def _select_comparable_rows(data: LoadedPanel, method: str) -> StaggeredPanel:
    """Drop rows until every cohort has an untreated row, and the last cohort has no other."""
    panel = data.panel
    if not (panel.event_times >= 0).any():
        raise BetahatError(
            "No unit is treated in the rows used. cohort= is the first treated period, on the scale of time=, and "
            "treatment= is 1 from that period on."
        )
    while True:
        previous = panel
        panel = _require_rows(data, panel.drop_rows(_mask_always_treated(panel, method)[:, None], ALWAYS_TREATED))
        if method == "sun_abraham" and not panel.is_balanced:
            panel = _require_rows(data, panel.drop_rows((panel.weights > 0).sum(1, keepdims=True) == 1, SINGLETON))
        panel = _require_rows(data, panel.drop_rows(~panel.is_untreated[-1], NO_CONTROLS))
        if panel is previous:
            return panel


def _require_rows(data: LoadedPanel, panel: StaggeredPanel) -> StaggeredPanel:
    if (panel.event_times >= 0).any():
        return panel
    raise BetahatError(
        f"No treated rows are left to compare. Dropped: {describe_dropped_rows(_count_rows(data, panel))}. did needs "
        "units that are observed before their treatment, and others that are treated later or never. Check that "
        "cohort= is the first treated period, on the scale of time=; a 0/1 column is passed as treatment=."
    )


def _mask_observed_untreated(panel: StaggeredPanel) -> Bools:
    """Whether each cohort has an untreated row."""
    return np.asarray((panel.row_counts * panel.is_untreated).any(1))


def _mask_always_treated(panel: StaggeredPanel, method: str) -> Bools:
    """Imputation needs an untreated row of each unit, and the other methods one of its cohort."""
    if method == "imputation" and not panel.is_balanced:
        return np.asarray(~(panel.weights * panel.expand_cells(panel.is_untreated)).any(1))
    return np.repeat(~_mask_observed_untreated(panel), panel.cohort_sizes)


def _count_rows(data: LoadedPanel, panel: StaggeredPanel) -> SampleStatistics:
    statistics = data.sample.statistics
    assert statistics is not None
    used_count = statistics.used_count - sum(panel.dropped.values())
    return statistics._replace(used_count=used_count, nobs=used_count, dropped={**statistics.dropped, **panel.dropped})
