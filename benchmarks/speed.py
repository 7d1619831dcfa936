"""Times EDE and its peers on the same models and rows, on one thread.

python -m benchmarks.speed DATA_DIRECTORY [--only TEXT ...] [--baseline CHECKOUT]
"""

import argparse
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import gmean
from threadpoolctl import threadpool_limits

import ede
from benchmarks.cases import CASES, MAX_COMPILED_SPLITS, Case, PreparedCase
from benchmarks.peers import Peer, compute_max_flip_rate, get_framework_name, tune_lightgbm_early_stop
from benchmarks.report import print_table
from benchmarks.timing import PASS_COUNT, measure_seconds_per_call

LARGE_BATCH_SIZE = 65_536
BATCH_SIZES = (1, 32, 1000, LARGE_BATCH_SIZE)
HEADINGS = (
    "Case",
    "Fastest peer",
    "Peer ns",
    "Exact ns",
    "Early ns",
    "Proba ns",
    "Exact over peer",
    "Early over peer",
    "Over baseline",
    "Mean trees",
    "Flips",
    "Wrong",
)


@dataclass(frozen=True)
class Timing:
    """Seconds per call. `early_peer` is the time of LightGBM's `pred_early_stop`.

    baseline: another checkout's exact, early and proba times, or NaN.
    """

    exact: float
    early: float
    proba: float
    peers: dict[str, float]
    early_peer: float
    baseline: np.ndarray

    @property
    def fastest(self) -> str:
        return min(self.peers, key=self.peers.__getitem__)

    @property
    def ratios(self) -> tuple[float, float, float]:
        peer = self.peers[self.fastest]
        return peer / self.exact, min(peer, self.early_peer) / self.early, peer / self.proba

    @property
    def baseline_ratios(self) -> np.ndarray:
        return self.baseline / (self.exact, self.early, self.proba)


def time_predictors(
    prepared: PreparedCase,
    batches: Sequence[Any],
    peers: dict[str, Peer],
    early_stop_peer: Peer | None = None,
) -> Timing:
    predictor = prepared.predictor
    ede_inputs, predict = batches, predictor.predict
    if batches[0].shape[0] == 1 and (prepared.case.native or isinstance(batches[0], np.ndarray)):
        ede_inputs = [row.iloc[0].to_dict() if prepared.case.native else row[0] for row in batches]
        predict = predictor.predict_one
    proba = predictor.decision_function if predictor.classes_ is None else predictor.predict_proba
    calls = (partial(predict, exact=True), ede_inputs), (predict, ede_inputs), (proba, batches)
    ede_seconds, peer_seconds = np.full(len(calls), np.inf), dict.fromkeys(peers, np.inf)
    baseline_seconds = np.full(len(calls), np.nan)
    for _ in range(PASS_COUNT):
        if prepared.baselines and len(batches[0]) == LARGE_BATCH_SIZE:
            baseline_seconds = np.fmin(
                baseline_seconds, [b.measure_seconds(batches) for b in prepared.baselines]
            )
        ede_seconds = np.minimum(ede_seconds, [measure_seconds_per_call(*call) for call in calls])
        for name in [name for name in peers if peer_seconds[name] <= 2 * min(peer_seconds.values())]:
            peer_seconds[name] = min(peer_seconds[name], peers[name].measure_seconds(batches))
    early_peer_seconds = early_stop_peer.measure_seconds(batches) if early_stop_peer else np.inf
    return Timing(*ede_seconds, peer_seconds, early_peer_seconds, baseline_seconds)


