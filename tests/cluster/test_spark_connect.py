"""Runs on a real local Spark Connect server, in a separate process with its own JVM."""

import os
import socket
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import ede
from support.deployment import fit_churn_pipeline, generate_customers

pytestmark = pytest.mark.cluster

CLIENT = """
import sys
import pyarrow.parquet
from pyspark import SparkConf, SparkContext
from pyspark.sql.connect.session import SparkSession
import ede

settings = {
    "spark.plugins": "org.apache.spark.sql.connect.SparkConnectPlugin",
    "spark.connect.grpc.binding.address": "127.0.0.1",
    "spark.connect.grpc.binding.port": sys.argv[1],
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.ui.enabled": "false",
}
context = SparkContext("local[1]", conf=SparkConf().setAll(settings.items()))
with context, SparkSession(f"sc://127.0.0.1:{sys.argv[1]}") as spark:
    frame = spark.read.parquet(sys.argv[2]).repartition(3)
    assert ".connect." in type(frame).__module__
    frame = ede.predict_spark(frame, "model.ede", guard_column="drifted")
    frame = ede.predict_spark(frame, "model.ede", method="predict_proba", column="probabilities")
    pyarrow.parquet.write_table(frame.toArrow(), "scored.parquet")
"""


def test_labels_and_probabilities_match_pipeline(tmp_path):
    pipeline, rows = fit_churn_pipeline(), generate_customers(1000)
    ede.convert(pipeline).save(tmp_path / "model.ede")
    rows.reset_index(names="id").to_parquet(tmp_path / "rows.parquet")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    environment = os.environ | {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable}
    command = [sys.executable, "-c", CLIENT, str(port), tmp_path / "rows.parquet"]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, timeout=900)
    scored = pd.read_parquet(tmp_path / "scored.parquet").sort_values("id")
    assert scored["prediction"].tolist() == pipeline.predict(rows).tolist()
    np.testing.assert_allclose(np.stack(scored["probabilities"]), pipeline.predict_proba(rows), atol=1e-12)
    assert not scored["drifted"].any()
