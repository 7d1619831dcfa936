"""Trees evaluated on unseen rows at default settings, against LightGBM's rule certified the same way.

python -m benchmarks.savings DATA_DIRECTORY [NAME ...]
"""

import argparse
from pathlib import Path

import numpy as np
from scipy.stats import gmean

import ede
from benchmarks.datasets import load_split, to_float32_array
from benchmarks.models import load_or_fit_model
from ede_core.stoppers.baselines import Margin

HEADLINE_DATASETS = ("adult", "flights", "electricity", "letter-halves")
ROUNDS = dict.fromkeys([*HEADLINE_DATASETS, "bank", "htru2", "mammography", "covertype"], 500) | {
    "fashion": 100
}
SEED_COUNT = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("names", nargs="*", default=list(ROUNDS))
    arguments = parser.parse_args()
    print(f"Means over {SEED_COUNT} seeds. Flips are the worst class's.\n")
    print("| Data | Trees | `ranked` | Skipped | Flips | LightGBM's rule | Flips |\n" + "|---" * 7 + "|")

    ratios = {}
    for name in arguments.names:
        split = load_split(arguments.data_directory, name)
        exact = ede.convert(
            load_or_fit_model(
                split, "lightgbm-sampled" if name == "fashion" else "lightgbm-31", ROUNDS.get(name, 500)
            )
        )
        validation, test = to_float32_array(split.validation), to_float32_array(split.test)
        ranked, baseline = (
            measure_stopper(exact, validation, test, stopper) for stopper in ("ranked", Margin())
        )
        ratios[name] = ranked[0] / baseline[0]
        print(
            f"| {name} | {exact.n_stages:,} | {ranked[0]:,.0f} | {1 - ranked[0] / exact.n_stages:.0%} "
            f"| {ranked[1]:.2%} | {baseline[0]:,.0f} | {baseline[1]:.2%} |",
            flush=True,
        )
    if set(HEADLINE_DATASETS) <= set(ratios):
        mean_ratio = gmean([ratios[name] for name in HEADLINE_DATASETS])
        print(
            f"\n`ranked` over LightGBM's rule on {', '.join(HEADLINE_DATASETS)}: {mean_ratio:.2f} "
            f"(geometric mean)"
        )


def measure_stopper(
    exact: ede.Predictor, validation: np.ndarray, test: np.ndarray, stopper: object
) -> tuple[float, float]:
    """Return the mean number of trees per row and the maximum per-class flip rate."""
    labels, stage_counts, flip_rates = exact.predict(test), [], []
    for seed in range(SEED_COUNT):
        result = ede.convert(exact.sequence, validation, stopper=stopper, seed=seed, guard=False).evaluate(
            test
        )
        stage_counts.append(result.stages.mean())
        flip_rates.append(np.bincount(labels, result.labels != labels) / np.bincount(labels))
    return float(np.mean(stage_counts)), float(np.mean(flip_rates, axis=0).max())


if __name__ == "__main__":
    main()
