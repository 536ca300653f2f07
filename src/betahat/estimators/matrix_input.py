"""Arrays as a model: X exactly as given, with no intercept added."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import polars as pl

from betahat.errors import BetahatError, format_count
from betahat.estimate import Estimate, LeastSquaresEstimate
from betahat.formula.nodes import quote_column_name
from betahat.io.frames import as_column, wrap_in_memory_data
from betahat.io.source import Source


def split_matrix_columns(matrix: Any, names: Iterable[str] | None) -> dict[str, Any]:
    """The columns of an array or a frame, without a copy."""
    frame = wrap_in_memory_data(matrix)
    columns = [*map(frame.get_column, frame.names)] if frame else _split_array_columns(matrix)
    if names is None:
        names = frame.names if frame else [f"x{j + 1}" for j in range(len(columns))]
    names = [names] if isinstance(names, str) else [*map(str, names)]
    if not len(set(names)) == len(names) == len(columns) > 0:
        raise BetahatError(
            f"X has {format_count(len(columns), 'column')}, but there are {format_count(len(set(names)), 'name')}."
        )
    return {name: _require_numeric_column(name, column) for name, column in zip(names, columns, strict=True)}


def _split_array_columns(matrix: Any) -> list[Any]:
    if hasattr(matrix, "toarray"):
        raise BetahatError("X is sparse. Pass X.toarray(), or absorb its dummies with ols: y ~ x | firm.")
    try:
        array = matrix if isinstance(matrix, np.ma.MaskedArray) else np.asarray(matrix)
        array = array if array.dtype.kind in "fiub" else array.astype(object).astype(np.float64)
    except (TypeError, ValueError) as error:
        raise BetahatError(f"X must be a rectangle of numbers: {error}.") from None
    if array.ndim not in (1, 2):
        raise BetahatError(f"X must have one or two dimensions, not {array.ndim}.")
    return [as_column("X", column) for column in np.atleast_2d(array.T)]


def _require_numeric_column(name: str, column: Any) -> Any:
    """A formula would make dummies of anything else, and with no intercept even a boolean would become two."""
    if isinstance(column, np.ndarray):
        return column.view(np.uint8) if column.dtype.kind == "b" else column
    if isinstance(column.dtype, pl.Boolean | pl.Null):
        return column.cast(pl.UInt8)
    if not column.dtype.is_numeric():
        raise BetahatError(
            f"X must hold numbers, and its column {name!r} does not. For factors, use ols and a formula."
        )
    return column


def find_constant_column(columns: dict[str, Any]) -> str | None:
    """A column of ones is fitted as the intercept, which lets the other columns be centred."""
    return next((name for name, column in columns.items() if len(column) and column[0] == 1 and _is_ones(column)), None)


def build_matrix_formula(outcome: str, names: Sequence[str], constant_name: str | None) -> str:
    return f"{quote_column_name(outcome)} ~ " + " + ".join(
        ["0" if constant_name is None else "1", *(quote_column_name(n) for n in names if n != constant_name)]
    )


def restore_column_order(
    estimate: LeastSquaresEstimate, names: Sequence[str], constant_name: str | None
) -> LeastSquaresEstimate:
    named = {constant_name if item.column == 0 else item.term[0].value: item for item in estimate.regressors}
    return estimate._replace(regressors=tuple(named[name]._replace(name=name) for name in names))


def label_matrix_columns(estimate: Estimate, matrix: Any) -> dict[str, Any]:
    """New rows of X, for prediction."""
    regressors = estimate.regressors
    if any(
        item.name == "(Intercept)" or item.levels or [n.label for n, _ in item.powers] not in ([], [item.name])
        for item in regressors
    ):
        raise BetahatError('Name the new data\'s columns: pass a data frame or a dict, such as {"x": [1, 2]}.')
    one_row = len(regressors) > 1 and np.size(matrix[:1]) == 1 and np.ndim(matrix[0]) == 0
    return split_matrix_columns([matrix] if one_row else matrix, [item.name for item in regressors])


def check_constant_column(estimate: Estimate, source: Source) -> None:
    """A column of ones was fitted as the intercept, so other values in it would go unseen."""
    for name in (item.name for item in estimate.regressors if item.column == 0):
        if name in source.names and not _is_ones(source.read_frame([name])[name]):
            raise BetahatError(f"{name} was all ones in the fit, and must be so in the new rows.")


def _is_ones(column: Any) -> bool:
    return bool((np.asarray(column) == 1).all())
