"""Each kind of pipeline step against scikit-learn, on its thresholds and in both precisions."""

import category_encoders as ce
import numpy as np
import pandas as pd
import pytest
import skops.io
from lightgbm import LGBMClassifier
from scipy import sparse
from sklearn import feature_selection as selection
from sklearn import preprocessing as pre
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA, TruncatedSVD
from sklearn.ensemble import ExtraTreesClassifier, GradientBoostingClassifier
from sklearn.impute import MissingIndicator, SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import FeatureUnion, make_pipeline, make_union
from sklearn.svm import SVC
from xgboost import XGBClassifier

import ede
from ede_converters.verification.edge_rows import generate_edge_rows
from ede_core import read_model
from ede_runtime.inputs.rows import InputBatch
from support.sklearn_cases import add_unseen_levels, assert_matches, generate_numeric_data, generate_orders

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")

FOREST = ExtraTreesClassifier(3, max_depth=6, random_state=0)
XGBOOST = XGBClassifier(n_estimators=5, max_depth=4, n_jobs=1)
LIGHTGBM = LGBMClassifier(n_estimators=5, min_child_samples=3, n_jobs=1, verbose=-1)
X, Y = generate_numeric_data()
NEW_X = generate_numeric_data(seed=1)[0]
CODED = ["city", "floor", "gift"]

MONOTONE_STEPS = [
    pre.PowerTransformer(),
    make_pipeline(pre.MinMaxScaler((1, 9), clip=True), pre.PowerTransformer("box-cox", standardize=False)),
    pre.QuantileTransformer(n_quantiles=200),
    pre.QuantileTransformer(n_quantiles=200, output_distribution="normal"),
    pre.KBinsDiscretizer(7, encode="ordinal"),
    pre.KBinsDiscretizer(4, strategy="uniform", dtype=np.float32),
    make_pipeline(pre.KBinsDiscretizer(6, encode="ordinal"), pre.TargetEncoder(), pre.StandardScaler()),
    pre.Binarizer(threshold=0.1),
    make_pipeline(pre.FunctionTransformer(np.log1p), SimpleImputer(add_indicator=True), pre.RobustScaler()),
    make_pipeline(
        pre.StandardScaler(), pre.FunctionTransformer(np.negative), pre.FunctionTransformer(np.exp)
    ),
    pre.FunctionTransformer(np.clip, kw_args={"a_min": -0.1, "a_max": 90}),
]


def fit_pipeline(*steps, X=X, y=Y):
    return clone(make_pipeline(*steps)).fit(X, y)


def make_boundary_rows(model, base_rows, dtype):
    """Return rows on both sides of the last float at which a split changes, found with the pipeline alone."""
    trees, rng = read_model(model[-1]).sequence, np.random.default_rng(0)
    splits = rng.choice(len(trees.feature), len(base_rows))

    def goes_left(rows):
        features = sparse.csr_array(model[:-1].transform(rows)).toarray().astype(trees.schema.precision)
        return trees.goes_left(splits, features[np.arange(len(rows)), trees.feature[splits]].astype(float))

    low = base_rows.astype(dtype)
    high, is_left = rng.permutation(low), goes_left(low)
    for _ in range(np.finfo(dtype).nmant + 12):
        middle = low / 2 + high / 2
        is_same = (goes_left(middle) == is_left)[:, None]
        low, high = np.where(is_same, middle, low), np.where(is_same, high, middle)
    return np.vstack([low, high, base_rows.astype(dtype)])


