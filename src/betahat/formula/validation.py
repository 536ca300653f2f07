"""Validation of the formula of a new fit. A saved fit is parsed without it, so that the fit always loads."""

from collections.abc import Sequence
from functools import lru_cache

from betahat.formula.hints import check_syntax
from betahat.formula.model import Formula, parse_formula
lazy from betahat.formula.exogeneity import check_exogeneity

_check_exogeneity_once = lru_cache(256)(check_exogeneity)


def parse_valid_formula(text: str, column_names: Sequence[str]) -> Formula:
    """Parse `text`, and reject other programs' syntax and exogenous terms that depend on endogenous ones."""
    if isinstance(text, str):
        check_syntax(text)
    formula = parse_formula(text, column_names)
    if formula.endogenous:
        _check_exogeneity_once(formula)
    return formula
