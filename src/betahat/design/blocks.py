"""Build a block of Z from filtered rows."""

from typing import NamedTuple

import numpy as np

from betahat.design.layout import ColumnGroup, ColumnLayout
from betahat.design.row_filter import FilteredBlock
from betahat.formula.nodes import Node
from betahat.kernels.arrays import Floats, Ints
from betahat.kernels.backend import KernelBackend
from betahat.kernels.double_double import DoubleDouble
from betahat.linalg.block import Block, SparseTerm
lazy from betahat.design.levels import encode_levels


class _DenseColumn(NamedTuple):
    high: Floats
    low: Floats | None
    """The low part in double-double precision. None if it is zero or is not required."""


def build_block(
    layout: ColumnLayout, filtered: FilteredBlock, kernels: KernelBackend, shift: Floats, exact: bool
) -> Block:
    """Build the rows of Z − `shift`. With `exact`, products of variables are kept in double-double precision."""
    start = filtered.rows.start
    if layout.is_untransformed(len(filtered.values)):
        return Block(kernels, start, filtered.values, shift, (), filtered.keep, filtered.weights)
    builder = _ColumnBuilder(filtered, kernels, exact)
    columns = [column for group in layout.dense for column in builder.build_dense_columns(group)]
    high_parts, low_parts = zip(*columns, strict=True)
    sparse = [builder.build_sparse_term(group) for group in layout.sparse]
    return Block(kernels, start, high_parts, shift, sparse, filtered.keep, filtered.weights, low_parts if exact else ())


def to_dense_block(block: Block) -> Block:
    """Return the same Z, with its sparse terms expanded into dense columns."""
    expanded = [column for term in block.sparse for column in _expand_sparse_term(term)]
    high_parts = [*block.dense, *(column.high for column in expanded)]
    low_parts = [*block.get_low_parts(), *(column.low for column in expanded)]
    shift = np.concatenate([block.shift, np.zeros(len(high_parts) - len(block.shift))])
    return block._replace(dense=high_parts, sparse=(), low=low_parts, shift=shift)


class _ColumnBuilder:
    """Builds the columns of one block, computing each product of atoms and each factor's codes once."""

    def __init__(self, filtered: FilteredBlock, kernels: KernelBackend, exact: bool) -> None:
        self._filtered = filtered
        self._kernels = kernels
        self._exact = exact
        self._products: dict[tuple[int, ...], _DenseColumn] = {}
        self._level_indices: dict[Node, Ints] = {}

    def build_dense_columns(self, group: ColumnGroup) -> list[_DenseColumn]:
        if group.factors or not group.atoms:
            return _expand_sparse_term(self.build_sparse_term(group))
        return [self._multiply_atoms(group.atoms)]

    def build_sparse_term(self, group: ColumnGroup) -> SparseTerm:
        rows = self._filtered.rows
        keep = self._filtered.keep
        codes = np.zeros(rows.row_count, np.int32)
        stride = 1
        for node, dummy_levels in group.factors:
            # A reference level makes the sum negative, whatever the other factors add.
            offset_by_level = np.full(len(rows.encodings[node.code].values), -group.column_count, np.int32)
            offset_by_level[list(dummy_levels)] = np.arange(len(dummy_levels)) * stride
            if node not in self._level_indices:
                self._level_indices[node] = encode_levels(node, rows, keep)
            codes += offset_by_level.take(self._level_indices[node])
            stride *= len(dummy_levels)
        is_active = codes >= 0 if keep is None else (codes >= 0) & keep
        codes *= is_active
        if not group.atoms:
            return SparseTerm(codes, is_active.astype(np.float64), group.column_count)
        high, low = self._multiply_atoms(group.atoms)
        active_low = None if low is None else np.where(is_active, low, 0.0)
        return SparseTerm(codes, np.where(is_active, high, 0.0), group.column_count, active_low)

    def _multiply_atoms(self, atoms: tuple[int, ...]) -> _DenseColumn:
        """Every prefix of `atoms` is cached, so that x^3 reuses x^2."""
        last_values = self._filtered.values[atoms[-1]]
        if len(atoms) == 1:
            return _DenseColumn(last_values, None)
        if atoms not in self._products:
            self._products[atoms] = self._multiply_column(self._multiply_atoms(atoms[:-1]), last_values)
        return self._products[atoms]

    def _multiply_column(self, column: _DenseColumn, values: Floats) -> _DenseColumn:
        if not self._exact:
            return _DenseColumn(column.high * values, None)
        left = DoubleDouble.from_value(column.high) if column.low is None else DoubleDouble(column.high, column.low)
        product = self._kernels.multiply_double_double(left, DoubleDouble.from_value(values))
        return _DenseColumn(product.high, product.low)


def _expand_sparse_term(term: SparseTerm) -> list[_DenseColumn]:
    if term.column_count == 1:
        return [_DenseColumn(term.values, term.low)]
    masks = (term.codes == code for code in range(term.column_count))
    return [_DenseColumn(term.values * mask, None if term.low is None else term.low * mask) for mask in masks]