@pytest.mark.parametrize("step", MONOTONE_STEPS, ids=repr)
@pytest.mark.parametrize(
    ("model", "training_dtype"), [(XGBOOST, np.float32), (LIGHTGBM, np.float64)], ids=["XGBoost", "LightGBM"]
)
def test_monotone_steps_match_on_thresholds_in_both_precisions(step, model, training_dtype, tmp_path):
    rows = X.clip(-0.9) if "log1p" in repr(step) else X
    model = fit_pipeline(step, model, X=rows.astype(training_dtype))
    predictor = assert_matches(model, rows, tmp_path)
    for dtype in (np.float32, np.float64):
        boundary_rows = make_boundary_rows(model, rows[:100], dtype)
        expected = model.predict_proba(boundary_rows)
        np.testing.assert_allclose(predictor.predict_proba(boundary_rows), expected, atol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("step", [*MONOTONE_STEPS, PCA(3, whiten=True), TruncatedSVD(2)], ids=repr)
def test_feature_values_match_for_models_without_splits(step, dtype):
    rows = np.vstack([X, NEW_X]).clip(-0.9, 120).astype(dtype)  # clipping repeats quantiles
    model = fit_pipeline(step, SVC(), X=rows[: len(X)])
    features = InputBatch(ede.convert(model, rows[:50]).sequence.schema, rows).read_features()
    expected = sparse.csr_array(model[:-1].transform(rows)).toarray()
    np.testing.assert_allclose(features, expected, atol=1e-4 if dtype == np.float32 else 1e-11)


@pytest.mark.parametrize("function", [np.log, np.sqrt, np.cbrt, np.arcsinh, np.floor, np.tanh, np.log10])
def test_ufuncs_match_outside_their_domain_and_on_missing_values(function, tmp_path):
    rows, labels = generate_numeric_data(with_missing=True)
    model = fit_pipeline(pre.FunctionTransformer(function), LIGHTGBM, X=rows, y=labels)
    rows[::9], rows[1::9] = 0.0, np.inf
    assert_matches(model, rows, tmp_path)


def test_edge_rows_land_on_thresholds_behind_a_function():
    model = fit_pipeline(pre.StandardScaler(), pre.PowerTransformer(), LIGHTGBM)
    rows = generate_edge_rows(
        read_model(model).sequence, X, 640, is_float32=np.zeros(4, bool), holds_codes=False
    )
    features = model[:-1].transform(rows.matrix[rows.kinds == "threshold"])
    distances = np.abs(features[..., None] - read_model(model[-1]).sequence.threshold).min(axis=(1, 2))
    assert (distances < 1e-12).sum() > 100


@pytest.mark.parametrize(
    ("steps", "value", "message"),
    [
        ([pre.PowerTransformer("box-cox"), LIGHTGBM], 0.0, "not positive"),
        ([pre.FunctionTransformer(np.log), FOREST], 0.0, "infinite"),
        ([pre.FunctionTransformer(np.sqrt), GradientBoostingClassifier(n_estimators=2)], -1.0, "NaN"),
        ([pre.KBinsDiscretizer(3), LIGHTGBM], np.nan, "missing"),
    ],
)
def test_values_that_a_step_rejects_are_refused(steps, value, message):
    rows = np.abs(X) + 1
    model = fit_pipeline(*steps, X=rows)
    predictor = ede.convert(model)
    rows[5, 2] = value
    with pytest.raises(ValueError, match=r"positive|infinity|NaN"):
        model.predict(rows)
    with pytest.raises(ede.InputError, match=f"row 5, column 2.*{message}"):
        predictor.predict(rows)


@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.float16])
def test_dtypes_that_a_ufunc_computes_in_low_precision_are_refused(dtype):
    rows = np.abs(X).clip(0, 100).round()
    predictor = ede.convert(fit_pipeline(pre.FunctionTransformer(np.log1p), XGBOOST, X=rows))
    with pytest.raises(ede.InputError, match=f"{np.dtype(dtype)}.*float64"):
        predictor.predict(rows.astype(dtype))


@pytest.mark.parametrize("dtype", ["int16", "Int16", "Float32"])
def test_narrow_frame_columns_are_refused_unless_a_step_widens_them(dtype):
    table = pd.DataFrame(np.abs(X).round(), columns=list("abcd"))
    log1p = pre.FunctionTransformer(np.log1p)
    with pytest.raises(ede.InputError, match=f"'a' has the dtype {dtype}"):
        ede.convert(fit_pipeline(log1p, XGBOOST, X=table)).predict(table.astype(dtype))
    model = fit_pipeline(SimpleImputer(), log1p, XGBOOST, X=table)
    expected = model.predict_proba(table.astype(dtype))
    np.testing.assert_allclose(ede.convert(model).predict_proba(table.astype(dtype)), expected, atol=1e-6)


