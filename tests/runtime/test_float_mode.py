from contextlib import contextmanager

import numpy as np
import pytest
from scipy import sparse
from xgboost import XGBClassifier

import ede
from ede_engine.native import float_mode

X = np.random.default_rng(0).integers(-1, 2, (300, 2)).astype("float32")


@contextmanager
def flush_to_zero():
    previous_bits = float_mode._exchange_flush_bits(float_mode._FLUSH_BITS)
    try:
        assert np.float32(1e-30) * np.float32(1e-10) == 0
        yield
        assert np.float32(1e-30) * np.float32(1e-10) == 0, "the caller's mode must be restored"
    finally:
        float_mode._exchange_flush_bits(previous_bits)


@pytest.fixture(scope="module")
def model():
    return XGBClassifier(n_estimators=5, n_jobs=1).fit(X, X[:, 0] >= 0)


@pytest.mark.parametrize("source", ["converted before", "converted", "loaded"])
def test_split_at_zero_is_unaffected_by_flush_to_zero(model, source, tmp_path):
    predictor = ede.convert(model)
    predictor.save(tmp_path / "model.ede")
    large_batch = np.tile(X, (500, 1))
    with flush_to_zero():
        if source != "converted before":
            predictor = ede.convert(model) if source == "converted" else ede.load(tmp_path / "model.ede")
        labels = predictor.predict(large_batch)
        row_labels = [predictor.predict_one(row) for row in X[:20]]
        probabilities = predictor.predict_proba(X)
        sparse_labels = predictor.predict(sparse.csr_matrix(X))
    np.testing.assert_array_equal(labels, model.predict(large_batch))
    assert row_labels == model.predict(X[:20]).tolist()
    np.testing.assert_allclose(probabilities, model.predict_proba(X), rtol=1e-5)
    np.testing.assert_array_equal(sparse_labels, model.predict(sparse.csr_matrix(X)))
