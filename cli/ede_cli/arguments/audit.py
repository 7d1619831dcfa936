"""The arguments of `ede audit`."""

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

HELP_ORDER = 40


def run_command(
    *,
    model: ConvertedModel,
    data: Data,
    threads: Threads = None,
    encoding: Encoding = TableOptions.encoding,
    decimal: Decimal = None,
    header: Header = None,
    sheet: Sheet = None,
    json: Json = False,
) -> int:
    """Compare early-exit and exact decisions on new rows."""
    from ede_cli.commands.audit import audit_table

    return audit_table(model, data, make_table_options(encoding, decimal, header, sheet), threads, json)
