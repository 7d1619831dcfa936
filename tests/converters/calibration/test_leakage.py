from functools import cache

import lightgbm
import numpy as np
import pytest
import xgboost
from sklearn import ensemble
from sklearn.datasets import make_blobs, make_classification
from sklearn.model_selection import train_test_split

from ede_converters.calibration.leakage import refuse_training_rows
from ede_core import InputError, read_model
from ede_core.composite_builder import average_models
from ede_engine import compile_stages

X, Y = make_classification(6000, 10, n_informative=6, flip_y=0.05, random_state=0)
MODELS = {
    "lightgbm": lambda: lightgbm.LGBMClassifier(n_estimators=30, n_jobs=1, verbose=-1),
    "xgboost": lambda: xgboost.XGBClassifier(n_estimators=5, n_jobs=1),
    "forest": lambda: ensemble.RandomForestClassifier(15, random_state=0),
    "histgb": lambda: ensemble.HistGradientBoostingClassifier(
        max_iter=20, early_stopping=True, random_state=0
    ),
    "stumps": lambda: ensemble.AdaBoostClassifier(n_estimators=30, random_state=0),
}


def fit_trees(name, features, labels):
    return compile_stages(read_model(MODELS[name]().fit(features, labels)).sequence)


@cache
def get_trained_trees(name):
    return fit_trees(name, X[:2000], Y[:2000])


@pytest.mark.parametrize("name", MODELS)
def test_training_rows_are_refused_in_any_order(name):
    with pytest.raises(InputError, match=r"trained on.*need no labels"):
        refuse_training_rows(
            get_trained_trees(name), X[:2000][::-1].astype(np.float32 if name != "lightgbm" else float)
        )


@pytest.mark.parametrize("rows", [slice(1500), slice(2700)], ids=["most of them", "the whole data set"])
def test_large_overlap_is_refused(rows):
    with pytest.raises(InputError, match="trained on"):
        refuse_training_rows(get_trained_trees("lightgbm"), X[rows])


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("count", [1, 30, 600, 2000, 4000])
def test_new_rows_are_accepted(name, count):
    assert refuse_training_rows(get_trained_trees(name), X[2000 : 2000 + count]) is None


@pytest.mark.parametrize("name", ["lightgbm", "forest"])
def test_stratified_split_of_separable_classes_is_accepted(name):
    features, labels = make_blobs(1200, 2, centers=[[9 * c, 0] for c in range(12)], random_state=0)
    train, new, y, _ = train_test_split(features, labels, test_size=0.5, stratify=labels, random_state=0)
    assert refuse_training_rows(fit_trees(name, train, y), new) is None


@pytest.mark.parametrize("count", [700, 5000])
def test_rows_on_another_grid_are_accepted(count):
    line = np.linspace(0, 1, 2000)[:, None]
    trees = fit_trees("lightgbm", line, np.random.default_rng(0).random(2000) < line[:, 0])
    assert refuse_training_rows(trees, np.linspace(0, 1, count)[:, None]) is None


@pytest.mark.parametrize("forest_class", [ensemble.ExtraTreesClassifier, ensemble.RandomForestClassifier])
@pytest.mark.parametrize(("training_count", "new_count"), [(1600, 400), (800, 200), (1200, 800)])
def test_partial_overlap_with_a_forest_is_refused(forest_class, training_count, new_count):
    trees = compile_stages(read_model(forest_class(30, random_state=0).fit(X[:2000], Y[:2000])).sequence)
    with pytest.raises(InputError, match="trained on"):
        refuse_training_rows(trees, X[2000 - training_count : 2000 + new_count])


@pytest.mark.parametrize("feature_count", [1, 2, 3])
def test_new_rows_are_accepted_by_low_dimensional_forest_of_noise(feature_count):
    rng = np.random.default_rng(0)
    train, new = rng.normal(size=(2, 5000, feature_count))
    forest = ensemble.RandomForestClassifier(5, bootstrap=False, random_state=0).fit(
        train, rng.random(5000) < 0.5
    )
    assert refuse_training_rows(compile_stages(read_model(forest).sequence), new) is None


def test_training_rows_of_one_member_are_refused():
    composite = compile_stages(
        average_models([get_trained_trees("forest"), fit_trees("forest", X[2000:4000], Y[2000:4000])])
    )
    assert refuse_training_rows(composite, X[4000:]) is None
    with pytest.raises(InputError, match="trained on"):
        refuse_training_rows(composite, X[2000:4000])
