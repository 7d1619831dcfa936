"""Collects the distinct split conditions of a model, and builds the schema whose features they read.

A split on a counter becomes a categorical split: the set of categories whose counter is above the border.
A combination of columns, or a column with many levels, is first mapped to a few classes by a `Lookup`.
"""

import math
from collections import defaultdict
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from ede_catboost.counters import BinarySplit, Columns, Counters, read_binary_split
from ede_catboost.export import Export, require_known
from ede_catboost.hashes import find_preimages
from ede_core import Array, Column, Lookup, Schema, Slots, StepGraph, require

_NAN_GOES_LEFT = {"AsIs": True, "AsFalse": True, "AsTrue": False}
_MAX_CLASSES = 126
"""The engine evaluates a categorical feature fastest if it has at most this many codes."""
_MAX_DENSE_KEYS = 2**14
"""Up to this many combinations of codes, a look-up lists them all, so that the key is a direct index."""


class CounterSplit(NamedTuple):
    """`value > border` on the counter at `counter_index`."""

    counter_index: int
    border: float


type Split = BinarySplit | CounterSplit


class Conditions(NamedTuple):
    """Arguments of `TreeBuilder.add_tree`, indexed by condition. `left_codes` has the categorical ones."""

    schema: Schema
    feature: Array
    threshold: Array
    missing_left: Array
    is_categorical: Array
    left_codes: dict[int, list[int]]
    code_counts: dict[int, int]  # by categorical feature


