"""The step kernel gives the results of the NumPy reference, for every operation and precision."""

from typing import get_args

import numpy as np
import pytest

from ede_core import Column, Head, Interpolation, Linear, Lookup, Plan, Reduction, Schema, Step, TreeBuilder
from ede_core.encoding import ColumnValues, compute_features
from ede_core.errors import CellError
from ede_core.schema import MissingRange
from ede_core.steps import BinaryOperation, Piecewise, UnaryOperation
from ede_engine import build_engine

RNG = np.random.default_rng(0)
SPECIAL_VALUES = [0.0, -0.0, 0.5, 1, 2, 3, -1, 2.5, 7e4, 1e-7, 1e-300, 1e300, np.inf, -np.inf, np.nan]
VALUES = np.vstack([RNG.choice(SPECIAL_VALUES, (400, 3)), RNG.normal(0, 3, (150, 3)), RNG.random((150, 3))])
POINTS = np.array([-1.0, 0.25, 0.5, 2.0, 3.0])
MULTIPLIERS = (0x4906BA494954CB65, -7)
HASHES = np.unique(RNG.integers(-2, 4, (20, 2)) @ np.array(MULTIPLIERS))

EXACT_STEPS = [
    *(Step(name, (0, 2), (0.5, -1.1)) for name in get_args(BinaryOperation) if name != "power"),
    Step("multiply", (0,), (0.1,), rounds_operands=False, targets=(3,)),
    Step("maximum", (0,), (np.nan,)),
    Step("greater", (0, 1), (np.inf, -np.inf)),
    Lookup((1,), np.arange(3.0), RNG.normal(size=(5, 2)), targets=(3, 4)),
    Lookup((1,), np.array([-1, 0, 2.5, np.inf]), RNG.normal(size=(6, 1))),
    Lookup((0, 1), HASHES, RNG.normal(size=(len(HASHES) + 2, 1)), MULTIPLIERS, targets=(3,)),
    *(Piecewise((0,), POINTS[:count], RNG.normal(size=count + 2)) for count in (0, 1, 4, 5)),
    Piecewise((0,), POINTS, RNG.normal(size=7), POINTS[1:], RNG.normal(size=6)),
    Linear((0, 1, 2), np.array([[1.5, 0, -2], [0, 1, 0.1], [3, 3, 3]]), np.array([0.1, 0, 1])),
    Reduction("sort", (0, 1, 2)),
    Reduction("argmax", (0, 1, 2), targets=(3,)),
]
ROUNDED_STEPS = [
    *(Step(name, (0, 2)) for name in get_args(UnaryOperation)),
    Step("power", (0, 2), (0.5, -2)),
    Interpolation((0, 1), POINTS, RNG.normal(size=5)),
    Interpolation((0,), POINTS[:1], np.ones(1)),
    Interpolation((0,), POINTS, RNG.random(5), weights_endpoints=True),
    Reduction("softmax", (0, 1, 2)),
    Reduction("normalize", (0, 1), 0.5, targets=(3, 4)),
]


def compute_with_kernel(schema, columns):
    builder = TreeBuilder(schema, Head((0.0,)))
    builder.add_tree(left=[-1], right=[-1], feature=[0], threshold=[0], value=[0])
    trees = builder.build()
    return build_engine(trees, Plan.exact(trees)).compute("features", columns)


@pytest.mark.parametrize("precision", ["float64", "float32", "float16"])
@pytest.mark.parametrize("step", EXACT_STEPS + ROUNDED_STEPS, ids=lambda step: step.operation)
def test_kernel_matches_reference(step, precision):
    schema = Schema((Column(),) * 3, steps=(step,))
    tolerance = 0 if step in EXACT_STEPS else 8 * float(np.finfo(precision).eps)
    for values in (VALUES, np.asfortranarray(VALUES), VALUES[:1]):
        columns = ColumnValues(values, (precision,))
        expected = compute_features(schema, columns)
        np.testing.assert_allclose(compute_with_kernel(schema, columns), expected, tolerance, tolerance)


@pytest.mark.parametrize("precision", ["float64", "float32"])
def test_missing_range_of_one_feature_leaves_a_shared_slot_unchanged(precision):
    schema = Schema(
        (Column(),) * 3, precision, sources=(2, 0), selected=(1, 1, 0), missing=(MissingRange((0,), -1, 0.5),)
    )
    columns = ColumnValues(VALUES)
    expected = compute_features(schema, columns)
    assert np.isnan(expected[:, 0]).sum() > np.isnan(expected[:, 1]).sum()
    np.testing.assert_array_equal(compute_with_kernel(schema, columns), expected, strict=True)


@pytest.mark.parametrize(
    ("schema_options", "value"),
    [
        ({"steps": (Step("require_number", (1,)),)}, np.nan),
        ({"steps": (Step("require_finite", (1,)),)}, -np.inf),
        ({"steps": (Step("subtract", (1,), (0.5,)), Step("require_positive", (1,)))}, 0.5),
        ({"columns": (Column(), Column(allow_missing=False))}, np.nan),
        ({"columns": (Column(), Column(allow_infinite=False))}, np.inf),
        ({"columns": (Column(), Column(allow_infinite=False)), "precision": "float32"}, 1e39),
    ],
)
@pytest.mark.parametrize("order", "CF")
def test_refused_value_is_reported_by_row_and_column(schema_options, value, order):
    schema, values = Schema(**{"columns": (Column(),) * 2, **schema_options}), np.ones((3000, 2), order=order)
    values[5, 0] = values[2700, 1] = value
    with pytest.raises(CellError, match="row 2700, column 1"):
        compute_with_kernel(schema, ColumnValues(values))
