"""A graph Laplacian as a sum of stars, and the merging of its parallel edges."""

from typing import Any, NamedTuple

import numpy as np

from betahat.kernels.arrays import Floats, Ints
from betahat.kernels.numba_backend.jit import compile_kernel
from betahat.kernels.numba_backend.scan import HASH_MULTIPLIER

MAX_PAIRS_PER_EDGE = 100
"""Limits the work on the cliques that replace the stars."""
MIN_EDGES_PER_MERGED_PAIR = 8


class StarGraph(NamedTuple):
    """The edges `bounds[s]:bounds[s + 1]` join the center of star s to the distinct `nodes`, with `weights`."""

    bounds: Ints
    nodes: Ints
    weights: Floats
    scales: Floats
    """For each star, −1 divided by its entry of A."""
    node_count: int
    laplacian_count: int
    """For this many leading nodes, the edges also stand for the diagonal of C."""


def merge_parallel_edges(stars: StarGraph) -> StarGraph:
    """Return the same Laplacian as one star for each pair of adjacent nodes, or `stars` if that is not much smaller."""
    degrees = np.diff(stars.bounds)
    edge_count = len(stars.nodes)
    if degrees @ degrees > MAX_PAIRS_PER_EDGE * edge_count:
        return stars
    max_pair_count = edge_count // MIN_EDGES_PER_MERGED_PAIR
    pairs = np.zeros(2 << max_pair_count.bit_length(), np.int64)
    weights = np.zeros(len(pairs))
    if not _sum_pair_weights(stars.bounds, stars.nodes, stars.weights, stars.scales, max_pair_count, pairs, weights):
        return stars
    slots = np.flatnonzero(pairs != 0)
    nodes: Any = pairs[slots].view(np.uint32)
    # Eliminating the center of a star with two edges of weight 2w leaves an edge of weight w.
    weights = 2 * weights[slots]
    bounds = np.arange(0, len(nodes) + 1, 2)
    return stars._replace(bounds=bounds, nodes=nodes, weights=weights.repeat(2), scales=-0.5 / weights)


@compile_kernel
def _sum_pair_weights(
    bounds: Ints, nodes: Ints, weights: Floats, scales: Floats, max_pair_count: int, pairs: Ints, sums: Floats
) -> bool:
    """Add wᵢwⱼ / Σw for each two leaves of each star to a hash table. Return False if it exceeds `max_pair_count`."""
    slot_mask = len(pairs) - 1
    pair_count = 0
    for star in range(len(bounds) - 1):
        for edge in range(bounds[star] + 1, bounds[star + 1]):
            share = -scales[star] * weights[edge]
            node = np.int64(nodes[edge])
            for earlier_edge in range(bounds[star], edge):
                other = np.int64(nodes[np.uintp(earlier_edge)])
                pair = min(node, other) << 32 | max(node, other)
                slot = np.uintp((pair * HASH_MULTIPLIER >> 32) & slot_mask)
                while pairs[slot] != pair:
                    if pairs[slot]:
                        slot = np.uintp((np.intp(slot) + 1) & slot_mask)
                    elif pair_count == max_pair_count:
                        return False
                    else:
                        pairs[slot] = pair
                        pair_count += 1
                sums[slot] += share * weights[np.uintp(earlier_edge)]
    return True
