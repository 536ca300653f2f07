"""Predict new rows from the regression of their group or window."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from betahat import limits
from betahat.design.evaluate import evaluate_time, get_group_codes
from betahat.design.keyed_sums import concatenate_keys, find_key_indices
from betahat.design.layout import list_regressor_atoms
from betahat.design.levels import encode_levels
from betahat.design.partition import Partition, RowRange
from betahat.design.periods import compute_panel_periods
from betahat.design.row_filter import RowFilter, filter_block
from betahat.design.row_order import concatenate_ranges, select_kept_rows, sort_rows_by_key
from betahat.design.sample import Design
from betahat.design.spec import ModelSpec, build_column_request, check_column_names, has_lags
from betahat.design.transforms import GroupedEncoding
from betahat.errors import BetahatError
from betahat.estimators.batched.solve import BatchModel, SolvedChunk, build_regression_batch, iter_aliases, solve_batch
from betahat.formula.model import CONSTANT_OUTCOME
from betahat.inference.estimability import (
    COLLINEARITY_TOLERANCE,
    EXACT_TOLERANCE,
    compute_value_errors,
    has_integer_coefficients,
)
from betahat.inference.new_data import load_new_table
from betahat.io.columns import Column
from betahat.io.common_types import get_kind
from betahat.io.source import Source, StreamSource, select_execution_mode
from betahat.kernels.arrays import Bools, Floats, Ints
from betahat.kernels.double_double import round_to_float64


def build_grouped_prediction_spec(model: BatchModel) -> ModelSpec:
    """Return a specification with only the regressors and the columns that select a row's regression."""
    fitted_spec = model.sample.design.spec
    spec = ModelSpec(replace(fitted_spec.formula, outcome=CONSTANT_OUTCOME), by=fitted_spec.by)
    panel = fitted_spec.panel._replace(where=None)
    if has_lags(spec.iter_variables()):
        return spec._replace(panel=panel)
    return spec._replace(panel=panel._replace(unit=())) if model.is_rolling else spec


@np.errstate(all="ignore")
def predict_by_group(model: BatchModel, keys: Sequence[Column], source: Source, horizon: int) -> Floats:
    """Return a prediction for each row of `source`; NaN if it has no regression, or if that does not identify it.

    Args:
        model: The fitted model. It is solved again, since the centred solutions and their aliases are not stored.
        keys: The key columns of the regressions.
        source: The new data.
        horizon: The minimum number of periods from the end of a window to the row that it predicts.
    """
    spec = build_grouped_prediction_spec(model)
    rows = _load_new_rows(model, spec, source)
    regression_indices = _match_regressions(spec, keys, rows, horizon if model.is_rolling else None)
    columns, is_complete = _build_regressors(model.sample.design, spec, rows, regression_indices >= 0)
    order, sorted_indices = sort_rows_by_key(*select_kept_rows(is_complete, regression_indices))
    bounds = sorted_indices.searchsorted(np.arange(len(keys[0].values) + 1))
    predictions = np.full(rows.row_count, np.nan)

    def predict_chunk(solved: SolvedChunk) -> None:
        starts = bounds[:-1][solved.chunk.indices]
        stops = bounds[1:][solved.chunk.indices]
        chunk_rows = order[concatenate_ranges(starts, stops)]
        positions = np.arange(len(starts)).repeat(stops - starts)
        predictions[chunk_rows] = _predict_rows(solved, columns[:, chunk_rows], positions)

    # Compaction omits the aliases of absent levels, which show whether a prediction is identified.
    solve_batch(model, build_regression_batch(model), predict_chunk, may_compact=False)
    return predictions


def _load_new_rows(model: BatchModel, spec: ModelSpec, source: Source) -> RowRange:
    design = model.sample.design
    request = build_column_request(spec)
    check_column_names(spec, request, source)
    if (source := select_execution_mode(source, request)).is_streamed:
        raise cast(StreamSource, source).build_streaming_error("A prediction by group")
    table = load_new_table(design, source, request)
    rows = RowRange(Partition(table, spec.panel), 0, table.row_count, design.encodings)
    return rows._replace(encodings=_recode_grouped_encodings(model, rows))


def _recode_grouped_encodings(model: BatchModel, rows: RowRange) -> Mapping[str, Any]:
    """Return the encodings, with the parameters of each group under its code in the new `rows`."""
    encodings = dict(rows.encodings)
    for name, encoding in encodings.items():
        if isinstance(encoding, GroupedEncoding):
            fitted_groups = get_group_codes(encoding.key, model.sample.rows)
            new_groups = get_group_codes(encoding.key, rows)
            fitted_codes = fitted_groups.find_observed_codes()
            new_codes = new_groups.find_observed_codes()
            indices = find_key_indices(
                new_groups.decode_key_series(new_codes), fitted_groups.decode_key_series(fitted_codes)
            )
            codes = np.zeros(new_groups.group_count, np.intp)
            codes[new_codes] = fitted_codes[indices]  # arbitrary for a new group, which has no regression
            encodings[name] = encoding._replace(encoding=encoding.select_groups(codes))
    return encodings


