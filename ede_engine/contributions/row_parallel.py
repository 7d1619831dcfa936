"""The batch kernel: rows in vector lanes, and a depth-first traversal of one tree at a time.

Depths count from 1. At depth k, `path_values` has two buffers. Buffer 2k holds the current split's term,
`weight * reach / f**2`, which is overwritten by its subtree value if it is a heavy child. Buffer 2k + 1 takes
a light child's value. Depth 0 is a virtual parent of the root, with term 1 and delta 0.
"""

from typing import Any

import numpy as np

from ede_core.arrays import Array
from ede_engine.contributions.arithmetic import UNDERFLOW_GUARD, divide, multiply_add
from ede_engine.contributions.ranks import compute_set_rank
from ede_engine.contributions.structs import (
    COEFFICIENT_COUNT,
    HAS_CHILD,
    HEAVY_SHIFT,
    VECTOR_LANES,
)
from ede_engine.native.jit import jit_force_inline, jit_internal, jit_ir_inline
from ede_engine.simd.codegen import LANES
from ede_engine.simd.vectors import disable_unrolling, full, load, store, where

# A point's first coefficient is t / f. The last two give the split's term from its parent's:
# term = parent_term * (intercept + slope * parent_delta).
_SQUARED_FACTOR, _TERM_INTERCEPT, _TERM_SLOPE = range(1, COEFFICIENT_COUNT)


@jit_force_inline
def _broadcast(array: Array, index: int) -> Any:
    return full(LANES, array[np.uint64(index)], np.float32)


@jit_ir_inline
def _compute_coefficients(
    layout: Any,
    workspace: Any,
    split: int,
    edge_fraction: float,
    is_light: bool,
    depth: int,
    point_count: int,
) -> None:
    """Compute the split's COEFFICIENT_COUNT values for each point. `edge_fraction` is its cover fraction."""
    coefficients, ones = workspace.path_coefficients, full(VECTOR_LANES, 1, np.float32)
    path_fraction = full(VECTOR_LANES, abs(layout.path_fractions[split]), np.float32)
    rule_start, stride = layout.rule_starts[np.uint64(point_count)], point_count + VECTOR_LANES
    for point in range(0, point_count, VECTOR_LANES):
        index = COEFFICIENT_COUNT * depth * stride + point
        parent_index = index - COEFFICIENT_COUNT * stride
        points = load(layout.points, rule_start + point, VECTOR_LANES)
        factor = multiply_add(ones - points, path_fraction, points)
        reciprocal = divide(ones, factor)
        if depth > 1:
            ratio = load(coefficients, parent_index + _SQUARED_FACTOR * stride, VECTOR_LANES)
            parent_slope = load(coefficients, parent_index, VECTOR_LANES) * (1 if is_light else -1)
        else:
            ratio, parent_slope = load(layout.weights, rule_start + point, VECTOR_LANES), ones
        ratio = ratio * (reciprocal * reciprocal)
        store(coefficients, index, points * reciprocal)
        store(coefficients, index + _SQUARED_FACTOR * stride, factor * factor)
        store(coefficients, index + _TERM_INTERCEPT * stride, ratio * edge_fraction)
        store(coefficients, index + _TERM_SLOPE * stride, ratio * parent_slope)


