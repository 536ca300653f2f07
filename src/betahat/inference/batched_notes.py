"""The notes of a batch of regressions: the sentences of a single fit, each with a mask of where it applies."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from betahat.covariance.clustered import describe_few_clusters, has_few_clusters
from betahat.covariance.degenerate.masking import (
    FULL_LEVERAGE_CAUSE,
    describe_inestimable_terms,
    describe_single_cluster,
)
from betahat.design.event_bins import describe_pooled_bins
from betahat.design.layout import INTERCEPT, Regressor
from betahat.design.sample import Sample
from betahat.errors import format_count
from betahat.estimators.batched.batch import BatchCounts
from betahat.estimators.batched.solve import BatchModel
from betahat.formula.model import GroupKey, format_key_label
from betahat.inference.batched import BatchStatistics, mask_reference_dependent_terms
from betahat.inference.notes import (
    NO_CONSTANT_NOTE,
    NO_RESIDUAL_DF_NOTE,
    PERFECT_FIT_NOTE,
    describe_collinearity,
    iter_dropped_row_notes,
    iter_dropped_term_notes,
)
from betahat.io.columns import Column
from betahat.kernels.arrays import Bools, Ints

MAX_NOTE_PATTERNS = 64
"""Only this many distinct lists of terms, the most frequent, get their own note. This bounds the number of masks."""

type MaskedNote = tuple[str, Bools]
"""A note, and a mask of the regressions to which it applies."""


def collect_note_masks(
    model: BatchModel, statistics: BatchStatistics, counts: BatchCounts, is_clustered: bool
) -> dict[str, Bools]:
    """Map each note that applies to some group or window to its mask."""
    design = model.sample.design
    regressors = design.layout.regressors
    nobs = counts.nobs
    is_solved = statistics.ss_residual >= 0
    notes = [
        ("No usable rows.", nobs == 0),
        (f"Fewer than {format_count(model.min_obs, 'observation')} (min_obs).", (nobs > 0) & (nobs < model.min_obs)),
        ("Values too large or too small to square in floating point.", ~is_solved & (nobs >= model.min_obs)),
    ]
    is_dropped = ~statistics.kept & is_solved
    for factor, reference_counts in zip(design.plan.factors, counts.references, strict=True):
        levels = design.encodings[factor.code]
        dependent_terms = mask_reference_dependent_terms(factor, design.plan, regressors)
        lacks_reference = is_solved & (reference_counts == 0) & dependent_terms.any()
        is_dropped[np.ix_(dependent_terms, lacks_reference)] = False  # the following note explains these
        note = f"No row has {levels.labels[levels.reference]}, the reference level of {factor.label}."
        notes.append((note, lacks_reference))
    cluster_key = design.spec.keys if is_clustered else None
    notes.extend(iter_regression_notes(regressors, statistics, nobs, is_dropped, cluster_key))
    return merge_note_masks(notes)


def iter_regression_notes(
    regressors: Sequence[Regressor],
    statistics: BatchStatistics,
    nobs: Ints | int,
    is_dropped: Bools,
    cluster_key: GroupKey | None = None,
) -> Iterator[MaskedNote]:
    """Yield the notes of the solved regressions, in the order of a single fit.

    `is_dropped` (terms × regressions) selects the dropped terms to report.
    """
    is_solved = statistics.ss_residual >= 0
    has_residual_df = is_solved & (nobs > statistics.kept.sum(0))
    yield from _iter_collinearity_notes(regressors, statistics.collinear_columns, is_dropped)
    yield from _iter_sparse_dummy_notes(regressors, len(statistics.collinear_columns), is_dropped, has_residual_df)
    yield NO_CONSTANT_NOTE, is_solved & ~statistics.has_constant
    yield NO_RESIDUAL_DF_NOTE, is_solved & ~has_residual_df
    yield PERFECT_FIT_NOTE, has_residual_df & (statistics.ss_residual == 0)
    yield from _iter_covariance_notes(regressors, statistics, has_residual_df, cluster_key)


def merge_note_masks(notes: Iterable[MaskedNote]) -> dict[str, Bools]:
    """Map each distinct note that applies to some regression to the union of its masks."""
    masks: dict[str, Bools] = {}
    for note, mask in notes:
        if mask.any():
            masks[note] = masks[note] | mask if note in masks else mask
    return masks


def build_note_column(note_masks: Mapping[str, Bools], regression_count: int) -> pl.Series:
    """Return the notes of each regression, joined by spaces; null if it has none."""
    texts = [""]
    codes = np.zeros(regression_count, np.intp)
    for note, mask in note_masks.items():
        previous_codes, inverse = np.unique(codes[mask], return_inverse=True)
        codes[mask] = len(texts) + inverse
        texts += [f"{texts[code]} {note}".lstrip() for code in previous_codes.tolist()]
    return Column(codes, "text", codes > 0, pl.Series(texts)).to_series()


def iter_batch_notes(sample: Sample, note_masks: Mapping[str, Bools], noun: str) -> Iterator[str]:
    """Yield the notes on the data, then those of `note_masks`. `noun` names one regression, such as "group"."""
    assert sample.statistics is not None
    yield from sample.source.notes
    yield from iter_dropped_row_notes(sample.statistics)
    yield from describe_pooled_bins(sample.design)
    yield from iter_note_counts(note_masks, noun)


def iter_note_counts(note_masks: Mapping[str, Bools], noun: str) -> Iterator[str]:
    """Yield each note with the number of regressions to which it applies."""
    for note, mask in note_masks.items():
        yield f"In {np.count_nonzero(mask):,} of {format_count(len(mask), noun)}: {note[0].lower()}{note[1:]}"


def _iter_collinearity_notes(
    regressors: Sequence[Regressor], collinear_columns: NDArray[np.uint8], is_dropped: Bools
) -> Iterator[MaskedNote]:
    """Name the dropped dense columns, and the columns with which each is collinear."""
    dense_column_count = len(collinear_columns)
    dropped_indices = np.flatnonzero(is_dropped.any(1)).tolist()
    term_indices = [index for index in dropped_indices if regressors[index].column < dense_column_count]
    if not term_indices:
        return
    names = {regressor.column: regressor.name for regressor in (INTERCEPT, *regressors)}
    is_affected = is_dropped[term_indices].any(0)
    features = [np.packbits(is_dropped[term_indices][:, is_affected], axis=0)]
    for index in term_indices:
        features.append(collinear_columns[regressors[index].column][:, is_affected] * is_dropped[index, is_affected])

    def describe_cause(regressor: Regressor, regression_index: int) -> str:
        bits = np.unpackbits(collinear_columns[regressor.column, :, regression_index], count=dense_column_count + 1)
        *dense_mask, involves_sparse_column = bits.tolist()
        if involves_sparse_column:
            return "collinear with other terms"
        return describe_collinearity([names[column] for column in np.flatnonzero(dense_mask).tolist()])

    is_undescribed = is_affected.copy()
    for example_index, mask in _iter_frequent_patterns(np.concatenate(features), is_affected):
        dropped = [regressors[index] for index in term_indices if is_dropped[index, example_index]]
        causes = ((regressor.name, describe_cause(regressor, example_index)) for regressor in dropped)
        yield " ".join(iter_dropped_term_notes(causes)), mask
        is_undescribed &= ~mask
    for index in term_indices:
        for note in iter_dropped_term_notes([(regressors[index].name, "constant or collinear")]):
            yield note, is_dropped[index] & is_undescribed


def _iter_sparse_dummy_notes(
    regressors: Sequence[Regressor], dense_column_count: int, is_dropped: Bools, has_residual_df: Bools
) -> Iterator[MaskedNote]:
    """Name the dropped dummies of factors with many levels, for which the batch does not record a cause."""
    has_too_few_rows = np.zeros_like(has_residual_df)
    for regressor, mask in zip(regressors, is_dropped, strict=True):
        if regressor.column >= dense_column_count:
            has_too_few_rows |= mask & ~has_residual_df
            for note in iter_dropped_term_notes([(regressor.name, "absent or collinear")]):
                yield note, mask & has_residual_df
    yield "Too few rows for all the terms.", has_too_few_rows


def _iter_covariance_notes(
    regressors: Sequence[Regressor], statistics: BatchStatistics, has_residual_df: Bools, cluster_key: GroupKey | None
) -> Iterator[MaskedNote]:
    lacks_std_error = np.isnan(statistics.std_error) & ~np.isnan(statistics.estimate)
    is_affected = lacks_std_error.any(0) & has_residual_df
    if cluster_key:
        cause = describe_single_cluster(cluster_key)
        cluster_counts = np.where(has_residual_df, statistics.df + 1, 0)
        for count in np.unique(cluster_counts[(cluster_counts > 1) & has_few_clusters(cluster_counts)]).tolist():
            yield describe_few_clusters(format_key_label(cluster_key), int(count)), cluster_counts == count
    else:
        cause = FULL_LEVERAGE_CAUSE
        yield (
            "No two times are in adjacent periods, so the Newey-West standard errors are null; "
            'fit those rows alone with period="observed".',
            is_affected & statistics.lacks_consecutive_periods,
        )
        is_affected &= ~statistics.lacks_consecutive_periods
        yield (
            "There is only one period, so the Newey-West standard errors are null.",
            is_affected & statistics.has_null_covariance,
        )
        is_affected &= ~statistics.has_null_covariance

    is_undescribed = is_affected.copy()
    features = np.packbits(lacks_std_error[:, is_affected], axis=0)
    for example_index, mask in _iter_frequent_patterns(features, is_affected):
        names = [regressors[index].name for index in np.flatnonzero(lacks_std_error[:, example_index]).tolist()]
        yield describe_inestimable_terms(names, cause), mask
        is_undescribed &= ~mask
    yield describe_inestimable_terms(["at least one term"], cause), is_undescribed


def _iter_frequent_patterns(features: NDArray[np.uint8], is_selected: Bools) -> Iterator[tuple[int, Bools]]:
    """Group the selected regressions by their column of `features`, which has a column for each of them.

    Yields:
        For each of the `MAX_NOTE_PATTERNS` largest groups, the index of its first regression and its mask.
    """
    indices = np.flatnonzero(is_selected)
    if not len(indices):
        return
    byte_strings = np.ascontiguousarray(features.T).view(f"V{len(features)}").ravel()
    patterns = np.unique_all(byte_strings)
    for code in np.lexsort((patterns.indices, -patterns.counts))[:MAX_NOTE_PATTERNS]:
        mask = np.zeros_like(is_selected)
        mask[indices] = patterns.inverse_indices == code
        yield int(indices[patterns.indices[code]]), mask
