"""The arguments of `ede convert`."""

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
    LazyDefault,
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

HELP_ORDER = 10


def run_command(
    *,
    models: SourceModels,
    validation: Annotated[Path | None, VALIDATION_OPTION] = None,
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="OUT.ede", help="Default: a single MODEL, as .ede.")
    ] = None,
    stopper: Annotated[
        str,
        Option(
            default_factory=LazyDefault("DEFAULT_STOPPER"),
            metavar="NAME",
            help="ranked, ede, ccal, dbp or sprt.",
        ),
    ],
    two_sided: Annotated[bool, Option("--two-sided", help="Let ccal, dbp or sprt accept early too.")] = False,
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
    """Convert a model and calibrate early exit."""
    from ede_cli.commands.convert import convert_model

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
    convert_model(
        input_options,
        make_calibration_options(tolerance, confidence, guarantee, threshold, seed),
        stopper,
        two_sided,
        output,
        json,
    )
