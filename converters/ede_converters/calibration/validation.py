"""The validation set: deduplication, grouping, and the split into fitting and test rows."""

from bisect import bisect_left
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ede_converters.calibration.clusters import find_clusters
from ede_core.arrays import Array
from ede_core.binomial import count_allowed_flips, count_required_rows
from ede_core.protocol import StageSequence

TEST_FRACTION = 0.82
# Until the test expects this many flips, a row improves the plan more in the test than in the fit.
MIN_EXPECTED_FLIPS, MAX_TEST_FRACTION = 8, 0.93
MAX_FIT_ROWS = 20_000
# Beyond this many expected flips, in total and per stratum, more test rows barely relax the bounds.
MAX_EXPECTED_FLIPS, MAX_EXPECTED_FLIPS_PER_STRATUM = 800, 30
_HASH_CHUNK_VALUES = 1 << 20


@dataclass(frozen=True, eq=False)
class ValidationSet:
    """Validation rows with the full model's decisions.

    features: (rows, n_features).
    exact: (rows,) the full model's decisions, as class indices.
    labels: (rows,) the true class indices, if known.
    groups: (rows,) integer ids, if the user stated which rows are not independent.
    """

    features: Array
    exact: Array
    labels: Array | None = None
    groups: Array | None = None

    def __len__(self) -> int:
        return len(self.exact)

    def take(self, indices: Array) -> ValidationSet:
        labels, groups = (
            None if values is None else values[indices] for values in (self.labels, self.groups)
        )
        return ValidationSet(self.features[indices], self.exact[indices], labels, groups)


class RowGrouping(NamedTuple):
    """first_indices: (distinct rows,) the first occurrence of each distinct row of a group.
    distinct_indices: (rows,) each row's index among the distinct rows.
    group_indices: (distinct rows,) the group of each. Different groups are taken to be independent.
    """

    first_indices: Array
    distinct_indices: Array
    group_indices: Array


def group_rows(sequence: StageSequence, rows: ValidationSet) -> RowGrouping:
    """Merge duplicate rows, and group them by `rows.groups` or else by the clusters that they form."""
    first_indices, distinct_indices = find_distinct_rows(rows.features)
    if rows.groups is None:
        return RowGrouping(
            first_indices, distinct_indices, find_clusters(sequence, rows.features[first_indices])
        )
    group_indices = np.unique(rows.groups, return_inverse=True)[1]
    keys = distinct_indices * len(rows) + group_indices
    _, first_indices, distinct_indices = np.unique(keys, return_index=True, return_inverse=True)
    return RowGrouping(first_indices, distinct_indices, group_indices[first_indices])


def count_groups(strata: Array, groups: Array, stratum_count: int) -> Array:
    """Return the number of `groups` that have a row in each stratum."""
    return np.bincount(np.unique(groups * stratum_count + strata) % stratum_count, minlength=stratum_count)


def find_distinct_rows(features: Array) -> tuple[Array, Array]:
    """Return the index of each distinct row's first occurrence, and each row's index among the distinct
    rows.

    Distinct rows are ordered by a hash of their values, so the plan does not depend on the row order.
    """
    salts = np.random.default_rng(0).integers(2**64, size=features.shape[1], dtype=np.uint64)
    keys = np.empty(len(features), np.uint64)
    chunk_size = max(1, _HASH_CHUNK_VALUES // features.shape[1])
    for start in range(0, len(features), chunk_size):
        # Hash in float32, since a duplicate that was written to a file may differ in its last digits.
        with np.errstate(over="ignore"):
            values = features[start : start + chunk_size].astype(np.float32) + np.float32(0)
        values[np.isnan(values)] = np.nan
        bits = values.view(np.uint32) + salts
        for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):  # SplitMix64's mixer
            bits = (bits ^ (bits >> np.uint64(29))) * np.uint64(multiplier)
        keys[start : start + chunk_size] = (bits ^ (bits >> np.uint64(31))).sum(axis=1)
    _, first_indices, distinct_indices = np.unique(keys, return_index=True, return_inverse=True)
    return first_indices, distinct_indices


def split_fit_and_test(
    strata: Array, groups: Array, tolerance: float, confidence: float, seed: int
) -> tuple[Array, Array]:
    """Return (fit_indices, test_indices) of rows, without splitting any of their `groups`.

    Strata take their test groups in turn, the smallest first, and the test has priority over the fit.
    """
    rng = np.random.default_rng(seed)
    shuffled = np.argsort(rng.permutation(groups.max() + 1))[groups]
    group_counts = count_groups(strata, groups, strata.max() + 1)
    present = [stratum for stratum in np.argsort(group_counts, kind="stable") if group_counts[stratum]]
    max_test_size = int(max(MAX_EXPECTED_FLIPS / len(present), MAX_EXPECTED_FLIPS_PER_STRATUM) / tolerance)
    is_test_group, is_fit_group = np.zeros((2, groups.max() + 1), bool)
    for stratum in present:
        stratum_groups = np.unique(shuffled[strata == stratum])
        test_size = _choose_test_size(len(stratum_groups), max_test_size, tolerance, confidence)
        unassigned = stratum_groups[~(is_test_group | is_fit_group)[stratum_groups]]
        missing_count = max(test_size - is_test_group[stratum_groups].sum(), 0)
        is_test_group[unassigned[:missing_count]] = is_fit_group[unassigned[missing_count:]] = True
    fit_rows = np.flatnonzero(is_fit_group[shuffled])
    fit_rows = fit_rows[np.argsort(shuffled[fit_rows], kind="stable")]
    fit_indices = [
        fit_rows[strata[fit_rows] == stratum][: MAX_FIT_ROWS // len(present)] for stratum in present
    ]
    return np.sort(np.concatenate(fit_indices)), np.flatnonzero(is_test_group[shuffled])


def _choose_test_size(row_count: int, max_test_size: int, tolerance: float, confidence: float) -> int:
    required_size = count_required_rows(tolerance, confidence)
    if row_count < required_size:
        return row_count // 2  # Nothing can be certified, but the report shows that none of them flips.
    preferred_size = np.clip(
        MIN_EXPECTED_FLIPS / tolerance, row_count * TEST_FRACTION, row_count * MAX_TEST_FRACTION
    )
    size_limit = max(required_size, min(int(preferred_size), max_test_size))
    # Rows that do not raise the allowed flip count only make the test stricter.
    allowed_flips = count_allowed_flips(size_limit, tolerance, confidence)
    return bisect_left(
        range(size_limit), allowed_flips, key=lambda n: count_allowed_flips(n, tolerance, confidence)
    )
