"""Validate and normalise the options of a regression table."""

import os
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

from betahat.errors import BetahatError, format_count, suggest_choice, validate_choice
from betahat.io.opening import open_source
from betahat.reporting.options import coerce_to_list, require_one_per_model

type StarThresholds = Sequence[tuple[float, str]]
"""Thresholds for the p-value, the smallest first, each with its symbol."""
DEFAULT_STARS = {"+": 0.1, "*": 0.05, "**": 0.01, "***": 0.001}
_SECONDARY_STATISTICS = ("std_error", "t", "p", "interval", "none")


def coerce_to_mapping(option: str, value: Any, example: str) -> Mapping[Any, Any]:
    """Return `value` as a dict, empty for None, or raise a BetahatError that names `option` and shows `example`."""
    try:
        return dict(() if value is None else value)
    except TypeError, ValueError:
        raise BetahatError(f"{option} takes a dict, such as {example}, not {value!r}.") from None


def resolve_variable_labels(labels: Any, file_labels: Mapping[str, str]) -> Mapping[str, str]:
    """Return the label of each variable, given the option `labels`: a dict, a path, or True for `file_labels`."""
    if isinstance(labels, str | os.PathLike):
        file_labels = open_source(labels, {}).labels.variables
    elif labels is not True:
        user_labels = coerce_to_mapping("labels", labels or None, '{"educ": "Education"}')
        return {name: str(text) for name, text in user_labels.items()}
    if not any(file_labels.values()):
        raise BetahatError(
            "There are no variable labels to use. They are in Stata, SPSS and SAS files, and a data frame does not "
            'keep them: pass the file itself as the data, or name it, as in labels="wages.dta".'
        )
    return {name: text for name, text in file_labels.items() if text}


def parse_star_thresholds(stars: Any) -> StarThresholds:
    """Parse a bool, a list of thresholds, or a dict from symbols to thresholds or from thresholds to symbols."""
    if isinstance(stars, bool):
        stars = DEFAULT_STARS if stars else {}
    if isinstance(stars, Mapping):
        pairs = [(value, key) if isinstance(key, str) else (key, value) for key, value in stars.items()]
    else:
        pairs = [(threshold, "") for threshold in coerce_to_list(stars)]
    if not all(_is_probability(threshold) and isinstance(symbol, str) for threshold, symbol in pairs):
        raise BetahatError(
            f'stars takes p-values between 0 and 1, as in [0.1, 0.05, 0.01] or {{"*": 0.05}}, or False; not {stars!r}.'
        )
    symbols = dict(pairs)
    return [
        (float(threshold), symbols[threshold] or "*" * (len(symbols) - index))
        for index, threshold in enumerate(sorted(symbols))
    ]


def _is_probability(value: object) -> bool:
    return isinstance(value, Real) and 0 < float(value) < 1


def parse_secondary_statistics(statistic: Any) -> list[str]:
    """Return the names of the statistics to show under each estimate."""
    names = ["t" if name == "z" else name for name in coerce_to_list(statistic)]
    for name in names:
        validate_choice("statistic", name, _SECONDARY_STATISTICS)
    return [name for name in names if name != "none"]


def resolve_model_group_labels(groups: Any, model_names: Sequence[str]) -> list[str]:
    """Return the group label of each model, or "" for a model in no group.

    Args:
        groups: A label for each model, or a dict from each label to a count of consecutive models, to model names or
            to model numbers. Numbers start at 1, unless 0 is among them.
        model_names: The column headings.
    """
    model_count = len(model_names)
    if not isinstance(groups, Mapping):
        return ["" if label is None else str(label) for label in require_one_per_model("groups", groups, model_count)]
    is_zero_based = any(0 in coerce_to_list(members) for members in groups.values() if not isinstance(members, int))
    first_number = 0 if is_zero_based else 1
    model_indices: dict[Any, int] = {first_number + index: index for index in range(model_count)}
    model_indices |= {name: index for index, name in enumerate(model_names)}

    def find_model_index(member: Any) -> int:
        if member not in model_indices:
            raise BetahatError(f"groups has no model {member!r}. {suggest_choice(str(member), model_names)}")
        return model_indices[member]

    labels = [""] * model_count
    next_index = 0
    for label, members in groups.items():
        if isinstance(members, int):
            indices = list(range(next_index, min(next_index + members, model_count + 1)))
        else:
            indices = [find_model_index(member) for member in coerce_to_list(members)]
        if not indices or max(indices) >= model_count or any(labels[index] for index in indices):
            raise BetahatError(
                f"The group {label!r} is empty, overlaps another or runs past the "
                f"{format_count(model_count, 'model')}. "
                'Give each group its number of models, as in {"OLS": 2, "IV": 1}, or their names.'
            )
        for index in indices:
            labels[index] = str(label)
        next_index = max(indices) + 1
    return labels
