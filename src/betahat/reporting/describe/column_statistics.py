"""Descriptive statistics of one column within groups. One sort gives the quantiles, distinct values and histogram."""

from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from itertools import pairwise, repeat
from math import frexp, inf, sqrt
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from betahat import limits
from betahat.design.groups import GroupCodes, Value, factorize_columns, to_python_values
from betahat.errors import BetahatError
from betahat.io.columns import Column
from betahat.kernels.arrays import Ints
from betahat.reporting.describe.statistic_request import StatisticRequest
from betahat.reporting.describe.weighted import RowWeights, describe_weighted_numbers, subtract_center

HISTOGRAM_BIN_COUNT = 10
TOP_VALUE_COUNT = 3
MAX_SCANNED_GROUPS = 12
"""Up to this many groups, a scan for each is faster than sorting the rows."""
CHUNK_SIZE = 1 << 16
"""The number of values whose powers are summed at once, chosen to fit the CPU cache."""
ColumnStatistics = dict[str, Any]
"""Statistics by name. An undefined statistic is omitted."""


class RowGroup(NamedTuple):
    key: tuple[Value | None, ...] = ()
    rows: Ints | None = None
    """The row indices, or None for all rows."""


def group_rows(keys: Mapping[str, Column]) -> list[RowGroup]:
    """Group the rows by `keys`, in key order. A missing key forms its own group, which sorts last."""
    columns = [*keys.values()]
    if not columns or not len(columns[0].values):
        return [RowGroup((None,) * len(columns))]
    with np.errstate(invalid="ignore"):
        groups = factorize_columns([encoded for column in columns for encoded in _encode_missing_values(column)])
    row_indices = _split_rows(groups)
    first_rows = np.array([rows[0] for rows in row_indices])
    sort_keys = zip(*(_list_sort_keys(column.take_rows(first_rows)) for column in columns), strict=True)
    rows_by_key = sorted(zip(sort_keys, row_indices, strict=True), key=itemgetter(0))
    return [RowGroup(tuple(value for *_, value in key), rows) for key, rows in rows_by_key]


def _split_rows(groups: GroupCodes) -> list[Ints]:
    """Return the row indices of each nonempty group."""
    if groups.group_count <= MAX_SCANNED_GROUPS:
        scans = (np.flatnonzero(groups.codes == code) for code in range(groups.group_count))
        return [rows for rows in scans if len(rows)]
    sizes = np.bincount(groups.codes, minlength=groups.group_count)
    used_codes = np.flatnonzero(sizes)
    if len(used_codes) > limits.SKIMMED_GROUPS:
        raise BetahatError(
            f"by= makes {len(used_codes):,} groups, and a table holds {limits.SKIMMED_GROUPS:,}. Choose coarser ones."
        )
    # For integers of at most 16 bits, NumPy's stable sort is a radix sort.
    ranks = np.zeros(groups.group_count, np.min_scalar_type(len(used_codes)))
    ranks[used_codes] = np.arange(len(used_codes))
    return np.split(ranks.take(groups.codes).argsort(kind="stable"), sizes[used_codes].cumsum()[:-1])


def _encode_missing_values(key: Column) -> list[Column]:
    """Return `key` with missing values set to 0 and, if it has any, its validity mask as a second key."""
    if (valid := key.compute_valid_mask()) is None:
        return [key]
    filled = np.where(valid, key.values, np.zeros((), key.values.dtype))
    exact = None if key.exact is None else np.where(valid, key.exact, np.zeros((), key.exact.dtype))
    return [key._replace(values=filled, present=None, exact=exact), Column(valid, "boolean")]


def _list_sort_keys(column: Column) -> list[tuple[bool, int, Value | None]]:
    """Return (is missing, rank of an ordered category, value) for each row."""
    valid_mask = column.compute_valid_mask()
    if valid_mask is None:
        valid_mask = np.ones(len(column.values), np.bool_)
    values = iter(to_python_values(column.take_rows(valid_mask)))
    ranks = column.values.tolist() if column.ordered else [0] * len(valid_mask)
    return [
        (False, rank, next(values)) if is_valid else (True, 0, None)
        for is_valid, rank in zip(valid_mask, ranks, strict=True)
    ]


