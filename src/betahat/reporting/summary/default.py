"""The default summary layout. It applies to every estimator, and omits the statistics that one does not supply."""

from collections.abc import Iterator, Sequence
from math import inf, isnan

from betahat.display.grid import Grid, GridRow, NumericCell, TableDocument, build_column_alignments
from betahat.display.number_format import (
    compute_decimal_exponent,
    format_fixed,
    format_p_value,
    format_percent,
    format_significant,
)
from betahat.reporting.summary.statistics import CoefficientRecord, SummaryStatistics, format_named_values

DEFAULT_SIGNIFICANT_DIGITS = 4
MAX_SIGNIFICANT_DIGITS = 12


def build_summary_document(statistics: SummaryStatistics) -> TableDocument:
    metadata = statistics.metadata
    estimate_heading = metadata.ratio_name if statistics.is_exponentiated else "Estimate"
    grid = build_coefficient_grid(
        statistics.coefficients, metadata.level, metadata.min_p_value, estimate_heading, metadata.statistic_name
    )
    if "deviance" in statistics.extra_statistics:
        statistic_lines = [*_format_likelihood_statistics(statistics)]
    else:
        statistic_lines = [*_format_fit_statistics(statistics), *statistics.format_extra_statistics()]
    return TableDocument(
        grids=[grid],
        title=f"{metadata.method}: {statistics.formula}",
        header_lines=[statistics.describe_covariance(), *statistics.describe_specification()],
        notes=[*statistic_lines, *metadata.notes],
    )


def build_coefficient_grid(
    coefficients: Sequence[CoefficientRecord],
    level: float,
    min_p_value: float = 0.0,
    estimate_heading: str = "Estimate",
    statistic_name: str = "t",
) -> Grid:
    """Return the coefficient table. A p-value below `min_p_value`, a bootstrap's resolution, is shown as a bound."""
    percent = format_percent(level)
    headings = ["Term", estimate_heading, "Std. error", statistic_name, "p", f"{percent} low", f"{percent} high"]
    rows = [_format_coefficient_row(coefficient, min_p_value) for coefficient in coefficients]
    return Grid(headings, build_column_alignments(1, len(headings) - 1), [rows])


def _format_coefficient_row(coefficient: CoefficientRecord, min_p_value: float) -> GridRow:
    if coefficient.is_dropped:
        return [coefficient.term, "dropped", "", "", "", "", ""]
    digits = DEFAULT_SIGNIFICANT_DIGITS
    if 100 <= abs(coefficient.statistic) < inf:
        # With a large t statistic, the confidence limits would round to the same text.
        digits = min(compute_decimal_exponent(coefficient.statistic) + 3, MAX_SIGNIFICANT_DIGITS)
    texts = [
        format_significant(coefficient.estimate, digits),
        format_significant(coefficient.std_error),
        format_fixed(coefficient.statistic, 2),
        format_p_value(coefficient.p_value, 4, min_p_value),
        format_significant(coefficient.conf_low, digits),
        format_significant(coefficient.conf_high, digits),
    ]
    return [coefficient.term, *map(NumericCell, texts)]


def _format_likelihood_statistics(statistics: SummaryStatistics) -> Iterator[str]:
    fit = statistics.fit_statistics
    extra = statistics.extra_statistics
    yield format_named_values(
        ("N", f"{fit.nobs:,}"),
        ("log-likelihood", format_fixed(fit.log_likelihood, 2)),
        ("pseudo R²", format_fixed(extra["pseudo_r_squared"], 4)),
    )
    yield format_named_values(
        ("Deviance", f"{format_fixed(extra['deviance'], 2)} on {statistics.df_residual:,} df"),
        ("AIC", format_fixed(fit.aic, 2)),
        ("BIC", format_fixed(fit.bic, 2)),
    )
    if not isnan(extra["wald_statistic"]):
        yield format_named_values(
            (f"Wald χ²({fit.df_model})", format_significant(extra["wald_statistic"])),
            ("p", format_p_value(extra["wald_p_value"])),
        )


def _format_fit_statistics(statistics: SummaryStatistics) -> Iterator[str]:
    fit = statistics.fit_statistics
    r_squared_label = "R²" if statistics.metadata.centred else "uncentred R²"
    yield format_named_values(
        ("N", f"{fit.nobs:,}"),
        (r_squared_label, format_fixed(fit.r_squared, 4)),
        ("adjusted R²", format_fixed(fit.adj_r_squared, 4)),
    )
    if not isnan(fit.sigma):
        yield format_named_values(
            ("Residual SD", f"{format_significant(fit.sigma)} on {statistics.df_residual:,} df"),
            (f"F({statistics.format_f_test_df()})", format_significant(fit.f_statistic)),
            ("p", format_p_value(fit.f_p_value)),
        )
