import tracemalloc
from collections import namedtuple

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from lightgbm import LGBMClassifier
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from xgboost import XGBClassifier

import ede

# XGBoost splits on the values themselves, so the last digit of a scaled one decides its side.
GRID = pd.DataFrame(np.random.default_rng(0).integers(0, 30, (1000, 2)), columns=["a", "b"])
PARITY = GRID.sum(axis=1).to_numpy() % 2


def fit_lightgbm(X, y, **parameters):
    return LGBMClassifier(n_estimators=20, n_jobs=1, verbose=-1, **parameters).fit(X, y)


def fit_scaled_xgboost(X, scaler=None):
    return make_pipeline(scaler or StandardScaler(), XGBClassifier(n_estimators=20, n_jobs=1)).fit(X, PARITY)


@pytest.fixture(scope="module")
def mixed_categories():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"city": rng.choice([*"uvw"], 300), "deck": rng.integers(1, 4, 300)}).astype(
        "category"
    )
    return frame, ede.convert(fit_lightgbm(frame, frame["deck"] == 2))


@pytest.mark.parametrize("by_column", [False, True])
@pytest.mark.parametrize(
    "make_container",
    [
        lambda X: X,
        lambda X: X.astype("Float32"),
        lambda X: X.astype({"a": "int16"}),
        pl.from_pandas,
        pa.table,
    ],
)
def test_scaler_precision_matches_sklearn(make_container, by_column):
    X = make_container(GRID.astype(np.float32))
    model = fit_scaled_xgboost(
        X, make_column_transformer((StandardScaler(), ["a", "b"])) if by_column else None
    )
    assert (ede.convert(model, X, tolerance=0).predict(X) == model.predict(X)).all()


def test_float32_batch_and_series_match_frame():
    X = GRID.astype(np.float32)
    predictor, expected = ede.convert(model := fit_scaled_xgboost(X)), model.predict(X)
    assert (predictor.predict(pa.RecordBatch.from_pandas(X)) == expected).all()
    assert [predictor.predict_one(row) for _, row in X[:200].iterrows()] == expected[:200].tolist()


@pytest.mark.parametrize(
    "make_container", [lambda X: X, lambda X: X.to_arrow().combine_chunks().to_batches()[0]]
)
def test_null_does_not_affect_other_rows(make_container):
    X = pl.from_pandas(GRID).cast(pl.Int16)
    predictor, expected = ede.convert(model := fit_scaled_xgboost(X)), model.predict(X)
    assert (predictor.predict(make_container(pl.concat([X, X.clear(1)])))[:-1] == expected).all()


def test_mixed_values_and_codes_are_refused(mixed_categories):
    frame, predictor = mixed_categories
    codes = frame.apply(lambda column: column.cat.codes)
    assert (predictor.predict(codes.to_numpy()) == (frame["deck"] == 2)).all()
    assert predictor.predict_one([0, 1]) and predictor.predict_one({"city": "u", "deck": 2})
    with pytest.raises(ede.InputError, match="codes throughout"):
        predictor.predict(frame.to_numpy())
    with pytest.raises(ede.InputError, match="codes throughout"):
        predictor.predict_one(("u", 2))
    with pytest.raises(ede.InputError, match="cannot be one of its categories"):
        predictor.predict(codes)


@pytest.mark.parametrize("cities", [[0, 1], [True, False]])
def test_table_numbers_are_not_read_as_text_codes(mixed_categories, cities):
    frame = mixed_categories[0][["city"]]
    with pytest.raises(ede.InputError, match="cannot be one of its categories"):
        ede.convert(fit_lightgbm(frame, frame["city"] == "u")).predict(pa.table({"city": cities}))


def test_named_tuple_is_read_by_name_and_na_is_missing(mixed_categories):
    _, predictor = mixed_categories
    assert predictor.predict_one(namedtuple("Row", ["deck", "city"])(2, "u"))
    assert predictor.predict_one({"city": pd.NA, "deck": 2})


def test_training_frame_names_are_accepted():
    multi_index = GRID.set_axis(pd.MultiIndex.from_tuples([("x", "mean"), ("x", "max")]), axis=1)
    similar_names = GRID.set_axis(["Total Sales", "total sales"], axis=1)
    for model, X in (
        (XGBClassifier(n_estimators=5).fit(multi_index, PARITY), multi_index),
        (fit_lightgbm(similar_names, PARITY), similar_names),
    ):
        assert (ede.convert(model).predict(X) == model.predict(X)).all()


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (pd.DataFrame({"a": [[1]], "b": [1]}), r"column 'a': \[1\] is not a number"),
        (pl.DataFrame({"a": [1], "b": pl.Series([1], dtype=pl.Int128)}), "column 'b' cannot be read"),
        ([[10**400, 1]], "too large"),
        (np.ma.array([["x", "y"]]), "'x' is not a number"),
        ({"a": [1], "b": [1]}, "cannot be a dict"),
        ([{"a": 1, "b": 1}, {"a": 1}], "row 1: the model needs a column named 'b'"),
        (sparse.coo_array(np.ones((1, 2, 2))), r"shape is \(1, 2, 2\)"),
    ],
)
def test_unreadable_input_error_names_the_cause(X, message):
    with pytest.raises(ede.InputError, match=message):
        ede.convert(fit_lightgbm(GRID, PARITY)).predict(X)


def test_empty_list_has_no_rows(mixed_categories):
    assert mixed_categories[1].predict([]).shape == (0,)


@pytest.mark.parametrize(
    "model",
    [
        LGBMClassifier(n_estimators=20, zero_as_missing=True, n_jobs=1, verbose=-1),
        XGBClassifier(n_estimators=5, max_depth=3, missing=0.5, n_jobs=1),
        RandomForestClassifier(5, max_depth=4, max_features=0.5, random_state=0),
    ],
)
def test_only_used_sparse_columns_are_densified(model):
    rng = np.random.default_rng(0)
    common = sparse.csr_matrix(rng.integers(0, 4, (3000, 6)) / 2)
    X = sparse.hstack([sparse.random(3000, 5000, 1e-3, rng=rng), common], "csr")
    model.fit(X[:1000], common[:1000, :3].sum(axis=1).A1 > 2)
    predictor = ede.convert(model, X[1000:], guard=False)
    assert (predictor.predict(X, exact=True) == model.predict(X)).all()
    early = predictor.predict(X)
    tracemalloc.start()
    try:
        assert (predictor.predict(X) == early).all()
        assert tracemalloc.get_traced_memory()[1] < 3e6
    finally:
        tracemalloc.stop()
