"""Matrix-free products with the blocks of D′WD: one pass over the rows, sorted by the eliminated effect."""

from collections.abc import Sequence
from functools import reduce
from operator import iadd

import numpy as np

from betahat.fixed_effects.solver.cells import multiply_vectors, take_optional
from betahat.fixed_effects.solver.effect_block import EffectBlock
from betahat.fixed_effects.solver.sorted_rows import SortedRows
from betahat.kernels.arrays import FLOAT_BYTES, Floats, Ints
from betahat.kernels.numba_backend.effect_tiles import (
    MAX_CACHED_ELEMENTS,
    PREFETCH_ROWS,
    TILE_ROWS,
    gather_terms,
    prefetch_group,
    scatter_terms,
)
from betahat.kernels.numba_backend.fixed_effects import allocate_padded_table, get_term_addresses
from betahat.kernels.numba_backend.jit import Addresses, compile_compact_kernel, compile_kernel, get_addresses
from betahat.kernels.numba_backend.memory import add_scaled_lanes, load_code, load_factor
from betahat.kernels.numba_backend.simd import LANES, load_lanes, make_zero_lanes, multiply_add_lanes, store_lanes
from betahat.kernels.parallel import map_in_parallel
from betahat.kernels.types import EffectTerm
lazy from betahat.fixed_effects.solver.explained_gram import compute_explained_gram


class SchurOperator:
    """`SchurProducts` for any effects, in memory proportional to the rows.

    Attributes:
        weighted_values: For each term of the Schur block, weights × values in the order of `rows`; None for ones.
        eliminated_values: For each eliminated term, its values in that order.
    """

    def __init__(
        self,
        rows: SortedRows,
        eliminated_block: EffectBlock,
        schur_block: EffectBlock,
        weights: Floats | None,
        eliminated_inverse_diagonal: Floats,
    ) -> None:
        self._rows = rows
        sorted_weights = take_optional(weights, rows.order)

        def sort_values(term: EffectTerm) -> tuple[Floats | None, Floats | None]:
            values = take_optional(term.values, rows.order)
            return values, multiply_vectors(sorted_weights, values)

        self._eliminated_vectors = list(map(sort_values, eliminated_block.terms))
        self.eliminated_values = [values for values, _ in self._eliminated_vectors]
        self._eliminated_addresses = np.array(list(map(get_addresses, self._eliminated_vectors)))
        values, self.weighted_values = zip(*map(sort_values, schur_block.terms), strict=True)
        self._terms = list(map(EffectTerm, rows.codes, values, strict=True))
        self._weighted_terms = list(map(EffectTerm, rows.codes, self.weighted_values, strict=True))
        self._schur_block = schur_block
        self._inverse_diagonal = eliminated_inverse_diagonal
        has_slopes = any(term.values is not None for term in (*eliminated_block.terms, *schur_block.terms))
        needs_tile = has_slopes or len(schur_block.terms) > 2
        self._multiply_groups = _multiply_tiled_groups if needs_tile else _multiply_groups
        self._tile_rows = int(np.diff(rows.group_bounds).max()) + TILE_ROWS if needs_tile else 0

    def multiply_schur_rows(self, coefficients: Floats, eliminated_sums: Floats | None = None) -> Floats:
        return reduce(iadd, self._run_tasks(coefficients, eliminated_sums, len(coefficients)))

    def back_substitute(self, coefficients: Floats, eliminated_sums: Floats) -> None:
        self._run_tasks(coefficients, eliminated_sums, 0)

    def compute_explained_gram(self) -> Floats:
        weighted_values = [vector for _, vector in self._eliminated_vectors]
        term_offsets = np.array(self._schur_block.term_offsets)
        return compute_explained_gram(self._rows, self._terms, term_offsets, weighted_values, self._inverse_diagonal)

    def _run_tasks(self, coefficients: Floats, eliminated_sums: Floats | None, output_size: int) -> list[Floats]:
        """Return each task's output of `_multiply_groups`. An `output_size` of 0 selects back substitution."""
        column_count = coefficients.shape[1]
        input_terms = get_term_addresses(self._terms, self._schur_block.split_by_term(coefficients))

        def multiply_group_range(group_range: Sequence[int]) -> Floats:
            start_group, stop_group = group_range
            output = allocate_padded_table(output_size, column_count)
            output_terms = input_terms[:0]
            if output_size:
                output_terms = get_term_addresses(self._weighted_terms, self._schur_block.split_by_term(output))
            tile = allocate_padded_table(self._tile_rows, LANES) if self._tile_rows else None
            self._multiply_groups(
                self._rows.group_bounds,
                start_group,
                stop_group,
                self._inverse_diagonal,
                self._eliminated_addresses,
                input_terms,
                output_terms,
                get_addresses([eliminated_sums, tile]),
                column_count,
                coefficients.size > MAX_CACHED_ELEMENTS,
            )
            return output

        return map_in_parallel(multiply_group_range, self._rows.task_ranges)


