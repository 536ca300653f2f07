"""Formulas with several outcomes: `c(y1, y2) ~ x`."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from betahat.formula.nodes import Node
from betahat.formula.parser import parse_formula_parts
from betahat.formula.tokens import tokenize_formula

_OUTCOME_LIST_PATTERN = re.compile(r"\s*(?:c|cbind)\s*\(")


class OutcomeFormulas(NamedTuple):
    """The formulas that one text stands for."""

    texts: tuple[str, ...]
    """A formula for each outcome."""
    outcomes: tuple[Node, ...] = ()
    """Empty if the text has no list of outcomes."""

    def list_dot_candidates(self, column_names: Sequence[str]) -> Sequence[str]:
        """Return the `column_names` to which a dot may expand: those that no outcome uses."""
        used_names = {node.value for outcome in self.outcomes for node in outcome.find_column_nodes()}
        return [name for name in column_names if name not in used_names] if used_names else column_names


def expand_outcomes(text: str) -> OutcomeFormulas:
    """Expand "c(y1, y2) ~ x", or R's "cbind(y1, y2) ~ x", to "y1 ~ x" and "y2 ~ x". Other values are unchanged."""
    if isinstance(text, str) and _OUTCOME_LIST_PATTERN.match(text):
        return _expand_outcome_list(text)
    return OutcomeFormulas((text,))


@lru_cache(64)
def _expand_outcome_list(text: str) -> OutcomeFormulas:
    text = _OUTCOME_LIST_PATTERN.sub("c(", text, count=1)
    outcome_list = parse_formula_parts(text).outcome
    if outcome_list.kind != "list":
        raise outcome_list.build_error("Transform each outcome inside the list, as in c(y1 - rf, y2 - rf) ~ x.")
    seen_outcomes: set[Node] = set()
    for outcome in outcome_list.args:
        if outcome.kind == "list" or outcome.is_chain_of(":"):
            raise outcome.build_error("List each outcome by name, separated by commas.")
        if outcome in seen_outcomes:
            raise outcome.build_error(f"The outcome {outcome.label} is listed twice. Remove one.")
        seen_outcomes.add(outcome)
    right_side = text[next(token.start for token in tokenize_formula(text) if token.is_symbol("~")) :]
    return OutcomeFormulas(tuple(f"{outcome.code} {right_side}" for outcome in outcome_list.args), outcome_list.args)
