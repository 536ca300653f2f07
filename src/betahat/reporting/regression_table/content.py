"""Assemble the panels and the unrounded records of a regression table."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from betahat.reporting.regression_table import footer, postestimation
from betahat.reporting.regression_table.entries import Entry, Panel
from betahat.reporting.regression_table.estimates import EstimateStyle, build_estimate_entry
from betahat.reporting.regression_table.model import ModelColumn
from betahat.reporting.regression_table.options import resolve_model_group_labels
from betahat.reporting.regression_table.terms import TermLabeler, build_term_rows


class TableContent(NamedTuple):
    """The models of all panels in order, and the validated options of `table`."""

    models: Sequence[ModelColumn]
    terms: Sequence[str]
    renames: Mapping[str, str]
    labeler: TermLabeler
    style: EstimateStyle
    groups: Any
    extra_rows: Mapping[str, Any]
    statistic_digits: Mapping[str, int]
    test_cells: postestimation.TestCells


def build_panels(content: TableContent) -> list[Panel]:
    labeler = content.labeler
    style = content.style
    models_by_panel = {heading: list(models) for heading, models in groupby(content.models, lambda model: model.panel)}
    column_names = [model.name for model in max(models_by_panel.values(), key=len)]
    group_labels = resolve_model_group_labels(content.groups, column_names) if content.groups else []
    extra_values = {
        str(label): footer.resolve_extra_values(label, values, models_by_panel)
        for label, values in content.extra_rows.items()
    }
    panels = []
    start = 0
    for panel_index, (heading, models) in enumerate(models_by_panel.items()):
        rows = build_term_rows(models, content.terms, content.renames, labeler)
        extra_entries = [
            Entry(label, [footer.build_value_cells(values[panel_index], style.digits)], is_specification=True)
            for label, values in extra_values.items()
        ]
        test_entries = [
            Entry(label, [cells[start : start + len(models)]]) for label, cells in content.test_cells.items()
        ]
        start += len(models)
        footer_entries = [
            *footer.iter_specification_entries(models, content.models, labeler),
            *extra_entries,
            *footer.iter_statistic_entries(models, content.statistic_digits),
            *(entry for entry in test_entries if any(entry.lines[0])),
            *postestimation.iter_adjusted_p_value_entries(rows, max(style.digits, 3)),
            *footer.iter_covariance_entries(models, labeler),
        ]
        panel = Panel(
            heading=heading,
            model_names=[model.name for model in models],
            outcomes=[labeler(model.metadata.outcome) for model in models],
            group_labels=group_labels[: len(models)],
            estimates=[build_estimate_entry(models, row, style) for row in rows],
            first_stages=list(postestimation.iter_first_stage_sections(models, content.renames, labeler, style)),
            footer=footer_entries,
        )
        panels.append(panel)
    return panels


def iter_records(content: TableContent) -> Iterator[dict[str, Any]]:
    """Yield each coefficient shown. That of a first stage names its endogenous regressor in the field first_stage."""
    for model in content.models:
        keys = {"panel": model.panel, "model": model.name} if model.panel else {"model": model.name}
        yield from ({**keys, **model.terms[term]} for term in content.terms if term in model.terms)
        for name, stage in model.first_stages.items():
            yield from ({**keys, **row, "first_stage": name} for row in stage.terms.values())
