"""The wild cluster bootstrap, for p-values and confidence intervals with few clusters.

A draw is y* = Xβ̃ + v_g ũ_g, where β̃ and ũ come from the fit under the null and v_g is one random weight for each
cluster. The standard errors are those of CR1. This module reduces the rows to sums by cluster, from which
`distribution` computes every draw.

References:
    Cameron, Gelbach and Miller (2008), Review of Economics and Statistics 90, 414-427.
    Roodman, MacKinnon, Nielsen and Webb (2019), Stata Journal 19, 4-60.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import polars as pl
lazy from scipy.sparse import csr_array

from betahat import limits
from betahat.covariance.base import CovarianceEstimate, CovarianceEstimator, check_table_size
from betahat.covariance.bootstrap.distribution import WEIGHT_SUPPORTS, BootstrapDraws, WildBootstrapDistribution
from betahat.covariance.clustered import compute_cluster_correction, describe_clusters, label_cluster_counts
from betahat.covariance.degenerate.masking import mask_degenerate
from betahat.covariance.row_access import load_random_access_rows
from betahat.covariance.score_sums import extract_observed_groups, sum_rows_by_group
from betahat.design.blocks import to_dense_block
from betahat.design.evaluate import get_group_codes
from betahat.design.row_order import compact_codes
from betahat.design.spec import ModelSpec
from betahat.errors import validate_choice, validate_integer
from betahat.estimate import EstimatedEffects, ScoreModel
from betahat.formula.model import GroupKey
from betahat.io.columns import Column
from betahat.kernels.arrays import Floats, Ints
from betahat.kernels.double_double import Matrix, round_to_float64, stack_columns
from betahat.linalg.block import Block
from betahat.linalg.group_grams import add_group_grams
lazy from betahat.covariance.crossed_effects import (
    EffectSplit,
    build_crossed_basis,
    build_dummy_matrix,
    solve_effect_equations,
    split_effects,
)
lazy from betahat.fixed_effects.solver.cells import multiply_optional
lazy from betahat.fixed_effects.solver.normal_equations import EffectSolver

DISPLAY_NAME = "The wild bootstrap"
MIN_RADEMACHER_CLUSTERS = 12
"""With fewer clusters, Rademacher weights have too few distinct draws."""
MAX_BASIS_RANK = 500
"""Crossed effects of higher rank get no explicit basis, unless clusters × columns is higher still."""
SIZE_REMEDY = "Use CR1, or cluster by a variable in which the largest fixed effect is nested."


@dataclass(frozen=True)
class WildBootstrap:
    """p-values and intervals by the wild cluster bootstrap, with the null imposed. Pass it as `vcov=`, with `cluster=`.

    The standard errors are the usual clustered ones. The same data and `seed=` always give the same result.

    Args:
        draws: How many samples to draw. If no more are possible, each is taken once.
        weights: "rademacher" flips each cluster's sign; "webb" has six values, which suits fewer than 12 clusters.
    """

    draws: int = 9999
    weights: str = "rademacher"

    def __post_init__(self) -> None:
        validate_integer("draws", self.draws, 2, limits.DRAWS)
        validate_choice("weights", self.weights, WEIGHT_SUPPORTS)


@dataclass(frozen=True)
class BootstrapCovariance(CovarianceEstimator):
    options: WildBootstrap
    key: GroupKey
    seed: int

    def get_in_memory_reason(self, spec: ModelSpec) -> str | None:
        return f"{DISPLAY_NAME} with fixed effects" if spec.formula.absorbed else None

    def get_least_squares_reason(self) -> str:
        return DISPLAY_NAME

    def add_required_columns(self, spec: ModelSpec) -> ModelSpec:
        return spec._replace(keys=(*spec.keys, *self.key))

    def compute_covariance(self, model: ScoreModel) -> CovarianceEstimate:
        term_count = len(model.solution.theta)
        columns = _stack_bootstrap_columns(model)
        keys, products = _compute_cluster_products(model, self.key, columns)
        cluster_count = len(products)
        cluster_counts = label_cluster_counts([self.key], [cluster_count])
        if model.effects:
            products = np.concatenate([products, _project_on_effects(model, model.effects, self.key, columns)], 1)
        products = products[_argsort_keys(keys)]

        cross_products = products[:, :, : 1 + term_count]
        if not model.solution.ss_residual:
            cross_products[:, :, 0] = 0
        score_jacobians = np.empty((cluster_count, products.shape[1], term_count))
        score_jacobians[:, :term_count] = cross_products[:, :term_count, 1:].mT
        score_jacobians[:, term_count:] = products[:, term_count:, products.shape[2] - term_count :]
        scores = cross_products[:, :term_count, 0]
        meat = scores.T @ scores

        correction = compute_cluster_correction(model, cluster_count, [self.key])
        draws = self._plan_draws(cluster_count)
        covariance = CovarianceEstimate(
            meat * correction,
            cluster_count - 1,
            "wild bootstrap, " + describe_clusters(cluster_counts, f", {draws.count:,} draws"),
            _collect_notes(model, draws, cluster_count),
            clusters=cluster_counts,
            reference=WildBootstrapDistribution(cross_products, score_jacobians, correction, draws),
            correction=correction,
        )
        return mask_degenerate(covariance, model, self.key, meat)

    def _plan_draws(self, cluster_count: int) -> BootstrapDraws:
        """Enumerate all draws if there are no more than requested, and otherwise sample them."""
        weights = self.options.weights
        requested_count = int(self.options.draws)
        possible_count = len(WEIGHT_SUPPORTS[weights]) ** min(cluster_count, 64)
        if possible_count <= requested_count:
            return BootstrapDraws(possible_count, weights, None)
        return BootstrapDraws(requested_count, weights, self.seed)


def _collect_notes(model: ScoreModel, draws: BootstrapDraws, cluster_count: int) -> tuple[str, ...]:
    notes = []
    if draws.weights == "rademacher" and cluster_count < MIN_RADEMACHER_CLUSTERS:
        notes.append(
            f"With {cluster_count} clusters the bootstrap's p-values are coarse. Its webb weights refine them."
        )
    if model.is_instrumented:
        notes.append("The bootstrap holds the first stage fixed, so it needs strong instruments.")
    return tuple(notes)


def _stack_bootstrap_columns(model: ScoreModel) -> Matrix:
    """Return the matrix that maps Z to [û, X], or in 2SLS to [û, X, Q]. Without instruments, X is Q."""
    solution = model.solution
    if model.is_instrumented:
        return stack_columns(solution.residual[:, None], solution.regressors, solution.basis)
    return stack_columns(solution.residual[:, None], solution.regressors)


def _compute_cluster_products(model: ScoreModel, key: GroupKey, columns: Matrix) -> tuple[list[Column], Floats]:
    """Return the keys of the clusters, and each cluster's Q′WZ @ `columns`, as clusters × terms × columns."""
    column_count = columns.shape[1]
    if model.solution.is_double_double:  # transform each row before summing, in double-double
        accumulate = partial(_add_cluster_grams, columns)
        transform = np.eye(column_count + 1, column_count, -1)  # drops the intercept of the Gram matrices
    else:
        accumulate = partial(_add_cluster_grams, None)
        transform = round_to_float64(columns)
    gram_size = len(transform)
    group_count = get_group_codes(key, model.sample.rows).group_count
    check_table_size(4 * group_count * gram_size**2, DISPLAY_NAME, "clusters × columns² × 4")
    keys, grams = extract_observed_groups(sum_rows_by_group(model, key, accumulate, gram_size**2))
    basis = transform[:, column_count - len(model.solution.theta) :]
    return keys, basis.T @ grams.reshape(-1, gram_size, gram_size) @ transform


