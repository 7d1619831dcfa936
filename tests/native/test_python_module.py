import json
import os
import shutil
import sys
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import ede
from ede_compiler import build
from support.deployment import generate_customers, make_churn_predictor, make_miscalibrated_predictor
from support.native_libraries import load_module, run_process

pytestmark = pytest.mark.native

CUSTOMERS = generate_customers(500).replace({"town": {"Bern": "Unseen"}})
RECORDS = CUSTOMERS.to_dict("records")
CODES = np.random.default_rng(0).integers(0, 50, (500, 3)) % [50, 8, 5]


@pytest.mark.parametrize(
    "X",
    [
        RECORDS,
        [namedtuple("Row", ["town", "visits", "age"])(**record) for record in RECORDS],
        CUSTOMERS.to_numpy(),
        CUSTOMERS.to_numpy().tolist(),
        CODES,
        CODES.tolist(),
        CODES.astype(np.float32),
        np.asfortranarray(CODES, ">f8"),
        np.ma.masked_greater(CODES, 40),
    ],
    ids=["mappings", "named-tuples", "objects", "lists", "ints", "int-lists", "float32", "swapped", "masked"],
)
def test_module_matches_the_predictor(churn_directory, X):
    module, predictor = load_module(churn_directory), make_churn_predictor(guard=False)
    rows = RECORDS if hasattr(X[0], "_fields") else X
    np.testing.assert_array_equal(
        module.predict(X, exact=True), predictor.predict(rows, exact=True), strict=True
    )
    np.testing.assert_allclose(module.predict_proba(X), predictor.predict_proba(rows), 1e-12)
    np.testing.assert_allclose(
        module.predict_contributions(X), predictor.predict_contributions(rows), atol=1e-5
    )
    assert module.predict_one(X[3], exact=True) == predictor.predict_one(rows[3], exact=True)
    np.testing.assert_array_equal(module.predict_proba_one(X[3]), module.predict_proba(X)[3])
    assert module.predict_proba(X[:0]).shape == (0, 2)


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (CUSTOMERS, "not DataFrame"),
        (np.ones((2, 4)), r"shape \(rows, 3\)"),
        (np.ones(3), r"shape \(rows, 3\)"),
        ([{"age": 1, "visits": 2}], "no column 'town'"),
        ([RECORDS[0], [1, 2, "Oslo"]], "cannot also hold a list"),
        ([RECORDS[0], RECORDS[0] | {"age": "old"}], "row 1, column 'age': 'old' is not a number"),
        ([RECORDS[0] | {"town": 3}], "row 0, column 'town': 3 cannot be a category"),
    ],
)
def test_invalid_rows_raise_value_error(churn_directory, X, message):
    with pytest.raises(ValueError, match=message):
        load_module(churn_directory).predict(X)


def test_hashed_categories_match_the_predictor(tmp_path):
    plain = make_churn_predictor()
    *numbers, town = plain.sequence.schema.columns
    town = replace(town, levels=("Bern", "Köln" * 20, 7, "Oslo"), level_type="hashed", unseen="other")
    sequence = replace(plain.sequence, schema=replace(plain.sequence.schema, columns=(*numbers, town)))
    predictor = ede.Predictor(sequence, plain.plan, plain.report)
    ede.compile_library(predictor, tmp_path)
    rows = [{"age": 40, "visits": 3, "town": value} for value in (*town.levels, "7", 7.0, 8, "", None)]
    np.testing.assert_allclose(
        load_module(tmp_path).predict_proba(rows), predictor.predict_proba(rows), 1e-12
    )


def test_concurrent_calls_return_correct_results(churn_directory):
    module = load_module(churn_directory)
    batches = [np.tile(CODES[start:], (20, 1)) for start in range(64)]
    with ThreadPoolExecutor(8) as pool:
        np.testing.assert_equal(
            [*pool.map(module.predict_proba, batches)], [*map(module.predict_proba, batches)]
        )


def test_guard_trips_and_makes_labels_exact(tmp_path):
    predictor = make_miscalibrated_predictor()
    ede.compile_library(predictor, tmp_path)
    module, rows = load_module(tmp_path), generate_customers(20_000).to_dict("records")
    with pytest.warns(UserWarning, match="drifted"):
        np.testing.assert_array_equal(module.predict(rows), predictor.predict(rows, exact=True))
    assert not predictor.guard.tripped


def test_module_imports_only_numpy_and_writes_nothing(churn_directory, tmp_path):
    directory = shutil.copytree(churn_directory, tmp_path / "function")
    for path in Path(np.__file__).parents[1].glob("numpy*"):
        (directory / path.name).symlink_to(path)
    file_names = sorted(os.listdir(directory))
    code = f"import model; print(model.predict_proba_one({RECORDS[0]!r}).tolist())"
    output = run_process(sys.executable, "-E", "-S", "-B", "-c", code, directory=directory)
    np.testing.assert_allclose(
        json.loads(output), make_churn_predictor().predict_proba(RECORDS[:1])[0], 1e-12
    )
    assert sorted(os.listdir(directory)) == file_names


def test_library_that_differs_from_the_predictor_is_not_written(churn_directory, tmp_path, monkeypatch):
    predictor, compile_variants = make_churn_predictor(), build.compile_variants
    other = make_miscalibrated_predictor()
    other = ede.Predictor(other.sequence, other.plan, other.report, guard=False)
    monkeypatch.setattr(build, "compile_variants", lambda _, *arguments: compile_variants(other, *arguments))
    with pytest.raises(ede.ModelError, match="differs from the predictor in predict"):
        ede.compile_library(predictor, tmp_path / "output")
    assert not (tmp_path / "output").exists()


def test_second_compilation_reuses_every_object_and_is_reproducible(churn_directory, tmp_path):
    steps = []
    result = ede.compile_library(
        make_churn_predictor(), tmp_path, progress=lambda step, *_: steps.append(step)
    )
    assert not [step for step in steps if "compiling" in step]
    assert "baseline" in result.checked_variants
    assert all(path.read_bytes() == (churn_directory / path.name).read_bytes() for path in result.files)
