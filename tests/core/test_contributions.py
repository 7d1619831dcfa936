from itertools import combinations
from math import comb

import numpy as np
import pytest

from ede_core.contributions import build_explained_margin, compute_reference_contributions
from support.covers import generate_covered_trees
from support.forests import generate_rows


def compute_conditional_margin(trees, row, known_features):
    """Algorithm 1 of Lundberg et al.: follow the known features, and average the others by cover."""

    def evaluate_subtree(tree, node):
        if node < 0:
            leaf = trees.leaf_starts[tree] + ~node
            return trees.leaf_values[leaf], trees.leaf_covers[leaf]
        split = trees.split_starts[tree] + node
        (left, left_cover), (right, right_cover) = (evaluate_subtree(tree, c) for c in trees.children[split])
        cover = left_cover + right_cover
        fraction = left_cover / cover if cover else 0.5
        if trees.feature[split] in known_features:
            fraction = trees.goes_left(np.array([split]), row[[trees.feature[split]]])[0] * 1.0
        return fraction * left + (1 - fraction) * right, cover

    margin = np.array(trees.head.base)
    for tree, first in enumerate(trees.first_output):
        root = 0 if trees.split_starts[tree + 1] > trees.split_starts[tree] else ~0
        margin[first : first + trees.width] += evaluate_subtree(tree, root)[0]
    return margin


@pytest.mark.parametrize("settings", [{}, {"outputs": 3}, {"outputs": 2, "vector": True}, {"codes": 6}])
def test_reference_matches_brute_force_shapley_values(settings):
    trees = generate_covered_trees(3, trees=4, leaves=14, features=4, **settings)
    rows = generate_rows(0, trees, 5)
    subsets = [frozenset(subset) for size in range(5) for subset in combinations(range(4), size)]
    actual = compute_reference_contributions(build_explained_margin(trees), rows)
    for row, contributions in zip(rows, actual, strict=True):
        margins = {subset: compute_conditional_margin(trees, row, subset) for subset in subsets}
        expected = [
            sum(
                (margins[s | {feature}] - margins[s]) / (4 * comb(3, len(s)))
                for s in subsets
                if feature not in s
            )
            for feature in range(4)
        ]
        np.testing.assert_allclose(contributions.T, [*expected, margins[frozenset()]], atol=1e-12)
