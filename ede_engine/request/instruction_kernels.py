"""The kernels of the instructions that are not plain arithmetic. Each is compiled only if a model uses it.

All take a `StepLayout`, the index of an instruction, and the address and the row count of a tile. The
interpreter rounds their results to the instruction's precision.
"""

import math
from typing import Any

import numpy as np

from ede_engine.native.jit import jit_force_inline, jit_kernel
from ede_engine.native.memory import Matrix, get_address, view_array, view_column
from ede_engine.request.instructions import HASH_MULTIPLIER, Opcode, StepLayout
from ede_engine.request.rounding import round_value
from ede_engine.simd.vectors import disable_unrolling


@jit_force_inline
def make_tile(address: int, row_count: int) -> Matrix:
    """A tile holds each slot as a contiguous float64 column. Its column count is not used."""
    return Matrix(address, row_count, np.int64(0), np.int64(8), 8 * row_count, np.int64(8))


@jit_force_inline
def _compute_probit(p: float) -> float:
    """The inverse of the normal distribution function, by Halley's method from its asymptotic expansion."""
    tail = min(p, 1 - p)
    if not tail > 0 or p == 0.5:
        return 0.0 if p == 0.5 else math.copysign(np.inf, p - 0.5) if tail == 0 else np.nan
    square = -2 * math.log(2 * tail)
    x = -math.sqrt(square - math.log1p(square))
    for _ in range(4):
        ratio = (math.erfc(-x * math.sqrt(0.5)) / 2 - tail) * math.sqrt(2 * math.pi) * math.exp(x * x / 2)
        x -= ratio / (1 + x * ratio / 2) if abs(ratio) < np.inf else 0.0
    return x if p < 0.5 else -x


@jit_force_inline
def _compute_function(opcode: int, x: float, operand: float, itemsize: int) -> float:
    if opcode == Opcode.sigmoid:
        return 1 / round_value(1 + round_value(math.exp(-x), itemsize), itemsize)
    if opcode == Opcode.exp:
        return math.exp(x)
    if opcode == Opcode.logit:
        return math.log(round_value(x / round_value(1 - x, itemsize), itemsize))
    if opcode == Opcode.log:
        return math.log(x)
    if opcode == Opcode.log1p:
        return math.log1p(x)
    if opcode == Opcode.expm1:
        return math.expm1(x)
    if opcode == Opcode.normal_cdf:
        return math.erfc(x * -math.sqrt(0.5)) / 2
    if opcode == Opcode.probit:
        return _compute_probit(x)
    return math.pow(x, operand) if opcode == Opcode.power else x * abs(x)


@jit_kernel
def apply_function(layout: StepLayout, index: int, address: int, row_count: int) -> None:
    disable_unrolling()
    instruction, tile = layout.instructions[index], make_tile(address, row_count)
    x, y = view_column(tile, instruction.source), view_column(tile, instruction.target)
    opcode, operand, itemsize = instruction.opcode, instruction.operand, instruction.itemsize
    for i in range(row_count):
        y[i] = _compute_function(opcode, round_value(x[i], itemsize), operand, itemsize)


@jit_kernel
def apply_lookup(layout: StepLayout, index: int, address: int, row_count: int) -> None:
    """The integers are the key count, any multipliers, and the hash table. `operand` is 1 if hashed."""
    disable_unrolling()
    instruction, tile = layout.instructions[index], make_tile(address, row_count)
    header, is_hashed = layout.integers[instruction.integer_start :], instruction.operand != 0
    unknown_entry, buckets = header[0], header[1 + is_hashed * instruction.source_count :]
    nan_line, key_line = view_column(tile, layout.slot_count), view_column(tile, layout.slot_count + 1)
    keys = view_array(get_address(key_line), row_count, np.int64)
    for term in range(instruction.source_count):
        x = view_column(tile, layout.integers[instruction.source + term])
        for i in range(row_count):
            value = round_value(x[i], instruction.itemsize)
            nan_line[i] = value if term == 0 or value != value else nan_line[i]
            if is_hashed:
                integer = np.int64(min(value, 2.0**62) if value > -(2.0**62) else -(2.0**62))
                keys[i] = (keys[i] if term else 0) + header[1 + term] * integer
            else:
                key_line[i] = value + 0.0  # the key is the value's bits, with -0.0 as 0.0
    for i in range(row_count):
        bits = np.uint64(keys[i])
        mixed = (bits ^ bits >> np.uint64(32)) * np.uint64(HASH_MULTIPLIER) >> np.uint64(32)
        bucket = 2 * (np.int64(mixed) & instruction.size - 1)
        while buckets[np.uint64(bucket)] != keys[i] and buckets[np.uint64(bucket + 1)] != unknown_entry:
            bucket += 2
        entry = buckets[np.uint64(bucket + 1)] if nan_line[i] == nan_line[i] else unknown_entry + 1
        keys[i] = instruction.float_start + entry * instruction.target_count
    for output in range(instruction.target_count):
        y = view_column(tile, layout.integers[instruction.target + output])
        for i in range(row_count):
            y[i] = layout.floats[np.uint64(keys[i] + output)]


