"""The rank of D, which is the number of degrees of freedom that the fixed effects absorb.

Two effects without slopes have one redundant parameter for each connected component of their bipartite graph (Abowd,
Creecy and Kramarz, 2002). With more effects or with slopes, components give only an upper bound on the rank. A probe,
which is a random vector in the null space of D, then tests the bound: if the components explain all of it, the bound is
exact with probability 1. Otherwise a pivoted Cholesky factorization finds the rank, if the system is small enough.
In a larger one, the bound also counts the slope variables that several effects span, as in `firm[year] + year`.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import combinations
from typing import NamedTuple

import numpy as np

from betahat.fixed_effects.solver.cells import (
    EffectCells,
    EffectCodes,
    has_extreme_weights,
    invert_positive,
    multiply_vectors,
)
from betahat.fixed_effects.solver.normal_equations import EffectSolver
from betahat.kernels.arrays import Floats, Ints
from betahat.kernels.backend import NUMPY_BACKEND, map_vectors
from betahat.kernels.parallel import use_single_blas_thread

EXACT_RANK_GROUPS = 2_000
"""The largest Schur complement that is factorized to find its rank."""
PREFIX_CELLS_PER_GROUP = 48
MIN_PREFIX_CELLS = 1 << 12
PROBE_TOLERANCE = 1e-5
"""The norm below which a probe counts as zero. Its scaled entries start with a standard deviation of 1."""
CONSTANT_PROBE_TOLERANCE = 1e-8
"""Stricter, since it is also about the probability of missing a component, and exceeding it costs only time."""
SPAN_TOLERANCE = 1e-10
"""A vector is in a span if its residual is below this fraction of its norm."""


class ComponentLink(NamedTuple):
    """The connected components of two effects. In each, only the sum of their two levels is identified."""

    first_effect: int
    second_effect: int
    labels: tuple[Ints, Ints]
    """For each of the two effects, the component of each group, or `component_count` for an empty group."""
    component_count: int


def needs_probe(cells: EffectCells, effect_indices: Sequence[int]) -> bool:
    """Whether these effects can be redundant in ways that connected components do not show."""
    if len(effect_indices) == 2:
        return any(cells.effects[index].slopes for index in effect_indices)
    return len(effect_indices) > 2


class EffectRank:
    """The rank of all effects and of their subsets, given a `probe` from the solver wherever `needs_probe` holds.

    Attributes:
        rank: The rank of D, or an upper bound on it.
        is_exact: False if `rank` may be too high.
        null_space_vector: A random vector in the null space of D, or None if the spanning tree accounts for that space.
    """

    def __init__(self, solver: EffectSolver, probe: Floats | None) -> None:
        self._solver = solver
        is_connected = probe is not None and not solver.system.has_slopes and self._is_constant_by_effect(probe)
        find_link = _build_connected_link if is_connected else _find_link
        pairs = list(combinations(range(len(solver.ranks)), 2))
        scanned_count = 0 if is_connected else solver.cells.cell_count
        links = map_vectors(solver.kernels, lambda pair: find_link(solver, *pair), pairs, scanned_count)
        self._links = {(link.first_effect, link.second_effect): link for link in [*links, *map(_reverse_link, links)]}
        self._needs_factorization = (
            probe is not None
            and not is_connected
            and (solver.system.needs_pivoting or self._has_other_redundancy(probe))
        )
        all_effects = range(len(solver.ranks))
        self.rank = self.compute_subset_rank(all_effects)
        self.is_exact = (
            probe is None
            or not self._needs_factorization
            or self._can_factorize(all_effects)
            or not self._has_probe_remainder(probe, self._find_slope_redundancy(all_effects))
        )
        tree_rank = sum(solver.ranks) - sum(link.component_count for link in self.build_spanning_tree())
        is_tree_incomplete = self.rank < tree_rank or not self.is_exact
        self.null_space_vector = probe.copy() if probe is not None and is_tree_incomplete else None

    def compute_subset_rank(self, effect_indices: Sequence[int]) -> int:
        """Return the rank of the given effects' columns, or an upper bound if they are too many to factorize."""
        solver = self._solver
        needs_factorization = self._needs_factorization and needs_probe(solver.cells, effect_indices)
        if not (needs_factorization and self._can_factorize(effect_indices)):
            redundant_count = sum(map(self._count_shared_dimensions, self._list_links_by_size(effect_indices)))
            if needs_factorization:
                redundant_count += len(self._find_slope_redundancy(effect_indices))
            return sum(solver.ranks[index] for index in effect_indices) - redundant_count
        effects = solver.cells.effects
        if len(effect_indices) < len(effects) or has_extreme_weights(solver.cells.weights):
            solver = EffectSolver(EffectCells([effects[index] for index in effect_indices], None), solver.kernels)
        with use_single_blas_thread():
            return max(solver.ranks) + len(solver.system.inverse.kept)

    def build_spanning_tree(self) -> list[ComponentLink]:
        """Return, for each effect after the first, its link to the earlier effect that gives the most components."""
        return [links[0] for links in self._iter_best_links(range(len(self._solver.ranks)))]

    def _can_factorize(self, effect_indices: Sequence[int]) -> bool:
        ranks = sorted(self._solver.ranks[index] for index in effect_indices)
        return sum(ranks[:-1]) <= EXACT_RANK_GROUPS

    def _list_links_by_size(self, effect_indices: Sequence[int]) -> list[list[ComponentLink]]:
        """The work on an effect's links grows with its groups, so the largest comes first, where it has none."""
        return list(self._iter_best_links([effect for effect in self._solver.order if effect in effect_indices]))

    def _iter_best_links(self, effect_indices: Sequence[int]) -> Iterator[list[ComponentLink]]:
        """For each effect after the first, yield its one or two links to earlier effects with the most components."""
        for position, effect in enumerate(effect_indices[1:], 1):
            links = [self._links[earlier_effect, effect] for earlier_effect in effect_indices[:position]]
            best_link, *other_links = sorted(links, key=lambda link: -link.component_count)
            if other_links and other_links[0].component_count > 1:
                yield [best_link, other_links[0]]
            else:
                yield [best_link]

    def _build_component_solver(self, links: Sequence[ComponentLink]) -> EffectSolver:
        """Return a solver whose effects are the links' components, and whose rows are their common effect's groups."""
        group_weights = self._solver.bases[links[0].second_effect].squared_norms[0]
        effects = []
        for link in links:
            _, second_labels = link.labels
            effects.append(EffectCodes(second_labels, link.component_count + 1))
        nonempty_groups = np.flatnonzero(group_weights)
        return EffectSolver(EffectCells(effects, group_weights).take_cells(nonempty_groups), NUMPY_BACKEND)

    def _count_shared_dimensions(self, links: Sequence[ComponentLink]) -> int:
        """Return the number of an effect's dimensions that its `links` show to be spanned by earlier effects."""
        if len(links) == 1:
            return links[0].component_count
        return EffectRank(self._build_component_solver(links), None).rank

    def _is_constant_by_effect(self, probe: Floats) -> bool:
        """Whether the only redundancy is the constant that all effects share, so that no components need a search."""
        parts = self._split_by_effect(probe)
        for effect in self._solver.order[1:]:  # These determine the eliminated effect's part.
            (group_weights,) = self._solver.bases[effect].squared_norms
            (values,) = parts[effect]
            deviations = values - group_weights.dot(values) / group_weights.sum()
            if not group_weights.dot(deviations * deviations) < CONSTANT_PROBE_TOLERANCE**2:
                return False
        return True

    def _has_other_redundancy(self, probe: Floats) -> bool:
        """Whether the null space of D exceeds what the links explain.

        Groups that only very low weights connect also leave a remainder, so extreme weights call for a second,
        unweighted probe.
        """
        if not self._has_probe_remainder(probe):
            return False
        if not has_extreme_weights(self._solver.cells.weights):
            return True
        solver = EffectSolver(EffectCells(self._solver.cells.effects, None), self._solver.kernels)
        zero_sums = solver.kernels.allocate_table(len(probe), 1)
        unweighted_probe = solver.solve_normal_equations(zero_sums, np.zeros(0), probe=True)[:, 0]
        return EffectRank(solver, unweighted_probe)._needs_factorization

    def _has_probe_remainder(self, probe: Floats, known_directions: Floats | None = None) -> bool:
        """Whether `probe` is nonzero apart from the links and the orthonormal rows of `known_directions`."""
        remainder = self._remove_links(probe, range(len(self._solver.order)))
        if known_directions is not None:
            remainder -= known_directions @ remainder @ known_directions
        return bool(remainder @ remainder > PROBE_TOLERANCE**2)

    def _remove_links(self, null_vector: Floats, effect_indices: Sequence[int]) -> Floats:
        """Move each component's constant to the earlier effect of its link, and scale the rest by the norms of D."""
        remainder = null_vector.copy()
        terms_by_effect = self._split_by_effect(remainder)
        for links in reversed(self._list_links_by_size(effect_indices)):
            constants = terms_by_effect[links[0].second_effect][0]
            for link, levels in zip(links, self._fit_component_levels(links, constants), strict=False):
                first_labels, second_labels = link.labels
                terms_by_effect[link.first_effect][0] += levels.take(first_labels)
                constants -= levels[second_labels]
        return remainder * self._column_norms

    def _split_by_effect(self, vector: Floats) -> dict[int, Floats]:
        """Return, for each effect, a view of `vector` with the shape (terms, groups)."""
        views = {}
        offset = 0
        for effect in self._solver.order:
            squared_norms = self._solver.bases[effect].squared_norms
            views[effect] = vector[offset : offset + sum(map(len, squared_norms))].reshape(len(squared_norms), -1)
            offset += views[effect].size
        return views

    @cached_property
    def _column_norms(self) -> Floats:
        return np.sqrt(np.concatenate([norms for block in self._solver.blocks for norms in block.squared_norms]))

    def _find_slope_redundancy(self, effect_indices: Sequence[int]) -> Floats:
        """Return orthonormal rows that span the results of `_remove_links` for the effects' `_slope_null_vectors`."""
        remainders = [
            self._remove_links(vector, effect_indices)
            for effects, vector in self._slope_null_vectors
            if effects.issubset(effect_indices)
        ]
        matrix = np.reshape(remainders, (len(remainders), len(self._column_norms)))
        with use_single_blas_thread():
            _, singular_values, directions = np.linalg.svd(matrix, full_matrices=False)
        return np.asarray(directions[singular_values > PROBE_TOLERANCE])

    @cached_property
    def _slope_null_vectors(self) -> list[tuple[set[int], Floats]]:
        """For each slope variable and each pair of effects that span it, the difference of its two representations."""
        solver = self._solver
        null_vectors = []
        distinct_slopes = {id(slope): slope for effect in solver.cells.effects for slope in effect.slopes}
        for slope in distinct_slopes.values():
            fit_slope = partial(_fit_exactly, solver, slope)
            fits = map_vectors(solver.kernels, fit_slope, solver.order, solver.cells.cell_count)
            spanning_fits = {effect: fit for effect, fit in zip(solver.order, fits, strict=True) if fit is not None}
            for first, second in combinations(spanning_fits, 2):
                vector = np.zeros(len(self._column_norms))
                terms_by_effect = self._split_by_effect(vector)
                terms_by_effect[first] += spanning_fits[first]
                terms_by_effect[second] -= spanning_fits[second]
                null_vectors.append(({first, second}, vector / (np.linalg.norm(vector * self._column_norms) or 1)))
        return null_vectors

    def _fit_component_levels(self, links: Sequence[ComponentLink], constants: Floats) -> list[Floats]:
        """Regress an effect's `constants` on the components of its `links`, and return each link's coefficients."""
        group_weights = self._solver.bases[links[0].second_effect].squared_norms[0]
        link_sums = []
        for link in links:
            _, second_labels = link.labels
            link_sums.append(
                NUMPY_BACKEND.sum_by_group(second_labels, group_weights * constants, link.component_count + 1)
            )
        if len(links) == 1:
            component_weights = NUMPY_BACKEND.sum_by_group(second_labels, group_weights, len(link_sums[0]))
            return [link_sums[0] * invert_positive(component_weights)]
        sums = np.concatenate(link_sums)[:, None]
        squared_norms = np.array([group_weights @ constants**2])
        levels = self._build_component_solver(links).solve_normal_equations(sums, squared_norms)[:, 0]
        return np.split(levels, [links[0].component_count + 1])


