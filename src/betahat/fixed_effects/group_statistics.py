"""The first pass of a fit with absorbed effects: the group codes, weights and slope variables of each cell.

A cell is a row of data in memory. In a stream, the rows that share all their groups are compressed into a few weighted
cells, so that memory grows only with the number of group combinations.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from operator import add
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from betahat.design.encoding import check_rows_remain
from betahat.design.evaluate import get_group_codes
from betahat.design.groups import GroupCodes, factorize_columns
from betahat.design.keyed_sums import concatenate_keys, factorize_concatenated_keys
from betahat.design.row_filter import FilteredBlock, RowFilter, SampleStatistics, collect_row_masks
from betahat.design.sample import Design, Sample
from betahat.design.sample_moments import build_float_range_error
from betahat.design.spec import ModelSpec
from betahat.fixed_effects.solver.cells import EffectCodes, compress_cells, take_optional
from betahat.formula.model import GroupKey
from betahat.formula.nodes import Node
from betahat.kernels.arrays import Floats, Ints
from betahat.kernels.backend import select_backend
from betahat.linalg.moments import NO_SHIFT

MAX_SLOPE_MAGNITUDE = 1e120
SAMPLED_VALUE_COUNT = 16


class GroupStatistics(NamedTuple):
    groups: Sequence[GroupCodes]
    """The group of each cell, for each effect."""
    rows: Ints | None
    """The indices of the cells that are used; None for all."""
    weights: Floats | None
    counts: Floats | None
    """The number of observations in each cell. For a stream, counts above 1 are not exact."""
    slopes: Mapping[Node, Floats]
    sampled_values: Mapping[Node, list[float]]
    """A few values of each numeric variable, in ascending order."""
    sample_statistics: SampleStatistics | None = None
    """Those of the pass, if it applied the design's own row filter to the design's blocks."""


class _SlopeBlock(NamedTuple):
    filtered: FilteredBlock
    """Its `values` are those of the slope variables only."""
    sampled_values: Floats


class _CompressedCells(NamedTuple):
    """A few cells for each group combination, with the weight, and the slopes' means and covariances, of its rows."""

    keys: Sequence[pl.Series]
    weights: Floats
    counts: Floats
    slopes: Mapping[Node, Floats]
    sampled_values: Mapping[Node, list[float]]

    def __add__(self, other: _CompressedCells) -> _CompressedCells:  # type: ignore[override]
        if not (len(self.weights) and len(other.weights)):
            return self if len(self.weights) else other
        concatenated = GroupStatistics(
            groups=[factorize_concatenated_keys(self.keys, other.keys)],
            rows=None,
            weights=np.concatenate([self.weights, other.weights]),
            counts=np.concatenate([self.counts, other.counts]),
            slopes={node: np.concatenate([values, other.slopes[node]]) for node, values in self.slopes.items()},
            sampled_values=self.sampled_values,
        )
        return _compress_statistics(concatenated)


def collect_group_statistics(sample: Sample, row_filter: RowFilter) -> GroupStatistics:
    spec = sample.design.spec
    keys = [effect.key for effect in spec.formula.absorbed]
    distinct_slopes = dict.fromkeys(node for effect in spec.formula.absorbed for node in effect.slopes)
    slopes = [node for node in distinct_slopes if node in row_filter.finite]
    extract_slopes = partial(_extract_slope_blocks, sample.design, row_filter, slopes)
    if not sample.source.is_streamed:
        # Once the layout is known, this is an ordinary pass, and the later ones reuse its filtering of the rows.
        is_encoded = sample.design.layout is not None and list(row_filter.finite) == list(sample.design.plan.atoms)
        sample = sample._replace(statistics=None)
        blocks, statistics = sample.map_reduce(extract_slopes, add, row_filter=None if is_encoded else row_filter)
        check_rows_remain(statistics)
        group_statistics = _concatenate_slope_blocks(spec, row_filter, keys, slopes, blocks)
        return group_statistics._replace(sample_statistics=statistics if is_encoded else None)

    combined_key = tuple(dict.fromkeys(node for key in keys for node in key))

    def compress_partition(blocks: Any) -> Any:
        return _compress_statistics(_concatenate_slope_blocks(spec, row_filter, [combined_key], slopes, blocks))

    cells: Any
    cells, statistics = sample.map_reduce(extract_slopes, add, row_filter=row_filter, finish=compress_partition)
    check_rows_remain(statistics)
    columns = dict(zip(combined_key, map(concatenate_keys, cells.keys), strict=True))
    groups = [factorize_columns([columns[node] for node in key]) for key in keys]
    return GroupStatistics(groups, None, cells.weights, cells.counts, cells.slopes, cells.sampled_values)


