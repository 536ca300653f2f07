"""Argument and result types that the backends share."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from betahat.kernels.arrays import Bools, Causes, Floats, Ints
from betahat.kernels.double_double import DoubleDouble

MAX_EXPONENT = 200.0
"""A linear predictor is clipped to this magnitude inside exponentials, so that no working weight underflows."""
MAX_WORKING_RESIDUAL = 1e9
"""The information of a mispredicted outlier is raised to keep to this limit, so that the row cannot dominate the norms
to which tolerances are relative. Its score is unchanged."""


class ScanResult(NamedTuple):
    """The result of the first pass over a block's columns."""

    checksum: int
    causes: Causes | None
    """For a row whose first invalid column is j: 2j + 1 if missing, 2j + 2 if infinite. None if all rows are valid."""
    shift: Floats | None = None
    """Approximate column means, if the pass computed moments."""
    gram: Floats | None = None
    """Z′Z over the valid rows, if the pass computed moments."""


class EffectTerm(NamedTuple):
    """Columns of the fixed-effect matrix D with one nonzero per row: `values[i]`, or 1, in column `codes[i]`."""

    codes: Ints
    values: Floats | None = None


class SparseColumns(Protocol):
    """Columns of Z with at most one nonzero per row, which is in column `codes[i]`."""

    @property
    def codes(self) -> Ints: ...

    @property
    def double_double_values(self) -> DoubleDouble: ...


class RowBlock(Protocol):
    """The members of a block of rows of Z = [1, dense − shift, sparse] that kernels read."""

    @property
    def dense(self) -> Sequence[Floats]: ...

    @property
    def shift(self) -> Floats: ...

    @property
    def keep(self) -> Bools | None: ...

    @property
    def weights(self) -> Floats | None: ...

    @property
    def row_count(self) -> int: ...

    @property
    def column_count(self) -> int: ...

    def get_low_parts(self) -> Sequence[Floats | None]:
        """Return the low-order double-double component of each dense column, or None where it is zero."""

    def iter_sparse_terms(self) -> Iterator[tuple[slice, SparseColumns]]:
        """Yield each sparse term with its slice of the columns of Z."""


class LikelihoodKernels(Protocol):
    """Row kernels for generalized linear models."""

    def add_effect_values(self, terms: Sequence[EffectTerm], coefficients: Sequence[Floats], out: Floats) -> None:
        """Add D @ `coefficients` to `out`. There is one vector of coefficients for each of `terms`."""

    def compute_working_values(
        self, link: str, outcome: Floats, eta: Floats, weights: Floats | None, residuals: Floats, information: Floats
    ) -> float:
        """Fill in the working `residuals` and `information`, and return the log-likelihood without its constants.

        `link` is "log" or "logit". `outcome` and `eta` must be finite, also where a weight is 0.
        """


class WindowRows(Protocol):
    """Window b has the rows `order[starts[b]:stops[b]]`, and its sums start from `order[anchors[b]]`."""

    @property
    def order(self) -> Ints: ...

    @property
    def starts(self) -> Ints: ...

    @property
    def anchors(self) -> Ints: ...

    @property
    def stops(self) -> Ints: ...


class FitLimits(NamedTuple):
    """The conditions under which a float64 fit is accepted. `linalg.error_bounds` defines the amplifications."""

    min_obs: int
    max_amplification: float
    max_input_amplification: float
    min_sum_of_squares: float
    max_sum_of_squares: float


class BatchKernels(Protocol):
    """Float64 kernels for a batch of regressions. The last axis of `shift`, `gram` and the results is the batch."""

    def compute_range_grams(self, block: RowBlock, order: Ints, starts: Ints, stops: Ints, shift: Floats) -> Floats:
        """Return Z′WZ over the rows `order[starts[b]:stops[b]]` of a dense block, for each regression b.

        `shift` has shape (columns − 1, batch), and the result (columns, columns, batch).
        """

    def compute_window_grams(
        self, columns: Floats, scale: Floats, starts: Ints, anchors: Ints, stops: Ints, shift: Floats
    ) -> Floats:
        """Return Z′S²Z over the rows `starts[b]:stops[b]`, for each rolling window b.

        Consecutive windows that share an anchor row also share their shift. Each of their sums is a cumulative sum
        backward from the anchor plus one forward from it, so nothing is subtracted and nothing cancels.

        Args:
            columns: Z′ before the shift, with shape (columns, rows).
            scale: The diagonal of S.
            starts: Each window's first row, nondecreasing.
            anchors: Row indices with `starts <= anchors <= stops`.
            stops: One past each window's last row, nondecreasing.
            shift: Shape (columns − 1, batch).
        """

    def fit_windows(
        self,
        columns: Sequence[Floats],
        weights: Floats | None,
        windows: WindowRows,
        nobs: Ints,
        limits: FitLimits,
        first_output: int,
        out: Floats,
    ) -> None:
        """Regress the last of `columns` on a constant and the others, in each window, with classical standard errors.

        Window b fills `out[:, first_output + b]` with the estimates, the standard errors, the residual degrees of
        freedom, F, the total, explained and residual sums of squares, and the outcome's mean. All of them are NaN if
        the window is outside `limits`, as it is if it has a collinear column or a perfect fit.
        """

    def orthonormalize_batch(self, gram: Floats, columns: Ints, regressor_count: int) -> Floats:
        """Run Gaussian elimination on each Gram matrix, and return the coefficients of an orthonormal basis.

        Args:
            gram: Shape (k, k, batch), for at least 8 regressions.
            columns: The permutation of the k columns, regressors first.
            regressor_count: The number of columns to eliminate. Those that are all zeros are dropped.

        Returns:
            Shape (k, k, batch). A regressor's column holds the coefficients of its basis vector. Each later column
            holds the coefficients of its residual in the regressors' rows, and residual cross-products below them.
        """
