"""Atomic operations on int64 arrays, for state that kernels share between threads."""

from typing import Any

from numba import types
from numba.extending import intrinsic

from ede_core.arrays import Array
from ede_engine.native.jit import jit_force_inline

MAX_SPIN_COUNT = 1 << 26
"""Tens of milliseconds or more. A lock held for longer has no owner, as can happen after a fork."""


def _define_atomic(operation: str) -> Any:
    @intrinsic
    def update_atomically(typing_context: Any, array: Any, index: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            data = context.make_array(array)(context, builder, values[0]).data
            return builder.atomic_rmw(operation, builder.gep(data, [values[1]]), values[2], "acq_rel")

        return types.int64(array, types.int64, types.int64), emit

    return update_atomically


fetch_add = _define_atomic("add")
"""`fetch_add(array, index, value)` adds `value` to `array[index]` and returns the previous value."""

exchange = _define_atomic("xchg")
"""`exchange(array, index, value)` stores `value` in `array[index]` and returns the previous value."""


@jit_force_inline
def acquire_lock(lock: Array) -> None:
    """Acquire the spin lock `lock[0]`, or take it over after `MAX_SPIN_COUNT` attempts.

    Use it only for data that a race cannot make unsafe.
    """
    for _ in range(MAX_SPIN_COUNT):
        if not exchange(lock, 0, 1):
            return


@jit_force_inline
def release_lock(lock: Array) -> None:
    exchange(lock, 0, 0)
