"""Conley's spatial HAC covariance.

The meat is Σᵢⱼ k(dᵢⱼ / cutoff) sᵢsⱼ′, where sᵢ is the sum of the scores at location i, dᵢⱼ is a great-circle distance
and k is the uniform or the Bartlett kernel. A balanced k-d tree over points on the unit sphere finds the pairs.

Reference: Conley (1999), Journal of Econometrics 92, 1-45.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from math import inf
from numbers import Real
from operator import add
from typing import NamedTuple

import numpy as np

from betahat.covariance.base import EIGENVALUE_TOLERANCE, CovarianceEstimate, CovarianceEstimator, check_table_size
from betahat.covariance.corrections import compute_df_correction
from betahat.covariance.degenerate.masking import mask_degenerate
from betahat.covariance.score_sums import extract_observed_groups, sum_scores_by_group
from betahat.design.evaluate import evaluate_numeric_column, get_group_codes
from betahat.design.spec import ModelSpec
from betahat.errors import BetahatError, validate_choice
from betahat.estimate import ScoreModel, get_score_basis
from betahat.formula.model import GroupKey
from betahat.formula.nodes import build_column_node
from betahat.kernels.arrays import Floats, Ints
from betahat.kernels.parallel import map_in_parallel, raise_if_cancelled, split_range

EARTH_RADIUS_KM = 6371.0
MAX_LEAF_POINTS = 32
"""All points of two leaves are compared in one matrix product."""
BATCH_ELEMENTS = 1 << 17
MAX_NODE_PAIRS = 1 << 14
"""The tree is traversed in batches of this many pairs of nodes."""
TASK_COUNT = 16


@dataclass(frozen=True)
class Conley(CovarianceEstimator):
    """Standard errors robust to any correlation between rows within `cutoff` of one another. Pass it as `vcov=`.

    Args:
        lat: The column of latitudes, in degrees.
        lon: The column of longitudes, in degrees.
        cutoff: The great-circle distance, in kilometres, past which errors are uncorrelated.
        kernel: "uniform" weights each pair within the cutoff by 1; "bartlett" by 1 − distance / cutoff.
    """

    lat: str
    lon: str
    cutoff: float
    kernel: str = "uniform"

    def __post_init__(self) -> None:
        if not (isinstance(self.lat, str) and isinstance(self.lon, str)) or self.lat == self.lon:
            raise BetahatError('lat and lon name two columns, as in Conley("latitude", "longitude", cutoff=100).')
        if isinstance(self.cutoff, bool) or not isinstance(self.cutoff, Real) or not 0 < self.cutoff < inf:
            raise BetahatError(f"cutoff must be a positive number of kilometres, not {self.cutoff!r}.")
        validate_choice("kernel", self.kernel, ("uniform", "bartlett"))

    @property
    def _location_key(self) -> GroupKey:
        return build_column_node(self.lat), build_column_node(self.lon)

    def get_in_memory_reason(self, spec: ModelSpec) -> str:
        return "Conley"

    def add_required_columns(self, spec: ModelSpec) -> ModelSpec:
        return spec._replace(required=(*spec.required, *self._location_key))

    def compute_covariance(self, model: ScoreModel) -> CovarianceEstimate:
        sample = model.sample
        key = self._location_key
        sample.require_in_memory("Conley")
        for node in key:
            evaluate_numeric_column(node, sample.rows)  # rejects a column that is not numeric
        basis = get_score_basis(model.solution)
        check_table_size(get_group_codes(key, sample.rows).group_count * len(basis), "Conley", "locations × columns")
        (latitudes, longitudes), scores = extract_observed_groups(sum_scores_by_group(model, key))
        points = _convert_to_unit_vectors(
            _convert_to_radians(self.lat, latitudes.values, 90), _convert_to_radians(self.lon, longitudes.values, 360)
        )

        cutoff = float(self.cutoff)
        max_angle = cutoff / EARTH_RADIUS_KM
        single_cluster_error = BetahatError(
            f"All locations are within {cutoff:,g} km of one another, which makes them one cluster. Lower the cutoff."
        )
        if max_angle >= np.pi or np.linalg.norm(np.ptp(points, axis=1)) <= 2 * np.sin(max_angle / 2):
            raise single_cluster_error
        is_bartlett = self.kernel == "bartlett"
        meat = basis.T @ _compute_spatial_meat(points, scores, max_angle, is_bartlett) @ basis
        location_meat = basis.T @ (scores.T @ scores) @ basis
        if np.abs(meat).sum() < EIGENVALUE_TOLERANCE * np.trace(location_meat):  # the scores of one cluster sum to 0
            raise single_cluster_error

        name = f"Conley ({cutoff:,g} km, Bartlett)" if is_bartlett else f"Conley ({cutoff:,g} km)"
        correction = compute_df_correction(model.nobs, model.df_residual)
        covariance = CovarianceEstimate(meat * correction, model.df_inference, name, correction=correction)
        return mask_degenerate(covariance, model, key, location_meat, "location").repair_indefinite()


def _convert_to_radians(column_name: str, degrees: Floats, max_degrees: int) -> Floats:
    degrees = degrees.astype(np.float64)
    if (is_invalid := np.abs(degrees) > max_degrees).any():
        raise BetahatError(
            f"{column_name} must be in degrees from -{max_degrees} to {max_degrees}, but includes "
            f"{degrees[is_invalid][0]:g}. Check that lat and lon are not swapped, and not in metres."
        )
    return np.radians(degrees)


def _convert_to_unit_vectors(latitudes: Floats, longitudes: Floats) -> Floats:
    """Return Cartesian coordinates, as 3 × points."""
    radii = np.cos(latitudes)
    return np.array([radii * np.cos(longitudes), radii * np.sin(longitudes), np.sin(latitudes)])


class _TreeLevel(NamedTuple):
    """The bounding boxes and the score sums of the nodes at one depth. Node i has the children 2i and 2i + 1."""

    lower: Floats
    upper: Floats
    score_sums: Floats


def _compute_spatial_meat(points: Floats, scores: Floats, max_angle: float, is_bartlett: bool) -> Floats:
    """Return the meat of `scores` (points × columns) over the pairs of `points` at most `max_angle` radians apart."""
    leaf_points, leaf_scores = _build_leaves(points, scores)
    levels = _build_levels(leaf_points, leaf_scores)
    max_squared_chord = (2 * np.sin(max_angle / 2)) ** 2
    leaf_count, leaf_size, column_count = leaf_scores.shape
    leaf_pairs_per_batch = BATCH_ELEMENTS // (leaf_size * max(leaf_size, column_count)) or 1
    upper_triangle = np.triu(np.ones((leaf_size, leaf_size)), 1)

    def sum_leaf_pairs(left: Ints, right: Ints) -> Floats:
        squared_chords = _compute_squared_chords(leaf_points[left], leaf_points[right])
        if is_bartlett:
            half_angles = np.arcsin(np.sqrt(squared_chords.clip(0, 4)) / 2)
            weights = (1 - half_angles * (2 / max_angle)).clip(0)
        else:
            weights = np.less_equal(squared_chords, max_squared_chord, out=squared_chords)
        weights[left == right] *= upper_triangle
        shape = (len(left) * leaf_size, column_count)
        pair_sum: Floats = leaf_scores[left].reshape(shape).T @ (weights @ leaf_scores[right]).reshape(shape)
        return pair_sum

    def iter_pair_sums(left: Ints, right: Ints, depth: int) -> Iterator[Floats]:
        """Traverse pairs of nodes depth first, so that memory does not grow with the number of pairs of points."""
        raise_if_cancelled()
        lower, upper, score_sums = levels[depth]
        min_offsets = np.maximum(lower[left] - upper[right], lower[right] - upper[left]).clip(0)
        should_descend = np.square(min_offsets).sum(1) <= max_squared_chord
        if not is_bartlett:  # if every pair of points has weight 1, the sums of the two nodes suffice
            max_offsets = np.maximum(upper[left] - lower[right], upper[right] - lower[left])
            is_within_cutoff = (np.square(max_offsets).sum(1) <= max_squared_chord) & (left != right)
            yield score_sums[left[is_within_cutoff]].T @ score_sums[right[is_within_cutoff]]
            should_descend &= ~is_within_cutoff
        left = left[should_descend]
        right = right[should_descend]
        if depth == len(levels) - 1:
            for start, stop in split_range(len(left), leaf_pairs_per_batch):
                yield sum_leaf_pairs(left[start:stop], right[start:stop])
            return
        left, right = _pair_children(left, right)
        for start, stop in split_range(len(left), MAX_NODE_PAIRS):
            yield from iter_pair_sums(left[start:stop], right[start:stop], depth + 1)

    start_depth = min(len(levels) - 1, 5)
    left_nodes, right_nodes = np.triu_indices(2**start_depth)
    task_count = TASK_COUNT if leaf_count > 64 else 1

    def run_task(index: int) -> Floats:
        return reduce(add, iter_pair_sums(left_nodes[index::task_count], right_nodes[index::task_count], start_depth))

    off_diagonal = reduce(add, map_in_parallel(run_task, range(task_count)))
    meat: Floats = scores.T @ scores + off_diagonal + off_diagonal.T
    return meat


def _pair_children(left: Ints, right: Ints) -> tuple[Ints, Ints]:
    """Return each unordered pair of a child of `left` and a child of `right`, once."""
    left_children = np.add.outer(2 * left, [0, 0, 1, 1]).ravel()
    right_children = np.add.outer(2 * right, [0, 1, 0, 1]).ravel()
    is_ordered = left_children <= right_children
    return left_children[is_ordered], right_children[is_ordered]


def _build_leaves(points: Floats, scores: Floats) -> tuple[Floats, Floats]:
    """Return the points (leaves × 3 × size) and scores (leaves × size × columns) of the leaves.

    The leaves are padded to one size with repeated points whose scores are 0.
    """
    point_count = points.shape[1]
    depth = ((point_count - 1) // MAX_LEAF_POINTS).bit_length()
    leaf_size = -(-point_count // 2**depth)

    def split_nodes(indices: Ints, level_count: int) -> Ints:
        """Split each row of `indices` at the median of its widest coordinate, `level_count` times."""
        for _ in range(level_count):
            node_count, node_size = indices.shape
            sampled_points = points[:, indices[:, :: max(node_size // 16, 1)] % point_count]
            split_axes = np.ptp(sampled_points, axis=2).argmax(0)
            coordinates = points.take(indices % point_count + split_axes[:, None] * point_count)
            order = coordinates.argpartition(node_size // 2, axis=1)
            indices = np.take_along_axis(indices, order, axis=1).reshape(2 * node_count, -1)
        return indices

    serial_depth = max(depth - 10, 0)
    subtrees = list(split_nodes(np.arange(leaf_size << depth)[None], serial_depth))
    indices = np.concatenate(
        map_in_parallel(lambda subtree: split_nodes(subtree[None], depth - serial_depth), subtrees)
    )
    leaf_scores = scores.take(indices, axis=0, mode="wrap")
    leaf_scores[indices >= point_count] = 0
    leaf_points = points.take(indices, axis=1, mode="wrap").transpose(1, 0, 2)
    return np.ascontiguousarray(leaf_points), leaf_scores


def _build_levels(leaf_points: Floats, leaf_scores: Floats) -> list[_TreeLevel]:
    """Return the levels from the root to the leaves."""
    levels = [_TreeLevel(leaf_points.min(2), leaf_points.max(2), np.ones(leaf_scores.shape[1]) @ leaf_scores)]
    while len(levels[-1].lower) > 1:
        lower, upper, score_sums = levels[-1]
        parent_lower = np.minimum(lower[::2], lower[1::2])
        parent_upper = np.maximum(upper[::2], upper[1::2])
        levels.append(_TreeLevel(parent_lower, parent_upper, score_sums[::2] + score_sums[1::2]))
    return levels[::-1]


def _compute_squared_chords(left_points: Floats, right_points: Floats) -> Floats:
    """Return |a − b|² for all points a and b of each pair of leaves, as the product [−2a, |a|², 1] · [b, 1, |b|²].

    The origin is moved to a point of the left leaf, which avoids cancellation in short distances.
    """
    pair_count, _, leaf_size = left_points.shape
    origins = left_points[:, :, :1]
    left_factors, right_factors = np.ones((2, pair_count, 5, leaf_size))
    left_offsets = np.subtract(left_points, origins, out=left_factors[:, :3])
    right_offsets = np.subtract(right_points, origins, out=right_factors[:, :3])
    left_factors[:, 3] = np.einsum("nci,nci->ni", left_offsets, left_offsets)
    right_factors[:, 4] = np.einsum("nci,nci->ni", right_offsets, right_offsets)
    left_offsets *= -2
    return left_factors.mT @ right_factors
