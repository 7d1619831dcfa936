"""The paper's classification tasks: their rows, their splits and their ensembles of 500."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import joblib
import numpy as np
from skimage.feature import hog, local_binary_pattern
from sklearn import config_context
from sklearn.ensemble import AdaBoostClassifier, RandomForestClassifier
from sklearn.tree import DecisionTreeClassifier

from benchmarks.datasets import load_table, to_float32_array
from benchmarks.models import CACHE_DIRECTORY
from ede_core import StageSequence, read_model

STAGE_COUNT, ROUND_COUNT = 500, 10
OBJECTS = {"motorbikes": 2, "airplanes": 1, "faces": 3}
# The stages that EDE takes in the paper's Table 2, for each of the objects.
BUDGETS = {"boosted stumps": (47, 77, 31), "boosted trees": (48, 100, 32), "random forest": (52, 85, 32)}
CLUTTER, SHIRTS = 0, "fashion-shirt"
# Rows of each class to train on, to validate on, and at most to test on.
OBJECT_SIZES, TABLE_SIZES = (150, 100, None), (2_500, 2_500, 15_000)

cache_on_disk = joblib.Memory(CACHE_DIRECTORY / "paper", verbose=0).cache


class Rows(NamedTuple):
    X: np.ndarray
    y: np.ndarray


@dataclass(frozen=True)
class Task:
    """data: one of `OBJECTS`, or a table's name.
    ensemble: one of `BUDGETS`.
    """

    data_directory: Path
    data: str
    ensemble: str

    @property
    def budget(self) -> int | None:
        return dict(zip(OBJECTS, BUDGETS[self.ensemble], strict=True)).get(self.data)

    def split_rows(self, seed: int) -> tuple[Rows, Rows, Rows]:
        """Return training, validation and test rows. `seed` reshuffles the first two within one pool.

        The classes alternate in both, so every prefix is balanced.
        """
        X, y = _load_rows(self.data_directory, self.data)
        train, validation, test = OBJECT_SIZES if self.data in OBJECTS else TABLE_SIZES
        shuffled = np.random.default_rng(0).permutation(len(y))
        pools, remainders = zip(
            *(np.split(shuffled[y[shuffled] == label], [train + validation]) for label in (0, 1)), strict=True
        )
        permuted = np.random.default_rng([1, seed]).permuted(np.column_stack(pools), axis=0)
        test_count = test and min(test, *map(len, remainders))
        parts = (
            permuted[:train].ravel(),
            permuted[train:].ravel(),
            np.concatenate([remainder[:test_count] for remainder in remainders]),
        )
        first, second, third = (Rows(X[part], y[part]) for part in parts)
        return first, second, third

    def fit_stages(self, seed: int) -> StageSequence:
        return _fit_ensemble(self, seed)


@cache_on_disk
def _fit_ensemble(task: Task, seed: int) -> StageSequence:
    train = task.split_rows(seed)[0]
    with config_context(assume_finite=True, skip_parameter_validation=True):
        model = _build_estimator(task).set_params(n_estimators=STAGE_COUNT, random_state=seed).fit(*train)
    return read_model(model).sequence


def _build_estimator(task: Task) -> Any:
    if task.ensemble == "random forest":
        return RandomForestClassifier()
    depth = {"boosted stumps": 1, "boosted trees": 2}[task.ensemble]
    # Each split tries a sample of an image's descriptors, which keeps training to seconds.
    max_features = 100 if task.data in OBJECTS else "sqrt" if task.data == SHIRTS else None
    return AdaBoostClassifier(DecisionTreeClassifier(max_depth=depth, max_features=max_features))


@cache
def _load_rows(data_directory: Path, data: str) -> Rows:
    if data == SHIRTS:
        return Rows(*_compute_shirt_gradients(data_directory))
    if data not in OBJECTS:
        frame, y = load_table(data_directory, data)
        return Rows(to_float32_array(frame), y)
    X, labels = _load_descriptors(data_directory / "images" / "caltech101_4class.npz")
    is_selected = np.isin(labels, [CLUTTER, OBJECTS[data]])
    return Rows(X[is_selected], (labels[is_selected] != CLUTTER).astype(int))


@cache_on_disk
def _compute_shirt_gradients(data_directory: Path) -> tuple[np.ndarray, np.ndarray]:
    frame, y = load_table(data_directory, SHIRTS)
    images = frame.to_numpy().reshape(-1, 28, 28)
    return np.array([hog(image, 9, (7, 7), (2, 2)) for image in images], np.float32), y


@cache_on_disk
def _load_descriptors(path: Path) -> tuple[np.ndarray, np.ndarray]:
    with np.load(path) as file:
        return np.array([_compute_descriptor(image) for image in file["images"]], np.float32), file["labels"]


def _compute_descriptor(image: np.ndarray) -> np.ndarray:
    """Return a pyramid of oriented gradients and each quadrant's local binary pattern histogram."""
    gradients = [hog(image, 9, (cell, cell), (block, block)) for cell, block in ((8, 1), (16, 2), (32, 2))]
    patterns = local_binary_pattern(image, 8, 1, "uniform").astype(int)
    quarters = [quarter for half in np.vsplit(patterns, 2) for quarter in np.hsplit(half, 2)]
    return np.concatenate([*gradients, *(np.bincount(q.ravel(), minlength=10) for q in quarters)])
