"""Builds the ContributionLayout of a tree ensemble."""

from collections import defaultdict
from itertools import pairwise
from typing import Any

import numpy as np

from ede_core.arrays import Array
from ede_core.contributions import ExplainedMargin, ScaledTrees
from ede_core.trees import Trees
from ede_engine.contributions.conditions import (
    ConditionRanker,
    accumulate_starts,
    encode_intervals,
)
from ede_engine.contributions.groups import GroupedSplits, find_run_starts, group_splits
from ede_engine.contributions.paths import analyze_paths, compute_value_differences
from ede_engine.contributions.quadrature import build_rule_fields
from ede_engine.contributions.structs import VECTOR_LANES, ContributionLayout, choose_block_row_count

_FLUSH_SPLIT_COUNT = 2048
"""The float32 accumulators are added to the float64 result after about this many splits."""
_CHUNK_VALUE_COUNT = 2**17
"""Trees are laid out in chunks of about this many leaf values, which bounds the temporary memory."""
_DTYPES = {
    **dict.fromkeys(("rank_indices", "rank_offsets", "rank_limits"), np.int32),
    **dict.fromkeys(("light_fractions", "path_fractions", "value_differences", "origin_terms"), np.float32),
    **dict.fromkeys(("previous_slots", "light_starts", "heavy_starts", "accumulator_offsets"), np.uint32),
    **dict.fromkeys(("tree_point_counts", "group_point_counts", "group_flush_outputs"), np.int64),
    **dict.fromkeys(("group_split_counts", "group_tree_counts"), np.int64),
    "links": np.uint16,
}


def build_contribution_layout(margin: ExplainedMargin) -> ContributionLayout:
    """Lay out the trees of `margin` for the contribution kernels. Runs no kernel."""
    builder = _LayoutBuilder(margin)
    for member in margin.members:
        builder.add_member(member)
    return builder.build()


class _LayoutBuilder:
    def __init__(self, margin: ExplainedMargin) -> None:
        members, self._column_count = margin.members, margin.column_count
        used_features = np.concatenate([member.trees.used_features for member in members])
        self._accumulator_columns = np.unique(margin.feature_columns[used_features]).astype(np.int64)
        self._feature_accumulators = np.searchsorted(self._accumulator_columns, margin.feature_columns)
        self._value_scale = max(abs(m.scale) * np.ptp(m.trees.leaf_values) for m in members) or 1.0
        self._has_complement = len(margin.base) == 2 and all(
            _has_complementary_outputs(m.trees) for m in members
        )
        self._expected_values, self._max_depth, self._ranker = margin.base.copy(), 0, ConditionRanker()
        self._parts: dict[str, list[Array]] = defaultdict(list)

    def add_member(self, member: ScaledTrees) -> None:
        trees = member.trees
        rank_indices, last_left_ranks = self._ranker.add_trees(trees)
        flush_split_count = max(_FLUSH_SPLIT_COUNT, 8 * len(self._accumulator_columns))
        chunk_starts = find_run_starts(trees.leaf_starts[:-1] * trees.width // _CHUNK_VALUE_COUNT)
        for first_tree, stop_tree in pairwise([*chunk_starts, trees.n_stages]):
            paths = analyze_paths(member, first_tree, stop_tree)
            self._max_depth = max(self._max_depth, len(paths.levels))
            leaf_starts = trees.leaf_starts[first_tree : stop_tree + 1]
            values = trees.leaf_values[leaf_starts[0] : leaf_starts[-1]] * member.scale
            first_outputs = trees.first_output[first_tree:stop_tree] + member.first_output
            means = np.add.reduceat(
                values * paths.leaf_probabilities[:, None], leaf_starts[:-1] - leaf_starts[0]
            )
            np.add.at(self._expected_values, first_outputs[:, None] + np.arange(trees.width), means)

            differences, origin_terms, varies = compute_value_differences(
                paths, values[:, :1] if self._has_complement else values
            )
            if not varies.any():
                continue
            grouped = group_splits(paths, varies, first_outputs, flush_split_count)
            splits, fields = grouped.splits + trees.split_starts[first_tree], grouped.entry_fields
            fields["value_differences"] = (
                differences[grouped.splits, grouped.value_indices] / self._value_scale
            )
            fields["origin_terms"] = origin_terms[grouped.splits, grouped.value_indices] / self._value_scale
            fields["accumulator_offsets"] = self._feature_accumulators[trees.feature[splits]] * VECTOR_LANES
            fields["rank_indices"] = rank_indices[splits]
            fields["rank_offsets"], fields["rank_limits"] = encode_intervals(
                last_left_ranks[splits], trees.missing_left[splits], paths.is_right_light[grouped.splits]
            )
            self._append_groups(grouped)

    def _append_groups(self, grouped: GroupedSplits) -> None:
        """Padding has no children and a value difference of 0, so it contributes 0."""
        for name, array in grouped.fields.items():
            self._parts[name].append(array.astype(_DTYPES[name]))
        for name, array in grouped.entry_fields.items():
            padded = np.zeros(grouped.length, _DTYPES[name])
            padded[grouped.positions] = array
            self._parts[name].append(padded)
        self._parts["accumulator_offsets"][-1] += np.arange(grouped.length, dtype=np.uint32) % VECTOR_LANES

    def build(self) -> ContributionLayout:
        fields: dict[str, Any] = {
            name: np.concatenate([np.empty(0, dtype), *self._parts.pop(name, ())])
            for name, dtype in _DTYPES.items()
        }
        fields["rank_indices"] = self._ranker.resolve_rank_indices(fields["rank_indices"])
        fields["group_split_starts"] = accumulate_starts(fields.pop("group_split_counts"))
        fields["group_tree_starts"] = accumulate_starts(fields.pop("group_tree_counts"))
        fields |= self._ranker.build_fields()
        max_point_count = int(fields["tree_point_counts"].max(initial=0))
        return ContributionLayout(
            output_count=len(self._expected_values),
            column_count=self._column_count,
            max_depth=self._max_depth,
            block_row_count=choose_block_row_count(
                self._max_depth, max_point_count, len(fields["ranked_features"])
            ),
            has_complement=int(self._has_complement),
            accumulator_columns=self._accumulator_columns,
            value_scale=np.array([self._value_scale]),
            expected_values=self._expected_values,
            **fields,
            **build_rule_fields(fields["tree_point_counts"]),
        )


def _has_complementary_outputs(trees: Trees) -> bool:
    """Return whether every leaf holds two values with one sum per tree, like two class probabilities."""
    if trees.width != 2:
        return False
    sums, starts = trees.leaf_values.sum(axis=1), trees.leaf_starts[:-1]
    spread = np.maximum.reduceat(sums, starts) - np.minimum.reduceat(sums, starts)
    return bool(spread.max() <= 1e-12 * np.ptp(trees.leaf_values, axis=0).min())
