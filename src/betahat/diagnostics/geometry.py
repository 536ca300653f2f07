"""Least squares as a projection of y on the columns of X."""

from dataclasses import dataclass
from functools import cached_property, partial
from math import atan2, degrees, sqrt

import numpy as np
import polars as pl

from betahat.covariance.robust import LeverageFunction, build_leverage_function
from betahat.design.blocks import to_dense_block
from betahat.design.partition import RowRange
from betahat.diagnostics.collinearity import compute_unshifted_gram
from betahat.diagnostics.identities import check_identities
from betahat.diagnostics.projection import Projection
from betahat.display import Displayable, DisplaySection, format_significant
from betahat.errors import BetahatError, format_count, format_list
from betahat.estimate import LeastSquaresEstimate
from betahat.inference.row_values import (
    check_row_matrix_size,
    collect_row_weights,
    compute_row_values,
    list_kept_regressors,
    mask_used_rows,
)
from betahat.kernels.arrays import Floats
from betahat.linalg.block import Block


@dataclass(frozen=True, eq=False, repr=False)
class Geometry(Displayable):
    """The matrices, projections and sums of squares of a least squares fit, as returned by `Fit.geometry`.

    Arrays cover the rows used and the terms kept. With weights, norms and angles use the inner product a′Wb. With
    absorbed effects, X and y are the demeaned columns, so every attribute describes the within regression.
    """

    estimate: LeastSquaresEstimate
    """The estimate from which the attributes are computed."""

    @property
    def terms(self) -> list[str]:
        """The names of X's columns."""
        return [regressor.name for regressor in list_kept_regressors(self.estimate)]

    @property
    def X(self) -> Floats:
        """The design matrix, with a row for each row used and a column for each of `terms`."""
        check_row_matrix_size(self.estimate, len(self._columns), "The design matrix")
        return self._collect_columns(self._columns).T

    @property
    def y(self) -> Floats:
        """The outcome, with an element for each row used."""
        values: Floats = self._collect_columns([self.estimate.outcome.column])[0]
        return values

    @property
    def weights(self) -> Floats:
        """The diagonal of W; ones if the fit has no weights."""
        return self._select_used_rows(collect_row_weights(self.estimate))

    @property
    def coefficients(self) -> Floats:
        """The coefficients β̂, in the order of `terms`."""
        return self.estimate.solution.coefficients[self._columns]

    @property
    def residuals(self) -> Floats:
        """The residuals, û = My."""
        return self._select_used_rows(self.estimate.compute_residuals())

    @property
    def fitted(self) -> Floats:
        """The fitted values, ŷ = Py."""
        return self.y - self.residuals

    @property
    def XtX(self) -> Floats:
        """The Gram matrix X′X; with weights, X′WX."""
        return compute_unshifted_gram(self.estimate)[np.ix_(self._columns, self._columns)]

    @property
    def Xty(self) -> Floats:
        """The cross-products X′y; with weights, X′Wy."""
        return compute_unshifted_gram(self.estimate)[self._columns, self.estimate.outcome.column]

    @property
    def P(self) -> Projection:
        """The hat matrix X(X′WX)⁻¹X′W, as an operator. For 2SLS it is the oblique projection X(X̂′WX)⁻¹X̂′W."""
        return Projection(self.estimate, is_complement=False)

    @property
    def M(self) -> Projection:
        """The annihilator matrix I − P, as an operator."""
        return Projection(self.estimate, is_complement=True)

    @property
    def leverage(self) -> Floats:
        """The diagonal of P. With frequency weights, the leverage of one replicate of each row."""
        if self.estimate.is_instrumented:
            raise BetahatError("Leverage belongs to least squares, not to 2SLS. Look at that of fit.first_stages().")
        map_function = partial(_compute_block_leverage, build_leverage_function(self.estimate._replace(effects=None)))
        return self._select_used_rows(compute_row_values(self.estimate, map_function))

    @property
    def ss_total(self) -> float:
        """The total sum of squares, Σ(y − ȳ)²; or Σy², if the regressors do not span a constant."""
        return self.estimate.solution.ss_total

    @property
    def ss_explained(self) -> float:
        """The explained sum of squares, Σ(ŷ − ȳ)²; or Σŷ² without a constant. For 2SLS, total minus residual."""
        return self.estimate.solution.ss_explained

    @property
    def ss_residual(self) -> float:
        """The residual sum of squares, Σû²."""
        return self.estimate.solution.ss_residual

    @property
    def angle(self) -> float | None:
        """The angle between centred y and centred ŷ, in radians. Its squared cosine is R².

        None for 2SLS and for a constant y.
        """
        if self.estimate.is_instrumented or not self.ss_total:
            return None
        return atan2(sqrt(self.ss_residual), sqrt(self.ss_explained))

    def check(self) -> pl.DataFrame:
        """Verify the identities of least squares numerically, on the rows.

        Returns:
            A row for each `identity`, with its relative `deviation` and whether it `holds` to 1e-8. If an identity
            does not apply to the fit, `holds` is null and `note` gives the reason.
        """
        return check_identities(self)

    def build_sections(self) -> list[DisplaySection]:
        rows = format_count(self.estimate.sample_statistics.used_count, "row")
        columns = format_count(len(self.terms), "column")
        within = ", once the fixed effects are taken out" if self.estimate.effects else ""
        total, explained, residual = map(format_significant, (self.ss_total, self.ss_explained, self.ss_residual))
        sections: list[DisplaySection] = [
            f"X has {rows} and {columns}: {format_list(self.terms)}{within}.",
            f"Sums of squares: total {total} = explained {explained} + residual {residual}.",
        ]
        if self.angle is not None:
            vectors = "y and ŷ" if self.estimate.solution.constant is None else "centred y and centred ŷ"
            name = "the within R²" if self.estimate.effects else "R²"
            sections.append(
                f"The angle between {vectors} is {format_significant(degrees(self.angle))}°. "
                f"Its squared cosine is {name} = {format_significant(self.ss_explained / self.ss_total)}."
            )
        return sections

    @cached_property
    def _columns(self) -> list[int]:
        return [regressor.column for regressor in list_kept_regressors(self.estimate)]

    def _collect_columns(self, columns: list[int]) -> Floats:
        values: Floats = self.estimate.concatenate_blocks(partial(_select_block_columns, columns))
        return values

    def _select_used_rows(self, values: Floats) -> Floats:
        return values[mask_used_rows(self.estimate)] if self.estimate.sample_statistics.dropped else values


def _select_block_columns(columns: list[int], block: Block, _: RowRange) -> Floats:
    """Return the used rows of `columns`, where column 0 is the constant. The shape is (columns, rows)."""
    has_sparse_column = max(columns, default=0) > len(block.dense)
    dense_block = to_dense_block(block) if has_sparse_column else block
    all_columns = [np.ones(block.row_count), *dense_block.dense]
    selected = np.array([all_columns[column] for column in columns]).reshape(-1, block.row_count)
    values: Floats = block.select_used_rows(selected)
    return values


def _compute_block_leverage(compute_leverage: LeverageFunction, block: Block, _: Floats, rows: RowRange) -> Floats:
    return compute_leverage(block, rows)
