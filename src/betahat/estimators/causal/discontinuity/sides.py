"""The rows on each side of the cutoff, sorted by their distance from it, so that any bandwidth selects a prefix."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from betahat.design.evaluate import evaluate_as_float64, evaluate_expression, get_group_codes
from betahat.design.layout import Regressor
from betahat.design.sample import Sample
from betahat.errors import BetahatError
from betahat.estimators.causal.rows import load_dense_block
from betahat.formula.model import GroupKey
from betahat.formula.nodes import Node
from betahat.kernels.arrays import Floats, Ints
from betahat.kernels.backend import KernelBackend
from betahat.kernels.sorting import sort_with_indices

EPOCH = np.datetime64("1970-01-01")
DAY = np.timedelta64(1, "D")
"""A date is measured in days since `EPOCH`, as by `days()` in a formula."""


class Side(NamedTuple):
    """The rows on one side of the cutoff, nearest first."""

    sign: int
    """−1 below the cutoff, and 1 at or above it."""
    distances: Floats
    """|running variable − cutoff|, in ascending order."""
    distinct_count: int
    """The number of distinct `distances`."""
    columns: Floats
    """The outcome, any treatment and the covariates, minus the sample's `shift`. Shape (columns, rows)."""
    weights: Floats | None
    clusters: Ints | None
    kernels: KernelBackend

    @property
    def label(self) -> str:
        return "below" if self.sign < 0 else "above"


class DiscontinuitySample(NamedTuple):
    """A sample that is split at the cutoff. It holds copies of the rows, repeated by any frequency weights."""

    sample: Sample
    cutoff: float
    is_date: bool
    """Whether the cutoff was given as a date, so that values of the running variable are shown as dates."""
    running_variable: Regressor
    treatment: Node | None
    covariates: Sequence[Regressor]
    cluster_key: GroupKey
    shift: Floats
    """The value of each column in one row near the cutoff. Subtracting it keeps a large offset from costing digits."""
    sides: Sequence[Side]
    """The left side, then the right one."""

    @property
    def running_label(self) -> str:
        return self.running_variable.term[0].args[0].label if self.is_date else self.running_variable.name

    @property
    def nobs(self) -> int:
        return sum(len(side.distances) for side in self.sides)

    @property
    def outcome_count(self) -> int:
        """The number of columns before the covariates: 1 in a sharp design, and 2 in a fuzzy one."""
        return 1 if self.treatment is None else 2

    @property
    def max_distance(self) -> float:
        return max(side.distances.item(-1) for side in self.sides)

    def map_sides[R](self, function: Callable[[Side], R]) -> list[R]:
        return self.sample.design.kernels.map_items(function, self.sides)


@np.errstate(all="ignore")
def split_sample(
    sample: Sample, cutoff: float, is_date: bool, treatment: Node | None, cluster_key: GroupKey
) -> DiscontinuitySample:
    """Split a sample from `load_sample` at `cutoff`. Its first term is the running variable."""
    terms = sample.design.spec.formula.terms
    if terms and (node := terms[0][0]).kind == "name" and sample.partition.columns[node.value].kind == "date":
        raise node.build_error(f'{node.label} is a date, so cutoff must be a date too, such as "2020-03-01".')
    sample, block = load_dense_block(sample, "rdd()")
    design = sample.design
    running_variable, *covariates = _get_checked_regressors(sample)
    columns = [block.dense[regressor.column - 1] for regressor in (design.layout.outcome, *covariates)]
    if treatment is not None:
        columns.insert(1, evaluate_as_float64(treatment, sample.rows))
    clusters = get_group_codes(cluster_key, sample.rows).codes if cluster_key else None
    frequencies = block.weights if design.spec.has_frequency_weights else None
    weights = block.weights if frequencies is None else None

    running_values = block.dense[running_variable.column - 1]
    # The cutoff takes the precision of a float32 column, whose value 2.3 would otherwise be below the cutoff 2.3.
    is_float32 = evaluate_expression(running_variable.term[0], sample.rows).values.dtype == np.float32
    boundary = float(np.float32(cutoff)) if is_float32 else cutoff
    _check_cutoff(boundary, is_date, block.select_used_rows(running_values), running_variable.name)

    def sort_side(sign: int) -> Side:
        is_on_side = running_values < boundary if sign < 0 else running_values >= boundary
        rows = np.flatnonzero(is_on_side if block.keep is None else is_on_side & block.keep)
        if frequencies is not None:
            rows = rows.repeat(frequencies[rows].astype(np.intp))
        distances, order = sort_with_indices(np.abs(running_values.take(rows) - boundary))
        sorted_columns = np.empty((len(columns), len(rows)))
        for column, out in zip(columns, sorted_columns, strict=True):
            _take_rows(column, rows, order, out)
        distinct_count = 1 + int(np.count_nonzero(distances[1:] != distances[:-1]))
        side_weights, side_clusters = (_take_rows(values, rows, order) for values in (weights, clusters))
        return Side(sign, distances, distinct_count, sorted_columns, side_weights, side_clusters, design.kernels)

    sides = design.kernels.map_items(sort_side, (-1, 1))
    shift = sides[1].columns[:, 0].copy()
    design.kernels.map_items(lambda side: np.subtract(side.columns, shift[:, None], side.columns), sides)
    return DiscontinuitySample(
        sample, cutoff, is_date, running_variable, treatment, covariates, cluster_key, shift, sides
    )


def format_running_value(value: float, is_date: bool) -> str:
    if not is_date:
        return f"{value:.15g}"
    timestamp = EPOCH + np.timedelta64(round(value * 86_400), "s")
    return str(timestamp).replace("T", " ").removesuffix(" 00:00:00")


def _take_rows(values: Any, rows: Ints, order: Ints, out: Any = None) -> Any:
    """Return values[rows[order]]. Selecting the ascending `rows` first halves the range of the random reads."""
    return None if values is None else values.take(rows, mode="clip").take(order, out=out, mode="clip")


def _get_checked_regressors(sample: Sample) -> list[Regressor]:
    """Return the regressors after the intercept, of which the first must be a numeric term of one column."""
    formula = sample.design.spec.formula
    if formula.absorbed:
        raise BetahatError("rdd() does not absorb fixed effects. Add them as covariates: y ~ x + factor(state).")
    if formula.endogenous:
        raise BetahatError('rdd() takes no instruments. For a fuzzy design, pass treatment="column".')
    if not (formula.terms and formula.has_intercept):
        raise BetahatError("rdd() needs a formula with an intercept and the running variable first: vote ~ margin.")
    running_term = formula.terms[0]
    regressors = list(sample.design.layout.regressors[1:])
    if regressors[0].levels or sum(regressor.term == running_term for regressor in regressors) > 1:
        raise running_term[0].build_error(
            "The first term is the running variable, so it must be one numeric column. Covariates come after it, "
            "and degree= sets the polynomial."
        )
    return regressors


def _check_cutoff(cutoff: float, is_date: bool, running_values: Floats, name: str) -> None:
    minimum = running_values.min()
    maximum = running_values.max()
    if not minimum < cutoff < maximum:
        cutoff_text, low, high = (format_running_value(value, is_date) for value in (cutoff, minimum, maximum))
        raise BetahatError(
            f"cutoff={cutoff_text} must lie strictly inside the range of the running variable, which is the first "
            f"term: {name} is from {low} to {high}."
        )
