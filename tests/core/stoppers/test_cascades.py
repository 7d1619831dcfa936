import numpy as np
import pytest
from scipy.stats import norm

from ede_core import InputError
from ede_core.stoppers import CCAL, DBP, SPRT
from support.score_tables import evaluate_plan, make_calibration, make_score_table

# Running sums after each of three stages. The first four rows are the positives.
SUMS = np.array([[-2, 1, 1], [-1, -3, 2], [1, -1, 3], [2, 2, 4], [3, 0, -1], [-4, 1, -2]], float)
SCORES = np.diff(SUMS, prepend=0)


def fit_single_plan(stopper, scores=SCORES):
    (plan,) = stopper.plans(make_calibration(make_score_table(scores.shape[1]), scores))
    return plan


def fit_thresholds(stopper):
    return (-fit_single_plan(stopper).bounds[:-1, 0]).tolist()


@pytest.mark.parametrize(("tau", "expected"), [(None, [-2, -3]), (1, [-1, -3]), (2.5, [1, -1])])
def test_dbp_threshold_is_minimum_sum_of_positives_above_tau(tau, expected):
    assert fit_thresholds(DBP(tau)) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("stopper", "expected"),
    [
        (CCAL(0), [-2, -3]),
        # One miss per stage. The first row has exited by the second stage.
        (CCAL(0.75, alpha=0), [-1, -1]),
        # Two thirds of a miss a stage: none at first, then one with what was carried over.
        (CCAL(0.5, alpha=0), [-2, -1]),
        # The budget halves from stage to stage: 12/7, 6/7 and 3/7 misses.
        (CCAL(0.75, alpha=-3 * np.log(2)), [-1, -1]),
        # It doubles: 3/7, 6/7 and 12/7.
        (CCAL(0.75, alpha=3 * np.log(2)), [-2, -1]),
    ],
)
def test_ccal_threshold_is_highest_within_stage_budget(stopper, expected):
    assert fit_thresholds(stopper) == pytest.approx(expected, abs=1e-3)


def test_sprt_threshold_matches_wald_bound():
    # For N(-1, v) against N(1, v) the ratio is exp(-2 f / v), which is 1 / α at f = v ln(α) / 2.
    quantiles = norm.ppf((np.arange(5000) + 0.5) / 5000)
    scores = np.column_stack([np.append(quantiles + 1, quantiles - 1), np.repeat([20, -20], 5000)])
    variance = 1 + (1.144 * 5000**-0.2) ** 2
    bounds = fit_single_plan(SPRT(0.05, two_sided=True), scores).bounds[0]
    assert -bounds == pytest.approx([variance * np.log(0.05) / 2] * 2, abs=0.09)


@pytest.mark.parametrize("stopper", [DBP, CCAL, SPRT])
def test_default_cascades_only_reject(stopper):
    assert np.isinf(fit_single_plan(stopper()).bounds[:, 1]).all()


def test_two_sided_dbp_accepts_above_highest_negative():
    assert fit_single_plan(DBP(two_sided=True)).bounds[:-1, 1] == pytest.approx([3, 1], abs=1e-3)


def test_row_on_threshold_does_not_exit_in_float32():
    plan = fit_single_plan(DBP(), SCORES / 3)
    assert evaluate_plan(make_score_table(3), plan, (SCORES / 3).astype(np.float32))[2].tolist() == [
        3,
        3,
        3,
        3,
        3,
        1,
    ]


@pytest.mark.parametrize("stopper", [DBP, CCAL, SPRT])
def test_no_rejection_without_positives(stopper):
    assert not fit_single_plan(stopper(), SCORES[4:]).can_exit


@pytest.mark.parametrize("stopper", [DBP, CCAL, SPRT])
def test_multiclass_model_is_refused(stopper):
    with pytest.raises(InputError, match=r"needs two classes.*ranked or ede"):
        next(stopper().plans(make_calibration(make_score_table(3, class_count=3), SCORES)))
