"""Fixed-length SIMD vectors for numba kernels.

They compile to LLVM vectors, which LLVM maps to the registers of the target CPU. Operators apply per lane,
and a scalar operand is broadcast. Functions with a NumPy counterpart keep its name.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.imputils import lower_builtin
from numba.extending import intrinsic, models, register_model, type_callable

from ede_engine.simd.codegen import (
    AVX512,
    I8,
    I32,
    emit_broadcast,
    emit_call,
    emit_item_pointer,
    emit_load,
    emit_resize,
    emit_shuffle,
    emit_store,
)

IntrinsicResult = tuple[Any, Callable[..., Any]]
"""The return value of an intrinsic: its signature and its code generator."""

simd_intrinsic = intrinsic(prefer_literal=True)


class Vector(types.Type):
    def __init__(self, dtype: types.Type, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, value_type: Vector) -> None:
        super().__init__(
            manager,
            value_type,
            ir.VectorType(manager.lookup(value_type.dtype).get_value_type(), value_type.lanes),
        )


def _emit_as_vector(context: Any, builder: Any, value: Any, value_type: types.Type, vector: Vector) -> Any:
    if isinstance(value_type, Vector):
        return value
    return emit_broadcast(builder, context.cast(builder, value, value_type, vector.dtype), vector.lanes)


@simd_intrinsic
def load(typing_context: Any, array: Any, start: Any, lanes: Any) -> IntrinsicResult:
    """Return `array[start : start + lanes]`."""
    vector = Vector(array.dtype, lanes.literal_value)

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = emit_item_pointer(context, builder, signature.args, values, vector.lanes)
        return emit_load(builder, address, context.get_value_type(vector))

    return vector(array, start, lanes), generate_code


@simd_intrinsic
def store(typing_context: Any, array: Any, start: Any, vector: Any) -> IntrinsicResult:
    """Assign `array[start : start + lanes] = vector`."""
    assert array.dtype == vector.dtype

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        emit_store(
            builder, emit_item_pointer(context, builder, signature.args, values, vector.lanes), values[2]
        )

    return types.none(array, start, vector), generate_code


@simd_intrinsic
def full(typing_context: Any, lanes: Any, value: Any, dtype: Any) -> IntrinsicResult:
    vector = Vector(dtype.dtype, lanes.literal_value)

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _emit_as_vector(context, builder, values[1], value, vector)

    return vector(lanes, value, dtype), generate_code


@simd_intrinsic
def broadcast_bytes(typing_context: Any, lanes: Any, word: Any) -> IntrinsicResult:
    """Broadcast a 32-bit `word` that repeats one byte to int8 lanes. Unlike `full`, this is a single load."""
    vector = Vector(types.int8, lanes.literal_value)

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(
            emit_broadcast(builder, values[1], vector.lanes // 4), context.get_value_type(vector)
        )

    return vector(lanes, types.uint32), generate_code


@simd_intrinsic
def arange(typing_context: Any, lanes: Any) -> IntrinsicResult:
    vector = Vector(types.int32, lanes.literal_value)

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return ir.Constant(context.get_value_type(vector), list(range(vector.lanes)))

    return vector(lanes), generate_code


@simd_intrinsic
def make_zero_indices(typing_context: Any, like: Any) -> IntrinsicResult:
    """Return integer zeros with the lane width of `like`, as permute instructions require."""
    vector = Vector(types.Integer.from_bitwidth(like.dtype.bitwidth), like.lanes)
    return vector(like), lambda context, *_: ir.Constant(context.get_value_type(vector), None)


@simd_intrinsic
def where(typing_context: Any, mask: Any, if_true: Any, if_false: Any) -> IntrinsicResult:
    vectors = [value_type for value_type in (if_true, if_false) if isinstance(value_type, Vector)]
    vector = vectors[0] if vectors else Vector(types.int32, mask.lanes)

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pair = (_emit_as_vector(context, builder, values[i], signature.args[i], vector) for i in (1, 2))
        return builder.select(values[0], *pair)

    return vector(mask, if_true, if_false), generate_code


@simd_intrinsic
def astype(typing_context: Any, vector: Any, dtype: Any) -> IntrinsicResult:
    """Convert to an integer type. Floats must be within int32 range; narrower integers are zero-extended."""
    result_type = Vector(dtype.dtype, vector.lanes)

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        value = values[0]
        if isinstance(vector.dtype, types.Float):
            value = builder.fptosi(value, ir.VectorType(I32, vector.lanes))
        return emit_resize(builder, value, result_type.dtype.bitwidth)

    return result_type(vector, dtype), generate_code


@simd_intrinsic
def convert_to_float(typing_context: Any, vector: Any, dtype: Any) -> IntrinsicResult:
    """Convert signed integers to a floating-point type."""
    result = Vector(dtype.dtype, vector.lanes)

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.sitofp(values[0], context.get_value_type(result))

    return result(vector, dtype), generate_code


@simd_intrinsic
def reverse_bits(typing_context: Any, vector: Any) -> IntrinsicResult:
    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        name = f"llvm.bitreverse.v{vector.lanes}i{vector.dtype.bitwidth}"
        return emit_call(builder, name, values[0].type, values[0])

    return vector(vector), generate_code


@simd_intrinsic
def mask_to_bits(typing_context: Any, mask: Any) -> IntrinsicResult:
    """Convert a boolean vector to an integer, with lane 0 in the lowest bit."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.zext(builder.bitcast(values[0], ir.IntType(mask.lanes)), ir.IntType(64))

    return types.uint64(mask), generate_code


