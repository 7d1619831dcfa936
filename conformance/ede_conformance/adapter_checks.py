"""Checks of the adapter itself, before any model is read."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from ede_conformance.subjects import AdapterSubject, CheckSkippedError, require
from ede_core.names import format_list

_NON_MODEL_FILES = {
    "empty": b"",
    "notes.txt": b"Plain text that is not a model.\n",
    "settings.json": b'{"colour": "green", "sizes": [1, 2]}',
    "noise.bin": bytes(range(255, -1, -1)),
}

_IMPORT_CHECK_SCRIPT = """
import json, pathlib, pkgutil, sys
adapter = pkgutil.resolve_name(sys.argv[1])()
adapter.recognises(object())
adapter.recognises(pathlib.Path(sys.executable))
print(json.dumps([name for name in adapter.requires if name in sys.modules]))
"""


def check_installed(subject: AdapterSubject) -> None:
    """Check that the entry point loads, its framework is installed, and it provides samples."""
    missing_modules = [name for name in subject.adapter.requires if find_spec(name.partition(".")[0]) is None]
    if missing_modules and not subject.is_requested:
        raise CheckSkippedError(f"{format_list(missing_modules)} is not installed")
    require(
        not missing_modules,
        f"{format_list(missing_modules)} is not installed, and the samples need it. Install it",
    )
    names = [sample.name for sample in subject.samples]
    require(names, "`samples` is empty, so nothing can be checked")
    require(len(set(names)) == len(names), f"sample names must differ: {format_list(names)}")


def check_foreign_inputs(subject: AdapterSubject) -> None:
    """Check that `recognises` rejects non-models, because it is called on every input."""
    with TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        for file_name, content in _NON_MODEL_FILES.items():
            (directory / file_name).write_bytes(content)
        for non_model in (object(), None, 1.5, [], {}, *sorted(directory.iterdir())):
            description = (
                f"the file {non_model.name}" if isinstance(non_model, Path) else type(non_model).__name__
            )
            require(
                not subject.adapter.recognises(non_model),
                f"`recognises` accepts {description}, which is not a model",
            )


def check_lazy_imports(subject: AdapterSubject) -> None:
    """Check that loading the adapter and calling `recognises` does not import its framework."""
    adapter_class = type(subject.adapter)
    process = subprocess.run(
        [
            sys.executable,
            "-c",
            _IMPORT_CHECK_SCRIPT,
            f"{adapter_class.__module__}:{adapter_class.__qualname__}",
        ],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        check=False,
    )
    require(
        process.returncode == 0,
        f"the adapter fails in a new process: {process.stderr.strip().rpartition('\n')[2]}",
    )
    imported_modules = set(json.loads(process.stdout.splitlines()[-1])) - {"numpy"}
    require(
        not imported_modules,
        f"the adapter imports {format_list(sorted(imported_modules))} outside `read`, which slows every "
        f"conversion",
    )
