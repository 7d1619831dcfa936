"""The arguments of `ede predict`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from ede_cli.arguments._shared import (
    ConvertedModel,
    Data,
    Decimal,
    Encoding,
    Header,
    Sheet,
    Threads,
    make_table_options,
)
from ede_cli.options import OutputOptions, TableOptions

HELP_ORDER = 20


def run_command(
    *,
    model: ConvertedModel,
    data: Data,
    output: Annotated[
        Path | None,
        Option(
            "-o",
            "--output",
            metavar="OUT",
            help="A CSV, JSON Lines or Parquet file. Default: standard output.",
        ),
    ] = None,
    jsonl: Annotated[bool, Option("--jsonl", help="Write JSON Lines instead of CSV.")] = False,
    keep: Annotated[
        list[str] | None, Option(metavar="COL", help="Copy a column to the output. Repeatable.")
    ] = None,
    exact: Annotated[bool, Option("--exact", help="Use every stage: the framework's own answers.")] = False,
    proba: Annotated[bool, Option("--proba", help="Add each class's probability. Implies --exact.")] = False,
    margin: Annotated[bool, Option("--margin", help="Add the raw margins. Implies --exact.")] = False,
    base_margin: Annotated[
        list[str] | None,
        Option(metavar="COL", help="A column of margin offsets. Repeat it for each output. Implies --exact."),
    ] = None,
    stages: Annotated[bool, Option("--stages", help="Add each row's stage count.")] = False,
    contributions: Annotated[
        bool, Option("--contributions", help="Add each column's SHAP value. Implies --exact.")
    ] = False,
    reasons: Annotated[
        int | None,
        Option(
            min=1,
            metavar="N",
            help="Add the N columns that push most towards the prediction. Implies --exact.",
        ),
    ] = None,
    threads: Threads = None,
    no_guard: Annotated[bool, Option("--no-guard", help="Disable drift detection.")] = False,
    encoding: Encoding = TableOptions.encoding,
    decimal: Decimal = None,
    header: Header = None,
    sheet: Sheet = None,
) -> int:
    """Predict every row of a table."""
    from ede_cli.commands.predict import predict_table

    exact = exact or proba or margin or bool(base_margin) or contributions or reasons is not None
    output_options = OutputOptions(
        keep or [], exact, proba, stages, contributions, reasons or 0, margin, tuple(base_margin or ()), jsonl
    )
    output = None if output in (Path("-"), Path("/dev/stdout")) else output
    return predict_table(
        model,
        data,
        output,
        output_options,
        make_table_options(encoding, decimal, header, sheet),
        threads,
        guard=not no_guard,
    )
