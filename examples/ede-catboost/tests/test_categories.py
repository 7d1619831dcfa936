"""Categorical features: one-hot splits, counters and their combinations, in every container."""

import subprocess
import sys
from functools import cache

import catboost
import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from ede_catboost.samples import fit_categorical_model, make_binary_labels, make_multiclass_labels
from numpy.testing import assert_allclose, assert_array_equal

import ede
from ede_core import Lookup, read_model

COMMON_PARAMS = {"thread_count": 1, "verbose": False, "allow_writing_files": False, "random_seed": 0}


@cache
def fit_default_model():
    return fit_categorical_model("CatBoostClassifier", make_binary_labels, iterations=30)


def assert_margins_match(model, X, source=None):
    predictor = ede.convert(model if source is None else source)
    assert any(note.startswith("Matches") for note in predictor.report.notes)
    assert_allclose(predictor.decision_function(X), model.predict(X, "RawFormulaVal"), rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    "counters",
    [
        ["Borders:TargetBorderCount=3:Prior=0.3"],
        ["Buckets:TargetBorderCount=2"],
        ["BinarizedTargetMeanValue:TargetBorderCount=4:CtrBorderCount=50"],
        ["Counter:Prior=-1:Prior=2"],
    ],
    ids=str,
)
def test_each_counter_type_matches(counters):
    params = {"simple_ctr": counters, "combinations_ctr": counters, "iterations": 25}
    model, X = fit_categorical_model("CatBoostRegressor", np.negative, **params)
    assert max(map(len, read_model(model).sequence.schema.feature_columns)) > 1
    assert_margins_match(model, X)


@pytest.mark.parametrize(
    "params",
    [
        {"one_hot_max_size": 5, "nan_mode": "Max", "depth": 6},
        {"one_hot_max_size": 255},
        {"ignored_features": ["plan", "age"]},
        {"ctr_leaf_count_limit": 20, "max_ctr_complexity": 1},
        {"grow_policy": "Depthwise", "min_data_in_leaf": 30},
        {"grow_policy": "Lossguide", "max_leaves": 9, "depth": 8},
    ],
    ids=str,
)
@pytest.mark.parametrize("labeler", [make_binary_labels, make_multiclass_labels])
def test_training_parameters_match(labeler, params):
    assert_margins_match(*fit_categorical_model("CatBoostClassifier", labeler, **params))


def test_combinations_of_high_cardinality_integer_columns_match():
    rng = np.random.default_rng(0)
    profiles = rng.integers(-(2**40), 2**40, size=(500, 4))[
        rng.zipf(1.1, (4, 900)) % 500, np.arange(4)[:, None]
    ].T
    rows = rng.integers(len(profiles), size=5000)
    X, y = profiles[rows], rng.normal(size=len(profiles))[rows]
    model = catboost.CatBoostRegressor(
        40, cat_features=[0, 1, 2, 3], max_ctr_complexity=4, model_size_reg=0, **COMMON_PARAMS
    ).fit(X, y)
    steps = read_model(model).sequence.schema.steps
    assert any(isinstance(step, Lookup) and len(step.features) >= 3 for step in steps)
    assert_margins_match(model, np.vstack([X, rng.permuted(X, axis=0), X[:50] + 1]))


def test_text_of_every_length_has_catboosts_hash():
    levels = [("é" + "abcdefg"[length % 7] * length)[length % 2 :][:length] for length in range(200)]
    X = pd.DataFrame({"text": levels * 3})
    params = {"one_hot_max_size": 1, "learning_rate": 1.0, "cat_features": ["text"]}
    model = catboost.CatBoostRegressor(5, **params, **COMMON_PARAMS).fit(X, np.arange(600) % 2)
    column = read_model(model).sequence.schema.columns[0]
    assert sorted(map(column.find_hashed_code, levels)) == list(range(200))
    assert_margins_match(model, X)


@pytest.mark.parametrize("file_format", ["cbm", "json"])
@pytest.mark.parametrize("grow_policy", ["SymmetricTree", "Lossguide"])
def test_saved_file_matches_the_model(grow_policy, file_format, tmp_path):
    model, X = fit_categorical_model("CatBoostClassifier", make_binary_labels, grow_policy=grow_policy)
    model.save_model(str(tmp_path / "model"), format=file_format)
    assert_margins_match(model, X, tmp_path / "model")


