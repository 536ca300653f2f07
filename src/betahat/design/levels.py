"""The levels of a factor, fitted to the rows used."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from betahat import limits
from betahat.design.evaluate import get_group_codes
from betahat.design.groups import Value, format_times, to_python_values
from betahat.design.partition import RowRange
from betahat.errors import BetahatError, format_list
from betahat.formula.functions import FACTOR_FUNCTIONS
from betahat.formula.nodes import Node
from betahat.kernels.arrays import Bools, Ints

ObservedLevels = dict[Value, int]
"""Maps each level to its position in the declared order, or to 0 if there is none."""
_ZONED_TIME = re.compile(r"([0-9]{4}-[0-9]{2}-[0-9]{2}(?:T[0-9:.]+)?) ([-+])([0-9]{2}):([0-9]{2})")
"""How `to_python_values` formats a zoned timestamp: local time, sign, hours and minutes."""


class FactorLevels(NamedTuple):
    values: tuple[Value, ...]
    labels: tuple[str, ...]
    reference: int
    """The index of the reference level."""
    is_staggered: bool = False
    """For `event()`, whether the units have the event in different periods."""


def find_observed_levels(node: Node, rows: RowRange, is_observed: Bools) -> ObservedLevels:
    """Decode the group codes of `node` that `is_observed` marks."""
    codes = np.flatnonzero(is_observed)
    check_level_count(node, len(codes))
    (column,) = get_group_codes((node,), rows).decode_keys(codes)
    positions = column.values if column.ordered else np.zeros_like(codes)
    return dict(zip(to_python_values(column), positions.tolist(), strict=True))


def check_level_count(node: Node, count: int) -> None:
    if count > limits.COLUMNS:
        name = node.find_column_nodes()[0].code
        raise node.build_error(
            f"{node.label} has {count:,} levels, past the limit of {limits.COLUMNS:,} columns. "
            f"If it is an id, absorb it: y ~ x | {name}."
        )


def freeze_levels(node: Node, observed: ObservedLevels, value_labels: Mapping[float, str]) -> FactorLevels:
    """Sort and label the `observed` levels of the factor `node`, and choose its reference level."""

    def get_sort_key(value: Value) -> tuple[int, bool, Value]:
        return observed[value], isinstance(value, str), _get_identity(value)

    distinct = {_get_identity(value): value for value in reversed(observed)}
    values = tuple(sorted(distinct.values(), key=get_sort_key))
    texts = _format_levels(values)
    labels = tuple(value_labels.get(value, text) for value, text in zip(values, texts, strict=True))  # type: ignore[arg-type]
    if len(set(labels)) < len(labels):
        labels = tuple(text if text == label else f"{text}: {label}" for text, label in zip(texts, labels, strict=True))

    factor_calls = [call for call in node.iter_nodes() if call.is_call_to(*FACTOR_FUNCTIONS)]  # may be inside lag()
    call = factor_calls[-1] if factor_calls else node
    reference = call.get_option("ref", -1 if call.is_call_to("event") else values[0])
    for names in (values, labels, texts):
        for spelling in (reference, str(reference)):
            if spelling in names:
                return FactorLevels(values, labels, names.index(spelling))
    raise node.build_error(
        f"The reference {reference!r} is not among the rows used. Choose from {format_list(labels, 12)}."
    )


def _format_levels(values: tuple[Value, ...]) -> tuple[str, ...]:
    """A zoned timestamp shows its UTC offset only if its local time is ambiguous."""
    texts = [str(value).lower() if isinstance(value, bool) else str(value) for value in values]
    local_counts = Counter(map(_drop_offset, texts))
    return tuple(text if local_counts[_drop_offset(text)] > 1 else _drop_offset(text) for text in texts)


def _find_levels(levels: FactorLevels, values: list[Value]) -> list[int]:
    """Return the index of each value among `levels`, or -1. New data may store a level in another type."""
    index_by_name = {name: index for names in (levels.labels, levels.values) for index, name in enumerate(names)}
    index_by_identity = _index_levels(levels, _get_identity)
    index_by_number = _index_levels(levels, _parse_number)
    has_text = any(isinstance(level, str) for level in levels.values)
    has_floats = any(isinstance(level, float) for level in levels.values)

    def find_level(value: Value) -> int:
        if has_text and isinstance(value, float):  # its spelling, such as 250.10, is lost
            return index_by_number.get(value, -1)
        if has_floats and isinstance(value, str) and value not in index_by_name:
            return index_by_number.get(_parse_number(value), -1)
        if _get_identity(value) in index_by_identity:
            return index_by_identity[_get_identity(value)]
        local_index = index_by_identity.get(_drop_offset(str(value)), -1)
        return index_by_name.get(value, index_by_name.get(str(value), local_index))

    return list(map(find_level, values))


def _index_levels(levels: FactorLevels, convert: Callable[[Value], Hashable]) -> dict[Hashable, int]:
    """Map each converted level to its index, or to -1 if several levels convert to it."""
    indexes: dict[Hashable, int] = {}
    for index, key in enumerate(map(convert, levels.values)):
        indexes[key] = -1 if key in indexes else index
    return indexes


def _get_identity(value: Value) -> Value:
    """Return the UTC time of a zoned timestamp, as text that sorts by time. Other values are returned unchanged."""
    if not (isinstance(value, str) and (match := _ZONED_TIME.fullmatch(value))):
        return value
    local_time, sign, hours, minutes = match.groups()
    offset = np.timedelta64(int(f"{sign}1") * (60 * int(hours) + int(minutes)), "m")
    with suppress(ValueError):
        return f"{format_times([np.datetime64(local_time) - offset])[0]} UTC"
    return value


def _drop_offset(text: str) -> str:
    return match[1] if (match := _ZONED_TIME.fullmatch(text)) else text


def _parse_number(value: Value) -> Value:
    with suppress(ValueError):
        return float(value) if isinstance(value, str) else value
    return value


def encode_levels(node: Node, rows: RowRange, keep: Bools | None) -> Ints:
    """Return the index of each row's level among the fitted levels, and 0 for dropped rows.

    Raises:
        BetahatError: A row in `keep` has a level that is not in the fit.
    """
    levels: FactorLevels = rows.encodings[node.code]
    groups = get_group_codes((node,), rows)

    def build_lookup_table() -> Ints:
        codes = groups.find_observed_codes()
        (keys,) = groups.decode_keys(codes)
        index_by_code = np.full(groups.group_count, -1, np.int32)
        index_by_code[codes] = _find_levels(levels, to_python_values(keys))
        return index_by_code

    lookup_table = rows.partition.get_or_compute(("levels", node, levels), build_lookup_table)
    indices: Ints = lookup_table.take(groups.codes[rows.row_slice])
    if keep is not None:
        indices *= keep
    if indices.min(initial=0) < 0:
        (value,) = to_python_values(groups.columns[0].take_rows([rows.start + indices.argmin()]))
        raise BetahatError(
            f"{node.label} has the level {value!r}, which the fit did not see. "
            f"Its levels are {format_list(levels.labels, 12)}."
        )
    return indices
