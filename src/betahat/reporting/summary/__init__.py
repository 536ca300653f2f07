"""The summary of a fit, in the default layout or in that of R, Stata or statsmodels."""

from html import escape

from betahat.display.grid import TableDocument
from betahat.display.html import render_document_html, wrap_html_fragments
from betahat.display.text import render_document_text
from betahat.errors import BetahatError, escape_control_characters, validate_choice
from betahat.estimators.pipeline import FitResult
from betahat.reporting.summary.default import build_summary_document
from betahat.reporting.summary.statistics import collect_summary_statistics
lazy from betahat.reporting.summary.r import render_r_summary
lazy from betahat.reporting.summary.stata import render_stata_summary
lazy from betahat.reporting.summary.statsmodels import render_statsmodels_summary

SUMMARY_STYLES = ("betahat", "r", "stata", "statsmodels")


class Summary(str):
    """A string that is displayed without quotes in the REPL, and as HTML in a notebook."""

    document: TableDocument | None = None
    """The table that the text was rendered from. None for the styles that have only a text layout."""

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        if self.document is None:
            return wrap_html_fragments([f'<pre style="white-space:pre;overflow-x:auto">{escape(self)}</pre>'])
        return render_document_html(self.document)


def build_summary(result: FitResult, style: str | None = None, exponentiate: bool = False) -> Summary:
    """Render the summary in one of `SUMMARY_STYLES`. Only the default style applies to every estimator."""
    if isinstance(style, str):
        style = style.lower()
    if style in (None, "betahat", "default"):
        document = build_summary_document(collect_summary_statistics(result, exponentiate))
        summary = Summary(render_document_text(document))
        summary.document = document
        return summary

    validate_choice("style", style, SUMMARY_STYLES)
    if exponentiate:
        raise BetahatError(
            f"exponentiate applies only to the default layout, not to style={style!r}. Omit one of them."
        )
    regression = result.estimate.require_least_squares(f"style={style!r}")
    statistics = collect_summary_statistics(result)
    if style == "r":
        lines = render_r_summary(statistics, regression)
    elif style == "stata":
        lines = render_stata_summary(statistics, regression)
    else:
        lines = render_statsmodels_summary(statistics, regression)
    return Summary("\n".join(escape_control_characters(line).rstrip() for line in lines))
