"""Converts Treelite's trees, with five comparison operators and two-sided category lists, to `Trees`."""

from collections import defaultdict

import numpy as np

from ede_adapters._boosters import UnsupportedModelError, check_column_count
from ede_adapters.treelite.checkpoint import Checkpoint, Tree
from ede_adapters.treelite.columns import read_columns
from ede_adapters.treelite.postprocessors import get_output_divisors, get_tree_outputs
from ede_core import Array, Head, MissingRange, Schema, Step, TreeBuilder, Trees, require

MAX_EQUALITIES = 1000

_LEAF, _NUMERIC, _CATEGORICAL = range(3)
_EQUAL, _LESS, _LESS_EQUAL, _GREATER, _GREATER_EQUAL = range(1, 6)

type Equality = tuple[int, float, bool]
"""An `==` split: the column index, the value, and whether NaN takes the same branch as the value."""


def read_trees(model: Checkpoint, head: Head) -> Trees:
    check_column_count(model.feature_count)
    for tree in model.trees:
        _validate_tree(tree, model.feature_count)
    equalities = sorted(
        {equality for tree in model.trees for equality in _find_equality_splits(tree).values()}
    )
    equality_features = {equality: model.feature_count + index for index, equality in enumerate(equalities)}
    builder = TreeBuilder(_build_schema(model, equality_features), head)
    # The head has one divisor, so the leaves of an output with fewer trees are scaled up.
    scales = head.divisor / get_output_divisors(model)
    for tree, output in zip(model.trees, get_tree_outputs(model).tolist(), strict=True):
        node_type, operator, feature = tree["node_type"], tree["operator"], tree["feature"].copy()
        categories = {
            node: _read_category_codes(tree, node, model.precision)
            for node in np.flatnonzero(node_type == _CATEGORICAL).tolist()
        }
        is_swapped = np.where(node_type == _NUMERIC, operator >= _GREATER, tree["listed_go_right"] > 0) & (
            node_type != _LEAF
        )
        missing_left = (tree["default_left"] > 0) ^ is_swapped
        for node, equality in _find_equality_splits(tree).items():
            # In the duplicated column, exactly the values that go left are NaN.
            feature[node], missing_left[node], categories[node] = equality_features[equality], True, []
        builder.add_tree(
            left=np.where(is_swapped, tree["right"], tree["left"]),
            right=np.where(is_swapped, tree["left"], tree["right"]),
            feature=feature,
            threshold=tree["threshold"],
            strict=(operator == _LESS) | (operator == _GREATER_EQUAL),
            missing_left=missing_left,
            categories=categories,
            value=_read_leaf_values(tree, head.n_outputs) * scales
            if output < 0
            else _read_leaf_values(tree, 1) * scales[output],
            output=max(output, 0),
            cover=_get_covers(tree),
        )
    return builder.build()


def _validate_tree(tree: Tree, feature_count: int) -> None:
    node_type = tree["node_type"]
    is_split = node_type != _LEAF
    operator, feature = tree["operator"][node_type == _NUMERIC], tree["feature"][is_split]
    require(((node_type >= _LEAF) & (node_type <= _CATEGORICAL)).all(), "a node is of an unknown type")
    require(((operator >= _EQUAL) & (operator <= _GREATER_EQUAL)).all(), "a split has an unknown comparison")
    require(((feature >= 0) & (feature < feature_count)).all(), "a split's feature index is out of range")
    require(not np.isnan(tree["threshold"][node_type == _NUMERIC]).any(), "a threshold is NaN")
    require(
        np.where(is_split, (tree["left"] > 0) & (tree["right"] > 0), tree["left"] == -1).all(),
        "a child index is invalid",
    )


def _get_covers(tree: Tree) -> Array | float:
    """Return `sum_hess`, which holds XGBoost's and scikit-learn's covers, or else LightGBM's `data_count`."""
    is_used = np.isin(np.arange(len(tree["left"])), np.r_[0, tree["left"], tree["right"]])
    for key in ("sum_hess", "data_count"):
        if key in tree and not np.isnan(tree[key][is_used]).any():
            return tree[key]
    return np.nan


def _find_equality_splits(tree: Tree) -> dict[int, Equality]:
    nodes = np.flatnonzero((tree["node_type"] == _NUMERIC) & (tree["operator"] == _EQUAL))
    return {
        node: (int(tree["feature"][node]), float(tree["threshold"][node]), bool(tree["default_left"][node]))
        for node in nodes.tolist()
    }


def _build_schema(model: Checkpoint, equality_features: dict[Equality, int]) -> Schema:
    """Build the schema. A threshold cannot express `==`, so each such split reads a duplicated column."""
    if len(equality_features) > MAX_EQUALITIES:
        raise UnsupportedModelError(
            f"it has over {MAX_EQUALITIES:,} different == tests. Use category splits for them."
        )
    features_by_value, fill_values = defaultdict(list), {}
    for (_, value, nan_matches), feature in equality_features.items():
        features_by_value[value].append(feature)
        if not nan_matches:
            fill_values[feature] = float(value == 0)  # any number other than `value`
    return Schema(
        read_columns(model),
        precision=model.precision,
        sources=(*range(model.feature_count), *(equality[0] for equality in equality_features))
        if equality_features
        else None,
        steps=(Step("fill", tuple(fill_values), tuple(fill_values.values())),) if fill_values else (),
        missing=tuple(
            MissingRange(tuple(features), value, value) for value, features in features_by_value.items()
        ),
        arrays_hold_codes=len(model.category_fields.get("cat_kind", ())) > 0,
        absent="missing",
    )


def _read_category_codes(tree: Tree, node: int, precision: str) -> list[int]:
    codes = tree["category_list"][tree["category_list_begin"][node] : tree["category_list_end"][node]]
    # Treelite matches no float32 value above 2**24.
    return (codes[codes <= 2**24] if precision == "float32" else codes).tolist()


def _read_leaf_values(tree: Tree, width: int) -> Array:
    """Return (nodes, width) values. A single-valued leaf may be stored as a scalar or as a vector."""
    begin, is_leaf = tree["leaf_vector_begin"], tree["node_type"] == _LEAF
    sizes = tree["leaf_vector_end"] - begin
    require((np.maximum(sizes[is_leaf], 1) == width).all(), "a leaf does not have one value per output")
    values = np.repeat(tree["leaf_value"][:, None], width, axis=1)
    has_vector = is_leaf & (sizes > 0)
    values[has_vector] = tree["leaf_vector"][begin[has_vector, None] + np.arange(width)]
    return values
