"""`compile_library`: compiles each CPU variant in a subprocess, links, checks, and writes the files."""

import keyword
import os
import re
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ede_compiler.assembly import assemble_library
from ede_compiler.exports import emit_model_object
from ede_compiler.header import format_header
from ede_compiler.linker import link_library, require_linker
from ede_compiler.metadata import describe_model
from ede_compiler.subprocesses import compile_variants
from ede_compiler.targets import TARGETS, is_host_target, resolve_target
from ede_compiler.verification import verify_library
from ede_core.errors import InputError
from ede_runtime.file_format.atomic import open_atomic
from ede_runtime.predictor import Predictor

_NAME_PATTERN = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,63}")
_RESERVED_NAMES = {"c", "m", "numpy", "stdint"}
"""A library or file with one of these names would shadow one that the output itself needs."""


@dataclass(frozen=True)
class CompiledLibrary:
    """The result of `compile_library`.

    files: the shared library, the header and the Python module.
    variants: the CPU variants in the library.
    checked_variants: those that this machine ran and compared with the predictor.
    """

    files: tuple[Path, ...]
    variants: tuple[str, ...]
    checked_variants: tuple[str, ...]


def compile_library(
    predictor: Predictor,
    output_directory: str | os.PathLike[str],
    *,
    name: str = "model",
    target: str | None = None,
    progress: Callable[[str, int, int], object] | None = None,
) -> CompiledLibrary:
    """Write `libNAME.so`, `NAME.h` and `NAME.py` for a tree model. Nothing is written if a check fails.

    name: the prefix of every file and symbol; a C identifier.
    target: "x86_64-linux" or "aarch64-linux"; by default, this machine's architecture.
    progress: called as `progress(step, done, total)`.
    """
    _validate_arguments(predictor, output_directory, name)
    target, progress = resolve_target(target), progress or (lambda step, done, total: None)
    variants, metadata = TARGETS[target], describe_model(predictor)
    require_linker()
    with tempfile.TemporaryDirectory(prefix="ede-compile-") as temporary_name:
        directory = Path(temporary_name)
        images = compile_variants(predictor, variants, directory, progress)

        progress("linking", 0, 1)
        library, kernel_symbols = assemble_library(predictor.sequence.schema, metadata, variants, images)
        objects = {symbol: data for image in images for symbol, data in image.objects.items()}
        objects["model"] = emit_model_object(
            name, library, kernel_symbols, images[0].api_symbols, variants[0]
        )
        library_path, header_path, module_path = paths = [
            directory / file_name for file_name in (f"lib{name}.so", f"{name}.h", f"{name}.py")
        ]
        link_library(library_path, objects, variants[0], directory)
        header_path.write_text(format_header(name, metadata), encoding="ascii")
        template = Path(__file__).with_name("module_template.py").read_text(encoding="ascii")
        module_path.write_text(template.replace('_NAME = "model"', f'_NAME = "{name}"'), encoding="ascii")

        checked_variants: tuple[str, ...] = ()
        if is_host_target(target):
            progress("checking the library against the predictor", 0, 1)
            checked_variants = verify_library(predictor, metadata, module_path, variants)
        files = tuple(_copy_file(path, Path(output_directory)) for path in paths)
    return CompiledLibrary(files, tuple(variant.name for variant in variants), checked_variants)


def _validate_arguments(predictor: object, output_directory: object, name: object) -> None:
    if not isinstance(predictor, Predictor):
        raise InputError(f"predictor must be an ede.Predictor, not {type(predictor).__name__}. Use ede.load.")
    if not isinstance(output_directory, str | os.PathLike):
        raise InputError(f"output_directory must be a path, not {type(output_directory).__name__}.")
    for path in Path(output_directory), *Path(output_directory).parents:
        if path.exists() and not path.is_dir():
            raise InputError(f"output_directory cannot be created, because {str(path)!r} is a file.")
    if not isinstance(name, str) or not _NAME_PATTERN.fullmatch(name):
        raise InputError(
            f"name must be an ASCII letter, then up to 63 letters, digits and underscores, not {name!r}."
        )
    if keyword.iskeyword(name) or name in sys.stdlib_module_names or name in _RESERVED_NAMES:
        raise InputError(
            f"name {name!r} is a Python keyword, or a standard module or library. Choose another."
        )


def _copy_file(path: Path, output_directory: Path) -> Path:
    """Replace the destination atomically, so that a process that has loaded the old library keeps running."""
    output_directory.mkdir(parents=True, exist_ok=True)
    with open_atomic(output_directory / path.name) as stream:
        stream.write(path.read_bytes())
    return output_directory / path.name
