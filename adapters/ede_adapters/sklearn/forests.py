"""Readers for decision trees, forests, bagging and AdaBoost."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ede_adapters.sklearn.estimators import (
    build_input_columns,
    build_reading,
    get_classes,
    get_sklearn_class_name,
    require_no_overrides,
)
from ede_adapters.sklearn.nodes import add_tree, get_native_categories, get_node_values
from ede_core import Array, Head, ModelError, Reading, Schema, TreeBuilder, require

_TREES = ("DecisionTreeClassifier", "DecisionTreeRegressor", "ExtraTreeClassifier", "ExtraTreeRegressor")
_FORESTS = ("RandomForestClassifier", "RandomForestRegressor", "ExtraTreesClassifier", "ExtraTreesRegressor")


def read_tree(model: Any) -> Reading:
    return _read_averaged_trees(model, [model])


def read_forest(model: Any) -> Reading:
    return _read_averaged_trees(model, model.estimators_)


def _read_averaged_trees(model: Any, trees: Sequence[Any]) -> Reading:
    require_trees(model, trees)
    schema = build_tree_schema(model, get_native_categories(model), allow_missing=_supports_nan(trees[0]))
    builder = TreeBuilder(schema, _build_mean_head(model, trees[0], len(trees)))
    for tree in trees:
        add_tree(builder, schema, tree, get_node_values(tree))
    return build_reading(model, builder.build())


def read_bagged_trees(model: Any, trees: Sequence[Any], subsets: Sequence[Array]) -> Reading:
    require_trees(model, trees)
    schema = build_tree_schema(
        model, _merge_categories(model, trees, subsets), allow_missing=_supports_nan(trees[0])
    )
    head = _build_mean_head(model, trees[0], model.n_estimators)
    builder = TreeBuilder(schema, head)
    for tree, columns in zip(trees, subsets, strict=True):
        value = get_node_values(tree)
        if head.classes is not None:
            value = np.zeros((len(value), head.n_classes))
            value[:, tree.classes_] = get_node_values(tree)
        add_tree(builder, schema, tree, value, columns=columns)
    return build_reading(model, builder.build())


def read_adaboost(model: Any) -> Reading:
    trees, weights, classes = model.estimators_, model.estimator_weights_, get_classes(model) or ()
    require_trees(model, trees)
    require(
        getattr(model, "algorithm", None) != "SAMME.R",
        "AdaBoost's SAMME.R algorithm is not supported. Fit again with scikit-learn 1.6 or later.",
    )
    all_columns = [np.arange(model.n_features_in_)] * len(trees)
    schema = build_tree_schema(model, _merge_categories(model, trees, all_columns), allow_missing=False)
    other_class_count, weight_sum = len(classes) - 1, float(weights.sum())
    if other_class_count <= 1:
        head = Head((0.0,), "sigmoid", classes, cutoff=0.0, divisor=weight_sum)
    else:
        head = Head(
            (0.0,) * len(classes), "softmax", classes, link_scale=1 / other_class_count, divisor=weight_sum
        )

    builder = TreeBuilder(schema, head)
    # There are more weights than trees when boosting stopped at a perfect fit.
    for tree, weight in zip(trees, weights, strict=False):
        is_predicted = tree.classes_[get_node_values(tree).argmax(axis=1), None] == model.classes_
        votes = np.where(is_predicted, weight, -1 / other_class_count * weight)
        add_tree(builder, schema, tree, votes if other_class_count > 1 else votes[:, 1] - votes[:, 0])
    return build_reading(model, builder.build())


def is_tree(estimator: Any) -> bool:
    return get_sklearn_class_name(estimator) in _TREES


def require_trees(model: Any, members: Sequence[Any]) -> None:
    require(len(members), "the model has no trees")
    for member in members:
        if not is_tree(member):
            raise ModelError(
                f"this {get_sklearn_class_name(model)} is made of {type(member).__name__}, not of trees. "
                "Only decision trees are supported as its members."
            )
        require_no_overrides(member)


def build_tree_schema(model: Any, categories: dict[int, list[Any]], *, allow_missing: bool) -> Schema:
    """Build the schema of decision trees, which cast input to float32 and reject infinity."""
    columns = build_input_columns(model, categories, allow_missing=allow_missing, allow_infinite=False)
    return Schema(columns, precision="float32")


def _supports_nan(tree: Any) -> bool:
    return bool(tree._support_missing_values(np.empty((0, 0))))


def _build_mean_head(model: Any, tree: Any, tree_count: int) -> Head:
    """Build a head that averages. Binary models keep two outputs: rounding in either can break a tie."""
    classes = get_classes(model)
    return Head(
        (0.0,) * (len(classes) if classes else tree.n_outputs_), classes=classes, divisor=tree_count * 1.0
    )


def _merge_categories(model: Any, trees: Sequence[Any], subsets: Sequence[Array]) -> dict[int, list[Any]]:
    """Return the categories by column index, and require that all `trees` agree on them."""
    merged: dict[int, list[Any]] = {}
    categories_by_tree = [get_native_categories(tree) for tree in trees]
    for tree_categories, columns in zip(categories_by_tree, subsets, strict=True):
        merged |= {int(columns[position]): levels for position, levels in tree_categories.items()}
    for tree_categories, columns in zip(categories_by_tree, subsets, strict=True) if merged else ():
        for position, column in enumerate(columns.tolist()):
            # Compare reprs, because NaN can be a category and NaN != NaN.
            require(
                repr(tree_categories.get(position)) == repr(merged.get(column)),
                f"the trees of this {get_sklearn_class_name(model)} disagree on the categories of column "
                f"{column}. "
                "Encode it in a pipeline, or use a forest.",
            )
    return merged


READERS = {
    **dict.fromkeys(_TREES, read_tree),
    **dict.fromkeys(_FORESTS, read_forest),
    "AdaBoostClassifier": read_adaboost,
}
