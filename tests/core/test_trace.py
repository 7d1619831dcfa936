from dataclasses import replace

import numpy as np
import pytest

from ede_core import reference
from ede_core.trace import find_possible_flips, group_plans_by_update, simulate_plans
from support.forests import generate_plan, generate_rows, generate_trees


@pytest.mark.parametrize("update", ["sum", "weighted", "table"])
@pytest.mark.parametrize(("outputs", "vector"), [(1, False), (2, True), (3, False), (3, True)])
def test_simulation_matches_reference_evaluator(update, outputs, vector):
    trees = generate_trees(1, outputs=outputs, vector=vector)
    rows, plan = generate_rows(2, trees, 25), generate_plan(3, trees, update)
    plans = [plan, replace(plan, bounds=plan.bounds - 3)]
    exact = trees.head.predict_classes(reference.compute_margins(trees, rows))
    result = simulate_plans(trees, plans, rows, exact)
    for candidate, decisions, exit_checkpoints in zip(plans, *result, strict=True):
        expected = [reference.evaluate_row(trees, candidate, row)[:2] for row in rows]
        assert list(zip(decisions, candidate.checkpoints[exit_checkpoints], strict=True)) == expected
    assert find_possible_flips(trees, plans, rows, exact, np.ones(plans[0].bounds.shape[1:] * 2))[
        result.decisions != exact
    ].all()


def test_plans_are_grouped_only_if_bounds_alone_differ():
    trees = generate_trees(0)
    plan = generate_plan(0, trees, "weighted")
    looser = replace(plan, order=plan.order.copy(), bounds=plan.bounds - 1)
    biased = replace(plan, update=replace(plan.update, bias=np.ones_like(plan.update.bias)))
    assert list(group_plans_by_update([plan, looser, biased])) == [[plan, looser], [biased]]
