"""Composite models: several members whose margins are combined by steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Literal, Self, get_args

import numpy as np

from ede_core.arrays import Array, require_in_range
from ede_core.errors import require
from ede_core.head import Head
from ede_core.linear_leaves import LinearLeaves
from ede_core.protocol import StageSequence
from ede_core.schema import Schema
from ede_core.schema_merging import MergedSchema, merge_schemas
from ede_core.step_graph import Slots, StepGraph
from ede_core.steps import BaseStep, apply_steps, count_slots
from ede_core.trees import Trees

MAX_MEMBERS = 4096

Combiner = Literal["mean", "concatenation", "vote", "linear"]


@dataclass(frozen=True, eq=False)
class Member:
    """A model inside a composite, with its own schema and head.

    weight: its share of the composite's uncalibrated margin, which contributions and early exit use.
    first_output: the first of the composite's outputs that it predicts; 0 unless outputs are concatenated.
    """

    sequence: StageSequence
    weight: float = 1.0
    first_output: int = 0


@dataclass(frozen=True, eq=False)
class Composite:
    """A model whose margins are `steps` applied to the concatenated margins of its members.

    margin_slots: the slots that hold the margins after `steps`. `head` turns those into outputs and labels.
    combiner: what `steps` do with the members' results. Contributions are defined for "mean" and
        "concatenation" only.
    decision_slots: the slots that `decision_function` returns, if those are not the margins. Bagging, for
        example, averages its members' margins for it, but their probabilities for the label.

    Its stages are those of its members, in order. Their scores add up to the weighted sum of the members'
    decision scores, which only approximates the margins. A plan may exit on that approximation, and a row
    that does not exit gets the exact result.
    """

    kind: ClassVar[str] = "composite"

    members: tuple[Member, ...]
    steps: tuple[BaseStep, ...]
    margin_slots: tuple[int, ...]
    head: Head
    combiner: Combiner = "mean"
    decision_slots: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        head = self.head
        require(0 < len(self.members) <= MAX_MEMBERS, f"a composite needs 1 to {MAX_MEMBERS:,} members")
        require(self.combiner in get_args(Combiner), f"unknown combiner {self.combiner!r}")
        require(
            not any(head.base) and head.divisor == 1 and head.offset is None,
            "the head of a composite takes margins, so it has no base, divisor or offset",
        )
        for index, member in enumerate(self.members):
            require(not isinstance(member.sequence, Composite), "CompositeBuilder flattens nested composites")
            require(abs(member.weight) < 1e6, f"members[{index}].weight is {member.weight}")
            require(
                0 <= member.first_output <= head.n_outputs - member.sequence.head.n_scores,
                f"the outputs of members[{index}] do not fit among the composite's {head.n_outputs}",
            )
        slot_count = count_slots(self.steps, sum(member.sequence.head.n_outputs for member in self.members))
        require(len(self.margin_slots) == head.n_outputs, "margin_slots needs one slot per output")
        require_in_range("margin_slots", self.margin_slots, 0, slot_count - 1)
        if self.decision_slots is not None:
            require(0 < len(self.decision_slots) <= head.n_outputs, "decision_slots needs a slot per score")
            require_in_range("decision_slots", self.decision_slots, 0, slot_count - 1)
        require(self.schema, "the members' schemas cannot be merged")

    @cached_property
    def _merged(self) -> MergedSchema:
        return merge_schemas([member.sequence.schema for member in self.members])

    @property
    def schema(self) -> Schema:
        return self._merged.schema

    @property
    def feature_indices(self) -> tuple[Array, ...]:
        """For each member, the index in `schema` of each of its own features."""
        return self._merged.feature_indices

    @property
    def has_only_trees(self) -> bool:
        return all(isinstance(member.sequence, Trees) for member in self.members)

    @cached_property
    def pooled_members(self) -> tuple[Trees, ...]:
        """The members, reading the features of `schema`. All must be trees."""
        members = [member.sequence for member in self.members if isinstance(member.sequence, Trees)]
        return tuple(
            trees if trees.schema == self.schema else trees.remap_features(self.schema, indices)
            for trees, indices in zip(members, self.feature_indices, strict=True)
        )

    def map_members(self, transform: Callable[[StageSequence], StageSequence]) -> Self:
        """The same composite with each member replaced by one that has the same outputs."""
        return replace(self, members=tuple(replace(m, sequence=transform(m.sequence)) for m in self.members))

    def select_member_features(self, features: Array, index: int) -> Array:
        """The features of one member, in its own order and precision."""
        selected = features[:, self.feature_indices[index]]
        is_float32 = self.members[index].sequence.schema.precision == "float32"
        return selected.astype(np.float32, copy=False) if is_float32 else selected

    def add_margins(self, graph: StepGraph, member_margins: Sequence[int]) -> Slots:
        slots = graph.inline_steps(self.steps, member_margins)
        return tuple(slots[slot] for slot in self.margin_slots)

    def add_decisions(self, graph: StepGraph, member_margins: Sequence[int]) -> Slots:
        """The values of `decision_function`."""
        slots = graph.inline_steps(self.steps, member_margins)
        return tuple(slots[slot] for slot in self.decision_slots or self.margin_slots)

    def combine_margins(self, member_margins: Sequence[Array]) -> Array:
        """The (rows, outputs) margins, from each member's."""
        slots = apply_steps(self.steps, np.hstack(member_margins))
        return slots[:, self.margin_slots].astype(self.head.precision, order="C")

    @cached_property
    def stage_starts(self) -> Array:
        """(members + 1,) the index of each member's first stage, and then the stage count."""
        return np.cumsum([0, *(member.sequence.n_stages for member in self.members)])

    @property
    def n_stages(self) -> int:
        return int(self.stage_starts[-1])

    @cached_property
    def _width(self) -> int:
        """Stages have one width, so one member with vector scores widens those of all."""
        for member in self.members:
            sequence = member.sequence
            scores = sequence.stage_scores(np.empty((0, sequence.schema.n_features)), np.zeros(1, np.intp))
            if sequence.head.n_scores > 1 and scores.shape[2] > 1:
                return self.head.n_outputs
        return 1

    def _project_scores(self, member: Member, scores: Array, first_output: Array) -> tuple[Array, Array]:
        """Convert a member's (stages, ..., width) scores and first outputs to those of the composite."""
        scores, first = member.sequence.head.project_scores(scores, first_output)
        scores = scores * member.weight
        first = first + (self.head.n_outputs - 1 if self.head.n_scores == 1 else member.first_output)
        if self._width == 1:
            return scores, first.astype(np.int32)
        wide = np.zeros((*scores.shape[:-1], self._width))
        for start in np.unique(first):
            wide[first == start, ..., start : start + scores.shape[-1]] = scores[first == start]
        return wide, np.zeros(len(first), np.int32)

    @cached_property
    def first_output(self) -> Array:
        first_outputs = [member.sequence.first_output for member in self.members]
        parts = [
            self._project_scores(member, np.empty((len(first), 0, 1)), first)[1]
            for member, first in zip(self.members, first_outputs, strict=True)
        ]
        return np.concatenate(parts)

    @cached_property
    def _approximated_members(self) -> list[StageSequence]:
        """Vector leaves cannot be linear, so beside them the approximation leaves the linear terms out."""
        return [
            replace(sequence, linear_leaves=None)
            if self._width > 1 and isinstance(sequence, Trees) and sequence.linear_leaves is not None
            else sequence
            for sequence in (member.sequence for member in self.members)
        ]

    def stage_scores(self, features: Array, stages: Array) -> Array:
        scores = np.empty((len(stages), len(features), self._width))
        member_indices = np.searchsorted(self.stage_starts, stages, "right") - 1
        for index in np.unique(member_indices):
            member, selected = self.members[index], np.flatnonzero(member_indices == index)
            member_stages = np.asarray(stages)[selected] - self.stage_starts[index]
            member_scores = self._approximated_members[index].stage_scores(
                self.select_member_features(features, index), member_stages
            )
            scores[selected] = self._project_scores(
                member, member_scores, member.sequence.first_output[member_stages]
            )[0]
        return scores

    @cached_property
    def additive(self) -> Trees:
        """All members' trees as one ensemble with the scores of `stage_scores`. All must be trees."""
        pooled = self.pooled_members
        set_offsets = np.cumsum([0, *(len(trees.set_starts) - 1 for trees in pooled)])[:-1]
        leaf_values = [
            self._project_scores(member, trees.leaf_values, trees.first_output[trees.tree_of_leaf])[0]
            for member, trees in zip(self.members, pooled, strict=True)
        ]
        code_sets = [
            np.where(trees.code_set < 0, -1, trees.code_set + offset)
            for trees, offset in zip(pooled, set_offsets, strict=True)
        ]
        shared = "feature", "threshold", "missing_left", "children", "set_codes"
        return Trees(
            self.schema,
            self.head,
            split_starts=_concatenate_offsets([trees.split_starts for trees in pooled]),
            first_output=self.first_output,
            code_set=np.concatenate(code_sets).astype(np.int32),
            set_starts=_concatenate_offsets([trees.set_starts for trees in pooled]),
            lowest_code=pooled[0].lowest_code,
            leaf_values=np.concatenate(leaf_values),
            linear_leaves=self._pool_linear_leaves(),
            **{name: np.concatenate([getattr(trees, name) for trees in pooled]) for name in shared},
        )

    def _pool_linear_leaves(self) -> LinearLeaves | None:
        if self._width > 1 or all(trees.linear_leaves is None for trees in self.pooled_members):
            return None
        constants, starts, features, coefficients = [], [], [], []
        for member, trees in zip(self.members, self.pooled_members, strict=True):
            outputs, linear = trees.first_output[trees.tree_of_leaf], trees.linear_leaves
            values = trees.leaf_values if linear is None else linear.constants[:, None]
            constants.append(self._project_scores(member, values, outputs)[0][:, 0])
            starts.append(np.zeros(len(values) + 1, np.int64) if linear is None else linear.term_starts)
            if linear is not None:
                term_outputs = np.repeat(outputs, np.diff(linear.term_starts))
                features.append(linear.features)
                coefficients.append(
                    self._project_scores(member, linear.coefficients[:, None], term_outputs)[0][:, 0]
                )
        return LinearLeaves(
            np.concatenate(constants),
            _concatenate_offsets(starts),
            np.concatenate(features),
            np.concatenate(coefficients),
        )


def _concatenate_offsets(parts: Sequence[Array]) -> Array:
    return np.append(0, np.concatenate([np.diff(part) for part in parts])).cumsum(dtype=np.int64)
