import numpy as np
import pytest

from ede_core import Column, MissingRange, ModelError, Schema, Step
from ede_core.schema import MAX_COLUMNS
from ede_runtime.inputs.rows import InputBatch

TWO_COLUMNS = (Column(), Column())


def test_levels_sources_steps_rounding_and_missing_ranges_apply_in_that_order():
    schema = Schema(
        (Column(levels=("a", "b"), unseen="other"), Column()),
        precision="float32",
        sources=(1, 0, 1),
        steps=(Step("fill", (0,), (7.0,)), Step("subtract", (0, 1), (1e9, 1.0))),
        missing=(MissingRange((2,), 1e9, 1e9),),
    )
    features = InputBatch(schema, [["b", 1e9 + 0.5], ["z", None]]).read_features()
    np.testing.assert_array_equal(features, np.float32([[0.5, 0, np.nan], [7 - 1e9, 1, np.nan]]), strict=True)


@pytest.mark.parametrize(
    ("operation", "expected"),
    [
        ("divide", [0.5, 1, np.nan]),
        ("minimum", [1, 2, np.nan]),
        ("maximum", [2, 2, np.nan]),
        ("fill", [1, 2, 2]),
        ("blank", [1, np.nan, np.nan]),
    ],
)
def test_only_fill_replaces_a_missing_value(operation, expected):
    np.testing.assert_array_equal(Step(operation, (0,), (2.0,)).apply(np.c_[[1, 2, np.nan]])[:, 0], expected)


def test_only_an_identity_schema_has_ready_types():
    assert Schema(TWO_COLUMNS).ready_types == {np.dtype("f4"), np.dtype("f8")}
    assert Schema(TWO_COLUMNS, "float32").ready_types == {np.dtype("f4")}
    assert not Schema(TWO_COLUMNS, sources=(1, 0)).ready_types
    assert not Schema((Column(allow_missing=False),)).ready_types
    assert not Schema((Column(levels=(5, 6)),)).ready_types


@pytest.mark.parametrize(
    ("construct", "cause"),
    [
        (lambda: Schema(()), "at least one column"),
        (lambda: Schema((Column(),) * (MAX_COLUMNS + 1)), "at most 1,048,576 columns"),
        (lambda: Schema((Column("a"), Column())), "every column or none"),
        (lambda: Schema((Column("a"), Column("a"))), "share a name"),
        (lambda: Schema(TWO_COLUMNS, sources=(-1,)), r"sources\[0\] is -1"),
        (lambda: Schema(TWO_COLUMNS, sources=(0,), steps=(Step("add", (1,), (0.0,)),)), "unknown feature"),
        (lambda: Schema(TWO_COLUMNS, steps=(Step("add", (1,), (0.0,), ((2,),)),)), r"typed_by\[0\] is 2"),
        (lambda: Schema(TWO_COLUMNS, missing=(MissingRange((2,), 0, 0),)), "missing range"),
        (lambda: Column(levels=(1, 1.0)), "repeats a level"),
        (lambda: Column(levels=(np.nan,)), "text, numbers or booleans"),
        (lambda: Step("modulo", (0,), (2.0,)), "unknown operation"),
        (lambda: Step("add", (0, 1), (2.0,)), "1 operands; expected 2"),
    ],
)
def test_invalid_schema_is_refused(construct, cause):
    with pytest.raises(ModelError, match=cause):
        construct()
