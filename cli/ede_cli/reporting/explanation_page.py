"""Renders an `Explanation` as an HTML page with beeswarm plots. Needs matplotlib, the `html` extra."""

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from scipy.stats import rankdata

from ede_cli.reporting.charts import FIGURE_WIDTH, shorten_label
from ede_cli.reporting.explanation import Explanation
from ede_cli.reporting.html_page import render_chart, render_page, render_paragraph, render_table
from ede_cli.reporting.terminal import format_count
from ede_core.arrays import Array

_MAX_PLOT_COLUMN_COUNT, _MAX_PLOT_COUNT, _BIN_COUNT = 20, 10, 120


def render_explanation_page(explanation: Explanation, model_name: str) -> str:
    outputs = np.argsort(-explanation.mean_absolute.sum(axis=1), kind="stable")[:_MAX_PLOT_COUNT].tolist()
    if explanation.is_classifier and len(outputs) == 2:
        outputs = [1]
    caption = (
        f"One dot for each of {format_count(len(explanation.sample_values), 'sampled row')}, at its SHAP "
        f"value. "
        "Colour is the rank of the row's value in that column; categories and missing values are grey."
    )
    lines = [render_paragraph(explanation.format_heading())]
    if len(explanation.outputs) > _MAX_PLOT_COUNT:
        lines.append(render_paragraph(f"The {_MAX_PLOT_COUNT} with the largest contributions are plotted."))
    for output in sorted(outputs):
        title = f"Contributions to {explanation.describe_output(output)}"
        lines.append(render_chart(title, caption, plot_beeswarm(explanation, output)))
    lines += ["<h2>All columns</h2>", render_table(explanation.format_rows())]
    return render_page(f"SHAP values of {model_name}", lines)


def plot_beeswarm(explanation: Explanation, output: int) -> Figure:
    """Plot the sampled contributions of the most important columns to one output."""
    columns = np.argsort(-explanation.mean_absolute[output], kind="stable")[:_MAX_PLOT_COLUMN_COUNT]
    contributions, values = (
        explanation.sample_contributions[:, output, columns],
        explanation.sample_values[:, columns],
    )
    values[:, np.isin(columns, explanation.categorical)] = np.nan
    ranks = rankdata(values, "dense", axis=0, nan_policy="omit") - 1
    ranks = ranks / np.fmax.reduce(ranks, axis=0, initial=1)
    bin_width = np.ptp(contributions) / _BIN_COUNT or 1.0
    heights = [row + _stack_dots(column, bin_width) for row, column in enumerate(contributions.T)]

    figure = Figure((FIGURE_WIDTH, 1.2 + 0.42 * len(columns)), layout="constrained", dpi=150)
    axes, colour_map = figure.subplots(), matplotlib.colormaps["viridis"].with_extremes(bad="#9aa1ab")
    dots = axes.scatter(
        contributions.T,
        heights,
        s=9,
        c=ranks.T,
        cmap=colour_map,
        vmin=0,
        vmax=1,
        linewidths=0,
        plotnonfinite=True,
        rasterized=True,
    )
    labels = [shorten_label(str(explanation.columns[column])) for column in columns]
    axes.set_yticks(range(len(columns)), labels, parse_math=False)
    axes.set(xlabel="SHAP value", ylim=(len(columns) - 0.4, -0.6), axisbelow=True)
    axes.axvline(0, color="black", linewidth=0.8, zorder=0.9)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(left=False)
    axes.grid(axis="y", color="#e6e9ee")
    colour_bar = figure.colorbar(dots, aspect=40, label="Column value")
    colour_bar.set_ticks([0, 1], labels=["low", "high"])
    return figure


def _stack_dots(contributions: Array, bin_width: float) -> Array:
    """Return vertical offsets within 0.4 of zero that stack the dots of each bin on alternate sides."""
    bins = np.round(contributions / bin_width)
    layers = rankdata(bins, "ordinal") - rankdata(bins, "min")
    offsets = (layers + 1) // 2 * np.where(layers % 2, 1, -1)
    return 0.4 * offsets / max(np.abs(offsets).max(), 8)
