"""The JSON and UBJSON schema of an XGBoost model, from version 1.0 on. Unknown keys are rejected.

A new key can change predictions silently, as `weight_drop` and `leaf_weights` do.
"""

import json
import re
from typing import Any

import msgspec
import numpy as np

from ede_adapters._boosters import UnsupportedModelError
from ede_adapters.xgboost import ubjson
from ede_core import Array, ModelError, require

Numbers = Any
"""A list from JSON, or an array from UBJSON. `as_integers` and `as_floats` validate it."""


class _StrictStruct(msgspec.Struct, forbid_unknown_fields=True):
    pass


class TreeParam(_StrictStruct):
    num_nodes: int
    num_feature: int
    size_leaf_vector: int
    num_deleted: int = 0


class Tree(_StrictStruct):
    id: int
    tree_param: TreeParam
    left_children: Numbers
    right_children: Numbers
    parents: Numbers
    split_indices: Numbers
    split_conditions: Numbers
    default_left: Numbers
    base_weights: Numbers
    leaf_weights: Numbers = None
    sum_hessian: Numbers = None
    loss_changes: Numbers = None
    leaf_child_counts: Numbers = None
    split_type: Numbers = None
    categories: Numbers = ()
    categories_nodes: Numbers = ()
    categories_segments: Numbers = ()
    categories_sizes: Numbers = ()


class Levels(_StrictStruct):
    """One column's category levels: integers of one `type`, or UTF-8 strings delimited by `offsets`."""

    values: Numbers = None
    utf8_bytes: Numbers = None
    offsets: Numbers = None
    type: int | None = None


class Recoder(_StrictStruct):
    enc: list[Levels]
    feature_segments: Numbers
    sorted_idx: Numbers


class ForestParam(_StrictStruct):
    num_trees: int
    num_parallel_tree: int | None = None
    size_leaf_vector: int = 0


class Forest(_StrictStruct):
    gbtree_model_param: ForestParam
    trees: list[Tree]
    tree_info: Numbers
    iteration_indptr: Numbers = None
    weight_drop: Numbers = None
    cats: Recoder | None = None


class Booster(_StrictStruct):
    """Up to version 3.2, dart wraps a gbtree booster and keeps the weights beside it."""

    name: str
    model: Forest | None = None
    gbtree: Booster | None = None
    weight_drop: Numbers = None


class LearnerParam(_StrictStruct):
    base_score: str
    num_class: int
    num_feature: int
    num_target: int = 1
    boost_from_average: int = 1


class Learner(_StrictStruct):
    gradient_booster: Booster
    learner_model_param: LearnerParam
    objective: dict[str, Any]
    attributes: dict[str, str] = {}
    feature_names: list[str] = []
    feature_types: list[str] = []


class Document(_StrictStruct):
    learner: Learner
    version: tuple[int, int, int]

    @property
    def forest(self) -> Forest:
        booster = self.learner.gradient_booster
        require(booster.name in ("gbtree", "dart"), f"its booster {booster.name!r} is unknown")
        forest = (booster.gbtree or booster).model
        if forest is None:
            raise ModelError("it has no trees")
        return forest

    @property
    def tree_weights(self) -> Array | None:
        """The dart weight of each tree, or `None` without dart."""
        dart_weights = self.learner.gradient_booster.weight_drop
        weights = self.forest.weight_drop if dart_weights is None else dart_weights
        return None if weights is None else as_floats(weights, "weight_drop", len(self.forest.trees))

    @property
    def objective(self) -> str:
        return str(self.learner.objective.get("name"))

    @property
    def output_count(self) -> int:
        params = self.learner.learner_model_param
        return max(params.num_class, params.num_target)

    @property
    def estimator_metadata(self) -> dict[str, Any]:
        """The `scikit_learn` attribute, which an estimator's `save_model` writes."""
        metadata = load_json(self.learner.attributes.get("scikit_learn", "{}"), "its scikit_learn attribute")
        require(isinstance(metadata, dict), "its scikit_learn attribute is not an object")
        return metadata


def parse_document(content: bytes) -> Document:
    is_binary = re.match(rb"\{[iUIlL]", content)
    data = ubjson.decode_ubjson(content) if is_binary else load_json(content, "it")
    try:
        return msgspec.convert(data, Document, strict=False)
    except (msgspec.ValidationError, RecursionError, UnicodeError) as error:
        if b"gblinear" in content:
            raise UnsupportedModelError(
                "a gblinear model has no trees. Train it with booster='gbtree'."
            ) from None
        raise ModelError(f"it does not match the schema of save_model() ({error})") from None


def load_json(text: str | bytes, subject: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{subject} is truncated or is not JSON ({error})") from None


def as_integers(values: Numbers, key: str, size: int | None = None) -> Array:
    return _as_array(values, key, size, "biu").astype(np.int64)


def as_floats(values: Numbers, key: str, size: int | None = None) -> Array:
    return _as_array(values, key, size, "fiu").astype(np.float32)


def _as_array(values: Numbers, key: str, size: int | None, dtype_kinds: str) -> Array:
    is_list = isinstance(values, list | tuple) and set(map(type, values)) <= {int, float, bool}
    if is_list or isinstance(values, np.ndarray):
        array = np.asarray(values)
        if size not in (None, len(array)):
            raise ModelError(f"{key} has {len(array)} values; expected {size}")
        if array.dtype.kind in dtype_kinds or not len(array):
            return array
    raise ModelError(f"{key} is not a list of {'numbers' if 'f' in dtype_kinds else 'integers'}")
