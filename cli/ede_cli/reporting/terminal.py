"""Terminal output. Control characters and markup in names, labels and paths are never interpreted."""

import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TextIO

ProgressCallback = Callable[[str, float, float | None], None]
_MESSAGE_EDGE_LENGTH = 800


def escape_control_characters(text: str) -> str:
    """Replace non-printable characters, including line breaks, with escape sequences."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def print_stdout(text: str) -> None:
    """Print `text` to standard output, escaping control characters within each line."""
    _print_line(sys.stdout, "\n".join(map(escape_control_characters, text.split("\n"))))


def print_json(value: object) -> None:
    import msgspec

    # msgspec encodes dataclasses and writes NaN as null; json escapes non-ASCII characters.
    encoded = msgspec.json.encode(value, enc_hook=lambda array: array.tolist())
    _print_line(sys.stdout, json.dumps(json.loads(encoded), indent=2))


def print_stderr(message: str) -> None:
    """Print `message` to standard error as one line."""
    if len(message) > 2 * _MESSAGE_EDGE_LENGTH:  # elide a long value; keep the location and the remedy
        message = f"{message[:_MESSAGE_EDGE_LENGTH]} ... {message[-_MESSAGE_EDGE_LENGTH:]}"
    _print_line(sys.stderr, f"ede: {escape_control_characters(message)}")


def _print_line(stream: TextIO, text: str) -> None:
    try:
        print(text, file=stream, flush=True)
    except BrokenPipeError:
        # Continue, because the caller may still need the exit status.
        redirect_to_devnull(stream)
    except OSError:
        redirect_to_devnull(stream)
        raise


def redirect_to_devnull(stream: TextIO) -> None:
    """Redirect `stream` to the null device, so that flushing it at exit raises no error."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def format_count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_ratio(ratio: float) -> str:
    return f"{ratio:.1f}x" if ratio < 10 else f"{ratio:,.0f}x"


def format_table(rows: Sequence[Sequence[str]], *, left_column_count: int = 1) -> str:
    """Align `rows` in columns: the first `left_column_count` left-justified, the rest right-justified."""
    cells = [[escape_control_characters(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(widths[i]) if i < left_column_count else cell.rjust(widths[i])
            for i, cell in enumerate(row)
        ).rstrip()
        for row in cells
    )


@contextmanager
def open_progress_bar(*, enabled: bool = True) -> Iterator[ProgressCallback]:
    """Yield a callback `(description, completed, total)` that draws a bar if stderr is a terminal."""
    if not (enabled and sys.stderr.isatty()):
        yield lambda description, completed, total: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    console = Console(stderr=True, markup=False, emoji=False, highlight=False)
    with Progress(
        *columns, TimeElapsedColumn(), console=console, transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task("", total=None)
        yield lambda description, completed, total: bar.update(
            task, description=escape_control_characters(description), completed=completed, total=total
        )
