"""Verifies real models, unchanged and with injected faults. Most faults show only on edge rows."""

import re
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.ensemble import (
    GradientBoostingClassifier,
    HistGradientBoostingClassifier,
    RandomForestClassifier,
)
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from xgboost import XGBClassifier, XGBRegressor

import ede
from ede_converters.verification.verify import verify_reading
from ede_core import ModelError, read_model

pytestmark = pytest.mark.filterwarnings("error")

rng = np.random.default_rng(0)
X = rng.normal(size=(900, 4))
X[:, 3] = rng.integers(12, size=len(X))
SCORE = X[:, 0] - X[:, 1] * X[:, 2] + 2 * (X[:, 3] % 3 == 0)
Y = (SCORE > 0.6).astype(int)
SPARSE = sparse.csr_matrix(X.round())
FRAME = pd.DataFrame(X[:, :3], columns=["age", "net pay", "debt"]).assign(
    town=pd.Categorical.from_codes(X[:, 3].astype(int), [f"t{11 - code}" for code in range(12)])
)


def make_lightgbm(**parameters):
    return LGBMClassifier(
        n_estimators=8, num_leaves=8, min_data_per_group=5, n_jobs=1, verbose=-1, **parameters
    )


def make_xgboost(**parameters):
    return XGBClassifier(n_estimators=8, max_depth=4, n_jobs=1, **parameters)


def make_forest_pipeline():
    numeric_steps = make_pipeline(SimpleImputer(), StandardScaler())
    columns = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ["town"]), (numeric_steps, ["debt", "age", "net pay"])
    )
    return make_pipeline(columns, RandomForestClassifier(6, max_depth=5, random_state=0))


MODELS = {
    "lightgbm": lambda: (make_lightgbm().fit(X, Y, categorical_feature=[3]), X),
    "lightgbm zeros": lambda: (make_lightgbm(zero_as_missing=True).fit(X, Y), X),
    "lightgbm frame": lambda: (make_lightgbm().fit(FRAME, Y), FRAME),
    "lightgbm sparse": lambda: (make_lightgbm().fit(SPARSE, Y), SPARSE),
    "xgboost": lambda: (make_xgboost().fit(X, Y), X.astype(np.float32)),
    "xgboost frame": lambda: (make_xgboost(enable_categorical=True).fit(FRAME, Y), FRAME),
    "xgboost sparse": lambda: (make_xgboost().fit(SPARSE, Y), SPARSE),
    "forest": lambda: (RandomForestClassifier(4, random_state=0).fit(X, Y), X),
    "histograms": lambda: (HistGradientBoostingClassifier(max_iter=6).fit(FRAME, Y), FRAME),
    "pipeline": lambda: (make_forest_pipeline().fit(FRAME, Y), FRAME),
}


@cache
def read_fitted_model(name):
    model, rows = MODELS[name]()
    return read_model(model), rows


def parse_row_counts(notes):
    """Return the numbers of validation rows and of generated rows that were compared."""
    matches = [re.search(rf"(\d+) {kind}", notes[0]) for kind in ("validation", "generated")]
    return tuple(int(match[1]) if match else 0 for match in matches)


def alter_reading(reading, change):
    return replace(reading, sequence=change(reading.sequence))


def make_schema_fault(**changes):
    return lambda trees: replace(trees, schema=replace(trees.schema, **changes))


def make_level_fault(change):
    def apply(trees):
        columns = tuple(change(column) if column.levels else column for column in trees.schema.columns)
        return make_schema_fault(columns=columns)(trees)

    return apply


def make_threshold_fault(change):
    return lambda trees: replace(trees, threshold=np.where(trees.code_set < 0, change(trees.threshold), 0.0))


def flip_missing_direction(trees):
    return replace(trees, missing_left=~trees.missing_left)


