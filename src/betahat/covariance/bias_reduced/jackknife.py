"""CR3 as the cluster jackknife, Σ (θ₍g₎ − θ)(θ₍g₎ − θ)′, where θ₍g₎ is the estimate without cluster g.

The effects are absorbed again for each cluster, which for large crossed effects is cheaper than their basis.

Reference: MacKinnon, Nielsen and Webb (2023), Journal of Applied Econometrics 38, 671-694.
"""

import numpy as np

from betahat import limits
from betahat.covariance.base import check_table_size
from betahat.covariance.bias_reduced.cluster_rows import ClusterRows
from betahat.covariance.crossed_effects import RANK_TOLERANCE, EffectSplit, build_dummy_matrix, solve_effect_equations
from betahat.errors import BetahatError
from betahat.fixed_effects.solver.normal_equations import EffectSolver
from betahat.kernels.arrays import Floats
from betahat.kernels.parallel import map_in_parallel, raise_if_cancelled

REFIT_COST = 1000
"""The cost per row of one absorption, in units in which a basis of p crossed effects costs p²."""


def should_refit_jackknife(rows: ClusterRows, split: EffectSplit) -> bool:
    """Return whether refitting is cheaper than a basis of the crossed effects, or that basis would be too large."""
    is_cheaper = REFIT_COST * rows.cluster_count < split.crossed_rank**2
    is_within_limit = rows.cluster_count * len(rows.used_indices) <= limits.REFITTED_ROWS
    return (is_cheaper and is_within_limit) or split.crossed_rank > limits.DUMMY_EFFECTS


def compute_jackknife_meat(rows: ClusterRows, split: EffectSplit) -> tuple[Floats, Floats]:
    """Return the meat, and a matrix whose columns span the directions of θ not identified without one cluster."""
    row_count = len(rows.used_indices)
    if row_count * rows.cluster_count > limits.REFITTED_ROWS:
        raise BetahatError(
            f"With {split.crossed_rank:,} groups of fixed effects that are not nested in the clusters, CR3 refits the "
            f"model without each cluster. Here that is {rows.cluster_count:,} times {row_count:,} rows, and the limit "
            f"is {limits.REFITTED_ROWS:,} in all. With this many clusters, use CR1."
        )
    check_table_size(row_count * rows.column_count, "CR3", "rows × columns")
    values, weights = rows._replace(is_root_weighted=False).gather_columns(np.arange(row_count))
    values = np.ascontiguousarray(values.T)

    def refit_without_cluster(cluster: int) -> Floats:
        raise_if_cancelled()
        start = rows.starts[cluster]
        kept_indices = np.delete(np.arange(row_count), rows.order[start : start + rows.sizes[cluster]])
        solver = EffectSolver(split.solver.cells.take_cells(kept_indices), split.solver.kernels)
        kept_values = values.take(kept_indices, 0)
        weighted_values = kept_values if weights is None else kept_values * weights[kept_indices, None]
        cross_products = build_dummy_matrix(solver).T @ weighted_values
        gram = kept_values.T @ weighted_values  # of the residuals (index 0) and the regressors
        gram -= cross_products.T @ solve_effect_equations(solver, cross_products, gram.diagonal())
        eigenvalues, eigenvectors = np.linalg.eigh(gram[1:, 1:])
        is_null = eigenvalues < RANK_TOLERANCE
        theta_change = eigenvectors @ (gram[0, 1:] @ eigenvectors / np.where(is_null, np.inf, eigenvalues))
        return np.array([np.outer(theta_change, theta_change), eigenvectors[:, is_null] @ eigenvectors[:, is_null].T])

    meat, degenerate_gram = np.sum(map_in_parallel(refit_without_cluster, range(rows.cluster_count)), axis=0)
    return meat, degenerate_gram
