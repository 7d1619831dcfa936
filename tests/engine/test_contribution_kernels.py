"""Both contribution kernels against the reference."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import betaln

from ede_core import Column, Head, ModelError, Schema, TreeBuilder
from ede_core.contributions import build_explained_margin, compute_reference_contributions
from ede_core.reference import compute_margins
from ede_engine.contributions import groups, layout
from ede_engine.contributions.engine import ContributionEngine
from ede_engine.contributions.paths import MAX_DEPTH
from ede_engine.contributions.quadrature import compute_rule, count_points
from ede_engine.contributions.structs import MAX_BLOCK_ROW_COUNT
from support.covers import assert_contributions_close, generate_covered_trees
from support.forests import generate_rows


def build_engine(trees):
    return ContributionEngine(layout.build_contribution_layout(build_explained_margin(trees)))


def assert_kernels_match_reference(trees, rows):
    engine, expected = (
        build_engine(trees),
        compute_reference_contributions(build_explained_margin(trees), rows),
    )
    assert_contributions_close(engine.compute_contributions(rows), expected)
    assert_contributions_close(np.vstack([engine.compute_contributions(row[None]) for row in rows]), expected)


def build_chain(depth, feature_count, leaf_covers, leaf_values):
    """Build one tree in which split i tests feature i % feature_count, and has leaf i on its left."""
    builder = TreeBuilder(Schema((Column(),) * feature_count), Head((0.0,)))
    nodes = np.arange(2 * depth + 1)
    builder.add_tree(
        left=np.where(nodes < depth, depth + nodes, -1),
        right=np.where(nodes < depth - 1, nodes + 1, 2 * depth),
        feature=nodes % feature_count,
        threshold=nodes // feature_count / 10 - 2,
        value=np.append(np.zeros(depth), leaf_values),
        cover=np.append(np.ones(depth), leaf_covers),
    )
    return builder.build()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"leaves": 2},
        {"zero_fraction": 0.8},
        {"features": 1, "leaves": 30, "grid": 64},
        {"features": 40, "leaves": 150, "trees": 3},
        {"outputs": 3},
        {"outputs": 2, "vector": True},
        {"outputs": 5, "vector": True, "leaves": 20},
        {"codes": 5},
        {"codes": 300, "features": 2},
    ],
    ids=str,
)
def test_kernels_match_reference(settings, dtype):
    for seed in range(2):
        trees = generate_covered_trees(seed, **settings)
        assert_kernels_match_reference(trees, generate_rows(seed, trees, 70, dtype))


def test_results_do_not_depend_on_group_chunk_and_block_boundaries(monkeypatch):
    monkeypatch.setattr(groups, "GROUP_SPLIT_COUNT", 30)
    monkeypatch.setattr(layout, "_FLUSH_SPLIT_COUNT", 70)
    monkeypatch.setattr(layout, "_CHUNK_VALUE_COUNT", 250)
    trees = generate_covered_trees(0, trees=60, leaves=20, outputs=2, codes=4)
    assert_kernels_match_reference(trees, generate_rows(0, trees, MAX_BLOCK_ROW_COUNT + 3))


@pytest.mark.parametrize(
    ("depth", "feature_count", "cover_decay"),
    [(40, 3, 0.3), (40, 3, 3.0), (40, 17, 0.3), (40, 17, 1.0), (40, 40, 3.0), (56, 56, 0.5)],
)
def test_deep_paths_match_reference(depth, feature_count, cover_decay):
    rng = np.random.default_rng(depth)
    covers = cover_decay ** np.arange(depth + 1) * (rng.random(depth + 1) > 0.1)
    trees = build_chain(depth, feature_count, covers, rng.normal(size=depth + 1))
    assert_kernels_match_reference(trees, rng.normal(size=(20, feature_count)))


@pytest.mark.parametrize("scale", [1e-200, 1e25])
def test_leaf_values_outside_the_float32_range_keep_precision(scale):
    trees = generate_covered_trees(0)
    trees = replace(trees, head=Head((0.0,)), leaf_values=trees.leaf_values * scale)
    assert_kernels_match_reference(trees, generate_rows(0, trees, 20))


@pytest.mark.parametrize("leaf_values", [1e9 + np.arange(5), [0, 1, 1e8, 2, 3]], ids=["offset", "outlier"])
def test_large_leaf_values_do_not_reduce_precision_of_small_contributions(leaf_values):
    trees = build_chain(4, 4, [1, 1, 1e-8, 1, 1], leaf_values)
    rows = np.random.default_rng(0).choice([-3.0, 0.0], (20, 4))
    rows[:, 2] = 0
    expected = compute_reference_contributions(build_explained_margin(trees), rows)
    for row_count in (1, 20):
        actual = build_engine(trees).compute_contributions(rows[:row_count])
        np.testing.assert_allclose(actual[..., :-1], expected[:row_count, :, :-1], rtol=0, atol=1e-5)


def test_complementary_outputs_are_laid_out_once():
    trees = generate_covered_trees(0, outputs=2, vector=True)
    trees = replace(trees, leaf_values=trees.leaf_values[:, :1] * [1, -1] + [0, 1])
    assert build_engine(trees).layout.has_complement
    assert_kernels_match_reference(trees, generate_rows(0, trees, 20))


def test_merged_features_remain_separate_players():
    trees = generate_covered_trees(0, features=4, leaves=20)
    merged, rows = (
        trees.remap_features(Schema((Column(),) * 2), np.array([0, 0, 1, 0])),
        generate_rows(0, trees, 20)[:, :2],
    )
    separate = build_engine(trees).compute_contributions(rows[:, [0, 0, 1, 0]])
    expected = np.stack([separate[..., [0, 1, 3]].sum(axis=2), separate[..., 2], separate[..., 4]], axis=2)
    assert_contributions_close(build_engine(merged).compute_contributions(rows), expected)
    assert_kernels_match_reference(merged, rows)


def test_model_without_splits_has_only_an_expected_value():
    trees = generate_covered_trees(0, leaves=1)
    assert_kernels_match_reference(trees, generate_rows(0, trees, 20))


@pytest.mark.parametrize("feature_count", [1, 2, 9, 51, 52, 200, MAX_DEPTH])
def test_quadrature_integrates_every_term_of_a_path(feature_count):
    t, weights, origin_weight = compute_rule(count_points(np.array(feature_count)))
    i = np.arange(feature_count)[:, None]
    j = feature_count - 1 - i
    ratios = np.exp(i * np.log(t) + j * np.log1p(-t) - betaln(i + 1, j + 1)) @ weights
    ratios[0] += origin_weight * feature_count
    np.testing.assert_allclose(ratios, 1, rtol=1e-9)


def test_contributions_of_a_path_with_1000_features_sum_to_the_margin():
    rng = np.random.default_rng(0)
    trees, rows = (
        build_chain(1000, 1000, rng.random(1001), rng.normal(size=1001)),
        rng.normal(1, size=(70, 1000)),
    )
    engine, margins = build_engine(trees), compute_margins(trees, rows)
    assert engine.workspace_bytes < 100e6
    for row_count in (2, 70):
        sums = engine.compute_contributions(rows[:row_count]).sum(axis=2)
        np.testing.assert_allclose(sums, margins[:row_count], rtol=0, atol=1e-5 * np.abs(margins).max())


def test_tree_deeper_than_the_limit_is_refused():
    ones = np.ones(MAX_DEPTH + 2)
    with pytest.raises(ModelError, match=f"depth up to {MAX_DEPTH}, and tree 0 is deeper"):
        build_engine(build_chain(MAX_DEPTH + 1, 2, ones, ones))
