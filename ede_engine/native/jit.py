"""The decorators that compile kernels and the functions that kernels call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from numba import njit
from numba.core import event

from ede_engine.native.compiler_guards import defer_interrupts
from ede_engine.native.kernel_cache import KernelCache

# Kernels allocate nothing and own no array, so reference counting (`_nrt`) is disabled.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}

jit_internal = njit(no_cpython_wrapper=True, **_OPTIONS)
"""Compile a function that only other compiled functions call."""

jit_force_inline = njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)
"""Like `jit_internal`, and LLVM inlines the function into every caller."""

jit_ir_inline = njit(inline="always", **_OPTIONS)
"""Inline the function in numba's IR, before type inference, so that its callees are optimised once less."""


def jit_kernel(function: Callable[..., Any], *, nogil: bool = True) -> Any:
    """Compile a function that Python calls, and cache its machine code on disk."""
    dispatcher = njit(nogil=nogil, **_OPTIONS)(function)
    dispatcher.compile = defer_interrupts()(dispatcher.compile)
    with suppress(OSError):  # Without its source files, the kernel is compiled in each process.
        dispatcher._cache = KernelCache(function, dispatcher.targetoptions)
    return dispatcher


jit_row_kernel = partial(jit_kernel, nogil=False)
"""Like `jit_kernel`, with `nogil=False`: releasing the GIL costs more than scoring one row."""


class _FirstCompileListener(event.Listener):
    def __init__(self, callback: Callable[[], object]) -> None:
        self._pending = [callback]

    def on_start(self, event: event.Event) -> None:
        if self._pending:
            self._pending.pop()()

    def on_end(self, event: event.Event) -> None:
        pass


@contextmanager
def on_compile(callback: Callable[[], object]) -> Iterator[None]:
    """Call `callback` once, before the first compilation inside the block. Cache hits do not count."""
    with event.install_listener("numba:compile", _FirstCompileListener(callback)):
        yield
