"""Suspends the CPU's flush-to-zero modes, which libraries such as PyTorch can enable for a whole thread.

A strict split at zero, `x < 0`, is stored as `x <= -smallest_subnormal`. With subnormals flushed, zero would
satisfy it.
"""

import struct
from collections.abc import Callable
from functools import wraps
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from ede_engine.native.jit import jit_force_inline, jit_row_kernel

SMALLEST_SUBNORMAL: float = struct.unpack("<d", b"\x01" + bytes(7))[0]
"""`SMALLEST_SUBNORMAL * 2.0` is false if and only if this thread flushes subnormals."""

_TRIPLE = cpu_target.target_context.codegen().magic_tuple()[0]
_IS_X86, _IS_ARM = _TRIPLE.startswith("x86_64"), _TRIPLE.startswith(("aarch64", "arm64"))
_FLUSH_BITS = 0x8040 if _IS_X86 else 1 << 24  # FTZ and DAZ in MXCSR, or FZ in FPCR


def _emit_call(builder: Any, name: str, result_type: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


@intrinsic
def _read_control_register(typing_context: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if _IS_ARM:
            return _emit_call(builder, "llvm.aarch64.get.fpcr", ir.IntType(64))
        slot = cgutils.alloca_once_value(builder, ir.IntType(32)(0))
        if _IS_X86:
            _emit_call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), slot)
        return builder.zext(builder.load(slot), ir.IntType(64))

    return types.int64(), emit


@intrinsic
def _write_control_register(typing_context: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if _IS_ARM:
            _emit_call(builder, "llvm.aarch64.set.fpcr", ir.VoidType(), arguments[0])
        elif _IS_X86:
            slot = cgutils.alloca_once_value(builder, builder.trunc(arguments[0], ir.IntType(32)))
            _emit_call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), slot)
        return context.get_dummy_value()

    return types.void(types.int64), emit


@jit_force_inline
def exchange_flush_bits(flush_bits: int) -> int:
    """Set this thread's flush-to-zero bits, and return the previous ones. 0 preserves subnormals."""
    mode = _read_control_register()
    if mode & _FLUSH_BITS != flush_bits:
        _write_control_register(mode & ~_FLUSH_BITS | flush_bits)
    return mode & _FLUSH_BITS


@jit_row_kernel
def _exchange_flush_bits(flush_bits: int) -> int:
    return exchange_flush_bits(flush_bits)


def preserve_subnormals[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Run `function` with flush-to-zero suspended. Threads that it starts inherit that mode."""

    @wraps(function)
    def call_function(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if SMALLEST_SUBNORMAL * 2.0:
            return function(*args, **kwargs)
        flush_bits = _exchange_flush_bits(0)
        try:
            return function(*args, **kwargs)
        finally:
            _exchange_flush_bits(flush_bits)

    return call_function
