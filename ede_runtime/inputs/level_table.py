"""A hash table from the bytes of a level to its code, probed directly on Arrow and NumPy buffers.

A key is padded to a whole number of 32-byte blocks with 0xFF, which occurs in no UTF-8 text. Each block is
hashed and compared as one vector, so a look-up has no branch that depends on the key's length.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ede_core.arrays import Array
from ede_engine.native.jit import jit_kernel

NOT_FOUND = -1.0
MAX_KEY_BYTES = 127
"""Every slot is as wide as the longest key, so a column with longer levels uses a `dict` instead."""

_BLOCK_BYTES = 32
_MAX_SLOT_BYTES = MAX_KEY_BYTES + 1
_PADDING = np.repeat(np.array([0, 255], np.uint8), _MAX_SLOT_BYTES)
"""The slice that starts at `_MAX_SLOT_BYTES - length` is the mask that pads a key of that length."""
_HASH_MULTIPLIER = 0x1E3779B97F4A7C15

_I8, _I64 = ir.IntType(8), ir.IntType(64)
_BLOCK_TYPE = ir.VectorType(_I64, _BLOCK_BYTES // 8)


class LevelTable:
    """Maps each of the distinct `keys` to its index, with open addressing."""

    def __init__(self, keys: Sequence[bytes]) -> None:
        block_count = max(map(len, keys), default=0) // _BLOCK_BYTES + 1
        # A low load factor avoids mispredicted branches, but costs cache misses in a large table.
        slot_count = 1 << ((32 if len(keys) < 128 else 2) * len(keys) + 1).bit_length()
        self._keys = np.zeros((slot_count, block_count * _BLOCK_BYTES), np.uint8)
        self._codes = np.full(slot_count, NOT_FOUND, np.float32)
        offsets = np.cumsum([0, *map(len, keys)], dtype=np.int64)
        data = np.frombuffer(b"".join(keys), np.uint8)
        buffers = (0, offsets.ctypes.data, 8, data.ctypes.data, len(data), 0)
        _find_codes(self._keys, self._codes, *buffers, 0.0, True, np.empty(len(keys), np.float32))

    def find_strings(self, strings: Any, offset_size: int, null_code: float, codes: Array) -> int:
        """Fill float32 `codes` from an Arrow `string` or `large_string` array (`offset_size` 4 or 8).

        Returns the index in `codes` of the first `NOT_FOUND`, or -1.
        """
        validity, offsets, data = strings.buffers()
        return _find_codes(
            self._keys,
            self._codes,
            0 if validity is None else validity.address,
            offsets.address,
            offset_size,
            0 if data is None else data.address,
            0 if data is None else data.size,
            strings.offset,
            null_code,
            False,
            codes,
        )

    def find_numbers(self, values: Array, codes: Array) -> int:
        """Like `find_strings`, for a contiguous float64 array and keys of 8 bytes."""
        buffers = (0, 0, 0, values.ctypes.data, values.nbytes, 0)
        return _find_codes(self._keys, self._codes, *buffers, 0.0, False, codes)


def warm_up_level_table() -> None:
    """Compile or load the kernel, which has one signature."""
    LevelTable([])


def _emit_load(builder: Any, address: Any, value_type: Any) -> Any:
    return builder.load(builder.inttoptr(address, value_type.as_pointer()), align=1)


def _emit_padded_block(builder: Any, address: Any, padding_address: Any) -> Any:
    return builder.or_(
        _emit_load(builder, address, _BLOCK_TYPE), _emit_load(builder, padding_address, _BLOCK_TYPE)
    )


def _emit_reduction(builder: Any, operation: str, block: Any) -> Any:
    name = f"llvm.vector.reduce.{operation}.v{_BLOCK_TYPE.count}i64"
    function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(_I64, [_BLOCK_TYPE]), name)
    return builder.call(function, [block])


@intrinsic(prefer_literal=True)
def _load_unsigned(typing_context: Any, address: Any, bit_count: Any) -> Any:
    """Load an unaligned integer of `bit_count` bits, zero-extended to int64."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.zext(_emit_load(builder, arguments[0], ir.IntType(bit_count.literal_value)), _I64)

    return types.int64(types.int64, bit_count), emit


