"""Restrict several models to the rows that all of them can use."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from betahat.design.partition import RowRange
from betahat.design.row_filter import RowPredicate
from betahat.design.sample import Sample
from betahat.design.spec import ModelSpec
from betahat.errors import BetahatError
from betahat.estimate import LeastSquaresEstimate
from betahat.estimators.pipeline import FitResult, refit_model
from betahat.formula.functions import STATEFUL_TRANSFORMS
from betahat.formula.nodes import Node
from betahat.kernels.arrays import Bools


def require_common_variables(specs: Sequence[ModelSpec]) -> list[ModelSpec]:
    """Return the specs, each requiring the variables of all of them."""
    expressions = dict.fromkeys(
        child for spec in specs for node in spec.iter_variables() for child in _list_stateless_expressions(node)
    )
    keys = [node for spec in specs for node in spec.list_group_variables()]
    keys += [node.args[0] for node in expressions if node.is_call_to("C", "factor")]
    required = tuple(node for node in expressions if not node.is_call_to("C", "factor", "event"))
    return [spec._replace(keys=tuple(dict.fromkeys(keys)), required=required) for spec in specs]


def refit_on_common_sample(results: Sequence[FitResult]) -> list[FitResult]:
    """Refit models of any estimator on the rows that have the variables of all of them."""
    specs = require_common_variables([result.estimate.spec for result in results])
    refits = list(map(refit_model, results, specs, strict=True))
    if len({refit.estimate.nobs for refit in refits}) > 1:
        raise BetahatError(
            "The models have no common sample, because they drop different rows as singletons or as perfectly "
            "predicted. Fit them separately to see those rows in the notes, and exclude them with a where condition."
        )
    return refits


def restrict_to_common_rows(
    batches: Sequence[Sequence[Sample]], estimates: Sequence[LeastSquaresEstimate]
) -> list[list[Sample]]:
    """Exclude the rows that some model dropped during its fit, such as singletons of its fixed effects."""
    estimates[0].sample.require_in_memory("A common sample for models that drop different singletons")
    used = np.logical_and.reduce([~np.isnan(estimate.compute_residuals()) for estimate in estimates])
    filters = (RowPredicate("not used by another model", partial(_slice_row_mask, used)),)
    return [[sample.replace_design(filters=filters) for sample in batch] for batch in batches]


def _slice_row_mask(used: Bools, rows: RowRange) -> Bools:
    return used[rows.row_slice]


def _list_stateless_expressions(node: Node) -> list[Node]:
    """Return the largest subexpressions that contain no stateful transform."""
    if any(child.is_call_to(*STATEFUL_TRANSFORMS) for child in node.iter_nodes()):
        return [child for argument in node.args for child in _list_stateless_expressions(argument)]
    return [node] if node.find_column_nodes() else []
