"""Runs `ede_compiler.worker` once for each CPU variant, in parallel, and relays its progress."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from pathlib import Path
from queue import SimpleQueue

from ede_compiler.image import VariantImage
from ede_compiler.targets import CpuVariant
from ede_core.errors import EdeError
from ede_runtime.predictor import Predictor

_MAX_QUOTED_CHARACTERS = 2000


def make_python_environment(**variables: str) -> dict[str, str]:
    """Return the environment for a `python -P` subprocess that imports the same packages as this process."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), **variables}


def make_process_error(description: str, status: int, output: str) -> EdeError:
    return EdeError(f"{description} failed with status {status}: {output.strip()[-_MAX_QUOTED_CHARACTERS:]}")


def compile_variants(
    predictor: Predictor,
    variants: Sequence[CpuVariant],
    directory: Path,
    progress: Callable[[str, int, int], object],
) -> list[VariantImage]:
    """Return the image of each variant. The first also has the objects of the C functions."""
    predictor_path = directory / "predictor.pickle"
    predictor_path.write_bytes(pickle.dumps(predictor))
    messages = SimpleQueue[tuple[str, str | None]]()
    processes: dict[str, subprocess.Popen[str]] = {}

    def relay_output(variant_name: str) -> None:
        with processes[variant_name].stdout or nullcontext(()) as lines:
            for line in lines:
                messages.put((variant_name, line))
        messages.put((variant_name, None))

    with ExitStack() as stack:
        readers = stack.enter_context(ThreadPoolExecutor(len(variants)))
        for variant in variants:
            command = [sys.executable, "-P", "-m", "ede_compiler.worker", str(predictor_path), variant.name]
            process = processes[variant.name] = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=make_python_environment(),
                text=True,
                errors="replace",
            )
            stack.callback(process.wait)
            stack.callback(process.kill)
            readers.submit(relay_output, variant.name)
        _wait_for_workers(processes, messages, progress)
    return [pickle.loads((directory / f"{variant.name}.image").read_bytes()) for variant in variants]


def _wait_for_workers(
    processes: dict[str, subprocess.Popen[str]],
    messages: SimpleQueue[tuple[str, str | None]],
    progress: Callable[[str, int, int], object],
) -> None:
    """A worker prints "progress DONE TOTAL" for the kernels that are not cached. None ends its output."""
    counts, outputs, running_count = dict[str, list[int]](), dict.fromkeys(processes, ""), len(processes)
    while running_count:
        name, line = messages.get()
        if line is None:
            running_count -= 1
            if status := processes[name].wait():
                raise make_process_error(f"compiling for {name}", status, outputs[name])
        elif line.startswith("progress "):
            counts[name] = [int(word) for word in line.split()[1:]]
            done, total = map(sum, zip(*counts.values(), strict=True))
            progress(f"compiling the kernels for {', '.join(processes)}; later runs reuse them", done, total)
        else:
            outputs[name] += line
