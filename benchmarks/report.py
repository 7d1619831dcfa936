"""Prints results as Markdown."""

from collections.abc import Sequence


def print_table(title: str, rows: Sequence[Sequence[str]]) -> None:
    """Print `title` and a Markdown table whose header is `rows[0]`."""
    header, *body = (f"| {' | '.join(row)} |" for row in rows)
    print(f"\n{title}\n", header, "|---" * len(rows[0]) + "|", *body, sep="\n", flush=True)
