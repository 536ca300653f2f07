"""The exact Cholesky factorization of a graph Laplacian that has a narrow band in breadth-first order.

Paths and cycles have one, and they are the graphs on which iterations converge most slowly. The bandwidth bounds the
fill-in, so the cost is known in advance: n·b entries and about n·b² operations, for n nodes and bandwidth b.

Reference: Cuthill and McKee (1969), "Reducing the bandwidth of sparse symmetric matrices".
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from betahat.fixed_effects.solver.cells import invert_positive, take_optional
from betahat.fixed_effects.solver.laplacian_factor import LaplacianFactor
from betahat.fixed_effects.solver.star_graphs import MAX_PAIRS_PER_EDGE, StarGraph
from betahat.kernels.arrays import Bools, Floats, Ints
from betahat.kernels.numba_backend.fixed_effects import sort_by_group
from betahat.kernels.numba_backend.jit import compile_kernel

# Limits on the cost of the factorization, per edge of the star graph.
MAX_ENTRIES_PER_EDGE = 16
MAX_FLOPS_PER_EDGE = 1_000


def factor_banded_laplacian(stars: StarGraph) -> LaplacianFactor | None:
    """Factorize the Laplacian that eliminating the centers of `stars` leaves, or return None if that is too costly."""
    node_count = stars.node_count
    degrees = np.diff(stars.bounds)
    edge_count = len(stars.nodes)
    if degrees @ degrees > MAX_PAIRS_PER_EDGE * edge_count:
        return None
    max_bandwidth = min(
        MAX_ENTRIES_PER_EDGE * edge_count / node_count, (MAX_FLOPS_PER_EDGE * edge_count / node_count) ** 0.5
    )
    node_bounds, edge_order = sort_by_group(stars.nodes, node_count)
    stars_by_node = take_optional(np.arange(len(degrees), dtype=np.uint32).repeat(degrees), edge_order)
    order = np.empty(node_count, np.int32)
    positions = np.full(node_count, -1, np.int32)
    is_visited = np.zeros(len(degrees), np.bool_)
    bandwidth = _search_breadth_first(
        stars.bounds, stars.nodes, node_bounds, stars_by_node, max_bandwidth, is_visited, order, positions
    )
    if bandwidth > max(max_bandwidth, 1):
        return None

    band = np.zeros((node_count, bandwidth))
    _assemble_band(stars.bounds, positions.take(stars.nodes), stars.weights, band)
    pivots = np.zeros(node_count)
    _eliminate_band(band, pivots)
    is_entry = band != 0
    entry_counts = np.count_nonzero(is_entry, 1)
    neighbors = sliding_window_view(np.pad(order, (0, bandwidth - 1)), bandwidth)[is_entry]
    multipliers = band[is_entry] / pivots.repeat(entry_counts)
    return LaplacianFactor(order, invert_positive(pivots), np.append(0, entry_counts.cumsum()), neighbors, multipliers)


@compile_kernel
def _search_breadth_first(
    star_bounds: Ints,
    nodes: Ints,
    node_bounds: Ints,
    stars_by_node: Ints,
    max_bandwidth: float,
    is_visited: Bools,
    order: Ints,
    positions: Ints,
) -> int:
    """Fill in `order` and its inverse `positions`, which start at −1. Stop early beyond `max_bandwidth`.

    Returns:
        The bandwidth, counting the diagonal.
    """
    bandwidth = 1
    queued_count = 0
    root = 0
    for position in range(len(order)):
        if position == queued_count:  # Start the next connected component.
            while positions[root] >= 0:
                root += 1
            order[position] = root
            positions[root] = position
            queued_count += 1
        for star in stars_by_node[node_bounds[order[position]] : node_bounds[order[position] + 1]]:
            if not is_visited[star]:
                is_visited[star] = True
                for edge in range(star_bounds[star], star_bounds[star + 1]):
                    node = nodes[np.uintp(edge)]
                    if positions[node] < 0:
                        order[queued_count] = node
                        positions[node] = queued_count
                        queued_count += 1
        bandwidth = max(bandwidth, queued_count - position)
        if bandwidth > max(max_bandwidth, 1):
            break
    return bandwidth


@compile_kernel
def _assemble_band(bounds: Ints, positions: Ints, weights: Floats, band: Floats) -> None:
    """Add each star's clique: leaves i < j with weights wᵢ and wⱼ add wᵢwⱼ / Σw to `band[i, j − i]`."""
    for star in range(len(bounds) - 1):
        total_weight = 0.0
        for edge in range(bounds[star], bounds[star + 1]):
            total_weight += weights[edge]
        for edge in range(bounds[star] + 1, bounds[star + 1]):
            share = weights[edge] / total_weight
            position = positions[edge]
            for earlier_edge in range(np.uintp(bounds[star]), np.uintp(edge)):
                other = positions[earlier_edge]
                band[np.uintp(min(position, other)), np.uintp(abs(position - other))] += share * weights[earlier_edge]


@compile_kernel
def _eliminate_band(band: Floats, pivots: Floats) -> None:
    """Eliminate the nodes in order. Each pivot is a sum of edge weights, so nothing cancels, whatever their range."""
    bandwidth = band.shape[1]
    for node in range(len(band)):
        for distance in range(1, bandwidth):
            pivots[node] += band[node, distance]
        for distance in range(1, bandwidth):
            if band[node, distance]:
                share = band[node, distance] / pivots[node]
                for offset in range(1, bandwidth - distance):
                    band[node + distance, np.uintp(offset)] += share * band[node, np.uintp(distance + offset)]
