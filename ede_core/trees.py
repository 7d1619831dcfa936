"""The framework-neutral form of a tree ensemble: flat arrays with one split rule."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, ClassVar, Self

import numpy as np

from ede_core.arrays import Array, require_array, require_in_range, require_offsets
from ede_core.errors import require
from ede_core.head import Head
from ede_core.linear_leaves import LinearLeaves
from ede_core.schema import Schema

MAX_CODE = 2**31 - 2
MAX_TOTAL = 1e30
MAX_SETS = 2**24
"""The engine stores the index of a category set in a float32."""

_REQUIRED_ARRAYS = (
    "split_starts",
    "first_output",
    "feature",
    "threshold",
    "missing_left",
    "children",
    "code_set",
    "set_starts",
    "set_codes",
    "lowest_code",
    "leaf_values",
)
_COVER_ARRAYS = ("split_covers", "leaf_covers")
_LINEAR_ARRAYS = {f"linear_{entry.name}": entry.name for entry in fields(LinearLeaves)}


@dataclass(frozen=True, eq=False)
class Trees:
    """A stage sequence whose stages are binary trees. `TreeBuilder` builds one from per-node arrays.

    Tree t owns the splits `split_starts[t]:split_starts[t + 1]`, and has one more leaf than splits. A row
    goes left if its value is NaN and `missing_left` is set; at a numeric split, if `value <= threshold`; and
    at a categorical split, if `value >= lowest_code` and its integer part is in the split's set.
    """

    kind: ClassVar[str] = "trees"

    schema: Schema
    head: Head
    split_starts: Array  # (trees + 1,) int64
    first_output: Array  # (trees,) int32
    feature: Array  # (splits,) int32
    threshold: Array  # (splits,) float64
    missing_left: Array  # (splits,) bool
    children: Array  # (splits, 2) int32, indexed within the tree: a later split s, or leaf l as ~l
    code_set: Array  # (splits,) int32, -1 at a numeric split
    set_starts: Array  # (sets + 1,) int64
    set_codes: Array  # int32, ascending within each set
    lowest_code: Array  # (1,) float64, above -1 and at most 0
    leaf_values: Array  # (leaves, width) float64
    leaf_counts: Array | None = None  # (leaves,) training rows, if the model stores them. Never saved.
    split_covers: Array | None = None  # (splits,) float64 training weight, which SHAP values need
    leaf_covers: Array | None = None  # (leaves,) float64
    linear_leaves: LinearLeaves | None = None
    original_feature: Array | None = None  # (splits,) int32: `feature` before several were merged into one

    def __post_init__(self) -> None:
        self._validate_shapes()
        self._validate_children()
        require_in_range("feature", self.feature, 0, self.schema.n_features - 1)
        require(not np.isnan(self.threshold).any(), "a threshold is NaN")
        require_in_range("first_output", self.first_output, 0, self.head.n_outputs - self.width)
        self._validate_category_sets()
        self._validate_covers()
        require(np.isfinite(self.leaf_values).all(), "a leaf value is not finite")
        if self.linear_leaves is not None:
            require(self.width == 1, "linear leaves must hold one value each")
            self.linear_leaves.validate(len(self.leaf_values), self.schema.n_features)
        with np.errstate(over="ignore"):
            is_bounded = (self.max_abs_total / min(self.head.divisor, 1.0)) <= MAX_TOTAL
        require(is_bounded, f"the leaf values can add up to more than {MAX_TOTAL:g}")

    def _validate_shapes(self) -> None:
        require_array("feature", self.feature, np.int32, None)
        require_array("first_output", self.first_output, np.int32, None)
        split_count, tree_count = len(self.feature), self.n_stages
        require(tree_count > 0, "the model has no trees")
        require_array("split_starts", self.split_starts, np.int64, tree_count + 1)
        require_offsets("split_starts", self.split_starts, split_count)
        require_array("threshold", self.threshold, np.float64, split_count)
        require_array("missing_left", self.missing_left, np.bool_, split_count)
        require_array("children", self.children, np.int32, split_count, 2)
        require_array("code_set", self.code_set, np.int32, split_count)
        require_array("leaf_values", self.leaf_values, np.float64, split_count + tree_count, None)
        require(self.width in (1, self.head.n_outputs), "a leaf holds one value, or one per output")

    def _validate_children(self) -> None:
        """The nodes form trees if each child comes after its parent and has no other parent."""
        for start, stop in zip(self.split_starts[:-1].tolist(), self.split_starts[1:].tolist(), strict=True):
            children, size = self.children[start:stop], stop - start
            is_valid = np.where(children < 0, ~children <= size, children > np.arange(size)[:, None])
            require((is_valid & (children < size)).all(), "a child link points backwards or outside its tree")
            require(np.bincount(children.ravel() + size + 1).max(initial=0) <= 1, "a node has two parents")

    def _validate_category_sets(self) -> None:
        require_array("set_starts", self.set_starts, np.int64, None)
        require_array("set_codes", self.set_codes, np.int32, None)
        require_array("lowest_code", self.lowest_code, np.float64, 1)
        require(len(self.set_starts) <= MAX_SETS, f"a model must have fewer than {MAX_SETS:,} category sets")
        require(-1 < self.lowest_code[0] <= 0, "lowest_code must be above -1 and at most 0")
        require_offsets("set_starts", self.set_starts, len(self.set_codes))
        require_in_range("code_set", self.code_set, -1, len(self.set_starts) - 2)
        require_in_range("set_codes", self.set_codes, 0, MAX_CODE)
        require((np.diff(self._set_keys) > 0).all(), "set_codes must ascend within each set")

    def _validate_covers(self) -> None:
        if self.original_feature is not None:
            require_array("original_feature", self.original_feature, np.int32, len(self.feature))
        if self.split_covers is not None or self.leaf_covers is not None:
            for name, length in zip(_COVER_ARRAYS, (len(self.feature), len(self.leaf_values)), strict=True):
                covers = getattr(self, name)
                require_array(name, covers, np.float64, length)
                require(((covers >= 0) & (covers < np.inf)).all(), f"{name} must be finite and non-negative")

    @property
    def n_stages(self) -> int:
        return len(self.first_output)

    @property
    def width(self) -> int:
        return int(self.leaf_values.shape[1])

    @cached_property
    def leaf_starts(self) -> Array:
        return self.split_starts + np.arange(self.n_stages + 1)

    @property
    def tree_of_split(self) -> Array:
        return np.repeat(np.arange(self.n_stages), np.diff(self.split_starts))

    @property
    def tree_of_leaf(self) -> Array:
        return np.repeat(np.arange(self.n_stages), np.diff(self.leaf_starts))

    @property
    def max_abs_total(self) -> float:
        """An upper bound on the magnitude of the base plus any partial sum of `leaf_values`."""
        return self.max_abs_score_sum + max(map(abs, self.head.base))

    @cached_property
    def max_abs_score_sum(self) -> float:
        """An upper bound on the sum of the absolute `leaf_values` that one output receives."""
        starts = self.leaf_starts[:-1]
        peaks = np.maximum(
            np.maximum.reduceat(self.leaf_values, starts), -np.minimum.reduceat(self.leaf_values, starts)
        )
        return float(np.bincount(self.first_output, peaks.max(axis=1)).max())

    @cached_property
    def used_features(self) -> Array:
        """The ascending indices of the features that a split or a linear leaf reads."""
        is_used = np.zeros(self.schema.n_features, bool)
        is_used[self.feature] = True
        if self.linear_leaves is not None:
            is_used[self.linear_leaves.features] = True
        return np.flatnonzero(is_used)

    def remap_features(self, schema: Schema, new_indices: Array) -> Self:
        """The same trees under `schema`, in which the present feature j has the index `new_indices[j]`.

        Features may merge, as a one-hot group's do. SHAP values still distinguish them by `original_feature`.
        """
        indices, linear = np.asarray(new_indices, np.int32), self.linear_leaves
        if linear is not None:
            linear = replace(linear, features=indices[linear.features])
        original, used_indices = self.original_feature, indices[self.used_features]
        if original is None and len(np.unique(used_indices)) < len(used_indices):
            original = self.feature
        return replace(
            self,
            schema=schema,
            feature=indices[self.feature],
            linear_leaves=linear,
            original_feature=original,
        )

    def select_stages(self, stages: Array) -> Self:
        """The given trees alone, in the given order, without counts and covers."""
        splits, split_starts = _gather_ranges(self.split_starts, stages)
        leaves, linear = _gather_ranges(self.leaf_starts, stages)[0], self.linear_leaves
        if linear is not None:
            terms, term_starts = _gather_ranges(linear.term_starts, leaves)
            linear = LinearLeaves(
                linear.constants[leaves], term_starts, linear.features[terms], linear.coefficients[terms]
            )
        split_arrays = "feature", "threshold", "missing_left", "children", "code_set"
        return replace(
            self,
            split_starts=split_starts,
            first_output=self.first_output[stages],
            leaf_values=self.leaf_values[leaves],
            leaf_counts=None,
            split_covers=None,
            leaf_covers=None,
            original_feature=None,
            linear_leaves=linear,
            **{name: getattr(self, name)[splits] for name in split_arrays},
        )

    @cached_property
    def _set_keys(self) -> Array:
        """Each (set, code) pair as one int64, in ascending order."""
        set_indices = np.repeat(np.arange(len(self.set_starts) - 1), np.diff(self.set_starts))
        return (set_indices << 32) + self.set_codes

    def find_leaves(self, features: Array, stage: int) -> Array:
        """The leaf that each row reaches in one tree, as an index into `leaf_values`."""
        start, stop = self.split_starts[stage : stage + 2]
        nodes = np.full(len(features), 0 if stop > start else ~0, np.int64)
        while len(rows := np.flatnonzero(nodes >= 0)):
            splits = start + nodes[rows]
            left = self.goes_left(splits, features[rows, self.feature[splits]].astype(np.float64))
            nodes[rows] = self.children[splits, np.where(left, 0, 1)]
        return self.leaf_starts[stage] + ~nodes

    def goes_left(self, splits: Array, values: Array) -> Array:
        """Whether each float64 value goes left at its split."""
        code_set = self.code_set[splits].astype(np.int64)
        left = (code_set < 0) & (values <= self.threshold[splits])
        is_code = (code_set >= 0) & (values >= self.lowest_code[0]) & (values < MAX_CODE + 1)
        if is_code.any():
            keys, known = (code_set[is_code] << 32) + values[is_code].astype(np.int64), self._set_keys
            left[is_code] = np.searchsorted(known, keys, "right") > np.searchsorted(known, keys)
        return np.where(np.isnan(values), self.missing_left[splits], left)

    def compute_leaf_scores(self, features: Array, leaves: Array) -> Array:
        """The (stages, rows, width) scores of rows that reached the (stages, rows) `leaves`."""
        scores = self.leaf_values.take(leaves, axis=0, mode="clip")
        if self.linear_leaves is not None:
            for stage_scores, stage_leaves in zip(scores[..., 0], leaves, strict=True):
                stage_scores[:] = self.linear_leaves.compute_scores(features, stage_leaves, stage_scores)
        return scores

    def stage_scores(self, features: Array, stages: Array) -> Array:
        leaves = np.array([self.find_leaves(features, stage) for stage in stages], np.int64)
        return self.compute_leaf_scores(features, leaves.reshape(len(stages), len(features)))

    def score_ranges(self) -> tuple[Array, Array]:
        values, first = self.head.project_scores(self.leaf_values, self.first_output[self.tree_of_leaf])
        starts = self.leaf_starts[:-1]
        index = np.arange(self.n_stages)[:, None], first[starts, None] + np.arange(values.shape[1])
        low, high = np.zeros((2, self.n_stages, self.head.n_scores))
        low[index], high[index] = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
        if self.linear_leaves is not None:
            low[index], high[index] = -np.inf, np.inf
        return low, high

    def to_arrays(self) -> dict[str, Array]:
        names = _REQUIRED_ARRAYS + (() if self.leaf_covers is None else _COVER_ARRAYS)
        arrays = {name: getattr(self, name) for name in names}
        if self.original_feature is not None and self.leaf_covers is not None:
            arrays["original_feature"] = self.original_feature
        # Indices that do not fit in 16 bits would be a third of the file.
        if np.diff(self.split_starts).max() > np.iinfo(np.int16).max:
            is_leaf = self.children < 0
            if np.array_equal(_build_children(is_leaf, self.split_starts), self.children):
                del arrays["children"]
                arrays["child_is_leaf"] = is_leaf
        if self.linear_leaves is not None:
            arrays |= {key: getattr(self.linear_leaves, name) for key, name in _LINEAR_ARRAYS.items()}
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array], schema: Schema, head: Head) -> Self:
        arguments: dict[str, Any] = dict(arrays)
        if "children" not in arrays and "child_is_leaf" in arrays and "split_starts" in arrays:
            is_leaf, split_starts = arguments.pop("child_is_leaf"), arrays["split_starts"]
            require_array("child_is_leaf", is_leaf, np.bool_, None, 2)
            require_array("split_starts", split_starts, np.int64, None)
            require_offsets("split_starts", split_starts, len(is_leaf))
            arguments["children"] = _build_children(is_leaf, split_starts)
        if _LINEAR_ARRAYS.keys() <= arguments.keys():
            linear_arrays = {name: arguments.pop(key) for key, name in _LINEAR_ARRAYS.items()}
            linear_leaves = LinearLeaves(**linear_arrays)
        else:
            linear_leaves = None
        require(
            arguments.keys() - {*_COVER_ARRAYS, "original_feature"} == set(_REQUIRED_ARRAYS),
            f"trees need exactly these arrays: {', '.join(_REQUIRED_ARRAYS)}",
        )
        return cls(schema, head, **arguments, linear_leaves=linear_leaves)


def _gather_ranges(offsets: Array, selected: Array) -> tuple[Array, Array]:
    """The indices in the `selected` ranges of `offsets`, and the offsets of those ranges in the result."""
    sizes = np.diff(offsets)[selected]
    new_offsets = np.append(0, sizes.cumsum())
    return np.repeat(offsets[selected] - new_offsets[:-1], sizes) + np.arange(new_offsets[-1]), new_offsets


def _build_children(is_leaf: Array, split_starts: Array) -> Array:
    """The `children` of trees whose splits and leaves are numbered in order of appearance, breadth-first."""
    children = np.empty(is_leaf.shape, np.int32)
    for start, stop in pairwise(split_starts.tolist()):
        flags = is_leaf[start:stop].ravel()
        children[start:stop] = np.where(flags, -flags.cumsum(), (~flags).cumsum()).reshape(-1, 2)
    return children
