from functools import cache

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse as sp
import xgboost as xgb
from numpy.testing import assert_allclose, assert_array_equal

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
)

X, Y, X_TEST = make_sample_data(missing=np.nan)
Y_MULTICLASS = make_sample_data(3)[1]
STRING_LEVELS = ["pear", "fig", "lime", "plum", "", "kiwi"]
VERSION = tuple(map(int, xgb.__version__.split(".")[:2]))


def create_estimator(estimator_class=xgb.XGBClassifier, **params):
    return estimator_class(**{"n_estimators": 6, "max_depth": 3, "n_jobs": 1, **params})


def assert_matches(model, rows, tmp_path, tolerance=0.0):
    predictor = convert_and_reload(model, tmp_path)
    assert_allclose(
        compute_margins(model, rows), model.predict(rows, output_margin=True), rtol=0, atol=tolerance
    )
    if hasattr(model, "predict_proba"):
        assert_array_equal(predictor.predict(rows), model.predict(rows))
        assert_allclose(predictor.predict_proba(rows), model.predict_proba(rows), atol=1e-6)
    else:
        assert_allclose(predictor.predict(rows), model.predict(rows), rtol=1e-6, atol=1e-6)


def save_model_file(model, tmp_path, name="model.json"):
    model.save_model(tmp_path / name)
    return tmp_path / name


@cache
def fit_with_early_stopping():
    model = create_estimator(n_estimators=60, learning_rate=0.9, early_stopping_rounds=4, num_parallel_tree=2)
    return model.fit(X[:300], Y[:300], eval_set=[(X[300:], Y[300:])], verbose=False)


def test_rows_on_thresholds_and_beyond_float32_match(tmp_path):
    model = create_estimator().fit(X, Y)
    extremes = replace_values(X_TEST, range(4), [np.inf, -np.inf, np.nan, 1e39, -0.0])
    assert_matches(model, np.vstack([generate_threshold_rows(model, X_TEST), extremes]), tmp_path)


@pytest.mark.parametrize("missing_value", [-999.0, 0.0, 0.1])
def test_missing_value_comes_from_estimator_or_option(missing_value, tmp_path):
    rows, y, X_test = make_sample_data(missing=missing_value)
    model, X_test = (
        create_estimator(missing=missing_value).fit(rows, y),
        replace_values(X_test, [1], [np.nan, missing_value + 1e-10]),
    )
    assert_matches(model, X_test, tmp_path)
    path, expected = save_model_file(model, tmp_path), model.predict(X_test, output_margin=True)
    assert_array_equal(
        convert_and_reload(path, tmp_path, missing=missing_value).decision_function(X_test), expected
    )
    assert (compute_margins(path, X_test) != expected).any()
    assert "only NaN as missing" in read_model(path).notes[0]


def test_absent_sparse_entries_are_missing_but_stored_zeros_are_not(tmp_path):
    rows, y, X_test = make_sample_data(missing=0.0)
    X_test = sp.csr_matrix(X_test)
    X_test.data[::7] = 0
    assert_matches(create_estimator().fit(sp.csr_matrix(rows), y), X_test, tmp_path)


@pytest.mark.parametrize("one_hot", [1, 100])
def test_edge_case_category_codes_match(one_hot, tmp_path):
    model = create_estimator(enable_categorical=True, feature_types=[*"qqqqc"], max_cat_to_onehot=one_hot)
    model.fit(replace_values(X, [4], [np.nan, 3, 3, 6]), Y)
    assert (read_model(model).sequence.code_set >= 0).any()
    assert_matches(model, replace_values(X_TEST, [4], EDGE_CASE_CODES), tmp_path)


