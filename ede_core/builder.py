"""Builds `Trees` from the per-node arrays that frameworks store."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ede_core.arrays import Array
from ede_core.errors import require
from ede_core.head import Head
from ede_core.linear_leaves import LinearLeaves
from ede_core.schema import Schema
from ede_core.trees import MAX_CODE, Trees

LinearLeaf = tuple[float, Sequence[int], Sequence[float]]
"""A leaf's constant, features and coefficients."""


class _Tree(NamedTuple):
    """One tree in the layout of `Trees`. Counts and covers are `None` if they are unknown."""

    children: Array
    feature: Array
    threshold: Array
    missing_left: Array
    code_set: Array
    leaf_values: Array
    leaf_counts: Array | None
    split_covers: Array | None
    leaf_covers: Array | None


class TreeBuilder:
    """Collects trees in the order in which the framework adds their scores.

    `lowest_code` is the smallest value that a categorical split reads as code 0.
    """

    def __init__(self, schema: Schema, head: Head, *, lowest_code: float = 0.0) -> None:
        self._schema, self._head, self._lowest_code = schema, head, lowest_code
        # A buffer grows in place, so a large model is never held twice. Only the last tree is kept as arrays.
        self._buffers = {name: bytearray() for name in _Tree._fields}
        self._last_tree: _Tree | None = None
        self._split_counts: list[int] = []
        self._outputs: list[int] = []
        self._set_indices: dict[tuple[int, ...], int] = {}
        self._linear_leaves: dict[int, LinearLeaf] = {}
        self._leaf_count = 0

    def add_tree(
        self,
        *,
        left: ArrayLike,
        right: ArrayLike,
        feature: ArrayLike,
        threshold: ArrayLike,
        value: ArrayLike,
        missing_left: ArrayLike = False,
        strict: ArrayLike = False,
        categories: Mapping[int, Iterable[int]] | None = None,
        output: int = 0,
        count: ArrayLike = np.nan,
        cover: ArrayLike = np.nan,
        linear: Mapping[int, LinearLeaf] | None = None,
    ) -> None:
        """Add one tree, given as arrays with an entry per node. Node 0 is the root.

        left, right: the children; `left` is negative at a leaf. Unreachable nodes are dropped.
        threshold: rows go left if `x <= threshold`, or `x < threshold` where `strict` is set.
        value: (nodes,) for a tree that adds to `output`, or (nodes, outputs). Read at leaves only.
        categories: for each categorical split, the codes that go left. All others go right.
        count: the number of training rows that reached each node, if each row was counted exactly once.
        cover: the training weight of each node, as the framework's SHAP values define it.
        linear: for each linear leaf, its (constant, features, coefficients). It scores `value` instead when
            one of those features is NaN.
        """
        name, node_count, values = f"tree {len(self._outputs)}", np.size(left), np.asarray(value, np.float64)
        shapes = [np.shape(array) for array in (left, right, feature, threshold)] + [values.shape[:1]]
        shapes += [np.shape(array) for array in (missing_left, strict, count, cover) if np.ndim(array)]
        require(node_count and set(shapes) == {(node_count,)}, f"{name} has arrays of unequal length")
        require(0 <= output < self._head.n_outputs, f"{name} adds to an unknown output, {output}")

        thresholds = np.asarray(threshold, np.float64)
        code_set = np.full(node_count, -1, np.int32)
        for node, codes in (categories or {}).items():
            members = tuple(sorted({int(code) for code in codes}))
            require(0 <= node < node_count, f"{name} has categories for a node that it lacks")
            require(all(0 <= code <= MAX_CODE for code in members), "a category code is out of range")
            code_set[node] = self._set_indices.setdefault(members, len(self._set_indices))
        if np.any(strict):
            # No value is below -inf, and an empty category set expresses that.
            never_left = np.asarray(strict, bool) & (thresholds == -np.inf) & (code_set < 0)
            if never_left.any():
                code_set[never_left] = self._set_indices.setdefault((), len(self._set_indices))
            thresholds = np.where(strict, np.nextafter(thresholds, -np.inf), thresholds)

        children = np.column_stack([left, right]).astype(np.int64)
        splits, leaves = _find_reachable_nodes(children)
        new_index = np.empty(node_count, np.int32)
        new_index[splits], new_index[leaves] = np.arange(len(splits)), ~np.arange(len(leaves))
        if linear:
            for index, node in enumerate(leaves.tolist(), self._leaf_count):
                if node in linear:
                    self._linear_leaves[index] = linear[node]
        self._leaf_count += len(leaves)
        self._outputs.append(output)
        self._append_tree(
            _Tree(
                children=new_index[children[splits]],
                feature=np.asarray(feature, np.int64)[splits]
                .clip(-1, self._schema.n_features)
                .astype(np.int32),
                threshold=np.where(code_set < 0, thresholds, 0.0)[splits],
                missing_left=np.full(node_count, missing_left, bool)[splits],
                code_set=code_set[splits],
                leaf_values=values.reshape(node_count, -1)[leaves],
                leaf_counts=_select_weights(count, node_count, leaves),
                split_covers=_select_weights(cover, node_count, splits),
                leaf_covers=_select_weights(cover, node_count, leaves),
            )
        )

    def _append_tree(self, tree: _Tree) -> None:
        previous = self._last_tree or tree
        require(
            tree.leaf_values.shape[1] == previous.leaf_values.shape[1], "scalar and vector leaves are mixed"
        )
        for name, array in tree._asdict().items():
            if array is None:
                self._buffers.pop(name, None)
            elif name in self._buffers:
                try:
                    self._buffers[name] += array.tobytes()
                except BufferError:  # An earlier `build` shares the buffer.
                    self._buffers[name] = self._buffers[name] + array.tobytes()
        self._last_tree = tree
        self._split_counts.append(len(tree.feature))

    def build(self) -> Trees:
        require(self._last_tree, "the model has no trees")
        arrays = {}
        for name, buffer in self._buffers.items():
            template = getattr(self._last_tree, name)
            arrays[name] = np.frombuffer(buffer, template.dtype).reshape(-1, *template.shape[1:])
        if not {"split_covers", "leaf_covers"} <= arrays.keys():
            arrays = {name: array for name, array in arrays.items() if not name.endswith("_covers")}
        return Trees(
            self._schema,
            self._head,
            split_starts=np.cumsum([0, *self._split_counts], dtype=np.int64),
            first_output=np.array(self._outputs, np.int32),
            set_starts=np.cumsum([0, *map(len, self._set_indices)], dtype=np.int64),
            set_codes=np.array([code for members in self._set_indices for code in members], np.int32),
            lowest_code=np.array([self._lowest_code], np.float64),
            linear_leaves=self._build_linear_leaves(arrays["leaf_values"][:, 0]),
            **arrays,
        )

    def _build_linear_leaves(self, leaf_values: Array) -> LinearLeaves | None:
        if not self._linear_leaves:
            return None
        leaves = [self._linear_leaves.get(i, (value, (), ())) for i, value in enumerate(leaf_values.tolist())]
        constants, features, coefficients = zip(*leaves, strict=True)
        term_counts = list(map(len, features))
        require(
            term_counts == list(map(len, coefficients)), "a linear leaf needs one coefficient per feature"
        )
        return LinearLeaves(
            np.array(constants, np.float64),
            np.cumsum([0, *term_counts], dtype=np.int64),
            np.concatenate(features).clip(-1, self._schema.n_features).astype(np.int32),
            np.concatenate(coefficients).astype(np.float64),
        )