@jit_kernel
def apply_direct_lookup(layout: StepLayout, index: int, address: int, row_count: int) -> None:
    """A look-up of one value whose keys are 0 to `size` - 1, such as category codes."""
    disable_unrolling()
    instruction, tile = layout.instructions[index], make_tile(address, row_count)
    x, size, width = (
        view_column(tile, layout.integers[instruction.source]),
        instruction.size,
        instruction.target_count,
    )
    offsets = view_array(get_address(view_column(tile, layout.slot_count)), row_count, np.uint64)
    for i in range(row_count):
        value = round_value(x[i], instruction.itemsize)
        entry = np.int64(value if 0 <= value < size else size)
        offsets[i] = instruction.float_start + width * (entry if entry == value else size + (value != value))
    for output in range(width):
        y, table = view_column(tile, layout.integers[instruction.target + output]), layout.floats[output:]
        for i in range(row_count):
            y[i] = table[offsets[i]]


@jit_force_inline
def _find_segments(layout: StepLayout, instruction: Any, tile: Matrix, x: Any, is_inclusive: bool) -> Any:
    """Round `x` into the first temporary column, and count the points below each value in the second.

    The binary searches of all rows advance together, so that their loads overlap.
    """
    values, points = view_column(tile, layout.slot_count), layout.floats[instruction.float_start :]
    counts = view_array(get_address(view_column(tile, layout.slot_count + 1)), len(x), np.uint64)
    for i in range(len(x)):
        values[i], counts[i] = round_value(x[i], instruction.itemsize), 0
    width = instruction.size + 1
    while width > 1:
        half = np.uint64(width >> 1)
        for i in range(len(x)):
            point = points[counts[i] + half - np.uint64(1)]
            counts[i] += half * np.uint64(point <= values[i] if is_inclusive else point < values[i])
        width -= width >> 1


@jit_kernel
def apply_piecewise(layout: StepLayout, index: int, address: int, row_count: int) -> None:
    """The floats are `size` edges, and then the values."""
    disable_unrolling()
    instruction, tile = layout.instructions[index], make_tile(address, row_count)
    x, y = (
        view_column(tile, layout.integers[instruction.source]),
        view_column(tile, layout.integers[instruction.target]),
    )
    _find_segments(layout, instruction, tile, x, False)
    counts = view_array(get_address(view_column(tile, layout.slot_count + 1)), row_count, np.uint64)
    table, nan_entry = (
        layout.floats[instruction.float_start + instruction.size :],
        np.uint64(instruction.size + 1),
    )
    for i in range(row_count):
        y[i] = table[counts[i] if x[i] == x[i] else nan_entry]


@jit_kernel
def apply_interpolation(layout: StepLayout, index: int, address: int, row_count: int) -> None:
    """The floats are `size` values of x, and then those of y. `operand` is `weights_endpoints`."""
    disable_unrolling()
    instruction, tile = layout.instructions[index], make_tile(address, row_count)
    size, itemsize, values = instruction.size, instruction.itemsize, view_column(tile, layout.slot_count)
    xs, ys = layout.floats[instruction.float_start :], layout.floats[instruction.float_start + size :]
    counts = view_array(get_address(view_column(tile, layout.slot_count + 1)), row_count, np.int64)
    for feature in range(instruction.source_count):
        _find_segments(
            layout, instruction, tile, view_column(tile, layout.integers[instruction.source + feature]), True
        )
        y = view_column(tile, layout.integers[instruction.target + feature])
        for i in range(row_count):
            x, low = values[i], max(counts[i] - 1, 0)
            if x != x or x <= xs[low] or low == size - 1:
                y[i] = ys[low] if x == x else x
            elif instruction.operand:
                span = round_value(xs[low + 1] - xs[low], itemsize)
                upper = round_value(round_value(x - xs[low], itemsize) / span, itemsize) * ys[low + 1]
                lower = round_value(round_value(xs[low + 1] - x, itemsize) / span, itemsize) * ys[low]
                y[i] = round_value(upper, itemsize) + round_value(lower, itemsize)
            else:
                y[i] = (ys[low + 1] - ys[low]) / (xs[low + 1] - xs[low]) * (x - xs[low]) + ys[low]


