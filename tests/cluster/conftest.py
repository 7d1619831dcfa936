"""The default environment has no Spark, Dask or MLflow, so only `-m cluster` collects these modules."""

import os

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"


def pytest_ignore_collect(config):
    return True if config.getoption("markexpr") != "cluster" else None
