"""Stata, SPSS and SAS. Labelled numbers stay numbers, and every kind of missing code becomes null."""

import io
import re
from typing import Any

import polars as pl
import pyreadstat

from betahat.io.formats.base import DataFile, RequestedColumns
from betahat.io.formats.file_input import FileInput
from betahat.io.formats.sas_transport import check_transport_file
from betahat.io.formats.stata_numbers import read_numeric_columns, read_record_layout
from betahat.io.read_options import ReadOptions
from betahat.io.source import Labels

_READERS = {"Stata": "read_dta", "SPSS": "read_sav", "SAS": "read_sas7bdat", "SAS transport": "read_xport"}
_DTYPES = {"int8": pl.Int64, "int16": pl.Int64, "int32": pl.Int64, "float": pl.Float32, "double": pl.Float64}
"""Small integers are widened, so that arithmetic on the frame that `read` returns cannot overflow."""
_SECOND_MICROSECONDS = 1_000_000
_DAY_MICROSECONDS = 86_400 * _SECOND_MICROSECONDS
_EPOCHS = {"Stata": -3653 * _DAY_MICROSECONDS, "SAS": -3653 * _DAY_MICROSECONDS, "SPSS": -141_428 * _DAY_MICROSECONDS}
_SAS_DATETIMES = (
    "DATETIME|DATEAMPM|MDYAMPM|DTDATE|DTMONYY|DTWKDATX|DTYEAR|DTYYQC|(?:[EB]|IS)8601(?:D[TZNX]|LX)"
    "|NLDATM(?:AP|DT|MN|TM|TZ|W[NZ]?|Y[RW]|Z|(?:MD|Y[MQ])?[LMS]?)"
)
_SAS_DATES = (
    "DATE|(?:DDMMYY|MMDDYY|YYMMDD)[BCDNPS]?|(?:YYMM|MMYY|YYQR?)[CDNPS]?|YYMON|MONYY|(?:WEEK|WORD)DAT[EX]|JULIAN"
    "|(?:[EB]|IS)8601DA|NLDATE(?:MN|WN?|Y[RW]|(?:MD|Y[MQ])?[LMS]?)"
)


def _build_format_pattern(names: str) -> str:
    """Match a complete format name with its width and decimals: TIME must not match a user-defined TIMEPT."""
    return rf"(?i:{names})[0-9]*(?:\.[0-9]*)?$"


_TEMPORAL_FORMATS: dict[str, list[tuple[str, int, Any]]] = {
    "Stata": [
        (r"%-?t?d", _DAY_MICROSECONDS, pl.Date),
        (r"%-?t[cC](?:HH|hh|Hh)[:.MSsAm_]*$", 1000, pl.Time),
        (r"%-?t[cC]", 1000, pl.Datetime),
    ],
    "SAS": [
        (_build_format_pattern(_SAS_DATETIMES), _SECOND_MICROSECONDS, pl.Datetime),
        (_build_format_pattern(_SAS_DATES), _DAY_MICROSECONDS, pl.Date),
        (_build_format_pattern("TIME|TIMEAMPM|HHMM|TOD|(?:[EB]|IS)8601TM"), _SECOND_MICROSECONDS, pl.Time),
    ],
    "SPSS": [
        (_build_format_pattern("DATETIME|YMDHMS"), _SECOND_MICROSECONDS, pl.Datetime),
        (_build_format_pattern("[AEJS]?DATE|QYR|MOYR|WKYR"), _SECOND_MICROSECONDS, pl.Date),
        (_build_format_pattern("TIME"), _SECOND_MICROSECONDS, pl.Time),
    ],
}
"""The temporal display formats: pattern, microseconds per unit, and type. Stata's %tw, %tm and %tq stay integers."""
_STATA_TIME_UNITS = {"%tw": "week", "%tm": "month", "%tq": "quarter", "%th": "half-year", "%ty": "year"}