def describe_column(
    column: Column, groups: Sequence[RowGroup], request: StatisticRequest, weights: RowWeights | None
) -> list[ColumnStatistics]:
    """Compute the statistics of `column` in each of `groups`. Infinite values count as missing."""
    if column.kind == "date":
        column = column._replace(present=column.compute_valid_mask())
    needs_sort = weights is None or column.kind in ("text", "date") or request.needs_unweighted_statistics
    select_values = _sort_finite_values if needs_sort else _select_finite_values
    group_values = [select_values(column, group.rows) for group in groups]
    nonempty = [values for values, _ in group_values if len(values)]
    edges = None
    descriptions: Iterator[ColumnStatistics]
    if not needs_sort:
        descriptions = repeat({})
    elif column.kind == "text":
        descriptions = (_describe_text(values, column.labels) for values in nonempty)
    elif column.kind == "date":
        descriptions = (_describe_dates(values) for values in nonempty)
    else:
        edges = _compute_histogram_edges(nonempty) if request.includes("histogram") else None
        descriptions = (_describe_numbers(values, edges, request) for values in nonempty)
    statistics = []
    for group, (values, infinite_count) in zip(groups, group_values, strict=True):
        row_count = len(column.values if group.rows is None else group.rows)
        missing_count = row_count - len(values)
        counts: ColumnStatistics = {
            "row_count": row_count,
            "count": len(values),
            "missing": missing_count,
            "infinite": infinite_count,
            "unique": 0,
            "missing_percent": 100 * missing_count / (row_count or 1),
        }
        group_statistics = counts | next(descriptions) if len(values) else counts
        if weights is not None:
            group_statistics |= _compute_weighted_statistics(column, group, weights, request, edges)
        statistics.append(_add_derived_statistics(group_statistics) if request.chosen_names else group_statistics)
    return statistics


def _compute_weighted_statistics(
    column: Column, group: RowGroup, weights: RowWeights, request: StatisticRequest, edges: Any
) -> ColumnStatistics:
    """Return the statistics that `weights` change. `edges` is None if there is no histogram."""
    row_weights = weights.values
    if group.rows is not None:
        column = column.take_rows(group.rows)
        row_weights = row_weights.take(group.rows)
    is_used = np.isfinite(column.values)
    if column.present is not None:
        is_used &= column.present
    rows = slice(None) if is_used.all() else is_used
    used_weights = weights._replace(values=row_weights[rows])
    statistics: ColumnStatistics = {}
    if weights.is_frequency:
        total_count = int(row_weights.sum())
        missing_count = total_count - int(used_weights.values.sum())
        statistics["count"] = total_count - missing_count
        statistics["missing"] = missing_count
        statistics["missing_percent"] = 100 * missing_count / (total_count or 1)
    if column.kind not in ("text", "date") and len(used_weights.values):
        percentiles = {
            name: percent for name, percent in request.percentiles.items() if name != "median" or request.includes(name)
        }
        statistics |= describe_weighted_numbers(
            column.values[rows], used_weights, percentiles, edges, request.needs_shape
        )
    return statistics


def _add_derived_statistics(statistics: ColumnStatistics) -> ColumnStatistics:
    derived = {}
    if "mean" in statistics:
        derived["sum"] = statistics["mean"] * statistics["count"]
    if (sd := statistics.get("sd")) is not None:
        derived["variance"] = sd * sd
    if "p25" in statistics and "p75" in statistics:
        derived["iqr"] = statistics["p75"] - statistics["p25"]
    return derived | statistics


def _select_present_values(column: Column, rows: Ints | None) -> Any:
    values = column.values if rows is None else column.values.take(rows)
    if column.present is None:
        return values
    return values[column.present if rows is None else column.present.take(rows)]


def _select_finite_values(column: Column, rows: Ints | None) -> tuple[Any, int]:
    """Return the finite values in `rows`, and the number of infinite values."""
    values = _select_present_values(column, rows)
    is_finite = np.isfinite(values)
    return (values, 0) if is_finite.all() else (values[is_finite], int(np.isinf(values).sum()))


def _sort_finite_values(column: Column, rows: Ints | None) -> tuple[Any, int]:
    """Return a sorted copy of the finite values in `rows`, and the number of infinite values."""
    values = _select_present_values(column, rows)
    if values is column.values:
        values = values.copy()
    kind = values.dtype.kind
    if kind in "iub" and len(values) > CHUNK_SIZE and int(values.max()) - int(minimum := values.min()) < CHUNK_SIZE:
        values = _sort_by_counting(values, minimum)
    else:
        sortable = values.view(np.int64) if kind == "M" else values
        sortable.sort(kind="stable" if values.itemsize < 4 else None)
    if kind != "f" or not len(values) or -inf < values[0] <= values[-1] < inf:
        return values.view(np.uint8) if kind == "b" else values, 0
    infinities = np.array([-inf, inf], values.dtype)  # NaN sorts after both
    start, nan_start = values.searchsorted(infinities, "right")
    stop = values.searchsorted(infinities[1])
    return values[start:stop], int(start + nan_start - stop)


def _sort_by_counting(values: Any, minimum: Any) -> Any:
    """Counting-sort integers in the range [`minimum`, `minimum` + CHUNK_SIZE)."""
    counts = np.zeros(CHUNK_SIZE, np.intp)
    for start in range(0, len(values), CHUNK_SIZE):
        chunk_counts = np.bincount(
            np.subtract(values[start : start + CHUNK_SIZE], minimum, dtype=np.intp, casting="unsafe")
        )
        counts[: len(chunk_counts)] += chunk_counts
    offsets = np.flatnonzero(counts)
    return (offsets.astype(values.dtype) + minimum).repeat(counts[offsets])


