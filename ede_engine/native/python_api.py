"""Reads Python objects inside a kernel, which is faster than numba's unboxing and accepts any dtype."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import NativeValue, intrinsic, models, register_model, unbox

from ede_engine.native.jit import jit_force_inline
from ede_engine.native.memory import view_array

# Offsets in NumPy's `PyArrayObject`, whose fields follow the object header in a stable order.
_TYPE_OFFSET = object.__basicsize__ - 8
_DATA, _DIMENSION_COUNT, _SHAPE, _STRIDES, _, _DTYPE = range(
    object.__basicsize__, object.__basicsize__ + 48, 8
)


class ObjectAddressType(types.Integer):
    """The type of a kernel parameter that receives any Python object as its address, a borrowed reference."""

    def __init__(self) -> None:
        super().__init__("object_address", bitwidth=64, signed=True)


register_model(ObjectAddressType)(models.IntegerModel)
OBJECT_ADDRESS = ObjectAddressType()


@unbox(ObjectAddressType)
def _unbox_address(numba_type: ObjectAddressType, python_object: Any, context: Any) -> NativeValue:
    return NativeValue(context.builder.ptrtoint(python_object, cgutils.intp_t))


@intrinsic
def to_address(typing_context: Any, python_object: Any) -> Any:
    """Convert an `OBJECT_ADDRESS` to int64."""
    return types.int64(python_object), lambda context, builder, signature, values: values[0]


@intrinsic(prefer_literal=True)
def call_python_api(typing_context: Any, name: Any, result_type: Any, arguments: Any) -> Any:
    """Call a function of Python's C API that takes pointers or sizes, given as a tuple of int64.

    result_type: `np.float64`, or `np.int64` for a pointer or a size. The caller must hold the GIL.
    """

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        words = cgutils.unpack_tuple(builder, values[2])
        function_type = ir.FunctionType(context.get_value_type(result_type.dtype), [w.type for w in words])
        function = cgutils.get_or_insert_function(builder.module, function_type, name.literal_value)
        return builder.call(builder.bitcast(function, ir.PointerType(function_type)), words)

    return result_type.dtype(name, result_type, arguments), generate_code


@intrinsic
def allocate_on_stack(typing_context: Any, byte_count: Any) -> Any:
    """Return the address of memory that lasts until the calling function returns."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        memory = builder.alloca(ir.IntType(8), values[0])
        memory.align = 16
        return builder.ptrtoint(memory, cgutils.intp_t)

    return types.int64(types.int64), generate_code


@jit_force_inline
def _load_word(address: int) -> int:
    return view_array(address, 1, np.int64)[0]


@jit_force_inline
def get_type(python_object: int) -> int:
    return _load_word(python_object + _TYPE_OFFSET)


@jit_force_inline
def get_array_data(array: int) -> int:
    return _load_word(array + _DATA)


@jit_force_inline
def get_array_dtype(array: int) -> int:
    return _load_word(array + _DTYPE)


@jit_force_inline
def get_array_dimension_count(array: int) -> int:
    return view_array(array + _DIMENSION_COUNT, 1, np.int32)[0]


@jit_force_inline
def get_array_length(array: int, axis: int) -> int:
    return _load_word(_load_word(array + _SHAPE) + 8 * axis)


@jit_force_inline
def get_array_stride(array: int, axis: int) -> int:
    return _load_word(_load_word(array + _STRIDES) + 8 * axis)
