"""Reshape the rows of a sample into a `StaggeredPanel`."""

from typing import Any, NamedTuple

import numpy as np

from betahat.design.evaluate import get_group_codes
from betahat.design.groups import GroupCodes
from betahat.design.partition import RowRange
from betahat.design.periods import describe_unit, require_time_variable
from betahat.design.sample import Sample
from betahat.design.sample_moments import MAX_SUM_OF_SQUARES, MIN_SUM_OF_SQUARES, build_float_range_error
from betahat.errors import BetahatError
from betahat.estimators.causal.did.panel import StaggeredPanel, check_array_size
from betahat.estimators.causal.did.timing import (
    RowSelection,
    Timeline,
    build_timeline,
    collapse_to_units,
    derive_cohorts,
    read_cohorts,
)
from betahat.estimators.causal.rows import load_dense_block
from betahat.formula.model import GroupKey, format_key_label
from betahat.formula.nodes import Node
from betahat.kernels.arrays import Floats, Ints


class PanelColumns(NamedTuple):
    """The columns that a design needs besides those of its `ModelSpec`. One of the first two is None."""

    cohort: Node | None
    treatment: Node | None
    cluster: GroupKey


class LoadedPanel(NamedTuple):
    sample: Sample
    panel: StaggeredPanel
    outcome_shift: float
    """What was subtracted from the outcome to centre it."""
    notes: tuple[str, ...]


def load_panel(sample: Sample, columns: PanelColumns, anticipation: int) -> LoadedPanel:
    """Read the rows that `sample` uses. Its spec must require the unit, the time, the cluster and the treatment."""
    sample, block = load_dense_block(sample, "did")
    used: RowSelection = slice(None) if block.keep is None else np.flatnonzero(block.keep)
    weights = None if block.weights is None else block.weights[used]
    rows = sample.rows
    units = get_group_codes(rows.partition.panel.unit, rows)
    timeline = build_timeline(rows)
    if columns.treatment:
        adoption = derive_cohorts(columns.treatment, rows, units, timeline)
    else:
        assert columns.cohort
        adoption = read_cohorts(columns.cohort, _load_cohort_column(sample, columns.cohort), used, units, timeline)

    is_used_time = np.bincount(timeline.times.groups.codes[used], minlength=timeline.times.groups.group_count) > 0
    periods = np.unique(timeline.periods[is_used_time[timeline.times.codes]])
    unit_starts = np.where(adoption.starts - anticipation > periods[-1], np.inf, adoption.starts)
    unit_codes = units.codes[used]
    used_codes = np.flatnonzero(np.bincount(unit_codes))
    starts = np.unique(unit_starts[used_codes])
    check_array_size(len(used_codes) * len(periods) * len(block.dense), "units × periods × variables")
    check_array_size(len(starts) * len(periods) * max(len(starts), len(periods)), "cohorts × periods × periods")
    cohort_indices = np.searchsorted(starts, unit_starts[used_codes]).astype(np.min_scalar_type(len(starts)))
    sorted_codes = used_codes[cohort_indices.argsort(stable=True)]  # a radix sort, for the narrow type
    offset_by_code = np.zeros(units.group_count, np.intp)
    offset_by_code[sorted_codes] = np.arange(len(sorted_codes)) * len(periods)
    indices = offset_by_code.take(unit_codes)
    indices += timeline.times.map_to_rows(np.searchsorted(periods, timeline.periods), used)

    def reshape_rows(*arrays: Any) -> Floats:
        reshaped = np.zeros((len(arrays), len(sorted_codes) * len(periods)))
        for target, array in zip(reshaped, arrays, strict=True):
            target[indices] = array
        return reshaped.reshape(len(arrays), len(sorted_codes), len(periods))

    (panel_weights,) = reshape_rows(1.0 if weights is None else np.maximum(weights / weights.max(), 1e-100))
    if np.count_nonzero(panel_weights) < len(indices):
        raise _build_duplicate_error(indices, used, units, timeline)
    layout = sample.design.layout
    outcome = block.dense[layout.outcome.column - 1][used]
    outcome_shift = _compute_checked_mean(outcome, layout.outcome.name)
    covariates = [regressor for regressor in layout.regressors if regressor.column]
    cohort_labels = {**adoption.labels, -np.inf: "always treated", np.inf: "never treated"}
    period_labels = timeline.times.build_labels(timeline.periods)
    panel = StaggeredPanel(
        outcome=reshape_rows(outcome - outcome_shift)[0],
        covariates=reshape_rows(*(_standardize_column(block.dense[term.column - 1][used]) for term in covariates)),
        weights=panel_weights,
        clusters=_read_clusters(columns.cluster, rows, used, units)[sorted_codes] if columns.cluster else None,
        cohort_sizes=np.bincount(cohort_indices),
        starts=starts,
        periods=periods,
        anticipation=anticipation,
        cohort_labels=[cohort_labels[start] for start in starts.tolist()],
        period_labels=[period_labels[period] for period in periods.tolist()],
        covariate_names=[regressor.name for regressor in covariates],
        dropped={},
    )
    return LoadedPanel(sample, panel, outcome_shift, adoption.notes)


def _load_cohort_column(sample: Sample, cohort: Node) -> RowRange:
    """Load `cohort` in the role of a time, so that dates in a text file are parsed, and its nulls drop no row."""
    spec = sample.design.spec
    return sample.replace_spec(spec._replace(panel=spec.panel._replace(time=cohort))).rows


def _read_clusters(key: GroupKey, rows: RowRange, used: RowSelection, units: GroupCodes) -> Any:
    codes = get_group_codes(key, rows).codes[used]
    remedy = "did compares each unit with itself over time, so cluster by the unit or by a group of units."
    return collapse_to_units(codes, used, units, rows.partition.panel, f"cluster={format_key_label(key)}", remedy)


def _compute_checked_mean(values: Floats, name: str) -> float:
    """Raise BetahatError if the squares of `values` would overflow or underflow."""
    magnitude = float(max(values.max(), -values.min()))
    if magnitude and not MIN_SUM_OF_SQUARES**0.5 < magnitude < MAX_SUM_OF_SQUARES**0.5:
        raise build_float_range_error(name, magnitude < 1)
    return float(values.mean())


def _standardize_column(values: Floats) -> Floats:
    """Subtracting an element first makes a constant column exactly 0."""
    values = values - values[0]
    values /= max(values.max(), -values.min()) or 1
    values -= values.mean()
    values /= np.sqrt(np.mean(values * values)) or 1
    return np.asarray(values)


def _build_duplicate_error(indices: Ints, used: RowSelection, units: GroupCodes, timeline: Timeline) -> BetahatError:
    first, second = np.arange(len(units.codes))[used][indices == np.bincount(indices).argmax()][:2]
    (period,) = timeline.times.map_to_rows(timeline.periods, np.array([first]))
    time = f"{require_time_variable(timeline.panel).label} = {timeline.times.build_labels(timeline.periods)[period]}"
    return BetahatError(
        f"Rows {first + 1:,} and {second + 1:,} are duplicates ({describe_unit(timeline.panel, units, first)}, "
        f"{time}), and did needs one row for each unit and period. Remove them, or average them and pass their count "
        "as weights=."
    )
