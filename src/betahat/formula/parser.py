"""A precedence-climbing parser for formulas and expressions, with R's operator precedence."""

import re
from functools import lru_cache
from typing import Any, NamedTuple

from betahat import limits
from betahat.errors import BetahatError, suggest_choice
from betahat.formula.functions import FUNCTION_ALIASES, FUNCTION_SIGNATURES, FUNCTION_SUGGESTIONS, PANEL_FUNCTIONS
from betahat.formula.hints import get_function_hint
from betahat.formula.nodes import BOOLEAN_LITERALS, Node, NodeKind, build_error_at_span, quote_column_name
from betahat.formula.tokens import Token, tokenize_formula

OR_PRECEDENCE = 1
AND_PRECEDENCE = 2
NOT_PRECEDENCE = 3
COMPARISON_PRECEDENCE = 4
SUM_PRECEDENCE = 5
PRODUCT_PRECEDENCE = 6
COLON_PRECEDENCE = 7
UNARY_PRECEDENCE = 8
POWER_PRECEDENCE = 9
COMPARISON_OPERATORS = ("==", "!=", "<", "<=", ">", ">=", "in", "not in")
_OPERATOR_PRECEDENCE = {
    "|": OR_PRECEDENCE,
    "&": AND_PRECEDENCE,
    "+": SUM_PRECEDENCE,
    "-": SUM_PRECEDENCE,
    "*": PRODUCT_PRECEDENCE,
    "/": PRODUCT_PRECEDENCE,
    "%": PRODUCT_PRECEDENCE,
    ":": COLON_PRECEDENCE,
    "^": POWER_PRECEDENCE,
    **dict.fromkeys(COMPARISON_OPERATORS, COMPARISON_PRECEDENCE),
}
_KEYWORD_OPERATORS = {"or": "|", "and": "&", "in": "in"}
_RANGE_PATTERN = re.compile(r"(-?[0-9]{1,3})\s*:\s*(-?[0-9]{1,3})(?=\s*\))")
_MAX_INTEGER_DIGITS = 60
"""A longer literal is parsed as a float."""
DOT = Node(".", "text", ".")
"""Stands for every other column."""


class FormulaParts(NamedTuple):
    """`outcome ~ regressors | absorbed | endogenous ~ instruments`, before the terms are expanded."""

    outcome: Node
    regressors: Node
    absorbed: Node | None = None
    endogenous: Node | None = None
    instruments: Node | None = None


@lru_cache(256)
def parse_expression(text: str) -> Node:
    parser = _Parser(text)
    node = parser.parse_operator_chain(OR_PRECEDENCE)
    parser.expect_symbol("")
    return node


def parse_formula_parts(text: str) -> FormulaParts:
    parser = _Parser(text)
    if not any(token.is_symbol("~") for token in parser.tokens[1:]) or parser.is_at_symbol("~"):
        raise build_error_at_span(
            text, (0, len(text)), "A formula needs an outcome, then ~, then regressors, as in y ~ x1 + x2."
        )
    outcome = parser.parse_operator_chain(AND_PRECEDENCE)
    parser.expect_symbol("~")
    sides = FormulaParts(outcome, parser.parse_operator_chain(AND_PRECEDENCE))
    while sides.instruments is None and parser.consume_symbol("|"):
        section = parser.parse_operator_chain(AND_PRECEDENCE)
        if parser.consume_symbol("~"):
            sides = sides._replace(endogenous=section, instruments=parser.parse_operator_chain(AND_PRECEDENCE))
        elif sides.absorbed is None:
            sides = sides._replace(absorbed=section)
        else:
            raise section.build_error(
                "Join fixed effects with +. The parts are: y ~ x | effects | endogenous ~ instruments. "
                "For ivreg's y ~ x | p | z, write y ~ x | p ~ z. For felm's fourth part, pass cluster=."
            )
    parser.expect_symbol("")
    return sides


