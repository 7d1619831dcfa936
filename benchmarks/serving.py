"""Times the probabilities of 500 LightGBM trees through each serving interface, on one thread.

    python -m benchmarks.serving DATA_DIRECTORY [--interfaces NAME ...]

The baseline is the fitted estimator's `predict_proba` on the same rows as a pandas frame, in this process.
"""

import argparse
import http.client
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
from threadpoolctl import threadpool_limits

import ede
from benchmarks.datasets import load_split, to_float32_array
from benchmarks.models import load_or_fit_model
from benchmarks.report import print_table
from benchmarks.timing import PASS_COUNT, measure_seconds_per_call

BATCH_SIZES = (1, 32, 10_000)
EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "examples"


class Interface(NamedTuple):
    prepare: Callable[[pd.DataFrame], Any]
    """From a pandas frame to the interface's input. Not timed."""
    score: Callable[[Any], Any]


def to_mappings(frame: pd.DataFrame) -> list[dict[str, Any]]:
    return pa.Table.from_pandas(frame, preserve_index=False).to_pylist()


def to_text_categories(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.astype(dict.fromkeys(frame.select_dtypes("category"), "str"))


@contextmanager
def open_library(prepare: Callable[[pd.DataFrame], Any], path: Path) -> Iterator[Interface]:
    yield Interface(prepare, ede.load(path, threads=1).predict_proba)


@contextmanager
def open_base_margin(path: Path) -> Iterator[Interface]:
    predictor = ede.load(path, threads=1)
    yield Interface(pd.DataFrame, lambda rows: predictor.predict_proba(rows, base_margin=np.ones(len(rows))))


@contextmanager
def open_polars(path: Path) -> Iterator[Interface]:
    predictor = ede.load(path, threads=1)
    probability = pl.struct(pl.all()).map_batches(
        lambda rows: pl.Series(predictor.predict_proba(rows.struct.unnest())[:, 1]),
        return_dtype=pl.Float64,
        is_elementwise=True,
    )
    yield Interface(pl.from_pandas, lambda rows: rows.lazy().select(probability).collect())


@contextmanager
def open_duckdb(path: Path) -> Iterator[Interface]:
    import duckdb

    predictor, connection = ede.load(path, threads=1), duckdb.connect(config={"threads": 1})

    def score(rows: Any) -> pa.Array:
        return pa.array(predictor.predict_proba(pa.Table.from_struct_array(rows))[:, 1])

    def create_table(frame: pd.DataFrame) -> str:
        table_index = len(connection.sql("SHOW TABLES"))
        connection.from_df(to_text_categories(frame)).create(name := f"rows{table_index}")
        if table_index == 0:
            row_type = connection.sql(f"SELECT {name} FROM {name}").types
            connection.create_function(
                "score", score, row_type, "DOUBLE", type="arrow", null_handling="special"
            )
        return f"SELECT score({name}) FROM {name}"

    with connection:
        yield Interface(create_table, lambda query: connection.sql(query).fetchnumpy())


@contextmanager
def open_mlflow(path: Path) -> Iterator[Interface]:
    import mlflow.pyfunc

    from ede.integrations.mlflow import save_model

    save_model(ede.load(path), path.with_name("mlflow"), method="predict_proba")
    yield Interface(pd.DataFrame, mlflow.pyfunc.load_model(path.with_name("mlflow")).predict)


@contextmanager
def open_dask(path: Path) -> Iterator[Interface]:
    import dask.dataframe as dd

    yield Interface(
        lambda frame: ede.predict_dask(dd.from_pandas(frame, 1), path, method="predict_proba")["prediction"],
        lambda column: column.compute(scheduler="synchronous"),
    )


@contextmanager
def open_spark(path: Path) -> Iterator[Interface]:
    from pyspark.sql import SparkSession

    local = {
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.ui.enabled": False,
    }
    with SparkSession.builder.master("local[1]").config(map=local).getOrCreate() as spark:

        def prepare(frame: pd.DataFrame) -> Any:
            rows = spark.createDataFrame(pa.Table.from_pandas(to_text_categories(frame))).coalesce(1).cache()
            return ede.predict_spark(rows, path, method="predict_proba").select("prediction")

        yield Interface(prepare, lambda query: query.toArrow())


@contextmanager
def open_http(path: Path) -> Iterator[Interface]:
    command = [sys.executable, "-m", "uvicorn", "--factory", "--app-dir", str(EXAMPLES_DIRECTORY)]
    command += ["service:create_app", "--host", "127.0.0.1", "--port", "0", "--no-access-log"]
    environment = {**os.environ, "EDE_MODEL": str(path)}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr is not None
            port = next(match[1] for line in server.stderr if (match := re.search(r"127.0.0.1:(\d+)", line)))
            connection = http.client.HTTPConnection("127.0.0.1", int(port))
            connection.request("GET", "/health")
            assert json.load(connection.getresponse())["status"] == "ok"

            def post(body: bytes) -> bytes:
                connection.request("POST", "/predict", body, {"content-type": "application/json"})
                response = connection.getresponse()
                assert response.status == 200
                return response.read()

            yield Interface(
                lambda frame: json.dumps({"rows": to_mappings(frame), "probabilities": True}).encode(), post
            )
        finally:
            server.terminate()


INTERFACES = {
    "array": partial(open_library, to_float32_array),
    "pandas": partial(open_library, pd.DataFrame),
    "pandas-text": partial(open_library, to_text_categories),
    "mappings": partial(open_library, to_mappings),
    "base-margin": open_base_margin,
    "polars": open_polars,
    "duckdb": open_duckdb,
    "mlflow": open_mlflow,
    "http": open_http,
    "dask": open_dask,
    "spark": open_spark,
}


def measure_alternately(*cases: tuple[Callable[[Any], Any], Any]) -> list[float]:
    """Return the seconds per call of each (function, batches) pair."""
    passes = [[measure_seconds_per_call(*case) for case in cases] for _ in range(PASS_COUNT)]
    return list(np.min(passes, axis=0))


def print_small_requests(path: Path, frame: pd.DataFrame) -> None:
    predictor = ede.load(path, threads=1)
    frames = [frame.iloc[start : start + 32].copy() for start in range(0, 3200, 32)]
    cases = {
        "array row": (predictor.predict_proba_one, list(to_float32_array(frame))),
        "mapping": (predictor.predict_proba_one, to_mappings(frame)),
        "32 rows of pandas, categories": (predictor.predict_proba, frames),
        "32 rows of pandas, text": (predictor.predict_proba, list(map(to_text_categories, frames))),
    }
    seconds = measure_alternately(*cases.values())
    rows = [
        [name, f"{value * 1e6:.1f}", f"{value / seconds[0]:.1f}x"]
        for name, value in zip(cases, seconds, strict=True)
    ]
    print_table("Small requests", [["Input", "Microseconds", "Time over an array row"], *rows])


def print_first_request(path: Path, frame: pd.DataFrame) -> None:
    with open_http(path) as interface:
        seconds = []
        for body in [interface.prepare(frame.iloc[[index]]) for index in range(200)]:
            start = time.perf_counter()
            interface.score(body)
            seconds.append(time.perf_counter() - start)
    print(f"\nThe first HTTP request takes {seconds[0] / np.median(seconds):.1f}x the median of 200.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=INTERFACES)
    arguments = parser.parse_args()
    split = load_split(arguments.data_directory, "adult")
    model = load_or_fit_model(split, "lightgbm-31", native=True)
    table = [["Interface", *(f"{row_count:,}" for row_count in BATCH_SIZES)]]
    with tempfile.TemporaryDirectory() as directory:
        ede.convert(model, split.validation).save(path := Path(directory, "model.ede"))
        print_small_requests(path, split.test)
        if "http" in arguments.interfaces:
            print_first_request(path, split.test)
        for name in arguments.interfaces:
            table.append([name])
            with INTERFACES[name](path) as interface:
                for row_count in BATCH_SIZES:
                    frames = [
                        split.test.sample(row_count, replace=True, random_state=seed) for seed in range(2)
                    ]
                    batches = list(map(interface.prepare, frames))
                    interface.score(batches[0])
                    baseline, seconds = measure_alternately(
                        (model.predict_proba, frames), (interface.score, batches)
                    )
                    table[-1].append(f"{seconds * 1e3:.3g} ms, {baseline / seconds:.3g}x")
    print_table("Time per call, and speed over LightGBM, by rows per call", table)


if __name__ == "__main__":
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        main()
