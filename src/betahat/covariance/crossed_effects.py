"""Absorbed effects in the covariances that refit the model: CR2, CR3 and the wild bootstrap.

An effect is nested if each of its groups lies within one cluster, so that it couples no two clusters. The other effects
are crossed, and enter the hat matrix like regressors.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
lazy from scipy.sparse import hstack

from betahat.covariance.base import check_table_size
from betahat.estimate import EstimatedEffects, ScoreModel
from betahat.fixed_effects.solver.cells import EffectCells, find_group_constants, invert_positive
from betahat.fixed_effects.solver.normal_equations import EffectSolver
from betahat.formula.model import GroupKey
from betahat.kernels.arrays import Floats

RANK_TOLERANCE = 1e-9
"""An eigenvalue of a Gram matrix of unit columns is zero if it is below this."""


class EffectSplit(NamedTuple):
    """The solver of the fit's effects over the used rows, and the indices of the nested and the crossed effects."""

    solver: EffectSolver
    nested_indices: Sequence[int]
    crossed_indices: Sequence[int]

    @property
    def crossed_rank(self) -> int:
        """The sum of the ranks of the crossed effects, each taken alone."""
        return sum(self.solver.ranks[index] for index in self.crossed_indices)

    def build_dummies(self, effect_indices: Sequence[int]) -> Any:
        """Return a sparse matrix with a column of unit length for each group and slope of the given effects."""
        block = self.solver.select_block(effect_indices)
        inverse_norms = np.sqrt(invert_positive(np.concatenate(block.squared_norms)))
        return block.to_sparse_matrix().multiply(inverse_norms).tocsr()

    def has_varying_nested_weights(self) -> bool:
        """Return whether the weights vary within a group of a nested effect."""
        factors, weights = self.solver.cells
        if weights is None:
            return False
        nested = (factors[index] for index in self.nested_indices)
        return any(find_group_constants(factor.codes, weights, factor.group_count) is None for factor in nested)


class CrossedBasis(NamedTuple):
    """`dummies @ coefficients` is an orthonormal basis of the crossed effects after absorbing the nested ones."""

    dummies: Any
    """A sparse matrix: the crossed dummies, and then the nested ones."""
    coefficients: Floats


def split_effects(model: ScoreModel, effects: EstimatedEffects, key: GroupKey) -> EffectSplit:
    is_nested = np.array(effects.find_nested_effects(model.sample, [key]))
    return EffectSplit(effects.solver, np.flatnonzero(is_nested).tolist(), np.flatnonzero(~is_nested).tolist())


def build_crossed_basis(split: EffectSplit, covariance_name: str) -> CrossedBasis:
    factors, weights = split.solver.cells
    dummies = split.build_dummies(split.crossed_indices)
    weighted_dummies = dummies if weights is None else dummies.multiply(weights[:, None]).tocsr()
    crossed_count = dummies.shape[1]
    gram = (dummies.T @ weighted_dummies).toarray()
    coefficients = np.eye(crossed_count)
    if split.nested_indices:
        nested_factors = [factors[index] for index in split.nested_indices]
        solver = EffectSolver(EffectCells(nested_factors, weights), split.solver.kernels)
        nested_dummies = build_dummy_matrix(solver)
        element_count = nested_dummies.shape[1] * crossed_count
        check_table_size(element_count, covariance_name, "nested × crossed fixed effects", "Use CR1.")
        cross_products = (nested_dummies.T @ weighted_dummies).toarray()
        nested_coefficients = solve_effect_equations(solver, cross_products, np.ones(crossed_count))
        gram -= cross_products.T @ nested_coefficients
        dummies = hstack([dummies, nested_dummies], format="csr")
        coefficients = np.concatenate([coefficients, -nested_coefficients])
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    is_nonzero = eigenvalues > RANK_TOLERANCE
    return CrossedBasis(dummies, coefficients @ (eigenvectors[:, is_nonzero] / np.sqrt(eigenvalues[is_nonzero])))


def build_dummy_matrix(solver: EffectSolver) -> Any:
    """Return the sparse matrix D of all effects, whose columns match the rows of the tables of `solver`."""
    return solver.select_block(solver.order).to_sparse_matrix()


def solve_effect_equations(solver: EffectSolver, cross_products: Floats, squared_norms: Floats) -> Floats:
    """Return (D′WD)⁻ D′WX, given `cross_products` D′WX and the `squared_norms` of the columns of X."""
    column_count = len(squared_norms)
    table = solver.kernels.allocate_table(*cross_products.shape)
    table[:, :column_count] = cross_products
    return solver.solve_normal_equations(table, squared_norms)[:, :column_count]
