"""The arguments of `ede conformance`."""

from typing import Annotated

from typer import Argument

from ede_cli.arguments._shared import Json

HELP_ORDER = 70


def run_command(
    *,
    names: Annotated[list[str] | None, Argument(metavar="[ADAPTER]...", help="Default: all.")] = None,
    json: Json = False,
) -> int:
    """Check adapters against their frameworks."""
    from ede_cli.commands.conformance import check_conformance

    return check_conformance(names or [], json)
