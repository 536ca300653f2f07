"""The approximate Cholesky factorization of a graph Laplacian, as a preconditioner.

Eliminating a node whose edges have weights w joins each pair of its neighbors with weight wᵢwⱼ / Σw. Here a random
spanning tree with the same expected weights replaces that clique, so the number of edges never grows and the graph
stays connected.

References:
    Kyng and Sachdeva (2016), "Approximate Gaussian elimination for Laplacians: fast, sparse, and simple".
    Gao, Kyng and Spielman (2023), "Robust and practical solution of Laplacian equations by approximate elimination".
"""

from typing import NamedTuple

import numpy as np

from betahat.fixed_effects.solver.cells import invert_positive
from betahat.fixed_effects.solver.laplacian_factor import LaplacianFactor
from betahat.fixed_effects.solver.star_graphs import StarGraph
from betahat.kernels.arrays import Floats, Ints
from betahat.kernels.numba_backend.fixed_effects import NumbaEffectKernels
from betahat.kernels.numba_backend.jit import compile_kernel

MAX_INSERTION_SORT_LENGTH = 12
INITIAL_FILL_RATIO = 4
"""The factor's initial capacity, in entries per edge."""
# The random stream: a golden-ratio hash of the seed, then an xorshift and a step of Knuth's MMIX generator per draw.
SEED_MULTIPLIER = 0x9E3779B97F4A7C15
LCG_MULTIPLIER = 6364136223846793005
LCG_INCREMENT = 1442695040888963407


class Graph(NamedTuple):
    """An undirected graph, whose edge i joins `sources[i]` and `targets[i]`. Parallel edges are allowed."""

    sources: Ints
    targets: Ints
    weights: Floats
    node_count: int


def eliminate_centers(stars: StarGraph) -> Graph:
    """Replace each star by a random tree on its leaves."""
    sources = stars.nodes.astype(np.int32)
    targets = np.full(len(sources), -1, np.int32)
    weights = stars.weights.copy()
    _sample_star_trees(stars.bounds, sources, targets, weights, np.empty(stars.node_count + 1))
    is_edge = targets >= 0
    return Graph(sources[is_edge], targets[is_edge], weights[is_edge], stars.node_count)


def factor_approximately(graph: Graph, max_degree: float) -> LaplacianFactor:
    """Eliminate the nodes of `graph` with at most `max_degree` neighbors, in order of their initial number.

    The other nodes are well connected, so diagonal scaling suffices for them.
    """
    sources, targets, weights, node_count = _merge_parallel_edges(graph)
    degrees = np.bincount(sources, minlength=node_count) + np.bincount(targets, minlength=node_count)
    # Ties are broken at random, which keeps the chains of sampled edges short. NumPy radix-sorts 16-bit keys.
    shuffled = np.random.default_rng(0).permutation(node_count).astype(np.int32)
    sort_keys = degrees[shuffled].clip(max=2**16 - 1).astype(np.uint16)
    order = shuffled[np.argsort(sort_keys, kind="stable")]
    positions = np.empty(node_count, np.int32)
    positions[order] = np.arange(node_count)

    eliminated_count = int(np.count_nonzero(degrees <= max_degree))
    bounds = np.zeros(node_count + 1, np.int64)
    capacity = INITIAL_FILL_RATIO * len(sources)
    while True:
        pivots = np.zeros(node_count)
        neighbors = np.empty(capacity, np.int32)
        multipliers = np.empty(capacity)
        edges = positions[sources], positions[targets], weights.copy()
        workspace = np.zeros((4, node_count), np.int32), np.zeros((2, node_count + 1))
        if _eliminate_nodes(*edges, eliminated_count, *workspace, pivots, bounds, neighbors, multipliers):
            entries = slice(bounds[-1])
            return LaplacianFactor(
                order, invert_positive(pivots), bounds, order[neighbors[entries]], multipliers[entries]
            )
        capacity *= 2


def _merge_parallel_edges(graph: Graph) -> Graph:
    sources, targets, weights, node_count = graph
    kernels = NumbaEffectKernels()
    lower_nodes = np.minimum(sources, targets)
    upper_nodes = np.maximum(sources, targets)
    codes, pair_count = kernels.factorize_pairs(lower_nodes, node_count, upper_nodes, node_count)
    edges = np.empty(pair_count, np.intp)
    edges[codes] = np.arange(len(codes))
    return Graph(lower_nodes[edges], upper_nodes[edges], kernels.sum_by_group(codes, weights, pair_count), node_count)


