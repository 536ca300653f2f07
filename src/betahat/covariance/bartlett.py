"""The Bartlett kernel and its lag rule, which Newey-West, Driscoll-Kraay and Fama-MacBeth share.

With L lags, the HAC meat of the scores sᵢ in periods tᵢ is Σᵢⱼ max(0, 1 − |tᵢ − tⱼ|/(L + 1)) sᵢsⱼ′.

References:
    Newey and West (1987), Econometrica 55, 703-708.
    Newey and West (1994), Review of Economic Studies 61, 631-653.
"""

from collections.abc import Callable
from functools import reduce
from numbers import Integral
from operator import add
from typing import Any

import numpy as np

from betahat import limits
from betahat.errors import BetahatError
from betahat.kernels.arrays import Floats, Ints
from betahat.kernels.parallel import map_in_parallel, split_range

CHUNK_ELEMENTS = 1 << 16
MIN_CHUNK_ROWS = 1024
TASK_COUNT = 16
MAX_DIRECT_WINDOW = 8
"""Up to this length, adding shifted arrays is faster than a cumulative sum, which is not vectorized."""


def choose_default_lags(period_count: Any) -> Any:
    """Return ⌊4 (T/100)^(2/9)⌋ for T distinct periods, where T is a scalar or an array."""
    return np.floor(4 * (period_count / 100) ** (2 / 9) + 1e-9).astype(np.int64)


def compute_bartlett_weights(gaps: Any, lags: Any) -> Any:
    """Return the weights of pairs of rows that are `gaps` periods apart."""
    return np.maximum(1 - np.abs(gaps) / (lags + 1), 0)


def check_lags(lags: object) -> None:
    """Raise BetahatError unless `lags` is an integer within the limit, or None for the default rule."""
    if lags is None:
        return
    if isinstance(lags, bool) or not isinstance(lags, Integral) or not 0 <= int(lags) <= limits.LAGS:
        raise BetahatError(f"lags must be an integer from 0 to {limits.LAGS:,}, not {lags!r}.")


def describe_excess_lags(lags: int, periods: Ints) -> tuple[str, ...]:
    """Return a note if one window covers all `periods`. The scores sum to 0, so the meat is then biased toward 0."""
    if lags >= np.ptp(periods) > 1:
        return ("The lags cover all the periods, which makes the standard errors too small. Use fewer lags.",)
    return ()


def compute_hac_meat(scores: Floats, periods: Ints, lags: int) -> Floats:
    """Return the HAC meat of `scores` (rows × columns), whose `periods` may have gaps and any order."""
    order = periods.argsort(kind="stable")
    sorted_periods = periods[order].astype(np.int64)
    return compute_sorted_hac_meat(lambda row_slice: scores[order[row_slice]].T, sorted_periods, lags, scores.shape[1])


def compute_sorted_hac_meat(
    get_scores: Callable[[slice], Floats], periods: Ints, lags: int, column_count: int
) -> Floats:
    """Return the HAC meat for sorted `periods`. `get_scores` returns the scores of a row slice, as columns × rows.

    A pair's Bartlett weight is the fraction of the windows of `lags` + 1 periods around one row that contain the other.
    So the meat is a sum of squared window sums, which is positive semi-definite and costs the same for any `lags`.
    """
    window_length = lags + 1

    def sum_chunk(start: int, stop: int) -> Floats:
        """Sum over the windows that end at or after row `start`, and before row `stop`."""
        first_row = int(periods.searchsorted(periods[start] - lags))
        chunk_periods = periods[first_row:stop]
        end_period = periods[stop] if stop < len(periods) else periods[-1] + window_length
        scores = get_scores(slice(first_row, stop))
        if stop < len(periods) and start - first_row == lags and (np.diff(periods[first_row : stop + 1]) == 1).all():
            full_window_sums = _compute_moving_sums(scores, window_length)
            return full_window_sums @ full_window_sums.T / window_length

        # A window's sum changes only when a row enters or leaves it.
        event_periods = np.concatenate([chunk_periods, chunk_periods + window_length])
        order = event_periods.argsort(kind="stable")
        durations = np.diff(event_periods[order].clip(periods[start], end_period))
        events = np.flatnonzero(durations)
        entry_counts = np.cumsum(order < len(chunk_periods))[events]
        exit_counts = events + 1 - entry_counts
        prefix_sums = _compute_prefix_sums(scores)
        window_sums: Floats = prefix_sums.take(entry_counts, axis=1)
        window_sums -= prefix_sums.take(exit_counts, axis=1)
        window_sums *= np.sqrt(durations[events] / window_length)
        return window_sums @ window_sums.T

    def sum_chunks(chunks: list[tuple[int, int]]) -> Floats:
        return reduce(add, (sum_chunk(start, stop) for start, stop in chunks))

    overlap_rows = min(lags, _estimate_max_window_rows(periods, lags))
    chunks = split_range(len(periods), max(CHUNK_ELEMENTS // (column_count or 1), MIN_CHUNK_ROWS, 2 * overlap_rows))
    tasks = [chunks[start:stop] for start, stop in split_range(len(chunks), max(len(chunks) // TASK_COUNT, 1))]
    return reduce(add, map_in_parallel(sum_chunks, tasks))


def _compute_prefix_sums(scores: Floats) -> Floats:
    """Return the cumulative sums along the second axis, after a zero."""
    prefix_sums = np.zeros((len(scores), scores.shape[1] + 1))
    np.cumsum(scores, axis=1, out=prefix_sums[:, 1:])
    return prefix_sums


def _compute_moving_sums(scores: Floats, length: int) -> Floats:
    """Return the sums of each `length` consecutive entries along the second axis."""
    if length > MAX_DIRECT_WINDOW:
        prefix_sums = _compute_prefix_sums(scores)
        return prefix_sums[:, length:] - prefix_sums[:, :-length]
    scores = scores.copy("K")
    count = scores.shape[1] - length + 1
    sums = scores[:, :count].copy("K")
    for offset in range(1, length):
        sums += scores[:, offset : offset + count]
    return sums


def _estimate_max_window_rows(periods: Ints, lags: int) -> int:
    last_rows = np.arange(0, len(periods), MIN_CHUNK_ROWS)
    return int((last_rows - periods.searchsorted(periods[last_rows] - lags)).max())
