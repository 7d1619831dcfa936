"""Figures 5 and 6, with two tables in place of the paper's paths, which are not available."""

from pathlib import Path

import numpy as np

from benchmarks.paper.curves import draw_trade_off
from benchmarks.paper.methods import METHODS, refit_methods, tune_methods
from benchmarks.paper.plots import create_panels, get_line_style, save_figure, set_log_scale
from benchmarks.paper.tasks import ROUND_COUNT, SHIRTS, TABLE_SIZES, Task
from benchmarks.report import print_table

TITLES = {SHIRTS: "Shirts: 324 gradient features", "electricity": "Electricity: 6 features"}
POSITIVE_COUNTS = (25, 50, 200, 800)
REPORTED_METHODS = ("full", *METHODS)


def run_experiment(data_directory: Path, output_directory: Path) -> None:
    figure, row = create_panels(len(TITLES))
    scores = {}
    for axes, (data, title) in zip(row, TITLES.items(), strict=True):
        rounds = [
            tune_methods(Task(data_directory, data, "boosted stumps"), seed, curves=True)
            for seed in range(ROUND_COUNT)
        ]
        draw_trade_off(axes, rounds, title, 0.05)
        scores[data] = np.mean(
            [[method_results[method].score for method in REPORTED_METHODS] for method_results in rounds],
            axis=0,
        )
    save_figure(figure, output_directory / "figure5.png")
    _print_scores("Figure 5: mean stages (best F-score)", scores)

    task = Task(data_directory, SHIRTS, "boosted stumps")
    by_size = {}
    for size in POSITIVE_COUNTS:
        rounds_of_size = [refit_methods(task, seed, size) for seed in range(ROUND_COUNT)]
        by_size[size] = np.mean(
            [[method_results[method] for method in REPORTED_METHODS] for method_results in rounds_of_size],
            axis=0,
        )
    by_size[TABLE_SIZES[1]] = scores[SHIRTS]
    _print_scores(
        "Figure 6: shirts, by validation positives", {f"{size:,}": means for size, means in by_size.items()}
    )
    _draw_sizes(by_size, output_directory / "figure6.png")


def _print_scores(title: str, columns: dict[str, np.ndarray]) -> None:
    """Each column holds a `Score` for each method."""
    cells = ([f"{stages:.0f} ({f_score:.3f})" for stages, f_score, _ in means] for means in columns.values())
    print_table(title, [["Method", *columns], *zip(REPORTED_METHODS, *cells, strict=True)])


def _draw_sizes(by_size: dict[int, np.ndarray], path: Path) -> None:
    figure, (left, right) = create_panels(2)
    for method, means in zip(REPORTED_METHODS, np.stack([*by_size.values()], axis=1), strict=True):
        left.plot([*by_size], means[:, 1], marker=".", **get_line_style(method))
        right.plot([*by_size], means[:, 0], marker=".", **get_line_style(method))
    for axes, label in ((left, "Best F-score"), (right, "Mean stages")):
        set_log_scale(axes, "x")
        axes.set(xlabel="Validation positives", ylabel=label, xticks=[*by_size])
    set_log_scale(right, "y")
    save_figure(figure, path)
