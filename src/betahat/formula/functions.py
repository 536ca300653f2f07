"""The functions that a formula may call. No other name is ever looked up."""

from typing import NamedTuple


class FunctionSignature(NamedTuple):
    option_names: tuple[str, ...] = ()
    """Constant arguments, which follow the expressions, by position or by name."""
    expression_count: int = 1


MATH_FUNCTIONS = ("log", "log1p", "log2", "log10", "exp", "sqrt", "abs", "asinh", "sin", "cos", "floor", "ceil")
CALENDAR_FUNCTIONS = ("year", "quarter", "month", "days")
BINNING_FUNCTIONS = ("event", "cut")
"""These make a factor from a number."""
FACTOR_FUNCTIONS = ("factor", "C", *BINNING_FUNCTIONS)
STATEFUL_TRANSFORMS = ("scale", "center", "poly", "winsor", "mean")
"""These estimate parameters from the sample, and reuse them in prediction."""
PANEL_FUNCTIONS = ("lag", "lead", "diff")
CROSS_ROW_FUNCTIONS = (*PANEL_FUNCTIONS, "mean")
"""These read other rows, so a call is a variable of its own, which stays constant when its argument changes."""

FUNCTION_SIGNATURES = {
    **dict.fromkeys(("I", "is_missing", "scale", "center", *MATH_FUNCTIONS, *CALENDAR_FUNCTIONS), FunctionSignature()),
    **dict.fromkeys(PANEL_FUNCTIONS, FunctionSignature(("k",))),
    "factor": FunctionSignature(("ref",)),
    "C": FunctionSignature(("ref",)),
    "event": FunctionSignature(("ref", "window")),
    "cut": FunctionSignature(("breaks", "right", "ref")),
    "mean": FunctionSignature(("by",)),
    "poly": FunctionSignature(("degree", "raw")),
    "winsor": FunctionSignature(("p",)),
    "ifelse": FunctionSignature(expression_count=3),
}
FUNCTION_ALIASES = {
    **{f"{module}.{name}": name for module in ("np", "numpy", "math") for name in MATH_FUNCTIONS},
    "np.arcsinh": "asinh", "np.absolute": "abs", "np.where": "ifelse", "if_else": "ifelse", "fifelse": "ifelse",
    "ceiling": "ceil", "as.factor": "factor", "is.na": "is_missing", "l": "lag", "f": "lead", "d": "diff",
}  # fmt: skip
"""The names in NumPy, R and fixest of functions with the same meaning."""
FUNCTION_SUGGESTIONS = {"ln": "log"}
"""For unknown functions that do not resemble the name of their equivalent."""
