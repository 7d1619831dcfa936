"""Reads a text file or pipe as UTF-8 chunks, decompressing it if it is gzip or Zstandard."""

import gzip
import io
import os
import zlib
from collections.abc import Iterator
from compression import zstd
from itertools import islice

from ede_cli.tables.csv.blocks import transcode_to_utf8
from ede_cli.tables.table import ReadRequest, make_read_error

_GZIP_MAGIC = b"\x1f\x8b"
_ZSTD_MAGICS = b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18"  # pzstd starts with a skippable frame


class TextSource:
    """A text stream that can be inspected before it is read, and read again if it is seekable."""

    def __init__(self, name: str, request: ReadRequest, stream: io.BufferedReader) -> None:
        self._name, self._request, self._stream = name, request, stream
        self._start_offset = stream.tell() if stream.seekable() else None
        self._size = os.fstat(stream.fileno()).st_size if stream.seekable() else 0
        self._magic = stream.peek(4)[:4]
        self._unread: tuple[bytes, Iterator[bytes]] | None = None

    @property
    def fraction_read(self) -> float | None:
        return self._stream.tell() / self._size if self._size else None

    def peek_head(self) -> bytes:
        """Return the first chunks, without a byte-order mark and without consuming them."""
        self._unread = self.read_chunks()
        return self._unread[0]

    def read_chunks(self) -> tuple[bytes, Iterator[bytes]]:
        """Return the first chunks, joined, and an iterator over the others."""
        if (unread := self._unread) is not None:
            self._unread = None
            return unread
        chunks = self._decode_chunks()
        return b"".join(islice(chunks, 2)).removeprefix("\ufeff".encode()), chunks

    def _decode_chunks(self) -> Iterator[bytes]:
        if self._start_offset is not None:
            self._stream.seek(self._start_offset)
        stream: io.BufferedIOBase = self._stream
        if self._magic.startswith(_GZIP_MAGIC):
            # Without `mode`, GzipFile infers it from the file, and a temporary copy of a pipe is writable.
            stream = gzip.GzipFile(fileobj=self._stream, mode="rb")
        elif self._magic in _ZSTD_MAGICS:
            stream = zstd.ZstdFile(self._stream)
        encoding, column_count = self._request.options.encoding, len(self._request.schema.columns)
        try:
            yield from transcode_to_utf8(self._name, stream, encoding, column_count)
        except (EOFError, zlib.error, zstd.ZstdError) as error:
            raise make_read_error(self._name, error) from None