@jit_ir_inline
def _compute_deltas(layout: Any, workspace: Any, split: int, depth: int, row_count: int) -> None:
    block_size = layout.block_row_count
    ranks, deltas = workspace.ranks, workspace.path_deltas
    rank_index, ranked_count = np.int64(layout.rank_indices[split]), len(layout.ranked_features)
    if rank_index >= ranked_count:
        set_index, rank_index = rank_index - ranked_count, np.int64(ranked_count)
        source = layout.set_rank_indices[set_index] * block_size
        for row in range(row_count):
            rank = compute_set_rank(layout, set_index, ranks[np.uint64(source + row)])
            ranks[np.uint64(rank_index * block_size + row)] = rank

    offset, limit = layout.rank_offsets[split], layout.rank_limits[split]
    light_fraction, path_fraction = layout.light_fractions[split], layout.path_fractions[split]
    light_delta, heavy_delta = full(LANES, np.float32(1) - light_fraction, np.float32), -light_fraction
    previous_depth = workspace.split_depths[layout.previous_slots[split]]
    for row in range(0, row_count, LANES):
        goes_light = load(ranks, rank_index * block_size + row, LANES) + offset < limit
        delta = where(goes_light, light_delta, heavy_delta)
        if previous_depth:
            is_on_path = load(deltas, previous_depth * block_size + row, LANES) * path_fraction > 0
            delta = where(is_on_path, delta, 0)
        store(deltas, depth * block_size + row, delta)


@jit_force_inline
def _compute_term_ratio(coefficients: Array, index: int, stride: int, parent_delta: Any) -> Any:
    slope = _broadcast(coefficients, index + _TERM_SLOPE * stride)
    return multiply_add(parent_delta, slope, _broadcast(coefficients, index + _TERM_INTERCEPT * stride))


@jit_ir_inline
def _store_terms(layout: Any, workspace: Any, depth: int, point_count: int, row_count: int) -> None:
    block_size = layout.block_row_count
    values, deltas, coefficients = workspace.path_values, workspace.path_deltas, workspace.path_coefficients
    buffer_size, stride = point_count * block_size, point_count + VECTOR_LANES
    index, first_point = 2 * (depth - 1) * buffer_size, COEFFICIENT_COUNT * depth * stride
    for row in range(0, row_count, LANES):
        parent_delta = load(deltas, (depth - 1) * block_size + row, LANES)
        for point in range(first_point, first_point + point_count):
            ratio = _compute_term_ratio(coefficients, point, stride, parent_delta)
            term = multiply_add(load(values, index, LANES), ratio, full(LANES, UNDERFLOW_GUARD, np.float32))
            store(values, index + 2 * buffer_size, term)
            index += LANES


@jit_force_inline
def _finish_split(
    layout: Any,
    workspace: Any,
    split: int,
    is_light: bool,
    depth: int,
    point_count: int,
    row_count: int,
    has_light: bool,
    has_heavy: bool,
) -> None:
    """Compute the split's subtree value from its children's, and accumulate its contribution.

    has_light, has_heavy: whether each child is a split. They are constants at each call, so that the loop is
        specialised. A split with two leaves computes its term here, and never stores it.
    """
    block_size = layout.block_row_count
    values, deltas, coefficients = workspace.path_values, workspace.path_deltas, workspace.path_coefficients
    accumulators, stride = workspace.accumulators, point_count + VECTOR_LANES
    buffer_size, first_point = point_count * block_size, COEFFICIENT_COUNT * depth * stride
    accumulator_start = layout.accumulator_offsets[split] // VECTOR_LANES * block_size
    light_fraction, value_difference = layout.light_fractions[split], layout.value_differences[split]
    scale, has_splits = abs(layout.path_fractions[split]), has_light or has_heavy
    origin_term = layout.origin_terms[split] * layout.origin_weights[np.uint64(point_count)]
    if not has_splits:
        scale, light_fraction = scale * value_difference, light_fraction * value_difference
    intercept, index = full(LANES, light_fraction, np.float32), 2 * depth * buffer_size
    for row in range(0, row_count, LANES):
        delta = load(deltas, depth * block_size + row, LANES)
        total = full(LANES, 0, np.float32)
        if has_splits:
            for point in range(first_point, first_point + point_count):
                difference = full(LANES, value_difference, np.float32)
                if has_light:
                    difference = difference + load(values, index + 3 * buffer_size, LANES)
                if has_heavy:
                    heavy_value = load(values, index + 2 * buffer_size, LANES)
                    difference = difference - heavy_value
                total = multiply_add(load(values, index, LANES), difference, total)
                probability = multiply_add(delta, _broadcast(coefficients, point), intercept)
                value = (
                    multiply_add(probability, difference, heavy_value)
                    if has_heavy
                    else probability * difference
                )
                store(values, index + is_light * buffer_size, value)
                index += LANES
        else:
            parent_delta, scaled_delta = (
                load(deltas, (depth - 1) * block_size + row, LANES),
                delta * value_difference,
            )
            for point in range(first_point, first_point + point_count):
                parent_term = load(values, index - 2 * buffer_size, LANES)
                ratio = _compute_term_ratio(coefficients, point, stride, parent_delta)
                total = multiply_add(parent_term, ratio, total)
                value = multiply_add(scaled_delta, _broadcast(coefficients, point), intercept)
                store(values, index + is_light * buffer_size, value)
                index += LANES
        total = multiply_add(total, full(LANES, scale, np.float32), full(LANES, origin_term, np.float32))
        delta = load(deltas, depth * block_size + row, LANES)
        contribution = multiply_add(total, delta, load(accumulators, accumulator_start + row, LANES))
        store(accumulators, accumulator_start + row, contribution)


