"""Assign every coefficient its name and its column of Z = [1, dense, sparse]."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import islice, product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from betahat import limits
from betahat.design.plan import FactorVariable, NumericVariable, Powers, ProductTerm, TermPlan, build_column_limit_error
from betahat.formula.functions import FACTOR_FUNCTIONS
from betahat.formula.nodes import Node
from betahat.formula.terms import Term, join_interaction_labels
from betahat.kernels.arrays import Floats, Ints
from betahat.linalg.solution import ColumnRoles
lazy from betahat.design.levels import FactorLevels

MAX_DENSE_DUMMIES = 6
"""A term with at most this many dummies is faster as dense columns than as a sparse term."""


class Regressor(NamedTuple):
    """One column of Z: the product of `powers` and of a dummy for each of `levels`."""

    name: str
    column: int
    term: Term = ()
    powers: Powers = ()
    levels: tuple[tuple[Node, str], ...] = ()


INTERCEPT = Regressor("(Intercept)", 0)


def list_regressor_atoms(regressors: Sequence[Regressor]) -> list[Node]:
    """Return the distinct numeric factors of `regressors`."""
    return list(dict.fromkeys(atom for regressor in regressors for atom, _ in regressor.powers))


class ColumnGroup(NamedTuple):
    """The definition of the adjacent columns of Z that one product term generates."""

    atoms: tuple[int, ...]
    """The indices of the plan's atoms to multiply, repeated for powers."""
    factors: tuple[tuple[Node, tuple[int, ...]], ...]
    """Each factor, with the indices of the levels that have a dummy. The first factor varies fastest."""
    column_count: int

    @property
    def is_sparse(self) -> bool:
        return self.column_count > MAX_DENSE_DUMMIES


class ColumnLayout(NamedTuple):
    outcome: Regressor
    regressors: tuple[Regressor, ...]
    """The intercept, the exogenous terms, then the endogenous ones."""
    endogenous: tuple[Regressor, ...]
    instruments: tuple[Regressor, ...]
    """The excluded instruments."""
    dense: tuple[ColumnGroup, ...]
    sparse: tuple[ColumnGroup, ...]
    roles: ColumnRoles

    @property
    def column_count(self) -> int:
        return len(self.roles.degrees)

    def is_untransformed(self, atom_count: int) -> bool:
        """Whether the columns after the constant are exactly the plan's atoms, in order."""
        return not self.sparse and self.dense == _build_identity_groups(atom_count)

    def list_columns(self) -> list[Regressor]:
        """Every column of Z, in order."""
        columns = (INTERCEPT, self.outcome, *self.regressors, *self.instruments)
        by_index = {regressor.column: regressor for regressor in columns}
        return [by_index[index] for index in range(self.column_count)]


def build_column_layout(plan: TermPlan, encodings: Mapping[str, Any]) -> ColumnLayout:
    return _assign_columns(plan, encodings) if plan.factors else _build_numeric_layout(plan)


def compute_degrees(regressors: Sequence[Regressor], column_count: int) -> Floats:
    """The total degree of each column of Z in the numeric variables."""
    degrees = np.zeros(column_count)
    for regressor in regressors:
        degrees[regressor.column] = sum(power for _, power in regressor.powers)
    return degrees


def format_dummy_name(node: Node, label: str) -> str:
    variable = node.args[0].unwrapped if node.is_call_to(*FACTOR_FUNCTIONS) else node
    return f"({variable.code})[{label}]" if variable.kind == "chain" else f"{variable.label}[{label}]"


@lru_cache(256)
def _build_identity_groups(atom_count: int) -> tuple[ColumnGroup, ...]:
    return tuple(ColumnGroup((index,), (), 1) for index in range(atom_count))


@lru_cache(256)
def _build_numeric_layout(plan: TermPlan) -> ColumnLayout:
    return _assign_columns(plan, {})


