"""Pesaran's CD test of H0: the errors of different units are uncorrelated.

CD is Σ √Tᵢⱼ ρᵢⱼ over all pairs of units, divided by the square root of their number, with ρᵢⱼ the correlation of two
units' residuals in their Tᵢⱼ common periods. It is asymptotically standard normal. A correlation is an inner product of
standardised residuals, so all units that are observed in the same periods are summed first. Only the units
with a rare set of periods are compared pair by pair.

References:
    Pesaran (2021), Empirical Economics 60, 13-50.
    Juodis and Reese (2022), Journal of Business and Economic Statistics 40, 1191-1203.
"""

from itertools import combinations_with_replacement, pairwise
from math import erfc, isqrt, sqrt
from typing import NamedTuple

import numpy as np

from betahat import limits
from betahat.covariance.hac import build_masked_panel_index
from betahat.design.evaluate import evaluate_time
from betahat.design.row_order import compact_codes
from betahat.diagnostics.residual_statistics import IN_MEMORY_REASON, compute_whitened_residuals
from betahat.diagnostics.specification import DiagnosticResult, make_skipped_result
from betahat.errors import BetahatError
from betahat.estimate import LeastSquaresEstimate
from betahat.inference.row_values import collect_row_weights
from betahat.kernels.arrays import Bools, Floats, Ints
from betahat.kernels.parallel import split_range

TEST_NAME = "Pesaran CD"
CHUNK_ELEMENTS = 1 << 15
MIN_PATTERN_UNITS = 4
"""Summing the units of a pattern is faster than comparing each of them from this many units."""
OVERHEAD_PERIODS = 50
"""Standardising a unit on one set of periods has a fixed cost of about this many periods."""
ZERO_TOLERANCE = 1e-12
"""A sum of squares below this fraction of its scale is zero up to rounding error."""
MIN_SUM_OF_SQUARES = 1e-18
"""In units of σ². Residuals that vary less differ only by rounding error."""


class _GroupedResiduals(NamedTuple):
    """A pattern is a unit's set of periods."""

    table: Floats
    """The centred residuals, of shape (units, periods), with 0 in unobserved periods."""
    patterns: Ints
    """The pattern of each unit, in ascending order."""
    masks: Floats
    """Of shape (patterns, periods), with 1 in observed periods."""


def run_cd_test(estimate: LeastSquaresEstimate, pooled: LeastSquaresEstimate | None = None) -> DiagnosticResult:
    """Test the residuals of `estimate`, multiplied by the square roots of any analytic weights.

    After GLS, `pooled` is the first step, whose residuals show whether the model has period effects.
    """
    panel = estimate.spec.panel
    if panel.time is None:
        return make_skipped_result(TEST_NAME, "it needs unit= and time=")
    if estimate.sample.source.is_streamed:
        return make_skipped_result(TEST_NAME, IN_MEMORY_REASON)
    if estimate.nobs != estimate.sample_statistics.used_count:
        return make_skipped_result(TEST_NAME, "frequency weights repeat rows within a period")
    residuals = compute_whitened_residuals(estimate)
    try:
        # Only the identity of the periods matters, so dates need no period=.
        panel = panel._replace(period=panel.period or "observed")
        index = build_masked_panel_index(panel, estimate.sample.rows, _mask_timed_rows(estimate, residuals))
        periods = np.unique_inverse(index.periods[index.order]).inverse_indices
        scaled_residuals = residuals[index.order] / sqrt(estimate.residual_variance)
        grouped = _group_by_pattern(compact_codes(index.units[index.order]), periods, scaled_residuals)
    except BetahatError as error:  # the fit itself may not have needed one row per period
        return make_skipped_result(TEST_NAME, str(error))
    total, pair_count = _sum_correlations(grouped)
    if not pair_count:
        return make_skipped_result(TEST_NAME, "no two units have two periods in common")
    row = DiagnosticResult(TEST_NAME, statistic=total / sqrt(pair_count))
    if _has_period_effects(pooled or estimate, index.order, periods):
        return row._replace(note="no p-value: period effects bias the statistic towards −√(T/2)")
    return row._replace(p_value=erfc(abs(row.statistic) / sqrt(2)), note="H0: no correlation across units")


def _mask_timed_rows(estimate: LeastSquaresEstimate, residuals: Floats) -> Bools:
    """Return the mask of the used rows that have a time."""
    has_time = evaluate_time(estimate.sample.rows).compute_valid_mask()
    return ~np.isnan(residuals) & (True if has_time is None else has_time)


def _has_period_effects(estimate: LeastSquaresEstimate, rows: Ints, periods: Ints) -> bool:
    """Whether the weighted residuals sum to zero in every period, as they do with absorbed effects or dummies."""
    weighted_residuals = (estimate.compute_residuals() * collect_row_weights(estimate))[rows]
    sums = np.bincount(periods, weighted_residuals)
    return bool(sums @ sums < ZERO_TOLERANCE * (weighted_residuals @ weighted_residuals))


