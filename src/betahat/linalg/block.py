"""A block of rows of Z, the matrix of all of a model's columns, and its matrix products."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from betahat.kernels.arrays import Bools, Floats, Ints
from betahat.kernels.backend import KernelBackend
from betahat.kernels.double_double import DoubleDouble, Matrix
from betahat.kernels.numpy_backend import materialize_block
from betahat.kernels.parallel import split_range

CHUNK_ELEMENTS = 1 << 20
MIN_CHUNK_ROWS = 1024


class SparseTerm(NamedTuple):
    """`column_count` columns with at most one nonzero in each row: `values[i]`, in column `codes[i]`."""

    codes: Ints
    values: Floats
    """0 in rows at the reference level, and in excluded rows."""
    column_count: int
    low: Floats | None = None
    """The rounding errors of `values`, on a double-double pass."""

    @property
    def double_double_values(self) -> DoubleDouble:
        return DoubleDouble.from_value(self.values) if self.low is None else DoubleDouble(self.values, self.low)

    def take_rows(self, rows: Ints) -> SparseTerm:
        low = None if self.low is None else self.low.take(rows)
        return SparseTerm(self.codes.take(rows), self.values.take(rows), self.column_count, low)

    def slice_rows(self, rows: slice) -> SparseTerm:
        return SparseTerm(self.codes[rows], self.values[rows], self.column_count, _slice_optional(self.low, rows))


class Block(NamedTuple):
    """Rows of Z = [1, dense − shift, sparse]. Excluded rows are masked, not removed, and may hold any value."""

    kernels: KernelBackend
    start: int
    """The index of the block's first row in its partition."""
    dense: Sequence[Floats]
    shift: Floats
    sparse: Sequence[SparseTerm] = ()
    keep: Bools | None = None
    """False in excluded rows; None if all rows are used."""
    weights: Floats | None = None
    """0 in excluded rows."""
    low: Sequence[Floats | None] = ()
    """The rounding errors of the dense columns that are products, on a double-double pass."""
    working_weights: Floats | None = None
    """The factor of `weights` that an estimator applied. The other factor is the user's."""

    @property
    def row_count(self) -> int:
        return len(self.dense[0])

    @property
    def column_count(self) -> int:
        return 1 + len(self.dense) + sum(term.column_count for term in self.sparse)

    @property
    def row_slice(self) -> slice:
        """The block's rows within its partition."""
        return slice(self.start, self.start + self.row_count)

    def get_low_parts(self) -> Sequence[Floats | None]:
        """`low`, with one entry for each dense column."""
        return self.low or [None] * len(self.dense)

    def iter_sparse_terms(self) -> Iterator[tuple[slice, SparseTerm]]:
        """Yield the slice of Z's columns that each sparse term occupies, and the term."""
        start = 1 + len(self.dense)
        for term in self.sparse:
            yield slice(start, start + term.column_count), term
            start += term.column_count

    def get_row_weights(self) -> Floats | None:
        """The weights, with 0 in excluded rows; None if all are 1."""
        return self.weights if self.weights is not None or self.keep is None else self.keep.astype(np.float64)

    def compute_root_weights(self) -> Floats | None:
        """The `scale` for which `compute_gram` gives Z′WZ over the rows used; None if all are 1."""
        return self.get_row_weights() if self.weights is None else np.sqrt(self.weights)

    def apply_weights(self, values: Floats) -> Floats:
        return values if self.weights is None else values * self.weights

    def apply_working_weights(self, working_weights: Floats) -> Block:
        """Multiply the weights by `working_weights`, which must be finite, and positive in the rows used."""
        weights = self.get_row_weights()
        weights = working_weights if weights is None else weights * working_weights
        return self._replace(weights=weights, working_weights=working_weights)

    def select_used_rows(self, values: Any) -> Any:
        """The entries of `values`, along its last axis, that belong to rows used."""
        return values if self.keep is None else values[..., self.keep]

    def fill_excluded_rows(self, values: Floats, fill: float = 0.0) -> Floats:
        return values if self.keep is None else np.where(self.keep, values, fill)

    def iter_chunks(self, column_count: int) -> Iterator[Block]:
        """Split the rows into chunks for which `column_count` dense columns have about `CHUNK_ELEMENTS` elements."""
        max_rows = max(CHUNK_ELEMENTS // column_count, MIN_CHUNK_ROWS)
        if self.row_count <= max_rows:
            yield self
            return
        for start, stop in split_range(self.row_count, max_rows):
            rows = slice(start, stop)
            yield Block(
                self.kernels,
                self.start + start,
                [column[rows] for column in self.dense],
                self.shift,
                [term.slice_rows(rows) for term in self.sparse],
                _slice_optional(self.keep, rows),
                _slice_optional(self.weights, rows),
                [_slice_optional(column, rows) for column in self.low],
                _slice_optional(self.working_weights, rows),
            )

    def compute_gram(self, scale: Floats | None, residual_coefficients: Floats | None = None) -> Floats:
        """Z′S²Z, where S = diag(scale × Z @ residual_coefficients) and a factor that is None is omitted.

        `scale` must be 0 in excluded rows.
        """
        if not self.sparse:
            return self.kernels.compute_gram(self.dense, self.shift, scale, residual_coefficients)
        scale = self._compute_row_scale(scale, residual_coefficients)
        dense_gram = self.kernels.compute_gram(self.dense, self.shift, scale, None)
        dense_count = len(dense_gram)
        gram = np.zeros((self.column_count, self.column_count))
        for columns, term in self.iter_sparse_terms():
            self.add_by_group(term.values if scale is None else term.values * scale**2, term.codes, gram[columns])
        gram[:dense_count, :dense_count] = dense_gram
        gram[:dense_count, dense_count:] = gram[dense_count:, :dense_count].T
        return gram

    def add_by_group(
        self, scale: Floats | None, codes: Ints, out: Floats, residual_coefficients: Floats | None = None
    ) -> None:
        """Add row i of SZ to `out[codes[i]]`, with S as in `compute_gram`."""
        if self.sparse:
            scale = self._compute_row_scale(scale, residual_coefficients)
            residual_coefficients = None
        self.kernels.scatter_rows(self.dense, self.shift, scale, residual_coefficients, codes, out)
        for columns, term in self.iter_sparse_terms():
            flat_indices = codes.astype(np.intp) * out.shape[1] + (term.codes + columns.start)
            np.add.at(out.reshape(-1), flat_indices, term.values if scale is None else scale * term.values)

    def combine_columns(self, coefficients: Floats) -> Floats:
        """Z @ coefficients, with 0 in excluded rows."""
        values = self.kernels.combine_columns(self.dense, self.shift, coefficients[: 1 + len(self.dense)])
        for columns, term in self.iter_sparse_terms():
            values += coefficients[columns].take(term.codes) * term.values
        return self.fill_excluded_rows(values)

    def multiply_matrix(self, matrix: Matrix) -> Floats:
        """(Z @ matrix)′, with 0 in excluded rows. The result is dense, so call this on the blocks of `iter_chunks`."""
        if isinstance(matrix, DoubleDouble):
            return self.kernels.multiply_matrix_double_double(self, matrix)
        product: Floats = matrix[: 1 + len(self.dense)].T @ self._materialize_dense_columns()
        for columns, term in self.iter_sparse_terms():
            product += matrix[columns].T.take(term.codes, axis=1) * term.values
        return product

    def compute_quadratic_forms(self, matrix: Floats) -> Floats:
        """z′ matrix z for each row z, where `matrix` is symmetric; 0 in excluded rows."""
        dense = slice(1 + len(self.dense))
        forms = self.kernels.compute_quadratic_forms(self.dense, self.shift, matrix[dense, dense])
        forms = self.fill_excluded_rows(forms)
        if not self.sparse:
            return forms
        dense_columns = self._materialize_dense_columns()
        for columns, term in self.iter_sparse_terms():
            forms += 2 * term.values * np.einsum("ji,ji->i", matrix[dense, columns].take(term.codes, 1), dense_columns)
            for other_columns, other in self.iter_sparse_terms():
                forms += matrix[columns, other_columns][term.codes, other.codes] * term.values * other.values
        return forms

    def _compute_row_scale(self, scale: Floats | None, residual_coefficients: Floats | None) -> Floats | None:
        """The diagonal of S, which the kernels cannot form if the residual depends on sparse terms."""
        if residual_coefficients is None:
            return scale
        residuals = self.combine_columns(residual_coefficients)
        return residuals if scale is None else residuals * scale

    def _materialize_dense_columns(self) -> Floats:
        """[1, dense − shift]′, with 0 in excluded rows."""
        columns = materialize_block(self.dense, self.shift, None)
        if self.keep is not None:
            columns[:, ~self.keep] = 0
        return columns


def _slice_optional(values: Any, rows: slice) -> Any:
    return None if values is None else values[rows]
