"""CR2 and CR3: cluster-robust covariances that correct for the shrinkage of each cluster's residuals.

The meat is Σ s_g s_g′ with s_g = X_g′W_g A_g û_g. The adjustment A_g is B_g^(−1/2) for CR2 and B_g^(−1) for CR3, where
B_g is cluster g's block of (I − H)(I − H)′ and H is the hat matrix. With U the orthonormal basis of the regressors
and crossed effects, B_g = I + F_g C F_g′, where the factor F and the coupling matrix C are

    F = U,        C = −I                          if the rows are unweighted, or scaled by root weights
    F = [U, WU],  C = [[U′W²U, −I], [−I, 0]]      otherwise

References:
    Bell and McCaffrey (2002), Survey Methodology 28, 169-181.
    Pustejovsky and Tipton (2018), Journal of Business and Economic Statistics 36, 672-683.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np

from betahat import limits
from betahat.covariance.base import CovarianceEstimate, CovarianceEstimator, check_table_size, compute_t_inference
from betahat.covariance.bias_reduced.cluster_rows import ClusterBatch, ClusterRows, attach_effects, sort_rows_by_cluster
from betahat.covariance.bias_reduced.satterthwaite import ClusterForms, Traces, compute_traces
from betahat.covariance.clustered import describe_clusters, label_cluster_counts
from betahat.covariance.corrections import FULL_LEVERAGE
from betahat.covariance.degenerate.masking import mask_cluster_directions, mask_degenerate
from betahat.design.spec import ModelSpec
from betahat.errors import BetahatError
from betahat.estimate import ScoreModel
from betahat.formula.model import GroupKey
from betahat.kernels.arrays import Bools, Floats
from betahat.kernels.parallel import map_in_parallel, raise_if_cancelled, split_range
lazy from betahat.covariance.bias_reduced.jackknife import compute_jackknife_meat, should_refit_jackknife
lazy from betahat.covariance.crossed_effects import split_effects

ADJUSTMENT_POWERS = {"CR2": -0.5, "CR3": -1}
MAX_SERIES_NORM = 1 / 8
"""A power of B comes from the binomial series if the Frobenius norm of B − I is at most this."""
SERIES_TOLERANCE = 2.0**-50
HIGH_LEVERAGE = 0.99
MAX_TRACE_ELEMENTS = 1 << 23
MAX_CONTRASTS_PER_PASS = 4096
MIN_TASK_ELEMENTS = 50_000
MAX_TASKS = 16


@dataclass(frozen=True)
class BiasReduced(CovarianceEstimator):
    kind: str
    key: GroupKey

    def get_in_memory_reason(self, spec: ModelSpec) -> str:
        return self.kind

    def get_least_squares_reason(self) -> str:
        return self.kind

    def add_required_columns(self, spec: ModelSpec) -> ModelSpec:
        return spec._replace(keys=(*spec.keys, *self.key))

    def compute_covariance(self, model: ScoreModel) -> CovarianceEstimate:
        is_cr2 = self.kind == "CR2"
        rows = sort_rows_by_cluster(model, self.key, self.kind)
        cluster_counts = label_cluster_counts([self.key], [rows.cluster_count])
        contrasts = model.solution.to_coefficients[model.solution.kept if is_cr2 else []]
        meat, degenerate_gram, contrast_df = _compute_meat(model, self.key, rows, self.kind, contrasts)
        method = "CR2 with Satterthwaite df," if is_cr2 else self.kind
        covariance = CovarianceEstimate(
            meat if model.df_residual else meat * np.nan,
            rows.cluster_count - 1,
            f"{method} {describe_clusters(cluster_counts)}",
            clusters=cluster_counts,
        )
        if is_cr2:
            df_cache = {contrast.tobytes(): df for contrast, df in zip(contrasts, contrast_df.tolist(), strict=True)}
            covariance = covariance._replace(reference=Satterthwaite(df_cache, self.key, model))
            return mask_degenerate(covariance, model, self.key, meat)
        if not model.df_residual:
            return covariance
        directions = degenerate_gram[:, :0] if np.trace(degenerate_gram) < 1 - FULL_LEVERAGE else degenerate_gram
        return mask_cluster_directions(covariance, model, directions, self.key)


class Satterthwaite(NamedTuple):
    """Student's t with separate degrees of freedom for each contrast."""

    df_cache: Mapping[bytes, float]
    """By the bytes of each coefficient's contrast. Any other contrast takes a pass over the rows."""
    key: GroupKey
    model: ScoreModel

    def compute_df(self, contrasts: Floats) -> Floats:
        """Return the degrees of freedom of each row of `contrasts`, with NaN for a zero or non-finite row."""
        df = np.array([self.df_cache.get(contrast.tobytes(), np.nan) for contrast in contrasts])
        is_uncached = np.isnan(df) & np.isfinite(contrasts).all(1) & contrasts.any(1)
        if not is_uncached.any():
            return df
        rows = sort_rows_by_cluster(self.model, self.key, "CR2")
        distinct_contrasts, indices = np.unique(contrasts[is_uncached], axis=0, return_inverse=True)
        max_contrasts = limits.SATTERTHWAITE_PAIRS // rows.cluster_count
        if len(distinct_contrasts) > max_contrasts:
            raise BetahatError(
                f"Satterthwaite's degrees of freedom for {len(distinct_contrasts):,} estimates with "
                f"{rows.cluster_count:,} clusters would take too long. Ask for at most {max_contrasts:,}, or use CR1."
            )
        df[is_uncached] = _compute_meat(self.model, self.key, rows, "CR2", distinct_contrasts).contrast_df[indices]
        return df

    def build_cluster_forms(self, max_elements: int) -> ClusterForms | None:
        """Return arrays that replace the rows in `compute_df`, or None if they would exceed `max_elements`."""
        model = self.model
        term_count = len(model.solution.theta)
        rows = sort_rows_by_cluster(model, self.key, "CR2")
        if model.effects:
            rows = attach_effects(rows, split_effects(model, model.effects, self.key), "CR2")
        coupling = _build_coupling_matrix(rows)
        if rows.cluster_count * term_count * (term_count + len(coupling)) + coupling.size > max_elements:
            return None
        batch_forms = []
        for cluster_slice in rows.iter_batch_slices(term_count * len(coupling)):
            adjusted = _adjust_clusters(rows.build_batch(cluster_slice), ADJUSTMENT_POWERS["CR2"], coupling, term_count)
            regressors = adjusted.regressors
            is_separate = adjusted.has_high_leverage | (rows.cluster_count <= len(coupling))
            batch_forms.append((regressors.mT @ regressors, regressors.mT @ adjusted.factor, is_separate))
        diagonal_forms, factor_forms, is_separate = map(np.concatenate, zip(*batch_forms, strict=True))
        return ClusterForms(diagonal_forms, factor_forms, is_separate, coupling)

    def compute_inference(
        self, contrasts: Floats, values: Floats, standard_errors: Floats, level: float
    ) -> tuple[Floats, ...]:
        df = np.where(standard_errors > 0, self.compute_df(contrasts), 1)
        statistics = values / np.where(standard_errors, standard_errors, np.nan)
        return compute_t_inference(values, standard_errors, statistics, df, level)


