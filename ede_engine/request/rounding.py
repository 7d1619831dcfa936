"""Rounds float64 values to a narrower precision, which is given by its item size: 2, 4 or 8."""

import math

import numpy as np

from ede_engine.native.jit import jit_force_inline, jit_internal

_MAX_FLOAT16 = 65504.0


@jit_internal
def _round_to_float16(value: float) -> float:
    if not abs(value) < 2 * _MAX_FLOAT16:
        return value * np.inf
    unit = 2.0**-24
    while abs(value) >= 2048 * unit:
        unit *= 2
    rounded = value + 1.5 * 2.0**52 * unit - 1.5 * 2.0**52 * unit
    return math.copysign(rounded if abs(rounded) <= _MAX_FLOAT16 else np.inf, value)


@jit_force_inline
def round_value(value: float, itemsize: int) -> float:
    if itemsize == 8:
        return value
    return np.float64(np.float32(value)) if itemsize == 4 else _round_to_float16(value)
