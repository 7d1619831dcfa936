"""Tests of scoring jobs that need no cluster. The others are in tests/cluster/."""

import pickle

import numpy as np
import pytest
from sklearn.tree import DecisionTreeRegressor

import ede
from ede.integrations.cluster import create_job
from support.deployment import generate_customers, make_churn_predictor, make_miscalibrated_predictor

ROWS = generate_customers(3000)


def make_job(model, names=tuple(ROWS.columns), **settings):
    defaults = {
        "method": "predict",
        "features": None,
        "column": "prediction",
        "guard_column": None,
        "exact": False,
    }
    return create_job(model, names, **defaults | {"threads": 1, "guard": True} | settings)


def make_unnamed_predictor(outputs):
    return ede.convert(DecisionTreeRegressor().fit(np.eye(2), np.eye(2)[:, :outputs]))


def test_job_copies_share_a_guard_and_new_jobs_do_not():
    first = make_job(make_miscalibrated_predictor())
    with pytest.warns(ede.DriftWarning):
        assert first.score(ROWS)[1]
    assert pickle.loads(pickle.dumps(first)).score(ROWS[:1])[1]
    assert not make_job(make_miscalibrated_predictor()).score(ROWS[:1])[1]


def test_tripped_predictor_stays_exact_on_workers():
    predictor = make_miscalibrated_predictor()
    with pytest.warns(ede.DriftWarning):
        predictor.predict(ROWS)
    assert (
        make_job(predictor).score(ROWS[:20])[0]["prediction"].to_pylist()
        == predictor.predict(ROWS[:20], exact=True).tolist()
    )


def test_columns_are_matched_by_name_or_features():
    assert make_job(make_churn_predictor(), ["id", "Town", "visits", "age"]).column_indices == (3, 2, 1)
    assert make_job(make_unnamed_predictor(1), ["id", "b", "a"], features=["a", "b"]).column_indices == (2, 1)


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        (make_churn_predictor, {"names": ["age", "town"]}, "'visits'"),
        (make_churn_predictor, {"column": "AGE"}, "already has a column 'AGE'"),
        (make_churn_predictor, {"guard_column": "prediction"}, "already has a column 'prediction'"),
        (make_churn_predictor, {"threads": 0}, "threads"),
        (DecisionTreeRegressor, {}, "ede.convert"),
        (lambda: "no-such-model.ede", {}, "no-such-model.ede"),
        (lambda: make_unnamed_predictor(1), {}, r"features=\["),
        (make_churn_predictor, {"method": "save"}, "method is 'save'"),
        (lambda: make_unnamed_predictor(1), {"names": "ab", "method": "predict_proba"}, "no probabilities"),
    ],
)
def test_invalid_job_is_refused_on_driver(model, settings, message):
    with pytest.raises(ede.EdeError, match=message):
        make_job(model(), **settings)


@pytest.mark.parametrize("method", ["predict", "predict_contributions"])
def test_several_outputs_become_nested_lists(method):
    predictor, X = make_unnamed_predictor(2), np.eye(2)[[0, 1, 1]]
    job = make_job(predictor, "ab", method=method)
    values, empty_values = (job.score(rows)[0]["prediction"] for rows in (X, X[:0]))
    assert values.to_pylist() == getattr(predictor, method)(X).tolist()
    assert (len(empty_values), empty_values.type) == (0, values.type)
