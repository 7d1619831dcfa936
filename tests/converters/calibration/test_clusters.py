from functools import cache

import lightgbm
import numpy as np
import pandas as pd
import pytest
from scipy.stats import binom
from sklearn.datasets import make_blobs

import ede
from ede_converters.calibration.clusters import find_clusters
from ede_converters.calibration.guarantee import RiskTest
from ede_converters.calibration.validation import ValidationSet, count_groups, split_fit_and_test
from ede_core import read_model
from support.score_tables import make_score_table

FEATURE_COUNT = 6


def generate_rows(row_count, seed=0):
    return np.random.default_rng(seed).normal(size=(row_count, FEATURE_COUNT))


def generate_clusters(cluster_count, size, noise=1e-3, seed=0):
    rows = np.repeat(generate_rows(cluster_count, seed), size, axis=0)
    return rows + noise * generate_rows(len(rows), seed + 1000)


@cache
def get_trees():
    X = generate_rows(4000, seed=99)
    y = X[:, 0] + X[:, 1] * X[:, 2] + np.sin(2 * X[:, 3]) + X[:, 4] * X[:, 5] > 0
    model = lightgbm.LGBMClassifier(n_estimators=150, num_leaves=16, n_jobs=1, verbose=-1)
    return read_model(model.fit(X, y)).sequence


@pytest.mark.parametrize(
    ("cluster_count", "size", "noise"), [(300, 10, 1e-4), (300, 10, 0.02), (1500, 2, 1e-4), (30, 100, 0.02)]
)
def test_near_duplicates_form_one_cluster_each(cluster_count, size, noise):
    clusters = find_clusters(get_trees(), generate_clusters(cluster_count, size, noise))
    assert 0.8 * cluster_count < clusters.max() + 1 < 1.1 * cluster_count


def test_rows_that_share_static_features_form_one_cluster():
    rows = generate_clusters(300, 10, noise=0)
    rows[:, :2] = generate_rows(len(rows))[:, :2]
    assert 270 < find_clusters(get_trees(), rows).max() + 1 <= 300


def test_jitter_in_discrete_and_missing_features_is_ignored():
    rows = generate_clusters(300, 10, noise=0)
    rows[:, :2] = rows[:, :2].round()
    rows[rows[:, 2] > 1, 2], rows[rows[:, 3] > 1, 3], rows[:, 4] = np.nan, np.inf, np.nan
    assert 240 < find_clusters(get_trees(), rows + 1e-4 * generate_rows(len(rows))).max() + 1 <= 300


@pytest.mark.parametrize("decimals", [1, 9])
def test_independent_rows_stay_separate(decimals):
    assert find_clusters(get_trees(), generate_rows(3000).round(decimals)).max() > 2950


def test_independent_rows_with_one_continuous_feature_stay_separate():
    rng = np.random.default_rng(0)
    rows = np.column_stack([rng.normal(size=4000), rng.poisson(3, 4000), rng.integers(5, size=4000)])
    assert find_clusters(make_score_table(3), rows).max() > 0.6 * len(rows)


@pytest.mark.parametrize("class_count", [8, 25])
def test_well_separated_classes_are_not_clusters(class_count):
    rows = make_blobs(400 * class_count, FEATURE_COUNT, centers=class_count, random_state=0)[0]
    assert find_clusters(make_score_table(FEATURE_COUNT), rows).max() > 0.75 * len(rows)


def test_bound_holds_for_clustered_validation_rows():
    population, rates = generate_rows(20_000, seed=50), []
    for seed in range(6):
        rows = generate_clusters(500, 8, seed=seed)
        predictor = ede.convert(
            get_trees(), rows, tolerance=0.04, guard=False, stopper=ede.Ranked(synthetic_rows=2000)
        )
        assert predictor.plan.can_exit and "groups of similar rows" in predictor.report.notes[-1]
        rates += [entry.rate for entry in predictor.audit(population).classes]
    assert np.mean(rates) < 0.04 and np.sum(np.array(rates) > 0.04) <= binom.ppf(0.98, len(rates), 0.05)


@pytest.mark.parametrize(
    "make_ids", [list, np.array, pd.Series, pd.Categorical, lambda ids: [f"c{i}" for i in ids]]
)
def test_groups_set_the_sample_size(make_ids):
    report = ede.convert(get_trees(), generate_rows(2000), groups=make_ids(np.arange(2000) // 20)).report
    assert report.stopper in (None, "lossless")
    assert any("has 100 groups and needs 299" in note for note in report.notes)


def test_groups_do_not_make_the_plan_depend_on_row_order():
    rows, groups, order = (
        generate_rows(3000),
        np.arange(3000) // 2,
        np.random.default_rng(0).permutation(3000),
    )
    first, second = (
        ede.convert(get_trees(), rows[i], groups=groups[i], stopper="ccal").plan for i in (..., order)
    )
    assert first.can_exit and (first.bounds == second.bounds).all()


@pytest.mark.parametrize(
    ("rows", "groups"), [(generate_rows(10), [1, 2]), (generate_rows(10), "id"), (None, [1])]
)
def test_invalid_groups_are_refused(rows, groups):
    with pytest.raises(ede.InputError, match="groups"):
        ede.convert(get_trees(), rows, groups=groups)


def test_split_keeps_groups_whole_and_serves_the_rare_class():
    groups = np.arange(12_000) // 4
    strata = (np.random.default_rng(0).random(12_000) < 0.03).astype(int)
    fit_indices, test_indices = split_fit_and_test(strata, groups, 0.01, 0.95, seed=0)
    assert not set(groups[fit_indices]) & set(groups[test_indices])
    assert count_groups(strata[test_indices], groups[test_indices], 2)[1] == 299


def test_group_is_one_trial_whatever_its_size():
    groups, ones = np.arange(4730) // 10, np.ones(4730, np.intp)
    rows = ValidationSet(np.zeros((4730, 1)), 0 * ones)
    risk_test = RiskTest(rows, groups, ones, ones > 0, rows.exact, np.array([4730]), 0.01, 0.95)
    # 473 trials allow one flip. As 4,730 trials they would allow 35.
    assert risk_test.test_flips(np.array([groups < 1, groups < 2]))[:, 0].tolist() == [True, False]
