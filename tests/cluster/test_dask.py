"""Runs on a real `dask.distributed` cluster of two worker processes."""

import os
import signal
import warnings

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from dask.distributed import Client, LocalCluster

import ede
from ede.integrations.dask import predict_dask
from support.deployment import (
    fit_churn_pipeline,
    generate_customers,
    make_churn_predictor,
    make_miscalibrated_predictor,
)

pytestmark = pytest.mark.cluster

ROWS = generate_customers(6000).assign(note="kept")


@pytest.fixture(scope="module")
def client():
    # Without these two, the status pages could listen on every interface.
    dashboards = {"dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=2, host="127.0.0.1", **dashboards) as cluster,
        Client(cluster) as client,
    ):
        yield client


def predict_locally(rows):
    return make_churn_predictor(guard=False).predict(rows).tolist()


def test_labels_match_local_with_nulls_and_empty_partitions(client, tmp_path):
    path = tmp_path / "model.ede"
    make_churn_predictor().save(path)
    frame = dd.from_pandas(ROWS.reset_index(names="id"), npartitions=6).query("id < 1000 or id >= 4000")
    assert 0 in frame.map_partitions(len).compute().tolist()
    scored = predict_dask(frame, path, guard=False)
    os.remove(path)
    result = scored.compute()
    assert result["prediction"].tolist() == predict_locally(result)
    assert result["prediction"].dtype == scored["prediction"].dtype
    pd.testing.assert_frame_equal(result.drop(columns="prediction"), frame.compute())


def test_partitions_may_have_different_categories(client):
    rows = ROWS.sort_values("town").set_axis([0] * len(ROWS))
    frame = dd.from_pandas(rows, npartitions=5, sort=False).astype({"town": "category"})
    assert predict_dask(frame, make_churn_predictor(guard=False))[
        "prediction"
    ].compute().tolist() == predict_locally(rows)


def test_each_worker_loads_the_model_once(client):
    def count_loads():
        from ede.integrations.cluster import _load_predictor

        return _load_predictor.cache_info().misses

    before = client.run(count_loads)
    predict_dask(dd.from_pandas(ROWS, npartitions=24), make_churn_predictor()).compute()
    assert {count - before[worker] for worker, count in client.run(count_loads).items()} in ({1}, {0, 1})


def test_drift_warning_reaches_client(client):
    frame = dd.from_pandas(ROWS, npartitions=3)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert (
            not predict_dask(frame, make_churn_predictor(), guard_column="drifted")["drifted"].any().compute()
        )
        assert not [warning for warning in caught if warning.category is ede.DriftWarning]
        scored = predict_dask(frame, make_miscalibrated_predictor(), guard_column="drifted").compute()
    assert [warning for warning in caught if warning.category is ede.DriftWarning]
    after = scored[scored["drifted"]]
    assert len(after) > len(ROWS) / 2
    assert after["prediction"].tolist() == make_churn_predictor().predict(after, exact=True).tolist()


def test_drift_warning_with_threaded_scheduler():
    with pytest.warns(ede.DriftWarning):
        predict_dask(dd.from_pandas(ROWS, npartitions=2), make_miscalibrated_predictor()).compute(
            scheduler="threads"
        )


def test_killed_worker_loses_no_rows(client, tmp_path):
    def kill_worker_once(partition):
        if partition.index[0] == 3000 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)
        return partition

    workers = set(client.run(os.getpid).values())
    scored = predict_dask(dd.from_pandas(ROWS, npartitions=12), make_churn_predictor(), guard=False)
    result = scored.map_partitions(kill_worker_once, meta=scored).compute()
    assert int((tmp_path / "killed").read_text()) in workers
    assert result["prediction"].tolist() == predict_locally(ROWS)


def test_probabilities_match_pipeline(client):
    pipeline = fit_churn_pipeline()
    scored = predict_dask(dd.from_pandas(ROWS, npartitions=3), ede.convert(pipeline), method="predict_proba")
    result = scored.compute()
    assert result["prediction"].dtype == scored["prediction"].dtype
    np.testing.assert_allclose(result["prediction"].tolist(), pipeline.predict_proba(ROWS), atol=1e-12)
