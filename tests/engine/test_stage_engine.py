"""The engine for stages that are not trees, against the reference evaluator."""

from dataclasses import dataclass, field

import numpy as np
import pytest

from ede_core import Column, Head, Plan, RunningSum, Schema, TableLookup, WeightedSum, reference
from ede_engine import build_engine, stage_sums

HEADS = {
    "one output": (Head((0.1,), "sigmoid", (0, 1), 0.0), 1),
    "float32": (Head((0.1,), "sigmoid", (0, 1), 0.2, "float32", offset=(0.3,)), 1),
    "two votes": (Head((0.0, 0.0), classes=(0, 1), divisor=3.0), 2),
    "a stage per class": (Head((0.1, 0.0, -0.1), "softmax", (0, 1, 2), argmax_of="output"), 1),
    "vectors": (Head((0.1, 0.0, -0.1), classes=(0, 1, 2)), 3),
}


@dataclass(eq=False)
class TableStages:
    """Stages whose only feature is a row's index into a (stages, rows, width) table of scores."""

    head: Head
    table: np.ndarray
    requested_score_counts: list = field(default_factory=list)
    schema = Schema((Column(),))

    @property
    def n_stages(self):
        return len(self.table)

    @property
    def first_output(self):
        return np.arange(self.n_stages, dtype=np.int32) % (self.head.n_outputs // self.table.shape[2])

    @property
    def features(self):
        return np.arange(self.table.shape[1], dtype=float)[:, None]

    def stage_scores(self, features, stages):
        self.requested_score_counts.append(len(features) * len(stages))
        return self.table[stages[:, None], features[:, 0].astype(int)]


class SummableTableStages(TableStages):
    def block_sum(self, stages, weights):
        def sum_block(features, rows):
            scores = self.stage_scores(features[rows], stages)
            sums = np.zeros((len(weights), len(rows), self.head.n_outputs))
            for k in reversed(range(len(stages))):
                first = self.first_output[stages[k]]
                sums[:, :, first : first + scores.shape[2]] += weights[:, k, None, None] * scores[k]
            return sums

        return sum_block

    def total_sizes(self, features):
        return np.abs(self.table).sum(axis=(0, 2))[features[:, 0].astype(int)]


def make_plan(sequence, update, rng):
    shape = 4, sequence.head.n_scores
    updates = {
        "sum": RunningSum(),
        "weighted": WeightedSum(rng.normal(size=30), *rng.normal(size=(3, *shape))),
        "table": TableLookup(np.full(shape, -3.0), np.ones(shape), 2 * rng.normal(size=(*shape, 6))),
    }
    bounds = np.full((4, sequence.head.n_classes), 2.0)
    bounds[[1, 3]] = np.inf
    return Plan(rng.permutation(30).astype(np.int32), np.int32([3, 4, 17, 30]), bounds, updates[update])


@pytest.fixture(autouse=True)
def use_small_tiles(monkeypatch):
    monkeypatch.setattr(stage_sums, "MAX_TILE_ROWS", 16)
    monkeypatch.setattr(stage_sums, "MAX_TILE_SCORES", 100)


@pytest.mark.parametrize("stage_class", [TableStages, SummableTableStages])
@pytest.mark.parametrize("update", ["sum", "weighted", "table"])
@pytest.mark.parametrize("name", HEADS)
def test_exits_match_reference_and_each_stage_is_scored_once(name, update, stage_class):
    (head, width), rng = HEADS[name], np.random.default_rng(0)
    sequence = stage_class(head, rng.normal(size=(30, 33, width)))
    plan = make_plan(sequence, update, rng)
    outcome = build_engine(sequence, plan).predict_classes(sequence.features, details=True)
    assert sum(sequence.requested_score_counts) == outcome.stages.sum() < 30 * 33
    expected = [reference.evaluate_row(sequence, plan, row) for row in sequence.features]
    for actual, expected_part in zip(outcome, zip(*expected, strict=True), strict=True):
        np.testing.assert_allclose(actual, expected_part, atol=1e-12)


@pytest.mark.parametrize("stage_class", [TableStages, SummableTableStages])
@pytest.mark.parametrize("name", HEADS)
def test_ties_are_resolved_in_model_order(name, stage_class):
    (head, width), rng = HEADS[name], np.random.default_rng(0)
    sequence = stage_class(head, rng.choice([-0.1, 0.1, 0.2, -0.3], size=(30, 400, width)))
    plan = Plan(np.arange(30, dtype=np.int32)[::-1], np.int32([7, 30]), np.full((2, head.n_classes), np.inf))
    engine, features = build_engine(sequence, plan), sequence.features
    expected = head.predict_classes(reference.compute_margins(sequence, features))
    assert (engine.predict_classes(features).decisions == expected).all()
    assert (engine.predict_classes(features, exact=True).decisions == expected).all()
    assert (head.predict_classes(engine.compute_margins(features)) == expected).all()


@pytest.mark.parametrize("rows", [0, 1, 33])
@pytest.mark.parametrize("name", HEADS)
def test_tiled_margins_are_bitwise_equal_to_reference(name, rows):
    head, width = HEADS[name]
    sequence = TableStages(head, np.random.default_rng(0).normal(size=(300, rows, width)))
    margins = build_engine(sequence, Plan.exact(sequence)).compute_margins(sequence.features)
    assert max(sequence.requested_score_counts, default=0) <= stage_sums.MAX_TILE_SCORES
    np.testing.assert_array_equal(
        margins, reference.compute_margins(sequence, sequence.features), strict=True
    )
