"""Selects among a stopper's plans by Learn-then-Test (Angelopoulos et al., 2021).

The plans are fixed before the test rows are seen, and tested in order until one fails (fixed-sequence
testing). A plan that exceeds the tolerance is selected only if the first such plan passes an exact
binomial test, which has probability at most 1 - confidence. No multiplicity correction is needed.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ede_converters.calibration.validation import ValidationSet, count_groups
from ede_core.arrays import Array
from ede_core.binomial import compute_upper_bound, count_required_rows
from ede_core.plan import Plan
from ede_core.protocol import StageSequence
from ede_core.trace import find_possible_flips, group_plans_by_update

# Rarely confused classes cause a disproportionate part of the largest errors, so their bounds are relaxed
# only slightly.
CONFUSION_EXPONENT = 0.05


@dataclass(frozen=True, eq=False)
class RiskTest:
    """The binomial test of each stratum's flip rate.

    rows: distinct rows: the test rows, and those of the largest other groups.
    groups: (rows,) each row's group. A group is one trial in each stratum in which it has rows.
    repeat_counts: (rows,) the number of occurrences of each row.
    strata: (rows,) the rate that each row counts towards: its class, or 0 for an overall bound.
    totals: (strata,) the number of validation rows in each stratum, including repeats.
    """

    rows: ValidationSet
    groups: Array
    repeat_counts: Array
    is_test_row: Array
    strata: Array
    totals: Array
    tolerance: float
    confidence: float

    @cached_property
    def sizes(self) -> Array:
        """(strata,) the number of trials."""
        return count_groups(self.strata[self.is_test_row], self.groups[self.is_test_row], len(self.totals))

    @property
    def is_undersized(self) -> Array:
        return self.sizes < count_required_rows(self.tolerance, self.confidence)

    def test_flips(self, is_flipped: Array) -> Array:
        """Return (plans, strata) pass flags, given (plans, rows) flips.

        An undersized stratum passes, since exits that could flip it are disabled. The sample size is the
        number of test groups, and the rate is the largest of three: the mean of the test groups' rates, the
        rate over their rows, and the rate over all rows. So a large group can raise the rate but not lower
        it, and counts even if it was assigned to fitting.
        """
        passed = np.ones((len(is_flipped), len(self.totals)), bool)
        for stratum in np.flatnonzero(~self.is_undersized):
            rows, size = np.flatnonzero(self.strata == stratum), self.sizes[stratum]
            counts, groups = self.repeat_counts[rows], self.groups[rows]
            test_counts = counts * self.is_test_row[rows]
            weights = np.array(
                [
                    test_counts / np.bincount(groups, counts)[groups],
                    test_counts * size / test_counts.sum(),
                    counts * size / self.totals[stratum],
                ]
            )
            flip_counts = [weights[:, flags[rows]].sum(axis=1).max() for flags in is_flipped]
            passed[:, stratum] = compute_upper_bound(flip_counts, size, self.confidence) <= self.tolerance
        return passed


def certify_plan(
    sequence: StageSequence,
    plans: Iterable[Plan],
    risk_test: RiskTest,
    score_fit_rows: Callable[[], Array],
    *,
    tied: bool = False,
) -> Plan | None:
    """Return the last plan that fixed-sequence testing accepts, or `None` if the first one fails.

    score_fit_rows: returns the (rows, scores) full scores of rows outside the test set.
    """
    class_count = sequence.head.n_classes
    is_disabled = _find_disabled_exits(risk_test.is_undersized, class_count)
    candidates = list(
        group_plans_by_update(
            replace(plan, bounds=np.where(is_disabled, np.inf, plan.bounds)) for plan in plans
        )
    )
    is_per_class = len(candidates) == 1 and len(risk_test.totals) > 1 and not tied
    scales = np.ones((class_count, class_count))
    if is_per_class and class_count > 2 and len(candidates[0]) > 1:
        scales = _compute_bound_scales(score_fit_rows())
    selected = None
    for plan_group in candidates:
        passed = risk_test.test_flips(
            find_possible_flips(sequence, plan_group, risk_test.rows.features, risk_test.rows.exact, scales)
        )
        passed_counts = np.logical_and.accumulate(passed).sum(axis=0)
        if is_per_class:
            return _combine_class_bounds(plan_group, passed_counts, scales)
        if passed_counts.min():
            selected = plan_group[passed_counts.min() - 1]
        if passed_counts.min() < len(plan_group):
            break
    return selected


def _find_disabled_exits(is_undersized: Array, n_classes: int) -> Array:
    """Return (classes,) flags. An exit to one class can flip any other, so all others must be certifiable."""
    if len(is_undersized) == 1:
        return np.repeat(is_undersized, n_classes)
    return is_undersized.sum() - is_undersized > 0


def _compute_bound_scales(scores: Array) -> Array:
    """Return the (classes, classes) fraction of a plan's bound that each class requires of each exit.

    It is 1 for the class's most frequent runner-up, and smaller for classes rarely confused with it, so a
    class with strict bounds mainly slows its own competitors. Any positive values preserve the guarantee,
    since each class is tested with its own.
    """
    counts = np.full((scores.shape[1],) * 2, 0.5)
    second, first = np.argsort(scores, axis=1)[:, -2:].T
    np.add.at(counts, (first, second), 1)
    return (counts / counts.max(axis=1, keepdims=True)) ** CONFUSION_EXPONENT


def _combine_class_bounds(plan_group: list[Plan], passed_counts: Array, scales: Array) -> Plan:
    """Give each exit the highest bound that any other class requires, so every class stays certified."""
    bounds = np.full_like(plan_group[0].bounds, -np.inf)
    for class_index, passed_count in enumerate(passed_counts):
        others = np.arange(len(passed_counts)) != class_index
        required_bounds = (
            plan_group[passed_count - 1].bounds * scales[class_index] if passed_count else np.inf
        )
        np.maximum(bounds, required_bounds, out=bounds, where=others)
    return replace(plan_group[0], bounds=bounds)
