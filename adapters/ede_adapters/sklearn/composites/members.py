"""Adds a meta-estimator's members to a composite, and expresses the methods that it calls on them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ede_adapters._boosters import convert_to_framework_input
from ede_adapters.sklearn.estimators import build_reading, get_sklearn_class_name
from ede_core import (
    Answers,
    CompositeBuilder,
    Head,
    ModelError,
    Precision,
    Reading,
    Schema,
    Slots,
    StageSequence,
    StepGraph,
    read_model,
    require,
)


class AddedMember(NamedTuple):
    """An estimator whose stages are in `builder`. Each `add_` method returns the slots of one response."""

    builder: CompositeBuilder
    estimator: Any
    reading: Reading
    margins: Slots

    @property
    def head(self) -> Head:
        return self.reading.sequence.head

    def get_decisions(self) -> Slots:
        return self.builder.get_decisions(self.margins)

    def add_probabilities(self) -> Slots:
        require_probabilities(self.estimator, self.head)
        return self.head.add_probabilities(self.builder, self.margins)

    def add_predictions(self) -> Slots:
        """A regressor's values, or a classifier's labels, which must be numbers."""
        if self.head.classes is None:
            return self.head.add_outputs(self.builder, self.margins)
        labels = np.array(self.head.classes, np.float64).tolist()
        return self.builder.add_weighted_sum(
            [(slot,) for slot in self._add_indicators(range(len(labels)))], labels
        )

    def add_votes(self, class_count: int) -> Slots:
        """The one-hot encoding of the label, for a member that was fitted on class indices."""
        classes = self.head.classes or ()
        require(
            classes and set(classes) <= set(range(class_count)),
            f"a voting member ({type(self.estimator).__name__}) must predict the class indices 0 to "
            f"{class_count - 1}. Fit it on encoded labels.",
        )
        return self._add_indicators([classes.index(i) if i in classes else -1 for i in range(class_count)])

    def _add_indicators(self, class_indices: Sequence[int]) -> Slots:
        predicted = self.head.add_class_indices(self.builder, self.margins)
        return self.builder.apply("equal", predicted * len(class_indices), class_indices)


def require_probabilities(estimator: Any, head: Head) -> None:
    require(
        head.has_probabilities,
        f"the probabilities of {type(estimator).__name__} are not supported: an SVM's Platt scaling is not "
        "kept. Use CalibratedClassifierCV(SVC(), ensemble=False) instead of SVC(probability=True).",
    )


def read_member(owner: Any, estimator: Any, description: str) -> Reading:
    """Read `estimator`, and name it by `description` in any `ModelError`."""
    try:
        return read_model(estimator)
    except ModelError as error:
        raise ModelError(f"in {description} of this {get_sklearn_class_name(owner)}: {error}") from None


def add_members(
    builder: CompositeBuilder,
    owner: Any,
    estimators: Sequence[Any],
    weights: Sequence[float] | None = None,
    *,
    first_outputs: Sequence[int] | None = None,
    transform: Callable[[int, StageSequence], StageSequence] = lambda _, sequence: sequence,
) -> list[AddedMember]:
    """Read and add `estimators`. `weights`, equal by default, and `first_outputs` are as in `Member`.

    transform: called with each member's index and sequence, and returns the sequence to add.
    """
    members = []
    for index, estimator in enumerate(estimators):
        reading = read_member(owner, estimator, f"member {index}")
        margins = builder.add_model(
            transform(index, reading.sequence),
            weight=1 / len(estimators) if weights is None else weights[index],
            first_output=0 if first_outputs is None else first_outputs[index],
        )
        members.append(AddedMember(builder, estimator, reading, margins))
    return members


def get_common_precision(members: Sequence[AddedMember]) -> Precision:
    """The dtype of an array that stacks the results of `members`."""
    return "float32" if all(member.head.precision == "float32" for member in members) else "float64"


def add_complement(graph: StepGraph, probability: Slots, precision: Precision = "float64") -> Slots:
    """Both classes' probabilities, from the one slot of the second class's."""
    return graph.apply("add", graph.apply("multiply", probability, -1), 1, precision=precision) + probability


def scatter_slots(builder: CompositeBuilder, slots: Slots, indices: Sequence[int], length: int) -> Slots:
    """A vector with `slots` at `indices`, and zeros for the classes that a member was not fitted on."""
    slot_of = dict(zip(indices, slots, strict=False))
    return tuple(slot_of[i] if i in slot_of else builder.add_constant(0.0)[0] for i in range(length))


def replace_outputs(head: Head, add_outputs: Callable[[StepGraph, Slots], Slots]) -> Head:
    """Return `head` with the outputs that `add_outputs` computes from the slots of its margins."""
    graph = StepGraph()
    program = graph.extract_program(add_outputs(graph, graph.add_inputs(head.n_outputs)), keep_inputs=True)
    return replace(head, link="identity", link_scale=1.0, steps=program.steps, output_slots=program.outputs)


def build_composite_reading(model: Any, sequence: StageSequence, members: Sequence[AddedMember]) -> Reading:
    reading = build_reading(model, sequence)
    sources = "; ".join(dict.fromkeys(member.reading.source for member in members))
    notes = tuple(dict.fromkeys(note for member in members for note in member.reading.notes))
    oracle = reading.oracle
    if any(m.reading.sequence.schema.arrays_hold_codes for m in members) and sequence.schema.categorical:
        oracle = partial(_pass_categories, sequence.schema, oracle)
    return replace(reading, source=f"{reading.source} of ({sources})", notes=notes, oracle=oracle)


def _pass_categories(schema: Schema, oracle: Any, X: Any) -> Answers:
    """LightGBM and XGBoost members need the category dtype, which the other members also accept."""
    return oracle(convert_to_framework_input(schema, X))
