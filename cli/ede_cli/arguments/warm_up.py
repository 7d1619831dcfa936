"""The arguments of `ede warm-up`."""

from ede_cli.arguments._shared import ConvertedModel

HELP_ORDER = 52


def run_command(*, model: ConvertedModel) -> None:
    """Compile every kernel that a .ede file can need, as when building an image."""
    from ede_cli.commands.warm_up import warm_up_model

    warm_up_model(model)
