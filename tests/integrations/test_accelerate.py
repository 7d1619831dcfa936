"""`ede.accelerate` against the estimators that it wraps."""

import pickle

import numpy as np
import polars as pl
import pytest
from lightgbm import Booster, LGBMClassifier, LGBMRegressor
from scipy import sparse
from sklearn.base import BaseEstimator, TransformerMixin, clone, is_classifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.ensemble import GradientBoostingClassifier, IsolationForest, StackingClassifier, VotingClassifier
from sklearn.impute import SimpleImputer
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputRegressor
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.svm import SVC
from xgboost import XGBClassifier

import ede
from support.sklearn_cases import add_unseen_levels, generate_numeric_data, generate_orders

X, Y = generate_numeric_data()
NEW_X, NEW_Y = generate_numeric_data(seed=1)
LIGHTGBM = LGBMClassifier(n_estimators=5, n_jobs=1, verbose=-1)
BOOSTING = GradientBoostingClassifier(n_estimators=4, random_state=0)
METHODS = ("predict", "predict_proba", "predict_log_proba", "decision_function", "score_samples")


class AddProduct(TransformerMixin, BaseEstimator):
    def fit(self, X, y=None):
        self.is_fitted_ = True
        return self

    def transform(self, X):
        if hasattr(X, "assign"):
            return X.assign(product=X.price * X.weight)
        return np.c_[X, X[:, 0] * X[:, 2]]


CUSTOM = make_pipeline(StandardScaler(copy=False), AddProduct(), StandardScaler(), BOOSTING)


def assert_same_methods(accelerated, model, X):
    for method in METHODS:
        assert hasattr(accelerated, method) == hasattr(model, method)
        if hasattr(model, method):
            expected = getattr(model, method)(X.copy())
            np.testing.assert_allclose(getattr(accelerated, method)(X.copy()), expected, 1e-5, 1e-6)


@pytest.mark.parametrize(
    ("model", "predictor_count"),
    [
        (BOOSTING, 1),
        (CUSTOM, 1),
        (make_pipeline(AddProduct(), LGBMRegressor(n_estimators=5, n_jobs=1, verbose=-1)), 1),
        (GridSearchCV(CUSTOM, {"gradientboostingclassifier__max_depth": [2]}, cv=2, scoring="roc_auc"), 1),
        (CalibratedClassifierCV(CUSTOM, cv=2), 2),
        (make_pipeline(AddProduct(), IsolationForest(n_estimators=3)), 1),
        (FixedThresholdClassifier(CUSTOM, threshold=0.4), 1),
        (VotingClassifier([("a", LIGHTGBM), ("b", KNeighborsClassifier())], voting="soft"), 1),
        (StackingClassifier([("a", CUSTOM), ("b", KNeighborsClassifier())], LIGHTGBM, cv=2), 2),
    ],
    ids=lambda value: type(value).__name__,
)
def test_methods_match_and_model_is_unmodified(model, predictor_count):
    model = clone(model).fit(X.copy(), Y)
    accelerated = ede.accelerate(model)
    assert len(accelerated.predictors_) == predictor_count
    assert is_classifier(accelerated) == is_classifier(model)
    assert_same_methods(accelerated, model, NEW_X)
    if hasattr(model, "score"):
        assert accelerated.score(NEW_X.copy(), NEW_Y) == pytest.approx(model.score(NEW_X.copy(), NEW_Y))
    assert b"Accelerated" not in pickle.dumps(model)


def test_steps_after_custom_transformer_run_on_ede(monkeypatch):
    encoder = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ["city"]), (SimpleImputer(), ["price", "product"])
    )
    model = clone(make_pipeline(AddProduct(), encoder, LIGHTGBM)).fit(*generate_orders())
    with pytest.raises(ede.ModelError, match=r"'addproduct'.*ede\.accelerate"):
        ede.convert(model)
    table = add_unseen_levels(generate_orders(seed=1)[0])
    expected, accelerated = model.predict_proba(table), ede.accelerate(model)
    monkeypatch.delattr(Booster, "predict")
    monkeypatch.setattr(OneHotEncoder, "transform", None)
    np.testing.assert_allclose(accelerated.predict_proba(table), expected)
    assert "'addproduct'" in accelerated.refusals_[0]
    assert accelerated.named_steps.addproduct is accelerated[0] is model[0]
    assert accelerated.classes_.tolist() == model.classes_.tolist()


