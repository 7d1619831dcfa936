"""Compiles `ede_core.text_hash`. After this import, any kernel can call `hash_bytes`."""

from typing import Any

import numpy as np
from numba.extending import overload, register_jitable

from ede_core.arrays import Array
from ede_core.text_hash import BYTE_FUNCTIONS, convert_to_word, hash_bytes
from ede_engine.native.jit import jit_kernel

for _function in BYTE_FUNCTIONS:
    register_jitable(_nrt=False, forceinline=True, error_model="numpy")(_function)


@overload(convert_to_word, jit_options={"_nrt": False, "forceinline": True}, strict=False)
def _compile_convert_to_word(value: Any) -> Any:
    return lambda value: np.uint64(value)


@jit_kernel
def hash_strings(data: Array, offsets: Array, hashes: Array) -> None:
    """Fill float64 `hashes` from the strings `data[offsets[i] : offsets[i + 1]]` of a uint8 array."""
    for index in range(len(hashes)):
        hashes[index] = hash_bytes(data, offsets[index], offsets[index + 1])


def warm_up_text_hash() -> None:
    """Compile or load `hash_strings` for a read-only buffer, which is what its caller passes."""
    hash_strings(np.frombuffer(b"", np.uint8), np.zeros(1, np.int64), np.empty(0))
