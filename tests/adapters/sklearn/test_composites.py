"""Linear models and meta-estimators give scikit-learn's results from a saved file, or are refused by name."""

from dataclasses import replace

import numpy as np
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from scipy import sparse, special
from sklearn import ensemble as ens
from sklearn import linear_model as linear
from sklearn import preprocessing as prep
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV, KFold, TunedThresholdClassifierCV
from sklearn.multiclass import OneVsOneClassifier, OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier, MultiOutputRegressor
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC, LinearSVC, LinearSVR
from xgboost import XGBClassifier, XGBRegressor

import ede
from ede_adapters.sklearn.estimators import is_sklearn_at_least
from ede_core import read_model
from support.sklearn_cases import add_unseen_levels, assert_matches, generate_numeric_data, generate_orders

pytestmark = pytest.mark.filterwarnings("ignore")

LIGHTGBM = LGBMClassifier(n_estimators=6, num_leaves=6, verbose=-1, n_jobs=1)
XGBOOST = XGBClassifier(n_estimators=6, max_depth=3, n_jobs=1)
FOREST = ens.RandomForestClassifier(4, max_depth=4, random_state=0)
LOGISTIC = make_pipeline(prep.StandardScaler(), linear.LogisticRegression())
SVM = make_pipeline(prep.StandardScaler(), SVC())
MEMBERS = [("lightgbm", LIGHTGBM), ("xgboost", XGBOOST), ("forest", FOREST), ("linear", LOGISTIC)]
LIGHTGBM_REGRESSOR = LGBMRegressor(n_estimators=6, num_leaves=6, verbose=-1, n_jobs=1)
XGBOOST_REGRESSOR = XGBRegressor(n_estimators=6, max_depth=3, n_jobs=1)
REGRESSORS = [("lightgbm", LIGHTGBM_REGRESSOR), ("xgboost", XGBOOST_REGRESSOR), ("linear", linear.Ridge())]
METHODS = ["sigmoid", "isotonic", *["temperature"] * is_sklearn_at_least("1.8")]


def get_test_id(value):
    return type(value).__name__ if hasattr(value, "fit") else None


def assert_fit_matches(model, tmp_path, classes=2, transform_target=lambda y: y):
    X, y = generate_numeric_data(classes)
    fitted = clone(model).fit(X, transform_target(y))
    return assert_matches(fitted, generate_numeric_data(classes, seed=1)[0], tmp_path)


def convert_to_text(y):
    return np.array(["low", "mid", "top"])[y]


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize(
    "model",
    [
        linear.LogisticRegression(),
        linear.RidgeClassifierCV(),
        linear.SGDClassifier("log_loss", alpha=0.1, random_state=0),
        linear.SGDClassifier("modified_huber", alpha=0.1, random_state=0),
        linear.Perceptron(random_state=0),
        LinearSVC(),
        LinearDiscriminantAnalysis(),
    ],
    ids=get_test_id,
)
def test_linear_classifiers_match(model, classes, tmp_path):
    assert_fit_matches(make_pipeline(prep.StandardScaler(), model), tmp_path, classes, convert_to_text)


@pytest.mark.parametrize(
    "model",
    [
        linear.LinearRegression(fit_intercept=False),
        linear.Lasso(0.2),
        linear.Lasso(1e6),
        linear.ElasticNetCV(cv=2),
        linear.BayesianRidge(),
        linear.HuberRegressor(),
        linear.PoissonRegressor(),
        linear.TweedieRegressor(),
        LinearSVR(),
        ens.VotingRegressor(REGRESSORS, weights=[1, 0.5, 2]),
        ens.StackingRegressor(REGRESSORS, cv=2, passthrough=True),
        ens.BaggingRegressor(XGBOOST_REGRESSOR, 3, max_features=3, bootstrap_features=True, random_state=0),
    ],
    ids=get_test_id,
)
def test_regressors_match(model, tmp_path):
    assert_fit_matches(model, tmp_path, 0)


def test_linear_model_matches_on_float32_and_sparse_input(tmp_path):
    X, y = generate_numeric_data()
    model = linear.LogisticRegression().fit(X.astype(np.float32), y)
    assert_matches(model, X.astype(np.float32), tmp_path)
    assert_matches(linear.LogisticRegression().fit(X, y).sparsify(), sparse.csr_matrix(X), tmp_path)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("estimator", [LIGHTGBM, XGBOOST, FOREST, LinearSVC()], ids=get_test_id)
