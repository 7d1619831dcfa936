import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone, is_classifier
from sklearn.ensemble import GradientBoostingClassifier, HistGradientBoostingRegressor, RandomForestClassifier
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import get_scorer
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils.estimator_checks import estimator_checks_generator

import ede
from ede.integrations.sklearn import EarlyExitClassifier
from support.sklearn_cases import generate_numeric_data

X, y = generate_numeric_data(rows=1000, seed=1)


@pytest.fixture(scope="module")
def forest():
    return RandomForestClassifier(120, max_depth=6, random_state=0).fit(*generate_numeric_data())


@pytest.fixture(scope="module")
def classifier(forest):
    return EarlyExitClassifier(forest, tolerance=0.05, guard=False).fit(X)


def test_fit_calibrates_without_labels(classifier, forest):
    test_rows = generate_numeric_data(seed=2)[0]
    assert is_classifier(classifier) and classifier.n_features_in_ == 4
    assert classifier.predictor_.evaluate(test_rows).stages.mean() < 80
    assert (classifier.predict(test_rows) != forest.predict(test_rows)).mean() < 0.1


def test_clone_shares_model_and_drops_calibration(classifier, forest):
    cloned = clone(classifier)
    assert cloned.estimator is forest and cloned.tolerance == 0.05
    with pytest.raises(NotFittedError):
        cloned.predict(X)
    with pytest.raises(ede.InputError, match="estimator__max_depth"):
        cloned.set_params(estimator__max_depth=1)


@pytest.mark.parametrize("scoring", ["roc_auc", "neg_log_loss"])
def test_scorers_use_full_model(classifier, forest, scoring):
    assert get_scorer(scoring)(classifier, X, y) == pytest.approx(get_scorer(scoring)(forest, X, y))


def test_cross_validation_and_search_do_not_retrain(forest):
    lossless = EarlyExitClassifier(forest, tolerance=0)
    expected = cross_val_score(FrozenEstimator(forest), X, y, cv=2)
    assert cross_val_score(lossless, X, y, cv=2).tolist() == expected.tolist()
    assert GridSearchCV(lossless, {"seed": [1]}, cv=2).fit(X, y).best_score_ == expected.mean()


def test_works_as_final_pipeline_step():
    trained = make_pipeline(StandardScaler(), RandomForestClassifier(5, random_state=0)).fit(
        *generate_numeric_data()
    )
    model = make_pipeline(FrozenEstimator(trained[0]), EarlyExitClassifier(trained[1], tolerance=0))
    assert clone(model).fit(X, y).predict(X).tolist() == trained.predict(X).tolist()


def test_pickle_round_trip(classifier):
    assert pickle.loads(pickle.dumps(classifier)).predict(X).tolist() == classifier.predict(X).tolist()


def test_reordered_columns_are_refused_for_unnamed_model(forest):
    table = pd.DataFrame(X, columns=list("abcd"))
    classifier = EarlyExitClassifier(forest, tolerance=0).fit(table)
    assert classifier.feature_names_in_.tolist() == list("abcd")
    with pytest.raises(ValueError, match="same order"):
        classifier.predict(table[list("badc")])


def test_regressor_requires_threshold():
    model = HistGradientBoostingRegressor(max_iter=5).fit(*generate_numeric_data(0))
    with pytest.raises(ede.InputError, match="threshold"):
        EarlyExitClassifier(model).fit(X)
    classifier = EarlyExitClassifier(model, threshold=1.0, tolerance=0).fit(X)
    np.testing.assert_array_equal(classifier.predict(X), model.predict(X) > 1)
    assert not hasattr(classifier, "predict_proba")


@pytest.mark.parametrize(
    "model",
    [
        SVC(),
        RandomForestClassifier(3),
        make_pipeline(StandardScaler(), GradientBoostingClassifier(n_estimators=3)),
    ],
    ids=["svm", "forest", "pipeline"],
)
def test_classifier_has_only_the_methods_of_its_model(model):
    classifier = EarlyExitClassifier(model.fit(X[:100], y[:100]), tolerance=0)
    for state in (classifier, clone(classifier).fit(X[100:200])):
        for method in ("predict_proba", "decision_function"):
            assert hasattr(state, method) == hasattr(model, method)


class PrefittedForCheck(EarlyExitClassifier):
    """The checks choose their own data, so `fit` first supplies a fitted model that takes it."""

    def fit(self, X, y=None):
        model = DecisionTreeClassifier(random_state=0)
        try:
            model.fit(X.toarray() if hasattr(X, "toarray") else X, y)
        except TypeError, ValueError:  # the wrapper itself must reject or accept such input
            shape = getattr(X, "shape", None) or np.asarray(X).shape
            width = max(shape[1], 1) if len(shape) == 2 else 2
            model.fit(np.arange(2 * width).reshape(2, width), [0, 1])
        unfitted, self.estimator = self.estimator, model
        try:
            return super().fit(X, y)
        finally:
            self.estimator = unfitted


INAPPLICABLE_CHECKS = {
    "check_classifiers_regression_target": "fit ignores y",
    "check_supervised_y_2d": "fit ignores y",
    "check_supervised_y_no_nan": "fit ignores y",
    "check_classifiers_one_label": "the prefitted model must have two classes",
    "check_fit2d_1sample": "the prefitted model must have two classes",
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("estimator", "check"),
    [
        pytest.param(estimator, check, id=check.func.__name__)
        for estimator, check in estimator_checks_generator(PrefittedForCheck(None, tolerance=0))
        if check.func.__name__ not in INAPPLICABLE_CHECKS
    ],
)
def test_estimator_check_passes(estimator, check):
    check(estimator)
