"""Runs on a real MLflow, with a SQLite store and a scoring server on the loopback interface."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection

import mlflow
import numpy as np
import pytest
from sklearn.tree import DecisionTreeRegressor

import ede
from ede.integrations.mlflow import load_model, log_model, save_model
from support.deployment import fit_churn_pipeline, generate_customers
from support.doc_pages import get_environment

pytestmark = pytest.mark.cluster

ROWS = generate_customers(200)


@pytest.fixture(autouse=True)
def isolate_mlflow(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")


def test_logged_model_loads_as_predictor_and_pyfunc():
    pipeline = fit_churn_pipeline()
    predictor = ede.convert(pipeline)
    with mlflow.start_run():
        info = log_model(predictor, name="churn", input_example=ROWS[:5], metadata={"owner": "risk"})
    assert load_model(info.model_uri).to_bytes() == predictor.to_bytes()
    model = mlflow.pyfunc.load_model(info.model_uri)
    assert model.metadata.signature.inputs.input_names() == ["age", "visits", "town"]
    assert model.metadata.metadata == {"owner": "risk"}
    for rows in (ROWS, ROWS.astype({"town": "category"}).iloc[:, ::-1]):
        assert model.predict(rows).tolist() == pipeline.predict(ROWS).tolist()
        probabilities = model.predict(rows, params={"method": "predict_proba"})
        np.testing.assert_allclose(probabilities, pipeline.predict_proba(ROWS), atol=1e-12)


def test_unnamed_regressor_takes_arrays_and_bad_saves_are_refused(tmp_path):
    X = np.random.default_rng(0).normal(size=(50, 3))
    regressor = DecisionTreeRegressor(random_state=0).fit(X, X[:, :2])
    predictor = ede.convert(regressor)
    with pytest.raises(ede.InputError, match="no probabilities"):
        save_model(predictor, "model", method="predict_proba")
    save_model(predictor, "model")
    np.testing.assert_array_equal(mlflow.pyfunc.load_model("model").predict(X), regressor.predict(X))
    with pytest.raises(ede.InputError, match="already exists"):
        save_model(predictor, "model")


def post_json(port, body):
    with closing(HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        connection.request("POST", "/invocations", json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        return response.status, json.load(response)


def test_scoring_server_returns_probabilities_labels_and_errors():
    pipeline = fit_churn_pipeline()
    save_model(ede.convert(pipeline), "model", method="predict_proba")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [
        sys.executable,
        "-m",
        "mlflow",
        "models",
        "serve",
        "--model-uri",
        "model",
        "--env-manager",
        "local",
    ]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    options = {"env": get_environment(), "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, **options) as server:
        try:
            assert any("Uvicorn running" in line for line in server.stderr)
            records = json.loads(ROWS.to_json(orient="records", double_precision=15))
            probabilities = post_json(port, {"dataframe_records": records})[1]["predictions"]
            np.testing.assert_allclose(probabilities, pipeline.predict_proba(ROWS), atol=1e-12)
            reply = post_json(port, {"dataframe_records": records, "params": {"method": "predict"}})
            assert reply == (200, {"predictions": pipeline.predict(ROWS).tolist()})
            status, reply = post_json(port, {"dataframe_records": [records[0] | {"age": "old"}]})
            assert status == 400 and "'old' is not a number" in reply["message"]
        finally:
            os.killpg(server.pid, signal.SIGTERM)