class _Parser:
    def __init__(self, text: str) -> None:
        self.text = text
        self.tokens = tokenize_formula(text)
        self.token_index = 0
        self.depth = 0

    def peek_token(self, offset: int = 0) -> Token:
        return self.tokens[min(self.token_index + offset, len(self.tokens) - 1)]

    def is_at_symbol(self, symbol: str, offset: int = 0) -> bool:
        return self.peek_token(offset).is_symbol(symbol)

    def consume_symbol(self, symbol: str) -> bool:
        """Advance past `symbol` if it is next, and return whether it was."""
        if not self.is_at_symbol(symbol):
            return False
        self.token_index += 1
        return True

    def expect_symbol(self, symbol: str) -> None:
        """Consume `symbol` or raise. The empty string stands for the end of the text."""
        if self.consume_symbol(symbol):
            return
        if self.is_at_symbol("="):
            stata_hint = " For Stata's (p = z), write y ~ x | p ~ z." if symbol == ")" and "~" in self.text else ""
            raise self.build_error(f"Write == to compare.{stata_hint}")
        if self.is_at_symbol(",") and not symbol:
            raise self.build_error("Join these with +, not with a comma.")
        if self.is_at_symbol("|") and not symbol:
            raise self.build_error("The parts go in this order: y ~ x | fixed effects | endogenous ~ instruments.")
        if self.peek_token().kind in ("word", "number", "quoted", "text"):
            raise self.build_error("An operator such as + is missing here. If this is one name, put it in `backticks`.")
        raise self.build_error(f"Expected {symbol} here." if symbol else f"Unexpected {self.peek_token().value} here.")

    def build_error(self, message: str) -> BetahatError:
        return build_error_at_span(self.text, self.peek_token().span, message)

    def build_node(self, start: int, code: str, kind: NodeKind, value: Any, args: Any = (), options: Any = ()) -> Node:
        """A node that spans the text from `start` to the end of the last token consumed."""
        return Node(code, kind, value, args, options, self.text, (start, self.peek_token(-1).stop))

    def peek_operator(self) -> str:
        """The canonical form of the next operator; empty if the next token cannot be one."""
        token = self.peek_token()
        if token.kind != "word":
            return token.value if token.kind == "symbol" else ""
        if token.value == "not" and self.peek_token(1).value == "in":
            return "not in"
        return _KEYWORD_OPERATORS.get(token.value, "")

    def parse_operator_chain(self, min_precedence: int) -> Node:
        """Parse an expression. Operators of equal precedence form one flat chain, so a long sum is not a deep tree."""
        self.depth += 1
        if self.depth > 2 * limits.NESTING_DEPTH + 1:
            raise self.build_error(f"The formula is nested too deeply; the limit is {limits.NESTING_DEPTH} levels.")
        start = self.peek_token().start
        left = self.parse_operand()
        while (precedence := _OPERATOR_PRECEDENCE.get(self.peek_operator(), 0)) >= min_precedence:
            operators = []
            operands = [left]
            fragments = [left.code]
            while _OPERATOR_PRECEDENCE.get(operator := self.peek_operator()) == precedence:
                self.token_index += len(operator.split())
                operand = self.parse_operator_chain(min(precedence + 1, POWER_PRECEDENCE))  # ^ is right-associative
                operators.append(operator)
                operands.append(operand)
                fragments += [operator if operator in "^:/" else f" {operator} ", operand.code]
            left = self.build_node(start, "".join(fragments), "chain", tuple(operators), tuple(operands))
            _validate_operator_chain(left)
        self.depth -= 1
        return left

    def parse_operand(self) -> Node:
        kind, value, start, _ = self.peek_token()
        if kind == "end" or (kind == "symbol" and value not in ("(", "[", "-", "+", "!")):
            raise self.build_error("A column, a number or an opening parenthesis is missing here.")
        self.token_index += 1
        match kind:
            case "number":
                is_integer = value.isdecimal() and len(value) <= _MAX_INTEGER_DIGITS
                return self.build_number_node(start, int(value) if is_integer else float(value))
            case "text":
                return self.build_node(start, repr(value), "text", value)
            case "symbol" if value in "([":
                return self.parse_group_or_list(start, value)
            case "symbol":
                return self.parse_prefix_operation(start, value)
            case "word":
                return self.parse_word(start, value)
        return self.parse_column(start, value)

    def parse_word(self, start: int, word: str) -> Node:
        """Parse the operand that begins with the unquoted `word`, which has been consumed."""
        if word == "not" and (self.peek_token().kind not in ("symbol", "end") or self.is_at_symbol("(")):
            return self.parse_prefix_operation(start, "!")
        if self.consume_symbol("("):
            if word == "c":
                return self.build_list_node(start, self.parse_list_items(")"))
            return self.parse_call(start, word)
        if word in BOOLEAN_LITERALS:
            return self.build_node(start, word.lower(), "boolean", BOOLEAN_LITERALS[word])
        if word == ".":
            return self.build_node(start, DOT.code, DOT.kind, DOT.value)
        return self.parse_column(start, word)

    def parse_column(self, start: int, name: str) -> Node:
        """The column `name`, which has been consumed, with any brackets that follow it: firm[year]."""
        column = self.build_node(start, quote_column_name(name), "name", name)
        if not self.consume_symbol("["):
            return column
        items = self.parse_list_items("]")
        return self.build_node(start, f"{column.code}[{_join_node_codes(items)}]", "index", None, (column, *items))

    def build_number_node(self, start: int, value: float) -> Node:
        return self.build_node(start, repr(value).removesuffix(".0"), "number", value)

    def parse_prefix_operation(self, start: int, symbol: str) -> Node:
        operand = self.parse_operator_chain(NOT_PRECEDENCE if symbol == "!" else UNARY_PRECEDENCE)
        if symbol == "-" and operand.kind == "number":
            return self.build_number_node(start, -operand.value)
        return operand if symbol == "+" else self.build_node(start, symbol + operand.code, "prefix", symbol, (operand,))

    def parse_group_or_list(self, start: int, opening: str) -> Node:
        items = self.parse_list_items(")" if opening == "(" else "]")
        if opening == "(" and len(items) == 1:
            return self.build_node(start, f"({items[0].code})", "group", None, items)
        return self.build_list_node(start, items)

    def build_list_node(self, start: int, items: tuple[Node, ...]) -> Node:
        return self.build_node(start, f"[{_join_node_codes(items)}]", "list", None, items)

    def parse_list_items(self, closing: str) -> tuple[Node, ...]:
        items = [self.parse_operator_chain(OR_PRECEDENCE)]
        while self.consume_symbol(",") and not self.is_at_symbol(closing):
            items.append(self.parse_operator_chain(OR_PRECEDENCE))
        self.expect_symbol(closing)
        return tuple(items)

    def parse_call(self, start: int, name: str) -> Node:
        """Parse a call after its opening parenthesis. Equivalents from R, fixest and patsy become betahat's."""
        function = FUNCTION_ALIASES.get(name, name)
        span = (start, start + len(name))
        if function not in (*FUNCTION_SIGNATURES, "Q", "relevel"):
            suggestion = suggest_choice(
                FUNCTION_SUGGESTIONS.get(name, name.removeprefix("np.")), FUNCTION_SIGNATURES, 40
            )
            raise build_error_at_span(
                self.text, span, f"There is no function {name}. {get_function_hint(name) or suggestion}"
            )
        arguments = [self.parse_argument(function)]
        while self.consume_symbol(","):
            arguments.append(self.parse_argument(function))
        self.expect_symbol(")")
        match function, arguments:
            case "Q", [("", Node(kind="text", value=column))]:
                return self.build_node(start, quote_column_name(column), "name", column)
            # In R, a number as ref= is the index of a level, so only text has the same meaning here.
            case "relevel", [("", variable), ("" | "ref", Node(kind="text") as level)] if not variable.options:
                function = "factor"
                arguments = [("", variable.args[0] if variable.is_call_to("factor") else variable), ("ref", level)]
            case "Q" | "relevel", _:
                raise build_error_at_span(
                    self.text, span, f"These arguments are not supported. {get_function_hint(name)}"
                )
        return self.bind_call_arguments(span, function, arguments)

    def bind_call_arguments(self, span: tuple[int, int], function: str, arguments: list[tuple[str, Node]]) -> Node:
        """Bind `arguments` to the signature of `function`, whose name occupies `span`."""
        option_names, expression_count = FUNCTION_SIGNATURES[function]
        expression_arguments = arguments[:expression_count]
        option_arguments = arguments[expression_count:]
        options = {keyword or name: node for name, (keyword, node) in zip(option_names, option_arguments, strict=False)}
        if (
            expression_count + len(options) != len(arguments)
            or options.keys() - option_names
            or any(keyword for keyword, _ in expression_arguments)
        ):
            placeholders = ["x"] if expression_count == 1 else ["condition", "yes", "no"]
            usage = ", ".join([*placeholders, *(f"{name}=" for name in option_names)])
            message = f"The arguments do not fit {function}({usage}). {get_function_hint(function) or ''}"
            raise build_error_at_span(self.text, span, message.rstrip())
        start, _ = span
        code = ", ".join(f"{keyword}={node.code}" if keyword else node.code for keyword, node in arguments)
        expressions = tuple(node for _, node in expression_arguments)
        if "by" in options:  # its columns are read, so it is an expression and not a constant
            expressions += _split_group_key(options.pop("by"))
        return self.build_node(start, f"{function}({code})", "call", function, expressions, tuple(options.items()))

    def parse_argument(self, function: str) -> tuple[str, Node]:
        """The keyword, which is empty for a positional argument, and the value."""
        token = self.peek_token()
        if function == "C" and token.kind == "word" and token.value == "Treatment" and self.is_at_symbol("(", 1):
            self.token_index += 2
            _, level = self.parse_argument("Treatment")
            self.expect_symbol(")")
            return "ref", level
        keyword = ""
        if token.kind == "word" and self.is_at_symbol("=", 1):
            keyword = token.value
            self.token_index += 2
        if function in PANEL_FUNCTIONS and (match := _RANGE_PATTERN.match(self.text, self.peek_token().start)):
            return keyword, self.parse_range(match)
        return keyword, self.parse_operator_chain(OR_PRECEDENCE)

    def parse_range(self, match: re.Match[str]) -> Node:
        """The lags 1:3, as the list [1, 2, 3]."""
        first, last = sorted(map(int, match.groups()))
        while self.peek_token().start < match.end():
            self.token_index += 1
        lags = tuple(self.build_number_node(match.start(), lag) for lag in range(first, last + 1))
        return self.build_list_node(match.start(), lags)


