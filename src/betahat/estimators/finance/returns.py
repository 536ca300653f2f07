"""Load a table of returns. Its rows are filtered by the explanatory variables only, so a return may be missing."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np
import polars as pl

from betahat import limits
from betahat.design.encoding import check_rows_remain, fit_encodings, list_fitted_transforms
from betahat.design.evaluate import evaluate_as_float64, evaluate_time
from betahat.design.layout import Regressor, list_regressor_atoms
from betahat.design.partition import RowRange
from betahat.design.periods import PanelIndex
from betahat.design.row_filter import FilteredBlock, RowFilter, SampleStatistics, filter_block
from betahat.design.sample import Sample, load_sample
from betahat.design.spec import ModelSpec, build_column_request, check_column_names
from betahat.errors import BetahatError
from betahat.formula.nodes import Node
from betahat.io.columns import Column
from betahat.io.common_types import concat_keys
from betahat.io.frames import InMemorySource
from betahat.io.source import Source, StreamSource
from betahat.kernels.arrays import Floats, Ints

NO_RETURNS_MESSAGE = "No rows are left to fit: every return is missing. Check the outcome and risk_free=."


class ReturnSample(NamedTuple):
    """All rows of the data, in memory."""

    sample: Sample
    regressors: tuple[Regressor, ...]
    """The terms of the formula, without the intercept."""
    filtered: FilteredBlock
    """Keeps the rows that pass `where` and have a unit, a time, a weight and every regressor."""

    @property
    def spec(self) -> ModelSpec:
        return self.sample.design.spec

    @property
    def statistics(self) -> SampleStatistics:
        return self.filtered.statistics

    def evaluate_returns(self, node: Node, risk_free: Node | None = None) -> Floats:
        """Return `node` − `risk_free` for each input row. It is not finite where either is missing."""
        rows = self.sample.rows
        with np.errstate(all="ignore"):
            returns = evaluate_as_float64(node, rows)
            return returns if risk_free is None else returns - evaluate_as_float64(risk_free, rows)


class Calendar(NamedTuple):
    """The periods that have a row, in ascending order."""

    periods: Ints
    times: Column
    """The latest time in each period."""
    index_by_row: Ints
    """For each input row, an index into `periods`. It is arbitrary for a row that the panel index excludes."""


def collect_stream(source: Source, spec: ModelSpec) -> Source:
    """Return the columns of `spec` in memory if `source` is streamed; otherwise `source` itself."""
    if not source.is_streamed:
        return source
    request = build_column_request(spec)
    check_column_names(spec, request, source)
    batches = []
    row_count = 0
    for batch in cast(StreamSource, source).iter_batches(request):
        row_count += batch.height
        check_result_size(row_count * len(request), "rows × columns")
        batches.append(batch)
    frame = pl.DataFrame({name: concat_keys([batch[name] for batch in batches]) for name in request if batches})
    return InMemorySource(frame, frame.columns, labels=source.labels, paths=source.paths, notes=source.notes)


def load_return_sample(spec: ModelSpec, source: Source, operation: str) -> ReturnSample:
    """Load and filter the rows. `spec.required` names other columns to load, and `operation` is for error messages."""
    formula = spec.formula
    if formula.absorbed or formula.endogenous or not formula.has_intercept:
        raise BetahatError(
            f"{operation} takes a formula such as ret ~ x + z, with its intercept and without fixed effects or "
            "instruments."
        )
    for node in list_fitted_transforms(spec):
        raise node.build_error(
            f"{node.value}() takes its constants from all periods, so {operation} would look ahead. "
            "Use the variable as it is, or transform it in the data."
        )
    sample = load_sample(spec, source)
    sample.require_in_memory(operation)
    for node in sample.design.plan.factors:
        raise node.build_error(f"{operation} needs numeric terms, but {node.label} is categorical.")
    sample = fit_encodings(sample)
    regressors = sample.design.layout.regressors[1:]
    filtered = filter_return_rows(sample, regressors, sample.rows)
    check_rows_remain(filtered.statistics)
    return ReturnSample(sample, regressors, filtered)


@np.errstate(all="ignore")
def filter_return_rows(sample: Sample, regressors: Sequence[Regressor], rows: RowRange) -> FilteredBlock:
    """Filter `rows` by the options of `sample`. The `values` of the result are those of `regressors`."""
    spec = sample.design.spec._replace(required=())
    atoms = list_regressor_atoms(regressors)
    keys = [*spec.panel.unit, *filter(None, [spec.panel.time])]
    filtered = filter_block(spec, RowFilter(atoms, keys), sample.design.kernels, rows)
    values_by_atom = dict(zip(atoms, filtered.values, strict=True))

    def multiply_powers(regressor: Regressor) -> Floats:
        first, *others = (values_by_atom[atom] for atom, power in regressor.powers for _ in range(power))
        return np.prod([first, *others], axis=0) if others else first

    return filtered._replace(values=[*map(multiply_powers, regressors)])


def build_calendar(rows: RowRange, panel_index: PanelIndex) -> Calendar:
    """List the periods of the rows in `panel_index`."""
    times = evaluate_time(rows)
    periods = panel_index.periods
    if (period_count := int(periods.max()) + 1) > 4 * len(periods):
        distinct_periods, periods = np.unique(periods, return_inverse=True)
    else:
        distinct_periods = np.arange(period_count)
    is_indexed = slice(None) if panel_index.present is None else panel_index.present
    indexed_rows = np.arange(len(periods))[is_indexed]
    row_by_period = np.full(len(distinct_periods), -1)
    row_by_period[periods[is_indexed]] = indexed_rows
    if rows.partition.panel.period not in (None, "observed"):  # a period may then have several times
        keys = times.key_values
        latest_keys = keys[row_by_period]
        np.maximum.at(latest_keys, periods[is_indexed], keys[is_indexed])
        latest_rows = indexed_rows[keys[is_indexed] == latest_keys[periods[is_indexed]]]
        row_by_period[periods[latest_rows]] = latest_rows
    is_observed = row_by_period >= 0
    index_by_row = periods if is_observed.all() else (is_observed.cumsum() - 1).clip(0)[periods]
    period_times = times.take_rows(row_by_period[is_observed])._replace(present=None)
    return Calendar(distinct_periods[is_observed], period_times, index_by_row)


def check_result_size(element_count: int, dimensions: str) -> None:
    """Raise BetahatError if a table, whose shape the text `dimensions` describes, is too large."""
    remedy = "Select part of the data."
    limits.check_element_count(element_count, limits.RETURN_ELEMENTS, f"This needs a table of {dimensions}", remedy)


def iter_count_notes(counts: dict[str, int], total: str) -> Iterator[str]:
    """Yield a note such as "Left out 3 of 40 events: no unit (3)." if any of `counts`, by cause, is positive."""
    if causes := [f"{cause} ({count:,})" for cause, count in counts.items() if count]:
        yield f"Left out {sum(counts.values()):,} of {total}: {'; '.join(causes)}."
