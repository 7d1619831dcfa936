"""`ede compile`: writes a shared library, a C header and a Python module for a .ede file."""

import sys
from dataclasses import asdict
from pathlib import Path

from ede_cli.reporting.terminal import format_table, open_progress_bar, print_json, print_stderr, print_stdout
from ede_compiler.build import compile_library
from ede_runtime.predictor import load


def compile_model(path: Path, output_directory: Path, name: str, target: str | None, as_json: bool) -> None:
    predictor, printed_steps = load(path), set()
    with open_progress_bar() as draw_progress:

        def report_progress(step: str, completed: int, total: int) -> None:
            draw_progress(step, completed, total)
            if not sys.stderr.isatty() and step not in printed_steps:
                printed_steps.add(step)
                print_stderr(step)

        result = compile_library(
            predictor, output_directory, name=name, target=target, progress=report_progress
        )
    if as_json:
        print_json({**asdict(result), "files": [*map(str, result.files)]})
        return
    rows = [(str(file), f"{file.stat().st_size / 1000:,.0f} kB") for file in result.files]
    print_stdout(format_table(rows, left_column_count=1))
    checked = ", ".join(result.checked_variants) or "none; this machine cannot run the library"
    print_stdout(f"CPU variants: {', '.join(result.variants)}. Checked against the predictor: {checked}.")
