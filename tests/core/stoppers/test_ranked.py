from dataclasses import replace

import numpy as np
import pytest

from ede_core import Column, Schema
from ede_core.stoppers import Ranked
from ede_core.stoppers.ranked.selection import BlockRegression
from ede_core.stoppers.ranked.training_rows import sample_by_priority
from ede_core.trace import compute_full_scores, evidence
from ede_engine import compile_stages
from support.forests import generate_trees
from support.score_tables import (
    evaluate_plan,
    generate_noisy_scores,
    make_calibration,
    make_score_table,
    run_calibration,
)


def test_high_variance_stages_are_ordered_first():
    scores = np.random.default_rng(0).normal(size=(2000, 40))
    scores[:, [17, 30, 39]] *= 30
    (plan,) = Ranked().plans(make_calibration(make_score_table(40), scores))
    assert sorted(plan.order[:3]) == [17, 30, 39]
    assert np.median(evaluate_plan(make_score_table(40), plan, scores)[2]) == 3


def test_duplicate_stages_are_estimated_from_one_copy():
    scores = np.tile(np.random.default_rng(0).normal(size=(2000, 3)), 20)
    (plan,) = Ranked().plans(make_calibration(make_score_table(60), scores))
    assert next(evidence(make_score_table(60), plan, scores))[:, 0] == pytest.approx(
        scores.sum(axis=1), abs=1.0
    )


def test_block_fit_matches_weighted_least_squares():
    rng = np.random.default_rng(0)
    stages, weights = rng.normal(1, size=(5, 50_000)), rng.random(50_000)
    target = np.array([3.0, 1, -2, 0.5, 0]) @ stages + 4
    regression = BlockRegression(np.arange(5), np.float32([target, 0 * target, *stages]), weights)
    for _ in range(2):
        regression.add_stage(int(regression.gains.argmax()))
    fit = regression.fit()
    assert fit.stages.tolist() == [0, 2]
    assert [*(fit.weights + fit.gain), fit.bias] == pytest.approx([3, -2, 5.5], abs=0.03)


def test_priority_sampling_keeps_sums_unbiased():
    rng = np.random.default_rng(0)
    weights, priority = rng.random(5000), rng.random(5000) + 0.2
    sums = [sample_by_priority(weights, priority, 500, rng)[1].sum() for _ in range(50)]
    assert np.mean(sums) == pytest.approx(weights.sum(), rel=0.02)


@pytest.mark.parametrize(("outputs", "vector"), [(1, False), (2, True), (3, False), (3, True)])
def test_every_head_skips_stages_and_ends_on_full_scores(outputs, vector):
    trees = compile_stages(generate_trees(0, trees=150, outputs=outputs, vector=vector, features=2))
    rows = np.random.default_rng(0).uniform(-2, 2, (6000, 2))
    plan, report, _ = run_calibration(
        trees, rows, Ranked(synthetic_rows=2000), guarantee="overall", tolerance=0.03
    )
    assert report.stopper == "ranked" and report.saving > 0.5
    assert list(evidence(trees, plan, rows))[-1] == pytest.approx(compute_full_scores(trees, rows))


@pytest.mark.parametrize("unit", [1e-12, 1e20])
def test_plan_is_invariant_to_score_scale(unit):
    scores = generate_noisy_scores(np.random.default_rng(0), make_score_table(40), 3000)
    plain, scaled = (
        run_calibration(make_score_table(40), scores * factor, Ranked(4.0)).report for factor in (1, unit)
    )
    assert scaled.mean_stages == pytest.approx(plain.mean_stages, rel=0.2)


def test_small_model_gets_exact_plan():
    trees = generate_trees(0, trees=4)
    plan, report, _ = run_calibration(
        trees, np.random.default_rng(0).normal(size=(4000, 5)), Ranked(), tolerance=0.1
    )
    assert not plan.can_exit and report.guarantee is None and "not be faster" in report.notes[0]


def test_wide_rows_get_fewer_checkpoints():
    trees = generate_trees(0, trees=300, leaves=12, features=3)
    trees = replace(trees, leaf_values=trees.leaf_values * 0.985 ** trees.tree_of_leaf[:, None])
    rows = np.random.default_rng(0).uniform(-2, 2, (1000, 3))
    copy_indices = np.random.default_rng(1).integers(300, size=len(trees.feature), dtype=np.int32)
    wide = replace(trees, schema=Schema((Column(),) * 900), feature=trees.feature + 3 * copy_indices)
    wide_count, narrow_count = (
        len(
            next(
                Ranked(synthetic_rows=0).plans(make_calibration(compile_stages(model), features))
            ).checkpoints
        )
        for model, features in [(wide, np.tile(rows, 300)), (trees, rows)]
    )
    assert 1 < wide_count < narrow_count
