"""The on-disk cache of compiled kernels. It replaces numba's, whose index is written without a lock."""

import hashlib
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import serialize, sigutils
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult

from ede_engine.native.code_store import read_entry, write_entry
from ede_engine.native.source_digest import compute_source_digest

_CODE_GENERATION_SETTINGS = ("BOUNDSCHECK", "OPT", "LOOP_VECTORIZE", "SLP_VECTORIZE", "DEBUGINFO_DEFAULT")


def compute_cache_key(*parts: object) -> str:
    """Hash the `repr` of `parts` with the versions and settings of everything that generates code."""
    versions = sys.implementation.cache_tag, sys.version_info[:], getattr(sys, "abiflags", "")
    libraries = [library.__version__ for library in (numba, llvmlite, np)]
    settings = [getattr(numba.config, name) for name in _CODE_GENERATION_SETTINGS]
    return hashlib.sha256(repr((versions, libraries, settings, parts)).encode()).hexdigest()


class KernelCache(NullCache):
    """The cache of one kernel, with an entry for each source digest, signature and CPU.

    The source is hashed on construction, so that a file edited after import does not change the key.
    Closure variables are keyed by their `repr`.
    """

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        self._function_key = (
            compute_source_digest(function.__module__),
            function.__module__,
            function.__qualname__,
            function.__code__.co_firstlineno,
            repr([cell.cell_contents for cell in function.__closure__ or ()]),
            sorted(options.items()),
        )

    def load_overload(self, signature: Any, target_context: Any) -> CompileResult | None:
        # numba's own cache first refreshes `target_context`, which is a third of the start-up time.
        # Kernels call nothing of numba's runtime, so they load without that.
        payload = read_entry(self._compute_key(signature, target_context.codegen()))
        if payload is not None:
            with suppress(Exception):
                return CompileResult._rebuild(target_context, *pickle.loads(payload))
        return None

    def save_overload(self, signature: Any, result: CompileResult) -> None:
        if not result.library.has_dynamic_globals:  # Those are addresses in this process.
            payload = serialize.dumps(result._replace(type_annotation="")._reduce())
            write_entry(self._compute_key(signature, result.codegen), payload)

    def _compute_key(self, signature: Any, codegen: Any) -> str:
        argument_types, return_type = sigutils.normalize_signature(signature)
        type_names = [str(numba_type) for numba_type in (*argument_types, return_type)]
        return compute_cache_key(self._function_key, type_names, codegen.magic_tuple())
