"""The kernels in NumPy, which need no import of Numba and no compilation, and so are faster on small data.

`backend.KernelBackend` documents the methods and the notation.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from math import isfinite
from typing import Any, ClassVar

import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

from betahat.kernels import error_free
from betahat.kernels.arrays import Bools, Causes, Floats, Ints
from betahat.kernels.double_double import DoubleDouble, compute_inner_products, sum_double_double
from betahat.kernels.types import BatchKernels, EffectTerm, LikelihoodKernels, RowBlock, ScanResult
lazy from betahat.kernels.neighbors import compute_neighbor_residuals
lazy from betahat.kernels.shuffling import shuffle_values

MEAN_SAMPLE_ROWS = 1024
"""The number of leading rows from which column means are estimated."""
MIN_ROWS_BY_COLUMN = 4096
"""From this row count, one NumPy call per column costs less than copying all columns into one array."""
MAX_MATVEC_COLUMNS = 12
"""Up to this many long columns, BLAS computes a Gram matrix faster by matrix-vector products."""


@dataclass(frozen=True)
class NumpyBackend:
    is_compiled: ClassVar[bool] = False
    outcome_count: ClassVar[int] = 1

    def skip_outcome_products(self, outcome_count: int) -> NumpyBackend:
        return self

    def map_items[T, R](self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        return [function(item) for item in items]

    def prevent_blas_contention(self) -> AbstractContextManager[None]:
        return nullcontext()

    def get_batch_kernels(self) -> BatchKernels | None:
        return None

    def get_likelihood_kernels(self) -> LikelihoodKernels | None:
        return None

    def scan_columns(self, columns: Sequence[Floats], valid_masks: Sequence[Bools | None]) -> ScanResult:
        columns = [
            column if mask is None else np.where(mask, column, np.nan)
            for column, mask in zip(columns, valid_masks, strict=True)
        ]
        digest = xxh3_64()
        for column in columns:
            digest.update(column.data)
        causes = None
        for index in reversed(range(len(columns))):  # A row's first invalid column is written last.
            column = columns[index]
            if column.dot(column) < np.inf:
                continue
            if causes is None:
                causes = np.zeros(len(column), np.uint16)
            invalid_rows = np.flatnonzero(~np.isfinite(column))
            causes[invalid_rows] = 2 * index + 1 + np.isinf(column[invalid_rows])
        return ScanResult(digest.intdigest(), causes)

    def scan_and_sum(
        self, columns: Sequence[Floats], valid_masks: Sequence[Bools | None], keep: Bools | None
    ) -> ScanResult:
        if 0 < len(columns[0]) < MIN_ROWS_BY_COLUMN and keep is None and all(mask is None for mask in valid_masks):
            checksum, shift, gram = compute_small_moments(columns)
            if isfinite(sum(shift.tolist())):
                return ScanResult(checksum, None, shift, gram)
        return self.scan_columns(columns, valid_masks)

    def count_causes(self, causes: Causes, cause_count: int) -> Ints:
        return np.bincount(causes[np.flatnonzero(causes != 0)], minlength=cause_count)

    def truncate_integers(self, values: Ints, out: Ints) -> tuple[int, int]:
        out[:] = values
        return int(np.minimum.reduce(values)), int(np.maximum.reduce(values))

    def factorize_values(self, values: Ints) -> tuple[Ints, int]:
        distinct_values, codes = np.unique(values, return_inverse=True)
        return codes.astype(np.int32), len(distinct_values)

    def factorize_pairs(
        self, first_codes: Ints, first_count: int, second_codes: Ints, second_count: int
    ) -> tuple[Ints, int]:
        return self.factorize_values(first_codes * np.int64(second_count) + second_codes)

    def estimate_column_means(self, columns: Sequence[Floats], scale: Floats | None) -> Floats:
        if scale is None:
            values = np.array([column[:MEAN_SAMPLE_ROWS] for column in columns])
            return np.asarray(np.add.reduce(values, 1) / (values.shape[1] or 1))
        rows = np.flatnonzero(scale != 0)[:MEAN_SAMPLE_ROWS]
        weights = scale[rows] ** 2
        values = np.array([column[rows] for column in columns])
        return np.asarray(values @ (weights / weights.sum()))

    def compute_gram(
        self, columns: Sequence[Floats], shift: Floats, scale: Floats | None, residual_coefficients: Floats | None
    ) -> Floats:
        transposed = materialize_block(columns, shift, scale, residual_coefficients)
        column_count, row_count = transposed.shape
        if column_count > MAX_MATVEC_COLUMNS or row_count < MIN_ROWS_BY_COLUMN:
            return np.asarray(transposed.dot(transposed.T))
        gram = np.empty((column_count, column_count))
        for index, column in enumerate(transposed):
            gram[index, index:] = gram[index:, index] = transposed[index:] @ column
        return gram

    def add_group_grams(
        self, columns: Sequence[Floats], shift: Floats, weights: Floats | None, codes: Ints, out: Floats
    ) -> None:
        scale = None if weights is None else np.sqrt(weights)
        order = codes.argsort(kind="stable")
        sorted_rows = materialize_block(columns, shift, scale).T[order]
        sorted_codes = codes[order]
        group_bounds = np.flatnonzero(np.diff(sorted_codes, prepend=-1, append=-1))
        for start, stop in pairwise(group_bounds.tolist()):
            out[sorted_codes[start]] += sorted_rows[start:stop].T @ sorted_rows[start:stop]

    def combine_columns(self, columns: Sequence[Floats], shift: Floats, coefficients: Floats) -> Floats:
        return coefficients @ materialize_block(columns, shift, None)

    def compute_quadratic_forms(self, columns: Sequence[Floats], shift: Floats, matrix: Floats) -> Floats:
        transposed = materialize_block(columns, shift, None)
        return np.asarray(np.einsum("ji,ji->i", matrix.dot(transposed), transposed))

    def scatter_rows(
        self,
        columns: Sequence[Floats],
        shift: Floats,
        scale: Floats | None,
        residual_coefficients: Floats | None,
        codes: Ints,
        out: Floats,
    ) -> None:
        transposed = materialize_block(columns, shift, scale, residual_coefficients) if columns else [np.asarray(scale)]
        for group_sums, column in zip(out.T, transposed, strict=False):
            np.add.at(group_sums, codes, column)

    def add_group_products(
        self, columns: Sequence[Floats], shift: Floats, weights: Floats | None, codes: Ints, out: Floats
    ) -> None:
        order = codes.argsort(kind="stable")
        starts = np.flatnonzero(np.diff(codes[order], prepend=-1))
        scale = None if weights is None else np.sqrt(weights)
        transposed = materialize_block(columns, shift, scale).take(order, axis=1)
        _, line_count, size, line_length = out.shape
        sums = np.zeros((len(starts), line_count * line_length))
        for index, column in enumerate(transposed[:size]):
            sums[:, : len(transposed)] = np.add.reduceat(transposed * column, starts, axis=1).T
            out[codes[order[starts]], :, index] += sums.reshape(len(starts), line_count, line_length)

    def sum_score_products(
        self, columns: Sequence[Floats], shift: Floats, scale: Floats | None, residual_coefficients: Floats
    ) -> Floats:
        size = residual_coefficients.shape[1]
        first, second = np.triu_indices(size)
        transposed = materialize_block(columns, shift, None if scale is None else (scale != 0).astype(np.float64))
        residuals = transposed[size:] + residual_coefficients @ transposed[:size]
        if scale is not None:
            residuals *= scale
        return np.asarray(np.square(residuals) @ (transposed[first] * transposed[second]).T)

    def sum_weighted_powers(self, x: Floats, weights: Floats, columns: Floats, size: int) -> tuple[Floats, Floats]:
        weighted_powers = np.vander(x, 2 * size, increasing=True).T * weights
        return weighted_powers.sum(1), weighted_powers[:size] @ columns[:, : len(x)].T

    def compute_neighbor_residuals(self, positions: Floats, values: Floats) -> Floats:
        return compute_neighbor_residuals(positions, values)

    def shuffle_values(self, values: Floats, first_indices: Ints, seeds: Ints) -> Floats:
        return shuffle_values(values, first_indices, seeds)

    def multiply_double_double(self, left: DoubleDouble, right: DoubleDouble) -> DoubleDouble:
        return left * right

    def compute_gram_double_double(self, block: RowBlock, scale: Floats | None) -> DoubleDouble:
        transposed = _materialize_double_double(block)
        if scale is not None:
            transposed = transposed * scale
        return compute_inner_products(transposed, transposed)

    def scatter_double_double(
        self, block: RowBlock, scale: DoubleDouble, codes: Ints, group_count: int
    ) -> DoubleDouble:
        def sum_columns_by_group(transposed: Floats) -> Floats:
            return np.array([np.bincount(codes, column, group_count) for column in transposed], np.float64).T

        return sum_double_double(_materialize_double_double(block) * scale, block.row_count, sum_columns_by_group, 1)

    def multiply_matrix_double_double(self, block: RowBlock, matrix: DoubleDouble) -> Floats:
        product = _materialize_double_double(block).T @ matrix[: 1 + len(block.dense)]
        for column_slice, term in block.iter_sparse_terms():
            product = product + matrix[column_slice.start + term.codes] * term.double_double_values[:, None]
        return np.ascontiguousarray(product.high.T)

    def subtract_outer_double_double(self, matrix: DoubleDouble, column: DoubleDouble, row: DoubleDouble) -> None:
        trailing_columns = np.s_[:, matrix.shape[1] - row.shape[0] :]
        matrix[trailing_columns] = matrix[trailing_columns] - column[:, None] * row

    def get_table_width(self, column_count: int) -> int:
        return column_count

    def allocate_table(self, group_count: int, column_count: int) -> Floats:
        return np.zeros((group_count, column_count))

    def sum_by_group(
        self, codes: Ints, values: Floats | None, group_count: int, factors: Floats | None = None
    ) -> Floats:
        if factors is not None:
            values = factors if values is None else values * factors
        return np.bincount(codes, values, group_count).astype(np.float64, copy=False)

    def subtract_term(self, values: Floats, term: EffectTerm, coefficients: Floats) -> Floats:
        fitted = coefficients.take(term.codes)
        return values - (fitted if term.values is None else fitted * term.values)

    def is_nested(self, inner_codes: Ints, inner_count: int, outer_codes: Ints) -> bool:
        outer_by_inner = np.empty(inner_count, outer_codes.dtype)
        outer_by_inner[inner_codes] = outer_codes
        return bool((outer_by_inner.take(inner_codes) == outer_codes).all())

    def compute_column_products(self, left: Floats, right: Floats, row_weights: Floats | None) -> Floats:
        products: Floats = np.einsum("ij,ij->j", left, right) if row_weights is None else row_weights @ (left * right)
        return products

    def multiply_tables(self, left: Floats, right: Floats) -> Floats:
        return np.asarray(left.T.dot(right))

    def update_direction(self, direction: Floats, residual: Floats, preconditioned: Floats, products: Floats) -> None:
        new_products = self.compute_column_products(residual, preconditioned, None)
        direction *= new_products / np.where(products > 0, products, np.inf)
        direction += preconditioned
        products[:] = new_products

    def take_step(self, solution: Floats, residual: Floats, direction: Floats, image: Floats, products: Floats) -> None:
        curvature = self.compute_column_products(direction, image, None)
        step_size = products / np.where(curvature > 0, curvature, np.inf)
        solution += direction * step_size
        residual -= image * step_size

    def accumulate_group_sums(
        self,
        columns: Sequence[Floats],
        shift: Floats,
        scale: Floats | None,
        terms: Sequence[EffectTerm],
        tables: Sequence[Floats],
    ) -> None:
        values = np.array(columns)
        values -= shift[:, None]
        if scale is not None:
            values *= scale
            _clear_excluded_rows(values, scale)
        for term, table in zip(terms, tables, strict=True):
            _add_by_group(values if term.values is None else values * term.values, term.codes, table)

    def subtract_effects(
        self, columns: Sequence[Floats], shift: Floats, terms: Sequence[EffectTerm], tables: Sequence[Floats]
    ) -> Floats:
        residuals: Floats = np.array(columns)
        residuals -= shift[:, None]
        for term, table in zip(terms, tables, strict=True):
            coefficients = table.T[: len(columns)].take(term.codes, axis=1)
            residuals -= coefficients if term.values is None else coefficients * term.values
        return residuals

    def add_within_scores(
        self,
        columns: Sequence[Floats],
        shift: Floats,
        terms: Sequence[EffectTerm],
        tables: Sequence[Floats],
        weights: Floats | None,
        residual_coefficients: Floats,
        codes: Ints,
        out: Floats,
    ) -> None:
        values = self.subtract_effects(columns, shift, terms, tables)
        if weights is not None:
            _clear_excluded_rows(values, weights)
        residuals = residual_coefficients.dot(values)
        values *= residuals if weights is None else residuals * weights
        _add_by_group(values, codes, out)

    def remove_singletons(self, codes: Sequence[Ints], counts: Sequence[Floats], keep: Bools) -> None:
        row_indices = np.arange(len(keep), dtype=np.float64)
        index_sums = [
            self.sum_by_group(effect_codes, row_indices, len(group_sizes))
            for effect_codes, group_sizes in zip(codes, counts, strict=True)
        ]
        singletons = [sums[group_sizes == 1] for sums, group_sizes in zip(index_sums, counts, strict=True)]
        while len(rows := np.unique(np.concatenate(singletons)).astype(np.intp)):
            keep[rows] = False
            singletons = []
            for effect_codes, group_sizes, sums in zip(codes, counts, index_sums, strict=True):
                groups = effect_codes[rows]
                np.subtract.at(group_sizes, groups, 1.0)
                np.subtract.at(sums, groups, row_indices[rows])
                singletons.append(sums[groups[group_sizes[groups] == 1]])

    def find_components(self, first_codes: Ints, second_codes: Ints, offset: int, node_count: int) -> Ints:
        """Alternate two steps: hook each root to its lowest adjacent root, and compress paths by pointer jumping."""
        parents = np.arange(node_count)
        first = first_codes.astype(np.intp)
        second = second_codes + np.intp(offset)
        while len(first):
            np.minimum.at(parents, np.maximum(first, second), np.minimum(first, second))
            while ((grandparents := parents[parents]) != parents).any():
                parents = grandparents
            first = parents[first]
            second = parents[second]
            joins_components = first != second
            first = first[joins_components]
            second = second[joins_components]
        return parents


def compute_small_moments(columns: Sequence[Any]) -> tuple[int, Floats, Floats]:
    """Return the checksum, the means, and Z′Z with the means as shift.

    `columns` may have any numeric dtype, and should have fewer than `MIN_ROWS_BY_COLUMN` rows. They are not validated:
    a value that is not finite propagates to its column's mean and products.
    """
    row_count = len(columns[0])
    ones, mean_weights = _get_constant_vectors(row_count)
    transposed = np.array([ones, *columns])
    values = transposed[1:]
    checksum = xxh3_64_intdigest(values.data)
    means = values.dot(mean_weights)
    values -= means.repeat(row_count).reshape(-1, row_count)  # Faster than broadcasting.
    return checksum, means, transposed.dot(transposed.T)


@lru_cache(8)
def _get_constant_vectors(row_count: int) -> tuple[Floats, Floats]:
    return np.ones(row_count), np.full(row_count, 1 / row_count)


def materialize_block(
    columns: Sequence[Floats], shift: Floats, scale: Floats | None, residual_coefficients: Floats | None = None
) -> Floats:
    """Return (SZ)′ as one array, with shape (1 + columns, rows)."""
    row_count = len(columns[0])
    transposed = np.empty((1 + len(columns), row_count))
    transposed[0] = 1
    if row_count < MIN_ROWS_BY_COLUMN:
        np.subtract(columns, shift[:, None], transposed[1:])
    else:
        for column, column_shift, out in zip(columns, shift, transposed[1:], strict=True):
            np.subtract(column, column_shift, out)
    if scale is not None:
        _clear_excluded_rows(transposed, scale)
    if residual_coefficients is not None:
        residuals = residual_coefficients.dot(transposed)
        scale = residuals if scale is None else residuals * scale
    if scale is not None:
        transposed *= scale
    return transposed


def _clear_excluded_rows(transposed: Floats, scale: Floats) -> None:
    if np.count_nonzero(scale) < len(scale):
        transposed[:, np.flatnonzero(scale == 0)] = 0


def _add_by_group(transposed: Floats, codes: Ints, table: Floats) -> None:
    """Add column i of `transposed` to the leading columns of `table[codes[i]]`, for each i."""
    indices = codes.astype(np.intp)
    table[:, : len(transposed)] += np.array([np.bincount(indices, values, len(table)) for values in transposed]).T


def _materialize_double_double(block: RowBlock) -> DoubleDouble:
    """Return Z′ for the constant and the dense columns of `block`, with zeros in the excluded rows."""
    zeros = np.zeros(block.row_count)
    values = np.array([zeros + 1, *block.dense])
    low_parts = np.array([zeros, *(zeros if low is None else low for low in block.get_low_parts())])
    shifted, error = error_free.add_with_error(values, -np.append(0, block.shift)[:, None])
    transposed = DoubleDouble(*error_free.add_with_error(shifted, error + low_parts))
    if block.keep is not None:
        transposed[:, ~block.keep] = 0.0
    return transposed
