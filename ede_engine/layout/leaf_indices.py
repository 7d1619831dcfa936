"""Selects the top subtree of each tree, which is evaluated for every row, and numbers its leaves.

A split's condition is true for rows that go right at a numeric split, or left at a categorical split.
Leaves are numbered in depth-first order, false branch first. A row matches a leaf if every condition at
which the path to that leaf takes the true branch holds, and its exit leaf is the highest match. False
branches need no test: a row for which such a condition holds matches a higher leaf.
"""

from typing import NamedTuple

import numpy as np

from ede_core.arrays import Array
from ede_core.trees import Trees
from ede_engine.layout.binned_features import CODES_PER_RANGE, index_within_groups

MAX_SHALLOW_LEAVES = 256
"""A leaf index must fit in one byte."""
_TOP_SUBTREE_SPLITS = 127
"""The number of a deep tree's splits that are evaluated with bitvectors before traversal."""
_MAX_TOP_FEATURES = 128
"""If the top subtrees of deep trees read more features, binning them costs more than traversal."""
_MAX_LOOKUPS, _MAX_RANGES, _MAX_MEMBERS = 1_000, 20_000, 2**23


class LeafIndices(NamedTuple):
    """The top subtrees of a forest. A shallow tree is its own top subtree.

    counts: (trees,) the number of splits in each top subtree.
    splits: those splits, ordered by tree and then by `true_leaf_index`, which counts from 1 in each tree.
    false_leaf_index, true_leaf_index: the lowest leaf index under each branch of each split.
    is_end: (splits, 2) whether the left and the right child are leaves of the top subtree.
    """

    counts: Array
    splits: Array
    false_leaf_index: Array
    true_leaf_index: Array
    is_end: Array


def assign_leaf_indices(trees: Trees, splits: Array) -> LeafIndices:
    """Number the leaves of the top subtrees that consist of the ascending `splits`."""
    tree_index = np.searchsorted(trees.split_starts, splits, "right") - 1
    counts = np.bincount(tree_index, minlength=trees.n_stages)
    starts, children = np.cumsum(counts) - counts, trees.children[splits]
    child_splits = trees.split_starts[tree_index, None] + children
    inner = np.searchsorted(splits, child_splits)
    is_end = (children < 0) | (splits.take(inner, mode="clip") != child_splits)
    # Every leaf is -1, which indexes a spare last item of the arrays below.
    inner = swap_pairs(np.where(is_end, -1, inner), trees.code_set[splits] >= 0)
    levels = _list_levels(starts[counts > 0], inner)
    leaf_counts = _count_leaves(levels, inner)
    false_leaf_index, true_leaf_index = np.zeros((2, len(splits) + 1), np.int64)
    for level in levels:
        false_child, true_child = inner[level].T
        true_leaf_index[level] = false_leaf_index[level] + leaf_counts[false_child]
        false_leaf_index[false_child] = false_leaf_index[level]
        false_leaf_index[true_child] = true_leaf_index[level]
    order = np.argsort(starts[tree_index] + true_leaf_index[:-1])
    return LeafIndices(counts, splits[order], false_leaf_index[order], true_leaf_index[order], is_end[order])


def select_top_splits(trees: Trees) -> Array:
    """Return the ascending indices of the splits of all top subtrees."""
    split_counts, tree_index = np.diff(trees.split_starts), trees.tree_of_split
    is_top = (split_counts < MAX_SHALLOW_LEAVES)[tree_index]
    if not is_top.all():
        # The splits with the most leaves under them form a subtree, and tend to see the most rows.
        inner = np.where(trees.children < 0, -1, trees.split_starts[tree_index, None] + trees.children)
        levels = _list_levels(trees.split_starts[:-1][split_counts >= MAX_SHALLOW_LEAVES], inner)
        leaf_counts = _count_leaves(levels, inner)[:-1]
        splits = np.flatnonzero(
            ~is_top & (leaf_counts >= (split_counts // (_TOP_SUBTREE_SPLITS + 1))[tree_index])
        )
        splits = splits[np.lexsort((-leaf_counts[splits], tree_index[splits]))]
        splits = splits[index_within_groups(tree_index[splits]) < _TOP_SUBTREE_SPLITS]
        is_top[splits] = len(np.unique(trees.feature[splits])) <= _MAX_TOP_FEATURES
    splits = np.flatnonzero(is_top)
    return splits[_check_category_lookups(trees, splits, tree_index[splits])[tree_index[splits]]]


def encode_gray(indices: Array) -> Array:
    return indices ^ indices >> 1


def swap_pairs(pairs: Array, is_swapped: Array) -> Array:
    return np.where(is_swapped[:, None], pairs[:, ::-1], pairs)


def _list_levels(roots: Array, children: Array) -> list[Array]:
    """Return the splits at each depth below `roots`. In (splits, 2) `children`, a leaf is -1."""
    levels = [roots]
    while len(next_level := children[levels[-1]].ravel()):
        levels.append(next_level[next_level >= 0])
    return levels


def _count_leaves(levels: list[Array], children: Array) -> Array:
    """Return the number of leaves under each split of `levels`, followed by 1 for index -1."""
    leaf_counts = np.ones(len(children) + 1, np.int32)
    for level in reversed(levels):
        leaf_counts[level] = leaf_counts[children[level, 0]] + leaf_counts[children[level, 1]]
    return leaf_counts


def _check_category_lookups(trees: Trees, splits: Array, tree_index: Array) -> Array:
    """Return whether each tree's category sets in `splits` are small and compact enough for look-ups."""
    is_category = trees.code_set[splits] >= 0
    splits, tree_index = splits[is_category], tree_index[is_category]
    code_range, sets = trees.set_codes // CODES_PER_RANGE, trees.code_set[splits]
    is_new = np.diff(code_range, prepend=-1) != 0
    is_new[trees.set_starts[trees.set_starts < len(code_range)]] = True
    ranges_per_set = np.diff(np.append(0, np.cumsum(is_new))[trees.set_starts])
    lookup_counts = np.bincount(tree_index, ranges_per_set[sets] + 1, trees.n_stages)
    pair_count = len(np.unique(code_range[is_new])) * len(np.unique(trees.feature[splits]))
    member_count = np.diff(trees.set_starts)[sets].sum()
    fits = min(pair_count, lookup_counts.sum()) <= _MAX_RANGES and member_count <= _MAX_MEMBERS
    return lookup_counts <= (_MAX_LOOKUPS if fits else 0)
