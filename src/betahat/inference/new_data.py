"""Build blocks of Z for new data, with the encodings of the fit."""

from collections.abc import Iterator
from dataclasses import replace
from operator import add

import numpy as np

from betahat.design.blocks import build_block, to_dense_block
from betahat.design.layout import ColumnGroup, Regressor
from betahat.design.partition import PanelSpec, Partition, RowRange
from betahat.design.row_filter import FilteredBlock, RowFilter
from betahat.design.sample import BlockFunction, Design, Sample
from betahat.design.spec import ModelSpec, bind_time_unit, build_column_request, check_column_names, has_lags
from betahat.errors import BetahatError
from betahat.estimate import Estimate, LeastSquaresEstimate
from betahat.estimators.matrix_input import check_constant_column
from betahat.formula.model import CONSTANT_OUTCOME
from betahat.formula.nodes import Node
from betahat.inference.estimability import (
    COLLINEARITY_TOLERANCE,
    EXACT_TOLERANCE,
    compute_alias_residual,
    compute_standard_deviations,
    compute_value_errors,
    is_exact_alias,
)
from betahat.io.columns import ColumnTable
from betahat.io.frames import InMemorySource
from betahat.io.source import ColumnRequest, Source
from betahat.kernels.arrays import Bools, Floats
from betahat.kernels.backend import select_backend
from betahat.linalg.block import Block

RESIDUAL_MULTIPLE = 10
"""A row may violate an inexact alias by this multiple of its root mean square residual in the fitted data."""


def detach_estimate_data(estimate: Estimate) -> Estimate:
    """Return `estimate` without its data, so that it can be sent to workers."""
    return estimate.replace_sample(estimate.sample._replace(source=None, partition=None))  # type: ignore[arg-type]


def get_interval_weights(estimate: Estimate | LeastSquaresEstimate, interval: str | None) -> Node | None:
    """Return the weights that divide a new outcome's variance. Frequency weights count rows, so they do not."""
    return estimate.spec.weights if interval == "prediction" and not estimate.spec.has_frequency_weights else None


def build_prediction_spec(estimate: Estimate | LeastSquaresEstimate, interval: str | None) -> ModelSpec:
    """Return a specification with only the regressors, the effects, the offset and any weights for `interval`."""
    terms = tuple(dict.fromkeys(regressor.term for regressor in estimate.regressors if regressor.term))
    # The outcome is loaded but never filtered, so a row without a weight keeps its fitted value.
    outcome = get_interval_weights(estimate, interval) or CONSTANT_OUTCOME
    formula = replace(estimate.spec.formula, outcome=outcome, terms=terms, endogenous=(), instruments=())
    spec = ModelSpec(formula, offset=estimate.spec.offset)
    if has_lags(spec.iter_variables()):
        return spec._replace(panel=estimate.spec.panel)
    return spec


def load_prediction_sample(estimate: Estimate, source: Source, interval: str | None) -> Sample:
    """Load the columns of `source` that a prediction needs, as a sample with the design of `estimate`."""
    design = estimate.sample.design
    spec = bind_time_unit(build_prediction_spec(estimate, interval), source)
    request = build_column_request(spec)
    if weights := get_interval_weights(estimate, interval):
        _check_weight_columns(weights, source)
    check_column_names(spec, request, source)
    check_constant_column(estimate, source)
    table = load_new_table(design, source, request)
    kernels = select_backend(table.row_count, require_numba=source.is_streamed)
    design = design._replace(spec=spec, kernels=kernels, filters=(), transform=None, working_model=None)
    sample = Sample(design, source, Partition(table, spec.panel))
    if spec.panel != PanelSpec():
        sample.require_in_memory("A lag")
    return sample


def load_new_table(design: Design, source: Source, request: ColumnRequest) -> ColumnTable:
    # A column that was text in the fit stays text, even if all its new values look like numbers.
    text_columns = {name for name, kind in design.plan.kinds if kind == "text"}
    table = source.load_table({name: "key" if name in text_columns else role for name, role in request.items()})
    # The order of the levels comes from the fit's encodings, not from the new data.
    return table._replace(columns={name: column._replace(ordered=False) for name, column in table.columns.items()})


def _check_weight_columns(weights: Node, source: Source) -> None:
    names = [*source.names, *source.index_names] if isinstance(source, InMemorySource) else source.names
    for column in weights.find_column_nodes():
        if column.value not in names:
            raise BetahatError(
                f"A prediction interval needs each row's weight, because the fit has weights={weights.label}, but "
                f'the new data have no column {column.value!r}. Add the column, or use interval="confidence".'
            )