def _extract_slope_blocks(
    design: Design, row_filter: RowFilter, slopes: Sequence[Node], blocks: Iterator[FilteredBlock]
) -> list[_SlopeBlock]:
    """Keep the slope variables of each block, and a few evenly spaced values of every variable."""
    slope_blocks = []
    for block in blocks:
        if design.working_model is not None:
            block = block._replace(weights=design.build_block(block, NO_SHIFT).weights)
        step = block.statistics.used_count // SAMPLED_VALUE_COUNT + 1
        sampled_rows = slice(None, None, step) if block.keep is None else np.flatnonzero(block.keep)[::step]
        sampled_values = np.sort([values[sampled_rows] for values in block.values])
        slope_values = [block.values[row_filter.finite.index(node)] for node in slopes]
        slope_blocks.append(_SlopeBlock(block._replace(values=slope_values), sampled_values))
    return slope_blocks


def _concatenate_slope_blocks(
    spec: ModelSpec,
    row_filter: RowFilter,
    keys: Sequence[GroupKey],
    slopes: Sequence[Node],
    slope_blocks: Sequence[_SlopeBlock],
) -> GroupStatistics:
    """The statistics of one partition, with a cell for each row."""
    blocks = [block.filtered for block in slope_blocks]
    has_dropped_rows = any(block.keep is not None for block in blocks)
    rows = np.flatnonzero(np.concatenate(collect_row_masks(blocks))) if has_dropped_rows else None
    weights = None if blocks[0].weights is None else np.concatenate([block.weights for block in blocks])
    slope_values = {}
    for index, node in enumerate(slopes):
        slope_values[node] = np.concatenate([block.values[index] for block in blocks])
        used_values = take_optional(slope_values[node], rows)
        magnitude = max(used_values.max(initial=0), -used_values.min(initial=0))
        if magnitude and not 1 / MAX_SLOPE_MAGNITUDE < magnitude < MAX_SLOPE_MAGNITUDE:
            raise build_float_range_error(node.label, is_too_small=magnitude < 1)
    nonempty_samples = (block.sampled_values for block in slope_blocks if block.sampled_values.size)
    first_sample = next(nonempty_samples, np.zeros(0)).tolist()
    return GroupStatistics(
        groups=[get_group_codes(key, blocks[0].rows) for key in keys],
        rows=rows,
        weights=weights,
        counts=weights if spec.has_frequency_weights else None,
        slopes=slope_values,
        sampled_values=dict(zip(row_filter.finite, first_sample, strict=False)),
    )


def _compress_statistics(statistics: GroupStatistics) -> _CompressedCells:
    """Compress `statistics` whose only key is the combination of all effects."""
    (groups,) = statistics.groups
    kernels = select_backend(len(groups.codes), require_numba=True)
    codes = take_optional(groups.codes, statistics.rows)
    weights = take_optional(statistics.weights, statistics.rows)
    counts = take_optional(statistics.counts, statistics.rows)
    slopes = [take_optional(values, statistics.rows) for values in statistics.slopes.values()]
    effect_codes = EffectCodes(codes, groups.group_count, slopes)
    cell_codes, cell_weights, cell_slopes = compress_cells(effect_codes, weights, kernels)
    return _CompressedCells(
        keys=groups.decode_key_series(cell_codes),
        weights=cell_weights,
        counts=kernels.sum_by_group(codes, counts, groups.group_count)[cell_codes].clip(max=2),
        slopes=dict(zip(statistics.slopes, cell_slopes, strict=True)),
        sampled_values=statistics.sampled_values,
    )