@pytest.mark.parametrize("name", ["model.json", "model.ubj"])
@pytest.mark.parametrize(
    "levels", [STRING_LEVELS, [30, -2, 7, 2**40, 5, 6], np.array([200, 1, 255], np.uint8)]
)
def test_frames_are_recoded_to_the_training_levels(levels, name, tmp_path):
    model = create_estimator(enable_categorical=True).fit(make_category_frame(X, levels), Y)
    X_test = make_category_frame(X_TEST, levels[::-1])
    X_test.loc[::9, "kind"] = np.nan
    assert_matches(model, X_test, tmp_path)
    predictor = convert_and_reload(save_model_file(model, tmp_path, name), tmp_path)
    assert_array_equal(predictor.decision_function(X_test), model.predict(X_test, output_margin=True))
    assert any(note.startswith("Matches") for note in predictor.report.notes)


def test_unseen_level_is_an_error_only_where_a_row_has_it(tmp_path):
    model = create_estimator(enable_categorical=True).fit(make_category_frame(X, STRING_LEVELS), Y)
    predictor, X_test = convert_and_reload(model, tmp_path), make_category_frame(X_TEST, STRING_LEVELS)
    assert_array_equal(
        predictor.predict(X_test.assign(kind=X_test.kind.cat.add_categories("grape"))), model.predict(X_test)
    )
    with pytest.raises(InputError, match="'grape'"):
        predictor.predict(make_category_frame(X_TEST, [*STRING_LEVELS, "grape"]))


def test_non_ascii_levels_are_read_unless_corrupted(tmp_path):
    levels = ["café", "thé", "日本", "eau"]
    model = create_estimator(enable_categorical=True).fit(make_category_frame(X, levels), Y)
    if VERSION < (3, 3):
        assert_refused(model, "'kind' has non-ASCII")
    else:
        assert_matches(model, make_category_frame(X_TEST, levels[::-1]), tmp_path)


@pytest.mark.parametrize(
    "convert_frame", [pl.from_pandas, pa.table, lambda frame: frame.astype({"kind": str})]
)
def test_oracle_accepts_polars_arrow_and_string_columns(convert_frame):
    model, X_test = (
        create_estimator(enable_categorical=True).fit(make_category_frame(X, STRING_LEVELS), Y),
        make_category_frame(X_TEST, STRING_LEVELS[::-1]),
    )
    for source in (model, model.get_booster()):
        assert_array_equal(
            read_model(source).oracle(convert_frame(X_test)).margins,
            model.predict(X_test, output_margin=True),
        )


def test_stored_feature_names_are_kept_even_if_they_look_generated(tmp_path):
    assert read_model(create_estimator().fit(X, Y)).sequence.schema.names is None
    names = [f"f{i}" for i in range(5)]
    model, X_test = (
        create_estimator().fit(pd.DataFrame(X, columns=names), Y),
        pd.DataFrame(X_TEST, columns=names),
    )
    assert_array_equal(
        convert_and_reload(model, tmp_path).predict(X_test[names[::-1]]), model.predict(X_test)
    )


@pytest.mark.parametrize(
    "params",
    [
        {"base_score": 0.2},
        {"base_score": 1e-8},
        {"base_score": 0.5, "learning_rate": 1e-9},
        {"objective": "binary:logitraw"},
        {"objective": "binary:hinge"},
        {"objective": "reg:logistic"},
        {"objective": "reg:squarederror"},
        {"objective": "multi:softmax", "num_class": 2},
        {"objective": lambda y, margin: (margin - y, np.ones(len(y)))},
        {"tree_method": "exact", "gamma": 8, "max_depth": 6},
        {"gamma": 1e9},
    ],
    ids=lambda params: ",".join(
        f"{key}={getattr(value, '__name__', value)}" for key, value in params.items()
    ),
)
def test_binary_labels_match(params, tmp_path):
    model = create_estimator(**params).fit(X, Y)
    assert_matches(model, X_TEST, tmp_path)
    from_file = convert_and_reload(save_model_file(model, tmp_path), tmp_path)
    assert_array_equal(from_file.predict(X_TEST), model.predict(X_TEST))
    assert_allclose(from_file.predict_proba(X_TEST), model.predict_proba(X_TEST), atol=1e-6)


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"objective": "multi:softmax"},
        {"multi_strategy": "multi_output_tree"},
        {"num_parallel_tree": 2, "subsample": 0.6},
        {"base_score": 0.5, "learning_rate": 1e-7},
    ],
    ids=str,
)
def test_multiclass_layouts_match(params, tmp_path):
    model = create_estimator(**params).fit(X, Y_MULTICLASS)
    assert_matches(model, X_TEST, tmp_path)
    assert_array_equal(
        convert_and_reload(model.get_booster(), tmp_path).predict(X_TEST), model.predict(X_TEST)
    )