def test_cross_validated_calibration_matches(estimator, method, classes, tmp_path):
    assert_fit_matches(CalibratedClassifierCV(estimator, method=method, cv=2), tmp_path, classes)


@pytest.mark.parametrize("method", METHODS)
def test_frozen_and_single_calibrations_match(method, tmp_path):
    frozen = FrozenEstimator(clone(XGBOOST).fit(*generate_numeric_data(seed=2)))
    assert_fit_matches(CalibratedClassifierCV(frozen, method=method), tmp_path)
    single = CalibratedClassifierCV(SVM, method=method, cv=2, ensemble=False)
    assert_fit_matches(single, tmp_path, 2, convert_to_text)


def test_float32_isotonic_plateau_at_one_half_gives_the_same_labels(tmp_path):
    booster = clone(XGBOOST).set_params(n_estimators=20).fit(*generate_numeric_data(seed=2))
    X = generate_numeric_data(seed=3, rows=2000)[0]
    order = np.argsort(booster.predict_proba(X)[:, 1])
    # The middle pair is in the wrong order, so the curve is 0.5 over most of the rows.
    model = CalibratedClassifierCV(FrozenEstimator(booster), method="isotonic", cv=2)
    model.fit(X[order[[0, 100, 1900, 1999]]], [0, 1, 0, 1])
    assert np.mean(np.isclose(model.predict_proba(X), 0.5)) > 0.8
    assert_matches(model, X, tmp_path)


@pytest.mark.parametrize("method", ["sigmoid", "isotonic"])
def test_calibration_fold_without_a_class_matches(method, tmp_path):
    X, y = generate_numeric_data(4)
    folds = [(np.flatnonzero(y != 1), np.arange(len(y))), *KFold(2).split(X)]
    assert_matches(CalibratedClassifierCV(FOREST, method=method, cv=folds).fit(X, y), X, tmp_path)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize(
    "model",
    [
        ens.VotingClassifier([*MEMBERS, ("unused", "drop")], voting="soft", weights=[2, 1, 0.5, 1, 9]),
        ens.VotingClassifier(MEMBERS),
        ens.VotingClassifier(MEMBERS, weights=[0.1, 0.2, 0.3, 0.6]),
        ens.StackingClassifier([*MEMBERS, ("svm", LinearSVC()), ("unused", "drop")], cv=2),
        ens.StackingClassifier(MEMBERS, linear.RidgeClassifier(), cv=2, stack_method="predict"),
        ens.StackingClassifier(MEMBERS, LOGISTIC, cv=2, passthrough=True),
        ens.StackingClassifier(MEMBERS[:2], CalibratedClassifierCV(LinearSVC(), cv=2), cv=2),
        ens.BaggingClassifier(LIGHTGBM, 3, max_features=3, random_state=0),
        ens.BaggingClassifier(LOGISTIC, 3, bootstrap_features=True, random_state=0),
        ens.BaggingClassifier(linear.RidgeClassifier(), 4, max_features=2, random_state=0),
        OneVsRestClassifier(LIGHTGBM),
        OneVsRestClassifier(XGBOOST),
        OneVsRestClassifier(ens.ExtraTreesClassifier(3, random_state=0)),
        OneVsRestClassifier(SVM),
        OneVsRestClassifier(linear.Ridge()),
        OneVsRestClassifier(CalibratedClassifierCV(FOREST, cv=2)),
        GridSearchCV(ens.VotingClassifier(MEMBERS[2:], voting="soft"), {"weights": [[1, 2]]}, cv=2),
    ],
    ids=get_test_id,
)
def test_classifier_ensembles_match(model, classes, tmp_path):
    assert_fit_matches(model, tmp_path, classes, convert_to_text)


@pytest.mark.parametrize("model", [*map(OneVsRestClassifier, [LIGHTGBM, XGBOOST, LinearSVC()])], ids=repr)
@pytest.mark.parametrize("constant_label", [None, 0, 2])
def test_multilabel_one_vs_rest_matches(model, constant_label, tmp_path):
    X, y = generate_numeric_data(8)
    labels = y[:, None] >> np.arange(3) & 1
    if constant_label is not None:
        labels[:, constant_label] = 1
    assert_matches(clone(model).fit(X, labels), X, tmp_path)


