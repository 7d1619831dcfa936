"""Vectorised simulation of plans for calibration. Unlike the engine, it exposes every checkpoint's
evidence.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ede_core.arrays import Array
from ede_core.plan import Plan, find_leading_classes
from ede_core.protocol import StageSequence

MAX_BATCH_VALUES = 1 << 22


class Outcomes(NamedTuple):
    """(plans, rows) arrays: the predicted class index, and the index of the exit checkpoint."""

    decisions: Array
    checkpoints: Array


def iterate_stage_values(
    sequence: StageSequence, features: Array, stages: Array
) -> Iterator[tuple[slice, Array]]:
    """Yield, for each of `stages`, the slice of decision scores it adds to and its (width, rows) values."""
    if not len(stages):
        return
    width = sequence.stage_scores(features[:1], stages[:1]).shape[2]
    batch_size = max(1, MAX_BATCH_VALUES // max(1, len(features) * width))
    for start in range(0, len(stages), batch_size):
        batch = stages[start : start + batch_size]
        scores = sequence.stage_scores(features, batch)
        for values, first in zip(
            *sequence.head.project_scores(scores, sequence.first_output[batch]), strict=True
        ):
            yield slice(first, first + values.shape[1]), values.T


def iterate_block_scores(
    sequence: StageSequence, plan: Plan, features: Array
) -> Iterator[tuple[Array, Array]]:
    """Yield each checkpoint's running decision scores and weighted block score, both (rows, scores)."""
    running_scores = np.repeat(sequence.head.initial_scores[:, None], len(features), axis=1)
    values, weights = iterate_stage_values(sequence, features, plan.order), plan.weights
    for checkpoint in range(len(plan.checkpoints)):
        running_scores, block = running_scores.copy(), np.zeros_like(running_scores)
        for weight, (score_slice, value) in zip(
            weights[plan.get_block_slice(checkpoint)], values, strict=False
        ):
            running_scores[score_slice] += value
            block[score_slice] += weight * value
        yield running_scores.T, block.T


def compute_full_scores(sequence: StageSequence, features: Array) -> Array:
    """Return the full model's (rows, scores) decision scores."""
    return next(iterate_block_scores(sequence, Plan.exact(sequence), features))[0]


def evidence(sequence: StageSequence, plan: Plan, features: Array) -> Iterator[Array]:
    """Yield the (rows, scores) evidence at each checkpoint of `plan`, as if no row had exited."""
    current = np.zeros((len(features), sequence.head.n_scores))
    for checkpoint, (running_scores, block) in enumerate(iterate_block_scores(sequence, plan, features)):
        current = plan.update.update_evidence(checkpoint, current, running_scores, block)
        yield current


def group_plans_by_update(plans: Iterable[Plan]) -> Iterator[list[Plan]]:
    """Yield lists of consecutive plans that differ only in their bounds, and so have the same evidence."""

    def get_update_arrays(plan: Plan) -> list[Array]:
        return [plan.order, plan.checkpoints, *vars(plan.update).values()]

    group: list[Plan] = []
    for plan in plans:
        if group and not (
            plan.update.kind == group[0].update.kind
            and all(
                a is b or np.array_equal(a, b)
                for a, b in zip(get_update_arrays(plan), get_update_arrays(group[0]), strict=True)
            )
        ):
            yield group
            group = []
        group.append(plan)
    if group:
        yield group


def _iterate_exit_candidates(evidences: Iterable[Array], bounds: Array) -> Iterator[tuple[int, Array, Array]]:
    """Yield each possible exit: its checkpoint, its (rows,) or (1,) class indices, and the (rows,) lead."""
    last = np.flatnonzero((bounds < np.inf).any(axis=(1, 2))).max(initial=-1)
    for checkpoint, current in zip(range(last + 1), evidences, strict=False):
        if current.shape[1] == 1:
            yield checkpoint, np.array([0]), -current[:, 0]
            yield checkpoint, np.array([1]), current[:, 0]
        else:
            yield checkpoint, *find_leading_classes(current)


def _stack_bounds(plan_group: Sequence[Plan]) -> Array:
    return np.stack([plan.bounds for plan in plan_group], axis=1)


def simulate_exits(evidences: Iterable[Array], bounds: Array, exact: Array) -> Outcomes:
    """Apply (checkpoints, plans, classes) `bounds` to rows whose full-model decisions are `exact`."""
    shape = bounds.shape[1], len(exact)
    decisions = np.broadcast_to(exact.astype(np.int16), shape).copy()
    exit_checkpoints = np.full(shape, len(bounds) - 1, np.int32)
    is_active = np.ones(shape, bool)
    for checkpoint, exit_classes, lead in _iterate_exit_candidates(evidences, bounds):
        exiting_indices = np.flatnonzero(is_active & (lead > bounds[checkpoint][:, exit_classes]))
        decisions.flat[exiting_indices] = exit_classes[exiting_indices % len(exit_classes)]
        exit_checkpoints.flat[exiting_indices] = checkpoint
        is_active.flat[exiting_indices] = False
    return Outcomes(decisions, exit_checkpoints)


def simulate_plans(
    sequence: StageSequence, plan_group: Sequence[Plan], features: Array, exact: Array
) -> Outcomes:
    """Simulate plans that differ only in their bounds on rows whose full-model decisions are `exact`."""
    return simulate_exits(evidence(sequence, plan_group[0], features), _stack_bounds(plan_group), exact)


def find_possible_flips(
    sequence: StageSequence, plan_group: Sequence[Plan], features: Array, exact: Array, scales: Array
) -> Array:
    """Return (plans, rows) flags: whether any checkpoint would flip the row, ignoring earlier exits.

    This is a superset of the flips. A row's flag depends only on the other classes' bounds, and is
    monotone in them.

    scales: (classes, classes) the factor applied to each exit class's bound, by the row's exact class.
    """
    bounds, can_flip = _stack_bounds(plan_group), np.zeros((len(features), len(plan_group)), bool)
    for checkpoint, exit_classes, lead in _iterate_exit_candidates(
        evidence(sequence, plan_group[0], features), bounds
    ):
        lead = lead / scales[exact, exit_classes]
        rows = np.flatnonzero((exit_classes != exact) & (lead > bounds[checkpoint].min(axis=0)[exit_classes]))
        can_flip[rows] |= lead[rows, None] > bounds[checkpoint].T[exit_classes[rows % len(exit_classes)]]
    return can_flip.T
