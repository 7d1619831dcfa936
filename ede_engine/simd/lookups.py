"""Table look-ups in every lane of a vector.

Each has a portable form, and uses x86's permutes or NEON's table look-ups where available. All forms give
identical results.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ede_core.arrays import Array
from ede_engine.native.jit import jit_force_inline
from ede_engine.simd.codegen import (
    AVX2,
    AVX512,
    CPU_FEATURES,
    I8,
    I32,
    LANES,
    NEON,
    concatenate_vectors,
    emit_broadcast,
    emit_byte_indices,
    emit_call,
    emit_item_pointer,
    emit_load,
    emit_neon_lookup,
    emit_resize,
    emit_shuffle,
    split_vector,
)
from ede_engine.simd.vectors import IntrinsicResult, Vector, simd_intrinsic, where

_MAX_PERMUTES = 8 if AVX512 else 4
"""Above this many permutes and blends, scalar loads are faster."""
_BYTE_SEGMENT_SIZE = 64 if NEON else 16 if AVX2 and not (AVX512 and "+avx512vbmi" in CPU_FEATURES) else 128


def _emit_per_lane(builder: Any, index: Any, element: Any, load_item: Any) -> Any:
    result = ir.Constant(ir.VectorType(element, index.type.count), ir.Undefined)
    for lane in map(I32, range(index.type.count)):
        result = builder.insert_element(result, load_item(builder.extract_element(index, lane)), lane)
    return result


def emit_scalar_lookup(builder: Any, table: Any, index: Any, element: Any) -> Any:
    wide = emit_resize(builder, index, 64)
    return _emit_per_lane(builder, wide, element, lambda i: builder.load(builder.gep(table, [i])))


def get_segment_size(width: int) -> int:
    """Return the number of `width`-bit items that one permute selects from, or 0 if the CPU has none."""
    if NEON:
        return 8 * _BYTE_SEGMENT_SIZE // width if width in (8, 32) else 0
    if width == 8:
        return _BYTE_SEGMENT_SIZE if AVX2 else 0
    return 16 * LANES // width if AVX512 else 8 if AVX2 and width == 32 else 0


def emit_permute_lookup(builder: Any, table: Any, size: int, index: Any) -> Any:
    """Look up one register of indices: one permute per table segment, then blends on the high bits."""
    value_type, width = index.type, index.type.element.width
    if size > get_segment_size(width):
        half = size // 2
        bit = builder.and_(index, emit_broadcast(builder, value_type.element(half), value_type.count))
        if width == 8 and half == 128:  # `pshufb` returns zero where the top bit of the index is set
            index = builder.xor(index, bit)
        low = emit_permute_lookup(builder, table, half, index)
        high = emit_permute_lookup(builder, builder.gep(table, [I32(half)]), half, index)
        return builder.select(builder.icmp_unsigned("!=", bit, value_type(None)), high, low)
    if NEON:
        segment = emit_load(builder, table, ir.VectorType(I8, max(size * width // 8, 16)))
        # Unlike a permute, `tbl` does not ignore the high bits of an index.
        index = builder.and_(index, emit_broadcast(builder, value_type.element(size - 1), value_type.count))
        byte_indices = index if width == 8 else emit_byte_indices(builder, index)
        return builder.bitcast(emit_neon_lookup(builder, segment, byte_indices), value_type)
    if get_segment_size(width) < value_type.count:
        segment = emit_shuffle(
            builder, emit_load(builder, table, ir.VectorType(I8, 16)), [*range(16)] * (LANES // 16)
        )
        return emit_call(
            builder,
            "llvm.x86.avx512.pshuf.b.512" if AVX512 else "llvm.x86.avx2.pshuf.b",
            value_type,
            segment,
            index,
        )
    segment = emit_load(builder, table, value_type)
    if not AVX512:
        return emit_call(builder, "llvm.x86.avx2.permd", value_type, segment, index)
    second = (
        emit_load(builder, builder.gep(table, [I32(value_type.count)]), value_type)
        if size > value_type.count
        else segment
    )
    suffix = {8: "qi", 16: "hi", 32: "d", 64: "q"}[width]
    return emit_call(builder, f"llvm.x86.avx512.vpermi2var.{suffix}.512", value_type, segment, index, second)


@simd_intrinsic
def lookup(typing_context: Any, table: Any, start: Any, size: Any, index: Any) -> IntrinsicResult:
    """Return `table[start + index]` for indices below `size`, a constant power of two.

    `index` has the lane width of the items. `table` must be readable for `max(size, 16)` items.
    """
    vector, entry_count, width = Vector(table.dtype, index.lanes), size.literal_value, table.dtype.bitwidth

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = emit_item_pointer(context, builder, signature.args, values, max(entry_count, 16))
        value_type = context.get_value_type(vector)
        if entry_count > get_segment_size(width) * _MAX_PERMUTES:
            return emit_scalar_lookup(builder, address, values[3], value_type.element)
        results = [
            emit_permute_lookup(builder, address, entry_count, piece)
            for piece in split_vector(builder, values[3], 8 * LANES // width)
        ]
        return builder.bitcast(concatenate_vectors(builder, results), value_type)

    return vector(table, start, size, index), generate_code


@jit_force_inline
def lookup_bytes(table: Array, start: int, size: int, index: Any) -> Any:
    """Return `table[start + index]` for int8 indices below `size`. 128 items must be readable."""
    values = lookup(table, start, _BYTE_SEGMENT_SIZE, index)
    for segment in range(_BYTE_SEGMENT_SIZE, min(size, 128), _BYTE_SEGMENT_SIZE):
        values = where(index < segment, values, lookup(table, start + segment, _BYTE_SEGMENT_SIZE, index))
    return values


@simd_intrinsic
def take(typing_context: Any, array: Any, start: Any, index: Any) -> IntrinsicResult:
    """Return `array[start + index]` for a table of any size."""
    vector = Vector(array.dtype, index.lanes)

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def load_item(i: Any) -> Any:
            item_index = builder.add(values[1], builder.zext(i, cgutils.intp_t))
            return builder.load(
                emit_item_pointer(context, builder, signature.args, (values[0], item_index), 1)
            )

        return _emit_per_lane(builder, values[2], context.get_value_type(array.dtype), load_item)

    return vector(array, types.intp, index), generate_code
