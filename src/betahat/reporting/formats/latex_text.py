"""Escape text for LaTeX, unless it is a `Latex`, using no package and the default font encoding (OT1).

pylatexenc's encoder assumes T1 and other encodings: its output for "ą" or "«" does not compile in OT1, and it leaves
"|", "--" and combining accents, as in "β̂", unconverted.
"""

import re
import unicodedata
from collections.abc import Iterable
from typing import Self

from betahat.errors import BetahatError, escape_control_characters
lazy from betahat.reporting.formats.latex_to_text import convert_latex_to_text


def _map_characters_to_commands(characters: str, commands: str, template: str) -> dict[str, str]:
    return {character: template % command for character, command in zip(characters, commands.split(), strict=True)}


_CHARACTER_COMMANDS = {
    **{char: "\\" + char for char in "&%$#_{}"},
    **_map_characters_to_commands(
        "\\~^<>|`'",
        "backslash asciitilde asciicircum less greater bar asciigrave quotesingle",
        r"\text%s{}",
    ),
    **_map_characters_to_commands(
        "αβγδεϵζηθϑικλμνξπρστυφϕχψωςΓΔΘΛΞΠΣΥΦΨΩ",
        "alpha beta gamma delta varepsilon epsilon zeta eta theta vartheta iota kappa lambda mu nu xi pi rho sigma tau "
        "upsilon varphi phi chi psi omega varsigma Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega",
        r"$\%s$",
    ),
    **_map_characters_to_commands("≤≥≠≈∞∆∂∑∈×", "le ge ne approx infty Delta partial Sigma in times", r"$\%s$"),
    **_map_characters_to_commands("ΑΒΕΖΗΙΚΜΝΟΡΤΧο", "A B E Z H I K M N O P T X o", "%s"),
    **_map_characters_to_commands("⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻", "0 1 2 3 4 5 6 7 8 9 + -", "$^{%s}$"),
    **_map_characters_to_commands("₀₁₂₃₄₅₆₇₈₉ₜᵢ", "0 1 2 3 4 5 6 7 8 9 t i", "$_{%s}$"),
    **{char: rf"{{\fontencoding{{T1}}\selectfont {char}}}" for char in "ąĄęĘįĮųŲðÐþÞđĐŋŊ«»‹›„‚"},
    '"': r'\texttt{"}',
    "−": "$-$",
    "∪": r"$\cup$",
    "′": "$'$",
    "√": r"$\surd$",
}
_ACCENT_COMMANDS = {
    "\u0300": "`",
    "\u0301": "'",
    "\u0302": "^",
    "\u0303": "~",
    "\u0304": "=",
    "\u0307": ".",
    "\u0308": '"',
    "\u0306": "u",
    "\u030c": "v",
    "\u0323": "d",
}
_LATIN_EXTENDED_B_START = "\u0180"
"""LaTeX reads the characters before this code point directly from UTF-8 input."""
_GRAPHEME_PATTERN = re.compile(".[\u0300-\u036f]*")
_LINE_BREAK_OPTION_PATTERN = re.compile(r"^\s*[\[*]")
_TRAILING_COMMAND_PATTERN = re.compile(r"\\[A-Za-z]+\Z")
_LIGATURE_PATTERN = re.compile(r"-(?=-)|,(?=,)")


class Latex(str):
    r"""A label that is written unescaped to LaTeX, such as `Latex(r"$\beta_1$")`. Other formats and plots show "β₁".

    It is a string whose value is the readable text. Join it to other text with `+`, since an f-string drops the LaTeX.

    Args:
        source: The LaTeX, with dollar signs around mathematics.
        text: What the other formats show; by default, `source` converted to Unicode.
    """

    source: str

    def __new__(cls, source: str, text: str | None = None) -> Self:
        if not isinstance(source, str):
            raise BetahatError(rf'Latex takes a string, such as r"$\beta_1$", not {source!r}.')
        if isinstance(source, Latex):
            text = source if text is None else text
            source = source.source
        elif text is None:
            _check_latex_source(source)
            text = convert_latex_to_text(source)
        label = super().__new__(cls, text)
        label.source = source
        return label

    def __add__(self, other: str) -> str:
        return join_texts("", [self, other])

    def __radd__(self, other: str) -> str:
        return join_texts("", [other, self])

    def __str__(self) -> str:
        return self  # so that str() of a label keeps the source

    def __repr__(self) -> str:
        return f"Latex({self.source!r})"

    def __getnewargs__(self) -> tuple[str, str]:  # type: ignore[override]
        return self.source, str.__str__(self)


def join_texts(separator: str, texts: Iterable[str]) -> str:
    """`separator.join(texts)`, which is a `Latex` if any of `texts` is one. The other parts are escaped in it."""
    parts = list(texts)
    text = separator.join(parts)
    if not any(isinstance(part, Latex) for part in parts):
        return text
    # An empty group ends a trailing command, which would otherwise absorb the letters or spaces after it.
    sources = (_TRAILING_COMMAND_PATTERN.sub(r"\g<0>{}", escape_latex(part)) for part in parts)
    return Latex(escape_latex(separator).join(sources), text)


def _check_latex_source(source: str) -> None:
    if re.search("[\a\b\t\v\f\r]", source):
        raise BetahatError(rf'The LaTeX {source!r} has a control character. Write a raw string, as in r"$\beta$".')
    unescaped = re.sub(r"\\.", "", source)
    if unescaped.count("{") != unescaped.count("}") or unescaped.count("$") % 2:
        raise BetahatError(rf"The LaTeX {source!r} has an unmatched brace or dollar sign. A literal dollar sign is \$.")


def escape_latex(text: str) -> str:
    """Return LaTeX that typesets `text` literally, or the source of a `Latex`.

    Other scripts, such as Chinese, are unchanged: they need XeLaTeX or LuaLaTeX, and a font that has them.
    """
    if isinstance(text, Latex):
        return _LINE_BREAK_OPTION_PATTERN.sub(r"{}\g<0>", text.source)
    graphemes = _GRAPHEME_PATTERN.findall(unicodedata.normalize("NFC", escape_control_characters(text)))
    escaped_text = "".join(map(_escape_grapheme, graphemes))
    escaped_text = _LIGATURE_PATTERN.sub(r"\g<0>{}", escaped_text)
    # A leading bracket or asterisk would be parsed as an option of the preceding line break.
    return _LINE_BREAK_OPTION_PATTERN.sub(r"{}\g<0>", escaped_text)


def _escape_grapheme(grapheme: str) -> str:
    """Escape one base character and the combining accents that follow it."""
    if grapheme in _CHARACTER_COMMANDS:
        return _CHARACTER_COMMANDS[grapheme]
    if len(grapheme) == 1 and grapheme < _LATIN_EXTENDED_B_START:
        return grapheme
    base, *accents = list(unicodedata.normalize("NFD", grapheme))
    is_base_supported = base.isascii() or base in _CHARACTER_COMMANDS
    if not (accents and is_base_supported and all(accent in _ACCENT_COMMANDS for accent in accents)):
        return "".join(_CHARACTER_COMMANDS.get(character, character) for character in grapheme)
    text = _CHARACTER_COMMANDS.get(base, base)
    for accent in accents:
        text = rf"\{_ACCENT_COMMANDS[accent]}{{{text}}}"
    return text
