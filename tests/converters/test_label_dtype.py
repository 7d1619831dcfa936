from datetime import date

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier
from sklearn.ensemble import RandomForestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import ede
from ede_core import Head

X = np.random.default_rng(0).normal(size=(120, 2))
MODELS = {
    "forest": lambda: make_pipeline(StandardScaler(), RandomForestClassifier(3, max_depth=2, random_state=0)),
    "lightgbm": lambda: LGBMClassifier(n_estimators=3, n_jobs=1, verbose=-1),
}
LABELS = [
    *(np.array([0, 1], dtype) for dtype in ("int8", "uint64", "float32", "float64", "bool")),
    np.array(["no", "yes"]),
    np.array(["no", "yes"], object),
    *(np.array(["2021-01-01", "2022-01-01"], f"datetime64[{unit}]") for unit in ("ns", "D")),
]


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("labels", LABELS, ids=lambda labels: labels.dtype.name)
def test_labels_keep_their_dtype_through_a_file(name, labels):
    model = MODELS[name]().fit(X, labels[(X[:, 0] > 0).astype(int)])
    predictor = ede.load_bytes(ede.convert(model, X + 0.1, tolerance=0).to_bytes())
    np.testing.assert_array_equal(predictor.predict(X), model.predict(X), strict=True)
    np.testing.assert_array_equal(predictor.classes_, model.classes_, strict=True)
    assert predictor.predict_one(X[0]) == model.predict(X)[0]


@pytest.mark.parametrize("labels", LABELS, ids=lambda labels: labels.dtype.name)
def test_average_keeps_the_label_dtype(labels):
    model = MODELS["forest"]().fit(X, labels[(X[:, 0] > 0).astype(int)])
    np.testing.assert_array_equal(ede.convert([model, model]).predict(X), model.predict(X), strict=True)


@pytest.mark.parametrize("labels", LABELS[-2:], ids=lambda labels: labels.dtype.name)
def test_date_labels_calibrate_accuracy_and_are_reported_as_dates(labels):
    model = MODELS["lightgbm"]().fit(X, labels[(X[:, 0] > 0).astype(int)])
    rows = np.random.default_rng(1).normal(size=(1000, 2))
    for y in (model.predict(rows), pd.Series(model.predict(rows))):
        predictor = ede.convert(model, rows, y, guarantee="accuracy", tolerance=0.1)
        for summary in (predictor.report, predictor.audit(rows)):
            assert [entry.label[:10] for entry in summary.classes] == ["2021-01-01", "2022-01-01"]


def test_reasons_accept_a_date_label_in_any_form():
    predictor = ede.convert(MODELS["lightgbm"]().fit(X, LABELS[-2][(X[:, 0] > 0).astype(int)]))
    expected = np.sort(predictor.predict_contributions(X)[:, :-1])[:, ::-1]
    for label in (predictor.classes_[1], date(2022, 1, 1), "2022-01-01"):
        np.testing.assert_array_equal(predictor.predict_reasons(X, label=label).contributions, expected)
    for label in (date(2023, 1, 1), "soon", 1.5):
        with pytest.raises(ede.InputError, match="classes: '2021-01-01"):
            predictor.predict_reasons(X, label=label)


@pytest.mark.parametrize("label_dtype", ["int8", "bool", "U99999999", "float7", "datetime64[x]"])
def test_label_dtype_that_cannot_hold_the_classes_is_refused(label_dtype):
    with pytest.raises(ede.ModelError, match="cannot hold the classes"):
        Head((0.0,), classes=(0, 300), cutoff=0.0, label_dtype=label_dtype)
