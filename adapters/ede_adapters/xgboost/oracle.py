"""Computes XGBoost's own predictions, for verification."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ede_adapters._boosters import (
    convert_categories_to_codes,
    convert_to_framework_input,
    make_booster_answers,
    suppress_framework_output,
)
from ede_adapters.xgboost.columns import get_level_dtypes
from ede_adapters.xgboost.document import Document
from ede_adapters.xgboost.objectives import compute_intercept, sorts_quantiles
from ede_core import Answers, ModelError, Trees


def predict_with_estimator(
    model: Any, document: Document, trees: Trees, round_count: int | None, X: Any
) -> Answers:
    has_probabilities = trees.head.classes or trees.head.is_multilabel
    iteration_range = None if round_count is None else (0, round_count)
    with suppress_framework_output():
        rows = _prepare_input(document, trees, X)
        return Answers(
            model.predict(rows, iteration_range=iteration_range),
            model.predict(rows, iteration_range=iteration_range, output_margin=True),
            model.predict_proba(rows, iteration_range=iteration_range) if has_probabilities else None,
        )


def predict_with_booster(
    get_booster: Callable[[], Any], document: Document, trees: Trees, round_count: int, missing: float, X: Any
) -> Answers:
    if document.forest.gbtree_model_param.num_parallel_tree is None:
        round_count = trees.n_stages // document.output_count  # XGBoost assumes one parallel tree here
    with suppress_framework_output():
        rows = _prepare_input(document, trees, X)
        predict = partial(
            get_booster().inplace_predict, rows, iteration_range=(0, round_count), missing=missing
        )
        outputs, margins = (
            predict(predict_type=name, validate_features=False) for name in ("value", "margin")
        )
    if outputs.ndim < margins.ndim:  # multi:softmax returns class indices
        return Answers(np.array(trees.head.classes)[outputs.astype(int)], margins)
    if document.objective == "binary:logitraw" and trees.head.link == "sigmoid":  # estimator only
        return Answers(np.array(trees.head.classes or (0, 1))[(margins > 0.5).astype(int)], margins)
    return make_booster_answers(trees.head, outputs, margins)


def load_booster(content: bytes, document: Document) -> Any:
    """Load a `Booster`. Raise `ModelError` if the installed XGBoost would misread the model or crash."""
    import xgboost

    installed_version = tuple(map(int, re.findall(r"\d+", xgboost.__version__)[:3]))
    has_legacy_vector_leaves = any(
        tree.tree_param.size_leaf_vector > 1 and tree.leaf_weights is None for tree in document.forest.trees
    )
    if (
        installed_version[:2] < document.version[:2]
        or (has_legacy_vector_leaves and installed_version >= (3, 2))
        or sorts_quantiles(document, installed_version) != sorts_quantiles(document, document.version)
        or not np.array_equal(
            compute_intercept(document, installed_version), compute_intercept(document, document.version)
        )
    ):
        saved_version = ".".join(map(str, document.version))
        raise ModelError(
            f"XGBoost {xgboost.__version__} cannot read this model from {saved_version} as written"
        )
    return xgboost.Booster(model_file=bytearray(content))


def _prepare_input(document: Document, trees: Trees, X: Any) -> Any:
    rows = convert_to_framework_input(trees.schema, X)
    if hasattr(rows, "iloc") and not (document.forest.cats and document.forest.cats.enc):
        # Without stored levels, XGBoost reads a frame's own codes, which need not be the training codes.
        rows = convert_categories_to_codes(trees.schema, rows)
    elif hasattr(rows, "iloc"):
        # XGBoost requires integer levels to have the training dtype.
        for index, name in get_level_dtypes(document).items():
            values = rows.iloc[:, index].cat
            rows.isetitem(index, values.rename_categories(values.categories.astype(name)))
    return rows
