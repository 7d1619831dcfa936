"""The `ede` entry point: registers the commands of `ede_cli.arguments`, and maps errors to exit statuses."""

import gc
import io
import os
import pkgutil
import signal
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated, cast

import typer

import ede_cli.arguments
from ede_cli.reporting.terminal import print_stderr, print_stdout


def _print_version(requested: bool) -> None:
    if requested:
        from importlib.metadata import version

        print_stdout(f"ede {version('ede-core')}")
        raise typer.Exit


def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    pass


def _create_app() -> typer.Typer:
    app = typer.Typer(
        help="Fast serving for tree ensembles: exact, or with early exit under a certified bound.",
        epilog="Start with `ede demo`, or with `ede convert MODEL --validation ROWS` and then `ede predict`.",
        callback=_declare_global_options,
        add_completion=False,
        rich_markup_mode=None,  # importing Rich would more than double the time of --help
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    modules = {
        name.replace("_", "-"): import_module(f"ede_cli.arguments.{name}")
        for _, name, _ in pkgutil.iter_modules(ede_cli.arguments.__path__)
        if not name.startswith("_")
    }
    for name in sorted(modules, key=lambda name: modules[name].HELP_ORDER):
        app.command(name)(modules[name].run_command)
    return app


def run_command_line(arguments: Sequence[str]) -> int:
    """Run the command line `arguments` and return the exit status."""
    app = _create_app()
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print_stderr(f"warning: {message}")
            return app(list(arguments) or ["--help"], prog_name="ede", standalone_mode=False) or 0
    except typer.TyperException as error:
        problem = " ".join(getattr(error, "format_message", error.__str__)().split())
        command = context.command_path if (context := getattr(error, "ctx", None)) else "ede"
        print_stderr(f"error: {problem}{'' if problem.endswith(('.', '?')) else '.'} See `{command} --help`.")
    except MemoryError:
        print_stderr("error: out of memory. Use a smaller table or model, or a larger machine.")
    except OSError as error:
        print_stderr(f"error: {error}")
    except Exception as error:
        from ede_core.errors import EdeError  # deferred because it imports NumPy

        if not isinstance(error, EdeError):
            raise
        print_stderr(f"error: {error}")
    return 2


def main() -> int:
    """Configure the standard streams, signals and garbage collector, then run `sys.argv`."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # some schedulers close the standard streams
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    cast(io.TextIOWrapper, sys.stdout).reconfigure(errors="backslashreplace")
    # Exiting through an exception, as SIGINT does, removes a partially written file.
    for signal_number in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
        if signal.getsignal(signal_number) == signal.SIG_DFL:
            signal.signal(signal_number, lambda signal_number, frame: sys.exit(128 + signal_number))
    gc.set_threshold(100_000)  # importing numba allocates many objects and little garbage
    status = run_command_line(sys.argv[1:])
    gc.freeze()  # collecting numba's objects at exit would take 10% of a short run
    return status
