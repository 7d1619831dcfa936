"""The drift guard's parameters and state as flat arrays, which `kernels/guard.py` reads and updates.

Each stratum (a class, or all rows under an overall bound) has one CUSUM (Page, 1954) per odds ratio. While
the flip rate is within the tolerance, each likelihood ratio is a supermartingale. A sum leaves zero only at
a flip, where the ratio becomes at most `odds`. By Ville's inequality it then reaches
`odds * len(ODDS_RATIOS) / FALSE_ALARM_RATE` with probability at most `FALSE_ALARM_RATE / len(ODDS_RATIOS)`.
So the probability of a false alarm in n trials is at most `n * tolerance * FALSE_ALARM_RATE`.
"""

import math
from typing import NamedTuple

import numpy as np

from ede_core.arrays import Array
from ede_core.composite import Composite
from ede_core.protocol import StageSequence
from ede_core.report import Report
from ede_core.trees import Trees

ODDS_RATIOS = (1.5, 3.0, 10.0)
"""The alternative hypotheses, as multiples of the tolerance's odds."""
FALSE_ALARM_RATE = 1e-5
REPEAT_THRESHOLD_FACTOR = 10
"""The CUSUMs that also count repeated flips have this multiple of the alarm threshold."""
WARNING_LEVEL = 0.7
"""Above this log-likelihood ratio, not counting the first flip, every row is audited."""
MAX_FULL_AUDIT_FLIPS = 20
"""A full audit is limited to the rows that hold this many tolerated flips, since a class may not recur."""
AUDIT_INTERVAL_PER_COST_RATIO = 64
"""In large batches, one row in this multiple of (exact cost / early-exit cost) is audited."""
ROW_OVERHEAD_IN_STAGES = 100
FLIP_CACHE_SIZE, RECENT_FLIP_COUNT = 4096, 32
MAX_COMPARED_FEATURES, QUANTILE_COUNT, MAX_SAMPLED_SPLITS = 1024, 32, 50_000

# Indices into `GuardLayout.counters`.
ROW_COUNT, AUDITED_COUNT, WEIGHTED_ROW_COUNT, FULL_AUDIT_END, TRIPPED_AT, BURST_ROW_COUNT, NEW_FLIP_COUNT = (
    range(7)
)
# The two kinds of CUSUM in a stratum: of flips that repeat no earlier one, and of all flips.
NEW_FLIPS, ALL_FLIPS = range(2)

STRATUM = np.dtype(
    [
        ("audited_count", np.int64),
        ("flip_count", np.int64),
        ("weighted_rows", np.float64),
        ("weighted_flips", np.float64),
    ]
)
CUSUM = np.dtype(
    [
        ("total", np.float64),
        ("flip_increment", np.float64),
        ("trial_decrement", np.float64),
        ("threshold", np.float64),
    ]
)
CUSUMS_PER_KIND = len(ODDS_RATIOS)


class GuardLayout(NamedTuple):
    """Pass it to kernels as a `NativeStruct`. A new layout is the state of a guard that has seen no rows."""

    audit_interval: int
    max_full_audit_rows: int
    warning_level: Array  # (1,) float64
    # The features by which rows are compared, by decreasing weight. See `kernels/near_duplicates.py`.
    feature_indices: Array  # (compared features,) int64
    feature_weights: Array  # (compared features,) float64, summing to at most 1
    quantiles: Array  # (compared features * QUANTILE_COUNT,) float64; NaN without numeric splits
    stored_indices: Array  # arange(compared features), the `feature_indices` of a row in `stored_rows`
    # The mutable state.
    lock: Array  # (1,) int64
    counters: Array  # int64
    strata: Array  # (strata,) STRATUM
    cusums: Array  # (strata * 2 * CUSUMS_PER_KIND,) CUSUM
    flip_positions: Array  # (RECENT_FLIP_COUNT,) int64, the index among all rows of each stored flip
    flip_hashes: Array  # (FLIP_CACHE_SIZE,) uint64, a direct-mapped cache of flipped rows
    stored_rows: (
        Array  # float64: the last `RECENT_FLIP_COUNT` new flips, then the last audited request's last row
    )


