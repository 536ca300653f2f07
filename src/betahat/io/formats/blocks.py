"""Remove the footer and repeated headers from the blocks of a text file."""

import re
from collections.abc import Iterator
from functools import lru_cache
from heapq import merge
from itertools import chain
from typing import NamedTuple

import numpy as np

from betahat.errors import BetahatError
from betahat.io.formats.footer import END_OF_FILE, Footer, check_last_row, find_footer, is_total, summarize_footer
from betahat.io.formats.header import TableLayout
from betahat.io.formats.records import Dialect, Record, find_last_records, find_record_starts
from betahat.io.formats.rows import SAMPLE_ROWS, Row
from betahat.io.formats.text import START_BYTES

_TAIL_ROWS = 20
"""The last rows are all tested as footnotes; elsewhere, only blank lines and lines of one cell are."""
_ROUND_TRIP_ERRORS = "surrogateescape"


class FooterSplitter(NamedTuple):
    dialect: Dialect
    layout: TableLayout
    skip_footer: int | None
    file_name: str
    header_line: str
    """The header's original text, or empty if its repetitions are indistinguishable from data rows."""

    def split_blocks(self, blocks: Iterator[tuple[bytes, bytes]]) -> Iterator[tuple[bytes, Footer | None]]:
        """Yield each block's data rows, and the footer with the last. `blocks` come from `TextInput.read_blocks`."""
        header_count = 0
        for block, footer in self._split_footer(blocks):
            rows, count = self._remove_repeated_headers(block)
            header_count += count
            yield rows, footer and footer._replace(repeated_header_count=header_count)

    def _remove_repeated_headers(self, block: bytes) -> tuple[bytes, int]:
        """Replace each copy of the header with a blank line, which preserves line numbers, and count the copies."""
        header = self.header_line.encode()
        # The search for one byte is many times faster, and most blocks lack some letter of the header.
        if not header or not all(byte in block for byte in set(header)) or header not in block:
            return block, 0
        text = block.decode(errors=_ROUND_TRIP_ERRORS)
        pattern = re.compile(rf"^\ufeff?{re.escape(self.header_line)}\r*$", re.MULTILINE)
        offsets = (match.start() for match in pattern.finditer(text))
        starts = set(find_record_starts(text, self.dialect.separator, offsets))
        text = pattern.sub(lambda match: "" if match.start() in starts else match[0], text)
        return text.encode(errors=_ROUND_TRIP_ERRORS), len(starts)

    def _split_footer(self, blocks: Iterator[tuple[bytes, bytes]]) -> Iterator[tuple[bytes, Footer | None]]:
        for block, next_block in blocks:
            if not next_block:
                yield self.split_last_block(block)
                return
            if self.skip_footer is None and self._may_have_short_lines(block):
                text = block.decode(errors=_ROUND_TRIP_ERRORS)
                lookahead = next_block[: next_block.rfind(b"\n", 0, START_BYTES) + 1].decode(errors=_ROUND_TRIP_ERRORS)
                if footer_start := self._find_footer(text + lookahead, self._find_short_lines(text), is_last=False):
                    end, has_table = footer_start
                    line_count = sum(self._count_lines(remainder) for remainder, _ in blocks)
                    yield self._split_at_offset(block, text, end, has_table, line_count, next_block)
                    return
            yield block, None

    def split_last_block(self, block: bytes) -> tuple[bytes, Footer]:
        text = block.decode(errors=_ROUND_TRIP_ERRORS)
        if self.skip_footer is not None:
            content_end = len(text.rstrip(f"{self.dialect.separator} \t\r\n"))
            end = text.find("\n", content_end) + 1 or len(text)
            starts = find_last_records(text[:end], self.dialect.separator, self.skip_footer)
            if len(starts) < self.skip_footer:
                raise BetahatError(f"skip_footer is {self.skip_footer}, but {self.file_name!r} has fewer rows to skip.")
            return self._split_at_offset(block, text, min(starts, default=end), has_table=False)
        offsets: Iterator[int] = iter(find_last_records(text, self.dialect.separator, _TAIL_ROWS))
        if self._may_have_short_lines(block):
            offsets = merge(offsets, self._find_short_lines(text))
        end, has_table = self._find_footer(text, offsets, is_last=True) or (len(text), False)
        return self._split_at_offset(block, text, end, has_table)

    def _split_at_offset(
        self, block: bytes, text: str, end: int, has_table: bool, later_line_count: int = 0, next_block: bytes = b""
    ) -> tuple[bytes, Footer]:
        """Split `block` at the offset `end` of `text`, which is the same block decoded."""
        remainder = text[end:].encode(errors=_ROUND_TRIP_ERRORS)
        rows = self.dialect.read_rows((remainder + next_block)[:START_BYTES].decode(errors="replace"))
        footer = summarize_footer((row for _, row in rows), self._count_lines(remainder) + later_line_count, has_table)
        if self.skip_footer is None:
            self._check_last_record(text[:end], footer)
        return block[: len(block) - len(remainder)], footer

    def _check_last_record(self, text: str, footer: Footer) -> None:
        """Raise if the data rows `text` end with a total or with a truncated record."""
        rows = self._read_last_rows(text, 1)
        if not rows or is_total(rows[-1]):
            rows = self._read_last_rows(text, SAMPLE_ROWS)
        check_last_row(rows, footer, self.file_name)
        last_named_index = max((index for index, name in enumerate(self.layout.names) if name), default=0)
        if rows and len(rows[-1]) <= last_named_index and not text.endswith(("\n", "\r")):
            raise BetahatError(
                f"{self.file_name!r} ends in the middle of a row, so it seems cut off. Save or download it again, "
                "or pass skip_footer=1 to leave that row out, or skip_footer=0 to keep it."
            )

    def _read_last_rows(self, text: str, record_count: int) -> list[Row]:
        start = min(find_last_records(text, self.dialect.separator, record_count), default=0)
        return [row for _, row in self.dialect.read_rows(text, start) if any(row)]

    def _find_footer(self, text: str, offsets: Iterator[int], is_last: bool) -> tuple[int, bool] | None:
        @lru_cache(maxsize=8)  # adjacent candidates read the same rows
        def read_row(start: int) -> tuple[Record, Row]:
            return next(self.dialect.read_rows(text, start))

        def read_rows(start: int) -> Iterator[tuple[int, Row]]:
            while start < len(text):
                record, row = read_row(start)
                start = record.end
                if not record.is_closed:  # the parser reports the open quote
                    return
                yield record.start, row
            if is_last:
                yield len(text), END_OF_FILE

        return find_footer(find_record_starts(text, self.dialect.separator, offsets), read_rows, self.layout)

    def _find_short_lines(self, text: str) -> Iterator[int]:
        """Return the offsets of the lines that are blank, or have a first cell only."""
        separator = re.escape(self.dialect.separator)
        first_cell = rf'(?:"[^"\n]*+"|[^{separator}\n]*+)' if len(self.layout.names) > 1 else ""
        matches = re.finditer(rf'\n(?={first_cell}[{separator} \t\r"]*+\n)', text)
        return chain([0] if text else [], (match.end() for match in matches))

    def _may_have_short_lines(self, block: bytes) -> bool:
        """A vectorized necessary condition for `_find_short_lines` to match: a line lacks or ends in a separator."""
        if self.dialect.separator == " ":
            return True
        newlines = _build_bitmask(block, "\n")
        if newlines.bit_count() < 2:
            return True
        separators = _build_bitmask(block, self.dialect.separator)
        after_separators = separators << 1
        if b"\r" in block:
            returns = _build_bitmask(block, "\r")
            for _ in range(2):  # Windows doubles them if a file is not opened with newline=""
                after_separators |= (after_separators & returns) << 1
        if after_separators & newlines:
            return True
        # Adding 1 at the start of a line carries through its field bytes, up to its first separator or newline.
        field_bytes = ((1 << len(block)) - 1) ^ (newlines | separators)
        line_starts = newlines << 1 | 1
        return bool((field_bytes + line_starts) & newlines)

    def _count_lines(self, block: bytes) -> int:
        padding = f'{self.dialect.separator} \t\r"'.encode()
        return sum(1 for line in block.split(b"\n") if line.strip(padding))


def _build_bitmask(block: bytes, character: str) -> int:
    """Return the integer whose bit i is set if byte i of `block` is `character`."""
    is_match = np.frombuffer(block, np.uint8) == ord(character)
    return int.from_bytes(np.packbits(is_match, bitorder="little").tobytes(), "little")
