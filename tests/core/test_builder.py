import numpy as np
import pytest

from ede_core import Column, Head, ModelError, Schema, TreeBuilder, reference

STUMP = {
    "left": [1, -1, -1],
    "right": [2, -1, -1],
    "feature": [0] * 3,
    "threshold": [1.0] * 3,
    "value": [0, -1, 1],
}


def build_trees(*trees, outputs=1, **settings):
    builder = TreeBuilder(Schema((Column(),)), Head((0.0,) * outputs), **settings)
    for tree in trees:
        builder.add_tree(**STUMP | tree)
    return builder.build()


def find_directions(values, lowest_code=0.0, **tree):
    margins = reference.compute_margins(
        build_trees(tree, lowest_code=lowest_code), np.array(values, float)[:, None]
    )
    return "".join("L" if margin < 0 else "R" for margin in margins[:, 0])


def test_strict_and_inclusive_comparisons():
    adjacent_values = [np.nextafter(1, 0), 1, np.nextafter(1, 2)]
    assert (find_directions(adjacent_values), find_directions(adjacent_values, strict=True)) == ("LLR", "LRR")


def test_infinite_thresholds_and_missing_values():
    special_values = [-np.inf, 0, np.inf, np.nan]
    assert find_directions(special_values, threshold=[np.inf] * 3) == "LLLR"
    assert find_directions(special_values, threshold=[np.inf] * 3, strict=True) == "LLRR"
    assert find_directions(special_values, threshold=[-np.inf] * 3, missing_left=True) == "LRRL"
    assert find_directions(special_values, threshold=[-np.inf] * 3, strict=True) == "RRRR"


def test_categories_are_truncated_codes():
    codes = [0, 3.9, 2, -0.5, -1, 2.0**32 + 3, np.inf]
    assert find_directions(codes, categories={0: [3, 0]}) == "LLRRRRR"
    assert find_directions(codes, lowest_code=-0.75, categories={0: [3, 0]}) == "LLRLRRR"


def test_equal_sets_are_stored_once():
    trees = build_trees({"categories": {0: [5, 2]}}, {"categories": {0: [2, 5, 5]}})
    assert (trees.code_set.tolist(), trees.set_codes.tolist()) == ([0, 0], [2, 5])


def test_nodes_are_reordered_and_unreachable_nodes_dropped():
    tree = {
        "left": [4, -1, -1, 3, 2, -1],
        "right": [1, -1, -1, 3, 5, -1],
        "feature": [0, -2, -2, 99, 0, -2],
        "threshold": [1, 0, 0, 0, -1, 0],
        "value": [np.nan, 30, 10, np.nan, np.nan, 20],
        "count": [9, 4, 2, 0, 5, 3],
    }
    trees = build_trees(tree)
    assert reference.compute_margins(trees, np.array([[-2.0], [0.0], [2.0]])).ravel().tolist() == [10, 20, 30]
    assert sorted(zip(trees.leaf_values[:, 0], trees.leaf_counts, strict=True)) == [(10, 2), (20, 3), (30, 4)]


@pytest.mark.parametrize(
    ("trees", "cause"),
    [
        ([], "no trees"),
        ([{"value": [0, 1]}], "unequal length"),
        ([{"right": [3, -1, -1]}, {}], "outside its tree"),
        ([{"right": [0, -1, -1]}], "reached twice"),
        ([{"right": [1, -1, -1]}], "reached twice"),
        ([{"feature": [2**32, 0, 0]}], r"feature\[0\] is 1; expected 0 to 0"),
        ([{"threshold": [np.nan] * 3}], "threshold is NaN"),
        ([{"value": [0, np.inf, 0]}], "not finite"),
        ([{"categories": {0: [-1]}}], "out of range"),
        ([{"categories": {3: [1]}}], "node that it lacks"),
        ([{"output": 2}], "unknown output"),
        ([{}, {"value": np.zeros((3, 2))}], "are mixed"),
        ([{"value": np.zeros((3, 2)), "output": 1}], r"first_output\[0\] is 1; expected 0 to 0"),
    ],
)
def test_malformed_tree_is_refused(trees, cause):
    with pytest.raises(ModelError, match=cause):
        build_trees(*trees, outputs=2)
