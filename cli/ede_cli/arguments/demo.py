"""The arguments of `ede demo`."""

from ede_cli.arguments._shared import Json

HELP_ORDER = 80


def run_command(*, json: Json = False) -> None:
    """Train a model, convert it, and predict a CSV."""
    from ede_cli.commands.demo import run_demo

    run_demo(json)
