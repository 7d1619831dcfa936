"""Converts XGBoost's trees to `Trees`.

XGBoost's loader does not validate indices, so those that only it reads are also validated here.
"""

import numpy as np

from ede_adapters.xgboost.document import Document, Tree, as_floats, as_integers
from ede_adapters.xgboost.objectives import compute_initial_hessian
from ede_core import Array, Head, ModelError, Schema, TreeBuilder, Trees, require

_MAX_CODE = 2**24


def get_round_starts(document: Document) -> Array:
    """Return the index of each boosting round's first tree, followed by the tree count."""
    forest = document.forest
    tree_count = len(forest.trees)
    require(tree_count, "it has no trees")
    require(
        tree_count == forest.gbtree_model_param.num_trees, f"num_trees does not match its {tree_count} trees"
    )
    if forest.iteration_indptr is not None:
        starts = as_integers(forest.iteration_indptr, "iteration_indptr")
    else:
        trees_per_round = _get_parallel_tree_count(document) * document.output_count
        require(0 < trees_per_round <= tree_count, "its trees do not form complete boosting rounds")
        starts = np.arange(0, tree_count + 1, trees_per_round)
    require(
        len(starts) > 1 and starts[0] == 0 and starts[-1] == tree_count and (np.diff(starts) > 0).all(),
        "its trees do not form complete boosting rounds",
    )
    return starts