class ConditionBuilder:
    def __init__(self, export: Export) -> None:
        features_info = export["features_info"]
        require_known("feature type", features_info, ("float_features", "categorical_features", "ctrs"))
        self._float_features = features_info.get("float_features", [])
        self._categorical_features = features_info.get("categorical_features", [])
        self._counter_features = features_info.get("ctrs", [])
        require_known(
            "NaN treatment", (f["nan_value_treatment"] for f in self._float_features), _NAN_GOES_LEFT
        )
        self._counters = Counters(export)
        self._indices: dict[tuple[Split, int], int] = {}

        # split_index counts the borders of float features, then one-hot values, then counters' borders.
        self._first_counter_split = sum(len(f.get("borders") or ()) for f in self._float_features)
        self._first_counter_split += sum(len(f.get("values", ())) for f in self._categorical_features)
        self._counter_splits = [
            CounterSplit(index, float(np.float32(border)))
            for index, counter in enumerate(self._counter_features)
            for border in counter["borders"]
        ]

    @property
    def has_combinations(self) -> bool:
        """Whether a counter's key combines several features."""
        return any(len(counter["elements"]) > 1 for counter in self._counter_features)

    def read_split(self, split: Export) -> Split:
        require_known("split type", [split["split_type"]], ("FloatFeature", "OneHotFeature", "OnlineCtr"))
        if split["split_type"] != "OnlineCtr":
            return read_binary_split(split)
        counter_split = self._counter_splits[split["split_index"] - self._first_counter_split]
        require(counter_split.border == np.float32(split["border"]), "a split_index names another border")
        return counter_split

    def get_dependencies(self, split: Split) -> tuple[BinarySplit, ...]:
        """Return the binary splits whose outcomes are part of the key of a counter split."""
        if isinstance(split, BinarySplit):
            return ()
        return self._counters.tables[self._counter_features[split.counter_index]["identifier"]].binary_splits

    def add_condition(self, split: Split, pattern: int = 0) -> int:
        """Return the index of `split` given that bit i of `pattern` is the outcome of its i-th dependency."""
        return self._indices.setdefault((split, pattern), len(self._indices))

    def build(self) -> Conditions:
        count = len(self._indices) + 1  # leaves use the last entry
        feature, threshold, missing_left = np.zeros(count, int), np.zeros(count), np.zeros(count, bool)
        outcomes: dict[Columns, dict[int, Array]] = defaultdict(dict)
        for (split, pattern), index in self._indices.items():
            if isinstance(split, BinarySplit) and not split.is_one_hot:
                source = self._float_features[split.feature_index]
                feature[index], threshold[index] = source["flat_feature_index"], split.value
                missing_left[index] = _NAN_GOES_LEFT[source["nan_value_treatment"]]
            else:
                columns, goes_right = self._evaluate_split(split, pattern)
                outcomes[columns][index] = goes_right

        schema_columns, graph = self._build_columns(), StepGraph()
        feature_slots = list(graph.add_inputs(len(schema_columns)))
        left_codes: dict[int, list[int]] = {}
        code_counts = {}
        for columns, outcomes_by_index in outcomes.items():
            code_count = len(self._counters.combinations[columns]) + 1
            if len(columns) == 1 and code_count <= _MAX_CLASSES:
                column_index = self._categorical_features[columns[0]]["flat_feature_index"]
                groups = {column_index: (np.arange(code_count), list(outcomes_by_index))}
            else:
                groups = dict(enumerate(_group_conditions(outcomes_by_index), len(feature_slots)))
                classes = np.column_stack([codes for codes, _ in groups.values()])
                feature_slots += self._add_lookup(graph, columns, classes)
            for feature_index, (codes, indices) in groups.items():
                feature[indices], code_counts[feature_index] = feature_index, int(codes.max()) + 1
                left_codes |= {i: np.unique(codes[~outcomes_by_index[i]]).tolist() for i in indices}
        program = graph.extract_program(feature_slots, keep_inputs=True)
        selected = program.outputs if program.steps else None
        schema = Schema(schema_columns, precision="float32", steps=program.steps, selected=selected)
        is_categorical = np.isin(np.arange(count), list(left_codes))
        return Conditions(schema, feature, threshold, missing_left, is_categorical, left_codes, code_counts)

    def _evaluate_split(self, split: Split, pattern: int) -> tuple[Columns, Array]:
        """Return the split's columns, and its outcome for each combination and then an unknown one."""
        if isinstance(split, BinarySplit):
            columns: Columns = (split.feature_index,)
            return columns, np.append(self._counters.combinations[columns][:, 0] == split.value, False)
        counter = self._counter_features[split.counter_index]
        columns = self._counters.tables[counter["identifier"]].columns
        return columns, self._counters.compute_values(counter, pattern) > np.float32(split.border)

    def _build_columns(self) -> tuple[Column, ...]:
        features = sorted(
            self._float_features + self._categorical_features, key=lambda f: f["flat_feature_index"]
        )
        names = [feature.get("feature_id") for feature in features]
        # CatBoost generates the names "0", "1", ... for columns that have none.
        if not all(names) or names == list(map(str, range(len(names)))):
            names = [None] * len(names)
        columns = [Column(name) for name in names]
        for feature in self._categorical_features:
            # A column that no split reads gets one arbitrary level.
            hashes = self._counters.combinations.get((feature["feature_index"],), np.zeros((1, 1)))
            levels = find_preimages(hashes[:, 0])
            index = feature["flat_feature_index"]
            columns[index] = Column(names[index], levels, "other", allow_missing=False, level_type="hashed")
        return tuple(columns)

    def _add_lookup(self, graph: StepGraph, columns: Columns, classes: Array) -> Slots:
        """Map the codes of `columns` to `classes`: (combinations + 1, targets), the unknown one last."""
        levels = [self._counters.combinations[(column,)][:, 0] for column in columns]
        hashes = self._counters.combinations[columns]
        codes = np.column_stack([np.searchsorted(known, hashes[:, i]) for i, known in enumerate(levels)])
        # An unseen category has the code len(levels). Odd radices keep their information modulo 2**64.
        radices = [(len(known) + 1) | 1 for known in levels]
        strides = accumulate(radices[:-1], lambda stride, radix: stride * radix % 2**64, initial=1)
        multipliers = np.array(list(strides), np.uint64).view(np.int64)
        keys = codes @ multipliers
        is_dense = math.prod(radices) <= _MAX_DENSE_KEYS or len(columns) == 1
        all_keys = np.arange(math.prod(radices), dtype=np.float64) if is_dense else np.sort(keys)
        table = np.tile(classes[-1].astype(np.float64), (len(all_keys) + 2, 1))
        table[np.searchsorted(all_keys, keys)] = classes[:-1]
        features = tuple(self._categorical_features[column]["flat_feature_index"] for column in columns)
        if not is_dense:
            return graph.add_step(Lookup(features, all_keys, table, tuple(multipliers.tolist())))
        if len(features) > 1:
            features = graph.add_weighted_sum([(feature,) for feature in features], multipliers.tolist())
        return graph.add_step(Lookup(features, all_keys, table))


def _group_conditions(outcomes: dict[int, Array]) -> list[tuple[Array, list[int]]]:
    """Group conditions so that each group distinguishes at most `_MAX_CLASSES` classes of combinations.

    Returns, for each group, the class of each combination and the indices of the conditions.
    """
    groups: list[tuple[Array, list[int]]] = []
    for index, goes_right in outcomes.items():
        classes, indices = groups[-1] if groups else (np.zeros(len(goes_right), int), [])
        is_present = np.bincount(2 * classes + goes_right) > 0
        if is_present.sum() > _MAX_CLASSES:
            groups.append((goes_right.astype(int), [index]))
        else:
            groups[-1:] = [((is_present.cumsum() - 1)[2 * classes + goes_right], [*indices, index])]
    return groups