@pytest.mark.parametrize(
    "model",
    [
        MultiOutputRegressor(XGBOOST_REGRESSOR),
        MultiOutputRegressor(
            TransformedTargetRegressor(LIGHTGBM_REGRESSOR, func=np.log, inverse_func=np.exp)
        ),
        TransformedTargetRegressor(
            MultiOutputRegressor(LIGHTGBM_REGRESSOR), transformer=prep.PowerTransformer()
        ),
        linear.RidgeCV(),
    ],
    ids=get_test_id,
)
def test_several_targets_match(model, tmp_path):
    assert_fit_matches(model, tmp_path, 0, lambda y: np.column_stack([y, 1 / y, y**2]))


@pytest.mark.parametrize("regressor", [linear.LinearRegression(), XGBOOST_REGRESSOR], ids=get_test_id)
@pytest.mark.parametrize(
    "transformer",
    [
        None,
        prep.FunctionTransformer(np.log1p, np.expm1),
        prep.FunctionTransformer(np.log10, special.exp10),
        prep.FunctionTransformer(np.sqrt, np.square),
        prep.MinMaxScaler(),
        prep.PowerTransformer(),
        prep.PowerTransformer("box-cox", standardize=False),
        prep.QuantileTransformer(n_quantiles=50),
        prep.QuantileTransformer(n_quantiles=50, output_distribution="normal"),
        make_pipeline(prep.MaxAbsScaler(), prep.RobustScaler(), prep.PowerTransformer()),
    ],
    ids=get_test_id,
)
def test_transformed_targets_match(regressor, transformer, tmp_path):
    assert_fit_matches(TransformedTargetRegressor(regressor, transformer=transformer), tmp_path, 0)


@pytest.mark.parametrize(
    "parameters", [{}, {"contamination": 0.1, "max_features": 2}, {"max_samples": 1}, {"bootstrap": True}]
)
def test_isolation_forest_matches(parameters, tmp_path):
    X = generate_numeric_data(with_missing=True)[0]
    model = ens.IsolationForest(n_estimators=10, random_state=0, **parameters).fit(X)
    predictor = assert_matches(model, X, tmp_path)
    np.testing.assert_allclose(predictor.score_samples(X), model.score_samples(X), atol=1e-14)


@pytest.mark.parametrize("pos_label", ["low", "mid"])
@pytest.mark.parametrize(
    ("estimator", "response_method"),
    [
        (CalibratedClassifierCV(FOREST, method="isotonic", cv=2), "predict_proba"),
        (ens.VotingClassifier([("forest", ens.ExtraTreesClassifier(10))], voting="soft"), "predict_proba"),
        (ens.StackingClassifier(MEMBERS[2:], linear.LogisticRegression(), cv=2), "predict_proba"),
        (ens.StackingClassifier(MEMBERS[2:], linear.LogisticRegression(), cv=2), "decision_function"),
        (ens.BaggingClassifier(LOGISTIC, 3, max_features=2, random_state=0), "decision_function"),
        (OneVsRestClassifier(LOGISTIC), "predict_proba"),
        (linear.RidgeClassifier(), "auto"),
    ],
    ids=get_test_id,
)
def test_threshold_wrappers_match(estimator, response_method, pos_label, tmp_path):
    model = FixedThresholdClassifier(
        estimator, threshold=0.3, pos_label=pos_label, response_method=response_method
    )
    assert_fit_matches(model, tmp_path, 2, convert_to_text)


def test_tuned_threshold_around_calibration_matches(tmp_path):
    assert_fit_matches(TunedThresholdClassifierCV(CalibratedClassifierCV(XGBOOST, cv=2), cv=2), tmp_path)


def test_threshold_option_applies_to_the_final_output():
    X, y = generate_numeric_data()
    calibrated = CalibratedClassifierCV(LIGHTGBM, method="isotonic", cv=2).fit(X, y)
    expected = calibrated.predict_proba(X)[:, 1] > 0.3
    assert ede.convert(calibrated, threshold=0.3).predict(X).tolist() == expected.tolist()
    detector = ens.IsolationForest(n_estimators=10, random_state=0).fit(X)
    expected = np.where(detector.score_samples(X) > -0.45, 1, -1)
    assert ede.convert(detector, threshold=-0.45).predict(X).tolist() == expected.tolist()
    X, y = generate_numeric_data(0)
    regressor = TransformedTargetRegressor(LIGHTGBM_REGRESSOR, func=np.log, inverse_func=np.exp).fit(X, y)
    assert ede.convert(regressor, threshold=0.8).predict(X).tolist() == (regressor.predict(X) > 0.8).tolist()


