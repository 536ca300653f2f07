"""Preconditioners for weakly connected effects, from the graphs that pairs of effects form.

For two effects without slopes, negating one effect's coefficients turns D′WD into the Laplacian of a bipartite graph,
with a node for each group and an edge for each cell. Its Schur complement is again a Laplacian. So each effect's
diagonal block of the full Schur complement is (or, if the eliminated effect has slopes, approximates) a Laplacian, and
solving these blocks separately is a block Jacobi preconditioner. The last stage adds subspace corrections P L⁻ P′, as
in additive Schwarz methods, for the directions that those blocks miss.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
lazy from scipy.sparse import diags_array, hstack

from betahat.fixed_effects.solver.approximate_cholesky import Graph, eliminate_centers, factor_approximately
from betahat.fixed_effects.solver.banded import factor_banded_laplacian
from betahat.fixed_effects.solver.conjugate_gradient import Operator, PreconditionerStage
from betahat.fixed_effects.solver.effect_block import EffectBlock
from betahat.fixed_effects.solver.schur_system import SchurSystem
from betahat.kernels.arrays import Floats

MAX_GROUPS_WITHOUT_GRAPH = 16
"""So few groups cost at most one iteration each, which is less than building their graph."""
MAX_PARTIAL_ELIMINATION_DEGREE = 40


class SubspaceCorrection(NamedTuple):
    prolongation: Any
    """The sparse matrix P, from a graph's nodes to the coefficients of the Schur block."""
    solve_laplacian: Operator


def iter_graph_preconditioners(system: SchurSystem) -> Iterator[PreconditionerStage]:
    """Yield up to three preconditioners.

    1. For each effect, the exact banded factor if it is cheap, or else approximate elimination of low-degree nodes.
    2. The same, with approximate elimination of all nodes.
    3. The second, plus corrections for slopes and for pairs of effects.
    """
    block = system.schur_block
    star_graphs = {
        index: system.build_star_graph(index)
        for index, (term, norms) in enumerate(zip(block.terms, block.squared_norms, strict=True))
        if term.values is None and len(norms) > MAX_GROUPS_WITHOUT_GRAPH
    }
    banded_solvers = {
        index: solver for index, stars in star_graphs.items() if (solver := factor_banded_laplacian(stars))
    }
    graphs = {index: eliminate_centers(stars) for index, stars in star_graphs.items() if index not in banded_solvers}

    def factor_graphs(max_degree: float) -> dict[int, Operator]:
        factors = banded_solvers | {index: factor_approximately(graph, max_degree) for index, graph in graphs.items()}
        return {index: factor.cut_negligible_links(block.squared_norms[index]) for index, factor in factors.items()}

    yield partial(_apply_preconditioner, system, factor_graphs(MAX_PARTIAL_ELIMINATION_DEGREE), ()), 100
    best_solvers = factor_graphs(np.inf)
    yield partial(_apply_preconditioner, system, best_solvers, ()), 200

    corrections = [*_iter_slope_corrections(block, best_solvers), *_iter_pair_corrections(system, list(star_graphs))]
    if corrections:
        yield partial(_apply_preconditioner, system, best_solvers, corrections), 400


def _iter_slope_corrections(block: EffectBlock, solvers: Mapping[int, Operator]) -> Iterator[SubspaceCorrection]:
    """Yield a correction for each slope of an effect whose constant term has a solver.

    If the eliminated effect has a slope on the same variable, slopes that vary smoothly over the graph are as weakly
    determined as constants are. P maps each group's slope on the standardized variable to the orthogonal terms.
    """
    constant_index = 0
    for basis in block.bases:
        if constant_index in solvers:
            group_weights = basis.squared_norms[0]
            for means, *projections in basis.sum_projection_steps():
                centered_means = means - np.average(means, weights=group_weights)
                loadings = [centered_means, *projections, np.ones(len(group_weights))]
                sum_of_squares = sum(
                    norms @ loading**2 for norms, loading in zip(basis.squared_norms, loadings, strict=False)
                )
                if variance := sum_of_squares / group_weights.sum():
                    prolongation = sum(
                        _build_prolongation(block, term_index, loading)
                        for term_index, loading in enumerate(loadings, constant_index)
                    )
                    yield SubspaceCorrection(prolongation / np.sqrt(variance), solvers[constant_index])
        constant_index += len(basis.squared_norms)


def _iter_pair_corrections(system: SchurSystem, term_indices: Sequence[int]) -> Iterator[SubspaceCorrection]:
    """Yield a correction for the bipartite graph of each pair of constant terms of the Schur block."""
    block = system.schur_block
    for first, second in combinations(term_indices, 2):
        first_size = len(block.squared_norms[first])
        second_size = len(block.squared_norms[second])
        second_nodes = block.terms[second].codes + first_size
        weights = np.ones(block.row_count) if system.weights is None else system.weights
        graph = Graph(block.terms[first].codes, second_nodes, weights, first_size + second_size)
        positive_columns = _build_prolongation(block, first, np.ones(first_size))
        negative_columns = _build_prolongation(block, second, -np.ones(second_size))
        prolongation = hstack([positive_columns, negative_columns], "csr")
        node_weights = np.append(block.squared_norms[first], block.squared_norms[second])
        yield SubspaceCorrection(prolongation, factor_approximately(graph, np.inf).cut_negligible_links(node_weights))


def _build_prolongation(block: EffectBlock, term_index: int, scale: Floats) -> Any:
    """Return the sparse matrix that maps a term's groups to its coefficients in `block`, multiplied by `scale`."""
    return diags_array(scale, offsets=-block.term_offsets[term_index], shape=(block.size, len(scale)), format="csr")


def _apply_preconditioner(
    system: SchurSystem, solvers: Mapping[int, Operator], corrections: Sequence[SubspaceCorrection], residual: Floats
) -> Floats:
    """Apply each term's solver, or diagonal scaling where it has none, and add the corrections."""
    result = residual * system.jacobi_scale[:, None]
    result_by_term = system.schur_block.split_by_term(result)
    residual_by_term = system.schur_block.split_by_term(residual)
    for term_index, solve_laplacian in solvers.items():
        result_by_term[term_index][:] = solve_laplacian(residual_by_term[term_index])
    for prolongation, solve_laplacian in corrections:
        result += prolongation @ solve_laplacian(prolongation.T @ residual)
    return result