class _AdjustedMeat(NamedTuple):
    meat: Floats
    degenerate_gram: Floats
    """Its columns span the directions of θ that are not identified without one cluster."""
    contrast_df: Floats


class _ClusterSums(NamedTuple):
    meat: Floats
    degenerate_gram: Floats
    traces: Traces

    def __add__(self, other: _ClusterSums) -> _ClusterSums:  # type: ignore[override]
        return _ClusterSums(*map(add, self, other, strict=True))


class _AdjustedClusters(NamedTuple):
    regressors: Floats
    """A_g W_g X_g, as clusters × rows × terms."""
    factor: Floats
    """F_g, as clusters × rows × columns of the coupling matrix."""
    null_components: Floats
    """One row for each zero eigenvalue of a B_g: the components of the regressors along its eigenvector."""
    has_high_leverage: Bools


def _compute_meat(model: ScoreModel, key: GroupKey, rows: ClusterRows, kind: str, contrasts: Floats) -> _AdjustedMeat:
    """Compute the meat of `kind`, and Satterthwaite's degrees of freedom for each row of `contrasts`."""
    if model.effects:
        split = split_effects(model, model.effects, key)
        if kind == "CR3" and should_refit_jackknife(rows, split):
            meat, degenerate_gram = compute_jackknife_meat(rows, split)
            return _AdjustedMeat(meat, degenerate_gram, np.zeros(0))
        rows = attach_effects(rows, split, kind)
    check_table_size(int(rows.sizes[-1]) * rows.column_count, kind, "the largest cluster's rows × columns")

    coupling = _build_coupling_matrix(rows)
    elements_per_contrast = len(coupling) * min(len(coupling), rows.cluster_count) + 1
    contrasts_per_pass = min(max(MAX_TRACE_ELEMENTS // elements_per_contrast, 1), MAX_CONTRASTS_PER_PASS)
    df = []
    with np.errstate(all="ignore"):
        contrasts = contrasts / np.abs(contrasts).max(1, keepdims=True, initial=0)
        for start, stop in split_range(len(contrasts), contrasts_per_pass):
            sums = _sum_clusters(rows, ADJUSTMENT_POWERS[kind], coupling, contrasts[start:stop])
            df.append(sums.traces.compute_df(coupling))
    return _AdjustedMeat(sums.meat, sums.degenerate_gram, np.concatenate(df))


def _build_coupling_matrix(rows: ClusterRows) -> Floats:
    identity = np.eye(rows.column_count)
    if rows.is_root_weighted:
        return -identity
    return np.block([[rows.compute_squared_weight_gram(), -identity], [-identity, np.zeros_like(identity)]])


def _sum_clusters(rows: ClusterRows, power: float, coupling: Floats, contrasts: Floats) -> _ClusterSums:
    """Make one parallel pass over all clusters."""
    rank = len(coupling)
    keep_all_separate = rows.cluster_count <= rank

    def sum_batch(cluster_slice: slice) -> _ClusterSums:
        batch = rows.build_batch(cluster_slice)
        adjusted = _adjust_clusters(batch, power, coupling, contrasts.shape[1])
        scores = (batch.residuals.mT @ adjusted.regressors)[:, 0]
        row_loadings = contrasts @ adjusted.regressors.mT
        diagonals = np.einsum("gci,gci->cg", row_loadings, row_loadings)
        factors = (row_loadings @ adjusted.factor).transpose(1, 0, 2)
        traces = compute_traces(diagonals, factors, coupling, keep_all_separate | adjusted.has_high_leverage)
        return _ClusterSums(scores.T @ scores, adjusted.null_components.T @ adjusted.null_components, traces)

    cluster_slices = list(rows.iter_batch_slices(len(contrasts) * rank))
    max_tasks_by_size = len(rows.used_indices) * rank // MIN_TASK_ELEMENTS
    max_tasks_by_memory = 2 * MAX_TRACE_ELEMENTS // (len(contrasts) * rank**2 + 1)
    task_count = min(MAX_TASKS, len(cluster_slices), max_tasks_by_size, max_tasks_by_memory) or 1
    tasks = [cluster_slices[index::task_count] for index in range(task_count)]
    return reduce(add, map_in_parallel(lambda task: reduce(add, map(sum_batch, task)), tasks))


def _adjust_clusters(batch: ClusterBatch, power: float, coupling: Floats, term_count: int) -> _AdjustedClusters:
    """Multiply each cluster's weighted regressors, the first `term_count` columns of WU, by B_g to the `power`."""
    raise_if_cancelled()
    if batch.weighted_basis is None:
        weighted_basis = batch.basis
        factor = batch.basis
    else:
        weighted_basis = batch.weighted_basis
        factor = np.concatenate([batch.basis, weighted_basis], axis=2)
    if batch.nested_dummies is None:
        annihilator = None
        perturbation = factor @ coupling @ factor.mT
    else:
        annihilator = _build_annihilator(*batch.nested_dummies)
        within_factor = np.concatenate([batch.basis, annihilator.mT @ weighted_basis], axis=2)
        identity = np.eye(batch.basis.shape[1])
        perturbation = within_factor @ coupling @ within_factor.mT + annihilator.mT @ annihilator - identity
    regressors, null_components, min_eigenvalues = _apply_matrix_power(
        perturbation, power, weighted_basis[:, :, :term_count]
    )
    if annihilator is not None:
        regressors = annihilator @ regressors
    return _AdjustedClusters(regressors, factor, null_components, min_eigenvalues < 1 - HIGH_LEVERAGE)


def _build_annihilator(dummies: Floats, weighted_dummies: Floats) -> Floats:
    """Return I − WL (L′WL)⁻ L′ for each cluster's nested dummies L."""
    inverse_gram = np.linalg.pinv(dummies.mT @ weighted_dummies, 1 - FULL_LEVERAGE, hermitian=True)
    annihilator: Floats = np.eye(dummies.shape[1]) - weighted_dummies @ inverse_gram @ dummies.mT
    return annihilator


def _apply_matrix_power(perturbation: Floats, power: float, columns: Floats) -> tuple[Floats, Floats, Floats]:
    """Multiply `columns` by the generalised power (I + `perturbation`)^`power`. The first axis indexes clusters.

    Returns:
        The products; the components of `columns` along the eigenvectors with eigenvalue 0, which the products omit; and
        each cluster's smallest nonzero eigenvalue, or 1 if its perturbation is small.
    """
    norms = np.sqrt(np.einsum("gij,gij->g", perturbation, perturbation))
    is_small = norms <= MAX_SERIES_NORM
    products = np.empty(columns.shape)
    min_eigenvalues = np.ones(len(norms))
    if is_small.any():  # leverages sum to the number of coefficients, so among many clusters nearly all are small
        small = slice(None) if is_small.all() else is_small
        products[small] = _apply_binomial_series(perturbation[small], power, columns[small], norms[small].max())
    is_large = ~is_small
    eigenvalues, eigenvectors = np.linalg.eigh(perturbation[is_large])
    is_null = eigenvalues < -FULL_LEVERAGE
    eigenvalues = np.where(is_null, np.inf, 1 + eigenvalues)
    components = eigenvectors.mT @ columns[is_large]
    products[is_large] = eigenvectors @ (eigenvalues[:, :, None] ** power * components)
    min_eigenvalues[is_large] = eigenvalues.min(1)
    return products, components[is_null], min_eigenvalues


def _apply_binomial_series(perturbation: Floats, power: float, columns: Floats, max_norm: float) -> Floats:
    """Evaluate (I + `perturbation`)^`power` @ `columns` by Horner's rule, to within about `SERIES_TOLERANCE`."""
    max_order = int(np.log(SERIES_TOLERANCE) / np.log(max(max_norm, SERIES_TOLERANCE)))
    products = columns
    for order in range(max_order, 0, -1):
        products = perturbation @ products
        products *= (power - order + 1) / order
        products += columns
    return products
