"""Sparse matrices that are too wide to densify are scored row by row, with the same results."""

import tracemalloc

import numpy as np
import pytest
from scipy import sparse
from sklearn.ensemble import ExtraTreesClassifier

import ede
from ede_runtime.inputs import rows


@pytest.fixture(scope="module")
def fitted():
    X = sparse.random_array((1500, 400), density=0.05, format="csr", dtype=np.float32, rng=0)
    y = np.asarray(X[:, :200].sum(axis=1) > X[:, 200:].sum(axis=1))
    model = ExtraTreesClassifier(9, random_state=0).fit(X[:1000], y[:1000])
    return model, ede.convert(model, X[1000:], tolerance=0.2), X[1000:]


@pytest.fixture(autouse=True)
def lower_min_width(monkeypatch):
    monkeypatch.setattr(rows, "MIN_SPARSE_COLUMNS", 100)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32])
def test_results_match_the_dense_matrix(fitted, dtype):
    model, predictor, X = fitted
    X = (X * 3).astype(dtype)
    np.testing.assert_array_equal(predictor.predict(X, exact=True), model.predict(X))
    np.testing.assert_array_equal(predictor.predict_proba(X), predictor.predict_proba(X.toarray()))
    unguarded = ede.Predictor(predictor.sequence, predictor.plan, predictor.report, guard=False)
    np.testing.assert_array_equal(unguarded.predict(X), unguarded.predict(X.toarray()))
    np.testing.assert_array_equal(unguarded.evaluate(X).stages, unguarded.evaluate(X.toarray()).stages)
    assert predictor.predict(X[:0]).shape == (0,)


def test_duplicate_entries_are_summed(fitted):
    _, predictor, X = fitted
    halves = sparse.csr_array((X.data.repeat(2) / 2, X.indices.repeat(2), 2 * X.indptr), X.shape)
    np.testing.assert_array_equal(predictor.predict_proba(halves), predictor.predict_proba(X))


def test_a_refused_value_is_reported_with_its_row(fitted):
    _, predictor, X = fitted
    X = X.copy()
    X.data[X.indptr[7]] = np.inf
    with pytest.raises(ede.InputError) as dense_error:
        predictor.predict(X.toarray(), exact=True)
    with pytest.raises(ede.InputError) as sparse_error:
        predictor.predict(X, exact=True)
    assert str(sparse_error.value) == str(dense_error.value)


def test_the_matrix_is_not_densified(fitted):
    _, predictor, X = fitted
    predictor.predict(X, exact=True)
    tracemalloc.start()
    predictor.predict(X, exact=True)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < X.toarray().nbytes / 2


@pytest.mark.parametrize("matrix_type", [sparse.csr_array, sparse.csc_array])
@pytest.mark.parametrize(("index", "first_end"), [(400, 1), (-1, 1), (0, 10**6)])
def test_indices_outside_the_shape_are_refused(fitted, matrix_type, index, first_end):
    model, predictor, _ = fitted
    X = matrix_type(([1.0], [index], [0, first_end, *[1] * 399]), shape=(400, 400))
    pruned_predictor = ede.convert(ExtraTreesClassifier(1, max_depth=1).fit(np.eye(400)[:2], model.classes_))
    for predict in (predictor.predict, pruned_predictor.predict):
        with pytest.raises(ede.InputError, match="not a valid sparse matrix"):
            predict(X)
