"""A conversion's certified bound and its savings. Stored in `.ede` files, so no field may be removed."""

from dataclasses import dataclass

from ede_core.arrays import Label
from ede_core.errors import require

GUARANTEES = ("per-class", "overall", "accuracy", None)


@dataclass(frozen=True)
class ClassReport:
    """The validation rows to which the full model assigns one class. Duplicates count once.

    tested: the number of those on which the plan was tested.
    flips: the number of tested rows that early exit assigned to another class.
    """

    label: Label
    rows: int
    tested: int
    flips: int


@dataclass(frozen=True)
class Report:
    """The result of a conversion.

    source: a short description of the model.
    notes: messages for the user, such as what would allow early exit.
    guarantee: "per-class", "overall" or "accuracy"; `None` if there is no early exit or no bound.
    stopper: the name of the exit rule; `None` if every stage is always evaluated.
    rows: the number of validation rows.
    mean_stages: the mean number of stages evaluated for a tested row.
    decision_rule: for two classes, the threshold whose decisions are certified, in words.
    """

    source: str
    n_stages: int
    notes: tuple[str, ...] = ()
    guarantee: str | None = None
    tolerance: float = 0.0
    confidence: float | None = None
    stopper: str | None = None
    rows: int = 0
    mean_stages: float | None = None
    classes: tuple[ClassReport, ...] = ()
    decision_rule: str | None = None

    def validate(self, n_stages: int) -> None:
        """Raise `ModelError` unless the fields, which the guard and the audit use, are consistent."""
        require(self.guarantee in GUARANTEES, f"unknown guarantee {self.guarantee!r}")
        require(0 <= self.tolerance < 1, "the tolerance must be from 0 to below 1")
        require(self.confidence is None or 0 < self.confidence < 1, "the confidence must be between 0 and 1")
        require(
            self.n_stages == n_stages and 0 <= (self.mean_stages or 0) <= n_stages,
            "the report disagrees with the number of stages",
        )
        require(
            self.rows >= 0 and all(0 <= entry.flips <= entry.tested <= entry.rows for entry in self.classes),
            "the report's counts of rows disagree",
        )

    @property
    def saving(self) -> float:
        """The fraction of stages that early exit skipped on the tested rows."""
        return 0.0 if self.mean_stages is None else 1 - self.mean_stages / max(self.n_stages, 1)

    @property
    def promise(self) -> str:
        """The guarantee in one sentence."""
        if self.stopper is None:
            return "every decision is the full model's"
        if self.guarantee is None:
            return "none; the stopper ran with its own parameters"
        if self.guarantee == "accuracy":
            return (
                f"cross-validated accuracy is within {format_percent(self.tolerance)} of the full model's "
                "(an estimate, not a bound)"
            )
        if self.tolerance == 0:
            return "lossless; a row exits only when the remaining stages cannot change its decision"
        scope = "each class's" if self.guarantee == "per-class" else "all"
        confidence = "" if self.confidence is None else f", with {format_percent(self.confidence)} confidence"
        return f"at most {format_percent(self.tolerance)} of {scope} decisions change{confidence}"

    def __str__(self) -> str:
        stages = f"none; every row takes all {self.n_stages:,} stages"
        if self.stopper is not None and self.mean_stages is not None:
            stages = (
                f"{self.stopper}, {self.mean_stages:,.1f} of {self.n_stages:,} stages a row "
                f"({self.saving:.1%} skipped)"
            )
        lines = [("Model", self.source), ("Early exit", stages), ("Guarantee", self.promise)]
        if self.decision_rule is not None:
            lines.append(("Threshold", self.decision_rule))
        if self.rows:
            tested = sum(entry.tested for entry in self.classes)
            lines.append(
                (
                    "Validation",
                    f"{self.rows:,} row{'s' * (self.rows > 1)}" + (f", {tested:,} tested" if tested else ""),
                )
            )
        for index, entry in enumerate(entry for entry in self.classes if entry.tested):
            counts = f"class {entry.label!r}: {entry.flips:,} of {entry.tested:,}"
            lines.append(("" if index else "Flips seen", f"{counts} ({entry.flips / entry.tested:.2%})"))
        lines += [("Note", note) for note in self.notes]
        return "\n".join(f"{name:<12}{text}" for name, text in lines)


def format_percent(fraction: float) -> str:
    """Format without padding or rounding: 0.025 is "2.5%"."""
    return f"{fraction * 100:.7g}%"
