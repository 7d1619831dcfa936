"""Derives, from the covers and links of a range of trees, the per-split quantities of the algorithm."""

from typing import NamedTuple

import numpy as np

from ede_core.arrays import Array
from ede_core.contributions import ScaledTrees
from ede_core.errors import ModelError

MAX_DEPTH = 2048
"""The workspace grows with the depth times the number of points, to at most 170 MB."""
MIN_FRACTION = 1e-12
"""Cover fractions are raised to this, because the kernels read a row's direction from the sign of delta."""


class SplitPaths(NamedTuple):
    """Arrays by split, for a range of trees. Nodes are numbered within the range: splits, then leaves."""

    levels: list[Array]
    """The splits at each depth."""
    trees: Array
    depths: Array
    is_right_light: Array
    children: Array
    """(splits, 2): the light and the heavy child node."""
    light_fractions: Array
    path_fractions: Array
    other_fractions: Array
    """The product of the cover fractions of the edges on the path that test other features."""
    previous_splits: Array
    """The last ancestor that tests the same feature, or -1."""
    feature_counts: Array
    """The number of distinct features on the path from the root to the split, inclusive."""
    leaf_probabilities: Array
    """By leaf: the product of the cover fractions on its path."""


def analyze_paths(member: ScaledTrees, first_tree: int, stop_tree: int) -> SplitPaths:
    """Analyze trees `first_tree` to `stop_tree - 1`, one depth of all of them at a time."""
    trees, leaf_covers = member.trees, member.leaf_covers
    splits = slice(*trees.split_starts[[first_tree, stop_tree]])
    starts = trees.split_starts[first_tree : stop_tree + 1] - splits.start
    split_count, features, links = int(starts[-1]), member.get_players(splits), trees.children[splits]
    tree = np.repeat(np.arange(stop_tree - first_tree), np.diff(starts))
    children = starts[tree, None] + np.where(links >= 0, links, split_count + tree[:, None] + ~links)
    levels = [starts[:-1][np.diff(starts) > 0]]
    while len(level := (nodes := children[levels[-1]].ravel())[nodes < split_count]):
        levels.append(level)
        if len(levels) > MAX_DEPTH:
            raise ModelError(
                f"contributions support trees of depth up to {MAX_DEPTH}, and tree "
                f"{first_tree + tree[level[0]]} is deeper. Train with a smaller maximum depth."
            )

    covers = np.concatenate(
        [np.zeros(split_count), leaf_covers[slice(*trees.leaf_starts[[first_tree, stop_tree]])]]
    )
    for level in reversed(levels):
        covers[level] = covers[children[level]].sum(axis=1)
    is_right_light = covers[children[:, 1]] < covers[children[:, 0]]
    children = np.where(is_right_light[:, None], children[:, ::-1], children)
    split_covers = covers[:split_count]
    light_fractions = np.divide(
        covers[children[:, 0]], split_covers, np.full(split_count, 0.5), where=split_covers > 0
    )
    edge_fractions = np.column_stack([light_fractions, 1 - light_fractions])

    # Edge 2s leads from split s to its light child, and edge 2s + 1 to its heavy child.
    parent_edges = np.full(len(covers), -1)
    parent_edges[children.ravel()] = np.arange(2 * split_count)
    previous_edges = _find_previous_edges(parent_edges[:split_count], features)
    depths, feature_counts = np.zeros((2, split_count), np.int64)
    probabilities = np.ones(len(covers))
    # Logarithms keep the ratio of two products finite when both underflow.
    log_fractions = np.log(np.maximum(edge_fractions, MIN_FRACTION))
    log_reaches, log_path_fractions = np.zeros(len(covers)), np.zeros(split_count)
    for depth, level in enumerate(levels):
        depths[level] = depth
        probabilities[children[level]] = probabilities[level, None] * edge_fractions[level]
        log_reaches[children[level]] = log_reaches[level, None] + log_fractions[level]
        repeated = level[previous_edges[level] >= 0]
        edges = previous_edges[repeated]
        log_path_fractions[repeated] = log_path_fractions[edges // 2] + log_fractions.ravel()[edges]
        inherited_counts = feature_counts[parent_edges[level] // 2] if depth else 0
        feature_counts[level] = inherited_counts + (previous_edges[level] < 0)
    signs = np.where((previous_edges >= 0) & (previous_edges % 2 == 1), -1, 1)
    return SplitPaths(
        levels,
        tree,
        depths,
        is_right_light,
        children,
        np.maximum(light_fractions, MIN_FRACTION),
        np.maximum(np.exp(log_path_fractions), MIN_FRACTION) * signs,
        np.exp(log_reaches[:split_count] - log_path_fractions),
        previous_edges // 2,
        feature_counts,
        probabilities[split_count:],
    )


def compute_value_differences(paths: SplitPaths, leaf_values: Array) -> tuple[Array, Array, Array]:
    """Return three (splits, width) arrays: value differences, origin terms, and whether the subtree varies.

    A subtree whose leaves are equal for an output contributes nothing to it, and is treated as a leaf.
    """
    split_count, (light, heavy) = len(paths.trees), paths.children.T
    values = np.concatenate([np.zeros((split_count, leaf_values.shape[1])), leaf_values])
    means, varies = values.copy(), np.zeros(values.shape, bool)
    for level in reversed(paths.levels):
        values[level] = values[heavy[level]]
        varies[level] = varies[light[level]] | varies[heavy[level]] | (values[light[level]] != values[level])
        heavy_means = means[heavy[level]]
        means[level] = heavy_means + paths.light_fractions[level, None] * (means[light[level]] - heavy_means)
    origin_terms = (means[light] - means[heavy]) * paths.other_fractions[:, None]
    return values[light] - values[heavy], origin_terms, varies[:split_count]


def _find_previous_edges(parent_edges: Array, features: Array) -> Array:
    """Return, for each split, the last edge on its path whose split tests the same feature, or -1."""
    edges = parent_edges.copy()
    pending = np.flatnonzero(edges >= 0)
    while len(pending := pending[features[edges[pending] // 2] != features[pending]]):
        edges[pending] = parent_edges[edges[pending] // 2]
        pending = pending[edges[pending] >= 0]
    return edges
