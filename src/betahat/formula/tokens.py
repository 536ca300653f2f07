"""Split the text of a formula into tokens."""

import re
from typing import NamedTuple

from betahat import limits
from betahat.errors import BetahatError
from betahat.formula.nodes import IDENTIFIER_PATTERN, build_error_at_span

_TOKEN_PATTERN = re.compile(
    rf"""\s*(?:
        (?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)
      | (?P<word>{IDENTIFIER_PATTERN.pattern})
      | (?P<quoted>`(?:[^`\\]|\\.)*`)
      | (?P<text>"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')
      | (?P<symbol>%in%|%%|\*\*|&&|\|\||[<>=!]=|[-+*/^:~|&!<>=(),%\[\]−])
      | (?P<invalid>\S)
    )""",
    re.VERBOSE | re.DOTALL,
)
_OPERATOR_ALIASES = {"**": "^", "&&": "&", "||": "|", "%in%": "in", "%%": "%", "−": "-"}


class Token(NamedTuple):
    kind: str
    """The name of a group of `_TOKEN_PATTERN`, or "end"."""
    value: str
    start: int
    stop: int

    @property
    def span(self) -> tuple[int, int]:
        return self.start, self.stop

    def is_symbol(self, symbol: str) -> bool:
        """The empty string stands for the end of the text."""
        return self.value == symbol and self.kind in ("symbol", "end")


def tokenize_formula(text: str) -> list[Token]:
    """The tokens of `text`, followed by one of kind "end"."""
    if len(text) > limits.FORMULA_LENGTH:
        raise BetahatError(
            f"The formula has {len(text):,} characters; the limit is {limits.FORMULA_LENGTH:,}. "
            "Write y ~ . to use every column."
        )
    tokens = [_build_token(text, match) for match in _TOKEN_PATTERN.finditer(text.rstrip())]
    return [*tokens, Token("end", "", len(text), len(text))]


def _build_token(text: str, match: re.Match[str]) -> Token:
    kind = str(match.lastgroup)
    value = match[kind]
    span = match.span(kind)
    if kind == "invalid":
        if value in "`'\"":
            raise build_error_at_span(text, span, f"This {value} is never closed.")
        raise build_error_at_span(
            text, span, f"{value!r} has no meaning here. If it is part of a name, put the name in `backticks`."
        )
    if kind in ("quoted", "text"):
        return Token(kind, re.sub(r"""\\([\\`'"])""", r"\1", value[1:-1]), *span)
    return Token(kind, _OPERATOR_ALIASES.get(value, value), *span)