@jit_force_inline
def _get_child_slot(layout: Any, split: int, is_light: bool) -> int:
    """Return the slot of one child of `split`, or 0 for a leaf."""
    link, vector = np.int64(layout.links[split]), split // np.uint64(VECTOR_LANES)
    start = layout.light_starts[vector] if is_light else layout.heavy_starts[vector]
    if not is_light:
        link >>= HEAVY_SHIFT
    return start + link % VECTOR_LANES if link & HAS_CHILD else 0


@jit_internal
def accumulate_block_group(layout: Any, workspace: Any, group: int, row_count: int) -> None:
    """Add the contributions of a group's trees, for the ranked block, to `workspace.accumulators`."""
    disable_unrolling()
    path_slots, first_tree = workspace.path_slots, layout.group_tree_starts[group]
    base = layout.group_split_starts[group] - VECTOR_LANES
    for tree in range(first_tree, layout.group_tree_starts[group + 1]):
        point_count = layout.tree_point_counts[tree]
        for index in range(0, point_count * layout.block_row_count, LANES):
            store(workspace.path_values, index, full(LANES, 1, np.float32))
        depth, slot, is_light, edge_fraction = 0, tree - first_tree + VECTOR_LANES, True, np.float32(1)
        while slot:
            depth += 1
            split = np.uint64(base + slot)
            path_slots[np.uint64(depth)] = 2 * slot + is_light
            workspace.split_depths[np.uint64(slot)] = depth
            _compute_coefficients(layout, workspace, split, edge_fraction, is_light, depth, point_count)
            _compute_deltas(layout, workspace, split, depth, row_count)
            is_light = layout.links[split] & HAS_CHILD != 0
            slot = _get_child_slot(layout, split, is_light)
            if slot:
                _store_terms(layout, workspace, depth, point_count, row_count)
            while not slot and depth:
                was_light, link = path_slots[np.uint64(depth)] & 1, layout.links[split]
                arguments = layout, workspace, split, was_light, depth, point_count, row_count
                if link & HAS_CHILD and link >> HEAVY_SHIFT & HAS_CHILD:
                    _finish_split(*arguments, True, True)
                elif link & HAS_CHILD:
                    _finish_split(*arguments, True, False)
                elif link >> HEAVY_SHIFT & HAS_CHILD:
                    _finish_split(*arguments, False, True)
                else:
                    _finish_split(*arguments, False, False)
                depth -= 1
                if depth:
                    split = np.uint64(base + (path_slots[np.uint64(depth)] >> 1))
                    slot = _get_child_slot(layout, split, False) * was_light
            edge_fraction = layout.light_fractions[split]
            if not is_light:
                edge_fraction = np.float32(1) - edge_fraction
