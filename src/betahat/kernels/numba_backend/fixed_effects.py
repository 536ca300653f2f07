"""The fixed-effect kernels in Numba.

Group codes must be contiguous int32 vectors. Tables are padded to a multiple of `LANES` columns, so that one SIMD
operation updates `LANES` variables of a group.
"""

from collections.abc import Sequence

import numpy as np

from betahat.kernels.arrays import Bools, Floats, Ints, allocate_aligned_zeros, is_sorted, round_up
from betahat.kernels.numba_backend import effect_tiles
from betahat.kernels.numba_backend.effect_tiles import TILE_ROWS
from betahat.kernels.numba_backend.jit import (
    Addresses,
    compile_compact_kernel,
    compile_kernel,
    get_addresses,
    get_column_addresses,
    get_vector_view,
    to_array_or_empty,
)
from betahat.kernels.types import EffectTerm
lazy from betahat.kernels.numba_backend.memory import (
    add_scaled_lanes,
    divide_by_positive,
    load_code,
    load_factor,
    load_float,
)
lazy from betahat.kernels.numba_backend.simd import (
    LANES,
    load_lanes,
    make_zero_lanes,
    multiply_add_lanes,
    store_lanes,
)

MAX_PARTIAL_TABLE_GROUPS = 256
TABLE_BLAS_FROM_COLUMNS = 32


class NumbaEffectKernels:
    """The fixed-effect methods of `NumbaBackend`."""

    def get_table_width(self, column_count: int) -> int:
        return round_up(column_count, LANES)

    def allocate_table(self, group_count: int, column_count: int) -> Floats:
        return allocate_padded_table(group_count, column_count)

    def sum_by_group(
        self, codes: Ints, values: Floats | None, group_count: int, factors: Floats | None = None
    ) -> Floats:
        sums = np.zeros(group_count)
        _sum_by_group(get_addresses([codes, values, factors]), len(codes), sums)
        return sums

    def subtract_term(self, values: Floats, term: EffectTerm, coefficients: Floats) -> Floats:
        residuals = np.empty(len(values))
        _subtract_term(get_addresses([values, term.codes, term.values, coefficients]), residuals)
        return residuals

    def is_nested(self, inner_codes: Ints, inner_count: int, outer_codes: Ints) -> bool:
        codes = [np.ascontiguousarray(vector, np.int32) for vector in (inner_codes, outer_codes)]
        return _is_nested(get_addresses(codes), len(inner_codes), np.full(inner_count, -1, np.int32))

    def compute_column_products(self, left: Floats, right: Floats, row_weights: Floats | None) -> Floats:
        products = np.empty(left.shape[1])
        _compute_column_products(left, right, to_array_or_empty(row_weights), products)
        return products

    def multiply_tables(self, left: Floats, right: Floats) -> Floats:
        if left.shape[1] >= TABLE_BLAS_FROM_COLUMNS:
            return left.T @ right
        product = np.zeros((left.shape[1], right.shape[1]))
        _multiply_tables(left, right, product)
        return product

    def update_direction(self, direction: Floats, residual: Floats, preconditioned: Floats, products: Floats) -> None:
        _update_direction(direction, residual, preconditioned, products)

    def take_step(self, solution: Floats, residual: Floats, direction: Floats, image: Floats, products: Floats) -> None:
        _take_step(solution, residual, direction, image, products)

    def accumulate_group_sums(
        self,
        columns: Sequence[Floats],
        shift: Floats,
        scale: Floats | None,
        terms: Sequence[EffectTerm],
        tables: Sequence[Floats],
    ) -> None:
        # A table of few groups receives long sums. Summing in two levels limits their rounding error.
        partial_tables = [
            allocate_padded_table(*table.shape) if len(table) <= MAX_PARTIAL_TABLE_GROUPS else table for table in tables
        ]
        term_addresses = get_term_addresses(terms, partial_tables)
        tiles = allocate_padded_table(2 * TILE_ROWS, LANES)
        addresses = get_addresses([scale, tiles, tiles[TILE_ROWS:]])
        effect_tiles.accumulate_group_sums(
            get_column_addresses(columns), shift, len(columns[0]), term_addresses, tables[0].shape[1], addresses
        )
        for table, partial_table in zip(tables, partial_tables, strict=True):
            if partial_table is not table:
                table += partial_table

    def subtract_effects(
        self, columns: Sequence[Floats], shift: Floats, terms: Sequence[EffectTerm], tables: Sequence[Floats]
    ) -> Floats:
        term_addresses = get_term_addresses(terms, tables)
        row_count = len(columns[0])
        tile = allocate_padded_table(TILE_ROWS, LANES)
        residuals = np.empty((len(columns), round_up(row_count, LANES)))
        addresses = get_addresses([tile, *residuals])
        effect_tiles.subtract_effects(
            get_column_addresses(columns), shift, row_count, term_addresses, tables[0].shape[1], addresses
        )
        return residuals[:, :row_count]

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
        stride = out.shape[1]
        tiles = allocate_padded_table(3, TILE_ROWS * stride)
        coefficients = np.zeros(stride)
        coefficients[: len(columns)] = residual_coefficients
        addresses = get_addresses([weights, codes, coefficients, out, *tiles])
        term_addresses = get_term_addresses(terms, tables)
        effect_tiles.add_within_scores(
            get_column_addresses(columns), shift, len(codes), term_addresses, stride, addresses
        )

    def remove_singletons(self, codes: Sequence[Ints], counts: Sequence[Floats], keep: Bools) -> None:
        group_offsets = np.cumsum([0, *map(len, counts)])
        all_counts = np.concatenate(counts)
        workspace = np.zeros((2, len(all_counts)), np.int64)
        _remove_singletons(get_addresses(codes), group_offsets, all_counts, keep, *workspace)
        for effect_counts, offset in zip(counts, group_offsets, strict=False):
            effect_counts[:] = all_counts[offset : offset + len(effect_counts)]

    def find_components(self, first_codes: Ints, second_codes: Ints, offset: int, node_count: int) -> Ints:
        parents = np.arange(node_count, dtype=np.int32)
        _merge_components(get_addresses([first_codes, second_codes]), len(first_codes), offset, parents)
        return parents

    def factorize_pairs(
        self, first_codes: Ints, first_count: int, second_codes: Ints, second_count: int
    ) -> tuple[Ints, int]:
        _, order = sort_by_group(first_codes, first_count)
        codes = np.empty(len(first_codes), np.int32)
        latest_codes = np.full(second_count, -1, np.int32)
        sorted_rows = np.empty(0, np.int64) if order is None else order
        return codes, _code_pairs(get_addresses([first_codes, second_codes]), sorted_rows, latest_codes, codes)


