"""Estimates the engine's time for a plan, in nanoseconds per row.

The estimates come from constants, never from timings, so the same inputs always give the same plan.
"""

from dataclasses import dataclass

import numpy as np

from ede_core.arrays import Array
from ede_core.composite import Composite
from ede_core.plan import Plan
from ede_core.protocol import Costed, StageSequence
from ede_core.trees import Trees

MAX_BITVECTOR_LEAVES = 256
TREE_COST, LEAF_COST, TRAVERSAL_LEVEL_COST, LINEAR_TERM_COST = 0.02, 0.009, 1.1, 0.5
CHECKPOINT_COST, CHECKPOINT_COST_PER_SCORE, CHECKPOINT_COST_PER_FEATURE = 1.0, 0.25, 0.02
# A block bins the features that it is the first to read, and fetches every cache line that holds one.
FEATURE_COST, CACHE_LINE_COST, FEATURES_PER_CACHE_LINE = 0.2, 1.5, 16
MAIN_MEMORY_LINE_COST = 3.0
"""The first fetch of each of a row's cache lines, which every plan pays."""
EXACT_SHALLOW_TREE_RATIO, EXACT_DEEP_TREE_RATIO = 0.8, 0.65
"""Exact labels cost less than all stages of a plan: they use 16-bit sums, and deep votes end early."""
DEFAULT_STAGE_COST = 20.0
# Stages other than trees run through NumPy, where each block gathers its rows and has a cost per call.
GATHER_COST, GATHER_COST_PER_FEATURE, BLOCK_CALL_COST = 60.0, 12.0, 50_000.0
MIN_SAVING_PER_TABLE = 4_000.0
"""A smaller saving per call is lost in the time that it takes to read any data frame."""


def estimate_stage_costs(sequence: StageSequence) -> Array | None:
    """Return the (n_stages,) cost of each stage, or `None` if `sequence` is of an unknown kind."""
    if isinstance(sequence, Composite):
        parts = [estimate_stage_costs(member.sequence) for member in sequence.members]
        known_parts = [part for part in parts if part is not None]
        return np.concatenate(known_parts) if len(known_parts) == len(parts) else None
    if not isinstance(sequence, Trees):
        return sequence.estimate_stage_costs() if isinstance(sequence, Costed) else None
    leaf_counts = np.diff(sequence.leaf_starts)
    # Fitted trees are unbalanced: the mean path is about 1.5 times as long as in a balanced tree.
    traversal_costs = TRAVERSAL_LEVEL_COST * (1 + 1.5 * np.log2(leaf_counts))
    linear, bitvector_costs = sequence.linear_leaves, TREE_COST + LEAF_COST * leaf_counts
    term_counts = 0 if linear is None else np.diff(linear.term_starts[sequence.leaf_starts]) / leaf_counts
    is_shallow = (leaf_counts <= MAX_BITVECTOR_LEAVES) & (term_counts == 0)
    return np.where(is_shallow, bitvector_costs, traversal_costs + LINEAR_TERM_COST * term_counts)


def count_break_even_rows(sequence: StageSequence, plan: Plan, saving: float, *, is_table: bool) -> float:
    """Return the batch size below which `plan`, which skips `saving` of the stages, is no faster."""
    if (stage_costs := estimate_stage_costs(sequence)) is None or not saving:
        return 0.0
    call_cost = is_table * MIN_SAVING_PER_TABLE
    if not _runs_natively(sequence):
        call_cost += BLOCK_CALL_COST * (len(plan.checkpoints) - 1)
    return float(call_cost / (saving * stage_costs.sum()))


def _runs_natively(sequence: StageSequence) -> bool:
    return isinstance(sequence, Trees) or (isinstance(sequence, Composite) and sequence.has_only_trees)


@dataclass(frozen=True, eq=False)
class CostModel:
    """The per-row costs of one stage sequence.

    stages: (n_stages,) the cost of each stage.
    reading_stages, read_features: (pairs,) the distinct (stage, feature) pairs, sorted by stage.
    cache_lines: the number of cache lines in a row.
    checkpoint: the minimum cost of a checkpoint.
    exact_discount: how much less than all stages an exact label costs.
    """

    stages: Array
    reading_stages: Array
    read_features: Array
    cache_lines: float
    checkpoint: float
    exact_discount: float = 0.0

    @classmethod
    def from_sequence(cls, sequence: StageSequence) -> CostModel:
        feature_count = sequence.schema.n_features
        stages, pairs = estimate_stage_costs(sequence), np.empty(0, np.intp)
        checkpoint, exact_discount = CHECKPOINT_COST + CHECKPOINT_COST_PER_SCORE * sequence.head.n_scores, 0.0
        if stages is None:
            stages = np.full(sequence.n_stages, DEFAULT_STAGE_COST)
        elif isinstance(sequence, Trees):
            features_by_tree = enumerate(np.split(sequence.feature, sequence.split_starts[1:-1]))
            pairs = np.concatenate(
                [np.int64(tree * feature_count) + np.unique(features) for tree, features in features_by_tree]
            )
            is_shallow = np.diff(sequence.leaf_starts) <= MAX_BITVECTOR_LEAVES
            deep_ratio = EXACT_DEEP_TREE_RATIO if sequence.head.divisor > 1 else 1.0
            exact_discount = float(stages @ (1 - np.where(is_shallow, EXACT_SHALLOW_TREE_RATIO, deep_ratio)))
        elif not _runs_natively(sequence):
            checkpoint += GATHER_COST + GATHER_COST_PER_FEATURE * feature_count
        return cls(
            stages,
            pairs // feature_count,
            pairs % feature_count,
            feature_count / FEATURES_PER_CACHE_LINE,
            checkpoint,
            exact_discount,
        )

    @property
    def row_read_cost(self) -> float:
        return MAIN_MEMORY_LINE_COST * self.cache_lines

    def compute_block_costs(self, order: Array, starts: Array, stops: Array) -> Array:
        """Return the cost of the stages `order[start:stop]` and one checkpoint. `starts` and `stops`
        broadcast.
        """
        first_use = np.full(self.read_features.max(initial=-1) + 1, len(order))
        np.minimum.at(first_use, self.read_features, np.argsort(order)[self.reading_stages])
        read_counts = np.append(0, np.bincount(first_use, minlength=len(order))[: len(order)].cumsum())
        cumulative_costs = np.append(0, self.stages[order].cumsum())
        new_feature_counts = (read_counts[stops] - read_counts[starts]).clip(0)
        fetched_lines = -self.cache_lines * np.expm1(-new_feature_counts / self.cache_lines)
        compaction_costs = CHECKPOINT_COST_PER_FEATURE * read_counts[stops] * (stops < len(order))
        return (
            cumulative_costs[stops]
            - cumulative_costs[starts]
            + FEATURE_COST * new_feature_counts
            + CACHE_LINE_COST * fetched_lines
            + self.checkpoint
            + compaction_costs
        )

    def compute_checkpoint_costs(self, plan: Plan) -> Array:
        """Return the cumulative cost of a row that exits at each checkpoint of `plan`."""
        return self.compute_block_costs(
            plan.order, np.append(0, plan.checkpoints[:-1]), plan.checkpoints
        ).cumsum()