def _group_by_pattern(units: Ints, periods: Ints, residuals: Floats) -> _GroupedResiduals:
    """Tabulate the residuals. Raise BetahatError if the table or the number of patterns is past its limit."""
    unit_count = int(units.max(initial=0)) + 1
    period_count = int(periods.max(initial=0)) + 1
    if unit_count * period_count > limits.DEPENDENCE_ELEMENTS:
        raise BetahatError(f"units × periods exceeds {limits.DEPENDENCE_ELEMENTS:,}")
    is_observed = np.zeros((unit_count, period_count), np.bool_)
    is_observed[units, periods] = True
    packed_masks = np.packbits(is_observed, axis=1)
    _, first_units, patterns, sizes = np.unique_all(packed_masks.view(f"V{packed_masks.shape[1]}").ravel())
    if unit_count * len(sizes) * (period_count + OVERHEAD_PERIODS) > limits.DEPENDENCE_OPERATIONS:
        raise BetahatError(
            f"the units have too many different sets of periods ({len(sizes):,}); fit fewer units with where="
        )
    # Each pattern is compared with all later units, so the common patterns come first.
    pattern_order = np.argsort(-sizes, kind="stable")
    patterns = pattern_order.argsort()[patterns]
    unit_order = patterns.argsort(kind="stable")
    unit_means = np.bincount(units, residuals) / np.bincount(units)
    table = np.zeros(is_observed.shape)
    table[unit_order.argsort()[units], periods] = residuals - unit_means[units]
    return _GroupedResiduals(table, patterns[unit_order], is_observed[first_units[pattern_order]].astype(np.float64))


def _sum_correlations(grouped: _GroupedResiduals) -> tuple[float, int]:
    """Return Σ √Tᵢⱼ ρᵢⱼ and the number of pairs for which ρᵢⱼ exists."""
    table, patterns, masks = grouped
    common_count = np.count_nonzero(np.bincount(patterns) >= MIN_PATTERN_UNITS)
    starts = patterns.searchsorted(np.arange(common_count + 1))
    squares = table * table
    total, pair_count = _sum_pairwise_correlations(table[starts[-1] :], masks[patterns[starts[-1] :]])
    for pattern, (start, stop) in enumerate(pairwise(starts.tolist())):
        later_masks = masks[pattern:]
        counts = (later_masks @ masks[pattern]).clip(1)
        sums, unit_counts = _sum_standardized_residuals(table[start:stop], later_masks, counts)
        sums *= masks[pattern]
        total += sqrt(counts[0]) * (sums[0] @ sums[0] - unit_counts[0]) / 2
        pair_count += unit_counts[0] * (unit_counts[0] - 1) / 2
        others = patterns[stop:] - pattern
        scales = _compute_inverse_norms(table[stop:] @ masks[pattern], squares[stop:] @ masks[pattern], counts[others])
        # Each row of `sums` is centred, so the other unit's residuals need not be.
        total += (scales * np.sqrt(counts[others])) @ np.vecdot(table[stop:], sums[others])
        pair_count += (scales > 0) @ unit_counts[others]
    return float(total), int(pair_count)


def _sum_pairwise_correlations(table: Floats, masks: Floats) -> tuple[float, float]:
    """Return the sums of `_sum_correlations` by tiles of pairs. Both arguments have the shape (units, periods)."""
    squares = table * table
    tiles = [slice(*bounds) for bounds in split_range(len(table), isqrt(CHUNK_ELEMENTS))]
    total = 0.0
    pair_count = 0
    for left, right in combinations_with_replacement(tiles, 2):
        counts = (masks[left] @ masks[right].T).clip(1)
        left_totals = table[left] @ masks[right].T
        right_totals = masks[left] @ table[right].T
        scales = _compute_inverse_norms(left_totals, squares[left] @ masks[right].T, counts)
        scales *= _compute_inverse_norms(right_totals, masks[left] @ squares[right].T, counts)
        if left == right:
            scales = np.triu(scales, 1)
        products = table[left] @ table[right].T - left_totals * right_totals / counts
        total += float(np.vdot(products, scales * np.sqrt(counts)))
        pair_count += int(np.count_nonzero(scales))
    return total, pair_count


def _sum_standardized_residuals(residuals: Floats, masks: Floats, counts: Floats) -> tuple[Floats, Floats]:
    """Standardise the units of one pattern on their periods in common with each of `masks`, and sum over the units.

    Args:
        residuals: Of shape (units, periods), with 0 in unobserved periods.
        masks: Of shape (patterns, periods), with 1 in observed periods.
        counts: The number of common periods for each of `masks`.

    Returns:
        The sums, of the shape of `masks` and valid in the common periods; and the numbers of units summed.
    """
    sums = np.zeros(masks.shape)
    unit_counts = np.zeros(len(masks))
    for start, stop in split_range(len(residuals), max(CHUNK_ELEMENTS // len(masks), 1)):
        chunk = residuals[start:stop]
        totals = chunk @ masks.T
        scales = _compute_inverse_norms(totals, (chunk * chunk) @ masks.T, counts)
        sums += scales.T.dot(chunk) - ((scales * totals).sum(0) / counts)[:, None]
        unit_counts += np.count_nonzero(scales, axis=0)
    return sums, unit_counts


def _compute_inverse_norms(totals: Floats, sums_of_squares: Floats, counts: Floats) -> Floats:
    """Return 1 / the norm of each centred series, or 0 if it is constant. The residuals are in units of σ."""
    centered = sums_of_squares - totals * totals / counts
    return 1 / np.sqrt(np.where(centered > ZERO_TOLERANCE * sums_of_squares + MIN_SUM_OF_SQUARES, centered, np.inf))
