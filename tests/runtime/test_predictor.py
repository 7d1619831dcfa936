import multiprocessing
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from lightgbm import LGBMClassifier
from scipy import sparse

import ede
from ede_runtime import parallel
from support.deployment import generate_customers, make_churn_predictor

CUSTOMERS = generate_customers(3000)
NUMERIC_ROWS = np.random.default_rng(0).integers(-50, 50, size=(6000, 5)).astype(np.float64)


@pytest.fixture(scope="module")
def numeric_predictor():
    model = LGBMClassifier(n_estimators=60, num_leaves=8, n_jobs=1, verbose=-1)
    model.fit(NUMERIC_ROWS[:2000], NUMERIC_ROWS[:2000, :3].sum(axis=1) > 0)
    return ede.convert(model, NUMERIC_ROWS[2000:], guard=False)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(parallel, "MAX_CHUNK_ROWS", 1024)
    monkeypatch.setattr(parallel, "MIN_STAGES_PER_THREAD", 100)


def copy_with_threads(predictor, threads):
    return ede.Predictor(predictor.sequence, predictor.plan, predictor.report, threads=threads, guard=False)


def collect_outputs(predictor, X):
    early = predictor.evaluate(X)
    return (
        early.labels,
        early.stages,
        early.scores,
        predictor.predict(X, exact=True),
        predictor.predict_proba(X),
    )


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_outputs_are_independent_of_chunk_size_and_thread_count(threads, request):
    expected = collect_outputs(copy_with_threads(make_churn_predictor(), 1), CUSTOMERS)
    request.getfixturevalue("small_chunks")
    np.testing.assert_equal(
        collect_outputs(copy_with_threads(make_churn_predictor(), threads), CUSTOMERS), expected
    )


@pytest.mark.parametrize("size", [1, 7, 32, 513])
def test_outputs_are_independent_of_batch_size(size):
    predictor, rows = make_churn_predictor(guard=False), CUSTOMERS[: 20 * size]
    parts = [collect_outputs(predictor, rows[start : start + size]) for start in range(0, len(rows), size)]
    np.testing.assert_equal(
        tuple(map(np.concatenate, zip(*parts, strict=True))), collect_outputs(predictor, rows)
    )


@pytest.mark.parametrize(
    "make_container",
    [
        np.asfortranarray,
        lambda X: X.astype(np.float32),
        lambda X: X.astype(np.int64),
        lambda X: X.astype(">f8"),
        lambda X: np.repeat(X, 2, axis=1)[:, ::2],
        lambda X: X[::-1].copy()[::-1],
        lambda X: X.tolist(),
        sparse.csr_matrix,
        sparse.csc_array,
        pd.DataFrame,
        lambda X: pd.DataFrame(X).astype({0: "int64", 1: "float32", 2: "Int16"}),
        pl.DataFrame,
        lambda X: pa.table(list(X.T), list("abcde")),
    ],
)
def test_outputs_are_independent_of_container(numeric_predictor, make_container):
    predictor = numeric_predictor
    np.testing.assert_equal(
        collect_outputs(predictor, make_container(NUMERIC_ROWS)), collect_outputs(predictor, NUMERIC_ROWS)
    )


def test_integers_beyond_float32_keep_their_precision():
    frame = pd.DataFrame({"id": 2**24 + np.arange(2000) % 8, "noise": np.float32(0)})
    model = LGBMClassifier(n_estimators=20, n_jobs=1, verbose=-1).fit(frame, frame["id"] % 2)
    assert (ede.convert(model).predict(frame) == frame["id"] % 2).all()


@pytest.mark.parametrize("exact", [False, True])
def test_predict_one_matches_batch_prediction(exact):
    predictor, rows = make_churn_predictor(guard=False), CUSTOMERS[:300].copy()
    rows.loc[::7, "town"] = "Unseen"
    records, expected = rows.to_dict("records"), predictor.predict(rows, exact=exact).tolist()
    assert [predictor.predict_one(record, exact=exact) for record in records] == expected
    assert [predictor.predict_one([*record.values()], exact=exact) for record in records] == expected
    assert [predictor.predict_one(row, exact=exact) for _, row in rows.iterrows()] == expected


def test_unnamed_numbers_are_category_codes_as_in_lightgbm():
    frame = pd.DataFrame({"size": pd.Categorical(np.arange(300) % 3 + 1), "noise": 0.0})
    model = LGBMClassifier(n_estimators=20, n_jobs=1, verbose=-1).fit(frame, frame["size"] == 2)
    predictor = ede.convert(model)
    assert model.booster_.predict(np.array([[1, 0], [2, 0]])).round().tolist() == [1, 0]
    assert [predictor.predict_one([code, 0]) for code in (1, 2)] == [True, False]
    assert [predictor.predict_one({"size": size, "noise": 0}) for size in (1, 2)] == [False, True]


def test_empty_batch_returns_empty_outputs(numeric_predictor):
    for predictor, rows in (make_churn_predictor(), CUSTOMERS), (numeric_predictor, NUMERIC_ROWS):
        for empty, full in zip(
            collect_outputs(predictor, rows[:0]), collect_outputs(predictor, rows), strict=True
        ):
            assert (empty.shape, empty.dtype) == ((0, *full.shape[1:]), full.dtype)


def test_concurrent_calls_return_correct_predictions(numeric_predictor):
    predictor = numeric_predictor
    expected = predictor.predict(NUMERIC_ROWS)

    def check_predictions(start):
        return (
            np.array_equal(predictor.predict(NUMERIC_ROWS[start:]), expected[start:])
            and predictor.predict_one(NUMERIC_ROWS[start]) == expected[start]
        )

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(check_predictions, range(0, 4000, 10)))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("method", sorted({"fork", "spawn"} & {*multiprocessing.get_all_start_methods()}))
def test_predictor_works_in_child_process_after_using_threads(method, small_chunks):
    predictor = copy_with_threads(make_churn_predictor(), 2)
    expected = predictor.predict(CUSTOMERS)
    with multiprocessing.get_context(method).Pool(1) as pool:
        assert (pool.apply_async(predictor.predict, (CUSTOMERS,)).get(120) == expected).all()


def test_pickle_contains_no_kernel_or_framework_object():
    predictor = make_churn_predictor(guard=False)
    expected, data = collect_outputs(predictor, CUSTOMERS), pickle.dumps(predictor)
    assert not any(name in data for name in (b"numba", b"ede_engine", b"lightgbm."))
    np.testing.assert_equal(collect_outputs(pickle.loads(data), CUSTOMERS), expected)


def test_large_batch_is_converted_in_chunks(numeric_predictor):
    predictor, X = copy_with_threads(numeric_predictor, 1), np.tile(NUMERIC_ROWS.astype(np.int64), (200, 1))
    predictor.predict(X[:10])
    tracemalloc.start()
    try:
        predictor.predict(X)
        assert tracemalloc.get_traced_memory()[1] < X.nbytes / 3  # a float32 copy would take half
    finally:
        tracemalloc.stop()
