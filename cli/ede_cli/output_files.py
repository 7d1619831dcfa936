"""Validates output paths and opens them for atomic writing."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from stat import S_ISREG
from typing import BinaryIO

from ede_cli.reporting.terminal import redirect_to_devnull
from ede_core.errors import InputError
from ede_runtime.file_format.atomic import open_atomic


def check_output(output: Path | None, *inputs: Path | None) -> None:
    """Raise `InputError` if `output` (`None` for stdout) is one of `inputs` or cannot be created."""
    name = "standard output" if output is None else output
    if output is not None and output.is_dir():
        raise InputError(f"cannot write {output}: it is a directory. Name a file.")
    if output is not None and not output.parent.is_dir():
        raise InputError(f"cannot write {output}: there is no directory {output.parent}. Create it first.")
    for path in filter(None, inputs):
        if output is not None and path.is_dir() and output.resolve().is_relative_to(path.resolve()):
            raise InputError(
                f"{output} would become part of the input {path}. Write it outside that directory."
            )
        with suppress(OSError):
            output_stat = os.fstat(sys.stdout.fileno()) if output is None else output.stat()
            input_stat = os.fstat(sys.stdin.fileno()) if path == Path("-") else path.stat()
            if S_ISREG(output_stat.st_mode) and os.path.samestat(output_stat, input_stat):
                raise InputError(f"{name} is also an input, which is never replaced. Name another output.")


def check_html_output(output: Path, *inputs: Path | None) -> None:
    """Like `check_output`, and require matplotlib."""
    check_output(output, *inputs)
    if find_spec("matplotlib") is None:
        raise InputError("--html needs matplotlib. Run: pip install 'ede-core[html]'")


def is_atomic_output(output: Path | None) -> bool:
    """Return whether `output` is a regular file, which is invisible to readers until it is complete."""
    return output is not None and (output.is_file() or not output.exists())


@contextmanager
def open_output(output: Path | None) -> Iterator[BinaryIO]:
    """Open `output` (`None` for stdout). A file is created only if the `with` block succeeds."""
    try:
        if output is None:
            yield sys.stdout.buffer
            sys.stdout.buffer.flush()
        else:
            with open_atomic(output) as stream:
                yield stream
    except OSError as error:
        if output is None:
            redirect_to_devnull(sys.stdout)
        if isinstance(error, BrokenPipeError):
            raise SystemExit(0) from None
        raise InputError(f"cannot write {output or 'standard output'}: {error.strerror or error}.") from None
