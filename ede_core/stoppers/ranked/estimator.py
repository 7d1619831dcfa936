"""Fits the stage order, the checkpoints and the linear estimate of the full scores at each checkpoint."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ede_core.arrays import Array
from ede_core.cost import CostModel
from ede_core.plan import Plan, WeightedSum, find_leading_classes
from ede_core.protocol import StageSequence
from ede_core.stoppers.checkpoints import select_checkpoints
from ede_core.stoppers.protocol import Calibration
from ede_core.stoppers.ranked.selection import BlockRegression, ForwardSelection
from ede_core.stoppers.ranked.training_rows import TrainingSet, sample_by_priority
from ede_core.trace import iterate_stage_values

# Limits: stages per regression, observations per regression, and Gram and score entries in total.
MAX_CANDIDATE_STAGES, MAX_OBSERVATIONS, MAX_GRAM_ENTRIES, MAX_SCORES = 1_500, 12_000, 20_000_000, 60_000_000
# The first candidate block has at least this many stages and this fraction of a checkpoint's cost.
MIN_FIRST_BLOCK_STAGES, MIN_FIRST_BLOCK_COST_RATIO = 3, 0.8
BUDGET_GROWTH_FACTOR = 1.9
# One long block fits better than two short ones, so at least this fraction of rows must have exited at a
# checkpoint, however cheap it is.
MIN_EXIT_FRACTION = 0.15
# Many placements have about the same cost. Multiplying stage costs by this factor favours those that skip
# more stages, which also suit single rows and CPUs with narrower vectors.
STAGE_COST_PENALTY = 2.0
RESIDUAL_ACTIVE_FRACTION = 0.02
# The weight of exited rows in the error estimate. It reduces the variance when few rows remain active.
EXITED_ROW_WEIGHT = 0.1


class Block(NamedTuple):
    """The stages between two checkpoints, and the estimate at the second.

    stages, weights: (stages,) the stage indices and their coefficients.
    terms: (3, scores) the carry, gain and bias of the `WeightedSum` update.
    standard_error: the standard error of the estimated lead.
    active_fraction: the expected fraction of rows that have not exited after the checkpoint.
    """

    stages: Array
    weights: Array
    terms: Array
    standard_error: float
    active_fraction: float


def build_estimator_plan(sequence: StageSequence, blocks: list[Block]) -> Plan:
    """Return a plan without exits. Its last block holds the unselected stages and yields the full scores."""
    selected = np.concatenate([np.empty(0, np.intp), *(block.stages for block in blocks)])
    remaining = np.setdiff1d(np.arange(sequence.n_stages), selected)
    checkpoints = np.cumsum([*(len(block.stages) for block in blocks), len(remaining)], dtype=np.int32)
    final_terms = np.outer([0.0, 1.0, 0.0], np.ones(sequence.head.n_scores))
    update = WeightedSum(
        np.concatenate([*(block.weights for block in blocks), np.zeros(len(remaining))]),
        *np.stack([*(block.terms for block in blocks), final_terms], axis=1),
    )
    bounds = np.full((len(checkpoints), sequence.head.n_classes), np.inf)
    return Plan(np.append(selected, remaining).astype(np.int32), checkpoints, bounds, update)


def fit_blocks(
    calibration: Calibration,
    training_set: TrainingSet,
    costs: CostModel,
    sigmas: Array,
    rng: np.random.Generator,
) -> list[Block]:
    """Fit blocks of geometrically growing cost, select the cheapest checkpoints, and refit with those.

    sigmas: (classes,) the expected exit threshold of each class, in standard errors.
    """
    regressions = list(_build_regressions(calibration, training_set, rng))
    first_budget = max(
        MIN_FIRST_BLOCK_COST_RATIO * costs.checkpoint, MIN_FIRST_BLOCK_STAGES * float(np.median(costs.stages))
    )
    budgets = first_budget * BUDGET_GROWTH_FACTOR ** np.arange(40)
    budgets = budgets[budgets < 0.8 * costs.stages.sum()]

    def fit_with_budgets(budgets: Array, step: str) -> list[Block]:
        blocks = []
        for block in _generate_blocks(
            calibration.sequence, training_set, regressions, costs, budgets, sigmas
        ):
            blocks.append(block)
            calibration.progress(step, len(blocks), len(budgets) + 1)
        calibration.progress(step, len(budgets) + 1, len(budgets) + 1)
        return blocks

    trial_blocks = fit_with_budgets(budgets, "Placing checkpoints")
    plan, active_fractions = (
        build_estimator_plan(calibration.sequence, trial_blocks),
        np.array([*(block.active_fraction for block in trial_blocks), 0]),
    )
    eligible = np.flatnonzero(active_fractions <= 1 - MIN_EXIT_FRACTION)
    penalized_costs = replace(costs, stages=STAGE_COST_PENALTY * costs.stages)
    selected = eligible[
        select_checkpoints(
            penalized_costs, plan.order, plan.checkpoints[eligible], active_fractions[eligible]
        )
    ][:-1]
    if (selected == np.arange(len(selected))).all():
        return trial_blocks[: len(selected)]
    return fit_with_budgets(costs.stages[plan.order].cumsum()[plan.checkpoints[selected] - 1], "Refitting")


def _generate_blocks(
    sequence: StageSequence,
    training_set: TrainingSet,
    regressions: list[tuple[slice, BlockRegression]],
    costs: CostModel,
    budgets: Array,
    sigmas: Array,
) -> Iterator[Block]:
    """Yield one block per budget. A block ends when the cumulative stage cost reaches its budget."""
    selection = ForwardSelection([regression for _, regression in regressions], costs)
    running_scores = np.repeat(sequence.head.initial_scores[:, None], len(training_set.weights), axis=1)
    evidence, is_active = np.zeros_like(running_scores), np.ones(len(training_set.weights), bool)
    remaining_count, cumulative_cost = sequence.n_stages, 0.0
    for budget in budgets:
        selected = []
        for stage in selection.select_stages():
            selected.append(stage)
            cumulative_cost += costs.stages[stage]
            if cumulative_cost >= budget:
                break
        remaining_count -= len(selected)
        if not (selected and remaining_count):
            return

        stages, weights, terms = (
            np.array(selected),
            np.zeros(sequence.n_stages),
            np.zeros((3, len(running_scores))),
        )
        for score_slice, regression in regressions:
            fit = regression.fit()
            terms[:, score_slice], weights[fit.stages] = np.array(fit[:3])[:, None], fit.weights
        carry, gain, bias = terms[:, :, None]
        evidence = carry * evidence + bias
        for stage, (score_slice, values) in zip(
            stages, iterate_stage_values(sequence, training_set.features, stages), strict=True
        ):
            running_scores[score_slice] += values
            evidence[score_slice] += weights[stage] * values
        evidence += gain * running_scores

        slope, shift, standard_error = _correct_shrinkage(training_set, evidence, is_active)
        evidence, terms = slope * evidence + shift, slope * terms + np.array([[0], [0], [shift]])
        for _, regression in regressions:
            regression.close_block(slope, shift)
        leader, lead = find_leading_classes(evidence.T)
        is_active &= ~(lead > sigmas[leader] * standard_error)
        # Real rows have heavier tails than the training set, so a small fraction is assumed to stay active.
        active_fraction = (
            float(training_set.weights[is_active].sum())
            + RESIDUAL_ACTIVE_FRACTION * budgets[0] / cumulative_cost
        )
        yield Block(stages, slope * weights[stages], terms, standard_error, active_fraction)


def _build_regressions(
    calibration: Calibration, training_set: TrainingSet, rng: np.random.Generator
) -> Iterator[tuple[slice, BlockRegression]]:
    """Yield one regression per score, or a single one for vector-valued stages, with the scores it
    estimates.

    Observations are weighted by their proximity to the decision boundary.
    """
    sequence, head = calibration.sequence, calibration.sequence.head
    width = len(next(iterate_stage_values(sequence, training_set.features[:1], np.arange(1)))[1])
    group_count = head.n_scores // width
    stage_groups = sequence.first_output * (group_count > 1)
    max_stages = min(MAX_CANDIDATE_STAGES, int((MAX_GRAM_ENTRIES / group_count) ** 0.5))
    observation_count = int(
        np.clip(MAX_SCORES // min(sequence.n_stages, max_stages * group_count), 1_000, MAX_OBSERVATIONS)
    )
    for group in range(group_count):
        calibration.progress("Ranking stages", group, group_count)
        score_slice, candidates = slice(group, group + width), np.flatnonzero(stage_groups == group)
        priority = (
            (training_set.balanced_weights * ~training_set.is_held_out)[:, None]
            * training_set.compute_proximity(training_set.distance[:, score_slice])
        ).ravel()
        if len(candidates) > max_stages:
            observations, _ = sample_by_priority(priority, priority, 1_000, rng)
            stage_stds = _build_design_matrix(sequence, training_set, score_slice, candidates, observations)[
                2:
            ].std(axis=1)
            candidates = np.sort(candidates[np.argsort(-stage_stds, kind="stable")[:max_stages]])
        observations, weights = sample_by_priority(priority, priority, observation_count, rng)
        regression = BlockRegression(
            candidates,
            _build_design_matrix(sequence, training_set, score_slice, candidates, observations),
            weights,
        )
        yield score_slice, regression
    calibration.progress("Ranking stages", group_count, group_count)


def _build_design_matrix(
    sequence: StageSequence,
    training_set: TrainingSet,
    score_slice: slice,
    candidates: Array,
    observations: Array,
) -> Array:
    """Return the (2 + candidates, observations) full score, initial score and score of each candidate
    stage.

    observations: flat indices into a (rows, scores in `score_slice`) array.
    """
    rows, score = np.divmod(observations, score_slice.stop - score_slice.start)
    columns = np.empty((2 + len(candidates), len(observations)), np.float32)
    columns[0], columns[1] = (
        training_set.full_scores[rows, score_slice.start + score],
        sequence.head.initial_scores[score_slice.start + score],
    )
    for column, (_, values) in zip(
        columns[2:], iterate_stage_values(sequence, training_set.features[rows], candidates), strict=True
    ):
        column[:] = values[0] if len(values) == 1 else values[score, np.arange(len(observations))]
    return columns


def _correct_shrinkage(
    training_set: TrainingSet, estimate: Array, is_active: Array
) -> tuple[float, float, float]:
    """Return the slope and shift that make a (scores, rows) least-squares `estimate` unbiased given the
    full scores, and the standard error of the corrected lead.
    """
    weights = (
        training_set.balanced_weights
        * training_set.compute_proximity(training_set.lead)
        * np.where(is_active, 1, EXITED_ROW_WEIGHT)
    )
    if training_set.is_held_out.any():
        weights = weights * training_set.is_held_out
    weights = weights / weights.sum()
    if len(estimate) == 1:
        actual, estimated = training_set.full_scores[:, 0], estimate[0]
        means = weights @ actual, weights @ estimated
    else:
        rows, exact_classes = np.arange(len(weights)), training_set.decisions
        combined_scores = training_set.full_scores + estimate.T
        combined_scores[rows, exact_classes] = -np.inf
        runner_up = combined_scores.argmax(axis=1)
        actual = training_set.full_scores[rows, exact_classes] - training_set.full_scores[rows, runner_up]
        estimated, means = estimate[exact_classes, rows] - estimate[runner_up, rows], (0.0, 0.0)
    actual, estimated = actual - means[0], estimated - means[1]
    slope = 1 / float(np.clip(weights @ (actual * estimated) / (weights @ actual**2 + 1e-200), 0.05, 20))
    standard_error = float(np.sqrt(weights @ (slope * estimated - actual) ** 2))
    # The floor keeps every bound above the engine's float32 rounding error.
    return slope, means[0] - slope * means[1], max(standard_error, 1e-3 * training_set.scale)
