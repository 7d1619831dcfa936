"""The instruction format into which steps are assembled."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from ede_core.arrays import Array
from ede_engine.native.structs import KernelReference

HASH_MULTIPLIER = 0x9E3779B97F4A7C15


class Opcode(IntEnum):
    """Members are named after the operations of steps. The interpreter dispatches on ranges of values."""

    # Arithmetic, which the interpreter runs itself. `blank` and `reject` apply to a range of values.
    copy = 0
    add = 1
    multiply = 2
    divide = 3
    minimum = 4
    maximum = 5
    fill = 6
    blank = 7
    greater = 8
    equal = 9
    reject = 10
    # Elementwise functions.
    power = 11
    exp = 12
    expm1 = 13
    log = 14
    log1p = 15
    sigmoid = 16
    logit = 17
    probit = 18
    signed_square = 19
    normal_cdf = 20
    # Vector operations.
    lookup = 21
    direct_lookup = 22
    piecewise = 23
    interpolate = 24
    linear = 25
    softmax = 26
    normalize = 27
    argmax = 28
    sort = 29


FUNCTIONS = tuple(opcode.name for opcode in Opcode if Opcode.reject < opcode < Opcode.lookup)

INSTRUCTION = np.dtype(
    [
        ("opcode", np.int64),
        ("itemsize", np.int64),  # of the precision: 2, 4 or 8
        ("source", np.int64),  # a slot; for a vector operation, the offset of its slots in `integers`
        ("target", np.int64),  # likewise
        ("operand", np.float64),
        ("upper_operand", np.float64),
        ("size", np.int64),  # the number of points or hash buckets; for `reject`, the input column to name
        ("source_count", np.int64),
        ("target_count", np.int64),
        ("float_start", np.int64),  # the offset of the step's constants in `floats`
        ("integer_start", np.int64),  # and in `integers`
    ]
)


class StepLayout(NamedTuple):
    """A program of instructions. The slots after its own `slot_count` are temporary columns."""

    inputs: Array  # the column of the input matrix that each of the first slots is loaded from
    outputs: Array  # the slot that each column of the result is stored from
    instructions: Array
    kernels: tuple[KernelReference | None, ...]  # by opcode
    floats: Array
    integers: Array
    slot_count: int
    tile_row_count: int
    buffer_length: int  # of the float64 buffer that `run_steps` needs
