"""Heteroskedasticity- and autocorrelation-consistent (HAC) covariances: Newey-West and Driscoll-Kraay.

Both meats are Σᵢⱼ max(0, 1 − |tᵢ − tⱼ|/(L + 1)) sᵢsⱼ′ for L lags. Newey-West sums over the pairs of rows within each
unit; Driscoll-Kraay first sums the scores of each period. A gap is a difference of time values, never of row numbers.
The small-sample factor is that of CR1, with the number of periods as G.

References:
    Newey and West (1987), Econometrica 55, 703-708.
    Driscoll and Kraay (1998), Review of Economics and Statistics 80, 549-560.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from operator import add, methodcaller
from typing import Any

import numpy as np

from betahat.covariance.bartlett import (
    check_lags,
    choose_default_lags,
    compute_hac_meat,
    compute_sorted_hac_meat,
    describe_excess_lags,
)
from betahat.covariance.base import CovarianceEstimate, CovarianceEstimator
from betahat.covariance.clustered import compute_cluster_correction
from betahat.covariance.degenerate.masking import mask_degenerate
from betahat.covariance.robust import mask_unit_leverage
from betahat.covariance.row_access import load_random_access_rows
from betahat.covariance.score_sums import extract_observed_groups, sum_scores_by_group
from betahat.design.evaluate import evaluate_time, get_group_codes, get_panel_index
from betahat.design.keyed_sums import LocalSums, concatenate_keys
from betahat.design.partition import PanelSpec, RowRange
from betahat.design.periods import (
    PanelIndex,
    build_panel_index,
    check_time_step,
    compute_panel_periods,
    require_time_variable,
)
from betahat.design.row_filter import FilteredBlock, RowFilter, collect_row_masks
from betahat.design.sample import Sample
from betahat.design.spec import ModelSpec
from betahat.errors import BetahatError, format_count
from betahat.estimate import ScoreModel, get_score_basis
from betahat.io.columns import Column
from betahat.kernels.arrays import Bools, Ints


@dataclass(frozen=True)
class NeweyWest(CovarianceEstimator):
    """Standard errors robust to heteroskedasticity, and to correlation over time within a unit.

    Pass it as `vcov=`, with `time=`, and with `unit=` for a panel.

    Args:
        lags: The longest gap, in periods, at which errors are correlated. By default ⌊4 (T / 100)^(2/9)⌋ for T periods.
    """

    lags: int | None = None

    def __post_init__(self) -> None:
        check_lags(self.lags)

    def get_in_memory_reason(self, spec: ModelSpec) -> str:
        return "Newey-West"

    def add_required_columns(self, spec: ModelSpec) -> ModelSpec:
        time_variable = require_time_variable(spec.panel)
        return spec._replace(keys=(*spec.keys, *spec.panel.unit), required=(*spec.required, time_variable))

    def compute_covariance(self, model: ScoreModel) -> CovarianceEstimate:
        if model.nobs != model.sample_statistics.used_count:
            raise BetahatError(
                "Frequency weights above 1 repeat a row within one period, and Newey-West refuses duplicate times. "
                "Pass weights=, or vcov=DriscollKraay(), which adds up each period's rows."
            )
        rows = load_random_access_rows(model, "Newey-West")
        panel_index = _index_used_rows(model.sample, rows.block.keep)
        periods = panel_index.sorted_periods
        units = panel_index.sorted_units
        period_count = _count_periods(periods)
        lags = resolve_lags(self.lags, period_count)
        if lags:
            check_time_step(model.spec.panel, periods, units)

        # Concatenate the units on one time axis, with gaps of lags + 1 periods, at which the weight is 0.
        gaps = np.where(units[1:] == units[:-1], np.minimum(np.diff(periods), lags + 1), lags + 1)
        basis = get_score_basis(model.solution)
        get_scores = rows.build_score_reader(panel_index.order)
        meat = compute_sorted_hac_meat(get_scores, np.append(0, gaps.cumsum()), lags, len(basis))
        correction = compute_cluster_correction(model, period_count)
        is_single_series = units[0] == units[-1]
        covariance = CovarianceEstimate(
            basis.T @ meat @ basis * correction,
            model.df_inference,
            format_newey_west_name(lags),
            describe_excess_lags(lags, periods) if is_single_series else (),
            correction=correction,
        )
        return mask_unit_leverage(covariance, model)


@dataclass(frozen=True)
class DriscollKraay(CovarianceEstimator):
    """Standard errors robust to any correlation across units, in the same period and in nearby ones.

    Pass it as `vcov=`, with `time=`. It needs many periods.

    Args:
        lags: The longest gap, in periods, at which errors are correlated. By default ⌊4 (T / 100)^(2/9)⌋ for T periods.
    """

    lags: int | None = None

    def __post_init__(self) -> None:
        check_lags(self.lags)

    def get_in_memory_reason(self, spec: ModelSpec) -> str | None:
        return "Driscoll-Kraay can do without unit=, but checking it for duplicates" if spec.panel.unit else None

    def add_required_columns(self, spec: ModelSpec) -> ModelSpec:
        return spec._replace(required=(*spec.required, require_time_variable(spec.panel)))

    def compute_covariance(self, model: ScoreModel) -> CovarianceEstimate:
        sample = model.sample
        panel = model.spec.panel
        time_key = (require_time_variable(panel),)
        if panel.unit:
            _index_used_rows(sample, _load_row_mask(model))  # rejects duplicate times within a unit
        (times,), scores = extract_observed_groups(sum_scores_by_group(model, time_key))
        periods = _convert_to_periods(sample, times)
        period_count = _count_periods(periods)
        lags = resolve_lags(self.lags, period_count)
        if lags:
            check_time_step(panel, np.sort(periods))

        basis = get_score_basis(model.solution)
        meat = basis.T @ compute_hac_meat(scores, periods, lags) @ basis
        correction = compute_cluster_correction(model, period_count)
        name = f"Driscoll-Kraay ({format_count(lags, 'lag')}, {period_count:,} periods)"
        notes = describe_excess_lags(lags, periods)
        covariance = CovarianceEstimate(meat * correction, period_count - 1, name, notes, correction=correction)
        return mask_degenerate(covariance, model, time_key, meat, "period")


def format_newey_west_name(lags: int | None) -> str:
    """`lags` is None for a batch, in which the default rule gives each regression its own number."""
    return f"Newey-West ({'lags by the usual rule' if lags is None else format_count(lags, 'lag')})"


def build_masked_panel_index(panel: PanelSpec, rows: RowRange, row_mask: Bools | None) -> PanelIndex:
    """Index the rows in `row_mask`, so that only their duplicates are rejected. Periods are numbered over all rows."""
    units = get_group_codes(panel.unit, rows) if panel.unit else None
    return build_panel_index(panel, evaluate_time(rows), units, row_mask)


def _index_used_rows(sample: Sample, row_mask: Bools | None) -> PanelIndex:
    if row_mask is None:
        return get_panel_index(sample.rows)
    return build_masked_panel_index(sample.design.spec.panel, sample.rows, row_mask)


def _load_row_mask(model: ScoreModel) -> Bools | None:
    """Return the mask of the used rows, or None if all are used."""
    if model.sample_statistics.used_count == model.sample_statistics.row_count:
        return None
    masks, _ = model.sample.map_reduce(collect_row_masks, add)
    return np.concatenate(masks)


def _convert_to_periods(sample: Sample, times: Column) -> Ints:
    """Number the `times` of the used rows. As for `lag()`, a time that only dropped rows have is an observed period."""
    panel = sample.design.spec.panel
    time_variable = require_time_variable(panel)
    statistics = sample.statistics
    if panel.period != "observed" or (statistics and statistics.used_count == statistics.row_count):
        return compute_panel_periods(panel, times)

    def collect_times(filtered_blocks: Iterator[FilteredBlock]) -> Any:
        for filtered in filtered_blocks:
            groups = get_group_codes((time_variable,), filtered.rows)
        is_observed = np.bincount(groups.codes, groups.present, groups.group_count) > 0
        return LocalSums(groups, is_observed, np.zeros((groups.group_count, 1)))

    time_groups, _ = sample.map_reduce(
        collect_times, add, row_filter=RowFilter((), ()), max_tasks=1, finish=methodcaller("to_keyed_sums")
    )
    (all_times,), _ = extract_observed_groups(time_groups)
    combined_times = concatenate_keys(times.to_series(), all_times.to_series())
    return compute_panel_periods(panel, combined_times)[: len(times.values)]


def resolve_lags(lags: int | None, period_count: int) -> int:
    """Return `lags`, or the default for `period_count` periods if it is None."""
    return int(choose_default_lags(period_count) if lags is None else lags)


def _count_periods(periods: Ints) -> int:
    """Return the number of distinct `periods`. Raise BetahatError if it is below 2."""
    is_dense = periods.max() < 4 * len(periods)
    period_count = int(np.count_nonzero(np.bincount(periods))) if is_dense else len(np.unique(periods))
    if period_count < 2:
        raise BetahatError("HAC standard errors need at least 2 periods, but the rows used have one. Check time=.")
    return period_count
