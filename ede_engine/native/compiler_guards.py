"""Makes numba's compiler safe under `fork`, Ctrl-C and termination signals."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite.binding import ffi
from numba.core import event
from numba.core.compiler_lock import global_compiler_lock

# A child forked during another thread's compilation would inherit these locks held, and the compiler's
# state half updated. So `fork` waits for them. The hook that is registered last runs first.
if hasattr(os, "register_at_fork"):
    for _lock in (ffi.lib._lock._lock, global_compiler_lock._lock):
        os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


_DEFERRED_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)
]


class _DeferredSignals(event.Listener):
    """Records signals, and calls their Python handlers when the main thread next starts a compiler pass."""

    def __init__(self) -> None:
        handlers = {number: signal.getsignal(number) for number in _DEFERRED_SIGNALS}
        self.handlers = {number: handler for number, handler in handlers.items() if callable(handler)}
        self._pending: list[tuple[int, Any]] = []

    def record_signal(self, number: int, frame: Any) -> None:
        self._pending.append((number, frame))

    def deliver_signals(self) -> None:
        while self._pending and _is_main_thread():
            number, frame = self._pending.pop(0)
            self.handlers[number](number, frame)

    def on_start(self, event: event.Event) -> None:
        self.deliver_signals()

    def on_end(self, event: event.Event) -> None:
        pass


@contextmanager
def defer_interrupts() -> Iterator[None]:
    """Delay the Python handlers of `_DEFERRED_SIGNALS` until the next compiler pass or the end of the block.

    LLVM calls back into Python through ctypes, and llvmlite has finalizers. A `KeyboardInterrupt` or
    `SystemExit` that is raised in either is printed and discarded.
    """
    if not _is_main_thread():
        yield
        return
    signals = _DeferredSignals()
    try:
        for number in signals.handlers:
            signal.signal(number, signals.record_signal)
        with event.install_listener("numba:run_pass", signals):
            yield
    finally:
        for number, handler in signals.handlers.items():
            if signal.getsignal(number) == signals.record_signal:  # A handler may have installed another.
                signal.signal(number, handler)
        signals.deliver_signals()


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
