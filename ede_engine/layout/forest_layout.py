"""The part of the layout that all plans of a model share: leaf order, top subtrees and traversal nodes."""

from functools import cached_property

import numpy as np

from ede_core.arrays import Array
from ede_core.trees import Trees
from ede_engine.layout.leaf_indices import (
    MAX_SHALLOW_LEAVES,
    assign_leaf_indices,
    encode_gray,
    select_top_splits,
    swap_pairs,
)
from ede_engine.layout.nodes import (
    CodeSets,
    build_code_sets,
    build_nodes,
    compute_child_indices,
    compute_root_indices,
)

_MAX_SPARSE_DENSITY, _MIN_SPARSE_SHALLOW_WIDTH = 0.25, 16
"""Leaves with so few nonzero values are added entry by entry. Table look-ups in shallow trees are faster
until the leaves are this wide."""
_MIN_WIDE_FEATURES = 4096


class ForestLayout:
    """A shallow tree is scored by bitvector evaluation and table look-ups. All others are traversed.

    With `use_bitvectors=False`, every tree is traversed from its root.

    is_wide: it is faster to keep one row in cache for all trees than one tree for all rows.
    leaf_order: (leaves,) the engine's index of each leaf of the model. A shallow tree's leaves are in the
        order of `assign_leaf_indices`, and a deep tree's keep their index.
    """

    def __init__(self, trees: Trees, *, use_bitvectors: bool = True) -> None:
        self.trees = trees
        self.leaf_counts = np.diff(trees.leaf_starts)
        self.has_sparse_leaves = use_bitvectors and _has_sparse_leaves(trees)
        top_splits = select_top_splits(trees) if use_bitvectors else np.empty(0, np.int64)
        self.leaf_indices = indices = assign_leaf_indices(trees, top_splits)
        uses_tables = use_bitvectors and trees.linear_leaves is None and not self.has_sparse_leaves
        self.is_shallow = (indices.counts == self.leaf_counts - 1) & uses_tables
        self.is_wide = trees.schema.n_features >= _MIN_WIDE_FEATURES and self.is_shallow.mean() < 0.5
        self.has_categories = np.zeros(trees.n_stages, bool)
        self.has_categories[trees.tree_of_split[trees.code_set >= 0]] = True
        self._nodes: dict[np.dtype, Array] = {}

        # The tree, and the lowest leaf index under each child, of each top split.
        self._tree_index = np.repeat(np.arange(trees.n_stages), indices.counts)
        self._child_leaf_indices = swap_pairs(
            np.column_stack([indices.false_leaf_index, indices.true_leaf_index]),
            trees.code_set[indices.splits] >= 0,
        )
        first_leaf, children = trees.leaf_starts[self._tree_index, None], trees.children[indices.splits]
        is_moved = (children < 0) & self.is_shallow[self._tree_index, None]
        self.leaf_order = np.arange(len(trees.leaf_values), dtype=np.uint32)
        self.leaf_order[(first_leaf + ~children)[is_moved]] = (first_leaf + self._child_leaf_indices)[
            is_moved
        ]

    @cached_property
    def top_subtree_nodes(self) -> tuple[Array, Array]:
        """Each deep tree's offset into the second array, which maps Gray-coded top leaves to nodes."""
        counts, tree_index = self.leaf_indices.counts, self._tree_index[:, None]
        sizes = np.where(self.is_shallow, 0, 1 << np.frexp(counts)[1])
        starts, nodes = np.cumsum(sizes) - sizes, np.repeat(compute_root_indices(self.trees), sizes)
        is_end = self.leaf_indices.is_end & ~self.is_shallow[tree_index]
        child_nodes = compute_child_indices(self.trees, self.leaf_indices.splits, self._tree_index)
        nodes[(starts[tree_index] + encode_gray(self._child_leaf_indices))[is_end]] = child_nodes[is_end]
        return starts, nodes

    @cached_property
    def code_sets(self) -> CodeSets:
        return build_code_sets(self.trees)

    def get_nodes(self, dtype: np.dtype) -> Array:
        if dtype not in self._nodes:
            self._nodes[dtype] = build_nodes(self.trees, self.leaf_order, dtype)
        return self._nodes[dtype]


def _has_sparse_leaves(trees: Trees) -> bool:
    is_deep = np.diff(trees.leaf_starts).max() > MAX_SHALLOW_LEAVES
    return bool(
        trees.width >= (4 if is_deep else _MIN_SPARSE_SHALLOW_WIDTH)
        and np.count_nonzero(trees.leaf_values) <= _MAX_SPARSE_DENSITY * trees.leaf_values.size
    )
