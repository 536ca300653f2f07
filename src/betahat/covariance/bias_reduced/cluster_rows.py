"""The rows of each cluster as a small dense matrix, in batches of clusters of similar size, for CR2 and CR3."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from betahat import limits
from betahat.covariance.base import check_table_size
from betahat.covariance.row_access import RandomAccessRows, load_random_access_rows, take_block_rows
from betahat.covariance.score_sums import sum_rows_by_group
from betahat.design.evaluate import get_group_codes
from betahat.design.keyed_sums import LocalSums
from betahat.design.row_order import sort_rows_by_key
from betahat.errors import BetahatError
from betahat.estimate import ScoreModel
from betahat.formula.model import GroupKey
from betahat.kernels.arrays import Floats, Ints
from betahat.kernels.double_double import round_to_float64, stack_columns
from betahat.kernels.parallel import map_in_parallel, split_range
from betahat.linalg.block import Block
from betahat.linalg.group_grams import add_group_grams
lazy from betahat.covariance.crossed_effects import CrossedBasis, EffectSplit, build_crossed_basis

BATCH_ELEMENTS = 1 << 17
MIN_COMPRESSION = 4
"""Clusters are replaced by factors of their Gram matrices if they average this many rows per column."""


class ClusterBatch(NamedTuple):
    """Arrays of clusters × rows × columns. Shorter clusters are padded with rows of zeros."""

    residuals: Floats
    basis: Floats
    """U: the orthonormal regressors, and then the crossed effects."""
    weighted_basis: Floats | None = None
    """WU; None if the rows are scaled by root weights."""
    nested_dummies: tuple[Floats, Floats] | None = None
    """L, the dummies of the effects nested in each cluster, and WL; None if they do not affect the result."""


class ClusterRows(NamedTuple):
    """The used rows, indexed by cluster. Row indices count used rows only, and clusters are in order of size."""

    rows: RandomAccessRows
    used_indices: Ints
    """The index of each used row among all rows."""
    order: Ints
    """The row indices, sorted by cluster."""
    starts: Ints
    """Each cluster's offset in `order`."""
    sizes: Ints
    is_root_weighted: bool
    """Whether the rows are scaled by the square roots of their weights, and then treated as unweighted."""
    crossed_basis: CrossedBasis | None = None
    nested_dummies: Any = None
    """A sparse matrix, if the weights vary within a nested effect."""

    @property
    def cluster_count(self) -> int:
        return len(self.sizes)

    @property
    def column_count(self) -> int:
        """The number of columns of U."""
        crossed_count = self.crossed_basis.coefficients.shape[1] if self.crossed_basis else 0
        return len(self.rows.solution.theta) + crossed_count

    def gather_columns(self, indices: Ints) -> tuple[Floats, Floats | None]:
        """Return [residuals, U]′ for the rows at `indices`, and their weights unless `is_root_weighted`."""
        solution = self.rows.solution
        block = take_block_rows(self.rows.block, self.used_indices[indices])
        values = block.multiply_matrix(stack_columns(solution.residual[:, None], solution.basis))
        if not solution.ss_residual:
            values[0] = 0
        if self.crossed_basis:
            crossed_columns = self.crossed_basis.dummies[indices] @ self.crossed_basis.coefficients
            values = np.concatenate([values, crossed_columns.T])
        if self.is_root_weighted and block.weights is not None:
            values *= np.sqrt(block.weights)
        return values, None if self.is_root_weighted else block.weights

    def iter_batch_slices(self, extra_elements: int) -> Iterator[slice]:
        """Yield the clusters of each batch. A cluster needs memory for its rows and for `extra_elements` more."""
        max_elements = min(max(BATCH_ELEMENTS, 128 * extra_elements), 32 * BATCH_ELEMENTS)
        start = 0
        while start < self.cluster_count:
            max_size = int(self.sizes[start]) * 3 // 2 + 2  # bounds the padding
            elements_per_cluster = max_size * (self.column_count + 1) + extra_elements
            stop_by_size = int(self.sizes.searchsorted(max_size, "right"))
            stop = min(stop_by_size, start + max(max_elements // elements_per_cluster, 1))
            yield slice(start, stop)
            start = stop

    def build_batch(self, cluster_slice: slice) -> ClusterBatch:
        sizes = self.sizes[cluster_slice, None]
        max_size = self.sizes[cluster_slice.stop - 1]
        offsets = np.arange(max_size)
        indices = self.order[self.starts[cluster_slice, None] + np.minimum(offsets, sizes - 1)]
        values, weights = self.gather_columns(indices.ravel())
        if weights is not None:
            column_groups = [values, values[1:] * weights]
            if self.nested_dummies is not None:
                dummies = _gather_local_dummies(self.nested_dummies, indices)
                column_groups += [dummies, dummies * weights]
            values = np.concatenate(column_groups)
        matrices: Any = values.reshape(-1, *indices.shape)
        if sizes[0] < max_size:
            matrices *= offsets < sizes
        matrices = matrices.transpose(1, 2, 0)
        # The results are invariant to a rotation of a cluster's rows, and QR leaves no more rows than columns.
        matrices = np.linalg.qr(matrices, "r") if max_size > matrices.shape[2] else np.ascontiguousarray(matrices)

        boundaries = [1, 1 + self.column_count, 1 + 2 * self.column_count]
        residuals, basis, weighted_basis, dummy_columns = np.split(matrices, boundaries, axis=2)
        if weights is None:
            return ClusterBatch(residuals, basis)
        if self.nested_dummies is None:
            return ClusterBatch(residuals, basis, weighted_basis)
        dummies, weighted_dummies = np.split(dummy_columns, 2, axis=2)
        return ClusterBatch(residuals, basis, weighted_basis, (dummies, weighted_dummies))

    def compute_squared_weight_gram(self) -> Floats:
        """Return U′W²U."""
        gram = np.zeros((self.column_count, self.column_count))
        chunk_rows = max(BATCH_ELEMENTS // (self.column_count + 1), 1024)
        for start, stop in split_range(len(self.used_indices), chunk_rows):
            values, weights = self.gather_columns(np.arange(start, stop))
            values *= 1.0 if weights is None else weights
            gram += values[1:] @ values[1:].T
        return gram


def sort_rows_by_cluster(model: ScoreModel, key: GroupKey, kind: str) -> ClusterRows:
    """Index the used rows by the clusters of `key`, for the covariance `kind`, "CR2" or "CR3"."""
    model.sample.require_in_memory(kind)
    is_root_weighted = kind == "CR3" or model.spec.has_frequency_weights or not model.spec.weights
    if is_root_weighted and _should_compress_clusters(model, key):
        return _compress_clusters(model, key)
    rows = load_random_access_rows(model, kind)
    codes = rows.block.select_used_rows(get_group_codes(key, model.sample.rows).codes)
    sizes = np.bincount(codes)
    starts = sizes.cumsum() - sizes
    codes_by_size = sizes.argsort(kind="stable")[np.count_nonzero(sizes == 0) :]
    order, _ = sort_rows_by_key(np.arange(len(codes)), codes)
    return ClusterRows(
        rows=rows,
        used_indices=rows.find_used_indices(),
        order=order,
        starts=starts[codes_by_size],
        sizes=sizes[codes_by_size],
        is_root_weighted=is_root_weighted,
    )


def _should_compress_clusters(model: ScoreModel, key: GroupKey) -> bool:
    """Whether Gram matrices are accurate enough, and faster than gathering the rows of each cluster."""
    design = model.sample.design
    solution = model.solution
    if model.effects or design.layout.sparse or solution.is_double_double or not solution.ss_residual:
        return False
    element_count = get_group_codes(key, model.sample.rows).group_count * design.layout.column_count
    return design.kernels.is_compiled and MIN_COMPRESSION * element_count <= model.sample_statistics.used_count


def _compress_clusters(model: ScoreModel, key: GroupKey) -> ClusterRows:
    """Replace each cluster's rows of √W [residuals, U] by a square matrix with the same Gram matrix."""
    solution = model.solution
    size = model.sample.design.layout.column_count
    sums = sum_rows_by_group(model, key, add_group_grams, size**2)
    assert isinstance(sums, LocalSums)
    residual_norm = np.sqrt(solution.ss_residual)
    transform = round_to_float64(stack_columns(solution.residual[:, None] / residual_norm, solution.basis))
    grams = sums.sums.reshape(-1, size, size)
    observed_codes = np.flatnonzero(sums.is_observed)
    column_count = transform.shape[1]
    columns = np.empty((column_count, len(observed_codes), column_count))

    def factor_chunk(bounds: tuple[int, int]) -> None:
        chunk = slice(*bounds)
        columns[:, chunk] = _factor_semidefinite(transform.T @ grams[observed_codes[chunk]] @ transform).swapaxes(0, 1)

    map_in_parallel(factor_chunk, split_range(len(observed_codes), max(BATCH_ELEMENTS // size**2, 1)))
    block = Block(model.sample.design.kernels, 0, list(columns.reshape(column_count, -1)), np.zeros(column_count))
    selection = np.eye(column_count + 1, column_count, -1)  # skips the block's constant
    rows = RandomAccessRows(block, solution._replace(residual=selection[:, 0] * residual_norm, basis=selection[:, 1:]))
    indices = np.arange(block.row_count)
    sizes = np.full(len(observed_codes), column_count)
    return ClusterRows(rows, indices, indices, indices[::column_count], sizes, is_root_weighted=True)


def _factor_semidefinite(grams: Floats) -> Floats:
    """Return a matrix L with LL′ = G, for each G along the first axis of `grams`."""
    try:
        return np.linalg.cholesky(grams)
    except np.linalg.LinAlgError:
        eigenvalues, eigenvectors = np.linalg.eigh(grams)
        return np.asarray(eigenvectors * np.sqrt(eigenvalues.clip(0))[:, None])


def attach_effects(rows: ClusterRows, split: EffectSplit, kind: str) -> ClusterRows:
    """Return `rows` with a basis of the crossed effects, and with the nested dummies if the weights require them."""
    if split.crossed_rank > limits.DUMMY_EFFECTS:
        raise BetahatError(
            f"{kind} is exact for fixed effects that are nested in the clusters, and for others with up to "
            f"{limits.DUMMY_EFFECTS:,} groups in all; these have {split.crossed_rank:,}. "
            'Use vcov="CR3", WildBootstrap() or CR1.'
        )
    if split.crossed_indices:
        rows = rows._replace(crossed_basis=build_crossed_basis(split, kind))
    if rows.is_root_weighted or not split.has_varying_nested_weights():
        return rows
    return rows._replace(nested_dummies=split.build_dummies(split.nested_indices))


def _gather_local_dummies(dummies: Any, indices: Ints) -> Floats:
    """Return, transposed and dense, the rows of the sparse `dummies` at `indices` (clusters × rows).

    Each cluster keeps only its own nonzero columns, renumbered from 0.
    """
    cluster_count, cluster_size = indices.shape
    entries = dummies[indices.ravel()].tocoo()
    clusters = entries.row.astype(np.int64) // cluster_size
    cluster_columns, local_columns = np.unique(clusters * dummies.shape[1] + entries.col, return_inverse=True)
    local_columns -= cluster_columns.searchsorted(np.arange(cluster_count) * dummies.shape[1])[clusters]
    column_count = int(local_columns.max()) + 1
    remedy = "Use CR3, which does not need it."
    if column_count > limits.DUMMY_EFFECTS:
        raise BetahatError(
            f"With weights that vary within fixed effects, CR2 needs a dummy for each group in a cluster. One has "
            f"{column_count:,}, and the limit is {limits.DUMMY_EFFECTS:,}. {remedy}"
        )
    check_table_size(4 * column_count * indices.size, "Weighted CR2", "a cluster's rows × its fixed effects", remedy)
    local_dummies = np.zeros((column_count, indices.size))
    local_dummies[local_columns, entries.row] = entries.data
    return local_dummies
