"""Recognise equivalent names of one term, such as x:b and b:x, or I(z^2) and z^2."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from betahat.design.plan import decompose_into_powers
from betahat.errors import BetahatError
from betahat.formula.functions import FACTOR_FUNCTIONS, PANEL_FUNCTIONS
from betahat.formula.nodes import Node
from betahat.formula.parser import parse_expression

_TOKEN_PATTERN = re.compile(r"""`[^`]*`|(?<!\w)'[^']*'|"[^"]*"|.""", re.DOTALL)
_LEVEL_PATTERN = re.compile(r"\[(.*?)\](?=:|\Z)", re.DOTALL)
_COMMUTATIVE_OPERATORS = ("+", "*", "&", "|")


class Component(NamedTuple):
    """One operand of an interaction: a variable, or a level of a factor."""

    variable: str
    level: str | None = None


def split_term(name: str) -> Iterator[Component]:
    """Split `name` at the colons that are outside parentheses, quotes and level labels."""
    start = 0
    index = 0
    depth = 0
    while token := _TOKEN_PATTERN.match(name, index):
        level = None if depth else _LEVEL_PATTERN.match(name, index)
        if level or (token[0] == ":" and not depth):
            yield Component(name[start:index], level[1] if level else None)
            start = (level.end() if level else index) + 1
        if token[0] == "(":
            depth += 1
        elif token[0] == ")":
            depth -= 1
        index = max(token.end(), start)
    if start <= len(name):
        yield Component(name[start:])


@lru_cache(4096)
def compute_term_key(name: str, ignore_levels: bool = False) -> Hashable:
    """Return a key that is equal for equivalent names of a term."""
    powers = Counter[Hashable]()
    for variable, level in split_term(name):
        node = _parse_variable(variable.strip())
        if level is None or ignore_levels:
            factors = [(_compute_node_key(atom), power) for atom, power in decompose_into_powers(node)]
        elif node.is_call_to("poly") and level.isdecimal() and _is_raw_polynomial(node):
            factors = [(_compute_node_key(node.args[0]), int(level))]
        else:
            factors = [((_compute_node_key(node), level), 1)]
        powers.update(dict(factors))
    return frozenset(powers.items())


def compute_effect_key(name: str) -> Hashable:
    """Return a key that ignores the order of a fixed effect's grouping variables and of its slopes."""
    key, _, slopes = name.removesuffix("]").partition("[")
    return frozenset(map(compute_term_key, key.split("^"))), frozenset(map(compute_term_key, slopes.split(",")))


def map_canonical_names(
    names_by_model: Iterable[Sequence[str]], compute_key: Callable[[str], Hashable]
) -> list[dict[str, str]]:
    """Return, for each model, a map from canonical names to the names in that model.

    A canonical name is the first name with its key in any model. Two names of one model are never merged, since each
    has a separate estimate.
    """
    canonical_names: dict[Hashable, str] = {}
    name_maps = []
    for names in names_by_model:
        name_set = set(names)
        name_map: dict[str, str] = {}
        for name in names:
            canonical_name = canonical_names.setdefault(compute_key(name), name)
            is_taken = canonical_name in name_set or canonical_name in name_map
            name_map[name if is_taken else canonical_name] = name
        name_maps.append(name_map)
    return name_maps


def _parse_variable(text: str) -> Node:
    """Parse one operand. Term names do not quote columns, so `text` that is not a valid term is a column name."""
    column = Node(text, "name", text)
    try:
        node = parse_expression(text)
    except BetahatError:
        return column
    if node.is_chain_of("+", "-", "*", "/", "%") or not node.find_column_nodes():
        return column
    return node.args[0] if node.is_call_to(*FACTOR_FUNCTIONS) else node


def _is_raw_polynomial(polynomial: Node) -> bool:
    return any(name == "raw" and value.value in (True, 1) for name, value in polynomial.options)


def _compute_node_key(node: Node) -> Hashable:
    """Return a key that ignores the order of commutative operands, and options that have their default value."""
    node = node.unwrapped
    if not node.args:
        return node.label
    operands = [*map(_compute_node_key, node.args)]
    if any(node.is_chain_of(operator) for operator in _COMMUTATIVE_OPERATORS):
        return node.value, frozenset(Counter(operands).items())
    options = {name: value.code for name, value in node.options}
    defaults = {"k": "1"} if node.is_call_to(*PANEL_FUNCTIONS) else {}
    return node.kind, node.value, tuple(operands), frozenset((defaults | options).items())
