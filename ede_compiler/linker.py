"""Links objects into a shared library with the lld in the `ziglang` package.

The library is linked against generated stubs of libc and libm that have no symbol versions. It then loads
with any version of glibc, and the link fails if a kernel needs a function that is not listed here.
"""

import subprocess
import sys
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path

from llvmlite import binding

from ede_compiler.cross_codegen import create_target_machine
from ede_compiler.targets import CpuVariant
from ede_core.errors import EdeError

_MATH_FUNCTIONS = [
    "ceil",
    "erf",
    "erfc",
    "exp",
    "exp2",
    "expm1",
    "floor",
    "fma",
    "fmax",
    "fmin",
    "fmod",
    "ldexp",
    "log",
    "log10",
    "log1p",
    "log2",
    "pow",
    "rint",
    "sqrt",
    "trunc",
]
_SYSTEM_LIBRARIES = {
    "libc.so.6": [
        "calloc",
        "free",
        "getenv",
        "memcpy",
        "memmove",
        "memset",
        "sched_yield",
        "snprintf",
        "strcmp",
    ],
    "libm.so.6": [name + suffix for name in _MATH_FUNCTIONS for suffix in ("", "f")],
}
_LINKER_OPTIONS = [
    "-z",
    "defs",
    "-z",
    "now",
    "-z",
    "relro",
    "-z",
    "noexecstack",
    "--hash-style=both",
    "--eh-frame-hdr",
    "--strip-all",
]


def require_linker() -> None:
    if find_spec("ziglang") is None:
        raise EdeError(
            "compiling a library needs the linker in the ziglang package. Install EDE's `compile` extra, "
            "or run `pip install ziglang`."
        )


def link_library(path: Path, objects: Mapping[str, bytes], variant: CpuVariant, directory: Path) -> None:
    """Link `objects`, by name, into `path`. Intermediate files are written to `directory`."""
    stub_paths = [directory / file_name for file_name in _SYSTEM_LIBRARIES]
    machine = create_target_machine(variant)
    for stub_path in stub_paths:
        definitions = [f"define void @{name}() {{ ret void }}" for name in _SYSTEM_LIBRARIES[stub_path.name]]
        stub_object = machine.emit_object(binding.parse_assembly("\n".join(definitions)))
        _run_linker(stub_path, {"stub": stub_object}, [], directory)
    _run_linker(path, objects, [*_LINKER_OPTIONS, *map(str, stub_paths)], directory)


def _run_linker(path: Path, objects: Mapping[str, bytes], options: Sequence[str], directory: Path) -> None:
    for name, data in objects.items():
        (directory / f"{name}.o").write_bytes(data)
    command = [
        sys.executable,
        "-P",
        "-m",
        "ziglang",
        "ld.lld",
        "-shared",
        "-soname",
        path.name,
        "-o",
        str(path),
    ]
    inputs = [str(directory / f"{name}.o") for name in objects]
    result = subprocess.run([*command, *inputs, *options], capture_output=True, text=True, check=False)
    if result.returncode:
        raise EdeError(f"linking {path.name} failed with status {result.returncode}: {result.stderr.strip()}")