def is_condition(node: Node) -> bool:
    return node.is_chain_of("&", "|", *COMPARISON_OPERATORS) or node.is_prefix("!")


def _validate_operator_chain(chain: Node) -> None:
    """Reject idioms of other languages that would evaluate here to something else."""
    numbers = [operand.code for operand in chain.args if operand.kind == "number"]
    if chain.is_chain_of(":") and len(numbers) == len(chain.args):
        raise chain.build_error(
            f"A colon makes no range. Write {numbers[0]} <= x <= {numbers[-1]}, or list the values in []."
        )
    if chain.is_chain_of("&", "|") and numbers:
        raise chain.build_error(f"{numbers[0]} is not a condition. For one of several values, write x in [1, 2].")
    for operator, right in zip(chain.value, chain.args[1:], strict=True):
        if operator in ("in", "not in") and right.kind != "list" and right.find_column_nodes():
            raise right.build_error(
                "`in` takes a list of values, as in year in [2000, 2001]. For nested terms, write a + a:b."
            )


def _split_group_key(node: Node) -> tuple[Node, ...]:
    """The variables of firm, industry^year or [industry, year]."""
    if node.kind == "list" or node.is_chain_of("^", ":"):
        return tuple(variable for operand in node.args for variable in _split_group_key(operand))
    if node.kind not in ("name", "call", "group") or not node.find_column_nodes():
        raise node.build_error("by= takes columns without quotes, as in by=firm or by=industry^year.")
    return (node.args[0] if node.is_call_to("C", "factor") else node,)


def _join_node_codes(items: tuple[Node, ...]) -> str:
    return ", ".join(item.code for item in items)