@simd_intrinsic
def bits_to_mask(typing_context: Any, word: Any, lanes: Any) -> IntrinsicResult:
    """The inverse of `mask_to_bits`."""
    mask = Vector(types.boolean, lanes.literal_value)

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        word = builder.trunc(values[0], ir.IntType(mask.lanes))
        if AVX512:
            return builder.bitcast(word, context.get_value_type(mask))
        # Without mask registers, LLVM would move the bits one at a time.
        value_type, lanes = ir.VectorType(I8, mask.lanes), range(mask.lanes)
        copies = builder.bitcast(emit_broadcast(builder, word, 8), value_type)
        mask_bytes = emit_shuffle(builder, copies, [lane // 16 * 16 + lane // 8 for lane in lanes])
        lane_bits = ir.Constant(value_type, [1 << lane % 8 for lane in lanes])
        return builder.icmp_unsigned("==", builder.and_(mask_bytes, lane_bits), lane_bits)

    return mask(types.uint64, lanes), generate_code


@simd_intrinsic
def count_bits(typing_context: Any, word: Any) -> IntrinsicResult:
    return types.int64(types.uint64), lambda context, builder, signature, values: builder.ctpop(values[0])


@simd_intrinsic
def disable_unrolling(typing_context: Any) -> IntrinsicResult:
    """Disable loop unrolling in the calling function, where it would only add compile time."""
    return types.none(), lambda context, builder, *_: builder.function.attributes.add("optsize")


def _register_operator(function: Any, integer_operation: str, float_operation: str | None = None) -> None:
    """Register a vector operator, given IRBuilder method names or a comparison symbol."""
    is_comparison = not integer_operation[0].isalpha()

    @type_callable(function)
    def make_typer(typing_context: Any) -> Any:
        def infer_type(left: Any, right: Any) -> Vector | None:
            if not isinstance(left, Vector) or (isinstance(right, Vector) and right != left):
                return None
            return Vector(types.boolean, left.lanes) if is_comparison else left

        return infer_type

    @lower_builtin(function, Vector, types.Any)
    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = signature.args[0]
        operands = values[0], _emit_as_vector(context, builder, values[1], signature.args[1], vector)
        is_float = isinstance(vector.dtype, types.Float)
        if is_comparison:
            return (builder.fcmp_ordered if is_float else builder.icmp_signed)(integer_operation, *operands)
        return getattr(builder, float_operation if is_float and float_operation else integer_operation)(
            *operands
        )


_register_operator(operator.add, "add", "fadd")
_register_operator(operator.sub, "sub", "fsub")
_register_operator(operator.mul, "mul", "fmul")
_register_operator(operator.and_, "and_")
_register_operator(operator.or_, "or_")
_register_operator(operator.xor, "xor")
_register_operator(operator.rshift, "lshr")
_register_operator(operator.eq, "==")
_register_operator(operator.gt, ">")
_register_operator(operator.ge, ">=")
_register_operator(operator.lt, "<")
