"""Generated trees with node covers, and the comparison of SHAP values."""

from dataclasses import replace

import numpy as np

from support.forests import generate_trees


def generate_covered_trees(seed, zero_fraction=0.2, **settings):
    """Generate trees whose leaf covers span six orders of magnitude, with `zero_fraction` of them zero."""
    trees, rng = generate_trees(seed, **settings), np.random.default_rng(seed)
    leaf_count = len(trees.leaf_values)
    covers = 10 ** rng.uniform(-3, 3, leaf_count) * (rng.random(leaf_count) >= zero_fraction)
    return replace(trees, leaf_covers=covers, split_covers=np.ones(len(trees.feature)))


def assert_contributions_close(actual, expected, tolerance=1e-5):
    """Compare to `tolerance` times the largest margin, or the largest contribution if that is larger."""
    assert actual.shape == expected.shape
    scale = max(np.abs(expected.sum(axis=-1)).max(), np.abs(expected).max())
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)
