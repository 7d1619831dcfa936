"""Generated data and a parity assertion for the scikit-learn adapter's tests."""

import warnings

import numpy as np
import pandas as pd
from sklearn.multiclass import OneVsRestClassifier

import ede
from ede_converters.verification.parity import list_members
from ede_converters.verification.verify import verify_reading
from ede_core import Plan, read_model
from ede_core.report import Report
from ede_runtime.predictor import Predictor


def generate_numeric_data(classes=2, *, with_missing=False, rows=300, seed=0):
    """Return (X, y), rounded so that new rows repeat training values. `classes=0` is regression."""
    rng = np.random.default_rng(seed)
    X = (rng.normal(size=(rows, 4)) * [1, 30, 0.1, 3] + [0, 100, 0, 7]).round(2)
    score = X[:, 0] - X[:, 1] / 40 + 5 * X[:, 2] + rng.normal(scale=0.6, size=rows)
    if with_missing:
        X[rng.random(X.shape) < 0.1 + 0.2 * (score > -2)[:, None]] = np.nan
    if not classes:
        return X, np.exp(score / 2 + 1)
    return X, np.digitize(score, np.quantile(score, np.arange(1, classes) / classes))


def generate_orders(*, rows=500, seed=0, with_missing=True):
    """Return a frame with strings, rare levels, integer codes, booleans, an id and a date, and labels."""
    rng = np.random.default_rng(seed)
    X, y = generate_numeric_data(with_missing=with_missing, rows=rows, seed=seed)
    city = rng.choice(6, rows, p=[0.3, 0.25, 0.2, 0.15, 0.05, 0.05])
    floor = rng.integers(-1, 12, rows)
    table = pd.DataFrame(
        {
            "id": [f"{seed}-{row}" for row in range(rows)],
            "price": X[:, 0],
            "city": np.array(["Oslo", "Lima", "NA", "?", "Köln", "007"], object)[city],
            "weight": X[:, 1],
            "floor": floor,
            "gift": rng.random(rows) < 0.3,
            "day": pd.date_range("2020-01-01", periods=rows),
        }
    )
    is_missing = with_missing & (rng.random(rows) < 0.15)
    table.loc[is_missing, "city"] = np.nan
    return table, y ^ (city % 2) ^ (floor % 5 == 0) | is_missing


def add_unseen_levels(table):
    table = table.copy()
    table.loc[::7, "city"], table.loc[::11, "floor"] = "Atlantis", 40
    return table


def assert_matches(model, X, tmp_path):
    """Assert parity with the framework: the saved file on `X`, and the reading on edge rows."""
    reading = read_model(model)
    assert "generated edge rows" in verify_reading(reading, X)[0]
    sequence = reading.sequence
    Predictor(sequence, Plan.exact(sequence), Report("test", sequence.n_stages)).save(tmp_path / "model.ede")
    predictor = ede.load(tmp_path / "model.ede")
    is_float32 = any(part.head.precision == "float32" for part in (sequence, *list_members(sequence)))
    tolerances = {"rtol": 1e-5, "atol": 1e-6} if is_float32 else {"atol": 1e-12}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if predictor.classes_ is None and not sequence.head.is_multilabel:
            np.testing.assert_allclose(predictor.predict(X), model.predict(X), **tolerances)
            return predictor
        assert predictor.predict(X).tolist() == model.predict(X).tolist()
        # OneVsRestClassifier can offer a method that its members lack.
        owners = (model, *model.estimators_) if isinstance(model, OneVsRestClassifier) else (model,)
        for method in ("predict_proba", "decision_function"):
            if all(hasattr(owner, method) for owner in owners):
                actual, expected = (getattr(owner, method)(X) for owner in (predictor, model))
                np.testing.assert_allclose(actual, expected, **tolerances)
    return predictor
