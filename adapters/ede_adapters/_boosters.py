"""Utilities shared by the LightGBM, XGBoost and Treelite adapters."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from importlib.util import find_spec
from numbers import Integral
from pathlib import Path
from typing import Any

import narwhals as nw
import numpy as np

from ede_core import MAX_COLUMNS, Answers, Array, Head, ModelError, Schema, match_columns, require

_HEADER_BYTE_COUNT = 4096
_MAX_DETAIL_LENGTH = 300


class UnsupportedModelError(ModelError):
    """A valid model that cannot be converted exactly. The message includes the remedy."""


def get_base_class_names(model: object, package: str) -> set[str]:
    """Return the names of the classes in the MRO of `model` that are defined in `package`."""
    return {cls.__name__ for cls in type(model).__mro__ if cls.__module__.partition(".")[0] == package}


def read_file_header(path: Path) -> bytes:
    """Return the first bytes of `path` for format detection, or no bytes if it is not a regular file."""
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(_HEADER_BYTE_COUNT)


def is_installed(package: str) -> bool:
    return find_spec(package) is not None


def check_column_count(column_count: int) -> None:
    require(
        0 < column_count <= MAX_COLUMNS, f"it has {column_count:,} columns; expected 1 to {MAX_COLUMNS:,}"
    )


def find_column_index(column: object, names: Sequence[str], column_count: int) -> int:
    """Resolve a column name or index from an option. Raise `ValueError` if the model has no such column."""
    if isinstance(column, Integral) or (not names and str(column).isdecimal()):
        return range(column_count).index(int(str(column)))
    return match_columns([str(column)], names)[0]


@contextmanager
def add_error_context(model: object, framework: str) -> Iterator[None]:
    """Prefix each `ModelError` with the model's path or class name, and append a remedy."""
    is_file = isinstance(model, Path)
    subject = str(model) if is_file else f"this {type(model).__name__}"
    try:
        # Corrupt values may overflow before the check that rejects them.
        with np.errstate(all="ignore"):
            yield
    except UnsupportedModelError as error:
        raise ModelError(f"{subject} cannot be converted: {error}") from None
    except ModelError as error:
        remedy = f"Save it again from {framework} if it is corrupt" if is_file else "Check how it was trained"
        detail = " ".join(str(error).split())[:_MAX_DETAIL_LENGTH]
        raise ModelError(
            f"{subject} cannot be read: {detail}. {remedy}, or upgrade ede-core if {framework} is newer."
        ) from None


@contextmanager
def suppress_framework_output() -> Iterator[None]:
    """Discard framework logging, which goes through `print` and `warnings`."""
    with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
        yield


def make_multilabel_head(head: Head) -> Head:
    """Return `head` with one independent label per output, set where that output is above 0.5."""
    single_output = Head((0.0,), head.link, precision=head.precision, link_scale=head.link_scale)
    return replace(head, cutoff=single_output.cut_at(0.5).cutoff, is_multilabel=True)


def make_booster_answers(head: Head, outputs: Array, margins: Array) -> Answers:
    """Derive labels and probabilities for a booster, whose `predict` returns only the link's `outputs`."""
    if head.is_multilabel:
        return Answers((outputs > 0.5).astype(int), margins, outputs)
    if head.classes is None:
        return Answers(outputs, margins)
    classes = np.array(head.classes)
    if outputs.ndim == 2:
        return Answers(classes[outputs.argmax(axis=1)], margins, outputs)
    return Answers(classes[(outputs > 0.5).astype(int)], margins, np.column_stack([1 - outputs, outputs]))


def convert_to_framework_input(schema: Schema, X: Any) -> Any:
    """Convert `X` to a container that LightGBM and XGBoost both accept, with as few changes as possible."""
    if not nw.dependencies.is_into_dataframe(X):
        if hasattr(X, "tocsr"):
            from scipy.sparse import csr_matrix

            return csr_matrix(X, dtype=X.dtype if X.dtype == np.float64 else np.float32)
        return np.asarray(X)
    if nw.dependencies.is_pandas_dataframe(X):
        frame = X.copy(deep=False)
    else:
        table = nw.from_native(X, eager_only=True)
        if not schema.categorical and all(dtype.is_numeric() for dtype in table.schema.values()):
            return table.rename(dict(zip(table.columns, schema.names or (), strict=False))).to_native()
        frame = table.to_pandas()
    if schema.names is not None:
        frame.columns = schema.names
    for index, column in enumerate(schema.columns):
        series = frame.iloc[:, index]
        if column.levels is not None:
            frame.isetitem(index, _convert_to_categorical(series, column.levels))
        elif series.dtype == object:
            frame.isetitem(index, series.astype(np.float64))
    return frame


def convert_categories_to_codes(schema: Schema, frame: Any) -> Any:
    """Replace each category column of `frame` by its codes in the schema's levels, with NaN for others."""
    for index in schema.categorical:
        codes = frame.iloc[:, index].cat.set_categories(schema.columns[index].levels).cat.codes
        frame.isetitem(index, codes.where(codes >= 0).astype(np.float64))
    return frame


def _convert_to_categorical(series: Any, levels: tuple[Any, ...]) -> Any:
    if series.dtype.name == "category":
        return series
    if series.dtype.kind in "fiu" and any(isinstance(level, str) for level in levels):
        return series.astype("category").cat.set_categories(range(len(levels))).cat.rename_categories(levels)
    unseen = set(series.dropna().unique().tolist()) - set(levels)
    return series.astype("category").cat.set_categories([*levels, *unseen])


def make_sample_data(class_count: int = 2, *, missing: float | None = None) -> tuple[Array, Array, Array]:
    """Return `X_train` (600, 5), `y_train` and `X_test` (1000, 5). Column 4 holds category codes 0 to 39."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1600, 5))
    X[:, 4] = rng.integers(40, size=len(X))
    score = X[:, 0] - X[:, 1] * X[:, 2] + 1.5 * (X[:, 4] % 3 == 0) + rng.normal(0, 0.4, len(X))
    y = np.digitize(score, np.quantile(score, np.arange(1, class_count) / class_count))
    if missing is not None:
        X[:, :4][rng.random((len(X), 4)) < 0.1 + 0.2 * (y[:, None] == 0)] = missing
    return X[:600], y[:600], X[600:]


def make_sample_frame(X: Array) -> Any:
    """Convert rows from `make_sample_data` to a pandas frame whose last column has string categories."""
    import pandas as pd

    frame = pd.DataFrame(X[:, :4], columns=["age", "net income", "tenure", "score"])
    frame["region"] = pd.Categorical.from_codes(X[:, 4].astype(int), [f"r{39 - code}" for code in range(40)])
    return frame


def get_booster_notes(model: object, head: Head) -> tuple[str, ...]:
    """A note for a classifier's bare `Booster` or file, whose own `predict` does not return labels."""
    if hasattr(model, "predict_proba") or not head.predicts_probabilities or head.link == "step":
        return ()
    return ("predict returns class labels. The numbers from Booster.predict come from predict_proba.",)
