import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import scipy.sparse

import ede
from ede_core import Column, Head, Plan, Schema, TreeBuilder
from ede_core.report import Report
from ede_engine.layout import guard_layout
from ede_runtime.monitoring.guard import Guard
from support.deployment import generate_customers, make_churn_predictor, make_miscalibrated_predictor

FEATURE_COUNT = 6
EARLY, EXACT = FEATURE_COUNT, FEATURE_COUNT + 1


@cache
def make_stumps(column_count=FEATURE_COUNT + 2, first_feature=0):
    """Return stumps with evenly spaced thresholds in (0, 1) on `FEATURE_COUNT` features."""
    builder = TreeBuilder(Schema((Column(),) * column_count), Head((0.0,), classes=(0, 1), cutoff=0.0))
    for index, threshold in enumerate(np.linspace(0.01, 0.99, 240)):
        builder.add_tree(
            left=[1, -1, -1],
            right=[2, -1, -1],
            feature=[first_feature + index % FEATURE_COUNT] * 3,
            threshold=[threshold] * 3,
            missing_left=[True] * 3,
            value=[0.0, -1.0, 1.0],
        )
    return builder.build()


def make_guard(guarantee="per-class", tolerance=0.01):
    report = Report("test", 500, guarantee=guarantee, tolerance=tolerance, mean_stages=50)
    return Guard(make_stumps(), report, enabled=True)


def generate_traffic(row_count, flip_rates, positive_fraction=0.5, seed=0):
    """Return rows of uniform features, followed by the early and the exact decision."""
    rng = np.random.default_rng(seed)
    exact = (rng.random(row_count) < positive_fraction).astype(int)
    early = exact ^ (rng.random(row_count) < np.take(flip_rates, exact))
    return np.column_stack([rng.random((row_count, FEATURE_COUNT)), early, exact])


def repeat_with_noise(rows, burst_size):
    rows = np.repeat(rows, burst_size, axis=0)
    rows[:, :FEATURE_COUNT] += np.random.default_rng(0).normal(0, 1e-3, (len(rows), FEATURE_COUNT))
    return rows


@cache
def get_undrifted_traffic():
    return generate_traffic(1_000_000, (0.007, 0.007), seed=1)


def serve_traffic(guard, rows, batch_size, decisions=None):
    """Return the number of rows answered before the alarm, or `None` if there was no alarm."""
    decisions = rows[:, EARLY].astype(np.int64) if decisions is None else decisions
    for start in range(0, len(rows), batch_size):
        position, batch = (
            guard.count_request(min(batch_size, len(rows) - start)),
            slice(start, start + batch_size),
        )
        if position >= 0 and guard.audit_request(
            position, rows[batch], decisions[batch], lambda sample: sample[:, EXACT].astype(np.int64)
        ):
            return start
    return None


@pytest.mark.parametrize("batch_size", [1, 100, 20_000])
def test_audit_rate_decays_without_drift_and_drift_is_still_detected(batch_size):
    guard = make_guard()
    assert serve_traffic(guard, get_undrifted_traffic()[:400_000], batch_size) is None
    audited_count = guard.state.audited
    assert serve_traffic(guard, get_undrifted_traffic()[400_000:], batch_size) is None
    assert 1 / 500 < (guard.state.audited - audited_count) / 600_000 < 1 / 20
    assert serve_traffic(guard, generate_traffic(600_000, (0.007, 0.04)), batch_size) < 300_000


@pytest.mark.parametrize("batch_size", [1, 100, 2000])
def test_first_rows_are_all_audited_and_corrected(batch_size):
    guard, rows = make_guard(), get_undrifted_traffic()[:2000]
    decisions = rows[:, EARLY].astype(np.int64)
    serve_traffic(guard, rows, batch_size, decisions)
    assert (guard.state.audited, guard.state.flips) == (2000, (rows[:, EARLY] != rows[:, EXACT]).sum())
    assert (decisions == rows[:, EXACT]).all()


def test_single_rows_are_audited_after_large_batch():
    guard, rows = make_guard(), generate_traffic(1_002_000, (0, 0))
    serve_traffic(guard, rows[2000:], 1_000_000)
    audited_count = guard.state.audited
    serve_traffic(guard, rows[:2000], 1)
    assert 10 < guard.state.audited - audited_count < 50


def test_cusum_matches_page_recursion_on_bernoulli_likelihood_ratio():
    guard, sums = make_guard("overall", 0.05), np.zeros(3)
    odds = np.array(guard_layout.ODDS_RATIOS)
    alternative_rates = 0.05 * odds / (0.95 + 0.05 * odds)
    for row in generate_traffic(400, (0.09, 0.09)):
        ratios = alternative_rates / 0.05 if row[EARLY] != row[EXACT] else (1 - alternative_rates) / 0.95
        sums = np.maximum(0, sums + np.log(ratios))
        serve_traffic(guard, row[None], 1)
        assert guard.state.evidence == pytest.approx((sums / np.log(3e5 * odds)).max())


