"""The Schur complement in condensed form, for a second effect of any size and an optional third with few groups.

    S = [L  E]
        [E′ F]

L, the block of the second effect, is a graph Laplacian. It is stored as a star for each group of the eliminated effect,
with one edge for each distinct group of the second effect among its rows. A star with one edge, such as a worker who
never changes firm, contributes nothing and is omitted. The border, E and F, is dense. A product with S therefore reads
the edges of the movers only, and not the rows.

If the second effect has slopes, each is a further node. Its edges hold the weighted sums of the slope variable, and do
not count towards the weight of a star. The block is then no Laplacian, and has the slopes' diagonal of C added to it.
Each slope of the eliminated effect gives every group another star, which only subtracts that slope's part of B′A⁻B.
"""

from collections.abc import Sequence
from functools import reduce
from operator import iadd
from typing import Any, NamedTuple

import numpy as np

from betahat.fixed_effects.solver.sorted_rows import GROUPS_PER_PARTIAL_SUM, SortedRows
from betahat.fixed_effects.solver.star_graphs import StarGraph, merge_parallel_edges
from betahat.kernels.arrays import CACHE_LINE_BYTES, FLOAT_BYTES, Floats, Ints
from betahat.kernels.numba_backend.effect_tiles import MAX_CACHED_ELEMENTS, PREFETCH_ROWS, prefetch_group
from betahat.kernels.numba_backend.fixed_effects import allocate_padded_table
from betahat.kernels.numba_backend.jit import (
    EMPTY_VECTOR,
    Addresses,
    compile_compact_kernel,
    get_addresses,
)
from betahat.kernels.numba_backend.memory import add_scaled_lanes, load_code, load_factor, load_float
from betahat.kernels.numba_backend.simd import LANES, load_lanes, make_zero_lanes, multiply_add_lanes, store_lanes
from betahat.kernels.parallel import map_in_parallel


