"""Detect an `event()` term whose units have the event in different periods."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from betahat.design.evaluate import evaluate_as_float64, evaluate_expression
from betahat.design.groups import Value, to_python_values
from betahat.design.row_filter import FilteredBlock
from betahat.design.spec import ModelSpec
from betahat.formula.nodes import Node


def list_calendar_candidates(spec: ModelSpec, factors: Iterable[Node], event: Node) -> Sequence[Node]:
    """Return variables of which one is the calendar time, or none if the model does not reveal it.

    The event is staggered if all of them vary over the rows at its onset, since the calendar time then does.
    """
    argument = event.args[0].unwrapped
    if spec.panel.time:
        return [spec.panel.time]
    if argument.is_chain_of("-") and argument.args[0].find_column_nodes():
        return [argument.args[0]]
    effects = [node for effect in spec.formula.absorbed for node in effect.key]
    effects += [node for node in factors if not node.is_call_to("event")]
    return effects if len(effects) > 1 else []


def collect_onset_values(
    event: Node, onset: Value, candidates: Sequence[Node], blocks: Iterator[FilteredBlock]
) -> set[tuple[int, Value]]:
    """Return pairs of a candidate's index and its lowest or highest value in the rows whose event time is `onset`."""
    pairs = set()
    for block in blocks:
        is_onset = block.mask & (evaluate_as_float64(event.args[0], block.rows) == onset)
        for index, node in enumerate(candidates):
            column = evaluate_expression(node, block.rows)
            is_valid = column.compute_valid_mask()
            rows = np.flatnonzero(is_onset if is_valid is None else is_onset & is_valid)
            if len(rows):
                keys = column.key_values[rows]
                extremes = to_python_values(column.take_rows(rows[[keys.argmin(), keys.argmax()]]))
                pairs |= {(index, value) for value in extremes}
    return pairs


def describe_staggered_events(factors: Iterable[Node], encodings: Mapping[str, Any]) -> Iterator[str]:
    for factor in factors:
        if encodings[factor.code].is_staggered:
            yield (
                f"The event of {factor.args[0].unwrapped.label} is staggered, so these coefficients mix the cohorts' "
                "effects with weights that can be negative. betahat.did allows for effects that differ by cohort."
            )