def build_guard_layout(sequence: StageSequence, report: Report) -> GuardLayout:
    """Return the initial state of a guard for the "per-class" or "overall" bound in `report`."""
    stratum_count = sequence.head.n_classes if report.guarantee == "per-class" else 1
    # A file may state any tolerance, and with one near the smallest float a CUSUM would never decrease.
    tolerance, odds = max(report.tolerance, 1e-15), np.array(ODDS_RATIOS)
    cusums = np.zeros((stratum_count, 2, CUSUMS_PER_KIND), CUSUM)
    cusums["flip_increment"], cusums["trial_decrement"] = np.log(odds), np.log1p(tolerance * (odds - 1))
    cusums["threshold"] = np.outer([1, REPEAT_THRESHOLD_FACTOR], np.log(odds * len(odds) / FALSE_ALARM_RATE))
    early_cost = (report.mean_stages or report.n_stages) + ROW_OVERHEAD_IN_STAGES
    counters = np.zeros(NEW_FLIP_COUNT + 1, np.int64)
    counters[TRIPPED_AT] = -1
    indices, weights, quantiles = _select_compared_features(sequence)
    return GuardLayout(
        audit_interval=round(
            AUDIT_INTERVAL_PER_COST_RATIO * (report.n_stages + ROW_OVERHEAD_IN_STAGES) / early_cost
        ),
        max_full_audit_rows=math.ceil(MAX_FULL_AUDIT_FLIPS / tolerance),
        # Without the correction, one of many classes would always be above the warning level.
        warning_level=np.array([WARNING_LEVEL + math.log(max(1, stratum_count / 2))]),
        feature_indices=indices,
        feature_weights=weights,
        quantiles=quantiles.ravel(),
        stored_indices=np.arange(len(indices), dtype=np.int64),
        lock=np.zeros(1, np.int64),
        counters=counters,
        strata=np.zeros(stratum_count, STRATUM),
        cusums=cusums.ravel(),
        flip_positions=np.zeros(RECENT_FLIP_COUNT, np.int64),
        flip_hashes=np.zeros(FLIP_CACHE_SIZE, np.uint64),
        stored_rows=np.full((RECENT_FLIP_COUNT + 1) * len(indices), np.inf),
    )


def sample_splits(trees: Trees) -> tuple[Array, Array]:
    """Return the features and thresholds of evenly spaced splits. A categorical split's threshold is NaN."""
    sampled = slice(None, None, 1 + len(trees.feature) // MAX_SAMPLED_SPLITS)
    return trees.feature[sampled], np.where(trees.code_set[sampled] < 0, trees.threshold[sampled], np.nan)


def _select_compared_features(sequence: StageSequence) -> tuple[Array, Array, Array]:
    """Return the most used features, their fractions of the splits, and their threshold quantiles.

    For stages other than trees, return evenly spaced features with equal weights.
    """
    if isinstance(sequence, Composite) and sequence.has_only_trees:
        sequence = sequence.additive
    if isinstance(sequence, Trees) and len(sequence.feature):
        features, thresholds = sample_splits(sequence)
    else:
        feature_count = sequence.schema.n_features
        features = np.arange(0, feature_count, 1 + feature_count // MAX_COMPARED_FEATURES)
        thresholds = np.full(len(features), np.nan)
    order = np.lexsort((thresholds, features))
    indices, starts, counts = np.unique(features[order], return_index=True, return_counts=True)
    selected = np.argsort(-counts, kind="stable")[:MAX_COMPARED_FEATURES]
    ranks = np.outer(counts[selected], (np.arange(QUANTILE_COUNT) + 0.5) / QUANTILE_COUNT).astype(np.intp)
    quantiles = thresholds[order][starts[selected, None] + ranks].astype(np.float64)
    return indices[selected].astype(np.int64), counts[selected] / max(len(features), 1), quantiles
