"""Atomic file replacement."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Open a stream whose content replaces `path` only if the block ends without an exception."""
    if path.exists() and not path.is_file():
        # A device or a pipe must be written to, not replaced.
        with path.open("wb") as stream:
            yield stream
        return
    path = path.resolve()
    temporary_path = path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}.partial")
    try:
        with temporary_path.open("xb") as stream:
            if path.exists():
                shutil.copymode(path, temporary_path)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
