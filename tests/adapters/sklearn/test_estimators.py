import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier
from scipy import sparse
from sklearn import ensemble as ens
from sklearn import tree
from sklearn._loss.loss import HalfSquaredError
from sklearn.base import clone
from sklearn.dummy import DummyClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV, TunedThresholdClassifierCV
from xgboost import XGBClassifier

import ede
from ede_adapters.sklearn import SklearnAdapter, nodes
from ede_core import read_model
from support.sklearn_cases import add_unseen_levels, assert_matches, generate_numeric_data, generate_orders

HAS_NATIVE_CATEGORIES = "categorical_features" in ens.RandomForestClassifier().get_params()
SHALLOW = tree.DecisionTreeClassifier(max_depth=3)

CLASSIFIERS = [
    tree.DecisionTreeClassifier(ccp_alpha=0.005),
    tree.ExtraTreeClassifier(max_leaf_nodes=20),
    ens.RandomForestClassifier(4),
    ens.RandomForestClassifier(5, max_depth=4, class_weight="balanced_subsample"),
    ens.ExtraTreesClassifier(6),
    ens.BaggingClassifier(SHALLOW, 6, max_features=3, bootstrap_features=True),
    ens.BaggingClassifier(n_estimators=6, max_samples=0.05),
    ens.AdaBoostClassifier(n_estimators=8, learning_rate=0.6),
    ens.AdaBoostClassifier(tree.DecisionTreeClassifier(), n_estimators=3),
    ens.GradientBoostingClassifier(n_estimators=5, subsample=0.7),
    ens.GradientBoostingClassifier(n_estimators=5, init="zero"),
    ens.GradientBoostingClassifier(n_estimators=5, init=DummyClassifier(strategy="uniform")),
    ens.GradientBoostingClassifier(n_estimators=40, learning_rate=1.0, n_iter_no_change=1),
    ens.HistGradientBoostingClassifier(max_iter=5, class_weight="balanced"),
]
REGRESSORS = [
    tree.DecisionTreeRegressor(max_depth=5),
    ens.RandomForestRegressor(4, criterion="poisson"),
    ens.ExtraTreesRegressor(4),
    ens.BaggingRegressor(n_estimators=4, max_features=2),
    *(ens.GradientBoostingRegressor(n_estimators=4, loss=loss) for loss in ("huber", "quantile")),
    *(
        ens.HistGradientBoostingRegressor(max_iter=4, loss=loss)
        for loss in ("squared_error", "absolute_error", "poisson", "gamma")
    ),
]


def fit_clone(model, X, y):
    return clone(model).set_params(random_state=0).fit(X, y)


def make_threshold_rows(model, X):
    """Return rows with one value at a threshold, or one float32 or float64 ULP from it."""
    trees = read_model(model).sequence
    splits = np.resize(np.flatnonzero(np.isfinite(trees.threshold)), len(X))
    blocks = [X]
    for dtype in (np.float32, np.float64):
        thresholds = trees.threshold[splits].astype(dtype)
        for values in (thresholds, np.nextafter(thresholds, -np.inf), np.nextafter(thresholds, np.inf)):
            blocks.append(X.copy())
            blocks[-1][np.arange(len(X)), trees.feature[splits]] = values
    return np.vstack(blocks)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("model", CLASSIFIERS, ids=repr)
def test_classifiers_match_on_their_thresholds(model, classes, tmp_path):
    X, y = generate_numeric_data(classes)
    model = fit_clone(model, X, np.array(["m", "z", "a"])[y])
    assert_matches(model, make_threshold_rows(model, generate_numeric_data(seed=1)[0]), tmp_path)


@pytest.mark.parametrize("model", REGRESSORS, ids=repr)
def test_regressors_match_on_their_thresholds(model, tmp_path):
    model = fit_clone(model, *generate_numeric_data(0))
    assert_matches(model, make_threshold_rows(model, generate_numeric_data(seed=1)[0]), tmp_path)


def test_multi_output_regressor_matches(tmp_path):
    X, y = generate_numeric_data(0)
    assert_matches(fit_clone(ens.RandomForestRegressor(3), X, np.c_[y, -X[:, 3]]), X, tmp_path)


def test_exponential_loss_doubles_the_margin(tmp_path):
    X, y = generate_numeric_data()
    assert_matches(
        fit_clone(ens.GradientBoostingClassifier(n_estimators=4, loss="exponential"), X, y), X, tmp_path
    )