def test_false_alarm_rate_at_tolerance_is_within_stated_bound(monkeypatch):
    monkeypatch.setattr(guard_layout, "FALSE_ALARM_RATE", 0.01)
    streams = (generate_traffic(2000, (0.01, 0.01), seed=seed) for seed in range(300))
    alarms = [serve_traffic(make_guard("overall"), rows, 50) is not None for rows in streams]
    assert 0 < np.mean(alarms) < 2000 * 0.01 * 0.01


def test_flip_rate_at_tolerance_raises_no_alarm():
    for seed in range(20):
        assert serve_traffic(make_guard(), generate_traffic(200_000, (0.01, 0.01), seed=seed), 200) is None


def test_smallest_tolerance_gives_finite_full_audit():
    guard = make_guard(tolerance=5e-324)
    assert serve_traffic(guard, generate_traffic(2, (1, 1), 1), 2) is None
    assert 2 < guard.layout.counters[guard_layout.FULL_AUDIT_END] < 1e18


def test_rare_class_is_monitored_separately_unless_bound_is_overall():
    rows = generate_traffic(100_000, (0.0, 0.3), positive_fraction=0.02)
    assert serve_traffic(make_guard(), rows, 100) < 5000
    assert serve_traffic(make_guard("overall"), rows, 100) is None
    assert serve_traffic(make_guard("overall"), generate_traffic(100_000, (0.03, 0.03)), 100) < 5000


def test_full_audit_continues_within_large_batch():
    guard = make_guard()
    serve_traffic(guard, get_undrifted_traffic(), 50_000)
    assert serve_traffic(guard, generate_traffic(90_000, (0.04, 0.04)), 90_000) == 0


def test_full_audit_ends_when_flagged_class_is_absent():
    guard = make_guard()
    serve_traffic(guard, generate_traffic(300_000, (0, 0), positive_fraction=0), 100)
    while guard.state.flips < 3:
        serve_traffic(guard, generate_traffic(1, (1, 1), positive_fraction=1, seed=guard.row_count), 1)
    audited_count = guard.state.audited
    serve_traffic(guard, generate_traffic(100_000, (0, 0), positive_fraction=0), 100)
    assert 2000 <= guard.state.audited - audited_count < 5000


@pytest.mark.parametrize("batch_size", [1, 10])
def test_retried_flip_raises_no_alarm_but_distinct_flips_do(batch_size):
    flipped = generate_traffic(50, (1, 1), positive_fraction=1)
    assert serve_traffic(make_guard(), flipped[[0] * 50], batch_size) is None
    assert serve_traffic(make_guard(), flipped, batch_size) < 10


