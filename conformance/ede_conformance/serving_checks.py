"""Checks that a sample model runs on the engine, from a file, and with every stopper."""

import pickle
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from ede_conformance.subjects import CheckSkippedError, SampleSubject, require
from ede_converters.convert import convert
from ede_converters.verification.error_bounds import propagate_errors
from ede_converters.verification.parity import compute_member_margins, list_members
from ede_core import reference
from ede_core.arrays import Array
from ede_core.composite import Composite
from ede_core.head import Head
from ede_core.plan import Plan, WeightedSum, find_leading_classes
from ede_core.protocol import StageSequence, Storable
from ede_core.report import Report
from ede_core.schema import Schema
from ede_core.step_graph import StepGraph
from ede_core.stoppers import STOPPERS
from ede_engine import build_engine
from ede_runtime.file_format.storage import FileContents, read_file, write_file

# Samples have a few hundred rows, which can certify only a large tolerance.
_TOLERANCE = 0.2
_REFERENCE_ROW_COUNT = 16


def check_engine(subject: SampleSubject) -> None:
    """Check the engine against the reference evaluator, in exact mode and with reordered stages."""
    sequence, head = subject.sequence, subject.sequence.head
    exact = build_engine(sequence, Plan.exact(sequence))
    for features in (subject.features, subject.edge_features):
        with np.errstate(all="ignore"):
            expected, actual = reference.compute_margins(sequence, features), exact.compute_margins(features)
            is_close = np.allclose(
                actual, expected, 0, _bound_margin_errors(subject, features), equal_nan=True
            )
            require(is_close, "the engine's margins are not the reference evaluator's")
            if head.classes is not None:
                is_equal = exact.predict_classes(features, exact=True).decisions == head.predict_classes(
                    expected
                )
                require(is_equal[np.isfinite(expected).all(axis=1)].all(), "the engine's exact labels differ")
    if head.classes is not None:
        _require_reference_exits(subject, _make_halfway_plan(subject), "a plan that exits halfway")


def _bound_margin_errors(subject: SampleSubject, features: Array) -> Array:
    sequence, graph = subject.sequence, StepGraph()
    margins = compute_member_margins(sequence, subject.margin_functions, features)
    if isinstance(sequence, Composite):
        slots = sequence.add_margins(graph, graph.add_inputs(margins.values.shape[1]))
        margins = propagate_errors(graph.extract_program(slots), margins)
    return np.nan_to_num(margins.errors)


def check_serialization(subject: SampleSubject) -> None:
    """Check that saving and pickling preserve the schema, the head and the margins."""
    sequence = subject.sequence
    if not all(isinstance(member, Storable) for member in list_members(sequence)):
        raise CheckSkippedError("the sequence is not Storable")
    with TemporaryDirectory() as directory:
        path = Path(directory, "sample.ede")
        write_file(path, FileContents(sequence, Plan.exact(sequence), Report("sample", sequence.n_stages)))
        loaded = read_file(path).sequence
    features = subject.edge_features
    with np.errstate(all="ignore"):
        expected = reference.compute_margins(sequence, features)
        for operation, restored in {
            "saving": loaded,
            "pickling": pickle.loads(pickle.dumps(sequence)),
        }.items():
            # A schema may hold NaN, which is not equal to itself.
            require(
                repr(restored.schema) == repr(sequence.schema) or restored.schema == sequence.schema,
                f"{operation} changes the schema",
            )
            require(restored.head == sequence.head, f"{operation} changes the head")
            is_equal = np.array_equal(reference.compute_margins(restored, features), expected, equal_nan=True)
            require(is_equal, f"{operation} changes the margins")


def check_stoppers(subject: SampleSubject) -> None:
    """Check that every stopper's plan meets the tolerance and runs as on the reference evaluator."""
    head = subject.sequence.head
    if head.classes is None:
        raise CheckSkippedError("only single-label classifiers exit early")
    for name, stopper in STOPPERS.items():
        if head.n_classes > 2 and hasattr(stopper, "two_sided"):
            continue  # cascades support only two classes
        predictor = convert(subject.sequence, subject.X, stopper=name, tolerance=_TOLERANCE, guard=False)
        _require_reference_exits(subject, predictor.plan, f"the {name} stopper's plan")
        early_labels, exact_labels = predictor.predict(subject.X), predictor.predict(subject.X, exact=True)
        # A certified plan's observed flip rate is well below its tolerance, so no margin is added.
        for label in np.unique(exact_labels).tolist():
            flip_rate = np.mean(early_labels[exact_labels == label] != label)
            require(
                flip_rate <= _TOLERANCE,
                f"the {name} stopper flips {flip_rate:.0%} of the validation rows of class {label!r}; the "
                f"tolerance is {_TOLERANCE:.0%}",
            )


