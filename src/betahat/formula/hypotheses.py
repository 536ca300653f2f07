"""Parse restrictions on coefficients, such as "educ = 2 * exper^2", in which terms have their printed names."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

from betahat.errors import BetahatError, suggest_choice
from betahat.formula.derivative import DIFFERENTIABLE_FUNCTIONS, ZERO
from betahat.formula.nodes import Node, build_error_at_span, quote_column_name
from betahat.formula.parser import parse_expression
from betahat.formula.terms import expand_terms, format_term_label
from betahat.formula.tokens import tokenize_formula

_BACKTICKED_NAME_PATTERN = r"`(?:[^`\\]|\\.)*`"
_TERM_NAME_PATTERN = r"[\w.]+(?:\[[^\[\]]*\])?"
_NAME_TOKEN_PATTERN = re.compile(r"[\w.]+|\*\*|\S")
_NUMBER_PATTERN = re.compile(r"[-+.\d]+(e\d+)?")
_POWER_IN_I_PATTERN = re.compile(r"I\((.+\^[\d.]+)\)")
_LAG_RANGE_PATTERN = re.compile(r"(?:lag|lead|diff)\(.+,\s*(?:k\s*=\s*)?(?:-?\d+\s*:\s*-?\d+|\[.*\])\s*\)")

type Alternative = Literal["two-sided", "greater", "less"]
ALTERNATIVES = ("two-sided", "greater", "less")
_ALTERNATIVE_BY_OPERATOR: dict[str, Alternative] = {">": "greater", "<=": "greater", "<": "less", ">=": "less"}
"""A null hypothesis includes equality, so a strict inequality states the alternative and a weak one the null."""


class Hypothesis(NamedTuple):
    """The restriction `left = right`, whose name nodes are terms."""

    left: Node
    right: Node
    alternative: Alternative = "two-sided"


def parse_hypotheses(text: str, terms: Sequence[str]) -> Iterator[Hypothesis]:
    """Commas separate restrictions. "a" means a = 0, "a = b = 0" sets both to 0, and "a = b = c" equates neighbours."""
    text = _quote_term_names(text, terms)
    sides: list[Node] = []
    start = 0
    for token in tokenize_formula(text):
        ends_restriction = token.kind == "end" or token.is_symbol(",")
        if not (ends_restriction or token.is_symbol("=") or token.is_symbol("==")):
            continue
        side_text = text[start : token.start].strip()
        if not side_text:
            raise build_error_at_span(text, token.span, 'A term or a number is missing here, as in "educ = 0.1".')
        side = parse_expression(side_text)
        if side.is_chain_of(*_ALTERNATIVE_BY_OPERATOR) and len(side.args) == 2 and ends_restriction and not sides:
            yield _parse_inequality(side, terms)
            start = token.stop
            continue
        _validate_restriction_side(side, terms)
        sides.append(side)
        start = token.stop
        if ends_restriction:
            yield from _expand_chained_equality(sides)
            sides = []


def expand_lag_range(text: str, terms: Sequence[str]) -> list[str] | None:
    """Return the terms that `text` stands for if it is a range such as lag(x, 0:4), and otherwise None."""
    if not _LAG_RANGE_PATTERN.fullmatch(text) or (call := parse_expression(text)).kind != "call":
        return None
    names = []
    for term in expand_terms(call).terms:
        name = format_term_label(term)
        spellings = (name, name.replace(", 1)", ")"), f"{call.value}({name}, 0)")
        if (spelling := next((spelling for spelling in spellings if spelling in terms), None)) is None:
            raise BetahatError(f"There is no term {name!r}, which {text} includes. {suggest_choice(name, terms)}")
        names.append(spelling)
    return names


def format_without_backticks(node: Node) -> str:
    """The code of `node`, with its terms as they are printed."""
    return re.sub(_BACKTICKED_NAME_PATTERN, lambda match: tokenize_formula(match[0])[0].value, node.code)


def _parse_inequality(comparison: Node, terms: Sequence[str]) -> Hypothesis:
    left, right = comparison.args
    _validate_restriction_side(left, terms)
    _validate_restriction_side(right, terms)
    alternative = _ALTERNATIVE_BY_OPERATOR[comparison.value[0]]
    if left.find_column_nodes():
        return Hypothesis(left, right, alternative)
    return Hypothesis(right, left, "less" if alternative == "greater" else "greater")


def _expand_chained_equality(sides: list[Node]) -> list[Hypothesis]:
    *others, last = sides if len(sides) > 1 else [*sides, ZERO]
    pairs = pairwise(sides) if last.find_column_nodes() else ((side, last) for side in others)
    return [Hypothesis(left, right) if left.find_column_nodes() else Hypothesis(right, left) for left, right in pairs]


def _quote_term_names(text: str, terms: Sequence[str]) -> str:
    """Put backticks around the terms in `text`. Names such as exper^2 contain operators, so the longest match wins."""
    term_names = set(terms)
    terms_by_spelling = {match[1]: term for term in terms if (match := _POWER_IN_I_PATTERN.fullmatch(term))}
    terms_by_spelling |= {term: term for term in terms}
    normalized_text = _normalize_spelling(text)
    spellings = [
        spelling
        for spelling in terms_by_spelling
        if _normalize_spelling(spelling) in normalized_text
        if spelling.strip() and not _NUMBER_PATTERN.fullmatch(spelling)
    ]
    spellings.sort(key=len, reverse=True)

    def quote_match(match: re.Match[str]) -> str:
        name = match[0]
        if match.lastindex is None:  # an unknown level is quoted too, so that the error reports its full name
            return quote_column_name(name) if name.endswith("]") else name
        return quote_column_name(name if name in term_names else terms_by_spelling[spellings[match.lastindex - 1]])

    capture_groups = [f"({_build_term_pattern(spelling)})" for spelling in spellings]
    return re.sub("|".join([*capture_groups, _BACKTICKED_NAME_PATTERN, _TERM_NAME_PATTERN]), quote_match, text)


def _normalize_spelling(text: str) -> str:
    return "".join(text.split()).replace("**", "^")


def _build_term_pattern(name: str) -> str:
    """A regular expression that matches `name` with any spacing, but not as the prefix of a longer identifier."""
    tokens = _NAME_TOKEN_PATTERN.findall(name)
    patterns = [r"(?:\^|\*\*)" if token in ("^", "**") else re.escape(token) for token in tokens]
    return r"\s*".join(patterns) + r"(?![\w.])"


def _validate_restriction_side(side: Node, terms: Sequence[str]) -> None:
    """Raise unless `side` is a differentiable expression in `terms` and numbers."""
    for node in reversed([*side.iter_nodes()]):
        if node.kind == "index" or (node.kind == "name" and node.value not in terms) or node.is_chain_of(":"):
            name = format_without_backticks(node)
            raise node.build_error(f"There is no term {name!r}. {suggest_choice(name, terms)}")
        is_operand = node.kind in ("name", "number", "group")
        is_arithmetic = node.is_chain_of("+", "-", "*", "/", "^") or node.is_prefix("-")
        if not (is_operand or is_arithmetic or node.is_call_to(*DIFFERENTIABLE_FUNCTIONS)):
            raise node.build_error(
                'A restriction is an equation in terms and numbers, such as "educ = 2 * exper", or one inequality, '
                'such as "educ > 0".'
            )
