"""A sparse LDL′ factorization of a graph Laplacian, exact or approximate, as a preconditioner."""

from dataclasses import dataclass, replace

from betahat.kernels.arrays import Floats, Ints
from betahat.kernels.numba_backend.fixed_effects import allocate_padded_table
from betahat.kernels.numba_backend.jit import Addresses, compile_kernel, get_addresses
from betahat.kernels.numba_backend.memory import add_scaled_lanes, load_code, load_float
from betahat.kernels.numba_backend.simd import LANES, load_lanes, make_zero_lanes, multiply_add_lanes, store_lanes

NEGLIGIBLE_PIVOT = 1e-13
"""Relative to the weight of the rows that a pivot links to the remaining graph."""


@dataclass(frozen=True, eq=False)
class LaplacianFactor:
    """Solves a Laplacian system for each column of a table.

    Step k eliminates node `order[k]`. Its column of L is −`multipliers[i]` in row `neighbors[i]`, for i in
    `bounds[k]:bounds[k + 1]`. A pivot of 0 ends a connected component, and has the inverse 0.
    """

    order: Ints
    inverse_pivots: Floats
    bounds: Ints
    neighbors: Ints
    multipliers: Floats

    def __call__(self, right_hand_side: Floats) -> Floats:
        node_count, column_count = right_hand_side.shape
        table = allocate_padded_table(node_count, column_count)
        table[:, :column_count] = right_hand_side
        addresses = get_addresses([self.order, self.neighbors, self.multipliers, table])
        _substitute(self.bounds, self.inverse_pivots, addresses, table.shape[1])
        return table[:, :column_count]

    def cut_negligible_links(self, node_weights: Floats) -> LaplacianFactor:
        """End a component at each negligible pivot, whose inverse would amplify the rounding errors of its residuals.

        `node_weights` is the total weight of each node's rows.
        """
        if self.inverse_pivots.max() * node_weights.sum() * NEGLIGIBLE_PIVOT < 1:
            return self
        factor = replace(self, inverse_pivots=self.inverse_pivots.copy(), multipliers=self.multipliers.copy())
        _cut_links(
            self.order, self.bounds, self.neighbors, node_weights.copy(), factor.inverse_pivots, factor.multipliers
        )
        return factor


@compile_kernel
def _cut_links(
    order: Ints, bounds: Ints, neighbors: Ints, weights: Floats, inverse_pivots: Floats, multipliers: Floats
) -> None:
    """Pass each node's weight on to its neighbors, as forward substitution passes on its residual."""
    for step in range(len(inverse_pivots)):
        weight = weights[order[step]]
        if weight and (not inverse_pivots[step] or inverse_pivots[step] * weight * NEGLIGIBLE_PIVOT > 1):
            inverse_pivots[step] = 1 / weight
            multipliers[bounds[step] : bounds[step + 1]] = 0.0
        for entry in range(bounds[step], bounds[step + 1]):
            weights[neighbors[entry]] += multipliers[entry] * weight


@compile_kernel
def _substitute(bounds: Ints, inverse_pivots: Floats, addresses: Addresses, stride: int) -> None:
    """Solve in place, by forward and back substitution. `addresses` locates the factor's arrays and the table."""
    order = addresses[0]
    neighbors = addresses[1]
    multipliers = addresses[2]
    table = addresses[3]
    for column in range(0, stride, LANES):
        for step in range(len(inverse_pivots)):
            values = load_lanes(table, load_code(order, step) * stride + column)
            for entry in range(bounds[step], bounds[step + 1]):
                add_scaled_lanes(
                    table, load_code(neighbors, entry) * stride + column, load_float(multipliers, entry), values
                )
        for step in range(len(inverse_pivots) - 1, -1, -1):
            index = load_code(order, step) * stride + column
            values = multiply_add_lanes(make_zero_lanes(), inverse_pivots[step], load_lanes(table, index))
            for entry in range(bounds[step], bounds[step + 1]):
                neighbor_values = load_lanes(table, load_code(neighbors, entry) * stride + column)
                values = multiply_add_lanes(values, load_float(multipliers, entry), neighbor_values)
            store_lanes(table, index, values)
