"""Group rows into one cross-section for each period."""

import numpy as np

from betahat.design.evaluate import evaluate_time, get_panel_index
from betahat.design.groups import GroupCodes, factorize_columns
from betahat.design.partition import PanelSpec
from betahat.design.periods import compute_panel_periods, require_time_variable
from betahat.design.sample import Sample
from betahat.errors import BetahatError
from betahat.io.columns import Column
from betahat.kernels.arrays import Ints


def group_by_period(sample: Sample) -> Sample:
    """For a sample whose `by` key is its time, pool the dates of each period in one group, keyed by the latest."""
    spec = sample.design.spec
    if spec.panel.unit:
        sample.require_in_memory("Checking unit= for duplicates")
        get_panel_index(sample.rows)
    if spec.panel.period not in (None, "observed") and not sample.source.is_streamed:
        time = evaluate_time(sample.rows)
        sample.partition.get_or_compute(("groups", spec.by), lambda: _factorize_periods(spec.panel, time))
    return sample


def compute_cross_section_periods(panel: PanelSpec, times: Column) -> Ints:
    """Return the period number of each cross-section, from its sorted `times`."""
    time_variable = require_time_variable(panel)
    periods = compute_panel_periods(panel, times)
    if (periods[1:] == periods[:-1]).any():
        raise BetahatError(
            f"Several values of {time_variable.label} fall in one {panel.period}, and pooling them cannot "
            "stream. Load the data first, with read(), or give each period one value."
        )
    return periods


def _factorize_periods(panel: PanelSpec, time: Column) -> GroupCodes:
    periods = compute_panel_periods(panel, time)
    groups = factorize_columns([Column(periods, present=time.compute_valid_mask())])
    rows = slice(None) if groups.present is None else groups.present
    latest_times = np.zeros(groups.group_count, time.values.dtype)
    latest_times[groups.codes[rows]] = time.values[rows]
    np.maximum.at(latest_times, groups.codes[rows], time.values[rows])
    return groups._replace(columns=[Column(latest_times[groups.codes], time.kind)])
