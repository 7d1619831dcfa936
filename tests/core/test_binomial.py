import pytest
from scipy.stats import binom, binomtest

from ede_core.binomial import (
    compute_lower_bound,
    compute_upper_bound,
    count_allowed_flips,
    count_required_rows,
)


@pytest.mark.parametrize(("events", "trials"), [(0, 299), (7, 1000), (40, 40)])
def test_bounds_match_clopper_pearson(events, trials):
    interval = binomtest(events, trials).proportion_ci(0.9)
    assert (
        compute_lower_bound(events, trials, 0.95),
        compute_upper_bound(events, trials, 0.95),
    ) == pytest.approx(interval)


def test_zero_trials_give_unit_interval():
    assert (compute_lower_bound(0, 0, 0.95), compute_upper_bound(0, 0, 0.95)) == (0, 1)


@pytest.mark.parametrize(
    ("tolerance", "confidence", "row_count"), [(0.01, 0.95, 299), (0.01, 0.99, 459), (0.1, 0.8, 16)]
)
def test_required_row_count_is_minimal(tolerance, confidence, row_count):
    assert count_required_rows(tolerance, confidence) == row_count
    assert count_allowed_flips(row_count, tolerance, confidence) == 0
    assert count_allowed_flips(row_count - 1, tolerance, confidence) == -1


def test_allowed_flip_count_matches_binomial_quantile():
    allowed = count_allowed_flips(5000, 0.01, 0.95)
    assert binom.cdf(allowed, 5000, 0.01) <= 0.05 < binom.cdf(allowed + 1, 5000, 0.01)
