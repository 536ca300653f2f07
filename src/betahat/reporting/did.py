"""The results of `did`: the overall effect, and the effects by event time, cohort or period."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from betahat.covariance.clustered import describe_clusters, has_few_clusters
from betahat.design.layout import Regressor
from betahat.display.number_format import format_named_value, format_p_value, format_percent, format_significant
from betahat.errors import BetahatError, format_count, validate_choice
from betahat.estimators.causal.did.aggregation import AverageEffects, aggregate_cells
from betahat.estimators.causal.did.study import METHOD_LABELS, Study
from betahat.estimators.pipeline import resolve_confidence_level
from betahat.formula.hypotheses import Alternative
from betahat.inference.distribution import StudentDistribution
from betahat.inference.notes import iter_dropped_row_notes
from betahat.reporting.frames import build_term_frame
from betahat.reporting.metadata import ModelMetadata, build_sample_metadata
from betahat.reporting.result import CoefficientResult
lazy from betahat.diagnostics.bacon import BaconDecomposition, decompose_two_way_estimate
lazy from betahat.estimators.causal.did import joint_tests
lazy from betahat.inference.restrictions import find_independent_restrictions, linearize_restrictions
lazy from betahat.inference.simultaneous import compute_sup_t_critical_value
lazy from betahat.inference.wald_test import WaldTest, apply_hotelling_correction, run_wald_test
lazy from betahat.reporting.plots.effects import plot_effects
lazy from betahat.reporting.result_summary import build_result_summary, format_settings
lazy from betahat.reporting.summary.statistics import build_coefficient_records
lazy from betahat.reporting.table import FormattedTable

AGGREGATIONS = {"event": "event time", "cohort": "cohort", "time": "period", "cohort_time": "cohort and period"}

type Window = Sequence[float] | None


@dataclass(frozen=True, eq=False, repr=False)
class TreatmentEffects(CoefficientResult):
    """Average effects of the treatment on the treated. With G clusters, t has G − 1 degrees of freedom."""

    study: Study
    by: str
    """The argument of `aggregate_effects`, or "overall"."""
    averages: AverageEffects
    cluster_label: str
    level: float
    seed: int
    """The seed of the simulation for simultaneous bands."""

    @property
    def nobs(self) -> int:
        """The number of rows used."""
        return self.study.sample_statistics.used_count

    @property
    def notes(self) -> tuple[str, ...]:
        """The notes from reading the data, and the rows, units and effects that were dropped, by cause."""
        study = self.study
        dropped_rows = iter_dropped_row_notes(study.sample_statistics)
        return (*study.data.sample.source.notes, *dropped_rows, *self._iter_caveats())

    @property
    def about(self) -> ModelMetadata:
        """The model's metadata: its method, formula, outcome, covariance and weights."""
        study = self.study
        outcome_mean = study.data.outcome_shift + float(np.average(study.panel.outcome, weights=study.panel.weights))
        method = METHOD_LABELS[study.options.method]
        metadata = build_sample_metadata(study.data.sample, method, outcome_mean, self._covariance_name)
        return metadata._replace(
            notes=self.notes, caveats=tuple(self._iter_caveats()), level=self.level, lists_fixed_effects=False
        )

    def tidy(
        self, level: float | None = None, *, exponentiate: bool = False, simultaneous: bool = False
    ) -> pl.DataFrame:
        """Return a row for each term: estimate, std_error, statistic, p_value, conf_low and conf_high.

        Args:
            level: The confidence level of the intervals; by default, the one that the model was fitted with.
            exponentiate: Whether to report exp of each estimate and limit.
            simultaneous: Whether conf_low and conf_high are a band that covers all terms at once.
        """
        if not simultaneous:
            return super().tidy(level, exponentiate=exponentiate)
        inference = self._inference
        margins = self.compute_critical_value(level) * inference.std_error
        inference = inference._replace(conf_low=inference.estimate - margins, conf_high=inference.estimate + margins)
        if exponentiate:
            inference = inference.exponentiate_estimates()
        return build_term_frame(self.terms, inference._fields, inference)

    def test(self, *restrictions: str | Sequence[str], alternative: Alternative | None = None) -> WaldTest:
        """Run a Wald test. Several restrictions get the small-sample corrections of `run_pretrend_test`.

        Args:
            restrictions: Equations in the terms, such as "event[0] = event[3]", or lists of them.
            alternative: "greater" or "less" for a one-sided test of one equation.
        """
        test = super().test(*restrictions, alternative=alternative)
        if test.df == 1 or test.statistic is None:
            return test
        linearized = linearize_restrictions(self._build_distribution(), self._get_regressors(), restrictions)
        rows = find_independent_restrictions(linearized)
        statistic, cause = joint_tests.compute_joint_statistic(
            self.study, self.averages, linearized.discrepancies[rows], linearized.contrasts[rows]
        )
        if statistic is None:
            return replace(test, p_value=None, note=f"The joint test has no p-value, because its effects {cause}.")
        return apply_hotelling_correction(test, *statistic)

    def compute_critical_value(self, level: float | None = None) -> float:
        """Return the half-width of the simultaneous band, in standard errors.

        Args:
            level: The confidence level; by default, the one that the model was fitted with.
        """
        level = resolve_confidence_level(level, self.level)
        return compute_sup_t_critical_value(self.averages.vcov, self._df, level, self.seed)

    def plot(
        self, *, simultaneous: bool = False, level: float | None = None, title: str | None = None, ax: Any = None
    ) -> Any:
        """Plot the effects with their intervals, and return matplotlib's Axes. The result of `did` plots by event time.

        Args:
            simultaneous: Whether to draw the simultaneous band rather than pointwise intervals.
            level: The confidence level; by default, the one that the model was fitted with.
            title: The title of the plot.
            ax: The Axes to draw on; by default, those of a new figure.
        """
        return plot_effects(self.select_plotted_effects(), ax, simultaneous, level, title)

    def select_plotted_effects(self) -> TreatmentEffects:
        """Return the result whose terms `plot` draws."""
        return self

    def _get_regressors(self) -> Sequence[Regressor]:
        return [Regressor(term, index) for index, term in enumerate(self.averages.terms)]

    def _build_distribution(self) -> StudentDistribution:
        averages = self.averages
        df = np.full(len(averages.terms), self._df)
        return StudentDistribution(averages.estimates, averages.vcov, df, self._covariance_name, self.level)

    def _compute_statistics(self) -> Mapping[str, float]:
        panel = self.study.panel
        return {
            "nobs": self.nobs,
            "units": len(panel.weights),
            "periods": len(panel.periods),
            "cohorts": int((panel.event_times[:, -1] >= 0).sum()),
            "clusters": panel.cluster_count,
        }

    def _build_summary(self) -> FormattedTable:
        metadata = self.about
        study = self.study
        subject = f"effects by {AGGREGATIONS[self.by]}" if self.by in AGGREGATIONS else "difference-in-differences"
        condition = study.data.sample.design.spec.where
        settings = {
            "Standard errors": metadata.covariance,
            "Controls": study.describe_controls(),
            "Anticipation": study.panel.anticipation and format_count(study.panel.anticipation, "period"),
            "Weights": metadata.weights,
            "Where": condition and condition.label,
        }
        counts = "N = {nobs:,}, units = {units:,}, periods = {periods:,}, treated cohorts = {cohorts:,}"
        return build_result_summary(
            metadata,
            build_coefficient_records(self.terms, self._inference),
            format_settings(settings),
            [counts.format_map(self._compute_statistics()), self._describe_joint_inference()],
            heading=f"{metadata.method} {subject}",
        )

    def _describe_joint_inference(self) -> str:
        critical_value = format_significant(self.compute_critical_value())
        return f"Simultaneous {format_percent(self.level)} band: estimate ± {critical_value} × standard error"

    @property
    def _df(self) -> int:
        return self.study.panel.cluster_count - 1

    @property
    def _covariance_name(self) -> str:
        return describe_clusters({self.cluster_label: self.study.panel.cluster_count})

    def _iter_caveats(self) -> Iterator[str]:
        yield from self.study.iter_notes()
        if has_few_clusters(count := self.study.panel.cluster_count):
            yield f"{self.cluster_label} has only {count} clusters, so the standard errors may be too small."


