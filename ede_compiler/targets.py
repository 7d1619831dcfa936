"""The platforms that a library can be compiled for, and the CPU variants of each."""

import platform
import sys
from dataclasses import dataclass

from ede_core.errors import InputError
from ede_core.names import format_list


@dataclass(frozen=True)
class CpuVariant:
    """One compilation of the kernels. `cpu` and `features` are LLVM's names.

    required_bits: the bits that must be set in each CPU feature word that `select_variant` reads.
    """

    name: str
    triple: str
    cpu: str
    features: str = ""
    required_bits: tuple[int, ...] = (0, 0, 0, 0, 0)


def _combine_bits(*bit_indices: int) -> int:
    return sum(1 << index for index in bit_indices)


_X86_64, _AARCH64 = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
# CPUID leaf 1, ECX: SSE3, SSSE3, FMA, CMPXCHG16B, SSE4.1, SSE4.2, MOVBE, POPCNT, XSAVE, OSXSAVE, AVX, F16C.
_V3_BASIC = _combine_bits(0, 9, 12, 13, 19, 20, 22, 23, 26, 27, 28, 29)
_V3_STRUCTURED = _combine_bits(3, 5, 8)  # Leaf 7, EBX: BMI1, AVX2, BMI2.
_V3_EXTENDED = _combine_bits(0, 5)  # Leaf 0x80000001, ECX: LAHF, LZCNT.
_V4_STRUCTURED = _V3_STRUCTURED | _combine_bits(16, 17, 28, 30, 31)  # AVX-512 F, DQ, CD, BW, VL.
_VBMI = _combine_bits(1, 6)  # Leaf 7, ECX: VBMI, VBMI2.
_YMM_STATE, _ZMM_STATE = 0x06, 0xE6  # XCR0: the registers that the operating system saves.

TARGETS = {
    "x86_64-linux": (
        CpuVariant("baseline", _X86_64, "x86-64"),
        CpuVariant(
            "avx2", _X86_64, "x86-64-v3", "+avx2", (_V3_BASIC, _V3_STRUCTURED, 0, _V3_EXTENDED, _YMM_STATE)
        ),
        CpuVariant(
            "avx512",
            _X86_64,
            "x86-64-v4",
            "+avx2,+avx512f,+avx512bw,+avx512vbmi,+avx512vbmi2",
            (_V3_BASIC, _V4_STRUCTURED, _VBMI, _V3_EXTENDED, _ZMM_STATE),
        ),
    ),
    "aarch64-linux": (CpuVariant("neon", _AARCH64, "generic", "+neon"),),
}
"""Each target's variants, slowest first. The first runs on every CPU of the target."""

_MACHINE_ALIASES = {"amd64": "x86_64", "arm64": "aarch64"}


def resolve_target(target: str | None) -> str:
    """Validate `target`. None means Linux on this machine's architecture."""
    target = _get_host_architecture() + "-linux" if target is None else target
    if not isinstance(target, str) or target not in TARGETS:
        raise InputError(f"target must be one of {format_list([*TARGETS])}, not {target!r}.")
    return target


def is_host_target(target: str) -> bool:
    """Return whether this machine can load a library for `target`."""
    return target == f"{_get_host_architecture()}-{sys.platform}"


def _get_host_architecture() -> str:
    machine = platform.machine().lower()
    return _MACHINE_ALIASES.get(machine, machine)
