"""Threads, large batches, start-up and conversion.

python -m benchmarks.scaling DATA_DIRECTORY
"""

import argparse
import tempfile
import time
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np

import ede
from benchmarks.datasets import load_split, to_float32_array
from benchmarks.models import load_or_fit_model
from benchmarks.processes import measure_process
from benchmarks.report import print_table
from benchmarks.timing import PASS_COUNT, measure_seconds_per_call

BATCH_SIZES = (100_000, 1_000_000, 10_000_000)
FIRST_CALL_SCRIPT = "import sys, ede, numpy; ede.load(sys.argv[1]).predict(numpy.load(sys.argv[2]))"
CONVERT_SCRIPT = "import sys, ede, numpy; ede.convert(sys.argv[1], numpy.load(sys.argv[2]))"


def report_large_batches(path: Path, test: np.ndarray) -> None:
    table = [["Rows", "Exact, ns a row", "Early", "Two threads, exact", "Early", "Extra memory, MB"]]
    for row_count in BATCH_SIZES:
        X = test[np.random.default_rng(0).integers(len(test), size=row_count)]
        single_threaded, multi_threaded = (ede.load(path, threads=threads) for threads in (1, 2))
        seconds = np.array(
            [
                [
                    measure_seconds_per_call(partial(predictor.predict, exact=exact), [X])
                    for exact in (True, False)
                ]
                for _ in range(PASS_COUNT)
                for predictor in (single_threaded, multi_threaded)
            ]
        )
        single_thread_seconds, two_thread_seconds = seconds.reshape(-1, 2, 2).min(axis=0)
        tracemalloc.start()
        extra_bytes = -ede.load(path).predict(X).nbytes + tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        cells = (
            *(f"{elapsed / row_count * 1e9:.0f}" for elapsed in single_thread_seconds),
            *(f"{speedup:.2f}x" for speedup in single_thread_seconds / two_thread_seconds),
        )
        table.append([f"{row_count:,}", *cells, f"{extra_bytes / 1e6:.0f}"])
    print_table("Large batches", table)


def report_startup(path: Path, test: np.ndarray) -> None:
    np.save(rows_path := path.with_name("few.npy"), test[:100])
    cache = {"NUMBA_CACHE_DIR": str(path.with_name("kernels"))}
    first, *later = (
        measure_process(["-c", FIRST_CALL_SCRIPT, path, rows_path], cache).wall_seconds for _ in range(4)
    )
    print(f"\nImport, load and first prediction: {first:.1f} s the first time, then {min(later):.2f} s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data_directory", type=Path)
    split = load_split(parser.parse_args().data_directory, "electricity")
    model, validation, test = (
        load_or_fit_model(split, "lightgbm-31"),
        to_float32_array(split.validation),
        to_float32_array(split.test),
    )
    with tempfile.TemporaryDirectory() as directory:
        ede.convert(model, validation).save(path := Path(directory, "model.ede"))
        start = time.perf_counter()
        ede.convert(model, validation)
        print(f"Converting 500 trees with {len(validation):,} rows: {time.perf_counter() - start:.1f} s.")

        rng = np.random.default_rng(0)
        sampled = test[rng.integers(len(test), size=1_000_000)]
        np.save(rows_path := Path(directory, "rows.npy"), sampled * rng.normal(1, 0.01, sampled.shape))
        load_or_fit_model(split, "lightgbm-31", 5000).booster_.save_model(
            large_model_path := Path(directory, "model.txt")
        )
        usage = measure_process(["-c", CONVERT_SCRIPT, large_model_path, rows_path])
        print(
            f"Converting 5,000 trees with a million rows: {usage.wall_seconds:.0f} s, "
            f"{usage.megabytes:,.0f} MB."
        )
        report_large_batches(path, test)
        report_startup(path, test)


if __name__ == "__main__":
    main()
