"""Serialization of the covariance of θ, and of the reference distribution of its t statistics."""

from typing import NamedTuple

import numpy as np

from betahat import limits
from betahat.covariance.base import CovarianceEstimate, CovarianceEstimator, ReferenceDistribution, compute_t_inference
from betahat.covariance.bias_reduced.estimator import Satterthwaite
from betahat.covariance.bias_reduced.satterthwaite import ClusterForms
from betahat.covariance.bootstrap.distribution import WEIGHT_SUPPORTS, BootstrapDraws, WildBootstrapDistribution
from betahat.covariance.classical import Classical
from betahat.errors import BetahatError
from betahat.estimate import Estimate, ScoreModel
from betahat.io.source import NoRowsError
from betahat.kernels.arrays import Floats
from betahat.serialization.numbers import (
    JsonObject,
    deserialize_array,
    deserialize_number,
    deserialize_strings,
    serialize_array,
    serialize_number,
)

CONTRAST_MATCH_TOLERANCE = 1e-12
"""The largest L1 distance at which two unit-length contrasts count as the same."""


class _UnavailableCovarianceEstimator(CovarianceEstimator):
    """The covariance estimator of a loaded fit, unless it is classical. All others require a pass over the rows."""

    def compute_covariance(self, model: ScoreModel) -> CovarianceEstimate:
        raise NoRowsError


class _DeserializedSatterthwaite(NamedTuple):
    """The `ReferenceDistribution` of a loaded CR2 fit."""

    contrasts: Floats
    """One row for each estimated coefficient."""
    degrees_of_freedom: Floats
    """Satterthwaite's degrees of freedom for each of `contrasts`, and so for any multiple of it."""
    cluster_forms: ClusterForms | None
    """They give the degrees of freedom of any other contrast. None if they were too large to save."""

    def compute_df(self, contrasts: Floats) -> Floats:
        """Return the degrees of freedom of each row of `contrasts`, with NaN for a zero or non-finite row."""
        df = np.full(len(contrasts), np.nan)
        is_valid = np.isfinite(contrasts).all(1) & contrasts.any(1)
        if not is_valid.any():
            return df
        requested = _normalize_rows(contrasts[is_valid])
        # Shape (saved, requested). The sign of a contrast does not affect its degrees of freedom.
        distances = np.array(
            [
                np.minimum(np.abs(requested + saved).sum(1), np.abs(requested - saved).sum(1))
                for saved in _normalize_rows(self.contrasts)
            ]
        )
        if distances.min(0).max() <= CONTRAST_MATCH_TOLERANCE:
            df[is_valid] = self.degrees_of_freedom[distances.argmin(0)]
        elif self.cluster_forms is not None:
            with np.errstate(all="ignore"):
                df[is_valid] = self.cluster_forms.compute_df(requested)
        else:
            raise NoRowsError(
                "With CR2 standard errors and this many clusters and terms, the degrees of freedom of a prediction or "
                "of a combination of coefficients need the rows, which a saved fit does not keep. Fit the model again."
            )
        return df

    def build_cluster_forms(self, max_element_count: int) -> ClusterForms | None:
        return self.cluster_forms

    def compute_inference(self, contrasts: Floats, values: Floats, errors: Floats, level: float) -> tuple[Floats, ...]:
        df = np.where(errors > 0, self.compute_df(contrasts), 1)
        t_statistics = values / np.where(errors, errors, np.nan)
        return compute_t_inference(values, errors, t_statistics, df, level)


def serialize_covariance(covariance: CovarianceEstimate, estimate: Estimate) -> JsonObject:
    return {
        "name": covariance.name,
        "df": serialize_number(covariance.df),
        "clusters": list(covariance.clusters.items()),
        "notes": covariance.notes,
        "matrix": serialize_array(covariance.matrix),
        "blind": serialize_array(covariance.nonestimable_directions),
        "reference": _serialize_reference_distribution(covariance.reference, estimate),
    }


def deserialize_covariance(fields: JsonObject, estimate: Estimate) -> tuple[CovarianceEstimator, CovarianceEstimate]:
    parameter_count = len(estimate.solution.theta)
    nonestimable_directions = None
    if fields["blind"] is not None:
        nonestimable_directions = deserialize_array(fields["blind"], parameter_count, None)
    covariance = CovarianceEstimate(
        matrix=deserialize_array(fields["matrix"], parameter_count, parameter_count),
        df=deserialize_number(fields["df"]),
        name=str(fields["name"]),
        notes=deserialize_strings(fields["notes"]),
        nonestimable_directions=nonestimable_directions,
        clusters={str(name): int(count) for name, count in fields["clusters"]},
        reference=_deserialize_reference_distribution(fields["reference"], estimate),
    )
    # A user-defined covariance may have any name, and inference reads only the diagonal of a classical one.
    is_diagonal = not (np.abs(np.triu(covariance.matrix, 1)) > 0).any()
    if covariance.name == "classical" and is_diagonal:
        return Classical(), covariance
    return _UnavailableCovarianceEstimator(), covariance


