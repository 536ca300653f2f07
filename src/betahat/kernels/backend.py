"""The kernel protocol, and the selection of the backend that implements it.

Notation: `columns` are contiguous float64 vectors of equal length, and Z = [1, columns − shift]. The diagonal matrix S
multiplies each row z by its `scale` and by z′`residual_coefficients`, where these are not None. With the coefficients
of the residual, SZ holds the scores. A row whose `scale` is 0 contributes zeros, even if it holds NaN.

D is the matrix of fixed-effect dummies and slopes. A table has a row for each group of one term of D, and a column for
each variable.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Protocol

from betahat.kernels.arrays import Bools, Causes, Floats, Ints
from betahat.kernels.double_double import DoubleDouble
from betahat.kernels.numpy_backend import NumpyBackend
from betahat.kernels.types import BatchKernels, EffectTerm, LikelihoodKernels, RowBlock, ScanResult
lazy from betahat.kernels.numba_backend.backend import NumbaBackend

compile_from_rows = ContextVar("compile_from_rows", default=40_000)
"""The row count from which kernels are compiled. Below it, NumPy finishes in a few milliseconds."""
COMPILE_FROM_COLUMNS = 300
"""The column count from which double-double elimination uses Numba."""
MIN_THREADED_VECTOR_ROWS = 1 << 17
"""Below this length, one operation on a vector takes less time than passing it to another thread."""


class KernelBackend(Protocol):
    """Every loop over rows. Backends are stateless, hashable and picklable."""

    @property
    def is_compiled(self) -> bool:
        """Whether all kernels are compiled. They then tile for the cache, and favor large blocks and threads."""

    @property
    def outcome_count(self) -> int:
        """The number of leading columns among which a Gram matrix may omit the cross-products."""

    def skip_outcome_products(self, outcome_count: int) -> KernelBackend:
        """Return a backend whose Gram matrices may omit the cross-products among the first `outcome_count` columns."""

    def map_items[T, R](self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Apply `function` to each item, in parallel if the backend is compiled."""

    def prevent_blas_contention(self) -> AbstractContextManager[None]:
        """Limit BLAS to one thread if the backend is compiled: after a product, its threads would busy-wait."""

    def get_batch_kernels(self) -> BatchKernels | None:
        """Return the compiled kernels for batches of regressions, or None if the caller should use array operations."""

    def get_likelihood_kernels(self) -> LikelihoodKernels | None:
        """Return the compiled kernels for likelihoods, or None if the caller should use array operations."""

    # Validation and encoding

    def scan_columns(self, columns: Sequence[Floats], valid_masks: Sequence[Bools | None]) -> ScanResult:
        """Compute the checksum of `columns`, and find the rows with a missing or infinite value."""

    def scan_and_sum(
        self, columns: Sequence[Floats], valid_masks: Sequence[Bools | None], keep: Bools | None
    ) -> ScanResult:
        """Run `scan_columns` and, if the same pass can, compute the moments of the valid rows in `keep`."""

    def count_causes(self, causes: Causes, cause_count: int) -> Ints:
        """Count the occurrences of each code below `cause_count`. The count of code 0 is unspecified."""

    def truncate_integers(self, values: Ints, out: Ints) -> tuple[int, int]:
        """Write the low 32 bits of nonempty `values` to the int32 `out`, and return their minimum and maximum."""

    def factorize_values(self, values: Ints) -> tuple[Ints, int]:
        """Return a code from 0 for each 64-bit value, and the number of distinct values.

        Compiled kernels assign the codes in order of first appearance.
        """

    def factorize_pairs(
        self, first_codes: Ints, first_count: int, second_codes: Ints, second_count: int
    ) -> tuple[Ints, int]:
        """`factorize_values` for pairs of int32 codes below the given counts. Sorted `first_codes` are fastest."""

    # Products in float64

    def estimate_column_means(self, columns: Sequence[Floats], scale: Floats | None) -> Floats:
        """Estimate each column's mean from the first rows, with weights scale²."""

    def compute_gram(
        self, columns: Sequence[Floats], shift: Floats, scale: Floats | None, residual_coefficients: Floats | None
    ) -> Floats:
        """Return Z′S²Z."""

    def add_group_grams(
        self, columns: Sequence[Floats], shift: Floats, weights: Floats | None, codes: Ints, out: Floats
    ) -> None:
        """Add Z′WZ over the rows with code g to `out[g]`, for each group g."""

    def combine_columns(self, columns: Sequence[Floats], shift: Floats, coefficients: Floats) -> Floats:
        """Return Z @ coefficients."""

    def compute_quadratic_forms(self, columns: Sequence[Floats], shift: Floats, matrix: Floats) -> Floats:
        """Return z′ matrix z for each row z. `matrix` must be symmetric."""

    def scatter_rows(
        self,
        columns: Sequence[Floats],
        shift: Floats,
        scale: Floats | None,
        residual_coefficients: Floats | None,
        codes: Ints,
        out: Floats,
    ) -> None:
        """Add row i of SZ to the leading columns of `out[codes[i]]`, for each i."""

    # Many outcomes. `columns` are the K − 1 regressors of X after the constant, and then the m outcomes Y.

    def add_group_products(
        self, columns: Sequence[Floats], shift: Floats, weights: Floats | None, codes: Ints, out: Floats
    ) -> None:
        """Add X′W[X, Y] over the rows of each group to `out`. Rows of zero weight may hold any value.

        `out` has the shape (groups, lines, K, `CACHE_LINE_FLOATS`), where each line holds that many columns of [X, Y].
        The padding of the last line receives arbitrary values.
        """

    def sum_score_products(
        self, columns: Sequence[Floats], shift: Floats, scale: Floats | None, residual_coefficients: Floats
    ) -> Floats:
        """Return the upper triangle of Σ (scale × residual)² xx′ for each outcome, with shape (m, K (K + 1) / 2).

        The residuals are Y + X @ `residual_coefficients`′, which has the shape (m, K).
        """

    # Causal designs

    def sum_weighted_powers(self, x: Floats, weights: Floats, columns: Floats, size: int) -> tuple[Floats, Floats]:
        """Return Σ w xᵏ for k < 2 × `size`; and Σ w xᵏ y for k < `size` and each column y, as (size, columns).

        `columns` is contiguous, of shape (columns, rows). Only its first `len(x)` rows are used.
        """

    def compute_neighbor_residuals(self, positions: Floats, values: Floats) -> Floats:
        """Return √(J/(J + 1)) × (value − the mean of its J neighbours) for each row. `positions` must be ascending.

        The neighbours are the `NEIGHBOR_COUNT` nearest other rows, and every row that is tied with the farthest one.
        """

    def shuffle_values(self, values: Floats, first_indices: Ints, seeds: Ints) -> Floats:
        """Permute `values` within runs by inside-out Fisher-Yates, once for each of `seeds`.

        Element i's run starts at `first_indices[i]`. Both are int64, and the result has shape (seeds, values).
        """

    # Products in double-double

    def multiply_double_double(self, left: DoubleDouble, right: DoubleDouble) -> DoubleDouble:
        """Return the elementwise product of two vectors."""

    def compute_gram_double_double(self, block: RowBlock, scale: Floats | None) -> DoubleDouble:
        """Return Z′S²Z for the constant and the dense columns of `block`."""

    def scatter_double_double(
        self, block: RowBlock, scale: DoubleDouble, codes: Ints, group_count: int
    ) -> DoubleDouble:
        """Return the sums by group of the rows of SZ, for the constant and the dense columns of `block`."""

    def multiply_matrix_double_double(self, block: RowBlock, matrix: DoubleDouble) -> Floats:
        """Return (Z @ matrix)′ for all columns of `block`, rounded to float64 only at the end."""

    def subtract_outer_double_double(self, matrix: DoubleDouble, column: DoubleDouble, row: DoubleDouble) -> None:
        """Subtract the outer product of `column` and `row` from the trailing columns of `matrix`, in place."""

    # Fixed effects

    def get_table_width(self, column_count: int) -> int:
        """Return the number of columns of a table in this backend's layout, which may include padding."""

    def allocate_table(self, group_count: int, column_count: int) -> Floats:
        """Return a table of zeros with `get_table_width(column_count)` columns."""

    def sum_by_group(
        self, codes: Ints, values: Floats | None, group_count: int, factors: Floats | None = None
    ) -> Floats:
        """Return the sum of `values` × `factors` in each group. None stands for ones."""

    def subtract_term(self, values: Floats, term: EffectTerm, coefficients: Floats) -> Floats:
        """Return `values` minus the product of `term` with its `coefficients`, of which each group has one."""

    def is_nested(self, inner_codes: Ints, inner_count: int, outer_codes: Ints) -> bool:
        """Whether each inner code occurs with only one outer code, as a county does with a state."""

    def compute_column_products(self, left: Floats, right: Floats, row_weights: Floats | None) -> Floats:
        """Return the weighted inner product of each column of the table `left` with the same column of `right`."""

    def multiply_tables(self, left: Floats, right: Floats) -> Floats:
        """Return `left`′ `right`."""

    def update_direction(self, direction: Floats, residual: Floats, preconditioned: Floats, products: Floats) -> None:
        """Conjugate gradients: add the preconditioned residual z to β × `direction`, where β = r′z / `products`.

        `products` is then overwritten with r′z. Here and in `take_step`, a ratio is 0 unless its divisor is positive.
        """

    def take_step(self, solution: Floats, residual: Floats, direction: Floats, image: Floats, products: Floats) -> None:
        """Conjugate gradients: move by α × `direction`, where α = `products` / `direction`′`image`."""

    def accumulate_group_sums(
        self,
        columns: Sequence[Floats],
        shift: Floats,
        scale: Floats | None,
        terms: Sequence[EffectTerm],
        tables: Sequence[Floats],
    ) -> None:
        """Add D′ diag(scale) (columns − shift) to `tables`, which has one table for each of `terms`."""

    def subtract_effects(
        self, columns: Sequence[Floats], shift: Floats, terms: Sequence[EffectTerm], tables: Sequence[Floats]
    ) -> Floats:
        """Return (columns − shift − D @ tables)′, with shape (columns, rows)."""

    def add_within_scores(
        self,
        columns: Sequence[Floats],
        shift: Floats,
        terms: Sequence[EffectTerm],
        tables: Sequence[Floats],
        weights: Floats | None,
        residual_coefficients: Floats,
        codes: Ints,
        out: Floats,
    ) -> None:
        """Add weight × z′`residual_coefficients` × z to `out[codes[i]]`, for each row z of `subtract_effects`.

        `out` has the width of `tables`, and its padding receives arbitrary values.
        """

    def remove_singletons(self, codes: Sequence[Ints], counts: Sequence[Floats], keep: Bools) -> None:
        """Clear `keep` for each row in a group whose count is 1, repeatedly, and decrement `counts` in place.

        `codes` and `counts` have one array for each effect. Each group tracks the sum of its row indices, which is
        the index of its last row once its count is 1. No search is needed, so the total time is linear.
        """

    def find_components(self, first_codes: Ints, second_codes: Ints, offset: int, node_count: int) -> Ints:
        """Label each node with the lowest node of its connected component.

        Edge i joins the nodes `first_codes[i]` and `second_codes[i] + offset`.
        """


NUMPY_BACKEND: KernelBackend = NumpyBackend()


def select_backend(row_count: int, *, require_numba: bool = False) -> KernelBackend:
    """Select the backend for a pass over `row_count` rows.

    The backends round differently. The choice therefore never depends on whether a kernel is already cached or on any
    timing, so that the same call always gives the same digits.

    Args:
        row_count: The number of rows that the kernels will process.
        require_numba: Select Numba at any size, as for a stream, whose length is unknown.
    """
    return NumbaBackend() if require_numba or row_count >= compile_from_rows.get() else NUMPY_BACKEND


def map_vectors[T, R](kernels: KernelBackend, function: Callable[[T], R], items: Sequence[T], length: int) -> list[R]:
    """`kernels.map_items` for a `function` that makes about one pass over a vector of `length` rows."""
    return (kernels if length >= MIN_THREADED_VECTOR_ROWS else NUMPY_BACKEND).map_items(function, items)


def select_elimination_backend(column_count: int) -> KernelBackend:
    """Select the backend for double-double elimination, whose cost depends on `column_count` and not on the rows."""
    return NumbaBackend() if column_count >= COMPILE_FROM_COLUMNS else NUMPY_BACKEND
