"""Number formatting. None and NaN become an empty string, and a nonzero number is never rounded to zero."""

from collections.abc import Iterable
from math import ceil, isfinite, isnan

SCIENTIFIC_NOTATION_EXPONENT = 12
SCIENTIFIC_NOTATION_THRESHOLD = 10.0**SCIENTIFIC_NOTATION_EXPONENT
MAX_WIDENED_DECIMALS = 10
"""Numbers that would need more decimal places are in scientific notation."""


def format_significant(value: float | None, digits: int = 4) -> str:
    """Format `value` to `digits` significant digits, in scientific notation only below 1e-4 or from 1e12."""
    if value is None or isnan(value):
        return ""
    if isinstance(value, int) or value == 0 or not isfinite(value):
        return f"{value:z.0f}"
    text = f"{value:#.{digits}g}"
    if "e" not in text and abs(value) < SCIENTIFIC_NOTATION_THRESHOLD:
        return text.removesuffix(".")
    if 0 < compute_decimal_exponent(value, digits) < SCIENTIFIC_NOTATION_EXPONENT:
        return f"{value:.0f}"
    return f"{value:.{digits - 1}e}"


def format_fixed(value: float | None, decimals: int) -> str:
    """Format `value` to `decimals` decimal places, or to two significant digits if that would round it to zero."""
    if value is None or isnan(value):
        return ""
    if abs(value) >= SCIENTIFIC_NOTATION_THRESHOLD:
        return format_significant(value, max(decimals + 1, 4))
    text = f"{value:z.{decimals}f}"
    if value != 0 and float(text) == 0:
        return format_significant(value, 2)
    return text


def choose_common_format(values: Iterable[float | None], decimals: int) -> str:
    """Return one format specification for all `values`, rounded to `decimals` unless that rounds one to zero.

    The smallest value then gets two significant digits, and the others get as many decimals.
    """
    magnitudes = [abs(value) for value in values if value and isfinite(value)]
    smallest = min(magnitudes, default=1)
    is_widened = float(f"{smallest:.{decimals}f}") == 0
    precision = 1 - compute_decimal_exponent(smallest, 2) if is_widened else decimals
    if (is_widened and precision > MAX_WIDENED_DECIMALS) or max(magnitudes, default=0) >= SCIENTIFIC_NOTATION_THRESHOLD:
        return f"z.{max(decimals, 1)}e"
    return f"z.{precision}f"


def format_p_value(value: float | None, decimals: int = 4, resolution: float = 0) -> str:
    """Format a p-value as "0.0978", or as an upper bound such as "<0.0001".

    Args:
        value: The p-value.
        decimals: The number of decimal places.
        resolution: The smallest p-value that the test can distinguish from zero, as in a bootstrap.
    """
    min_displayed_value = 10.0**-decimals
    if value is not None and value < max(min_displayed_value, resolution):
        upper_bound = max(min_displayed_value, ceil(resolution * 10**decimals) / 10**decimals)
        return f"<{upper_bound:.{decimals}f}"
    return format_fixed(value, decimals)


def format_named_value(name: str, formatted_value: str) -> str:
    """Return text such as "p = 0.0978" or "p < 0.0001"."""
    return f"{name} = {formatted_value}".replace("= <", "< ")


def format_percent(fraction: float) -> str:
    return f"{100 * fraction:.10g}%"


def compute_decimal_exponent(value: float, digits: int = 15) -> int:
    """Return the base-10 exponent of the finite `value` after rounding it to `digits` significant digits."""
    _, _, exponent = f"{value:.{digits - 1}e}".partition("e")
    return int(exponent)
