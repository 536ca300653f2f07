"""The kernels in Numba, which work on tiles that stay in the processor's cache, and so are faster on large data.

The methods allocate workspace and convert arguments to the types that are compiled. `KernelBackend` documents them.
Kernels that few fits need are imported on first use.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from xxhash import xxh3_64_intdigest

from betahat.kernels.arrays import Bools, Causes, Floats, Ints, allocate_aligned_zeros, round_up
from betahat.kernels.double_double import DoubleDouble
from betahat.kernels.numba_backend import scan, tiles
from betahat.kernels.numba_backend.fixed_effects import NumbaEffectKernels
from betahat.kernels.numba_backend.jit import EMPTY_VECTOR, get_addresses, get_column_addresses, to_array_or_empty
from betahat.kernels.numpy_backend import NumpyBackend
from betahat.kernels.parallel import map_in_parallel, use_single_blas_thread
from betahat.kernels.types import BatchKernels, LikelihoodKernels, RowBlock, ScanResult
lazy from betahat.kernels.numba_backend import causal, double_double, outcome_scores, scatter
lazy from betahat.kernels.numba_backend.batched import NumbaBatchKernels
lazy from betahat.kernels.numba_backend.group_grams import add_narrow_grams
lazy from betahat.kernels.numba_backend.likelihood import NumbaLikelihoodKernels
lazy from betahat.kernels.numba_backend.outcome_moments import scan_and_sum_outcomes

# The column counts from which BLAS is faster than each kernel.
GRAM_BLAS_FROM_COLUMNS = 320
GROUP_GRAM_BLAS_FROM_COLUMNS = 48
QUADRATIC_BLAS_FROM_COLUMNS = 32

BLAS_TILE_ROWS = 1024
_NO_MASKS = np.empty(0, np.uintp)

# Freeing a buffer of this size raises glibc's dynamic mmap threshold. Smaller buffers are then reused from the heap;
# otherwise each block's buffers would be mapped anew and incur page faults.
np.empty(30 << 20, np.uint8)


@dataclass(frozen=True)
class NumbaBackend(NumbaEffectKernels):
    is_compiled: ClassVar[bool] = True
    outcome_count: int = 1

    def skip_outcome_products(self, outcome_count: int) -> NumbaBackend:
        return NumbaBackend(outcome_count)

    def map_items[T, R](self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        return map_in_parallel(function, items)

    def prevent_blas_contention(self) -> AbstractContextManager[None]:
        return use_single_blas_thread()

    def get_batch_kernels(self) -> BatchKernels:
        return NumbaBatchKernels()

    def get_likelihood_kernels(self) -> LikelihoodKernels:
        return NumbaLikelihoodKernels()

    def scan_columns(self, columns: Sequence[Floats], valid_masks: Sequence[Bools | None]) -> ScanResult:
        causes = np.zeros(len(columns[0]), np.uint16)
        digests = np.zeros(len(columns), np.int64)
        workspace = np.empty(tiles.TILE_ROWS)
        all_valid = scan.scan_columns(
            get_column_addresses(columns), get_addresses(valid_masks), causes, digests, workspace
        )
        return ScanResult(xxh3_64_intdigest(digests.data), None if all_valid else causes)

    def scan_and_sum(
        self, columns: Sequence[Floats], valid_masks: Sequence[Bools | None], keep: Bools | None
    ) -> ScanResult:
        column_count = 1 + len(columns)
        if column_count - self.outcome_count + 1 >= GRAM_BLAS_FROM_COLUMNS:
            return self.scan_columns(columns, valid_masks)
        row_count = len(columns[0])
        addresses = get_column_addresses(columns)
        mask_addresses = get_addresses(valid_masks)
        causes = np.zeros(row_count, np.uint16)
        digests = np.zeros(len(columns), np.int64)
        scale = EMPTY_VECTOR if keep is None else keep.astype(np.float64)
        shift = np.zeros(len(columns))
        scan.estimate_means(addresses, mask_addresses, row_count, scale, shift)
        if self.outcome_count > 1:
            gram, all_valid = scan_and_sum_outcomes(
                columns, mask_addresses, shift, scale, self.outcome_count, causes, digests
            )
            return ScanResult(xxh3_64_intdigest(digests.data), None if all_valid else causes, shift, gram)

        gram = np.zeros((column_count, column_count))
        excluded_rows = np.empty(tiles.TILE_ROWS, np.uint32)
        tile, partial_sums = tiles.allocate_workspace(column_count)
        all_valid = scan.scan_and_sum(
            addresses, mask_addresses, causes, digests, shift, scale, excluded_rows, tile, partial_sums, gram
        )
        return ScanResult(xxh3_64_intdigest(digests.data), None if all_valid else causes, shift, gram)

    def count_causes(self, causes: Causes, cause_count: int) -> Ints:
        counts = np.zeros((cause_count, scan.COUNTERS_PER_CAUSE), np.int64)
        scan.count_causes(causes, counts)
        return np.asarray(counts.sum(1))

    def truncate_integers(self, values: Ints, out: Ints) -> tuple[int, int]:
        if values.dtype != np.int64 or not values.flags.c_contiguous:
            return NumpyBackend().truncate_integers(values, out)
        return scan.truncate_integers(values, out)

    def factorize_values(self, values: Ints) -> tuple[Ints, int]:
        values = np.ascontiguousarray(values, np.int64)
        codes = np.empty(len(values), np.int32)
        distinct_values = np.empty(2048, np.int64)
        distinct_count = 0
        next_row = 0
        while next_row < len(values):
            distinct_values = np.resize(distinct_values, 4 * len(distinct_values))
            hash_table = np.full(4 * len(distinct_values), -1, np.int32)  # The load factor is at most 1/4.
            next_row, distinct_count = scan.assign_codes(
                get_addresses([values]), next_row, distinct_count, distinct_values, hash_table, codes
            )
        return codes, distinct_count

    def estimate_column_means(self, columns: Sequence[Floats], scale: Floats | None) -> Floats:
        means = np.zeros(len(columns))
        scan.estimate_means(get_column_addresses(columns), _NO_MASKS, len(columns[0]), to_array_or_empty(scale), means)
        return means

    def compute_gram(
        self, columns: Sequence[Floats], shift: Floats, scale: Floats | None, residual_coefficients: Floats | None
    ) -> Floats:
        column_count = 1 + len(columns)
        row_count = len(columns[0])
        addresses = get_column_addresses(columns)
        scale = to_array_or_empty(scale)
        has_outcome_kernel = self.outcome_count > 1 and column_count - self.outcome_count < GRAM_BLAS_FROM_COLUMNS
        if has_outcome_kernel and residual_coefficients is None:
            no_masks = np.zeros_like(addresses)
            causes = np.zeros(row_count, np.uint16)
            digests = np.zeros(len(columns), np.int64)
            gram, _ = scan_and_sum_outcomes(columns, no_masks, shift, scale, self.outcome_count, causes, digests)
            if not (scale[causes != 0] if len(scale) else causes).any():  # no product has overflowed
                return gram
        coefficients = np.array(to_array_or_empty(residual_coefficients))
        gram = np.zeros((column_count, column_count))
        if column_count < GRAM_BLAS_FROM_COLUMNS:
            tile, partial_sums = tiles.allocate_workspace(column_count)
            tiles.accumulate_gram(addresses, shift, scale, coefficients, row_count, tile, partial_sums, gram)
            return gram
        tile = tiles.allocate_tile(column_count, BLAS_TILE_ROWS)
        for start in range(0, row_count, BLAS_TILE_ROWS):
            tile_rows = min(BLAS_TILE_ROWS, row_count - start)
            tiles.pack_tile(addresses, shift, scale, coefficients, start, tile_rows, tile)
            gram += tile[:, :tile_rows] @ tile[:, :tile_rows].T
        return gram

    def add_group_grams(
        self, columns: Sequence[Floats], shift: Floats, weights: Floats | None, codes: Ints, out: Floats
    ) -> None:
        if 1 + len(columns) >= GROUP_GRAM_BLAS_FROM_COLUMNS:
            NumpyBackend().add_group_grams(columns, shift, weights, codes, out)
        else:
            add_narrow_grams(columns, shift, weights, codes, out)

    def combine_columns(self, columns: Sequence[Floats], shift: Floats, coefficients: Floats) -> Floats:
        out = np.empty(len(columns[0]))
        tiles.combine_columns(get_column_addresses(columns), shift, np.array(coefficients), 0, out)
        return out

    def compute_quadratic_forms(self, columns: Sequence[Floats], shift: Floats, matrix: Floats) -> Floats:
        if len(matrix) >= QUADRATIC_BLAS_FROM_COLUMNS:
            return NumpyBackend().compute_quadratic_forms(columns, shift, matrix)
        out = np.zeros(len(columns[0]))
        tile = tiles.allocate_tile(len(matrix) + 1, tiles.TILE_ROWS)
        matrix = np.array(matrix, order="C")
        tiles.accumulate_quadratic_forms(get_column_addresses(columns), shift, matrix, EMPTY_VECTOR, tile, out)
        return out

    def scatter_rows(
        self,
        columns: Sequence[Floats],
        shift: Floats,
        scale: Floats | None,
        residual_coefficients: Floats | None,
        codes: Ints,
        out: Floats,
    ) -> None:
        tile = allocate_aligned_zeros(round_up(1 + len(columns), 4) + 1, scatter.TILE_ROWS)
        codes = np.require(codes, np.int32, ["C", "W"])
        coefficients = np.array(to_array_or_empty(residual_coefficients))
        scatter.scatter_rows(
            get_column_addresses(columns), shift, to_array_or_empty(scale), coefficients, codes, tile, out
        )

    def sum_weighted_powers(self, x: Floats, weights: Floats, columns: Floats, size: int) -> tuple[Floats, Floats]:
        return causal.sum_weighted_powers(x, weights, columns, size)

    def compute_neighbor_residuals(self, positions: Floats, values: Floats) -> Floats:
        return causal.compute_neighbor_residuals(positions, values)

    def shuffle_values(self, values: Floats, first_indices: Ints, seeds: Ints) -> Floats:
        return causal.shuffle_values(values, first_indices, seeds)

    def multiply_double_double(self, left: DoubleDouble, right: DoubleDouble) -> DoubleDouble:
        return double_double.multiply_double_double(left, right)

    def compute_gram_double_double(self, block: RowBlock, scale: Floats | None) -> DoubleDouble:
        return double_double.compute_gram_double_double(block, scale)

    def scatter_double_double(
        self, block: RowBlock, scale: DoubleDouble, codes: Ints, group_count: int
    ) -> DoubleDouble:
        return double_double.scatter_double_double(block, scale, codes, group_count)

    def multiply_matrix_double_double(self, block: RowBlock, matrix: DoubleDouble) -> Floats:
        return double_double.multiply_matrix_double_double(block, matrix)

    def subtract_outer_double_double(self, matrix: DoubleDouble, column: DoubleDouble, row: DoubleDouble) -> None:
        double_double.subtract_outer_double_double(matrix, column, row)

    def add_group_products(
        self, columns: Sequence[Floats], shift: Floats, weights: Floats | None, codes: Ints, out: Floats
    ) -> None:
        outcome_scores.add_group_products(columns, shift, weights, codes, out)

    def sum_score_products(
        self, columns: Sequence[Floats], shift: Floats, scale: Floats | None, residual_coefficients: Floats
    ) -> Floats:
        return outcome_scores.sum_score_products(columns, shift, scale, residual_coefficients)
