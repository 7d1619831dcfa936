"""The hash that identifies the levels of a column with `level_type="hashed"`: CatBoost's category hash.

It is the low 32 bits of version 1.0 of Pike and Alakuijala's CityHash64, on the UTF-8 text. The functions on
bytes give the same result with Python's unbounded integers as with uint64, so the engine compiles them.
"""

import reprlib
from numbers import Integral
from typing import Any

import numpy as np

_K0, _K1, _K2, _K3 = 0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F, 0xC949D7C7509E6557
_MIX_MULTIPLIER = 0x9DDFEA08EB382D69


def hash_category(value: object) -> int:
    """Hash text, or an integer or boolean as its decimal text. Raise `ValueError` for any other value."""
    if isinstance(value, Integral | np.bool_):
        value = str(int(value))
    if isinstance(value, str):
        value = value.encode(errors="surrogatepass")
    if not isinstance(value, bytes):
        raise ValueError(
            f"{reprlib.repr(value)} cannot be one of its categories, which are text or integers. "
            "Convert the column as it was converted for training."
        )
    return hash_bytes(value, 0, len(value))


def hash_bytes(data: Any, start: int, stop: int) -> int:
    """Return the unsigned 32-bit hash of `data[start:stop]`, where `data` is `bytes` or a uint8 array."""
    if stop - start <= 16:
        digest = _hash_up_to_16(data, start, stop)
    elif stop - start <= 32:
        digest = _hash_up_to_32(data, start, stop)
    elif stop - start <= 64:
        digest = _hash_up_to_64(data, start, stop)
    else:
        digest = _hash_long(data, start, stop)
    return digest & 0xFFFFFFFF


def convert_to_word(value: int) -> int:
    """Truncate to 64 bits. Compiled, this is a cast to uint64, whose overflow is defined, unlike int64's."""
    return value & 0xFFFFFFFFFFFFFFFF


def _load_word(data: Any, start: int, byte_count: int) -> int:
    word = convert_to_word(0)
    for offset in range(byte_count):
        word = word << 8 | convert_to_word(data[start + byte_count - 1 - offset])
    return word


def _rotate_word(word: int, count: int) -> int:
    return convert_to_word(convert_to_word(word) >> count | word << 64 - count)


def _fold_word(word: int) -> int:
    return word ^ convert_to_word(word) >> 47


def _mix_words(first: int, second: int) -> int:
    return (
        _fold_word((second ^ _fold_word((first ^ second) * _MIX_MULTIPLIER)) * _MIX_MULTIPLIER)
        * _MIX_MULTIPLIER
    )


def _hash_up_to_16(data: Any, start: int, stop: int) -> int:
    length = convert_to_word(stop - start)
    if length > 8:
        last = _load_word(data, stop - 8, 8)
        return _mix_words(_load_word(data, start, 8), _rotate_word(last + length, stop - start)) ^ last
    if length >= 4:
        return _mix_words(length + (_load_word(data, start, 4) << 3), _load_word(data, stop - 4, 4))
    if length:
        head = _load_word(data, start, 1) + (_load_word(data, (start + stop) // 2, 1) << 8)
        return _fold_word(head * _K2 ^ (length + (_load_word(data, stop - 1, 1) << 2)) * _K3) * _K2
    return _K2


def _hash_up_to_32(data: Any, start: int, stop: int) -> int:
    first, second, last = (
        _load_word(data, start, 8) * _K1,
        _load_word(data, start + 8, 8),
        _load_word(data, stop - 8, 8) * _K2,
    )
    return _mix_words(
        _rotate_word(first - second, 43) + _rotate_word(last, 30) + _load_word(data, stop - 16, 8) * _K0,
        first + _rotate_word(second ^ _K3, 20) - last + convert_to_word(stop - start),
    )


def _hash_half(data: Any, start: int, seed: int) -> tuple[int, int]:
    """Hash the 32 bytes at `start`, as one half of a text of 33 to 64 bytes."""
    first = seed + _load_word(data, start, 8)
    second, last = first + _load_word(data, start + 8, 8), _load_word(data, start + 24, 8)
    third = second + _load_word(data, start + 16, 8)
    return third + last, _rotate_word(first + last, 52) + _rotate_word(third, 31) + _rotate_word(
        first, 37
    ) + _rotate_word(second, 7)


def _hash_up_to_64(data: Any, start: int, stop: int) -> int:
    head = _hash_half(data, start, (convert_to_word(stop - start) + _load_word(data, stop - 16, 8)) * _K0)
    tail = _hash_half(data, stop - 32, _load_word(data, start + 16, 8))
    return _fold_word(_fold_word((head[0] + tail[1]) * _K2 + (tail[0] + head[1]) * _K0) * _K0 + head[1]) * _K2


def _hash_block(data: Any, start: int, first_seed: int, second_seed: int) -> tuple[int, int]:
    """Hash the 32 bytes at `start` of a text of over 64 bytes."""
    first, last = first_seed + _load_word(data, start, 8), _load_word(data, start + 24, 8)
    total = first + _load_word(data, start + 8, 8) + _load_word(data, start + 16, 8)
    return total + last, _rotate_word(second_seed + first + last, 21) + _rotate_word(total, 44) + first


def _hash_long(data: Any, start: int, stop: int) -> int:
    length, y = convert_to_word(stop - start), _load_word(data, stop - 16, 8) ^ _K1
    v, w = (
        _hash_block(data, stop - 64, length, y),
        _hash_block(data, stop - 32, length * _K1, _K0),
    )
    z = (_load_word(data, stop - 56, 8) ^ _K0) + _fold_word(v[1]) * _K1
    x, y = _rotate_word(z + _load_word(data, start, 8), 39) * _K1, _rotate_word(y, 33) * _K1
    for block in range(start, stop - 64, 64):
        x = _rotate_word(x + y + v[0] + _load_word(data, block + 16, 8), 37) * _K1 ^ w[1]
        y = _rotate_word(y + v[1] + _load_word(data, block + 48, 8), 42) * _K1 ^ v[0]
        z = _rotate_word(z ^ w[0], 33)
        v = _hash_block(data, block, convert_to_word(v[1] * _K1), x + w[0])
        w = _hash_block(data, block + 32, z + w[1], y)
        x, z = z, x
    return _mix_words(_mix_words(v[0], w[0]) + _fold_word(y) * _K1 + z, _mix_words(v[1], w[1]) + x)


BYTE_FUNCTIONS = (
    *(hash_bytes, _hash_up_to_16, _hash_up_to_32, _hash_up_to_64, _hash_long),
    *(_hash_half, _hash_block, _load_word, _rotate_word, _fold_word, _mix_words),
)
"""The functions that the engine registers with numba as they are."""
