"""Splits a text table into blocks of complete records, for parallel parsing with line numbers."""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from ede_core.errors import InputError

BLOCK_BYTES = 2**22
MAX_RECORD_BYTES = 2**26
_SCAN_CHUNK_BYTES = 2**18
_LINE_PATTERN = re.compile(rb"[^\r\n]*+(\r\n|\r|\n)|[^\r\n]+")

csv.field_size_limit(2 * MAX_RECORD_BYTES)


class Block(NamedTuple):
    data: bytearray  # UTF-8
    line: int  # the number of its first line in the file


class Record(NamedTuple):
    fields: list[str]
    line: int  # the number of preceding lines
    blank: bool  # only whitespace, with no separator


def get_block_scale(column_count: int) -> int:
    """Return the block size multiplier. Wide tables use larger blocks to amortize per-column costs."""
    return min(1 + column_count // 256, 3)


def transcode_to_utf8(
    name: str, stream: io.BufferedIOBase, encoding: str, column_count: int
) -> Iterator[bytes]:
    """Yield `stream` transcoded from `encoding` to UTF-8, in chunks that end on character boundaries."""
    decoder = codecs.getincrementaldecoder(encoding)()
    size = BLOCK_BYTES * get_block_scale(column_count)
    while True:
        raw = stream.read(size)
        try:
            yield decoder.decode(raw, final=not raw).encode()
        except UnicodeError as error:
            reason = str(error)
            if isinstance(error, UnicodeDecodeError):
                reason = f"see {error.object[max(error.start - 10, 0) : error.end + 10]!r}"
            raise make_encoding_error(name, encoding, reason) from None
        if not raw:
            return


def make_encoding_error(name: str, encoding: str, reason: str) -> InputError:
    return InputError(
        f"{name} is not {encoding} text ({reason}). Name its encoding, as in --encoding cp1252 or "
        "--encoding utf-16, or save it as CSV, JSON Lines, Parquet, Feather, .xlsx, .npz or .npy."
    )


def get_first_lines(data: bytes | bytearray, max_line_count: int) -> list[bytes]:
    return [line[0] for line in islice(_LINE_PATTERN.finditer(data), max_line_count)]


def parse_records(lines: Sequence[bytes | bytearray], separator: str) -> Iterator[Record]:
    """Parse `lines` with the slower `csv` module, to find a header or the line of an error."""
    reader = csv.reader((line.decode() for line in lines), delimiter=separator)
    start = 0
    for fields in reader:
        yield Record(fields, start, is_blank(lines[start].decode(), separator))
        start = reader.line_num


def is_blank(line: str, separator: str) -> bool:
    return separator not in line and not line.strip()


class BlockSplitter:
    """Iterates over the blocks after the header. Trailing empty rows are counted, not yielded."""

    def __init__(self, name: str, chunks: Iterable[bytes], separator: str, line: int) -> None:
        self._name, self._chunks, self._separator, self._line = name, chunks, separator.encode(), line
        self.trailing_row_count = self.trailing_blank_count = 0

    def __iter__(self) -> Iterator[Block]:
        pending: list[Block] = []  # empty rows, yielded only if a non-empty row follows
        for data in self._iterate_complete_records():
            empty = _split_off(data, self._find_values_end(data))
            if data:
                yield from pending
                pending = []
                yield self._make_block(data)
            if empty:
                pending.append(self._make_block(empty))
        for line in (line for block in pending for line in block.data.splitlines()):
            self.trailing_row_count += self._separator in line
            self.trailing_blank_count += self._separator not in line

    def _find_values_end(self, data: bytearray) -> int:
        """Return the end offset of the last non-empty row, or 0 if there is none."""
        empty_row_bytes = self._separator + b" \t\r\n"
        for start in (max(len(data) - 1024, 0), 0):  # try the tail first, to avoid copying the block
            if end := len(data[start:].rstrip(empty_row_bytes)):
                return start + end + len(get_first_lines(data[start + end :], 1)[0])
        return 0

    def _make_block(self, data: bytearray) -> Block:
        block = Block(data, self._line)
        self._line += _count_lines(data)
        return block

    def _iterate_complete_records(self) -> Iterator[bytearray]:
        buffer = bytearray()
        for chunk in self._chunks:
            buffer += chunk
            # A final CR may be the first half of CRLF.
            end = self._find_record_end(buffer, len(buffer) - buffer.endswith(b"\r"))
            if end:
                complete, buffer = buffer, _split_off(buffer, end)
                yield complete
            if len(buffer) > MAX_RECORD_BYTES:
                raise InputError(
                    f"{self._name}, line {self._line}: the row is longer than {MAX_RECORD_BYTES >> 20} MiB. "
                    "Look for a quote that is never closed."
                )
        if (quote := self._find_open_quote(buffer, len(buffer))) is not None:
            line = self._line + _count_lines(buffer[:quote])
            raise InputError(f"{self._name}, line {line}: a quote is never closed. Close it or remove it.")
        if buffer:
            yield buffer if buffer.endswith(b"\r") else buffer + b"\n"

    def _find_record_end(self, data: bytearray, end: int) -> int:
        """Return the offset after the last unquoted line break before `end`, or 0 if there is none."""
        while True:
            newline = data.rfind(b"\n", 0, end)
            end = max(newline, data.rfind(b"\r", newline + 1, end)) + 1
            if (quote := self._find_open_quote(data, end)) is None:
                return end
            end = quote

    def _find_open_quote(self, data: bytearray, end: int) -> int | None:
        """Return the offset of the quote that is still open at `end`, or `None`.

        Scans backwards. An even-length run of quotes does not change the state. An odd-length run at
        the start of a field toggles it. Any other odd-length run is a closing quote or a literal one,
        as in 5" disk, so no quote is open after it and the scan stops.
        """
        toggles = []
        while (last := data.rfind(b'"', 0, end)) >= 0:
            end = last
            while data[end - 1 : end] == b'"':
                end -= 1
            if (last - end) % 2 == 0:
                if end and data[end - 1] not in self._separator + b"\r\n":
                    break
                toggles.append(end)
        return toggles[0] if len(toggles) % 2 else None


def _split_off(data: bytearray, end: int) -> bytearray:
    """Truncate `data` in place at `end`, and return the removed tail."""
    tail = data[end:]
    del data[end:]
    return tail


def _count_lines(data: bytearray) -> int:
    # Several times faster than bytes.count, and releases the GIL.
    codes, line_count = np.frombuffer(data, np.uint8), np.intp(0)
    for start in range(0, len(data), _SCAN_CHUNK_BYTES):
        stop = start + _SCAN_CHUNK_BYTES
        line_feeds = codes[start : stop + 1] == ord("\n")  # with one more byte, which may finish a CRLF
        line_count += np.count_nonzero(line_feeds[:_SCAN_CHUNK_BYTES])
        if data.find(b"\r", start, stop) >= 0:
            carriage_returns = codes[start:stop] == ord("\r")
            line_count += np.count_nonzero(carriage_returns) - np.count_nonzero(
                carriage_returns[: len(line_feeds) - 1] & line_feeds[1:]
            )
    return int(line_count)
