"""Parse a data-generating equation, such as y = 2 + 5.5x + 12u, into true coefficients and an error term."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from betahat.errors import BetahatError
from betahat.formula.derivative import ONE, ZERO, build_binary_node, build_number_node
from betahat.formula.functions import MATH_FUNCTIONS
from betahat.formula.nodes import Node, build_column_node, build_error_at_span
from betahat.formula.parser import parse_expression
from betahat.formula.tokens import Token, tokenize_formula

ERROR_VARIABLE = build_column_node("u")
_MINUS_ONE = build_number_node(-1)
_ALLOWED_FUNCTIONS = ("I", "ifelse", *MATH_FUNCTIONS)
_EXAMPLE_HINT = 'as in "y = 2 + 5.5x + 12u"'


class Equation(NamedTuple):
    outcome: str
    right_hand_side: Node
    coefficients: dict[Node, Node]
    """The constant coefficient of each term that does not contain u. The intercept's term is ONE."""
    error_term: Node
    """The sum of the terms that contain u."""
    variables: tuple[str, ...]
    """In order of first occurrence, with u last."""

    def build_composite_error(self, regressors: Sequence[Node]) -> Node:
        """The error term plus the terms that a regression on `regressors` and an intercept omits."""
        error = self.error_term
        for term, coefficient in self.coefficients.items():
            if term not in (ONE, *regressors):
                error = build_binary_node(error, "+", build_binary_node(coefficient, "*", term))
        return error


def parse_equation(text: str) -> Equation:
    outcome, right_hand_side = _parse_equation_sides(text)
    for node in right_hand_side.iter_nodes():
        if node.kind in ("text", "list", "index") or (node.kind == "call" and not node.is_call_to(*_ALLOWED_FUNCTIONS)):
            raise node.build_error(
                f"An equation has numbers, variables, arithmetic and functions such as exp, {_EXAMPLE_HINT}."
            )
    names = dict.fromkeys(node.value for node in right_hand_side.find_column_nodes())
    if ERROR_VARIABLE.value not in names:
        raise BetahatError(f"The equation needs the error u, {_EXAMPLE_HINT}.")
    if outcome in names:
        raise BetahatError(f"{outcome} is the outcome, so it cannot also be on the right.")
    coefficients = {ONE: ZERO}
    error_term = ZERO
    for sign, summand in right_hand_side.list_signed_summands():
        if ERROR_VARIABLE in summand.iter_nodes():
            error_term = build_binary_node(error_term, sign, summand)
        else:
            coefficient, term = _split_coefficient_and_term(summand)
            coefficients[term] = build_binary_node(coefficients.get(term, ZERO), sign, coefficient)
    regressors = [name for name in names if name != ERROR_VARIABLE.value]
    return Equation(outcome, right_hand_side, coefficients, error_term, (*regressors, ERROR_VARIABLE.value))


def _parse_equation_sides(text: str) -> tuple[str, Node]:
    """The outcome's name and the right-hand side."""
    if not isinstance(text, str):
        raise BetahatError(f"State the model as text, {_EXAMPLE_HINT}.")
    match tokenize_formula(text):
        case [Token(kind="word" | "quoted", value=outcome), Token(value="=" | "~", stop=stop), _, _, *_]:
            return outcome, parse_expression(_insert_multiplication_operators(text[stop:].strip()))
    raise build_error_at_span(text, (0, len(text)), f"State the outcome, then =, then its equation, {_EXAMPLE_HINT}.")


def _insert_multiplication_operators(text: str) -> str:
    """Rewrite 5.5x as 5.5*x."""
    positions = [
        left.stop
        for left, right in pairwise(tokenize_formula(text))
        if left.kind == "number" and right.value not in ("and", "or", "in", "not")
        if right.kind in ("word", "quoted") or right.value == "("
    ]
    return "*".join(text[start:stop] for start, stop in pairwise([0, *positions, len(text)]))


def _split_coefficient_and_term(summand: Node) -> tuple[Node, Node]:
    """The product of the constant factors of `summand`, and the product of its other factors."""
    if not summand.find_column_nodes():
        return summand, ONE
    if summand.is_prefix("-"):
        coefficient, term = _split_coefficient_and_term(summand.args[0])
        return build_binary_node(_MINUS_ONE, "*", coefficient), term
    if not summand.is_chain_of("*", "/"):
        return ONE, summand.unwrapped
    coefficient = ONE
    term_code = "1"
    for operator, factor in zip(("*", *summand.value), summand.args, strict=True):
        if factor.is_prefix("-"):
            coefficient = build_binary_node(coefficient, "*", _MINUS_ONE)
            factor = factor.args[0]
        if factor.find_column_nodes():
            term_code += f"{operator}{factor.code}"
        else:
            coefficient = build_binary_node(coefficient, operator, factor)
    return coefficient, parse_expression(term_code.removeprefix("1*")).unwrapped
