"""Option groups shared by several commands. `--help` imports this module, so it must not import NumPy."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class TableOptions:
    """How to parse a text table. `None` means that the value is inferred from the table."""

    encoding: str = "utf-8"
    decimal: str | None = None
    header: bool | None = None
    sheet: str | None = None


@dataclass(frozen=True)
class InputOptions:
    """The model files, the validation table and the options for reading them."""

    models: list[Path]
    weights: list[float] | None
    validation: Path | None
    label: str | None
    groups: str | None
    table: TableOptions
    trust_pickle: bool
    missing: float | None
    iterations: str | None
    category_columns: list[str]
    levels: Path | None
    category_codes: bool


@dataclass(frozen=True)
class CalibrationOptions:
    """Calibration options. The fields are keyword arguments of `ede.convert`."""

    tolerance: float
    confidence: float
    guarantee: str | None
    threshold: float | None
    seed: int


@dataclass(frozen=True)
class OutputOptions:
    """The scoring mode and the optional output columns of `ede predict`."""

    keep: list[str]
    exact: bool
    proba: bool
    stages: bool
    contributions: bool = False
    reason_count: int = 0
    margin: bool = False
    base_margin: tuple[str, ...] = ()
    json_lines: bool = False
