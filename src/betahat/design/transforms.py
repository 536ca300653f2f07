"""Transforms of one variable: scale, center, poly and winsor, which are fitted to the rows used; event and cut."""

from itertools import pairwise
from math import inf
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from betahat import limits
from betahat.formula.model import GroupKey
from betahat.formula.nodes import Node
from betahat.io.columns import Column
from betahat.kernels.arrays import Floats, Ints

COMPLEX_STEP = 2.0**-200
_INFINITY_BY_CODE = {"inf": inf, "-inf": -inf, "np.inf": inf, "-np.inf": -inf}


class OrthogonalPolynomials(NamedTuple):
    """The recurrence p₋₁ = 0, p₀ = 1, pₖ₊₁ = ((x − origin − centres[k]) pₖ − spreads[k−1] pₖ₋₁) / spreads[k].

    Each pₖ has mean square 1 over the `count` rows used, and is orthogonal to the others.
    """

    origin: Any
    centres: tuple[Any, ...] = ()
    norms: tuple[Any, ...] = ()
    count: Any = 0

    def evaluate_unscaled(self, x: Floats, degree: int) -> Floats:
        """The polynomial of this degree, before the division by its norm."""
        x = x - self.origin
        previous = np.zeros(())
        current = np.ones(())
        for k in range(degree):
            if k:
                current = _divide_by_norm(current, self.norms[k - 1])
            following = (x - self.centres[k]) * current - (self.norms[k - 1] * previous if k else 0)
            previous = current
            current = following
        return current


class WinsorBounds(NamedTuple):
    lower: Any
    upper: Any


class GroupedEncoding(NamedTuple):
    """An encoding whose parameters are arrays, with an entry for each group of `key`."""

    key: GroupKey
    encoding: OrthogonalPolynomials | WinsorBounds

    def select_groups(self, codes: Ints) -> OrthogonalPolynomials | WinsorBounds:
        """Return the encoding with the parameters of the group of each of `codes`."""

        def select_entries(parameter: Any) -> Any:
            return tuple(map(select_entries, parameter)) if isinstance(parameter, tuple) else parameter[codes]

        return type(self.encoding)(*map(select_entries, self.encoding))


def format_encoding_key(node: Node) -> str:
    """The name of a transform's encoding, which the columns of one `poly` share."""
    return node.code[: node.code.rindex("[")] if node.get_option("column") else node.code


def format_order_key(node: Node) -> str:
    """The name of the encoding that keeps the declared order of a text column's labels."""
    return f"order of {node.find_column_nodes()[0].code}"


def parse_poly_degree(node: Node) -> int:
    degree = node.get_option("degree", 1)
    if type(degree) is not int or not 1 <= degree <= limits.EXPONENT:
        raise node.build_error(f"The degree must be an integer from 1 to {limits.EXPONENT}.")
    return degree


def parse_winsor_share(node: Node) -> float:
    share = node.get_option("p", 0.01)
    if type(share) not in (int, float) or not 0 <= share < 0.5:
        raise node.build_error(
            "winsor takes the share to clip in each tail, from 0 to under 0.5, as in winsor(x, 0.01)."
        )
    return float(share)


def apply_transform(node: Node, encoding: Any, x: Floats) -> Floats:
    result: Floats
    if node.value == "winsor":
        result = np.where(np.isinf(x), x, x.clip(*encoding))
    elif node.value == "center":
        result = encoding.evaluate_unscaled(x, 1)
    elif node.value == "scale":
        standard_deviation = encoding.norms[0] * np.sqrt(encoding.count / (encoding.count - 1))
        result = _divide_by_norm(encoding.evaluate_unscaled(x, 1), standard_deviation)
    else:
        degree = node.get_option("column")
        result = _divide_by_norm(
            encoding.evaluate_unscaled(x, degree), encoding.norms[degree - 1] * np.sqrt(encoding.count)
        )
    return result


def differentiate_transform(node: Node, encoding: Any, x: Any) -> Any:
    """The derivative of `apply_transform`. Polynomials use the complex-step method, which has no cancellation."""
    if node.value == "winsor":
        return np.where((x > encoding.lower) & (x < encoding.upper), 1.0, 0.0)
    return np.imag(apply_transform(node, encoding, x + 1j * COMPLEX_STEP)) / COMPLEX_STEP


def _divide_by_norm(values: Floats, norm: Any) -> Floats:
    """A polynomial whose norm is 0 becomes all zeros, so that it is dropped like any constant."""
    return values / np.where(norm > 0, norm, np.inf)


def compute_event_times(node: Node, times: Floats) -> Column:
    """Periods since an event. Units that never have it (missing or infinite) join the reference period."""
    reference = node.get_option("ref", -1)
    window = node.get_option("window", [-np.inf, np.inf])
    is_pair = isinstance(window, list) and len(window) == 2
    is_numeric = is_pair and all(type(value) in (int, float) for value in (reference, *window))
    if not (is_numeric and window[0] <= reference <= window[1]):
        raise node.build_error("Write event(periods_since, ref=-1, window=[-5, 5]), with ref inside the window.")
    return Column(np.where(np.isfinite(times), times.clip(*window), reference))


def cut_into_intervals(node: Node, column: Column) -> Column:
    """The interval between breaks that contains each value. As in R and pandas, a value outside them is missing."""
    breaks = _parse_breaks(node)
    if (is_right_closed := node.get_option("right", True)) not in (True, False):
        raise node.build_error("Write right=true or right=false, without quotes.")
    template = "({}, {}]" if is_right_closed else "[{}, {})"
    labels = [template.format(*bounds) for bounds in pairwise(repr(value).removesuffix(".0") for value in breaks)]
    # The breaks take the precision of a float32 column, in which 0.1 is not above the break 0.1.
    boundaries = np.array(breaks, np.float32 if column.values.dtype == np.float32 else None)
    indices = np.asarray(boundaries.searchsorted(column.values, "left" if is_right_closed else "right") - 1)
    is_inside = (indices >= 0) & (indices < len(labels)) & np.isfinite(column.values)
    present = is_inside if column.present is None else is_inside & column.present
    return Column((indices * present).astype(np.int32), "text", present, pl.Series(labels), ordered=True)


def _parse_breaks(node: Node) -> list[float]:
    option = dict(node.options).get("breaks")
    items = option.args if option is not None and option.kind == "list" else ()
    values = [item.value if item.kind == "number" else _INFINITY_BY_CODE.get(item.code.lower()) for item in items]
    breaks = [value for value in values if value is not None]
    if len(breaks) < max(len(values), 2) or any(lower >= upper for lower, upper in pairwise(breaks)):
        raise node.build_error("cut takes a list of two or more increasing breaks, as in cut(age, [0, 18, 65, inf]).")
    return breaks