def _add_cluster_grams(row_transform: Matrix | None, block: Block, codes: Ints, table: Floats) -> None:
    """Add each cluster's Gram matrix of Z, or of Z @ `row_transform`, to its row of `table`."""
    chunks = [block] if row_transform is None and not block.sparse else block.iter_chunks(block.column_count)
    for chunk in chunks:
        if row_transform is not None:
            values = chunk.multiply_matrix(row_transform)
            chunk = chunk._replace(dense=list(values), shift=np.zeros(len(values)), sparse=(), low=())
        chunk_codes = codes[chunk.start - block.start :][: chunk.row_count]
        add_group_grams(to_dense_block(chunk) if chunk.sparse else chunk, chunk_codes, table)


def _argsort_keys(keys: list[Column]) -> Ints:
    """Order the clusters by their keys, so that their weights do not depend on the order of the rows."""
    values = [key.to_series().cast(pl.String).rank().to_numpy() if key.kind == "text" else key.values for key in keys]
    return np.lexsort(values[::-1])


def _project_on_effects(model: ScoreModel, effects: EstimatedEffects, key: GroupKey, columns: Matrix) -> Floats:
    """Project each cluster's rows of Z @ `columns` on the crossed effects, which every draw must refit.

    Returns:
        The coordinates of the projections in an orthonormal basis, as clusters × directions × columns.
    """
    block = load_random_access_rows(model, DISPLAY_NAME).block
    codes = compact_codes(block.select_used_rows(get_group_codes(key, model.sample.rows).codes))
    cluster_count = int(codes.max()) + 1
    column_count = columns.shape[1]
    split = split_effects(model, effects, key)
    if not split.crossed_indices:
        return np.zeros((cluster_count, 0, column_count))

    chunks = block.iter_chunks(column_count)
    values = np.concatenate([chunk.select_used_rows(chunk.multiply_matrix(columns)) for chunk in chunks], axis=1)
    weighted_values = multiply_optional(values, split.solver.cells.weights)
    interactions = _interact_with_clusters(weighted_values, codes, cluster_count)
    if split.crossed_rank <= max(MAX_BASIS_RANK, min(cluster_count * column_count, 10 * MAX_BASIS_RANK)):
        coordinates = _project_with_basis(split, interactions)
    else:
        squared_norms = np.array([np.bincount(codes, squares) for squares in values * weighted_values], np.float64)
        coordinates = _project_with_solver(split, interactions, squared_norms.T.ravel())
    return coordinates.reshape(len(coordinates), cluster_count, column_count).transpose(1, 0, 2)


