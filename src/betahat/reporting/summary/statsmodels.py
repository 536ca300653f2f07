"""The layout of statsmodels' summary, without its date and time."""

from collections.abc import Iterator, Mapping
from math import nan

from betahat.diagnostics.collinearity import compute_condition_number
from betahat.diagnostics.residual_statistics import (
    NormalityStatistics,
    compute_durbin_watson,
    compute_normality_statistics,
)
from betahat.display.text import measure_terminal_width, pad_text
from betahat.errors import BetahatError
from betahat.estimate import LeastSquaresEstimate
from betahat.reporting.summary.columns import align_text_columns
from betahat.reporting.summary.statistics import CoefficientRecord, SummaryStatistics

LINE_WIDTH = 78
PANEL_WIDTH = 37
COEFFICIENT_COLUMN_WIDTHS = (10, 10, 10, 10, 10, 11, 11)
CONDITION_NUMBER_THRESHOLD = 1000


def render_statsmodels_summary(statistics: SummaryStatistics, regression: LeastSquaresEstimate) -> Iterator[str]:
    notes = statistics.build_footnotes()
    condition_number = nan
    normality = NormalityStatistics()
    durbin_watson = nan
    try:
        condition_number = compute_condition_number(regression)
        normality = compute_normality_statistics(regression)
        durbin_watson = compute_durbin_watson(regression)
    except BetahatError as error:
        notes.append(f"The residuals' statistics are not shown. {error}")
    if statistics.is_classical:
        notes.insert(0, "Standard errors: classical, which assume homoskedastic, uncorrelated errors.")
    if condition_number > CONDITION_NUMBER_THRESHOLD:
        notes.append(
            f"The condition number is {condition_number:.3g}: the terms are nearly collinear, or differ in scale."
        )

    yield from _render_header(statistics)
    yield from _render_coefficient_table(statistics)
    yield "=" * LINE_WIDTH
    yield from _render_diagnostics(normality, durbin_watson, condition_number)
    yield from ("=" * LINE_WIDTH, "", "Notes:")
    for number, note in enumerate(notes, 1):
        yield f"[{number}] {note}"


def _render_header(statistics: SummaryStatistics) -> list[str]:
    metadata = statistics.metadata
    fit = statistics.fit_statistics
    r_squared_suffix = "" if metadata.centred else " (uncentered)"
    covariance_type = "nonrobust" if statistics.is_classical else _abbreviate_covariance_name(metadata.covariance)
    lines = _render_two_panels(
        {
            "Dep. Variable:": statistics.outcome,
            "Model:": metadata.method,
            "Method:": "Least Squares",
            "No. Observations:": str(fit.nobs),
            "Df Residuals:": str(fit.df_residual),
            "Df Model:": str(fit.df_model),
            "Covariance Type:": covariance_type,
        },
        {
            f"R-squared{r_squared_suffix}:": f"{fit.r_squared:.3f}",
            f"Adj. R-squared{r_squared_suffix}:": f"{fit.adj_r_squared:.3f}",
            "F-statistic:": f"{fit.f_statistic:#.4g}",
            "Prob (F-statistic):": f"{fit.f_p_value:#.3g}",
            "Log-Likelihood:": f"{fit.log_likelihood:#.5g}",
            "AIC:": f"{fit.aic:#.4g}",
            "BIC:": f"{fit.bic:#.4g}",
        },
    )
    title = f"{metadata.method} Regression Results".center(LINE_WIDTH)
    return [title, "=" * max(map(measure_terminal_width, lines)), *lines]


def _render_coefficient_table(statistics: SummaryStatistics) -> list[str]:
    level = statistics.metadata.level
    headings = ["", "coef", "std err", "t", "P>|t|", f"[{(1 - level) / 2:.10g}", f"{(1 + level) / 2:.10g}]"]
    rows = [_format_coefficient_row(coefficient) for coefficient in statistics.coefficients]
    heading_line, *lines = align_text_columns([headings, *rows], COEFFICIENT_COLUMN_WIDTHS)
    table_width = measure_terminal_width(heading_line)
    return ["=" * table_width, heading_line, "-" * table_width, *lines]


def _render_diagnostics(normality: NormalityStatistics, durbin_watson: float, condition_number: float) -> list[str]:
    return _render_two_panels(
        {
            "Omnibus:": f"{normality.omnibus:.3f}",
            "Prob(Omnibus):": f"{normality.omnibus_p_value:.3f}",
            "Skew:": f"{normality.skew:.3f}",
            "Kurtosis:": f"{normality.kurtosis:.3f}",
        },
        {
            "Durbin-Watson:": f"{durbin_watson:.3f}",
            "Jarque-Bera (JB):": f"{normality.jarque_bera:.3f}",
            "Prob(JB):": f"{normality.jarque_bera_p_value:#.3g}",
            "Cond. No.": f"{condition_number:#.3g}",
        },
    )


def _abbreviate_covariance_name(covariance_name: str) -> str:
    """Return one word, such as "HC1" for "robust (HC1)". The notes have the full name."""
    first_word, *_ = covariance_name.removeprefix("robust (").split()
    return first_word.rstrip("),")


def _render_two_panels(left_texts_by_label: Mapping[str, str], right_texts_by_label: Mapping[str, str]) -> list[str]:
    left_lines = _render_panel(left_texts_by_label, PANEL_WIDTH)
    right_lines = _render_panel(right_texts_by_label, PANEL_WIDTH + 1)
    return [f"{left}   {right}" for left, right in zip(left_lines, right_lines, strict=True)]


def _render_panel(texts_by_label: Mapping[str, str], min_width: int) -> list[str]:
    """Return lines of equal width, with each label left-aligned and its value right-aligned."""
    line_widths = [len(label) + 1 + measure_terminal_width(text) for label, text in texts_by_label.items()]
    panel_width = max(min_width, *line_widths)
    return [label + pad_text(text, panel_width - len(label), "right") for label, text in texts_by_label.items()]


def _format_coefficient_row(coefficient: CoefficientRecord) -> list[str]:
    if coefficient.is_dropped:
        return [coefficient.term, "dropped", "", "", "", "", ""]
    return [
        coefficient.term,
        _format_number(coefficient.estimate, 4),
        _format_number(coefficient.std_error, 3),
        _format_number(coefficient.statistic, 3),
        f"{coefficient.p_value:.3f}",
        _format_number(coefficient.conf_low, 3),
        _format_number(coefficient.conf_high, 3),
    ]


def _format_number(value: float, decimals: int) -> str:
    """Format like statsmodels, except that a value that would round to 0.000 keeps its significant digits."""
    fixed_text = f"{value:.{decimals}f}"
    if 1e-4 <= abs(value) < 1e4 and float(fixed_text) != 0:
        return fixed_text
    return f"{value + 0:.{decimals}g}"  # adding 0 converts −0.0 to 0.0
