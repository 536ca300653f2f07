"""A parsed formula: the outcome, the terms, the absorbed fixed effects and the instruments."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from betahat.errors import BetahatError
from betahat.formula.functions import STATEFUL_TRANSFORMS
from betahat.formula.hints import check_syntax
from betahat.formula.nodes import Node, build_column_node
from betahat.formula.parser import DOT, FormulaParts, is_condition, parse_expression, parse_formula_parts
from betahat.formula.terms import Term, expand_terms, format_term_label

CONSTANT_OUTCOME = Node("1", "number", 1)
"""Replaces an outcome that is not needed. It reads no column, and is never missing."""

GroupKey = tuple[Node, ...]
"""Variables whose combinations of values form groups, written `industry^year`."""


class FixedEffectTerm(NamedTuple):
    """An absorbed fixed effect, with any slopes that vary over its groups: `firm[trend]`."""

    key: GroupKey
    slopes: tuple[Node, ...] = ()

    @property
    def label(self) -> str:
        slopes = f"[{', '.join(node.label for node in self.slopes)}]" if self.slopes else ""
        return format_key_label(self.key) + slopes

    @property
    def code(self) -> str:
        slopes = f"[{', '.join(node.code for node in self.slopes)}]" if self.slopes else ""
        return "^".join(node.code for node in self.key) + slopes


@dataclass(frozen=True, eq=False)
class Formula:
    text: str
    outcome: Node
    terms: tuple[Term, ...]
    has_intercept: bool
    """As written, even if fixed effects absorb the intercept."""
    absorbed: tuple[FixedEffectTerm, ...] = ()
    endogenous: tuple[Term, ...] = ()
    instruments: tuple[Term, ...] = ()
    """The excluded instruments."""
    dot_columns: tuple[str, ...] = ()
    """The columns to which a dot expands."""

    def format(self) -> str:
        """The expanded formula, as text that parses to the same model."""
        regressors = _format_terms(self.terms) or "1"
        if not self.has_intercept:
            regressors = f"0 + {regressors}" if self.terms else "0"
        sections = [f"{self.outcome.code} ~ {regressors}"]
        if self.absorbed:
            sections.append(" + ".join(effect.code for effect in self.absorbed))
        if self.endogenous:
            sections.append(f"{_format_terms(self.endogenous)} ~ {_format_terms(self.instruments)}")
        return " | ".join(sections)


def _format_terms(terms: Sequence[Term]) -> str:
    products = (":".join(f"({node.code})" if is_condition(node) else node.code for node in term) for term in terms)
    return " + ".join(products)


def parse_formula(text: str, column_names: Sequence[str] = ()) -> Formula:
    """Parse `text` and expand its terms. `column_names` are used only to expand a dot."""
    if not isinstance(text, str):
        raise BetahatError(f'The formula comes first and must be text, such as "y ~ x", not {type(text).__name__}.')
    sides, has_dot = _parse_sides_and_detect_dot(text)
    return _build_formula(text, sides, tuple(column_names)) if has_dot else _parse_formula_without_dot(text)


def parse_variable(text: str, column_names: Sequence[str], option: str) -> Node:
    """Parse the value of `option`: a column if `text` is exactly its name, else an expression."""
    if not isinstance(text, str):
        raise BetahatError(
            f"{option}= takes a column's name or an expression as text, not {type(text).__name__}. "
            "Put the values in the data, and name their column."
        )
    if text in column_names:
        return build_column_node(text)
    if text.lstrip().startswith("~"):
        raise BetahatError(f'{option}= takes no ~. Write {option}="{text.lstrip("~ ")}", or ! to negate a condition.')
    check_syntax(text)
    return parse_expression(text)


def parse_data_variable(text: str | None, column_names: Sequence[str], option: str) -> Node | None:
    """As `parse_variable`, for an option that may be None and cannot be a constant."""
    node = None if text is None else parse_variable(text, column_names, option)
    if node and not node.find_column_nodes():
        raise node.build_error(f"{option}= must use a column of the data.")
    return node


def parse_keys(texts: str | Sequence[str] | None, column_names: Sequence[str], option: str) -> tuple[GroupKey, ...]:
    """Parse an option such as `cluster=`: "firm", ["firm", "year"], "firm + year" or "industry^year"."""
    if texts is None:
        return ()
    items: Sequence[Any] = texts if isinstance(texts, list | tuple) else [texts]
    expressions = [parse_variable(item, column_names, option) for item in items]
    keys = [_build_group_key(summand) for expression in expressions for summand in _split_summands(expression)]
    return tuple(dict.fromkeys(keys))


def format_key_label(key: GroupKey) -> str:
    return "^".join(node.label for node in key)


@lru_cache(256)
def _parse_sides_and_detect_dot(text: str) -> tuple[FormulaParts, bool]:
    sides = parse_formula_parts(text)
    return sides, DOT in sides.regressors.iter_nodes()


@lru_cache(256)
def _parse_formula_without_dot(text: str) -> Formula:
    sides, _ = _parse_sides_and_detect_dot(text)
    return _build_formula(text, sides, ())


def _build_formula(text: str, sides: FormulaParts, column_names: tuple[str, ...]) -> Formula:
    outcome = sides.outcome.args[0] if sides.outcome.kind == "group" else sides.outcome
    if not outcome.find_column_nodes():
        raise outcome.build_error("The outcome must use a column of the data.")
    other_sides = (sides.outcome, sides.absorbed, sides.endogenous, sides.instruments)
    reserved_names = {node.value for side in other_sides if side for node in side.find_column_nodes()}
    dot_columns = tuple(name for name in column_names if name not in reserved_names)
    terms, has_intercept = expand_terms(sides.regressors, dot_columns)
    endogenous = expand_terms(sides.endogenous).terms if sides.endogenous else ()
    instruments = expand_terms(sides.instruments).terms if sides.instruments else ()
    if sides.endogenous and not (endogenous and instruments):
        raise sides.endogenous.build_error(
            "Name the endogenous regressors and their instruments, as in | price ~ cost."
        )
    _check_distinct_roles(outcome, (*terms, *instruments), endogenous)
    absorbed = () if sides.absorbed is None or sides.absorbed.code == "0" else _split_summands(sides.absorbed)
    effects = tuple(dict.fromkeys(map(_build_fixed_effect_term, absorbed)))
    if not (terms or has_intercept or endogenous or effects):
        raise sides.regressors.build_error("The model has no terms. Write y ~ 1 for the mean alone.")
    return Formula(text, outcome, terms, has_intercept, effects, endogenous, instruments, dot_columns)


def _check_distinct_roles(outcome: Node, exogenous: Sequence[Term], endogenous: Sequence[Term]) -> None:
    """Raise if the outcome is also a term, or if a term is both exogenous and endogenous."""
    for term in (*exogenous, *endogenous):
        if [node.unwrapped for node in term] == [outcome.unwrapped]:
            raise term[0].build_error(f"{outcome.label} is the outcome, so it cannot also explain it. Remove it here.")
    for term in endogenous:
        if set(term) in map(set, exogenous):
            raise term[0].build_error(
                f"{format_term_label(term)} is endogenous, so it cannot also be a control or an instrument. "
                "List it only here."
            )


def _split_summands(node: Node) -> tuple[Node, ...]:
    return node.args if node.is_chain_of("+") else (node,)


def _build_fixed_effect_term(node: Node) -> FixedEffectTerm:
    *leading, last = _flatten_crossed_variables(node)
    if last.kind == "index":
        for slope in last.args[1:]:
            if not slope.find_column_nodes():
                raise slope.build_error("A slope must use a column of the data, as in firm[year].")
        return FixedEffectTerm(_validate_group_key((*leading, last.args[0])), last.args[1:])
    return FixedEffectTerm(_build_group_key(node))


def _build_group_key(node: Node) -> GroupKey:
    return _validate_group_key(_flatten_crossed_variables(node))


def _flatten_crossed_variables(node: Node) -> GroupKey:
    if node.is_chain_of("^") or node.is_chain_of(":"):
        return tuple(variable for operand in node.args for variable in _flatten_crossed_variables(operand))
    return (node.args[0] if node.is_call_to("C", "factor") else node,)


def _validate_group_key(key: GroupKey) -> GroupKey:
    for node in key:
        if node.kind not in ("name", "call", "group") or not node.find_column_nodes():
            raise node.build_error(
                "Groups are named by columns: join them with +, or combine them as in industry^year."
            )
        for call in node.iter_nodes():
            if call.is_call_to(*STATEFUL_TRANSFORMS):
                raise call.build_error(f"{call.value}() depends on which rows are used, so it cannot name groups.")
    return key
