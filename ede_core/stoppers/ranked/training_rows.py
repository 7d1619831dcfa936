"""The training set of `Ranked`: the fitting rows, augmented with synthetic rows that the model scores.

The guarantee does not depend on these rows.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from ede_core.arrays import Array
from ede_core.plan import find_leading_classes
from ede_core.protocol import StageSequence
from ede_core.stoppers.protocol import Calibration
from ede_core.trace import iterate_stage_values
from ede_core.trees import Trees

MAX_PARENTS, NEIGHBOUR_COUNT, EMBEDDING_STAGE_COUNT = 2_500, 16, 48
BOUNDARY_QUANTILE = 0.35
# Large models get fewer synthetic rows, which bounds the scoring time and the memory.
MIN_ROWS, MAX_ROWS, MAX_SCORES, MAX_VALUES = 2_000, 20_000, 150_000_000, 20_000_000


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """Weighted rows with their full scores.

    weights: (rows,) the fraction of the traffic that each row represents.
    full_scores: (rows, scores) the full model's decision scores.
    is_held_out: (rows,) rows excluded from the regressions and used to measure their error; may be all
        false.
    """

    features: Array
    weights: Array
    full_scores: Array
    is_held_out: Array

    @classmethod
    def from_calibration(
        cls, calibration: Calibration, synthetic_rows: int | None, rng: np.random.Generator
    ) -> Self:
        sequence, features = calibration.sequence, calibration.features
        full_scores, row_indices = calibration.compute_full_scores(features), np.arange(len(features))
        count = synthetic_rows
        # Only trees are known to accept a mixture of two rows as a valid row.
        if count is None and isinstance(sequence, Trees):
            max_row_count = min(MAX_SCORES // sequence.n_stages, MAX_VALUES // features.shape[1])
            count = min(max(MIN_ROWS, max_row_count), MAX_ROWS)
        if not count:
            return cls(features, calibration.weights, full_scores, row_indices % 4 == 1)

        real = cls(features, calibration.weights, full_scores, row_indices < 0)
        priority = real.balanced_weights * np.sqrt(real.compute_proximity(real.lead))
        synthetic_features, weights = _generate_synthetic_rows(sequence, real, priority, count, rng)
        weights = np.append(real.weights * len(features), weights * count)
        features = np.vstack([features, synthetic_features])
        return cls(
            features,
            weights / weights.sum(),
            calibration.compute_full_scores(features),
            np.zeros(len(weights), bool),
        )

    @cached_property
    def decisions(self) -> Array:
        return find_leading_classes(self.full_scores)[0]

    @cached_property
    def lead(self) -> Array:
        return find_leading_classes(self.full_scores)[1]

    @cached_property
    def distance(self) -> Array:
        """(rows, scores) the change in each single score that would change the decision."""
        if self.full_scores.shape[1] == 1:
            return np.abs(self.full_scores)
        gaps = self.full_scores.max(axis=1, keepdims=True) - self.full_scores
        return np.maximum(gaps, self.lead[:, None])

    @cached_property
    def balanced_weights(self) -> Array:
        """Weights that favour rare classes, in which few flips exhaust a per-class tolerance."""
        return self.weights / np.sqrt(np.bincount(self.decisions, self.weights)[self.decisions])

    @cached_property
    def scale(self) -> float:
        """The lead below which a row counts as near the boundary."""
        quantile = np.quantile(
            self.lead, BOUNDARY_QUANTILE, weights=self.balanced_weights, method="inverted_cdf"
        )
        return float(max(quantile, 1e-3 * self.lead.mean())) or 1.0

    def compute_proximity(self, distance: Array) -> Array:
        return 1 / (1 + (distance / self.scale) ** 2)


def sample_by_priority(
    weights: Array, priority: Array, count: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return at most `count` indices, sampled by `priority`, and weights that keep weighted sums unbiased.

    This is priority sampling (Duffield, Lund and Thorup, 2007).
    """
    rows = np.flatnonzero(priority > 0)
    if len(rows) <= count:
        return rows, weights[rows]
    keys = priority[rows] / (1 - rng.random(len(rows)))
    key_threshold = np.partition(keys, -count - 1)[-count - 1]
    rows = rows[keys > key_threshold]
    return rows, weights[rows] * np.maximum(1, key_threshold / priority[rows])


def _generate_synthetic_rows(
    sequence: StageSequence, real: TrainingSet, priority: Array, count: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return `count` rows made by uniform crossover of a real row and a neighbour, and their weights."""
    sampled, weights = sample_by_priority(real.weights, priority, MAX_PARENTS, rng)
    features = real.features[sampled]
    probabilities = weights * priority[sampled] / real.weights[sampled]
    probabilities /= probabilities.sum()
    parents = rng.choice(len(features), count, p=probabilities)
    neighbours = _find_neighbours(sequence, features)
    second_parents = neighbours[parents, rng.integers(neighbours.shape[1], size=count)]
    swapped = rng.integers(2, size=(count, features.shape[1]), dtype=bool)
    return np.where(swapped, features[second_parents], features[parents]), weights[parents] / (
        probabilities[parents] * count
    )


def _find_neighbours(sequence: StageSequence, features: Array) -> Array:
    """Return each row's nearest neighbours in stage-score space, which is independent of feature types."""
    stages = np.unique(np.linspace(0, sequence.n_stages - 1, EMBEDDING_STAGE_COUNT).astype(int))
    scored = iterate_stage_values(sequence, features, stages)
    scores = np.array([values[index % len(values)] for index, (_, values) in enumerate(scored)])
    scores -= scores.mean(axis=1, keepdims=True)
    # Boosting's first stages have the largest variance; the square root gives later stages weight too.
    points = (scores / np.sqrt(scores.std(axis=1, keepdims=True) + 1e-30)).T.astype(np.float32)
    distances = (points**2).sum(axis=1) - 2 * points @ points.T
    count = min(NEIGHBOUR_COUNT, len(points) - 1)
    return np.sort(np.argpartition(distances, count, axis=1)[:, : count + 1], axis=1)