def _fit_exactly(solver: EffectSolver, slope: Floats, effect: int) -> Floats | None:
    """Regress `slope` − `slope[0]` on one effect. If the fit is perfect, return a (terms, groups) matrix."""
    effect_codes = solver.cells.effects[effect]
    if any(is_same_variable := [values is slope for values in effect_codes.slopes]):
        raw_coefficients = np.array([-slope[0], *is_same_variable])[:, None].repeat(effect_codes.group_count, 1)
        return np.array(solver.bases[effect].from_raw_coefficients(list(raw_coefficients)))
    block = solver.select_block([effect])
    residuals = values = slope - slope[0]
    coefficients = []
    for term, squared_norms in zip(block.terms, block.squared_norms, strict=True):
        factors = multiply_vectors(solver.cells.weights, term.values)
        sums = solver.kernels.sum_by_group(term.codes, residuals, len(squared_norms), factors)
        coefficients.append(sums * invert_positive(squared_norms))
        residuals = solver.kernels.subtract_term(residuals, term, coefficients[-1])
    is_perfect = np.einsum("i,i", residuals, residuals) <= SPAN_TOLERANCE**2 * np.einsum("i,i", values, values)
    return np.array(coefficients) if is_perfect else None


def _reverse_link(link: ComponentLink) -> ComponentLink:
    first_labels, second_labels = link.labels
    return ComponentLink(link.second_effect, link.first_effect, (second_labels, first_labels), link.component_count)


