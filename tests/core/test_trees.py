"""Trees that come from a file are tested in runtime/file_format/test_storage.py."""

import itertools

import numpy as np
import pytest

from ede_core import Column, Head, ModelError, Schema, TreeBuilder, Trees, reference
from support.forests import generate_rows, generate_trees

SHAPES = [{}, {"outputs": 2}, {"outputs": 3}, {"outputs": 2, "vector": True}, {"outputs": 3, "vector": True}]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_score_range_spans_the_decision_scores_of_the_leaves(shape):
    trees = generate_trees(0, **shape)
    low, high = trees.score_ranges()
    for stage, (start, stop) in enumerate(itertools.pairwise(trees.leaf_starts)):
        increments, first = np.zeros((stop - start, trees.head.n_outputs)), trees.first_output[stage]
        increments[:, first : first + trees.width] = trees.leaf_values[start:stop]
        scores = increments[:, 1:] - increments[:, :1] if trees.head.n_outputs == 2 else increments
        np.testing.assert_array_equal([low[stage], high[stage]], [scores.min(0), scores.max(0)])


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_max_abs_total_bounds_every_margin(shape):
    trees = generate_trees(1, trees=3, leaves=2, **shape)
    max_margin = np.abs(reference.compute_margins(trees, generate_rows(1, trees, 500))).max()
    assert trees.max_abs_total / 3 < max_margin <= trees.max_abs_total


def test_single_leaf_tree_scores_a_constant():
    trees = generate_trees(2, leaves=1, trees=3)
    scores = trees.stage_scores(np.full((4, 5), np.nan), np.array([2, 0]))
    np.testing.assert_array_equal(scores, np.repeat(trees.leaf_values[[2, 0], None], 4, axis=1))


def test_children_of_large_trees_are_stored_as_leaf_flags():
    nodes, split_count = np.arange(80_001), 40_000
    builder = TreeBuilder(Schema((Column(),)), Head((0.0,)))
    for _ in range(2):
        left = np.where(nodes < split_count, 2 * nodes + 1, -1)
        builder.add_tree(left=left, right=left + 1, feature=0 * nodes, threshold=nodes, value=nodes)
        trees = builder.build()
    arrays = trees.to_arrays()
    assert "children" not in arrays
    assert (Trees.from_arrays(arrays, trees.schema, trees.head).children == trees.children).all()
    with pytest.raises(ModelError, match="child link"):
        Trees.from_arrays(arrays | {"child_is_leaf": ~arrays["child_is_leaf"]}, trees.schema, trees.head)
