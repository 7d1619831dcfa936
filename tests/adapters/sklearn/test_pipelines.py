import numpy as np
import pytest
from lightgbm import LGBMClassifier
from scipy import sparse
from sklearn import ensemble as ens
from sklearn import preprocessing as pre
from sklearn.base import clone
from sklearn.compose import ColumnTransformer, make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline
from xgboost import XGBClassifier

import ede
from ede_core import read_model
from ede_runtime.inputs.rows import InputBatch
from support.sklearn_cases import add_unseen_levels, assert_matches, generate_numeric_data, generate_orders

FOREST = ens.ExtraTreesClassifier(3, random_state=0)
XGBOOST = XGBClassifier(n_estimators=6, max_depth=5, n_jobs=1)
LIGHTGBM = LGBMClassifier(n_estimators=6, min_child_samples=3, n_jobs=1, verbose=-1)
NUMERIC, CODED = ["price", "weight"], ["city", "floor", "gift"]


def make_one_hot_encoder(**settings):
    return pre.OneHotEncoder(**{"handle_unknown": "ignore", **settings})


def make_ordinal_encoder(unknown=-1, **settings):
    return pre.OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=unknown, **settings)


def fit_clone(*steps, X, y):
    return clone(make_pipeline(*steps)).fit(X, y)


def fit_on_orders(*steps):
    table, y = generate_orders()
    return fit_clone(*steps, X=table, y=y)


@pytest.fixture
def new_orders():
    return add_unseen_levels(generate_orders(seed=1)[0])


@pytest.mark.parametrize("trained", [np.float32, np.float64])
@pytest.mark.parametrize(
    "steps",
    [
        [pre.StandardScaler()],
        [pre.StandardScaler(with_mean=False), pre.StandardScaler(with_std=False)],
        [pre.MinMaxScaler((-0.3, 0.7), clip=True)],
        [pre.MaxAbsScaler()],
        [SimpleImputer(add_indicator=True), pre.StandardScaler()],
        [SimpleImputer(), "passthrough", pre.RobustScaler()],
        [ColumnTransformer([("a", pre.RobustScaler(), slice(0, 4))], transformer_weights={"a": 0.1})],
    ],
    ids=repr,
)
def test_numeric_steps_are_bit_exact(steps, trained):
    X, y = generate_numeric_data(with_missing=True)
    model = fit_clone(*steps, ens.HistGradientBoostingClassifier(max_iter=1), X=X.astype(trained), y=y)
    schema, new = read_model(model).sequence.schema, generate_numeric_data(with_missing=True, seed=1)[0]
    for typed_rows in (
        new,
        new.astype(np.float32),
        new.astype(np.float16),
        np.nan_to_num(new).astype(np.int16),
    ):
        np.testing.assert_array_equal(
            InputBatch(schema, typed_rows).read_features(), model[:-1].transform(typed_rows)
        )


@pytest.mark.parametrize("floor", ["passthrough", pre.MinMaxScaler()], ids=repr)
def test_small_integers_become_float64_only_if_scaled_alone(floor):
    model = fit_on_orders(
        make_column_transformer(("passthrough", NUMERIC), (floor, ["floor"])), pre.StandardScaler(), FOREST
    )
    table = generate_orders(seed=1)[0].astype({"price": "float32", "weight": "float32", "floor": "int8"})
    features = InputBatch(read_model(model).sequence.schema, table).read_features()
    np.testing.assert_array_equal(features, model[:-1].transform(table).astype(np.float32))


@pytest.mark.parametrize("threshold", [0, 1])
def test_float32_columns_are_scaled_in_float64_beside_an_encoder(threshold):
    preprocessor = make_column_transformer(
        ("passthrough", NUMERIC), (make_one_hot_encoder(), ["city"]), sparse_threshold=threshold
    )
    model = fit_on_orders(preprocessor, pre.StandardScaler(with_mean=False), LIGHTGBM)
    table = generate_orders(seed=1)[0].astype(dict.fromkeys(NUMERIC, "float32"))
    features = InputBatch(read_model(model).sequence.schema, table).read_features()
    np.testing.assert_array_equal(
        features[:, :2], sparse.csr_array(model[:-1].transform(table)).toarray()[:, :2]
    )


