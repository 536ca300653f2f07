"""B′A⁻B for a small Schur block, in one pass over the sorted rows and without storing B."""

from collections.abc import Sequence
from functools import reduce
from operator import iadd

import numpy as np

from betahat.fixed_effects.solver.sorted_rows import GROUPS_PER_PARTIAL_SUM, SortedRows
from betahat.kernels.arrays import Floats, Ints
from betahat.kernels.numba_backend.fixed_effects import allocate_padded_table
from betahat.kernels.numba_backend.jit import Addresses, compile_compact_kernel, get_addresses
from betahat.kernels.numba_backend.memory import add_scaled_lanes, load_code, load_factor
from betahat.kernels.numba_backend.simd import LANES, load_lanes
from betahat.kernels.numba_backend.tiles import flush_partial_sums
from betahat.kernels.parallel import map_in_parallel
from betahat.kernels.types import EffectTerm


def compute_explained_gram(
    rows: SortedRows,
    schur_terms: Sequence[EffectTerm],
    term_offsets: Ints,
    weighted_values: Sequence[Floats | None],
    inverse_diagonal: Floats,
) -> Floats:
    """Return B′A⁻B. Every vector over the rows is in the order of `rows`.

    Args:
        rows: The eliminated effect's groups.
        schur_terms: The terms of the Schur block, without weights.
        term_offsets: The first column of each of them in B, followed by the column count.
        weighted_values: For each eliminated term, weights × values. None stands for ones.
        inverse_diagonal: The diagonal of A⁻.
    """
    size = int(term_offsets[-1])
    value_addresses = get_addresses(weighted_values)
    term_addresses = np.array([get_addresses(term) for term in schur_terms])

    def sum_group_range(group_range: Sequence[int]) -> Floats:
        start_group, stop_group = group_range
        gram = np.zeros((size, size))
        _add_outer_products(
            rows.group_bounds,
            start_group,
            stop_group,
            inverse_diagonal,
            value_addresses,
            term_addresses,
            term_offsets,
            np.full((2, size + 1), -1),
            allocate_padded_table(size + 1, size),
            gram,
        )
        return gram

    return reduce(iadd, map_in_parallel(sum_group_range, rows.task_ranges))


@compile_compact_kernel
def _add_outer_products(
    group_bounds: Ints,
    start_group: int,
    stop_group: int,
    inverse_diagonal: Floats,
    value_addresses: Addresses,
    term_addresses: Addresses,
    term_offsets: Ints,
    indices: Ints,
    workspace: Floats,
    gram: Floats,
) -> None:
    """Add b b′ / a to `gram` for each row b of B, and its entry a of A, in the groups `start_group:stop_group`.

    Args:
        value_addresses: Locates the weighted values of each eliminated term.
        term_addresses: Each row locates the codes and the values of a Schur term.
        indices: Two rows of −1, for the nonzero columns of b, and for the last row of B that had each column.
        workspace: Zeros, for the partial sums of the upper triangle, and then a row for b.
    """
    columns, last_parameters = indices[0], indices[1]
    sums = workspace[len(gram)]
    stride = len(sums)
    for group in range(start_group, stop_group):
        rows = range(group_bounds[np.uintp(group)], group_bounds[np.uintp(group + 1)])
        for eliminated_term in range(len(value_addresses)):
            weights = value_addresses[eliminated_term]
            parameter = eliminated_term * (len(group_bounds) - 1) + group
            column_count = 0
            last_column = 0
            for term in range(len(term_addresses)):
                codes, values, offset = term_addresses[term, 0], term_addresses[term, 1], term_offsets[term]
                for row in rows:
                    column = offset + load_code(codes, row)
                    sums[np.uintp(column)] += load_factor(weights, row) * load_factor(values, row)
                    columns[np.uintp(column_count)] = column
                    column_count += last_parameters[np.uintp(column)] != parameter
                    last_parameters[np.uintp(column)] = parameter
                    last_column = max(last_column, column)
            scale = inverse_diagonal[np.uintp(parameter)]
            for index in range(column_count):
                column = columns[np.uintp(index)]
                factor = scale * sums[np.uintp(column)]
                for start in range(column & -LANES, last_column + 1, LANES):
                    lanes = load_lanes(sums.ctypes.data, start)
                    add_scaled_lanes(workspace.ctypes.data, column * stride + start, factor, lanes)
            for index in range(column_count):
                sums[np.uintp(columns[np.uintp(index)])] = 0.0
        if (stop_group - 1 - group) % GROUPS_PER_PARTIAL_SUM == 0:
            flush_partial_sums(workspace, gram)
