"""Adds the scores of leaves that are known by index: dense, sparse or linear. See `LeafScores`."""

from typing import Any

import numpy as np

from ede_core.arrays import Array
from ede_engine.layout.kernel_structs import ModelLayout, Workspace
from ede_engine.native.arrays import slice_from
from ede_engine.native.jit import jit_force_inline, jit_internal
from ede_engine.simd.gathers import WORD_LANES, gather
from ede_engine.simd.vectors import arange, disable_unrolling, load, store, where


@jit_force_inline
def _compute_linear_score(layout: ModelLayout, leaf: int, row: Array) -> Any:
    """The kernel form of `LinearLeaves.compute_scores`."""
    score = layout.linear_constants[leaf]
    features = layout.term_indices
    coefficients = layout.linear_coefficients
    for term in range(np.uint64(layout.term_starts[leaf]), np.uint64(layout.term_starts[leaf + 1])):
        value = row[np.uint32(features[term])]
        if value != value:
            return layout.leaf_values[leaf]
        score += coefficients[term] * value
    return layout.leaf_values.dtype.type(score * layout.linear_scales[leaf])


@jit_force_inline
def _add_leaf_terms(layout: ModelLayout, sums: Array, tree: Any, leaf: int, row: Array) -> None:
    """Add a sparse or linear leaf to the row whose sums start at `sums[0]`."""
    stride, weighted = layout.stride, slice_from(sums, len(layout.initial_sums) * layout.stride)
    if len(layout.linear_constants):
        offset, score = np.uint64(tree.accumulator_index * stride), _compute_linear_score(layout, leaf, row)
        sums[offset] += score
        if layout.is_weighted:
            weighted[offset] += score * tree.weight
        return
    for term in range(np.uint64(layout.term_starts[leaf]), np.uint64(layout.term_starts[leaf + 1])):
        offset, score = np.uint64(layout.term_indices[term] * stride), layout.leaf_values[term]
        sums[offset] += score
        if layout.is_weighted:
            weighted[offset] += score * tree.weight


@jit_internal
def add_tree_scores(
    layout: ModelLayout, workspace: Workspace, values: Array, tree: Any, first: int, row_count: int
) -> None:
    """Add `workspace.exit_leaves` of one tree to the batch rows from `first`. `values` is the flat input."""
    disable_unrolling()
    leaves, width, sums = workspace.exit_leaves, layout.width, slice_from(workspace.sums, first)
    if len(layout.term_starts):
        for i in range(row_count):
            row = slice_from(values, workspace.rows[np.uint64(first + i)] * len(workspace.row))
            _add_leaf_terms(layout, slice_from(sums, i), tree, leaves[i], row)
        return
    for i in range(0, row_count, WORD_LANES):
        store(leaves, i, where(arange(WORD_LANES) < row_count - i, load(leaves, i, WORD_LANES) * width, 0))
    for output in range(width):
        scores, weight = slice_from(layout.leaf_values, output), tree.weight
        totals = slice_from(sums, (tree.accumulator_index + output) * layout.stride)
        weighted = slice_from(totals, len(layout.initial_sums) * layout.stride)
        for i in range(0, row_count, WORD_LANES):
            score = gather(scores, leaves, i)
            store(totals, i, load(totals, i, WORD_LANES) + score)
            if weight != 0:
                store(weighted, i, load(weighted, i, WORD_LANES) + score * weight)


@jit_internal
def add_row_scores(
    layout: ModelLayout, workspace: Workspace, row: Array, trees: Array, leaves: Array, batch_index: int
) -> None:
    """Add `leaves` of `trees`, in order, to one batch row, whose features are `row`."""
    disable_unrolling()
    sums = slice_from(workspace.sums, batch_index)
    if len(layout.term_starts):
        for i in range(len(trees)):
            _add_leaf_terms(layout, sums, trees[i], leaves[i], row)
        return
    width, weighted, first = layout.width, slice_from(sums, len(layout.initial_sums) * layout.stride), 0
    while first < len(trees):
        stop = min(first + trees[first].remaining_in_run, len(trees))
        for output in range(width):
            offset = np.uint64((trees[first].accumulator_index + output) * layout.stride)
            total = sums[offset]
            weighted_total = weighted[offset]
            scores = slice_from(layout.leaf_values, output)
            for i in range(np.uint64(first), np.uint64(stop)):
                score = scores[np.uint64(leaves[i] * width)]
                total, weighted_total = total + score, weighted_total + score * trees[i].weight
            sums[offset], weighted[offset] = total, weighted_total
        first = stop
