"""Gathers whose indices are in memory. They use scalar loads, which beat gather instructions on most CPUs."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ede_engine.simd.codegen import (
    I32,
    LANES,
    concatenate_vectors,
    emit_item_pointer,
    emit_load,
    emit_shuffle,
)
from ede_engine.simd.shuffles import emit_transpose
from ede_engine.simd.vectors import IntrinsicResult, Vector, simd_intrinsic

WORD_LANES = LANES // 4
"""The number of 32-bit lanes in a register."""


def _emit_addresses(context: Any, builder: Any, signature: Any, values: Any, item_count: int) -> list[Any]:
    """Return the addresses of `array[indices[start : start + WORD_LANES]]`, given those three in `values`."""
    first = emit_item_pointer(context, builder, signature.args[1:], values[1:], WORD_LANES)
    # Load ports limit these gathers, so each 64-bit load supplies two indices.
    pairs = [
        emit_load(builder, builder.gep(first, [I32(i)]), cgutils.intp_t) for i in range(0, WORD_LANES, 2)
    ]
    operands = [
        (values[0], index)
        for pair in pairs
        for index in (builder.and_(pair, pair.type(2**32 - 1)), builder.lshr(pair, pair.type(32)))
    ]
    argument_types = signature.args[0], types.intp
    return [emit_item_pointer(context, builder, argument_types, pair, item_count) for pair in operands]


@simd_intrinsic
def gather(typing_context: Any, array: Any, indices: Any, start: Any) -> IntrinsicResult:
    """Return `array[indices[start : start + WORD_LANES]]` for uint32 `indices`."""
    vector = Vector(array.dtype, WORD_LANES)

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = ir.Constant(context.get_value_type(vector), ir.Undefined)
        for lane, address in enumerate(_emit_addresses(context, builder, signature, values, 1)):
            result = builder.insert_element(result, builder.load(address, align=1), I32(lane))
        return result

    return vector(array, indices, types.intp), generate_code


@simd_intrinsic
def gather_records(typing_context: Any, words: Any, indices: Any, start: Any, dtype: Any) -> IntrinsicResult:
    """Return the fields of the (uint32, uint32, `dtype`) records at `words[indices[start:]]`, as vectors.

    Four words must be readable at each of the `WORD_LANES` indices.
    """
    word_vector, float_vector = Vector(types.uint32, WORD_LANES), Vector(dtype.dtype, WORD_LANES)
    fields = types.Tuple([word_vector, word_vector, float_vector])

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        addresses = _emit_addresses(context, builder, signature, values, 4)
        records = [emit_load(builder, address, ir.VectorType(I32, 4)) for address in addresses]
        first, second, low, high = emit_transpose(
            builder, [concatenate_vectors(builder, records[i::4]) for i in range(4)]
        )
        if dtype.dtype.bitwidth == 64:
            low = emit_shuffle(
                builder, low, [i // 2 + i % 2 * WORD_LANES for i in range(2 * WORD_LANES)], high
            )
        floats = builder.bitcast(low, context.get_value_type(float_vector))
        return context.make_tuple(builder, fields, [first, second, floats])

    return fields(words, indices, types.intp, dtype), generate_code
