import datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from lightgbm import LGBMRegressor
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeRegressor

import ede
from ede_core import Column, Schema
from ede_core.levels import format_level
from ede_runtime.inputs.rows import InputBatch

CODES = np.arange(120) % 3


def make_object_frame(values):
    return pd.DataFrame({"job": pd.Series(values, dtype=object)})


def make_one_hot_tree(*steps):
    return make_pipeline(
        *steps, OneHotEncoder(handle_unknown="ignore"), DecisionTreeRegressor(random_state=0)
    )


@pytest.mark.parametrize("max_length", [3, 9, 33, 70, 128, 140])
@pytest.mark.parametrize("string_type", [pa.string(), pa.large_string(), pa.string_view()])
def test_text_lookup_agrees_with_a_dict(max_length, string_type):
    rng = np.random.default_rng(max_length)
    # A small alphabet makes prefixes, trailing NUL bytes and near misses common.
    words = [
        "".join(rng.choice(["a", "b"], length)) + "\0" * int(length % 3 == 1)
        for length in rng.integers(0, max_length, 600)
    ]
    column = Column("x", tuple(dict.fromkeys(words[:300])), "other")
    values = [*words, *(word[:-1] + "é" for word in words), *(word + "a" * 50 for word in words), None, ""]
    values = [values[index] for index in rng.permutation(len(values))]
    table = pa.table({"x": pa.chunked_array([values[:700], values[700:]], string_type)})
    expected = [np.nan if value is None else column.codes.get(value, len(column.codes)) for value in values]
    batch = InputBatch(Schema((column,)), table)
    for start, stop in [(0, len(values)), (3, 690), (701, len(values)), (5, 5)]:
        np.testing.assert_array_equal(batch.read_features(start, stop)[:, 0], expected[start:stop])


@pytest.mark.parametrize("dtype", ["str", "category", object])
def test_unknown_level_error_names_its_first_row(dtype):
    frame = pd.DataFrame({"x": ["a", None, "a", "z", "b"]}, dtype=dtype)
    batch = InputBatch(Schema((Column("x", ("a",), "error"),)), frame)
    np.testing.assert_array_equal(batch.read_features(0, 3)[:, 0], [0, np.nan, 0])
    with pytest.raises(ede.InputError, match="row 3, column 'x': the model does not know 'z'"):
        batch.read_features(1, 5)


@pytest.mark.parametrize(
    "make_model",
    [
        make_one_hot_tree,
        lambda: make_one_hot_tree(SimpleImputer(strategy="constant", fill_value="cook")),
        lambda: HistGradientBoostingRegressor(max_iter=3, categorical_features=["job"]),
    ],
)
def test_model_fitted_with_none_distinguishes_it_from_nan(make_model):
    X = make_object_frame(np.array(["cook", "vet", None])[CODES])
    model = make_model().fit(X, CODES)
    predictor, rows = ede.convert(model, X), make_object_frame(["cook", "vet", None, np.nan, "new"])
    np.testing.assert_array_equal(predictor.predict(rows), model.predict(rows))
    table = pl.DataFrame({"job": ["vet", None]})
    np.testing.assert_array_equal(predictor.predict(table), model.predict(table))
    assert predictor.predict_one({"job": None}) == predictor.predict_one([None]) == model.predict(rows)[2]


def test_none_that_an_imputer_would_skip_is_refused():
    X = pd.DataFrame({"age": np.array([1.0, 2.0, np.nan])[CODES]})
    rows = pd.DataFrame([{"age": None}])
    mean, constant = (
        make_pipeline(SimpleImputer(strategy=strategy), DecisionTreeRegressor()).fit(X, CODES)
        for strategy in ("mean", "constant")
    )
    assert ede.convert(mean).predict(rows) == mean.predict(rows)
    assert ede.convert(constant).predict([{"age": None}]) == constant.predict(X)[2]
    with pytest.raises(ede.InputError, match="column 'age': the pipeline does not treat None"):
        ede.convert(constant).predict(rows)


def test_identifiers_stay_exact_in_arrays_and_lists():
    X = (2**60 + CODES)[:, None]
    predictor = ede.convert(make_one_hot_tree().fit(X, CODES))
    np.testing.assert_array_equal(predictor.predict(X), CODES)
    np.testing.assert_array_equal(predictor.predict([*X[:3].tolist(), [0.5]])[:3], CODES[:3])
    with pytest.raises(ede.InputError, match="rounded value of 3 categories"):
        predictor.predict(X.astype(float))


def test_dates_and_intervals_match_by_value_before_a_booster():
    amounts = np.array([5, 15, 25])[CODES[::-1]]
    days = np.array(["2021-01-01", "2021-02-01", "2021-03-01"], "datetime64[ns]")[np.arange(120) // 40]
    X = pd.DataFrame({"band": pd.cut(amounts, [0, 10, 20, np.inf]), "day": days})
    encoder = make_column_transformer((OneHotEncoder(sparse_output=False), ["band", "day"]))
    model = make_pipeline(encoder, LGBMRegressor(n_estimators=5, n_jobs=1, verbose=-1))
    model.fit(X, amounts + 10 * X["day"].dt.month)
    predictor, expected = ede.convert(model, X), model.predict(X)
    for day in (
        datetime.date(2021, 1, 1),
        np.datetime64("2021-01"),
        "2021-01-01T00:00",
        pd.Timestamp(2021, 1, 1),
    ):
        assert predictor.predict_one({"band": "(20, inf]", "day": day}) == expected[0]
    np.testing.assert_array_equal(predictor.predict(X.astype(str)), expected)
    with pytest.raises(ede.InputError, match="column 'day': 20210101 cannot be one of its categories"):
        predictor.predict_one({"band": "(20, inf]", "day": 20210101})


def test_timestamps_keep_nanoseconds_and_compare_across_time_zones():
    timestamp = pd.Timestamp("2021-01-01 01:00:00.000000001", tz="Europe/Paris")
    assert format_level(timestamp, "datetime") == "2021-01-01T00:00:00.000000001Z"
    assert format_level(timestamp.tz_convert("Asia/Tokyo"), "datetime") == "2021-01-01T00:00:00.000000001Z"


def test_unsupported_category_type_is_refused_by_column():
    X = pd.DataFrame({"wait": pd.to_timedelta(CODES, "D").as_unit("ns")})
    with pytest.raises(ede.ModelError, match="column 'wait' has the category"):
        ede.convert(make_one_hot_tree().fit(X, CODES))


def test_members_with_different_levels_agree_on_none():
    X = make_object_frame(np.array(["cook", "vet", np.nan], object)[CODES])
    members = [
        make_one_hot_tree().fit(X, CODES),
        make_one_hot_tree().fit(X.replace("vet", "clerk"), CODES),
        HistGradientBoostingRegressor(max_iter=3, categorical_features=["job"]).fit(X, CODES),
    ]
    table = pl.DataFrame({"job": ["vet", None, "clerk"]})
    expected = np.mean([member.predict(table) for member in members], axis=0)
    np.testing.assert_allclose(ede.convert(members).predict(table), expected)


def test_intervals_in_a_polars_validation_table_reach_the_framework():
    X = pd.DataFrame({"band": pd.cut(CODES, [-1, 0, 1, 2])})
    table = pl.from_arrow(pa.table({"band": pa.array(X["band"].astype("interval").array)}))
    assert "120 validation" in str(ede.convert(make_one_hot_tree().fit(X, CODES), table).report)
