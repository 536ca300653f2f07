"""Select and plot the coefficient paths of grouped or rolling regressions."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import polars as pl

from betahat.design.layout import INTERCEPT
from betahat.errors import BetahatError, format_count, format_list, validate_choice
from betahat.inference.batched import BatchStatistics, compute_batch_inference
from betahat.kernels.arrays import Ints
from betahat.limits import PLOTTED_PATHS
from betahat.reporting.frames import build_frame
from betahat.reporting.options import coerce_to_list
from betahat.reporting.plots.coefficient_paths import plot_coefficient_paths


def plot_grouped_coefficients(
    statistics: BatchStatistics,
    keys: Sequence[pl.Series],
    all_terms: Sequence[str],
    *,
    term: str | Sequence[str] | None,
    groups: Any,
    level: float,
    ax: Any,
) -> Any:
    """Plot a path against the last key, for each selected term and each selected combination of the other keys.

    `keys` has one row per regression, in sorted order. The keyword arguments are those of `GroupedFits.plot`.
    """
    *group_keys, time_key = keys
    if not (time_key.dtype.is_numeric() or time_key.dtype.is_temporal()):
        raise BetahatError(
            f"Coefficients are plotted against the last key, but {time_key.name} is neither a number nor a date."
        )
    slopes = [name for name in all_terms if name != INTERCEPT.name] or all_terms
    terms = coerce_to_list(term) or slopes[: 1 if group_keys else PLOTTED_PATHS]
    for name in terms:
        validate_choice("term", name, all_terms)
    paths = {}
    for group_label, rows in _select_group_rows(group_keys, groups, len(time_key)).items():
        group_statistics = BatchStatistics._make(values[..., rows] for values in statistics)
        inference = compute_batch_inference(group_statistics, level)
        for name in terms:
            term_index = all_terms.index(name)
            columns = {column: values[:, term_index] for column, values in inference._asdict().items()}
            path_label = f"{group_label}, {name}" if group_label and len(terms) > 1 else group_label or name
            paths[path_label] = build_frame({"time": time_key.gather(rows), **columns})
    ylabel = f"Coefficient on {terms[0]}" if len(terms) == 1 else "Coefficient"
    return plot_coefficient_paths(paths, xlabel=time_key.name, ylabel=ylabel, ax=ax)


def _select_group_rows(keys: Sequence[pl.Series], groups: Any, row_count: int) -> dict[str, Ints]:
    """Map the label of each requested group to its row indices. Matching is by text, as on the command line."""
    if not keys:
        if groups is not None:
            raise BetahatError("There is one path for each term, and no groups to choose from. Omit groups=.")
        return {"": np.arange(row_count)}
    row_ranges = _find_group_ranges(pl.DataFrame(keys))
    if groups is None and len(row_ranges) > PLOTTED_PATHS:
        raise BetahatError(
            f"There are {format_count(len(row_ranges), 'group')}, and the limit for a plot is {PLOTTED_PATHS}. "
            f"Choose some with groups=, from {format_list(row_ranges)}."
        )
    is_composite_key = isinstance(groups, tuple) and len(keys) > 1
    requested_groups = [groups] if is_composite_key else coerce_to_list(groups)
    labels = [_format_group_label(group if isinstance(group, tuple | list) else [group]) for group in requested_groups]
    for label in labels:
        validate_choice("groups", label, row_ranges)
    return {label: np.array(row_ranges[label]) for label in labels or row_ranges}


def _find_group_ranges(sorted_keys: pl.DataFrame) -> dict[str, range]:
    """Map the label of each distinct row of `sorted_keys` to its range of rows."""
    is_first = sorted_keys.select(pl.struct(pl.all()).is_first_distinct()).to_series()
    labels = map(_format_group_label, sorted_keys.filter(is_first).iter_rows())
    bounds = pairwise([*is_first.arg_true(), sorted_keys.height])
    return {label: range(start, stop) for label, (start, stop) in zip(labels, bounds, strict=True)}


def _format_group_label(values: Sequence[Any]) -> str:
    return ", ".join(str(int(value) if isinstance(value, float) and value.is_integer() else value) for value in values)