@pytest.mark.parametrize("name", MODELS)
def test_correct_reading_passes_silently_and_deterministically(name, capfd):
    reading, rows = read_fitted_model(name)
    notes = verify_reading(reading, rows)
    assert parse_row_counts(notes)[0] == 200
    assert min(parse_row_counts(notes)[1], parse_row_counts(verify_reading(reading, None))[1]) > 150
    assert verify_reading(reading, rows) == notes
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("name", "change", "kind"),
    [
        ("lightgbm", make_threshold_fault(lambda t: np.nextafter(t, -np.inf)), "threshold"),
        ("lightgbm", make_threshold_fault(lambda t: np.nextafter(t, np.inf)), "threshold"),
        ("lightgbm", make_schema_fault(precision="float32"), "threshold"),
        ("lightgbm", flip_missing_direction, "missing"),
        ("lightgbm", lambda trees: replace(trees, lowest_code=np.zeros(1)), "odd category"),
        ("lightgbm zeros", make_schema_fault(missing=()), "(zero|threshold)"),
        ("xgboost", make_threshold_fault(lambda t: np.nextafter(t, np.inf)), ""),
        ("xgboost frame", flip_missing_direction, "missing"),
        ("forest", make_schema_fault(precision="float64"), "threshold"),
        (
            "forest",
            make_threshold_fault(lambda t: np.nextafter(t.astype("f4"), np.inf).astype("f8")),
            "threshold",
        ),
        ("histograms", make_level_fault(lambda c: replace(c, levels=c.levels[::-1])), ""),
        ("pipeline", make_schema_fault(precision="float64"), "threshold"),
    ],
)
@pytest.mark.parametrize("has_rows", [True, False])
def test_fault_is_detected_with_and_without_rows(name, change, kind, has_rows):
    reading, rows = read_fitted_model(name)
    with pytest.raises(ModelError, match=rf"\({kind} value" if kind else "cannot be matched"):
        verify_reading(alter_reading(reading, change), rows if has_rows else None)


def test_wrong_sparse_absent_rule_is_detected():
    reading, rows = read_fitted_model("xgboost sparse")
    with pytest.raises(ModelError, match="validation row"):
        verify_reading(alter_reading(reading, make_schema_fault(absent="zero")), rows)


def test_fault_in_deep_split_is_detected():
    reading, _ = read_fitted_model("forest")
    trees = reading.sequence
    last = (trees.children < 0).all(axis=1)
    with pytest.raises(ModelError, match="missing value nan"):
        verify_reading(alter_reading(reading, lambda t: replace(t, missing_left=t.missing_left ^ last)), None)


def test_level_absent_from_validation_is_probed():
    reading, rows = read_fitted_model("lightgbm frame")
    swap = {"t11": "t10", "t10": "t11"}
    swapped = make_level_fault(
        lambda c: replace(c, levels=tuple(swap.get(level, level) for level in c.levels))
    )
    with pytest.raises(ModelError, match=r"category value 't1[01]' in column 'town'"):
        verify_reading(alter_reading(reading, swapped), rows[~rows["town"].isin(list(swap))])


def test_wrong_zero_margin_rule_is_not_excused_as_rounding():
    rows = np.repeat([[0.0], [1.0]], 20, axis=0)
    reading = read_model(GradientBoostingClassifier(n_estimators=2).fit(rows, np.tile([0, 1], 20)))
    verify_reading(reading, rows)
    with pytest.raises(ModelError, match="the prediction 1 and this reading gives 0"):
        verify_reading(alter_reading(reading, lambda t: replace(t, head=replace(t.head, cutoff=0.0))), rows)


def test_tied_vote_may_resolve_to_either_class():
    reading, rows = read_fitted_model("forest")

    def break_ties_to_last_class(batch):
        answers = reading.oracle(batch)
        return replace(answers, predictions=(answers.probabilities[:, 1] >= 0.5).astype(int))

    assert (break_ties_to_last_class(rows).predictions != reading.oracle(rows).predictions).any()
    assert parse_row_counts(verify_reading(replace(reading, oracle=break_ties_to_last_class), rows))[0] == 200


def test_mismatch_error_names_row_values_and_remedy():
    reading, rows = read_fitted_model("lightgbm")
    shifted = alter_reading(
        reading, lambda t: replace(t, head=replace(t.head, base=(t.head.base[0] + 1e-7,)))
    )
    margin = reading.oracle(rows[:1]).margins[0]
    with pytest.raises(
        ModelError, match=rf"^.*validation row 0.* {margin} and .* {str(margin)[:6]}.*Upgrade.*$"
    ):
        ede.convert(shifted, rows)