@pytest.mark.parametrize(
    "encoder",
    [
        pre.TargetEncoder(),
        make_pipeline(pre.TargetEncoder(), pre.PowerTransformer()),
        ce.TargetEncoder(cols="all"),
        ce.WOEEncoder(cols="all", handle_missing="return_nan"),
        ce.CountEncoder(cols="all", min_group_size=40),
        ce.CatBoostEncoder(cols="all", handle_unknown="return_nan"),
        ce.LeaveOneOutEncoder(cols="all", return_df=False),
        ce.JamesSteinEncoder(cols="all", min_group_size=40),
        ce.MEstimateEncoder(),
        ce.OrdinalEncoder(),
        ce.OneHotEncoder(cols="all", use_cat_names=True, handle_unknown="indicator", drop_invariant=True),
        ce.BinaryEncoder(cols="all"),
        ce.HelmertEncoder(),
    ],
    ids=repr,
)
def test_table_encoders_match_on_unseen_and_missing_levels(encoder, tmp_path):
    table, labels = generate_orders()
    preprocessor = make_column_transformer((encoder, CODED), ("passthrough", ["price"]))
    model = fit_pipeline(preprocessor, XGBOOST, X=table, y=labels)
    assert_matches(model, add_unseen_levels(generate_orders(seed=1)[0]), tmp_path)


def test_multiclass_target_encoder_with_many_levels_matches(tmp_path):
    rows, labels = generate_numeric_data(3, rows=1500)
    rows[:, 1] = rows[:, 1].round()
    preprocessor = make_column_transformer((pre.TargetEncoder(), [1]), remainder="passthrough")
    assert_matches(fit_pipeline(preprocessor, LIGHTGBM, X=rows[:900], y=labels[:900]), rows, tmp_path)


def test_category_encoder_as_first_step_keeps_its_errors():
    table, labels = generate_orders(with_missing=False)
    table = table[["price", "city", "floor"]]
    encoder = ce.TargetEncoder(handle_unknown="error", handle_missing="error")
    model = fit_pipeline(encoder, LIGHTGBM, X=table, y=labels)
    predictor = ede.convert(model)
    np.testing.assert_allclose(predictor.predict_proba(table), model.predict_proba(table))
    with pytest.raises(ede.InputError, match="Atlantis"):
        predictor.predict(add_unseen_levels(table))
    with pytest.raises(ede.InputError, match=r"'city'.*missing"):
        predictor.predict(table.assign(city=table.city.mask(table.index == 3)))


@pytest.mark.parametrize(
    "step",
    [
        selection.SelectKBest(k=2),
        selection.VarianceThreshold(0.5),
        selection.SelectFromModel(FOREST),
        selection.RFE(FOREST, n_features_to_select=2),
        selection.SequentialFeatureSelector(FOREST, n_features_to_select=1, cv=2),
        make_union(PCA(2), selection.SelectKBest(k=1), MissingIndicator(features="all")),
        FeatureUnion(
            [("none", "drop"), ("bins", pre.KBinsDiscretizer(3)), ("raw", "passthrough")],
            transformer_weights={"raw": 0.3},
        ),
        make_pipeline(
            pre.PowerTransformer(), PCA(3), pre.QuantileTransformer(n_quantiles=50), TruncatedSVD(2)
        ),
    ],
    ids=lambda step: type(step).__name__,
)
def test_selectors_unions_and_projections_match(step, tmp_path):
    assert_matches(fit_pipeline(step, LIGHTGBM), NEW_X, tmp_path)


def test_feature_elimination_predicts_as_a_pipeline(tmp_path):
    assert_matches(selection.RFE(FOREST, n_features_to_select=2).fit(X, Y), NEW_X, tmp_path)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rows_on_a_split_behind_a_projection_do_not_fail_verification(dtype):
    # XGBoost's thresholds are training values, so training rows are within rounding of them.
    rows = X.astype(dtype)
    assert "Matches" in " ".join(
        ede.convert(fit_pipeline(PCA(4), XGBOOST, X=rows), rows[:200], tolerance=0).report.notes
    )


def test_sparse_input_follows_the_steps(tmp_path):
    rows = sparse.csr_array(X.clip(0))
    assert_matches(fit_pipeline(TruncatedSVD(2), LIGHTGBM, X=rows), sparse.csr_array(NEW_X.clip(0)), tmp_path)
    assert_matches(fit_pipeline(selection.SelectKBest(k=3), LIGHTGBM, X=rows), rows, tmp_path)
    with pytest.raises(ede.InputError, match="sparse"):
        ede.convert(fit_pipeline(selection.SelectKBest(k=3), XGBOOST)).predict(rows)
    with pytest.raises(ede.InputError, match="sparse"):
        ede.convert(fit_pipeline(pre.QuantileTransformer(n_quantiles=20), FOREST)).predict(rows)