@dataclass(frozen=True, eq=False, repr=False)
class DifferenceInDifferences(TreatmentEffects):
    """The result of `did`. Its one term, "ATT", is the mean effect over the treated unit-periods.

    `glance` has the columns nobs, units, periods, cohorts, clusters, pretrend_f and pretrend_p_value.
    """

    @property
    def notes(self) -> tuple[str, ...]:
        """The notes on the data and on what was dropped, and any on the pre-trend test."""
        test = self._pretrend_test
        return (*super().notes, test.note) if test and test.note else super().notes

    def aggregate_effects(self, by: str = "event", *, window: Window = None) -> TreatmentEffects:
        """Average the effects within groups of treated unit-periods, and return them as a result with coefficients.

        Args:
            by: "event" for the terms event[-2], event[0], ... by periods since treatment; "cohort" for cohort[2004],
                ...; "time" for time[2006], ...; or "cohort_time" for cohort[2004]:time[2006], ....
            window: The first and the last event time to report, such as (-3, 5). Others are omitted, not pooled.
        """
        validate_choice("by", by, AGGREGATIONS)
        averages = self._event_averages if by == "event" else aggregate_cells(self.study, by)
        if window is not None:
            averages = averages.select_terms(_mask_window(averages, by, window))
        return TreatmentEffects(self.study, by, averages, self.cluster_label, self.level, self.seed)

    def run_pretrend_test(self, *, window: Window = None) -> WaldTest:
        """Test jointly that the effects at all event times before treatment and its anticipation are zero.

        If the cohorts have too few clusters for these effects, the earliest are omitted. If that does not suffice, or
        with `window`, `p_value` is None instead. In both cases `note` gives the reason.

        Args:
            window: The first and the last event time to test, such as (-5, -2).
        """
        effects = self.aggregate_effects("event", window=window)
        leads = self._select_leads(effects.averages)
        if not leads.terms:
            raise BetahatError(
                "There are no effects before treatment to test. A cohort needs two untreated periods, since the last "
                "is its base period."
            )
        statistic, cause = joint_tests.compute_lead_statistic(self.study, leads)
        tested_leads = leads
        if window is None and statistic is None:
            tested_leads, statistic = joint_tests.find_testable_leads(self.study, leads) or (leads, None)
        test = run_wald_test(effects._build_distribution(), effects._get_regressors(), [tested_leads.terms])
        if statistic is None:
            note = f"The pre-trend test has no p-value, because the effects before treatment ({test.df:,}) {cause}."
            return replace(test, p_value=None, note=note)
        if tested_leads is not leads:
            first_term = tested_leads.terms[0]
            test = replace(test, note=f"The pre-trend test starts at {first_term}, because earlier effects {cause}.")
        return apply_hotelling_correction(test, *statistic)

    def decompose_bacon(self) -> BaconDecomposition:
        """Decompose the two-way fixed effects estimate for the same data into comparisons of pairs of cohorts."""
        return decompose_two_way_estimate(self.study.data.panel)

    def select_plotted_effects(self) -> TreatmentEffects:
        return self.aggregate_effects("event")

    @cached_property
    def _event_averages(self) -> AverageEffects:
        return aggregate_cells(self.study, "event")

    @cached_property
    def _pretrend_test(self) -> WaldTest | None:
        """None if there is nothing to test."""
        return self.run_pretrend_test() if self._select_leads(self._event_averages).terms else None

    def _select_leads(self, averages: AverageEffects) -> AverageEffects:
        return averages.select_terms(averages.keys < -self.study.panel.anticipation)

    def _compute_statistics(self) -> Mapping[str, float]:
        test = self._pretrend_test
        statistics = np.array(
            [test.statistic, test.p_value] if test and test.p_value is not None else [None, None], np.float64
        )
        return {**super()._compute_statistics(), "pretrend_f": statistics[0], "pretrend_p_value": statistics[1]}

    def _describe_joint_inference(self) -> str:
        if (test := self._pretrend_test) is None or test.p_value is None:
            return "Pre-trends: not testable"
        p_value = format_named_value("p", format_p_value(test.p_value))
        return f"Pre-trends: F({test.df}, {test.df2:.1f}) = {format_significant(test.statistic)}, {p_value}"


def _mask_window(averages: AverageEffects, by: str, window: Any) -> Any:
    if by != "event":
        raise BetahatError('window= selects event times, so it needs by="event".')
    if np.shape(window) != (2,) or np.asarray(window).dtype.kind not in "if":
        raise BetahatError(f"window must be the first and the last event time, such as (-3, 5), not {window!r}.")
    first, last = window
    is_selected = (averages.keys >= first) & (averages.keys <= last)
    if not is_selected.any():
        raise BetahatError(
            f"window={window!r} includes no estimate. They range from {averages.terms[0]} to {averages.terms[-1]}."
        )
    return is_selected