@compile_compact_kernel
def _multiply_groups(
    group_bounds: Ints,
    start_group: int,
    stop_group: int,
    inverse_diagonal: Floats,
    eliminated_addresses: Addresses,
    input_terms: Addresses,
    output_terms: Addresses,
    addresses: Addresses,
    stride: int,
    is_table_large: bool,
) -> None:
    """For the groups `start_group:stop_group`, compute a₁ = A⁻(b₁ − B a₂), and add C a₂ + B′a₁ to the output.

    The effects have no slopes, and the Schur block has one or two of them. `eliminated_addresses` locates the values of
    each eliminated term and their products with the weights. `input_terms` locates a₂ and `output_terms` the output, as
    `get_term_addresses` does; if the latter is empty, a₁ overwrites b₁. `addresses` locates b₁, or has 0 for zeros.
    """
    eliminated_sums = addresses[0]
    has_output = len(output_terms) > 0
    weights = eliminated_addresses[0, 1]
    last = len(input_terms) - 1
    row_count = group_bounds[stop_group]
    first_codes = input_terms[0, 0]
    second_codes = input_terms[last, 0] if last else np.uintp(0)
    for column in range(0, stride, LANES):
        offset = np.uintp(FLOAT_BYTES * column)
        first_table = input_terms[0, 2] + offset
        second_table = input_terms[last, 2] + offset
        first_output = output_terms[0, 2] + offset if has_output else offset
        second_output = output_terms[last, 2] + offset if has_output else offset
        for group in range(start_group, stop_group):
            rows = range(group_bounds[np.uintp(group)], group_bounds[np.uintp(group + 1)])
            if is_table_large:
                for row in range(rows.start + PREFETCH_ROWS, min(rows.stop + PREFETCH_ROWS, row_count)):
                    prefetch_group(first_table, first_codes, row, stride)
                    prefetch_group(first_output if has_output else first_table, first_codes, row, stride)
            sums = load_lanes(eliminated_sums, group * stride + column) if eliminated_sums else make_zero_lanes()
            for row in rows:
                fitted = load_lanes(first_table, load_code(first_codes, row) * stride)
                if second_codes:
                    fitted = multiply_add_lanes(
                        fitted, 1.0, load_lanes(second_table, load_code(second_codes, row) * stride)
                    )
                sums = multiply_add_lanes(sums, -load_factor(weights, row), fitted)
            effect = multiply_add_lanes(make_zero_lanes(), inverse_diagonal[np.uintp(group)], sums)
            if not has_output:
                store_lanes(eliminated_sums, group * stride + column, effect)
                continue
            for row in rows:
                weight = load_factor(weights, row)
                first = load_code(first_codes, row) * stride
                fitted = multiply_add_lanes(effect, 1.0, load_lanes(first_table, first))
                if second_codes:
                    second = load_code(second_codes, row) * stride
                    fitted = multiply_add_lanes(fitted, 1.0, load_lanes(second_table, second))
                    add_scaled_lanes(second_output, second, weight, fitted)
                add_scaled_lanes(first_output, first, weight, fitted)


@compile_kernel
def _multiply_tiled_groups(
    group_bounds: Ints,
    start_group: int,
    stop_group: int,
    inverse_diagonal: Floats,
    eliminated_addresses: Addresses,
    input_terms: Addresses,
    output_terms: Addresses,
    addresses: Addresses,
    stride: int,
    is_table_large: bool,
) -> None:
    """`_multiply_groups` for any terms, at half its speed. The last of `addresses` is a tile for complete groups."""
    eliminated_sums = addresses[0]
    tile = addresses[1]
    group_count = len(group_bounds) - 1
    while start_group < stop_group:
        start = group_bounds[start_group]
        tile_stop_group = start_group + 1
        while tile_stop_group < stop_group and group_bounds[np.uintp(tile_stop_group)] - start < TILE_ROWS:
            tile_stop_group += 1
        stop = group_bounds[tile_stop_group]
        for column in range(0, stride, LANES):
            gather_terms(input_terms, column, stride, start, stop, tile)

            # The terms of the eliminated effect are orthogonal, so each is solved for alone and added to the tile.
            for term in range(len(eliminated_addresses)):
                values = eliminated_addresses[term, 0]
                weighted_values = eliminated_addresses[term, 1]
                for group in range(start_group, tile_stop_group):
                    rows = range(group_bounds[np.uintp(group)], group_bounds[np.uintp(group + 1)])
                    parameter = term * group_count + group
                    index = parameter * stride + column
                    sums = load_lanes(eliminated_sums, index) if eliminated_sums else make_zero_lanes()
                    for row in rows:
                        fitted = load_lanes(tile, (row - start) * LANES)
                        sums = multiply_add_lanes(sums, -load_factor(weighted_values, row), fitted)
                    effect = multiply_add_lanes(make_zero_lanes(), inverse_diagonal[np.uintp(parameter)], sums)
                    if not len(output_terms):
                        store_lanes(eliminated_sums, index, effect)
                    else:
                        for row in rows:
                            add_scaled_lanes(tile, (row - start) * LANES, load_factor(values, row), effect)

            scatter_terms(output_terms, column, stride, start, stop, tile)
        start_group = tile_stop_group
