from dataclasses import replace

import numpy as np
import pytest

from ede_core import Column, Head, Plan, Schema, TreeBuilder
from ede_core.stoppers import Ranked
from ede_engine import build_engine
from support.forests import generate_rows, generate_trees
from support.score_tables import generate_noisy_scores, make_score_table, run_calibration


def predict_early_and_exact(trees, validation_rows, rows):
    plan = run_calibration(trees, validation_rows, Ranked(), tolerance=0).plan
    early = build_engine(trees, plan).predict_classes(rows, details=True)
    return early, build_engine(trees, Plan.exact(trees)).predict_classes(rows).decisions


@pytest.mark.parametrize(("outputs", "vector"), [(1, False), (2, True), (2, False), (4, False), (4, True)])
def test_no_flips_on_rows_far_from_validation_set(outputs, vector):
    trees = generate_trees(3, trees=80, outputs=outputs, vector=vector)
    trees = replace(trees, leaf_values=trees.leaf_values * 0.9 ** trees.tree_of_leaf[:, None])
    early, exact = predict_early_and_exact(
        trees, np.random.default_rng(0).normal(size=(50, 5)), generate_rows(1, trees, 5000)
    )
    assert (early.decisions == exact).all() and early.stages.mean() < 70


def test_row_does_not_exit_when_remaining_stages_can_tie():
    # Votes of a tenth do not add exactly, and a tie goes to whichever side the rounding favours.
    head = Head((0.0,), classes=(0, 1), cutoff=0.0, precision="float32")
    builder = TreeBuilder(Schema((Column(),), "float32"), head)
    for step in range(2000):
        builder.add_tree(
            left=[1, -1, -1],
            right=[2, -1, -1],
            feature=[0] * 3,
            threshold=[step + 0.5] * 3,
            missing_left=[True] * 3,
            value=np.float32([0, -0.1, 0.1]),
        )
    rows = np.arange(2001, dtype=np.float32)[:, None]
    early, exact = predict_early_and_exact(builder.build(), rows, rows)
    assert (early.decisions == exact).all() and early.stages.min() < 1300
    assert early.stages[1000] == 2000


def test_unbounded_stages_get_exact_plan():
    rows = generate_noisy_scores(np.random.default_rng(0), make_score_table(10), 100)
    plan, report, _ = run_calibration(make_score_table(10), rows, Ranked(), tolerance=0)
    assert not plan.can_exit and "do not bound their scores" in report.notes[0]
