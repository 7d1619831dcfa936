"""Cross-lane operations that LLVM cannot derive: compression and transposition.

Each has a portable form, and uses x86 permute instructions where available. All forms give identical
results.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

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
    emit_store,
    split_vector,
)
from ede_engine.simd.vectors import IntrinsicResult, Vector, simd_intrinsic

CACHE_LINE = 64
TRANSPOSE_BYTES = 16
"""The number of bytes of each row that `transpose_rows` reads."""


def _emit_compress_order(builder: Any, keep_mask: Any) -> Any:
    """Return the indices of the set bits of an 8-bit mask, as 8 bytes."""
    orders = b"".join(bytes(i for i in range(8) if mask >> i & 1).ljust(8, b"\0") for mask in range(256))
    name = "ede.packing_orders"
    table = builder.module.globals.get(name)
    if table is None:
        table = cgutils.global_constant(builder.module, name, cgutils.make_bytearray(orders))
    offset = builder.mul(builder.zext(keep_mask, I32), I32(8))
    return emit_load(builder, builder.gep(table, [I32(0), offset]), ir.VectorType(I8, 8))


def _emit_compress(builder: Any, piece: Any, keep_mask: Any, width: int) -> Any:
    """Move the lanes of `piece` whose bit is set in `keep_mask` to the front."""
    lanes = piece.type.count
    if lanes == 1:
        return piece
    integers = builder.bitcast(piece, ir.VectorType(ir.IntType(width), lanes))
    if lanes == 16 and width == 8:
        low_mask, high_mask = (builder.trunc(builder.lshr(keep_mask, keep_mask.type(i)), I8) for i in (0, 8))
        low = _emit_compress_order(builder, low_mask)
        high = builder.add(_emit_compress_order(builder, high_mask), emit_broadcast(builder, I8(8), 8))
        wide = ir.IntType(128)
        low, high = (builder.zext(builder.bitcast(order, ir.IntType(64)), wide) for order in (low, high))
        shift = builder.mul(builder.zext(builder.ctpop(low_mask), wide), wide(8))
        order = builder.bitcast(builder.or_(low, builder.shl(high, shift)), integers.type)
        if NEON:
            return emit_neon_lookup(builder, integers, order)
        return emit_call(builder, "llvm.x86.ssse3.pshuf.b.128", integers.type, integers, order)
    if lanes > 8:
        mask = builder.bitcast(keep_mask, ir.VectorType(ir.IntType(1), lanes))
        return emit_call(
            builder,
            f"llvm.x86.avx512.mask.compress.v{lanes}i{width}",
            integers.type,
            integers,
            integers,
            mask,
        )
    order = _emit_compress_order(builder, keep_mask)
    if NEON:
        table = builder.bitcast(integers, ir.VectorType(I8, 32))
        halves = split_vector(builder, emit_byte_indices(builder, emit_resize(builder, order, 32)), 16)
        return concatenate_vectors(builder, [emit_neon_lookup(builder, table, half) for half in halves])
    return emit_call(builder, "llvm.x86.avx2.permd", integers.type, integers, emit_resize(builder, order, 32))


@simd_intrinsic
def compress_items(
    typing_context: Any, array: Any, target: Any, source: Any, keep_mask: Any
) -> IntrinsicResult:
    """Of the `LANES` items at `source`, copy those whose bit is set in `keep_mask` to `target <= source`.

    Items have 1 or 4 bytes. Up to `LANES` items at `target` may be overwritten.
    """
    width = array.dtype.bitwidth
    has_compress = AVX512 and (width == 32 or "+avx512vbmi2" in CPU_FEATURES)
    lanes = 512 // width if has_compress else (16 if width == 8 else 8) if AVX2 or NEON else 1

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        destination, origin = (
            emit_item_pointer(context, builder, signature.args, (values[0], values[i]), LANES) for i in (1, 2)
        )
        value_type = ir.VectorType(context.get_value_type(array.dtype), lanes)
        for first in range(0, LANES, lanes):
            piece = emit_load(builder, builder.gep(origin, [I32(first)]), value_type)
            piece_mask = builder.trunc(builder.lshr(values[3], values[3].type(first)), ir.IntType(lanes))
            emit_store(builder, destination, _emit_compress(builder, piece, piece_mask, width))
            destination = builder.gep(destination, [builder.ctpop(builder.zext(piece_mask, ir.IntType(64)))])

    return types.none(array, types.intp, types.intp, types.uint64), generate_code


def emit_transpose(builder: Any, rows: list[Any]) -> list[Any]:
    """Transpose square blocks of lanes: each round swaps one bit of the row index with one of the lane
    index.
    """
    count, step = rows[0].type.count, 1
    while step < len(rows):
        low = [lane if not lane & step else count + lane - step for lane in range(count)]
        high = [lane + step if not lane & step else count + lane for lane in range(count)]
        rows = [
            emit_shuffle(builder, rows[i & ~step], high if i & step else low, rows[i | step])
            for i in range(len(rows))
        ]
        step *= 2
    return rows


def _emit_matrix_pointer(
    context: Any, builder: Any, value_type: Any, matrix: Any, row: Any, column: Any
) -> Any:
    array = context.make_array(value_type)(context, builder, matrix)
    return cgutils.get_item_pointer(context, builder, value_type, array, [row, column])


@simd_intrinsic
def transpose_rows(
    typing_context: Any, out: Any, start: Any, stride: Any, matrix: Any, offsets: Any, column: Any
) -> IntrinsicResult:
    """Set `out[start + j * stride + i]` to item `column + j` of the row at byte offset `offsets[start +
    i]`.

    This covers one register of rows and `TRANSPOSE_BYTES` contiguous bytes of each.
    """
    column_count, count = 8 * TRANSPOSE_BYTES // matrix.dtype.bitwidth, 8 * LANES // matrix.dtype.bitwidth

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        addresses = emit_item_pointer(context, builder, (offsets, types.intp), (values[4], values[1]), count)
        origin = builder.bitcast(
            _emit_matrix_pointer(context, builder, matrix, values[3], cgutils.intp_t(0), values[5]),
            cgutils.voidptr_t,
        )
        value_type = ir.VectorType(context.get_value_type(matrix.dtype), column_count)
        rows = [
            emit_load(
                builder, builder.gep(origin, [builder.load(builder.gep(addresses, [I32(i)]))]), value_type
            )
            for i in range(count)
        ]
        for j, register in enumerate(
            emit_transpose(
                builder, [concatenate_vectors(builder, rows[i::column_count]) for i in range(column_count)]
            )
        ):
            item_index = builder.add(values[1], builder.mul(values[2], cgutils.intp_t(j)))
            emit_store(
                builder,
                emit_item_pointer(context, builder, signature.args, (values[0], item_index), count),
                register,
            )

    return types.none(out, types.intp, types.intp, matrix, offsets, types.intp), generate_code


@simd_intrinsic
def load_column(typing_context: Any, matrix: Any, row: Any, column: Any) -> IntrinsicResult:
    """Return `matrix[row : row + LANES, column]` of a matrix with contiguous columns."""
    vector = Vector(matrix.dtype, LANES)

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit_load(
            builder, _emit_matrix_pointer(context, builder, matrix, *values), context.get_value_type(vector)
        )

    return vector(matrix, types.intp, types.intp), generate_code


@simd_intrinsic
def prefetch(typing_context: Any, array: Any, offset: Any) -> IntrinsicResult:
    """Prefetch the byte at `offset` into the L2 cache. `offset` may be out of bounds."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        data = builder.bitcast(context.make_array(array)(context, builder, values[0]).data, cgutils.voidptr_t)
        address = builder.gep(data, [values[1]])
        emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(2), I32(1))

    return types.none(array, types.intp), generate_code
