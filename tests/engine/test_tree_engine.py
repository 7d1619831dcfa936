"""Tests the kernels against the reference evaluator. CI runs this file for each CPU target."""

from dataclasses import replace

import numpy as np
import pytest

from ede_core import Column, Head, Plan, Schema, TreeBuilder, reference
from ede_engine import build_engine, compile_stages
from ede_engine.layout.exit_layout import build_exact_plan
from ede_engine.layout.forest_layout import ForestLayout
from ede_engine.layout.kernel_structs import BINNING_ROW_COUNT, TILE_ROW_COUNT
from ede_engine.layout.model_layout import MAX_BATCH_ROWS
from ede_engine.simd.codegen import LANES
from support.forests import generate_plan, generate_rows, generate_trees

FORESTS = {
    "stumps": {"leaves": 2, "trees": 40},
    "small": {},
    "31 leaves": {"leaves": 31},
    "64 leaves": {"leaves": 64},
    "65 leaves": {"leaves": 65},
    "100 leaves": {"leaves": 100, "trees": 4},
    "256 leaves": {"leaves": 256},
    "deep": {"leaves": 900, "trees": 7},
    "many thresholds": {"leaves": 200, "features": 2, "grid": 512},
    "wide": {"leaves": 40, "features": 83},
    "one feature": {"features": 1},
    "categories": {"leaves": 20, "codes": 12},
    "many categories": {"leaves": 20, "codes": 1500},
    "deep with categories": {"leaves": 600, "trees": 5, "codes": 130},
    "a tree per class": {"outputs": 4},
    "two outputs": {"outputs": 2},
    "vector leaves": {"outputs": 3, "vector": True},
    "deep vector leaves": {"outputs": 3, "vector": True, "leaves": 400, "trees": 5},
    "sparse leaves": {"outputs": 17, "vector": True, "density": 0.1},
    "deep sparse leaves": {"outputs": 5, "vector": True, "density": 0.2, "leaves": 300, "trees": 5},
    "float32": {"precision": "float32", "leaves": 20},
    "many trees": {"trees": TILE_ROW_COUNT + 9, "leaves": 4},
}


def evaluate_reference(trees, plan, rows):
    exits = [reference.evaluate_row(trees, plan, row) for row in rows]
    return [np.array(part) for part in zip(*exits, strict=True)]


def assert_matches_reference(trees, plan, rows):
    engine, expected = build_engine(trees, plan), evaluate_reference(trees, plan, rows)
    margins = reference.compute_margins(trees, rows)
    for count in len(rows), 3:
        for actual, expected_part in zip(
            engine.predict_classes(rows[:count], details=True), expected, strict=True
        ):
            np.testing.assert_array_equal(actual, expected_part[:count])
        np.testing.assert_array_equal(engine.compute_margins(rows[:count]), margins[:count])
    labels = trees.head.predict_classes(margins)
    np.testing.assert_array_equal(engine.predict_classes(rows, exact=True).decisions, labels)
    assert [engine.predict_classes(row[None], exact=False).decisions[0] for row in rows] == expected[
        0
    ].tolist()
    assert [engine.predict_classes(row[None], exact=True).decisions[0] for row in rows] == labels.tolist()
    np.testing.assert_array_equal([engine.compute_margins(row[None])[0] for row in rows], margins)


@pytest.mark.parametrize("update", ["sum", "weighted", "table"])
@pytest.mark.parametrize("shape", FORESTS)
def test_kernels_match_reference_on_generated_forests(shape, update):
    seed = list(FORESTS).index(shape) + len(update)
    trees = generate_trees(seed, **FORESTS[shape])
    dtype = np.float32 if trees.schema.precision == "float32" or seed % 2 else np.float64
    assert_matches_reference(
        trees, generate_plan(seed, trees, update), generate_rows(seed, trees, 150, dtype)
    )


@pytest.mark.parametrize("shape", ["31 leaves", "deep with categories", "categories", "a tree per class"])
def test_results_do_not_depend_on_batch_size(shape):
    trees = generate_trees(1, **FORESTS[shape])
    plan, distinct = generate_plan(1, trees, "weighted"), generate_rows(1, trees, 101)
    engine, expected = build_engine(trees, plan), evaluate_reference(trees, plan, distinct)
    margins = reference.compute_margins(trees, distinct)
    boundaries = np.array(
        [
            LANES,
            BINNING_ROW_COUNT,
            TILE_ROW_COUNT // 2,
            TILE_ROW_COUNT,
            2 * TILE_ROW_COUNT,
            MAX_BATCH_ROWS,
            2 * MAX_BATCH_ROWS,
        ]
    )
    for size in [*range(LANES), *(boundaries[:, None] + np.arange(-2, 3)).ravel()]:
        indices = np.random.default_rng(size).integers(len(distinct), size=size)
        for actual, expected_part in zip(
            engine.predict_classes(distinct[indices], details=True), expected, strict=True
        ):
            np.testing.assert_array_equal(actual, expected_part[indices])
        np.testing.assert_array_equal(engine.compute_margins(distinct[indices]), margins[indices])


