"""Builds a list of steps symbolically, sharing repeated computations and dropping unused ones."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ede_core.arrays import Array, Precision
from ede_core.steps import BaseStep, Linear, Operation, Step, apply_steps

Slots = tuple[int, ...]


class StepProgram(NamedTuple):
    """inputs: the graph's input slots that are needed, in the order in which `steps` expects them.
    outputs: the slots that hold the results after `steps`.
    """

    inputs: Slots
    steps: tuple[BaseStep, ...]
    outputs: Slots

    def evaluate(self, values: Array) -> Array:
        """Compute the (rows, outputs) float64 results from the values of all the graph's inputs."""
        return np.ascontiguousarray(apply_steps(self.steps, values[:, self.inputs])[:, self.outputs])


class StepGraph:
    """Steps in single-assignment form: each method returns new slots and overwrites none."""

    def __init__(self) -> None:
        self._slot_count = 0
        self._inputs: list[int] = []
        self._steps: list[BaseStep] = []
        self._known_results: dict[Any, Slots] = {}

    def add_inputs(self, count: int) -> Slots:
        slots = self._allocate_slots(count)
        self._inputs += slots
        return slots

    def add_step(self, step: BaseStep) -> Slots:
        """Add a step that reads `step.features`, and return the slots of its results."""
        if not isinstance(step, Step):
            key = _replace_slots(step, targets=())
            if key not in self._known_results:
                self._known_results[key] = self._append_step(step)
            return self._known_results[key]
        settings = step.operation, step.typed_by, step.rounds_operands, step.precision
        keys = [
            (settings, slot, repr(step.operands[i : i + 1] + step.reciprocals[i : i + 1]))
            for i, slot in enumerate(step.features)
        ]
        if unknown := {key: i for i, key in enumerate(keys) if key not in self._known_results}:
            targets = self._append_step(_select_features(step, list(unknown.values())))
            self._known_results.update((key, (slot,)) for key, slot in zip(unknown, targets, strict=True))
        return tuple(self._known_results[key][0] for key in keys)

    def apply(
        self,
        operation: Operation,
        slots: Sequence[int],
        operands: ArrayLike | None = None,
        *,
        precision: Precision = "float64",
    ) -> Slots:
        """Add an elementwise step. `operands` is a number, or one for each slot."""
        numbers = () if operands is None else tuple(np.broadcast_to(operands, len(slots)).tolist())
        return self.add_step(Step(operation, tuple(slots), numbers, precision=precision))

    def add_weighted_sum(self, vectors: Sequence[Slots], weights: Sequence[float]) -> Slots:
        """Add `sum(weight * vector)` over vectors of equal length, in their order."""
        row, bias = np.array([weights], np.float64), np.zeros(1)
        return tuple(self.add_step(Linear(slots, row, bias))[0] for slots in zip(*vectors, strict=True))

    def inline_steps(self, steps: Iterable[BaseStep], inputs: Sequence[int]) -> Slots:
        """Add steps that number their own slots from 0, and return the final value of each of those slots."""
        current = dict(enumerate(inputs))
        for step in steps:
            features = tuple(current[slot] for slot in step.features)
            results = self.add_step(_replace_slots(step, features=features, targets=()))
            current.update(zip(step.written_slots, results, strict=True))
        return tuple(current[slot] for slot in range(len(current)))

    def extract_program(self, outputs: Sequence[int], *, keep_inputs: bool = False) -> StepProgram:
        """The steps that `outputs` depend on, renumbered. With `keep_inputs`, unused inputs keep a slot."""
        live, steps = set(outputs), []
        for step in reversed(self._steps):
            needed = [i for i, slot in enumerate(step.targets) if slot in live]
            if needed:
                steps.append(_select_features(step, needed) if isinstance(step, Step) else step)
                live.update(steps[-1].features)
        steps.reverse()
        inputs = [slot for slot in self._inputs if keep_inputs or slot in live]
        order = inputs + [slot for step in steps for slot in step.targets]
        new_index = {slot: index for index, slot in enumerate(order)}
        input_index = {slot: index for index, slot in enumerate(self._inputs)}

        def renumber(slots: Sequence[int]) -> Slots:
            return tuple(new_index[slot] for slot in slots)

        return StepProgram(
            tuple(input_index[slot] for slot in inputs),
            tuple(
                _replace_slots(s, features=renumber(s.features), targets=renumber(s.targets)) for s in steps
            ),
            renumber(outputs),
        )

    def _allocate_slots(self, count: int) -> Slots:
        self._slot_count += count
        return tuple(range(self._slot_count - count, self._slot_count))

    def _append_step(self, step: BaseStep) -> Slots:
        targets = self._allocate_slots(step.target_count)
        self._steps.append(_replace_slots(step, targets=targets))
        return targets


def _replace_slots(step: Any, **changes: Slots) -> BaseStep:
    return replace(step, **changes)


def _select_features(step: Step, indices: Sequence[int]) -> Step:
    def select_items(values: tuple[Any, ...]) -> Any:
        return tuple(values[i] for i in indices) if values else ()

    names = "features", "operands", "reciprocals", "targets"
    return replace(step, **{name: select_items(getattr(step, name)) for name in names})
