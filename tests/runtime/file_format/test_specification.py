"""docs/format.md is enough to write a reader: `support.plain_reader` is one."""

import re
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest

import ede
from ede_core import Column, Composite, Head, Member, MissingRange, Schema
from ede_core.steps import STEP_TYPES
from support.composites import generate_composite_predictor, generate_records
from support.ede_files import VERSION_1_FILES, FileParts, generate_contents, load_expected_results
from support.forests import generate_rows
from support.plain_reader import PlainPredictor

TREE_FILES = [
    f for f in VERSION_1_FILES if FileParts.from_bytes(f.read_bytes()).metadata["stages"] == "trees"
]
PAGE = (Path(__file__).parents[3] / "docs" / "format.md").read_text("utf-8")
DOCUMENTED_NAMES = set(re.findall(r'[`".](\w+)(?=[`"])', PAGE))


@pytest.mark.parametrize("file", TREE_FILES, ids=lambda file: file.stem)
def test_plain_reader_matches_framework_on_version_1_files(file):
    reader, expected = PlainPredictor(file.read_bytes()), load_expected_results(file)
    rows = expected["rows"]
    predictions = [reader.predict_exact(row) for row in rows]
    if reader.head["classes"] is None:
        np.testing.assert_allclose(predictions, expected["framework_predictions"], rtol=1e-12)
    else:
        assert predictions == expected["framework_predictions"]
        labels, stages = map(list, zip(*map(reader.predict_early, rows), strict=True))
        assert (labels, stages) == (expected["early_labels"], expected["early_stages"])
        last_probabilities = np.array(expected["framework_probabilities"])[:, -1]
        np.testing.assert_allclose(
            [reader.compute_outputs(row)[-1] for row in rows], last_probabilities, atol=1e-6
        )


@pytest.mark.parametrize("update", ["sum", "weighted", "table"])
@pytest.mark.parametrize(
    "shape", [{"codes": 12}, {"outputs": 2}, {"outputs": 4}, {"outputs": 3, "vector": True}], ids=str
)
def test_plain_reader_matches_predictor_on_trees(update, shape):
    predictor = generate_contents(1, update, **shape)
    reader, rows = PlainPredictor(predictor.to_bytes()), generate_rows(1, predictor.sequence, 60)
    early = predictor.evaluate(rows)
    assert [*map(reader.predict_early, rows.tolist())] == list(zip(early.labels, early.stages, strict=True))
    margins = np.squeeze([*map(reader.model.compute_margins, rows.tolist())])
    np.testing.assert_array_equal(margins, predictor.decision_function(rows))


@pytest.mark.parametrize("class_count", [2, 3])
def test_plain_reader_matches_predictor_on_composites(class_count):
    predictor, rows = generate_composite_predictor(1, class_count), generate_records(60)
    reader = PlainPredictor(predictor.to_bytes())
    np.testing.assert_allclose(
        [*map(reader.compute_outputs, rows)], predictor.predict_proba(rows), rtol=1e-12
    )
    assert [*map(reader.predict_exact, rows)] == predictor.predict(rows, exact=True).tolist()
    early = predictor.evaluate(rows)
    assert [*map(reader.predict_early, rows)] == list(zip(early.labels, early.stages, strict=True))


def collect_keys(node):
    children = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    return set(node if isinstance(node, dict) else ()).union(*map(collect_keys, children))


def test_specification_names_every_written_key_and_array():
    for predictor in [*map(ede.load, VERSION_1_FILES), generate_composite_predictor()]:
        parts = FileParts.from_bytes(predictor.to_bytes())
        array_names = {name.rpartition(".")[2] for name in parts.arrays if not name.startswith("constants.")}
        assert (collect_keys(parts.metadata) | array_names) - DOCUMENTED_NAMES == set()


def test_specification_names_every_field_and_operation():
    record_types = {Column, Composite, Head, Member, MissingRange, Schema, *STEP_TYPES.values()}
    names = {field.name for record_type in record_types for field in fields(record_type)} - {"sequence"}
    assert (names | set(STEP_TYPES)) - DOCUMENTED_NAMES == set()
