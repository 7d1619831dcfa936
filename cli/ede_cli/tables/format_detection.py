"""Opens a table, detecting its format from its magic bytes."""

import io
import re
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import cast

from ede_cli.tables.csv.reader import DelimitedTable
from ede_cli.tables.feather import FeatherTable
from ede_cli.tables.json_lines import JsonLinesTable
from ede_cli.tables.numpy_files import ArrayTable
from ede_cli.tables.parquet import ParquetTable, list_parquet_files
from ede_cli.tables.table import ReadRequest, Table, make_read_error
from ede_cli.tables.text_source import TextSource
from ede_core.errors import InputError

STDIN_PATH = Path("-")
_NPY_MAGIC, _ZIP_MAGIC = b"\x93NUMPY", b"PK\x03\x04"
_FEATHER_MAGIC, _ARROW_STREAM_MAGIC = b"ARROW1\0", b"\xff\xff\xff\xff"
_OLE_MAGIC = b"\xd0\xcf\x11\xe0"  # .xls, or an encrypted .xlsx
_PARQUET_MAGIC = b"PAR1\x15"  # includes the next byte, because a CSV column may be named PAR1
_RANDOM_ACCESS_MAGICS = _NPY_MAGIC, _ZIP_MAGIC, _FEATHER_MAGIC, _OLE_MAGIC, _PARQUET_MAGIC
# A leading comment or code fence is matched too, so that it is reported as invalid JSON.
_JSON_OBJECT_PATTERN = re.compile(rb"""(?:\s*+(?://|#|```).*+)*+\s*\{\s*["'}]""")
_JSON_ARRAY_PATTERN = re.compile(rb"""\s*\[\s*(?:[\[{"]|[-\d.eE]+\s*,\s*[-\d"n])""")
_UNSUPPORTED_FORMATS = {
    b"BZh91AY&": "a bzip2 archive",
    b"\xfd7zXZ\0": "an xz archive",
    b"FEA1\0\0\0\0": "a Feather version 1 file",
    b"\x80\x04\x95": "a pickle",
    b"\x80\x05\x95": "a pickle",
}


@contextmanager
def open_table(path: Path, request: ReadRequest, *, rereadable: bool = False) -> Iterator[Table]:
    """Open `path` (`-` for standard input). With `rereadable`, a pipe is copied to a temporary file."""
    try:
        "".encode(request.options.encoding)
    except LookupError, UnicodeError:
        raise InputError(
            f"{request.options.encoding!r} is not a text encoding. Try --encoding cp1252 or utf-16."
        ) from None
    name = "standard input" if path == STDIN_PATH else str(path)
    with ExitStack() as stack:
        try:
            table = _create_table(path, name, request, rereadable, stack)
        except OSError as error:
            raise make_read_error(name, error) from None
        yield table


def _create_table(path: Path, name: str, request: ReadRequest, rereadable: bool, stack: ExitStack) -> Table:
    if path != STDIN_PATH and path.is_dir():
        return ParquetTable(name, request, list_parquet_files(path))

    stream = cast(
        io.BufferedReader, sys.stdin.buffer if path == STDIN_PATH else stack.enter_context(path.open("rb"))
    )
    prefix = stream.peek(8)
    for magic, format_name in _UNSUPPORTED_FORMATS.items():
        if prefix.startswith(magic):
            raise InputError(
                f"{name} is {format_name}. Save the table as CSV (plain, gzip or Zstandard) or as Parquet."
            )
    if not stream.seekable() and (rereadable or prefix.startswith(_RANDOM_ACCESS_MAGICS)):
        stream = _copy_to_temporary_file(name, stream, stack)
    if prefix.startswith(_OLE_MAGIC) or (prefix.startswith(_ZIP_MAGIC) and _is_workbook(stream)):
        return _create_workbook_table(name, request, stream)
    if request.options.sheet is not None:
        raise InputError(f"{name} is not an Excel workbook, so it has no sheets. Omit --sheet.")
    if prefix.startswith(_PARQUET_MAGIC):
        return ParquetTable(name, request, [stream])
    if prefix.startswith((_FEATHER_MAGIC, _ARROW_STREAM_MAGIC)):
        return FeatherTable(name, request, stream, has_footer=prefix.startswith(_FEATHER_MAGIC))
    if prefix.startswith((_NPY_MAGIC, _ZIP_MAGIC)):
        return ArrayTable(name, request, stream)
    return _create_text_table(name, request, TextSource(name, request, stream))


def _create_text_table(name: str, request: ReadRequest, source: TextSource) -> Table:
    head = source.peek_head()
    if _JSON_ARRAY_PATTERN.match(head):
        raise InputError(
            f"{name} starts with a JSON array. Write one JSON object per line, as `jq -c '.[]'` does."
        )
    return (JsonLinesTable if _JSON_OBJECT_PATTERN.match(head) else DelimitedTable)(name, request, source)


def _is_workbook(stream: io.BufferedReader) -> bool:
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(stream) as archive:
        return any(name.startswith("xl/") for name in archive.namelist())
    return False


def _create_workbook_table(name: str, request: ReadRequest, stream: io.BufferedReader) -> Table:
    try:
        from ede_cli.tables.workbook import WorkbookTable
    except ModuleNotFoundError:
        raise InputError(
            f"{name} is an Excel workbook, which needs python-calamine: pip install 'ede-core[excel]'."
        ) from None
    return WorkbookTable(name, request, stream)


def _copy_to_temporary_file(name: str, pipe: io.BufferedReader, stack: ExitStack) -> io.BufferedReader:
    try:
        with ExitStack() as cleanup:
            copy = cleanup.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(pipe, copy)
            copy.seek(0)
            stack.push(cleanup.pop_all())
    except OSError as error:
        raise InputError(
            f"cannot copy {name} to a temporary file: {error.strerror}. Name a file, or set TMPDIR to a "
            "directory with free space."
        ) from None
    return cast(io.BufferedReader, copy)
