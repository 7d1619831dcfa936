from dataclasses import replace

import numpy as np
import pytest

from ede_core import (
    Column,
    Head,
    MissingRange,
    ModelError,
    Schema,
    Step,
    StepGraph,
    average_models,
    reference,
)
from ede_core.schema_merging import merge_schemas
from ede_runtime.inputs.rows import InputBatch
from support.composites import generate_composite, generate_composite_predictor, generate_records
from support.forests import generate_rows, generate_trees


def read_features(schema, rows):
    return InputBatch(schema, rows).read_features()


def test_graph_shares_repeated_steps_and_drops_unused_ones():
    graph = StepGraph()
    inputs = graph.add_inputs(3)
    doubled = graph.apply("multiply", inputs[1:], 2)
    graph.apply("exp", inputs)
    assert graph.apply("multiply", inputs[2:], 2) == doubled[1:]
    program = graph.extract_program(doubled[1:])
    assert (program.inputs, [len(step.features) for step in program.steps]) == ((2,), [1])
    assert program.evaluate(np.array([[1.0, 2.0, 3.0]])).tolist() == [[6.0]]


def test_merged_schema_computes_the_features_of_every_member():
    schemas = [
        Schema((Column("a"), Column("e", ("x", "y"), "other")), missing=(MissingRange((0,), 0, 0.5),)),
        Schema(
            (Column("e", ("z", "x")), Column("b"), Column("a")), "float32", steps=(Step("add", (1,), (0.1,)),)
        ),
        Schema((Column("a", (0.5, 1.0)), Column("b")), sources=(1, 0, 0)),
    ]
    merged, rows = merge_schemas(schemas), generate_records(500)
    features = read_features(merged.schema, rows)
    for schema, indices in zip(schemas, merged.feature_indices, strict=True):
        np.testing.assert_array_equal(features[:, indices], read_features(schema, rows))


@pytest.mark.parametrize(
    ("columns", "cause"),
    [((Column(),) * 2, "2 unnamed columns"), ((Column("a", ("x",)),), "text for one member and numbers")],
)
def test_incompatible_schemas_are_refused(columns, cause):
    with pytest.raises(ModelError, match=cause):
        merge_schemas([Schema((Column("a"),)), Schema(columns)])


def test_members_that_number_categories_differently_require_names():
    schemas = [Schema((Column("a", levels),), arrays_hold_codes=True) for levels in ((1, 2), (2, 3))]
    assert merge_schemas(schemas).schema.requires_names
    assert not merge_schemas(schemas[:1] * 2).schema.requires_names


def test_nested_average_is_flattened():
    models = [generate_trees(seed) for seed in range(3)]
    models = [replace(trees, head=Head(trees.head.base)) for trees in models]
    composite, rows = (
        average_models([average_models(models[:2]), models[2]], [1, 3]),
        generate_rows(0, models[0], 50),
    )
    assert [member.weight for member in composite.members] == [0.125, 0.125, 0.75]
    margins = [reference.compute_margins(model, rows) for model in models]
    expected = np.average(margins, axis=0, weights=[1, 1, 6])
    np.testing.assert_allclose(reference.compute_margins(composite, rows), expected, atol=1e-12)


def test_additive_trees_give_the_stage_scores_of_the_composite():
    composite = generate_composite()
    features, stages = (
        read_features(composite.schema, generate_records(100)),
        np.arange(composite.n_stages)[::-1],
    )
    expected = composite.stage_scores(features, stages)
    np.testing.assert_array_equal(composite.additive.stage_scores(features, stages), expected)
    selected = composite.additive.select_stages(stages[:5])
    np.testing.assert_array_equal(selected.stage_scores(features, np.arange(5)), expected[:5])


@pytest.mark.parametrize("update", ["sum", "weighted", "table"])
@pytest.mark.parametrize("class_count", [2, 3])
def test_engine_matches_reference_on_composites(class_count, update):
    predictor, rows = generate_composite_predictor(2, class_count, update), generate_records(150)
    composite = predictor.sequence
    features = read_features(composite.schema, rows)
    np.testing.assert_allclose(
        predictor.predict_proba(rows), reference.compute_margins(composite, features), 1e-12
    )
    exits = [reference.evaluate_row(composite, predictor.plan, row) for row in features]
    expected = predictor.classes_[[result.decision for result in exits]].tolist()
    assert predictor.predict(rows).tolist() == [*map(predictor.predict_one, rows)] == expected
    assert predictor.evaluate(rows).stages.tolist() == [result.stages for result in exits]