def test_members_with_different_encodings_of_one_table_match(tmp_path):
    def prepare_table(table):
        table = table.drop(columns=["id", "day"]).rename(columns={"price": "net price"})
        return table.astype({"city": "category"})

    table, labels = generate_orders()
    encoder = make_column_transformer(
        (prep.OneHotEncoder(handle_unknown="ignore"), ["city", "floor"]), (SimpleImputer(), ["net price"])
    )
    members = [("native", LIGHTGBM), ("encoded", make_pipeline(encoder, LOGISTIC[-1]))]
    model = ens.VotingClassifier(members, voting="soft").fit(prepare_table(table), labels)
    predictor = assert_matches(model, prepare_table(add_unseen_levels(generate_orders(seed=1)[0])), tmp_path)
    assert predictor.sequence.schema.names == ("net price", "city", "weight", "floor", "gift")


def test_verification_reaches_the_threshold_of_a_small_member():
    X, y = generate_numeric_data()
    members = [
        ("large", ens.RandomForestClassifier(60, max_depth=3, random_state=0)),
        ("stump", ens.RandomForestClassifier(1, max_depth=1, random_state=0)),
    ]
    reading = read_model(ens.VotingClassifier(members, voting="soft").fit(X, y))

    def shift_stump(trees):
        if trees.n_stages > 1:
            return trees
        return replace(
            trees, threshold=trees.threshold + 2 * np.spacing(np.abs(trees.threshold), dtype=np.float32)
        )

    with pytest.raises(ede.ModelError, match="threshold value"):
        ede.convert(replace(reading, sequence=reading.sequence.map_members(shift_stump)))


def test_adapter_options_reach_members():
    X, y = generate_numeric_data()
    model = make_pipeline(prep.StandardScaler(), CalibratedClassifierCV(XGBOOST, cv=2)).fit(X, y)
    assert read_model(model, iterations="all").sequence.n_stages == 12
    with pytest.raises(ede.InputError, match=r"'rounds' does not apply.*'iterations'"):
        ede.convert(model, rounds=2)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (ens.StackingClassifier(MEMBERS[2:], FOREST, cv=2), "RandomForestClassifier, is not a linear model"),
        (
            ens.VotingClassifier([("a", FOREST), ("b", KNeighborsClassifier())]),
            "member 1 .*KNeighborsClassifier",
        ),
        (ens.VotingClassifier([("a", SVC(probability=True))], voting="soft"), "Platt"),
        (OneVsOneClassifier(FOREST), "OneVsOneClassifier is not supported"),
        (OneVsRestClassifier(ens.BaggingClassifier(LOGISTIC, 2)), "around BaggingClassifier"),
        (TransformedTargetRegressor(func=lambda y: 2 * y, inverse_func=lambda y: y / 2), "<lambda>, cannot"),
        (
            TransformedTargetRegressor(transformer=prep.KBinsDiscretizer(2, encode="ordinal")),
            "KBinsDiscretizer",
        ),
    ],
    ids=get_test_id,
)
def test_unsupported_combinations_are_refused_by_name(model, message):
    with pytest.raises(ede.ModelError, match=message):
        read_model(clone(model).fit(*generate_numeric_data()))


def test_multi_output_classifier_is_refused():
    X, y = generate_numeric_data()
    with pytest.raises(ede.ModelError, match="MultiOutputClassifier is not supported"):
        read_model(MultiOutputClassifier(FOREST).fit(X, np.column_stack([y, y])))


def test_classifier_without_probabilities_refuses_them():
    X, y = generate_numeric_data()
    model = linear.RidgeClassifier().fit(X, y)
    with pytest.raises(ede.InputError, match="not a probability"):
        ede.convert(model).predict_proba(X)
    with pytest.raises(ede.InputError, match="no probability to compare"):
        ede.convert(model, threshold=0.3)
