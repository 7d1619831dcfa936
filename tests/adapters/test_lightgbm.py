import lightgbm as lgb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

import ede
from ede_adapters._boosters import make_sample_data
from ede_core import InputError, read_model
from support.boosters import (
    EDGE_CASE_CODES,
    assert_refused,
    compute_margins,
    convert_and_reload,
    generate_threshold_rows,
    make_category_frame,
    replace_values,
    write_model_file,
)

pytestmark = pytest.mark.filterwarnings("ignore:X does not have valid feature names")

X, Y, X_TEST = make_sample_data()
Y_MULTICLASS = make_sample_data(3)[1]
ZERO_THRESHOLD = float(np.float32(1e-35))
NEAR_ZERO = [
    0.0,
    -0.0,
    np.nan,
    ZERO_THRESHOLD,
    -ZERO_THRESHOLD,
    np.nextafter(ZERO_THRESHOLD, 1),
    np.nextafter(-ZERO_THRESHOLD, -1),
    1e-36,
    -1e-36,
]
STRING_LEVELS = ["pear", "fig", "thé", "plum", "", "kiwi"]
BASE_PARAMS = {"num_leaves": 6, "learning_rate": 0.3, "min_data_per_group": 5, "verbose": -1, "n_jobs": 1}


def create_estimator(estimator_class=lgb.LGBMClassifier, **params):
    return estimator_class(**{"n_estimators": 6, **BASE_PARAMS, **params})


def train_booster(rows=X, y=Y, init_model=None, **params):
    return lgb.train(BASE_PARAMS | params, lgb.Dataset(rows, y), 4, init_model=init_model)


def assert_matches(model, rows, tmp_path, **options):
    predictor = convert_and_reload(model, tmp_path, **options)
    assert_array_equal(compute_margins(model, rows, **options), model.predict(rows, raw_score=True))
    if hasattr(model, "predict_proba"):
        assert_array_equal(predictor.predict(rows), model.predict(rows))
        assert_allclose(predictor.predict_proba(rows), model.predict_proba(rows), rtol=1e-12, atol=1e-14)
    else:
        assert_allclose(predictor.predict(rows), model.predict(rows), rtol=1e-12)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_rows_on_thresholds_match(dtype, tmp_path):
    model = create_estimator().fit(X, Y)
    assert_matches(model, generate_threshold_rows(model, X_TEST).astype(dtype), tmp_path)


@pytest.mark.parametrize(
    ("missing_value", "params"),
    [(0.0, {}), (np.nan, {}), (np.nan, {"use_missing": False}), (0.0, {"zero_as_missing": True})],
)
def test_missing_modes_match_on_near_zero_values(missing_value, params, tmp_path):
    rows, y, X_test = make_sample_data(missing=missing_value)
    model = create_estimator(n_estimators=20, **params).fit(rows, y)
    assert_matches(model, replace_values(X_test, range(4), [*NEAR_ZERO, np.inf, -np.inf]), tmp_path)
    assert read_model(model).sequence.schema.is_plain != ("zero_as_missing" in params)


def test_continued_training_with_another_missing_mode_matches(tmp_path):
    first = train_booster(*make_sample_data(missing=0.0)[:2], zero_as_missing=True)
    model = train_booster(make_sample_data(missing=np.nan)[0], 1 - Y, init_model=first)
    assert read_model(model).sequence.schema.sources is not None
    assert_matches(model, replace_values(X_TEST, range(4), NEAR_ZERO), tmp_path)


def test_infinite_threshold_separates_nan_from_infinity(tmp_path):
    rows = X.copy()
    rows[(Y == 1) & (np.arange(len(X)) % 3 > 0), 3] = np.nan
    model = create_estimator().fit(rows, Y)
    assert np.isinf(read_model(model).sequence.threshold).any()
    assert_matches(model, replace_values(X_TEST, [3], [np.inf, np.nan, 1e305]), tmp_path)


def test_integer_arrays_round_to_float32_but_integer_frames_do_not(tmp_path):
    rows, X_test = ((2**30 + 200 * part).astype(np.int64) for part in (X, X_TEST))
    model = create_estimator().fit(rows.astype(float), Y)
    assert (model.predict(X_test) != model.predict(pd.DataFrame(X_test))).any()
    assert_matches(model, X_test, tmp_path)
    assert_matches(model, pd.DataFrame(X_test), tmp_path)


