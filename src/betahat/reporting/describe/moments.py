"""The table of means, variances, covariances and correlations."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import isnan

import numpy as np
import polars as pl

from betahat.display.grid import Grid, GridRow, NumericCell, build_column_alignments
from betahat.display.number_format import format_fixed, format_significant
from betahat.estimators.sample_covariance import SampleCovariance
from betahat.inference.notes import iter_dropped_row_notes
from betahat.kernels.arrays import Floats
from betahat.reporting.describe.statistic_request import HEADINGS
from betahat.reporting.describe.style import DEFAULT_STYLE, DescriptiveStyle
from betahat.reporting.frames import TermValues, build_frame, build_term_values
from betahat.reporting.table import FormattedTable
lazy from betahat.estimators.rank_correlation import compute_rank_comoments

MAX_COLUMNS_PER_GRID = 7
STATISTICS = ("mean", "variance", "sd", "covariance", "correlation")

type NumberFormatter = Callable[[float], str]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SampleMoments(FormattedTable):
    """`frame` has each variable's mean, variance and SD. Variances divide by N − 1."""

    nobs: int
    mean: TermValues
    variance: TermValues
    sd: TermValues
    covariance_matrix: Floats
    correlation_matrix: Floats

    @property
    def covariance(self) -> pl.DataFrame:
        """A row and a column for each variable."""
        return self._build_labeled_frame(self.covariance_matrix)

    @property
    def correlation(self) -> pl.DataFrame:
        """A row and a column for each variable; null for a constant. Spearman's method correlates ranks."""
        return self._build_labeled_frame(self.correlation_matrix)

    def _build_labeled_frame(self, matrix: Floats) -> pl.DataFrame:
        names = list(self.mean)
        label_column = "variable_" if "variable" in names else "variable"
        return build_frame({label_column: names, **dict(zip(names, matrix, strict=True))})


def build_moments_table(
    sample_covariance: SampleCovariance,
    extra_notes: Sequence[str],
    method: str = "pearson",
    stats: Sequence[str] = STATISTICS,
    style: DescriptiveStyle = DEFAULT_STYLE,
) -> SampleMoments:
    """`method` and `stats` are validated options of `moments`."""
    sample, names, means, covariance = sample_covariance
    statistics = sample.statistics
    assert statistics is not None
    variances = covariance.diagonal()
    standard_deviations = np.sqrt(variances)
    correlation = _compute_correlation_matrix(compute_rank_comoments(sample) if method == "spearman" else covariance)
    weights = sample.design.spec.weights
    labeler = style.build_labeler(names, sample.source)
    labels = list(map(labeler, names))
    format_moment = (
        partial(format_significant, digits=7) if style.digits is None else partial(format_fixed, decimals=style.digits)
    )

    grids = []
    univariate = {"mean": means, "variance": variances, "sd": standard_deviations}
    if chosen_names := [name for name in stats if name in univariate]:
        rows = np.column_stack([univariate[name] for name in chosen_names]).tolist()
        grids.append(
            _build_numeric_grid("Variable", [HEADINGS[name] for name in chosen_names], labels, rows, format_moment)
        )
    if "covariance" in stats:
        grids += _iter_lower_triangle_grids("Covariance", labels, covariance, format_moment)
    if "correlation" in stats:
        title = "Spearman correlation" if method == "spearman" else "Correlation"
        grids += _iter_lower_triangle_grids(title, labels, correlation, partial(_format_correlation, style.digits))

    divisor = " Variances and covariances divide by N - 1." if {"variance", "sd", "covariance"} & {*stats} else ""
    notes = [f"N = {statistics.nobs:,}.{divisor}"]
    if weights:
        notes.append("Weights: " + labeler(weights.label) + ".")
    notes += iter_dropped_row_notes(statistics)

    mean = build_term_values(names, means)
    variance = build_term_values(names, variances)
    sd = build_term_values(names, standard_deviations)
    return SampleMoments(
        style.build_document(grids, [*notes, *sample.source.notes, *extra_notes]),
        [{"variable": name, "mean": mean[name], "variance": variance[name], "sd": sd[name]} for name in names],
        sample.source.paths,
        nobs=statistics.nobs,
        mean=mean,
        variance=variance,
        sd=sd,
        covariance_matrix=covariance,
        correlation_matrix=correlation,
    )


def _compute_correlation_matrix(covariance: Floats) -> Floats:
    """The row and the column of a constant variable are NaN."""
    standard_deviations = np.sqrt(covariance.diagonal())
    is_varying = standard_deviations > 0
    scales = np.where(is_varying, standard_deviations, np.nan)
    correlation: Floats = np.clip(covariance / np.outer(scales, scales), -1, 1)
    np.fill_diagonal(correlation, np.where(is_varying, 1.0, np.nan))
    return correlation


def _format_correlation(digits: int | None, value: float) -> str:
    return "" if isnan(value) else f"{value:z.{4 if digits is None else digits}f}"


def _iter_lower_triangle_grids(
    title: str, names: Sequence[str], matrix: Floats, format_number: NumberFormatter
) -> Iterator[Grid]:
    """Yield the lower triangle of `matrix` in grids of at most `MAX_COLUMNS_PER_GRID` columns."""
    for start in range(0, len(names), MAX_COLUMNS_PER_GRID):
        stop = start + MAX_COLUMNS_PER_GRID
        rows = [matrix[row_index, start : min(row_index + 1, stop)].tolist() for row_index in range(start, len(names))]
        yield _build_numeric_grid(title, names[start:stop], names[start:], rows, format_number)


def _build_numeric_grid(
    title: str,
    headings: Sequence[str],
    row_labels: Sequence[str],
    rows: list[list[float]],
    format_number: NumberFormatter,
) -> Grid:
    """`title` heads the column of row labels. A row shorter than `headings` is padded with empty cells."""
    grid_rows: list[GridRow] = []
    for label, values in zip(row_labels, rows, strict=True):
        cells = [NumericCell(format_number(value), value=value) for value in values]
        padding = [""] * (len(headings) - len(values))
        grid_rows.append([label, *cells, *padding])
    return Grid([title, *headings], build_column_alignments(1, len(headings)), [grid_rows])