@pytest.mark.parametrize("model", [FOREST, XGBOOST, LIGHTGBM], ids=lambda model: type(model).__name__)
@pytest.mark.parametrize(
    "encoder",
    [
        make_one_hot_encoder(),
        make_one_hot_encoder(drop="first", dtype=np.int8),
        make_one_hot_encoder(drop="if_binary", min_frequency=40, handle_unknown="infrequent_if_exist"),
        make_one_hot_encoder(categories=[["Lima", "Oslo", "Rome"], [0, 5], [True]]),
        make_ordinal_encoder(),
        make_ordinal_encoder(np.nan, encoded_missing_value=-2, max_categories=4),
        make_pipeline(
            SimpleImputer(strategy="most_frequent", add_indicator=True),
            make_one_hot_encoder(max_categories=5),
        ),
        make_pipeline(make_ordinal_encoder(np.nan), SimpleImputer(), pre.StandardScaler()),
        make_pipeline(
            make_ordinal_encoder(), make_one_hot_encoder(sparse_output=False), pre.MinMaxScaler((-1, 1))
        ),
    ],
    ids=repr,
)
def test_encoders_match_on_unseen_and_missing_levels(encoder, model, new_orders, tmp_path):
    numeric = make_pipeline(SimpleImputer(strategy="median", add_indicator=True), pre.StandardScaler())
    assert_matches(
        fit_on_orders(make_column_transformer((numeric, NUMERIC), (encoder, CODED)), model),
        new_orders,
        tmp_path,
    )


@pytest.mark.parametrize("marker", ["?", np.nan])
def test_text_is_imputed_with_a_constant(marker, tmp_path):
    (table, y), (new, _) = (generate_orders(seed=seed, with_missing=marker != "?") for seed in (0, 1))
    imputer = SimpleImputer(missing_values=marker, strategy="constant", fill_value="Lima", add_indicator=True)
    model = fit_clone(
        make_column_transformer((make_pipeline(imputer, make_one_hot_encoder()), ["city"])),
        FOREST,
        X=table,
        y=y,
    )
    assert_matches(model, add_unseen_levels(new), tmp_path)


def test_none_category_matches(tmp_path):
    table, y = generate_orders()
    table["city"] = table.city.astype(object).where(table.city.notna(), None)
    encoder = make_pipeline(SimpleImputer(strategy="most_frequent"), make_one_hot_encoder())
    model = fit_clone(
        make_column_transformer((encoder, ["city"]), ("passthrough", NUMERIC)), FOREST, X=table, y=y
    )
    assert_matches(model, add_unseen_levels(table), tmp_path)


@pytest.mark.parametrize("keep", [True, False])
def test_imputer_with_numeric_marker_and_empty_column_matches(keep, tmp_path):
    X, y = generate_numeric_data(with_missing=True)
    X = np.nan_to_num(X, nan=-999)
    imputer = SimpleImputer(missing_values=-999, add_indicator=True, keep_empty_features=keep)
    model = fit_clone(imputer, FOREST, X=np.where([0, 1, 0, 0], -999, X), y=y)
    predictor = assert_matches(model, X, tmp_path)
    with pytest.raises(ede.InputError, match="missing"):
        predictor.predict(np.full((1, 4), np.nan))


