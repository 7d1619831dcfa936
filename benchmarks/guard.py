"""Measures the guard's detection delay on real drift, its false alarm rate and its overhead.

    python -m benchmarks.guard DATA_DIRECTORY [bank] [electricity] [quiet] [cost]

Both data sets are in time order. A model is trained and calibrated on random subsets of the first 70%.
"""

import argparse
import itertools
import time
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import ede
from benchmarks.datasets import Split, load_table, to_float32_array
from benchmarks.models import load_or_fit_model

SEED_COUNT, BATCH_SIZE = 20, 100


class DriftScenario(NamedTuple):
    """An unguarded predictor, held-out rows of the first 70% of a data set, and the last 30%."""

    unguarded: ede.Predictor
    stationary_rows: np.ndarray
    later_rows: np.ndarray

    @classmethod
    def from_dataset(cls, data_directory: Path, name: str, threshold: float | None = None) -> DriftScenario:
        X, y = load_table(data_directory, name)
        early_indices = np.random.default_rng(0).permutation(len(y) * 7 // 10)
        parts = np.split(early_indices, [len(early_indices) * 4 // 10, len(early_indices) * 3 // 4])
        split = Split(f"{name}-past", *(part for rows in parts for part in (X.iloc[rows], y[rows])))
        model, rows = load_or_fit_model(split, "lightgbm-31"), to_float32_array(split.validation)
        unguarded = ede.convert(model, rows, threshold=threshold, guard=False, threads=1)
        return cls(unguarded, to_float32_array(split.test), to_float32_array(X.iloc[len(early_indices) :]))

    def make_guarded_predictor(self) -> ede.Predictor:
        return ede.Predictor(self.unguarded.sequence, self.unguarded.plan, self.unguarded.report, threads=1)

    def format_flip_rates(self, rows: np.ndarray, labels: np.ndarray | None = None) -> str:
        flipped = (self.unguarded.predict(rows) if labels is None else labels) != (
            exact := self.unguarded.predict(rows, exact=True)
        )
        return " and ".join(f"{rate:.2%}" for rate in pd.Series(flipped).groupby(exact).mean())


def generate_batches(
    rows: np.ndarray, row_count: int, batch_size: int, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Yield batches sampled with replacement.

    The first column is perturbed by up to 1e-12, too little to cross a split, so that the guard's cache of
    flipped rows does not recognise them.
    """
    for start in range(0, row_count, 100_000):
        sampled = rows[rng.integers(len(rows), size=min(100_000, row_count - start))].astype(np.float64)
        sampled[:, 0] += 1e-12 * rng.random(len(sampled))
        yield from sampled.reshape(-1, batch_size, rows.shape[1])


def predict_until_tripped(predictor: ede.Predictor, batches: Iterable[np.ndarray]) -> ede.GuardState:
    for index, batch in enumerate(batches):
        predictor.predict(batch)
        if index % 100 == 0 and predictor.guard.tripped:
            break
    return predictor.guard


def report_bank_drift(data_directory: Path) -> None:
    # At the usual cut-off, the early rows hold too few positives to certify much.
    for threshold in (0.5, 0.1):
        _print_bank_results(
            DriftScenario.from_dataset(data_directory, "bank", threshold), f"bank at {threshold}"
        )


def _print_bank_results(scenario: DriftScenario, name: str) -> None:
    rows, saving = scenario.later_rows, scenario.unguarded.report.saving
    print(
        f"{name}, {saving:.0%} skipped: flips {scenario.format_flip_rates(rows)} on {len(rows):,} later "
        f"rows, unguarded"
    )
    for batch_size in (len(rows), BATCH_SIZE, 1):
        predictor = scenario.make_guarded_predictor()
        parts = np.split(rows, range(batch_size, len(rows), batch_size))
        labels = (
            np.array([*map(predictor.predict_one, rows)])
            if batch_size == 1
            else np.hstack([*map(predictor.predict, parts)])
        )
        print(
            f"  {batch_size:,} at a time: flips {scenario.format_flip_rates(rows, labels)}, tripped at "
            f"{predictor.guard.tripped_at}"
        )


def report_electricity_drift(data_directory: Path) -> None:
    scenario, stationary_row_count = DriftScenario.from_dataset(data_directory, "electricity"), 1_000_000
    print(
        f"electricity: flips {scenario.format_flip_rates(scenario.stationary_rows)} before, "
        f"{scenario.format_flip_rates(scenario.later_rows)} after"
    )
    delays = []
    for rng in map(np.random.default_rng, range(SEED_COUNT)):
        before, after = (
            generate_batches(scenario.stationary_rows, stationary_row_count, BATCH_SIZE, rng),
            generate_batches(scenario.later_rows, stationary_row_count, BATCH_SIZE, rng),
        )
        tripped_at = predict_until_tripped(
            scenario.make_guarded_predictor(), itertools.chain(before, after)
        ).tripped_at
        delays.append(np.inf if tripped_at is None else tripped_at - stationary_row_count)
    minimum, median, maximum = np.sort(delays)[[0, SEED_COUNT // 2, -1]]
    print(
        f"  drifted rows until it trips, {SEED_COUNT} seeds: {minimum:,.0f} to {maximum:,.0f}, median "
        f"{median:,.0f}"
    )


def report_false_alarms(data_directory: Path) -> None:
    scenario = DriftScenario.from_dataset(data_directory, "electricity")
    states = [
        predict_until_tripped(
            scenario.make_guarded_predictor(),
            generate_batches(scenario.stationary_rows, 10_000_000, 1000, np.random.default_rng(seed)),
        )
        for seed in range(SEED_COUNT)
    ]
    print(
        f"electricity, 10 million rows that flip {scenario.format_flip_rates(scenario.stationary_rows)}: "
        f"{sum(state.tripped for state in states)} of {SEED_COUNT} seeds tripped, "
        f"1 row in {sum(state.rows for state in states) / sum(state.audited for state in states):.0f} audited"
    )


def report_overhead(data_directory: Path) -> None:
    scenario = DriftScenario.from_dataset(data_directory, "electricity")
    for batch_size, row_count in [
        (1, 2_000_000),
        (100, 10_000_000),
        (1000, 10_000_000),
        (100_000, 10_000_000),
    ]:
        predictor, rng, seconds = scenario.make_guarded_predictor(), np.random.default_rng(0), np.zeros(2)
        calls: list[Any] = [
            variant.predict_one if batch_size == 1 else variant.predict
            for variant in (scenario.unguarded, predictor)
        ]
        for iteration, rows in enumerate(generate_batches(scenario.stationary_rows, row_count, 100_000, rng)):
            batches = list(rows if batch_size == 1 else rows.reshape(-1, batch_size, rows.shape[1]))
            # Alternate the order to equalize noise and cache state. Iteration 0 builds the layout.
            for call_index in (0, 1)[:: (-1) ** iteration]:
                start = time.perf_counter()
                for batch in batches:
                    calls[call_index](batch)
                seconds[call_index] += (time.perf_counter() - start) * (iteration > 0)
        print(
            f"{row_count:,} rows, {batch_size:,} at a time: {seconds[0] / (row_count - 100_000) * 1e9:,.0f} "
            f"ns a row, "
            f"and the guard adds {seconds[1] / seconds[0] - 1:.1%}{' (tripped)' * predictor.guard.tripped}"
        )


def main() -> None:
    parts = {
        "bank": report_bank_drift,
        "electricity": report_electricity_drift,
        "quiet": report_false_alarms,
        "cost": report_overhead,
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("parts", nargs="*", default=list(parts))
    arguments = parser.parse_args()
    with warnings.catch_warnings(action="ignore", category=ede.DriftWarning):
        for name in arguments.parts:
            parts[name](arguments.data_directory)


if __name__ == "__main__":
    main()
