"""The vector operations that only the contribution kernels use."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ede_engine.simd.codegen import AVX2, I32, emit_call, emit_item_pointer
from ede_engine.simd.vectors import IntrinsicResult, Vector, simd_intrinsic

UNDERFLOW_GUARD = 1e-20
"""Added to products of probabilities, because subnormal operands are slow on some CPUs."""


@simd_intrinsic
def multiply_add(typing_context: Any, left: Any, right: Any, addend: Any) -> IntrinsicResult:
    """Return `left * right + addend` for three float vectors, fused where the CPU can."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        name = f"llvm.fmuladd.v{left.lanes}f{left.dtype.bitwidth}"
        return emit_call(builder, name, values[0].type, *values)

    return left(left, left, left), emit


@simd_intrinsic
def divide(typing_context: Any, dividend: Any, divisor: Any) -> IntrinsicResult:
    """Return `dividend / divisor` for two float vectors."""
    return dividend(dividend, dividend), lambda context, builder, signature, values: builder.fdiv(*values)


@simd_intrinsic
def absolute(typing_context: Any, vector: Any) -> IntrinsicResult:
    """Return `abs(vector)` for a float vector."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit_call(
            builder, f"llvm.fabs.v{vector.lanes}f{vector.dtype.bitwidth}", values[0].type, *values
        )

    return vector(vector), emit


@simd_intrinsic
def permute(typing_context: Any, vector: Any, lanes: Any) -> IntrinsicResult:
    """Return `vector[lanes % 8]` for 8 float32 values and 8 int32 indices."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if AVX2:
            return emit_call(builder, "llvm.x86.avx2.permps", values[0].type, *values)
        result = values[0]
        for lane in map(I32, range(vector.lanes)):
            source_lane = builder.and_(builder.extract_element(values[1], lane), I32(vector.lanes - 1))
            result = builder.insert_element(result, builder.extract_element(values[0], source_lane), lane)
        return result

    return vector(vector, lanes), emit


@simd_intrinsic
def scatter(typing_context: Any, array: Any, indices: Any, vector: Any) -> IntrinsicResult:
    """`array[indices] = vector`, for uint32 indices."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        for lane in map(I32, range(vector.lanes)):
            index = builder.extract_element(values[1], lane)
            address = emit_item_pointer(context, builder, (array, indices.dtype), (values[0], index), 1)
            builder.store(builder.extract_element(values[2], lane), address)

    return types.none(array, indices, vector), emit


@simd_intrinsic
def load_column(typing_context: Any, matrix: Any, row: Any, column: Any, lanes: Any) -> IntrinsicResult:
    """Return `matrix[row : row + lanes, column]` as float64, for any strides."""
    vector = Vector(types.float64, lanes.literal_value)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        array = context.make_array(matrix)(context, builder, values[0])
        result = ir.Constant(ir.VectorType(context.get_value_type(matrix.dtype), vector.lanes), ir.Undefined)
        for lane in range(vector.lanes):
            indices = [builder.add(values[1], cgutils.intp_t(lane)), values[2]]
            address = cgutils.get_item_pointer(context, builder, matrix, array, indices)
            result = builder.insert_element(result, builder.load(address, align=1), I32(lane))
        return builder.fpext(result, context.get_value_type(vector))

    return vector(matrix, types.intp, types.uintp, lanes), emit
