"""Exit bounds that the remaining stages cannot overcome."""

import numpy as np

from ede_core.arrays import Array


def compute_lossless_bounds(min_scores: Array, max_scores: Array, order: Array, checkpoints: Array) -> Array:
    """Return the (checkpoints, classes) most that the remaining stages can reduce each class's lead.

    `min_scores` and `max_scores` come from `Bounded.score_ranges`. The bounds do not include rounding
    errors, and those of the last checkpoint are infinite.
    """

    def sum_remaining(scores: Array) -> Array:
        return scores.sum(axis=0) - np.cumsum(scores[order], axis=0)[checkpoints - 1]

    max_decrease, max_increase = -sum_remaining(min_scores), sum_remaining(max_scores)
    if max_increase.shape[1] == 1:
        bounds = np.hstack([max_increase, max_decrease])
    else:
        # The lead is measured against the runner-up, but any other class may increase the most.
        second_largest, largest = np.sort(max_increase, axis=1)[:, -2:].T[:, :, None]
        bounds = (max_decrease + np.where(max_increase == largest, second_largest, largest)).clip(0)
    bounds[-1] = np.inf
    return bounds
