"""Times every kind of input that `predict` takes, on one thread.

    python -m benchmarks.containers DATA_DIRECTORY

The peer time is the fastest peer's time on a float32 array plus the time to convert the input to it.
"""

import argparse
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
from scipy import sparse
from threadpoolctl import threadpool_limits

from benchmarks.cases import Case, PreparedCase
from benchmarks.report import print_table
from benchmarks.timing import PASS_COUNT, measure_seconds_per_call

CASE = Case("boosted", "flights", "lightgbm-31")
BATCH_SIZES = (1, 32, 1000, 1_000_000)
MAX_ALL_PEERS_ROW_COUNT = 1000
"""Larger batches are timed only on the peer that was fastest at the previous batch size."""
# From a float32 array to the container, and back to some array.
CONTAINERS: dict[str, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    "float32, by row": (np.asarray, np.asarray),
    "float32, by column": (np.asfortranarray, np.asarray),
    "float64, by row": (partial(np.asarray, dtype=float), np.asarray),
    "float64, by column": (partial(np.asfortranarray, dtype=float), np.asarray),
    "pandas": (partial(pd.DataFrame, dtype=float), pd.DataFrame.to_numpy),
    "Polars": (lambda X: pl.DataFrame(X.astype(float), orient="row"), pl.DataFrame.to_numpy),
    "Arrow": (lambda X: pa.Table.from_pandas(pd.DataFrame(X, dtype=float)), np.asarray),
    "sparse": (sparse.csr_matrix, sparse.csr_matrix.toarray),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data_directory", type=Path)
    prepared = PreparedCase(CASE, parser.parse_args().data_directory)
    prepared.warm_up()
    predictor, peers, table_rows = prepared.predictor, prepared.peers, {name: [name] for name in CONTAINERS}
    for row_count in BATCH_SIZES:
        arrays = prepared.sample_batches(row_count, 100 if row_count <= MAX_ALL_PEERS_ROW_COUNT else 1)
        times = {name: peer.measure_seconds(arrays) for name, peer in peers.items()}
        fastest = min(times, key=times.__getitem__)
        peer_seconds = min(
            times[fastest], *(peers[fastest].measure_seconds(arrays) for _ in range(PASS_COUNT - 1))
        )
        peers = {fastest: peers[fastest]} if row_count >= MAX_ALL_PEERS_ROW_COUNT else peers
        for name, (to_container, to_array) in CONTAINERS.items():
            batches = [to_container(array) for array in arrays]
            calls = (
                partial(_convert_to_float32, to_array),
                partial(predictor.predict, exact=True),
                predictor.predict,
            )
            pass_seconds = [
                [measure_seconds_per_call(call, batches) for call in calls] for _ in range(PASS_COUNT)
            ]
            conversion_seconds, *ede_seconds = np.min(pass_seconds, axis=0)
            table_rows[name].append(
                " / ".join(f"{(peer_seconds + conversion_seconds) / seconds:.1f}x" for seconds in ede_seconds)
            )
    header = ["Input", *(f"{row_count:,}" for row_count in BATCH_SIZES)]
    print_table(f"{CASE.name}: speed over the fastest peer, exact / early", [header, *table_rows.values()])


def _convert_to_float32(to_array: Callable[[Any], Any], batch: Any) -> np.ndarray:
    return np.ascontiguousarray(to_array(batch), np.float32)


if __name__ == "__main__":
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        main()
