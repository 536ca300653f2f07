"""The cells of the effects' cross-classification, and the within-group orthogonalization of their slopes.

A cell is a row, or a set of rows that share all their groups and are merged into one weighted row.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from betahat.kernels.arrays import Floats, Ints
from betahat.kernels.backend import KernelBackend
from betahat.kernels.types import EffectTerm

SLOPE_RANK_TOLERANCE = 2.0**-44
"""A slope is not identified in a group if orthogonalization reduces its variable's norm to this fraction or less."""
MAX_WEIGHT_RATIO = 1e4
"""Beyond this ratio, a low-weight cell that connects two groups could be mistaken for rounding error."""


class EffectCodes(NamedTuple):
    """One effect: each cell's group, and the variables whose slopes vary by group."""

    codes: Ints
    group_count: int
    """Includes groups without cells."""
    slopes: Sequence[Floats] = ()
    group_sizes: Floats | None = None
    """The number of cells in each group, if it is known."""


class EffectCells(NamedTuple):
    """All effects of a sample, with the weight of each cell."""

    effects: Sequence[EffectCodes]
    weights: Floats | None
    """Positive. None stands for ones."""

    @property
    def cell_count(self) -> int:
        return len(self.effects[0].codes)

    def take_cells(self, indices: Ints | None) -> EffectCells:
        """Return the cells at `indices`, or all cells if it is None."""
        factors = [
            EffectCodes(take_optional(codes, indices), group_count, [take_optional(x, indices) for x in slopes])
            for codes, group_count, slopes, _ in self.effects
        ]
        return EffectCells(factors, take_optional(self.weights, indices))


class GroupBasis(NamedTuple):
    """The orthogonalization of an effect's terms (its constant, then its slopes) within each group."""

    squared_norms: Sequence[Floats]
    """For each term, its weighted sum of squares in each group. 0 where its coefficient is not identified."""
    projection_steps: Sequence[Sequence[Floats]]
    """For each slope, the coefficient by group of each earlier term: for the first pass, then for the second."""

    def build_terms(self, codes: Ints, slopes: Sequence[Floats], kernels: KernelBackend) -> list[EffectTerm]:
        """Apply the orthogonalization to rows with the group `codes` and the slope variables `slopes`."""
        terms = [EffectTerm(codes)]
        for values, steps in zip(slopes, self.projection_steps, strict=True):
            for term, coefficients in zip([*terms, *terms], steps, strict=True):
                values = kernels.subtract_term(values, term, coefficients)
            terms.append(EffectTerm(codes, values))
        return terms

    def sum_projection_steps(self) -> list[list[Floats]]:
        """Return each slope's coefficients on the earlier terms, summed over both passes. The first are its means."""
        return [
            [steps[term] + steps[term_count + term] for term in range(term_count)]
            for term_count, steps in enumerate(self.projection_steps, 1)
        ]

    def to_raw_coefficients(self, coefficients: Sequence[Floats]) -> list[Floats]:
        """Convert coefficients on the orthogonal terms to an intercept and slopes, by back substitution."""
        result = list(coefficients)
        for later, projections in reversed(list(enumerate(self.sum_projection_steps(), 1))):
            for earlier, projection in enumerate(projections):
                result[earlier] = result[earlier] - projection * result[later]
        return result

    def from_raw_coefficients(self, coefficients: Sequence[Floats]) -> list[Floats]:
        """The inverse of `to_raw_coefficients`."""
        result = list(coefficients)
        for later, projections in enumerate(self.sum_projection_steps(), 1):
            for earlier, projection in enumerate(projections):
                result[earlier] = result[earlier] + projection * coefficients[later]
        return result