@dataclass(frozen=True)
class _PrecomputedSequence:
    """Precomputed stage scores, which speed up the reference evaluator. The only feature is a row index."""

    schema: Schema
    head: Head
    n_stages: int
    first_output: Array
    scores: Array

    def stage_scores(self, features: Array, stages: Array) -> Array:
        return self.scores[stages[:, None], features[:, 0]]


def _make_precomputed_sequence(subject: SampleSubject) -> StageSequence:
    sequence = subject.sequence
    return _PrecomputedSequence(
        sequence.schema, sequence.head, sequence.n_stages, sequence.first_output, subject.scores
    )


def _make_halfway_plan(subject: SampleSubject) -> Plan:
    """Return a plan with reversed, weighted stages, on which about half of the rows exit halfway.

    It substitutes for the default stopper's plans, which rarely exit early on a model as small as a sample.
    """
    stage_count, head = subject.sequence.n_stages, subject.sequence.head
    checkpoints = np.unique([(stage_count + 1) // 2, stage_count]).astype(np.int32)
    order = np.arange(stage_count, dtype=np.int32)[::-1].copy()
    halves = np.full((len(checkpoints), head.n_scores), 0.5)
    update = WeightedSum(np.linspace(0.5, 1.5, stage_count), carry=halves, gain=halves, bias=0 * halves)
    always_exit_plan = Plan(order, checkpoints, np.full((len(checkpoints), head.n_classes), -1.0), update)
    leading_evidence = find_leading_classes(
        np.array(
            [
                row_exit.evidence
                for row_exit in _evaluate_reference(
                    subject, always_exit_plan, np.arange(_REFERENCE_ROW_COUNT)
                )
            ]
        )
    )[1]
    return replace(
        always_exit_plan, bounds=np.full_like(always_exit_plan.bounds, np.median(leading_evidence))
    )


def _evaluate_reference(subject: SampleSubject, plan: Plan, rows: Array) -> list[reference.Exit]:
    sequence = _make_precomputed_sequence(subject)
    row_exits = [reference.evaluate_row(sequence, plan, row) for row in rows[:, None]]
    if not isinstance(subject.sequence, Composite):
        return row_exits
    # A composite's stage scores do not add up to its margins, which decide the rows that do not exit.
    exact = sequence.head.predict_classes(reference.compute_margins(subject.sequence, subject.features[rows]))
    last = len(plan.checkpoints) - 1
    return [
        row_exit._replace(decision=int(decision))
        if row_exit.stages == sequence.n_stages
        and plan.find_exit_classes(last, row_exit.evidence[None])[0] < 0
        else row_exit
        for row_exit, decision in zip(row_exits, exact, strict=True)
    ]


def _require_reference_exits(subject: SampleSubject, plan: Plan, plan_description: str) -> None:
    outcome = build_engine(subject.sequence, plan).predict_classes(subject.features, details=True)
    rows = np.arange(_REFERENCE_ROW_COUNT)
    # Evidence is not summed in a fixed precision, so a row on a bound may exit or continue.
    rounding_tolerance = 1e-4 * np.abs(np.nan_to_num(plan.bounds, posinf=0, neginf=0)) + 1e-6
    for bounds in (plan.bounds, plan.bounds - rounding_tolerance, plan.bounds + rounding_tolerance):
        row_exits = _evaluate_reference(subject, replace(plan, bounds=bounds), rows)
        is_equal = [
            row_exit[:2] == (outcome.decisions[row], outcome.stages[row])
            for row, row_exit in zip(rows, row_exits, strict=True)
        ]
        rows = rows[~np.array(is_equal, bool)]
    require(
        not len(rows),
        f"under {plan_description}, the engine and the reference evaluator disagree on rows {rows}",
    )
