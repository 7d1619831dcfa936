"""Formats a `Comparison` as text and table cells, for the terminal and the HTML report."""

from ede_cli.reporting.terminal import format_ratio
from ede_converters.compare import Comparison, Result
from ede_core.report import Report
from ede_core.stoppers import STOPPERS

_MAX_LISTED_CLASSES = 4  # above this, the table shows only the worst class
_MIN_RECOMMENDED_SPEED_UP = 1.1  # smaller differences are within the noise of a timing
_TIMING_NOTE = "Times are EDE's engine on one thread, for the full model too, and exclude input parsing."


def format_setup(comparison: Comparison) -> str:
    """Describe the model, the row counts and the guarantee."""
    report = Report(
        comparison.source,
        comparison.n_stages,
        guarantee=comparison.guarantee,
        tolerance=comparison.tolerance,
        confidence=comparison.confidence,
        stopper="each",
    )
    return (
        f"{comparison.source}, {comparison.n_stages:,} stages. Calibrated on {comparison.calibration_rows:,} "
        f"rows and measured on {comparison.test_rows:,} others.\nGuarantee: {report.promise}."
    )


def format_result_rows(comparison: Comparison) -> list[list[str]]:
    """Return the header row, followed by one row of cells for each rule."""
    full = comparison.results[0]
    lists_each_class = len(comparison.classes) <= _MAX_LISTED_CLASSES
    flip_headers = (
        [f"Flips of {label!r}" for label in comparison.classes]
        if lists_each_class
        else ["Flips, worst class"]
    )
    metric_headers = [] if full.accuracy is None else ["Accuracy", "F-score"]

    def format_cells(result: Result) -> list[str]:
        rates = result.flip_rates if lists_each_class else [max(result.flip_rates)]
        return [
            result.name,
            f"{result.mean_stages:,.1f}",
            *(f"{rate:.2%}" for rate in (*rates, result.flip_rate)),
            f"{result.nanoseconds:,.0f}",
            format_ratio(full.nanoseconds / result.nanoseconds)
            + (" (slower than exact)" if result.nanoseconds > full.nanoseconds else ""),
            *([f"{result.accuracy:.2%}", f"{result.f_score:.4f}"] if metric_headers else []),
        ]

    header = ["Rule", "Stages", *flip_headers, "All flips", "ns a row", "Speed-up", *metric_headers]
    return [header, *map(format_cells, comparison.results)]


def collect_notes(comparison: Comparison) -> list[str]:
    """Return each distinct note, prefixed with the rules that it applies to."""
    rules_by_note: dict[str, list[str]] = {}
    for result in comparison.results:
        for note in result.notes:
            rules_by_note.setdefault(note, []).append(result.name)
    return [
        _TIMING_NOTE,
        *(f"{', '.join(names)}: {note}" for note, names in rules_by_note.items()),
        *comparison.notes,
    ]


def format_recommendation(comparison: Comparison) -> str:
    """Recommend the default stopper, unless another one or exact mode is clearly faster."""
    full, default, *others = comparison.results
    selectable = [result for result in others if result.name.partition(" ")[0] in STOPPERS]
    best = min(selectable, key=lambda result: result.nanoseconds, default=default)
    if (
        default.mean_stages < full.mean_stages
        and default.nanoseconds < _MIN_RECOMMENDED_SPEED_UP * best.nanoseconds
    ):
        best = default
    speed_up = full.nanoseconds / best.nanoseconds
    if speed_up < _MIN_RECOMMENDED_SPEED_UP or best.mean_stages >= full.mean_stages:
        return "Recommendation: exact mode. No stopper is clearly faster on this model and these rows."
    name, _, variant = best.name.partition(" ")
    options = "the default" if best is default else f"--stopper {name}{' --two-sided' * bool(variant)}"
    return (
        f"Recommendation: {best.name} ({options}), which is {format_ratio(speed_up)} as fast as exact mode."
    )