def map_new_rows(estimate: Estimate, sample: Sample, map_block: BlockFunction[Floats]) -> Floats:
    """Concatenate the results of `map_block` over a sample from `load_prediction_sample`.

    The columns of Z that are not regressors, such as the outcome, are zero in its blocks.
    """
    design = sample.design
    solution = estimate.solution
    regressors = estimate.regressors
    regressor_atoms = [atom for regressor in regressors for atom, _ in regressor.powers]
    absorbed_slopes = [slope for effect in design.spec.formula.absorbed for slope in effect.slopes]
    atoms = list(dict.fromkeys([*regressor_atoms, *absorbed_slopes]))
    factors = list(dict.fromkeys(factor for regressor in regressors for factor, _ in regressor.levels))
    layout = design.layout._replace(
        dense=tuple(_restrict_to_factors(group, factors) for group in design.layout.dense),
        sparse=tuple(_restrict_to_factors(group, factors) for group in design.layout.sparse),
    )
    unused_columns = set(range(1, layout.column_count)) - {regressor.column for regressor in regressors}
    has_fixed_effects = estimate.effects is not None

    def build_prediction_block(filtered: FilteredBlock) -> Block:
        zeros = np.zeros(filtered.rows.row_count)
        values_by_atom = dict(zip(atoms, filtered.values, strict=True))
        filtered = filtered._replace(values=[values_by_atom.get(atom, zeros) for atom in design.plan.atoms])
        block = build_block(layout, filtered, design.kernels, solution.shift, solution.is_double_double)
        if has_fixed_effects:
            block = to_dense_block(block)
        dense = [zeros if column in unused_columns else values for column, values in enumerate(block.dense, 1)]
        low = [None if column in unused_columns else values for column, values in enumerate(block.low, 1)]
        return block._replace(dense=dense, low=low)

    def map_blocks(filtered_blocks: Iterator[FilteredBlock]) -> list[Floats]:
        return [map_block(build_prediction_block(filtered), filtered.rows) for filtered in filtered_blocks]

    row_filter = RowFilter(atoms, [*factors, *design.spec.list_group_variables(), *design.spec.list_required_values()])
    arrays, _ = sample.map_reduce(map_blocks, add, row_filter=row_filter)
    return np.concatenate(arrays, axis=-1)


def _restrict_to_factors(group: ColumnGroup, factors: list[Node]) -> ColumnGroup:
    """Replace a group that needs another factor by a placeholder. It holds instruments, which no prediction reads."""
    return group if all(factor in factors for factor, _ in group.factors) else ColumnGroup((), (), group.column_count)


def _iter_alias_tolerances(estimate: Estimate, block: Block) -> Iterator[tuple[Regressor, Floats, Floats]]:
    """Yield each dropped term, its alias, and the residual that each row of `block` may have in it."""
    aliases = estimate.solution.aliases
    if not aliases:
        return
    deviations = compute_standard_deviations(estimate)
    unshifted = block._replace(shift=0 * block.shift)
    means = estimate.means[1 : 1 + len(block.dense)]
    distances = unshifted._replace(dense=list(np.abs(np.array(block.dense) - means[:, None])))
    errors = unshifted._replace(
        dense=list(map(compute_value_errors, block.dense)),
        sparse=[term._replace(values=compute_value_errors(term.values)) for term in block.sparse],
    )
    for regressor in estimate.regressors:
        if (alias := aliases.get(regressor.column)) is None:
            continue
        magnitudes = np.abs(alias)
        scales = np.abs(distances.combine_columns(magnitudes)) + magnitudes @ deviations
        tolerances = errors.combine_columns(np.append(0, magnitudes[1:]))
        if is_exact_alias(estimate, alias, deviations):
            tolerances += EXACT_TOLERANCE * scales
        else:
            tolerances += COLLINEARITY_TOLERANCE * scales + RESIDUAL_MULTIPLE * compute_alias_residual(estimate, alias)
        yield regressor, alias, tolerances


def mask_inestimable_rows(estimate: Estimate, block: Block, rows: RowRange, is_strict: bool) -> Bools:
    """Mark the rows that violate a collinearity of the fitted data. If `is_strict`, raise BetahatError for them."""
    is_inestimable = np.zeros(block.row_count, np.bool_)
    for regressor, alias, tolerances in _iter_alias_tolerances(estimate, block):
        residuals = block.combine_columns(alias)
        if estimate.effects:
            residuals -= block.fill_excluded_rows(estimate.effects.predict_effects(alias, rows, block.keep, is_strict))
        is_violated = np.abs(residuals) > tolerances
        is_inestimable |= is_violated
        if is_strict and is_violated.any():
            row_number = block.start + int(is_violated.argmax()) + 1
            cause = "collinear with the fixed effects" if estimate.effects else "collinear"
            raise BetahatError(
                f"Row {row_number:,} cannot be predicted: {regressor.name} was dropped as {cause}, and this row "
                "violates that relation, so its prediction is not identified. Correct the row, or remove the term "
                "from the formula."
            )
    return is_inestimable
