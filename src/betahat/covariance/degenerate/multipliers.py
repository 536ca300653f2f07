"""Find degenerate directions from Gram matrices that are weighted by cluster multipliers.

Give each cluster a distinct multiplier, and let the diagonal matrix C hold each row's. A direction among the
orthonormal regressors Q is zero outside one cluster if and only if it is an eigenvector of C, which Q′CQ and Q′C²Q
determine.
"""

from collections.abc import Sequence
from functools import partial
from operator import add

import numpy as np
import polars as pl

from betahat.covariance.base import EIGENVALUE_TOLERANCE
from betahat.design.evaluate import get_group_codes
from betahat.design.partition import RowRange
from betahat.design.sample import Sample
from betahat.estimate import iter_score_blocks
from betahat.formula.model import GroupKey
from betahat.kernels.arrays import Floats, Ints
from betahat.linalg.block import Block
from betahat.linalg.solution import LeastSquaresSolution

INVERSE_GOLDEN_RATIO = (5**0.5 - 1) / 2
"""The fractional parts of its multiples are a low-discrepancy sequence."""


def find_degenerate_directions(first_gram: Floats, second_gram: Floats) -> Floats:
    """Return the orthonormal degenerate directions, as the nonzero columns of a square matrix.

    `first_gram` is Q′CQ and `second_gram` is Q′C²Q. Any leading axes index regressions.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(second_gram - first_gram @ first_gram)
    # C maps the directions with a zero eigenvalue into the span of Q.
    invariant_basis = eigenvectors * (np.abs(eigenvalues) < EIGENVALUE_TOLERANCE)[..., None, :]
    mean_multipliers, rotation = np.linalg.eigh(invariant_basis.mT @ first_gram @ invariant_basis)
    candidates = invariant_basis @ rotation
    multiplier_variances = (candidates * (second_gram @ candidates)).sum(-2) - mean_multipliers**2
    is_degenerate = (mean_multipliers > 0.5) & (np.abs(multiplier_variances) < EIGENVALUE_TOLERANCE)
    directions: Floats = candidates * is_degenerate[..., None, :]
    return directions


def sum_multiplier_grams(
    sample: Sample, solution: LeastSquaresSolution, key: GroupKey, shift: Floats, powers: Sequence[int]
) -> Floats:
    """Return Z′WCᵖZ for each p in `powers`, in one pass over the rows. Multiplying by `get_score_basis` gives θ."""
    compute_grams = partial(_compute_block_grams, solution, key, sample.source.is_streamed, powers)
    grams: Floats
    grams, _ = sample.reduce_blocks(compute_grams, add, shift, solution.is_double_double)
    return grams


def get_cluster_ids(key: GroupKey, rows: RowRange, is_streamed: bool) -> Ints:
    """Return an ID for each row of the partition of `rows`, such that a cluster has one ID in all partitions.

    A stream's group codes are local to a partition, so its keys are hashed.
    """
    if not is_streamed:
        return get_group_codes(key, rows).codes
    hashes: Ints = rows.partition.get_or_compute(("hashes", key), partial(_hash_keys, key, rows))
    return hashes


def compute_multipliers(cluster_ids: Ints) -> Floats:
    """Map each cluster ID to a distinct number in [1, 2)."""
    multiples = cluster_ids.astype(np.uint32) * INVERSE_GOLDEN_RATIO
    multipliers: Floats = multiples - np.floor(multiples) + 1
    return multipliers


def _compute_block_grams(
    solution: LeastSquaresSolution,
    key: GroupKey,
    is_streamed: bool,
    powers: Sequence[int],
    block: Block,
    rows: RowRange,
) -> Floats:
    cluster_ids = get_cluster_ids(key, rows, is_streamed)
    grams = np.zeros(())
    for chunk, _ in iter_score_blocks(block._replace(shift=block.shift[: len(block.dense)]), solution):
        root_multipliers = np.sqrt(compute_multipliers(cluster_ids[chunk.row_slice]))
        root_weights = chunk.compute_root_weights()
        row_scales = 1 if root_weights is None else root_weights
        grams = grams + [chunk.compute_gram(root_multipliers**power * row_scales) for power in powers]
    return grams


def _hash_keys(key: GroupKey, rows: RowRange) -> Ints:
    hashes = np.zeros(rows.partition.row_count, np.uint64)
    for seed, column in enumerate(get_group_codes(key, rows).columns):
        hashes += _hash_values(column.to_series(), seed).to_numpy()
    return hashes.view(np.int64)


def _hash_values(values: pl.Series, seed: int) -> pl.Series:
    """Hash `values` independently of the numeric type or time unit that their partition stores them in."""
    dtype = values.dtype
    if isinstance(dtype, pl.Date | pl.Datetime):
        unit = dtype.time_unit if isinstance(dtype, pl.Datetime) else "D"
        nanoseconds = int(np.timedelta64(1, unit) / np.timedelta64(1, "ns"))
        return (values.to_physical().cast(pl.Int128) * pl.Series([nanoseconds], dtype=pl.Int128)).hash(seed)
    if dtype.is_integer():
        return values.cast(pl.Int128).hash(seed)
    if not dtype.is_float():
        return values.cast(pl.String).hash(seed)
    integers = values.cast(pl.Int128, strict=False)
    is_integral = (values == values.floor()) & integers.is_not_null()
    return integers.hash(seed).zip_with(is_integral, values.cast(pl.Float64).hash(seed))
