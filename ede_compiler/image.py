"""Serialises a graph of `NativeStruct`s into a relocatable image of one context.

Every struct's table and every writable array lies in the context's memory block. Read-only arrays are
constants, which all contexts and variants share. The exception is a large array that is nearly all zeros:
only its non-zero words are stored, and each context expands them.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ede_compiler.c_api.layout import ALIGNMENT, CONSTANTS_BASE, CONTEXT_BASE, KERNEL_BASE
from ede_core.arrays import Array
from ede_engine.native.structs import KernelReference, NativeStruct

_ENTRY_SIZE = 16
"""A struct's table has two 64-bit words per field: the value or address, and the length."""
_MIN_SPARSE_BYTES, _MAX_SPARSE_DENSITY = 2**16, 0.125


@dataclass
class VariantImage:
    """What `create_context` needs to build a context for one CPU variant.

    copies: (offset, data, is_sparse) for each part of the block that does not start as zeros.
    relocations: (offset, base, target) for each pointer. The target is an offset in the block, an index into
        `constants`, or a kernel's symbol.
    objects: the ELF object that defines each symbol.
    api_symbols: the symbol of each function in `c_api`. Only the baseline variant has them.
    """

    context_size: int = 0
    constants: list[bytes] = field(default_factory=list)
    copies: list[tuple[int, bytes, bool]] = field(default_factory=list)
    relocations: list[tuple[int, int, Any]] = field(default_factory=list)
    objects: dict[str, bytes] = field(default_factory=dict)
    api_symbols: dict[str, str] = field(default_factory=dict)


class ImageWriter:
    """Writes `image`. A struct or an array that several fields refer to is written once.

    is_writable: whether kernels write to the arrays of a struct's record.
    get_symbol: returns the symbol of a kernel.
    """

    def __init__(
        self, is_writable: Callable[[Any], bool], get_symbol: Callable[[KernelReference], str]
    ) -> None:
        self.image = VariantImage()
        self._is_writable, self._get_symbol = is_writable, get_symbol
        self._struct_offsets: dict[int, int] = {}
        self._array_targets: dict[tuple[int, int], tuple[int, int]] = {}
        self._constant_indices: dict[bytes, int] = {}

    def write_struct(self, struct: NativeStruct) -> int:
        """Write `struct` and everything that it refers to, and return its offset. The first has offset 0."""
        if id(struct) not in self._struct_offsets:
            offset = self._struct_offsets[id(struct)] = self._allocate_bytes(_ENTRY_SIZE * len(struct.record))
            table = np.zeros((len(struct.record), 2), np.int64)
            for index, value in enumerate(struct.record):
                table[index, 1] = len(value) if isinstance(value, np.ndarray) or type(value) is tuple else 0
                table[index, 0] = self._write_field(offset + _ENTRY_SIZE * index, value, struct.record)
            self.image.copies.append((offset, table.tobytes(), False))
        return self._struct_offsets[id(struct)]

    def _write_field(self, offset: int, value: Any, record: Any) -> int:
        """Return the integer that belongs at `offset`, or 0 after adding a relocation for a pointer."""
        target: tuple[int, Any]
        if isinstance(value, np.ndarray):
            target = self._write_array(value, self._is_writable(record))
        elif isinstance(value, NativeStruct):
            target = CONTEXT_BASE, self.write_struct(value)
        elif isinstance(value, KernelReference):
            target = KERNEL_BASE, self._get_symbol(value)
        elif isinstance(value, tuple):
            target = CONTEXT_BASE, self._allocate_bytes(8 * len(value))
            for index, item in enumerate(value):
                self._write_field(target[1] + 8 * index, item, record)
        else:
            return int(value or 0)
        self.image.relocations.append((offset, target[0], target[1]))
        return 0

    def _write_array(self, array: Array, is_writable: bool) -> tuple[int, int]:
        key = array.ctypes.data, array.nbytes
        if key not in self._array_targets:
            sparse_data = _encode_sparse_words(array)
            if is_writable or sparse_data is not None:
                offset = self._allocate_bytes(array.nbytes)
                if data := array.tobytes().rstrip(b"\0") if sparse_data is None else sparse_data:
                    self.image.copies.append((offset, data, sparse_data is not None))
                self._array_targets[key] = CONTEXT_BASE, offset
            else:
                index = self._constant_indices.setdefault(data := array.tobytes(), len(self.image.constants))
                if index == len(self.image.constants):
                    self.image.constants.append(data)
                self._array_targets[key] = CONSTANTS_BASE, index
        return self._array_targets[key]

    def _allocate_bytes(self, size: int) -> int:
        offset = self.image.context_size
        self.image.context_size += size + -size % ALIGNMENT
        return offset


def _encode_sparse_words(array: Array) -> bytes | None:
    """Return the (index, value) pairs of the non-zero 32-bit words, or None if `array` is small or dense."""
    if array.nbytes < _MIN_SPARSE_BYTES or array.nbytes % 4:
        return None
    words = array.view(np.uint8).view(np.uint32)
    if np.count_nonzero(words) > _MAX_SPARSE_DENSITY * len(words):
        return None
    indices = np.flatnonzero(words)
    return np.column_stack([indices.astype(np.uint32), words[indices]]).tobytes()