@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e9])
@pytest.mark.parametrize("kind", [LGBMRegressor, XGBRegressor])
def test_tolerance_scales_with_margin_magnitude(kind, scale):
    reading = read_model(
        kind(n_estimators=20, n_jobs=1, verbosity=0 if kind is XGBRegressor else -1).fit(
            X, (SCORE + 5) * scale
        )
    )
    assert parse_row_counts(verify_reading(reading, X))[0] == 200
    shifted = alter_reading(
        reading, lambda t: replace(t, head=replace(t.head, base=(t.head.base[0] + scale / 100,)))
    )
    with pytest.raises(ModelError):
        verify_reading(shifted, X)


def make_rejecting_reading(reading, is_rejected):
    def oracle(batch):
        if is_rejected(np.asarray(batch)).any():
            raise ValueError("no such rows\nsecond line")
        return reading.oracle(batch)

    return replace(reading, oracle=oracle)


def test_framework_rejection_skips_only_rejected_rows():
    reading, rows = read_fitted_model("lightgbm")
    strict_reading = make_rejecting_reading(
        reading, lambda batch: np.isinf(batch) | (batch == X[0, 0]) | np.isnan(batch[:, :1])
    )
    validation, generated = parse_row_counts(verify_reading(strict_reading, rows))
    assert validation == 199
    assert generated > 0.8 * parse_row_counts(verify_reading(reading, rows))[1]
    with pytest.raises(ModelError, match="missing value nan"):
        verify_reading(alter_reading(strict_reading, flip_missing_direction), rows)


def test_schema_rejection_skips_only_rejected_rows():
    reading, rows = read_fitted_model("forest")
    rows = rows[:50].copy()
    rows[[3, 20], 1] = np.inf
    assert parse_row_counts(verify_reading(reading, rows))[0] == 48


def test_unseen_xgboost_level_is_not_a_mismatch():
    reading, rows = read_fitted_model("xgboost frame")
    rows = rows[:60].assign(town=rows["town"][:60].cat.add_categories(["t1a", "zz"]))
    rows.loc[5, "town"] = "t1a"
    assert parse_row_counts(verify_reading(reading, rows))[0] == 59


def test_note_explains_skipped_comparison():
    reading, rows = read_fitted_model("lightgbm")
    assert "not at hand" in verify_reading(replace(reading, oracle=None), rows)[0]
    (note,) = verify_reading(make_rejecting_reading(reading, lambda batch: np.True_), rows)
    assert note.startswith("Not compared")
    assert note.endswith("(ValueError: no such rows).")


@pytest.mark.parametrize("name", ["lightgbm frame", "xgboost frame", "histograms", "pipeline"])
@pytest.mark.parametrize(
    "make_container",
    [
        lambda frame: frame[frame.columns[::-1]].assign(id="extra").rename(columns={"age": "AGE"}),
        lambda frame: frame.astype({"town": object, "age": np.float32}),
        lambda frame: frame.astype({"age": "Float64"}).set_axis([7] * len(frame)),
        pa.Table.from_pandas,
        pl.from_pandas,
    ],
)
def test_every_supported_table_reaches_the_framework(name, make_container):
    reading, rows = read_fitted_model(name)
    validation, generated = parse_row_counts(verify_reading(reading, make_container(rows)))
    assert validation == 200
    assert generated > 150


def test_generated_rows_are_compared_when_framework_rejects_array():
    reading, rows = read_fitted_model("pipeline")
    notes = verify_reading(reading, rows.to_numpy())
    assert parse_row_counts(notes)[1] > 150


@pytest.mark.parametrize("rows", [X[:0], X[:1], X[:30].tolist(), X.round().astype(np.int64)])
def test_small_list_and_integer_inputs(rows):
    validation, generated = parse_row_counts(verify_reading(read_fitted_model("lightgbm")[0], rows))
    assert validation == min(len(rows), 200)
    assert generated > 50


def test_int32_xgboost_levels_are_verified():
    rows = FRAME.assign(town=pd.Categorical(X[:, 3].astype(np.int32)))
    assert (
        parse_row_counts(
            verify_reading(read_model(make_xgboost(enable_categorical=True).fit(rows, Y)), None)
        )[1]
        > 150
    )


def test_integer_levels_above_float_precision_are_not_a_mismatch():
    rows = FRAME.assign(town=X[:, 3].astype(np.int64) + 2**55)
    assert min(parse_row_counts(verify_reading(read_model(make_forest_pipeline().fit(rows, Y)), rows))) > 150


def test_model_without_splits():
    assert parse_row_counts(verify_reading(read_model(make_lightgbm().fit(X * 0, Y)), None))[1] > 0
