"""Read a text file as UTF-8 blocks of complete records, from any encoding and line terminator."""

import codecs
import io
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import IO, Any, NamedTuple

import numpy as np
lazy import chardet

from betahat import limits
from betahat.errors import BetahatError
from betahat.io.formats.file_input import FileInput
from betahat.io.formats.quotes import convert_backslash_escapes
from betahat.io.formats.records import SEPARATORS

START_BYTES = 1 << 16
_MAX_RECORD_LINES = 10_000
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]


class TextInput(NamedTuple):
    file_input: FileInput
    encoding: str | None
    """None if Polars can parse the bytes without transcoding."""
    is_utf8: bool
    """Whether the first bytes contain non-ASCII UTF-8. If they are ASCII, each block's encoding is detected."""
    newline: str | None
    """As for `open`: None if a carriage return ends a line too."""

    def open_stream(self) -> IO[Any]:
        stream = self.file_input.open_stream()
        return io.TextIOWrapper(stream, self.encoding, newline=self.newline) if self.encoding else stream

    def read_first_lines(self, line_count: int) -> list[str]:
        with self.open_stream() as stream:
            content = b"".join([self._read_line(stream) for _ in range(line_count)])
        text = self.decode_block(convert_backslash_escapes(content.removeprefix(codecs.BOM_UTF8)))
        return io.StringIO(text, newline="\n").readlines()

    def read_blocks(self, skipped_lines: int, block_bytes: int) -> Iterator[tuple[bytes, bytes]]:
        """Yield each block with the next one, or with b"" at the end.

        A short final block is joined to its predecessor, so that the last block contains the entire footer.
        """
        with self.open_stream() as stream:
            for _ in range(skipped_lines):
                self._read_line(stream)
            block = self._read_block(stream, block_bytes)
            while len(next_block := self._read_block(stream, block_bytes)) >= block_bytes:
                yield block, next_block
                block = next_block
            yield block + next_block, b""

    def decode_block(self, content: bytes) -> str:
        return content.decode(self._detect_block_encoding(content))

    def _detect_block_encoding(self, content: bytes) -> str:
        return "utf-8" if self.encoding or self.is_utf8 else detect_encoding(content, self.file_input.name)

    def _read_block(self, stream: IO[Any], block_bytes: int) -> bytes:
        """Read `block_bytes`, and on to the end of the record. The line limit bounds the effect of a stray quote."""
        chunks = [_to_bytes(stream.read(block_bytes)), self._read_line(stream)]
        quote_count = sum(map(_count_quotes, chunks))
        while quote_count % 2 and chunks[-1] and len(chunks) < _MAX_RECORD_LINES:
            chunks.append(self._read_line(stream))
            quote_count += chunks[-1].count(b'"')
        return convert_backslash_escapes(b"".join(chunks))

    def _read_line(self, stream: IO[Any]) -> bytes:
        if len(line := stream.readline(limits.LINE_BYTES)) == limits.LINE_BYTES:
            raise BetahatError(
                f"{self.file_input.name!r} has a line of over {limits.LINE_BYTES:,} bytes, which is the limit. "
                "Check that it is a table."
            )
        return _to_bytes(line)


def open_text(file_input: FileInput, encoding: str | None) -> TextInput:
    with file_input.open_stream() as stream:
        head = stream.read(START_BYTES)
    resolved_encoding = encoding or detect_encoding(head, file_input.name)
    newline = None if b"\r" in head and _has_cr_terminators(head.decode(resolved_encoding, "replace")) else "\n"
    is_native = not encoding and resolved_encoding.startswith("utf-8") and newline is not None
    return TextInput(file_input, None if is_native else resolved_encoding, is_native and not head.isascii(), newline)


def _has_cr_terminators(text: str) -> bool:
    """Whether a carriage return stands between two rows of equal width. Otherwise it is part of a cell."""
    if "\n" not in text:
        return True
    unquoted_lines = re.sub(r'"[^"]*"', "x", text).split("\n")
    for line in unquoted_lines:
        if "\r" in (content := line.rstrip("\r")):
            rows = re.split(rf"\r++(?![{SEPARATORS}])", content)  # `paste` of Windows files leaves one before these
            if any(first == second for first, second in pairwise(sum(map(row.count, SEPARATORS)) for row in rows)):
                return True
    return False


def detect_encoding(content: bytes, file_name: str) -> str:
    if content.isascii() and b"\0" not in content[:64]:  # saves importing chardet
        return "utf-8"
    encoding = chardet.detect(content, max_bytes=len(content), include_encodings=_ENCODINGS)["encoding"]
    if encoding is None:
        raise BetahatError(
            f"{file_name!r} is not text in UTF-8, UTF-16 or Windows-1252, nor any other format that betahat reads. "
            "If it is text, pass encoding=."
        )
    return encoding.lower()


def _count_quotes(content: bytes) -> int:
    """NumPy's vectorized comparison is several times faster than `bytes.count`."""
    return int(np.count_nonzero(np.frombuffer(content, np.uint8) == ord('"'))) if b'"' in content else 0


def _to_bytes(text: str | bytes) -> bytes:
    return text.encode() if isinstance(text, str) else text
