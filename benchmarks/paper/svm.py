"""RBF SVMs, which the paper leaves as future work: time against scikit-learn at the default guarantee."""

import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import ede
from benchmarks.datasets import load_split, to_float32_array
from benchmarks.paper.tasks import cache_on_disk
from benchmarks.report import print_table
from benchmarks.timing import measure_seconds_per_call

DATASETS = ("adult", "electricity", "letter-halves", "higgs", "fashion-shirt")
MAX_TRAIN_ROWS, MAX_TEST_ROWS, TIMED_ROW_COUNT = 10_000, 5_000, 1_500
HEADER = ("Data", "Features", "Support vectors", "scikit-learn, µs", "Exact, µs", "Default, µs")
HEADER += ("Speed-up", "Mean stages", "Flips by class", "Exact labels that differ", "Convert, s")


def run_experiment(data_directory: Path, output_directory: Path) -> None:
    print_table(
        "RBF SVMs: time for a row of a batch",
        [HEADER, *(_measure_dataset(data_directory, name) for name in DATASETS)],
    )


@cache_on_disk
def _fit_model(data_directory: Path, name: str) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray]:
    """Return the model, the validation rows, the test rows and the model's test predictions."""
    split = load_split(data_directory, name)
    model = make_pipeline(StandardScaler(), SVC(cache_size=800))
    model.fit(to_float32_array(split.train[:MAX_TRAIN_ROWS]), split.y_train[:MAX_TRAIN_ROWS])
    test = to_float32_array(split.test[:MAX_TEST_ROWS])
    return model, to_float32_array(split.validation), test, model.predict(test)


def _measure_dataset(data_directory: Path, name: str) -> list[str]:
    model, validation, test, labels = _fit_model(data_directory, name)
    start = time.perf_counter()
    predictor = ede.convert(model, validation, threads=1)
    conversion_seconds = time.perf_counter() - start
    early, mismatch_count = predictor.evaluate(test), np.sum(predictor.predict(test, exact=True) != labels)
    flip_rates = (np.mean(early.labels[labels == label] != label) for label in model.classes_)
    sklearn_micros, exact, default = (
        measure_seconds_per_call(predict, [test[:TIMED_ROW_COUNT]]) / len(test[:TIMED_ROW_COUNT]) * 1e6
        for predict in (model.predict, partial(predictor.predict, exact=True), predictor.predict)
    )
    return [
        name,
        *(f"{number:,.0f}" for number in (test.shape[1], predictor.n_stages, sklearn_micros)),
        *(f"{micros:.1f}" for micros in (exact, default)),
        f"{sklearn_micros / default:.0f}×",
        f"{early.stages.mean():,.0f}",
        ", ".join(f"{rate:.2%}" for rate in flip_rates),
        f"{mismatch_count} of {len(test):,}",
        f"{conversion_seconds:.0f}",
    ]