def _serialize_reference_distribution(reference: ReferenceDistribution | None, estimate: Estimate) -> JsonObject | None:
    if reference is None:
        return None
    if isinstance(reference, WildBootstrapDistribution):
        return _serialize_wild_bootstrap(reference)
    if not isinstance(reference, Satterthwaite | _DeserializedSatterthwaite):
        raise BetahatError(f"A covariance with the reference distribution {type(reference).__name__} cannot be saved.")
    cluster_forms = reference.build_cluster_forms(limits.SAVED_CLUSTER_ELEMENTS)
    return {
        "kind": "satterthwaite",
        "df": serialize_array(reference.compute_df(_get_coefficient_contrasts(estimate))),
        "forms": None if cluster_forms is None else _serialize_cluster_forms(cluster_forms),
    }


def _deserialize_reference_distribution(fields: JsonObject | None, estimate: Estimate) -> ReferenceDistribution | None:
    if fields is None:
        return None
    parameter_count = len(estimate.solution.theta)
    if fields["kind"] != "satterthwaite":
        return _deserialize_wild_bootstrap(fields, parameter_count)
    return _DeserializedSatterthwaite(
        contrasts=_get_coefficient_contrasts(estimate),
        degrees_of_freedom=deserialize_array(fields["df"], parameter_count),
        cluster_forms=None if fields["forms"] is None else _deserialize_cluster_forms(fields["forms"], parameter_count),
    )


def _serialize_wild_bootstrap(distribution: WildBootstrapDistribution) -> JsonObject:
    draws = distribution.plan
    return {
        "kind": "wild",
        "correction": serialize_array(distribution.correction),
        "draws": int(draws.count),
        "weights": draws.weights,
        "seed": None if draws.seed is None else int(draws.seed),
        "pushes": serialize_array(distribution.cluster_cross_products),
        "pulls": serialize_array(distribution.score_jacobians),
    }


def _deserialize_wild_bootstrap(fields: JsonObject, parameter_count: int) -> WildBootstrapDistribution:
    if fields["weights"] not in WEIGHT_SUPPORTS or not 0 < fields["draws"] <= limits.DRAWS:
        raise ValueError(f"its bootstrap has invalid options: weights={fields['weights']!r}, draws={fields['draws']!r}")
    cross_products = deserialize_array(fields["pushes"], None, None, parameter_count + 1)
    cluster_count, direction_count, _ = cross_products.shape
    return WildBootstrapDistribution(
        cluster_cross_products=cross_products,
        score_jacobians=deserialize_array(fields["pulls"], cluster_count, direction_count, parameter_count),
        correction=float(fields["correction"]),
        plan=BootstrapDraws(
            count=int(fields["draws"]),
            weights=fields["weights"],
            seed=None if fields["seed"] is None else int(fields["seed"]),
        ),
    )


def _serialize_cluster_forms(forms: ClusterForms) -> JsonObject:
    return {
        "d": serialize_array(forms.diagonal_forms),
        "f": serialize_array(forms.factor_forms),
        "apart": serialize_array(forms.is_separate),
        "coupling": serialize_array(forms.coupling),
    }


def _deserialize_cluster_forms(fields: JsonObject, parameter_count: int) -> ClusterForms:
    cluster_count = len(fields["apart"])
    direction_count = len(fields["coupling"])
    return ClusterForms(
        diagonal_forms=deserialize_array(fields["d"], cluster_count, parameter_count, parameter_count),
        factor_forms=deserialize_array(fields["f"], cluster_count, parameter_count, direction_count),
        is_separate=deserialize_array(fields["apart"], cluster_count) != 0,
        coupling=deserialize_array(fields["coupling"], direction_count, direction_count),
    )


def _get_coefficient_contrasts(estimate: Estimate) -> Floats:
    """Return the derivative by θ of each estimated coefficient, one in each row."""
    return estimate.solution.to_coefficients[estimate.solution.kept]


def _normalize_rows(matrix: Floats) -> Floats:
    normalized: Floats = matrix / np.linalg.norm(matrix, axis=1, keepdims=True)
    return normalized
