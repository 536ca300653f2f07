"""A joint sample holds the columns of several models, so that one pass serves them all."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from operator import or_

import numpy as np

from betahat.design.encoding import build_partial_row_filter, fit_encodings, select_encodings
from betahat.design.evaluate import evaluate_expression
from betahat.design.layout import INTERCEPT, ColumnGroup, ColumnLayout, build_column_layout, compute_degrees
from betahat.design.plan import TermPlan, build_term_plan
from betahat.design.row_filter import FilteredBlock, RowFilter
from betahat.design.sample import Sample, load_sample
from betahat.design.spec import ModelSpec, build_column_request
from betahat.formula.functions import STATEFUL_TRANSFORMS
from betahat.formula.nodes import Node
from betahat.formula.terms import Term
from betahat.io.source import Source
from betahat.kernels.arrays import Ints


def load_joint_samples(specs: Sequence[ModelSpec], source: Source) -> list[Sample]:
    """Return a sample for each model, all on one partition. `specs` may differ only in their outcomes and terms."""
    joint_sample = load_sample(_build_joint_spec(specs), source)
    kinds = dict(joint_sample.design.plan.kinds)
    samples = []
    for spec in specs:
        plan = build_term_plan(spec.formula, tuple((name, kinds[name]) for name in build_column_request(spec)))
        samples.append(joint_sample.replace_design(spec=spec, plan=plan, layout=None))
    return samples


def merge_samples(samples: Sequence[Sample]) -> Sample:
    """Return the joint sample of the rows that every model can use, without encodings."""
    plans = [sample.design.plan for sample in samples]
    atoms = tuple(dict.fromkeys(atom for plan in plans for atom in plan.atoms))
    factors = tuple(dict.fromkeys(factor for plan in plans for factor in plan.factors))
    spec = _build_joint_spec([sample.design.spec for sample in samples])
    return samples[0].replace_design(spec=spec, plan=replace(plans[0], atoms=atoms, factors=factors))


def fit_joint_encodings(samples: Sequence[Sample], joint_sample: Sample) -> Sample:
    """`fit_encodings` for a joint sample. Its layout has each distinct column group of the models once."""
    joint_sample = fit_encodings(joint_sample)
    joint_design = joint_sample.design
    layouts = [build_column_layout(sample.design.plan, joint_design.encodings) for sample in samples]
    groups_by_model = [
        _reindex_column_groups(sample.design.plan, layout, joint_design.plan)
        for sample, layout in zip(samples, layouts, strict=True)
    ]
    distinct_groups = dict.fromkeys(group for groups in groups_by_model for group in groups)
    dense = tuple(group for group in distinct_groups if not group.is_sparse)
    sparse = tuple(group for group in distinct_groups if group.is_sparse)

    by_column = {}
    for groups, layout in zip(groups_by_model, layouts, strict=True):
        joint_columns = _find_joint_columns(dense + sparse, groups).tolist()
        for column, regressor in zip(joint_columns, layout.list_columns(), strict=True):
            by_column[column] = regressor._replace(column=column)
    column_count = len(by_column)
    outcome, *regressors = (by_column[column] for column in range(1, column_count))
    degrees = compute_degrees((outcome, *regressors), column_count)
    roles = layouts[0].roles._replace(regressors=np.arange(2, column_count), instruments=None, degrees=degrees)
    joint_layout = ColumnLayout(outcome, (INTERCEPT, *regressors), (), (), dense, sparse, roles)
    return joint_sample.replace_design(layout=joint_layout)


def extract_model_sample(joint_sample: Sample, sample: Sample) -> tuple[Sample, Ints]:
    """Return a model's `sample` with the joint encodings, and the index of each of its columns in the joint Z."""
    design = sample.design
    joint_design = joint_sample.design
    encodings = select_encodings(design.plan, design.spec, joint_design.encodings)
    layout = build_column_layout(design.plan, encodings)
    groups = _reindex_column_groups(design.plan, layout, joint_design.plan)
    columns = _find_joint_columns(joint_design.layout.dense + joint_design.layout.sparse, groups)
    return sample.replace_design(encodings=encodings, layout=layout), columns


def list_required_expressions(sample: Sample) -> list[Node]:
    """The expressions that must have a value for a row to be used."""
    row_filter = build_partial_row_filter(sample)
    return [*row_filter.finite, *row_filter.present]


def find_incomplete_expressions(joint_sample: Sample) -> set[Node]:
    """The required expressions that are missing or infinite in some row."""
    find_in_blocks = partial(_find_incomplete_nodes, list_required_expressions(joint_sample))
    incomplete: set[Node]
    incomplete, _ = joint_sample.map_reduce(find_in_blocks, or_, row_filter=RowFilter((), ()))
    return incomplete


def has_data_dependent_rows(spec: ModelSpec) -> bool:
    """Whether the rows used depend on the parameters of a transform, as those of log(scale(x)) do."""
    arguments = (argument for variable in spec.iter_variables() for argument in variable.unwrapped.args)
    return any(node.is_call_to(*STATEFUL_TRANSFORMS) for argument in arguments for node in argument.iter_nodes())


def _find_incomplete_nodes(nodes: Sequence[Node], blocks: Iterator[FilteredBlock]) -> set[Node]:
    incomplete: set[Node] = set()
    for block in blocks:
        keep = slice(None) if block.keep is None else block.keep
        for node in set(nodes) - incomplete:
            column = evaluate_expression(node, block.rows)
            is_finite = np.isfinite(column.values)
            is_valid = is_finite if column.present is None else is_finite & column.present
            if not is_valid[keep].all():
                incomplete.add(node)
    return incomplete


def _build_joint_spec(specs: Sequence[ModelSpec]) -> ModelSpec:
    """A spec that names every variable, for loading columns and fitting encodings. It is never estimated."""
    terms: list[Term] = []
    for spec in specs:
        formula = spec.formula
        terms += [(formula.outcome,), *formula.terms, *formula.endogenous, *formula.instruments]
    joint_formula = replace(specs[0].formula, terms=tuple(dict.fromkeys(terms)), endogenous=(), instruments=())
    return specs[0]._replace(formula=joint_formula)


def _reindex_column_groups(plan: TermPlan, layout: ColumnLayout, joint_plan: TermPlan) -> list[ColumnGroup]:
    """The column groups of `layout`, with their atoms indexed in `joint_plan`."""
    joint_indices = [joint_plan.atoms.index(atom) for atom in plan.atoms]
    groups = layout.dense + layout.sparse
    return [group._replace(atoms=tuple(joint_indices[index] for index in group.atoms)) for group in groups]


def _find_joint_columns(joint_groups: Sequence[ColumnGroup], groups: Sequence[ColumnGroup]) -> Ints:
    """The indices in the joint Z of the constant and of the columns of `groups`."""
    stops = dict(zip(joint_groups, np.cumsum([group.column_count for group in joint_groups]) + 1, strict=True))
    return np.concatenate([[0], *(np.arange(stops[group] - group.column_count, stops[group]) for group in groups)])
