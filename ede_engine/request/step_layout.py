"""Assembles steps into the instructions and constants that `step_kernel.py` interprets."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numba import types

from ede_core.arrays import Array
from ede_core.schema import Schema
from ede_core.steps import BaseStep, Interpolation, Linear, Lookup, Piecewise, Reduction, Step, count_slots
from ede_engine.native.structs import KernelReference, NativeStruct
from ede_engine.request import instruction_kernels
from ede_engine.request.instructions import FUNCTIONS, HASH_MULTIPLIER, INSTRUCTION, Opcode, StepLayout
from ede_engine.request.step_kernel import run_steps

_MAX_TILE_ROWS, _MAX_TILE_VALUES = 256, 2**16
"""The slots of a tile of rows should stay in the L2 cache."""

_KERNELS = {
    **dict.fromkeys(FUNCTIONS, instruction_kernels.apply_function),
    **dict.fromkeys(("softmax", "normalize", "argmax"), instruction_kernels.apply_reduction),
    "sort": instruction_kernels.apply_sort,
    "lookup": instruction_kernels.apply_lookup,
    "direct_lookup": instruction_kernels.apply_direct_lookup,
    "piecewise": instruction_kernels.apply_piecewise,
    "interpolate": instruction_kernels.apply_interpolation,
    "linear": instruction_kernels.apply_linear,
}
_REJECTED_RANGES = {
    "require_number": [(np.nan, np.nan)],
    "require_finite": [(-np.inf, -np.inf), (np.inf, np.inf)],
    "require_positive": [(-np.inf, 0.0)],
}


def build_step_layout(
    inputs: Sequence[int], steps: Sequence[BaseStep], outputs: Sequence[int], precisions: Sequence[str] = ()
) -> StepLayout:
    """`precisions` is the dtype of each step, in place of its own `precision`."""
    return _Assembler(inputs, steps, precisions).build_layout(outputs)


def build_schema_layout(schema: Schema, precisions: Sequence[str]) -> StepLayout:
    """The program from column values to features. Storing a feature rounds it to the schema's precision."""
    assembler, outputs = (
        _Assembler(schema.source_columns, schema.steps, precisions),
        list(schema.feature_slots),
    )
    itemsize = np.dtype(schema.precision).itemsize
    for rule in schema.missing:
        for feature in rule.features:
            source = outputs[feature]
            if schema.selected is not None:  # another feature may share the slot
                outputs[feature], assembler.slot_count = assembler.slot_count, assembler.slot_count + 1
            assembler.add_elementwise("blank", itemsize, source, outputs[feature], rule.low, rule.high)
    return assembler.build_layout(outputs)


def reference_step_kernel() -> KernelReference:
    return _reference_kernel(run_steps, types.float64[::1], types.int64[::1], *[types.int64] * 9)


@cache
def _reference_kernel(kernel: Any, *argument_types: Any) -> KernelReference:
    return KernelReference(kernel, (NativeStruct(build_step_layout((), (), ())).type, *argument_types))