def test_absent_sparse_entries_are_zeros(tmp_path):
    rows, y, X_test = make_sample_data(missing=0.0)
    assert_matches(create_estimator().fit(sp.csr_matrix(rows), y), sp.csr_matrix(X_test), tmp_path)


def test_zero_threshold_applies_to_sparse_input():
    rows, y, X_test = make_sample_data(missing=0.0)
    model, X_test = (
        create_estimator(n_estimators=20).fit(rows, y),
        replace_values(X_test, range(4), [-ZERO_THRESHOLD]),
    )
    sparse, expected = sp.csr_matrix(X_test), model.predict(X_test, raw_score=True)
    assert (model.predict(sparse, raw_score=True) != expected).any()
    assert_array_equal(read_model(model).oracle(sparse).margins, expected)
    assert_array_equal(compute_margins(model, sparse), expected)


def test_edge_case_category_codes_match(tmp_path):
    model = create_estimator().fit(X, Y, categorical_feature=[4])
    assert read_model(model).sequence.set_codes.max() >= 32
    assert_matches(model, replace_values(X_TEST, [4], EDGE_CASE_CODES), tmp_path)


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("levels", [STRING_LEVELS, [30, -2, 7, 1000, 5, 6], [0.5, 2.0, 1.25]])
def test_frames_are_recoded_to_the_training_levels(levels, ordered, tmp_path):
    model = create_estimator().fit(make_category_frame(X, levels, ordered=ordered).assign(d=0.5 + X[:, 3]), Y)
    unseen = "mango" if levels is STRING_LEVELS else 99
    assert_matches(model, make_category_frame(X_TEST, [unseen, *levels[::-1]], ordered=ordered), tmp_path)
    assert_matches(model, X_TEST, tmp_path)


@pytest.mark.parametrize(
    "convert_frame", [pl.from_pandas, pa.table, lambda make_frame: make_frame.astype({"kind": str})]
)
def test_oracle_accepts_polars_arrow_and_string_columns(convert_frame):
    model, X_test = (
        create_estimator().fit(make_category_frame(X, STRING_LEVELS), Y),
        make_category_frame(X_TEST, STRING_LEVELS[::-1]),
    )
    assert_array_equal(
        read_model(model).oracle(convert_frame(X_test)).margins, model.predict(X_test, raw_score=True)
    )


def test_category_columns_are_found_among_flags_and_constants(tmp_path):
    def make_frame(rows):
        return make_category_frame(rows, STRING_LEVELS).assign(
            flag=(rows[:, 0] > 0) * 1, zero=0, same=pd.Categorical(["x"] * len(rows))
        )

    model = create_estimator().fit(make_frame(X), Y)
    assert read_model(model).sequence.schema.categorical == (4, 7)
    assert_matches(model, make_frame(X_TEST), tmp_path)


@pytest.mark.parametrize("declared", ["auto", ["flag"]])
def test_ambiguous_category_column_requires_option(declared, tmp_path):
    def make_frame(rows):
        return make_category_frame(rows, STRING_LEVELS, ordered=True).assign(flag=(rows[:, 0] > 0) * 1)

    model = create_estimator().fit(make_frame(X), Y, categorical_feature=declared)
    assert_refused(model, "category_columns")
    assert_refused(model, "category_columns", category_columns=["net income"])
    for category_columns in (["kind"], [4], "kind", ["label", "kind"]):
        assert_matches(model, make_frame(X_TEST), tmp_path, category_columns=category_columns)
    assert_array_equal(
        convert_and_reload(model, tmp_path, make_frame(X_TEST)).predict(make_frame(X), exact=True),
        model.predict(make_frame(X)),
    )
    for invalid in ("colour", 6, -1):
        with pytest.raises(InputError, match="category_columns lists"):
            read_model(model, category_columns=[invalid])


@pytest.mark.parametrize(
    ("region_count", "levels", "used_count"),
    [(3, [1, 2, 3], 3), (4, [1, 2, 3, 4], 3), (3, [5, 6, 7, 8, 9], 2)],
)
def test_numeric_levels_are_not_assigned_to_a_declared_integer_column(
    region_count, levels, used_count, tmp_path
):
    rng = np.random.default_rng(0)
    stars = pd.Categorical.from_codes(rng.integers(used_count, size=400), levels, ordered=True)
    frame = pd.DataFrame({"region": rng.integers(region_count, size=400), "stars": stars})
    y = 2.0 * (frame.region == 1) + stars.codes
    model = create_estimator(lgb.LGBMRegressor).fit(frame, y, categorical_feature=["region"])
    assert_refused(model, "category_columns")
    for predictor in (ede.convert(model, frame), ede.convert(model, category_columns=["stars"])):
        assert_array_equal(predictor.predict(frame.astype("int64")), model.predict(frame))


