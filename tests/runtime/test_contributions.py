import tracemalloc
from dataclasses import replace
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse
from sklearn import ensemble
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC

import ede
from ede_core import Head
from ede_core.composite_builder import average_models
from support.covers import assert_contributions_close, generate_covered_trees

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(400, 5)), columns=["age", "debt", "income", "tenure", "visits"])
VALUES = (X.age - 2 * X.debt + X.income * X.tenure).to_numpy()
TWO_CLASSES = np.where(VALUES > 0, "good", "bad")
THREE_CLASSES = np.array(["low", "mid", "top"])[np.digitize(VALUES, [-1, 1])]


def make_booster(model_class=lightgbm.LGBMClassifier, **settings):
    return model_class(**{"n_estimators": 8, "n_jobs": 1, "verbose": -1} | settings)


def make_forest():
    return ensemble.RandomForestClassifier(3, max_depth=5, random_state=0)


def compute_contributions(model, rows=X):
    return ede.convert(model).predict_contributions(rows)


@pytest.fixture(scope="module")
def predictor():
    return ede.convert(make_booster().fit(X, TWO_CLASSES))


@pytest.mark.parametrize(
    "make_container",
    [
        np.asfortranarray,
        sparse.csr_matrix,
        pl.from_pandas,
        pa.Table.from_pandas,
        lambda frame: frame[frame.columns[::-1]].assign(extra="text"),
        lambda frame: frame.to_dict("records"),
    ],
)
def test_every_container_gives_the_same_values(predictor, make_container):
    expected = predictor.predict_contributions(X.to_numpy())
    np.testing.assert_array_equal(predictor.predict_contributions(make_container(X)), expected)


def test_empty_batch_keeps_the_shapes(predictor):
    assert predictor.predict_contributions(X[:0]).shape == (0, 6)
    assert predictor.predict_reasons(X[:0]).columns.shape == (0, 4)


@pytest.mark.parametrize("row_count", [20, 3001])
def test_thread_count_does_not_change_values(row_count):
    trees, rows = generate_covered_trees(0, trees=200, leaves=30), RNG.normal(size=(row_count, 5))
    first, second = (ede.convert(trees, threads=threads).predict_contributions(rows) for threads in (1, 3))
    np.testing.assert_array_equal(first, second)


def test_reasons_do_not_hold_all_contributions_in_memory():
    predictor = ede.convert(generate_covered_trees(0, features=200, outputs=10), threads=1)
    rows = np.zeros((10_000, 200), np.float32)
    predictor.predict_reasons(rows[:20])
    tracemalloc.start()
    predictor.predict_reasons(rows)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 40e6  # all contributions take 160 MB


def test_encoded_features_add_up_under_their_source_columns(tmp_path):
    table = X[["age", "debt"]].assign(city=np.array(list("abc"))[np.digitize(X.income, [-0.5, 0.5])])
    encoder = make_column_transformer((OneHotEncoder(), ["city"]), (StandardScaler(), ["debt", "age"]))
    pipeline = make_pipeline(encoder, make_booster(lightgbm.LGBMRegressor)).fit(table, VALUES + 3 * X.income)
    by_feature = pipeline[-1].booster_.predict(encoder.transform(table), pred_contrib=True).T
    expected = [by_feature[4], by_feature[3], by_feature[:3].sum(axis=0), by_feature[5]]
    ede.convert(pipeline).save(tmp_path / "model.ede")
    assert_contributions_close(
        ede.load(tmp_path / "model.ede").predict_contributions(table), np.column_stack(expected)
    )


@pytest.mark.parametrize("y", [TWO_CLASSES, THREE_CLASSES], ids=["binary", "multiclass"])
def test_average_gives_the_weighted_mean_of_its_members(y):
    models = [make_booster().fit(X, y), ensemble.GradientBoostingClassifier(n_estimators=4).fit(X, y)]
    expected = np.average([compute_contributions(model) for model in models], axis=0, weights=[3, 1])
    assert_contributions_close(ede.convert(models, weights=[3, 1]).predict_contributions(X), expected)


def test_average_of_a_booster_and_a_forest_uses_the_forests_second_class():
    booster, forest = make_booster().fit(X, TWO_CLASSES), make_forest().fit(X, TWO_CLASSES)
    expected = (compute_contributions(booster) + compute_contributions(forest)[:, 1]) / 2
    assert_contributions_close(compute_contributions([booster, forest]), expected)


def test_members_keep_their_own_rule_for_negative_category_codes():
    members = [replace(generate_covered_trees(seed, codes=3), head=Head((0.0,))) for seed in (0, 1)]
    assert members[0].lowest_code != members[1].lowest_code
    rows = np.full((20, 5), -0.5)
    expected = np.mean([compute_contributions(member, rows) for member in members], axis=0)
    assert_contributions_close(compute_contributions(average_models(members), rows), expected)


