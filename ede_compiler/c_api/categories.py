"""Encodes the text of a category."""

import numpy as np

from ede_compiler.c_api.layout import (
    HASHED_LEVELS,
    MAY_HOLD_REFUSED_CATEGORY,
    NUMERIC_LEVELS,
    REFUSED_FLOAT64_BITS,
    Library,
)
from ede_core.arrays import Array
from ede_engine.native.jit import jit_force_inline, jit_internal
from ede_engine.native.memory import view_array
from ede_engine.text_hash import hash_bytes

_MINUS, _POINT, _ZERO, _NINE = b"-.09"
_MAX_FRACTION_LENGTH = 16
"""A longer decimal fraction may be another spelling of a level's float64 value."""


@jit_internal
def encode_category(library: Library, column_index: int, address: int, length: int) -> float:
    """Return the code of the `length` bytes at `address`: NaN for NULL, and a marked NaN if refused."""
    if not 0 <= column_index < len(library.columns) or length < 0:
        return _refuse_category(library)
    if not address:
        return np.nan
    column, text = library.columns[column_index], view_array(address, length, np.uint8)
    levels = library.levels[column.first_level : column.stop_level]
    if column.kind == HASHED_LEVELS:
        code = _find_level(library, levels, np.int64(hash_bytes(text, 0, length)), text[:0])
    else:
        code = _find_level(library, levels, length, text[:])
    if code < 0 and column.kind == NUMERIC_LEVELS:
        length = _trim_decimal(text)
        if length < 0:
            return _refuse_category(library)
        code = _find_level(library, levels, length, text[:length])
    if code >= 0:
        return code
    return _refuse_category(library) if column.unseen_code < 0 else column.unseen_code


@jit_force_inline
def _refuse_category(library: Library) -> float:
    library.state[MAY_HOLD_REFUSED_CATEGORY] = 1
    return np.int64(REFUSED_FLOAT64_BITS).view(np.float64)


@jit_internal
def _find_level(library: Library, levels: Array, key: int, text: Array) -> int:
    """Return the code of the level with `key` and `text`, or -1."""
    low, high = 0, len(levels)
    while low < high:
        middle = (low + high) // 2
        level = levels[middle]
        difference, index = level.key - key, 0
        while not difference and index < len(text):
            difference = np.int64(library.constants[level.text + index]) - np.int64(text[index])
            index += 1
        if not difference:
            return level.code
        low, high = (middle + 1, high) if difference < 0 else (low, middle)
    return -1


@jit_internal
def _trim_decimal(text: Array) -> int:
    """Return the length of a decimal number without the trailing zeros of its fraction.

    Returns -1 for any other text, such as "+3", "03" or "3e0", which must not pass for an unseen number.
    """
    length, point = len(text), -1
    start = 1 if length and text[0] == _MINUS else 0
    for index in range(start, length):
        if text[index] == _POINT and point < 0 and index > start:
            point = index
        elif not _ZERO <= text[index] <= _NINE:
            return -1
    integer_end = length if point < 0 else point
    if integer_end == start or (text[start] == _ZERO and integer_end > start + 1):
        return -1
    while length > integer_end and (text[length - 1] == _ZERO or text[length - 1] == _POINT):
        length -= 1
    return -1 if length > max(integer_end, _MAX_FRACTION_LENGTH) else length
