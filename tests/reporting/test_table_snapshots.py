"""A table with panels and markup in its labels matches its reviewed snapshot in every format.

The numbers are literals. After an intended change, run this file as a script, and review the diff of the snapshots.
"""

import tempfile
from pathlib import Path

import docx
import openpyxl
import polars as pl
import pytest

import betahat as bh

SNAPSHOT_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "table_snapshots"
EXTENSIONS = ["txt", "md", "html", "tex", "typ", "csv", "docx", "xlsx"]


def build_panel_table():
    def build_model(estimates, std_errors, p_values, nobs):
        terms = ["R&D_%", "<b>", "beta"][: len(estimates)]
        columns = {"term": terms, "estimate": estimates, "std_error": std_errors, "p_value": p_values}
        return pl.DataFrame(columns).with_columns(conf_low=None, conf_high=None, nobs=nobs)

    panels = {
        "Panel A: R&D_% <b>": [
            build_model([0.000059, 1.25], [0.00002, 0.5], [0.003, 0.012], 1200),
            build_model([-0.005, -12.5, 0.3], [0.001, 10.0, 0.16], [1e-6, 0.2, 0.06], 1180),
        ],
        "=1+1": [build_model([0.25], [0.125], [0.046], 80), build_model([0.5, 2.0], [0.4, 0.25], [0.21, 1e-9], 75)],
    }
    return bh.table(
        panels=panels,
        names=["=1+1", "<b>"],
        groups={"R&D_%": 2},
        rename={"beta": bh.Latex(r"$\beta_1$")},
        extra_rows={"=1+1": [False, True]},
        title="R&D_% and <b>",
        notes="=1+1, and " + bh.Latex(r"$\chi^2$"),
        label="tab:panels",
    )


def render_snapshot(extension, output_directory):
    """Return the saved file's text, or for Word and Excel a listing of what an independent reader finds in it."""
    path = output_directory / f"panels.{extension}"
    build_panel_table().save(path)
    if extension == "docx":
        document = docx.Document(path)
        lines = [[f"{cell.text} <{cell.grid_span}>" for cell in row.cells] for row in document.tables[0].rows]
        lines += [[paragraph.text] for paragraph in document.paragraphs]
    elif extension == "xlsx":
        rows = openpyxl.load_workbook(path).active
        lines = [[f"{cell.data_type}:{cell.value} [{cell.number_format}]" for cell in row] for row in rows]
    else:
        return path.read_text(encoding="utf-8-sig")
    return "".join(" | ".join(line) + "\n" for line in lines)


def get_snapshot_path(extension):
    return SNAPSHOT_DIRECTORY / (f"panels.{extension}.txt" if extension in ("docx", "xlsx") else f"panels.{extension}")


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_panel_table_matches_snapshot(extension, tmp_path):
    assert render_snapshot(extension, tmp_path) == get_snapshot_path(extension).read_text(encoding="utf-8")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        for extension in EXTENSIONS:
            get_snapshot_path(extension).write_text(render_snapshot(extension, Path(directory)), encoding="utf-8")
