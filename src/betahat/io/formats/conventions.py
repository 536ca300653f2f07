"""Missing-value codes and status flags that a file declares in its titles or header."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

import polars as pl

from betahat.errors import format_list
from betahat.io.formats.header import TableLayout
from betahat.io.formats.rows import SUPPRESSED_MARKER, Profile, Row
from betahat.io.read_options import ReadOptions

_CODE = r"-?[0-9]+(?:\.[0-9]+)?"
_DECLARATION = re.compile(
    rf"missing (?:data|values?) (?:are|is) (?:indicated|coded|denoted|marked) (?:by|as|with) "
    rf"({_CODE}(?:(?:,? or |,? and |, | ){_CODE})*)",
    re.IGNORECASE,
)
_IBGE_TITLE = re.compile("Tabela [0-9]+ - ")
_EUROSTAT_CORNER = re.compile(r".+\\(?:time|time_period|geo)", re.IGNORECASE)
_FLAGS = r"@?[bcdefimnprsuzCN]{1,4}"


class Conventions(NamedTuple):
    missing_codes: Sequence[str] = ()
    has_flags: bool = False
    """Whether a value may be followed by Eurostat's status flags, as in "12.5 p"."""
    has_ibge_symbols: bool = False
    """Whether "-" is zero and "X" is a suppressed value."""

    def extend_read_options(self, read_options: ReadOptions) -> ReadOptions:
        if not self.missing_codes:
            return read_options
        return read_options | {"missing": (*cast(Sequence[str], read_options.get("missing", ())), *self.missing_codes)}

    def decode_frame(
        self, frame: pl.DataFrame, column_indices: Mapping[str, int], profile: Profile, read_options: ReadOptions
    ) -> pl.DataFrame:
        """Remove flags and symbols from the numeric columns. `text=` and `missing=` take precedence."""
        if not (self.has_flags or self.has_ibge_symbols):
            return frame
        return frame.with_columns(
            self._decode_column(column, read_options)
            for column in frame
            if column.dtype == pl.String
            and column.name not in (read_options.get("text") or ())
            and profile.kinds.get(column_indices[column.name]) != "text"
        )

    def _decode_column(self, column: pl.Series, read_options: ReadOptions) -> pl.Series:
        if self.has_flags:
            column = column.str.replace(rf"^\s*(?:(:) ?|([-+0-9.,]*[0-9]) ){_FLAGS}\s*$", "$1$2")
        if self.has_ibge_symbols:
            markers = cast(Sequence[str], read_options.get("missing", ()))
            column = column.replace({SUPPRESSED_MARKER: None} | ({} if "-" in markers else {"-": "0"}))
        return column

    def build_notes(self, file_name: str) -> list[str]:
        notes = []
        if self.missing_codes:
            notes.append(f"Read {format_list(self.missing_codes)} as missing, as {file_name!r} declares.")
        if self.has_ibge_symbols:
            notes.append(
                f"Read X as missing and - as zero in the numeric columns of {file_name!r}, as IBGE defines them."
            )
        return notes


def infer_conventions(layout: TableLayout, data_rows: Sequence[Row]) -> Conventions:
    """Infer the conventions from the titles, the header and the first `data_rows`."""
    titles = "\n".join(" ".join(filter(None, row)) for row in layout.skipped_rows)
    codes = [code for match in _DECLARATION.findall(" ".join(titles.split())) for code in re.findall(_CODE, match)]
    has_flags = any(map(_EUROSTAT_CORNER.fullmatch, layout.header)) or any(":" in row for row in data_rows)
    return Conventions(codes, has_flags, bool(_IBGE_TITLE.match(titles)))