def _describe_numbers(values: Any, edges: Any, request: StatisticRequest) -> ColumnStatistics:
    count = len(values)
    statistics: ColumnStatistics = {
        name: _compute_percentile(values, percent) for name, percent in request.percentiles.items()
    }
    detail = request.needs_shape
    if edges is not None:
        cumulative_counts = [0, *values.searchsorted(edges).tolist(), count]
        statistics["histogram"] = [stop - start for start, stop in pairwise(cumulative_counts)]
    # The median is within one SD of the mean, so moments about it convert to central ones without cancellation.
    median = statistics["median"]
    _, exponent = frexp(statistics["max"] / 2 - statistics["min"] / 2)
    scale = 2.0 ** max(exponent - 1, -1000)  # a power of 2 scales exactly, and prevents overflow
    sums = [_sum_chunk_powers(values, start, median, scale, detail) for start in range(0, count, CHUNK_SIZE)]
    change_count, *powers = map(sum, zip(*sums, strict=True))
    shift, second, third, fourth = (float(total) / count for total in powers)
    variance = second - shift**2
    statistics |= {"unique": 1 + int(change_count), "mean": median + shift * scale}
    if count > 1:
        statistics["sd"] = sqrt(variance * count / (count - 1)) * scale
    if detail and variance:
        statistics["skewness"] = (third - 3 * shift * second + 2 * shift**3) / variance**1.5
        statistics["kurtosis"] = (fourth - 4 * shift * third + 6 * shift**2 * second - 3 * shift**4) / variance**2
    return statistics


def _sum_chunk_powers(values: Any, start: int, center: float, scale: float, detail: bool) -> tuple[Any, ...]:
    """Return the number of value changes in the sorted chunk at `start`, and its first four power sums."""
    chunk = values[start : start + CHUNK_SIZE + 1]
    change_count = np.count_nonzero(chunk[1:] != chunk[:-1])
    deviations = subtract_center(chunk[:CHUNK_SIZE], center)
    deviations *= 1 / scale
    if not detail:
        return change_count, deviations.sum(), deviations.dot(deviations), 0, 0
    squares = deviations * deviations
    return change_count, deviations.sum(), squares.sum(), squares.dot(deviations), squares.dot(squares)


def _compute_percentile(values: Any, percent: int | Fraction) -> float:
    """Interpolate sorted `values` linearly, as R and NumPy do. From 2⁵³, integer input gives the nearest integer."""
    index, remainder = divmod(percent * (len(values) - 1), 100)
    if values.dtype.kind in "iu" and abs(exact := int(values[index])) >= 2**53:
        return exact + round(Fraction((int(values[index + 1]) - exact) * remainder, 100)) if remainder else exact
    low = float(values[index])
    return low + (float(values[index + 1]) - low) * float(remainder / 100) if remainder else low


def _compute_histogram_edges(sorted_groups: Sequence[Any]) -> Any:
    """Return the interior bin edges for all groups, in the values' dtype so that `searchsorted` does not cast them."""
    if not sorted_groups:
        return None
    low = min(values[0] for values in sorted_groups).item()
    high = max(values[-1] for values in sorted_groups).item()
    dtype = sorted_groups[0].dtype
    indices = range(1, HISTOGRAM_BIN_COUNT)
    if dtype.kind == "f":
        bin_width = high / HISTOGRAM_BIN_COUNT - low / HISTOGRAM_BIN_COUNT
        return np.array([low + bin_width * index for index in indices], dtype)
    return np.array([low - (low - high) * index // HISTOGRAM_BIN_COUNT for index in indices], dtype)


def _describe_dates(values: Any) -> ColumnStatistics:
    first, last = to_python_values(Column(values[[0, -1]], "date"))
    return {"unique": 1 + int(np.count_nonzero(values[1:] != values[:-1])), "values": f"{first} to {last}"}


def _describe_text(codes: Any, labels: Any) -> ColumnStatistics:
    """Count the distinct values of sorted `codes`, and list the most frequent. Ties are broken by label order."""
    run_ends = np.concatenate([[-1], np.flatnonzero(codes[1:] != codes[:-1]), [len(codes) - 1]])
    distinct_codes = codes[run_ends[1:]]
    counts = np.diff(run_ends)
    min_count = np.sort(counts)[-TOP_VALUE_COUNT:][0]
    tied_codes = distinct_codes[counts == min_count]
    if len(tied_codes) < 100:
        tied_labels = [labels[code] for code in tied_codes.tolist()]
    else:
        tied_labels = labels.gather(tied_codes).bottom_k(TOP_VALUE_COUNT)
    candidates = [
        (-int(counts[index]), labels[int(distinct_codes[index])]) for index in np.flatnonzero(counts > min_count)
    ]
    candidates += [(-int(min_count), label) for label in tied_labels]
    top_values = sorted(candidates)[:TOP_VALUE_COUNT]
    text = ", ".join(f"{_truncate_value(label)} ({-negated_count:,})" for negated_count, label in top_values)
    return {"unique": len(distinct_codes), "values": text}


def _truncate_value(text: str) -> str:
    return text[:19] + "…" if len(text) > 20 else text or "(blank)"
