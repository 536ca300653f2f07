"""Samples for models that differ only in their outcome.

With m outcomes, the joint Z is [1, the m outcomes, the other columns of one model].
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from operator import add

import numpy as np
from xxhash import xxh3_64_intdigest

from betahat.design.evaluate import evaluate_as_float64
from betahat.design.layout import Regressor, build_column_layout
from betahat.design.plan import NumericVariable, ProductTerm, TermPlan, build_term_plan, decompose_into_powers
from betahat.design.row_filter import FilteredBlock, RowFilter, SampleStatistics, filter_block
from betahat.design.sample import Design, Sample, load_sample
from betahat.design.spec import ModelSpec, build_column_request
from betahat.formula.functions import FACTOR_FUNCTIONS, STATEFUL_TRANSFORMS
from betahat.formula.model import CONSTANT_OUTCOME, Formula
from betahat.formula.nodes import Node
from betahat.io.columns import ColumnKind
from betahat.io.source import Source
from betahat.kernels.arrays import Ints
from betahat.kernels.backend import select_backend

OUTCOMES_PER_FIT = 4
"""This many further outcomes are about as much work as a typical fit, in the choice of a backend."""
SAMPLED_ROWS = 1 << 12
SAMPLED_VALUES = 16


def select_replaceable_outcomes(specs: Sequence[ModelSpec]) -> list[ModelSpec]:
    """Of `specs` with one right side, select those whose outcome is a distinct atom that needs no encoding."""
    first = specs[0]
    constant_formula = replace(first.formula, outcome=CONSTANT_OUTCOME)
    other_names = build_column_request(first._replace(formula=constant_formula))

    def is_replaceable(outcome: Node) -> bool:
        if outcome.kind == "name":
            return outcome.value not in other_names
        return (
            decompose_into_powers(outcome) == ((outcome.unwrapped, 1),)
            and not any(node.is_call_to(*STATEFUL_TRANSFORMS, *FACTOR_FUNCTIONS) for node in outcome.iter_nodes())
            and any(node.value not in other_names for node in outcome.find_column_nodes())
        )

    return [*{spec.formula.outcome.unwrapped: spec for spec in specs if is_replaceable(spec.formula.outcome)}.values()]


def load_outcome_sample(specs: Sequence[ModelSpec], source: Source) -> Sample:
    """Return a sample whose partition has the columns of all `specs`. Pass it to `select_outcome`."""
    sample = load_sample(_add_outcome_terms(specs), source)
    work_rows = sample.partition.row_count * (1 + len(specs) // OUTCOMES_PER_FIT)
    return sample.replace_design(kernels=select_backend(work_rows, require_numba=sample.source.is_streamed))


def select_outcome(sample: Sample, spec: ModelSpec) -> Sample:
    """Return the unencoded sample of `spec`, on the partition of `sample`."""
    plan = build_term_plan(spec.formula, _list_column_kinds(sample, spec))
    return sample.replace_design(spec=spec, plan=plan, layout=None)


def replace_outcome(sample: Sample, spec: ModelSpec) -> Design:
    """Return the design of an encoded `sample`, with the outcome of `spec`."""
    design = sample.design
    outcome = _build_outcome_term(spec.formula.outcome)
    atom = spec.formula.outcome.unwrapped
    previous_atom, *other_atoms = design.plan.atoms
    if atom.kind == previous_atom.kind == "name":  # the outcome's column is then the first, and has no other use
        kinds = ((atom.value, sample.partition.columns[atom.value].kind), *design.plan.kinds[1:])
    else:
        kinds = _list_column_kinds(sample, spec)
    plan = replace(design.plan, formula=spec.formula, kinds=kinds, outcome=outcome, atoms=(atom, *other_atoms))
    layout = design.layout._replace(outcome=Regressor(spec.formula.outcome.label, 1, outcome.term, ((atom, 1),)))
    return design._replace(spec=spec, plan=plan, layout=layout)


def join_outcomes(sample: Sample, specs: Sequence[ModelSpec]) -> Sample:
    """Return the joint sample of `specs`, with the encodings and filters of `sample`, which is one of their models."""
    design = sample.design
    plan = _join_plans(design.plan, tuple(spec.formula for spec in specs))
    layout = build_column_layout(plan, design.encodings)
    kernels = design.kernels.skip_outcome_products(len(specs))
    joint_design = design._replace(spec=_add_outcome_terms(specs), plan=plan, kernels=kernels, layout=layout)
    return Sample(joint_design, sample.source, sample.partition)


@np.errstate(all="ignore")
def sample_outcome_values(sample: Sample, specs: Sequence[ModelSpec]) -> dict[Node, list[float]]:
    """Return a few sorted values of each outcome, from the first rows that `sample` uses. They estimate its median."""
    design = sample.design
    rows = sample.rows
    for stop in (min(SAMPLED_ROWS, rows.stop), rows.stop):
        first_rows = rows._replace(stop=stop)
        indices = np.flatnonzero(filter_block(design.spec, design.build_row_filter(), design.kernels, first_rows).mask)
        if len(indices):
            indices = indices[:: len(indices) // SAMPLED_VALUES + 1]
            atoms = [spec.formula.outcome.unwrapped for spec in specs]
            values = np.sort([evaluate_as_float64(atom, first_rows)[indices] for atom in atoms])
            return dict(zip(atoms, values.tolist(), strict=True))
    return {}


def list_model_columns(outcome_count: int, joint_column_count: int) -> Ints:
    """Return the indices in the joint Z of each model's columns, with shape (outcomes, columns of one model)."""
    columns = np.tile(np.arange(outcome_count - 1, joint_column_count), (outcome_count, 1))
    columns[:, 0] = 0
    columns[:, 1] = np.arange(1, outcome_count + 1)
    return columns


