"""The charts of a comparison. Needs matplotlib, the `html` extra."""

import io
import math
import warnings
from functools import partial

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, PercentFormatter, StrMethodFormatter

from ede_cli.reporting.terminal import escape_control_characters
from ede_converters.compare import Comparison

FIGURE_WIDTH = 9.6  # inches; makes chart text about the size of the page's text
_EXIT_BIN_COUNT = 24
_MAX_LABEL_LENGTH = 24


def render_svg(figure: Figure) -> bytes:
    """Render `figure` as reproducible SVG."""
    stream = io.BytesIO()
    # Keep text as SVG text, so that browser fonts supply glyphs that matplotlib's fonts lack.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "ede"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(stream, format="svg", metadata={"Date": None, "Creator": None})
    return stream.getvalue()


def plot_trade_off(comparison: Comparison) -> Figure:
    """Plot flip rate, and accuracy if labels were given, against mean stages for each rule."""
    full, *rules = comparison.results
    figure = Figure((FIGURE_WIDTH, 4.4), layout="constrained")
    flip_axes, *accuracy_axes = figure.subplots(1, 1 if full.accuracy is None else 2, squeeze=False)[0]
    overall = comparison.guarantee == "overall"
    for i, rule in enumerate(rules):
        curve = sorted(rule.curve, key=lambda point: point.mean_stages)
        stages = [point.mean_stages for point in curve]
        # Emphasize the first rule, which is the default stopper.
        plot_line = partial(Axes.plot, color=f"C{i}", linewidth=1.1 if i else 2.6, zorder=2 if i else 2.5)
        plot_marker = partial(
            Axes.plot, marker="o", color=f"C{i}", markeredgecolor="white", markersize=8, zorder=3
        )
        plot_line(flip_axes, stages, [point.flip_rate for point in curve], label=rule.name)
        plot_marker(flip_axes, rule.mean_stages, rule.flip_rate if overall else max(rule.flip_rates))
        for axes in accuracy_axes:
            plot_line(axes, stages, np.array([point.accuracy for point in curve], float))
            plot_marker(axes, rule.mean_stages, np.array(rule.accuracy))

    # Limit the y axis to usable settings; the fastest settings lie far outside it.
    y_range = max(5 * comparison.tolerance, 0.02)
    if comparison.guarantee in ("per-class", "overall"):
        flip_axes.axhline(comparison.tolerance, color="black", linestyle=":", label="tolerance")
    flip_axes.set(
        ylim=(-y_range / 30, y_range), ylabel="Flips, all rows" if overall else "Flips, worst class"
    )
    for axes in accuracy_axes:
        assert full.accuracy is not None
        axes.axhline(full.accuracy, color="black", linestyle="--", linewidth=1, label=full.name)
        axes.set(ylim=(full.accuracy - y_range / 2, full.accuracy + y_range / 5), ylabel="Accuracy")
    for axes in (flip_axes, *accuracy_axes):
        _configure_stage_axis(axes, "Mean stages a row")
        axes.set_xlim(min(rule.mean_stages for rule in rules) / 3, comparison.n_stages * 1.15)
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside upper center", ncols=5, frameon=False)
    return figure


def plot_exit_stages(comparison: Comparison) -> Figure:
    """Plot a histogram of exit stages for each rule."""
    rules = comparison.results[1:]
    column_count = min(len(rules), 5)
    row_count = math.ceil(len(rules) / column_count)
    figure = Figure((FIGURE_WIDTH, 2.2 * row_count), layout="constrained")
    panels = figure.subplots(row_count, column_count, sharey=True, squeeze=False).ravel()
    edges = np.geomspace(0.9, comparison.n_stages * 1.1, _EXIT_BIN_COUNT + 1)
    for i, (rule, axes) in enumerate(zip(rules, panels, strict=False)):
        stages, rows = np.array(rule.exits).T
        axes.hist(stages, edges, weights=rows / rows.sum(), color=f"C{i}", rwidth=0.85)
        axes.set_title(rule.name, fontsize="medium")
        axes.yaxis.set_major_formatter(PercentFormatter(1, 0))
        _configure_stage_axis(axes, "")
    figure.supxlabel("Stage", fontsize="medium")
    for axes in panels[len(rules) :]:
        axes.remove()
    return figure


def plot_trajectories(comparison: Comparison) -> Figure | None:
    """Plot the running score and posterior of the sampled rows. Return `None` if there are none."""
    if not comparison.trajectories:
        return None
    figure = Figure((FIGURE_WIDTH, 5.6), layout="constrained")
    score_axes, posterior_axes = figure.subplots(2, sharex=True)
    colours_by_label: dict[object, str] = {}
    for row in comparison.trajectories:
        label = None if row.label in colours_by_label else f"class {_format_label(row.label)}"
        colour = colours_by_label.setdefault(row.label, f"C{len(colours_by_label)}")
        score_axes.plot(np.arange(1, len(row.scores) + 1), row.scores, color=colour, linewidth=1, label=label)
        posterior_axes.plot(row.checkpoints, row.posterior, color=colour, linewidth=1)
        posterior_axes.plot(
            row.exit_stage, np.interp(row.exit_stage, row.checkpoints, row.posterior), "o", color=colour
        )
    binary = len(comparison.classes) == 2
    score_axes.axhline(0, color="black", linewidth=0.8)
    score_axes.set_ylabel("Running sum" if binary else "Lead of the final class")
    posterior_axes.set_ylabel(
        f"P({_format_label(comparison.classes[1]) if binary else 'final class'})", parse_math=False
    )
    _configure_stage_axis(score_axes, "")
    _configure_stage_axis(posterior_axes, "Stage")
    for text in figure.legend(loc="outside upper center", ncols=5, frameon=False).get_texts():
        text.set_parse_math(False)
    return figure


def _format_label(label: object) -> str:
    return shorten_label(repr(label))


def shorten_label(label: str) -> str:
    """Escape control characters, and truncate `label` to fit beside a chart."""
    text = escape_control_characters(label)
    return text if len(text) <= _MAX_LABEL_LENGTH else f"{text[:_MAX_LABEL_LENGTH]}…"


def _configure_stage_axis(axes: Axes, title: str) -> None:
    axes.set(xscale="log", xlabel=title, axisbelow=True)
    axes.xaxis.set(major_formatter=StrMethodFormatter("{x:,g}"), minor_formatter=NullFormatter())
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e6e9ee")