@intrinsic
def _hash_block(typing_context: Any, address: Any, padding_address: Any) -> Any:
    """Return a weighted sum of the eight 32-bit words of a padded block."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        block = _emit_padded_block(builder, *arguments)
        weights = [pow(_HASH_MULTIPLIER, power, 2**32) for power in range(1, 9)]
        low = builder.mul(builder.and_(block, _BLOCK_TYPE([2**32 - 1] * 4)), _BLOCK_TYPE(weights[:4]))
        high = builder.mul(builder.lshr(block, _BLOCK_TYPE([32] * 4)), _BLOCK_TYPE(weights[4:]))
        return _emit_reduction(builder, "add", builder.add(low, high))

    return types.int64(types.int64, types.int64), emit


@intrinsic
def _is_block_equal(typing_context: Any, address: Any, padding_address: Any, slot_address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        block = _emit_padded_block(builder, *arguments[:2])
        difference = builder.xor(block, _emit_load(builder, arguments[2], _BLOCK_TYPE))
        return builder.icmp_unsigned("==", _emit_reduction(builder, "or", difference), _I64(0))

    return types.boolean(types.int64, types.int64, types.int64), emit


@intrinsic
def _copy_to_stack(typing_context: Any, address: Any, byte_count: Any) -> Any:
    """Copy bytes into a buffer of `_MAX_SLOT_BYTES` on the caller's stack, and return its address."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        buffer = cgutils.alloca_once(builder, _I8, _MAX_SLOT_BYTES)
        cgutils.memset(builder, buffer, _I64(_MAX_SLOT_BYTES), 0)
        cgutils.raw_memcpy(
            builder, buffer, builder.inttoptr(arguments[0], cgutils.voidptr_t), arguments[1], 1
        )
        return builder.ptrtoint(buffer, _I64)

    return types.int64(types.int64, types.int64), emit


@jit_kernel
def _find_codes(
    slot_keys: Array,
    slot_codes: Array,
    validity_address: int,
    offsets_address: int,
    offset_size: int,
    data_address: int,
    data_size: int,
    first_row: int,
    null_code: float,
    insert: bool,
    codes: Array,
) -> int:
    """Look up `len(codes)` keys in Arrow's variable-size binary layout; `insert` adds them instead.

    offset_size: 4 or 8 bytes; or 0 if there are no offsets and every key has 8 bytes.
    """
    slot_mask, slot_bytes = len(slot_codes) - 1, slot_keys.shape[1]
    keys_address, first_miss = np.int64(slot_keys.ctypes.data), -1
    for index in range(len(codes)):
        row = first_row + index
        if validity_address and not _load_unsigned(validity_address + (row >> 3), 8) >> (row & 7) & 1:
            codes[index] = null_code
            continue
        offset_address = offsets_address + row * offset_size
        if offset_size == 8:
            start, stop = _load_unsigned(offset_address, 64), _load_unsigned(offset_address + 8, 64)
        elif offset_size == 4:
            start, stop = _load_unsigned(offset_address, 32), _load_unsigned(offset_address + 4, 32)
        else:
            start, stop = 8 * row, 8 * row + 8
        # A longer value has no padding within the slot's width, so it equals no key.
        address, length = data_address + start, min(stop - start, slot_bytes)
        if start + slot_bytes > data_size:  # whole blocks would extend beyond the buffer
            address = _copy_to_stack(address, length)
        padding = np.int64(_PADDING.ctypes.data) + _MAX_SLOT_BYTES - length

        digest, block = _hash_block(address, padding), _BLOCK_BYTES
        while block < slot_bytes:
            digest = digest * _HASH_MULTIPLIER + _hash_block(address + block, padding + block)
            block += _BLOCK_BYTES
        slot = ((digest ^ (digest >> 32)) * _HASH_MULTIPLIER >> 36) & slot_mask
        while slot_codes[slot] >= 0:
            slot_address, block = keys_address + slot * slot_bytes, 0
            while _is_block_equal(address + block, padding + block, slot_address + block):
                block += _BLOCK_BYTES
                if block == slot_bytes:
                    break
            if block == slot_bytes:
                break
            slot = (slot + 1) & slot_mask
        else:
            if insert:
                slot_codes[slot] = index
                for byte in range(slot_bytes):
                    slot_keys[slot, byte] = _load_unsigned(address + byte, 8) if byte < length else 255
            elif first_miss < 0:
                first_miss = index
        codes[index] = slot_codes[slot]
    return first_miss