def sort_by_group(codes: Ints, group_count: int, group_sizes: Floats | None = None) -> tuple[Ints, Ints | None]:
    """Return each group's bounds in sorted order, and the stable argsort of `codes`, or None if they are sorted."""
    if group_sizes is None:
        group_sizes = NumbaEffectKernels().sum_by_group(codes, None, group_count)
    group_bounds = np.zeros(group_count + 1, np.int64)
    group_bounds[1:] = group_sizes
    group_bounds.cumsum(out=group_bounds)
    if is_sorted(codes):
        return group_bounds, None
    order = np.empty(len(codes), np.int64)
    _distribute_rows(get_addresses([codes]), group_bounds.astype(np.uint32), order)
    return group_bounds, order


def allocate_padded_table(group_count: int, column_count: int) -> Floats:
    """Return a table of zeros whose rows consist of complete cache lines."""
    return allocate_aligned_zeros(group_count, round_up(column_count, LANES))


def get_term_addresses(terms: Sequence[EffectTerm], tables: Sequence[Floats]) -> Addresses:
    """Return a row for each term, with the addresses of its codes, its values (0 if None) and its table."""
    arrays = [array for term, table in zip(terms, tables, strict=True) for array in (term.codes, term.values, table)]
    return get_addresses(arrays).reshape(-1, 3)