def test_samplers_are_skipped_and_load_from_skops(tmp_path):
    imblearn = pytest.importorskip("imblearn")
    samplers = imblearn.over_sampling.SMOTE(random_state=0), imblearn.under_sampling.TomekLinks()
    model = imblearn.pipeline.make_pipeline(pre.StandardScaler(), *samplers, clone(FOREST))
    assert_matches(model.fit(X, Y & (X[:, 3] > 7)), NEW_X, tmp_path)
    skops.io.dump(model, tmp_path / "model.skops")
    np.testing.assert_array_equal(ede.convert(tmp_path / "model.skops").predict(NEW_X), model.predict(NEW_X))


def test_skops_file_with_every_kind_of_step_loads(tmp_path):
    table, labels = generate_orders()
    numeric = make_union(
        pre.PowerTransformer(),
        pre.QuantileTransformer(n_quantiles=20),
        pre.KBinsDiscretizer(3, encode="onehot-dense"),
        pre.FunctionTransformer(np.expm1),
        PCA(1),
    )
    preprocessor = make_column_transformer(
        (make_pipeline(SimpleImputer(), pre.StandardScaler(), numeric), ["price", "weight"]),
        (pre.TargetEncoder(), ["floor"]),
    )
    model = fit_pipeline(preprocessor, selection.SelectKBest(k=8), LIGHTGBM, X=table, y=labels)
    skops.io.dump(model, tmp_path / "model.skops")
    np.testing.assert_allclose(
        ede.convert(tmp_path / "model.skops").predict_proba(table), model.predict_proba(table)
    )


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([pre.FunctionTransformer(np.square), FOREST], "'functiontransformer'.*square is not one of"),
        (
            [pre.FunctionTransformer(np.cbrt), PCA(2), FOREST],
            "cbrt, which is supported before tree splits only",
        ),
        (
            [pre.KBinsDiscretizer(3), pre.QuantileTransformer(n_quantiles=9), FOREST],
            "'quantiletransformer'.*sparse",
        ),
        (
            [ce.HashingEncoder(cols=[0], max_process=1, return_df=False), FOREST],
            "'hashingencoder' is a HashingEncoder",
        ),
        ([pre.PowerTransformer(), pre.QuantileTransformer(n_quantiles=9), SVC()], "and then a Quantile"),
        ([pre.PolynomialFeatures(), FOREST], "'polynomialfeatures' is a PolynomialFeatures"),
    ],
)
def test_refusal_names_the_step_and_points_to_accelerate(steps, message):
    with pytest.raises(ede.ModelError, match=rf"{message}.*ede\.accelerate"):
        read_model(fit_pipeline(*steps))


def test_text_column_that_a_selector_drops_is_still_verified(tmp_path):
    table, labels = generate_orders()
    preprocessor = make_column_transformer((pre.TargetEncoder(), ["city"]), (SimpleImputer(), ["price"]))
    selector = selection.VarianceThreshold(0.5)
    model = fit_pipeline(preprocessor, selector, LIGHTGBM, X=table, y=labels)
    assert model[1].get_support().tolist() == [False, True]
    assert_matches(model, add_unseen_levels(table), tmp_path)


@pytest.mark.parametrize("steps", [[], [TruncatedSVD(3, random_state=0)]], ids=["direct", "projected"])
def test_one_hot_column_is_one_look_up_for_each_weighted_sum(steps, tmp_path):
    table, labels = generate_orders()
    encoder = pre.OneHotEncoder(handle_unknown="ignore")
    preprocessor = make_column_transformer((encoder, ["city", "floor"]), (SimpleImputer(), ["price"]))
    model = fit_pipeline(preprocessor, *steps, LogisticRegression(), X=table, y=labels + table.gift)
    schema = assert_matches(model, add_unseen_levels(table), tmp_path).sequence.schema
    assert [step.operation for step in schema.steps if step.operation in ("lookup", "piecewise")] == [
        "lookup"
    ] * 6


def test_members_share_one_table_for_each_function(tmp_path):
    model = fit_pipeline(pre.PowerTransformer(), CalibratedClassifierCV(LIGHTGBM, cv=3))
    assert assert_matches(model, NEW_X, tmp_path).sequence.schema.n_features == X.shape[1]