def orthogonalize_slopes(
    effect: EffectCodes, weights: Floats | None, kernels: KernelBackend
) -> tuple[GroupBasis, list[EffectTerm]]:
    """Run modified Gram-Schmidt in all groups at once, and return its coefficients and the orthogonal terms.

    A second pass removes the rounding error that the first leaves in a variable with a large mean.
    """
    codes = effect.codes

    def sum_weighted_product(first: Floats | None = None, second: Floats | None = None) -> Floats:
        return kernels.sum_by_group(codes, first, effect.group_count, multiply_vectors(weights, second))

    terms = [EffectTerm(codes)]
    squared_norms = [
        effect.group_sizes if weights is None and effect.group_sizes is not None else sum_weighted_product()
    ]
    projection_steps = []
    for values in effect.slopes:
        threshold = SLOPE_RANK_TOLERANCE**2 * sum_weighted_product(values, values)
        steps = []
        for _ in range(2):
            for term, squared_norm in zip(terms, squared_norms, strict=True):
                coefficients = sum_weighted_product(values, term.values) * invert_positive(squared_norm)
                values = kernels.subtract_term(values, term, coefficients)
                steps.append(coefficients)
        squared_norm = sum_weighted_product(values, values)
        terms.append(EffectTerm(codes, values))
        squared_norms.append(squared_norm * (squared_norm > threshold))
        projection_steps.append(steps)
    return GroupBasis(squared_norms, projection_steps), terms


def compress_cells(
    effect: EffectCodes, weights: Floats | None, kernels: KernelBackend
) -> tuple[Ints, Floats, list[Floats]]:
    """Replace each group's rows by a few rows with the same total weight, and the same moments of the slope variables.

    A group in which no variable varies needs one row. Otherwise k variables need 2k rows of equal weight, at the mean
    ± √k times each column of the Cholesky factor of their covariance. These match the first two moments exactly.

    Returns:
        The new rows' group codes, weights and slope variables.
    """
    basis, _ = orthogonalize_slopes(effect, weights, kernels)
    group_weights, *squared_norms = basis.squared_norms
    projections = basis.sum_projection_steps()
    slope_count = len(squared_norms)
    has_variation = sum(squared_norms, np.zeros(effect.group_count)) > 0
    constant_groups = np.flatnonzero((group_weights > 0) & ~has_variation)
    varying_groups = np.flatnonzero(has_variation)

    points = [[means[constant_groups]] for means, *_ in projections]
    for term, squared_norm in enumerate(squared_norms, 1):
        radius = np.sqrt(slope_count * squared_norm[varying_groups] / group_weights[varying_groups])
        for slope, coefficients in enumerate(projections, 1):
            loading = coefficients[term][varying_groups] if term < slope else float(term == slope)
            means = coefficients[0][varying_groups]
            offset = radius * loading
            points[slope - 1] += [means - offset, means + offset]
    codes = np.append(constant_groups, np.tile(varying_groups, 2 * slope_count))
    rows_per_group = np.where(has_variation[codes], 2 * slope_count, 1)
    return codes, group_weights[codes] / rows_per_group, [np.concatenate(chunks) for chunks in points]


def has_extreme_weights(weights: Floats | None) -> bool:
    return weights is not None and bool(weights.max() > MAX_WEIGHT_RATIO * weights.min())


def find_group_constants(codes: Ints, values: Any, group_count: int) -> Any:
    """Return each group's value, or -1 for an empty group. Return None if `values` vary within any group."""
    group_values = np.full(group_count, -1, values.dtype)
    group_values[codes] = values
    return group_values if (group_values.take(codes) == values).all() else None


def take_optional(values: Any, rows: Ints | None) -> Any:
    """Return `values[rows]`, or `values` itself if either argument is None."""
    return values if values is None or rows is None else values.take(rows)


def multiply_optional(values: Floats, factors: Floats | None) -> Floats:
    """Return `values * factors`, where None stands for ones."""
    return values if factors is None else values * factors


def multiply_vectors(*vectors: Floats | None) -> Floats | None:
    """Return the elementwise product. None stands for ones, also in the result."""
    product = None
    for vector in vectors:
        if vector is not None:
            product = multiply_optional(vector, product)
    return product


def invert_positive(values: Floats) -> Floats:
    """Return the reciprocal of each positive value, and 0 for the others."""
    result: Floats = np.divide(1.0, values, out=np.zeros(len(values)), where=values > 0)
    return result
