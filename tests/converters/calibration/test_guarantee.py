from dataclasses import dataclass, replace

import numpy as np
import pytest
from scipy.stats import binom

from ede_converters.calibration.guarantee import RiskTest
from ede_converters.calibration.validation import ValidationSet
from ede_core import InputError, ModelError, Plan
from ede_core.stoppers import CCAL, DBP, EDE, SPRT, Ranked
from support.score_tables import (
    compute_exact_decisions,
    compute_flip_rates,
    evaluate_plan,
    generate_noisy_scores,
    make_score_table,
    run_calibration,
)

BINARY_STOPPERS = [
    Ranked(),
    EDE(block=2, prior=0.5),
    *(stopper(two_sided=True, block=2) for stopper in (CCAL, DBP, SPRT)),
]
PROBLEMS = [(2, 0.0, 500, stopper) for stopper in BINARY_STOPPERS]
PROBLEMS += [(2, -2.2, 4000, stopper) for stopper in BINARY_STOPPERS]
PROBLEMS += [(3, 0.0, 800, stopper) for stopper in (Ranked(), EDE(block=3))]


@dataclass(frozen=True)
class FirstStage:
    """A custom stopper that exits after `stages` stages if the lead exceeds a bound."""

    bounds: tuple = tuple(np.linspace(6, 0.01, 100))
    stages: int = 1

    def plans(self, calibration):
        total = calibration.sequence.n_stages
        for bound in self.bounds:
            bounds = np.outer([bound, np.inf], np.ones(calibration.sequence.head.n_classes))
            yield Plan(np.arange(total, dtype=np.int32), np.array([self.stages, total], np.int32), bounds)


def make_problem(row_count, class_count=2, shift=0.0, seed=0):
    sequence = make_score_table(12, class_count)
    return sequence, generate_noisy_scores(np.random.default_rng(seed), sequence, row_count, shift)


@pytest.mark.parametrize(("class_count", "shift", "rows", "stopper"), PROBLEMS)
def test_bound_failure_rate_is_within_confidence(class_count, shift, rows, stopper):
    sequence, population = make_problem(round(rows**0.5) * 500, class_count, shift)
    rng, trials, rates = np.random.default_rng(1), 20, []
    for _ in range(trials):
        plan = run_calibration(
            sequence, rng.choice(population, rows), stopper, tolerance=0.05, confidence=0.9
        ).plan
        rates.append(compute_flip_rates(sequence, plan, population))
    assert (np.array(rates) > 0.05).sum(axis=0).max() <= binom.ppf(0.995, trials, 0.1)
    assert np.mean(rates, axis=0).max() > 0.01  # or a plan that never exits would pass


def test_bound_holds_for_heavy_tailed_row_frequencies():
    sequence, population = make_problem(5000)
    probabilities = 1 / np.arange(5, 5005)
    probabilities /= probabilities.sum()
    rng, failures = np.random.default_rng(1), np.zeros(2)
    for _ in range(40):
        plan = run_calibration(
            sequence, rng.choice(population, 2000, p=probabilities), FirstStage(), tolerance=0.05
        ).plan
        early, exact, _ = evaluate_plan(sequence, plan, population)
        failures += (
            np.bincount(exact, probabilities * (early != exact)) / np.bincount(exact, probabilities) > 0.05
        )
    assert failures.max() <= binom.ppf(0.995, 40, 0.05)


def test_plan_is_invariant_to_duplication_and_order():
    sequence, rows = make_problem(1500)
    once = run_calibration(sequence, rows, FirstStage())
    copied = run_calibration(
        sequence, np.random.default_rng(0).permutation(np.tile(rows, (7, 1))), FirstStage()
    )
    assert once.plan.can_exit and (once.plan.bounds == copied.plan.bounds).all()
    assert once.report.classes == copied.report.classes


def test_duplicates_do_not_increase_sample_size():
    sequence, rows = make_problem(200)
    plan, report, _ = run_calibration(sequence, np.tile(rows, (50, 1)), FirstStage())
    assert not plan.can_exit and report.guarantee is None and "distinct rows and needs 299" in report.notes[0]


