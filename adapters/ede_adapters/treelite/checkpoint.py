"""Parses Treelite 4 and 5 checkpoints. Treelite's own reader does not validate lengths or indices."""

from dataclasses import dataclass

import numpy as np

from ede_adapters._boosters import UnsupportedModelError
from ede_core import Array, Precision, require

type Tree = dict[str, Array]

_PRECISIONS: dict[tuple[int, int], Precision] = {(2, 2): "float32", (3, 3): "float64"}
# A tree's arrays, in file order. "f" stands for the model's floating-point type.
_TREE_LAYOUT = {
    "node_type": "i1",
    "left": "i4",
    "right": "i4",
    "feature": "i4",
    "default_left": "u1",
    "leaf_value": "f",
    "threshold": "f",
    "operator": "i1",
    "listed_go_right": "u1",
    "leaf_vector": "f",
    "leaf_vector_begin": "i8",
    "leaf_vector_end": "i8",
    "category_list": "u4",
    "category_list_begin": "i8",
    "category_list_end": "i8",
}
_RAGGED_ARRAYS = ("leaf_vector", "category_list")
# Node statistics, each followed by an array of presence flags. A tree may omit any of them.
_STATISTIC_DTYPES = {"data_count": "u8", "sum_hess": "f8", "gain": "f8"}
# The optional fields that Treelite 5 writes. Any other could change predictions, and is rejected.
_OPTIONAL_NODE_DTYPES = {"impurity": "f8"}
_OPTIONAL_MODEL_DTYPES = {
    "cat_kind": "u1",
    "int_cat_values": "i8",
    "int_cat_feature_segments": "i4",
    "int_cat_type": "u1",
    "int_sorted_idx": "i4",
    "str_cat_values": "u1",
    "str_cat_offsets": "i4",
    "str_cat_feature_segments": "i4",
    "str_sorted_idx": "i4",
}


@dataclass(frozen=True)
class Checkpoint:
    precision: Precision
    feature_count: int
    task: int
    is_averaged: bool
    class_counts: Array  # (targets,)
    leaf_shape: Array  # (targets, classes) of a leaf
    target: Array  # (trees,), -1 for all
    class_: Array  # (trees,), -1 for all
    postprocessor: str
    sigmoid_alpha: float
    ratio_c: float
    base_scores: Array
    category_fields: dict[str, Array]
    trees: list[Tree]


class _Reader:
    def __init__(self, content: bytes) -> None:
        self._content, self._position = content, 0

    @property
    def remaining(self) -> int:
        return len(self._content) - self._position

    def read_values(self, dtype: str, count: int) -> Array:
        size = count * int(dtype[1])
        require(
            size <= self.remaining, f"it is truncated, or has an invalid length before byte {self._position}"
        )
        self._position += size
        return np.frombuffer(self._content, f"<{dtype}", count, self._position - size)

    def read_integer(self, dtype: str) -> int:
        return int(self.read_values(dtype, 1)[0])

    def read_array(self, dtype: str) -> Array:
        return self.read_values(dtype, self.read_integer("u8"))

    def read_optional_fields(self, dtypes: dict[str, str]) -> dict[str, Array]:
        """Read an extension slot, whose fields must be among `dtypes`."""
        fields, field_count = {}, self.read_integer("i4")
        require(0 <= field_count <= len(dtypes), "it has unknown optional fields")
        for _ in range(field_count):
            name = self.read_array("u1").tobytes().decode(errors="replace")
            require(name in dtypes, f"it has an unknown optional field {name[:40]!r}")
            require(self.read_integer("u8") == int(dtypes[name][1]), f"{name} has an unexpected item size")
            fields[name] = self.read_array(dtypes[name])
        return fields


def parse_checkpoint(content: bytes) -> Checkpoint:
    reader = _Reader(content)
    major = reader.read_values("i4", 3)[0]
    if major < 4:
        raise UnsupportedModelError(
            "it is a Treelite 3 checkpoint. Load it in Treelite 4 with Model.deserialize, "
            "then convert that object or serialize it again."
        )
    require(major <= 5, f"its format version is {major}")
    types = reader.read_integer("u1"), reader.read_integer("u1")
    require(types in _PRECISIONS, "its thresholds and leaves are not both float32 or both float64")
    precision, tree_count, feature_count = (
        _PRECISIONS[types],
        reader.read_integer("u8"),
        reader.read_integer("i4"),
    )
    task, is_averaged, target_count = (
        reader.read_integer("u1"),
        reader.read_integer("u1"),
        reader.read_integer("i4"),
    )
    class_counts, leaf_shape, target, class_ = (reader.read_array("i4") for _ in range(4))
    postprocessor = reader.read_array("u1").tobytes().decode(errors="replace")
    sigmoid_alpha, ratio_c = reader.read_values("f4", 2).tolist()
    base_scores = reader.read_array("f8")
    reader.read_array("u1")  # attributes, which predictions do not depend on
    category_fields = reader.read_optional_fields(_OPTIONAL_MODEL_DTYPES)
    require(
        0 < target_count == len(class_counts)
        and len(leaf_shape) == 2
        and len(target) == len(class_) == tree_count,
        "the counts in its header disagree",
    )
    require(is_averaged < 2, f"average_tree_output is {is_averaged}; expected 0 or 1")
    trees = [_read_tree(reader, "f4" if precision == "float32" else "f8") for _ in range(tree_count)]
    require(not reader.remaining, "trailing data follows the model")
    return Checkpoint(
        precision,
        feature_count,
        task,
        bool(is_averaged),
        class_counts,
        leaf_shape,
        target,
        class_,
        postprocessor,
        sigmoid_alpha,
        ratio_c,
        base_scores,
        category_fields,
        trees,
    )


def _read_tree(reader: _Reader, float_dtype: str) -> Tree:
    node_count = reader.read_integer("i4")
    reader.read_integer("u1")  # whether it has category splits
    tree = {
        key: reader.read_array(float_dtype if dtype == "f" else dtype) for key, dtype in _TREE_LAYOUT.items()
    }
    for key, dtype in _STATISTIC_DTYPES.items():
        values, is_present = reader.read_array(dtype), reader.read_array("u1")
        if len(values) == len(is_present) == node_count:
            tree[key] = np.where(is_present, values, np.nan)
    reader.read_optional_fields({})
    reader.read_optional_fields(_OPTIONAL_NODE_DTYPES)
    require(
        node_count > 0
        and all(len(array) == node_count for key, array in tree.items() if key not in _RAGGED_ARRAYS),
        "a tree has arrays of unequal length",
    )
    require((tree["default_left"] | tree["listed_go_right"]).max() < 2, "a flag is neither true nor false")
    for key in _RAGGED_ARRAYS:
        begin, end = tree[f"{key}_begin"], tree[f"{key}_end"]
        is_in_bounds = (begin >= 0) & (begin <= end) & (end <= len(tree[key]))
        require(is_in_bounds.all() and (end - begin).sum() <= len(tree[key]), f"a {key} has invalid bounds")
    return tree
