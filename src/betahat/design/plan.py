"""Decide how each term is coded, from the kinds of the columns alone."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from math import prod
from typing import NamedTuple

from betahat import limits
from betahat.formula.functions import FACTOR_FUNCTIONS
from betahat.formula.model import Formula
from betahat.formula.nodes import Node
from betahat.formula.parser import is_condition
from betahat.formula.terms import Term, build_component_node, format_term_label
from betahat.io.columns import ColumnKind
lazy from betahat.design.transforms import parse_poly_degree

Powers = tuple[tuple[Node, int], ...]
"""A product of integer powers of atoms. It is computed for each block, in double-double precision if necessary."""


class NumericVariable(NamedTuple):
    """A numeric variable, or one column of a `poly`."""

    node: Node
    label: str
    powers: Powers


class FactorVariable(NamedTuple):
    node: Node
    has_all_levels: bool
    """Whether every level has a dummy, including the reference."""


class ProductTerm(NamedTuple):
    """A term, or one of the several into which a `poly` in it expands."""

    term: Term
    variables: tuple[NumericVariable | FactorVariable, ...]

    @property
    def factors(self) -> tuple[FactorVariable, ...]:
        return tuple(variable for variable in self.variables if isinstance(variable, FactorVariable))

    @property
    def powers(self) -> Powers:
        return _multiply_powers(
            [variable.powers for variable in self.variables if isinstance(variable, NumericVariable)]
        )


@dataclass(frozen=True, eq=False)
class TermPlan:
    formula: Formula
    kinds: tuple[tuple[str, ColumnKind], ...]
    outcome: ProductTerm
    exogenous: tuple[ProductTerm, ...]
    endogenous: tuple[ProductTerm, ...]
    instruments: tuple[ProductTerm, ...]
    atoms: tuple[Node, ...]
    """The numeric variables that are evaluated; every column is a product of their powers and of dummies."""
    factors: tuple[Node, ...]


@lru_cache(256)
def build_term_plan(formula: Formula, kinds: tuple[tuple[str, ColumnKind], ...]) -> TermPlan:
    """Code the terms of `formula`, given the name and kind of each column that it uses."""
    kind_by_name = dict(kinds)
    absorbed_terms: list[Term] = []
    for effect in formula.absorbed:
        absorbed_terms += [effect.key, *((*effect.key, slope) for slope in effect.slopes)]
    needs_constant = not (formula.has_intercept or formula.absorbed)
    regressor_terms = (*formula.terms, *formula.endogenous)
    regressors = tuple(_expand_terms(regressor_terms, absorbed_terms, kind_by_name, needs_constant))
    exogenous = tuple(regressor for regressor in regressors if regressor.term not in formula.endogenous)
    endogenous = regressors[len(exogenous) :]
    instruments = tuple(_expand_terms(formula.instruments, [*absorbed_terms, *formula.terms], kind_by_name, False))
    outcome_variable = NumericVariable(formula.outcome, formula.outcome.label, decompose_into_powers(formula.outcome))
    outcome = ProductTerm((formula.outcome,), (outcome_variable,))

    terms = (outcome, *regressors, *instruments)
    numeric_nodes = [node for term in terms for node, _ in term.powers]
    numeric_nodes += [slope for effect in formula.absorbed for slope in effect.slopes]
    atoms = tuple(dict.fromkeys(numeric_nodes))
    factors = tuple(dict.fromkeys(factor.node for term in terms for factor in term.factors))
    _reject_multicolumn_calls(atoms, ("poly", *FACTOR_FUNCTIONS))
    _reject_multicolumn_calls(factors, ("poly",))
    return TermPlan(formula, kinds, outcome, exogenous, endogenous, instruments, atoms, factors)


def _reject_multicolumn_calls(variables: Sequence[Node], functions: Sequence[str]) -> None:
    for variable in variables:
        for node in variable.iter_nodes():
            if node.is_call_to(*functions) and not node.get_option("column"):
                raise node.build_error(
                    f"{node.value}() makes several columns, so it can only be a regressor, alone or in an interaction."
                )


def infer_expression_kind(node: Node, kinds: Mapping[str, ColumnKind]) -> ColumnKind:
    """The kind of the values of `node`. A factor counts as text."""
    if node.kind == "name":
        return kinds[node.value]
    if node.kind == "group" or node.is_call_to("I", "lag", "lead"):
        return infer_expression_kind(node.args[0], kinds)
    if node.is_call_to(*FACTOR_FUNCTIONS):
        return "text"
    return "boolean" if is_condition(node) or node.is_call_to("is_missing") else "number"


def decompose_into_powers(node: Node) -> Powers:
    """Write `node` as a product of integer powers of atoms, such as x^2 * z. Any other expression is one atom."""
    node = node.unwrapped
    if node.is_chain_of("^") and node.args[1].kind == "number" and node.args[1].value in range(1, limits.EXPONENT + 1):
        exponent = int(node.args[1].value)
        powers = tuple((atom, power * exponent) for atom, power in decompose_into_powers(node.args[0]))
    elif node.is_chain_of("*", ":") and all(operand.find_column_nodes() for operand in node.args):
        powers = _multiply_powers([decompose_into_powers(operand) for operand in node.args])
    else:
        return ((node, 1),)
    return powers if all(power <= limits.EXPONENT for _, power in powers) else ((node, 1),)


def _multiply_powers(factors: Sequence[Powers]) -> Powers:
    total: dict[Node, int] = {}
    for powers in factors:
        for node, power in powers:
            total[node] = total.get(node, 0) + power
    return tuple(total.items())


def _expand_terms(
    terms: Sequence[Term], preceding_terms: Sequence[Term], kinds: Mapping[str, ColumnKind], needs_constant: bool
) -> Iterator[ProductTerm]:
    """Choose the coding of each factor, and expand each `poly` into its columns.

    As in R, a factor omits its reference level if the rest of its term is contained in an earlier term. With
    `needs_constant`, the first factor keeps every level in any case.
    """
    earlier_terms = [frozenset(), *map(frozenset, preceding_terms)]
    column_count = 0
    for term in terms:
        choices: list[Sequence[NumericVariable | FactorVariable]] = []
        for node in term:
            kind = infer_expression_kind(node, kinds)
            has_all_levels = False
            if kind in ("text", "boolean") and not node.is_call_to("event"):
                margin = frozenset(term) - {node}
                has_all_levels = needs_constant or not any(map(margin.issubset, earlier_terms))
                needs_constant = False
            is_factor = kind == "text" or has_all_levels
            choices.append([FactorVariable(node, has_all_levels)] if is_factor else _expand_numeric_variable(node))
        column_count += prod(map(len, choices))
        if column_count > limits.COLUMNS:
            raise build_column_limit_error(term)
        for reversed_variables in product(*reversed(choices)):  # the first variable varies fastest
            yield ProductTerm(term, reversed_variables[::-1])
        earlier_terms.append(frozenset(term))


def _expand_numeric_variable(node: Node) -> list[NumericVariable]:
    """Return one variable, or one for each degree of a `poly`."""
    if not node.is_call_to("poly"):
        return [NumericVariable(node, node.label, decompose_into_powers(node))]
    degrees = range(1, parse_poly_degree(node) + 1)
    if (is_raw := node.get_option("raw", False)) not in (True, False):
        raise node.build_error("Write raw=true or raw=false, without quotes.")
    variables = []
    for degree in degrees:
        component = build_component_node(node, degree)
        power = (node.args[0].unwrapped, degree) if is_raw else (component, 1)
        variables.append(NumericVariable(node, component.code, (power,)))
    return variables


def build_column_limit_error(term: Term) -> ValueError:
    return term[0].build_error(
        f"With {format_term_label(term)} the model has more than {limits.COLUMNS:,} columns, which is the limit. "
        "Absorb factors that have many levels: y ~ x | firm + industry^year."
    )
