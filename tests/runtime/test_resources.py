"""Memory is released without the garbage collector, and a forked child inherits no held lock."""

import gc
import os
import pickle
import signal
import threading
import time
import tracemalloc
import weakref

import numpy as np
import pytest
from lightgbm import LGBMClassifier
from scipy import sparse

import ede
from ede_engine.native import workspace_pool
from ede_engine.request.builder import RequestDefinition

X = np.random.default_rng(0).normal(size=(6000, 6)).astype(np.float32)


@pytest.fixture(scope="module")
def model():
    model = LGBMClassifier(n_estimators=40, num_leaves=8, n_jobs=1, verbose=-1)
    return model.fit(X[:2000], X[:2000, 0] + X[:2000, 1] > 0)


@pytest.fixture
def without_garbage_collector():
    gc.disable()
    yield
    gc.enable()


def convert_and_predict(model):
    predictor = ede.convert(model, X[2000:])
    for method in (predictor.predict, predictor.predict_proba, predictor.evaluate, predictor.audit):
        method(X)
    predictor.predict(sparse.csr_matrix(X[:100]))
    predictor.predict_one(X[0])
    return predictor


def test_dropped_predictor_and_conversion_buffers_are_freed(model, without_garbage_collector):
    convert_and_predict(model)  # The first use imports and compiles, which creates cycles in numba.
    tracemalloc.start()
    try:
        predictor = convert_and_predict(model)
        references = weakref.ref(predictor), weakref.ref(predictor.sequence)
        del predictor
        retained_bytes, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert [reference() for reference in references] == [None, None]
    assert retained_bytes < 200_000 < peak_bytes / 5


def test_workspaces_of_concurrent_calls_are_freed(model, monkeypatch):
    thread_count, workspaces = 8, weakref.WeakSet()
    barrier, create_workspace = threading.Barrier(thread_count), RequestDefinition.create_workspace

    def create_workspace_concurrently(self):
        if threading.current_thread() is not threading.main_thread():
            barrier.wait(60)
        workspaces.add(workspace := create_workspace(self))
        return workspace

    monkeypatch.setattr(workspace_pool, "_MAX_IDLE_BYTES", 1)
    monkeypatch.setattr(RequestDefinition, "create_workspace", create_workspace_concurrently)
    predictor = ede.convert(model, threads=1)
    predictor.predict_proba(X)
    idle_count = len(workspaces)
    # Without an idle workspace, every thread creates one and reaches the barrier.
    for instance in [
        instance for instance in gc.get_objects() if type(instance) is workspace_pool.WorkspacePool
    ]:
        instance._idle.clear()
    threads = [threading.Thread(target=predictor.predict_proba, args=[X]) for _ in range(thread_count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not barrier.broken
    assert 1 <= len(workspaces) <= idle_count


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_child_forked_while_another_thread_predicts_can_predict(model):
    predictors, stop = [convert_and_predict(model)], threading.Event()
    serialized = pickle.dumps(predictors[0])

    def predict_until_stopped():
        while not stop.is_set():
            predictors[0] = pickle.loads(serialized)  # A new guard audits every row.
            for row in X[:2000]:
                predictors[0].predict_one(row)

    thread = threading.Thread(target=predict_until_stopped)
    thread.start()
    try:
        for _ in range(30):
            time.sleep(0.002)
            if (pid := os.fork()) == 0:
                signal.alarm(60)
                os._exit(0 if len(predictors[0].predict(X[:50])) == 50 else 1)
            assert os.waitpid(pid, 0)[1] == 0
    finally:
        stop.set()
        thread.join()