def _assign_columns(plan: TermPlan, encodings: Mapping[str, FactorLevels]) -> ColumnLayout:
    terms = (plan.outcome, *plan.exogenous, *plan.endogenous, *plan.instruments)
    atom_indices = {node: index for index, node in enumerate(plan.atoms)}
    groups = [_build_column_group(term, atom_indices, encodings) for term in terms]
    first_columns = {}
    column_count = 1
    for index in sorted(range(len(groups)), key=lambda index: groups[index].is_sparse):
        first_columns[index] = column_count
        column_count += groups[index].column_count
        if column_count > limits.COLUMNS + 2:
            raise build_column_limit_error(terms[index].term)

    term_indices = iter(range(len(terms)))

    def take_regressors(term_count: int) -> tuple[Regressor, ...]:
        """The regressors of the next `term_count` terms."""
        regressors: list[Regressor] = []
        for index in islice(term_indices, term_count):
            regressors += _iter_regressors(terms[index], groups[index], first_columns[index], encodings)
        return tuple(regressors)

    (outcome,) = take_regressors(1)
    exogenous = take_regressors(len(plan.exogenous))
    endogenous = take_regressors(len(plan.endogenous))
    instruments = take_regressors(len(plan.instruments))
    has_intercept = plan.formula.has_intercept and not plan.formula.absorbed
    if has_intercept:
        exogenous = (INTERCEPT, *exogenous)
    has_full_dummies = any(
        not term.powers and all(factor.has_all_levels for factor in term.factors) for term in plan.exogenous
    )
    roles = ColumnRoles(
        outcome.column,
        _compute_pivot_order(exogenous + endogenous, encodings),
        _compute_pivot_order(exogenous + instruments, encodings) if instruments else None,
        compute_degrees((outcome, *exogenous, *endogenous, *instruments), column_count),
        has_intercept or (has_full_dummies and not plan.formula.absorbed),
    )
    dense = tuple(group for group in groups if not group.is_sparse)
    sparse = tuple(group for group in groups if group.is_sparse)
    regressors = _make_names_unique(exogenous + endogenous)
    return ColumnLayout(outcome, regressors, regressors[len(exogenous) :], instruments, dense, sparse, roles)


def _make_names_unique(regressors: tuple[Regressor, ...]) -> tuple[Regressor, ...]:
    """Coefficients are looked up by name, so a repeated name, as from `g + factor(g)`, is marked with a prime."""
    by_name: dict[str, Regressor] = {}
    for regressor in regressors:
        name = regressor.name
        while name in by_name:
            name += "'"
        by_name[name] = regressor if name == regressor.name else regressor._replace(name=name)
    return tuple(by_name.values())


def _build_column_group(
    term: ProductTerm, atom_indices: Mapping[Node, int], encodings: Mapping[str, FactorLevels]
) -> ColumnGroup:
    factors = tuple((factor.node, _list_dummy_levels(factor, encodings[factor.node.code])) for factor in term.factors)
    atoms = tuple(atom_indices[node] for node, power in term.powers for _ in range(power))
    return ColumnGroup(atoms, factors, prod(len(levels) for _, levels in factors))


def _list_dummy_levels(factor: FactorVariable, levels: FactorLevels) -> tuple[int, ...]:
    """A factor with one level keeps its dummy, so that the output reports it as dropped."""
    keeps_reference = factor.has_all_levels or len(levels.values) == 1
    return tuple(index for index in range(len(levels.values)) if keeps_reference or index != levels.reference)


def _iter_regressors(
    term: ProductTerm, group: ColumnGroup, first_column: int, encodings: Mapping[str, FactorLevels]
) -> Iterator[Regressor]:
    choices = [[(node, encodings[node.code].labels[index]) for index in levels] for node, levels in group.factors]
    powers = term.powers
    # `product` varies its last argument fastest, and the columns vary the first factor fastest.
    for column, reversed_levels in enumerate(product(*reversed(choices)), first_column):
        levels = dict(reversed(reversed_levels))
        labels = [(variable.node, _format_variable_label(variable, levels)) for variable in term.variables]
        yield Regressor(join_interaction_labels(labels), column, term.term, powers, tuple(levels.items()))


def _format_variable_label(variable: NumericVariable | FactorVariable, levels: Mapping[Node, str]) -> str:
    if isinstance(variable, NumericVariable):
        return variable.label
    return format_dummy_name(variable.node, levels[variable.node])


def _compute_pivot_order(regressors: tuple[Regressor, ...], encodings: Mapping[str, FactorLevels]) -> Ints:
    """Formula order, except that a level named by ref= comes last in its term, so that collinearity drops it first."""
    term_positions: dict[Term, int] = {}

    def get_sort_key(regressor: Regressor) -> tuple[int, bool]:
        explicit_levels = [(encodings[node.code], label) for node, label in regressor.levels if node.options]
        is_reference = any(levels.labels[levels.reference] == label for levels, label in explicit_levels)
        return term_positions.setdefault(regressor.term, len(term_positions)), is_reference

    return np.array([regressor.column for regressor in sorted(regressors, key=get_sort_key)], np.intp)
