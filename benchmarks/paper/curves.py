"""The trade-off between stages and F-score, as in the paper's Figures 4 and 5."""

import numpy as np
from matplotlib.axes import Axes

from benchmarks.paper.methods import METHODS, TuningResult
from benchmarks.paper.plots import get_line_style, set_log_scale


def draw_trade_off(axes: Axes, rounds: list[dict[str, TuningResult]], title: str, y_range: float) -> None:
    """Plot each method's Pareto front, averaged over `rounds`, and its cross-validated setting.

    The y axis extends `y_range` below the full model's F-score.
    """
    full = np.mean([results["full"].score.f_score for results in rounds])
    axes.axhline(full, **get_line_style("full"))
    for method in METHODS:
        settings = np.mean([results[method].curve for results in rounds], axis=0)
        stages, f_scores, _ = settings[np.lexsort((-settings[:, 1], settings[:, 0]))].T
        is_pareto_optimal = f_scores >= np.maximum.accumulate(f_scores)
        axes.plot(stages[is_pareto_optimal], f_scores[is_pareto_optimal], **get_line_style(method))
        chosen = np.mean([results[method].score for results in rounds], axis=0)
        axes.plot(*chosen[:2], "o", color=get_line_style(method)["color"], markersize=5)
    set_log_scale(axes, "x")
    axes.set(title=title, xlabel="Mean stages", ylabel="Best F-score", xlim=(2, 550))
    axes.set_ylim(full - y_range, full + y_range / 6)