def rename_dropped_outcome(statistics: SampleStatistics, previous: Node, outcome: Node) -> SampleStatistics:
    """Attribute the rows that lack the column `previous` to `outcome`, which the same rows lack."""
    if not statistics.dropped:
        return statistics
    reasons = {f"{problem} {previous.label}": f"{problem} {outcome.label}" for problem in ("missing", "infinite")}
    return statistics._replace(dropped={reasons.get(key, key): count for key, count in statistics.dropped.items()})


def group_by_missing_outcomes(sample: Sample, specs: Sequence[ModelSpec]) -> list[list[ModelSpec]]:
    """Group the `specs` whose outcomes are complete, or are columns that are missing in the same rows."""
    outcomes = [spec.formula.outcome for spec in specs]
    digests, _ = sample.map_reduce(partial(_hash_invalid_rows, outcomes), add, row_filter=RowFilter((), ()))
    groups: dict[object, list[ModelSpec]] = {}
    for spec, outcome, pattern in zip(specs, outcomes, zip(*digests, strict=True), strict=True):
        groups.setdefault(outcome if any(pattern) and outcome.kind != "name" else pattern, []).append(spec)
    return [*groups.values()]


def _hash_invalid_rows(outcomes: Sequence[Node], blocks: Iterator[FilteredBlock]) -> list[list[int]]:
    """Return a digest of the missing and of the infinite rows for each block and outcome; 0 if there are none."""

    def hash_outcome(outcome: Node, block: FilteredBlock) -> int:
        values = evaluate_as_float64(outcome, block.rows)
        if values.dot(values) < np.inf:
            return 0
        return xxh3_64_intdigest(np.packbits([np.isnan(values), np.isinf(values)]).data)

    return [[hash_outcome(outcome, block) for outcome in outcomes] for block in blocks]


def _list_column_kinds(sample: Sample, spec: ModelSpec) -> tuple[tuple[str, ColumnKind], ...]:
    return tuple((name, sample.partition.columns[name].kind) for name in build_column_request(spec))


def _build_outcome_term(outcome: Node) -> ProductTerm:
    return ProductTerm((outcome,), (NumericVariable(outcome, outcome.label, ((outcome.unwrapped, 1),)),))


def _add_outcome_terms(specs: Sequence[ModelSpec]) -> ModelSpec:
    """A spec that names every variable, for loading columns. It is never estimated."""
    return specs[0]._replace(formula=_join_formulas(*(spec.formula for spec in specs)))


@lru_cache(64)
def _join_formulas(first: Formula, *others: Formula) -> Formula:
    """Cached, because the caches of plans and layouts are keyed by the identity of the formula."""
    return replace(first, terms=(*((formula.outcome,) for formula in others), *first.terms))


@lru_cache(64)
def _join_plans(plan: TermPlan, formulas: tuple[Formula, ...]) -> TermPlan:
    first, *others = (_build_outcome_term(formula.outcome) for formula in formulas)
    atoms = (*(formula.outcome.unwrapped for formula in formulas), *plan.atoms[1:])
    return replace(plan, outcome=first, exogenous=(*others, *plan.exogenous), atoms=atoms)
