"""Exact binomial confidence bounds. SciPy is imported on first use, since prediction does not need it."""

import math
from bisect import bisect_right

import numpy as np
from numpy.typing import ArrayLike

from ede_core.arrays import Array


def count_flips(early: Array, exact: Array, class_count: int) -> Array:
    """Return the (2, classes) row counts and flip counts by exact class, given (rows,) class indices."""
    return np.array([np.bincount(rows, minlength=class_count) for rows in (exact, exact[early != exact])])


def compute_upper_bound(events: ArrayLike, trials: ArrayLike, confidence: float) -> Array:
    """Return the one-sided Clopper-Pearson upper bound. `events` may be a non-integer weighted count."""
    from scipy.special import betaincinv

    non_events = np.subtract(trials, events)
    return np.where(
        non_events > 0,
        betaincinv(np.add(events, 1), np.where(non_events > 0, non_events, 1), confidence),
        1.0,
    )


def compute_lower_bound(events: ArrayLike, trials: ArrayLike, confidence: float) -> Array:
    return 1 - compute_upper_bound(np.subtract(trials, events), trials, confidence)


def count_required_rows(tolerance: float, confidence: float) -> int:
    """Return the minimum sample size that certifies `tolerance` when no row flips."""
    return max(1, math.ceil(math.log1p(-confidence) / math.log1p(-tolerance)))


def count_allowed_flips(row_count: int, tolerance: float, confidence: float) -> int:
    """Return the maximum flips in `row_count` rows that certify `tolerance`, or -1 if there are too few
    rows.
    """
    return (
        bisect_right(
            range(row_count), tolerance, key=lambda n: float(compute_upper_bound(n, row_count, confidence))
        )
        - 1
    )
