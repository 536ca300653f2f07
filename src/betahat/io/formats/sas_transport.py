"""Detect truncation of an .xpt file, which pyreadstat does not report."""

from functools import partial
from typing import BinaryIO

from betahat.errors import BetahatError

_RECORD_BYTES = 80
_HEADER = b"HEADER RECORD*******"
_ROW_COUNT_FIELD = slice(48, 63)
"""The row count in the header that precedes the rows. It is always zero in version 5."""


def check_transport_file(stream: BinaryIO, row_bytes: int, file_name: str) -> None:
    """Raise if the file is truncated or has several data sets. Rows are contiguous; spaces pad the last record."""
    records = iter(partial(stream.read, _RECORD_BYTES), b"")
    header = next((record for record in records if record.startswith(_HEADER + b"OBS")), None)
    if header is None:
        raise EOFError("it ends before its first row")
    start = stream.tell()
    for block in iter(partial(stream.read, _RECORD_BYTES << 16), b""):
        if _HEADER + b"MEMB" in block:
            raise BetahatError(f"{file_name!r} holds several SAS data sets. Export each to a separate file.")
    end = stream.tell()
    row_count, padding_bytes = divmod(end - start, row_bytes)
    stream.seek(end - padding_bytes)
    if end % _RECORD_BYTES or padding_bytes >= _RECORD_BYTES or stream.read().strip(b" "):
        raise EOFError("it ends inside a row")
    declared_count = header[_ROW_COUNT_FIELD].strip()
    if declared_count.isdigit() and row_count < int(declared_count):
        raise EOFError("it ends before its last row")
