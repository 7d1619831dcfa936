"""The arguments of `ede compile`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from ede_cli.arguments._shared import ConvertedModel, Json

HELP_ORDER = 55


def run_command(
    *,
    model: ConvertedModel,
    output: Annotated[
        Path, Option("-o", "--output", metavar="DIRECTORY", help="Receives libNAME.so, NAME.h and NAME.py.")
    ],
    name: Annotated[
        str, Option("--name", metavar="NAME", help="The prefix of every file and symbol.")
    ] = "model",
    target: Annotated[
        Literal["x86_64-linux", "aarch64-linux"] | None, Option(help="Default: this machine's architecture.")
    ] = None,
    json: Json = False,
) -> None:
    """Compile a .ede file to a native library."""
    from ede_cli.commands.compile import compile_model

    compile_model(model, output, name, target, json)
