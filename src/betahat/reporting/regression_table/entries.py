"""The content of a regression table, independent of whether its models are columns or rows."""

from collections.abc import Sequence
from typing import NamedTuple

from betahat.display.grid import Cell


class Entry(NamedTuple):
    """A term or a footer statistic, across the models."""

    label: str
    lines: Sequence[Sequence[Cell]]
    """Each line has a cell for each model. A term has the estimates, and then each secondary statistic."""
    is_specification: bool = False
    """Whether it describes the models, so that panels in which it is the same can share it."""
    is_in_notes: bool = False
    """Whether the cells abbreviate what the notes say in full."""


class Panel(NamedTuple):
    heading: str
    model_names: Sequence[str]
    outcomes: Sequence[str]
    group_labels: Sequence[str]
    """Empty if the models are not grouped."""
    estimates: Sequence[Entry]
    first_stages: Sequence[tuple[str, Sequence[Entry]]]
    """A heading and the instruments' entries, for each endogenous regressor."""
    footer: Sequence[Entry]