@pytest.mark.parametrize("make_model", [make_booster, make_forest])
@pytest.mark.parametrize("y", [TWO_CLASSES, THREE_CLASSES], ids=["binary", "multiclass"])
def test_calibrated_model_gives_the_mean_of_its_uncalibrated_members(make_model, y):
    model = CalibratedClassifierCV(make_model(), cv=2).fit(X, y)
    expected = np.mean(
        [compute_contributions(fold.estimator) for fold in model.calibrated_classifiers_], axis=0
    )
    assert_contributions_close(compute_contributions(model), expected)


def test_one_vs_rest_has_one_output_for_each_member():
    model = OneVsRestClassifier(make_forest()).fit(X, THREE_CLASSES)
    expected = np.stack([compute_contributions(member)[:, 1] for member in model.estimators_], axis=1)
    assert_contributions_close(compute_contributions(model), expected)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (make_pipeline(PCA(2), make_booster()), "combines the columns 'age'.*without that step"),
        (LogisticRegression(), "linear leaves or linear models.*constant leaves"),
        (ensemble.VotingClassifier([("a", make_forest()), ("b", make_booster())]), "hard vote.*each member"),
        (ensemble.StackingClassifier([("a", make_forest())], cv=2), "stack.*each member"),
        (SVC(), "trees only"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_undefined_contributions_name_the_cause_and_remedy(model, message):
    predictor = ede.convert(model.fit(X, TWO_CLASSES))
    for method in (predictor.predict_contributions, predictor.predict_reasons):
        with pytest.raises(ede.ModelError, match=message):
            method(X)


def test_version_1_file_asks_for_a_new_conversion():
    predictor = ede.load(Path(__file__).parents[1] / "version_1" / "lightgbm-ranked.ede")
    with pytest.raises(ede.ModelError, match=r"version 1 .* convert the original model again"):
        predictor.predict_contributions(X)


def assert_reasons_are_largest(reasons, scores, count):
    order = np.argsort(-scores, axis=1, kind="stable")[:, :count]
    np.testing.assert_array_equal(reasons.columns, X.columns.to_numpy()[order])
    np.testing.assert_array_equal(reasons.contributions, np.take_along_axis(scores, order, axis=1))


@pytest.mark.parametrize("label", [None, "bad", "good"])
def test_binary_reasons_push_towards_the_label(predictor, label):
    signs = np.where(np.broadcast_to(label or predictor.predict(X), len(X)) == "good", 1, -1)
    scores = predictor.predict_contributions(X)[:, :-1] * signs[:, None]
    assert_reasons_are_largest(predictor.predict_reasons(X, label=label), scores, 4)


def test_reasons_follow_the_label_of_a_custom_threshold():
    predictor = ede.convert(make_booster().fit(X, TWO_CLASSES), threshold=0.99)
    scores = -predictor.predict_contributions(X)[:, :-1]
    assert_reasons_are_largest(predictor.predict_reasons(X, 2), scores, 2)


@pytest.mark.parametrize("label", [None, "mid"])
def test_multiclass_reasons_explain_the_margin_of_the_label(label):
    predictor = ede.convert(make_booster().fit(X, THREE_CLASSES))
    indices = np.searchsorted(predictor.classes_, label or predictor.predict(X))
    scores = predictor.predict_contributions(X)[np.arange(len(X)), indices, :-1]
    assert_reasons_are_largest(predictor.predict_reasons(X, 3, label), scores, 3)


def test_regressor_reasons_push_from_the_expected_value_towards_the_prediction():
    predictor = ede.convert(make_booster(lightgbm.LGBMRegressor).fit(X.to_numpy(), VALUES))
    contributions, reasons = (
        predictor.predict_contributions(X.to_numpy()),
        predictor.predict_reasons(X.to_numpy(), 1),
    )
    is_above, values = predictor.predict(X.to_numpy()) > contributions[:, -1], contributions[:, :-1]
    np.testing.assert_array_equal(
        reasons.columns[:, 0], np.where(is_above, values.argmax(1), values.argmin(1))
    )
    np.testing.assert_array_equal(
        reasons.contributions[:, 0], np.where(is_above, values.max(1), values.min(1))
    )
    with pytest.raises(ede.InputError, match="a regressor has no labels"):
        predictor.predict_reasons(X.to_numpy(), label=1)


def test_multi_output_reasons_need_an_output_index():
    model = ensemble.RandomForestRegressor(2, max_depth=3, random_state=0).fit(X, X[["age", "visits"]])
    predictor = ede.convert(model)
    assert pd.Series(predictor.predict_reasons(X, 1, label=1).columns[:, 0]).mode()[0] == "visits"
    with pytest.raises(ede.InputError, match="output indices: 0"):
        predictor.predict_reasons(X)


def test_reason_count_is_limited_to_the_column_count(predictor):
    assert predictor.predict_reasons(X, 9).contributions.shape == (len(X), 5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"count": 0}, "count must be"), ({"count": 2.5}, "count must be"), ({"label": 1}, "'bad'.*'good'")],
)
def test_invalid_reason_arguments_are_refused(predictor, arguments, message):
    with pytest.raises(ede.InputError, match=message):
        predictor.predict_reasons(X, **arguments)
