"""`ede compare`: measures every stopper on a model, and prints a table or writes an HTML report."""

from dataclasses import asdict
from pathlib import Path

from ede_cli.conversion_inputs import read_inputs
from ede_cli.options import CalibrationOptions, InputOptions
from ede_cli.output_files import check_html_output, open_output
from ede_cli.reporting.comparison import (
    collect_notes,
    format_recommendation,
    format_result_rows,
    format_setup,
)
from ede_cli.reporting.terminal import format_table, open_progress_bar, print_json, print_stdout
from ede_cli.scoring import announce_compilation
from ede_converters.compare import compare_stoppers


def compare_model_stoppers(
    input_options: InputOptions, calibration_options: CalibrationOptions, html: Path | None, as_json: bool
) -> None:
    if html is not None:
        check_html_output(html, *input_options.models, input_options.validation)
    with announce_compilation(), open_progress_bar() as report_progress:
        reading, X, y, groups, table = read_inputs(
            input_options, calibration_options, report_progress, labelled=True
        )
        comparison = compare_stoppers(
            reading, X, y, groups=groups, progress=report_progress, **asdict(calibration_options)
        )
    if html is not None:
        from ede_cli.reporting.html_page import render_html_report

        with open_output(html) as stream:
            stream.write(
                render_html_report(comparison, ", ".join(path.name for path in input_options.models)).encode()
            )
    if table is not None:
        table.print_notes()
    if as_json:
        print_json(asdict(comparison) | {"recommendation": format_recommendation(comparison)})
    else:
        sections = (
            format_setup(comparison),
            format_table(format_result_rows(comparison)),
            "\n".join(collect_notes(comparison)),
            format_recommendation(comparison),
        )
        print_stdout("\n\n".join(filter(None, sections)))
