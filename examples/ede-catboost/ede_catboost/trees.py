"""Converts the symmetric and non-symmetric trees of a CatBoost export to `Trees`."""

import numpy as np

from ede_catboost.conditions import ConditionBuilder
from ede_catboost.export import Export, require_known
from ede_catboost.pruning import Nodes, TreePruner
from ede_core import Head, TreeBuilder, Trees, require


def read_trees(export: Export, head: Head) -> Trees:
    known_keys = ("model_info", "features_info", "ctr_data", "oblivious_trees", "trees", "scale_and_bias")
    require_known("key", export, known_keys)
    condition_builder = ConditionBuilder(export)
    trees = [_unfold_symmetric_tree(tree, condition_builder) for tree in export.get("oblivious_trees", ())]
    trees += [_flatten_tree(tree, condition_builder, head.n_outputs) for tree in export.get("trees", ())]

    conditions, scale = condition_builder.build(), export["scale_and_bias"][0]
    # Other models keep CatBoost's own trees, because its SHAP values depend on their unreachable branches.
    if condition_builder.has_combinations:
        trees = list(map(TreePruner(conditions).prune_tree, trees))
    builder = TreeBuilder(conditions.schema, head)
    for nodes in trees:
        categorical_nodes = np.flatnonzero(conditions.is_categorical[nodes.condition]).tolist()
        builder.add_tree(
            left=nodes.left,
            right=nodes.right,
            feature=conditions.feature[nodes.condition],
            threshold=conditions.threshold[nodes.condition],
            missing_left=conditions.missing_left[nodes.condition],
            categories={node: conditions.left_codes[nodes.condition[node]] for node in categorical_nodes},
            value=scale * nodes.value,
            cover=nodes.cover,
        )
    return builder.build()


def _unfold_symmetric_tree(tree: Export, conditions: ConditionBuilder) -> Nodes:
    """Unfold a symmetric tree into a complete binary tree, in which node n has children 2n + 1 and 2n + 2.

    A counter's key can include the outcomes of float and one-hot splits. Those splits move to the top, so
    that each node below them knows their outcomes from its position.
    """
    require_known("tree field", tree, ("splits", "leaf_values", "leaf_weights"))
    # Split d sets bit d of the leaf index, so the last split is the root, as in CatBoost's SHAP values.
    splits = [conditions.read_split(split) for split in reversed(tree["splits"] or [])]
    dependencies = list(
        dict.fromkeys(other for split in splits for other in conditions.get_dependencies(split))
    )
    extra_splits = [split for split in dependencies if split not in splits]
    copy_count, splits = 2 ** len(extra_splits), [*extra_splits, *splits]
    order = sorted(range(len(splits)), key=lambda level: splits[level] not in dependencies)
    splits, leaf_count = [splits[level] for level in order], 2 ** len(splits)
    leaves = np.arange(leaf_count).reshape((2,) * len(splits)).transpose(order).ravel() % (
        leaf_count // copy_count
    )
    values = np.reshape(tree["leaf_values"], (leaf_count // copy_count, -1))[leaves]
    weights = np.array(tree.get("leaf_weights") or [np.nan] * leaf_count)[leaves] / copy_count

    condition_indices = []
    for level, split in enumerate(splits):
        paths, patterns = np.arange(2**level), np.zeros(2**level, int)
        for bit, dependency in enumerate(conditions.get_dependencies(split)):
            patterns |= (paths >> (level - 1 - splits.index(dependency)) & 1) << bit
        indices = [conditions.add_condition(split, pattern) for pattern in range(patterns.max() + 1)]
        condition_indices.append(np.take(indices, patterns))
    nodes = np.arange(2 * leaf_count - 1)
    return Nodes(
        left=np.where(nodes < leaf_count - 1, 2 * nodes + 1, -1),
        right=2 * nodes + 2,
        condition=np.concatenate([*condition_indices, np.full(leaf_count, -1)]),
        value=np.vstack([np.zeros_like(values[1:]), values]),
        cover=np.concatenate([weights.reshape(2**level, -1).sum(axis=1) for level in range(len(splits) + 1)]),
    )


def _flatten_tree(root: Export, conditions: ConditionBuilder, output_count: int) -> Nodes:
    """Flatten the nested nodes of a Depthwise or Lossguide tree, in breadth-first order."""
    nodes, left, condition_indices = [root], [], []
    for node in nodes:  # grows during the loop
        require_known("node field", node, ("split", "left", "right", "value", "weight"))
        if "split" in node:
            split = conditions.read_split(node["split"])
            require(
                not conditions.get_dependencies(split), "a non-symmetric tree has a counter keyed by splits"
            )
            left.append(len(nodes))
            condition_indices.append(conditions.add_condition(split))
            nodes += [node["left"], node["right"]]
        else:
            left.append(-1)
            condition_indices.append(-1)
    values = np.array([np.broadcast_to(node.get("value", 0.0), output_count) for node in nodes], np.float64)
    covers = np.array([node.get("weight", np.nan) for node in nodes], np.float64)
    for index in reversed(range(len(nodes))):
        if left[index] >= 0:
            covers[index] = covers[left[index]] + covers[left[index] + 1]
    return Nodes(np.array(left), np.array(left) + 1, np.array(condition_indices), values, covers)
