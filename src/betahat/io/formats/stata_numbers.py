"""Read numeric columns from the fixed-width records of a .dta file. pyreadstat creates an object for each value."""

import io
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import polars as pl

_BLOCK_BYTES = 1 << 22
_LEGACY_HEADER_BYTES = 109
_TYPES_SECTION = 2
_DATA_SECTION = 9
_NUMERIC_DTYPES = ("i1", "i2", "i4", "f4", "f8")
_LEGACY_TYPE_CODES = dict(zip(range(251, 256), _NUMERIC_DTYPES, strict=True))
_TYPE_CODES = dict(zip(range(65530, 65525, -1), _NUMERIC_DTYPES, strict=True)) | {32768: "V8"}
_MIN_MISSING_CODES = {"i1": 101, "i2": 32741, "i4": 2147483621, "f4": 2.0**127, "f8": 2.0**1023}
"""Values at or above these encode the missing values . and .a to .z."""


class StataRecordLayout(NamedTuple):
    data_offset: int
    record_dtype: np.dtype[Any]
    """A structured type with one field for each variable, in order."""


def read_record_layout(stream: BinaryIO, column_count: int) -> StataRecordLayout | None:
    """Parse a header that pyreadstat has validated. Return None for versions before Stata 8 (format 113)."""
    head = stream.read(1024)
    if head.startswith(b"<stata_dta>"):
        byte_order = ">" if b"<byteorder>MSF" in head[:60] else "<"
        map_offset = head.index(b"</header><map>") + len("</header><map>")
        section_offsets = np.frombuffer(head, byte_order + "u8", count=14, offset=map_offset).tolist()
        stream.seek(section_offsets[_TYPES_SECTION] + len("<variable_types>"))
        type_codes = np.frombuffer(stream.read(2 * column_count), byte_order + "u2").tolist()
        dtypes = _TYPE_CODES
        data_offset = section_offsets[_DATA_SECTION] + len("<data>")
    elif (version := head[0]) >= 113:
        byte_order = ">" if head[1] == 1 else "<"
        stream.seek(_LEGACY_HEADER_BYTES)
        type_codes = list(stream.read(column_count))
        dtypes = _LEGACY_TYPE_CODES
        # Each variable has a name, a sort index, a display format, a value-label name and a label.
        format_bytes = 12 if version == 113 else 49
        stream.seek(column_count * (33 + 2 + format_bytes + 33 + 81) + 2, io.SEEK_CUR)
        while (expansion_field := stream.read(5))[0]:  # a type byte, which is 0 in the last field, and a length
            length = np.frombuffer(expansion_field, byte_order + "u4", count=1, offset=1).item()
            stream.seek(length, io.SEEK_CUR)
        data_offset = stream.tell()
    else:
        return None
    fields = [("", byte_order + dtypes.get(code, f"V{code}")) for code in type_codes]  # a string's code is its length
    return StataRecordLayout(data_offset, np.dtype(fields))


def read_numeric_columns(
    stream: BinaryIO, layout: StataRecordLayout, row_count: int, column_indices: list[int]
) -> list[pl.Series]:
    record_dtype = layout.record_dtype
    if stream.seek(0, io.SEEK_END) < layout.data_offset + row_count * record_dtype.itemsize:
        raise EOFError("it ends before its last row")
    stream.seek(layout.data_offset)
    columns = [np.empty(row_count, record_dtype[index].newbyteorder("=")) for index in column_indices]
    block_rows = max(_BLOCK_BYTES // record_dtype.itemsize, 1)
    for start in range(0, row_count, block_rows):
        block = stream.read(min(block_rows, row_count - start) * record_dtype.itemsize)
        records = np.frombuffer(block, record_dtype)
        for column, index in zip(columns, column_indices, strict=True):
            column[start : start + block_rows] = records[f"f{index}"]
    return [*map(_mask_missing_values, columns)]


def _mask_missing_values(values: Any) -> pl.Series:
    missing = np.flatnonzero(values >= _MIN_MISSING_CODES[values.dtype.str[1:]])
    return pl.Series(values).scatter(missing, None) if len(missing) else pl.Series(values)
