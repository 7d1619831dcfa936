"""Writes predictions as CSV, JSON Lines or Parquet, a batch at a time."""

import csv
import gzip
import io
import re
import sys
from collections.abc import Iterator, Sequence
from compression import zstd
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Protocol, cast

import msgspec
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from ede_cli.output_files import open_output
from ede_cli.reporting.terminal import escape_control_characters, print_stderr
from ede_cli.tables.arrow_arrays import convert_labels, convert_strings
from ede_core.arrays import Label
from ede_core.errors import InputError
from ede_core.names import format_list

_PARQUET_SUFFIXES = {".parquet", ".pq"}
_JSON_LINES_SUFFIXES = {".jsonl", ".ndjson"}
_JSON_BATCH_CELLS = 2**16
_UNSUPPORTED_FORMAT_SUFFIXES = {
    ".ede",
    ".xlsx",
    ".xls",
    ".npy",
    ".npz",
    ".json",
    ".feather",
    ".arrow",
}
_UNSUPPORTED_COMPRESSION_SUFFIXES = {".zip", ".bz2", ".xz"}
# A sign followed only by words or numbers, as in -1 or +ve, is not an executable formula.
_FORMULA_PATTERN = re.compile(r"\s*(=.|[-+@](?![\w. ]*\Z))", re.DOTALL)


class Writer(Protocol):
    def encode_labels(self, classes: Sequence[Label]) -> pa.Array:
        """Return `classes` as an Arrow array that is safe to write in this format."""

    def write(self, rows: pa.RecordBatch) -> None: ...


@contextmanager
def open_writer(path: Path | None, *, json_lines: bool = False) -> Iterator[Writer]:
    """Open a writer for `path`, or stdout if `None`. Unless `json_lines`, the suffix selects the format."""
    name = Path("" if path is None else path.name.lower())
    is_compressed = name.suffix in (".gz", ".zst")
    suffix = Path(name.stem).suffix if is_compressed else name.suffix
    json_lines = json_lines or suffix in _JSON_LINES_SUFFIXES
    is_parquet = suffix in _PARQUET_SUFFIXES
    if (is_parquet and (is_compressed or json_lines)) or (
        suffix in _UNSUPPORTED_FORMAT_SUFFIXES | _UNSUPPORTED_COMPRESSION_SUFFIXES
        and not (json_lines and suffix == ".json")
    ):
        formats = "a .jsonl file" if json_lines else "a .parquet file, or a .csv, .tsv or .jsonl file"
        raise InputError(f"cannot write {path}: name {formats}, to which .gz or .zst may be added.")
    with ExitStack() as stack:
        stream: IO[bytes] = stack.enter_context(open_output(path))
        if is_parquet:
            yield _ParquetWriter(stream, stack)
            return
        if name.suffix == ".gz":
            compressed = gzip.GzipFile("", "wb", compresslevel=1, fileobj=stream, mtime=0)
            stream = cast(IO[bytes], stack.enter_context(compressed))
        elif name.suffix == ".zst":
            stream = cast(IO[bytes], stack.enter_context(zstd.ZstdFile(stream, "w")))
            stream.write(b"")  # starts a frame, so that an output with no rows is a valid file
        on_terminal = path is None and sys.stdout.isatty()
        if json_lines:
            yield _JsonLinesWriter(stream, on_terminal)
        else:
            yield _CsvWriter(stream, "\t" if ".tsv" in name.suffixes else ",", on_terminal)


class _TextWriter:
    def __init__(self, stream: IO[bytes], on_terminal: bool) -> None:
        self._stream, self._on_terminal = stream, on_terminal

    def _write_bytes(self, data: bytes) -> None:
        if self._on_terminal:
            data = "\n".join(map(escape_control_characters, data.decode().split("\n"))).encode()
        self._stream.write(data)


class _JsonLinesWriter(_TextWriter):
    _encoder = msgspec.json.Encoder(decimal_format="number")

    def encode_labels(self, classes: Sequence[Label]) -> pa.Array:
        return convert_labels(classes)

    def write(self, rows: pa.RecordBatch) -> None:
        batch_size = max(1, _JSON_BATCH_CELLS // rows.num_columns)
        try:
            # Python's date and time types have no nanoseconds.
            columns = [c.cast(pa.string()) if pa.types.is_temporal(c.type) else c for c in rows.columns]
            rows = pa.RecordBatch.from_arrays(columns, rows.schema.names)
            for start in range(0, len(rows), batch_size):
                self._write_bytes(self._encoder.encode_lines(rows.slice(start, batch_size).to_pylist()))
        except (pa.ArrowException, TypeError) as error:
            raise InputError(f"a kept column cannot be written as JSON ({error}). Write Parquet.") from None


class _CsvWriter(_TextWriter):
    def __init__(self, stream: IO[bytes], separator: str, on_terminal: bool) -> None:
        super().__init__(stream, on_terminal)
        self._separator = separator
        self._header_written = False
        self._quote_all = False

    def encode_labels(self, classes: Sequence[Label]) -> pa.Array:
        formulas = [label for label in classes if isinstance(label, str) and _FORMULA_PATTERN.match(label)]
        if formulas:
            print_stderr(
                f"a spreadsheet would run {format_list(formulas)} as a formula, so the CSV has an apostrophe "
                "before it. Write Parquet to keep such labels as they are."
            )
        self._quote_all |= "" in classes  # an unquoted empty label would be a blank line
        return convert_strings([f"'{label}" if label in formulas else str(label) for label in classes])

    def write(self, rows: pa.RecordBatch) -> None:
        body = self._format_batch(rows)
        if not self._header_written:
            header = io.StringIO()
            csv.writer(header, delimiter=self._separator).writerow(rows.schema.names)
            self._write_bytes(header.getvalue().removesuffix("\r\n").encode() + b"\n")
            self._header_written = True
        self._write_bytes(body)

    def _format_batch(self, rows: pa.RecordBatch) -> bytes:
        # Arrow quotes all strings or none, so quote only the batches that require it.
        if not self._quote_all:
            with suppress(pa.ArrowException):
                return self._format_with_quoting(rows, "none")
        try:
            return self._format_with_quoting(rows, "needed")
        except pa.ArrowException as error:
            raise InputError(f"a kept column cannot be written as CSV ({error}). Write Parquet.") from None

    def _format_with_quoting(self, rows: pa.RecordBatch, quoting: str) -> bytes:
        sink = pa.BufferOutputStream()
        options = pyarrow.csv.WriteOptions(
            include_header=False, batch_size=8192, delimiter=self._separator, quoting_style=quoting
        )
        pyarrow.csv.write_csv(rows, sink, options)
        return sink.getvalue().to_pybytes()


class _ParquetWriter:
    def __init__(self, stream: IO[bytes], stack: ExitStack) -> None:
        self._stream, self._stack = stream, stack
        self._file: pyarrow.parquet.ParquetWriter | None = None

    def encode_labels(self, classes: Sequence[Label]) -> pa.Array:
        return convert_labels(classes)

    def write(self, rows: pa.RecordBatch) -> None:
        if self._file is None:
            self._file = self._stack.enter_context(pyarrow.parquet.ParquetWriter(self._stream, rows.schema))
        try:
            rows = rows.cast(self._file.schema)
        except pa.ArrowException as error:
            raise InputError(
                f"a kept column changes type between files or rows ({error}). Cast it to one type."
            ) from None
        self._file.write_batch(rows)
