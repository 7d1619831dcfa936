"""The arguments of `ede adapters`."""

from ede_cli.arguments._shared import Json

HELP_ORDER = 60


def run_command(*, json: Json = False) -> None:
    """List the installed adapters."""
    from ede_cli.commands.adapters import list_adapters

    list_adapters(json)
