"""Gauss-Radau rules on [0, 1] with one fixed point at t = 0.

At t = 0 no feature is known, so reach and subtree values do not depend on the row, and the layout stores
their product. That point is not counted in a point count: q other points are exact up to degree 2q.
"""

import numpy as np

from ede_core.arrays import Array
from ede_engine.contributions.structs import VECTOR_LANES


def count_points(feature_counts: Array) -> Array:
    """Return the number of points for paths with these numbers of distinct features.

    Half as many is exact. Beyond 50 features, fewer points integrate every term `t**i * (1 - t)**j` to a
    relative error below 1e-9, far smaller than float32 rounding.
    """
    return np.clip(feature_counts // 2, 1, np.ceil(3.5 * np.sqrt(feature_counts)).astype(np.int64))


def compute_rule(point_count: int) -> tuple[Array, Array, float]:
    """Return the points, their weights, and the weight of t = 0, by the Golub-Welsch algorithm."""
    k = np.arange(point_count)
    jacobi_matrix = np.diag(1 / ((2 * k + 1) * (2 * k + 3))) + np.diag(
        (np.sqrt(k * (k + 1)) / (2 * k + 1))[1:], -1
    )
    eigenvalues, eigenvectors = np.linalg.eigh(jacobi_matrix)
    points = (eigenvalues + 1) / 2
    return points, eigenvectors[0] ** 2 / (2 * points), 1 / (point_count + 1) ** 2


def build_rule_fields(point_counts: Array) -> dict[str, Array]:
    """Return the ContributionLayout fields that hold the rule for each of `point_counts`."""
    rule_count = point_counts.max(initial=0) + 1
    rule_starts, origin_weights = np.zeros(rule_count, np.int64), np.zeros(rule_count, np.float32)
    points, weights = np.empty((2, 0), np.float32)
    for point_count in np.unique(point_counts):
        rule_starts[point_count], padding_count = len(points), -point_count % VECTOR_LANES
        rule_points, rule_weights, origin_weights[point_count] = compute_rule(point_count)
        points = np.concatenate([points, rule_points, np.ones(padding_count)], dtype=np.float32)
        weights = np.concatenate([weights, rule_weights, np.zeros(padding_count)], dtype=np.float32)
    return {
        "rule_starts": rule_starts,
        "points": points,
        "weights": weights,
        "origin_weights": origin_weights,
    }