def _interact_with_clusters(values: Floats, codes: Ints, cluster_count: int) -> Any:
    """Return a sparse matrix with a copy of `values` (columns × rows) for each cluster, zero outside that cluster."""
    column_count, row_count = values.shape
    column_indices = (codes[:, None] * column_count + np.arange(column_count)).ravel()
    row_offsets = np.arange(row_count + 1) * column_count
    return csr_array((values.T.ravel(), column_indices, row_offsets), shape=(row_count, cluster_count * column_count))


def _project_with_basis(split: EffectSplit, interactions: Any) -> Floats:
    element_count = 4 * split.crossed_rank * interactions.shape[1]
    check_table_size(element_count, DISPLAY_NAME, "4 × clusters × columns × crossed effects", SIZE_REMEDY)
    basis = build_crossed_basis(split, DISPLAY_NAME)
    # The columns are orthogonal to the nested dummies within each cluster, so only the crossed dummies contribute.
    crossed_count = split.solver.select_block(split.crossed_indices).size
    cross_products = (basis.dummies[:, :crossed_count].T @ interactions).toarray()
    coordinates: Floats = basis.coefficients[:crossed_count].T @ cross_products
    return coordinates


def _project_with_solver(split: EffectSplit, interactions: Any, squared_norms: Floats) -> Floats:
    """Return a square root of the Gram matrix of the projections, since only their inner products matter."""
    solver = EffectSolver(
        split.solver.cells, split.solver.kernels
    )  # a copy, so that the fit does not retain its system
    dummies = build_dummy_matrix(solver)
    element_count = 4 * dummies.shape[1] * interactions.shape[1]
    check_table_size(element_count, DISPLAY_NAME, "4 × clusters × columns × fixed effects", SIZE_REMEDY)
    cross_products = (dummies.T @ interactions).toarray()
    gram = cross_products.T @ solve_effect_equations(solver, cross_products, squared_norms)
    norms = np.where(squared_norms == 0, 1, np.sqrt(squared_norms))
    eigenvalues, eigenvectors = np.linalg.eigh(gram / np.outer(norms, norms))
    coordinates: Floats = (eigenvectors * np.sqrt(eigenvalues.clip(0))).T * norms
    return coordinates
