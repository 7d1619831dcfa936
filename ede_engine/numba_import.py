"""Imports numba without SciPy, which numba would import only to check its version. Kernels use no SciPy."""

import importlib
import sys
import threading
from typing import Any


class _ScipyBlocker:
    """A meta path finder that hides SciPy from the thread that created it, and from no other."""

    def __init__(self) -> None:
        self._thread_id = threading.get_ident()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if name == "scipy" and threading.get_ident() == self._thread_id:
            raise ModuleNotFoundError("SciPy is hidden while numba is imported", name=name)


def _import_numba() -> None:
    blocker = _ScipyBlocker()
    # The list is replaced rather than mutated, because other threads may be iterating over it.
    sys.meta_path = [blocker, *sys.meta_path]
    try:
        importlib.import_module("numba")
    finally:
        sys.meta_path = [finder for finder in sys.meta_path if finder is not blocker]


_import_numba()
