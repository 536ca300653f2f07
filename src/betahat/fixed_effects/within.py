"""The within transformation, which subtracts the absorbed effects from blocks of Z.

D denotes the matrix of the effects' dummies and group-specific slopes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from betahat.design.blocks import to_dense_block
from betahat.design.evaluate import evaluate_as_float64
from betahat.design.partition import RowRange
from betahat.fixed_effects.group_index import GroupIndex
from betahat.fixed_effects.solver.cells import GroupBasis
from betahat.formula.nodes import Node
from betahat.kernels.arrays import Bools, Floats, Ints
from betahat.kernels.backend import KernelBackend
from betahat.kernels.types import EffectTerm
from betahat.linalg.block import Block
from betahat.linalg.factorization import InputRounding


class EffectEncoder(NamedTuple):
    """Builds one effect's columns of D for any rows."""

    groups: GroupIndex
    slopes: Sequence[Node]
    basis: GroupBasis

    def build_terms(self, rows: RowRange, kernels: KernelBackend) -> list[EffectTerm]:
        """Non-finite values of a slope variable, which occur only in dropped rows, are replaced by 0."""
        if not self.slopes:
            return [EffectTerm(self.groups.encode_rows(rows))]
        slopes = [np.broadcast_to(evaluate_as_float64(node, rows), rows.row_count) for node in self.slopes]
        finite_slopes = [np.where(np.isfinite(values), values, 0.0) for values in slopes]
        return self.basis.build_terms(self.groups.encode_rows(rows), finite_slopes, kernels)


class WithinTransform(NamedTuple):
    """A `BlockTransform`. Vectors and the columns of `coefficients` run over the columns of Z after the constant."""

    effects: Sequence[EffectEncoder]
    """In the solver's order, which puts the largest effect first."""
    kernels: KernelBackend
    shift: Floats
    coefficients: Floats
    """The coefficients of Z − `shift` on D, with a row for each group of each term."""
    is_collinear: Bools
    """Whether a column is collinear with the effects. Its transformed values are exactly 0."""
    shrinkage: Floats
    """The norm of each column before demeaning, divided by its norm after it."""
    centered_shrinkage: Floats
    """The same ratio for the norm about the mean, if an export to text may have rounded the column; otherwise 0."""
    relative_errors: Floats
    """A bound on the demeaning error in each column, relative to the norm of the demeaned column."""

    def transform_block(self, block: Block, rows: RowRange) -> Block:
        block = to_dense_block(block)
        coefficients = self.split_by_term(self.coefficients)
        columns = self.kernels.subtract_effects(block.dense, self.shift, self.build_terms(rows), coefficients)
        columns[self.is_collinear] = 0
        return block._replace(dense=list(columns), low=())

    def add_scores_by_group(self, residual: Floats, block: Block, rows: RowRange, codes: Ints, out: Floats) -> None:
        """Add the scores of `transform_block(block, rows)` to `out[codes]`, without storing that block.

        `residual` combines the columns of Z into the residual. `out` has the columns of `coefficients`.
        """
        columns = to_dense_block(block).dense
        terms = self.build_terms(rows)
        tables = self.split_by_term(self.coefficients)
        weights = block.get_row_weights()
        self.kernels.add_within_scores(columns, self.shift, terms, tables, weights, residual[1:], codes, out)

    def build_terms(self, rows: RowRange) -> list[EffectTerm]:
        return [term for effect in self.effects for term in effect.build_terms(rows, self.kernels)]

    def list_term_sizes(self) -> list[int]:
        """Return the number of columns of D for each term."""
        return [len(norms) for effect in self.effects for norms in effect.basis.squared_norms]

    def split_by_term(self, table: Floats) -> list[Floats]:
        """Return a view of the rows of `table` for each term."""
        views = []
        start = 0
        for effect in self.effects:
            for norms in effect.basis.squared_norms:
                views.append(table[start : start + len(norms)])
                start += len(norms)
        return views

    def scale_rounding(self, rounding: InputRounding) -> InputRounding:
        """Demeaning shrinks a column but not its rounding error, so the relative error grows by the shrinkage."""
        return InputRounding(
            rounding.relative_errors,
            rounding.powers * np.append(0, self.shrinkage),
            rounding.may_be_rounded * np.append(0, self.centered_shrinkage),
            np.append(0, self.relative_errors),
        )

    def select_columns(self, columns: Sequence[int]) -> WithinTransform:
        """The transformation of a Z that has only these `columns`, of which the first is the constant."""
        indices = np.array(columns[1:]) - 1
        table = self.kernels.allocate_table(len(self.coefficients), len(indices))
        table[:, : len(indices)] = self.coefficients[:, indices]
        return self._replace(
            shift=self.shift[indices],
            coefficients=table,
            is_collinear=self.is_collinear[indices],
            shrinkage=self.shrinkage[indices],
            centered_shrinkage=self.centered_shrinkage[indices],
            relative_errors=self.relative_errors[indices],
        )