def build_linear_model(schema: Schema, head: Head, coefficients: ArrayLike) -> Trees:
    """A linear model with (outputs, features) `coefficients`, as one single-leaf tree per output.

    The intercepts belong in `head.offset`, and the schema should refuse missing values.
    """
    builder = TreeBuilder(schema, head)
    for output, row in enumerate(np.atleast_2d(coefficients)):
        features = np.flatnonzero(row)
        leaf = (0.0, features.tolist(), row[features].tolist())
        builder.add_tree(
            left=[-1], right=[-1], feature=[0], threshold=[0], value=[0], output=output, linear={0: leaf}
        )
    return builder.build()


def _find_reachable_nodes(children: Array) -> tuple[Array, Array]:
    """The splits and the leaves that can be reached from node 0, each in breadth-first order."""
    is_split, levels, visit_count = children[:, 0] >= 0, [np.zeros(1, np.int64)], 0
    while len(level := levels[-1]):
        require(level.min() >= 0 and level.max() < len(children), "a child link points outside its tree")
        visit_count += len(level)
        require(visit_count <= len(children), "a node is reached twice")
        levels.append(children[level[is_split[level]]].ravel())
    nodes = np.concatenate(levels)
    require(np.bincount(nodes).max() == 1, "a node is reached twice")
    return nodes[is_split[nodes]], nodes[~is_split[nodes]]


def _select_weights(weights: ArrayLike, node_count: int, nodes: Array) -> Array | None:
    selected = np.full(node_count, weights, np.float64)[nodes]
    return selected if ((selected >= 0) & (selected < np.inf)).all() else None
