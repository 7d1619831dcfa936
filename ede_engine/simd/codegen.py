"""CPU feature detection, and the LLVM IR helpers from which the vector operations are built."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target

_TRIPLE, _, _FEATURES = cpu_target.target_context.codegen().magic_tuple()
CPU_FEATURES = frozenset(_FEATURES.split(","))
NEON = _TRIPLE.startswith(("aarch64", "arm64"))
AVX512 = {"+avx512f", "+avx512bw"} <= CPU_FEATURES
AVX2 = "+avx2" in CPU_FEATURES
LANES = 64 if AVX512 else 32 if AVX2 else 16
"""The register width in bytes, which is also the number of rows that a kernel processes per step."""

I8, I32 = ir.IntType(8), ir.IntType(32)


def emit_shuffle(builder: Any, first: Any, lanes: Any, second: Any = None) -> Any:
    """Select `lanes` from the concatenation of `first` and `second`."""
    order = list(lanes)
    return builder.shuffle_vector(first, second or first, ir.Constant(ir.VectorType(I32, len(order)), order))


def emit_broadcast(builder: Any, value: Any, lanes: int) -> Any:
    single = builder.insert_element(ir.Constant(ir.VectorType(value.type, 1), ir.Undefined), value, I32(0))
    return emit_shuffle(builder, single, [0] * lanes)


def emit_resize(builder: Any, integers: Any, width: int) -> Any:
    """Zero-extend or truncate each lane to `width` bits."""
    value_type = ir.VectorType(ir.IntType(width), integers.type.count)
    return (builder.zext if integers.type.element.width < width else builder.trunc)(integers, value_type)


def emit_call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def emit_bit_select(builder: Any, mask: Any, if_true: Any, if_false: Any) -> Any:
    """Take each bit from `if_true` where `mask` is set, and from `if_false` elsewhere."""
    if not AVX512:
        return builder.or_(builder.and_(mask, if_true), builder.and_(builder.not_(mask), if_false))
    words = ir.VectorType(I32, LANES // 4)
    operands = [builder.bitcast(value, words) for value in (if_false, mask, if_true)]
    return builder.bitcast(
        emit_call(builder, "llvm.x86.avx512.pternlog.d.512", words, *operands, I32(0xB8)), mask.type
    )


def emit_neon_lookup(builder: Any, table: Any, index: Any) -> Any:
    """Select bytes from the 16 to 64 bytes of the vector `table`. An `index` beyond them selects zero."""
    registers = split_vector(builder, table, 16)
    name = f"llvm.aarch64.neon.tbl{len(registers)}.v{index.type.count}i8"
    return emit_call(builder, name, index.type, *registers, index)


def emit_byte_indices(builder: Any, word_indices: Any) -> Any:
    """Convert 32-bit indices of 32-bit items, each below 64, to the indices of the items' four bytes."""
    count = word_indices.type.count
    first_bytes = builder.mul(word_indices, emit_broadcast(builder, I32(0x04040404), count))
    indices = builder.or_(first_bytes, emit_broadcast(builder, I32(0x03020100), count))
    return builder.bitcast(indices, ir.VectorType(I8, 4 * count))


def emit_item_pointer(context: Any, builder: Any, argument_types: Any, values: Any, count: Any) -> Any:
    """Return the address of `array[start]`, where `values` begins with `array, start`.

    Under NUMBA_BOUNDSCHECK, `count` items are checked.
    """
    array = context.make_array(argument_types[0])(context, builder, values[0])
    start = context.cast(builder, values[1], argument_types[1], types.intp)
    if context.enable_boundscheck:
        for index in (start, builder.add(start, cgutils.intp_t(count - 1))):
            cgutils.do_boundscheck(context, builder, index, array.nitems)
    return builder.gep(array.data, [start])


def emit_load(builder: Any, address: Any, value_type: Any) -> Any:
    return builder.load(builder.bitcast(address, value_type.as_pointer()), align=1, typ=value_type)


def emit_store(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=1)


def split_vector(builder: Any, vector: Any, lanes: int) -> list[Any]:
    return [emit_shuffle(builder, vector, range(i, i + lanes)) for i in range(0, vector.type.count, lanes)]


def concatenate_vectors(builder: Any, parts: list[Any]) -> Any:
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [emit_shuffle(builder, a, range(2 * a.type.count), b) for a, b in pairs]
    return parts[0]
