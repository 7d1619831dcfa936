"""Intrinsics for raw memory and C functions. Addresses are int64 values."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_INT64 = ir.IntType(64)


@intrinsic
def get_struct_address(typing_context: Any, struct: Any) -> Any:
    return types.int64(struct), lambda context, builder, signature, values: builder.ptrtoint(
        values[0], _INT64
    )


@intrinsic
def exchange_atomically(typing_context: Any, array: Any, index: Any, value: Any) -> Any:
    """Store `value` in `array[index]`, an int64, and return its previous value."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = context.make_array(array)(context, builder, values[0]).data
        return builder.atomic_rmw("xchg", builder.gep(data, [values[1]]), values[2], "acq_rel")

    return types.int64(array, types.int64, types.int64), generate_code


@intrinsic(prefer_literal=True)
def call_c_function(typing_context: Any, name: Any, arguments: Any) -> Any:
    """Call the C function `name`, a constant, with a tuple of integers and addresses.

    On Linux, x86-64 and aarch64 pass these in the same registers whether or not a function is variadic.
    """
    arguments = types.UniTuple(types.int64, len(arguments))

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        function_type = ir.FunctionType(_INT64, [], var_arg=True)
        function = cgutils.get_or_insert_function(builder.module, function_type, name.literal_value)
        return builder.call(function, cgutils.unpack_tuple(builder, values[1]))

    return types.int64(name, arguments), generate_code
