"""Builds C programs and runs compiled libraries, natively or under qemu-user."""

import os
import platform
import runpy
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from ede_compiler.targets import TARGETS, is_host_target

SOURCE_DIRECTORY = Path(__file__).parents[1] / "native"
METHODS = ("predict", "predict_exact", "predict_values", "predict_proba", "predict_contributions")
_CPU_FLAGS = {"avx2": {"avx2"}, "avx512": {"avx512bw", "avx512vbmi", "avx512_vbmi2"}}


def run_process(*command, directory=None, **variables):
    result = subprocess.run(
        [*map(str, command)], cwd=directory, env=os.environ | variables, capture_output=True, text=True
    )
    assert result.returncode == 0, f"{command}: status {result.returncode}\n{result.stdout}\n{result.stderr}"
    return result.stdout


def build_program(source, output, *options, target=None):
    """Compile a C program, and return the command that runs it."""
    architecture = target.removesuffix("-linux") if target else platform.machine()
    is_native = target is None or is_host_target(target)
    compiler = "cc" if is_native else f"{architecture}-linux-gnu-gcc"
    run_process(compiler, "-std=c11", "-Wall", "-Wextra", "-Werror", source, "-o", output, *options)
    return [output] if is_native else [f"qemu-{architecture}", "-L", f"/usr/{architecture}-linux-gnu", output]


def list_runnable_variants(target):
    flags = set(Path("/proc/cpuinfo").read_text().split())
    return [variant.name for variant in TARGETS[target] if _CPU_FLAGS.get(variant.name, set()) <= flags]


def load_module(directory, name="model"):
    return SimpleNamespace(**runpy.run_path(str(directory / f"{name}.py")))


def predict_from_c(command, directory, variant, values, widths):
    """Run run_model.c on a float32 or float64 matrix. Return each supported method's output, by name."""
    values.tofile(directory / "rows.bin")
    method_widths = {method: widths[method.removesuffix("_exact")] for method in METHODS}
    arguments = (
        directory / "libmodel.so",
        len(values),
        values.shape[1],
        values.itemsize,
        *method_widths.values(),
    )
    assert run_process(*command, *arguments, directory=directory, EDE_CPU_VARIANT=variant).strip() == variant
    return {
        method: np.fromfile(directory / f"{method}.bin", np.int64 if method in METHODS[:2] else np.float64)
        for method, width in method_widths.items()
        if width
    }
