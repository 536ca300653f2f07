"""The syntax tree of an expression, and errors that point into its source text."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal

from betahat.errors import BetahatError, escape_control_characters

NodeKind = Literal["name", "number", "text", "boolean", "list", "group", "call", "index", "prefix", "chain"]
IDENTIFIER_PATTERN = re.compile(r"(?:[^\W\d]|\.(?!\d))[\w.\u0300-\u036f]*")
BOOLEAN_LITERALS = {"true": True, "True": True, "TRUE": True, "false": False, "False": False, "FALSE": False}
ERROR_CONTEXT_LENGTH = 50


@dataclass(frozen=True, slots=True)
class Node:
    """Two nodes are equal when their canonical `code` is.

    `value` is a name, a literal, a function's name, a prefix operator, or the operators between a chain's `args`.
    """

    code: str
    kind: NodeKind = field(compare=False)
    value: Any = field(compare=False)
    args: tuple[Node, ...] = field(default=(), compare=False)
    options: tuple[tuple[str, Node], ...] = field(default=(), compare=False)
    source_text: str = field(default="", compare=False, repr=False)
    """The parsed text, in which this node occupies `source_span`."""
    source_span: tuple[int, int] = field(default=(0, 0), compare=False, repr=False)

    @property
    def label(self) -> str:
        """The name shown in results, which has no backticks around a column."""
        return str(self.value) if self.kind == "name" else self.code

    @property
    def unwrapped(self) -> Node:
        """The node without any enclosing parentheses or `I()`."""
        return self.args[0].unwrapped if self.kind == "group" or self.is_call_to("I") else self

    def is_call_to(self, *functions: str) -> bool:
        return self.kind == "call" and self.value in functions

    def is_chain_of(self, *operators: str) -> bool:
        """Whether this is a chain all of whose operators are among `operators`."""
        return self.kind == "chain" and all(operator in operators for operator in self.value)

    def is_prefix(self, operator: str) -> bool:
        return self.kind == "prefix" and self.value == operator

    def list_signed_summands(self) -> list[tuple[str, Node]]:
        """The operands of a sum, each with its sign, "+" or "-". Any other node is a single summand."""
        if self.is_chain_of("+", "-"):
            return list(zip(("+", *self.value), self.args, strict=True))
        return [("+", self)]

    def get_option(self, name: str, default: Any = None) -> Any:
        """The value of a call's constant argument."""
        return next((node.literal_value for key, node in self.options if key == name), default)

    @property
    def literal_value(self) -> Any:
        """The value of a literal, or of a list of them."""
        if self.kind == "list":
            return [item.literal_value for item in self.args]
        if self.kind not in ("number", "text", "boolean"):
            raise self.build_error(f"{self.code} must be a number, quoted text, true or false.")
        return self.value

    def iter_nodes(self) -> Iterator[Node]:
        """Yield the subtree in post-order."""
        for argument in self.args:
            yield from argument.iter_nodes()
        yield self

    def find_column_nodes(self) -> list[Node]:
        return [node for node in self.iter_nodes() if node.kind == "name"]

    def build_error(self, message: str) -> BetahatError:
        return build_error_at_span(self.source_text, self.source_span, message)


@lru_cache(256)
def build_column_node(name: str) -> Node:
    """The node for a column that was named outside any formula."""
    return Node(quote_column_name(name), "name", name)


def quote_column_name(name: str) -> str:
    """`name` in formula syntax: in backticks unless it is an identifier."""
    if IDENTIFIER_PATTERN.fullmatch(name) and name not in (".", *BOOLEAN_LITERALS):
        return name
    escaped = name.replace("\\", "\\\\").replace("`", "\\`")
    return f"`{escaped}`"


def build_error_at_span(text: str, span: tuple[int, int], message: str) -> BetahatError:
    """An error that quotes `text`, with carets under the character range `span`."""
    if not text:
        return BetahatError(message)
    start, stop = span
    stop = min(stop, start + 2 * ERROR_CONTEXT_LENGTH)
    before = _format_excerpt(text[max(start - ERROR_CONTEXT_LENGTH, 0) : start])
    marked = _format_excerpt(text[start:stop])
    after = _format_excerpt(text[stop : stop + ERROR_CONTEXT_LENGTH])
    if start > ERROR_CONTEXT_LENGTH:
        before = "…" + before
    if stop + ERROR_CONTEXT_LENGTH < len(text):
        after += "…"
    carets = " " * len(before) + "^" * max(len(marked), 1)
    return BetahatError(f"{message}\n    {before}{marked}{after}\n    {carets}")


def _format_excerpt(text: str) -> str:
    """`text` on one printable line."""
    return escape_control_characters(re.sub(r"\s", " ", text))
