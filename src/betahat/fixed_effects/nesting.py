"""Find the effects that are nested in a cluster variable: each of their groups lies within one cluster."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import compress
from typing import NamedTuple

import numpy as np
import polars as pl

from betahat.design.evaluate import get_group_codes
from betahat.design.keyed_sums import KeyedSums
from betahat.design.partition import RowRange
from betahat.design.row_filter import FilteredBlock
from betahat.design.sample import Sample
from betahat.fixed_effects.group_index import GroupIndex
from betahat.fixed_effects.solver.cells import find_group_constants, take_optional
from betahat.fixed_effects.structure import EffectStructure
from betahat.formula.model import GroupKey
from betahat.kernels.arrays import Bools
from betahat.kernels.backend import NUMPY_BACKEND

PROBE_ROWS = 1 << 11
"""This many leading rows, and then evenly spaced ones, usually suffice to show that an effect is not nested, which
saves loading a kernel."""

type _Memberships = KeyedSums | None
"""The distinct (group, cluster) pairs, as keys without sums. None once a group is known to lie in two clusters."""


class _NestingCandidate(NamedTuple):
    effect: GroupIndex
    cluster_key: GroupKey


def find_nested_effects(sample: Sample, structure: EffectStructure, clusters: Sequence[GroupKey]) -> list[bool]:
    """For each effect, whether it is nested in any of `clusters`."""
    effects = structure.indexes
    nested = {effect for effect in effects for key in clusters if set(key) <= set(effect.key)}
    candidates = [_NestingCandidate(effect, key) for effect in effects if effect not in nested for key in clusters]
    if candidates and sample.source.is_streamed:
        collect = partial(_collect_memberships, candidates)
        memberships, _ = sample.map_reduce(collect, partial(_merge_memberships, candidates), max_tasks=1)
        is_nested = [pairs is not None for pairs in memberships]
    else:
        is_nested = [_is_nested_in_memory(sample, structure, candidate) for candidate in candidates]
    nested.update(candidate.effect for candidate in compress(candidates, is_nested))
    return [effect in nested for effect in effects]


def _is_nested_in_memory(sample: Sample, structure: EffectStructure, candidate: _NestingCandidate) -> bool:
    effect, cluster_key = candidate
    group_codes = structure.cells.effects[structure.indexes.index(effect)].codes
    row_clusters = get_group_codes(cluster_key, sample.rows).codes
    for cells in (slice(PROBE_ROWS), slice(None, None, len(group_codes) // PROBE_ROWS | 1)):
        rows = cells if structure.rows is None else structure.rows[cells]
        if not NUMPY_BACKEND.is_nested(group_codes[cells], effect.size, row_clusters[rows]):
            return False
    return structure.kernels.is_nested(group_codes, effect.size, take_optional(row_clusters, structure.rows))


def _collect_memberships(
    candidates: Sequence[_NestingCandidate], blocks: Iterator[FilteredBlock]
) -> list[_Memberships]:
    row_ranges, masks = zip(*((block.rows, block.mask) for block in blocks), strict=True)
    rows = row_ranges[0]._replace(stop=row_ranges[-1].stop)
    keep = np.concatenate(masks)
    return [_find_memberships(candidate, rows, keep) for candidate in candidates]


def _find_memberships(candidate: _NestingCandidate, rows: RowRange, keep: Bools) -> _Memberships:
    effect, cluster_key = candidate
    clusters = get_group_codes(cluster_key, rows)
    cluster_codes = clusters.codes[rows.row_slice][keep]
    cluster_by_group = find_group_constants(effect.encode_rows(rows)[keep], cluster_codes, effect.size)
    if cluster_by_group is None:
        return None
    groups = np.flatnonzero(cluster_by_group >= 0)
    keys = [pl.Series(groups), *clusters.decode_key_series(cluster_by_group[groups])]
    return KeyedSums(keys, np.zeros((len(groups), 0)))


def _merge_memberships(
    candidates: Sequence[_NestingCandidate], first: list[_Memberships], second: list[_Memberships]
) -> list[_Memberships]:
    """More distinct pairs than groups means that some group lies in two clusters."""
    merged: list[_Memberships] = []
    for candidate, left, right in zip(candidates, first, second, strict=True):
        union = None if left is None or right is None else left + right
        merged.append(None if union is None or union.size > candidate.effect.size else union)
    return merged
