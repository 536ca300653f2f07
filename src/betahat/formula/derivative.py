"""Symbolic differentiation. A derivative is another expression, which `design.evaluate` can evaluate."""

from collections.abc import Callable
from math import log

from betahat.formula.nodes import Node

DerivativeRule = Callable[[Node], Node]


def build_number_node(value: float) -> Node:
    return Node(repr(value), "number", value)


ZERO = build_number_node(0)
ONE = build_number_node(1)
TWO = build_number_node(2)


def build_binary_node(left: Node, operator: str, right: Node) -> Node:
    """`left operator right`, for + - * / and ^, simplified if an operand is an identity element or a zero factor."""
    if (operator in "*/" and left == ZERO) or (operator == "*" and right == ZERO):
        return ZERO
    if right == (ZERO if operator in "+-" else ONE):
        return left
    if (operator == "+" and left == ZERO) or (operator == "*" and left == ONE):
        return right
    return Node(f"({left.code} {operator} {right.code})", "chain", (operator,), (left, right))


def build_call_node(function: str, *arguments: Node) -> Node:
    return Node(f"{function}({', '.join(node.code for node in arguments)})", "call", function, arguments)


def _add_nodes(left: Node, right: Node) -> Node:
    return build_binary_node(left, "+", right)


def _subtract_nodes(left: Node, right: Node) -> Node:
    return build_binary_node(left, "-", right)


def _multiply_nodes(left: Node, right: Node) -> Node:
    return build_binary_node(left, "*", right)


def _divide_nodes(left: Node, right: Node) -> Node:
    return build_binary_node(left, "/", right)


_DERIVATIVE_RULES: dict[str, DerivativeRule] = {
    "I": lambda x: ONE,
    "log": lambda x: _divide_nodes(ONE, x),
    "log1p": lambda x: _divide_nodes(ONE, _add_nodes(ONE, x)),
    "log2": lambda x: _divide_nodes(build_number_node(1 / log(2)), x),
    "log10": lambda x: _divide_nodes(build_number_node(1 / log(10)), x),
    "exp": lambda x: build_call_node("exp", x),
    "sqrt": lambda x: _divide_nodes(build_number_node(0.5), build_call_node("sqrt", x)),
    "abs": lambda x: _divide_nodes(x, build_call_node("abs", x)),
    "asinh": lambda x: _divide_nodes(ONE, build_call_node("sqrt", _add_nodes(build_binary_node(x, "^", TWO), ONE))),
    "sin": lambda x: build_call_node("cos", x),
    "cos": lambda x: _subtract_nodes(ZERO, build_call_node("sin", x)),
}
DIFFERENTIABLE_FUNCTIONS = tuple(_DERIVATIVE_RULES)


def raise_not_differentiable(node: Node) -> Node:
    raise node.build_error(f"{node.code} has no derivative: it is not a smooth function.")


def differentiate_expression(node: Node, variable: Node, fallback: DerivativeRule = raise_not_differentiable) -> Node:
    """The derivative of `node` with respect to `variable`; ZERO if `node` does not contain it.

    Args:
        node: The expression.
        variable: A column, or any other subexpression.
        fallback: Returns the total derivative of a subexpression that contains `variable` but has no rule here: a
            comparison, `floor`, `%`, an `ifelse` whose condition contains it, `scale`, `poly`, `lag` and the like.
    """
    if node == variable:
        return ONE
    if variable not in node.iter_nodes():
        return ZERO

    def differentiate_operand(operand: Node) -> Node:
        return differentiate_expression(operand, variable, fallback)

    first, *others = node.args
    if node.kind == "group":
        return differentiate_operand(first)
    if node.is_prefix("-"):
        return _subtract_nodes(ZERO, differentiate_operand(first))
    if node.is_call_to(*DIFFERENTIABLE_FUNCTIONS):
        return _multiply_nodes(_DERIVATIVE_RULES[node.value](first), differentiate_operand(first))
    if node.is_call_to("ifelse") and variable not in first.iter_nodes():
        return build_call_node("ifelse", first, *map(differentiate_operand, others))
    if node.is_chain_of("+", "-", "*", ":", "/", "^"):
        return _differentiate_chain(node, differentiate_operand)
    return fallback(node)


def _differentiate_chain(chain: Node, differentiate_operand: DerivativeRule) -> Node:
    """Apply the operators from left to right. `derivative` is that of the operands so far."""
    derivative = differentiate_operand(chain.args[0])
    for index, operator in enumerate(chain.value):
        right = chain.args[index + 1]
        right_derivative = differentiate_operand(right)
        if operator in "+-":
            derivative = build_binary_node(derivative, operator, right_derivative)
        else:
            left = _truncate_chain(chain, index + 1)
            derivative = _differentiate_binary_operation(left, derivative, operator, right, right_derivative)
    return derivative


def _truncate_chain(chain: Node, operand_count: int) -> Node:
    if operand_count == 1:
        return chain.args[0]
    operators = chain.value[: operand_count - 1]
    return Node(f"{chain.code}[:{operand_count}]", "chain", operators, chain.args[:operand_count])


def _differentiate_binary_operation(
    left: Node, left_derivative: Node, operator: str, right: Node, right_derivative: Node
) -> Node:
    if operator == "/":  # (a / b)′ = (a′ − (a / b) b′) / b
        quotient_term = _multiply_nodes(_divide_nodes(left, right), right_derivative)
        return _divide_nodes(_subtract_nodes(left_derivative, quotient_term), right)
    if operator == "^":  # (a^b)′ = b a^(b − 1) a′ + a^b log(a) b′
        exponent = build_number_node(right.value - 1) if right.kind == "number" else _subtract_nodes(right, ONE)
        base_partial = _multiply_nodes(right, build_binary_node(left, "^", exponent))
        exponent_partial = _multiply_nodes(build_binary_node(left, "^", right), build_call_node("log", left))
        return _add_nodes(
            _multiply_nodes(base_partial, left_derivative), _multiply_nodes(exponent_partial, right_derivative)
        )
    return _add_nodes(_multiply_nodes(left_derivative, right), _multiply_nodes(left, right_derivative))
