"""`ede warm-up`: fills the kernel cache for one model."""

from pathlib import Path

from ede_cli.reporting.terminal import print_stdout
from ede_cli.scoring import announce_compilation
from ede_core.errors import InputError
from ede_engine.native.code_store import list_writable_directories
from ede_runtime.predictor import load


def warm_up_model(path: Path) -> None:
    predictor, directories = load(path), list_writable_directories()
    if not directories:
        raise InputError("no kernel cache directory is writable. Set NUMBA_CACHE_DIR to one that is.")
    with announce_compilation():
        predictor.warm_up()
    print_stdout(f"The kernels for {path} are compiled for this CPU and cached.")