def _build_connected_link(solver: EffectSolver, first: int, second: int) -> ComponentLink:
    first_labels, second_labels = (
        (solver.bases[index].squared_norms[0] == 0).astype(np.int32) for index in (first, second)
    )
    return ComponentLink(first, second, (first_labels, second_labels), 1)


def _find_link(solver: EffectSolver, first: int, second: int) -> ComponentLink:
    """Find the connected components of the effects with the indices `first` and `second`."""
    first_effect = solver.cells.effects[first]
    second_effect = solver.cells.effects[second]
    first_size = first_effect.group_count
    node_count = first_size + second_effect.group_count
    is_first_nonempty, is_second_nonempty = (solver.bases[index].squared_norms[0] > 0 for index in (first, second))

    def find_roots(stop: int | None) -> Ints:
        return solver.kernels.find_components(
            first_effect.codes[:stop], second_effect.codes[:stop], first_size, node_count
        )

    # If the first cells connect all groups of the smaller effect, the other cells join that component too.
    prefix_size = PREFIX_CELLS_PER_GROUP * min(first_size, second_effect.group_count) + MIN_PREFIX_CELLS
    roots = find_roots(prefix_size)
    if prefix_size < solver.cells.cell_count:
        smaller_roots = (
            roots[:first_size][is_first_nonempty]
            if 2 * first_size < node_count
            else roots[first_size:][is_second_nonempty]
        )
        if (smaller_roots == smaller_roots[0]).all():
            return _build_connected_link(solver, first, second)
        roots = find_roots(None)

    # The lowest node of a component with any edge is a nonempty group of the first effect.
    component_roots = np.flatnonzero((roots[:first_size] == np.arange(first_size)) & is_first_nonempty)
    component_count = len(component_roots)
    label_by_root = np.full(node_count, component_count, np.int32)
    label_by_root[component_roots] = np.arange(component_count)
    node_labels = label_by_root.take(roots)
    return ComponentLink(first, second, (node_labels[:first_size], node_labels[first_size:]), component_count)
