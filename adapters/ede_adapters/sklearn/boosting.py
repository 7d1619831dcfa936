"""Gradient boosting, classic and histogram-based."""

from typing import Any

import numpy as np

from ede_adapters.sklearn.estimators import (
    build_input_columns,
    build_reading,
    get_classes,
    get_sklearn_class_name,
    require_no_overrides,
    to_python_values,
)
from ede_adapters.sklearn.forests import build_tree_schema, require_trees
from ede_adapters.sklearn.nodes import (
    add_tree,
    decode_bitsets,
    get_node_values,
    read_category_splits,
    require_known_fields,
)
from ede_core import Array, Head, ModelError, Reading, Schema, TreeBuilder, require

# Loss class name -> (link, factor applied to the margin before the link).
_LOSSES = {
    "HalfSquaredError": ("identity", 1.0),
    "AbsoluteError": ("identity", 1.0),
    "PinballLoss": ("identity", 1.0),
    "HuberLoss": ("identity", 1.0),
    "HalfPoissonLoss": ("exp", 1.0),
    "HalfGammaLoss": ("exp", 1.0),
    "HalfTweedieLoss": ("exp", 1.0),
    "HalfBinomialLoss": ("sigmoid", 1.0),
    "ExponentialLoss": ("sigmoid", 2.0),
    "HalfMultinomialLoss": ("softmax", 1.0),
}
_HISTOGRAM_FIELDS = {
    "value",
    "count",
    "feature_idx",
    "num_threshold",
    "missing_go_to_left",
    "left",
    "right",
    "gain",
    "depth",
    "is_leaf",
    "bin_threshold",
    "is_categorical",
    "bitset_idx",
}


def read_gradient_boosting(model: Any) -> Reading:
    require_trees(model, model.estimators_.ravel())
    _require_constant_init(model.init_)
    base_margin = model._raw_predict_init(np.zeros((1, model.n_features_in_), np.float32))
    schema = build_tree_schema(model, {}, allow_missing=False)
    # Unlike other boosters, it predicts the second class for a margin of exactly 0.
    builder = TreeBuilder(schema, _build_head(model, base_margin, cutoff=float(np.nextafter(0, -1))))
    for (_, output), tree in np.ndenumerate(model.estimators_):
        add_tree(builder, schema, tree, model.learning_rate * get_node_values(tree), output=output)
    return build_reading(model, builder.build())


def _require_constant_init(init: Any) -> None:
    if isinstance(init, str):
        return
    if (
        get_sklearn_class_name(init) not in ("DummyClassifier", "DummyRegressor")
        or init.strategy == "stratified"
    ):
        raise ModelError(
            f"this model was fitted with init={type(init).__name__}, so its base margin depends on "
            "the row. Fit again with the default init."
        )
    require_no_overrides(init)


def read_histogram_boosting(model: Any) -> Reading:
    columns, categories = np.arange(model.n_features_in_), {}
    if model._preprocessor is not None:
        # The preprocessor moves the categorical columns to the front.
        columns = np.argsort(~model.is_categorical_, kind="stable")
        encoder = model._preprocessor.named_transformers_["encoder"]
        categories = dict(zip(columns.tolist(), map(to_python_values, encoder.categories_), strict=False))
    schema = Schema(build_input_columns(model, categories, allow_missing=True, allow_infinite=True))
    builder = TreeBuilder(schema, _build_head(model, model._baseline_prediction, cutoff=0.0))
    for iteration in model._predictors:
        for output, predictor in enumerate(iteration):
            _add_predictor(builder, schema, predictor, columns, output)
    return build_reading(model, builder.build())


def _add_predictor(builder: TreeBuilder, schema: Schema, predictor: Any, columns: Array, output: int) -> None:
    nodes, bitsets = predictor.nodes, predictor.raw_left_cat_bitsets
    require_known_fields(nodes, _HISTOGRAM_FIELDS)
    is_split = nodes["is_leaf"] == 0
    feature = np.where(is_split, nodes["feature_idx"], 0)
    require(((feature >= 0) & (feature < len(columns))).all(), "a split's feature_idx does not exist")
    split_indices = np.flatnonzero(is_split & (nodes["is_categorical"] != 0))
    require((nodes["bitset_idx"][split_indices] < len(bitsets)).all(), "a split's bitset_idx does not exist")

    feature, missing_left = columns[feature], nodes["missing_go_to_left"].astype(bool)
    words = bitsets[nodes["bitset_idx"][split_indices]]
    categories = read_category_splits(
        schema.columns, split_indices, feature, missing_left, words, decode_bitsets
    )
    builder.add_tree(
        left=np.where(is_split, nodes["left"].astype(np.int64), -1),
        right=nodes["right"],
        feature=feature,
        threshold=nodes["num_threshold"],
        value=nodes["value"],
        missing_left=missing_left,
        categories=categories,
        output=output,
        count=nodes["count"],
        cover=nodes["count"],
    )


def _build_head(model: Any, base_margin: Array, *, cutoff: float) -> Head:
    loss = type(model._loss)
    if loss.__module__ != "sklearn._loss.loss" or loss.__name__ not in _LOSSES:
        raise ModelError(f"the loss {loss.__name__} is not supported. Fit with a built-in loss.")
    link, scale = _LOSSES[loss.__name__]
    base, classes = tuple(np.ravel(base_margin).tolist()), get_classes(model)
    return Head(base, link, classes, cutoff if classes and len(base) == 1 else None, link_scale=scale)


READERS = {
    "GradientBoostingClassifier": read_gradient_boosting,
    "GradientBoostingRegressor": read_gradient_boosting,
    "HistGradientBoostingClassifier": read_histogram_boosting,
    "HistGradientBoostingRegressor": read_histogram_boosting,
}
