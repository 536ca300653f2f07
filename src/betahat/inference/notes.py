"""The notes of a fit: dropped rows and terms, and the causes of null statistics. Batches use the same sentences."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from unicodedata import normalize

import numpy as np

from betahat.covariance.classical import Classical
from betahat.design.encoding import describe_dropped_rows
from betahat.design.event_bins import describe_pooled_bins
from betahat.design.event_cohorts import describe_staggered_events
from betahat.design.layout import INTERCEPT, Regressor
from betahat.design.row_filter import SampleStatistics
from betahat.errors import format_count, format_list
from betahat.estimate import Estimate
from betahat.estimators.pipeline import FitResult
from betahat.kernels.arrays import Bools, Floats

NO_CONSTANT_NOTE = "The model has no constant, so R² is uncentred: it compares the fit with zero, not with the mean."
NO_RESIDUAL_DF_NOTE = "There are no residual degrees of freedom, so there are no standard errors."
PERFECT_FIT_NOTE = "The fit is perfect, so the standard errors are 0 and there are no t statistics."
MIN_ALIAS_CONTRIBUTION = 1e-5
"""A column is named in a collinearity if it contributes more than this, relative to the largest contribution."""


def collect_fit_notes(result: FitResult) -> tuple[str, ...]:
    estimate_notes = _iter_estimate_notes(result.estimate, isinstance(result.covariance_estimator, Classical))
    return (*result.estimate.sample.source.notes, *estimate_notes, *result.covariance.notes)


def iter_dropped_row_notes(statistics: SampleStatistics) -> Iterator[str]:
    if statistics.dropped:
        dropped_count = statistics.row_count - statistics.used_count
        total = format_count(statistics.row_count, "row")
        yield f"Dropped {dropped_count:,} of {total}: {describe_dropped_rows(statistics)}."


def iter_dropped_term_notes(names_and_causes: Iterable[tuple[str, str]]) -> Iterator[str]:
    """Yield one note for each cause, which lists the terms that were dropped for it."""
    names_by_cause: Mapping[str, list[str]] = defaultdict(list)
    for name, cause in names_and_causes:
        names_by_cause[cause].append(name)
    for cause, names in names_by_cause.items():
        yield f"Dropped {format_list(names, 20)}: {cause}."


def mask_collinear_columns(
    alias: Floats, column: int, shift: Floats, column_sums: Floats, sums_of_squares: Floats, is_centred: bool
) -> Bools:
    """Return a mask of the other columns of Z with which the dropped `column` is collinear.

    For a batch, every array has a last axis that runs over the regressions.

    Args:
        alias: The combination of the shifted columns that is zero.
        column: The index in Z of the dropped column.
        shift: The shift of the columns after the constant.
        column_sums: The first row of Z′WZ.
        sums_of_squares: The diagonal of Z′WZ.
        is_centred: Whether the model has an intercept or absorbed effects, so that a column's mean is immaterial.
    """
    shifted_columns = slice(1, 1 + len(shift))
    means = column_sums / column_sums[0]
    scales = np.sqrt(np.abs(sums_of_squares / column_sums[0] - means**2))
    if not is_centred:
        means[shifted_columns] += shift
        scales += np.abs(means)
    contributions = np.abs(alias) * scales
    contributions[0] = np.abs(alias[0] - (alias[shifted_columns] * shift).sum(0))
    mask: Bools = contributions > MIN_ALIAS_CONTRIBUTION * contributions[1:].max(0)
    mask[column] = False
    return mask


def describe_collinearity(names: Sequence[str], has_fixed_effects: bool = False) -> str:
    """Return the cause for dropping a term that is a linear combination of the columns `names`."""
    if not names:
        return "zero in every row used"
    if list(names) == [INTERCEPT.name]:
        return "constant in the rows used, so collinear with (Intercept)"
    return f"collinear with {format_list([*names, 'the fixed effects'] if has_fixed_effects else names)}"


def _iter_estimate_notes(estimate: Estimate, is_classical: bool) -> Iterator[str]:
    design = estimate.sample.design
    yield from iter_dropped_row_notes(estimate.scores.sample_statistics)
    if aliases := estimate.solution.aliases:
        columns = design.layout.list_columns()
        yield from iter_dropped_term_notes(
            (columns[column].name, _describe_dropped_column(estimate, columns, column)) for column in aliases
        )
    for factor in design.plan.factors:
        if labels := _find_similar_labels(design.encodings[factor.code].labels):
            names = format_list(map(repr, labels))
            yield f"{factor.label} has levels that are spelled almost alike, and count as different: {names}."
    yield from describe_pooled_bins(design)
    yield from describe_staggered_events(design.plan.factors, design.encodings)
    if estimate.effects:
        yield from estimate.effects.notes
    yield from estimate.notes
    if estimate.least_squares and not estimate.scores.has_constant:
        yield NO_CONSTANT_NOTE
    if estimate.scores.is_asymptotic and is_classical:  # the variance is known, so these errors need no residuals
        return
    if not estimate.scores.df_residual:
        yield NO_RESIDUAL_DF_NOTE
    elif not estimate.solution.ss_residual:
        yield PERFECT_FIT_NOTE


def _find_similar_labels(labels: Sequence[str]) -> list[str]:
    """Return the labels that differ from another only in case, Unicode form, surrounding spaces or a final period."""
    normalized_labels = [normalize("NFKC", label).casefold().strip().removesuffix(".") for label in labels]
    counts = Counter(normalized_labels)
    return [label for label, normalized in zip(labels, normalized_labels, strict=True) if counts[normalized] > 1]


def _describe_dropped_column(estimate: Estimate, columns: Sequence[Regressor], column: int) -> str:
    if estimate.effects and column in estimate.effects.explained:
        return "absorbed by the fixed effects"
    solution = estimate.solution
    gram = estimate.moments.gram
    has_fixed_effects = bool(estimate.effects)
    is_centred = estimate.sample.design.layout.roles.has_intercept or has_fixed_effects
    mask = mask_collinear_columns(
        solution.aliases[column], column, solution.shift, gram[0], gram.diagonal(), is_centred
    )
    return describe_collinearity([columns[index].name for index in np.flatnonzero(mask).tolist()], has_fixed_effects)
