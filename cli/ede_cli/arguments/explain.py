"""The arguments of `ede explain`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from ede_cli.arguments._shared import (
    ConvertedModel,
    Data,
    Decimal,
    Encoding,
    Header,
    Json,
    Sheet,
    Threads,
    make_table_options,
)
from ede_cli.options import TableOptions

HELP_ORDER = 25


def run_command(
    *,
    model: ConvertedModel,
    data: Data,
    html: Annotated[Path | None, Option(metavar="OUT", help="Also write a page with beeswarm plots.")] = None,
    threads: Threads = None,
    encoding: Encoding = TableOptions.encoding,
    decimal: Decimal = None,
    header: Header = None,
    sheet: Sheet = None,
    json: Json = False,
) -> None:
    """Rank the columns by their mean absolute SHAP value."""
    from ede_cli.commands.explain import explain_table

    explain_table(model, data, make_table_options(encoding, decimal, header, sheet), threads, html, json)
