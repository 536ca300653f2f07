"""Expand the operators + - : * ^ and . into a list of terms, as R does."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from betahat import limits
from betahat.errors import BetahatError
from betahat.formula.functions import PANEL_FUNCTIONS
from betahat.formula.nodes import Node, build_column_node
from betahat.formula.parser import DOT, is_condition

Term = tuple[Node, ...]
"""The variables that are multiplied, in the order typed. The intercept is the empty term."""
_TermsByVariables = dict[frozenset[Node], Term]
_INTERCEPT_KEY = frozenset[Node]()


class TermExpansion(NamedTuple):
    terms: tuple[Term, ...]
    """Main effects first, then pairs, and so on."""
    has_intercept: bool


def expand_terms(side: Node, dot_columns: Sequence[str] = ()) -> TermExpansion:
    """Expand one side of a formula, in which a dot stands for `dot_columns`."""
    _check_conditions(side)
    terms = _expand_sum(side, dot_columns, allows_intercept=True)
    return TermExpansion(tuple(sorted(filter(None, terms.values()), key=len)), _INTERCEPT_KEY in terms)


def format_term_label(term: Term) -> str:
    return join_interaction_labels([(node, node.label) for node in term])


def join_interaction_labels(labels: Sequence[tuple[Node, str]]) -> str:
    """The label of an interaction, from its variables and their labels. Comparisons get parentheses."""
    if len(labels) == 1:
        [(_, label)] = labels
        return label
    return ":".join(
        f"({label})" if label == node.code and node.kind == "chain" and not node.is_chain_of("^") else label
        for node, label in labels
    )


def _check_conditions(node: Node) -> None:
    """A comparison has low precedence, so without parentheses `x + age > 40` would be a single dummy."""
    if is_condition(node) and any(operand.is_chain_of("+", "-") or _is_interaction(operand) for operand in node.args):
        raise node.build_error(
            "Put each condition in parentheses, as in y ~ x + (age > 40). All of this reads as one dummy."
        )
    if node.kind in ("chain", "prefix"):
        for operand in node.args:
            _check_conditions(operand)


def _expand_sum(node: Node, dot_columns: Sequence[str], *, allows_intercept: bool) -> _TermsByVariables:
    """Add and remove terms from left to right. With `allows_intercept`, there is one unless 0 or -1 removes it."""
    terms: _TermsByVariables = {_INTERCEPT_KEY: ()} if allows_intercept else {}
    removed_keys = set[frozenset[Node]]()
    for sign, summand in node.list_signed_summands():
        is_added = sign == "+"
        if summand.is_prefix("-"):
            is_added = not is_added
            summand = summand.args[0]
        if summand.kind == "number":
            if not (allows_intercept and summand.value in (-1, 0, 1)):
                raise _build_invalid_term_error(node)
            if is_added == (summand.value == 1):
                terms[_INTERCEPT_KEY] = ()
            else:
                terms.pop(_INTERCEPT_KEY, None)
        elif is_added:
            _merge_terms_within_limit(summand, terms, _expand_node(summand, dot_columns))
        else:
            keys = _expand_node(summand, dot_columns).keys()
            if keys.isdisjoint(terms) and keys.isdisjoint(removed_keys):
                raise summand.build_error(
                    f"A minus removes a term, but {summand.code} is not among the terms before it. "
                    f"For a difference, write I(… - {summand.code})."
                )
            removed_keys |= keys
            terms = {key: term for key, term in terms.items() if key not in keys}
    return terms


def _expand_node(node: Node, dot_columns: Sequence[str]) -> _TermsByVariables:
    if node == DOT:
        return _build_main_effects(node, map(build_column_node, dot_columns))
    if node.kind == "group":
        return _expand_node(node.args[0], dot_columns)
    if node.is_chain_of("+", "-"):
        return _expand_sum(node, dot_columns, allows_intercept=False)
    if _is_interaction(node):
        return _expand_product(node, dot_columns)
    if node.is_chain_of("^") and (node.args[0] == DOT or _is_term_group(node.args[0])):
        return _expand_power(node, dot_columns)
    if node.is_call_to(*PANEL_FUNCTIONS) and (lags := dict(node.options).get("k")) and lags.kind == "list":
        return _build_main_effects(node, (_build_lag_node(node, periods) for periods in lags.args))
    if _is_arithmetic(node) or not node.find_column_nodes():
        raise _build_invalid_term_error(node)
    return _build_main_effects(node, [node])


def _build_lag_node(call: Node, periods: Node) -> Node:
    """One term of `lag(x, 1:3)`. Lag 0 is the variable itself."""
    (variable,) = call.args
    if periods.code == "0" and call.value != "diff" and variable.kind in ("name", "call"):
        return variable
    return replace(call, code=f"{call.value}({variable.code}, {periods.code})", options=(("k", periods),))


def _is_interaction(node: Node) -> bool:
    return node.is_chain_of("*") or node.is_chain_of(":")


def _is_term_group(node: Node) -> bool:
    """Whether `node` is several terms in parentheses, so that a power of it is not arithmetic."""
    return node.kind == "group" and (node.args[0].is_chain_of("+", "-", "*", ":") or _is_term_group(node.args[0]))


def _is_arithmetic(node: Node) -> bool:
    return node.is_chain_of("*", "/", "%") or node.kind in ("list", "index") or node.is_prefix("-")


def _build_invalid_term_error(node: Node) -> BetahatError:
    if node.kind == "index":
        return node.build_error("Varying slopes belong after the bar, as in y ~ x | firm[trend].")
    if not node.find_column_nodes():
        return node.build_error(
            f"{node.code} is not a term. Write 1 for the intercept, 0 for none, or a column's name."
        )
    message = f"Outside I(), operators combine terms and do no arithmetic. Write I({node.code})."
    is_short_quotient = node.is_chain_of("/") and len(node.args) <= limits.NESTING_DEPTH
    if is_short_quotient and all(operand.find_column_nodes() for operand in node.args):
        nested = accumulate((operand.code for operand in node.args), "{}:{}".format)
        message += f" For R's nesting, write {' + '.join(nested)}."
    return node.build_error(message)


def _expand_product(node: Node, dot_columns: Sequence[str]) -> _TermsByVariables:
    """Expand a:b, or a * b, which is a + b + a:b."""
    if _has_numeric_operand(node):
        raise _build_invalid_term_error(node)
    if len(set(node.args)) < len(node.args):
        raise node.build_error(
            f"A variable crossed with itself is only itself. For a square, write {node.args[0].code}^2."
        )
    terms = _expand_node(node.args[0], dot_columns)
    for operand in node.args[1:]:
        right = _expand_node(operand, dot_columns)
        pairs = _build_pairwise_interactions(node, terms, right)
        if node.is_chain_of(":"):
            terms = pairs
        else:
            _merge_terms_within_limit(node, terms, right)
            _merge_terms_within_limit(node, terms, pairs)
    return terms


def _expand_power(node: Node, dot_columns: Sequence[str]) -> _TermsByVariables:
    """Expand (a + b + c)^k to all interactions of up to k terms. Reject a power that looks like arithmetic."""
    base, exponent = node.args
    body = base.unwrapped
    is_difference = body.is_chain_of("+", "-") and "-" in body.value and DOT not in body.iter_nodes()
    has_valid_exponent = exponent.kind == "number" and exponent.value >= 1 and exponent.value % 1 == 0
    if is_difference or not has_valid_exponent or _has_numeric_operand(body):
        raise _build_invalid_term_error(node)
    base_terms = _expand_node(base, dot_columns)
    if len(base_terms) == 1:
        raise _build_invalid_term_error(node)
    terms = dict(base_terms)
    for _ in range(int(min(exponent.value, len(base_terms))) - 1):
        _merge_terms_within_limit(node, terms, _build_pairwise_interactions(node, terms, base_terms))
    return terms


def _has_numeric_operand(node: Node) -> bool:
    return node.kind == "chain" and any(operand.kind == "number" for operand in node.args)


def _build_pairwise_interactions(node: Node, left: _TermsByVariables, right: _TermsByVariables) -> _TermsByVariables:
    pairs: _TermsByVariables = {}
    for key, term in left.items():
        products = {key | other_key: tuple(dict.fromkeys(term + other)) for other_key, other in right.items()}
        _merge_terms_within_limit(node, pairs, products)
    return pairs


def _build_main_effects(node: Node, variables: Iterable[Node]) -> _TermsByVariables:
    return _merge_terms_within_limit(node, {}, {frozenset([variable]): (variable,) for variable in variables})


def _merge_terms_within_limit(node: Node, terms: _TermsByVariables, new_terms: _TermsByVariables) -> _TermsByVariables:
    """Add `new_terms` to `terms` in place and return it. An error for too many terms points at `node`."""
    for key, term in new_terms.items():
        terms.setdefault(key, term)
    if len(terms) > limits.TERMS:
        raise node.build_error(
            f"The formula expands to more than {limits.TERMS:,} terms, which is the limit. "
            "Cross fewer variables, or absorb a factor: y ~ x | id."
        )
    return terms


def build_component_node(node: Node, number: int) -> Node:
    """One column of a variable that has several, such as `poly(x, 3)[2]`."""
    options = (*node.options, ("column", Node("", "number", number)))
    return replace(node, code=f"{node.code}[{number}]", options=options)
