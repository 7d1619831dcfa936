"""The flat arrays that the contribution kernels read and write. They are the same on every CPU."""

from typing import NamedTuple

import numpy as np

from ede_core.arrays import Array
from ede_engine.native.structs import allocate_aligned

MIN_BLOCK_ROW_COUNT, MAX_BLOCK_ROW_COUNT = 64, 320
"""Multiples of every CPU's LANES. The maximum is not a power of two, so buffers use different cache sets."""
_TARGET_BLOCK_BYTES = 4 * 2**20
TILE_ROW_COUNT = 16
"""Transposing this many rows at a time, into ranks or out of accumulators, uses whole cache lines."""
VECTOR_LANES = 8
"""The number of splits, or of quadrature points, in one vector."""
HAS_CHILD, SOURCE_LANE_SHIFT, HEAVY_SHIFT = 8, 4, 8
"""A link has a byte for the light child, then one for the heavy child. Bits 0 to 2 hold the child's offset
from its vector's first such child, and HAS_CHILD is set unless it is a leaf. In lane i, bits 4 to 6 hold the
lane of the parent of the vector's i-th such child."""
COEFFICIENT_COUNT = 4
MISSING_RANK = -1


class ContributionLayout(NamedTuple):
    """A model as scalar-leaf trees, in groups of a few hundred splits that feed one output.

    A group's splits are ordered by depth, and each depth is padded to whole vectors. A split's slot is its
    index in the group plus VECTOR_LANES; slot 0 stands for no split.
    """

    output_count: int
    column_count: int
    max_depth: int
    block_row_count: int
    """The number of rows that the batch kernel takes through each tree together."""
    has_complement: int
    """1 if only output 0 is laid out, because the contributions to output 1 are its negatives."""
    ranked_features: Array  # int64: the feature that each ranked feature reads
    is_categorical: Array  # uint8 by ranked feature: whether its `edges` are codes rather than thresholds
    edge_starts: Array  # int64
    edges: Array  # float64, increasing within a ranked feature
    set_rank_indices: Array  # int64: the ranked feature that each category set tests
    set_first_words: Array  # int64: the number of leading zero words omitted from the set's bitset of ranks
    set_word_starts: Array  # int64
    set_words: Array  # int64, 32 bits used
    rank_indices: Array  # uint32 by split: a ranked feature, or `len(ranked_features)` plus a category set
    rank_offsets: Array  # int32 by split: a row goes to the light child if `rank + offset < limit`, wrapping
    rank_limits: Array  # int32 by split
    light_fractions: Array  # float32 by split: r
    path_fractions: Array  # float32 by split: z, negated if the split is under `previous_slots`' heavy child
    previous_slots: Array  # uint32 by split: the last ancestor that tests the same feature
    links: Array  # uint16 by split
    light_starts: Array  # uint32 by vector: the slot of its first light child
    heavy_starts: Array  # uint32 by vector: the slot of its first heavy child
    value_differences: Array  # float32 by split: light minus heavy reference leaf value, over `value_scale`
    origin_terms: Array  # float32 by split: the derivative at t = 0 for delta = 1, over `value_scale`
    accumulator_offsets: Array  # uint32 by split: VECTOR_LANES * its accumulator + its lane
    tree_point_counts: Array  # int64. The root of a group's i-th tree is the group's i-th split.
    group_split_starts: Array  # int64
    group_tree_starts: Array  # int64
    group_point_counts: Array  # int64: the maximum over the group's trees
    group_flush_outputs: Array  # int64: the output that the accumulators are added to after the group, or -1
    rule_starts: Array  # int64 by point count: where that quadrature rule starts, padded with zero weights
    points: Array  # float32
    weights: Array  # float32
    origin_weights: Array  # float32 by point count: the weight of t = 0
    accumulator_columns: Array  # int64: the input column of each float32 accumulator
    value_scale: Array  # (1,) float64
    expected_values: Array  # (outputs,) float64


class ContributionWorkspace(NamedTuple):
    """The temporary arrays of one thread. All start as zeros."""

    ranks: Array  # int32
    accumulators: Array  # float32, zero between calls
    path_slots: Array  # int64: by depth of the current path: 2 * slot, plus 1 for a light child
    path_deltas: Array  # float32 by depth and row
    path_coefficients: Array  # float32 by depth, coefficient and point
    path_values: Array  # float32 by depth, side, row and point
    split_depths: Array  # int32 by slot of the current group
    split_deltas: Array  # float32 by slot of the current group
    split_values: Array  # float32 by point and slot
    split_terms: Array  # float32 by vector and point: p, then weight * reach / f**2


def choose_block_row_count(max_depth: int, max_point_count: int, feature_count: int) -> int:
    """Return the block size: smaller for very deep or wide models, whose workspace is large."""
    row_bytes = 8 * (max_depth * max_point_count + feature_count + 1)
    row_count = _TARGET_BLOCK_BYTES // row_bytes // MIN_BLOCK_ROW_COUNT * MIN_BLOCK_ROW_COUNT
    return min(max(row_count, MIN_BLOCK_ROW_COUNT), MAX_BLOCK_ROW_COUNT)


def allocate_workspace(layout: ContributionLayout) -> ContributionWorkspace:
    """Allocate a workspace. Its size depends on the model and not on the number of rows."""
    level_count, ranked_count = layout.max_depth + 2, len(layout.ranked_features)
    max_point_count = int(layout.group_point_counts.max(initial=1))
    slot_counts = np.diff(layout.group_split_starts) + 2 * VECTOR_LANES
    slot_count = int(slot_counts.max(initial=1))
    value_count = int((slot_counts * layout.group_point_counts).max(initial=1))
    rank_count = max((ranked_count + 1) * layout.block_row_count, ranked_count + len(layout.set_rank_indices))
    return ContributionWorkspace(
        ranks=allocate_aligned(rank_count, np.int32),
        accumulators=allocate_aligned(
            (len(layout.accumulator_columns) + 1) * layout.block_row_count, np.float32
        ),
        path_slots=allocate_aligned(level_count, np.int64),
        path_deltas=allocate_aligned(level_count * layout.block_row_count, np.float32),
        path_coefficients=allocate_aligned(
            COEFFICIENT_COUNT * level_count * (max_point_count + VECTOR_LANES), np.float32
        ),
        path_values=allocate_aligned(2 * level_count * max_point_count * layout.block_row_count, np.float32),
        split_depths=allocate_aligned(slot_count, np.int32),
        split_deltas=allocate_aligned(slot_count, np.float32),
        split_values=allocate_aligned(value_count, np.float32),
        split_terms=allocate_aligned(2 * value_count, np.float32),
    )