@pytest.mark.filterwarnings("ignore:.*dart")
def test_dart_weights_are_applied(tmp_path):
    assert_matches(
        create_estimator(booster="dart", rate_drop=0.5).fit(X, Y), X_TEST, tmp_path, tolerance=1e-6
    )


def test_random_forest_is_one_summed_round(tmp_path):
    assert_matches(create_estimator(xgb.XGBRFClassifier).fit(X, Y_MULTICLASS), X_TEST, tmp_path)


@pytest.mark.parametrize(
    "objective",
    [
        *("reg:squarederror", "reg:squaredlogerror", "reg:pseudohubererror", "reg:absoluteerror"),
        *("reg:logistic", "binary:logistic", "reg:gamma", "reg:tweedie", "count:poisson", "survival:cox"),
        *(("reg:squaredlog1perror", "reg:normal") if VERSION >= (3, 5) else ()),
    ],
)
def test_regression_objectives_match(objective, tmp_path):
    model = create_estimator(xgb.XGBRegressor, objective=objective).fit(X, 0.1 + 0.3 * Y_MULTICLASS)
    assert_matches(model, X_TEST, tmp_path)
    assert read_model(save_model_file(model, tmp_path)).sequence.head.classes is None


def test_survival_aft_matches(tmp_path):
    rows = xgb.DMatrix(X, label_lower_bound=Y_MULTICLASS + 1.0, label_upper_bound=Y_MULTICLASS + 2.0)
    model = xgb.train({"objective": "survival:aft", "nthread": 1}, rows, 3)
    assert_allclose(
        convert_and_reload(model, tmp_path).predict(X_TEST), model.predict(xgb.DMatrix(X_TEST)), rtol=1e-6
    )


@pytest.mark.parametrize("objective", ["rank:pairwise", "rank:ndcg", "rank:map"])
def test_rankers_match(objective, tmp_path):
    assert_matches(
        create_estimator(xgb.XGBRanker, objective=objective).fit(X, Y, group=[20] * 30), X_TEST, tmp_path
    )


@pytest.mark.parametrize("strategy", ["one_output_per_tree", "multi_output_tree"])
def test_multi_target_regressors_match(strategy, tmp_path):
    assert_matches(
        create_estimator(xgb.XGBRegressor, multi_strategy=strategy).fit(X, np.c_[Y, Y_MULTICLASS]),
        X_TEST,
        tmp_path,
    )


def test_quantiles_match_where_their_margins_cross(tmp_path):
    model = create_estimator(xgb.XGBRegressor, objective="reg:quantileerror", quantile_alpha=0.3)
    assert_matches(model.fit(X, X[:, 4]), X_TEST, tmp_path)
    model = create_estimator(
        xgb.XGBRegressor, objective="reg:quantileerror", quantile_alpha=np.array([0.45, 0.5])
    )
    model.fit(X, X[:, 4] + Y_MULTICLASS)
    assert (np.diff(model.predict(X_TEST, output_margin=True)) < 0).any()
    assert_matches(model, X_TEST, tmp_path)


