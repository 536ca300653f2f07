"""The layout of a balance table."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import isnan
from typing import Any

import numpy as np
import polars as pl

from betahat.diagnostics.balance import Balance, JointTest, VariableBalance
from betahat.display.grid import (
    Cell,
    Grid,
    GridRow,
    NumericCell,
    build_column_alignments,
    build_column_spans,
)
from betahat.display.number_format import choose_common_format, format_named_value, format_p_value, format_significant
from betahat.reporting.describe.style import DescriptiveStyle
from betahat.reporting.regression_table.estimates import ROUNDING_TOLERANCE
from betahat.reporting.regression_table.terms import TermLabeler
from betahat.reporting.table import FormattedTable


@dataclass(frozen=True, eq=False, repr=False)
class BalanceTable(FormattedTable):
    """Each arm's means, their differences from the reference arm, and a joint test. Print it, or `save` it."""

    joint_test: JointTest = field(kw_only=True)
    """The F test that no variable predicts the arm: `statistic`, `df`, `df2`, `p_value` and `nobs`."""
    notes: Sequence[str] = field(kw_only=True)
    """The rows that were dropped, by cause, and any warnings about the standard errors."""

    def tidy(self) -> pl.DataFrame:
        """Return `frame`, which has a row for each variable in each arm other than the reference."""
        return self.frame

    def glance(self) -> pl.DataFrame:
        """Return the joint test as one row: statistic, df, df2, p_value and nobs."""
        return pl.DataFrame(
            [self.joint_test._asdict()], schema_overrides=dict.fromkeys(("statistic", "p_value"), pl.Float64)
        )


def build_balance_table(
    balance: Balance,
    by: str,
    method_notes: Sequence[str],
    style: DescriptiveStyle,
    labeler: TermLabeler,
    input_paths: Sequence[str],
) -> BalanceTable:
    """`method_notes` describe the strata and the weights."""
    reference, *others = balance.arm_labels
    spanner_labels = ["Mean, by " + labeler(by)] * len(balance.arm_labels)
    spanner_labels += [f"{label} − {reference}" for label in others for _ in range(2)]
    headings = ["", *balance.arm_labels, *["Difference", "p"] * len(others)]
    rows = [row for variable in balance.variables for row in _build_variable_rows(variable, labeler, style.digits or 0)]
    counts = [max(counts) for counts in zip(*(variable.counts for variable in balance.variables), strict=True)]
    count_cells = [NumericCell(f"{count:,}", is_decimal_aligned=False, value=count) for count in counts]
    count_row: GridRow = ["N", *count_cells, *["", ""] * len(others)]
    alignments = build_column_alignments(1, len(headings) - 1, "center")
    grid = Grid(headings, alignments, [rows, [count_row]], [build_column_spans(spanner_labels)])
    notes = [
        _describe_joint_test(balance.joint_test),
        f"Standard errors in parentheses: {balance.covariance_name}.",
        *method_notes,
        *balance.notes,
    ]
    document = style.build_document([grid], list(map(labeler.relabel_note, notes)))
    records = list(_iter_records(balance))
    return BalanceTable(document, records, input_paths, joint_test=balance.joint_test, notes=tuple(balance.notes))


def _build_variable_rows(variable: VariableBalance, labeler: TermLabeler, digits: int) -> list[GridRow]:
    """The numbers share a format, in which only rounding error prints as zero."""
    means = variable.means
    differences = variable.differences
    magnitudes = np.abs([*means.estimate, *means.std_error, *differences.estimate[1:], *differences.std_error[1:]])
    threshold = ROUNDING_TOLERANCE * np.fmax.reduce(magnitudes)
    number_format = choose_common_format(magnitudes[magnitudes > threshold].tolist(), digits)

    def build_cell(value: float, template: str = "{}") -> Cell:
        return "" if isnan(value) else NumericCell(template.format(format(value, number_format)), value=value)

    estimates = [labeler(variable.name), *map(build_cell, means.estimate.tolist())]
    std_errors = ["", *(build_cell(value, "({})") for value in means.std_error.tolist())]
    for arm in range(1, len(variable.counts)):
        p_value = differences.p_value.item(arm)
        p_value_cell = "" if isnan(p_value) else NumericCell(format_p_value(p_value, max(digits, 3)), value=p_value)
        estimates += [build_cell(differences.estimate.item(arm)), p_value_cell]
        std_errors += [build_cell(differences.std_error.item(arm), "({})"), ""]
    return [estimates, std_errors]


def _describe_joint_test(test: JointTest) -> str:
    if test.statistic is None:
        return "There is no joint test: too few complete rows or clusters, or the variables determine the arm."
    p_value = format_named_value("p", format_p_value(test.p_value))
    statistic = f"F({test.df}, {test.df2:.0f}) = {format_significant(test.statistic)}"
    return f"Joint test: {statistic}, {p_value}, N = {test.nobs:,}."


def _iter_records(balance: Balance) -> Iterator[dict[str, Any]]:
    for name, counts, means, differences in balance.variables:
        for arm, label in enumerate(balance.arm_labels[1:], 1):
            values = {
                "reference_mean": means.estimate[0],
                "reference_std_error": means.std_error[0],
                "mean": means.estimate[arm],
                "mean_std_error": means.std_error[arm],
                "difference": differences.estimate[arm],
                "std_error": differences.std_error[arm],
                "statistic": differences.statistic[arm],
                "p_value": differences.p_value[arm],
            }
            numbers = {column: None if isnan(value) else float(value) for column, value in values.items()}
            yield {"variable": name, "group": label, **numbers, "reference_nobs": counts[0], "nobs": counts[arm]}
