"""A stage sequence whose stage scores are its feature columns, so that tests can specify them directly."""

from dataclasses import dataclass

import numpy as np

from ede_converters.calibration.calibration import CalibrationConfig, calibrate_plan
from ede_converters.calibration.validation import ValidationSet
from ede_core import Column, Head, Schema
from ede_core.plan import find_leading_classes
from ede_core.report import Report
from ede_core.stoppers import Calibration
from ede_core.trace import compute_full_scores, simulate_plans


@dataclass(frozen=True)
class ScoreTable:
    n_stages: int
    head: Head

    @property
    def schema(self):
        return Schema((Column(),) * self.n_stages)

    @property
    def first_output(self):
        return np.arange(self.n_stages, dtype=np.int32) % self.head.n_outputs

    def stage_scores(self, features, stages):
        return features[:, stages].T[:, :, None].astype(float)


def make_score_table(n_stages, class_count=2):
    if class_count == 2:
        return ScoreTable(n_stages, Head((0.0,), classes=("no", "yes"), cutoff=0.0))
    return ScoreTable(n_stages, Head((0.0,) * class_count, classes=tuple(range(class_count))))


def generate_noisy_scores(rng, sequence, row_count, shift=0.0):
    """Return each output's latent value plus noise, per stage. A negative `shift` makes class 1 rare."""
    latent = rng.normal(shift, size=(row_count, sequence.head.n_outputs))
    return latent[:, sequence.first_output] + rng.normal(size=(row_count, sequence.n_stages))


def compute_exact_decisions(sequence, features):
    return find_leading_classes(compute_full_scores(sequence, features))[0]


def make_calibration(sequence, features, targets=None, guarantee=None):
    features = np.asarray(features, float)
    targets = compute_exact_decisions(sequence, features) if targets is None else np.array(targets)
    weights, allowance = np.full(len(features), 1 / len(features)), np.full(sequence.head.n_classes, 0.01)
    return Calibration(sequence, features, targets, weights, guarantee, allowance)


def run_calibration(sequence, features, stopper, labels=None, **options):
    rows = ValidationSet(features, compute_exact_decisions(sequence, features), labels)
    return calibrate_plan(
        sequence,
        rows,
        stopper,
        CalibrationConfig(**options),
        Report("test", sequence.n_stages, rows=len(rows)),
    )


def evaluate_plan(sequence, plan, features):
    """Return each row's early decision, exact decision and stage count."""
    features = np.asarray(features, float)
    exact = compute_exact_decisions(sequence, features)
    result = simulate_plans(sequence, [plan], features, exact)
    return result.decisions[0], exact, plan.checkpoints[result.checkpoints[0]]


def compute_flip_rates(sequence, plan, features):
    early, exact, _ = evaluate_plan(sequence, plan, features)
    return np.bincount(exact, early != exact) / np.bincount(exact)