def test_numeric_levels_beside_a_flag_column_need_no_option():
    frame = make_category_frame(X, [10, 20, 30]).assign(flag=(X[:, 0] > 0) * 1)
    assert read_model(create_estimator().fit(frame, Y)).sequence.schema.categorical == (4,)


def test_feature_names_are_kept_unless_generated():
    unusual_names = ["a=b", "c\td", "e\u2028f", "é", "g h"]
    for column_names, names in [(None, None), (range(5), None), (unusual_names, (*unusual_names[:4], "g_h"))]:
        rows = X if column_names is None else pd.DataFrame(X, columns=column_names)
        assert read_model(train_booster(rows), category_columns=["unneeded"]).sequence.schema.names == names


@pytest.mark.parametrize(
    "params",
    [
        {"sigmoid": 0.7},
        {"objective": "cross_entropy"},
        {"objective": "cross_entropy_lambda"},
        {"objective": "regression"},
        {"objective": "multiclass", "num_class": 2},
        {"boosting_type": "dart", "drop_rate": 0.5, "skip_drop": 0.0},
        {"boosting_type": "rf", "subsample": 0.6, "subsample_freq": 1},
        {"boosting_type": "rf", "subsample": 0.6, "subsample_freq": 1, "objective": "l1"},
        {"min_split_gain": 1e9},
    ],
    ids=str,
)
def test_binary_labels_match(params, tmp_path):
    assert_matches(create_estimator(**params).fit(X, np.array([-4, 9])[Y]), X_TEST, tmp_path)


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"objective": "multiclassova", "sigmoid": 2.0},
        {"objective": "multiclassova", "learning_rate": 30.0, "max_delta_step": 2.0},
        {"boosting_type": "rf", "subsample": 0.6, "subsample_freq": 1},
    ],
    ids=str,
)
def test_multiclass_labels_match(params, tmp_path):
    assert_matches(
        create_estimator(**params).fit(X, np.array(["z", "a", "m"])[Y_MULTICLASS]), X_TEST, tmp_path
    )


@pytest.mark.parametrize("reg_sqrt", [False, True])
@pytest.mark.parametrize(
    "objective", ["l2", "l1", "huber", "fair", "quantile", "mape", "poisson", "gamma", "tweedie"]
)
def test_regression_objectives_match(objective, reg_sqrt, tmp_path):
    model = create_estimator(lgb.LGBMRegressor, objective=objective, reg_sqrt=reg_sqrt).fit(
        X, np.exp(X[:, 0])
    )
    assert_matches(model, X_TEST, tmp_path)


@pytest.mark.parametrize("objective", ["lambdarank", "rank_xendcg"])
def test_rankers_match(objective, tmp_path):
    assert_matches(
        create_estimator(lgb.LGBMRanker, objective=objective).fit(X, Y_MULTICLASS, group=[20] * 30),
        X_TEST,
        tmp_path,
    )


def test_estimator_type_takes_precedence_over_objective(tmp_path):
    regressor = create_estimator(lgb.LGBMRegressor, objective="binary").fit(X, Y)
    assert_matches(regressor, X_TEST, tmp_path)
    assert_array_equal(
        convert_and_reload(regressor.booster_, tmp_path).predict(X_TEST), regressor.predict(X_TEST) > 0.5
    )
    assert_matches(train_booster(objective=lambda margin, _: (margin - Y, np.ones(len(Y)))), X_TEST, tmp_path)


def test_training_booster_uses_best_iteration_and_full_precision_sigmoid(tmp_path):
    model = lgb.train(
        BASE_PARAMS
        | {"objective": "binary", "sigmoid": 1 / 3, "learning_rate": 1.0, "early_stopping_round": 3},
        lgb.Dataset(X[:300], Y[:300]),
        valid_sets=[lgb.Dataset(X[300:], Y[300:])],
        keep_training_booster=True,
    )
    predictor = convert_and_reload(model, tmp_path)
    assert predictor.n_stages == model.best_iteration < model.num_trees()
    assert_allclose(predictor.predict_proba(X_TEST)[:, 1], model.predict(X_TEST), rtol=1e-12)


