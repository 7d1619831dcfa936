"""The example service, under a real server on the loopback interface."""

import json
import runpy
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from threading import Thread

import numpy as np
import pandas as pd
import pytest
import uvicorn
from lightgbm import LGBMClassifier

import ede
from support.deployment import (
    fit_churn_pipeline,
    generate_customers,
    make_churn_predictor,
    make_miscalibrated_predictor,
)

SERVICE = Path(__file__).parents[2] / "examples" / "service.py"
ROWS = generate_customers(3000)
RECORDS = json.loads(ROWS.to_json(orient="records", double_precision=15))


@pytest.fixture
def send_request(request, tmp_path, monkeypatch):
    getattr(request, "param", make_churn_predictor)().save(tmp_path / "model.ede")
    monkeypatch.setenv("EDE_MODEL", str(tmp_path / "model.ede"))
    app = runpy.run_path(str(SERVICE))["create_app"]()
    server = uvicorn.Server(uvicorn.Config(app, log_config=None))

    def send_request(route, body=None):
        with closing(HTTPConnection(*listener.getsockname(), timeout=120)) as connection:
            method, content = ("GET", None) if body is None else ("POST", json.dumps(body))
            connection.request(method, route, content, {"Content-Type": "application/json"})
            response = connection.getresponse()
            return response.status, json.load(response)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = Thread(target=server.run, args=([listener],))
        thread.start()
        send_request.address = listener.getsockname()
        yield send_request
        server.should_exit = True
        thread.join()


def test_concurrent_requests_get_their_own_rows_labels_and_share_one_guard(send_request):
    batches = [{"rows": RECORDS[start : start + 50]} for start in range(0, 400, 50)]
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda batch: send_request("/predict", batch)[1]["predictions"], batches))
    assert [label for reply in replies for label in reply] == make_churn_predictor().predict(
        ROWS[:400], exact=True
    ).tolist()
    status, health = send_request("/health")
    assert (status, health["status"], health["guard"]["rows"]) == (200, "ok", 400)


def test_lists_empty_batches_and_bad_rows(send_request):
    reply = send_request("/predict", {"rows": [[None, 2, "Köln"]], "exact": True})
    assert reply == (200, {"predictions": ["leaves"]})
    assert send_request("/predict", {"rows": []}) == (200, {"predictions": []})
    for row, cause in [({"age": 3}, "'visits'"), ({**RECORDS[0], "age": "old"}, "'old'"), ([1], "3 columns")]:
        status, reply = send_request("/predict", {"rows": [RECORDS[0], row]})
        assert status == 422
        assert reply["detail"].startswith("row 1, ")
        assert cause in reply["detail"]
    assert send_request("/predict", {"rows": [[1, 2, "Bern"]] * 10_001})[0] == 422


@pytest.mark.parametrize("send_request", [make_miscalibrated_predictor], indirect=True)
@pytest.mark.filterwarnings("ignore::ede.DriftWarning")
def test_health_route_shows_a_tripped_guard(send_request):
    send_request("/predict", {"rows": RECORDS})
    status, health = send_request("/health")
    assert (status, health["status"], health["guard"]["tripped"]) == (200, "drifted", True)
    labels = send_request("/predict", {"rows": RECORDS[:50]})[1]["predictions"]
    assert labels == make_churn_predictor().predict(ROWS[:50], exact=True).tolist()


@pytest.mark.parametrize("send_request", [lambda: ede.convert(fit_churn_pipeline())], indirect=True)
def test_probabilities_and_reasons_match_the_library(send_request):
    pipeline = fit_churn_pipeline()
    status, reply = send_request("/predict", {"rows": RECORDS[:80], "probabilities": True, "reasons": 2})
    assert (status, reply["classes"]) == (200, pipeline.classes_.tolist())
    np.testing.assert_allclose(reply["probabilities"], pipeline.predict_proba(ROWS[:80]), atol=1e-12)
    columns = [[reason["column"] for reason in reasons] for reasons in reply["reasons"]]
    assert columns == ede.convert(pipeline).predict_reasons(ROWS[:80], 2).columns.tolist()


def convert_model_with_integer_categories():
    table = pd.DataFrame({"plan": pd.Categorical([30, 10, 2] * 100), "age": 0.0})
    return ede.convert(LGBMClassifier(n_estimators=20, n_jobs=1, verbose=-1).fit(table, table["plan"] == 2))


@pytest.mark.parametrize("send_request", [convert_model_with_integer_categories], indirect=True)
def test_list_reads_categories_by_value(send_request):
    rows = [[2, 0], {"plan": 2, "age": 0}, [30, 0]]
    assert send_request("/predict", {"rows": rows}) == (200, {"predictions": [True, True, False]})


def test_oversized_body_is_refused(send_request):
    with closing(HTTPConnection(*send_request.address, timeout=120)) as connection:
        connection.request("POST", "/predict", headers={"Content-Length": str(2**30)})
        assert connection.getresponse().status == 413
