"""Scores one row. Shallow trees are evaluated tree-parallel, one tree per lane; deep trees are traversed."""

from typing import Any

import numpy as np

from ede_core.arrays import Array
from ede_engine.kernels.binning import bin_value
from ede_engine.kernels.leaf_scores import add_row_scores
from ede_engine.kernels.traversal import CURSOR_IDS, NODES, traverse_nodes
from ede_engine.layout.binned_features import CATEGORY_BIN_COUNT
from ede_engine.layout.kernel_structs import CURSOR_COUNT, ModelLayout, Workspace
from ede_engine.native.arrays import slice_from
from ede_engine.native.jit import jit_force_inline, jit_internal
from ede_engine.native.structs import flatten_matrix
from ede_engine.simd.codegen import LANES
from ede_engine.simd.lookups import lookup_bytes
from ede_engine.simd.vectors import astype, bits_to_mask, disable_unrolling, full, load, store, where

BINNED_ROW, _EVALUATED_GROUP = 0, 1
"""`Workspace.row_state`: the row in `row_bins`, and the group of trees in `exit_leaves`; -1 for none."""


@jit_force_inline
def _bin_row(layout: ModelLayout, workspace: Workspace, X: Array, row_index: int) -> None:
    mask_count, step_count = 0, layout.interleaved_starts[-1]
    for index in range(len(layout.binned_features)):
        binned = layout.binned_features[index]
        bin_index = bin_value(layout, binned, X[row_index, np.uint32(binned.feature)])
        workspace.row_bins[index] = bin_index
        if not binned.search_depth:
            workspace.code_mask_offsets[mask_count] = (
                mask_count * CATEGORY_BIN_COUNT + bin_index
            ) * step_count
            mask_count += 1


@jit_force_inline
def _find_group_leaves(layout: ModelLayout, workspace: Workspace, group: int) -> None:
    """Fill `workspace.exit_leaves` for a group of `LANES` interleaved trees."""
    splits, bins, true_lane_masks = layout.interleaved_splits, workspace.row_bins, workspace.true_lane_masks
    first = layout.interleaved_starts[group]
    step_count = layout.interleaved_starts[group + 1] - first
    if len(workspace.code_mask_offsets):
        true_lane_masks[:step_count] = 0
        for mask_offset in workspace.code_mask_offsets:
            masks = layout.code_masks[mask_offset + first :]
            for step in range(step_count):
                true_lane_masks[step] |= masks[step]
    leaf_indices = full(LANES, -128, np.int8)  # bytes compare as signed
    for step in range(step_count):
        offset = 3 * LANES * (first + step)
        values = lookup_bytes(bins, 0, len(layout.binned_features), load(splits, offset, LANES))
        is_true = (values > load(splits, offset + LANES, LANES)) | bits_to_mask(true_lane_masks[step], LANES)
        leaf_indices = where(
            is_true & (leaf_indices >= load(splits, offset + 2 * LANES, LANES)),
            step - 127,
            leaf_indices,
        )
    first_leaves = load(layout.interleaved_first_leaves, group * LANES, LANES)
    store(workspace.exit_leaves, 0, first_leaves + astype(leaf_indices ^ -128, np.uint32))


@jit_internal
def score_row(layout: ModelLayout, workspace: Workspace, X: Array, block: Any, batch_index: int) -> None:
    """Add the scores of the trees of `block` to the sums of one batch row."""
    disable_unrolling()
    leaves, cursors, state, row = workspace.exit_leaves, workspace.cursors, workspace.row_state, workspace.row
    row_index = np.uint32(workspace.rows[np.uint64(batch_index)])
    if len(layout.interleaved_starts):
        if state[BINNED_ROW] != row_index:
            _bin_row(layout, workspace, X, row_index)
            state[BINNED_ROW], state[_EVALUATED_GROUP] = row_index, -1
        for group in range(block.first_tree // LANES, (block.stop_tree - 1) // LANES + 1):
            if state[_EVALUATED_GROUP] != group:
                _find_group_leaves(layout, workspace, group)
                state[_EVALUATED_GROUP] = group
            first, stop = max(group * LANES, block.first_tree), min((group + 1) * LANES, block.stop_tree)
            group_leaves = slice_from(leaves, first - group * LANES)
            add_row_scores(layout, workspace, row, layout.trees[first:stop], group_leaves, batch_index)
        return

    if X.strides[1] == X.itemsize:
        row = flatten_matrix(X[row_index : row_index + 1])
    else:
        for feature in range(len(row)):
            row[feature] = X[row_index, feature]
    for start in range(block.first_tree, block.stop_tree, CURSOR_COUNT):
        trees = layout.trees[start : min(start + CURSOR_COUNT, block.stop_tree)]
        for i in range(len(trees)):
            cursors[NODES + i], cursors[CURSOR_IDS + i] = trees[i].root, i << 16
        traverse_nodes(layout, workspace, row, len(trees), block.has_categories != 0)
        add_row_scores(layout, workspace, row, trees, leaves, batch_index)
