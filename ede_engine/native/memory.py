"""Matrices and kernels by address, for code that is compiled once for every dtype and every model."""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

from ede_core.arrays import Array, KernelInt
from ede_engine.native.jit import jit_force_inline, jit_internal, jit_ir_inline


class Matrix(NamedTuple):
    """A strided matrix. Strides are in bytes. Floats have `itemsize` 4 or 8."""

    address: KernelInt
    row_count: KernelInt
    column_count: KernelInt
    row_stride: KernelInt
    column_stride: KernelInt
    itemsize: KernelInt


def _emit_array(context: Any, builder: Any, array_type: Any, address: Any, **fields: Any) -> Any:
    array = context.make_array(array_type)(context, builder)
    populate_array(array, builder.inttoptr(address, array.data.type), meminfo=None, **fields)
    return array._getvalue()


@intrinsic
def get_address(typing_context: Any, array: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.ptrtoint(context.make_array(array)(context, builder, values[0]).data, cgutils.intp_t)

    return types.int64(array), generate_code


@intrinsic
def view_array(typing_context: Any, address: Any, length: Any, dtype: Any) -> Any:
    """Return the contiguous 1-D array at `address`."""
    array_type = types.Array(dtype.dtype, 1, "C", aligned=False)

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        size = cgutils.intp_t(dtype.dtype.bitwidth // 8)
        return _emit_array(
            context, builder, array_type, values[0], shape=[values[1]], strides=[size], itemsize=size
        )

    return array_type(types.int64, types.int64, dtype), generate_code


@intrinsic
def view_column(typing_context: Any, matrix: Any, column: Any) -> Any:
    """Return a column of a float64 `Matrix` whose columns are contiguous."""
    array_type = types.Array(types.float64, 1, "C", aligned=False)

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        (address, row_count, _, _, stride, _), size = (
            cgutils.unpack_tuple(builder, values[0]),
            cgutils.intp_t(8),
        )
        address = builder.add(address, builder.mul(values[1], stride))
        return _emit_array(
            context, builder, array_type, address, shape=[row_count], strides=[size], itemsize=size
        )

    return array_type(matrix, types.int64), generate_code


@intrinsic
def call_kernel(typing_context: Any, address: Any, arguments: Any) -> Any:
    """Call the kernel at `address`, from a `KernelReference`, with a tuple of arguments.

    A struct is passed as its address and a 2-D array as a `Matrix`: numba's calling convention does not
    depend on a struct's fields or an array's dtype. The result is an int64, or 0 if there is none.
    """
    matrix_type = types.Array(types.uint8, 2, "A")

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        argument_types, argument_values = [], []
        for argument_type, value in zip(arguments, cgutils.unpack_tuple(builder, values[1]), strict=True):
            if isinstance(argument_type, types.BaseNamedTuple):
                data, *layout, size = cgutils.unpack_tuple(builder, value)
                argument_type = matrix_type
                value = _emit_array(
                    context, builder, argument_type, data, shape=layout[:2], strides=layout[2:], itemsize=size
                )
            argument_types.append(argument_type)
            argument_values.append(value)
        convention = context.call_conv
        function_type = convention.get_function_type(types.int64, argument_types)
        result = cgutils.alloca_once_value(builder, cgutils.intp_t(0))
        exception = cgutils.alloca_once(builder, function_type.args[1].pointee)
        packed = context.get_arg_packer(argument_types).as_arguments(builder, argument_values)
        builder.call(builder.inttoptr(values[0], ir.PointerType(function_type)), [result, exception, *packed])
        return builder.load(result)

    return types.int64(types.int64, arguments), generate_code


@jit_ir_inline
def make_row_major(address: int, row_count: int, column_count: int, itemsize: int) -> Matrix:
    size = np.int64(itemsize)
    return Matrix(address, np.int64(row_count), np.int64(column_count), column_count * size, size, size)


@jit_ir_inline
def slice_rows(matrix: Matrix, start: int, row_count: int) -> Matrix:
    address = matrix.address + start * matrix.row_stride
    return Matrix(address, np.int64(row_count), matrix[2], matrix[3], matrix[4], matrix[5])


@jit_force_inline
def load_float(address: int, itemsize: int) -> float:
    if itemsize == 4:
        return np.float64(view_array(address, 1, np.float32)[0])
    return view_array(address, 1, np.float64)[0]


@jit_ir_inline
def _copy_array(source: Array, target: Array) -> None:
    for i in range(len(source)):
        target[i] = source[i]


@jit_internal
def copy_floats(
    count: int, source: int, source_stride: int, source_size: int, target: int, target_stride: int, size: int
) -> None:
    """Copy `count` floats between two addresses, converting from `source_size` to `size` bytes each."""
    if source_stride != source_size or target_stride != size or count < 8:
        for i in range(count):
            value = load_float(source + i * source_stride, source_size)
            if size == 4:
                view_array(target + i * target_stride, 1, np.float32)[0] = value
            else:
                view_array(target + i * target_stride, 1, np.float64)[0] = value
    elif source_size == size:
        word_count = count * size // 4
        _copy_array(view_array(source, word_count, np.int32), view_array(target, word_count, np.int32))
    elif size == 4:
        _copy_array(view_array(source, count, np.float64), view_array(target, count, np.float32))
    else:
        _copy_array(view_array(source, count, np.float32), view_array(target, count, np.float64))


@jit_force_inline
def get_lines(matrix: Matrix, by_row: bool) -> Matrix:
    """Return `matrix`, or its transpose unless `by_row`, so that a loop over rows reads memory in order."""
    return matrix if by_row else Matrix(matrix[0], matrix[2], matrix[1], matrix[4], matrix[3], matrix[5])


@jit_force_inline
def is_row_major(matrix: Matrix) -> bool:
    has_contiguous_rows = matrix.column_stride == matrix.itemsize or matrix.column_count == 1
    is_packed = matrix.row_stride == matrix.column_count * matrix.itemsize or matrix.row_count == 1
    return has_contiguous_rows and is_packed


@jit_internal
def copy_matrix(source: Matrix, target: Matrix) -> None:
    """Copy between float matrices of the same shape, in any layouts and precisions."""
    by_row = target.column_stride == target.itemsize
    lines, copies = get_lines(source, by_row), get_lines(target, by_row)
    line_count, length, stride = lines.row_count, lines.column_count, lines.column_stride
    if is_row_major(lines) and is_row_major(copies):
        line_count, length, stride = np.int64(1), line_count * length, lines.itemsize
    for i in range(line_count):
        line, copy = lines.address + i * lines.row_stride, copies.address + i * copies.row_stride
        copy_floats(length, line, stride, lines.itemsize, copy, copies.column_stride, copies.itemsize)