class StatisticalFile(DataFile):
    options = ("encoding",)

    def __init__(self, file_input: FileInput, read_options: ReadOptions, file_format: str) -> None:
        super().__init__(file_input, read_options, file_format)
        _, metadata = self._call_pyreadstat(metadataonly=True)
        self.names = metadata.column_names
        self.declared_row_count = metadata.number_rows
        self.storage_types = metadata.readstat_variable_types
        self.display_formats = metadata.original_variable_types
        value_labels = {
            name: {code: label for code, label in labels.items() if not isinstance(code, str)}
            for name, labels in metadata.variable_value_labels.items()
        }
        variable_labels = {name: label for name, label in metadata.column_names_to_labels.items() if label}
        time_units = _find_stata_time_units(self.display_formats) if file_format == "Stata" else {}
        self.labels = Labels(variable_labels, value_labels, time_units)
        if file_format == "SAS transport" and self.names:
            with file_input.open_stream() as stream:
                check_transport_file(stream, sum(metadata.variable_storage_width.values()), file_input.name)

    def read_raw_columns(self, request: RequestedColumns) -> pl.DataFrame:
        columns = self._read_stata_numbers(request) if self.file_format == "Stata" else {}
        if remaining_names := [name for name in request if name not in columns]:
            values, _ = self._call_pyreadstat(usecols=remaining_names)
            columns |= {name: pl.Series(values[name], dtype=self._get_dtype(name)) for name in remaining_names}
            if len(values[remaining_names[0]]) < (self.declared_row_count or 0):
                raise EOFError("it ends before its last row")
        return pl.DataFrame({name: self._decode_column(name, columns[name]) for name in request})

    def _read_stata_numbers(self, request: RequestedColumns) -> dict[str, pl.Series]:
        indices = {
            name: index
            for index, name in enumerate(self.names)
            if name in request and self._get_dtype(name) != pl.String
        }
        with self.file_input.open_stream() as stream:
            if not indices or (layout := read_record_layout(stream, len(self.names))) is None:
                return {}
            columns = read_numeric_columns(stream, layout, self.declared_row_count, list(indices.values()))
        return dict(zip(indices, columns, strict=True))

    def _call_pyreadstat(self, **options: Any) -> Any:
        content = self.file_input.content
        return getattr(pyreadstat, _READERS[self.file_format])(
            io.BytesIO(content) if isinstance(content, bytes) else content,
            output_format="dict",
            disable_datetime_conversion=True,
            encoding=self.read_options.get("encoding"),
            **options,
        )

    def _get_dtype(self, name: str) -> Any:
        return _DTYPES.get(self.storage_types[name], pl.String)

    def _decode_column(self, name: str, column: pl.Series) -> pl.Series:
        if column.dtype == pl.String:
            return column.set(column == "", None)
        program = self.file_format.removesuffix(" transport")
        return _convert_temporal_column(column.cast(self._get_dtype(name)), program, self.display_formats[name] or "")


def _find_stata_time_units(display_formats: dict[str, str | None]) -> dict[str, str]:
    """Map each period counter to its unit. A format may be left-aligned and have display codes, as in %-tmCCYY."""
    return {
        name: time_unit
        for name, display_format in display_formats.items()
        for prefix, time_unit in _STATA_TIME_UNITS.items()
        if (display_format or "").replace("%-", "%").startswith(prefix)
    }


def _convert_temporal_column(column: pl.Series, program: str, display_format: str) -> pl.Series:
    for pattern, unit, dtype in _TEMPORAL_FORMATS[program]:
        if re.match(pattern, display_format):
            microseconds = (column.cast(pl.Float64) * unit).round().cast(pl.Int64, strict=False)
            if dtype == pl.Time:  # values outside one day are durations, and stay numbers
                return (
                    (microseconds * 1000).cast(pl.Time)
                    if microseconds.is_between(0, _DAY_MICROSECONDS - 1).all()
                    else column
                )
            return (microseconds + _EPOCHS[program]).cast(pl.Datetime("us")).cast(dtype)
    return column
