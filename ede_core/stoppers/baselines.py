"""Common alternatives to a fitted stopper, expressed as plans so that `ede compare` can certify them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from ede_core.plan import Plan, WeightedSum, find_leading_classes
from ede_core.stoppers.checkpoints import (
    build_evenly_spaced_plan,
    count_stages_per_round,
    make_forced_exit_bounds,
)
from ede_core.stoppers.protocol import Calibration
from ede_core.trace import evidence


@dataclass(frozen=True)
class Truncation:
    """Evaluates a fixed prefix of the stages for every row."""

    def plans(self, calibration: Calibration) -> Iterator[Plan]:
        sequence, head = calibration.sequence, calibration.sequence.head
        stage_count, round_size = sequence.n_stages, count_stages_per_round(sequence)
        fractions = np.append(np.linspace(0.98, 0.3, 18), np.geomspace(0.26, 0.004, 16))
        prefix_lengths = np.unique(round_size * (fractions * stage_count / round_size).astype(int))
        bounds = np.array([make_forced_exit_bounds(head.n_classes), np.full(head.n_classes, np.inf)])
        for prefix_length in prefix_lengths[prefix_lengths > 0][::-1]:
            # A truncated forest averages over fewer trees, so its sum is rescaled.
            gain = np.array([[stage_count / prefix_length if head.divisor > 1 else 1.0], [1.0]]) * np.ones(
                head.n_scores
            )
            update = WeightedSum(
                np.zeros(stage_count), np.zeros_like(gain), gain, (1 - gain) * head.initial_scores
            )
            yield Plan(
                np.arange(stage_count, dtype=np.int32),
                np.array([prefix_length, stage_count], np.int32),
                bounds,
                update,
            )


@dataclass(frozen=True)
class Margin:
    """LightGBM's `pred_early_stop`: every ten rounds, a row exits if its lead exceeds a fixed margin."""

    tied: ClassVar[bool] = True

    def plans(self, calibration: Calibration) -> Iterator[Plan]:
        sequence = calibration.sequence
        plan = build_evenly_spaced_plan(sequence, 10 * count_stages_per_round(sequence))
        max_lead = max(
            find_leading_classes(sums)[1].max() for sums in evidence(sequence, plan, calibration.features)
        )
        for margin in (max_lead or 1.0) * np.geomspace(1.5, 1e-3, 200):
            bounds = np.full(plan.bounds.shape, margin)
            bounds[-1] = np.inf
            yield replace(plan, bounds=bounds)
