"""Analysis of deviance: likelihood-ratio tests between nested fits, or sequential tests of one fit's terms."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from math import nan

import numpy as np
import polars as pl

from betahat.covariance.classical import Classical
from betahat.diagnostics.nested_models import (
    TOLERANCE,
    check_within_effects,
    derive_restrictions,
    has_same_effects,
    list_added_columns,
    list_missing_terms,
)
from betahat.display import Displayable, DisplaySection
from betahat.distributions import compute_chi_square_p_value
from betahat.errors import BetahatError, collapse_whitespace
from betahat.estimate import Estimate, LeastSquaresEstimate
from betahat.estimators.common_rows import require_common_variables
from betahat.estimators.least_squares import LeastSquares
from betahat.estimators.pipeline import FitResult, refit_model
from betahat.formula.terms import format_term_label
from betahat.inference.coefficients import compute_wald_test
from betahat.inference.fit_statistics import compute_estimator_statistics
from betahat.inference.row_values import list_kept_regressors


@dataclass(frozen=True, eq=False, repr=False)
class DevianceAnalysis(Displayable):
    """An analysis-of-deviance table, as returned by `anova` for Poisson, logit and probit fits.

    Each row tests H0: the coefficients that it adds to the row above are 0. The statistic is twice the gain in log
    likelihood, and is referred to χ²(`df`). That requires the whole distribution to be right and the rows to be
    independent, so with a robust covariance the table also has the p-value of the Wald test under that covariance.
    """

    frame: pl.DataFrame
    """The table that `tidy()` returns."""
    statistic: float | None
    """The likelihood-ratio statistic of the last test; None if it is undefined."""
    df: int
    """The degrees of freedom of the last test."""
    p_value: float | None
    """The p-value of the last test; None if it is undefined."""
    covariance: str
    """The name of the largest model's covariance estimator."""

    def tidy(self) -> pl.DataFrame:
        """Return a row for each model, from the smallest; or for the null model and each term of a single fit."""
        return self.frame

    def build_sections(self) -> list[DisplaySection]:
        sections: list[DisplaySection] = [
            "Analysis of deviance: each likelihood-ratio χ² tests what its row adds to the row above.",
            self.frame,
        ]
        if "wald_p_value" in self.frame.columns:
            sections.append(
                "The likelihood-ratio tests are invalid under overdispersion or dependence between rows. "
                f"wald_p_value allows for those, as far as the covariance does: {self.covariance}."
            )
        return sections


def compute_deviance_analysis(results: Sequence[FitResult]) -> DevianceAnalysis:
    """Compare nested `results`, given in any order; or test the terms of a single result sequentially."""
    if len(results) == 1:
        terms = results[0].estimate.spec.formula.terms
        labels = {"term": ["Null model", *map(format_term_label, terms)]}
        results = _fit_sequential_models(results[0])
    else:
        results = sorted(results, key=lambda result: result.estimate.scores.rank)
        labels = {"model": [collapse_whitespace(result.estimate.spec.formula.text) for result in results]}
        for short, long in pairwise(results):
            _check_nested(short.estimate, long.estimate)
    statistics = [compute_estimator_statistics(result) for result in results]
    deviances = np.array([values["deviance"] for values in statistics])
    df = np.diff([result.estimate.scores.rank for result in results], prepend=nan)
    ratio_statistics = np.where(df > 0, -np.diff(deviances, prepend=nan), nan).clip(0)
    columns = {
        **labels,
        "df_residual": [result.estimate.scores.df_residual for result in results],
        "log_likelihood": np.array([values["log_likelihood"] for values in statistics]),
        "deviance": deviances,
        "df": pl.Series(df, nan_to_null=True).cast(pl.Int64),
        "statistic": ratio_statistics,
        "p_value": np.array(
            [nan, *map(compute_chi_square_p_value, ratio_statistics[1:], df[1:].astype(int), strict=True)]
        ),
    }
    if not isinstance(results[-1].covariance_estimator, Classical):
        columns["wald_p_value"] = np.array([nan, *(_compute_wald_p_value(*pair) for pair in pairwise(results))])
    frame = pl.DataFrame(columns, nan_to_null=True)
    last_row = frame.row(-1, named=True)
    return DevianceAnalysis(
        frame, last_row["statistic"], last_row["df"] or 0, last_row["p_value"], results[-1].covariance.name
    )


