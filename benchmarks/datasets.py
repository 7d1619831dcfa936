"""The benchmark's data sets, split once into training, validation and test rows."""

import gzip
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
MAX_TRAIN_ROWS, MAX_VALIDATION_ROWS = 100_000, 10_000


@dataclass(frozen=True)
class Split:
    """Data frames with category columns, and integer labels."""

    name: str
    train: pd.DataFrame
    y_train: np.ndarray
    validation: pd.DataFrame
    y_validation: np.ndarray
    test: pd.DataFrame
    y_test: np.ndarray


def load_table(data_directory: Path, name: str) -> tuple[pd.DataFrame, np.ndarray]:
    """Load all rows of `NAME.parquet`, or of a task derived from it, in source order."""
    if name.startswith("fashion"):
        X, y = _load_fashion_mnist()
        if name == "fashion-shirt":  # shirts against the other tops
            is_top = np.isin(y, [0, 2, 4, 6])
            return X[is_top], (y[is_top] == 6).astype(int)
        return X, y
    X = pd.read_parquet(data_directory / f"{name.removesuffix('-halves')}.parquet")
    y = pd.factorize(X.pop("target"), sort=True)[0]
    text_columns = [column for column in X if X[column].dtype.kind not in "fiub"]
    return X.astype(dict.fromkeys(text_columns, "category")), (y >= 13).astype(
        int
    ) if name == "letter-halves" else y


def load_split(data_directory: Path, name: str) -> Split:
    """Split into 50% training and 30% validation rows, each up to its maximum. The rest are test rows."""
    X, y = load_table(data_directory, name)
    order = np.random.default_rng(0).permutation(len(y))
    train_row_count = min(len(y) // 2, 20_000 if X.shape[1] > 500 else MAX_TRAIN_ROWS)
    parts = np.split(order, [train_row_count, train_row_count + min(len(y) * 3 // 10, MAX_VALIDATION_ROWS)])
    train, validation, test = ((X.iloc[rows].reset_index(drop=True), y[rows]) for rows in parts)
    return Split(name, *train, *validation, *test)


def to_float32_array(frame: pd.DataFrame) -> np.ndarray:
    """Convert `frame` to a float32 array, with categories as codes and -1 for missing values."""
    codes = {name: column.cat.codes for name, column in frame.items() if column.dtype == "category"}
    return np.ascontiguousarray(frame.assign(**codes).fillna(-1).to_numpy(np.float32))


def _load_fashion_mnist() -> tuple[pd.DataFrame, np.ndarray]:
    def read_idx_files(kind: str, header_size: int) -> np.ndarray:
        files = [FASHION_MNIST / f"{part}-{kind}-ubyte.gz" for part in ("train", "t10k")]
        return np.concatenate(
            [np.frombuffer(gzip.decompress(path.read_bytes())[header_size:], np.uint8) for path in files]
        )

    return pd.DataFrame(read_idx_files("images-idx3", 16).reshape(-1, 784)).add_prefix("p"), read_idx_files(
        "labels-idx1", 8
    )
