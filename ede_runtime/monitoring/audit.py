"""Compares early-exit decisions with exact ones on new rows, to check that the bound still holds."""

from collections.abc import Sequence
from dataclasses import dataclass

from ede_core.arrays import Array, Label
from ede_core.binomial import compute_lower_bound, compute_upper_bound, count_flips
from ede_core.defaults import DEFAULT_CONFIDENCE
from ede_core.errors import InputError
from ede_core.report import Report, format_percent


@dataclass(frozen=True)
class FlipRate:
    """The flips among the rows of one exact class, or among all rows if `label` is `None`.

    low, high: the Clopper-Pearson interval of `rate`.
    """

    label: Label | None
    rows: int
    flips: int
    rate: float
    low: float
    high: float

    def __str__(self) -> str:
        name = "all rows" if self.label is None else f"class {self.label!r}"
        if not self.rows:
            return f"{name}: no rows"
        return (
            f"{name}: {self.flips:,} of {self.rows:,} flipped, {self.rate:.2%} "
            f"({self.low:.2%} to {self.high:.2%})"
        )


@dataclass(frozen=True)
class Audit:
    """The result of an audit.

    passed: no certified rate has an interval entirely above the tolerance.
    confirmed: every certified rate has an interval within the tolerance. A small sample can pass without
        confirming.
    confidence: the probability that all class intervals hold simultaneously (Bonferroni correction).
    """

    passed: bool
    confirmed: bool
    guarantee: str | None
    tolerance: float
    confidence: float
    overall: FlipRate
    classes: tuple[FlipRate, ...]
    mean_stages: float | None = None

    @property
    def verdict(self) -> str:
        limit = f"the tolerance of {format_percent(self.tolerance)}"
        if not self.passed:
            return f"Failed: flips exceed {limit}. Convert again with recent rows, or predict exactly."
        if self.guarantee not in ("per-class", "overall"):
            return "Passed: " + ("no bound was certified." if self.overall.flips else "no decision changed.")
        if self.confirmed:
            return f"Passed: flips are within {limit}."
        return f"Passed: these rows do not show flips above {limit}, but are too few to rule it out."

    def __str__(self) -> str:
        return "\n".join([*map(str, self.classes), str(self.overall), self.verdict])


def audit_decisions(
    classes: Sequence[Label], report: Report, early: Array, exact: Array, stages: Array | None = None
) -> Audit:
    """Audit (rows,) `early` against `exact` decisions, both given as indices into `classes`."""
    row_counts, flip_counts = count_flips(early, exact, len(classes))
    mean_stages = None if stages is None or not len(stages) else float(stages.mean())
    return audit_counts(classes, report, row_counts, flip_counts, mean_stages)


def audit_counts(
    classes: Sequence[Label],
    report: Report,
    row_counts: Array,
    flip_counts: Array,
    mean_stages: float | None = None,
) -> Audit:
    """Audit (classes,) counts from `count_flips`, which the caller may have summed over batches."""
    if not row_counts.sum():
        raise InputError("there are no rows to audit. Pass some recent rows.")
    confidence = report.confidence or DEFAULT_CONFIDENCE
    tail = (1 - confidence) / 2
    class_rates = tuple(
        _estimate_flip_rate(label, int(row_count), int(flip_count), tail / len(classes))
        for label, row_count, flip_count in zip(classes, row_counts, flip_counts, strict=True)
    )
    overall = _estimate_flip_rate(None, int(row_counts.sum()), int(flip_counts.sum()), tail)
    certified_rates = {"per-class": class_rates, "overall": (overall,)}.get(report.guarantee or "", ())
    passed = all(rate.low <= report.tolerance for rate in certified_rates)
    lossless = report.tolerance == 0
    confirmed = (
        bool(certified_rates)
        and passed
        and (lossless or all(r.high <= report.tolerance for r in certified_rates))
    )
    return Audit(
        passed, confirmed, report.guarantee, report.tolerance, confidence, overall, class_rates, mean_stages
    )


def _estimate_flip_rate(label: Label | None, row_count: int, flip_count: int, tail: float) -> FlipRate:
    low, high = (
        float(bound(flip_count, row_count, 1 - tail)) for bound in (compute_lower_bound, compute_upper_bound)
    )
    return FlipRate(label, row_count, flip_count, flip_count / max(row_count, 1), low, high)
