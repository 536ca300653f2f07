"""Per-row values of a fit, aligned with the input's rows and NaN where a row was not used; and its kept terms."""

from collections.abc import Callable
from functools import partial
from operator import add
from threading import Lock

import numpy as np

from betahat import limits
from betahat.design.layout import Regressor
from betahat.design.partition import RowRange
from betahat.errors import BetahatError, UnknownNameError, suggest_choice
from betahat.estimate import AnyEstimate, Estimate, LeastSquaresEstimate, iter_residual_blocks
from betahat.kernels.arrays import Bools, Floats
from betahat.linalg.block import Block
from betahat.linalg.solution import LeastSquaresSolution

MAX_CONCATENATED_ROWS = 10_000
"""With more rows in memory, blocks write into one array, because concatenating them would double the memory."""

type RowFunction = Callable[[Block, Floats, RowRange], Floats]
"""Maps a block from `iter_residual_blocks`, its residuals and its rows to an array whose last axis is those rows."""


def compute_row_values(estimate: LeastSquaresEstimate, row_function: RowFunction) -> Floats:
    """Apply `row_function` to every block, and join the results along their last axis."""
    solution = estimate.solution
    row_count = estimate.sample_statistics.row_count
    compute_block_values = partial(_apply_row_function, solution, row_function)
    if estimate.sample.source.is_streamed or row_count <= MAX_CONCATENATED_ROWS:
        concatenated: Floats = estimate.concatenate_blocks(compute_block_values)
        return concatenated
    output: Floats | None = None
    allocation_lock = Lock()

    def write_block(block: Block, rows: RowRange) -> int:
        nonlocal output
        values = compute_block_values(block, rows)
        with allocation_lock:  # the first block to finish determines the leading dimensions
            if output is None:
                output = np.empty((*values.shape[:-1], row_count))
        output[..., block.row_slice] = values
        return block.row_count

    estimate.sample.reduce_blocks(write_block, add, solution.shift, solution.is_double_double)
    assert output is not None
    return output


def collect_row_weights(estimate: LeastSquaresEstimate) -> Floats:
    """Return the weight of each row used, which is 1 in an unweighted fit."""
    weights: Floats = estimate.concatenate_blocks(_extract_block_weights)
    return weights


def mask_used_rows(estimate: LeastSquaresEstimate) -> Bools:
    return ~np.isnan(collect_row_weights(estimate))


def whiten_values(has_frequency_weights: bool, block: Block, values: Floats) -> Floats:
    """Multiply `values` by the square roots of any analytic weights, which makes the errors homoskedastic."""
    return values if has_frequency_weights or block.weights is None else values * np.sqrt(block.weights)


def list_kept_regressors(estimate: Estimate | LeastSquaresEstimate) -> list[Regressor]:
    """Return the regressors that were not dropped, in the order of the output."""
    kept_columns = set(estimate.solution.kept.tolist())
    return [regressor for regressor in estimate.regressors if regressor.column in kept_columns]


def find_kept_regressor(estimate: Estimate | LeastSquaresEstimate, term: str) -> Regressor:
    """Return the regressor named `term`. Raises BetahatError if there is none, or if it was dropped."""
    regressors_by_name = {regressor.name: regressor for regressor in estimate.regressors}
    if not isinstance(term, str) or term not in regressors_by_name:
        raise UnknownNameError(f"There is no term {term!r}. {suggest_choice(str(term), regressors_by_name)}")
    regressor = regressors_by_name[term]
    if regressor.column not in estimate.solution.kept:
        raise BetahatError(f"{term} was dropped from the fit, so it has no coefficient. The fit's notes say why.")
    return regressor


def check_row_matrix_size(estimate: AnyEstimate, column_count: int, matrix_name: str) -> None:
    """Raise BetahatError if a matrix with a row for each input row and `column_count` columns is too large."""
    row_count = estimate.sample_statistics.row_count
    if row_count * column_count > limits.ROW_ELEMENTS:
        raise BetahatError(
            f"{matrix_name} would hold {row_count:,} × {column_count:,} numbers; the limit is {limits.ROW_ELEMENTS:,}. "
            "Fit fewer rows or fewer terms."
        )


def _apply_row_function(
    solution: LeastSquaresSolution, row_function: RowFunction, block: Block, rows: RowRange
) -> Floats:
    chunk_values = [
        chunk.fill_excluded_rows(row_function(chunk, residuals, rows), np.nan)
        for chunk, residuals in iter_residual_blocks(block, solution)
    ]
    return chunk_values[0] if len(chunk_values) == 1 else np.concatenate(chunk_values, axis=-1)


def _extract_block_weights(block: Block, _: RowRange) -> Floats:
    return block.fill_excluded_rows(block.apply_weights(np.ones(block.row_count)), np.nan)