class CondensedComplement(NamedTuple):
    star_graphs: Sequence[StarGraph]
    """L is the sum of their Laplacians after the centers are eliminated. There is one for each parallel task."""
    border: Floats
    """E above F."""
    diagonal: Floats
    """The diagonal of S."""
    slope_diagonal: Floats
    """The diagonal of C for the last nodes, which are slopes."""

    def multiply(self, coefficients: Floats) -> Floats:
        node_count = self.star_graphs[0].node_count
        group_count = node_count - len(self.slope_diagonal)

        def multiply_part(index: int) -> Floats:
            stars = self.star_graphs[index]
            product = allocate_padded_table(*coefficients.shape)
            start, stop = (len(self.border) * (index + end) // len(self.star_graphs) for end in (0, 1))
            _multiply_border(self.border, start, stop, coefficients, product)
            _multiply_stars(*stars, coefficients, product)
            return product

        product = reduce(iadd, map_in_parallel(multiply_part, range(len(self.star_graphs))))
        if group_count < node_count:
            product[group_count:node_count] += self.slope_diagonal[:, None] * coefficients[group_count:node_count]
        return product

    def __add__(self, other: CondensedComplement) -> CondensedComplement:  # type: ignore[override]
        star_graphs = [*self.star_graphs, *other.star_graphs]
        return CondensedComplement(
            star_graphs, self.border + other.border, self.diagonal + other.diagonal, self.slope_diagonal
        )

    def merge_parallel_edges(self) -> CondensedComplement:
        return self._replace(star_graphs=map_in_parallel(merge_parallel_edges, self.star_graphs))

    def concatenate_stars(self) -> StarGraph:
        bounds, *vectors, node_counts, _ = zip(*self.star_graphs, strict=True)
        nodes, weights, scales = map(np.concatenate, vectors)
        degrees = np.concatenate([[0], *map(np.diff, bounds)])
        return StarGraph(degrees.cumsum(), nodes, weights, scales, node_counts[0], node_counts[0])


def condense_complement(
    rows: SortedRows,
    codes: Ints,
    weighted_values: Sequence[Floats | None],
    squared_norms: Sequence[Floats],
    border_codes: Ints | None = None,
    border_size: int = 0,
    slope_inverse_diagonal: Floats = EMPTY_VECTOR,
) -> CondensedComplement:
    """Condense the Schur complement, or the part that one eliminated slope adds to it.

    Every vector over the rows is in the order of `rows`.

    Args:
        rows: The eliminated effect's groups.
        codes: The groups of the effect that gives L.
        weighted_values: For each term of that effect, weights × values. None stands for ones.
        squared_norms: For each term of that effect, its diagonal of C.
        border_codes: The groups of the effect that gives the border, if any.
        border_size: Its number of groups.
        slope_inverse_diagonal: For an eliminated slope, its part of A⁻. `weighted_values` then include its values.
    """
    node_count = sum(map(len, squared_norms))
    is_slope = len(slope_inverse_diagonal) > 0
    laplacian_count = 0 if is_slope else len(squared_norms[0])
    value_addresses = get_addresses(weighted_values)
    # The tasks share two arrays, since only large ones get huge pages. Unsigned indices need no check for their sign.
    all_nodes: Any = np.empty((len(codes), len(weighted_values)), np.uint32)
    all_edge_weights = np.empty(all_nodes.shape)

    def condense_group_range(group_range: Sequence[int]) -> tuple[StarGraph, Floats, Floats]:
        start, stop = group_range
        group_bounds = rows.group_bounds[start : stop + 1]
        star_bounds = np.zeros(len(group_bounds), np.int64)
        star_scales = np.empty(len(group_bounds))
        nodes = all_nodes[group_bounds[0] : group_bounds[-1]].ravel()
        edge_weights = all_edge_weights[group_bounds[0] : group_bounds[-1]].ravel()
        node_sums = np.zeros(2 * node_count)
        partial_sum_count = (stop - start) // GROUPS_PER_PARTIAL_SUM + 1
        border = allocate_padded_table(node_count + partial_sum_count * border_size, border_size)
        border_weights = allocate_padded_table(1, border_size)
        addresses = get_addresses([codes, border_codes, border, border_weights])
        star_count = _condense_groups(
            group_bounds,
            value_addresses,
            addresses,
            border_size,
            slope_inverse_diagonal[start:stop],
            star_bounds,
            star_scales,
            nodes,
            edge_weights,
            node_sums,
            border.ravel(),
            border_weights.ravel(),
        )
        edges = slice(star_bounds[star_count])
        bounds = star_bounds[: star_count + 1]
        stars = StarGraph(
            bounds, nodes[edges], edge_weights[edges], star_scales[:star_count], node_count, laplacian_count
        )
        corner = border[node_count:, :border_size].reshape(partial_sum_count, border_size, border_size).sum(0)
        corner = np.triu(corner, 1)
        corner += corner.T
        corner -= np.diag(corner.sum(1))  # F is a Laplacian too.
        return stars, np.vstack([border[:node_count, :border_size], corner]), node_sums[1::2]

    star_graphs, borders, diagonals = zip(*map_in_parallel(condense_group_range, rows.task_ranges), strict=True)
    border = reduce(iadd, borders)
    slope_diagonal = np.concatenate([[], *squared_norms[1:]])
    diagonal = np.append(sum(diagonals), border[node_count:].diagonal())
    if not is_slope:
        diagonal[laplacian_count:node_count] += slope_diagonal
    return CondensedComplement(star_graphs, border, diagonal, slope_diagonal)


@compile_compact_kernel
def _condense_groups(
    group_bounds: Ints,
    value_addresses: Addresses,
    addresses: Addresses,
    border_size: int,
    slope_inverse_diagonal: Floats,
    star_bounds: Ints,
    star_scales: Floats,
    nodes: Ints,
    edge_weights: Floats,
    node_sums: Floats,
    border: Floats,
    border_weights: Floats,
) -> int:
    """Write the stars of the groups, add their contributions to `border`, and return the number of stars.

    Args:
        value_addresses: Locates the weighted values of each term, of which the first are the weights.
        addresses: Locates the codes of the two effects, `border` and `border_weights`.
        slope_inverse_diagonal: Empty for the constant of the eliminated effect, whose part includes C.
        node_sums: For each node, its weight in the current group, and then its entry in the diagonal of L.
        border: A flattened table whose rows hold E, and then partial sums of the strict upper triangle of F.
        border_weights: The current group's weight in each column of the border.
    """
    node_codes = addresses[0]
    border_codes = addresses[1]
    border_address = addresses[2]
    border_weights_address = addresses[3]
    group_count = len(node_sums) // 2 // len(value_addresses)
    is_constant = not len(slope_inverse_diagonal)
    laplacian_count = group_count if is_constant else 0
    stride = len(border_weights)
    star_count = np.uintp(0)
    edge_count = 0
    is_large = len(node_sums) + len(border) > MAX_CACHED_ELEMENTS
    prefetch_stop = group_bounds[len(group_bounds) - 1] - PREFETCH_ROWS if is_large else 0
    for group in range(len(group_bounds) - 1):
        rows = range(group_bounds[np.uintp(group)], group_bounds[np.uintp(group + 1)])
        first_edge = edge_count
        total_weight = 0.0
        for term in range(len(value_addresses)):
            values = value_addresses[term]
            sums_address = node_sums.ctypes.data + np.uintp(FLOAT_BYTES * term * group_count * 2)
            term_border = border_address + np.uintp(FLOAT_BYTES * term * group_count * stride)
            for row in rows:
                if row < prefetch_stop:
                    prefetch_group(sums_address, node_codes, row + PREFETCH_ROWS, 2)
                    prefetch_group(term_border, node_codes, row + PREFETCH_ROWS, stride)
                    prefetch_group(term_border + np.uintp(CACHE_LINE_BYTES), node_codes, row + PREFETCH_ROWS, stride)
                weight = load_factor(values, row)
                node = term * group_count + load_code(node_codes, row)
                nodes[np.uintp(edge_count)] = node
                # If a slope's sum cancels to 0, its node gets a second edge, whose weight is 0.
                edge_count += node_sums[np.uintp(2 * node)] == 0
                node_sums[np.uintp(2 * node)] += weight
                if border_codes and is_constant:
                    border[np.uintp(node * stride + load_code(border_codes, row))] += weight
                if not term:
                    total_weight += weight
                    if border_codes:
                        border_weights[load_code(border_codes, row)] += weight
        scale = -1 / total_weight if is_constant else -slope_inverse_diagonal[group]
        for edge in range(first_edge, edge_count):
            node = np.intp(nodes[np.uintp(edge)])
            weight = node_sums[2 * node]
            edge_weights[np.uintp(edge)] = weight
            node_sums[2 * node] = 0.0
            node_sums[2 * node + 1] += weight * ((node < laplacian_count) + scale * weight)

        # Subtract the group's contribution to B′A⁻B.
        corner_row = len(node_sums) // 2 + group // GROUPS_PER_PARTIAL_SUM * border_size
        for column in range(0, stride, LANES):
            means = multiply_add_lanes(make_zero_lanes(), scale, load_lanes(border_weights_address, column))
            for edge in range(first_edge, edge_count):
                index = np.intp(nodes[np.uintp(edge)]) * stride + column
                add_scaled_lanes(border_address, index, edge_weights[np.uintp(edge)], means)
            for row in range(min(column + LANES, border_size) - 1 if len(rows) else 0):
                add_scaled_lanes(border_address, (corner_row + row) * stride + column, border_weights[row], means)
        for column in range(0, stride, LANES):
            store_lanes(border_weights_address, column, make_zero_lanes())

        is_star = edge_count - first_edge > 1
        edge_count = edge_count if is_star else first_edge
        star_scales[star_count] = scale
        star_count += np.uintp(is_star)
        star_bounds[star_count] = edge_count
    return int(star_count)


@compile_compact_kernel
def _multiply_stars(
    bounds: Ints,
    edge_nodes: Ints,
    edge_weights: Floats,
    scales: Floats,
    node_count: int,
    laplacian_count: int,
    table: Floats,
    product: Floats,
) -> None:
    """Add L @ `table` to `product`, without the diagonal of C for the nodes from `laplacian_count` on."""
    nodes = edge_nodes.ctypes.data
    weights = edge_weights.ctypes.data
    stride = table.shape[1]
    prefetch_stop = len(edge_nodes) - PREFETCH_ROWS if table.size > MAX_CACHED_ELEMENTS else 0
    for column in range(0, stride, LANES):
        coefficients = table.ctypes.data + np.uintp(FLOAT_BYTES * column)
        output = product.ctypes.data + np.uintp(FLOAT_BYTES * column)
        for star in range(len(scales)):
            sums = make_zero_lanes()
            edges = range(bounds[np.uintp(star)], bounds[np.uintp(star + 1)])
            if edges.stop <= prefetch_stop:
                for edge in edges:
                    prefetch_group(coefficients, nodes, edge + PREFETCH_ROWS, stride)
                    prefetch_group(output, nodes, edge + PREFETCH_ROWS, stride)
            for edge in edges:
                values = load_lanes(coefficients, load_code(nodes, edge) * stride)
                sums = multiply_add_lanes(sums, load_float(weights, edge), values)
            negative_mean = multiply_add_lanes(make_zero_lanes(), scales[np.uintp(star)], sums)
            if laplacian_count == node_count:
                for edge in edges:
                    index = load_code(nodes, edge) * stride
                    deviation = multiply_add_lanes(negative_mean, 1.0, load_lanes(coefficients, index))
                    add_scaled_lanes(output, index, load_float(weights, edge), deviation)
                continue
            for edge in edges:
                index = load_code(nodes, edge) * stride
                is_group = index < laplacian_count * stride
                deviation = multiply_add_lanes(negative_mean, np.float64(is_group), load_lanes(coefficients, index))
                add_scaled_lanes(output, index, load_float(weights, edge), deviation)


@compile_compact_kernel
def _multiply_border(border: Floats, start: int, stop: int, table: Floats, product: Floats) -> None:
    """Add the products with the rows `start:stop` of `border`, and with the transposes of those in E, to `product`."""
    coefficients = table.ctypes.data
    output = product.ctypes.data
    stride = table.shape[1]
    border_size = border.shape[1]
    node_count = len(border) - border_size
    for column in range(0, stride if border_size else 0, LANES):
        for row in range(start, stop):
            values = load_lanes(coefficients, row * stride + column) if row < node_count else make_zero_lanes()
            sums = make_zero_lanes()
            for border_column in range(border_size):
                entry = load_float(border.ctypes.data, row * border_size + border_column)
                index = (node_count + border_column) * stride + column
                sums = multiply_add_lanes(sums, entry, load_lanes(coefficients, index))
                add_scaled_lanes(output, index, entry, values)
            add_scaled_lanes(output, row * stride + column, 1.0, sums)