def test_duplicates_of_easy_row_do_not_dilute_flip_rate():
    sequence, rows = make_problem(1500)
    easy = np.repeat([[9.0] * 12, [-9.0] * 12], 20_000, axis=0)
    for seed in range(5):
        plan = run_calibration(sequence, np.vstack([rows, easy]), FirstStage(), seed=seed).plan
        assert compute_flip_rates(sequence, plan, rows).max() < 0.015


def test_frequent_row_is_not_flipped_in_any_split():
    sequence, rows = make_problem(1500)
    common = np.repeat([[-3.0] + [1.0] * 11], 100, axis=0)
    for seed in range(20):
        plan = run_calibration(sequence, np.vstack([rows, common]), FirstStage(), seed=seed).plan
        assert evaluate_plan(sequence, plan, common[:1])[0] == 1


def test_stopper_sees_no_duplicate_of_test_row():
    seen = []

    class RecordingStopper(FirstStage):
        def plans(self, calibration):
            seen.append(calibration.features)
            return super().plans(calibration)

    sequence, rows = make_problem(1500)
    report = run_calibration(sequence, np.tile(rows, (3, 1)), RecordingStopper()).report
    assert len(np.unique(seen[0], axis=0)) == len(seen[0]) == 1500 - sum(c.tested for c in report.classes)


@pytest.mark.parametrize("stopper", [FirstStage(), *BINARY_STOPPERS])
def test_undersized_class_has_no_flips(stopper):
    sequence, rows = make_problem(5000, shift=-2.2)
    plan, report, _ = run_calibration(sequence, rows, stopper)
    assert np.isinf(plan.bounds[:, 0]).all()
    assert (
        f"Class 'yes' has {compute_exact_decisions(sequence, rows).sum()} rows and needs 299"
        in report.notes[0]
    )


def test_suggested_remedies_certify_undersized_class():
    sequence, rows = make_problem(20_000, shift=-2.2)
    words = run_calibration(sequence, rows[:5000], FirstStage()).report.notes[0].split()
    additional_count = int(words[words.index("about") + 1].replace(",", ""))
    tolerance = float(words[words.index("tolerance") + 1].rstrip(","))
    assert not run_calibration(sequence, rows[: 5000 + additional_count], FirstStage()).report.notes
    assert not run_calibration(sequence, rows[:5000], FirstStage(), tolerance=tolerance).report.notes


def test_absent_class_is_protected():
    sequence, rows = make_problem(3000, class_count=3)
    plan, report, _ = run_calibration(
        sequence, rows[compute_exact_decisions(sequence, rows) < 2], FirstStage()
    )
    assert np.isinf(plan.bounds[:, :2]).all() and "Class 2 has 0 rows" in report.notes[0]


def test_overall_bound_does_not_protect_rare_class():
    sequence, rows = make_problem(30_000, shift=-2.2)
    plan = run_calibration(sequence, rows[:5000], FirstStage(), guarantee="overall").plan
    early, exact, _ = evaluate_plan(sequence, plan, rows)
    assert (early != exact).mean() < 0.01 < compute_flip_rates(sequence, plan, rows)[1]


def test_each_binary_class_uses_its_own_tolerance():
    sequence, rows = make_problem(60_000, shift=-1.0)
    rates = compute_flip_rates(sequence, run_calibration(sequence, rows[:20_000], FirstStage()).plan, rows)
    assert rates.min() > 0.004 and rates.max() < 0.01


