"""`ede convert`: converts a saved model, writes the .ede file and prints a summary."""

from dataclasses import asdict
from pathlib import Path

from ede_cli.conversion_inputs import read_inputs
from ede_cli.options import CalibrationOptions, InputOptions
from ede_cli.output_files import check_output
from ede_cli.reporting.speed import measure_speed, time_framework
from ede_cli.reporting.summary import format_summary, get_report_fields
from ede_cli.reporting.terminal import escape_control_characters, open_progress_bar, print_json, print_stdout
from ede_cli.scoring import announce_compilation
from ede_converters.convert import convert
from ede_core.errors import FormatError, InputError
from ede_core.stoppers import create_stopper
from ede_runtime.file_format.storage import read_file


def convert_model(
    input_options: InputOptions,
    calibration_options: CalibrationOptions,
    stopper_name: str,
    two_sided: bool,
    output: Path | None,
    as_json: bool,
) -> None:
    for path in input_options.models:
        if path.is_dir():
            raise InputError(f"{path} is a directory. Name the model's file.")
        if path.suffix == ".ede":
            raise InputError(f"{path} is already converted. Name the file that the framework saved.")
    if output is None and len(input_options.models) > 1:
        raise InputError(
            "several models need an output name: pass -o OUT.ede. A table belongs after --validation."
        )
    output = output or input_options.models[0].with_suffix(".ede")
    check_output(output, *input_options.models, input_options.validation)
    _check_output_is_replaceable(output)
    stopper = create_stopper(stopper_name, two_sided=two_sided)
    with announce_compilation(), open_progress_bar() as report_progress:
        reading, X, y, groups, table = read_inputs(
            input_options,
            calibration_options,
            report_progress,
            labelled=calibration_options.guarantee == "accuracy",
        )
        report_progress("Comparing with the framework", 0, None)
        predictor = convert(
            reading,
            X,
            y,
            groups=groups,
            stopper=stopper,
            progress=report_progress,
            **asdict(calibration_options),
        )
        report_progress("Timing", 0, None)
        speed = None if X is None else measure_speed(predictor, X, time_framework(reading, X))
        predictor.save(output)
    if table is not None:
        table.print_notes()
    if as_json:
        print_json({**get_report_fields(predictor.report), "nanoseconds": speed, "output": str(output)})
    else:
        print_stdout(
            format_summary(predictor.report, speed=speed, saved=escape_control_characters(str(output)))
        )


def _check_output_is_replaceable(output: Path) -> None:
    """Refuse to overwrite a non-.ede file: `-o val.csv` is a likely typo for `--validation val.csv`."""
    if output.suffix != ".ede" and output.is_file() and output.stat().st_size:
        try:
            read_file(output)
        except FormatError:
            raise InputError(f"{output} exists, and is not a .ede file. Name another output.") from None
