"""Select coefficients by their own name, or by that of their factor."""

import re
from collections.abc import Sequence


def select_terms(terms: Sequence[str], name: str) -> list[str]:
    """Return `name` if it is among `terms`, and otherwise the dummies of the factor `name`, such as "arm[cash]"."""
    if name in terms:
        return [name]
    return [term for term in terms if re.fullmatch(rf"{re.escape(str(name))}\[(?:(?!\]:).)*\]", term)]
