"""The footer of a regression table: each model's specification and fit statistics, and the user's rows."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import isinf, isnan
from numbers import Integral, Real
from typing import Any

import numpy as np

from betahat.display.grid import Cell, NumericCell
from betahat.display.number_format import choose_common_format, format_p_value
from betahat.errors import validate_choice
from betahat.reporting.options import check_digits, require_one_per_model
from betahat.reporting.regression_table.entries import Entry
from betahat.reporting.regression_table.equivalence import compute_effect_key, map_canonical_names
from betahat.reporting.regression_table.model import ModelColumn
from betahat.reporting.regression_table.notes import truncate_description
from betahat.reporting.regression_table.terms import TermLabeler
from betahat.reporting.statistic_names import P_VALUE_SUFFIX, STATISTIC_LABELS, format_statistic_label

R_SQUARED_ZERO_TOLERANCE = 1e-6
"""An R² has no unit, so a smaller one is zero for the reader, and does not add decimal places to its row."""
_STATISTIC_ALIASES = {"n": "nobs", "r2": "r_squared", "adj_r2": "adj_r_squared", "f": "f_statistic", "rmse": "sigma"}


def iter_specification_entries(
    models: Sequence[ModelColumn], all_models: Sequence[ModelColumn], labeler: TermLabeler
) -> Iterator[Entry]:
    """Yield each fixed effect, and the estimator and the weights unless they are the default in `all_models`."""
    effect_names = (list(model.metadata.fixed_effects) for model in (*all_models, *models))
    effects_by_model = map_canonical_names(effect_names, compute_effect_key)
    for effect in dict.fromkeys(name for effects in effects_by_model for name in effects):
        indicators = [
            "Yes" if effect in effects else "No" if model.metadata.lists_fixed_effects else ""
            for model, effects in zip(models, effects_by_model[len(all_models) :], strict=True)
        ]
        if any(indicators):
            yield Entry(labeler(effect) + " fixed effects", [indicators], is_specification=True)
    methods = [model.metadata.method for model in models]
    if any(methods) and any(model.metadata.method not in ("OLS", "") for model in all_models):
        yield Entry("Estimator", [methods], is_specification=True)
    yield from _iter_description_entries("Weights", [labeler(model.metadata.weights or "") for model in models])


def iter_covariance_entries(models: Sequence[ModelColumn], labeler: TermLabeler) -> Iterator[Entry]:
    """Yield the entry that names each covariance, unless the models are frames, which have none."""
    return _iter_description_entries(
        "Std. errors", [labeler.relabel_note(model.metadata.covariance) for model in models]
    )


def _iter_description_entries(label: str, descriptions: Sequence[str]) -> Iterator[Entry]:
    cells = list(map(truncate_description, descriptions))
    if any(cells):
        yield Entry(label, [cells], is_specification=True, is_in_notes=set(cells).isdisjoint(descriptions))


def list_default_statistics(models: Sequence[ModelColumn]) -> list[str]:
    names = ["nobs", "periods", "r_squared", "adj_r_squared", "within_r_squared", "pseudo_r_squared", "first_stage_f"]
    if any("bias_bandwidth" in model.glance for model in models):
        names += ["nobs_left", "nobs_right", "bandwidth"]
    if any("pseudo_r_squared" in model.glance for model in models):
        names.append("log_likelihood")
    # With one endogenous regressor, the rank tests would only repeat the first-stage F.
    if any(len(model.metadata.endogenous) > 1 for model in models):
        names += ["cragg_donald_f", "kleibergen_paap_f"]
    return names + [test + P_VALUE_SUFFIX for test in ("sargan", "hansen_j", "wu_hausman", "grs", "patell", "bmp")]


def resolve_statistic_digits(
    models: Sequence[ModelColumn], names: Iterable[str], stats_digits: Any, digits: int
) -> dict[str, int]:
    """Map each of `names` to its decimal places. `stats_digits` is None for `digits`, a number, or a dict by name."""
    available_names = [name for model in models for name in model.glance]
    choices = dict.fromkeys([*available_names, *STATISTIC_LABELS, *list_default_statistics(models)])

    def resolve_name(option: str, name: object) -> str:
        statistic = _STATISTIC_ALIASES.get(str(name).lower(), str(name).lower())
        validate_choice(option, statistic, choices)
        return statistic

    overrides = {}
    if isinstance(stats_digits, Mapping):
        overrides = {
            resolve_name("stats_digits", name): check_digits(value, "stats_digits")
            for name, value in stats_digits.items()
        }
    elif stats_digits is not None:
        digits = check_digits(stats_digits, "stats_digits")
    statistics = [resolve_name("stats", name) for name in names]
    return {
        name: overrides.get(name, max(digits, 3) if name.endswith(P_VALUE_SUFFIX) else digits) for name in statistics
    }


def iter_statistic_entries(models: Sequence[ModelColumn], digits_by_name: Mapping[str, int]) -> Iterator[Entry]:
    """Yield each statistic in `digits_by_name` that at least one model has."""
    statistics_by_model = [{"outcome_mean": model.metadata.outcome_mean, **model.glance} for model in models]
    for name, digits in digits_by_name.items():
        values = [statistics.get(name) for statistics in statistics_by_model]
        if name.endswith(P_VALUE_SUFFIX):
            cells = [build_p_value_cell(value, digits) for value in values]
        elif name.endswith("r_squared"):
            cells = build_value_cells(values, digits, R_SQUARED_ZERO_TOLERANCE)
        else:
            cells = build_value_cells(values, digits)
        if any(cells):
            yield Entry(format_statistic_label(name), [cells])


def resolve_extra_values(label: str, values: Any, panels: Mapping[str, Sequence[ModelColumn]]) -> list[list[Any]]:
    """Return the values of one of the user's rows, for each model of each panel.

    Args:
        label: The row's label, for error messages.
        values: A value for all models, a function of a result, a sequence with a value for each model or each column,
            a dict by model name, or a dict by panel of any of those.
        panels: The models, by panel.
    """
    models = [model for panel_models in panels.values() for model in panel_models]
    if isinstance(values, Mapping):
        if values and all(name in panels for name in values):
            return [resolve_extra_values(label, values.get(name), {"": panels[name]})[0] for name in panels]
        for name in values:
            validate_choice(f"A model in the row {label!r}", name, [model.name for model in models])
        row = [values.get(model.name) for model in models]
    elif callable(values):
        row = [values(model.result) for model in models]
    elif isinstance(values, str) or not isinstance(values, Iterable):
        row = [values] * len(models)
    else:
        row = list(values)
        if len(row) == max(map(len, panels.values())):
            return [row[: len(panel_models)] for panel_models in panels.values()]
        require_one_per_model(f"The row {label!r}", row, len(models))
    remaining_values = iter(row)
    return [[next(remaining_values) for _ in panel_models] for panel_models in panels.values()]


def build_value_cells(values: Sequence[Any], digits: int, zero_tolerance: float = 0) -> list[Cell]:
    """Return the cells of one line. A test shows its p-value.

    The floats share a format, in which only those within `zero_tolerance` of zero may print as zero.
    """
    numbers = [float(value) for value in values if isinstance(value, Real) and not isinstance(value, Integral)]
    number_format = choose_common_format((number for number in numbers if abs(number) > zero_tolerance), digits)

    def build_cell(value: Any) -> Cell:
        if isinstance(value, bool | np.bool):
            return "Yes" if value else "No"
        if isinstance(value, Integral):
            return NumericCell(f"{int(value):,}", is_decimal_aligned=False, value=int(value))
        if isinstance(value, Real):
            return "" if isnan(value) else NumericCell(format(float(value), number_format), value=float(value))
        if hasattr(value, "intervals"):
            return build_confidence_set_cells([value.intervals], digits)[0]
        if isinstance(getattr(value, "p_value", ""), float | None):
            return build_p_value_cell(value.p_value, max(digits, 3))
        return "" if value is None else str(value)

    return list(map(build_cell, values))


def build_p_value_cell(value: float | None, digits: int, resolution: float = 0) -> Cell:
    return "" if value is None else NumericCell(format_p_value(value, digits, resolution), value=value)


def build_confidence_set_cells(sets: Sequence[Sequence[tuple[float, float]] | None], digits: int) -> list[Cell]:
    """Return a cell such as "[0.038, 0.261]" or "(-∞, -1.2] ∪ [0.1, ∞)" for each union of intervals in `sets`."""
    number_format = choose_common_format((limit for item in sets for pair in item or () for limit in pair), digits)

    def format_interval(low: float, high: float) -> str:
        start = "(-∞" if isinf(low) else f"[{low:{number_format}}"
        return f"{start}, ∞)" if isinf(high) else f"{start}, {high:{number_format}}]"

    def build_cell(intervals: Sequence[tuple[float, float]] | None) -> Cell:
        if not intervals:
            return "" if intervals is None else "empty"
        return NumericCell(" ∪ ".join(format_interval(*pair) for pair in intervals), is_decimal_aligned=False)

    return list(map(build_cell, sets))