def _get_parallel_tree_count(document: Document) -> int:
    """Return `num_parallel_tree`. Before 1.6 it is only in estimator or early-stopping attributes."""
    count, attributes = document.forest.gbtree_model_param.num_parallel_tree, document.learner.attributes
    if count is None:
        count = document.estimator_metadata.get("num_parallel_tree")
    if isinstance(count, int):
        return count
    try:
        return max(int(attributes["best_ntree_limit"]) // (int(attributes["best_iteration"]) + 1), 1)
    except KeyError, ValueError, ZeroDivisionError:
        return 1


def read_trees(document: Document, schema: Schema, head: Head, tree_count: int) -> Trees:
    """Validate all trees, and convert the first `tree_count`."""
    trees, weights = document.forest.trees, document.tree_weights
    outputs = as_integers(document.forest.tree_info, "tree_info", len(trees))
    require(((outputs >= 0) & (outputs < head.n_outputs)).all(), "tree_info has an output index out of range")
    counts = _estimate_training_counts(trees[0], compute_initial_hessian(document, head))
    builder = TreeBuilder(schema, head)
    for index, tree in enumerate(trees):
        try:
            require(tree.id == index, f"id is {tree.id}")
            left, right, feature = _read_structure(tree, schema.n_features)
            value, categories = _read_leaf_values(tree, left, right, head.n_outputs), _read_categories(tree)
            default_left = as_integers(tree.default_left, "default_left", len(left))
            require(not (default_left >> 1).any(), "default_left is neither 0 nor 1")
        except ModelError as error:
            raise ModelError(f"in tree {index}, {error}") from None
        if index >= tree_count:
            continue
        missing_left = default_left == 1
        if categories:
            # XGBoost lists the codes that go right.
            swapped_nodes = [node for node in categories if left[node] >= 0]
            left[swapped_nodes], right[swapped_nodes] = right[swapped_nodes], left[swapped_nodes]
            missing_left[swapped_nodes] ^= True
        builder.add_tree(
            left=left,
            right=right,
            feature=feature,
            threshold=as_floats(tree.split_conditions, "split_conditions", len(left)),
            strict=True,
            missing_left=missing_left,
            categories=categories,
            value=value if weights is None else value * weights[index],
            output=int(outputs[index]),
            count=np.nan if counts is None else counts if index == 0 else 0,
            cover=_read_covers(tree),
        )
    return builder.build()


def _read_structure(tree: Tree, feature_count: int) -> tuple[Array, Array, Array]:
    node_count = tree.tree_param.num_nodes
    require(node_count > 0, "there are no nodes")
    left, right, parents, feature = (
        as_integers(getattr(tree, key), key, node_count)
        for key in ("left_children", "right_children", "parents", "split_indices")
    )
    splits = np.flatnonzero(left != -1)
    left_children, split_features = left[splits], feature[splits]
    require(
        (
            (left_children > splits) & (left_children < node_count - 1) & (right[splits] == left_children + 1)
        ).all()
        and ((parents[left_children] == splits) & (parents[left_children + 1] == splits)).all()
        and ((parents[1:] >= 0) & (parents[1:] < node_count)).all()
        and parents[0] in (-1, 2**31 - 1),
        "the child and parent indices are inconsistent",
    )
    require(((split_features >= 0) & (split_features < feature_count)).all(), "split_indices is out of range")
    return left, right, feature


def _read_leaf_values(tree: Tree, left: Array, right: Array, output_count: int) -> Array:
    node_count, width = len(left), tree.tree_param.size_leaf_vector
    if width in (0, 1):
        require(tree.leaf_weights is None, "scalar leaves have leaf_weights")
        return as_floats(tree.split_conditions, "split_conditions", node_count)
    require(width == output_count, "a leaf does not have one value per output")
    if tree.leaf_weights is None:
        return as_floats(tree.base_weights, "base_weights", node_count * width).reshape(node_count, width)
    # Since version 3.2, a leaf's right child is its row in a table.
    leaf_count = int((left < 0).sum())
    table = as_floats(tree.leaf_weights, "leaf_weights", leaf_count * width).reshape(leaf_count, width)
    rows = np.where(left < 0, right, 0)
    require(((rows >= 0) & (rows < leaf_count)).all(), "a leaf has no row in leaf_weights")
    return table[rows]


def _read_covers(tree: Tree) -> Array | float:
    """Return each node's Hessian sum, or NaN if the tree has none, as vector-leaf trees of older versions."""
    covers = as_floats(() if tree.sum_hessian is None else tree.sum_hessian, "sum_hessian")
    return covers if len(covers) == tree.tree_param.num_nodes else np.nan


def _read_categories(tree: Tree) -> dict[int, list[int]]:
    node_count = tree.tree_param.num_nodes
    nodes = as_integers(tree.categories_nodes, "categories_nodes")
    split_types = (
        np.zeros(node_count)
        if tree.split_type is None
        else as_integers(tree.split_type, "split_type", node_count)
    )
    if not len(nodes) and not split_types.any():
        return {}
    require(
        np.array_equal(np.flatnonzero(split_types), nodes) and (split_types[nodes] == 1).all(),
        "split_type is unknown, or disagrees with categories_nodes",
    )
    codes = as_integers(tree.categories, "categories")
    starts = as_integers(tree.categories_segments, "categories_segments", len(nodes))
    sizes = as_integers(tree.categories_sizes, "categories_sizes", len(nodes))
    require(
        ((sizes > 0) & (sizes <= len(codes))).all()
        and np.array_equal(np.cumsum([0, *sizes]), [*starts, len(codes)]),
        "categories_segments and categories_sizes are inconsistent",
    )
    require(((codes >= 0) & (codes < _MAX_CODE)).all(), "a category code is out of range")
    return {
        node: codes[start : start + count].tolist()
        for node, start, count in zip(nodes.tolist(), starts, sizes, strict=True)
    }


def _estimate_training_counts(tree: Tree, hessian: float | None) -> Array | None:
    """Return each node's training row count, if every `sum_hessian` is an integer multiple of `hessian`."""
    if not hessian or tree.sum_hessian is None or tree.tree_param.size_leaf_vector > 1:
        return None
    counts = (
        as_floats(tree.sum_hessian, "sum_hessian", tree.tree_param.num_nodes).astype(np.float64) / hessian
    )
    rounded_counts = np.rint(counts)
    return (
        rounded_counts
        if (rounded_counts > 0).all() and np.allclose(counts, rounded_counts, rtol=2e-6, atol=1e-3)
        else None
    )