@compile_kernel
def _sum_by_group(addresses: Addresses, row_count: int, sums: Floats) -> None:
    """`addresses` locates the codes, the values and the factors, or has 0 for a vector of ones."""
    codes = addresses[0]
    values = addresses[1]
    factors = addresses[2]
    # Interleave four ranges of rows. With sorted codes, each addition would otherwise depend on the previous one.
    range_length = row_count >> 2
    for step in range(range_length):
        for range_index in range(4):
            row = step + range_index * range_length
            sums[load_code(codes, row)] += load_factor(values, row) * load_factor(factors, row)
    for row in range(4 * range_length, row_count):
        sums[load_code(codes, row)] += load_factor(values, row) * load_factor(factors, row)


@compile_compact_kernel
def _subtract_term(addresses: Addresses, residuals: Floats) -> None:
    """`addresses` locates the minuend, and the term's codes, values (0 for ones) and coefficients."""
    minuend = addresses[0]
    codes = addresses[1]
    values = addresses[2]
    coefficients = addresses[3]
    for row in range(len(residuals)):
        fitted = load_float(coefficients, load_code(codes, row)) * load_factor(values, row)
        residuals[row] = load_float(minuend, row) - fitted


@compile_compact_kernel
def _is_nested(code_addresses: Addresses, row_count: int, outer_by_inner: Ints) -> bool:
    inner_codes = code_addresses[0]
    outer_codes = code_addresses[1]
    for row in range(row_count):
        inner = load_code(inner_codes, row)
        if outer_by_inner[inner] != load_code(outer_codes, row):
            if outer_by_inner[inner] >= 0:
                return False
            outer_by_inner[inner] = load_code(outer_codes, row)
    return True


@compile_kernel
def _compute_column_products(left: Floats, right: Floats, row_weights: Floats, products: Floats) -> None:
    for column in range(0, len(products), LANES):
        sums = make_zero_lanes()
        for row in range(len(left)):
            index = row * len(products) + column
            weight = row_weights[row] if len(row_weights) else 1.0
            weighted = multiply_add_lanes(make_zero_lanes(), weight, load_lanes(left.ctypes.data, index))
            sums = multiply_add_lanes(sums, weighted, load_lanes(right.ctypes.data, index))
        store_lanes(products.ctypes.data, column, sums)


@compile_compact_kernel
def _multiply_tables(left: Floats, right: Floats, product: Floats) -> None:
    """Add `left`′ `right` to `product`, four rows at a time. Summing by tiles limits the rounding error."""
    left_stride, stride = product.shape
    for start in range(0, len(left), 4 * TILE_ROWS):
        for left_column in range(0, left_stride, 4):
            for column in range(0, stride, LANES):
                first = second = third = fourth = make_zero_lanes()
                for row in range(start, min(start + 4 * TILE_ROWS, len(left))):
                    values = load_lanes(right.ctypes.data, row * stride + column)
                    index = row * left_stride + left_column
                    first = multiply_add_lanes(first, load_float(left.ctypes.data, index), values)
                    second = multiply_add_lanes(second, load_float(left.ctypes.data, index + 1), values)
                    third = multiply_add_lanes(third, load_float(left.ctypes.data, index + 2), values)
                    fourth = multiply_add_lanes(fourth, load_float(left.ctypes.data, index + 3), values)
                for offset, sums in enumerate((first, second, third, fourth)):
                    add_scaled_lanes(product.ctypes.data, (left_column + offset) * stride + column, 1.0, sums)


@compile_kernel
def _update_direction(direction: Floats, residual: Floats, preconditioned: Floats, products: Floats) -> None:
    for column in range(0, len(products), LANES):
        sums = make_zero_lanes()
        for index in range(column, direction.size, len(products)):
            sums = multiply_add_lanes(
                sums, load_lanes(residual.ctypes.data, index), load_lanes(preconditioned.ctypes.data, index)
            )
        ratios = divide_by_positive(sums, load_lanes(products.ctypes.data, column))
        store_lanes(products.ctypes.data, column, sums)
        for index in range(column, direction.size, len(products)):
            previous = load_lanes(direction.ctypes.data, index)
            store_lanes(
                direction.ctypes.data,
                index,
                multiply_add_lanes(load_lanes(preconditioned.ctypes.data, index), ratios, previous),
            )


