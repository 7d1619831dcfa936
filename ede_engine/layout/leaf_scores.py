"""Builds what each leaf adds to the sums: by leaf index, and as look-up tables for shallow trees."""

from typing import NamedTuple

import numpy as np

from ede_core.arrays import Array
from ede_engine.layout.forest_layout import ForestLayout
from ede_engine.layout.leaf_indices import encode_gray
from ede_engine.simd.codegen import LANES
from ede_engine.simd.planes import TABLE_SIZES, pack_tables

_MAX_QUANTIZED_SUM = 32_700
"""The quantized values of a tree batch add up to at most this, plus their rounding, which fits int16."""
_EMPTY = np.empty(0)


class LeafScores(NamedTuple):
    """Leaves are dense, sparse or linear. Leaf l owns the terms `term_starts[l]:term_starts[l + 1]`.

    leaf_values: (leaves, width) flattened, in the dtype of the sums. For sparse leaves, one value per term.
    term_starts: empty for dense leaves.
    term_indices: the output of each term of a sparse leaf, or the feature of each term of a linear leaf.
    linear_constants, linear_coefficients: as in `LinearLeaves`; empty unless the leaves are linear.
    linear_scales: (leaves,) the factor from a linear leaf's score to what it adds.
    """

    leaf_values: Array
    width: int
    term_starts: Array = np.empty(0, np.int64)
    term_indices: Array = np.empty(0, np.int32)
    linear_constants: Array = _EMPTY
    linear_coefficients: Array = _EMPTY
    linear_scales: Array = _EMPTY


class LeafTables(NamedTuple):
    """One table per (tree batch, output, tree), indexed by Gray-coded leaf index. See `pack_tables`.

    quantized_tables: the same values as int16 multiples of each batch's `scale`, or empty.
    quantization_error: the most that quantization can change any one sum.
    """

    leaf_tables: Array
    quantized_tables: Array
    quantization_error: float


def build_leaf_scores(forest: ForestLayout, *, is_projected: bool) -> tuple[LeafScores, Array]:
    """Return the leaf scores, and the first accumulator that each tree adds to.

    If `is_projected`, the sums are the head's decision scores in float32. Otherwise they are its totals.
    """
    trees, head = forest.trees, forest.trees.head
    dtype = np.float32 if is_projected else np.dtype(head.precision)
    if forest.has_sparse_leaves:
        leaves, outputs = np.nonzero(trees.leaf_values)
        values = trees.leaf_values[leaves, outputs] / (head.divisor if is_projected else 1)
        starts = np.searchsorted(leaves, np.arange(len(trees.leaf_values) + 1))
        return LeafScores(
            values.astype(dtype), trees.width, starts, outputs.astype(np.int32)
        ), trees.first_output

    def project_values(values: Array) -> tuple[Array, Array]:
        if not is_projected:
            return values, trees.first_output
        projected, first_scores = head.project_scores(values, trees.first_output[trees.tree_of_leaf])
        return projected, first_scores[trees.leaf_starts[:-1]]

    values, accumulator_index = project_values(trees.leaf_values)
    ordered_values = np.empty(values.shape, dtype)
    ordered_values[forest.leaf_order] = values
    scores = LeafScores(ordered_values.ravel(), values.shape[1])
    if (linear := trees.linear_leaves) is not None:
        scores = scores._replace(
            term_starts=np.ascontiguousarray(linear.term_starts),
            term_indices=np.ascontiguousarray(linear.features),
            linear_constants=np.ascontiguousarray(linear.constants),
            linear_coefficients=np.ascontiguousarray(linear.coefficients),
            linear_scales=project_values(np.ones_like(trees.leaf_values))[0].ravel(),
        )
    return scores, accumulator_index


def build_leaf_tables(scores: LeafScores, trees: Array, batches: Array, *, quantize: bool) -> LeafTables:
    """Build the shallow `trees`' tables. Set `table_size`, `first_table` and `scale` in `batches`."""
    width, dtype = scores.width, scores.leaf_values.dtype
    first_trees = batches["first_tree"].astype(np.int64)
    batch_sizes = batches["stop_tree"] - first_trees
    max_leaf_counts = np.maximum.reduceat(trees["leaf_count"] * trees["is_shallow"], first_trees)
    batches["table_size"] = np.array([0, *TABLE_SIZES])[np.searchsorted([0, *TABLE_SIZES], max_leaf_counts)]

    tables, quantized_tables, table_offset = [], [], 0
    errors = np.zeros(trees["accumulator_index"].max() + 1)
    for size in np.intersect1d(TABLE_SIZES, batches["table_size"]).tolist():
        is_selected = batches["table_size"] == size
        selected, counts = trees[np.repeat(is_selected, batch_sizes)], batch_sizes[is_selected]
        starts, batch_index = np.cumsum(counts) - counts, np.repeat(np.arange(len(counts)), counts)
        # Unused entries repeat the last leaf.
        local_leaves = np.minimum(
            np.argsort(encode_gray(np.arange(size))), selected["leaf_count"][:, None] - 1
        )
        values = scores.leaf_values.reshape(-1, width)[selected["first_leaf"][:, None] + local_leaves]
        values = values.transpose(0, 2, 1)
        table_order = np.argsort((batch_index[:, None] * width + np.arange(width)).ravel(), kind="stable")
        tables.append(pack_tables(values.reshape(-1, size)[table_order]))
        batches["first_table"][is_selected] = table_offset + starts * width * size
        table_offset += values.size
        if quantize:
            peaks = np.add.reduceat(np.abs(values).max(axis=(1, 2)).astype(np.float64), starts)
            batches["scale"][is_selected] = np.maximum(peaks / _MAX_QUANTIZED_SUM, 1e-30)
            scales = batches["scale"][is_selected][batch_index, None, None].astype(np.float64)
            multiples = np.rint(values / scales)
            np.add.at(
                errors, selected["accumulator_index"], np.abs(multiples * scales - values).max(axis=(1, 2))
            )
            quantized_tables.append(pack_tables(multiples.astype(np.int16).reshape(-1, size)[table_order]))

    # A permute may read a whole register past a small table.
    return LeafTables(
        np.concatenate([*tables, np.zeros(LANES, dtype)]),
        np.concatenate([*quantized_tables, np.zeros(LANES * quantize, np.int16)]),
        float(errors.max()),
    )
