"""Check the range of the outcome, and compute its mean."""

from functools import partial
from operator import add
from typing import NamedTuple

import numpy as np

from betahat.design.encoding import check_rows_remain
from betahat.design.partition import RowRange
from betahat.design.sample import Sample
from betahat.errors import BetahatError
from betahat.estimators.glm.families import Family
from betahat.linalg.block import Block
from betahat.linalg.moments import NO_SHIFT

MIN_OUTCOME_SCALE = 1e-50
"""Keeps the means far above exp(−`MAX_EXPONENT`), at which they are clipped."""


class OutcomeSummary(NamedTuple):
    """Statistics of consecutive rows. Addition appends the rows of the right operand."""

    row_count: int
    weight_sum: float
    outcome_sum: float
    minimum: float
    maximum: float
    has_proportions: bool
    """Whether a bounded outcome has values strictly between its bounds."""
    first_invalid: tuple[int, float] | None
    """The index and the outcome of the first row that is out of range."""

    @property
    def mean(self) -> float:
        return self.outcome_sum / self.weight_sum

    def __add__(self, other: OutcomeSummary) -> OutcomeSummary:  # type: ignore[override]
        later_invalid = other.first_invalid and (self.row_count + other.first_invalid[0], other.first_invalid[1])
        return OutcomeSummary(
            self.row_count + other.row_count,
            self.weight_sum + other.weight_sum,
            self.outcome_sum + other.outcome_sum,
            min(self.minimum, other.minimum),
            max(self.maximum, other.maximum),
            self.has_proportions or other.has_proportions,
            self.first_invalid or later_invalid,
        )


def check_numeric_outcome(sample: Sample, family: Family) -> None:
    """Refuse a text outcome of a binary model, for which only the user knows the category that counts as 1."""
    node = sample.design.spec.formula.outcome
    if node.kind != "name" or family.upper_bound != 1:
        return
    column = sample.partition.columns[node.value]
    if column.kind == "text" and len(column.labels):
        raise BetahatError(
            f"The outcome of {family.method.lower()} must be {family.outcome_requirement}, but {node.label} is text. "
            f"Write the outcome as a condition, such as {node.code} == {max(column.labels)!r}."
        )


def summarize_outcome(sample: Sample, family: Family) -> tuple[Sample, OutcomeSummary]:
    """Return the sample with the statistics of this pass, and the summary.

    Raises:
        BetahatError: An outcome is out of range, or all are at the same bound.
    """
    summary: OutcomeSummary
    summary, statistics = sample.reduce_blocks(partial(_summarize_block, family), add, NO_SHIFT)
    check_rows_remain(statistics)
    name = sample.design.layout.outcome.name
    function_name = family.method.lower()
    if summary.first_invalid is not None:
        row, value = summary.first_invalid
        raise BetahatError(
            f"The outcome of {function_name} must be {family.outcome_requirement}, but {name} is {value:.15g} in row "
            f"{row + 1:,} (counting from 1). Recode the outcome, or exclude such rows with where=."
        )
    if summary.maximum == 0 or summary.minimum == family.upper_bound:
        raise BetahatError(
            f"{name} is {summary.maximum:g} in every row used, so the {function_name} estimates do not exist. "
            "Check the outcome and where=."
        )
    if summary.maximum < MIN_OUTCOME_SCALE:
        raise BetahatError(
            f"The largest value of {name}, {summary.maximum:g}, is too small to fit. Rescale the outcome."
        )
    return sample._replace(statistics=statistics), summary


def _summarize_block(family: Family, block: Block, _: RowRange) -> OutcomeSummary:
    outcome = block.select_used_rows(block.dense[0])
    minimum = float(outcome.min(initial=np.inf))
    maximum = float(outcome.max(initial=-np.inf))
    first_invalid = None
    if minimum < 0 or maximum > family.upper_bound:
        values = block.fill_excluded_rows(block.dense[0])
        row = int(((values < 0) | (values > family.upper_bound)).argmax())
        first_invalid = (row, float(values[row]))
    has_proportions = family.upper_bound == 1 and bool(((outcome > 0) & (outcome < 1)).any())
    if block.weights is None:
        sums = (float(len(outcome)), float(outcome.sum()))
    else:
        sums = (float(block.weights.sum()), float(block.select_used_rows(block.weights) @ outcome))
    return OutcomeSummary(block.row_count, *sums, minimum, maximum, has_proportions, first_invalid)
