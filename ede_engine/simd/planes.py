"""Look-ups of wide items by byte indices, from tables that are split into planes.

Plane k of a table holds the k-th least significant part of every item. Each plane is looked up with the
CPU's fastest permute, and the results are interleaved into whole items.
"""

from typing import Any

import numpy as np
from llvmlite import ir

from ede_core.arrays import Array
from ede_engine.native.jit import jit_force_inline
from ede_engine.simd.codegen import (
    AVX512,
    I32,
    LANES,
    concatenate_vectors,
    emit_broadcast,
    emit_item_pointer,
    emit_shuffle,
)
from ede_engine.simd.lookups import emit_permute_lookup, emit_scalar_lookup, get_segment_size
from ede_engine.simd.vectors import IntrinsicResult, Vector, simd_intrinsic

TABLE_SIZES = (16, 32, 64, 128, 256)
_MAX_PERMUTES = 32
"""Above this many permutes per register of indices, scalar loads are faster."""


def _choose_plane_width(item_width: int, size: int) -> int:
    """Return the bit width of a plane for tables of `size` items, or 0 if they are not split."""
    width = min(item_width, 32) if AVX512 else 8
    return width if size * item_width // width <= _MAX_PERMUTES * get_segment_size(width) else 0


def pack_tables(tables: Array) -> Array:
    """Flatten (tables, size) items for `lookup_packed`. The result keeps their dtype, whatever its bytes."""
    width = _choose_plane_width(8 * tables.itemsize, tables.shape[1])
    parts = np.ascontiguousarray(tables).view(f"i{width // 8 or tables.itemsize}")
    return parts.reshape(*tables.shape, -1).transpose(0, 2, 1).flatten().view(tables.dtype)


def emit_interleave(builder: Any, first: Any, second: Any) -> list[Any]:
    """Interleave the low halves, and the high halves, of each 128-bit part: x86's unpack instructions."""
    count, width = first.type.count, first.type.element.width
    orders = [
        [i for lane in lanes for i in (lane, count + lane)] for lanes in _get_unpack_lanes(count, width)
    ]
    return [emit_shuffle(builder, first, order, second) for order in orders]


def _get_unpack_lanes(count: int, width: int) -> list[list[int]]:
    """Return the lanes that x86's unpack-low and unpack-high instructions take from `count` lanes."""
    half = 64 // width
    return [[lane for lane in range(count) if lane // half % 2 == side] for side in (0, 1)]


def _emit_unpack(builder: Any, planes: list[Any]) -> list[Any]:
    """Interleave one register per plane into registers of whole items, in `_get_unpack_order`."""
    if len(planes) == 1:
        return planes
    wide = ir.VectorType(ir.IntType(2 * planes[0].type.element.width), planes[0].type.count // 2)
    pairs = [emit_interleave(builder, *pair) for pair in zip(planes[::2], planes[1::2], strict=True)]
    halves = [[builder.bitcast(pair[side], wide) for pair in pairs] for side in (0, 1)]
    return [register for half in halves for register in _emit_unpack(builder, half)]


def _get_unpack_order(lanes: list[int], width: int, item_width: int) -> list[int]:
    if width == item_width:
        return lanes
    halves = ([lanes[lane] for lane in half] for half in _get_unpack_lanes(len(lanes), width))
    return [lane for half in halves for lane in _get_unpack_order(half, 2 * width, item_width)]


def _get_lookup_order(item_width: int) -> list[int]:
    """Return the index lane of each result lane of `lookup_packed`."""
    width = _choose_plane_width(item_width, TABLE_SIZES[0]) or item_width
    count = 8 * LANES // width
    order = _get_unpack_order([*range(count)], width, item_width)
    return [first + lane for first in range(0, LANES, count) for lane in order]


@simd_intrinsic
def to_lookup_order(typing_context: Any, vector: Any) -> IntrinsicResult:
    """Permute `vector` like the results of `lookup_packed`. Permuting a sum is cheaper than every term."""
    order = _get_lookup_order(vector.dtype.bitwidth)
    return vector(vector), lambda context, builder, signature, values: emit_shuffle(builder, values[0], order)


@simd_intrinsic
def from_lookup_order(typing_context: Any, vector: Any) -> IntrinsicResult:
    """The inverse of `to_lookup_order`."""
    order = np.argsort(_get_lookup_order(vector.dtype.bitwidth)).tolist()
    return vector(vector), lambda context, builder, signature, values: emit_shuffle(builder, values[0], order)


@simd_intrinsic
def _lookup_table(typing_context: Any, tables: Any, start: Any, size: Any, index: Any) -> IntrinsicResult:
    """`lookup_packed` for a constant `size`."""
    vector, entry_count, item_width = Vector(tables.dtype, LANES), size.literal_value, tables.dtype.bitwidth
    width = _choose_plane_width(item_width, entry_count)

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        value_type = context.get_value_type(vector)
        table = emit_item_pointer(context, builder, signature.args, values, entry_count)
        if not width:
            index = emit_shuffle(builder, values[3], _get_lookup_order(item_width))
            return emit_scalar_lookup(builder, table, index, value_type.element)
        step, count = width // 8, 8 * LANES // width
        first_plane = builder.bitcast(table, ir.IntType(width).as_pointer())
        planes = [builder.gep(first_plane, [I32(k * entry_count)]) for k in range(item_width // width)]
        # One shuffle reorders the indices so that shifts can widen them.
        permuted = emit_shuffle(builder, values[3], [i % step * count + i // step for i in range(LANES)])
        wide, results = builder.bitcast(permuted, ir.VectorType(ir.IntType(width), count)), []
        for shift in range(0, width, 8):
            indices = builder.lshr(wide, emit_broadcast(builder, wide.type.element(shift), count))
            parts = [emit_permute_lookup(builder, plane, entry_count, indices) for plane in planes]
            results += _emit_unpack(builder, parts)
        return builder.bitcast(concatenate_vectors(builder, results), value_type)

    return vector(tables, start, size, index), generate_code


@jit_force_inline
def lookup_packed(tables: Array, start: int, size: int, index: Any) -> Any:
    """Look a register of unsigned bytes up in the table at item `start` of the result of `pack_tables`.

    `size` is one of `TABLE_SIZES`. The lanes of the result are permuted as by `to_lookup_order`.
    """
    if size == 32:
        return _lookup_table(tables, start, 32, index)
    if size == 64:
        return _lookup_table(tables, start, 64, index)
    if size == 16:
        return _lookup_table(tables, start, 16, index)
    if size == 128:
        return _lookup_table(tables, start, 128, index)
    return _lookup_table(tables, start, 256, index)
