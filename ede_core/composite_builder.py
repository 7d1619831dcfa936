"""Builds a `Composite` from models and steps, flattening nested composites."""

from collections.abc import Sequence
from typing import get_args

import numpy as np

from ede_core.composite import Combiner, Composite, Member
from ede_core.errors import require
from ede_core.head import Head
from ede_core.names import format_list
from ede_core.protocol import StageSequence
from ede_core.step_graph import Slots, StepGraph
from ede_core.steps import Linear


class CompositeBuilder(StepGraph):
    """A step graph whose inputs are the margins of models.

    `add_model` gives a model's margins, and its head's `add_outputs`, `add_probabilities` and
    `add_class_indices` give its other results.
    """

    def __init__(self) -> None:
        super().__init__()
        self._members: list[Member] = []
        self._combiners: list[Combiner] = []
        self._decisions: dict[Slots, Slots] = {}

    def add_model(self, sequence: StageSequence, *, weight: float = 1.0, first_output: int = 0) -> Slots:
        """Add a model and return the slots of its margins. See `Member` for the other parameters."""
        if not isinstance(sequence, Composite):
            self._members.append(Member(sequence, float(weight), first_output))
            return self.add_inputs(sequence.head.n_outputs)
        self._combiners.append(sequence.combiner)
        inputs: Slots = ()
        for member in sequence.members:
            own_output = member.first_output if sequence.head.n_scores > 1 else 0
            inputs += self.add_model(
                member.sequence, weight=weight * member.weight, first_output=first_output + own_output
            )
        margins = sequence.add_margins(self, inputs)
        self._decisions[margins] = sequence.add_decisions(self, inputs)
        return margins

    def get_decisions(self, margins: Slots) -> Slots:
        """The `decision_function` of the model for which `add_model` returned `margins`."""
        return self._decisions.get(margins, margins)

    def add_constant(self, value: float) -> Slots:
        """Add one slot that holds `value`. A model must have been added."""
        return self.add_step(Linear((self._inputs[0],), np.zeros((1, 1)), np.array([value], np.float64)))

    def add_mean(self, vectors: Sequence[Slots], weights: Sequence[float]) -> Slots:
        """Add the weighted mean of vectors of equal length, rounded as `numpy.average` rounds it."""
        return self.apply("divide", self.add_weighted_sum(vectors, weights), np.sum(weights))

    def build(
        self, margins: Slots, head: Head, combiner: Combiner = "mean", *, decisions: Slots = ()
    ) -> Composite:
        """The composite with these margins. `head.base` is a zero for each of them."""
        program = self.extract_program(margins + decisions, keep_inputs=True)
        # Combiners are listed from the most to the least interpretable, and the least describes the whole.
        overall = max([combiner, *self._combiners], key=get_args(Combiner).index)
        margin_slots, decision_slots = program.outputs[: len(margins)], program.outputs[len(margins) :]
        is_distinct = decision_slots not in ((), margin_slots)
        return Composite(
            tuple(self._members),
            program.steps,
            margin_slots,
            head,
            overall,
            decision_slots if is_distinct else None,
        )


def average_models(sequences: Sequence[StageSequence], weights: Sequence[float] | None = None) -> Composite:
    """The weighted mean of classifiers' probabilities, or of regressors' values."""
    weights = [1.0] * len(sequences) if weights is None else weights
    first = sequences[0].head
    builder, results = CompositeBuilder(), []
    for index, (sequence, weight) in enumerate(zip(sequences, weights, strict=True)):
        head = sequence.head
        require(
            (head.classes, head.is_multilabel) == (first.classes, first.is_multilabel),
            f"model {index} has the classes {format_list(head.classes or ())}, but model 0 has "
            f"{format_list(first.classes or ())}. Average regressors, or classifiers of the same classes.",
        )
        margins = builder.add_model(sequence, weight=weight / sum(weights))
        add_results = head.add_probabilities if head.classes or head.is_multilabel else head.add_outputs
        results.append(add_results(builder, margins))
        require(
            len(results[-1]) == len(results[0]),
            f"model {index} has {len(results[-1])} outputs, but model 0 has {len(results[0])}.",
        )
    head = Head(
        (0.0,) * len(results[0]),
        classes=first.classes,
        label_dtype=first.label_dtype,
        cutoff=0.5 if first.is_multilabel else None,
        is_multilabel=first.is_multilabel,
    )
    return builder.build(builder.add_mean(results, weights), head)
