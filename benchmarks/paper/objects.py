"""Table 2 and Figure 4: three objects against clutter, with three kinds of ensemble."""

from itertools import product
from pathlib import Path

import numpy as np

from benchmarks.paper.curves import draw_trade_off
from benchmarks.paper.methods import CASCADES, METHODS, Score, TuningResult, tune_methods
from benchmarks.paper.plots import create_panels, save_figure
from benchmarks.paper.tasks import BUDGETS, OBJECTS, ROUND_COUNT, Task
from benchmarks.report import print_table

PLOTTED = "boosted trees", "airplanes"
MAX_F_SCORE_LOSS = 0.01

Results = dict[Task, list[dict[str, TuningResult]]]


def run_experiment(data_directory: Path, output_directory: Path) -> None:
    results: Results = {}
    for ensemble, data in product(BUDGETS, OBJECTS):
        task = Task(data_directory, data, ensemble)
        results[task] = [
            tune_methods(task, seed, curves=(ensemble, data) == PLOTTED) for seed in range(ROUND_COUNT)
        ]

    _print_scores("Table 2: mean stages (best F-score)", results, "score", METHODS)
    two_sided = tuple(method for method in METHODS if method not in CASCADES)
    _print_scores("Within the stages that the paper gives EDE", results, "within_budget", two_sided)
    _print_summary(results)

    figure, (axes,) = create_panels(1)
    draw_trade_off(axes, results[Task(data_directory, *PLOTTED[::-1])], "Airplanes, boosted trees", 0.05)
    save_figure(figure, output_directory / "figure4.png")


def _compute_mean_score(rounds: list[dict[str, TuningResult]], method: str, score_field: str) -> Score:
    return Score(
        *np.mean([getattr(method_results[method], score_field) for method_results in rounds], axis=0)
    )


def _print_scores(title: str, results: Results, score_field: str, methods: tuple[str, ...]) -> None:
    """An asterisk marks where EDE takes more stages than in the paper, or loses too much F-score."""
    rows = [["Ensemble", "Object", "Full", *methods]]
    for task, rounds in results.items():
        full, cells = _compute_mean_score(rounds, "full", score_field), []
        for method in methods:
            stages, f_score, _ = _compute_mean_score(rounds, method, score_field)
            misses = method == "EDE" and (
                stages > (task.budget or 0) or f_score < full.f_score - MAX_F_SCORE_LOSS
            )
            cells.append(f"{stages:.0f} ({f_score:.3f}){'*' * bool(misses)}")
        rows.append([task.ensemble, task.data, f"{full.f_score:.3f}", *cells])
    print_table(title, rows)


def _print_summary(results: Results) -> None:
    rounds = [method_results for task_rounds in results.values() for method_results in task_rounds]
    rows = [["Method", "Stages", "On negatives", "F-score lost", "Stages within budget", "F-score lost"]]
    for method in METHODS:
        chosen = _compute_mean_score(rounds, method, "score")
        row = [
            method,
            f"{chosen.stages:.0f}",
            f"{chosen.negative_stages:.0f}",
            _format_f_score_loss(results, method, "score"),
            "",
            "",
        ]
        if method not in CASCADES:
            row[-2:] = (
                f"{_compute_mean_score(rounds, method, 'within_budget').stages:.0f}",
                _format_f_score_loss(results, method, "within_budget"),
            )
        rows.append(row)
    print_table("Means over all cells, with the standard error over rounds", rows)


def _format_f_score_loss(results: Results, method: str, score_field: str) -> str:
    by_round = [
        _compute_mean_score(cells, "full", score_field).f_score
        - _compute_mean_score(cells, method, score_field).f_score
        for cells in map(list, zip(*results.values(), strict=True))
    ]
    return f"{np.mean(by_round):.4f} ± {np.std(by_round, ddof=1) / len(by_round) ** 0.5:.4f}"