@pytest.mark.parametrize(
    "convert_frame",
    [
        lambda X: X.astype({"member": object, "city": "category", "shop": "category"}),
        lambda X: X.astype({"shop": str})[X.columns[::-1]],
        lambda X: X.astype({"shop": float}),
        lambda X: X.to_numpy(),
        lambda X: X.to_numpy().tolist(),
        lambda X: X.to_dict("records"),
        pl.from_pandas,
        lambda X: pa.concat_tables([pa.table(X[:9]), pa.table(X)]).combine_chunks().slice(9),
    ],
)
def test_every_container_matches(convert_frame):
    model, X = fit_default_model()
    assert_allclose(ede.convert(model).predict_proba(convert_frame(X)), model.predict_proba(X), atol=1e-12)


def test_single_rows_match():
    model, X = fit_default_model()
    predictor = ede.convert(model)
    for rows in (X.to_dict("records"), X.to_numpy().tolist()):
        assert_array_equal([predictor.predict_one(row) for row in rows], model.predict(X))


@pytest.mark.parametrize(("column", "value"), [("city", None), ("city", np.nan), ("shop", 1.5)])
def test_values_that_catboost_rejects_are_refused(column, value):
    model, X = fit_default_model()
    X = X.astype({column: object})
    X.loc[X.index[3], column] = value
    with pytest.raises(ede.InputError, match=f"row 3, column '{column}'"):
        ede.convert(model).predict(X)


def test_float_is_refused_if_its_text_is_a_level():
    X = pd.DataFrame({"grade": ["1.0", "2.0", "1"] * 9})
    model = catboost.CatBoostRegressor(3, cat_features=["grade"], one_hot_max_size=1, **COMMON_PARAMS)
    with pytest.raises(ede.InputError, match=r"1\.0 cannot be one of its categories"):
        ede.convert(model.fit(X, np.arange(27) % 3)).predict(X.astype(float))


@pytest.mark.parametrize(
    "params", [{"one_hot_max_size": 255, "ignored_features": ["shop"]}, {"max_ctr_complexity": 1}]
)
def test_contributions_match_shap_values_without_combinations(params):
    model, X = fit_categorical_model("CatBoostClassifier", make_binary_labels, **params)
    pool = catboost.Pool(X, cat_features=model.get_cat_feature_indices())
    expected = model.get_feature_importance(pool, type="ShapValues", thread_count=1)
    assert_allclose(ede.convert(model).predict_contributions(X), expected, atol=1e-5)


def test_early_exit_calibrates_on_categories():
    model, X = fit_default_model()
    predictor = ede.convert(model, X, tolerance=0)
    assert_array_equal(predictor.predict(X), model.predict(X))
    assert predictor.evaluate(X).stages.mean() < predictor.n_stages


def test_average_with_lightgbm_shares_category_columns():
    model, X = fit_default_model()
    X = X.astype(dict.fromkeys(["member", "city", "shop"], "category"))
    other = lightgbm.LGBMClassifier(n_estimators=5, min_data_per_group=5, n_jobs=1, verbose=-1)
    other.fit(X[:200], model.predict(X[:200]))
    expected = (model.predict_proba(X) + other.predict_proba(X)) / 2
    assert_allclose(ede.convert([model, other]).predict_proba(X), expected, atol=1e-12)


NO_PLUGIN_SCRIPT = """
import runpy, sys
sys.modules.update(catboost=None, ede_catboost=None)
runpy.run_module("ede_cli", run_name="__main__")
"""


def test_command_line_predicts_from_csv_without_catboost_or_the_plugin(tmp_path):
    model, X = fit_default_model()
    ede.convert(model).save(tmp_path / "model.ede")
    X.astype({"shop": float}).to_csv(tmp_path / "rows.csv", index=False)
    command = [sys.executable, "-c", NO_PLUGIN_SCRIPT, "predict", "model.ede", "rows.csv", "-o", "out.csv"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert_array_equal(pd.read_csv(tmp_path / "out.csv")["prediction"], model.predict(X))
