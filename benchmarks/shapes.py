"""Searches randomly drawn models, containers and batch sizes for those on which EDE gains least.

    python -m benchmarks.shapes [--count N] [--seed N]

Each is timed against its own framework on one thread. The exit status is 1 if a ratio is under 2.
"""

import argparse
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import lightgbm
import numpy as np
import pandas as pd
import xgboost
from scipy import sparse
from sklearn import ensemble
from threadpoolctl import threadpool_limits

import ede
from benchmarks.report import print_table
from benchmarks.timing import measure_seconds_per_call

MIN_RATIO, REPORTED_COUNT = 2.0, 12
TRAIN_ROW_COUNT, VALIDATION_ROW_COUNT, MAX_BATCH_ROWS = 2000, 1000, 8192
MAX_BOOSTED_TREES, MAX_LEAF_VALUES, MAX_DENSE_FEATURES = 600, 30_000_000, 1000
MODELS: dict[str, Callable[[int, int], Any]] = {
    "LightGBM": lambda trees, leaves: lightgbm.LGBMClassifier(
        n_estimators=trees, num_leaves=leaves, min_child_samples=2, max_bin=63, n_jobs=1, verbose=-1
    ),
    "XGBoost": lambda trees, leaves: xgboost.XGBClassifier(
        n_estimators=trees, max_depth=leaves.bit_length(), max_bin=64, n_jobs=1
    ),
    "random forest": lambda trees, leaves: ensemble.RandomForestClassifier(
        trees, max_leaf_nodes=leaves, random_state=0
    ),
    "extra trees": lambda trees, _: ensemble.ExtraTreesClassifier(trees, random_state=0),
}
DENSE_CONTAINERS: dict[str, Callable[[Any], Any]] = {
    "float32": np.asarray,
    "float64": partial(np.asarray, dtype=float),
    "column-major": np.asfortranarray,
    "pandas": pd.DataFrame,
}


class Shape(NamedTuple):
    model: str
    trees: int
    max_leaves: int
    features: int
    classes: int


class Result(NamedTuple):
    """The framework's time over EDE's, for `predict` in both modes and for `predict_proba`."""

    ratios: tuple[float, ...]
    shape: Shape
    container: str
    row_count: int


def draw_log_uniform(rng: np.random.Generator, low: int, high: int) -> int:
    return round(float(np.exp(rng.uniform(np.log(low), np.log(high)))))


def draw_shape(rng: np.random.Generator) -> Shape:
    model = str(rng.choice(list(MODELS)))
    is_boosted = model in ("LightGBM", "XGBoost")
    classes = 2 if rng.random() < 0.4 else draw_log_uniform(rng, 3, 30 if is_boosted else 1000)
    max_trees = MAX_BOOSTED_TREES // classes if is_boosted else MAX_LEAF_VALUES // (TRAIN_ROW_COUNT * classes)
    trees, leaves = draw_log_uniform(rng, 5, min(200, max_trees)), draw_log_uniform(rng, 2, 512)
    return Shape(model, trees, leaves, draw_log_uniform(rng, 2, 100_000), classes)


def generate_data(rng: np.random.Generator, shape: Shape, row_count: int) -> tuple[Any, np.ndarray]:
    """Return rows, sparse with Zipf-like column frequencies if they are wide, and equally frequent labels."""
    if shape.features <= MAX_DENSE_FEATURES:
        X = rng.standard_normal((row_count, shape.features), np.float32)
    else:
        columns = (shape.features ** rng.random(row_count * 100)).astype(np.int32) - 1
        rows = np.arange(row_count, dtype=np.int32).repeat(100)
        X = sparse.csr_matrix(
            (rng.random(len(rows), np.float32), (rows, columns)), (row_count, shape.features)
        )
    signal = X @ (rng.standard_normal(shape.features) / np.arange(1, shape.features + 1) ** 0.5)
    labels = signal.argsort().argsort() * shape.classes // row_count
    labels[: shape.classes] = np.arange(shape.classes)
    return X, labels


def measure_shape(rng: np.random.Generator, shape: Shape) -> Iterator[Result]:
    first_test_row = TRAIN_ROW_COUNT + VALIDATION_ROW_COUNT
    X, y = generate_data(rng, shape, first_test_row + MAX_BATCH_ROWS)
    model = MODELS[shape.model](shape.trees, shape.max_leaves).fit(X[:TRAIN_ROW_COUNT], y[:TRAIN_ROW_COUNT])
    predictor = ede.convert(model, X[TRAIN_ROW_COUNT:first_test_row], guarantee="overall", threads=1)
    containers = {"sparse": sparse.csr_matrix} if sparse.issparse(X) else DENSE_CONTAINERS
    for low, high in (1, 16), (16, 400), (400, MAX_BATCH_ROWS):
        row_count, container = draw_log_uniform(rng, low, high), str(rng.choice(list(containers)))
        starts = range(first_test_row, X.shape[0] - row_count + 1, row_count)[:20]
        batches = [containers[container](X[start : start + row_count]) for start in starts]
        calls = partial(predictor.predict, exact=True), predictor.predict, predictor.predict_proba
        for call in calls:  # the first call builds a layout
            call(batches[0])
        predict_seconds, proba_seconds, *ede_seconds = (
            measure_seconds_per_call(call, batches) for call in (model.predict, model.predict_proba, *calls)
        )
        ratios = np.array([predict_seconds, predict_seconds, proba_seconds]) / ede_seconds
        yield Result(tuple(ratios), shape, container, row_count)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=40, help="the number of models")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    results: list[Result] = []
    for index in range(arguments.count):
        rng = np.random.default_rng([arguments.seed, index])
        results += measure_shape(rng, draw_shape(rng))
    results.sort(key=lambda result: min(result.ratios))
    header = [
        "Model",
        "Trees",
        "Leaf limit",
        "Features",
        "Classes",
        "Input",
        "Rows",
        "Exact",
        "Early",
        "Proba",
    ]
    rows = [
        [*map(str, (*shape, container, row_count)), *(f"{ratio:.1f}x" for ratio in ratios)]
        for ratios, shape, container, row_count in results[:REPORTED_COUNT]
    ]
    print_table(f"The lowest speed over the framework, of {len(results)} measurements", [header, *rows])
    return int(min(results[0].ratios) < MIN_RATIO)


if __name__ == "__main__":
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        sys.exit(main())
