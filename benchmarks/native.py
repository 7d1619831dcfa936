"""The native library against the predictor, and one row's probabilities against compiled pylignum.

python -m benchmarks.native DATA_DIRECTORY [--build-directory DIRECTORY] [--only SECTION]
"""

import argparse
import runpy
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import lignum
import numpy as np
import pandas as pd

import ede
from benchmarks.datasets import load_split, to_float32_array
from benchmarks.models import load_or_fit_model
from benchmarks.processes import measure_process
from benchmarks.report import print_table
from benchmarks.timing import PASS_COUNT, measure_seconds_per_call

BATCH_ROW_COUNT, SINGLE_ROW_COUNT = 65_536, 4000


def prepare_files(data_directory: Path, name: str, directory: Path) -> None:
    """Write the .ede file, both compiled libraries and the test rows of one data set, unless they exist."""
    if directory.exists():
        return
    split, is_categorical = load_split(data_directory, name), name == "adult"
    model = load_or_fit_model(split, "lightgbm-31", native=is_categorical)
    predictor = ede.convert(model, split.validation if is_categorical else to_float32_array(split.validation))
    ede.compile_library(predictor, directory)
    predictor.save(directory / "model.ede")
    model.booster_.save_model(directory / "model.txt")
    lignum.load(str(directory / "model.txt")).compile(library=str(directory / "lignum.so"))
    np.save(directory / "rows.npy", to_float32_array(split.test))
    split.test[:SINGLE_ROW_COUNT].to_pickle(directory / "rows.pickle")


def measure_alternately(*calls: tuple[Callable[[Any], Any], Sequence[Any]]) -> np.ndarray:
    return np.min([[measure_seconds_per_call(*call) for call in calls] for _ in range(PASS_COUNT)], axis=0)


def report_batches(directory: Path) -> None:
    predictor = ede.load(directory / "electricity/model.ede", threads=1)
    module = runpy.run_path(str(directory / "electricity/model.py"))
    rows = np.load(directory / "electricity/rows.npy")
    rows = rows[np.random.default_rng(0).integers(len(rows), size=BATCH_ROW_COUNT)]
    table = [["Call", "Rows", "Predictor, ns a row", "Library", "Ratio"]]
    for method, options in (
        ("predict", {}),
        ("predict", {"exact": True}),
        ("predict_proba", {}),
        ("predict_contributions", {}),
    ):
        for X in [rows[:512]] if method == "predict_contributions" else [rows, rows.astype(np.float64)]:
            functions = getattr(predictor, method), module[method]
            predictor_time, library = (
                measure_alternately(*((partial(f, **options), [X]) for f in functions)) / len(X) * 1e9
            )
            label = method + ", exact" * bool(options)
            table.append(
                [
                    label,
                    X.dtype.name,
                    f"{predictor_time:,.0f}",
                    f"{library:,.0f}",
                    f"{library / predictor_time:.2f}",
                ]
            )
    print_table(f"Batches on one thread, {module['cpu_variant']}", table)


def report_single_rows(directory: Path) -> None:
    table = [["Data", "pylignum, µs", "EDE, array", "Speed-up", "EDE, mapping", "Speed-up"]]
    for path in directory / "electricity", directory / "adult":
        predictor = ede.load(path / "model.ede")
        peer = lignum.load(str(path / "model.txt"), compiled=str(path / "lignum.so"))
        rows = np.load(path / "rows.npy")[:SINGLE_ROW_COUNT].astype(np.float64)
        np.testing.assert_allclose(predictor.predict_proba(rows)[:, 1], peer.predict(rows), rtol=1e-9)
        calls = [(peer.predict, list(rows[:, None])), (predictor.predict_proba_one, list(rows))]
        if predictor.feature_names_in_ is not None:
            calls.append(
                (predictor.predict_proba_one, pd.read_pickle(path / "rows.pickle").to_dict("records"))
            )
        peer_time, *times = measure_alternately(*calls) * 1e6
        cells = [cell for ede_time in times for cell in (f"{ede_time:.2f}", f"{peer_time / ede_time:.1f}x")]
        table.append([path.name, f"{peer_time:.2f}", *cells, *[""] * (4 - len(cells))])
    print_table("One row's probabilities, cycling through different rows", table)


def report_startup(directory: Path) -> None:
    path = directory / "electricity"
    row = np.load(path / "rows.npy")[0].tolist()
    scripts = "import numpy", f"import model; model.predict_proba_one({row})"
    numpy_seconds, model_seconds = np.min(
        [
            [measure_process(["-B", "-c", s], {"PYTHONPATH": str(path)}).wall_seconds for s in scripts]
            for _ in range(9)
        ],
        axis=0,
    )
    print(f"\nImport and predict: {model_seconds * 1e3:.0f} ms. NumPy alone: {numpy_seconds * 1e3:.0f} ms.")
    start = time.perf_counter()
    result = ede.compile_library(ede.load(path / "model.ede"), directory / "recompiled")
    size = sum(file.stat().st_size for file in result.files)
    print(f"Compiling with cached kernels: {time.perf_counter() - start:.1f} s. Output: {size / 1e6:.2f} MB.")


SECTIONS = {"batches": report_batches, "rows": report_single_rows, "startup": report_startup}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--build-directory", type=Path, help="keep the compiled files here, and reuse them")
    parser.add_argument("--only", choices=SECTIONS)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_name:
        directory = arguments.build_directory or Path(temporary_name)
        for name in "electricity", "adult":
            prepare_files(arguments.data_directory, name, directory / name)
        for section in [arguments.only] if arguments.only else SECTIONS:
            SECTIONS[section](directory)


if __name__ == "__main__":
    main()