@pytest.mark.parametrize("threshold", [0, 1])
@pytest.mark.parametrize("missing", [np.nan, 3.0])
def test_zeros_are_missing_to_xgboost_only_in_sparse_output(threshold, missing, new_orders, tmp_path):
    preprocessor = make_column_transformer(
        (make_one_hot_encoder(), ["city"]), ("passthrough", ["price", "floor"]), sparse_threshold=threshold
    )
    model = fit_on_orders(preprocessor, clone(XGBOOST).set_params(missing=missing))
    assert sparse.issparse(model[0].transform(new_orders)) == threshold
    assert_matches(model, new_orders, tmp_path)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("scaler", [pre.MaxAbsScaler(), pre.StandardScaler(with_mean=False)], ids=repr)
@pytest.mark.parametrize("model", [FOREST, XGBOOST, LIGHTGBM], ids=lambda model: type(model).__name__)
def test_sparse_rows_are_multiplied_by_a_scalers_reciprocal(model, scaler, dtype, tmp_path):
    X, y = generate_numeric_data(with_missing=True)
    X = sparse.csr_array(np.nan_to_num(X).astype(dtype))
    assert_matches(fit_clone(scaler, model, X=X, y=y), X, tmp_path)


def test_sparse_rows_are_refused_where_absent_and_nan_would_differ():
    X, y = generate_numeric_data()
    predictor = ede.convert(fit_clone(SimpleImputer(), XGBOOST, X=X, y=y))
    with pytest.raises(ede.InputError, match="sparse"):
        predictor.predict(sparse.csr_array(X))


@pytest.mark.parametrize(
    "model",
    [
        LIGHTGBM,
        ens.HistGradientBoostingClassifier(max_iter=5),
        clone(XGBOOST).set_params(enable_categorical=True),
    ],
    ids=lambda model: type(model).__name__,
)
def test_category_columns_pass_through_to_the_model(model, tmp_path):
    (table, y), (new, _) = generate_orders(), generate_orders(seed=1)
    table, new = (t.assign(city=t.city.replace("Köln", "Bonn").astype("category")) for t in (table, new))
    preprocessor = make_column_transformer(
        (pre.MinMaxScaler(), NUMERIC), ("drop", ["id", "day"]), remainder="passthrough"
    )
    assert_matches(fit_clone(preprocessor.set_output(transform="pandas"), model, X=table, y=y), new, tmp_path)


def test_ordinal_codes_feed_native_categories(new_orders, tmp_path):
    preprocessor = make_column_transformer(("passthrough", NUMERIC), (make_ordinal_encoder(), CODED))
    histogram = ens.HistGradientBoostingClassifier(max_iter=5, categorical_features=[2, 3])
    assert_matches(fit_on_orders(preprocessor, histogram), new_orders, tmp_path)


def test_lightgbm_keeps_its_own_category_splits(new_orders, tmp_path):
    preprocessor = make_column_transformer(
        (make_ordinal_encoder(), ["city"]), ("passthrough", ["floor", "price"])
    )
    model = clone(make_pipeline(preprocessor, clone(LIGHTGBM).set_params(min_data_per_group=5)))
    model.fit(*generate_orders(), lgbmclassifier__categorical_feature=[0, 1])
    assert_matches(model, new_orders, tmp_path)


@pytest.mark.parametrize(
    "encoder", [make_one_hot_encoder(), make_ordinal_encoder(min_frequency=38)], ids=repr
)
def test_column_both_scaled_and_encoded_matches(encoder, new_orders, tmp_path):
    preprocessor = make_column_transformer(
        (pre.StandardScaler(), ["floor", "price"]), (encoder, CODED), (make_one_hot_encoder(), ["city"])
    )
    preprocessor.set_params(sparse_threshold=0)
    new_orders["floor"] = new_orders.floor.where(new_orders.index % 9 > 0, 2.5).mask(
        new_orders.index % 13 == 0
    )
    assert_matches(fit_on_orders(preprocessor, FOREST), new_orders, tmp_path)