@pytest.mark.parametrize("output", ["default", "pandas"])
def test_only_custom_branch_of_column_transformer_runs_on_scikit_learn(output, monkeypatch):
    preprocessor = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore", sparse_output=False), ["city"]),
        (FunctionTransformer(np.square), ["price", "floor"]),
        (SimpleImputer(), ["price", "weight"]),
    ).set_output(transform=output)
    model = clone(make_pipeline(preprocessor, StandardScaler(), LIGHTGBM)).fit(*generate_orders())
    table = add_unseen_levels(generate_orders(seed=1)[0])[::-1]
    expected, accelerated = model.predict_proba(table), ede.accelerate(model, table)
    assert "Matches its framework on 200 validation" in accelerated.predictors_[0].report.notes[0]
    polars_table = pl.from_pandas(table.dropna())
    monkeypatch.setattr(OneHotEncoder, "transform", None)
    np.testing.assert_allclose(accelerated.predict_proba(table), expected)
    np.testing.assert_allclose(accelerated.predict_proba(polars_table), expected[table.notna().all(axis=1)])


def test_validation_rows_enable_early_exit_and_are_unmodified():
    model = clone(CUSTOM).set_params(gradientboostingclassifier__n_estimators=150).fit(X.copy(), Y)
    validation = generate_numeric_data(rows=3000, seed=2)[0]
    original = validation.copy()
    accelerated = ede.accelerate(model, validation, tolerance=0.02)
    np.testing.assert_array_equal(validation, original)
    assert accelerated.predictors_[0].plan.can_exit
    expected = model.predict(NEW_X.copy())
    np.testing.assert_array_equal(accelerated.predict(NEW_X.copy(), exact=True), expected)
    assert (accelerated.predict(NEW_X.copy()) != expected).mean() <= 0.02


def test_predictions_keep_the_estimators_format():
    column_regressor = MultiOutputRegressor(LGBMRegressor(n_estimators=2, verbose=-1)).fit(X, X[:, :1])
    assert ede.accelerate(column_regressor).predict(NEW_X).shape == (len(NEW_X), 1)
    multilabel = OneVsRestClassifier(BOOSTING).fit(X, sparse.csr_array(np.c_[Y, X[:, 3] > 7]))
    predictions = ede.accelerate(multilabel).predict(NEW_X)
    np.testing.assert_array_equal(predictions.toarray(), multilabel.predict(NEW_X).toarray())


def test_refit_clone_and_pickle_work():
    model = clone(CUSTOM).fit(X.copy(), Y)
    accelerated = pickle.loads(pickle.dumps(ede.accelerate(model)))
    assert_same_methods(accelerated, model, NEW_X)
    refitted = clone(accelerated).fit(NEW_X.copy(), 1 - NEW_Y)
    assert_same_methods(refitted, clone(CUSTOM).fit(NEW_X.copy(), 1 - NEW_Y), X)


@pytest.mark.filterwarnings("ignore:.*probability.*:FutureWarning")
def test_calls_that_ede_cannot_serve_run_on_scikit_learn():
    svm = SVC(probability=True, random_state=0).fit(X, Y)
    assert_same_methods(ede.accelerate(svm), svm, NEW_X)
    imputed = make_pipeline(SimpleImputer(), XGBClassifier(n_estimators=3, n_jobs=1)).fit(X, Y)
    assert_same_methods(ede.accelerate(imputed), imputed, sparse.csr_array(NEW_X))
    booster = clone(LIGHTGBM).fit(X, Y)
    margins = ede.accelerate(booster).predict(NEW_X, raw_score=True)
    np.testing.assert_array_equal(margins, booster.predict(NEW_X, raw_score=True))


def test_model_without_convertible_part_warns():
    model = make_pipeline(StandardScaler(), KNeighborsClassifier()).fit(X, Y)
    with pytest.warns(UserWarning, match="no part of this Pipeline runs on EDE.*KNeighborsClassifier"):
        assert_same_methods(ede.accelerate(model), model, NEW_X)
    with pytest.raises(ede.InputError, match="threshold needs"):
        ede.accelerate(model, threshold=0.3)


def test_invalid_arguments_are_refused():
    with pytest.raises(ede.ModelError, match="not fitted"):
        ede.accelerate(CUSTOM)
    with pytest.raises(ede.ModelError, match=r"not str.*ede\.convert"):
        ede.accelerate("model.json")
    with pytest.raises(ede.InputError, match="tolerance"):
        ede.accelerate(clone(CUSTOM).fit(X.copy(), Y), tolerance=7)
