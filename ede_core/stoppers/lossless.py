"""Lossless exits: a row exits only if its lead exceeds the most that the remaining stages can change it."""

import numpy as np

from ede_core.arrays import Array
from ede_core.cost import CostModel
from ede_core.lossless_bounds import compute_lossless_bounds
from ede_core.plan import Plan
from ede_core.protocol import Bounded, StageSequence
from ede_core.rounding import compute_margin_magnitude
from ede_core.stoppers.checkpoints import select_checkpoints
from ede_core.trace import simulate_plans

CANDIDATE_CHECKPOINT_COUNT = 64


def build_lossless_plan(sequence: StageSequence, features: Array, exact: Array) -> Plan | None:
    """Return a lossless plan, or `None` if the scores of `sequence` are not bounded.

    `features` and their `exact` decisions are used only to place the checkpoints.
    """
    if not isinstance(sequence, Bounded):
        return None
    min_scores, max_scores = sequence.score_ranges()
    if np.isinf(max_scores - min_scores).any():  # linear leaves are unbounded
        return None
    costs = CostModel.from_sequence(sequence)
    order = np.argsort(-(max_scores - min_scores).sum(axis=1) / costs.stages, kind="stable").astype(np.int32)
    candidates = np.unique(np.ceil(np.linspace(0, len(order), CANDIDATE_CHECKPOINT_COUNT + 1)[1:])).astype(
        np.int32
    )

    bounds = compute_lossless_bounds(min_scores, max_scores, order, candidates)
    bounds += _compute_rounding_tolerance(sequence, np.maximum(-min_scores, max_scores))

    exit_checkpoints = simulate_plans(
        sequence, [Plan(order, candidates, bounds)], features, exact
    ).checkpoints[0]
    active_fractions = (exit_checkpoints > np.arange(len(candidates))[:, None]).mean(axis=1)
    selected = select_checkpoints(costs, order, candidates, active_fractions)
    return Plan(order, candidates[selected], bounds[selected])


def _compute_rounding_tolerance(sequence: StageSequence, max_abs_scores: Array) -> float:
    """Return a bound on the change in a lead caused by float32 summation in the engine and the framework."""
    head = sequence.head
    # A saturated link can round two different margins to one output, and the first then wins the tie.
    if head.argmax_of == "output" and head.cutoff is None and head.link not in ("identity", "softmax"):
        return np.inf
    # Decision scores are already divided by the divisor, and they start from `initial_scores`.
    magnitude = compute_margin_magnitude(head, max_abs_scores.sum(axis=0).max() * head.divisor)
    magnitude += np.abs(head.initial_scores).max()
    addition_count = np.count_nonzero(max_abs_scores, axis=0).max() + 4
    return float(2 * addition_count * np.finfo(np.float32).eps * magnitude + 1e-6 / head.link_scale)
