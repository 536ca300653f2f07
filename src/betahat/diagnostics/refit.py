"""Auxiliary regressions on the rows of a fit, with additional columns that were computed from it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from betahat.design.plan import build_term_plan
from betahat.design.sample import Design, Sample
from betahat.estimate import LeastSquaresEstimate
from betahat.estimators.least_squares import LeastSquares
from betahat.estimators.pipeline import FitResult
from betahat.formula.nodes import Node, build_column_node
from betahat.io.columns import Column, ColumnTable
from betahat.kernels.arrays import Floats
from betahat.kernels.backend import select_backend


def make_synthetic_column(name: str) -> Node:
    """Return a column node whose name starts with NUL, so that it cannot collide with a column of the data."""
    return build_column_node(f"\0{name}")


def refit_with_columns(
    result: FitResult,
    columns: Mapping[Node, Floats],
    weights: Node | None = None,
    *,
    singletons: str | None = None,
    **formula_changes: Any,
) -> LeastSquaresEstimate:
    """Solve a modified version of a least squares model on the same data.

    Args:
        result: The original fit, whose data are in memory.
        columns: The values of each synthetic column, one for each input row. NaN excludes a row.
        weights: Analytic weights that replace those of the fit.
        singletons: Overrides the fit's option of that name.
        **formula_changes: New values for fields of the parsed formula, such as `terms`.
    """
    sample = result.least_squares.sample
    design = sample.design
    spec = design.spec._replace(formula=replace(design.spec.formula, **formula_changes))
    if weights is not None:
        spec = spec._replace(weights=weights, has_frequency_weights=False)
    added_columns = {node.value: Column(np.ascontiguousarray(values)) for node, values in columns.items()}
    added_kinds = [(name, "number") for name in added_columns]
    plan = build_term_plan(spec.formula, (*design.plan.kinds, *added_kinds))
    partition = sample.partition.with_columns(ColumnTable(added_columns, sample.partition.row_count), spec.panel)
    estimator = LeastSquares(singletons) if singletons else result.least_squares_estimator
    kernels = select_backend(partition.row_count, require_numba=design.kernels.is_compiled)
    return estimator.solve_sample(Sample(Design(spec, plan, kernels), sample.source, partition))
