import numpy as np
import pytest

from ede_core import InputError
from ede_core.report import Report
from ede_runtime.monitoring.audit import audit_counts, audit_decisions


def run_audit(rows, flips, guarantee="per-class", tolerance=0.01):
    report = Report("test", 10, guarantee=guarantee, tolerance=tolerance, confidence=0.95)
    return audit_counts(range(len(rows)), report, np.array(rows), np.array(flips))


def test_flips_are_counted_by_exact_class():
    result = audit_decisions(
        ("a", "b"), Report("test", 10), np.array([0, 0, 0, 1]), np.array([0, 1, 1, 1]), np.arange(4)
    )
    assert [(rate.label, rate.rows, rate.flips) for rate in result.classes] == [("a", 1, 0), ("b", 3, 2)]
    assert (result.overall.rate, result.mean_stages) == (0.5, 1.5)


def test_lost_rare_class_fails_only_per_class_guarantee():
    assert not run_audit([10_000, 40], [0, 40]).passed
    assert run_audit([10_000, 40], [0, 40], "overall").passed


def test_small_sample_passes_without_confirming():
    result = run_audit([50, 50], [1, 0])
    assert result.passed and not result.confirmed and "too few" in str(result)
    assert run_audit([5000, 5000], [20, 20]).confirmed


def test_one_flip_fails_lossless_plan():
    assert run_audit([5000, 0], [0, 0], tolerance=0.0).confirmed
    assert not run_audit([5000, 5000], [1, 0], tolerance=0.0).passed


def test_many_classes_at_tolerance_raise_few_false_alarms():
    rng = np.random.default_rng(0)
    assert sum(not run_audit([2000] * 26, rng.binomial(2000, 0.01, 26)).passed for _ in range(100)) <= 5


def test_empty_sample_is_refused():
    with pytest.raises(InputError, match="no rows"):
        run_audit([0, 0], [0, 0])
