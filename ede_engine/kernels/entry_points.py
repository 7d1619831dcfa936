"""The kernels that callers invoke. Rows are processed in batches, one block of trees at a time."""

from typing import Any

import numpy as np

from ede_core.arrays import Array, KernelInt
from ede_engine.kernels.binning import bin_features
from ede_engine.kernels.early_exit import apply_checkpoint
from ede_engine.kernels.row_parallel import score_trees_row_parallel
from ede_engine.kernels.traversal import NODES, score_deep_tree, traverse_rows
from ede_engine.kernels.tree_parallel import BINNED_ROW, score_row
from ede_engine.layout.kernel_structs import CURSOR_COUNT, TILE_ROW_COUNT, ExitLayout, ModelLayout, Workspace
from ede_engine.native.jit import jit_force_inline, jit_ir_inline, jit_kernel
from ede_engine.native.structs import flatten_matrix
from ede_engine.simd.codegen import LANES
from ede_engine.simd.shuffles import CACHE_LINE
from ede_engine.simd.vectors import arange, full, store, where


@jit_force_inline
def _initialize_rows(
    layout: ModelLayout, workspace: Workspace, first: int, first_row: int, count: int
) -> None:
    """Put `count` input rows from `first_row` at batch index `first`.

    Lanes past the last row repeat its index, so that all are readable.
    """
    sums, score_count, stop_row = workspace.sums, len(layout.initial_sums), first_row + count
    workspace.row_state[BINNED_ROW] = -1
    for i in range(0, count, LANES):
        row_indices = arange(LANES) + (first_row + i)
        store(workspace.rows, first + i, where(row_indices < stop_row, row_indices, stop_row - 1))
        for accumulator in range(3 * score_count):
            value = layout.initial_sums[accumulator] if accumulator < score_count else 0
            store(sums, accumulator * layout.stride + first + i, full(LANES, value, sums.dtype))


@jit_ir_inline
def _score_block(
    layout: ModelLayout,
    workspace: Workspace,
    X: Array,
    block: Any,
    first: int,
    stop: int,
    by_row: bool,
    is_quantized: bool,
) -> None:
    """Add the trees of `block`, in order, to batch rows `first:stop`. With `by_row`, nothing is binned."""
    if by_row:
        for batch_index in range(first, stop):
            score_row(layout, workspace, X, block, batch_index)
        return
    bin_features(layout, workspace, X, block, first, stop)
    for group in layout.tree_groups[block.first_group : block.stop_group]:
        if layout.trees[group.first_tree].is_shallow:
            for tile in range(first, stop, TILE_ROW_COUNT):
                row_count = min(TILE_ROW_COUNT, stop - tile)
                score_trees_row_parallel(layout, workspace, group, tile, row_count, is_quantized)
        else:
            score_deep_tree(layout, workspace, flatten_matrix(X), group, first, stop)


@jit_kernel
def predict_classes(
    layout: ModelLayout,
    exits: ExitLayout,
    workspace: Workspace,
    X: Array,
    decisions: Array,
    stages: Array,
    evidence: Array,
) -> int:
    """Run the plan. Return the number of rows within rounding tolerance of a tie, whose decision is -1.

    `stages` and `evidence` may be empty. `X` must be C-contiguous unless every tree is shallow.
    """
    near_tie_count, final, zero = 0, len(layout.blocks), np.int64(0)  # a literal would compile callees again
    is_quantized = exits.is_exact != 0 and not len(stages)
    for start in range(0, len(X), layout.batch_row_count):
        batch = X[start : start + layout.batch_row_count]
        outputs = decisions[start:], stages[start:], evidence[start * len(layout.initial_sums) :]
        row_count: KernelInt = len(batch)
        first: KernelInt
        for index, block in enumerate(layout.blocks):
            checkpoint = final if is_quantized and index == final - 1 else index
            by_row, kept = row_count <= layout.single_row_threshold, zero
            binned = zero if by_row else block.stop_binned_feature
            for chunk in range(0, row_count, block.chunk_row_count):
                first, count = chunk, min(block.chunk_row_count, row_count - chunk)
                if not index:  # New rows follow the active ones, where the workspace is still in cache.
                    first = (kept + CACHE_LINE - 1) & -CACHE_LINE
                    _initialize_rows(layout, workspace, first, chunk, count)
                stop = first + count
                _score_block(layout, workspace, batch, block, first, stop, by_row, is_quantized)
                kept = apply_checkpoint(
                    layout, exits, workspace, outputs, checkpoint, first, stop, kept, binned
                )
            row_count = kept
        near_tie_count += apply_checkpoint(
            layout, exits, workspace, outputs, final, zero, row_count, zero, zero
        )
    return near_tie_count


@jit_kernel
def sum_leaf_values(layout: ModelLayout, workspace: Workspace, X: Array, totals: Array) -> None:
    """Sum every tree of a one-block layout into (rows, outputs) `totals`.

    `X` must be C-contiguous unless every tree is shallow.
    """
    block, sums, zero = layout.blocks[0], workspace.sums, np.int64(0)
    chunk_row_count = min(block.chunk_row_count, layout.batch_row_count)
    for start in range(0, len(X), chunk_row_count):
        batch = X[start : start + chunk_row_count]
        by_row = len(batch) <= layout.single_row_threshold
        _initialize_rows(layout, workspace, zero, zero, len(batch))
        _score_block(layout, workspace, batch, block, zero, len(batch), by_row, np.bool_(False))
        for output in range(len(layout.initial_sums)):
            for i in range(len(batch)):
                totals[np.uint64(start + i), output] = sums[np.uint64(output * layout.stride + i)]


@jit_kernel
def predict_leaves(layout: ModelLayout, workspace: Workspace, X: Array, stages: Array, leaves: Array) -> None:
    """Fill (stages, rows) `leaves` with each row's leaf in each of `stages`. `X` must be C-contiguous."""
    for first in range(0, len(X), layout.batch_row_count):
        batch = X[first : first + layout.batch_row_count]
        _initialize_rows(layout, workspace, np.int64(0), np.int64(0), len(batch))
        for index, stage in enumerate(stages):
            for start in range(0, len(batch), CURSOR_COUNT):
                row_count, tree = min(CURSOR_COUNT, len(batch) - start), layout.trees[stage]
                workspace.cursors[NODES : NODES + row_count] = tree.root
                traverse_rows(layout, workspace, flatten_matrix(batch), tree, start, row_count)
                for i in range(row_count):
                    leaves[index, np.uint64(first + start + i)] = workspace.exit_leaves[i]
