"""The slow reference evaluator, which defines the semantics of models and plans for the engine's tests."""

from typing import NamedTuple

import numpy as np

from ede_core.arrays import Array
from ede_core.composite import Composite
from ede_core.plan import Plan
from ede_core.protocol import StageSequence


class Exit(NamedTuple):
    """The result for one row: its class index, the number of stages evaluated, and its (scores,) evidence."""

    decision: int
    stages: int
    evidence: Array


def compute_margins(sequence: StageSequence, features: Array) -> Array:
    """The full model's (rows, outputs) margins, summed in its own order and precision."""
    if isinstance(sequence, Composite):
        member_margins = [
            compute_margins(member.sequence, sequence.select_member_features(features, index))
            for index, member in enumerate(sequence.members)
        ]
        return sequence.combine_margins(member_margins)
    head = sequence.head
    totals = np.tile(np.array(head.base, head.precision), (len(features), 1))
    for stage, first in enumerate(sequence.first_output):
        scores = sequence.stage_scores(features, np.array([stage]))[0]
        totals[:, first : first + scores.shape[1]] += scores.astype(head.precision)
    return head.compute_margins(totals)


def evaluate_row(sequence: StageSequence, plan: Plan, row: Array) -> Exit:
    """Algorithm 1 of Sznitman et al., with the plan's update in place of Bayes' rule."""
    head, features = sequence.head, row[None, :]
    running_scores = head.initial_scores[None, :].copy()
    evidence = np.zeros_like(running_scores)

    for checkpoint, stage_count in enumerate(plan.checkpoints):
        block = plan.get_block_slice(checkpoint)
        block_scores = np.zeros_like(running_scores)
        for stage, weight in zip(plan.order[block], plan.weights[block], strict=True):
            scores = _compute_decision_scores(sequence, features, stage)
            running_scores = running_scores + scores
            block_scores = block_scores + weight * scores
        evidence = plan.update.update_evidence(checkpoint, evidence, running_scores, block_scores)
        decision = plan.find_exit_classes(checkpoint, evidence)[0]
        if decision >= 0:
            return Exit(int(decision), int(stage_count), evidence[0])

    decision = head.predict_classes(compute_margins(sequence, features))[0]
    return Exit(int(decision), sequence.n_stages, evidence[0])


def _compute_decision_scores(sequence: StageSequence, features: Array, stage: int) -> Array:
    stages = np.array([stage])
    values, first = sequence.head.project_scores(
        sequence.stage_scores(features, stages), sequence.first_output[stages]
    )
    scores = np.zeros((1, sequence.head.n_scores))
    scores[:, first[0] : first[0] + values.shape[2]] = values[0]
    return scores
