"""Interprets a `StepLayout` on tiles of rows, so that an instruction is decoded once per tile.

`ede_core.steps` is the reference.
"""

from typing import Any

import numpy as np

from ede_core.arrays import Array
from ede_engine.native.jit import jit_internal, jit_ir_inline, jit_kernel
from ede_engine.native.memory import call_kernel, copy_floats, get_address, view_array, view_column
from ede_engine.request.instruction_kernels import make_tile
from ede_engine.request.instructions import Opcode, StepLayout
from ede_engine.request.rounding import round_value


@jit_internal
def _round_column(source: Array, target: Array, itemsize: int) -> None:
    if itemsize == 4:
        for i in range(len(target)):
            target[i] = np.float32(source[i])
    else:
        for i in range(len(target)):
            target[i] = round_value(source[i], itemsize)


@jit_ir_inline
def _apply_arithmetic(instruction: Any, x: Array, y: Array) -> int:
    """Return the first row that `reject` rejects, or -1."""
    opcode, operand, upper_operand = instruction.opcode, instruction.operand, instruction.upper_operand
    if opcode <= Opcode.multiply:
        # Multiplying by 1 and adding -0.0 change no value.
        factor, term = (
            operand if opcode == Opcode.multiply else 1.0,
            operand if opcode == Opcode.add else -0.0,
        )
        for i in range(len(y)):
            y[i] = x[i] * factor + term
    elif opcode == Opcode.divide:
        for i in range(len(y)):
            y[i] = x[i] / operand
    elif opcode <= Opcode.maximum:
        sign = 1.0 if opcode == Opcode.minimum else -1.0
        for i in range(len(y)):
            y[i] = x[i] if (sign * x[i] <= sign * operand) | (x[i] != x[i]) else operand
    elif opcode == Opcode.fill:
        for i in range(len(y)):
            y[i] = x[i] if x[i] == x[i] else operand
    elif opcode <= Opcode.equal:
        is_blank, is_strict = opcode == Opcode.blank, opcode == Opcode.greater
        for i in range(len(y)):
            is_inside = (x[i] >= operand) & (x[i] <= upper_operand) & ~(is_strict & (x[i] == operand))
            y[i] = (np.nan if is_inside else x[i]) if is_blank else np.float64(is_inside)
    else:
        for i in range(len(y)):
            y[i] = x[i]
            if operand <= x[i] <= upper_operand or (operand != operand and x[i] != x[i]):
                return i
    return -1


@jit_kernel
def run_steps(
    layout: StepLayout,
    buffer: Array,
    error: Array,
    row_count: int,
    source: int,
    source_row_stride: int,
    source_column_stride: int,
    source_itemsize: int,
    target: int,
    target_row_stride: int,
    target_column_stride: int,
    target_itemsize: int,
) -> int:
    """Compute the rows of the float matrix `target` from those of `source`. An item size of 0 means int64.

    Return 0, or 1 if a check rejects a value. `error` then holds its row and its input column.
    """
    float64_size = np.int64(8)
    for start in range(0, row_count, layout.tile_row_count):
        count = min(layout.tile_row_count, row_count - start)
        tile = make_tile(get_address(buffer), count)
        for slot in range(len(layout.inputs)):
            values = source + start * source_row_stride + layout.inputs[slot] * source_column_stride
            column = tile.address + slot * tile.column_stride
            copy_floats(count, values, source_row_stride, source_itemsize, column, float64_size, float64_size)
        for index in range(len(layout.instructions)):
            instruction = layout.instructions[index]
            is_narrow, is_vector = instruction.itemsize < 8, instruction.opcode >= Opcode.lookup
            if instruction.opcode > Opcode.reject:
                call_kernel(layout.kernels[instruction.opcode], (layout, index, tile.address, count))
            else:
                x, y = view_column(tile, instruction.source), view_column(tile, instruction.target)
                if is_narrow:
                    _round_column(x, y, instruction.itemsize)
                row = _apply_arithmetic(instruction, y if is_narrow else x, y)
                if row >= 0:
                    error[0], error[1] = start + row, instruction.size
                    return 1
            for output in range(instruction.target_count if is_narrow else 0):
                y = view_column(
                    tile, layout.integers[instruction.target + output] if is_vector else instruction.target
                )
                _round_column(y, y, instruction.itemsize)
        for output in range(len(layout.outputs)):
            y = view_column(tile, layout.outputs[output])
            values = target + start * target_row_stride + output * target_column_stride
            if target_itemsize:
                copy_floats(
                    count,
                    get_address(y),
                    float64_size,
                    float64_size,
                    values,
                    target_row_stride,
                    target_itemsize,
                )
            else:
                for i in range(count):
                    view_array(values + i * target_row_stride, 1, np.int64)[0] = y[i]
    return 0
