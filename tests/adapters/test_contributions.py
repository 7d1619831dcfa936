"""SHAP values from a saved file against each framework's own, and the shap package's for scikit-learn."""

import lightgbm
import numpy as np
import pandas as pd
import pytest
import shap
import treelite
import xgboost
from sklearn import ensemble, tree

import ede
from support.covers import assert_contributions_close


def generate_table(class_count, *, categories=True, missing=True):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(600, 5)), columns=list("abcde"))
    codes = rng.integers(12, size=len(table))
    y = (table.a * table.b + np.sin(3 * table.c) + codes % 3 + rng.normal(0, 0.3, len(table))).to_numpy()
    if missing:
        table = table.mask(rng.random(table.shape) < 0.1)
    if categories:
        table["kind"] = pd.Categorical(codes)
    return table, pd.qcut(y, class_count, labels=False) if class_count else y


@pytest.fixture
def assert_matches(tmp_path):
    def compare(model, X, expected):
        ede.convert(model).save(tmp_path / "model.ede")
        predictor = ede.load(tmp_path / "model.ede")
        actual = predictor.predict_contributions(X)
        assert_contributions_close(actual, expected)
        assert_contributions_close(predictor.predict_contributions(X[:3]), expected[:3])
        margins = predictor.decision_function(X)
        np.testing.assert_allclose(actual.sum(axis=-1), margins, rtol=0, atol=1e-5 * np.abs(margins).max())

    return compare


@pytest.mark.parametrize(
    ("class_count", "settings"),
    [
        (0, {}),
        (2, {"num_leaves": 100, "min_child_samples": 2}),
        (3, {}),
        (2, {"boosting_type": "dart"}),
        (2, {"zero_as_missing": True, "subsample": 0.5, "subsample_freq": 1}),
        (0, {"boosting_type": "rf", "subsample": 0.5, "subsample_freq": 1}),
    ],
    ids=str,
)
def test_lightgbm(assert_matches, class_count, settings):
    X, y = generate_table(class_count)
    model_class = lightgbm.LGBMClassifier if class_count else lightgbm.LGBMRegressor
    model = model_class(n_estimators=10, min_data_per_group=5, n_jobs=1, verbose=-1, **settings).fit(X, y)
    expected = np.asarray(model.predict(X[:60], pred_contrib=True))
    assert_matches(model, X[:60], expected.reshape(60, 3, -1) if class_count == 3 else expected)


@pytest.mark.parametrize(
    ("class_count", "settings"),
    [
        (0, {}),
        (0, {"objective": "count:poisson"}),
        (2, {"max_depth": 40, "min_child_weight": 0}),
        (3, {"num_parallel_tree": 2, "subsample": 0.7}),
        (2, {"booster": "dart", "rate_drop": 0.3}),
        (0, {"tree_method": "exact", "gamma": 2.0}),
    ],
    ids=str,
)
def test_xgboost(assert_matches, class_count, settings):
    X, y = generate_table(class_count, categories="tree_method" not in settings)
    model_class = xgboost.XGBClassifier if class_count else xgboost.XGBRegressor
    model = model_class(n_estimators=10, enable_categorical=True, n_jobs=1, **settings).fit(X, abs(y))
    expected = model.get_booster().predict(
        xgboost.DMatrix(X[:60], enable_categorical=True), pred_contribs=True
    )
    assert_matches(model, X[:60], expected)


def test_treelite_keeps_the_covers_of_its_source(assert_matches):
    X, y = generate_table(2, categories=False)
    X = X.to_numpy()
    booster = xgboost.XGBClassifier(n_estimators=10, n_jobs=1).fit(X, y).get_booster()
    expected = booster.predict(xgboost.DMatrix(X[:60]), pred_contribs=True)
    assert_matches(treelite.frontend.from_xgboost(booster), X[:60], expected)


@pytest.mark.parametrize(
    ("class_count", "model"),
    [
        (0, tree.DecisionTreeRegressor()),
        (2, ensemble.RandomForestClassifier(5)),
        (4, ensemble.RandomForestClassifier(5, class_weight="balanced")),
        (0, ensemble.ExtraTreesRegressor(3)),
        (2, ensemble.GradientBoostingClassifier(n_estimators=10, subsample=0.5)),
        (0, ensemble.GradientBoostingRegressor(n_estimators=10)),
        (3, ensemble.HistGradientBoostingClassifier(max_iter=5)),
        (0, ensemble.HistGradientBoostingRegressor(max_iter=10)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_sklearn(assert_matches, class_count, model):
    X, y = generate_table(
        class_count, categories=False, missing=model.__sklearn_tags__().input_tags.allow_nan
    )
    model.set_params(random_state=0).fit(X, y, sample_weight=np.random.default_rng(0).uniform(0.5, 2, len(y)))
    explanation = shap.TreeExplainer(model)(X[:60])
    base_values = explanation.base_values.reshape(60, 1, *explanation.values.shape[2:])
    assert_matches(model, X[:60], np.moveaxis(np.hstack([explanation.values, base_values]), 1, -1))
