"""The arguments of `ede inspect`."""

from ede_cli.arguments._shared import ConvertedModel, Json

HELP_ORDER = 30


def run_command(*, model: ConvertedModel, json: Json = False) -> None:
    """Show a .ede file's contents and guarantee."""
    from ede_cli.commands.inspect import inspect_model

    inspect_model(model, json)
