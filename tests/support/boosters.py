"""Helpers for the tests of the LightGBM, XGBoost and Treelite adapters."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ede
from ede_core import ModelError, read_model, reference
from ede_runtime.inputs.rows import InputBatch

EDGE_CASE_CODES = [
    np.nan,
    -1,
    -0.5,
    -0.0,
    -9,
    0.9,
    3.7,
    31,
    32,
    39,
    40,
    64,
    2.0**24,
    2.0**32 + 3,
    np.inf,
    -np.inf,
]


def convert_and_reload(model, tmp_path, X=None, **options):
    """Convert `model`, save it, and return the predictor loaded from the file."""
    ede.convert(model, X, **options).save(tmp_path / "model.ede")
    return ede.load(tmp_path / "model.ede")


def compute_margins(model, X, **options):
    """Return the reference evaluator's margins for the adapter's output, without verification."""
    sequence = read_model(model, **options).sequence
    margins = reference.compute_margins(sequence, InputBatch(sequence.schema, X).read_features())
    return margins[:, 0] if margins.shape[1] == 1 else margins


def generate_threshold_rows(model, X):
    """Return rows on each threshold of `model`, and one float32 and one float64 ulp to each side."""
    trees, blocks = read_model(model).sequence, []
    for index, (feature, threshold) in enumerate(zip(trees.feature, trees.threshold, strict=True)):
        neighbors = [
            np.nextafter(dtype(threshold), dtype(end)) for dtype in (np.float32, float) for end in (-9e9, 9e9)
        ]
        block = np.repeat(X[index % len(X)][None], 6, axis=0)
        block[:, feature % X.shape[1]] = [threshold, np.float32(threshold), *neighbors]
        blocks.append(block)
    return np.vstack(blocks)


def replace_values(X, columns, values):
    X = X.copy()
    for column in columns:
        X[column % 2 :: 2, column] = np.resize(values, len(X[column % 2 :: 2]))
    return X


def make_category_frame(X, levels, *, ordered=False):
    """Return `X` as a frame whose last column, `kind`, is categorical with `levels`."""
    frame = pd.DataFrame(X[:, :4], columns=["a", "net income", "c", "d"])
    return frame.assign(kind=pd.Categorical.from_codes(X[:, 4].astype(int) % len(levels), levels, ordered))


def write_model_file(tmp_path, content, name="model"):
    path = tmp_path / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def assert_refused(model, message, **options):
    with pytest.raises(ModelError, match=message) as caught:
        read_model(model, **options)
    assert "\n" not in str(caught.value)
    assert not isinstance(model, Path) or str(model) in str(caught.value)


def assert_corruption_is_handled(tmp_path, variants, X):
    """Assert that each variant is refused with its path or matches the framework, and that both occur."""
    refused_count = matched_count = 0
    for content in variants:
        path = write_model_file(tmp_path, content)
        try:
            reading = read_model(path)
        except ModelError as error:
            assert str(path) in str(error)
            refused_count += 1
            continue
        if len(reading.sequence.schema.columns) != X.shape[1]:
            continue
        try:
            expected = reading.oracle(X).margins
        except Exception:  # the framework may reject more, provided that it does not crash
            continue
        actual = reference.compute_margins(
            reading.sequence, InputBatch(reading.sequence.schema, X).read_features()
        )
        np.testing.assert_allclose(actual.ravel(), expected.ravel(), rtol=1e-5, atol=1e-5)
        matched_count += 1
    assert refused_count and matched_count


def generate_byte_mutations(content, count):
    rng = np.random.default_rng(0)
    for index in rng.integers(len(content), size=count):
        value = rng.choice([0, 1, 2, 127, 255, content[index] ^ 1])
        yield content[:index] + bytes([value]) + content[index + 1 :]


def generate_number_mutations(text, spans, count):
    """Yield copies of `text` with one of `spans` replaced by an invalid index or count."""
    rng = np.random.default_rng(0)
    values = ["0", "1", "3", "-1", "-2", "40", "2147483647", "9" * 30, "1e99", "NaN", "null", "[]", "1_0", ""]
    for start, stop in rng.choice(spans, count):
        yield text[:start] + rng.choice(values) + text[stop:]