@pytest.mark.parametrize(("burst_size", "batch_size"), [(10, 1), (10, 100), (100, 30), (500, 50_000)])
def test_bursts_of_near_duplicates_raise_alarm_only_under_drift(burst_size, batch_size):
    for seed in range(3):
        rows = repeat_with_noise(
            generate_traffic(100_000 // burst_size, (0.008, 0.008), seed=seed), burst_size
        )
        assert serve_traffic(make_guard(), rows, batch_size) is None
    rows = repeat_with_noise(generate_traffic(300_000 // burst_size, (0.3, 0.3)), burst_size)
    assert serve_traffic(make_guard(), rows, batch_size) is not None


def test_interleaved_bursts_raise_no_alarm():
    rows = repeat_with_noise(generate_traffic(10_000, (0.008, 0.008)), 10)
    rows = rows.reshape(-1, 20, 10, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)
    assert serve_traffic(make_guard(), rows, 100) is None


def test_replayed_batch_with_high_flip_rate_causes_no_alarm_or_full_audit():
    guard, rows = make_guard(), generate_traffic(200, (0, 0), positive_fraction=1)
    rows[:3, EARLY] = 0
    assert serve_traffic(guard, np.tile(rows, (5000, 1)), 200) is None
    assert guard.state.audited < 50_000


@pytest.mark.parametrize(("period", "max_delay"), [(10, 2000), (1, 6000)])
def test_flipped_row_that_dominates_traffic_raises_alarm(period, max_delay):
    rows = get_undrifted_traffic()[:100_000].copy()
    rows[::period] = generate_traffic(1, (1, 1), positive_fraction=1)
    assert serve_traffic(make_guard(), rows, 100) < max_delay


def test_flip_rates_are_weighted_by_inverse_audit_rate():
    guard = make_guard(tolerance=0.2)
    rows = np.vstack([generate_traffic(20_000, (0.18, 0.18)), generate_traffic(980_000, (0.02, 0.1))])
    serve_traffic(guard, rows, 100)
    state = guard.state
    assert state.flips / state.audited > 0.085
    assert state.flip_rates == pytest.approx((0.023, 0.102), abs=0.012)


def test_periodic_flips_are_detected():
    guard, rows = make_guard(), generate_traffic(400_000, (0, 0))
    serve_traffic(guard, get_undrifted_traffic(), 1000)
    rows[7::8, EARLY] = 1 - rows[7::8, EXACT]
    assert serve_traffic(guard, rows, 1) is not None


def test_lock_left_by_forked_thread_is_taken_over():
    guard = make_guard()
    guard.layout.lock[0] = 1
    serve_traffic(guard, generate_traffic(10, (0, 0)), 5)
    assert (guard.state.audited, guard.layout.lock[0]) == (10, 0)


@pytest.mark.parametrize(("guarantee", "tolerance"), [(None, 0.01), ("accuracy", 0.01), ("per-class", 0)])
def test_guard_is_inactive_without_certified_rate(guarantee, tolerance):
    state = make_guard(guarantee, tolerance).state
    assert (state.active, state.flip_rates, state.evidence) == (False, (), 0)


def make_flipping_predictor(*, guard=True):
    """Return a predictor that flips some rows, but fewer than its tolerance."""
    base = make_churn_predictor()
    plan, report = replace(base.plan, bounds=0.1 * base.plan.bounds), replace(base.report, tolerance=0.2)
    return ede.Predictor(base.sequence, plan, report, guard=guard)


def test_audited_rows_get_exact_answers():
    rows, predictor = generate_customers(2000), make_flipping_predictor()
    exact = predictor.evaluate(rows, exact=True)
    is_flipped = make_flipping_predictor(guard=False).predict(rows) != exact.labels
    actual, state = predictor.evaluate(rows), predictor.guard
    assert (actual.labels == exact.labels).all() and (actual.stages[is_flipped] == 60).all()
    assert actual.scores[is_flipped] == pytest.approx(exact.scores[is_flipped])
    assert (state.tripped, state.rows, state.audited, state.flips) == (False, 2000, 2000, is_flipped.sum())
    assert is_flipped.any()
    row = rows[is_flipped].to_dict("records")[0]
    assert make_flipping_predictor().predict_one(row) == exact.labels[is_flipped][0]


def test_sparse_rows_with_pruned_columns_trip_guard():
    trees = make_stumps(column_count=5000, first_feature=4000)
    plan = Plan(Plan.exact(trees).order, np.int32([1, 240]), np.array([[-1e9, np.inf]] * 2))
    predictor = ede.Predictor(trees, plan, Report("test", 240, guarantee="per-class", tolerance=0.01))
    rows = np.zeros((100, 5000))
    rows[:, 4000 : 4000 + FEATURE_COUNT] = np.random.default_rng(0).random((100, FEATURE_COUNT))
    with pytest.warns(ede.DriftWarning):
        assert (predictor.predict(scipy.sparse.csr_array(rows)) == predictor.predict(rows, exact=True)).all()


def test_tripping_batch_and_pickled_copy_are_exact():
    rows, predictor = generate_customers(3000), make_miscalibrated_predictor()
    with pytest.warns(ede.DriftWarning, match="more than 1%") as caught:
        result = predictor.evaluate(rows)
    assert [warning.filename for warning in caught] == [__file__]
    assert (result.labels == predictor.predict(rows, exact=True)).all() and (result.stages == 60).all()
    assert (predictor.guard.tripped_at, predictor.guard.evidence) == (0, 1)
    assert (pickle.loads(pickle.dumps(predictor)).predict(rows) == result.labels).all()


def test_single_rows_trip_guard():
    rows, predictor = generate_customers(100), make_miscalibrated_predictor()
    with pytest.warns(ede.DriftWarning) as caught:
        labels = [predictor.predict_one(row) for row in rows.to_dict("records")]
    assert len(caught) == 1 and 0 < predictor.guard.tripped_at < 100
    assert labels == predictor.predict(rows, exact=True).tolist()


def test_threads_share_counters_and_warn_once():
    rows, predictor, drifting = (
        generate_customers(2000),
        make_churn_predictor(),
        make_miscalibrated_predictor(),
    )
    batches = [rows[start : start + 20] for start in range(0, 2000, 20)]
    with ThreadPoolExecutor(8) as pool, pytest.warns(ede.DriftWarning) as caught:
        list(pool.map(predictor.predict, batches))
        list(pool.map(drifting.predict, batches))
    assert (predictor.guard.rows, predictor.guard.audited, len(caught)) == (2000, 2000, 1)


def test_small_frames_are_exact_only_under_the_guard():
    rows, predictor, unguarded = (
        generate_customers(30_000),
        make_flipping_predictor(),
        make_flipping_predictor(guard=False),
    )
    early, exact = unguarded.predict(rows), unguarded.predict(rows, exact=True)
    predictor.predict(rows)
    for index in np.flatnonzero(early != exact)[:3]:
        assert predictor.predict(rows[index : index + 1]) == exact[index]
        assert unguarded.predict(rows[index : index + 1]) == early[index]
    assert predictor.guard.rows == 30_003


def test_small_frames_trip_guard():
    rows, predictor = generate_customers(200), make_miscalibrated_predictor()
    with pytest.warns(ede.DriftWarning):
        labels = [predictor.predict(rows[start : start + 5]) for start in range(0, 200, 5)]
    assert (np.concatenate(labels) == predictor.predict(rows, exact=True)).all()