def test_noisy_class_raises_bounds_of_its_competitors_most():
    sequence, rows = make_problem(40_000, class_count=4)
    pair = np.arange(len(rows)) % 2
    rows[sequence.first_output // 2 != pair[:, None]] = -6  # classes 0 and 1 never meet 2 and 3
    rows[:, sequence.first_output < 2] *= np.where(pair, 1, 2)[:, None]
    plan = run_calibration(sequence, rows[:12_000], FirstStage(np.geomspace(20, 0.1, 200), stages=4)).plan
    assert plan.bounds[0, 2:].max() < 0.9 * plan.bounds[0, :2].min()
    assert compute_flip_rates(sequence, plan, rows).max() < 0.01


def test_fixed_sequence_testing_stops_at_first_failure():
    sequence, rows = make_problem(3000)
    assert run_calibration(sequence, rows, FirstStage((5.0, 0.01, 4.0))).plan.bounds[0].tolist() == [5, 5]
    assert not run_calibration(sequence, rows, FirstStage((0.01, 5.0))).plan.can_exit


def test_first_plan_is_used_without_guarantee():
    sequence, rows = make_problem(50)
    plan, report, _ = run_calibration(sequence, rows, FirstStage((0.01, 5.0)), guarantee=None)
    assert plan.bounds[0, 0] == 0.01 and (report.guarantee, report.stopper) == (None, "firststage")


@pytest.mark.parametrize("stopper", [Ranked(), EDE(), CCAL(two_sided=True), FirstStage()])
def test_accuracy_guarantee_stays_near_exact_accuracy(stopper):
    sequence, rows = make_problem(12_000)
    labels = (rows.sum(axis=1) + np.random.default_rng(1).normal(0, 4, len(rows)) > 0).astype(int)
    plan = run_calibration(sequence, rows[:2000], stopper, labels[:2000], guarantee="accuracy").plan
    early, exact, stages = evaluate_plan(sequence, plan, rows)
    assert (exact == labels).mean() - (early == labels).mean() < 0.02 and stages.mean() < 9


def test_invalid_stopper_output_is_refused():
    class InvalidStopper:
        def __init__(self, change):
            self.change = change

        def plans(self, calibration):
            yield self.change(Plan.exact(calibration.sequence))

    sequence, rows = make_problem(1500)
    with pytest.raises(InputError, match="must yield Plan"):
        run_calibration(sequence, rows, InvalidStopper(str))
    with pytest.raises(ModelError, match="every stage once"):
        run_calibration(sequence, rows, InvalidStopper(lambda plan: replace(plan, order=plan.order * 0)))


def make_risk_test(row_count, tolerance, confidence):
    rows = ValidationSet(np.zeros((row_count, 1)), np.zeros(row_count, np.intp))
    ones = np.ones(row_count, np.intp)
    return RiskTest(
        rows,
        np.arange(row_count),
        ones,
        ones.astype(bool),
        rows.exact,
        np.array([row_count]),
        tolerance,
        confidence,
    )


@pytest.mark.parametrize(
    ("row_count", "tolerance", "confidence"), [(299, 0.01, 0.95), (5000, 0.01, 0.95), (700, 0.05, 0.8)]
)
def test_risk_test_accepts_exactly_the_flip_counts_that_the_confidence_allows(
    row_count, tolerance, confidence
):
    flip_counts = np.arange(100)
    is_flipped = np.arange(row_count) < flip_counts[:, None]
    passed = make_risk_test(row_count, tolerance, confidence).test_flips(is_flipped)[:, 0]
    assert passed.any()
    assert (passed == (binom.cdf(flip_counts, row_count, tolerance) <= 1 - confidence)).all()


def test_fixed_sequence_testing_exceeds_tolerance_at_the_nominal_rate():
    # Plan i flips a row whose uniform draw is below rates[i], so its true flip rate is known.
    rates, trial_count = np.array([0.01, 0.03, 0.0501, 0.07]), 3000
    risk_test, rng = make_risk_test(1000, 0.05, 0.9), np.random.default_rng(0)
    is_flipped = rng.random((trial_count, 1, 1000)) < rates[:, None]
    passed = risk_test.test_flips(is_flipped.reshape(-1, 1000)).reshape(trial_count, -1)
    failure_count = np.logical_and.accumulate(passed, axis=1)[:, 2].sum()
    assert 0.05 * trial_count < failure_count <= binom.ppf(0.999, trial_count, 0.1)