@pytest.mark.skipif(VERSION < (3, 4), reason="needs reg:expectileerror")
@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_several_expectiles_match(scale, tmp_path):
    alphas = np.array([0.2, 0.5, 0.55])
    model = create_estimator(xgb.XGBRegressor, objective="reg:expectileerror", expectile_alpha=alphas)
    model.fit(X, scale * (X[:, 4] + Y_MULTICLASS))
    assert_allclose(convert_and_reload(model, tmp_path).predict(X_TEST), model.predict(X_TEST), rtol=1e-5)


@pytest.mark.parametrize(
    "params", [{}, {"multi_strategy": "multi_output_tree"}, {"objective": "binary:logitraw"}], ids=str
)
@pytest.mark.parametrize("label_count", [2, 3])
def test_multilabel_classifiers_match(label_count, params, tmp_path):
    model = create_estimator(**params).fit(X, np.c_[Y, Y_MULTICLASS > 0, X[:, 4] > 9][:, :label_count])
    assert_matches(model, X_TEST, tmp_path)
    for source in (model.get_booster(), save_model_file(model, tmp_path)):
        predictor = convert_and_reload(source, tmp_path)
        assert_array_equal(predictor.predict(X_TEST), model.predict(X_TEST))
        assert_array_equal(predictor.predict_one(X_TEST[0]), model.predict(X_TEST)[0])


def test_best_iteration_applies_to_estimators_and_their_files(tmp_path):
    model, booster = fit_with_early_stopping(), fit_with_early_stopping().get_booster()
    best, all_rounds = (
        model.predict(X_TEST, output_margin=True),
        booster.inplace_predict(X_TEST, predict_type="margin"),
    )
    assert (best != all_rounds).any()
    estimator_file, booster_file = (
        save_model_file(model, tmp_path),
        save_model_file(booster, tmp_path, "booster.ubj"),
    )
    reloaded = xgb.Booster(model_file=estimator_file)
    for source, default in [
        (model, best),
        (estimator_file, best),
        (booster, all_rounds),
        (booster_file, all_rounds),
        (reloaded, all_rounds),
    ]:
        assert ("Uses all" in read_model(source).notes[0]) == (default is all_rounds)
        two_rounds = booster.inplace_predict(X_TEST, iteration_range=(0, 2), predict_type="margin")
        for iterations, expected in [
            (None, default),
            ("best", best),
            ("all", all_rounds),
            (2, two_rounds),
            ("2", two_rounds),
        ]:
            assert_array_equal(compute_margins(source, X_TEST[:50], iterations=iterations), expected[:50])
            assert_array_equal(read_model(source, iterations=iterations).oracle(X_TEST).margins, expected)


@pytest.mark.parametrize(
    "options",
    [*({"iterations": invalid} for invalid in (0, -1, 7, 1.5, True, "most", "best")), {"missing": "?"}],
    ids=str,
)
def test_invalid_options_are_refused(options):
    with pytest.raises(InputError, match=next(iter(options))):
        read_model(create_estimator().fit(X, Y), **options)


@pytest.mark.parametrize(("estimator_class", "y"), [(xgb.XGBClassifier, Y), (xgb.XGBRegressor, Y_MULTICLASS)])
def test_first_tree_has_training_row_counts(estimator_class, y):
    trees = read_model(create_estimator(estimator_class).fit(X, y)).sequence
    counts = np.bincount(trees.find_leaves(X.astype(np.float32), 0), minlength=len(trees.leaf_values))
    assert_array_equal(trees.leaf_counts, counts)
    weighted = create_estimator(estimator_class).fit(
        X, y, sample_weight=np.random.default_rng(0).random(len(X))
    )
    assert read_model(weighted).sequence.leaf_counts is None


def test_unsupported_models_are_refused():
    assert_refused(create_estimator(), "not fitted")
    assert_refused(xgb.Booster(), "Train it")
    assert_refused(xgb.DMatrix(X), "not a model")
    assert_refused(
        create_estimator(booster="gblinear", max_depth=None).fit(X, Y), "gblinear model has no trees"
    )
    assert_refused(create_estimator(objective="multi:softprob", num_class=2).fit(X, Y), "get_booster")
