"""The subprocess that calls a new library: `python library_runner.py MODULE.py CALLS.pickle RESULTS.pickle`.

It imports nothing of EDE. A crash in the library then cannot terminate the process that compiled it.
"""

import pickle
import runpy
import sys
import warnings
from pathlib import Path


def run_calls(module_path: Path, calls_path: Path, results_path: Path) -> None:
    """Write the selected CPU variant, and the result of each (function name, arguments, options)."""
    warnings.simplefilter("ignore")  # Generated rows may trip the guard.
    module = runpy.run_path(str(module_path))
    calls = pickle.loads(calls_path.read_bytes())
    results = [module[name](*arguments, **options) for name, arguments, options in calls]
    results_path.write_bytes(pickle.dumps((module["cpu_variant"], results)))


if __name__ == "__main__":
    run_calls(*map(Path, sys.argv[1:]))
