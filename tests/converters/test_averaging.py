"""`convert` of a list gives the weighted mean of its models, each verified against its own framework."""

from dataclasses import replace

import numpy as np
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.ensemble import HistGradientBoostingClassifier, IsolationForest, RandomForestRegressor
from sklearn.svm import SVC
from xgboost import XGBClassifier

import ede
from ede.integrations.sklearn import EarlyExitClassifier
from ede_core import read_model
from support.sklearn_cases import generate_numeric_data, generate_orders

X, Y = generate_numeric_data()


def fit_lightgbm(X=X, y=Y):
    return LGBMClassifier(n_estimators=30, num_leaves=6, verbose=-1, n_jobs=1).fit(X, y)


def test_classifiers_of_three_frameworks_are_averaged_on_a_table(tmp_path):
    def load_table(seed):
        table, labels = generate_orders(seed=seed)
        table = table.drop(columns=["id", "day"]).rename(columns={"price": "net price"})
        return table.astype({"city": "category"}), labels

    (table, labels), rows = load_table(0), load_table(1)[0]
    narrow = ["city", "net price"]
    models = [
        fit_lightgbm(table, labels),
        XGBClassifier(n_estimators=8, n_jobs=1, enable_categorical=True).fit(table, labels),
        HistGradientBoostingClassifier(max_iter=8).fit(table[narrow], labels),
    ]
    models[1].save_model(tmp_path / "xgboost.json")
    predictor = ede.convert([models[0], tmp_path / "xgboost.json", models[2]], rows, weights=[3, 2, 1])
    for index in range(3):
        assert any(str(index) in note.partition(": Matches")[0] for note in predictor.report.notes)
    predictor.save(tmp_path / "mean.ede")
    predictor = ede.load(tmp_path / "mean.ede")
    probabilities = [model.predict_proba(rows) for model in models[:2]] + [
        models[2].predict_proba(rows[narrow])
    ]
    expected = np.average(probabilities, axis=0, weights=[3, 2, 1])
    np.testing.assert_allclose(predictor.predict_proba(rows), expected, atol=1e-7)
    assert predictor.predict(rows, exact=True).tolist() == expected.argmax(axis=1).tolist()


def test_regressors_are_averaged_and_can_be_thresholded():
    X, y = generate_numeric_data(0)
    models = (
        LGBMRegressor(n_estimators=5, verbose=-1).fit(X, y),
        RandomForestRegressor(3, random_state=0).fit(X, y),
    )
    expected = np.mean([model.predict(X) for model in models], axis=0)
    np.testing.assert_allclose(ede.convert(models).predict(X), expected, atol=1e-12)
    assert ede.convert(models, threshold=0.9).predict(X).tolist() == (expected > 0.9).tolist()


def test_member_that_differs_from_its_framework_is_refused():
    reading = read_model(fit_lightgbm())
    shifted = replace(reading.sequence, leaf_values=reading.sequence.leaf_values + 1e-3)
    with pytest.raises(ede.ModelError, match="cannot be matched"):
        ede.convert([reading, replace(reading, sequence=shifted)])


def test_option_applies_to_the_members_that_accept_it():
    booster = XGBClassifier(n_estimators=8, n_jobs=1).fit(X, Y).get_booster()
    assert ede.convert([fit_lightgbm(), booster], iterations=3).n_stages == 33
    with pytest.raises(ede.InputError, match="'iterations' does not apply"):
        ede.convert([fit_lightgbm()], iterations=3)


@pytest.mark.parametrize("weights", [[1], [1, 2, 3], [1, -1], [0, 0], [1, np.nan], [1, np.inf], "ab", 2])
def test_invalid_weights_are_refused(weights):
    with pytest.raises(ede.InputError, match="weights"):
        ede.convert(["first.txt", "second.txt"], weights=weights)


def test_empty_list_and_weights_without_a_list_are_refused():
    with pytest.raises(ede.InputError, match="empty"):
        ede.convert([])
    with pytest.raises(ede.InputError, match="weights applies to a list"):
        ede.convert("model.txt", weights=[1])


@pytest.mark.parametrize(
    ("fit_other", "message"),
    [
        (lambda: fit_lightgbm(X, Y + 1), "model 1 has the classes 1, 2"),
        (lambda: RandomForestRegressor(2).fit(X, Y), "model 1 has the classes none"),
        (lambda: fit_lightgbm(X[:, :3]), "3 unnamed columns"),
        (lambda: SVC().fit(X, Y), "model 1 .* no probabilities"),
        (lambda: IsolationForest(n_estimators=2).fit(X), "model 1 .* no probabilities"),
        (object, "model 1: builtins.object is not a model"),
    ],
)
def test_incompatible_members_are_refused(fit_other, message):
    with pytest.raises(ede.ModelError, match=message):
        ede.convert([fit_lightgbm(), fit_other()])


def test_early_exit_classifier_takes_a_list():
    models, rows = [fit_lightgbm(), fit_lightgbm(X[::2], Y[::2])], generate_numeric_data(seed=1)[0]
    classifier = EarlyExitClassifier(models, weights=[3, 1]).fit(rows)
    expected = 0.75 * models[0].predict_proba(rows) + 0.25 * models[1].predict_proba(rows)
    np.testing.assert_allclose(classifier.predict_proba(rows), expected, atol=1e-12)
    assert ((classifier.decision_function(rows) > 0) == (expected[:, 1] > 0.5)).all()


def test_early_exit_classifier_offers_an_anomaly_detectors_methods():
    detector = IsolationForest(n_estimators=10, random_state=0).fit(X)
    classifier = EarlyExitClassifier(detector).fit(generate_numeric_data(seed=1)[0])
    assert not hasattr(classifier, "predict_proba")
    np.testing.assert_allclose(classifier.score_samples(X), detector.score_samples(X))
    np.testing.assert_allclose(classifier.decision_function(X), detector.decision_function(X))