@jit_kernel
def apply_linear(layout: StepLayout, index: int, address: int, row_count: int) -> None:
    """The floats are the weights, and then the biases."""
    instruction, tile = layout.instructions[index], make_tile(address, row_count)
    weights, itemsize, width = (
        layout.floats[instruction.float_start :],
        instruction.itemsize,
        instruction.source_count,
    )
    for output in range(instruction.target_count):
        sums = view_column(tile, layout.slot_count + output)
        for i in range(row_count):
            sums[i] = 0
        for term in range(width):
            x, weight = (
                view_column(tile, layout.integers[instruction.source + term]),
                weights[output * width + term],
            )
            if weight != 0 and itemsize == 8:
                for i in range(row_count):
                    sums[i] += weight * x[i]
            elif weight != 0:
                for i in range(row_count):
                    sums[i] += weight * round_value(x[i], itemsize)
    for output in range(instruction.target_count):
        sums = view_column(tile, layout.slot_count + output)
        y, bias = (
            view_column(tile, layout.integers[instruction.target + output]),
            weights[instruction.target_count * width + output],
        )
        for i in range(row_count):
            y[i] = sums[i] + bias


@jit_kernel
def apply_reduction(layout: StepLayout, index: int, address: int, row_count: int) -> None:
    """`softmax`, `normalize` or `argmax`. `operand` is the fallback for a sum of 0."""
    disable_unrolling()
    instruction, tile = layout.instructions[index], make_tile(address, row_count)
    opcode, itemsize = instruction.opcode, instruction.itemsize
    sources, targets = layout.integers[instruction.source :], layout.integers[instruction.target :]
    maxima, results = view_column(tile, layout.slot_count), view_column(tile, layout.slot_count + 1)
    for term in range(0 if opcode == Opcode.normalize else instruction.source_count):
        x = view_column(tile, sources[term])
        for i in range(row_count):
            value = round_value(x[i], itemsize)
            is_larger = (term == 0) | (value > maxima[i]) | ((value != value) & (maxima[i] == maxima[i]))
            maxima[i], results[i] = value if is_larger else maxima[i], term if is_larger else results[i]
    for term in range(instruction.target_count):
        x, y = view_column(tile, sources[term]), view_column(tile, targets[term])
        for i in range(row_count):
            value = results[i] if opcode == Opcode.argmax else round_value(x[i], itemsize)
            if opcode == Opcode.softmax:
                value = round_value(math.exp(round_value(value - maxima[i], itemsize)), itemsize)
            y[i], results[i] = value, value + (results[i] if term else 0.0)
    for term in range(0 if opcode == Opcode.argmax else instruction.target_count):
        y = view_column(tile, targets[term])
        for i in range(row_count):
            y[i] = instruction.operand if results[i] == 0 else y[i] / round_value(results[i], itemsize)


@jit_kernel
def apply_sort(layout: StepLayout, index: int, address: int, row_count: int) -> None:
    """An insertion sort with NaN last. Its input, a model's quantiles, is short and nearly sorted."""
    disable_unrolling()
    instruction, tile = layout.instructions[index], make_tile(address, row_count)
    sources, targets = layout.integers[instruction.source :], layout.integers[instruction.target :]
    for i in range(row_count):
        for term in range(instruction.source_count):
            value, rank = view_column(tile, sources[term])[i], term
            while rank and value == value and not view_column(tile, targets[rank - 1])[i] <= value:
                view_column(tile, targets[rank])[i] = view_column(tile, targets[rank - 1])[i]
                rank -= 1
            view_column(tile, targets[rank])[i] = value
