"""A cheap sufficient condition for a fit to have no degenerate direction.

Split the clusters of a few rows into two sets. If each set identifies every coefficient, then removing any one
cluster leaves them all identified. Differences of differences eliminate absorbed effects without solving for them.
"""

from collections.abc import Sequence
from math import isfinite
from typing import cast

import numpy as np

from betahat.covariance.base import EIGENVALUE_TOLERANCE
from betahat.covariance.degenerate.multipliers import compute_multipliers, get_cluster_ids
from betahat.design.partition import RowRange
from betahat.design.row_filter import RowFilterResult, filter_block
from betahat.estimate import ScoreModel
from betahat.fixed_effects.within import WithinTransform
from betahat.formula.model import GroupKey
from betahat.kernels.arrays import Floats, Ints
from betahat.kernels.shuffling import SPLITMIX_INCREMENT, mix_bits
from betahat.linalg.factorization import are_eigenvalues_above

HIGH_BITS = np.uint64(2**64 - 2**31)
"""The bits above those of a group code, which is a non-negative int32."""
PROBE_ROWS = 1 << 10
"""Rows are read from both ends of the first partition, since either end of sorted data may hold a single cluster."""


def is_identified_by_both_halves(model: ScoreModel, key: GroupKey | None) -> bool:
    """Return True if two disjoint sets of clusters each identify all of θ. False is inconclusive.

    With `key` None, each row is a cluster, and the fit must have absorbed effects.
    """
    sample = model.sample
    within = cast(WithinTransform | None, sample.design.transform)
    if within is not None and any(effect.slopes for effect in within.effects):
        return False
    row_count = sample.partition.row_count
    first_stop = row_count if row_count <= 2 * PROBE_ROWS else PROBE_ROWS
    probes = [_read_rows(model, key, sample.rows._replace(stop=first_stop))]
    if (is_identified := _test_halves(model, probes)) or first_stop == row_count:
        return is_identified
    return _test_halves(model, [*probes, _read_rows(model, key, sample.rows._replace(start=row_count - PROBE_ROWS))])


def _test_halves(model: ScoreModel, probes: Sequence[tuple[Floats, Ints]]) -> bool:
    values, keys = probes[0] if len(probes) == 1 else (np.hstack(arrays) for arrays in zip(*probes, strict=True))
    return are_halves_identifying(model, values, keys[:-1], keys[-1])


def are_halves_identifying(model: ScoreModel, values: Floats, effect_codes: Ints, clusters: Ints) -> bool:
    """Apply the test to rows with the regressors `values`, and the codes of effects without slopes, largest first."""
    if not values.size:
        return False
    multipliers = compute_multipliers(clusters)
    halves = (multipliers > (multipliers.min() + multipliers.max()) / 2).astype(np.int64)
    if len(effect_codes):
        values, halves = _difference_effects(values, halves, effect_codes)
    second_half = values * halves
    first_half = values - second_half
    grams = np.array([first_half.dot(first_half.T), second_half.dot(second_half.T)])
    trace = values.ravel().dot(values.ravel())  # which bounds the largest eigenvalue
    inverse_mean_weight = model.sample_statistics.used_count / model.total_weight
    return isfinite(trace) and are_eigenvalues_above(grams, EIGENVALUE_TOLERANCE * max(trace, inverse_mean_weight))


def _read_rows(model: ScoreModel, key: GroupKey | None, rows: RowRange) -> tuple[Floats, Ints]:
    """Return the regressors before absorption, and the codes of each effect (the largest first) and of the clusters."""
    sample = model.sample
    within = cast(WithinTransform | None, sample.design.transform)
    design = sample.design._replace(transform=None)
    shift = model.solution.shift if within is None else within.shift
    known_result = None if model.sample_statistics.dropped else RowFilterResult(None, model.sample_statistics)
    with np.errstate(all="ignore"):
        filtered = filter_block(design.spec, design.build_row_filter(), design.kernels, rows, known_result)
        block = design.build_block(filtered, shift)
        block = block._replace(shift=shift[: len(block.dense)])
        values = block.multiply_matrix(model.solution.basis)
    codes = [] if within is None else [effect.groups.encode_rows(rows) for effect in within.effects]
    clusters = codes[0] if key is None else get_cluster_ids(key, rows, sample.source.is_streamed)[rows.row_slice]
    return block.select_used_rows(values), block.select_used_rows(np.array([*codes, clusters]))


def _difference_effects(values: Floats, halves: Ints, effect_codes: Ints) -> tuple[Floats, Ints]:
    """Eliminate each effect in turn, by differencing pairs of row combinations that load on it equally.

    The last axis indexes rows. A combination's signature is the same combination of its rows' hashed codes, modulo 2⁶⁴,
    so equal signatures mean equal loadings. Returns the differences, and the half that each belongs to.
    """
    codes = effect_codes.astype(np.uint64)
    signatures = mix_bits((codes + np.uint64(1)) * SPLITMIX_INCREMENT)
    for effect in range(len(codes)):
        keys = signatures[effect] + (halves.view(np.uint64) << np.uint64(63))
        # Ordering by the next effect's code makes the differences of many groups agree in that effect.
        order = (keys & HIGH_BITS | codes[min(effect + 1, len(codes) - 1)]).argsort(kind="stable")
        sorted_keys = keys.take(order)
        (pairs,) = (sorted_keys[1:] == sorted_keys[:-1]).nonzero()
        earlier, later = order.take(pairs), order[1:].take(pairs)
        values = values.take(later, 1) - values.take(earlier, 1)
        halves = halves.take(later)
        if effect + 1 < len(codes):
            signatures = signatures.take(later, 1) - signatures.take(earlier, 1)
            codes = codes.take(later, 1)
    return values, halves
