"""Reads CatBoost's counters (CTRs): target statistics keyed by categories and by binary split outcomes."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ede_catboost.export import Export, require_known
from ede_catboost.hashes import DecodedKeys, decode_keys
from ede_core import Array, ModelError

type Columns = tuple[int, ...]
"""Indices among the categorical features, in ascending order."""

_EMPTY_BUCKET_KEY = 2**64 - 1
_MAX_CANDIDATES = 2**24
_COUNTER_TYPES = (
    "Borders",
    "Buckets",
    "Counter",
    "FeatureFreq",
    "BinarizedTargetMeanValue",
    "FloatTargetMeanValue",
)


class BinarySplit(NamedTuple):
    """`x > value` on a float feature, or `hash == value` on a one-hot encoded categorical feature."""

    is_one_hot: bool
    feature_index: int
    value: float


def read_binary_split(split: Export) -> BinarySplit:
    """Read a tree's float or one-hot split, or such an element of a counter's key."""
    if "float_feature_index" in split:
        return BinarySplit(False, split["float_feature_index"], float(np.float32(split["border"])))
    return BinarySplit(True, split["cat_feature_index"], convert_to_signed(split["value"]))


def convert_to_signed(category_hash: int) -> int:
    return (category_hash + 2**31) % 2**32 - 2**31


class CounterTable(NamedTuple):
    columns: Columns
    binary_splits: tuple[BinarySplit, ...]
    keys: Array  # (entries,) uint64
    statistics: Array  # (entries + 1, values); the last row, of zeros, is for an unknown key
    denominator: int


class Counters:
    """A model's counter tables, with their keys decoded to combinations of categories.

    combinations: for each set of columns, the (combinations, columns) hashes that occur in any table or
        one-hot split, in lexicographic order. It has an item for each single column that is used.
    """

    def __init__(self, export: Export) -> None:
        features_info = export["features_info"]
        self.tables = {
            identifier: _read_table(counter, export["ctr_data"][identifier])
            for identifier, counter in {c["identifier"]: c for c in features_info.get("ctrs", ())}.items()
        }
        self.combinations: dict[Columns, Array] = {}
        self._decoded_keys: dict[str, DecodedKeys] = {}
        for feature in features_info.get("categorical_features", ()):
            if values := list(map(convert_to_signed, feature.get("values", ()))):
                self._add_combinations((feature["feature_index"],), np.array(values)[:, None])
        identifiers_by_columns = defaultdict(list)
        for identifier, table in self.tables.items():
            identifiers_by_columns[table.columns].append(identifier)
        # CatBoost extends a combination one column at a time, so smaller ones give the candidates.
        for columns in sorted(identifiers_by_columns, key=len):
            identifiers = identifiers_by_columns[columns]
            self._decoded_keys |= {name: self._decode_table(self.tables[name]) for name in identifiers}
            self._add_combinations(
                columns, np.vstack([self._decoded_keys[name].hashes for name in identifiers])
            )
        self._combination_indices = {
            identifier: _find_rows(self.combinations[self.tables[identifier].columns], decoded.hashes)
            for identifier, decoded in self._decoded_keys.items()
        }

    def compute_values(self, counter: Export, pattern: int) -> Array:
        """Return the counter's float32 value for each combination of its columns, then an unknown one.

        pattern: bit i is the outcome of the table's i-th binary split.
        """
        identifier = counter["identifier"]
        table, decoded = self.tables[identifier], self._decoded_keys[identifier]
        entries = np.full(len(self.combinations[table.columns]) + 1, -1)
        has_pattern = decoded.patterns == pattern
        entries[self._combination_indices[identifier][has_pattern]] = decoded.entries[has_pattern]
        statistics, border_index = table.statistics[entries], counter["target_border_idx"]
        match counter["ctr_type"]:
            case "Borders":
                count, total = statistics[:, border_index + 1 :].sum(axis=1), statistics.sum(axis=1)
            case "Buckets":
                count, total = statistics[:, border_index], statistics.sum(axis=1)
            case "Counter" | "FeatureFreq":
                count, total = statistics[:, 0], np.array(table.denominator)
            case _:
                count, total = statistics.T
        # "prior_denomerator" is CatBoost's spelling.
        names = ("prior_numerator", "prior_denomerator", "shift", "scale")
        prior_count, prior_total, shift, scale = np.array([counter[name] for name in names], np.float32)
        with np.errstate(all="ignore"):
            ratio = (count.astype(np.float32) + prior_count) / (total.astype(np.float32) + prior_total)
        return (ratio + shift) * scale

    def _add_combinations(self, columns: Columns, hashes: Array) -> None:
        """Add `hashes` to the combinations of `columns`, and each of its columns to that column's levels."""
        parts = {(column,): hashes[:, [position]] for position, column in enumerate(columns)} | {
            columns: hashes
        }
        for key, part in parts.items():
            self.combinations[key] = np.unique(
                np.vstack([self.combinations.get(key, part[:0]), part]), axis=0
            )

    def _decode_table(self, table: CounterTable) -> DecodedKeys:
        for free_position, known_hashes in self._generate_candidates(table.columns):
            decoded = decode_keys(table.keys, len(table.binary_splits), free_position, known_hashes)
            if len(np.unique(decoded.entries)) == len(table.keys):
                return decoded
        raise ModelError(
            f"the categories of CatBoost's counter on categorical features {list(table.columns)} cannot be "
            "recovered from their hashes. Fit the model without ctr_leaf_count_limit, or with "
            "max_ctr_complexity=1."
        )

    def _generate_candidates(self, columns: Columns) -> Iterator[tuple[int, Array]]:
        """Yield the position of one column, and candidate hashes for the other columns."""
        if len(columns) == 1:
            yield 0, np.zeros((1, 0), np.int64)
            return
        subsets = [columns[:position] + columns[position + 1 :] for position in range(len(columns))]
        for position, subset in enumerate(subsets):
            if subset in self.combinations:
                yield position, self.combinations[subset]
        for position, subset in enumerate(subsets):
            levels = [self.combinations.get((column,), np.zeros((0, 1)))[:, 0] for column in subset]
            if 0 < math.prod(map(len, levels)) <= _MAX_CANDIDATES:
                yield position, np.stack(np.meshgrid(*levels), axis=-1).reshape(-1, len(subset))


def _read_table(counter: Export, data: Export) -> CounterTable:
    require_known("counter type", [counter["ctr_type"]], _COUNTER_TYPES)
    elements = counter["elements"]
    element_types = [element["combination_element"] for element in elements]
    require_known(
        "counter element", element_types, ("cat_feature_value", "float_feature", "cat_feature_exact_value")
    )
    column_count = element_types.count("cat_feature_value")  # the columns precede the binary splits
    values, stride = data["hash_map"], data["hash_stride"]
    keys = np.array(list(map(int, values[::stride])), np.uint64)
    statistics = np.array([values[offset::stride] for offset in range(1, stride)], np.float64).T
    is_used = keys != _EMPTY_BUCKET_KEY
    return CounterTable(
        tuple(element["cat_feature_index"] for element in elements[:column_count]),
        tuple(map(read_binary_split, elements[column_count:])),
        keys[is_used],
        np.vstack([statistics[is_used], np.zeros(stride - 1)]),
        data["counter_denominator"],
    )


def _find_rows(sorted_rows: Array, rows: Array) -> Array:
    """Return the index of each of `rows` among the distinct `sorted_rows`, which contain them all."""
    return np.unique(np.vstack([sorted_rows, rows]), axis=0, return_inverse=True)[1][len(sorted_rows) :]
