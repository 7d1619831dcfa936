"""A pytest plugin that runs the engine's NEON code path on x86-64, with `tbl` emulated in portable IR.

NUMBA_CPU_NAME=generic pytest -p support.neon_emulation tests/engine

The kernels then have ARM's layouts and instruction sequences. tests/native runs the real `tbl` under qemu.
"""

from importlib import import_module

from llvmlite import ir
from numba.core import cgutils
from numba.core.codegen import JITCPUCodegen

_get_magic_tuple, _get_or_insert_function = JITCPUCodegen.magic_tuple, cgutils.get_or_insert_function


def define_emulated_function(module, function_type, name):
    if not name.startswith("llvm.aarch64.neon.tbl"):
        return _get_or_insert_function(module, function_type, name)
    function = _get_or_insert_function(module, function_type, name.replace("llvm.", "emulated."))
    if function.is_declaration:
        function.linkage, (*registers, indices) = "internal", function.args
        builder = ir.IRBuilder(function.append_basic_block())
        # 256 bytes, of which those beyond the table registers are zero.
        table = cgutils.alloca_once_value(builder, ir.ArrayType(indices.type.element, 256)(None))
        for index, register in enumerate(registers):
            address = cgutils.gep(builder, table, 0, 16 * index)
            builder.store(register, builder.bitcast(address, register.type.as_pointer()), align=1)
        result = indices
        for lane in map(cgutils.int32_t, range(indices.type.count)):
            index = builder.zext(builder.extract_element(indices, lane), cgutils.int32_t)
            result = builder.insert_element(result, builder.load(cgutils.gep(builder, table, 0, index)), lane)
        builder.ret(result)
    return function


cgutils.get_or_insert_function = define_emulated_function
# The triple selects the NEON path. It is part of the cache key too, so these kernels get their own entries.
JITCPUCodegen.magic_tuple = lambda self: ("aarch64-emulated", *_get_magic_tuple(self)[1:])
float_mode = import_module("ede_engine.native.float_mode")
float_mode._IS_ARM, float_mode._IS_X86, float_mode._FLUSH_BITS = False, True, 0x8040
codegen = import_module("ede_engine.simd.codegen")
assert (codegen.NEON, codegen.LANES) == (True, 16), "set NUMBA_CPU_NAME=generic"
