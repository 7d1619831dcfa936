"""Measures the time and peak memory of a Python process."""

import os
import subprocess
import sys
from collections.abc import Iterable, Mapping
from typing import NamedTuple

# A child inherits its parent's peak RSS, so it is spawned from a minimal intermediate interpreter.
_LAUNCHER_SCRIPT = """
import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawn(sys.executable, [sys.executable, *sys.argv[1:]], os.environ), 0)
peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(usage.ru_utime + usage.ru_stime, time.perf_counter() - start, peak / 1e6)
sys.exit(os.waitstatus_to_exitcode(status))
"""


class ResourceUsage(NamedTuple):
    cpu_seconds: float
    wall_seconds: float
    megabytes: float


def measure_process(
    arguments: Iterable[object], environment: Mapping[str, str] | None = None, stdin: object = None
) -> ResourceUsage:
    command = [sys.executable, "-S", "-c", _LAUNCHER_SCRIPT, *map(str, arguments)]
    output = subprocess.check_output(command, env={**os.environ, **(environment or {})}, stdin=stdin)
    return ResourceUsage(*map(float, output.split()[-3:]))