@compile_kernel
def _take_step(solution: Floats, residual: Floats, direction: Floats, image: Floats, products: Floats) -> None:
    for column in range(0, len(products), LANES):
        curvature = make_zero_lanes()
        for index in range(column, direction.size, len(products)):
            curvature = multiply_add_lanes(
                curvature, load_lanes(direction.ctypes.data, index), load_lanes(image.ctypes.data, index)
            )
        step_size = divide_by_positive(load_lanes(products.ctypes.data, column), curvature)
        for index in range(column, direction.size, len(products)):
            step = multiply_add_lanes(make_zero_lanes(), step_size, load_lanes(direction.ctypes.data, index))
            add_scaled_lanes(solution.ctypes.data, index, 1.0, step)
            step = multiply_add_lanes(make_zero_lanes(), step_size, load_lanes(image.ctypes.data, index))
            add_scaled_lanes(residual.ctypes.data, index, -1.0, step)


@compile_kernel
def _distribute_rows(codes_address: Addresses, next_positions: Ints, order: Ints) -> None:
    for row in range(len(order)):
        group = load_code(codes_address[0], row)
        order[next_positions[group]] = row
        next_positions[group] += 1


@compile_kernel
def _code_pairs(code_addresses: Addresses, order: Ints, latest_codes: Ints, codes: Ints) -> int:
    """Code the pairs in `order`, which sorts them by their first element, or is empty if they are sorted.

    `latest_codes` holds the code of the latest pair with each second element. Return the number of codes.
    """
    first_codes = code_addresses[0]
    second_codes = code_addresses[1]
    code_count = 0
    group = -1
    group_start = 0
    for position in range(len(codes)):
        row = order[position] if len(order) else position
        group_start = group_start if load_code(first_codes, row) == group else code_count
        group = load_code(first_codes, row)
        second = load_code(second_codes, row)
        is_new = latest_codes[second] < group_start
        codes[np.uintp(row)] = latest_codes[second] = code_count if is_new else latest_codes[second]
        code_count += is_new
    return code_count


@compile_kernel
def _remove_singletons(
    code_addresses: Addresses, group_offsets: Ints, counts: Floats, keep: Bools, index_sums: Ints, pending_groups: Ints
) -> None:
    """The groups of all effects are numbered consecutively, those of effect e from `group_offsets[e]`."""
    for effect in range(len(code_addresses)):
        codes = get_vector_view(code_addresses[effect], 0, len(keep), np.int32)
        for row in range(len(keep)):
            index_sums[group_offsets[effect] + codes[row]] += row
    pending_count = 0
    for group in range(len(counts)):
        pending_groups[pending_count] = group
        pending_count += counts[group] == 1
    while pending_count:
        pending_count -= 1
        if counts[pending_groups[pending_count]] == 1:
            row = index_sums[pending_groups[pending_count]]
            keep[row] = False
            for effect in range(len(code_addresses)):
                group = group_offsets[effect] + get_vector_view(code_addresses[effect], row, 1, np.int32)[0]
                counts[group] -= 1
                index_sums[group] -= row
                if counts[group] == 1:
                    pending_groups[pending_count] = group
                    pending_count += 1


@compile_kernel
def _merge_components(code_addresses: Addresses, edge_count: int, offset: int, parents: Ints) -> None:
    """Run Rem's union-find algorithm with splicing, then point each node at its root.

    Reference: Patwary, Blair and Manne (2010), "Experiments on union-find algorithms for the disjoint-set data
    structure".
    """
    first_codes = get_vector_view(code_addresses[0], 0, edge_count, np.uint32)
    second_codes = get_vector_view(code_addresses[1], 0, edge_count, np.uint32)
    for edge in range(edge_count):
        node = first_codes[edge]
        other_node = np.uint32(second_codes[edge] + offset)
        while parents[node] != parents[other_node]:
            if parents[node] < parents[other_node]:
                node, other_node = other_node, node
            parent = np.uint32(parents[node])
            parents[node] = parents[other_node]
            node = parent
    for index in range(len(parents)):  # A parent precedes its children, so one pass suffices.
        parents[index] = parents[parents[index]]
