"""The paper's criterion: the cheapest plan whose cross-validated accuracy is within a tolerance of exact."""

from collections.abc import Callable

import numpy as np

from ede_converters.calibration.validation import ValidationSet
from ede_core.arrays import Array
from ede_core.errors import InputError
from ede_core.plan import Plan
from ede_core.protocol import StageSequence
from ede_core.stoppers.cross_validation import generate_folds
from ede_core.trace import group_plans_by_update, simulate_plans


def select_cheapest_accurate_plan(
    sequence: StageSequence,
    fit_plans: Callable[[Array], list[Plan]],
    rows: ValidationSet,
    groups: Array,
    tolerance: float,
    seed: int,
) -> Plan | None:
    """Return the accurate plan with the fewest stages, or `None` if no plan is accurate enough.

    fit_plans: fits the stopper on the rows at the given indices.
    """
    assert rows.labels is not None
    plans = fit_plans(np.arange(len(rows)))
    correct_counts, stage_totals = np.zeros((2, len(plans)))
    for train_indices, test_indices in generate_folds(groups, rows.labels, seed):
        test_rows, candidates = rows.take(test_indices), fit_plans(train_indices)
        if len(candidates) != len(plans):
            raise InputError(
                "under guarantee='accuracy', a stopper must yield equally many plans for any rows."
            )
        offset = 0
        for plan_group in group_plans_by_update(candidates):
            result = simulate_plans(sequence, plan_group, test_rows.features, test_rows.exact)
            plan_slice = slice(offset, offset + len(plan_group))
            correct_counts[plan_slice] += (result.decisions == test_rows.labels).sum(axis=1)
            stage_totals[plan_slice] += plan_group[0].checkpoints[result.checkpoints].sum(axis=1)
            offset = plan_slice.stop
    accurate = np.flatnonzero(correct_counts >= (rows.exact == rows.labels).sum() - tolerance * len(rows))
    return plans[accurate[stage_totals[accurate].argmin()]] if len(accurate) else None
