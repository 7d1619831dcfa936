"""Builds the kernels' view of a forest in the order of a plan, and the workspace that goes with it."""

import numpy as np

from ede_core.arrays import Array, round_down
from ede_core.plan import Plan, TableLookup, WeightedSum
from ede_engine.layout.binned_features import (
    build_category_bins,
    build_numeric_bins,
    count_remaining_in_groups,
    index_within_groups,
    mark_changes,
)
from ede_engine.layout.conditions import (
    FIRST_CONDITION_BITVECTOR,
    SEGMENT_SPLIT_COUNT,
    TopSplits,
    build_conditions,
)
from ede_engine.layout.forest_layout import ForestLayout
from ede_engine.layout.interleaved_splits import MAX_INTERLEAVED_FEATURES, interleave_splits
from ede_engine.layout.kernel_structs import (
    BINNING_ROW_COUNT,
    BLOCK,
    CURSOR_STRIDE,
    TILE_ROW_COUNT,
    TREE,
    TREE_BATCH,
    ModelLayout,
    Workspace,
)
from ede_engine.layout.leaf_indices import MAX_SHALLOW_LEAVES
from ede_engine.layout.leaf_scores import LeafScores, build_leaf_tables
from ede_engine.layout.matches import build_matches
from ede_engine.layout.nodes import compute_root_indices, get_node_word_count
from ede_engine.native.structs import allocate_aligned
from ede_engine.simd.codegen import LANES
from ede_engine.simd.search import build_search_table

_MAX_BATCH_TREES = 16
MAX_BATCH_ROWS, _BATCH_BYTES = 16_384, 1_200_000
_MAX_DEEP_BATCH_ROWS, _DEEP_BATCH_BYTES = 32_768, 8_000_000
"""Deep trees are loaded from memory once per batch, however few of its rows are active."""
_MAX_BATCH_VALUES = 2**31
"""Traversal addresses the input values of a batch by 32-bit offsets."""
_INTERLEAVED_ROW_THRESHOLD, _SHALLOW_ROW_THRESHOLD, _DEEP_ROW_THRESHOLD = LANES // 4, 4, 64
"""Up to this many rows are scored faster one at a time."""


