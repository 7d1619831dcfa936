"""Arranges the splits of a range of trees in the groups and vectors of a ContributionLayout."""

from typing import NamedTuple

import numpy as np

from ede_core.arrays import Array
from ede_engine.contributions.conditions import accumulate_starts
from ede_engine.contributions.paths import SplitPaths
from ede_engine.contributions.quadrature import count_points
from ede_engine.contributions.structs import HAS_CHILD, HEAVY_SHIFT, SOURCE_LANE_SHIFT, VECTOR_LANES

GROUP_SPLIT_COUNT = 2048
"""Larger groups need less padding, and a larger workspace."""


class GroupedSplits(NamedTuple):
    """Each output's scalar trees. An entry is a split whose subtree varies in one of the leaf values.

    splits, value_indices: the split and the index of the leaf value, by entry.
    positions: each entry's index in the padded split arrays, which have `length` items.
    entry_fields: layout arrays by entry.
    fields: layout arrays by padded split, vector, tree or group.
    """

    splits: Array
    value_indices: Array
    positions: Array
    length: int
    entry_fields: dict[str, Array]
    fields: dict[str, Array]


def find_run_starts(*keys: Array) -> Array:
    """Return the indices at which any of the non-negative `keys` changes, including 0."""
    return np.flatnonzero(np.any([np.diff(key, prepend=-1) != 0 for key in keys], axis=0))


def group_splits(
    paths: SplitPaths, varies: Array, first_outputs: Array, flush_split_count: int
) -> GroupedSplits:
    """Group the entries that are set in the (splits, width) mask `varies`. `first_outputs` is by tree."""
    value_indices, splits = np.nonzero(varies.T)
    outputs = first_outputs[paths.trees[splits]] + value_indices
    tree_starts = find_run_starts(value_indices, paths.trees[splits])
    point_counts = count_points(np.maximum.reduceat(paths.feature_counts[splits], tree_starts))
    point_counts = np.repeat(point_counts, np.diff(tree_starts, append=len(splits)))
    # The single-row kernel uses a group's largest point count, so similar trees are grouped.
    order = np.lexsort((point_counts, outputs))
    splits, value_indices, outputs, point_counts = (
        a[order] for a in (splits, value_indices, outputs, point_counts)
    )

    tree_starts = find_run_starts(outputs, paths.trees[splits])
    group_tree_starts = find_run_starts(outputs[tree_starts], tree_starts // GROUP_SPLIT_COUNT)
    group_starts = tree_starts[group_tree_starts]
    is_flushed = np.zeros(len(group_starts), bool)
    is_flushed[find_run_starts(outputs[group_starts], group_starts // flush_split_count) - 1] = True
    groups = np.repeat(np.arange(len(group_starts)), np.diff(group_starts, append=len(splits)))

    # Leaves, constant subtrees and "no split" (-1, the last leaf) have the entry -1.
    entries = np.full((len(varies) + len(paths.leaf_probabilities), varies.shape[1]), -1, np.int32)
    entries[splits, value_indices] = np.arange(len(splits))
    children = entries[paths.children[splits], value_indices[:, None]]
    positions, length = _assign_positions(groups, paths.depths[splits], children)
    group_positions = positions[group_starts]
    slots = np.append(positions - group_positions[groups] + VECTOR_LANES, 0)
    fields = {
        "tree_point_counts": point_counts[tree_starts],
        "group_split_counts": np.diff(group_positions, append=length),
        "group_tree_counts": np.diff(group_tree_starts, append=len(tree_starts)),
        "group_point_counts": np.maximum.reduceat(point_counts, group_starts),
        "group_flush_outputs": np.where(is_flushed, outputs[group_starts], -1),
        **_encode_links(positions, slots[children], length),
    }
    entry_fields = {
        "light_fractions": paths.light_fractions[splits],
        "path_fractions": paths.path_fractions[splits],
        "previous_slots": slots[entries[paths.previous_splits[splits], value_indices]],
    }
    return GroupedSplits(splits, value_indices, positions, length, entry_fields, fields)


def _assign_positions(groups: Array, depths: Array, children: Array) -> tuple[Array, int]:
    """Return each entry's position, and the padded length. Each depth of a group fills whole vectors.

    Within a depth, entries are ordered by their parent's vector, then light before heavy, then by lane.
    """
    order = np.lexsort((depths, groups))
    level_starts = find_run_starts(groups[order], depths[order])
    level_sizes = np.diff(level_starts, append=len(order))
    padded_starts = accumulate_starts(level_sizes + -level_sizes % VECTOR_LANES)
    sorted_positions = np.arange(len(order)) + np.repeat(padded_starts[:-1] - level_starts, level_sizes)
    positions_by_depth = sorted_positions[np.argsort(depths[order], kind="stable")]

    positions, level, start = np.empty(len(order), np.int64), np.flatnonzero(depths == 0), 0
    while len(level):
        positions[level] = positions_by_depth[start : start + len(level)]
        start += len(level)
        sides, parents = np.nonzero(children[level].T >= 0)
        child_order = np.argsort(positions[level[parents]] // VECTOR_LANES, kind="stable")
        level = children[level[parents], sides][child_order]
    return positions, int(padded_starts[-1])


def _encode_links(positions: Array, child_slots: Array, length: int) -> dict[str, Array]:
    """Return `links`, `light_starts` and `heavy_starts`, from the (entries, 2) slots of the children."""
    links, fields = np.zeros((length // VECTOR_LANES, VECTOR_LANES), np.int64), {}
    for name, slots, shift in zip(
        ("light_starts", "heavy_starts"), child_slots.T, (0, HEAVY_SHIFT), strict=True
    ):
        lane_slots = np.zeros_like(links)
        lane_slots.ravel()[positions] = slots
        has_child = lane_slots > 0
        fields[name] = np.take_along_axis(lane_slots, has_child.argmax(axis=1, keepdims=True), axis=1)[:, 0]
        child_offsets = np.where(has_child, lane_slots - fields[name][:, None] + HAS_CHILD, 0)
        source_lanes = np.argsort(~has_child, axis=1, kind="stable")
        links |= (child_offsets | source_lanes << SOURCE_LANE_SHIFT) << shift
    return fields | {"links": links.ravel()}
