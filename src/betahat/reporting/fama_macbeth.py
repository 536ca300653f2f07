"""The result of a Fama-MacBeth regression."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from betahat.covariance.bartlett import describe_excess_lags
from betahat.design.cross_sections import compute_cross_section_periods
from betahat.design.event_bins import find_pooled_terms, mark_pooled
from betahat.design.layout import Regressor
from betahat.design.periods import check_time_step
from betahat.display.number_format import format_fixed
from betahat.errors import BetahatError, format_count, format_list
from betahat.inference.batched import compute_batch_fit_statistics
from betahat.inference.batched_notes import iter_batch_notes
from betahat.inference.distribution import StudentDistribution
from betahat.inference.fama_macbeth import CoefficientMeans, compute_coefficient_means, mask_complete_cross_sections
from betahat.kernels.arrays import Bools
from betahat.reporting.grouped import GroupedFits
from betahat.reporting.metadata import ModelMetadata, build_sample_metadata
from betahat.reporting.result import CoefficientResult
from betahat.reporting.summary.statistics import build_coefficient_records
lazy from betahat.reporting.result_summary import build_result_summary, format_settings
lazy from betahat.reporting.table import FormattedTable

MAX_NOTES_IN_ERROR = 4


@dataclass(frozen=True, eq=False, repr=False)
class FamaMacBeth(CoefficientResult):
    """The mean of each coefficient over one regression per period. Print it for the summary.

    A mean over T periods has T − 1 degrees of freedom, and `test` uses the minimum over the terms that it involves.
    `glance` has the columns nobs and periods, and the means of r_squared and adj_r_squared.
    """

    cross_sections: GroupedFits
    """The regression of each period, as `ols_by` returns it."""
    used: Bools
    """For each cross-section, whether it is included in the means."""
    means: CoefficientMeans
    lags: int
    """The number of Newey-West lags; 0 if the periods are treated as independent."""
    warnings: tuple[str, ...]

    @property
    def nobs(self) -> int:
        """The number of observations in the cross-sections that are averaged."""
        return int(self._cross_section_statistics["nobs"][self.used].sum())

    @property
    def r_squared(self) -> float:
        """The mean of the cross-sections' R²."""
        return self._compute_mean_statistic("r_squared")

    @property
    def notes(self) -> tuple[str, ...]:
        """The notes from reading the data, and the rows, cross-sections and terms that were dropped, by cause."""
        fits = self.cross_sections
        return (*iter_batch_notes(fits.model.sample, fits.causes, "cross-section"), *self._iter_caveats())

    @property
    def about(self) -> ModelMetadata:
        """The model's metadata: its method, formula, outcome, covariance and weights."""
        fits = self.cross_sections
        design = fits.model.sample.design
        outcome_mean = float(fits.batch_statistics.outcome_mean[self.used].mean())
        metadata = build_sample_metadata(fits.model.sample, "Fama-MacBeth", outcome_mean, self._covariance_name)
        return metadata._replace(
            notes=self.notes,
            caveats=tuple(self._iter_caveats()),
            centred=bool(fits.batch_statistics.has_constant[self.used].all()),
            level=fits.level,
            pooled_terms=find_pooled_terms(design, design.layout.regressors),
        )

    def plot(self, term: str | Sequence[str] | None = None, *, level: float | None = None, ax: Any = None) -> Any:
        """Plot the cross-sections' coefficients over time, with confidence bands, and return matplotlib's Axes.

        Args:
            term: One or more terms; by default, the slopes.
            level: The confidence level of the bands; by default, the one that the model was fitted with.
            ax: The Axes to draw on; by default, those of a new figure.
        """
        return self.cross_sections.plot(term, level=level, ax=ax)

    def _get_regressors(self) -> Sequence[Regressor]:
        return self.cross_sections.model.sample.design.layout.regressors

    def _build_distribution(self) -> StudentDistribution:
        means = self.means
        df = means.periods - 1
        return StudentDistribution(means.estimate, means.vcov, df, self._covariance_name, self.cross_sections.level)

    def _compute_statistics(self) -> Mapping[str, float]:
        return {
            "nobs": self.nobs,
            "periods": self._period_count,
            "r_squared": self.r_squared,
            "adj_r_squared": self._compute_mean_statistic("adj_r_squared"),
        }

    def _build_summary(self) -> FormattedTable:
        metadata = self.about
        condition = self.cross_sections.model.sample.design.spec.where
        settings = {
            "Standard errors": metadata.covariance,
            "Weights": metadata.weights,
            "Where": condition and condition.label,
        }
        labels = [mark_pooled(term, term in metadata.pooled_terms) for term in self.terms]
        coefficients = build_coefficient_records(labels, self._inference)
        r_squared = format_fixed(self.r_squared, 4) or "undefined"
        statistics_line = f"N = {self.nobs:,}, periods = {self._period_count:,}, mean R² = {r_squared}"
        return build_result_summary(metadata, coefficients, format_settings(settings), [statistics_line])

    @property
    def _covariance_name(self) -> str:
        return f"Newey-West ({format_count(self.lags, 'lag')})" if self.lags else "Fama-MacBeth"

    @property
    def _period_count(self) -> int:
        return int(self.used.sum())

    def _iter_caveats(self) -> Iterator[str]:
        yield from self.warnings
        period_count = self._period_count
        total_count = len(self.used)
        if excluded_count := total_count - period_count:
            counts = f"{excluded_count:,} of {total_count:,}"
            yield f"Left out {counts} cross-sections, which cannot estimate the full model."
        incomplete_terms = [
            f"{term} ({count:,})"
            for term, count in zip(self.terms, self.means.periods, strict=True)
            if 0 < count < period_count
        ]
        if incomplete_terms:
            yield f"Averaged over fewer than all {period_count:,} periods: {format_list(incomplete_terms)}."

    def _compute_mean_statistic(self, name: str) -> float:
        values = self._cross_section_statistics[name][self.used]
        return np.nan if np.isnan(values).all() else float(np.nanmean(values))

    @cached_property
    def _cross_section_statistics(self) -> dict[str, Any]:
        fits = self.cross_sections
        return compute_batch_fit_statistics(fits.batch_statistics, fits.counts, skips_f_test=True)


def aggregate_cross_sections(fits: GroupedFits, lags: int) -> FamaMacBeth:
    """Average the coefficients of the cross-sections that estimate the full model, with `lags` Newey-West lags.

    Raises:
        BetahatError: If there are fewer than 2 such cross-sections.
    """
    design = fits.model.sample.design
    panel = design.spec.panel
    is_used = mask_complete_cross_sections(fits.batch_statistics, fits.counts.nobs, design.layout.regressors)
    if is_used.sum() < 2:
        message = (
            f"Fama-MacBeth needs at least 2 cross-sections that can estimate the model, but has {is_used.sum()} of "
            f"{len(is_used):,}. Check that time= names the period."
        )
        raise BetahatError(" ".join([message, *fits.notes[:MAX_NOTES_IN_ERROR]]))
    if lags or panel.period:
        periods = compute_cross_section_periods(panel, *fits.keys.values())[is_used]
    else:
        periods = np.flatnonzero(is_used)
    if lags:
        check_time_step(panel, periods)
    means = compute_coefficient_means(fits.batch_statistics.estimate[:, is_used], periods, lags)
    return FamaMacBeth(fits, is_used, means, lags, describe_excess_lags(lags, periods))