def measure_case(prepared: PreparedCase) -> dict[int, Timing]:
    """Time `prepared` at every batch size, and print its row of the first table."""
    case, model, predictor = prepared.case, prepared.model, prepared.predictor
    test = prepared.test[:LARGE_BATCH_SIZE]
    expected, flip_rate, early_stop_peer = model.predict(test), 0.0, None
    early = ede.Predictor(predictor.sequence, predictor.plan, predictor.report, guard=False).evaluate(test)
    mismatch_count = int(
        (~np.isclose(predictor.predict(test, exact=True), expected, rtol=1e-9, atol=0)).sum()
    )
    if predictor.classes_ is not None:
        overall = case.guarantee == "overall"
        flip_rate = (
            np.mean(early.labels != expected) if overall else compute_max_flip_rate(early.labels, expected)
        )
        if get_framework_name(model) == "lightgbm":
            early_stop_peer = tune_lightgbm_early_stop(model, test[:3000], expected[:3000], flip_rate)

    prepared.warm_up()
    timings, peers = {}, prepared.peers
    for size in BATCH_SIZES:
        timing = timings[size] = time_predictors(
            prepared,
            prepared.sample_batches(size, min(300, LARGE_BATCH_SIZE // size)),
            peers,
            early_stop_peer,
        )
        if size == 1000:  # skip much slower peers on the large batch
            cutoff = 3 * timing.peers[timing.fastest]
            peers = {name: peer for name, peer in peers.items() if timing.peers[name] < cutoff}
            early_stop_peer = early_stop_peer if timing.early_peer < cutoff else None

    large = timings[LARGE_BATCH_SIZE]
    seconds = large.peers[large.fastest], large.exact, large.early, large.proba
    cells = [
        case.name,
        large.fastest,
        *(f"{value / LARGE_BATCH_SIZE * 1e9:,.0f}" for value in seconds),
        *(f"{ratio:.1f}x" for ratio in large.ratios[:2]),
        format_ratios(large.baseline_ratios, 2) if prepared.baselines else "",
        f"{early.stages.mean():.0f}",
        f"{flip_rate:.2%}{' (guard tripped)' if predictor.guard.tripped else ''}",
        str(mismatch_count),
    ]
    print(f"| {' | '.join(cells)} |", flush=True)
    return timings


def format_ratios(ratios: Sequence[float], digits: int = 1) -> str:
    return " / ".join(f"{ratio:.{digits}f}x" for ratio in ratios)


def print_summary(results: dict[Case, dict[int, Timing]]) -> None:
    rows = [["Group", *(f"Batch of {size:,}" for size in BATCH_SIZES), "Over baseline"]]
    for group in dict.fromkeys(case.group for case in results):
        members = [timings for case, timings in results.items() if case.group == group]
        means = [gmean([timings[size].ratios[:2] for timings in members]) for size in BATCH_SIZES]
        baseline = gmean([timings[LARGE_BATCH_SIZE].baseline_ratios for timings in members])
        rows.append(
            [
                group,
                *map(format_ratios, means),
                "" if np.isnan(baseline).any() else format_ratios(baseline, 2),
            ]
        )
    print_table("Geometric means over the fastest peer, exact / early.", rows)

    print("\nThe weakest results.\n")
    all_timings = [
        (case, size, timing) for case, timings in results.items() for size, timing in timings.items()
    ]
    for mode_index, mode in enumerate(("exact", "early", "predict_proba")):
        for case, size, timing in sorted(all_timings, key=lambda item: item[2].ratios[mode_index])[:3]:
            print(
                f"- {mode}: {timing.ratios[mode_index]:.1f}x {timing.fastest} on {case.name}, {size:,} rows"
            )
    classifier_timings = [item for item in all_timings if "regressor" not in item[0].model]
    for case, size, timing in sorted(classifier_timings, key=_compute_early_exit_speedup)[:1]:
        print(f"- early against exact mode: {timing.exact / timing.early:.2f}x on {case.name}, {size:,} rows")


def _compute_early_exit_speedup(item: tuple[Case, int, Timing]) -> float:
    return item[2].exact / item[2].early


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--only", nargs="+", default=[""], help="groups, or parts of case names")
    parser.add_argument(
        "--max-compiled-splits",
        type=int,
        default=MAX_COMPILED_SPLITS,
        help="splits; compilers skip larger models",
    )
    parser.add_argument("--prepare", action="store_true", help="train and compile, but time nothing")
    parser.add_argument("--baseline", type=Path, help="a Git checkout of EDE to time in the same run")
    arguments = parser.parse_args()
    cases = [
        case for case in CASES if any(text in case.name or text == case.group for text in arguments.only)
    ]

    print(
        f"{LARGE_BATCH_SIZE:,} rows; times in ns a row. Flips are the worst class's, or overall for several "
        f"classes.\n"
    )
    print(f"| {' | '.join(HEADINGS)} |\n" + "|---" * len(HEADINGS) + "|")
    results, exclusions = {}, []
    for case in cases:
        prepared = PreparedCase(
            case, arguments.data_directory, arguments.max_compiled_splits, arguments.baseline
        )
        exclusions += [
            f"- {case.name}: {name} {reason}" for name, reason in prepared.exclusion_reasons.items()
        ]
        if not arguments.prepare:
            results[case] = measure_case(prepared)
    if results:
        print_summary(results)
    if exclusions:
        print("\nExcluded peers.\n", *exclusions, sep="\n")


if __name__ == "__main__":
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        main()
