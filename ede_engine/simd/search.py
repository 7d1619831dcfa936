"""Binary search of a register of floats in a table of up to 255 thresholds.

AVX2 can permute 32 bytes but only 8 floats at once, so there the floats are mapped to order-preserving
integers and compared byte plane by byte plane. Other CPUs look the thresholds up as floats.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from ede_core.arrays import Array
from ede_engine.native.arrays import get_item_size, slice_from
from ede_engine.native.jit import jit_force_inline
from ede_engine.simd.codegen import (
    AVX2,
    AVX512,
    I8,
    I32,
    LANES,
    concatenate_vectors,
    emit_broadcast,
    emit_call,
    emit_item_pointer,
    emit_load,
    split_vector,
)
from ede_engine.simd.lookups import emit_permute_lookup, lookup
from ede_engine.simd.planes import emit_interleave
from ede_engine.simd.vectors import (
    IntrinsicResult,
    Vector,
    astype,
    full,
    load,
    make_zero_indices,
    simd_intrinsic,
    store,
    where,
)

_USES_BYTE_PLANES = AVX2 and not AVX512


def build_search_table(thresholds: Array) -> Array:
    """Convert `thresholds` for `search_thresholds`. The result keeps their dtype, whatever its bytes."""
    if not _USES_BYTE_PLANES:
        return thresholds
    planes = np.where(thresholds == 0, 0, thresholds).view(np.int8).reshape(len(thresholds), -1).T
    keys = planes ^ (planes[-1] >> 7) ^ np.int8(-128)
    keys[-1] ^= ~planes[-1] & np.int8(-128)
    return keys.flatten().view(thresholds.dtype)


@simd_intrinsic
def _split_keys(typing_context: Any, values: Any) -> IntrinsicResult:
    """Return the byte planes of `values`, which signed comparison from the last plane down orders."""
    plane_count = values.dtype.bitwidth // 8
    keys = Vector(types.int8, plane_count * LANES)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        parts = split_vector(builder, builder.bitcast(arguments[0], context.get_value_type(keys)), 16)
        planes = [concatenate_vectors(builder, parts[k::plane_count]) for k in range(plane_count)]
        for _ in range(4):  # each round rotates the bits of a byte's (register, lane) index by one
            pairs = zip(planes[: plane_count // 2], planes[plane_count // 2 :], strict=True)
            planes = [register for pair in pairs for register in emit_interleave(builder, *pair)]
        byte_vector, sign_bit = ir.VectorType(I8, LANES), emit_broadcast(builder, I8(-128), LANES)
        is_negative = builder.sext(builder.icmp_signed("<", planes[-1], byte_vector(None)), byte_vector)
        masks = [builder.xor(is_negative, sign_bit)] * (plane_count - 1)
        masks.append(builder.and_(is_negative, builder.not_(sign_bit)))
        return concatenate_vectors(builder, [builder.xor(*pair) for pair in zip(planes, masks, strict=True)])

    return keys(values), generate_code


@simd_intrinsic
def _compare_planes(
    typing_context: Any, table: Any, start: Any, size: Any, keys: Any, index: Any
) -> IntrinsicResult:
    """Return whether each of `keys` is above `table[start + index]`, for a constant `size`."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        array = context.make_array(table)(context, builder, values[0])
        emit_item_pointer(context, builder, signature.args, values, size.literal_value)
        plane = builder.gep(builder.bitcast(array.data, I8.as_pointer()), [values[1]])
        carry = ir.VectorType(I8, LANES)(None)
        first_key = context.make_array(keys)(context, builder, values[3]).data
        for k in range(table.dtype.bitwidth // 8):
            key = emit_load(builder, builder.gep(first_key, [I32(k * LANES)]), ir.VectorType(I8, LANES))
            threshold = emit_permute_lookup(builder, plane, size.literal_value, values[4])
            # `carry` is -1 where the lower planes are above, so that an equal byte keeps that result.
            difference = emit_call(builder, f"llvm.ssub.sat.v{LANES}i8", key.type, key, threshold)
            is_above = builder.icmp_signed(">", difference, carry)
            plane, carry = builder.gep(plane, [array.nitems]), builder.sext(is_above, key.type)
        return is_above

    return Vector(types.boolean, LANES)(table, types.intp, size, keys, index), generate_code


@jit_force_inline
def _search_level(
    keys: Array, table: Array, start: int, size: int, bit: int, paths: Array, count: int
) -> None:
    for i in range(0, count, LANES):
        path = load(paths, i, LANES)
        is_above = _compare_planes(table, start, size, slice_from(keys, i * get_item_size(table)), path)
        store(paths, i, path | (where(is_above, -1, path & 0) & bit))


@jit_force_inline
def _search_byte_planes(
    values: Array, table: Array, start: int, depth: int, paths: Array, count: int, buffer: Array
) -> None:
    # One level at a time for all rows, since each level depends on the one before.
    for i in range(0, count, LANES):
        store(buffer, i * get_item_size(values), _split_keys(load(values, i, LANES)))
        store(paths, i, full(LANES, 0, np.int8))
    for level in range(min(depth, 5)):
        _search_level(buffer, table, start + (1 << level), 16, 1 << level, paths, count)
    if depth > 5:
        _search_level(buffer, table, start + 32, 32, 32, paths, count)
    if depth > 6:
        _search_level(buffer, table, start + 64, 64, 64, paths, count)
    if depth > 7:
        _search_level(buffer, table, start + 128, 128, 128, paths, count)


@jit_force_inline
def _search_register(values: Any, table: Array, start: int, depth: int) -> Any:
    path = make_zero_indices(values)
    path = where(values > table[start + 1], path | 1, path)
    if depth > 1:
        path = where(values > lookup(table, start + 2, 2, path), path | 2, path)
    if depth > 2:
        path = where(values > lookup(table, start + 4, 4, path), path | 4, path)
    if depth > 3:
        path = where(values > lookup(table, start + 8, 8, path), path | 8, path)
    if depth > 4:
        path = where(values > lookup(table, start + 16, 16, path), path | 16, path)
    if depth > 5:
        path = where(values > lookup(table, start + 32, 32, path), path | 32, path)
    if depth > 6:
        path = where(values > lookup(table, start + 64, 64, path), path | 64, path)
    if depth > 7:
        path = where(values > lookup(table, start + 128, 128, path), path | 128, path)
    return astype(path, np.int8)


@jit_force_inline
def _search_floats(
    values: Array, table: Array, start: int, depth: int, paths: Array, count: int, buffer: Array
) -> None:
    for i in range(0, count, LANES):
        store(paths, i, _search_register(load(values, i, LANES), table, start, depth))


search_thresholds = _search_byte_planes if _USES_BYTE_PLANES else _search_floats
"""Search `depth` levels for each of the first `count` `values`, and write the results to the int8 `paths`.

Level l is at `table[start + 2**l :]`. Its comparison sets bit l of the path, which indexes the next level, so
a value's rank is its path with the bits reversed. `buffer` has as many bytes as the values. The path of NaN
is undefined.
"""