@pytest.mark.parametrize(
    ("model", "label"),
    [
        (ens.GradientBoostingClassifier(n_estimators=2), 1),
        (ens.HistGradientBoostingClassifier(max_iter=2), 0),
    ],
)
def test_zero_margin_label_matches_framework(model, label, tmp_path):
    X = np.zeros((60, 1))
    assert assert_matches(fit_clone(model, X, np.arange(60) % 2), X, tmp_path).predict(X)[0] == label


@pytest.mark.parametrize("trained_with_missing", [True, False])
@pytest.mark.parametrize("model", [CLASSIFIERS[i] for i in (0, 2, 4, 5, -1)], ids=repr)
def test_missing_values_follow_node_default_direction(model, trained_with_missing, tmp_path):
    model = fit_clone(model, *generate_numeric_data(with_missing=trained_with_missing))
    assert_matches(model, generate_numeric_data(with_missing=True, seed=1)[0], tmp_path)


def test_histogram_boosting_accepts_infinity(tmp_path):
    X, y = generate_numeric_data(with_missing=True)
    model = fit_clone(CLASSIFIERS[-1], X, y)
    X[::3, 0], X[1::3, 1] = np.inf, -np.inf
    assert_matches(model, X, tmp_path)


@pytest.mark.parametrize(("index", "value"), [(7, np.nan), (9, np.nan), (2, np.inf), (2, 1e39)])
def test_values_that_the_framework_refuses_are_refused(index, value):
    X, y = generate_numeric_data()
    predictor = ede.convert(fit_clone(CLASSIFIERS[index], X, y))
    X[5, 2] = value
    with pytest.raises(ede.InputError, match="row 5, column 2"):
        predictor.predict(X)


def test_absent_sparse_entries_are_zeros(tmp_path):
    X, y = generate_numeric_data(with_missing=True)
    X = sparse.csr_array(np.nan_to_num(X))
    assert_matches(fit_clone(CLASSIFIERS[2], X, y), X, tmp_path)


@pytest.mark.parametrize("count", [3, 9])
@pytest.mark.parametrize("model", [CLASSIFIERS[2], CLASSIFIERS[5]], ids=repr)
def test_n_estimators_changed_after_fitting(model, count, tmp_path):
    X, y = generate_numeric_data()
    assert_matches(fit_clone(model, X, y).set_params(n_estimators=count), X, tmp_path)


CATEGORICAL = [ens.HistGradientBoostingClassifier(max_iter=6, categorical_features=[1, 3])]
CATEGORICAL_MEMBERS = []
if HAS_NATIVE_CATEGORIES:
    member = tree.DecisionTreeClassifier(max_depth=2, categorical_features=[1, 3])
    CATEGORICAL_MEMBERS = [ens.AdaBoostClassifier(member, n_estimators=4), ens.BaggingClassifier(member, 3)]
    CATEGORICAL += [
        tree.DecisionTreeClassifier(categorical_features=[1, 3]),
        tree.ExtraTreeRegressor(categorical_features=[1, 3]),
        ens.RandomForestClassifier(5, categorical_features=[1, 3]),
        ens.ExtraTreesClassifier(5, categorical_features=[1, 3]),
    ]


@pytest.mark.parametrize("missing", [np.nan, None])
@pytest.mark.parametrize("model", CATEGORICAL, ids=repr)
def test_native_categories_match_by_value(model, missing, tmp_path):
    def select_columns(table):
        city = table.city.astype(object).where(table.city.notna(), missing)
        return table.assign(city=city, floor=table.floor / 2)[["price", "city", "weight", "floor"]]

    table, y = generate_orders()
    assert_matches(
        fit_clone(model, select_columns(table), y),
        select_columns(add_unseen_levels(generate_orders(seed=1)[0])),
        tmp_path,
    )


@pytest.mark.parametrize("model", CATEGORICAL + CATEGORICAL_MEMBERS, ids=repr)
def test_categories_beyond_one_bitset_word(model, tmp_path):
    X, y = generate_numeric_data(rows=1500)
    X[:, 1], X[:, 3] = np.arange(len(X)) % 70, np.arange(len(X)) % 3
    assert_matches(fit_clone(model, X, y | (X[:, 1] % 4 == 1)), X, tmp_path)


def test_none_and_nan_as_two_categories_are_refused():
    X = pd.DataFrame({"kind": pd.Series(["a", None, np.nan] * 20, dtype=object)})
    model = ens.HistGradientBoostingClassifier(max_iter=1, categorical_features=[0]).fit(X, [0, 1] * 30)
    with pytest.raises(ede.ModelError, match="'kind' was trained with both None and NaN"):
        read_model(model)


