"""Converts scikit-learn's node arrays to `TreeBuilder` arguments."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ede_adapters.sklearn.estimators import to_python_values
from ede_core import Array, Column, ModelError, Schema, TreeBuilder, format_list, require, round_down

_FIELDS = {
    "left_child",
    "right_child",
    "feature",
    "threshold",
    "impurity",
    "n_node_samples",
    "weighted_n_node_samples",
    "missing_go_to_left",
    "left_cat_bitset",
    "split_kind",
}
_NUMERIC, _BITSET, _HASH = 0, 1, 2
_BITSET_SIZE = 256
MAX_HASHED_LEVELS = 1024


def require_known_fields(nodes: Array, known_fields: set[str]) -> None:
    """Reject node fields outside `known_fields`: a new field may change how rows are routed."""
    if unknown := sorted(set(nodes.dtype.names or ()) - known_fields):
        raise ModelError(
            f"this scikit-learn's trees have unknown node fields: {format_list(unknown)}. "
            "Upgrade ede-core, or fit with an earlier scikit-learn."
        )


def get_native_categories(model: Any) -> dict[int, list[Any]]:
    """Return the fitted categories of a tree or forest, by column index."""
    encoder = getattr(model, "_categorical_encoder", None)
    if encoder is None:
        return {}
    columns = np.flatnonzero(model.is_categorical_).tolist()
    return dict(zip(columns, map(to_python_values, encoder.categories_), strict=True))


def get_node_values(estimator: Any) -> Array:
    """Return (nodes, classes) fractions for a classifier, or (nodes, outputs) values for a regressor."""
    values = estimator.tree_.value
    return values.reshape(len(values), -1)


def add_tree(
    builder: TreeBuilder,
    schema: Schema,
    estimator: Any,
    value: Array,
    *,
    columns: Array | None = None,
    output: int = 0,
) -> None:
    """Add a fitted decision tree. `columns` maps its feature indices to the model's, for a subset."""
    nodes = estimator.tree_.__getstate__()["nodes"]
    require_known_fields(nodes, _FIELDS)
    # scikit-learn marks a leaf with -1; any other negative index would read out of bounds.
    require((nodes["left_child"] >= -1).all(), "a left_child index points outside its tree")
    is_split = nodes["left_child"] >= 0
    feature = np.where(is_split, nodes["feature"], 0)
    feature_count = schema.n_features if columns is None else len(columns)
    require(((feature >= 0) & (feature < feature_count)).all(), "a split's feature index does not exist")
    if columns is not None:
        feature = columns[feature]

    missing_left = nodes["missing_go_to_left"].astype(bool)
    categories: dict[int, list[int]] = {}
    if "split_kind" in nodes.dtype.names:
        kinds = np.where(is_split, nodes["split_kind"], _NUMERIC)
        require(
            np.isin(kinds, (_NUMERIC, _BITSET, _HASH)).all(),
            "a tree has an unknown split_kind. Upgrade ede-core.",
        )
        for kind, decode in ((_BITSET, decode_bitsets), (_HASH, _decode_hash_splits)):
            split_indices = np.flatnonzero(kinds == kind)
            words = nodes["left_cat_bitset"][split_indices]
            categories |= read_category_splits(
                schema.columns, split_indices, feature, missing_left, words, decode
            )
    builder.add_tree(
        left=nodes["left_child"],
        right=nodes["right_child"],
        feature=feature,
        # Equivalent for features of this precision, and stored in half the space if that is float32.
        threshold=round_down(nodes["threshold"], schema.precision),
        value=value,
        missing_left=missing_left,
        categories=categories,
        output=output,
        count=nodes["n_node_samples"],
        cover=nodes["weighted_n_node_samples"],
    )


def read_category_splits(
    columns: Sequence[Column],
    split_indices: Array,
    feature: Array,
    missing_left: Array,
    words: Array,
    decode: Callable[[Array, int], Array],
) -> dict[int, list[int]]:
    """Return the left-going codes of each node in `split_indices`, decoded from its row of `words`.

    Updates `missing_left` in place for columns in which None is a category.
    """
    left_codes: dict[int, list[int]] = {}
    for index in np.unique(feature[split_indices]):
        column, is_selected = columns[index], feature[split_indices] == index
        require(column.levels is not None, "a category split reads a numeric column")
        nodes, has_none = split_indices[is_selected], column.unseen == "other"
        left = decode(words[is_selected], len(column.codes) + has_none)
        if has_none:
            # The last code is None to scikit-learn, and an unseen value to the schema.
            left[:, -1], missing_left[nodes] = missing_left[nodes], left[:, -1].copy()
        left_codes |= {
            node: row.nonzero()[0].tolist() for node, row in zip(nodes.tolist(), left, strict=True)
        }
    return left_codes


def decode_bitsets(words: Array, code_count: int) -> Array:
    """Return a (splits, code_count) boolean array from bitsets of 32-bit words."""
    require(
        code_count <= _BITSET_SIZE, f"a column has {code_count} categories; a bitset holds {_BITSET_SIZE}"
    )
    codes = np.arange(code_count)
    return (words[:, codes // 32] >> codes % 32) & 1 == 1


def _decode_hash_splits(words: Array, code_count: int) -> Array:
    """Extra trees route a code by the low bit of Wellons' lowbias32 hash, seeded by the first word."""
    require(
        code_count <= MAX_HASHED_LEVELS,
        f"extra trees split a column of {code_count:,} categories, and at most {MAX_HASHED_LEVELS:,} are "
        "supported. Group its rare categories and fit again.",
    )
    state = words[:, :1] ^ np.arange(code_count, dtype=np.uint32)
    for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B)):
        state = (state ^ (state >> shift)) * np.uint32(factor)
    return (state ^ (state >> 16)) & 1 == 1
