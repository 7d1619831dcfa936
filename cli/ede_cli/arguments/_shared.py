"""Argument declarations that several commands share."""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, BadParameter, Option

from ede_cli.options import CalibrationOptions, TableOptions


@dataclass(frozen=True)
class LazyDefault:
    """A `default_factory` that reads `name` from `ede_core.defaults` only when it is used or displayed.

    Importing `ede_core` imports NumPy, which `ede --help` must not wait for.
    """

    name: str

    def __call__(self) -> object:
        return getattr(import_module("ede_core.defaults"), self.name)

    def __str__(self) -> str:
        return str(self())


_TABLE_FORMATS = "CSV, TSV, JSON Lines, Parquet, Feather, .xlsx, .npz or .npy; - for standard input."
SourceModels = Annotated[
    list[Path],
    Argument(
        metavar="MODEL...", help="A LightGBM, XGBoost, scikit-learn or Treelite file. Several are averaged."
    ),
]
Weights = Annotated[
    str | None, Option(metavar="W,W,...", help="The weight of each MODEL in the mean. Default: equal.")
]
ConvertedModel = Annotated[Path, Argument(metavar="MODEL.ede", help="A file that `ede convert` wrote.")]
Data = Annotated[Path, Argument(metavar="DATA", help=_TABLE_FORMATS)]
Json = Annotated[bool, Option("--json", help="Print the report as JSON.")]
Threads = Annotated[int | None, Option(min=1, metavar="N", help="Thread count. Default: every core.")]

Encoding = Annotated[str, Option(metavar="NAME", help="A text table's encoding, such as cp1252 or utf-16.")]
Decimal = Annotated[Literal["point", "comma"] | None, Option(help="The decimal mark, if it is ambiguous.")]
Header = Annotated[bool | None, Option("--header/--no-header", help="Whether a text table has a header.")]
Sheet = Annotated[str | None, Option(metavar="NAME", help="A workbook's sheet, if several have the columns.")]

VALIDATION_OPTION = Option(metavar="FILE", help=f"Rows that the model was not trained on: {_TABLE_FORMATS}")
Label = Annotated[str | None, Option(metavar="COL", help="The validation column of true labels.")]
Groups = Annotated[
    str | None, Option(metavar="COL", help="The validation column whose equal ids mark dependent rows.")
]
Tolerance = Annotated[
    float,
    Option(
        default_factory=LazyDefault("DEFAULT_TOLERANCE"),
        help="The fraction of decisions that may change; 0 is lossless.",
    ),
]
Confidence = Annotated[
    float,
    Option(
        default_factory=LazyDefault("DEFAULT_CONFIDENCE"), help="The probability that the tolerance holds."
    ),
]
Guarantee = Annotated[
    Literal["per-class", "overall", "accuracy", "none"],
    Option(
        default_factory=LazyDefault("DEFAULT_GUARANTEE"),
        metavar="KIND",
        help="What the tolerance applies to: per-class, overall, accuracy or none.",
    ),
]
Seed = Annotated[
    int,
    Option(default_factory=LazyDefault("DEFAULT_SEED"), help="The same inputs and seed give the same plan."),
]
Threshold = Annotated[float | None, Option(help="A probability cut-off, or a value for a regressor.")]
TrustPickle = Annotated[bool, Option("--trust-pickle", help="Load a pickle, which runs any code in it.")]
Missing = Annotated[float | None, Option(help="XGBoost: the missing-value marker used in training.")]
Iterations = Annotated[str | None, Option(metavar="N|best|all", help="XGBoost: the boosting rounds to use.")]
Levels = Annotated[
    Path | None,
    Option(metavar="FILE.json", help="XGBoost: each column's category levels, if the model stores none."),
]
CategoryCodes = Annotated[
    bool, Option("--category-codes", help="XGBoost: columns without stored levels hold the training codes.")
]
CategoryColumns = Annotated[
    list[str] | None, Option(metavar="COL", help="LightGBM: a pandas category column. Repeatable.")
]


def parse_weights(text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(weight) for weight in text.split(",")]
    except ValueError:
        raise BadParameter(
            f"{text!r} is not a list of numbers, such as 2,1.", param_hint="--weights"
        ) from None


def make_table_options(
    encoding: str, decimal: str | None, header: bool | None, sheet: str | None
) -> TableOptions:
    return TableOptions(encoding, {"point": ".", "comma": ","}.get(decimal or ""), header, sheet)


def make_calibration_options(
    tolerance: float, confidence: float, guarantee: str, threshold: float | None, seed: int
) -> CalibrationOptions:
    return CalibrationOptions(
        tolerance, confidence, None if guarantee == "none" else guarantee, threshold, seed
    )
