"""The cluster-robust covariance CR1, with one clustering dimension or several.

The meat is Σ s_g s_g′, where s_g is the sum of the scores in cluster g. With several dimensions it follows by
inclusion-exclusion over their intersections, and G in the correction is the smallest number of clusters.

References:
    Liang and Zeger (1986), Biometrika 73, 13-22.
    Cameron, Gelbach and Miller (2011), Journal of Business and Economic Statistics 29, 238-249.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, combinations
from operator import mul
from typing import Any

import numpy as np

from betahat import limits
from betahat.covariance.base import CovarianceEstimate, CovarianceEstimator
from betahat.covariance.corrections import apply_cluster_correction, compute_parameter_correction
from betahat.design.spec import ModelSpec
from betahat.errors import BetahatError, format_list
from betahat.estimate import ScoreModel, get_score_basis
from betahat.formula.model import GroupKey, format_key_label
lazy from betahat.covariance.degenerate.masking import mask_degenerate
lazy from betahat.covariance.score_sums import compute_cluster_meats, compute_grid_meats, compute_intersection_meat

FEW_CLUSTERS = 30


@dataclass(frozen=True)
class Clustered(CovarianceEstimator):
    keys: tuple[GroupKey, ...]

    def add_required_columns(self, spec: ModelSpec) -> ModelSpec:
        if len(self.keys) > limits.CLUSTER_DIMENSIONS:
            raise BetahatError(
                f"cluster= takes at most {limits.CLUSTER_DIMENSIONS} dimensions, not {len(self.keys)}. "
                'For one cluster per combination of values, write "firm^year".'
            )
        return spec._replace(keys=(*spec.keys, *chain(*self.keys)))

    def compute_covariance(self, model: ScoreModel) -> CovarianceEstimate:
        signs, all_keys = zip(*iter_signed_intersections(self.keys), strict=True)
        grid_results = compute_grid_meats(model, all_keys) if len(self.keys) > 1 else None
        results = grid_results or compute_cluster_meats(model, self.keys)
        one_way_meats, counts = zip(*results[: len(self.keys)], strict=True)
        cluster_counts = label_cluster_counts(self.keys, counts)
        meats = [meat for meat, _ in results]
        meats += [compute_intersection_meat(model, key) for key in all_keys[len(meats) :]]
        meat = sum(map(mul, signs, meats, strict=True))

        basis = get_score_basis(model.solution)
        correction = compute_cluster_correction(model, min(counts), self.keys)
        covariance = CovarianceEstimate(
            basis.T @ meat @ basis * correction,
            min(counts) - 1,
            describe_clusters(cluster_counts),
            _collect_notes(cluster_counts, model.is_least_squares),
            clusters=cluster_counts,
            correction=correction,
        )
        for key, one_way_meat in zip(self.keys, one_way_meats, strict=True):
            covariance = mask_degenerate(covariance, model, key, basis.T @ one_way_meat @ basis)
        return covariance.repair_indefinite() if len(self.keys) > 1 else covariance


def iter_signed_intersections(keys: Sequence[GroupKey]) -> Iterator[tuple[int, GroupKey]]:
    """Yield `keys` and then their intersections, with the signs that count each pair of rows once."""
    for order in range(1, len(keys) + 1):
        for subset in combinations(keys, order):
            yield (1 if order % 2 else -1), tuple(dict.fromkeys(chain(*subset)))


def compute_cluster_correction(model: ScoreModel, cluster_count: int, keys: Sequence[GroupKey] = ()) -> float:
    """Return (N − 1)/(N − K) × G/(G − 1), where K excludes the absorbed effects that are nested in one of `keys`."""
    if not model.df_residual:
        return np.nan
    rank = model.rank
    if model.effects and keys:
        rank = len(model.solution.kept) + model.effects.compute_non_nested_rank(model.sample, keys)
    parameter_correction = compute_parameter_correction(model.nobs, model.nobs - rank)
    correction: float = apply_cluster_correction(parameter_correction, cluster_count)
    return correction


def label_cluster_counts(keys: Sequence[GroupKey], counts: Sequence[int]) -> dict[str, int]:
    """Map the label of each key to its number of clusters. Raise BetahatError if a number is below 2."""
    cluster_counts = dict(zip(map(format_key_label, keys), counts, strict=True))
    for label, count in cluster_counts.items():
        if count < 2:
            raise BetahatError(
                f"Clustered standard errors need at least 2 clusters, but {label} has one value in the rows used."
            )
    return cluster_counts


def format_clustered_name(labels: Iterable[str]) -> str:
    return f"clustered by {format_list(labels)}"


def describe_clusters(cluster_counts: Mapping[str, int], suffix: str = "") -> str:
    """Return a name such as "clustered by firm (50 clusters)", with `suffix` before the closing parenthesis."""
    counts = format_list(f"{count:,}" for count in cluster_counts.values())
    return f"{format_clustered_name(cluster_counts)} ({counts} clusters{suffix})"


def has_few_clusters(cluster_count: Any) -> Any:
    """Return whether CR1 is defined but unreliable, for one count or an array of counts."""
    return (cluster_count > 1) & (cluster_count < FEW_CLUSTERS)


def describe_few_clusters(label: str, cluster_count: int, suffix: str = "") -> str:
    """Return the note for the cluster variable `label`, with `suffix` before the final full stop."""
    remedy = f'Use vcov="CR2" or the wild bootstrap (vcov="bootstrap"){suffix}.'
    return f"{_describe_cluster_count(label, cluster_count)} {remedy}"


def _describe_cluster_count(label: str, cluster_count: int) -> str:
    return f"{label} has only {cluster_count} clusters, so the standard errors may be too small."


def _collect_notes(cluster_counts: Mapping[str, int], is_least_squares: bool) -> tuple[str, ...]:
    label = min(cluster_counts, key=cluster_counts.__getitem__)
    if not has_few_clusters(cluster_counts[label]):
        return ()
    if not is_least_squares:
        return (_describe_cluster_count(label, cluster_counts[label]),)
    suffix = "" if len(cluster_counts) == 1 else f", clustered by {label} alone"
    return (describe_few_clusters(label, cluster_counts[label], suffix),)
