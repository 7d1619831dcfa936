"""Containers that carry column names are read by name or refused, never by position."""

from collections import OrderedDict, namedtuple
from types import MappingProxyType

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from lightgbm import LGBMClassifier
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeRegressor
from xgboost import XGBRegressor

import ede

rng = np.random.default_rng(0)
FRAME = pd.DataFrame({"a": rng.normal(size=900), "b": rng.normal(size=900), "plan": rng.integers(1, 5, 900)})
FRAME["plan"] = FRAME["plan"].astype("category")
LABELS = (FRAME["a"] > 0) ^ (FRAME["plan"] == 2)
REORDERED = FRAME[["plan", "b", "a"]].assign(note="ignored")
NAMED_ROWS = {
    "dicts": REORDERED.to_dict("records"),
    "other mappings": [MappingProxyType(row) for row in REORDERED.to_dict("records")],
    "loose names": REORDERED.rename(columns=str.upper).to_dict("records", into=OrderedDict),
    "named tuples": list(REORDERED.itertuples()),
    "series": [row for _, row in REORDERED.iterrows()],
    "structured array": REORDERED.to_records(),
}


@pytest.fixture(scope="module")
def model():
    return LGBMClassifier(n_estimators=8, min_data_per_group=5, n_jobs=1, verbose=-1).fit(
        FRAME[:400], LABELS[:400]
    )


@pytest.mark.parametrize("name", NAMED_ROWS)
def test_named_rows_work_in_every_method(model, name):
    rows = NAMED_ROWS[name]
    predictor = ede.convert(model, rows[400:], tolerance=0)
    assert "200 validation" in str(predictor.report)
    np.testing.assert_array_equal(predictor.predict(rows), model.predict(FRAME))
    np.testing.assert_array_equal(predictor.evaluate(rows).labels, model.predict(FRAME))
    np.testing.assert_allclose(predictor.predict_proba(rows), model.predict_proba(FRAME))
    np.testing.assert_allclose(predictor.decision_function(rows), model.predict(FRAME, raw_score=True))
    assert predictor.audit(rows) == predictor.audit(FRAME)
    assert [predictor.predict_one(row) for row in rows[:40]] == model.predict(FRAME[:40]).tolist()


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (pl.from_pandas(REORDERED).lazy(), "polars LazyFrame, whose column names cannot be read"),
        (pa.table(REORDERED).to_reader(), "RecordBatchReader, whose column names cannot be read"),
        ([namedtuple("Row", "x y z")(0.0, 0.0, 1)], "needs columns named 'a', 'b', 'plan'"),
        (list(FRAME.rename(columns={"a": "A "}).itertuples(index=False)), "itertuples.* renames"),
        ([[0.0, 0.0, 1], {"a": 0.0, "b": 0.0, "plan": 1}], "row 0: this list has no column names"),
        ([{"a": 0.0, "b": 0.0, "plan": 1}, {"a": "x", "b": 0.0, "plan": 1}], "row 1, column 'a'"),
    ],
)
def test_names_that_cannot_be_matched_are_refused(model, rows, message):
    with pytest.raises(ede.InputError, match=message):
        ede.convert(model).predict(rows)


def test_number_that_lightgbm_would_read_as_a_code_is_refused(model):
    codes = pl.from_pandas(FRAME.assign(plan=FRAME["plan"].cat.codes))
    with pytest.raises(ede.InputError, match=r"column 'plan': \d may be a category or.*X.to_pandas"):
        ede.convert(model).predict(codes)


def test_array_may_include_the_columns_that_a_pipeline_drops():
    X = FRAME.astype("float64")
    columns = make_column_transformer(("passthrough", ["plan", "a"]))
    model = make_pipeline(columns, DecisionTreeRegressor(max_depth=4)).fit(X, LABELS)
    predictor, expected = ede.convert(model, X.to_numpy()), model.predict(X)
    for rows in (X.to_numpy(), X.to_numpy().tolist(), X[["a", "plan"]], X[["a", "plan"]].to_numpy()):
        np.testing.assert_array_equal(predictor.predict(rows), expected)
    assert predictor.predict_one(X.to_numpy()[0]) == predictor.predict_one(X.iloc[0].tolist()) == expected[0]
    with pytest.raises(ede.InputError, match="takes 3 columns, but the rows have 4"):
        predictor.predict(np.zeros((1, 4)))


def test_sparse_frame_is_refused_only_where_scikit_learn_makes_it_a_sparse_matrix():
    X = FRAME[["a", "b"]].clip(lower=0).astype(pd.SparseDtype(float, 0.0))
    model = make_pipeline(StandardScaler(with_mean=False), XGBRegressor(n_estimators=3, n_jobs=1)).fit(
        X, LABELS
    )
    predictor = ede.convert(model)
    with pytest.raises(ede.InputError, match="column 'a' has a sparse dtype"):
        predictor.predict(X)
    np.testing.assert_allclose(predictor.predict(X.sparse.to_coo()), model.predict(X), rtol=1e-6)
    tree = DecisionTreeRegressor(max_depth=3).fit(X, LABELS)
    np.testing.assert_array_equal(ede.convert(tree).predict(X), tree.predict(X))
