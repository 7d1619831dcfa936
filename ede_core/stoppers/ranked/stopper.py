"""The default stopper: estimates the full scores from the most informative stages, and exits when the
estimated lead exceeds a multiple of its standard error.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ede_core.arrays import Array
from ede_core.cost import CostModel
from ede_core.plan import Plan, WeightedSum
from ede_core.stoppers.parameters import check_integer, check_number, get_search_values
from ede_core.stoppers.protocol import Calibration
from ede_core.stoppers.ranked.estimator import build_estimator_plan, fit_blocks
from ede_core.stoppers.ranked.training_rows import TrainingSet
from ede_core.trace import compute_full_scores

SIGMA_GRID = np.geomspace(30, 0.3, 200)
# Later blocks cost more, so each bound is scaled by `(first_block_cost / block_cost) ** COST_EXPONENT`.
COST_EXPONENT = 0.125


@dataclass(frozen=True)
class Ranked:
    """Reorders the stages and estimates the full margin by regression.

    sigmas: the lead, in standard errors, at which a row exits. `None` searches for it.
    synthetic_rows: the number of extra training rows made by swapping feature values between neighbours.
        `None` means up to 20,000 for trees and 0 for other stages.
    """

    sigmas: float | None = None
    synthetic_rows: int | None = None

    def __post_init__(self) -> None:
        check_number("sigmas", self.sigmas, 0, np.inf)
        check_integer("synthetic_rows", self.synthetic_rows, 0)

    def plans(self, calibration: Calibration) -> Iterator[Plan]:
        sequence, rng = calibration.sequence, np.random.default_rng(calibration.seed)
        training_set, costs = (
            TrainingSet.from_calibration(calibration, self.synthetic_rows, rng),
            CostModel.from_sequence(sequence),
        )
        blocks = fit_blocks(
            calibration, training_set, costs, _estimate_certified_sigmas(calibration.allowance), rng
        )
        plan = build_estimator_plan(sequence, blocks)
        if calibration.score_composite is not None:
            plan = _center_final_scores(calibration, plan)

        block_costs = np.diff(costs.compute_checkpoint_costs(plan))
        unit_bounds = (
            np.array([block.standard_error for block in blocks])
            * (block_costs[:1] / block_costs) ** COST_EXPONENT
        )
        unit_bounds = np.outer(np.append(unit_bounds, np.inf), np.ones(sequence.head.n_classes))
        for sigmas in get_search_values(calibration, self.sigmas, 3.0, SIGMA_GRID):
            yield replace(plan, bounds=sigmas * unit_bounds)


def _center_final_scores(calibration: Calibration, plan: Plan) -> Plan:
    """Shift the last checkpoint's evidence, a composite's plain sum of stages, onto its decision scores."""
    assert isinstance(plan.update, WeightedSum)
    features, bias = calibration.features, plan.update.bias.copy()
    errors = calibration.compute_full_scores(features) - compute_full_scores(calibration.sequence, features)
    bias[-1] = np.median(errors, axis=0)
    return replace(plan, update=replace(plan.update, bias=bias))


def _estimate_certified_sigmas(allowance: Array) -> Array:
    """Estimate each class's certified exit threshold from the smallest `allowance` of the other classes."""
    smallest, second_smallest = np.sort(allowance)[:2]
    with np.errstate(divide="ignore"):
        return 0.9 * np.sqrt(
            -np.log(np.minimum(np.where(allowance == smallest, second_smallest, smallest), 0.5))
        )