def build_model_layout(
    forest: ForestLayout,
    plan: Plan,
    scores: LeafScores,
    accumulator_index: Array,
    initial_sums: Array,
    dtype: np.dtype,
    *,
    quantize: bool = False,
) -> tuple[ModelLayout, float]:
    """Return the layout for inputs of `dtype`, and the most that `quantize` can change a sum.

    `scores` and `accumulator_index` come from `build_leaf_scores`.
    """
    block = np.searchsorted(plan.checkpoints, np.arange(len(plan.order)), "right").astype(np.int32)
    # Within a block, sort the trees stably by accumulator, which keeps the order of each sum.
    sorting = np.lexsort((accumulator_index[plan.order], block))
    order, is_weighted = plan.order[sorting], isinstance(plan.update, WeightedSum | TableLookup)
    trees, first_match = _build_tree_records(forest, order, get_node_word_count(dtype))
    trees["accumulator_index"], trees["weight"] = (
        accumulator_index[order],
        plan.weights[sorting] * is_weighted,
    )
    run = np.cumsum(mark_changes(trees["accumulator_index"]))
    trees["remaining_in_run"] = count_remaining_in_groups(run)
    is_shallow = forest.is_shallow[order]

    top_splits, binned_features = _select_top_splits(forest, order, block)
    sum_bytes = 3 * len(initial_sums) * scores.leaf_values.itemsize
    batch_row_count = _choose_batch_row_count(len(binned_features), sum_bytes, is_shallow.all())
    stride = batch_row_count + TILE_ROW_COUNT + 64  # an odd number of cache lines avoids cache set conflicts

    starts_group = mark_changes(block) | ~is_shallow | np.append(False, ~is_shallow[:-1])
    conditions, split_conditions = build_conditions(
        forest.trees, top_splits, np.flatnonzero(starts_group), first_match, stride
    )
    groups = conditions.tree_groups
    segment = _assign_segments(groups["first_tree"], first_match[:-1])
    matches = build_matches(top_splits, split_conditions, segment, first_match)
    batches = _build_tree_batches(trees, groups, segment, matches.segment_starts)
    tables = build_leaf_tables(scores, trees, batches, quantize=quantize)

    interleaved = interleave_splits(top_splits, trees)
    is_interleaved = len(interleaved.interleaved_starts) > 0
    row_threshold = _SHALLOW_ROW_THRESHOLD if is_shallow.all() else _DEEP_ROW_THRESHOLD
    if forest.is_wide:
        row_threshold = batch_row_count
    thresholds = round_down(top_splits.numeric_bins.bin_thresholds, dtype)
    nodes = np.empty(0, np.uint32) if is_interleaved else forest.get_nodes(dtype)
    layout = ModelLayout(
        blocks=_build_blocks(plan, trees, groups, binned_features, batch_row_count),
        tree_batches=batches,
        trees=trees,
        binned_features=binned_features,
        bin_thresholds=thresholds,
        bin_search_table=build_search_table(thresholds),
        lowest_code=-round_down(-forest.trees.lowest_code, dtype),
        conjunctions=matches.conjunctions,
        leaf_matches=matches.leaf_matches,
        leaf_tables=tables.leaf_tables,
        quantized_tables=tables.quantized_tables,
        nodes=nodes,
        node_thresholds=nodes.view(dtype),
        top_subtree_nodes=(forest.top_subtree_nodes[1] * get_node_word_count(dtype)).astype(np.uint32),
        initial_sums=initial_sums.astype(scores.leaf_values.dtype),
        batch_row_count=min(batch_row_count, _MAX_BATCH_VALUES // forest.trees.schema.n_features),
        stride=stride,
        single_row_threshold=_INTERLEAVED_ROW_THRESHOLD if is_interleaved else row_threshold,
        is_weighted=is_weighted,
        **conditions._asdict(),
        **interleaved._asdict(),
        **forest.code_sets._asdict(),
        **scores._asdict(),
    )
    return layout, tables.quantization_error


def _build_tree_records(forest: ForestLayout, order: Array, node_word_count: int) -> tuple[Array, Array]:
    """Return a `TREE` record per tree of `order`, and their offsets in `leaf_matches` with the total."""
    trees = np.zeros(len(order), TREE)
    trees["match_group_count"] = -(-forest.leaf_indices.counts[order] // 8)
    first_match = np.append(0, np.cumsum(8 * trees["match_group_count"], dtype=np.int64))
    trees["first_match"], trees["top_subtree_start"] = (
        first_match[:-1] // 4,
        forest.top_subtree_nodes[0][order],
    )
    trees["first_leaf"], trees["leaf_count"] = forest.trees.leaf_starts[order], forest.leaf_counts[order]
    trees["root"] = compute_root_indices(forest.trees)[order] * node_word_count
    trees["is_shallow"], trees["has_categories"] = forest.is_shallow[order], forest.has_categories[order]
    return trees, first_match


def _select_top_splits(forest: ForestLayout, order: Array, block: Array) -> tuple[TopSplits, Array]:
    """Return the top splits of the trees in `order`, and their binned features in order of first use."""
    trees, indices = forest.trees, forest.leaf_indices
    tree_index = np.repeat(np.arange(len(order)), indices.counts[order])
    first_split = np.cumsum(indices.counts) - indices.counts
    selected = first_split[order[tree_index]] + index_within_groups(tree_index)
    splits, block = indices.splits[selected], block[tree_index]
    is_category = trees.code_set[splits] >= 0
    numeric_bins = build_numeric_bins(
        trees, splits[~is_category], block[~is_category], has_deep_trees=not forest.is_shallow.all()
    )
    category_bins = build_category_bins(trees, splits[is_category], block[is_category])
    binned_features = np.concatenate([numeric_bins.binned_features, category_bins.binned_features])
    by_use = np.lexsort((binned_features["feature"], binned_features["first_block"]))
    top_splits = TopSplits(
        splits=splits,
        tree_index=tree_index,
        false_leaf_index=indices.false_leaf_index[selected],
        true_leaf_index=indices.true_leaf_index[selected],
        is_category=is_category,
        numeric_bins=numeric_bins,
        category_bins=category_bins,
        feature_order=np.argsort(by_use),
    )
    return top_splits, binned_features[by_use]


def _choose_batch_row_count(binned_feature_count: int, sum_bytes: int, is_shallow: bool) -> int:
    max_rows = MAX_BATCH_ROWS if is_shallow else _MAX_DEEP_BATCH_ROWS
    budget = _BATCH_BYTES if is_shallow else _DEEP_BATCH_BYTES
    # Bins are read repeatedly, but sums only once per tree batch, so sums may exceed the cache.
    row_bytes = binned_feature_count + sum_bytes // (4 if is_shallow else 1) + 4
    return min(max(budget // row_bytes // TILE_ROW_COUNT * TILE_ROW_COUNT, 1024), max_rows)


def _assign_segments(group_starts: Array, first_match: Array) -> Array:
    """Return the segment of each tree. See `matches.py`."""
    group = np.searchsorted(group_starts, np.arange(len(first_match)), "right") - 1
    segment_in_group = (first_match - first_match[group_starts[group]]) // SEGMENT_SPLIT_COUNT
    return np.cumsum(mark_changes(group) | mark_changes(segment_in_group)) - 1


def _build_tree_batches(trees: Array, groups: Array, segment: Array, segment_starts: Array) -> Array:
    """Return the `TREE_BATCH` records, and link `groups` to them."""
    starts_segment = mark_changes(segment)
    run = np.cumsum(starts_segment | mark_changes(trees["accumulator_index"]))
    first_trees = np.flatnonzero(index_within_groups(run) % _MAX_BATCH_TREES == 0)
    stop_trees = np.append(first_trees[1:], len(trees))
    batches = np.zeros(len(first_trees), TREE_BATCH)
    batches["first_tree"], batches["stop_tree"] = first_trees, stop_trees
    # The first batch of a segment evaluates all its conjunctions.
    batches["first_conjunction"][starts_segment[first_trees]] = segment_starts[:-1]
    batches["stop_conjunction"][starts_segment[first_trees]] = segment_starts[1:]
    groups["first_batch"] = np.searchsorted(first_trees, groups["first_tree"])
    groups["stop_batch"] = np.append(groups["first_batch"][1:], len(batches))
    return batches


def _build_blocks(plan: Plan, trees: Array, groups: Array, binned_features: Array, row_count: int) -> Array:
    blocks, tree_starts = np.zeros(len(plan.checkpoints), BLOCK), np.append(0, plan.checkpoints)
    group_starts = np.searchsorted(groups["first_tree"], tree_starts)
    feature_starts = np.searchsorted(binned_features["first_block"], np.arange(len(blocks) + 1))
    for name, starts in ("tree", tree_starts), ("group", group_starts), ("binned_feature", feature_starts):
        blocks[f"first_{name}"], blocks[f"stop_{name}"] = starts[:-1], starts[1:]
    # Shallow trees keep a tile of rows in cache; a deep tree stays in cache for the whole batch.
    is_shallow = np.minimum.reduceat(trees["is_shallow"], tree_starts[:-1])
    blocks["chunk_row_count"] = np.where(is_shallow, TILE_ROW_COUNT, row_count)
    blocks["has_categories"] = np.maximum.reduceat(trees["has_categories"], tree_starts[:-1])
    return blocks


def allocate_workspace(layout: ModelLayout, feature_count: int) -> Workspace:
    input_dtype, stride = layout.bin_thresholds.dtype, layout.stride
    bitvector_count = FIRST_CONDITION_BITVECTOR + layout.tree_groups["condition_count"].max()
    bitvectors = allocate_aligned(bitvector_count * LANES, np.int8)
    bitvectors[:LANES] = -1
    categorical_count = int(np.sum(layout.binned_features["search_depth"] == 0))
    return Workspace(
        rows=allocate_aligned(stride, np.int32),
        bins=allocate_aligned(len(layout.binned_features) * stride, np.int8),
        sums=allocate_aligned(3 * len(layout.initial_sums) * stride, layout.initial_sums.dtype),
        offsets=allocate_aligned(BINNING_ROW_COUNT, np.int64),
        transposed_values=allocate_aligned(4 * BINNING_ROW_COUNT, input_dtype),
        search_buffer=allocate_aligned(8 * BINNING_ROW_COUNT, np.int8),
        bitvectors=bitvectors,
        leaf_indices=allocate_aligned(_MAX_BATCH_TREES * TILE_ROW_COUNT, np.int8),
        cursors=allocate_aligned(7 * CURSOR_STRIDE, np.uint32),
        cursor_thresholds=allocate_aligned(CURSOR_STRIDE, input_dtype),
        exit_leaves=allocate_aligned(CURSOR_STRIDE, np.uint32),
        exit_classes=allocate_aligned(LANES, np.int32),
        row=allocate_aligned(feature_count, input_dtype),
        row_bins=allocate_aligned(MAX_INTERLEAVED_FEATURES, np.int8),
        code_mask_offsets=allocate_aligned(categorical_count, np.int64),
        true_lane_masks=allocate_aligned(MAX_SHALLOW_LEAVES, np.uint64),
        row_state=allocate_aligned(2, np.int64),
    )
