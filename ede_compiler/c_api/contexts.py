"""Selects the CPU variant when the library loads, and creates contexts for it."""

import numpy as np

from ede_compiler.c_api.layout import (
    ALIGNMENT,
    CONSTANTS_BASE,
    CONTEXT_BASE,
    SELECTED_VARIANT,
    Context,
    Library,
    Text,
)
from ede_compiler.c_api.memory import call_c_function, get_struct_address
from ede_engine.native.jit import jit_force_inline, jit_internal
from ede_engine.native.memory import get_address, view_array

_EXTENDED_LEAF = 0x80000001
_OSXSAVE_BIT = 1 << 27
_LOW_HALF = 0xFFFFFFFF


@jit_force_inline
def get_text(library: Library, text: Text) -> int:
    """Return the address of a NUL-terminated string."""
    return get_address(library.constants) + library.texts[text.value]


@jit_internal
def select_variant(library: Library) -> int:
    """Select the fastest x86 variant that the CPU supports, up to the one that the environment names."""
    basic = call_c_function("ede_read_cpuid", (1,)) >> 32
    if not basic & _OSXSAVE_BIT:  # Every CPU with XSAVE has the other leaves, and XGETBV.
        return 0
    structured = call_c_function("ede_read_cpuid", (7,))
    extended = call_c_function("ede_read_cpuid", (_EXTENDED_LEAF,)) >> 32
    words = basic, structured, structured >> 32, extended, call_c_function("ede_read_xcr0", (0,))
    limit = call_c_function("getenv", (get_text(library, Text.VARIANT_VARIABLE),))
    for index in range(len(library.variants)):
        for word_index in range(len(words)):
            if library.required_cpu_bits[index * len(words) + word_index] & ~words[word_index]:
                return 0
        library.state[SELECTED_VARIANT] = index
        if limit and not call_c_function("strcmp", (limit, get_cpu_variant(library))) & _LOW_HALF:
            break
    return 0


@jit_internal
def get_cpu_variant(library: Library) -> int:
    return get_address(library.constants) + library.variants[library.state[SELECTED_VARIANT]].name


@jit_internal
def create_context(library: Library) -> int:
    """Allocate a zeroed block, copy the non-zero initial values into it, and fill in its pointers."""
    variant, constants = library.variants[library.state[SELECTED_VARIANT]], get_address(library.constants)
    allocation = call_c_function("calloc", (variant.context_size + 2 * ALIGNMENT, 1))
    if not allocation:
        return 0
    context = (allocation + 2 * ALIGNMENT) & -ALIGNMENT
    view_array(context - 8, 1, np.int64)[0] = allocation
    for copy in library.copies[variant.first_copy : variant.stop_copy]:
        target, source = context + copy.offset, constants + copy.source
        if copy.is_sparse:
            pairs = view_array(source, copy.size // 4, np.uint32)
            for index in range(0, len(pairs), 2):
                view_array(target + 4 * np.int64(pairs[index]), 1, np.uint32)[0] = pairs[index + 1]
        else:
            call_c_function("memcpy", (target, source, copy.size))
    for relocation in library.relocations[variant.first_relocation : variant.stop_relocation]:
        if relocation.base == CONTEXT_BASE:
            address = context + relocation.addend
        elif relocation.base == CONSTANTS_BASE:
            address = constants + relocation.addend
        else:
            address = library.kernel_addresses[relocation.addend]
        view_array(context + relocation.offset, 1, np.int64)[0] = address
    return context


@jit_internal
def free_context(library: Library, context: Context) -> int:
    if get_struct_address(context):
        call_c_function("free", (view_array(get_struct_address(context) - 8, 1, np.int64)[0],))
    return 0