def test_dropped_columns_may_be_absent_or_hold_anything(new_orders, tmp_path):
    model = fit_on_orders(
        make_column_transformer((make_one_hot_encoder(), CODED), (SimpleImputer(), NUMERIC)), FOREST
    )
    predictor = assert_matches(model, new_orders, tmp_path)
    assert predictor.feature_names_in_.tolist() == ["price", "city", "weight", "floor", "gift"]

    table, y = generate_orders()
    by_position = fit_clone(
        make_column_transformer((make_one_hot_encoder(), [2, 4]), (SimpleImputer(), [1])),
        FOREST,
        X=table.to_numpy(),
        y=y,
    )
    assert_matches(by_position, new_orders.to_numpy(), tmp_path)


def test_wrappers_nest_in_any_order(new_orders, tmp_path):
    table, y = generate_orders()
    outer = make_column_transformer(
        (make_one_hot_encoder(sparse_output=False), ["city"]), ("passthrough", [*NUMERIC, "floor", "id"])
    )
    outer = outer.set_params(verbose_feature_names_out=False).set_output(transform="pandas").fit(table)
    kept = make_column_transformer(
        (make_ordinal_encoder(), ["floor"]), ("drop", ["id"]), remainder=pre.StandardScaler()
    )
    inner = FixedThresholdClassifier(
        make_pipeline(kept, make_pipeline(SimpleImputer(), FOREST)), threshold=0.3
    )
    assert_matches(fit_clone(FrozenEstimator(outer), inner, X=table, y=y), new_orders, tmp_path)


def test_levels_that_the_encoder_refuses_are_refused(new_orders):
    table, y = generate_orders(with_missing=False)
    predictor = ede.convert(
        fit_clone(make_column_transformer((pre.OneHotEncoder(), ["city"])), FOREST, X=table, y=y)
    )
    with pytest.raises(ede.InputError, match=r"'city'.*does not know 'Atlantis'"):
        predictor.predict(new_orders)
    with pytest.raises(ede.InputError, match=r"'city'.*missing"):
        predictor.predict(generate_orders()[0])


def test_missing_values_are_refused_only_where_no_imputer_fills_them(tmp_path):
    X, y = generate_numeric_data()
    preprocessor = make_column_transformer((SimpleImputer(), [0]), remainder="passthrough")
    model = fit_clone(preprocessor, ens.GradientBoostingClassifier(n_estimators=3), X=X, y=y)
    X[::2, 0] = np.nan
    predictor = assert_matches(model, X, tmp_path)
    with pytest.raises(ede.InputError, match="row 0, column 3"):
        predictor.predict(X[:, ::-1])


def test_forest_rejects_missing_values_in_sparse_output(new_orders):
    table, y = generate_orders(with_missing=False)
    preprocessor = make_column_transformer(
        (make_one_hot_encoder(), CODED), ("passthrough", ["price"]), sparse_threshold=1
    )
    with pytest.raises(ede.InputError, match=r"'price'.*missing"):
        ede.convert(fit_clone(preprocessor, FOREST, X=table, y=y)).predict(new_orders)


def test_verification_runs_through_the_pipeline(new_orders):
    model = fit_on_orders(
        make_column_transformer((pre.StandardScaler(copy=False), NUMERIC), (make_one_hot_encoder(), CODED)),
        XGBOOST,
    )
    notes = " ".join(ede.convert(model, new_orders).report.notes)
    assert "Matches its framework on 200 validation and" in notes


class DoublingScaler(pre.StandardScaler):
    def transform(self, X, copy=None):
        return 2 * super().transform(X)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (
            [make_column_transformer((make_pipeline(SimpleImputer(), pre.Normalizer()), [0, 1]))],
            "'normalizer' is a Normalizer",
        ),
        ([pre.FunctionTransformer(np.abs)], "FunctionTransformer"),
        ([DoublingScaler()], "DoublingScaler overrides transform"),
    ],
)
def test_unsupported_steps_are_refused_by_name(steps, message):
    X, y = generate_numeric_data()
    with pytest.raises(ede.ModelError, match=message):
        read_model(fit_clone(*steps, FOREST, X=X, y=y))
