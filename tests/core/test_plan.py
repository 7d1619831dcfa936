from dataclasses import replace

import numpy as np
import pytest

from ede_core import ModelError, Plan, TableLookup, WeightedSum
from support.forests import generate_plan, generate_trees


def find_exit_classes(bounds, evidence):
    plan = Plan(np.int32([0]), np.int32([1]), np.array([bounds], float))
    return plan.find_exit_classes(0, np.array(evidence, float)).tolist()


def test_two_classes_exit_only_beyond_their_own_bounds():
    assert find_exit_classes([2, 1], [[-2.5], [-2], [0], [1], [1.5]]) == [0, -1, -1, -1, 1]
    assert find_exit_classes([-1, -1], [[0.5], [1]]) == [0, 1]


def test_multiclass_exit_uses_the_lead_over_the_runner_up():
    assert find_exit_classes([1, 3, np.inf], [[5, 3, -9], [5, 4, -9], [3, 5, 0], [1, 5, 0], [0, 0, 99]]) == [
        0,
        -1,
        -1,
        1,
        -1,
    ]


def test_weighted_update_combines_its_four_terms():
    update = WeightedSum(np.ones(1), carry=np.array([[2.0]]), gain=np.array([[3.0]]), bias=np.array([[0.5]]))
    assert (
        update.update_evidence(0, np.array([[1000.0]]), np.array([[10.0]]), np.array([[4.0]])).item()
        == 2034.5
    )


def test_table_index_is_clipped():
    update = TableLookup(np.array([[-1.0]]), np.array([[2.0]]), np.array([[[10.0, 20.0, 30.0]]]))
    block = np.array([[-9], [-0.6], [-0.5], [0], [1e30]])
    assert update.update_evidence(0, np.ones((5, 1)), block, block).ravel().tolist() == [11, 11, 21, 31, 31]


def test_blocks_cover_the_order_and_only_a_finite_bound_can_exit():
    trees = generate_trees(0)
    plan = generate_plan(0, trees)
    assert (
        np.concatenate([plan.order[plan.get_block_slice(k)] for k in range(4)]).tolist()
        == plan.order.tolist()
    )
    assert plan.can_exit and not Plan.exact(trees).can_exit


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"order": np.zeros(12, np.int32)}, "every stage once"),
        ({"order": np.arange(12)}, "int32"),
        ({"checkpoints": np.int32([3, 3, 9, 12])}, "must increase"),
        ({"checkpoints": np.int32([3, 6, 9, 11])}, "must increase"),
        ({"bounds": np.zeros((4, 3))}, "bounds must be"),
        ({"update": TableLookup(*np.zeros((2, 4, 1)), np.zeros((4, 1, 0)))}, "cells"),
    ],
)
def test_invalid_plan_is_refused(change, cause):
    trees = generate_trees(0)
    with pytest.raises(ModelError, match=cause):
        replace(generate_plan(0, trees), **change).validate(trees)
