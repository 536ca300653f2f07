"""The options for reading a file, which every function that takes data accepts."""

import codecs
from collections.abc import Sequence
from typing import Any, TypedDict, cast
lazy from traceback import walk_stack

from betahat.errors import BetahatError, suggest_choice, validate_choice

_FOREIGN_OPTION_NAMES = {
    "vcov": ("cov_type", "robust", "se", "se_type", "vce"),
    "where": ("subset", "filter"),
    "separator": ("sep", "delimiter"),
    "missing": ("na_values", "null_values", "na"),
    "header_row": ("header", "skiprows", "skip_rows"),
    "date_order": ("dayfirst",),
    "decimal": ("thousands",),
}
"""The names that other libraries use for each option."""
_UNIVERSAL_OPTIONS = {"decimal", "missing", "text", "date_order", "strict", "stream"}
"""The options that apply to every format."""


class ReadOptions(TypedDict, total=False):
    """The docstring of `betahat.read` describes each option."""

    sheet: str | int | None
    dataset: str | None
    header_row: int | None
    skip_footer: int | None
    column_names: Sequence[str] | None
    separator: str | None
    encoding: str | None
    decimal: str | None
    missing: str | float | Sequence[str | float] | None
    text: str | Sequence[str] | None
    date_order: str | None
    strict: bool | None
    stream: bool | None


def validate_read_options(read_options: ReadOptions) -> ReadOptions:
    """Return the options that are not None, with `missing`, `text` and `column_names` as tuples of strings."""
    validated: dict[str, Any] = {}
    for option, value in read_options.items():
        if option not in ReadOptions.__annotations__:
            raise BetahatError(f"There is no option {option}=. {_suggest_option(option)}")
        if value is not None:
            validated[option] = _validate_option_value(option, value)
    return cast(ReadOptions, validated)


def check_applicable(read_options: ReadOptions, format_options: Sequence[str], data_description: str) -> None:
    """Raise an error for an option that is neither universal nor among `format_options`."""
    inapplicable = read_options.keys() - {*_UNIVERSAL_OPTIONS, *format_options}
    if inapplicable:
        raise BetahatError(f"{min(inapplicable)}= does not apply to {data_description}. Leave it out.")


def _suggest_option(unknown_option: str) -> str:
    if unknown_option in ("absorb", "fe", "fixef"):
        return "Fixed effects go after a bar in the formula: y ~ x | firm + year."
    equivalents = (option for option, names in _FOREIGN_OPTION_NAMES.items() if unknown_option in names)
    choices = [*_list_caller_keywords(), *ReadOptions.__annotations__]
    return suggest_choice(next(equivalents, unknown_option), choices, 30)


def _list_caller_keywords() -> list[str]:
    """List the keyword-only parameters of the public functions on the call stack.

    A public function passes every keyword that it does not recognize as a read option, including misspellings of these.
    """
    keywords: list[str] = []
    for frame, _ in walk_stack(None):
        module_name = frame.f_globals.get("__name__", "")
        if module_name.startswith("betahat.") and not module_name.startswith("betahat.estimators."):
            code = frame.f_code
            keywords += code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount]
    return keywords


def _validate_option_value(option: str, value: Any) -> Any:
    """Return `value` in its canonical form."""
    match option:
        case "missing" | "text" | "column_names":
            is_collection = hasattr(value, "__iter__") and not isinstance(value, str)
            return tuple(map(str, value if is_collection else [value]))
        case "decimal":
            validate_choice(option, value, ".,")
        case "date_order":
            validate_choice(option, value, ("dmy", "mdy", "ymd"))
        case "header_row" | "skip_footer" if type(value) is not int or value < 0:
            raise BetahatError(f"{option} must be a non-negative integer, not {value!r}.")
        case "separator":
            value = "\t" if value in ("tab", r"\t") else value
            if not (isinstance(value, str) and len(value) == 1 and value.isascii()) or value in '"\r\n\0':
                raise BetahatError(f'separator must be one ASCII character, such as ";" or "tab", not {value!r}.')
        case "encoding":
            try:
                "".encode(codecs.lookup(value).name)
            except LookupError, TypeError, ValueError:
                raise BetahatError(f'There is no encoding {value!r}. Name one such as "utf-8" or "cp1252".') from None
    return value
