"""The notes of a regression table that describe its models."""

from collections.abc import Iterable, Iterator, Sequence
from math import isnan

from betahat.reporting.formats.latex_text import join_texts
from betahat.reporting.regression_table.model import ModelColumn
from betahat.reporting.regression_table.terms import TermLabeler

MAX_CELL_WIDTH = 16
"""Longer descriptions go to the notes, so that they do not widen the columns."""
MAX_LISTED_NAMES = 12


def merge_model_notes(models: Sequence[ModelColumn], labeler: TermLabeler, shows_intervals: bool) -> Iterator[str]:
    """Yield each distinct note, prefixed by the names of its panels or models unless it applies to all of them."""
    shows_first_stages = any(model.first_stages for model in models)
    indices_by_note: dict[str, list[int]] = {}
    for index, model in enumerate(models):
        for note in dict.fromkeys(_iter_model_notes(model, labeler, shows_intervals, shows_first_stages)):
            indices_by_note.setdefault(note, []).append(index)
    for note, indices in indices_by_note.items():
        if len(indices) == len(models):
            yield note
        else:
            names = _name_model_subset(models, indices)
            separator = " " if names[-1].endswith(")") else ": "
            yield _format_label_list(names) + separator + note


def truncate_description(description: str) -> str:
    """Shorten a long description to a prefix such as "clustered by firm" or, if that is too long, "clustered"."""
    if len(description) <= MAX_CELL_WIDTH:
        return description
    prefix, _, _ = description.partition(" (")
    if len(prefix) > MAX_CELL_WIDTH + 2:
        prefix, _, _ = prefix.partition(" by ")
        prefix, _, _ = prefix.partition(", ")
    return prefix


def _name_model_subset(models: Sequence[ModelColumn], indices: Sequence[int]) -> list[str]:
    """Name the models at `indices` by whole panels or whole columns if possible, and otherwise one by one."""
    others = [model for index, model in enumerate(models) if index not in indices]
    selected = [models[index] for index in indices]
    for field in ("name", "panel"):
        labels = dict.fromkeys(getattr(model, field) for model in selected)
        if not any(getattr(model, field) in labels for model in others):
            return list(labels)
    return [model.panel + " " + model.name if model.panel else model.name for model in selected]


def _iter_model_notes(
    model: ModelColumn, labeler: TermLabeler, shows_intervals: bool, shows_first_stages: bool
) -> Iterator[str]:
    """Labels are joined with + rather than in f-strings, which would drop the source of a `Latex`."""
    metadata = model.metadata
    descriptions = {
        "Standard errors: ": labeler.relabel_note(metadata.covariance),
        "Weights: ": labeler(metadata.weights or ""),
    }
    for heading, description in descriptions.items():
        if truncate_description(description) != description:
            yield heading + description + "."
    if model.is_exponentiated:
        yield f"Estimates are exponentiated: {metadata.ratio_name.lower()}s, with delta-method standard errors."
    for factor in dict.fromkeys(model.scales.values()):
        terms = [term for term, scale in model.scales.items() if scale == factor]
        subject = "" if len(terms) == len(model.terms) else " for " + _format_label_list(map(labeler, terms))
        exception = ", except in first stages" if shows_first_stages else ""
        yield "Estimates" + subject + f" are multiplied by {factor:,.10g}{exception}."
    if metadata.offset:
        yield "Offset: " + labeler(metadata.offset) + "."
    if metadata.instruments:
        endogenous = _format_label_list(map(labeler, metadata.endogenous))
        yield "Instrumented " + endogenous + " with " + _format_label_list(map(labeler, metadata.instruments)) + "."
    if len(metadata.endogenous) > 1 and "first_stage_f" in model.glance:
        yield "The first-stage F is that of the weakest first stage."
    if not metadata.centred and "r_squared" in model.glance:
        yield "No constant, so R² is uncentred."
    if metadata.pooled_terms:
        yield "A pooled event bin includes every period beyond that end of the window."
    if shows_intervals and not metadata.method and not isnan(model.level):  # a frame without confidence limits
        yield "The intervals are from the normal distribution."
    yield from map(labeler.relabel_note, metadata.caveats)


def _format_label_list(labels: Iterable[str]) -> str:
    """`format_list` for labels that may be `Latex`."""
    items = list(labels)
    if len(items) > MAX_LISTED_NAMES:
        items[MAX_LISTED_NAMES:] = [f"{len(items) - MAX_LISTED_NAMES:,} more"]
    return join_texts(" and ", filter(None, [join_texts(", ", items[:-1]), *items[-1:]]))