@pytest.mark.parametrize("pos_label", [None, "no", "yes"])
@pytest.mark.parametrize(
    ("model", "method", "threshold"),
    [
        (ens.RandomForestClassifier(10), "auto", 0.1),
        (ens.RandomForestClassifier(10), "auto", 0.7),
        (ens.RandomForestClassifier(10), "auto", "auto"),
        (ens.GradientBoostingClassifier(n_estimators=5), "predict_proba", 0.4),
        (ens.GradientBoostingClassifier(n_estimators=5), "decision_function", 0.3),
        (ens.AdaBoostClassifier(n_estimators=5), "decision_function", "auto"),
        (LGBMClassifier(n_estimators=5, verbose=-1), "auto", 0.4),
    ],
)
def test_fixed_threshold_matches_including_ties(model, method, threshold, pos_label, tmp_path):
    X, y = generate_numeric_data()
    inner = FrozenEstimator(fit_clone(model, X, np.array(["no", "yes"])[y]))
    wrapper = FixedThresholdClassifier(
        inner, threshold=threshold, pos_label=pos_label, response_method=method
    )
    assert_matches(wrapper, generate_numeric_data(seed=1)[0], tmp_path)


def test_tuned_threshold_matches(tmp_path):
    X, y = generate_numeric_data()
    model = TunedThresholdClassifierCV(XGBClassifier(n_estimators=4, n_jobs=1), scoring="recall", cv=2).fit(
        X, y
    )
    assert (model.predict(X) != model.estimator_.predict(X)).any()
    assert_matches(model, X, tmp_path)


def test_search_converts_best_estimator(tmp_path):
    X, y = generate_numeric_data()
    search = GridSearchCV(ens.RandomForestClassifier(3, random_state=0), {"max_depth": [1, 4]}, cv=2)
    assert_matches(search.fit(X, y), X, tmp_path)
    with pytest.raises(ede.ModelError, match="refit=True"):
        read_model(clone(search).set_params(refit=False).fit(X, y))


class PlainSubclass(ens.RandomForestClassifier):
    pass


class InvertedForest(ens.RandomForestClassifier):
    def predict_proba(self, X):
        return 1 - super().predict_proba(X)


class CustomLoss(HalfSquaredError):
    pass


def test_subclass_without_overrides_is_converted(tmp_path):
    X, y = generate_numeric_data()
    assert_matches(PlainSubclass(3).fit(X, y), X, tmp_path)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (InvertedForest(2), "InvertedForest overrides predict_proba"),
        (ens.AdaBoostRegressor(n_estimators=2), "weighted median"),
        (ens.AdaBoostClassifier(ens.RandomForestClassifier(2), n_estimators=2), "made of RandomForest"),
        (ens.AdaBoostClassifier(LogisticRegression(), n_estimators=2), "made of LogisticRegression"),
        (ens.GradientBoostingClassifier(n_estimators=2, init=SHALLOW), "init=DecisionTreeClassifier"),
        (ens.HistGradientBoostingRegressor(max_iter=2, loss=CustomLoss()), "CustomLoss"),
    ],
)
def test_unsupported_models_are_refused_by_name(model, message):
    with pytest.raises(ede.ModelError, match=message):
        read_model(clone(model).fit(*generate_numeric_data()))


def test_unfitted_and_multi_label_models_are_refused():
    X, y = generate_numeric_data()
    with pytest.raises(ede.ModelError, match="not fitted"):
        read_model(ens.RandomForestClassifier())
    with pytest.raises(ede.ModelError, match="2 labels per row"):
        read_model(ens.RandomForestClassifier(2).fit(X, np.c_[y, 1 - y]))


def test_unknown_node_field_is_refused(monkeypatch):
    monkeypatch.setattr(nodes, "_FIELDS", nodes._FIELDS - {"missing_go_to_left"})
    with pytest.raises(ede.ModelError, match="unknown node fields: 'missing_go_to_left'"):
        read_model(fit_clone(SHALLOW, *generate_numeric_data()))


def test_leaves_keep_their_training_counts():
    counts = read_model(
        fit_clone(ens.ExtraTreesClassifier(3), *generate_numeric_data(rows=50))
    ).sequence.leaf_counts
    assert counts.sum() == 3 * 50


def test_other_libraries_estimators_are_not_recognised():
    assert not SklearnAdapter().recognises(LGBMClassifier())
    assert not SklearnAdapter().recognises(XGBClassifier())


def test_recognising_imports_no_framework():
    code = (
        "import sys; from ede_adapters.sklearn import SklearnAdapter; "
        "sys.exit(SklearnAdapter().recognises(object()) or 'sklearn' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