@pytest.mark.parametrize("shape", ["wide", "deep"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_results_do_not_depend_on_memory_layout(shape, dtype):
    trees = generate_trees(2, **FORESTS[shape])
    engine, rows = (
        build_engine(trees, generate_plan(2, trees)),
        generate_rows(2, trees, 3 * TILE_ROW_COUNT + 5, dtype),
    )
    expected = engine.predict_classes(rows, details=True)
    layouts = (
        np.asfortranarray(rows),
        np.repeat(rows, 2, axis=0)[::2],
        np.repeat(rows, 2, axis=1)[:, ::2],
        rows[::-1, ::-1].copy()[::-1, ::-1],
        np.frombuffer(b"x" + rows.tobytes(), dtype, offset=1).reshape(rows.shape),
    )
    for view in layouts:
        np.testing.assert_equal(engine.predict_classes(view, details=True), expected)


def test_near_ties_are_resolved_in_model_precision():
    builder = TreeBuilder(Schema((Column(),)), Head(base=(0.0,), classes=(0, 1), cutoff=0.0))
    for leaves in (1e8, 1e8), (-1e-3, 1e-3), (-1e8, -1e8):
        builder.add_tree(
            left=[1, -1, -1], right=[2, -1, -1], feature=[0] * 3, threshold=[0.0] * 3, value=[0, *leaves]
        )
    trees = builder.build()
    rows = generate_rows(3, trees, 200)
    expected = trees.head.predict_classes(reference.compute_margins(trees, rows))
    engine = build_engine(trees, Plan.exact(trees))
    assert set(expected) == {0, 1}
    np.testing.assert_array_equal(engine.predict_classes(rows).decisions, expected)
    assert [engine.predict_classes(row[None], exact=True).decisions[0] for row in rows] == expected.tolist()


@pytest.mark.parametrize("update", ["sum", "weighted"])
@pytest.mark.parametrize("options", [{"codes": 5}, {"outputs": 2}, {"outputs": 3, "leaves": 300, "trees": 4}])
def test_linear_leaves_match_reference(options, update):
    trees = generate_trees(5, linear=True, **options)
    rows, plan = generate_rows(5, trees, 150), generate_plan(5, trees, update)
    with np.errstate(invalid="ignore"):
        margins = reference.compute_margins(trees, rows)
    np.testing.assert_array_equal(build_engine(trees, plan).compute_margins(rows), margins)
    assert_matches_reference(trees, plan, np.round(rows.clip(-4, 4) * 4) / 4)


@pytest.mark.parametrize("outputs", [1, 3])
def test_quantized_sums_never_change_an_exact_label(outputs):
    trees = generate_trees(6, trees=60, leaves=20, outputs=outputs)
    # Large values that cancel make the quantization step larger than many of the margins.
    values = np.random.default_rng(6).normal(size=trees.leaf_values.shape) / 100
    values += np.array([40, -40])[trees.tree_of_leaf // outputs % 2, None]
    trees = replace(trees, leaf_values=values, head=replace(trees.head, base=(0.0,) * outputs))
    rows = generate_rows(6, trees, 2000)
    actual = build_engine(trees, Plan.exact(trees)).predict_classes(rows, exact=True).decisions
    np.testing.assert_array_equal(actual, trees.head.predict_classes(reference.compute_margins(trees, rows)))


@pytest.mark.parametrize("outputs", [2, 5])
def test_lossless_exits_of_deep_votes_keep_exact_labels_and_details(outputs):
    trees = generate_trees(7, trees=24, leaves=270, outputs=outputs, vector=True)
    votes = np.random.default_rng(7).integers(2, size=len(trees.leaf_values))
    trees = replace(
        trees, leaf_values=np.eye(outputs)[votes], head=replace(trees.head, base=(0.0,) * outputs)
    )
    assert build_exact_plan(ForestLayout(trees)).can_exit
    rows, engine = generate_rows(7, trees, 1500), build_engine(trees, Plan.exact(trees))
    expected = engine.predict_classes(rows, details=True)
    labels = trees.head.predict_classes(reference.compute_margins(trees, rows))
    np.testing.assert_array_equal(engine.predict_classes(rows, exact=True).decisions, labels)
    np.testing.assert_equal(engine.predict_classes(rows, exact=True, details=True), expected)
    assert [engine.predict_classes(row[None], exact=True).decisions[0] for row in rows] == labels.tolist()


def test_negative_zero_and_subnormals_are_binned_by_value():
    thresholds = [-1e-40, -0.0, 0.0, 1e-40, -np.inf, np.inf]
    builder = TreeBuilder(Schema((Column(),)), Head(base=(0.0,)))
    for index, threshold in enumerate(thresholds):
        builder.add_tree(
            left=[1, -1, -1],
            right=[2, -1, -1],
            feature=[0] * 3,
            threshold=[threshold] * 3,
            value=[0, 0, 2**index],
        )
    trees = builder.build()
    for dtype in np.float32, np.float64:
        rows = np.array([*thresholds, -2e-40, 2e-40, np.nan, -np.nan] * 9, dtype)[:, None]
        actual = build_engine(trees, Plan.exact(trees)).compute_margins(rows)
        np.testing.assert_array_equal(actual, reference.compute_margins(trees, rows))


@pytest.mark.parametrize("shape", ["small", "deep with categories", "vector leaves"])
def test_compiled_stage_scores_match_reference(shape):
    trees = generate_trees(4, **FORESTS[shape])
    rows, stages = generate_rows(4, trees, TILE_ROW_COUNT + 3), np.array([3, 0, 4])
    np.testing.assert_array_equal(
        compile_stages(trees).stage_scores(rows, stages), trees.stage_scores(rows, stages)
    )
