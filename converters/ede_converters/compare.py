"""Compares the stoppers on one model: all are certified on the same rows and measured on held-out rows."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ede_converters.calibration.calibration import (
    LOSSLESS,
    CalibrationConfig,
    CalibrationResult,
    calibrate_plan,
    get_stopper_name,
)
from ede_converters.calibration.validation import ValidationSet, group_rows
from ede_converters.calibration.validation_input import read_validation_set
from ede_converters.convert import prepare_sequence, read_source_model
from ede_converters.timing import measure_seconds_per_call
from ede_core.arrays import Array, Label
from ede_core.binomial import count_flips
from ede_core.composite import Composite
from ede_core.defaults import DEFAULT_CONFIDENCE, DEFAULT_GUARANTEE, DEFAULT_SEED, DEFAULT_TOLERANCE
from ede_core.errors import InputError
from ede_core.plan import Plan, TableLookup
from ede_core.protocol import StageSequence
from ede_core.report import Report
from ede_core.stoppers import CCAL, DBP, EDE, SPRT, Progress, Ranked, Stopper
from ede_core.stoppers.baselines import Margin, Truncation
from ede_core.stoppers.checkpoints import build_evenly_spaced_plan
from ede_core.stoppers.protocol import ignore_progress
from ede_core.trace import evidence, group_plans_by_update, simulate_plans
from ede_core.trees import Trees
from ede_engine import build_engine

TEST_FRACTION, MAX_TEST_ROWS, TIMED_ROW_COUNT = 0.3, 20_000, 8_192
MAX_CURVE_PLANS, MAX_TRAJECTORY_CLASSES = 60, 3
DISPLAY_NAMES = {"margin": "LightGBM's margin rule"}


@dataclass(frozen=True)
class Point:
    """One setting of a stopper. `flip_rate` is the worst class's, or the overall rate under that
    guarantee.
    """

    mean_stages: float
    flip_rate: float
    accuracy: float | None
    f_score: float | None


@dataclass(frozen=True)
class Result:
    """The measurements of one stopper's certified plan.

    flip_rates, flip_rate: the flip rate of each class, and of all rows.
    nanoseconds: the engine's time per row, on one thread.
    f_score: the second class's F1 score, or the macro average for more than two classes.
    exits: (stage count, row count) pairs.
    curve: the Pareto front of stage count and flip rate, fastest first.
    """

    name: str
    mean_stages: float
    flip_rates: tuple[float, ...]
    flip_rate: float
    nanoseconds: float
    accuracy: float | None
    f_score: float | None
    exits: tuple[tuple[int, int], ...]
    curve: tuple[Point, ...]
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Trajectory:
    """One row's scores over the stages, as in Figure 2 of Sznitman et al.

    scores: the running sum after each stage; for multiclass models, the lead of the row's exact class.
    posterior: EDE's probability of the second class, or of the exact class, at each of `checkpoints`.
    """

    label: Label
    scores: tuple[float, ...]
    checkpoints: tuple[int, ...]
    posterior: tuple[float, ...]
    exit_stage: int


@dataclass(frozen=True)
class Comparison:
    """The output of `compare_stoppers`. `results[0]` describes the full model."""

    source: str
    n_stages: int
    classes: tuple[Label, ...]
    guarantee: str | None
    tolerance: float
    confidence: float
    calibration_rows: int
    test_rows: int
    results: tuple[Result, ...]
    trajectories: tuple[Trajectory, ...]
    notes: tuple[str, ...]


def compare_stoppers(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    groups: Any = None,
    tolerance: float = DEFAULT_TOLERANCE,
    confidence: float = DEFAULT_CONFIDENCE,
    guarantee: str | None = DEFAULT_GUARANTEE,
    threshold: float | None = None,
    seed: int = DEFAULT_SEED,
    progress: Progress | None = None,
) -> Comparison:
    """The arguments are those of `convert`. With `y`, accuracy and F-score are measured too."""
    config, progress = CalibrationConfig(guarantee, tolerance, confidence, seed), progress or ignore_progress
    if guarantee is None or config.lossless:
        raise InputError("stoppers are compared at the same risk. Give a guarantee and a tolerance above 0.")
    sequence, report = prepare_sequence(read_source_model(model, X), X, threshold)
    if (classes := sequence.head.classes) is None:
        if sequence.head.n_outputs > 1 or sequence.head.is_multilabel:
            raise InputError("a model with several outputs or labels has no early exit to compare.")
        raise InputError("a regressor exits early only when it is compared with a value. Set a threshold.")
    sequence, rows = read_validation_set(sequence, X, y, config, progress, groups)
    calibration_set, test_set = _split_test_set(sequence, rows, seed)

    stoppers: list[Stopper] = [Ranked(), EDE()]
    notes = list(report.notes)
    if len(classes) == 2:
        stoppers += [
            cascade(two_sided=two_sided) for cascade in (CCAL, DBP, SPRT) for two_sided in (False, True)
        ]
    else:
        notes.append("ccal, dbp and sprt need two classes, and are left out.")
    if isinstance(sequence, Composite):
        notes.append("Truncation and LightGBM's margin rule need a single ensemble, and are left out.")
    else:
        stoppers += [Truncation(), Margin()]

    empty_report = Report(report.source, report.n_stages)
    results = [
        _measure_plan(
            "full model",
            sequence,
            CalibrationResult(Plan.exact(sequence), empty_report, []),
            test_set,
            config,
        )
    ]
    trajectories: tuple[Trajectory, ...] = ()
    for index, stopper in enumerate(stoppers):
        progress("Comparing", index, len(stoppers))
        calibrated, name = (
            calibrate_plan(sequence, calibration_set, stopper, config, empty_report),
            get_stopper_name(stopper),
        )
        results.append(_measure_plan(DISPLAY_NAMES.get(name, name), sequence, calibrated, test_set, config))
        if isinstance(calibrated.plan.update, TableLookup):
            trajectories = tuple(_generate_trajectories(sequence, calibrated.plan, test_set))
    progress("Comparing", len(stoppers), len(stoppers))

    shared_notes = [note for note in results[1].notes if all(note in result.notes for result in results[1:])]
    results = [
        replace(result, notes=tuple(note for note in result.notes if note not in shared_notes))
        for result in results
    ]
    return Comparison(
        report.source,
        report.n_stages,
        sequence.head.printable_classes,
        guarantee,
        tolerance,
        confidence,
        len(calibration_set),
        len(test_set),
        tuple(results),
        trajectories,
        (*notes, *shared_notes),
    )


def _split_test_set(
    sequence: StageSequence, rows: ValidationSet, seed: int
) -> tuple[ValidationSet, ValidationSet]:
    """Return (calibration_set, test_set). All rows of a group are on the same side."""
    _, distinct_indices, group_indices = group_rows(sequence, rows)
    if (group_count := group_indices.max() + 1) < 2:
        raise InputError(
            "a comparison needs rows to calibrate on and others to measure. Pass some thousands."
        )
    rng = np.random.default_rng(seed)
    is_test_group = rng.permutation(group_count) < min(TEST_FRACTION * group_count, MAX_TEST_ROWS)
    is_test_row = is_test_group[group_indices[distinct_indices]]
    return rows.take(np.flatnonzero(~is_test_row)), rows.take(
        rng.permutation(np.flatnonzero(is_test_row))[:MAX_TEST_ROWS]
    )


def _measure_plan(
    name: str,
    sequence: StageSequence,
    calibrated: CalibrationResult,
    test_set: ValidationSet,
    config: CalibrationConfig,
) -> Result:
    engine, n_classes = build_engine(sequence, calibrated.plan), sequence.head.n_classes
    outcome = engine.predict_classes(test_set.features, details=True)
    # The tree kernels reach their speed only on a large batch.
    count = (
        TIMED_ROW_COUNT
        if isinstance(sequence, Trees) or getattr(sequence, "has_only_trees", False)
        else len(test_set)
    )
    timed_features = test_set.features[np.arange(count) % len(test_set)]
    seconds = measure_seconds_per_call(lambda: engine.predict_classes(timed_features), max_round_count=3)

    stages, rows = np.unique(outcome.stages, return_counts=True)
    notes = calibrated.report.notes
    if calibrated.report.stopper == LOSSLESS:
        notes = (*notes, "Lossless exits were faster here, and are shown instead.")
    return Result(
        name,
        float(outcome.stages.mean()),
        tuple(_compute_flip_rates(outcome.decisions, test_set, n_classes).tolist()),
        float((outcome.decisions != test_set.exact).mean()),
        seconds / count * 1e9,
        *_compute_metrics(outcome.decisions, test_set, n_classes),
        tuple(zip(stages.tolist(), rows.tolist(), strict=True)),
        _compute_pareto_curve(sequence, calibrated.candidates, test_set, config),
        notes,
    )


def _compute_flip_rates(decisions: Array, test_set: ValidationSet, n_classes: int) -> Array:
    row_counts, flip_counts = count_flips(decisions, test_set.exact, n_classes)
    return flip_counts / row_counts.clip(1)


def _compute_metrics(
    decisions: Array, test_set: ValidationSet, n_classes: int
) -> tuple[float | None, float | None]:
    """Return the accuracy and the F-score, or (None, None) without labels."""
    if test_set.labels is None:
        return None, None
    correct = decisions == test_set.labels
    class_totals = np.bincount(np.append(decisions, test_set.labels), minlength=n_classes)
    f_scores = 2 * np.bincount(test_set.labels, correct, n_classes) / class_totals.clip(1)
    return float(correct.mean()), float(f_scores[1] if n_classes == 2 else f_scores[class_totals > 0].mean())


def _compute_pareto_curve(
    sequence: StageSequence, plans: list[Plan], test_set: ValidationSet, config: CalibrationConfig
) -> tuple[Point, ...]:
    points, n_classes = [], sequence.head.n_classes
    for plan_group in group_plans_by_update(plans):
        result = simulate_plans(
            sequence, plan_group[:: -(-len(plan_group) // MAX_CURVE_PLANS)], test_set.features, test_set.exact
        )
        for decisions, exit_checkpoints in zip(*result, strict=True):
            worst, overall = (
                _compute_flip_rates(decisions, test_set, n_classes).max(),
                (decisions != test_set.exact).mean(),
            )
            rate = float(overall if config.guarantee == "overall" else worst)
            stages = float(plan_group[0].checkpoints[exit_checkpoints].mean())
            points.append(Point(stages, rate, *_compute_metrics(decisions, test_set, n_classes)))
    front: list[Point] = []
    for point in sorted(points, key=lambda point: (point.mean_stages, point.flip_rate)):
        if not front or point.flip_rate < front[-1].flip_rate:
            front.append(point)
    return tuple(front)


def _generate_trajectories(
    sequence: StageSequence, plan: Plan, test_set: ValidationSet
) -> Iterator[Trajectory]:
    """Yield the rows at three quantiles of the stage count, for each of the most frequent classes."""
    from scipy.special import expit, softmax

    stages = plan.checkpoints[
        simulate_plans(sequence, [plan], test_set.features, test_set.exact).checkpoints[0]
    ]
    present, counts = np.unique(test_set.exact, return_counts=True)
    for class_index in present[np.argsort(-counts, kind="stable")[:MAX_TRAJECTORY_CLASSES]]:
        rows = np.flatnonzero(test_set.exact == class_index)
        rows = rows[np.argsort(stages[rows], kind="stable")]
        rows = rows[np.unique((np.array([0.1, 0.6, 0.9]) * len(rows)).astype(int))]
        sums, log_odds = (
            np.array(list(evidence(sequence, traced_plan, test_set.features[rows])))
            for traced_plan in (build_evenly_spaced_plan(sequence, 1), plan)
        )
        if sums.shape[2] == 1:
            scores, posterior = sums[..., 0], expit(log_odds[..., 0])
        else:
            scores = sums[..., class_index] - np.delete(sums, class_index, axis=2).max(axis=2)
            posterior = softmax(log_odds, axis=2)[..., class_index]
        for column, row in enumerate(rows):
            yield Trajectory(
                sequence.head.printable_classes[class_index],
                tuple(scores[:, column].tolist()),
                tuple(plan.checkpoints.tolist()),
                tuple(posterior[:, column].tolist()),
                int(stages[row]),
            )