@compile_kernel
def _sample_tree(neighbors: Ints, weights: Floats, degree: int, seed: int, partners: Ints, suffix_sums: Floats) -> None:
    """Sample the tree that replaces an eliminated node's clique.

    The neighbors are sorted by weight. Neighbor i is joined to one j > i, drawn with probability wⱼ / sᵢ₊₁, where s
    holds the suffix sums of w. The edge has weight wᵢ sᵢ₊₁ / s₀, so its expected weight is wᵢwⱼ / Σw.

    On return, edge i < degree − 1 joins `neighbors[i]` to `partners[i]` with `weights[i]`.
    """
    gap = degree
    while gap > 1:  # Shellsort, which needs no workspace.
        gap = (gap + 1) // 3 if gap > MAX_INSERTION_SORT_LENGTH else 1
        for i in range(gap, degree):
            node = neighbors[i]
            weight = weights[i]
            position = i
            while position >= gap and weights[position - gap] > weight:
                neighbors[position] = neighbors[position - gap]
                weights[position] = weights[position - gap]
                position -= gap
            neighbors[position] = node
            weights[position] = weight

    suffix_sums[degree] = 0.0
    for i in range(degree - 1, -1, -1):
        suffix_sums[i] = suffix_sums[i + 1] + weights[i]
    state = np.uint64(seed) * np.uint64(SEED_MULTIPLIER)
    for i in range(degree - 1):
        state = (state ^ (state >> np.uint64(29))) * np.uint64(LCG_MULTIPLIER) + np.uint64(LCG_INCREMENT)
        uniform = np.int64(state >> np.uint64(11)) * 2.0**-53
        threshold = uniform * suffix_sums[i + 1]
        # Branch-free binary search for the last suffix sum above the threshold.
        partner = i + 1
        candidate_count = degree - i - 1
        while candidate_count > 1:
            half = candidate_count // 2
            partner += half * (suffix_sums[partner + half] > threshold)
            candidate_count -= half
        partners[i] = neighbors[partner]
        weights[i] *= suffix_sums[i + 1] / suffix_sums[0]


@compile_kernel
def _sample_star_trees(bounds: Ints, sources: Ints, targets: Ints, weights: Floats, suffix_sums: Floats) -> None:
    """Replace each star's edges by those of a random tree, which has one less. The last target is not written."""
    for star in range(len(bounds) - 1):
        start = bounds[star]
        _sample_tree(sources[start:], weights[start:], bounds[star + 1] - start, star, targets[start:], suffix_sums)


@compile_kernel
def _eliminate_nodes(
    sources: Ints,
    targets: Ints,
    edge_weights: Floats,
    eliminated_count: int,
    index_workspace: Ints,
    weight_workspace: Floats,
    pivots: Floats,
    bounds: Ints,
    factor_rows: Ints,
    multipliers: Floats,
) -> bool:
    """Eliminate the first `eliminated_count` nodes, overwriting the edges. The last four arrays receive the factor.

    Each edge is in the linked list of its lower node. A tree's edges reuse the storage of the edges that they replace.

    Returns:
        False if the factor has more entries than `multipliers`.
    """
    list_heads = index_workspace[0]
    slots = index_workspace[1]
    neighbors = index_workspace[2]
    partners = index_workspace[3]
    weights = weight_workspace[0]
    suffix_sums = weight_workspace[1]
    next_edges = sources
    list_heads[:] = -1
    for edge in range(len(sources)):
        lower_node = min(sources[edge], targets[edge])
        targets[edge] = max(sources[edge], targets[edge])
        next_edges[edge] = list_heads[lower_node]
        list_heads[lower_node] = edge

    for node in range(len(pivots)):
        degree = 0
        edge = list_heads[node]
        while edge >= 0:
            target = targets[edge]
            pivots[node] += edge_weights[edge]
            if node >= eliminated_count:
                pivots[target] += edge_weights[edge]
            elif slots[target] < degree and neighbors[slots[target]] == target:  # `slots` is a sparse set.
                weights[slots[target]] += edge_weights[edge]
            else:
                slots[target] = degree
                neighbors[degree] = target
                weights[degree] = edge_weights[edge]
                degree += 1
            edge = next_edges[edge]

        bounds[node + 1] = bounds[node] + degree
        if bounds[node + 1] > len(multipliers):
            return False
        for i in range(degree):
            factor_rows[bounds[node] + i] = neighbors[i]
            multipliers[bounds[node] + i] = weights[i] / pivots[node]

        _sample_tree(neighbors, weights, degree, node, partners, suffix_sums)
        for i in range(degree - 1):
            edge = list_heads[node]
            list_heads[node] = next_edges[edge]
            lower_node = min(neighbors[i], partners[i])
            targets[edge] = max(neighbors[i], partners[i])
            edge_weights[edge] = weights[i]
            next_edges[edge] = list_heads[lower_node]
            list_heads[lower_node] = edge
    return True