def _match_regressions(spec: ModelSpec, keys: Sequence[Column], rows: RowRange, horizon: int | None) -> Ints:
    """Return the index of each row's regression, or -1. `horizon` is None unless the last of `keys` ends a window."""
    is_first = np.arange(len(keys[0].values)) == 0
    row_groups = np.zeros(rows.row_count, np.intp)
    if spec.by:
        group_keys = keys[: len(spec.by)]
        is_first[1:] = np.any([key.key_values[1:] != key.key_values[:-1] for key in group_keys], axis=0)
        new_keys = [column.to_series() for column in get_group_codes(spec.by, rows).columns]
        row_groups = find_key_indices(new_keys, [key.take_rows(is_first).to_series() for key in group_keys])
    if horizon is None:
        return row_groups

    window_times = keys[-1].to_series()
    row_times = evaluate_time(rows).to_series()
    if row_times.count() and get_kind(row_times.dtype) != get_kind(window_times.dtype):
        raise BetahatError(
            f"The windows end at {get_kind(window_times.dtype)}, but the new times are {get_kind(row_times.dtype)}. "
            "Convert them to one type."
        )
    times = concatenate_keys(window_times, row_times)
    window_periods, row_periods = np.split(compute_panel_periods(spec.panel, times), [len(is_first)])
    window_groups = is_first.cumsum() - 1
    period_count = window_periods.max() + 1
    row_slots = row_groups * period_count + (row_periods - horizon).clip(-1, period_count - 1)
    indices = (window_groups * period_count + window_periods).searchsorted(row_slots, "right") - 1
    is_matched = window_groups[indices] == row_groups
    if (has_time := times.compute_valid_mask()) is not None:
        is_matched &= has_time[len(is_first) :]
    return np.where(is_matched, indices, -1)


def _build_regressors(design: Design, spec: ModelSpec, rows: RowRange, is_matched: Bools) -> tuple[Floats, Bools]:
    """Return the regressors in the solver's order (regressors × rows), and the matched rows that have them all."""
    regressor_by_column = {regressor.column: regressor for regressor in design.layout.regressors}
    regressors = [regressor_by_column[column] for column in design.layout.roles.regressors.tolist()]
    if rows.row_count * len(regressors) > limits.ROW_ELEMENTS:
        raise BetahatError(
            f"{rows.row_count:,} rows × {len(regressors):,} terms exceed the limit of {limits.ROW_ELEMENTS:,} numbers. "
            "Predict part of the rows at a time."
        )
    atoms = list_regressor_atoms(regressors)
    filtered = filter_block(spec, RowFilter(atoms, design.plan.factors), design.kernels, rows)
    is_complete = filtered.mask & is_matched
    values_by_atom = dict(zip(atoms, filtered.values, strict=True))
    levels_by_factor = {node: encode_levels(node, rows, is_complete) for node in design.plan.factors}
    columns = np.ones((len(regressors), rows.row_count))
    for column, regressor in zip(columns, regressors, strict=True):
        for atom, power in regressor.powers:
            column *= values_by_atom[atom] ** power
        for node, label in regressor.levels:
            column *= levels_by_factor[node] == design.encodings[node.code].labels.index(label)
    return columns, is_complete


def _predict_rows(solved: SolvedChunk, regressors: Floats, positions: Ints) -> Floats:
    """Predict each column of `regressors` from the regression of the chunk at the same index of `positions`."""
    solutions = solved.solutions
    roles = solved.chunk.roles
    column_count = len(solutions.shift) + 1
    is_identified = solutions.ss_residual[positions] >= 0
    shifted = np.zeros((column_count, len(positions)))
    shifted[roles.regressors] = regressors
    value_errors = compute_value_errors(shifted)
    shifted[1:] -= solutions.shift[:, positions]

    gram = round_to_float64(solved.gram)
    for _, dropping_positions, aliases in iter_aliases(solved, column_count):
        indices = np.flatnonzero(np.isin(positions, dropping_positions))
        row_aliases = aliases[:, dropping_positions.searchsorted(positions[indices])]
        spreads = np.sqrt(np.einsum("iib->ib", gram)[:, positions[indices]] / gram[0, 0, positions[indices]])
        scales = (np.abs(row_aliases) * (spreads + np.abs(shifted[:, indices]))).sum(0)
        fractions = np.where(has_integer_coefficients(row_aliases, spreads), EXACT_TOLERANCE, COLLINEARITY_TOLERANCE)
        tolerances = fractions * scales + (np.abs(row_aliases) * value_errors[:, indices]).sum(0)
        is_identified[indices] &= np.abs((row_aliases * shifted[:, indices]).sum(0)) <= tolerances
    residual_coefficients = round_to_float64(solutions.residual)[: len(roles.regressors), positions]
    fitted = solutions.shift[roles.outcome - 1, positions] - (residual_coefficients * shifted[roles.regressors]).sum(0)
    return np.where(is_identified, fitted, np.nan)
