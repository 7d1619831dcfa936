"""Plans: the result of a stopper, as data.

A plan evaluates the stages in `order`. At each checkpoint it updates the row's evidence, a vector shaped like
the head's decision scores. The row exits with the leading class if its lead is above that class's bound. A
row that never exits gets the full model's label.
"""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from ede_core.arrays import Array, require_array
from ede_core.errors import require
from ede_core.protocol import StageSequence

MAX_CELLS = 2**20


@dataclass(frozen=True, eq=False)
class RunningSum:
    """evidence = the decision scores so far."""

    kind: ClassVar[str] = "sum"

    def update_evidence(self, checkpoint: int, evidence: Array, running: Array, block: Array) -> Array:
        return running

    def validate(self, stage_count: int, checkpoint_count: int, score_count: int) -> None:
        """This update has no parameters."""


@dataclass(frozen=True, eq=False)
class WeightedSum:
    """evidence = carry * evidence + gain * the decision scores so far + the block's weighted score + bias."""

    kind: ClassVar[str] = "weighted"

    weights: Array  # (stages,), by index in the plan's order
    carry: Array  # (checkpoints, scores)
    gain: Array  # (checkpoints, scores)
    bias: Array  # (checkpoints, scores)

    def update_evidence(self, checkpoint: int, evidence: Array, running: Array, block: Array) -> Array:
        return (
            self.carry[checkpoint] * evidence
            + self.gain[checkpoint] * running
            + block
            + self.bias[checkpoint]
        )

    def validate(self, stage_count: int, checkpoint_count: int, score_count: int) -> None:
        require_array("weights", self.weights, np.float64, stage_count)
        for name in ("carry", "gain", "bias"):
            require_array(name, getattr(self, name), np.float64, checkpoint_count, score_count)


@dataclass(frozen=True, eq=False)
class TableLookup:
    """evidence += table[floor((the block's score - low) * scale)], elementwise, with the index clipped.

    A prior belongs in the first checkpoint's table.
    """

    kind: ClassVar[str] = "table"

    low: Array  # (checkpoints, scores)
    scale: Array  # (checkpoints, scores)
    tables: Array  # (checkpoints, scores, cells)

    def update_evidence(self, checkpoint: int, evidence: Array, running: Array, block: Array) -> Array:
        tables = self.tables[checkpoint]
        # Unlike `clip`, `fmax` maps a score that overflowed to NaN to a valid cell.
        cells = np.fmax((block - self.low[checkpoint]) * self.scale[checkpoint], 0)
        return evidence + tables[np.arange(len(tables)), cells.clip(0, tables.shape[1] - 1).astype(np.intp)]

    def validate(self, stage_count: int, checkpoint_count: int, score_count: int) -> None:
        require_array("low", self.low, np.float64, checkpoint_count, score_count)
        require_array("scale", self.scale, np.float64, checkpoint_count, score_count)
        require_array("tables", self.tables, np.float64, checkpoint_count, score_count, None)
        require(0 < self.tables.shape[2] <= MAX_CELLS, f"a table needs 1 to {MAX_CELLS:,} cells")


Update = RunningSum | WeightedSum | TableLookup


@dataclass(frozen=True, eq=False)
class Plan:
    """An order of evaluation with its exit rules.

    order: (stages,) int32, a permutation.
    checkpoints: (checkpoints,) int32, the number of stages evaluated at each. The last is all of them.
    bounds: (checkpoints, classes) float64, the lead that an exit must exceed; `inf` for no exit.
    update: how the evidence, which starts at zero, changes at a checkpoint.
    """

    order: Array
    checkpoints: Array
    bounds: Array
    update: Update = RunningSum()

    @classmethod
    def exact(cls, sequence: StageSequence) -> Self:
        """The plan that evaluates every stage in the model's order, with no exit."""
        order = np.arange(sequence.n_stages, dtype=np.int32)
        return cls(order, order[-1:] + 1, np.full((1, sequence.head.n_classes), np.inf))

    @property
    def can_exit(self) -> bool:
        return bool((self.bounds < np.inf).any())

    @property
    def weights(self) -> Array:
        """The weight of each stage in its block's score, by index in `order`."""
        return self.update.weights if isinstance(self.update, WeightedSum) else np.ones(len(self.order))

    def validate(self, sequence: StageSequence) -> None:
        """Raise `ModelError` unless this plan fits `sequence`."""
        stage_count = sequence.n_stages
        require_array("order", self.order, np.int32, stage_count)
        require((np.sort(self.order) == np.arange(stage_count)).all(), "a plan must order every stage once")
        require_array("checkpoints", self.checkpoints, np.int32, None)
        block_sizes = np.diff(self.checkpoints.astype(np.int64), prepend=0)
        require(
            (block_sizes > 0).all() and block_sizes.sum() == stage_count,
            f"checkpoints must increase strictly to the stage count, {stage_count}",
        )
        require_array("bounds", self.bounds, np.float64, len(block_sizes), sequence.head.n_classes)
        require(not np.isnan(self.bounds).any(), "an exit bound is NaN")
        self.update.validate(stage_count, len(block_sizes), sequence.head.n_scores)
        require(
            all(np.isfinite(a).all() for a in vars(self.update).values()), "a plan's update must be finite"
        )

    def get_block_slice(self, checkpoint: int) -> slice:
        """The indices in `order` of the stages between the previous checkpoint and this one."""
        start = self.checkpoints[checkpoint - 1] if checkpoint else 0
        return slice(int(start), int(self.checkpoints[checkpoint]))

    def truncate_after_last_exit(self) -> tuple[Array, Plan]:
        """The stages up to the last checkpoint that has an exit, and this plan for those stages alone."""
        checkpoint_count = int(np.flatnonzero((self.bounds < np.inf).any(axis=1))[-1]) + 1
        stage_count = int(self.checkpoints[checkpoint_count - 1])
        arrays = {
            name: array[: stage_count if name == "weights" else checkpoint_count]
            for name, array in vars(self.update).items()
        }
        return self.order[:stage_count], Plan(
            np.arange(stage_count, dtype=np.int32),
            self.checkpoints[:checkpoint_count],
            self.bounds[:checkpoint_count],
            replace(self.update, **arrays),
        )

    def find_exit_classes(self, checkpoint: int, evidence: Array) -> Array:
        """The class with which each row of (rows, scores) evidence exits, or -1 if it continues.

        With one score, the first class's lead is its negative. If both classes pass, the first wins.
        """
        bounds = self.bounds[checkpoint]
        if evidence.shape[1] == 1:
            return np.where(-evidence[:, 0] > bounds[0], 0, np.where(evidence[:, 0] > bounds[1], 1, -1))
        leading_classes, leads = find_leading_classes(evidence)
        return np.where(leads > bounds[leading_classes], leading_classes, -1)


def find_leading_classes(scores: Array) -> tuple[Array, Array]:
    """The leading class of (..., scores) decision scores or evidence, and its lead over the runner-up."""
    if scores.shape[-1] == 1:
        return (scores[..., 0] > 0).astype(np.intp), np.abs(scores[..., 0])
    top = np.partition(scores, -2, axis=-1)
    return scores.argmax(axis=-1), top[..., -1] - top[..., -2]
