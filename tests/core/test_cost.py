from itertools import combinations

import numpy as np
import pytest
from sklearn.svm import SVC

from ede_core import Plan, read_model
from ede_core.cost import CostModel, count_break_even_rows
from ede_core.stoppers import Ranked
from ede_core.stoppers.checkpoints import build_evenly_spaced_plan, select_checkpoints
from support.forests import generate_trees
from support.score_tables import make_score_table, run_calibration


def test_feature_cost_is_charged_to_first_reading_block():
    costs = CostModel(np.ones(3), np.array([0, 1, 2]), np.array([0, 0, 1]), cache_lines=1, checkpoint=0)
    first, second, third = costs.compute_block_costs(np.arange(3), np.arange(3), np.arange(1, 4))
    assert min(first, third) > second + 1


def test_selected_checkpoints_are_cheapest_of_all_subsets():
    costs, order = (
        CostModel.from_sequence(generate_trees(0, trees=200, features=40)),
        np.arange(200, dtype=np.int32),
    )
    candidates = np.array([2, 5, 10, 20, 40, 80, 160, 200], np.int32)
    active_fractions = np.array([0.95, 0.7, 0.6, 0.3, 0.28, 0.1, 0.09, 0])

    def compute_mean_cost(selected):
        exit_fractions = -np.diff(active_fractions[selected], prepend=1)
        return exit_fractions @ costs.compute_checkpoint_costs(
            Plan(order, candidates[selected], np.zeros((len(selected), 2)))
        )

    min_cost = min(
        compute_mean_cost([*selected, 7]) for size in range(8) for selected in combinations(range(7), size)
    )
    assert compute_mean_cost(select_checkpoints(costs, order, candidates, active_fractions)) == pytest.approx(
        min_cost
    )


def make_support_vectors(kernel, vector_count=400, feature_count=20):
    X = np.random.default_rng(0).normal(size=(vector_count, feature_count))
    return read_model(SVC(kernel=kernel).fit(X, X[:, 0] * X[:, 1] > 0)).sequence


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_small_svm_gets_no_exit_that_costs_more_than_it_saves(kernel):
    rows = np.random.default_rng(1).normal(size=(2000, 20))
    plan, report, _ = run_calibration(make_support_vectors(kernel, 100), rows, Ranked(), tolerance=0.05)
    assert not plan.can_exit and "not be faster" in report.notes[0]


def test_break_even_batch_size_depends_on_the_cost_per_call():
    def count_rows(sequence, is_table=False):
        plan = build_evenly_spaced_plan(sequence, 50)
        return count_break_even_rows(sequence, plan, 0.8, is_table=is_table)

    trees = generate_trees(0, trees=200)
    assert count_rows(trees) == 0 < count_rows(trees, is_table=True) < 1000
    assert count_rows(make_support_vectors("rbf")) > 32
    assert count_rows(make_score_table(200), is_table=True) == 0  # Its stages may be arbitrarily slow.
