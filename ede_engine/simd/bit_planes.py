"""Conversions between one byte per row and bit planes, in which each of a tile's rows is one bit."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ede_engine.simd.codegen import (
    AVX2,
    AVX512,
    I8,
    I32,
    LANES,
    emit_bit_select,
    emit_broadcast,
    emit_call,
    emit_item_pointer,
    emit_load,
    emit_store,
)
from ede_engine.simd.vectors import IntrinsicResult, simd_intrinsic


def _emit_bit_transpose(builder: Any, registers: list[Any]) -> list[Any]:
    """Swap bit j of each byte of register k with bit k of register j, for eight int8 registers."""
    words, byte_vector = ir.VectorType(I32, LANES // 4), registers[0].type
    registers = [builder.bitcast(register, words) for register in registers]
    for step, byte in (1, 0x55), (2, 0x33), (4, 0x0F):
        mask, shift = (emit_broadcast(builder, I32(word), words.count) for word in (byte * 0x01010101, step))
        for j in (j for j in range(8) if not j & step):
            low, high = registers[j], registers[j + step]
            if AVX512:  # a bit select is one instruction
                registers[j] = emit_bit_select(builder, mask, low, builder.shl(high, shift))
                registers[j + step] = emit_bit_select(builder, mask, builder.lshr(low, shift), high)
            else:
                difference = builder.and_(builder.xor(builder.lshr(low, shift), high), mask)
                registers[j] = builder.xor(low, builder.shl(difference, shift))
                registers[j + step] = builder.xor(high, difference)
    return [builder.bitcast(register, byte_vector) for register in registers]


def _emit_load_tile(context: Any, builder: Any, argument_types: Any, values: Any) -> list[Any]:
    first = emit_item_pointer(context, builder, argument_types, values, 8 * LANES)
    return [
        emit_load(builder, builder.gep(first, [I32(j * LANES)]), ir.VectorType(I8, LANES)) for j in range(8)
    ]


def _emit_store_registers(
    context: Any, builder: Any, signature: Any, values: Any, registers: list[Any]
) -> None:
    first = emit_item_pointer(context, builder, signature.args, values, len(registers) * LANES)
    for j, register in enumerate(registers):
        emit_store(builder, builder.gep(first, [I32(j * LANES)]), register)


@simd_intrinsic
def store_transposed_bits(typing_context: Any, array: Any, start: Any, planes: Any) -> IntrinsicResult:
    """Store a tile of bytes at `array[start:]`, given a tuple of its eight bit `planes`."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        registers = _emit_bit_transpose(builder, cgutils.unpack_tuple(builder, values[2]))
        _emit_store_registers(context, builder, signature, values, registers)

    return types.none(array, types.intp, planes), generate_code


@simd_intrinsic
def transpose_bits(typing_context: Any, array: Any, start: Any) -> IntrinsicResult:
    """Replace the tile of bytes at `array[start:]` by its eight bit planes."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        planes = _emit_bit_transpose(builder, _emit_load_tile(context, builder, signature.args, values))
        _emit_store_registers(context, builder, signature, values, planes)

    return types.none(array, types.intp), generate_code


def _emit_comparisons(builder: Any, planes: list[Any]) -> list[Any]:
    """Return the bitvectors of `value > k` for every k, given the planes of `value` from the lowest."""
    above = [planes[0].type(None)]
    for plane in planes:
        above = [builder.or_(plane, rows) for rows in above] + [builder.and_(plane, rows) for rows in above]
    return above


@simd_intrinsic
def store_nibble_comparisons(
    typing_context: Any, out: Any, start: Any, array: Any, source: Any
) -> IntrinsicResult:
    """Compare both nibbles of the tile of signed bytes at `array[source:]`, plus 128, with every constant.

    From `out[start:]`, register k holds `low > k`, and register `16 + k` holds `high >= k` up to k = 16.
    """

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        planes = _emit_bit_transpose(
            builder, _emit_load_tile(context, builder, signature.args[2:], values[2:])
        )
        low = _emit_comparisons(builder, planes[:4])
        high = _emit_comparisons(builder, [*planes[4:7], builder.not_(planes[7])])
        _emit_store_registers(context, builder, signature, values, [*low, builder.not_(high[-1]), *high])

    return types.none(out, types.intp, array, types.intp), generate_code


@simd_intrinsic
def compare_to_bits(
    typing_context: Any, array: Any, start: Any, count: Any, limit: Any, ones: Any
) -> IntrinsicResult:
    """Set bit j of byte i to `array[start + j * LANES + i] > limit[i]`, over `count` bytes of `array`.

    `ones` has every bit set. As a constant, it would make LLVM split each masked subtraction into two
    instructions.
    """

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        first = emit_item_pointer(context, builder, signature.args, values, count.literal_value)
        limits, bit = values[3:]
        masks = [
            builder.icmp_signed(">", emit_load(builder, builder.gep(first, [I32(offset)]), bit.type), limits)
            for offset in range(0, count.literal_value, LANES)
        ]
        if AVX2 and not AVX512 and len(masks) == 8:
            # Averaging with all ones or all zeros shifts that bit in from the top, in one instruction.
            result = bit.type(None)
            for mask in masks:
                result = emit_call(
                    builder, "llvm.x86.avx2.pavg.b", bit.type, result, builder.sext(mask, bit.type)
                )
            return result
        halves = [bit.type(None)] * 2  # in one chain, LLVM would run out of mask registers
        for j, mask in enumerate(masks):
            halves[j // 4] = builder.select(mask, builder.sub(halves[j // 4], bit), halves[j // 4])
            bit = builder.add(bit, bit)
        return builder.or_(*halves)

    return ones(array, start, count, limit, ones), generate_code
