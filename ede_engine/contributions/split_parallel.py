"""The single-row kernel: splits of one depth in vector lanes, in branch-free passes over a group of trees.

The light children of a vector of splits are consecutive, and so are its heavy children. So one permute moves
values between a vector and its children, in either direction. `split_values` has a plane of slots for each
point. A slot holds the split's reach after the downward pass, and its subtree value after the upward pass.
"""

from typing import Any

import numpy as np

from ede_core.arrays import Array
from ede_engine.contributions.arithmetic import (
    UNDERFLOW_GUARD,
    absolute,
    divide,
    multiply_add,
    permute,
    scatter,
)
from ede_engine.contributions.structs import HAS_CHILD, HEAVY_SHIFT, SOURCE_LANE_SHIFT, VECTOR_LANES
from ede_engine.native.jit import jit_force_inline, jit_internal
from ede_engine.simd.lookups import take
from ede_engine.simd.vectors import astype, disable_unrolling, full, load, store, where


@jit_force_inline
def _broadcast(value: float) -> Any:
    return full(VECTOR_LANES, value, np.float32)


@jit_force_inline
def _load_vector(array: Array, start: int) -> Any:
    return load(array, start, VECTOR_LANES)


@jit_force_inline
def _compute_deltas(layout: Any, workspace: Any, split: int) -> Any:
    """Return delta for the vector of splits that starts at `split`."""
    rank = take(workspace.ranks, 0, _load_vector(layout.rank_indices, split))
    goes_light = rank + _load_vector(layout.rank_offsets, split) < _load_vector(layout.rank_limits, split)
    delta = where(goes_light, _broadcast(1), 0) - _load_vector(layout.light_fractions, split)
    previous_delta = take(workspace.split_deltas, 0, _load_vector(layout.previous_slots, split))
    return where(previous_delta * _load_vector(layout.path_fractions, split) > 0, delta, 0)


@jit_internal
def propagate_reach(layout: Any, workspace: Any, group: int) -> None:
    """Run the downward pass over a group, for the ranked row. The roots' reach is the quadrature weight."""
    disable_unrolling()
    values, terms, points = workspace.split_values, workspace.split_terms, layout.points
    first_split, stop_split = layout.group_split_starts[group], layout.group_split_starts[group + 1]
    plane_size, point_count = stop_split - first_split + 2 * VECTOR_LANES, layout.group_point_counts[group]
    rule_start, index = layout.rule_starts[point_count], 0
    for point in range(point_count):
        for root in range(
            0, layout.group_tree_starts[group + 1] - layout.group_tree_starts[group], VECTOR_LANES
        ):
            store(
                values,
                point * plane_size + VECTOR_LANES + root,
                _broadcast(layout.weights[rule_start + point]),
            )
    workspace.split_deltas[0] = 1
    for slot in range(VECTOR_LANES, stop_split - first_split + VECTOR_LANES, VECTOR_LANES):
        split = first_split + slot - VECTOR_LANES
        delta = _compute_deltas(layout, workspace, split)
        store(workspace.split_deltas, slot, delta)
        light_fraction = _load_vector(layout.light_fractions, split)
        path_fraction = absolute(_load_vector(layout.path_fractions, split))
        complement = _broadcast(1) - path_fraction
        light_lanes = astype(_load_vector(layout.links, split), np.int32) >> SOURCE_LANE_SHIFT
        heavy_lanes, vector = light_lanes >> HEAVY_SHIFT, np.uint64(split) // np.uint64(VECTOR_LANES)
        light_start, heavy_start = (
            np.int64(layout.light_starts[vector]),
            np.int64(layout.heavy_starts[vector]),
        )
        for point in range(point_count):
            plane, t = point * plane_size, _broadcast(points[np.uint64(rule_start + point)])
            reciprocal = divide(_broadcast(1), multiply_add(complement, t, path_fraction))
            probability = multiply_add(delta * t, reciprocal, light_fraction)
            reach = _load_vector(values, plane + slot)
            light_reach = multiply_add(reach, probability, _broadcast(UNDERFLOW_GUARD))
            # Each store may overrun its children. A later store, in slot order, overwrites those lanes.
            store(values, plane + light_start, permute(light_reach, light_lanes))
            store(values, plane + heavy_start, permute(reach - light_reach, heavy_lanes))
            store(terms, index, probability)
            store(terms, index + VECTOR_LANES, reciprocal * reciprocal * reach)
            index += 2 * VECTOR_LANES


@jit_internal
def propagate_values(layout: Any, workspace: Any, group: int) -> None:
    """Run the upward pass over a group, and add its contributions to `workspace.accumulators`."""
    disable_unrolling()
    values, terms, accumulators = workspace.split_values, workspace.split_terms, workspace.accumulators
    first_split, stop_split = layout.group_split_starts[group], layout.group_split_starts[group + 1]
    plane_size, point_count = stop_split - first_split + 2 * VECTOR_LANES, layout.group_point_counts[group]
    for slot in range(stop_split - first_split, 0, -VECTOR_LANES):
        split, index = first_split + slot - VECTOR_LANES, 2 * (slot - VECTOR_LANES) * point_count
        light_lanes = astype(_load_vector(layout.links, split), np.int32)
        heavy_lanes, vector = light_lanes >> HEAVY_SHIFT, np.uint64(split) // np.uint64(VECTOR_LANES)
        has_light, has_heavy = light_lanes & HAS_CHILD == HAS_CHILD, heavy_lanes & HAS_CHILD == HAS_CHILD
        light_start, heavy_start = (
            np.int64(layout.light_starts[vector]),
            np.int64(layout.heavy_starts[vector]),
        )
        value_difference, total = _load_vector(layout.value_differences, split), _broadcast(0)
        for point in range(point_count):
            plane = point * plane_size
            light_value = where(has_light, permute(_load_vector(values, plane + light_start), light_lanes), 0)
            heavy_value = where(has_heavy, permute(_load_vector(values, plane + heavy_start), heavy_lanes), 0)
            difference = light_value + value_difference - heavy_value
            store(values, plane + slot, multiply_add(_load_vector(terms, index), difference, heavy_value))
            total = multiply_add(_load_vector(terms, index + VECTOR_LANES), difference, total)
            index += 2 * VECTOR_LANES
        origin_term = _load_vector(layout.origin_terms, split) * layout.origin_weights[np.uint64(point_count)]
        total = multiply_add(total, absolute(_load_vector(layout.path_fractions, split)), origin_term)
        delta, offsets = (
            _load_vector(workspace.split_deltas, slot),
            _load_vector(layout.accumulator_offsets, split),
        )
        scatter(accumulators, offsets, multiply_add(total, delta, take(accumulators, 0, offsets)))
