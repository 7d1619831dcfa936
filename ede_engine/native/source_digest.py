"""Hashes the source files that a module's compiled code can depend on."""

import hashlib
import re
from functools import cache
from importlib.util import find_spec, resolve_name
from pathlib import Path

_PROJECT_PREFIX = "ede_"
# `ast.parse` of the same files would add tens of milliseconds to every start.
_IMPORT_STATEMENT = re.compile(r"^ *(?:from ([\w.]+) )?import (\([^)]*\)|.*)", re.MULTILINE)


@cache
def compute_source_digest(module_name: str) -> str:
    """Return the SHA-256 of a module's source and of its transitive imports from this project.

    Imports from the module's own top-level package count too. Paths and modification times do not.
    Raises `FileNotFoundError` if the module has no source file.
    """
    if _read_module(module_name) is None:
        raise FileNotFoundError(f"module {module_name!r} has no source file")
    own_package = module_name.partition(".")[0]
    digests, pending = dict[str, bytes](), [module_name]
    while pending:
        name = pending.pop()
        is_tracked = name.startswith(_PROJECT_PREFIX) or name.partition(".")[0] == own_package
        if is_tracked and name not in digests and (module := _read_module(name)):
            digests[name], imported_names = module
            pending += imported_names
    return hashlib.sha256(repr(sorted(digests.items())).encode()).hexdigest()


@cache
def _read_module(name: str) -> tuple[bytes, list[str]] | None:
    """Return the digest of a module's source and every imported name that may be a module."""
    path = _find_source_file(name)
    if path is None:
        return None
    source = path.read_text(encoding="utf-8")
    package = name if path.stem == "__init__" else name.rpartition(".")[0]
    imported_names = []
    for parent, clause in _IMPORT_STATEMENT.findall(source):
        names = re.findall(r"[\w.]+", clause)
        if parent:
            parent = resolve_name(parent, package)
            names = [parent, *(f"{parent}.{child}" for child in names)]
        imported_names += names
    return hashlib.sha256(source.encode()).digest(), imported_names


def _find_source_file(name: str) -> Path | None:
    """Locate a module without importing its parent packages."""
    package, *parts = name.split(".")
    spec = find_spec(package) if package != "__main__" else None
    if spec is None or spec.origin is None:
        return None
    origin = Path(spec.origin)
    stem = origin.parent.joinpath(*parts)
    candidates = [stem / "__init__.py", stem.with_suffix(".py")] if parts else [origin]
    return next((path for path in candidates if path.suffix == ".py" and path.is_file()), None)