def _fit_sequential_models(result: FitResult) -> list[FitResult]:
    """Fit the model without its terms, then with the first, the first two and so on, all on the rows of `result`."""
    estimate = result.estimate
    estimate.sample.verify_unchanged()
    (spec,) = require_common_variables([estimate.spec])
    formulas = [replace(spec.formula, terms=spec.formula.terms[:count]) for count in range(len(spec.formula.terms))]
    refits = [refit_model(result, spec._replace(formula=formula)) for formula in formulas]
    if any(refit.estimate.nobs != estimate.nobs for refit in refits):
        raise BetahatError(
            "The terms cannot be tested sequentially, because some of them predict rows perfectly, so the models "
            "would use different samples. Exclude those rows with where=, or use fit.test()."
        )
    return [*refits, result]


def _check_nested(short: Estimate, long: Estimate) -> None:
    """Raise BetahatError unless `short` is a restriction of `long`, on the same rows."""
    if short.spec.offset != long.spec.offset:
        raise BetahatError("The models are not nested, because their offsets differ. Fit both with the same.")
    if short.nobs != long.nobs:
        raise BetahatError(
            f"The fits are on different samples, of {short.nobs:,} and {long.nobs:,} rows. Their notes say which rows "
            "were dropped. Exclude those rows from both with where=; for missing values, --common-sample does that."
        )
    has_same_terms = has_same_effects(short, long) and not list_missing_terms(short, long)
    if not (has_same_terms and _has_same_moments(short, long)):
        # Nesting is a property of the columns and the rows, so least squares can find educ in factor(educ).
        short_regression = _solve_least_squares(short)
        long_regression = _solve_least_squares(long)
        if has_same_effects(short, long):
            derive_restrictions(short_regression, long_regression)
        else:
            check_within_effects(short_regression, long_regression)
    if short.scores.rank == long.scores.rank:
        raise BetahatError(f"{short.spec.formula.text} and {long.spec.formula.text} are one model. Pass it once.")


def _has_same_moments(short: Estimate, long: Estimate) -> bool:
    """Test for a common sample without the rows. With absorbed effects, the moments have the working weights."""
    if (short.spec.weights, short.spec.has_frequency_weights) != (long.spec.weights, long.spec.has_frequency_weights):
        return False
    if short.effects or short.outcome.name != long.outcome.name:
        return False
    long_columns = {regressor.name: regressor.column for regressor in (long.outcome, *long.regressors)}
    regressors = [short.outcome, *list_kept_regressors(short)]
    short_means = short.means[[regressor.column for regressor in regressors]]
    long_means = long.means[[long_columns[regressor.name] for regressor in regressors]]
    return np.allclose(short_means, long_means, rtol=TOLERANCE, atol=0)


def _solve_least_squares(estimate: Estimate) -> LeastSquaresEstimate:
    """Regress the outcome on the columns of `estimate`, in its rows and with the user's weights."""
    sample = estimate.sample.replace_design(working_model=None, transform=None)
    sample.verify_unchanged()
    return LeastSquares(singletons="keep").solve_sample(sample)


def _compute_wald_p_value(short: FitResult, long: FitResult) -> float:
    """Test the terms that `long` adds, under its covariance. NaN unless it only adds terms."""
    if not has_same_effects(short.estimate, long.estimate) or list_missing_terms(short.estimate, long.estimate):
        return nan
    added = list_added_columns(short.estimate, long.estimate)
    solution = long.estimate.solution
    _, p_value = compute_wald_test(long, solution.coefficients[added], solution.to_coefficients[added])
    return p_value
