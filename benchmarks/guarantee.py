"""How often the per-class bound fails over fresh validation samples.

    python -m benchmarks.guarantee [--samples 200]

Validation sets are independent, clustered, or partly training rows. They are drawn from a fixed population,
so each plan's true flip rates are known exactly.
The guarantee does not depend on model size or stopper tuning, so models and tuning budgets are small.
"""

import argparse
import sys
import warnings
from collections.abc import Callable

import lightgbm
import numpy as np
from scipy.stats import binom
from sklearn.datasets import make_classification
from sklearn.ensemble import ExtraTreesClassifier

import ede
from ede_converters.calibration.calibration import CalibrationConfig, calibrate_plan, get_stopper_name
from ede_converters.calibration.validation import ValidationSet
from ede_core import StageSequence, read_model
from ede_core.report import Report
from ede_core.stoppers import CCAL, DBP, EDE, SPRT, Ranked
from ede_engine import compile_stages

TOLERANCE, CONFIDENCE = 0.01, 0.95
TRAINING_ROW_COUNT, POPULATION_SIZE = 10_000, 100_000
CLUSTER_COUNT, CLUSTER_SIZE, CLUSTER_SPREAD = 1_000, 10, 0.3
# Class weights, boosting rounds and validation row count.
PROBLEMS = {
    "balanced": ([0.5, 0.5], 40, 2_000),
    "2% positive": ([0.968, 0.032], 40, 22_000),
    "4 classes": ([0.25] * 4, 15, 3_000),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--samples", type=int, default=200)
    sample_count = parser.parse_args().samples
    max_failure_count = int(binom.ppf(0.99, sample_count, 1 - CONFIDENCE))
    print(
        f"Failures in {sample_count} samples: up to {sample_count * (1 - CONFIDENCE):.0f} expected, "
        f"{max_failure_count} by chance\n"
    )
    print(
        "| Problem | Stopper | Failures per class | Mean flips per class | Trees skipped |\n"
        + "|---" * 5
        + "|"
    )

    worst_failure_count = 0
    for problem, (class_weights, rounds, row_count) in PROBLEMS.items():
        X, y = make_classification(
            TRAINING_ROW_COUNT + POPULATION_SIZE,
            10,
            n_informative=6,
            n_classes=len(class_weights),
            weights=class_weights,
            random_state=0,
        )
        X = X.astype(np.float32)
        model = lightgbm.LGBMClassifier(n_estimators=rounds, n_jobs=1, verbose=-1)
        trees = read_model(model.fit(X[:TRAINING_ROW_COUNT], y[:TRAINING_ROW_COUNT])).sequence
        population, compiled = X[TRAINING_ROW_COUNT:], compile_stages(trees)
        exact = ede.convert(trees).predict(population)
        cascades = (
            [cascade_class(two_sided=True, block=5) for cascade_class in (CCAL, DBP, SPRT)]
            if len(class_weights) == 2
            else []
        )
        for stopper in (Ranked(synthetic_rows=2_000), EDE(block=5 if cascades else 12), *cascades):
            rng, flip_rates, savings = np.random.default_rng(0), [], []
            for _ in range(sample_count):
                sampled = rng.integers(POPULATION_SIZE, size=row_count)
                plan, report, _ = calibrate_plan(
                    compiled,
                    ValidationSet(population[sampled], exact[sampled]),
                    stopper,
                    CalibrationConfig("per-class", TOLERANCE, CONFIDENCE),
                    Report(problem, trees.n_stages, rows=row_count),
                )
                predictor = ede.Predictor(trees, plan, report, guard=False, threads=1)
                flip_rates.append(
                    np.bincount(exact, predictor.predict(population) != exact) / np.bincount(exact)
                )
                savings.append(predictor.report.saving)
            failures = (np.array(flip_rates) > TOLERANCE).sum(axis=0)
            worst_failure_count = max(worst_failure_count, failures.max())
            flips = ", ".join(f"{rate:.2%}" for rate in np.mean(flip_rates, axis=0))
            cells = (
                problem,
                get_stopper_name(stopper),
                ", ".join(map(str, failures)),
                flips,
                f"{np.mean(savings):.0%}",
            )
            print(f"| {' | '.join(cells)} |", flush=True)
    worst_failure_count = max(worst_failure_count, report_dependent_rows(sample_count))
    return int(worst_failure_count > max_failure_count)


def report_dependent_rows(sample_count: int) -> int:
    """Print results for dependent validation rows and bursty traffic. Return the largest failure count."""
    X, y = make_classification(TRAINING_ROW_COUNT + POPULATION_SIZE, 10, n_informative=6, random_state=0)
    train, population, rng = X[:TRAINING_ROW_COUNT], X[TRAINING_ROW_COUNT:], np.random.default_rng(0)
    booster, forest = (
        read_model(model.fit(train, y[:TRAINING_ROW_COUNT])).sequence
        for model in (
            lightgbm.LGBMClassifier(n_estimators=100, n_jobs=1, verbose=-1),
            ExtraTreesClassifier(60, random_state=0),
        )
    )

    def sample_clusters(
        noise: float, varying_count: int = 0, cluster_count: int = CLUSTER_COUNT
    ) -> np.ndarray:
        rows = np.repeat(rng.choice(population, cluster_count), CLUSTER_SIZE, axis=0)
        rows[:, :varying_count] += rng.normal(size=(len(rows), varying_count)) * CLUSTER_SPREAD
        return rows + noise * rng.normal(size=rows.shape)

    def sample_overlap(training_count: int) -> np.ndarray:
        return np.vstack(
            [rng.permutation(train)[:training_count], rng.choice(population, 4000 - training_count)]
        )

    groups = np.arange(CLUSTER_COUNT).repeat(CLUSTER_SIZE)
    cases: dict[str, tuple[StageSequence, Callable[[], np.ndarray], np.ndarray | None]] = {
        "near-duplicates": (booster, lambda: sample_clusters(1e-4), None),
        "3 of 10 features vary": (booster, lambda: sample_clusters(0, varying_count=3), None),
        "all features vary, with `groups`": (booster, lambda: sample_clusters(CLUSTER_SPREAD), groups),
        "80% training rows": (forest, lambda: sample_overlap(3200), None),
        "40% training rows": (forest, lambda: sample_overlap(1600), None),
    }
    print(
        "\n| Validation rows | Refused | Failures per class | Mean flips per class | Trees skipped |\n"
        + "|---" * 5
        + "|"
    )
    worst_failure_count = 0
    for name, (trees, sample_rows, case_groups) in cases.items():
        flip_rates, savings = [], []
        for _ in range(sample_count):
            try:
                predictor = ede.convert(
                    trees, sample_rows(), groups=case_groups, stopper=Ranked(synthetic_rows=2_000), threads=1
                )
            except ede.InputError:
                continue
            flip_rates.append([rate.rate for rate in predictor.audit(population).classes])
            savings.append(predictor.report.saving)
        cells = ["-"] * 3
        if flip_rates:
            failures = (np.array(flip_rates) > TOLERANCE).sum(axis=0)
            worst_failure_count = max(worst_failure_count, failures.max())
            flips = ", ".join(f"{rate:.2%}" for rate in np.mean(flip_rates, axis=0))
            cells = [", ".join(map(str, failures)), flips, f"{np.mean(savings):.0%}"]
        print(f"| {name} | {sample_count - len(flip_rates)} | {' | '.join(cells)} |", flush=True)

    calibrated, trip_count = ede.convert(booster, population[:10_000], threads=1), 0
    for _ in range(sample_count):
        predictor = ede.Predictor(booster, calibrated.plan, calibrated.report, threads=1)
        with warnings.catch_warnings(action="ignore", category=ede.DriftWarning):
            for batch in np.split(sample_clusters(1e-4, cluster_count=10_000), 1000):
                predictor.predict(batch)
        trip_count += predictor.guard.tripped
    print(f"\nBursts of {CLUSTER_SIZE} rows tripped the guard in {trip_count} of {sample_count} runs.")
    return max(worst_failure_count, trip_count)


if __name__ == "__main__":
    sys.exit(main())
