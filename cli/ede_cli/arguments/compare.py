"""The arguments of `ede compare`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from ede_cli.arguments._shared import (
    VALIDATION_OPTION,
    CategoryCodes,
    CategoryColumns,
    Confidence,
    Decimal,
    Encoding,
    Groups,
    Guarantee,
    Header,
    Iterations,
    Json,
    Label,
    Levels,
    Missing,
    Seed,
    Sheet,
    SourceModels,
    Threshold,
    Tolerance,
    TrustPickle,
    Weights,
    make_calibration_options,
    make_table_options,
    parse_weights,
)
from ede_cli.options import InputOptions, TableOptions

HELP_ORDER = 50


def run_command(
    *,
    models: SourceModels,
    validation: Annotated[Path, VALIDATION_OPTION],
    html: Annotated[Path | None, Option(metavar="OUT", help="Also write a page with charts.")] = None,
    weights: Weights = None,
    tolerance: Tolerance,
    confidence: Confidence,
    guarantee: Guarantee,
    threshold: Threshold = None,
    seed: Seed,
    label: Label = None,
    groups: Groups = None,
    missing: Missing = None,
    iterations: Iterations = None,
    levels: Levels = None,
    category_codes: CategoryCodes = False,
    category_columns: CategoryColumns = None,
    trust_pickle: TrustPickle = False,
    encoding: Encoding = TableOptions.encoding,
    decimal: Decimal = None,
    header: Header = None,
    sheet: Sheet = None,
    json: Json = False,
) -> None:
    """Measure every stopper on a model."""
    from ede_cli.commands.compare import compare_model_stoppers

    table_options = make_table_options(encoding, decimal, header, sheet)
    input_options = InputOptions(
        models,
        parse_weights(weights),
        validation,
        label,
        groups,
        table_options,
        trust_pickle,
        missing,
        iterations,
        category_columns or [],
        levels,
        category_codes,
    )
    compare_model_stoppers(
        input_options, make_calibration_options(tolerance, confidence, guarantee, threshold, seed), html, json
    )
