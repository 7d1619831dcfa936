"""The structs that the tree kernels take, and the records and sizes that they share with the layout code."""

from typing import NamedTuple

import numpy as np

from ede_core.arrays import Array
from ede_engine.simd.codegen import LANES

TILE_ROW_COUNT = 8 * LANES
"""The number of rows per bitvector: one bit of a register each."""
BINNING_ROW_COUNT = 128
"""The number of rows that are binned together."""
CURSOR_COUNT = 1024
"""The number of (row, tree) cursors that are traversed in lockstep."""
CURSOR_STRIDE = CURSOR_COUNT + LANES + 16
"""The length of each section of `Workspace.cursors`, with padding for whole-register access."""


def _make_record(dtype: type, names: str, *other_fields: tuple[str, type]) -> np.dtype:
    return np.dtype([*((name, dtype) for name in names.split()), *other_fields])


BLOCK = _make_record(
    np.int64,
    "first_tree stop_tree first_group stop_group first_binned_feature stop_binned_feature "
    "chunk_row_count has_categories",
)
"""The trees between two checkpoints, and the binned features that they are the first to use."""
TREE_GROUP = _make_record(
    np.int64,
    "first_tree first_batch stop_batch first_numeric stop_numeric first_categorical stop_categorical "
    "condition_count",
)
"""Consecutive shallow trees that share their condition bitvectors, or one deep tree."""
TREE_BATCH = _make_record(
    np.uint32,
    "first_tree stop_tree first_conjunction stop_conjunction table_size",
    ("scale", np.float32),
    ("first_table", np.int64),
)
"""Trees of one group that are added to an accumulator while it stays in registers."""
TREE = _make_record(
    np.uint32,
    "first_match match_group_count first_leaf leaf_count accumulator_index top_subtree_start root "
    "remaining_in_run",
    ("weight", np.float32),
    ("is_shallow", np.int16),
    ("has_categories", np.int16),
)
"""`remaining_in_run` counts this tree and the consecutive ones after it that add to the same accumulator."""


class ModelLayout(NamedTuple):
    """A model as flat arrays, in the order of a plan.

    The fields are documented where they are built: `Conditions`, `Matches`, `InterleavedSplits`,
    `LeafScores`, `LeafTables` and `build_nodes`.
    """

    blocks: Array
    tree_groups: Array
    tree_batches: Array
    trees: Array
    # Binning and bitvector evaluation
    binned_features: Array
    bin_thresholds: Array
    bin_search_table: Array
    lowest_code: Array
    numeric_conditions: Array
    categorical_features: Array
    categorical_members: Array
    categorical_bitvectors: Array
    conjunctions: Array
    leaf_matches: Array
    leaf_tables: Array
    quantized_tables: Array
    # Tree-parallel evaluation
    interleaved_splits: Array
    interleaved_starts: Array
    interleaved_first_leaves: Array
    code_masks: Array
    # Traversal
    nodes: Array
    node_thresholds: Array
    top_subtree_nodes: Array
    code_sets: Array
    set_words: Array
    set_codes: Array
    # Leaf scores
    leaf_values: Array
    term_starts: Array
    term_indices: Array
    linear_constants: Array
    linear_coefficients: Array
    linear_scales: Array
    width: int

    initial_sums: Array
    batch_row_count: int
    stride: int
    single_row_threshold: int
    is_weighted: int


class ExitLayout(NamedTuple):
    """A plan's checkpoints, plus a final one that classifies the rows that are not near a tie.

    Arrays are (checkpoints, scores) or (checkpoints, classes), flattened. `cell_count` is 0 without tables.
    If `is_exact`, the exits are lossless, and are skipped when the caller asks for stages and evidence.
    """

    carry: Array
    gain: Array
    bias: Array
    low: Array
    scale: Array
    tables: Array
    cell_count: int
    bounds: Array
    saturation: Array
    is_exact: int


class Workspace(NamedTuple):
    """One thread's row batch. `bins` has `stride` items per binned feature, and `sums` per accumulator.

    The accumulators are the running sums, then the block's weighted sums, then the evidence.
    """

    rows: Array
    bins: Array
    sums: Array
    offsets: Array
    transposed_values: Array
    search_buffer: Array
    bitvectors: Array
    leaf_indices: Array
    cursors: Array
    cursor_thresholds: Array
    exit_leaves: Array
    exit_classes: Array
    row: Array
    row_bins: Array
    code_mask_offsets: Array
    true_lane_masks: Array
    row_state: Array
