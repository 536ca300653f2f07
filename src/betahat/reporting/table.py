"""The result of `table`, `skim` and `moments`: a table that renders and saves in every supported format."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import polars as pl

from betahat.display.grid import TableDocument
from betahat.display.html import render_document_html
from betahat.display.text import render_document_text
from betahat.errors import validate_choice
from betahat.io.output import PathLike, write_atomically
from betahat.reporting.options import validate_extension
lazy from betahat.reporting.formats import csv, excel, latex, markdown, page, typst, word

TEXT_FORMATS = ("text", "markdown", "html", "latex", "typst", "csv")
FORMAT_BY_EXTENSION = {
    "txt": "text",
    "md": "markdown",
    "html": "page",
    "htm": "page",
    "tex": "latex",
    "typ": "typst",
    "docx": "word",
    "xlsx": "excel",
    "csv": "csv",
}
_FORMAT_ALIASES = {"md": "markdown", "tex": "latex", "typ": "typst"}
# The lambdas defer each import until its format is used. Word's needs an optional package.
_RENDERERS: dict[str, Callable[[TableDocument], str | bytes]] = {
    "text": render_document_text,
    "html": render_document_html,
    "page": lambda document: page.render_document(document),
    "markdown": lambda document: markdown.render_document(document),
    "latex": lambda document: latex.render_document(document),
    "typst": lambda document: typst.render_document(document),
    "csv": lambda document: csv.render_document(document),
    "word": lambda document: word.render_document(document),
    "excel": lambda document: excel.render_document(document),
}


@dataclass(frozen=True, eq=False, repr=False)
class FormattedTable:
    """A table that prints as text, displays as HTML in a notebook, and saves to a file."""

    document: TableDocument
    records: Sequence[Mapping[str, Any]]
    input_paths: Sequence[str] = ()
    """The data files, which `save` refuses to overwrite."""

    @cached_property
    def frame(self) -> pl.DataFrame:
        """The unrounded numbers."""
        frame = pl.DataFrame(self.records, infer_schema_length=None)
        return pl.DataFrame([series.cast(pl.Float64) if series.dtype == pl.Null else series for series in frame])

    def save(self, path: PathLike) -> None:
        """Write the table in the format of the extension: .txt, .md, .html, .tex, .typ, .docx, .xlsx or .csv."""
        file_format = resolve_table_format(path)
        content = _RENDERERS[file_format](self.document)
        if isinstance(content, str):
            # Without a byte order mark, Excel decodes a CSV file with the system's legacy code page.
            encoding = "utf-8-sig" if file_format == "csv" and not content.isascii() else "utf-8"
            content = f"{content}\n".encode(encoding)
        with write_atomically(path, self.input_paths) as temporary_path:
            temporary_path.write_bytes(content)

    def render(self, format: str = "text") -> str:
        """Return the table as "text", "markdown", "html", "latex", "typst" or "csv"."""
        text_format = _FORMAT_ALIASES.get(format, format)
        validate_choice("format", text_format, TEXT_FORMATS)
        return str(_RENDERERS[text_format](self.document))

    def to_markdown(self) -> str:
        return self.render("markdown")

    def to_html(self) -> str:
        """Return a fragment that needs no style sheet."""
        return self.render("html")

    def to_latex(self) -> str:
        """Return a fragment for a document that loads booktabs."""
        return self.render("latex")

    def to_typst(self) -> str:
        return self.render("typst")

    def to_csv(self) -> str:
        return self.render("csv")

    def __repr__(self) -> str:
        return self.render()

    def _repr_html_(self) -> str:
        return self.to_html()


def resolve_table_format(path: PathLike) -> str:
    """Return the format for the extension of `path`, or raise a `BetahatError` if there is none."""
    return FORMAT_BY_EXTENSION[validate_extension(path, FORMAT_BY_EXTENSION, "tables")]
