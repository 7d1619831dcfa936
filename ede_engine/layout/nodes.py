"""Builds the nodes and category sets that traversal reads.

A node is consecutive uint32 words: the feature with its flags, the word offset of the first child, and the
threshold in the input's dtype. Siblings are adjacent. A row goes to the first child if
`value <= threshold`, and else to the second, so NaN takes the second child without a separate test. A split
that sends NaN left is therefore mirrored: its children are swapped, and it compares the negated value.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ede_core.arrays import Array, round_down
from ede_core.trees import Trees
from ede_engine.layout.leaf_indices import swap_pairs

MIRRORED_FLAG, CATEGORICAL_FLAG, FEATURE_MASK = 2**31, 2**30, 2**30 - 1
"""The parts of the feature word. A categorical split holds its set index in place of a threshold."""
LEAF_FLAG = 2**31
"""A leaf's child word is this flag plus the index of the leaf. Node 0 is a leaf that pads unused lanes."""
BITSET_CODE_LIMIT = 1024
"""Traversal tests codes below this in a bitset, and binary-searches for the rest."""
_CHUNK_SPLIT_COUNT = 1 << 16

CODE_SET = np.dtype([(name, np.uint32) for name in ("first_word", "word_count", "first_code", "stop_code")])


class CodeSets(NamedTuple):
    """A `CODE_SET` record per category set, the 64-bit words of their bitsets, and their sorted codes."""

    code_sets: Array
    set_words: Array
    set_codes: Array


def get_node_word_count(dtype: np.dtype) -> int:
    return 2 + dtype.itemsize // 4


def compute_root_indices(trees: Trees) -> Array:
    """Return the node index of each tree's root."""
    return 2 * trees.split_starts[:-1] + np.arange(trees.n_stages) + 1


def compute_child_indices(trees: Trees, splits: Array, tree_index: Array) -> Array:
    """Return the (splits, 2) node indices of the left and right children of `splits`."""
    return swap_pairs((2 * splits + tree_index + 2)[:, None] + np.arange(2), trees.missing_left[splits])


def build_nodes(trees: Trees, leaf_order: Array, dtype: np.dtype) -> Array:
    """Return the flattened nodes for inputs of `dtype`. Model leaf l gets the index `leaf_order[l]`."""
    word_count, roots = get_node_word_count(dtype), compute_root_indices(trees)
    # One spare node keeps the 16-byte load of the last node in bounds.
    nodes = np.zeros((2 * len(trees.feature) + trees.n_stages + 2, word_count), np.uint32)
    nodes[0, 1] = LEAF_FLAG
    is_single_leaf = np.diff(trees.split_starts) == 0
    nodes[roots[is_single_leaf], 1] = LEAF_FLAG + leaf_order[trees.leaf_starts[:-1][is_single_leaf]]

    # Whole trees are written a chunk at a time, since the temporaries are several times the size of a node.
    chunk_starts = np.flatnonzero(np.diff(trees.split_starts[:-1] // _CHUNK_SPLIT_COUNT, prepend=-1))
    for first_tree, stop_tree in pairwise([*chunk_starts, trees.n_stages]):
        _write_splits(nodes, trees, first_tree, stop_tree, roots, leaf_order, dtype)
    return nodes.ravel()


def _write_splits(
    nodes: Array,
    trees: Trees,
    first_tree: int,
    stop_tree: int,
    roots: Array,
    leaf_order: Array,
    dtype: np.dtype,
) -> None:
    """Write the splits of the trees `first_tree:stop_tree`, and the leaves below them, into `nodes`."""
    starts, word_count = trees.split_starts[first_tree : stop_tree + 1], nodes.shape[1]
    splits, tree_index = (
        slice(starts[0], starts[-1]),
        np.repeat(np.arange(first_tree, stop_tree), np.diff(starts)),
    )
    is_mirrored, code_set = trees.missing_left[splits], trees.code_set[splits]
    first_child = 2 * np.arange(starts[0], starts[-1]) + tree_index + 2
    first_split, split_nodes = trees.split_starts[tree_index], roots[tree_index]
    for side, child in enumerate(swap_pairs(trees.children[splits], is_mirrored).T):
        is_leaf = child < 0
        split_nodes[(first_split - starts[0] + child)[~is_leaf]] = first_child[~is_leaf] + side
        leaves = (first_split + tree_index + ~child)[is_leaf]
        nodes[first_child[is_leaf] + side, 1] = LEAF_FLAG + leaf_order[leaves]

    limit, is_category = round_down(trees.threshold[splits], dtype), code_set >= 0
    with np.errstate(over="ignore"):
        mirrored_limit = np.where(limit == np.inf, np.nan, -np.nextafter(limit, dtype.type(np.inf)))
    thresholds = np.where(is_mirrored, mirrored_limit, limit).view(np.uint32).reshape(-1, word_count - 2)
    thresholds[is_category, 0] = code_set[is_category]
    nodes[split_nodes, 0] = (
        trees.feature[splits] + is_mirrored * MIRRORED_FLAG + is_category * CATEGORICAL_FLAG
    )
    nodes[split_nodes, 1], nodes[split_nodes, 2:] = first_child * word_count, thresholds


def build_code_sets(trees: Trees) -> CodeSets:
    starts, codes = trees.set_starts, trees.set_codes
    in_bitset = codes < BITSET_CODE_LIMIT
    set_index = np.repeat(np.arange(len(starts) - 1), np.diff(starts))[in_bitset]
    word_index, bit_index = np.divmod(codes[in_bitset].astype(np.uint32), 64)
    sets = np.zeros(len(starts) - 1, CODE_SET)
    np.maximum.at(sets["word_count"], set_index, word_index + 1)
    sets["first_word"] = np.cumsum(sets["word_count"]) - sets["word_count"]
    sets["first_code"] = starts[:-1] + np.bincount(set_index, minlength=len(sets))
    sets["stop_code"] = starts[1:]
    words = np.zeros(sets["word_count"].sum(), np.uint64)
    np.bitwise_or.at(words, sets["first_word"][set_index] + word_index, np.uint64(1) << bit_index)
    return CodeSets(sets, words, np.ascontiguousarray(codes))