def test_leaf_counts_are_dropped_under_row_sampling():
    trees = read_model(train_booster()).sequence
    assert_array_equal(np.bincount(trees.find_leaves(X, 0)), trees.leaf_counts[:6])
    for params in ({"bagging_fraction": 0.5, "bagging_freq": 9}, {"data_sample_strategy": "goss"}):
        assert read_model(train_booster(**params)).sequence.leaf_counts is None


@pytest.mark.parametrize(
    ("class_count", "missing_value", "params"),
    [(2, np.nan, {}), (3, np.nan, {}), (2, None, {"min_split_gain": 1e9})],
)
def test_linear_leaves_match(class_count, missing_value, params, tmp_path):
    rows, y, X_test = make_sample_data(class_count, missing=missing_value)
    model = create_estimator(linear_tree=True, **params).fit(rows, y, categorical_feature=[4])
    X_test = replace_values(X_test, range(4), [0.0, np.nan, 50.0, 0.3])
    model.booster_.save_model(tmp_path / "model.txt")
    for source in (model, tmp_path / "model.txt"):
        predictor = convert_and_reload(source, tmp_path)
        assert any(note.startswith("Matches") for note in predictor.report.notes)
        for batch in (X_test, X_test.astype(np.float32), X_test[:1]):
            assert_allclose(
                predictor.decision_function(batch), model.predict(batch, raw_score=True), atol=1e-12
            )
            assert_array_equal(predictor.predict(batch), model.predict(batch))


def test_linear_leaves_read_zeros_that_later_trees_treat_as_missing(tmp_path):
    rows, y, X_test = make_sample_data(missing=0.0)
    first = train_booster(X, X[:, 0] * X[:, 1], linear_tree=True)
    model = train_booster(rows, 9 * y, init_model=first, linear_tree=False, zero_as_missing=True)
    assert read_model(model).sequence.schema.sources is not None
    assert_allclose(convert_and_reload(model, tmp_path).predict(X_test), model.predict(X_test), atol=1e-12)


@pytest.mark.parametrize(
    ("params", "y"),
    [
        ({"objective": "binary"}, Y),
        ({"objective": "multiclass", "num_class": 3}, Y_MULTICLASS),
        ({"objective": "poisson"}, Y),
    ],
)
def test_cv_booster_and_its_file_give_the_mean_of_the_folds(params, y, tmp_path):
    dataset = lgb.Dataset(make_category_frame(X, STRING_LEVELS), y)
    params = BASE_PARAMS | params | {"learning_rate": 1.0, "early_stopping_round": 2}
    model = lgb.cv(params, dataset, 40, nfold=3, return_cvbooster=True)["cvbooster"]
    assert model.best_iteration < model.current_iteration()[0]
    model.save_model(tmp_path / "folds.json")
    frame = make_category_frame(X_TEST, ["mango", *STRING_LEVELS[::-1]])
    expected = np.mean(model.predict(frame), axis=0)
    for source in (model, tmp_path / "folds.json"):
        predictor = convert_and_reload(source, tmp_path)
        assert any(note.startswith("Matches") for note in predictor.report.notes)
        if params["objective"] == "poisson":
            assert_allclose(predictor.predict(frame), expected, rtol=1e-12)
        else:
            probabilities = np.c_[1 - expected, expected] if expected.ndim == 1 else expected
            assert_allclose(predictor.predict_proba(frame), probabilities, atol=1e-12)
            assert_array_equal(predictor.predict(frame), probabilities.argmax(axis=1))
    assert_refused(write_model_file(tmp_path, model.model_to_string()[:-40]), "truncated")


def test_unsupported_models_are_refused():
    assert_refused(create_estimator(), "not fitted")
    assert_refused(lgb.CVBooster(), "no boosters")
    assert_refused(lgb.Dataset(X), "not a model")
    assert_refused(create_estimator(pred_early_stop=True).fit(X, Y), "pred_early_stop")
    assert_refused(
        create_estimator(objective=lambda y, margin: (margin - y, y * 0 + 1)).fit(X, Y), "custom objective"
    )
    assert_refused(create_estimator().fit(X, Y * 0), "one class")