class _Assembler:
    def __init__(self, inputs: Sequence[int], steps: Sequence[BaseStep], precisions: Sequence[str]) -> None:
        self.slot_count, self._inputs = count_slots(steps, len(inputs)), inputs
        self._input_of_slot = dict(enumerate(inputs)) if steps else {}
        self._instructions: list[tuple[float, ...]] = []
        self._constants: dict[type, list[Array]] = {np.float64: [], np.int64: []}
        self._sizes = dict.fromkeys(self._constants, 0)
        for step, precision in zip(steps, precisions or [step.precision for step in steps], strict=True):
            if isinstance(step, Step):
                self._add_elementwise_step(step, precision)
            else:
                self._add_vector_step(step, precision)

    def add_elementwise(
        self, operation: str, itemsize: int, source: int, target: int, operand: float, upper_operand: float
    ) -> None:
        column = self._input_of_slot[target] = self._input_of_slot.get(source, 0)
        record = Opcode[operation], itemsize, source, target, operand, upper_operand, column, 1, 1, 0, 0
        self._instructions.append(record)

    def _add_elementwise_step(self, step: Step, precision: str) -> None:
        operation, itemsize = str(step.operation), np.dtype(precision).itemsize
        with np.errstate(over="ignore"):
            operands = np.array(step.operands, precision if step.rounds_operands else np.float64)
        if operation == "subtract":
            operation, operands = "add", -operands
        slots = zip(
            step.features, step.written_slots, operands.tolist() or [0.0] * len(step.features), strict=True
        )
        for source, target, operand in slots:
            for low, high in _REJECTED_RANGES.get(operation, ()):
                self.add_elementwise("reject", itemsize, source, target, low, high)
            if operation not in _REJECTED_RANGES:
                upper_operand = np.inf if operation == "greater" else operand
                self.add_elementwise(operation, itemsize, source, target, operand, upper_operand)

    def _add_vector_step(self, step: BaseStep, precision: str) -> None:
        operation, floats, integers, size, operand = step.operation, [], [], 0, 0.0
        match step:
            case Interpolation():
                floats = [np.array([step.x, step.y], precision if step.weights_endpoints else np.float64)]
                size, operand = len(step.x), step.weights_endpoints
            case Piecewise():
                floats = list(step.get_table(precision))
                size = len(floats[0])
            case Linear():
                floats = [step.weights, step.bias]
            case Reduction():
                operand = step.fallback
            case Lookup(multipliers=()) if (step.keys == np.arange(len(step.keys))).all():
                operation, floats, size = "direct_lookup", [step.table], len(step.keys)
            case Lookup():
                keys = step.keys if step.multipliers else (step.keys + 0.0).view(np.int64)
                floats, size, operand = (
                    [step.table],
                    1 << (2 * len(keys)).bit_length(),
                    bool(step.multipliers),
                )
                integers = [np.array([len(keys), *step.multipliers], np.int64), _build_hash_table(keys, size)]
        column = min((self._input_of_slot[slot] for slot in step.features), default=0)
        self._input_of_slot.update(dict.fromkeys(step.written_slots, column))
        slots = (
            self._append_constants(np.int64, step.features),
            self._append_constants(np.int64, step.written_slots),
        )
        counts = size, len(step.features), step.target_count
        constants = self._append_constants(np.float64, *floats), self._append_constants(np.int64, *integers)
        record = Opcode[operation], np.dtype(precision).itemsize, *slots, operand, 0, *counts, *constants
        self._instructions.append(record)

    def _append_constants(self, dtype: type, *parts: Array | Sequence[int]) -> int:
        start = self._sizes[dtype]
        for part in parts:
            self._constants[dtype].append(np.asarray(part, dtype).ravel())
            self._sizes[dtype] += np.size(part)
        return start

    def build_layout(self, outputs: Sequence[int]) -> StepLayout:
        instructions = np.array(self._instructions, INSTRUCTION)
        floats, integers = (np.concatenate([np.empty(0, t), *parts]) for t, parts in self._constants.items())
        used_opcodes = set(instructions["opcode"].tolist())
        kernels = tuple(
            _reference_kernel(_KERNELS[opcode.name], *[types.int64] * 3)
            if opcode in used_opcodes and opcode.name in _KERNELS
            else None
            for opcode in Opcode
        )
        # A kernel may use a temporary column for each of its targets, and always two.
        buffer_width = self.slot_count + max(2, int(instructions["target_count"].max(initial=0)))
        tile_row_count = min(max(_MAX_TILE_VALUES // buffer_width, 1), _MAX_TILE_ROWS)
        return StepLayout(
            np.array(self._inputs, np.int64),
            np.array(outputs, np.int64),
            instructions,
            kernels,
            floats,
            integers,
            self.slot_count,
            tile_row_count,
            buffer_width * tile_row_count,
        )


def _build_hash_table(keys: Array, size: int) -> Array:
    """(buckets, 2) keys and table rows, for linear probing. An empty bucket names the unknown key's row.

    A key's first bucket is its hash modulo `size`, a power of two. Probing never wraps around: the table has
    room for every key after that, and its last bucket is empty.
    """
    bits = keys.view(np.uint64)
    hashes = (bits ^ bits >> np.uint64(32)) * np.uint64(HASH_MULTIPLIER) >> np.uint64(32)
    first_buckets = (hashes & np.uint64(size - 1)).astype(np.int64)
    order, ranks = np.argsort(first_buckets, kind="stable"), np.arange(len(keys))
    buckets = np.full((size + len(keys) + 1, 2), len(keys), np.int64)
    buckets[np.maximum.accumulate(first_buckets[order] - ranks) + ranks] = np.column_stack(
        [keys[order], order]
    )
    return buckets
