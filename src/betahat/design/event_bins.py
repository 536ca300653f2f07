"""The end bins of `event(..., window=)`, which pool every period beyond the window."""

from collections.abc import Iterable, Iterator
from typing import Literal

from betahat.design.layout import Regressor, format_dummy_name
from betahat.design.sample import Design
from betahat.errors import format_list
from betahat.formula.nodes import Node

Direction = Literal["earlier", "later"]


def find_pooled_levels(design: Design, factor: Node) -> dict[str, Direction]:
    """Map the label of each pooled level of `factor` to the direction of the periods that it includes."""
    if not (window := factor.get_option("window")):
        return {}
    first, last = window
    directions: dict[object, Direction] = {first: "earlier", last: "later"}
    levels = design.encodings[factor.code]
    pairs = zip(levels.labels, levels.values, strict=True)
    return {label: directions[value] for label, value in pairs if value in directions}


def find_pooled_terms(design: Design, regressors: Iterable[Regressor]) -> list[str]:
    """Return the names of the `regressors` that include a pooled bin, alone or in an interaction."""
    bins = {(factor, label) for factor in design.plan.factors for label in find_pooled_levels(design, factor)}
    return [regressor.name for regressor in regressors if not bins.isdisjoint(regressor.levels)] if bins else []


def mark_pooled(label: str, is_pooled: bool) -> str:
    """Return the display label of a term. The term name that programs index by has no marker."""
    return label + " (pooled)" if is_pooled else label


def describe_pooled_bin(label: str, direction: Direction) -> str:
    return f"periods {label} and {direction}"


def describe_pooled_bins(design: Design) -> Iterator[str]:
    """Yield one note for each event term that has a window."""
    for factor in design.plan.factors:
        bins = [
            f"{format_dummy_name(factor, label)} ({describe_pooled_bin(label, direction)})"
            for label, direction in find_pooled_levels(design, factor).items()
        ]
        if bins:
            yield f"Pooled event bins: {format_list(bins)}."
